//! Making constants, and evaluating what is known while the graph is built.

use onnxfit_tensor::{DType, Tensor};

use super::{Builder, State};
use crate::ops::check;
use crate::{Result, Value};

impl Builder {
    /// A constant with no axes.
    pub fn scalar(&self, dtype: DType, value: f64) -> Value {
        self.constant(Tensor::full(dtype, [], value))
    }

    /// A constant with no axes and the element type of `like`.
    pub fn scalar_like(&self, like: Value, value: f64) -> Value {
        self.scalar(self.dtype(like), value)
    }

    /// `value` in every place, as a broadcast scalar.
    pub fn full(&self, dtype: DType, shape: impl Into<Vec<usize>>, value: f64) -> Result<Value> {
        self.broadcast(self.scalar(dtype, value), shape)
    }

    /// `value` in every place of a tensor with the type of `like`.
    pub fn full_like(&self, like: Value, value: f64) -> Result<Value> {
        self.full(self.dtype(like), self.shape(like), value)
    }

    /// Whether a value depends on constants only.
    pub fn is_constant(&self, value: Value) -> bool {
        self.state.borrow().is_constant[value.index()]
    }

    /// The contents of a value, if it depends on constants only and can be computed.
    pub fn constant_value(&self, value: Value) -> Option<Tensor> {
        self.try_constant_value(value).ok().flatten()
    }

    /// As [`constant_value`](Self::constant_value), but tells why a constant could not be computed.
    pub fn try_constant_value(&self, value: Value) -> Result<Option<Tensor>> {
        if self.is_constant(value) { self.known_value(value) } else { Ok(None) }
    }

    /// Says what an input, a parameter or any other value will be, so that shapes and branches can depend on it.
    ///
    /// The value does not become a constant, so gradients still reach it. But whatever is built from
    /// [`known_value`](Self::known_value) holds only for runs in which the assumption does.
    pub fn assume(&self, value: Value, tensor: Tensor) -> Result<()> {
        self.check("Assume", &[value], |ty| check::same(&tensor.ty(), ty))?;
        let State { graph, known, .. } = &mut *self.state.borrow_mut();
        known.assume(graph, value, tensor);
        Ok(())
    }

    /// The contents of a value, if it depends only on constants and on [assumed](Self::assume) values.
    pub fn known_value(&self, value: Value) -> Result<Option<Tensor>> {
        let State { graph, known, .. } = &mut *self.state.borrow_mut();
        known.evaluate(graph, value)
    }

    /// The number in a constant of one element.
    pub fn constant_scalar(&self, value: Value) -> Option<f64> {
        if self.count(value) == 1 { self.constant_value(value)?.to_vec().pop() } else { None }
    }
}
