//! Finding the batch axis of each input and output from what the graph does.

use onnxfit_onnx::{Dim, Model, ValueSpec};
use onnxfit_runtime::SessionOptions;
use onnxfit_tensor::Tensor;

use super::independence::{Dependence, Output, Probe, sample_shape};
use super::scalars::Scalars;
use super::wrapper::{Place, Wrapper};
use crate::{Result, batch};

/// The most choices of a batch axis for each input that are tried.
const MAX_CHOICES: usize = 24;
/// The size that a free batch axis is tried at.
const SAMPLES: usize = 3;

/// An axis of each input. That of a scalar means nothing.
#[derive(Clone, Default)]
struct Choice {
    axes: Vec<usize>,
    /// The size of those of the axes that are fixed.
    size: Option<usize>,
    has_free_axis: bool,
    /// How unusual the axes are for a batch.
    oddness: usize,
}

impl Choice {
    fn with(&self, dims: &[Dim], axis: usize) -> Option<Self> {
        let mut choice = self.clone();
        choice.axes.push(axis);
        let Some(dim) = dims.get(axis) else { return Some(choice) };
        if dim.fixed().is_some_and(|size| size == 0 || *choice.size.get_or_insert(size) != size) {
            return None;
        }
        choice.has_free_axis |= dim.fixed().is_none();
        choice.oddness += match (dim, axis) {
            (Dim::Named(name), _) if name.to_lowercase().contains("batch") => 0,
            (Dim::Fixed(_), 0) => 2,
            (_, 0) => 1,
            (Dim::Fixed(1), _) => 4,
            (Dim::Fixed(_), _) => 4 + axis,
            _ => 3,
        };
        Some(choice)
    }

    /// The likeliest ones first.
    fn all(inputs: &[ValueSpec]) -> Vec<Self> {
        inputs.iter().fold(vec![Self::default()], |choices, input| {
            let dims = dims(input);
            let longer = choices.iter().flat_map(|choice| (0..dims.len().max(1)).map(|axis| choice.with(dims, axis)));
            let mut choices = Vec::from_iter(longer.flatten());
            choices
                .sort_by_key(|choice| choice.oddness + 3 * usize::from(choice.has_free_axis && choice.size.is_some()));
            choices.truncate(MAX_CHOICES);
            choices
        })
    }

    fn is_leading(&self) -> bool {
        self.axes.iter().all(|&axis| axis == 0)
    }

    fn wrapper(&self, inputs: &[ValueSpec], outputs: &[Output]) -> Wrapper {
        let moved = |name: &String, axis, rank| (axis > 0).then(|| (name.clone(), Place::Axis { axis, rank }));
        let inputs =
            inputs.iter().zip(&self.axes).filter_map(|(input, &axis)| moved(&input.name, axis, dims(input).len()));
        let outputs = outputs.iter().filter_map(|output| match output.dependence {
            Dependence::Batched(axis) => moved(&output.name, axis, output.shape.len()),
            _ => None,
        });
        Wrapper::new(inputs.collect(), outputs.collect())
    }
}

fn dims(input: &ValueSpec) -> &[Dim] {
    input.shape.as_deref().unwrap_or_default()
}

/// Whether the inputs follow a convention that puts the batch first, which spares running a large model.
fn is_conventional(model: &Model, inputs: &[ValueSpec]) -> bool {
    let leading = Vec::from_iter(inputs.iter().filter_map(|input| dims(input).first()).map(Dim::fixed));
    let is_image =
        matches!(dims(&inputs[0]), [_, Dim::Fixed(2..), _, _] | [_, Dim::Named(_) | Dim::Unknown, _, Dim::Fixed(3)]);
    let is_transformers =
        ["input_ids", "attention_mask"].iter().all(|name| inputs.iter().any(|input| input.name == *name));
    let names = |dim: &Dim, words: &[&str]| words.iter().any(|word| dim.to_string().to_lowercase().contains(word));
    let is_named_otherwise = |value: &ValueSpec| match dims(value) {
        [first, rest @ ..] => {
            rest.iter().any(|dim| names(dim, &["batch"])) && !names(first, &["batch"]) || names(first, &["seq", "time"])
        }
        [] => false,
    };
    leading.iter().all(|&size| size == Some(1))
        || ((is_image || is_transformers || inputs[0].name == "pixel_values")
            && leading.iter().all(|size| *size == leading[0])
            && !is_recurrent(model)
            && !inputs.iter().chain(&model.outputs()).any(is_named_otherwise))
}

/// Whether one sample of the data has the whole shape of the first input, and cannot be a row of it.
pub(super) fn takes_one_sample(model: &Model, sample: &[(String, Tensor)]) -> bool {
    let Some(input) = model.inputs().into_iter().find(|input| !dims(input).is_empty()) else { return false };
    let Some(shape) = sample_shape(&input, sample) else { return false };
    let row = dims(&input)[1..].iter().try_fold(1usize, |count, dim| count.checked_mul(dim.fixed()?));
    input.accepts(shape) && !shape.contains(&1) && row != Some(shape.iter().product())
}

/// Whether the search has to choose sizes, of which the graph may take only the data's.
pub(super) fn has_open_sizes(model: &Model) -> bool {
    let inputs = model.inputs();
    let is_open = |input: &ValueSpec| dims(input).iter().filter(|dim| dim.fixed().is_none()).count() > 1;
    inputs.iter().any(is_open) && !is_conventional(model, &inputs)
}

/// The wrapper for a model with no batch axis. Inputs that start with an axis of 1 have one already.
pub(super) fn one_at_a_time(model: &Model, bound: &Scalars) -> Wrapper {
    let inputs = model.inputs();
    let lacks_axis =
        |spec: &&ValueSpec| dims(spec).first() != Some(&Dim::Fixed(1)) && bound.names().all(|name| name != spec.name);
    let absent = |spec: &ValueSpec| (spec.name.clone(), Place::Absent);
    let is_bare = inputs.iter().find(|input| !dims(input).is_empty()).is_some_and(|first| lacks_axis(&first));
    let outputs = model.outputs();
    let outputs = outputs.iter().filter(|output| output.dtype.is_some() && (is_bare || lacks_axis(output)));
    Wrapper::new(inputs.iter().filter(lacks_axis).map(absent).collect(), outputs.map(absent).collect())
}

/// The wrapper that the model needs, if any.
pub(super) fn find(model: &Model, sample: &[(String, Tensor)], session: &SessionOptions) -> Result<Option<Wrapper>> {
    let (inputs, bare) = (model.inputs(), || Some(one_at_a_time(model, &Scalars::default())));
    if takes_one_sample(model, sample) {
        return Ok(bare());
    }
    let is_declared = inputs.iter().all(|input| input.dtype.is_some() && input.shape.is_some());
    if inputs.is_empty() || !is_declared || is_conventional(model, &inputs) {
        return Ok(None);
    }
    let mut probe = Probe::new(model, sample, session)?;
    let (mut partial, mut leading) = (None, None);
    for choice in Choice::all(&inputs) {
        let outputs = match choice.size.unwrap_or(SAMPLES) {
            1 => freed_outputs(model, &choice, sample, session)?,
            count => probe.run(&choice.axes, count)?,
        };
        // Sizes that the probe cannot guess, or a batch size inside the graph, say nothing against the first axis.
        let Some(outputs) = outputs else { continue };
        let has = |kind: fn(&Dependence) -> bool| outputs.iter().any(|output| kind(&output.dependence));
        let (is_batched, is_mixed) = (has(|x| matches!(x, Dependence::Batched(_))), has(|x| *x == Dependence::Mixed));
        let is_usual =
            choice.is_leading() && outputs.first().is_some_and(|first| first.dependence == Dependence::Batched(0));
        let wrapper = (!is_usual).then(|| choice.wrapper(&inputs, &outputs));
        if is_usual || (is_batched && !is_mixed) {
            return Ok(wrapper);
        } else if is_batched {
            partial.get_or_insert(wrapper);
        } else if choice.is_leading() {
            leading = Some((choice.size.unwrap_or(SAMPLES), outputs));
        }
    }
    let has_no_batch = match leading {
        // Rows that mix may still be meant as a batch, and one number for several inputs as a loss. The data will tell.
        Some((count, outputs)) => outputs.first().is_some_and(|Output { shape, dependence, .. }| {
            let is_loss = shape.is_empty() || (inputs.len() > 1 && shape.iter().product::<usize>() == 1);
            let has_rows = shape[..] == [count] || (shape.len() > 1 && shape[0] % count == 0 && !is_recurrent(model));
            *dependence == Dependence::Mixed && !is_loss && (!has_rows || is_bare_image(&inputs[0]))
        }),
        None => !Choice::all(&inputs).iter().any(Choice::is_leading),
    };
    Ok(partial.unwrap_or_else(|| bare().filter(|_| has_no_batch)))
}

fn is_recurrent(model: &Model) -> bool {
    model.graph().node.iter().any(|node| node.is_any(&["LSTM", "GRU", "RNN", "Loop", "Scan"]))
}

fn is_bare_image(input: &ValueSpec) -> bool {
    matches!(dims(input), [Dim::Fixed(3), _, _])
}

/// An axis of size 1 shows itself as the batch if the graph can be made to take several samples along it.
fn freed_outputs(
    model: &Model,
    choice: &Choice,
    sample: &[(String, Tensor)],
    session: &SessionOptions,
) -> Result<Option<Vec<Output>>> {
    let wrapped = choice.wrapper(&model.inputs(), &[]).apply(model)?;
    match batch::free(&wrapped, session)? {
        Some((freed, repair)) if repair.applied => {
            Probe::new(&freed, sample, session)?.run(&vec![0; choice.axes.len()], SAMPLES)
        }
        _ => Ok(None),
    }
}
