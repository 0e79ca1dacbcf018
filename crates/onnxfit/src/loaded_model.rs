//! Running a model as it is written.

use std::path::Path;

use onnxfit_data::NamedTensors;
use onnxfit_engine::ModelRunner;
use onnxfit_onnx::Model;
use onnxfit_tasks::with_precision;
use onnxfit_tensor::borrowed;

use crate::{Error, EvalOptions, Result, Tensor, model_files};

/// Runs a model once, as written, and gives all its outputs. Of the options, `threads`, `precision` and `memory_limit` apply.
pub fn run(model: impl AsRef<Path>, inputs: &[(String, Tensor)], options: &EvalOptions) -> Result<NamedTensors> {
    LoadedModel::load(model, options)?.run(inputs)
}

/// A model that runs as it is written, and keeps its weights and plans from one run to the next.
pub struct LoadedModel {
    model: Model,
    runner: ModelRunner,
}

impl std::fmt::Debug for LoadedModel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("LoadedModel").field(&self.model).finish()
    }
}

impl LoadedModel {
    /// Reads an ONNX file, or fetches one from `hf://OWNER/NAME[/FILE]`. Of the options, `threads`, `precision` and
    /// `memory_limit` apply.
    pub fn load(path: impl AsRef<Path>, options: &EvalOptions) -> Result<Self> {
        Self::new(model_files::load(path.as_ref())?, options)
    }

    /// Decodes the contents of an ONNX file.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>, options: &EvalOptions) -> Result<Self> {
        Self::new(Model::from_bytes(bytes.into())?, options)
    }

    fn new(model: Model, options: &EvalOptions) -> Result<Self> {
        options.check()?;
        let strings = model.string_values();
        for output in model.outputs().iter().filter(|output| strings.contains(output.name.as_str())) {
            tracing::warn!(
                "the output `{}` is left out, because it holds strings; `predict` gives labels",
                output.name
            );
        }
        let session = with_precision(options.session()?, options.precision.unwrap_or_default());
        Ok(Self { runner: ModelRunner::new(&model, session)?, model })
    }

    /// All the outputs, in the graph's order.
    pub fn run(&mut self, inputs: &[(String, Tensor)]) -> Result<NamedTensors> {
        let inputs = fitted(&self.model, inputs)?;
        self.runner.run(&borrowed(&inputs))
    }
}

/// Checks the inputs' shapes, and casts them where that loses nothing but a float's precision.
fn fitted(model: &Model, inputs: &[(String, Tensor)]) -> Result<NamedTensors> {
    let specs = model.inputs();
    let is_target = |name: &str| name == onnxfit_data::TARGET && specs.iter().all(|spec| spec.name != name);
    let fit = |(name, tensor): &(String, Tensor)| {
        let Some(spec) = specs.iter().find(|spec| spec.name == *name) else {
            // A stored tensor that the graph also lists as an input may be given.
            if model.graph().input.iter().any(|input| input.name == *name) {
                return Ok((name.clone(), tensor.clone()));
            }
            let names = Vec::from_iter(specs.iter().map(|spec| format!("`{}`", spec.name)));
            return Err(Error::input(format!("the model has no input `{name}`; its inputs are {}", names.join(", "))));
        };
        let cast = tensor.cast(spec.dtype.unwrap_or(tensor.dtype()));
        if !spec.accepts(tensor.shape()) || !(cast.dtype().is_float() || cast.cast(tensor.dtype()) == *tensor) {
            return Err(Error::input(format!("the array `{name}` is {}, but the model takes {spec}", tensor.ty())));
        }
        Ok((name.clone(), cast))
    };
    inputs.iter().filter(|(name, _)| !is_target(name)).map(fit).collect()
}
