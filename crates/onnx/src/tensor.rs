//! Conversion between stored tensors and host tensors.

use onnxfit_tensor::{DType, SharedTensor, Tensor, TensorType, bf16, f16};

use crate::error::Checked;
use crate::proto::{RawData, TensorProto};

/// NumPy's own limit on axes.
pub(crate) const MAX_RANK: usize = 64;

const CODES: [(i32, DType); 13] = [
    (1, DType::F32),
    (2, DType::U8),
    (3, DType::I8),
    (4, DType::U16),
    (5, DType::I16),
    (6, DType::I32),
    (7, DType::I64),
    (9, DType::Bool),
    (10, DType::F16),
    (11, DType::F64),
    (12, DType::U32),
    (13, DType::U64),
    (16, DType::BF16),
];

/// ONNX's number for an element type.
pub fn dtype_code(dtype: DType) -> i32 {
    CODES.iter().find(|entry| entry.1 == dtype).map_or(0, |entry| entry.0)
}

/// The element type with this ONNX number, if it is supported.
pub fn dtype_from_code(code: i64) -> Option<DType> {
    CODES.iter().find(|entry| i64::from(entry.0) == code).map(|entry| entry.1)
}

pub(crate) fn supported_dtype(code: i64) -> Checked<DType> {
    dtype_from_code(code).ok_or_else(|| {
        let name = match code {
            8 => "string",
            14 | 15 => "complex",
            17..=20 | 24 => "8-bit float",
            21 | 22 => "4-bit integer",
            23 => "4-bit float",
            25 | 26 => "2-bit integer",
            27 | 28 => "6-bit float",
            _ => return format!("element type {code} is not supported"),
        };
        format!("{name} elements are not supported")
    })
}

impl TensorProto {
    /// Stores a tensor under a name, sharing its elements.
    pub fn new(name: impl Into<String>, tensor: &Tensor) -> Self {
        Self {
            name: name.into(),
            dims: tensor.shape().iter().map(|&size| size as i64).collect(),
            data_type: dtype_code(tensor.dtype()),
            raw_data: Some(RawData::of(tensor)),
            ..Self::default()
        }
    }

    /// The element type and shape, if the former is supported and the latter is sound.
    pub fn ty(&self) -> Option<TensorType> {
        self.checked_type().ok()
    }

    pub(crate) fn checked_type(&self) -> Checked<TensorType> {
        let dtype = supported_dtype(self.data_type.into())?;
        if self.dims.len() > MAX_RANK {
            return Err(format!("it has {} axes, and the limit is {MAX_RANK}", self.dims.len()));
        }
        let shape: Result<Vec<usize>, _> = self.dims.iter().map(|&size| usize::try_from(size)).collect();
        let shape = shape.map_err(|_| format!("its shape {:?} has a negative size", self.dims))?;
        // A zero among the sizes must not hide an overflow in the strides.
        let extent = TensorType::new(dtype, shape.iter().map(|&size| size.max(1)).collect::<Vec<_>>());
        match extent.checked_bytes() {
            Some(_) => Ok(TensorType::new(dtype, shape)),
            None => Err(format!("its shape {:?} is too large", self.dims)),
        }
    }

    /// Checks, with no allocation, that the data is as long as the shape claims.
    pub(crate) fn check_length(&self) -> Checked<TensorType> {
        let ty = self.checked_type()?;
        let held = match (self.raw_elements(), ty.dtype) {
            (Some(raw), _) => raw.len(),
            (_, DType::F32) => 0,
            (_, DType::F64) => self.double_data.len() * 8,
            (_, DType::I64) => self.int64_data.len() * 8,
            (_, DType::U32 | DType::U64) => self.uint64_data.len() * ty.dtype.size(),
            _ => self.int32_data.len() * ty.dtype.size(),
        };
        let claimed = ty.count() * ty.dtype.size();
        if held == claimed { Ok(ty) } else { Err(format!("{ty} takes {claimed} bytes, but the file holds {held}")) }
    }

    /// The elements, if the file holds them as little-endian bytes.
    pub(crate) fn raw_elements(&self) -> Option<RawData> {
        let floats = || self.float_data.clone().filter(|_| self.data_type == dtype_code(DType::F32));
        self.raw_data.clone().filter(|raw| raw.len() > 0).or_else(|| Some(floats()?.retagged()))
    }

    /// Gives elements that have just been read, or whose shape has been edited, the type that the tensor claims.
    pub(crate) fn settle_type(&mut self) {
        let ty = self.ty();
        self.raw_data = self.raw_data.take().map(|raw| raw.typed(ty.as_ref()));
        self.float_data = self.float_data.take().map(|floats| floats.typed(ty.as_ref()));
    }

    /// The weight itself, if devices can share it with the model.
    pub(crate) fn shared(&self) -> Option<SharedTensor> {
        let RawData::Shared(shared) = self.raw_elements()? else { return None };
        (self.ty().as_ref() == Some(shared.ty())).then_some(shared)
    }

    /// Up to `count` elements from the start, as a vector. The rest of a large weight is not copied.
    pub fn leading(&self, count: usize) -> Result<Tensor, String> {
        let ty = self.check_length()?;
        let start = TensorType::new(ty.dtype, [count.min(ty.count())]);
        let elements = self.raw_elements().map_or_else(|| self.to_tensor().map(|whole| RawData::of(&whole)), Ok)?;
        Tensor::filled_by(&start, |mut bytes| match elements.write_to(&mut bytes) {
            Err(error) if !bytes.is_empty() => Err(error.to_string()),
            _ => Ok(()),
        })
    }

    /// The value that it holds throughout, if it holds only one.
    pub fn uniform_value(&self) -> Option<f64> {
        let is_uniform = |tensor: &Tensor| {
            tensor.bytes().get(tensor.dtype().size()..).is_some_and(|later| tensor.bytes().starts_with(later))
        };
        let start = self.leading(1024).ok().filter(is_uniform)?;
        self.to_tensor().ok().filter(is_uniform).map(|_| start.to_vec()[0])
    }

    /// The elements, or the reason why they cannot be read.
    pub fn to_tensor(&self) -> Result<Tensor, String> {
        let TensorType { dtype, shape } = self.check_length()?;
        let bits = |index: usize| self.int32_data[index] as u16;
        let tensor = match (self.raw_elements(), dtype) {
            (Some(RawData::Shared(shared)), _) if shared.ty().dtype == dtype => {
                let tensor = shared.to_tensor().map_err(|error| error.to_string())?;
                tensor.reshape(shape).map_err(|error| error.to_string())?
            }
            (Some(raw), _) => Tensor::filled_by(&TensorType::new(dtype, shape), |mut bytes| raw.write_to(&mut bytes))
                .map_err(|error| error.to_string())?,
            (_, DType::F64) => Tensor::from_fn(shape, |index| self.double_data[index]),
            (_, DType::I64) => Tensor::from_fn(shape, |index| self.int64_data[index]),
            (_, DType::U32 | DType::U64) => Tensor::from_fn(shape, |index| self.uint64_data[index]),
            (_, DType::F16) => Tensor::from_fn(shape, |index| f16::from_bits(bits(index))),
            (_, DType::BF16) => Tensor::from_fn(shape, |index| bf16::from_bits(bits(index))),
            _ => Tensor::from_fn(shape, |index| self.int32_data[index]),
        };
        Ok(tensor.cast(dtype))
    }

    /// Takes another tensor's shape, type and elements, and keeps its own name and notes.
    pub(crate) fn assign(&mut self, tensor: &Tensor) {
        *self = Self {
            doc_string: std::mem::take(&mut self.doc_string),
            metadata_props: std::mem::take(&mut self.metadata_props),
            ..Self::new(std::mem::take(&mut self.name), tensor)
        };
    }
}
