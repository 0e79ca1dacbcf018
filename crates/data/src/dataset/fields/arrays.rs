//! Arrays that go to a model as they are.

use onnxfit_tensor::{DType, Tensor, TensorType};

use super::{Collator, Field, SampleContext};
use crate::format::Value;
use crate::{Column, ColumnKind, NamedTensors, Result, Rows, Samples};

pub(in crate::dataset) struct ArraysField(Vec<(String, TensorType)>);

impl ArraysField {
    pub fn new(arrays: &[Column]) -> Self {
        let typed = |array: &Column| match &array.kind {
            ColumnKind::Array { dtype, shape } => Some((array.name.clone(), TensorType::new(*dtype, shape.clone()))),
            _ => None,
        };
        Self(arrays.iter().filter_map(typed).collect())
    }

    /// For arrays of the types of these cells.
    pub fn like(names: &[String], cells: &[Value<'_>]) -> Self {
        let typed = |(name, cell): (&String, &Value<'_>)| match cell {
            Value::Array(ty, _) => Some((name.clone(), TensorType::clone(ty))),
            _ => None,
        };
        Self(names.iter().zip(cells).filter_map(typed).collect())
    }
}

enum Stack {
    /// Written in place.
    Floats(Tensor),
    Bytes(Vec<u8>),
}

struct Stacks<'a> {
    field: &'a ArraysField,
    stacks: Vec<Stack>,
    samples: usize,
}

impl Field for ArraysField {
    fn start<'a>(&'a self, samples: &Samples<'_, Rows>) -> Result<Box<dyn Collator + 'a>> {
        let stack = |(_, ty): &(String, TensorType)| match ty.dtype {
            DType::F32 => Stack::Floats(samples.buffer(DType::F32, &ty.shape)),
            _ => Stack::Bytes(Vec::with_capacity(samples.len() * ty.count() * ty.dtype.size())),
        };
        Ok(Box::new(Stacks { field: self, stacks: self.0.iter().map(stack).collect(), samples: samples.len() }))
    }
}

impl Collator for Stacks<'_> {
    fn push(&mut self, sample: &mut SampleContext<'_, '_>) -> Result<()> {
        let row = sample.split()?;
        for (at, ((_, ty), stack)) in self.field.0.iter().zip(&mut self.stacks).enumerate() {
            let cell = array_bytes(&row.input_cells()[at], ty).map_err(|cause| row.input_error(at, cause))?;
            match stack {
                Stack::Floats(tensor) => {
                    let bytes: &mut [u8] = bytemuck::cast_slice_mut(tensor.values_mut::<f32>()?);
                    bytes[row.index * cell.len()..][..cell.len()].copy_from_slice(cell);
                }
                Stack::Bytes(bytes) => bytes.extend_from_slice(cell),
            }
        }
        Ok(())
    }

    fn finish(self: Box<Self>, tensors: &mut NamedTensors) -> Result<()> {
        for ((name, ty), stack) in self.field.0.iter().zip(self.stacks) {
            let tensor = match stack {
                Stack::Floats(tensor) => tensor,
                Stack::Bytes(bytes) => Tensor::from_bytes(ty.dtype, [&[self.samples], &ty.shape[..]].concat(), &bytes)?,
            };
            tensors.push((name.clone(), tensor));
        }
        Ok(())
    }
}

/// The elements of a cell that must be an array of type `ty`, with no NaN. Infinities are left for masks to use.
fn array_bytes<'a>(cell: &'a Value<'_>, ty: &TensorType) -> Result<&'a [u8], String> {
    // With no early exit, the loop vectorises.
    fn any<const N: usize>(bytes: &[u8], test: impl Fn([u8; N]) -> bool) -> bool {
        bytes.as_chunks().0.iter().fold(false, |found, &element| found | test(element))
    }
    let bytes = match cell {
        Value::Array(own, bytes) if **own == *ty => bytes,
        other => return Err(other.instead_of(&ty.to_string())),
    };
    let has_nan = match ty.dtype {
        DType::F16 => any(bytes, |element| onnxfit_tensor::f16::from_le_bytes(element).is_nan()),
        DType::F32 => any(bytes, |element| f32::from_le_bytes(element).is_nan()),
        DType::F64 => any(bytes, |element| f64::from_le_bytes(element).is_nan()),
        _ => false,
    };
    if has_nan { Err("a value is missing (NaN)".into()) } else { Ok(bytes) }
}
