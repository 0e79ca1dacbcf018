//! The integers that stand for weights, and their values.

use onnxfit_onnx::dtype_code;
use onnxfit_onnx::proto::TensorProto;
use onnxfit_tensor::{DType, Tensor};

const UINT4: i32 = 21;
const INT4: i32 = 22;

/// Whole numbers in row-major order.
pub(super) struct Codes {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

impl Codes {
    pub fn of(stored: &TensorProto) -> Result<Self, String> {
        if ![UINT4, INT4].contains(&stored.data_type) {
            let tensor = stored.to_tensor()?;
            return Ok(Self { shape: tensor.shape().to_vec(), values: tensor.to_vec() });
        }
        let as_bytes = |dims| TensorProto { data_type: dtype_code(DType::U8), dims, ..stored.clone() };
        let ty = as_bytes(stored.dims.clone()).ty().ok_or("its shape is not valid")?;
        let bytes = as_bytes(vec![ty.count().div_ceil(2) as i64]).to_tensor()?;
        let signed = |code: f32| if stored.data_type == INT4 && code > 7.0 { code - 16.0 } else { code };
        Ok(Self { values: unpacked(bytes.bytes(), 4).take(ty.count()).map(signed).collect(), shape: ty.shape })
    }

    /// `rows` of bytes, each of which starts with `columns` codes of so many bits.
    pub fn packed(stored: &TensorProto, bits: usize, [rows, columns]: [usize; 2]) -> Result<Self, String> {
        let tensor = stored.to_tensor()?;
        let width = tensor.count().checked_div(rows).filter(|width| width * rows == tensor.count());
        let width = width.filter(|width| [2, 4, 8].contains(&bits) && columns > 0 && width * 8 / bits >= columns);
        let width = width.filter(|_| tensor.dtype() == DType::U8).ok_or("its bytes do not fit the node's sizes")?;
        let values = tensor.bytes().chunks(width).flat_map(|row| unpacked(row, bits).take(columns));
        Ok(Self { shape: vec![rows, columns], values: values.collect() })
    }

    /// `(code - zero) * scale`. Those have one value; or one for each place along `axis`; or, with a `block` above 0,
    /// one for each run of so many codes along it.
    pub fn dequantize(mut self, scales: &[f32], zeros: &[f32], axis: i64, block: usize) -> Result<Tensor, String> {
        let axis = axis.rem_euclid(self.shape.len().max(1) as i64) as usize;
        let (length, inner) = (self.shape.get(axis).copied().unwrap_or(1), self.shape.iter().skip(axis + 1).product());
        let (blocks, inner) = (length.div_ceil(block.max(1)), usize::max(inner, 1));
        let wanted = if block > 0 { self.values.len() / length.max(1) * blocks } else { length };
        if ![1, wanted].contains(&scales.len()) || ![1, scales.len()].contains(&zeros.len()) {
            return Err(format!("its shape {:?} does not fit its {} scales", self.shape, scales.len()));
        }
        let place = |outer: usize, along: usize, within: usize| match block {
            _ if scales.len() == 1 => 0,
            0 => along,
            _ => (outer * blocks + along / block) * inner + within,
        };
        for (outer, slab) in self.values.chunks_mut((length * inner).max(1)).enumerate() {
            for (along, run) in slab.chunks_mut(inner).enumerate() {
                for (within, value) in run.iter_mut().enumerate() {
                    let at = place(outer, along, within);
                    *value = (*value - zeros[at.min(zeros.len() - 1)]) * scales[at];
                }
            }
        }
        Tensor::new(self.shape, self.values).map_err(|error| error.to_string())
    }
}

/// The low bits of each byte come first.
fn unpacked(bytes: &[u8], bits: usize) -> impl Iterator<Item = f32> {
    let of_byte = move |&byte: &u8| {
        (0..8).step_by(bits).map(move |shift| f32::from((u16::from(byte) >> shift) & ((1 << bits) - 1)))
    };
    bytes.iter().flat_map(of_byte)
}

/// The least and the greatest code of a type, by ONNX's number for it.
pub(super) fn range(code: i32) -> Option<(f32, f32)> {
    match onnxfit_onnx::dtype_from_code(code.into()) {
        Some(DType::U8) => Some((0.0, 255.0)),
        Some(DType::I8) => Some((-128.0, 127.0)),
        Some(DType::U16) => Some((0.0, 65535.0)),
        Some(DType::I16) => Some((-32768.0, 32767.0)),
        _ => [(UINT4, (0.0, 15.0)), (INT4, (-8.0, 7.0))].into_iter().find(|own| own.0 == code).map(|own| own.1),
    }
}
