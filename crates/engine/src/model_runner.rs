//! Running any model as it is written.

use onnxfit_error::Result;
use onnxfit_onnx::{Model, TraceOptions, ValueSpec, WeightKind};
use onnxfit_runtime::{Session, SessionOptions};
use onnxfit_tensor::Tensor;

use crate::Computation;
use crate::computation::Given;

/// A model that keeps its weights and its plans between runs.
pub struct ModelRunner {
    session: Session,
    computation: Computation,
    outputs: Vec<ValueSpec>,
}

impl ModelRunner {
    /// Checks that the model's operators are supported.
    pub fn new(model: &Model, options: SessionOptions) -> Result<Self> {
        model.check_operators()?;
        let mut session = Session::new(options);
        for weight in model.weights().iter().filter(|weight| !matches!(weight.kind, WeightKind::Constant(_))) {
            let shared = model.shared(&weight.name, TraceOptions::new().computed(weight.ty.dtype))?;
            session.parameters_mut().share(&weight.name, shared);
        }
        let tracing = TraceOptions::new().parameters(session.parameters().names()).without_updates();
        let (mut outputs, strings) = (model.outputs(), model.string_values());
        outputs.retain(|output| !strings.contains(output.name.as_str()));
        let (model, wanted) = (model.clone(), Vec::from_iter(outputs.iter().map(|output| output.name.clone())));
        let computation = Computation::forward(move |scope| {
            let trace = scope.trace(&model, &Vec::from_iter(scope.model_inputs()), tracing.clone(), &wanted)?;
            // A model may list one value as several outputs.
            wanted
                .iter()
                .enumerate()
                .try_for_each(|(at, name)| Ok(scope.b.output(&at.to_string(), trace.value(name)?)?))
        });
        Ok(Self { session, computation, outputs })
    }

    /// Every output that does not hold strings, in order and in its declared type.
    pub fn run(&mut self, inputs: &Given) -> Result<Vec<(String, Tensor)>> {
        let computed = self.computation.run(&mut self.session, inputs)?;
        let declared = |(spec, (_, tensor)): (&ValueSpec, (&str, &Tensor))| {
            let dtype = spec.dtype.filter(|dtype| dtype.is_float() && tensor.dtype().is_float());
            (spec.name.clone(), tensor.cast(dtype.unwrap_or(tensor.dtype())))
        };
        Ok(self.outputs.iter().zip(computed.iter()).map(declared).collect())
    }
}
