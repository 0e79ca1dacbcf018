//! Freeing a batch size that an exporter baked into a graph.
//!
//! The model is traced twice, at its own batch size and at another. The axis that differs between the two is each
//! value's batch axis, and a node that does not pass it on is patched. The result is then checked by running it.

mod check;
mod rules;
mod walk;

use onnxfit_error::ErrorKind;
use onnxfit_onnx::{Dim, Model, ValueSpec};
use onnxfit_runtime::SessionOptions;

use crate::shapes::{Inputs, Shapes, example_inputs, forget_computed_shapes};
use crate::{Repair, RepairKind, Result};
use walk::Walk;

const AXIS_NAME: &str = "batch";

/// The two batch sizes at which a model is traced.
#[derive(Clone, Copy)]
struct Sizes {
    baked: usize,
    tried: usize,
}

impl Sizes {
    fn new(baked: usize) -> Self {
        Self { baked, tried: if baked == 3 { 5 } else { 3 } }
    }
}

/// The largest input that is made up to compare the two graphs.
const MAX_TRIED_BYTES: usize = 1 << 30;

/// The model with a free batch axis, or as it is with the reason why not. There is nothing if the axis is free already.
pub(crate) fn free(model: &Model, session: &SessionOptions) -> Result<Option<(Model, Repair)>> {
    let declared = onnxfit_onnx::fixed_batch(&model.inputs());
    let sizes = Sizes::new(declared.unwrap_or(1));
    if declared.is_none() && takes_any_batch(model, sizes.tried) {
        return Ok(None);
    }
    let baked = sizes.baked;
    match attempt(model, sizes, session) {
        Ok((_, patched)) if declared.is_none() && patched.is_empty() => Ok(None),
        Ok((freed, patched)) => {
            let summary = format!("the batch size was fixed at {baked} and is now free, with the same results");
            Ok(Some((freed, Repair::applied(RepairKind::Batch, summary, patched))))
        }
        Err(error) if error.kind() == ErrorKind::System => Err(error),
        // The sizes that were tried for its other free axes may not suit it, so the model is taken at its word.
        Err(_) if declared.is_none() => Ok(None),
        Err(error) => {
            let summary = format!("the batch size stays fixed at {baked}, because {}", error.reason());
            Ok(Some((model.clone(), Repair::failed(RepairKind::Batch, summary))))
        }
    }
}

/// Renaming an input's axis, as many tools do, leaves the old size in the graph.
fn takes_any_batch(model: &Model, size: usize) -> bool {
    let Some(inputs) = example_inputs(model, size) else { return true };
    Shapes::of(model, &inputs).is_ok_and(|shapes| {
        let mut outputs = model.graph().output.iter().filter_map(|output| shapes.shape(&output.name));
        outputs.next().is_none_or(|shape| shape.is_empty() || shape.contains(&size))
    })
}

/// The freed model, and the labels of the nodes that were changed.
fn attempt(model: &Model, sizes: Sizes, session: &SessionOptions) -> Result<(Model, Vec<String>)> {
    let inputs = example_inputs(model, sizes.baked)
        .ok_or_else(|| model.refusal("an input does not declare its type and shape"))?;
    if inputs.iter().any(|(_, ty)| ty.checked_bytes().is_none_or(|bytes| bytes > MAX_TRIED_BYTES)) {
        return Err(model.refusal(format!("an input is over the {MAX_TRIED_BYTES} bytes that are tried")));
    }
    let mut walk = Walk::new(model, &inputs, &resized(model, &inputs, sizes)?, sizes)?;
    let mut editor = model.edit();
    let (mut nodes, mut patched) = (Vec::new(), Vec::new());
    for node in &model.graph().node {
        match walk.visit(node, &mut editor)? {
            Some(replacement) => {
                nodes.extend(replacement);
                patched.push(node.label().to_owned());
            }
            None => nodes.push(node.clone()),
        }
    }
    editor.graph_mut().node = nodes;
    model.inputs().into_iter().for_each(|input| editor.set_input(&declare(input, &walk)));
    model.outputs().into_iter().for_each(|output| editor.set_output(&declare(output, &walk)));
    forget_computed_shapes(model, &mut editor);
    editor.prune();
    let freed = editor.finish()?;

    let axes = Vec::from_iter(model.outputs().iter().map(|output| walk.axis(&output.name).map(|axis| axis.index)));
    match check::first_difference(model, &freed, &inputs, &axes, sizes, session)? {
        None => Ok((freed, patched)),
        Some(output) => {
            let suspect =
                walk.first_loss.map_or(String::new(), |node| format!(" (node `{node}` drops the batch axis)"));
            Err(model.refusal(format!("a sample's `{output}` changes when others join it{suspect}")))
        }
    }
}

fn resized(model: &Model, inputs: &Inputs, sizes: Sizes) -> Result<Inputs> {
    let mut inputs = inputs.clone();
    for (name, ty) in &mut inputs {
        match ty.shape.first_mut() {
            Some(size) if *size == sizes.baked => *size = sizes.tried,
            Some(_) => return Err(model.refusal(format!("the input `{name}` does not start with that size"))),
            None => {}
        }
    }
    Ok(inputs)
}

fn declare(mut spec: ValueSpec, walk: &Walk) -> ValueSpec {
    if let (Some(axis), Some(dims), Some(shape)) = (walk.axis(&spec.name), &mut spec.shape, walk.new.shape(&spec.name))
    {
        if dims.len() != shape.len() {
            *dims = shape.into_iter().map(Dim::Fixed).collect();
        }
        if dims[axis.index].fixed().is_some() {
            dims[axis.index] = if axis.per_sample == 1 { Dim::Named(AXIS_NAME.to_owned()) } else { Dim::Unknown };
        }
    }
    spec
}
