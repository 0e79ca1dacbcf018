//! Saving a builder's graph as an ordinary ONNX model.

use std::path::Path;

use onnxfit_engine::needs_stages;
use onnxfit_onnx::{Dim, Model, TraceOptions, ValueSpec, first_opset, visit_nodes};

use super::Builder;
use super::builder::{computing, is_used};
use crate::{DType, Error, Result, Tensor, TensorType};

/// Two sets of sizes for free axes: of a first axis, and of any other. An output's axis that differs is free too.
const TRIAL_SIZES: [[usize; 2]; 2] = [[2, 64], [3, 96]];

impl Builder {
    /// Writes the model, atomically. It holds what the outputs need, so a loss and its target are left out unless
    /// the loss is an output. Default data is not saved.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        Ok(self.exported()?.save(path)?)
    }

    /// What [`save`](Self::save) writes, for a model below 2 GB.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        Ok(self.exported()?.to_bytes())
    }

    /// A value's element type and its shape. An axis is `None` if its size follows from an input's free axis, or from
    /// the data.
    pub fn type_of(&self, value: &str) -> Result<(DType, Vec<Option<usize>>)> {
        let model = self.graph_of(value)?;
        let mut editor = model.edit();
        model
            .inputs()
            .iter()
            .filter(|input| !is_used(&model, &input.name))
            .for_each(|input| editor.remove_input(&input.name));
        let wanted = [ValueSpec { name: value.into(), dtype: None, shape: None }];
        let ValueSpec { dtype, shape, .. } = found_specs(&editor.finish()?, &wanted).0?.remove(0);
        Ok((dtype.expect("a trial gives a type"), shape.iter().flatten().map(Dim::fixed).collect()))
    }

    pub(super) fn exported(&self) -> Result<Model> {
        let outputs = self.outputs();
        if outputs.is_empty() {
            return Err(Error::input("the model has no output to save; add one with `output`"));
        }
        let model = computing(self.editor.clone(), outputs.iter().map(String::as_str))?;
        model.check_operators()?;
        let mut newest = None;
        visit_nodes(&model.graph().node, &mut |node| {
            let first = first_opset(&node.op_type).filter(|_| node.is(&node.op_type));
            newest = newest.take().max(first.map(|first| (first, node.op_type.clone())));
        });
        if let Some((first, operator)) = newest.filter(|&(first, _)| first > self.opset()) {
            let own = self.opset();
            return Err(Error::input(format!(
                "{operator} can be saved from opset {first}, not {own}; give the builder that opset"
            )));
        }
        let mut editor = model.edit();
        self.added_inputs.iter().filter(|name| !is_used(&model, name)).for_each(|name| editor.remove_input(name));
        let model = editor.finish()?;
        let mut editor = model.edit();
        output_specs(&model)?.iter().for_each(|spec| editor.set_output(spec));
        Ok(editor.finish()?)
    }
}

/// The types of the outputs that declare none, as far as they can be found without data.
fn output_specs(model: &Model) -> Result<Vec<ValueSpec>> {
    let is_fixed =
        |input: &ValueSpec| input.shape.as_ref().is_some_and(|dims| dims.iter().all(|d| d.fixed().is_some()));
    let untyped: Vec<ValueSpec> = model.outputs().into_iter().filter(|output| output.dtype.is_none()).collect();
    if untyped.is_empty() {
        return Ok(untyped);
    }
    match found_specs(model, &untyped) {
        (Err(error), are_sizes_known) if !(are_sizes_known && model.inputs().iter().all(is_fixed)) => {
            // The graph may well be right for other sizes or data than those tried.
            tracing::warn!("the new outputs are saved with no declared type, since a trial failed: {error}");
            Ok(Vec::new())
        }
        (found, _) => found,
    }
}

/// The types of `outputs`, and whether their sizes follow from those of the inputs alone.
fn found_specs(model: &Model, outputs: &[ValueSpec]) -> (Result<Vec<ValueSpec>>, bool) {
    let trials = |on_zeros| -> Result<Vec<_>> {
        TRIAL_SIZES.iter().map(|&sizes| trial(model, outputs, sizes, on_zeros)).collect()
    };
    let (found, are_sizes_known) = match trials(false) {
        Err(error) if needs_stages(&error) => (trials(true), false),
        found => (found, true),
    };
    let spec = |(output, (first, second)): (&ValueSpec, (&TensorType, &TensorType))| {
        let dim = |(&a, &b): (&usize, &usize)| if a == b && are_sizes_known { Dim::Fixed(a) } else { Dim::Unknown };
        ValueSpec::new(&output.name, first.dtype, Vec::from_iter(first.shape.iter().zip(&second.shape).map(dim)))
    };
    (found.map(|found| outputs.iter().zip(found[0].iter().zip(&found[1])).map(spec).collect()), are_sizes_known)
}

/// The types of `outputs` with free axes of these sizes. With `on_zeros`, branches and shapes may depend on the data.
fn trial(model: &Model, outputs: &[ValueSpec], sizes: [usize; 2], on_zeros: bool) -> Result<Vec<TensorType>> {
    let b = onnxfit_graph::Builder::new();
    let mut inputs = Vec::new();
    for input in model.inputs() {
        let (dtype, dims) =
            input.dtype.zip(input.shape).ok_or_else(|| Error::input(format!("`{}` has no type", input.name)))?;
        let shape =
            Vec::from_iter(dims.iter().enumerate().map(|(axis, dim)| dim.fixed().unwrap_or(sizes[axis.min(1)])));
        let value = b.input(&input.name, TensorType::new(dtype, shape.clone()))?;
        if on_zeros {
            b.assume(value, Tensor::zeros(dtype, shape))?;
        }
        inputs.push((input.name, value));
    }
    let zero = b.scalar(DType::I64, 0.0);
    let trace = model.trace(&b, inputs, &TraceOptions::new().random(zero, zero))?;
    let ty = |output: &ValueSpec| -> Result<TensorType> {
        let ty = b.ty(trace.value(&output.name)?);
        let narrow = narrow_float(model, &output.name).filter(|_| ty.dtype == DType::F32);
        Ok(TensorType::new(narrow.unwrap_or(ty.dtype), ty.shape))
    };
    outputs.iter().map(ty).collect()
}

/// A trace computes 16-bit floats as float32. This finds a value's own type, if it is one of those, at the nearest
/// place upstream that states a type of floats.
fn narrow_float(model: &Model, value: &str) -> Option<DType> {
    let declared: Vec<ValueSpec> = model.inputs().into_iter().chain(model.outputs()).collect();
    let mut seen = std::collections::HashSet::new();
    let mut pending = vec![value];
    while let Some(name) = pending.pop() {
        let node = model.producer(name);
        let stated = (declared.iter().find(|spec| spec.name == name).and_then(|spec| spec.dtype))
            .or_else(|| Some(model.stored(name)?.ty()?.dtype))
            .or_else(|| node?.int("to").or(node?.int("dtype")).and_then(onnxfit_onnx::dtype_from_code));
        match (stated, node) {
            (Some(dtype), _) if dtype.is_float() => return (dtype.size() == 2).then_some(dtype),
            (None, Some(node)) if seen.insert(name) => {
                // Where's first input is a condition, and CastLike takes its type from its second.
                let skipped = usize::from(node.is("Where") || node.is("CastLike"));
                pending.extend(node.reads().into_iter().skip(skipped).rev());
            }
            _ => {}
        }
    }
    None
}
