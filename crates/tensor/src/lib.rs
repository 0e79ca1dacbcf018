//! Element types, shapes and host tensors.

#![forbid(unsafe_code)]

mod dtype;
pub mod shape;
mod shared;
mod tensor;

pub use dtype::{DType, Element};
pub use half::{bf16, f16};
pub use shared::{DeviceElements, Residence, SharedTensor};
pub use tensor::{Tensor, TensorError, TensorType, borrowed};
