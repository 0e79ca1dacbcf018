//! A caller's function that runs in the middle of a plan, such as the matching of predictions to objects.

use std::fmt;
use std::sync::Arc;

use onnxfit_tensor::{Tensor, TensorType};

use super::check::{self, Checked};
use crate::Problem;

type Function = dyn Fn(&[Tensor]) -> Result<Vec<Tensor>, String> + Send + Sync;

/// A pure function of tensors, with the types of its results. Two are equal only if one is a copy of the other.
#[derive(Clone)]
pub struct HostFunction {
    pub(crate) outputs: Vec<TensorType>,
    /// Whether the results count as constants. If not, a gradient that reaches them is an error.
    pub(crate) stops_gradient: bool,
    function: Arc<Function>,
}

impl HostFunction {
    pub(crate) fn new(
        outputs: Vec<TensorType>,
        stops_gradient: bool,
        function: impl Fn(&[Tensor]) -> Result<Vec<Tensor>, String> + Send + Sync + 'static,
    ) -> Self {
        Self { outputs, stops_gradient, function: Arc::new(function) }
    }

    pub(crate) fn call(&self, inputs: &[&Tensor]) -> Checked<Vec<Tensor>> {
        let results = (self.function)(&Vec::from_iter(inputs.iter().copied().cloned())).map_err(Problem::Refused)?;
        let (got, expected) = (results.len(), self.outputs.len());
        check::require(got == expected, || format!("the function gave {got} results instead of {expected}"))?;
        results.iter().zip(&self.outputs).try_for_each(|(result, ty)| check::same(&result.ty(), ty))?;
        Ok(results)
    }
}

impl PartialEq for HostFunction {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.function, &other.function)
    }
}

/// Passes tell operations apart by this form, so it shows the function's address.
impl fmt::Debug for HostFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:p}", Arc::as_ptr(&self.function))
    }
}
