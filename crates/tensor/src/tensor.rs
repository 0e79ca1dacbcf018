//! The host tensor.

use std::fmt;
use std::sync::Arc;

use crate::dtype::{DType, Element, Storage};
use crate::{shape, with_element};

/// An element type and a shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    /// The element type.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Vec<usize>,
}

impl TensorType {
    /// A type with these elements and this shape.
    pub fn new(dtype: DType, shape: impl Into<Vec<usize>>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size in bytes, or `None` if it overflows.
    #[doc(hidden)]
    pub fn checked_bytes(&self) -> Option<usize> {
        shape::checked_count(&self.shape)?.checked_mul(self.dtype.size())
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

/// Why a tensor could not be made or read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum TensorError {
    #[error("shape {shape:?} does not hold {count} elements")]
    Count { shape: Vec<usize>, count: usize },
    #[error("a {expected} tensor does not take {bytes} bytes")]
    Bytes { expected: TensorType, bytes: usize },
    #[error("expected {expected} elements, got {got}")]
    DType { expected: DType, got: DType },
}

impl From<TensorError> for onnxfit_error::Error {
    fn from(error: TensorError) -> Self {
        Self::wrapping(onnxfit_error::ErrorKind::Internal, error)
    }
}

/// A dense row-major array in host memory. Clones share their elements until one is written to.
#[derive(Clone, PartialEq)]
pub struct Tensor {
    shape: Vec<usize>,
    storage: Arc<Storage>,
}

impl Tensor {
    /// A tensor that takes over `values`.
    pub fn new<T: Element>(shape: impl Into<Vec<usize>>, values: Vec<T>) -> Result<Self, TensorError> {
        let shape = holding(shape.into(), values.len())?;
        Ok(Self { shape, storage: Arc::new(T::store(values)) })
    }

    /// A tensor whose elements are `element(index)`, in row-major order.
    pub fn from_fn<T: Element>(shape: impl Into<Vec<usize>>, element: impl FnMut(usize) -> T) -> Self {
        let shape = shape.into();
        let values = (0..shape.iter().product()).map(element).collect();
        Self { shape, storage: Arc::new(T::store(values)) }
    }

    /// A tensor with no axes.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::from_fn([], |_| value)
    }

    /// A tensor with one axis.
    pub fn vector<T: Element>(values: Vec<T>) -> Self {
        Self { shape: vec![values.len()], storage: Arc::new(T::store(values)) }
    }

    /// A tensor with `value`, converted to `dtype`, in every place.
    pub fn full(dtype: DType, shape: impl Into<Vec<usize>>, value: f64) -> Self {
        let shape = shape.into();
        let storage = with_element!(dtype, T => store(vec![<T as Element>::from_f64(value); shape.iter().product()]));
        Self { shape, storage }
    }

    /// A tensor of zeros.
    pub fn zeros(dtype: DType, shape: impl Into<Vec<usize>>) -> Self {
        Self::full(dtype, shape, 0.0)
    }

    /// Copies little-endian elements. The length is checked before anything is allocated.
    pub fn from_bytes(dtype: DType, shape: impl Into<Vec<usize>>, bytes: &[u8]) -> Result<Self, TensorError> {
        let expected = TensorType::new(dtype, shape);
        if expected.checked_bytes() != Some(bytes.len()) {
            return Err(TensorError::Bytes { expected, bytes: bytes.len() });
        }
        macro_rules! copy {
            ($($tag:ident $ty:ty),*) => {
                match dtype {
                    $(DType::$tag => store(bytemuck::pod_collect_to_vec::<u8, $ty>(bytes)),)*
                    DType::Bool => store(bytes.iter().map(|&byte| byte != 0).collect()),
                }
            };
        }
        let storage = copy!(F32 f32, F64 f64, F16 half::f16, BF16 half::bf16, I8 i8, I16 i16, I32 i32, I64 i64,
            U8 u8, U16 u16, U32 u32, U64 u64);
        Ok(Self { shape: expected.shape, storage })
    }

    /// A tensor whose little-endian elements `fill` writes. Floats are written in place.
    #[doc(hidden)]
    pub fn filled_by<E>(ty: &TensorType, fill: impl FnOnce(&mut [u8]) -> Result<(), E>) -> Result<Self, E> {
        if ty.dtype == DType::F32 {
            let mut values = vec![0.0f32; ty.count()];
            fill(bytemuck::cast_slice_mut(&mut values))?;
            return Ok(Self { shape: ty.shape.clone(), storage: store(values) });
        }
        let mut bytes = vec![0; ty.count() * ty.dtype.size()];
        fill(&mut bytes)?;
        Ok(Self::from_bytes(ty.dtype, ty.shape.clone(), &bytes).expect("the bytes were made to measure"))
    }

    /// The elements as `float32`, with no copy if they are that already and no clone shares them.
    #[doc(hidden)]
    pub fn into_floats(self) -> Vec<f32> {
        match Arc::try_unwrap(self.storage) {
            Ok(Storage::F32(values)) => values,
            Ok(other) => Self { shape: self.shape, storage: other.into() }.to_vec(),
            Err(storage) => Self { shape: self.shape, storage }.to_vec(),
        }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.storage.dtype()
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The element type and the shape.
    pub fn ty(&self) -> TensorType {
        TensorType::new(self.dtype(), self.shape())
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The elements as little-endian bytes.
    pub fn bytes(&self) -> &[u8] {
        self.storage.bytes()
    }

    /// The elements, if they are of type `T`.
    pub fn values<T: Element>(&self) -> Result<&[T], TensorError> {
        T::view(&self.storage).ok_or(TensorError::DType { expected: T::DTYPE, got: self.dtype() })
    }

    /// The elements for writing, if they are of type `T`. Shared elements are copied first.
    pub fn values_mut<T: Element>(&mut self) -> Result<&mut [T], TensorError> {
        let got = self.dtype();
        T::view_mut(Arc::make_mut(&mut self.storage)).ok_or(TensorError::DType { expected: T::DTYPE, got })
    }

    /// The start of the elements, for lending them to foreign code. Shared elements are copied first.
    #[doc(hidden)]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        Arc::make_mut(&mut self.storage).as_mut_ptr()
    }

    /// The elements converted to `T`, as ONNX's Cast converts them.
    pub fn to_vec<T: Element>(&self) -> Vec<T> {
        with_element!(self.dtype(), Source => convert::<Source, T>(self.values().unwrap_or_default()))
    }

    /// The same values in another element type.
    pub fn cast(&self, dtype: DType) -> Self {
        if dtype == self.dtype() {
            return self.clone();
        }
        Self { shape: self.shape.clone(), storage: with_element!(dtype, T => store(self.to_vec::<T>())) }
    }

    /// The same elements under another shape, with no copy.
    pub fn reshape(&self, shape: impl Into<Vec<usize>>) -> Result<Self, TensorError> {
        Ok(Self { shape: holding(shape.into(), self.count())?, storage: self.storage.clone() })
    }
}

const _: () = assert!(cfg!(target_endian = "little"), "tensors are exchanged as little-endian bytes");

fn store<T: Element>(values: Vec<T>) -> Arc<Storage> {
    Arc::new(T::store(values))
}

fn holding(shape: Vec<usize>, count: usize) -> Result<Vec<usize>, TensorError> {
    if shape::checked_count(&shape) == Some(count) { Ok(shape) } else { Err(TensorError::Count { shape, count }) }
}

fn convert<Source: Element, T: Element>(values: &[Source]) -> Vec<T> {
    // Integers beyond 2^53 do not survive a trip through f64.
    if Source::DTYPE.is_float() || T::DTYPE.is_float() {
        values.iter().map(|value| T::from_f64(value.to_f64())).collect()
    } else {
        values.iter().map(|value| T::from_i64(value.to_i64())).collect()
    }
}

/// Named tensors as a session takes them.
pub fn borrowed(tensors: &[(String, Tensor)]) -> Vec<(&str, &Tensor)> {
    tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect()
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 16;
        write!(f, "{} ", self.ty())?;
        with_element!(self.dtype(), T => {
            let mut list = f.debug_list();
            list.entries(self.values::<T>().unwrap_or_default().iter().take(SHOWN));
            if self.count() > SHOWN { list.finish_non_exhaustive() } else { list.finish() }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_round_trip_in_every_type() {
        for &dtype in DType::ALL {
            let tensor = Tensor::new([2, 2], vec![0.0f32, 1.0, 1.0, 0.0]).unwrap().cast(dtype);
            assert_eq!(Tensor::from_bytes(dtype, [2, 2], tensor.bytes()).unwrap(), tensor);
            assert_eq!(tensor.to_vec::<i64>(), [0, 1, 1, 0]);
        }
    }

    #[test]
    fn wrong_sizes_and_types_are_errors() {
        assert!(Tensor::new([3], vec![1u8]).is_err());
        assert!(Tensor::from_bytes(DType::F32, [usize::MAX, 2], &[0; 4]).is_err());
        let error = Tensor::scalar(1i64).values::<f32>().unwrap_err();
        assert_eq!(error.to_string(), "expected float32 elements, got int64");
    }

    #[test]
    fn large_integers_cast_exactly() {
        assert_eq!(Tensor::scalar(i64::MAX - 1).to_vec::<u64>(), [i64::MAX as u64 - 1]);
    }

    #[test]
    fn writing_leaves_clones_alone() {
        let first = Tensor::vector(vec![1, 2]);
        let mut second = first.clone();
        second.values_mut::<i32>().unwrap()[0] = 9;
        assert_eq!((first.to_vec::<i32>(), second.to_vec::<i32>()), (vec![1, 2], vec![9, 2]));
    }
}
