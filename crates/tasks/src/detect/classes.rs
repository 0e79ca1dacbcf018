//! Which class each of a detector's outputs stands for, and new layers for other classes.

use std::collections::HashSet;

use onnxfit_coco::{Category, Id};
use onnxfit_data::Rng;
use onnxfit_onnx::{Editor, Model};
use onnxfit_tensor::Tensor;

use super::anchored::LEADING;
use super::dense::Coding;
use super::{Parts, yolo};
use crate::Result;
use crate::shared::head::{Layer, Slot};

/// The weights of a new output layer start within this of zero.
pub(super) const OUTPUT_BOUND: f64 = 0.01;
/// How likely a new layer takes it to be that a prediction is any object.
const PRIOR: f64 = 0.01;
/// The same for a softmax over queries, of which far more hold an object.
const QUERY_PRIOR: f64 = 0.1;
/// Category ids up to this may be a model's labels.
const MOST_IDS: usize = 1 << 16;

/// The classes of a data set of boxes.
#[derive(Clone, Debug, Default)]
pub struct Classes {
    /// In the data's order, with the ids that it gives them.
    pub categories: Vec<Category>,
    /// Whether that order is itself a choice, as in YOLO's list of names.
    pub is_ordered: bool,
}

impl Classes {
    pub(super) fn names(&self) -> Vec<String> {
        self.categories.iter().map(|category| category.name.clone()).collect()
    }

    /// The labels of a new layer: sorted, with numbers by value.
    pub(super) fn for_new_layer(&self) -> Vec<String> {
        let mut names = self.names();
        if !self.is_ordered {
            names.sort();
            if names.iter().all(|name| name.parse::<i64>().is_ok()) {
                names.sort_by_key(|name| name.parse::<i64>().ok());
            }
        }
        names
    }

    /// The labels of a layer for `count` classes, if these are its classes. `known` is empty if it names none.
    pub(super) fn matching(&self, known: &[String], count: usize) -> Option<Vec<String>> {
        let names = self.names();
        let is_same = HashSet::<&String>::from_iter(known) == HashSet::from_iter(&names);
        (names.len() == count && (known.is_empty() || is_same)).then(|| if is_same { known.to_vec() } else { names })
    }

    /// The labels of a model that names none, and whose outputs are these categories' ids, as those for COCO are.
    pub(super) fn by_id(&self, count: Option<usize>) -> Option<Vec<String>> {
        let place = |category: &Category| match category.id {
            Id::Integer(id) => usize::try_from(id).ok().filter(|&id| id < count.unwrap_or(MOST_IDS)),
            _ => None,
        };
        let places = self.categories.iter().map(place).collect::<Option<Vec<_>>>()?;
        let count = count.or(places.iter().max().map(|last| last + 1))?;
        let mut labels = Vec::from_iter((0..count).map(|class| format!("(unused {class})")));
        places.into_iter().zip(self.names()).for_each(|(place, name)| labels[place] = name);
        Some(labels)
    }
}

/// The logit of one of a number of classes that are scored apart, before any training.
pub(super) fn prior_logit(classes: usize) -> f64 {
    -(classes as f64 / PRIOR - 1.0).ln()
}

/// The model with new class layers, and the names of their weights. `kept` has, for each new class, the old class
/// whose weights it takes over, if any.
pub(super) fn renew(model: &Model, parts: &Parts, kept: &[Option<usize>], seed: u64) -> Result<(Model, Vec<String>)> {
    let (classes, old) = (kept.len(), parts.classes().unwrap_or_default());
    let mut rows = Vec::from_iter(kept.iter().map(|&old| (old, prior_logit(classes))));
    if parts.has_background_class() {
        rows.iter_mut().for_each(|(_, prior)| *prior = (QUERY_PRIOR / classes as f64).ln());
        rows.push((Some(old).filter(|_| kept.iter().any(Option::is_some)), 0.0));
    } else if let Parts::Anchored(head) = parts {
        // Each anchor keeps its box and its objectness, given which the classes share most of the probability.
        let prior = (0.6 / (classes as f64 - 0.99999)).ln();
        let own = || (0..LEADING).map(Some).chain(kept.iter().map(|class| class.map(|class| LEADING + class)));
        let of_anchor = |anchor: usize| own().map(move |row| (row.map(|row| anchor * (LEADING + old) + row), prior));
        rows = (0..head.per_cell()).flat_map(of_anchor).collect();
    }
    let (mut editor, mut rng) = (model.edit(), Rng::keyed(&[seed, classes as u64]));
    let names = renew_layers(model, &mut editor, parts.class_layers(), &rows, &mut rng)?;
    match parts {
        Parts::Dense(head) if head.coding != Coding::Offsets => {
            yolo::set_class_count(model, &mut editor, head, [old, classes]);
        }
        Parts::Anchored(head) => editor = head.set_class_count(model, editor, classes),
        Parts::Queries(queries) => queries.set_logit_count(model, &mut editor, rows.len())?,
        _ => {}
    }
    editor.forget_inner_shapes();
    editor.prune();
    Ok((editor.finish()?, names))
}

/// Gives layers new outputs, and returns the names of their weights. `rows` has, for each new output, the old one whose
/// weights it takes over, if any, and otherwise its bias.
pub(super) fn renew_layers(
    model: &Model,
    editor: &mut Editor,
    layers: &[Layer],
    rows: &[(Option<usize>, f64)],
    rng: &mut Rng,
) -> Result<Vec<String>> {
    let mut names = Vec::new();
    let mut replace = |slot: &Slot, axis: usize, fresh: &mut dyn FnMut(usize) -> f64| -> Result<()> {
        let (values, mut shape) = (model.tensor(&slot.name)?.to_vec::<f64>(), slot.ty.shape.clone());
        shape.resize(shape.len().max(1), 1);
        let (before, inner) =
            (std::mem::replace(&mut shape[axis], rows.len()), shape[axis + 1..].iter().product::<usize>());
        let element = |at: usize| {
            let (outer, row) = (at / inner / rows.len(), at / inner % rows.len());
            rows[row].0.map_or_else(|| fresh(row), |old| values[(outer * before + old) * inner + at % inner])
        };
        editor.set_initializer(&slot.name, &Tensor::from_fn(shape, element).cast(slot.ty.dtype));
        names.push(slot.name.clone());
        Ok(())
    };
    for layer in layers {
        replace(&layer.weight, layer.output_axis, &mut |_| rng.uniform(-OUTPUT_BOUND, OUTPUT_BOUND))?;
        if let Some(bias) = &layer.bias {
            let axis = bias.ty.shape.iter().rposition(|&size| size == layer.outputs()).unwrap_or(0);
            replace(bias, axis, &mut |row| rows[row].1)?;
        }
    }
    Ok(names)
}
