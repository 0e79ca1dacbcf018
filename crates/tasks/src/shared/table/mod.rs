//! Fitting a model that takes one row to a table with categories, dates or gaps.
//!
//! The loader encodes the rows while the model trains. The saved graph does the same by nodes of its own.

pub(crate) mod nodes;

use onnxfit_data::{Consumer, Features, InGraph, Rng, Term};
use onnxfit_onnx::{Dim, Editor, Model, ValueSpec};
use onnxfit_tensor::{DType, Tensor};

use super::head::Layer;
use super::opened::Opened;
use super::scaling::first_layer;
use crate::{Edition, Job, Network, Purpose, Request, Result};

/// The first operator set with IsNaN and Where.
const LEAST_OPSET: i64 = 9;

/// A model's only input, if that is a row of `float32`.
fn row_input(model: &Model) -> Option<ValueSpec> {
    let [input] = <[_; 1]>::try_from(model.inputs()).ok()?;
    (input.dtype == Some(DType::F32) && input.shape.as_ref()?.len() == 2).then_some(input)
}

pub(crate) fn width(network: &Network) -> Option<usize> {
    row_input(network.model())?.shape?[1].fixed().or_else(|| Some(first_layer(network)?.inputs()))
}

fn set_width(editor: &mut Editor, mut input: ValueSpec, width: usize) {
    input.shape.iter_mut().for_each(|shape| shape[1] = Dim::Fixed(width));
    editor.set_input(&input);
}

/// What the model can take of a table. Only training can teach it a new encoding.
pub(crate) fn consumer(opened: &Opened, is_for_training: bool, request: &Request) -> Consumer {
    let has_encoding = opened.stored.as_ref().is_some_and(|stored| stored.features.is_some());
    let takes_row = row_input(&opened.original).and(row_input(opened.network.model())).is_some();
    let can_learn = is_for_training && request.edition > Edition::First && opened.original.opset() >= LEAST_OPSET;
    if takes_row && (has_encoding || can_learn) { Consumer::Row } else { Consumer::Numbers }
}

/// The encoding of the job's table, if it has one, and the network that reads it.
pub(super) fn fit(job: &Job) -> Result<(Option<Features>, Network)> {
    let (network, is_training) = (&job.opened.network, job.purpose == Purpose::Train);
    let is_current = job.request.edition >= Edition::Third;
    let stored = job.opened.stored.as_ref().and_then(|stored| Some((stored.features.as_ref()?, &stored.columns)));
    let columns = job.description().input.columns();
    let is_same =
        |own: &[String]| own.len() == columns.len() && own.iter().zip(&columns).all(|(a, b)| a.eq_ignore_ascii_case(b));
    if let Some((features, own)) = stored
        && (!is_training || (!features.is_plain() && is_same(own)))
    {
        let (features, network) =
            if is_training && is_current { extended(job, features)? } else { (features.clone(), network.clone()) };
        return Ok((Some(features), network));
    }
    let Some(mut features) = (if is_training { Features::fit(job.part)? } else { None }) else {
        return Ok((None, network.clone()));
    };
    let (terms, own) = (features.terms().len(), width(network));
    let has_names = features.columns.iter().any(|column| column.categories.is_some() || column.dates.is_some());
    let fits = own == Some(columns.len());
    let layer = first_layer(network).filter(|layer| {
        let reshapes = network.model().upstream(&layer.weight.reader).any(|node| node.is("Reshape"));
        own == Some(layer.inputs()) && !reshapes && (fits || (has_names && !job.is_trained))
    });
    let network = match layer {
        _ if features.is_plain() || (own == Some(terms) && !fits) => network.clone(),
        Some(layer) if terms > 0 => {
            tracing::info!(
                "input: the first layer reads {terms} numbers, made from the table's {} columns",
                columns.len()
            );
            encoded(job, &layer, &features)?
        }
        _ => {
            if has_names && fits {
                tracing::warn!(
                    "the model does not start with a dense layer, so it reads each category as its position"
                );
            }
            features.in_graph = InGraph::Fill;
            network.clone()
        }
    };
    Ok((Some(features), network))
}

/// An encoding that the model has, with the new categories of the job's table. Their weights start at zero.
fn extended(job: &Job, old: &Features) -> Result<(Features, Network)> {
    let network = &job.opened.network;
    let (features, known) = (old.extended(job.part)?, old.terms());
    let terms = features.terms();
    if terms.len() == known.len() {
        return Ok((features, network.clone()));
    }
    let Some(layer) = first_layer(network).filter(|layer| layer.inputs() == known.len()) else {
        return Err(network.model().refusal("the table has new categories, but no dense layer can take them"));
    };
    let mut unplaced = known.iter().enumerate().peekable();
    let sources = Vec::from_iter(terms.iter().map(|term| Some(unplaced.next_if(|(_, own)| *own == term)?.0)));
    Ok((features, widened(job, &layer, &sources, || 0.0)?))
}

/// The network with a weight for each term in its first layer. A column of numbers keeps those that it has.
fn encoded(job: &Job, layer: &Layer, features: &Features) -> Result<Network> {
    let (fits, bound) = (layer.inputs() == features.columns.len(), (features.columns.len() as f64).sqrt().recip());
    let source = |(column, term): (usize, Term)| {
        (fits && term == Term::Value && features.columns[column].dates.is_none()).then_some(column)
    };
    let sources = Vec::from_iter(features.terms().into_iter().map(source));
    let mut rng = Rng::keyed(&[job.request.seed, sources.len() as u64]);
    // What the model has learnt is not disturbed.
    widened(job, layer, &sources, || if job.is_trained { 0.0 } else { rng.uniform(-bound, bound) })
}

/// The network with an input of its first layer for each source: one that it has, or else `fresh` weights.
fn widened(job: &Job, layer: &Layer, sources: &[Option<usize>], mut fresh: impl FnMut() -> f64) -> Result<Network> {
    let model = job.opened.network.model();
    let old = model.tensor(&layer.weight.name)?.to_vec::<f64>();
    let (mut shape, axis) = (layer.weight.ty.shape.clone(), 1 - layer.output_axis);
    shape[axis] = sources.len();
    let weight = |index: usize| {
        let mut place = [index / shape[1], index % shape[1]];
        let Some(source) = sources[place[axis]] else { return fresh() };
        place[axis] = source;
        old[place[0] * layer.weight.ty.shape[1] + place[1]]
    };
    let weights = Vec::from_iter((0..shape[0] * shape[1]).map(weight));
    let mut editor = model.edit();
    layer.weight.assign(model, &mut editor, &Tensor::new(shape, weights)?.cast(layer.weight.ty.dtype));
    row_input(model).into_iter().for_each(|input| set_width(&mut editor, input, sources.len()));
    editor.forget_inner_shapes();
    job.opened.network.with_model(editor.finish()?)
}
