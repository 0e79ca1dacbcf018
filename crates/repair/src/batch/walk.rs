//! Following the batch axis from node to node.

use std::collections::{HashMap, HashSet};

use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Editor, Model};

use super::Sizes;
use crate::Result;
use crate::patch::Patch;
use crate::shapes::{Inputs, Shapes};

/// Where a value holds the batch. The axis may hold more, as in `time * batch` or `batch * heads`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Axis {
    pub index: usize,
    /// The axis's size, divided by the batch size.
    pub per_sample: usize,
    /// The part of that which varies more slowly than the sample does.
    pub outer: usize,
}

pub(super) struct Walk<'a> {
    pub model: &'a Model,
    pub sizes: Sizes,
    /// The original graph at its own batch size.
    pub old: Shapes<'a>,
    /// The patched graph so far, at the other size.
    pub new: Shapes<'a>,
    axes: HashMap<String, Axis>,
    /// Integers that are computed from the samples' positions in the batch.
    pub positional: HashSet<String>,
    /// An input whose first axis is the batch.
    pub batched_input: String,
    /// The first node that takes a batch and gives none.
    pub first_loss: Option<String>,
}

impl<'a> Walk<'a> {
    pub fn new(model: &'a Model, old: &Inputs, new: &Inputs, sizes: Sizes) -> Result<Self> {
        let batched = new.iter().filter(|(_, ty)| !ty.shape.is_empty()).map(|(name, _)| name.clone());
        Ok(Self {
            old: Shapes::of(model, old)?,
            new: Shapes::new(model, new)?,
            batched_input: batched.clone().next().ok_or_else(|| model.refusal("no input has an axis"))?,
            axes: batched.map(|name| (name, Axis { index: 0, per_sample: 1, outer: 1 })).collect(),
            positional: HashSet::new(),
            first_loss: None,
            model,
            sizes,
        })
    }

    pub fn axis(&self, value: &str) -> Option<Axis> {
        self.axes.get(value).copied()
    }

    /// Runs a node, and gives what must stand in its place if it does not work as it is.
    pub fn visit(&mut self, node: &NodeProto, editor: &mut Editor) -> Result<Option<Vec<NodeProto>>> {
        let ran = self.new.run(node);
        let mut patch = Patch::new(editor, node);
        self.mend(&mut patch, ran.is_ok());
        let replacement = (patch.node.input != node.input).then(|| patch.finish());
        match &replacement {
            Some(nodes) => self.new.run_foreign(nodes).map_err(|error| ran.err().unwrap_or(error))?,
            None => ran?,
        }
        node.writes().try_for_each(|output| self.record(node, output))?;
        Ok(replacement)
    }

    fn record(&mut self, node: &NodeProto, output: &str) -> Result<()> {
        let (Some(old), Some(new)) = (self.old.shape(output), self.new.ty(output)) else { return Ok(()) };
        let counts = node.is("Range") && old != new.shape;
        if !new.dtype.is_float() && (counts || node.input.iter().any(|name| self.positional.contains(name))) {
            self.positional.insert(output.to_owned());
        }
        let mut sources = node.input.iter().filter_map(|name| Some((name, self.axis(name)?)));
        if old == new.shape {
            if sources.next().is_some() && !node.is_any(&["Shape", "Size", "CastLike"]) {
                self.first_loss.get_or_insert_with(|| node.label().to_owned());
            }
            return Ok(());
        }
        let index = self.grown_axis(output).ok_or_else(|| {
            let (label, Sizes { tried, .. }, new) = (node.label(), self.sizes, &new.shape);
            self.model.refusal(format!("node `{label}` gives {new:?} for {tried} samples, and gave {old:?}"))
        })?;
        let per_sample = new.shape[index] / self.sizes.tried;
        let outer = if node.is("Reshape") || node.is("Flatten") {
            let before: usize = new.shape[..index].iter().product();
            sources.next().and_then(|(name, _)| self.elements_before_batch(name)?.checked_div(before))
        } else {
            sources.find(|(_, axis)| axis.per_sample == per_sample).map(|(_, axis)| axis.outer)
        };
        self.axes.insert(output.to_owned(), Axis { index, per_sample, outer: outer.unwrap_or(1).max(1) });
        Ok(())
    }

    /// The one axis of a value that changed between the two traces, if it did so in step with the batch.
    pub fn grown_axis(&self, value: &str) -> Option<usize> {
        let (old, new, Sizes { baked, tried }) = (self.old.shape(value)?, self.new.shape(value)?, self.sizes);
        if old.len() != new.len() {
            // A Squeeze with no axes also removes a batch of one.
            return (baked == 1 && new.split_first() == Some((&tried, &old[..]))).then_some(0);
        }
        let mut changed = (0..old.len()).filter(|&axis| old[axis] != new[axis]);
        let axis = changed.next().filter(|_| changed.next().is_none())?;
        (new[axis].checked_mul(baked) == old[axis].checked_mul(tried) && new[axis] % tried == 0).then_some(axis)
    }

    /// How many runs of all the samples a value's elements form, in row-major order.
    pub fn elements_before_batch(&self, value: &str) -> Option<usize> {
        let axis = self.axis(value)?;
        Some(self.new.shape(value)?[..axis.index].iter().product::<usize>() * axis.outer)
    }
}
