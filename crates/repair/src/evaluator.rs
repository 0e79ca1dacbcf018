//! Running a model, for checks and measurements.

use onnxfit_graph::{Builder, Value};
use onnxfit_onnx::{Model, WeightKind};
use onnxfit_runtime::{Program, Session, SessionOptions};
use onnxfit_tensor::{DType, Tensor, borrowed};

use crate::Result;
use crate::shapes::trace_options;

/// What is worked out from a value before it is handed back.
type Summary = fn(&Builder, Value) -> onnxfit_graph::Result<Value>;

/// Computes some of a model's values, in `float32` and in inference mode.
pub(crate) struct Evaluator {
    session: Session,
    program: Program,
}

impl Evaluator {
    pub fn new(model: &Model, wanted: Vec<String>, summary: Summary, options: &SessionOptions) -> Result<Self> {
        let mut session = Session::new(options.clone());
        let weights = model.weights().into_iter().filter(|weight| weight.kind == WeightKind::Trainable);
        let weights = Vec::from_iter(weights.map(|weight| weight.name));
        for name in &weights {
            session.parameters_mut().share(name, model.shared(name, DType::F32)?);
        }
        let (model, options) = (model.clone(), trace_options().parameters(weights));
        let program = Program::new(move |b, inputs| {
            let trace = model.trace(b, inputs.iter(), &options)?;
            for (position, name) in wanted.iter().enumerate() {
                b.output(&position.to_string(), summary(b, trace.value(name)?)?)?;
            }
            Ok(())
        });
        Ok(Self { session, program })
    }

    /// The summaries of the wanted values, in order.
    pub fn run(&mut self, inputs: &[(String, Tensor)]) -> Result<Vec<Tensor>> {
        let inputs = borrowed(inputs);
        Ok(self.session.run(&self.program, &inputs)?.iter().map(|(_, tensor)| tensor.clone()).collect())
    }
}
