//! What a network must give for a target.

use onnxfit_data::{TargetKind, TargetSummary};

/// More would make a last layer of gigabytes.
const MAX_OUTPUTS: usize = 1 << 20;
const FEW_CLASSES: usize = 20;
/// The pixels of some image reach this, and the classes of masks do not.
const BRIGHT: f64 = 200.0;

pub(crate) struct Outputs {
    /// The target's shape, without axes of size 1.
    pub shape: Vec<usize>,
    /// Among how many classes each of the target's elements picks, unless each has one output of its own.
    pub classes: Option<usize>,
    pub are_logits: bool,
}

pub(crate) fn without_ones(shape: &[usize]) -> Vec<usize> {
    shape.iter().copied().filter(|&size| size != 1).collect()
}

/// Any array of integers passes for classes until a model's output says otherwise. Here there is none yet, so counts
/// and prices are told from classes as they are in a CSV file, and the bytes of an image from a mask.
fn holds_classes(target: &TargetSummary) -> bool {
    let Some((least, greatest)) = target.range else { return true };
    match target.kind {
        _ if target.mask.is_some() => true,
        TargetKind::Classes => {
            let is_dense = (0.0..=1.0).contains(&least) && greatest < 1.1 * target.classes.len() as f64;
            is_dense || target.classes.len() <= FEW_CLASSES || target.is_named_like_classes()
        }
        TargetKind::PerPosition => without_ones(&target.shape).len() < 2 || greatest < BRIGHT,
        kind => kind != TargetKind::Real,
    }
}

impl Outputs {
    pub fn new(target: &TargetSummary, classifies: Option<bool>) -> Result<Self, String> {
        let shape = without_ones(&target.shape);
        let are_logits = classifies.unwrap_or_else(|| holds_classes(target));
        if let Some(doubt) = target.doubt.as_ref().filter(|_| are_logits) {
            return Err(doubt.to_string());
        }
        let greatest = target.range.map_or(0.0, |(_, greatest)| greatest);
        let classes = match &target.mask {
            _ if !are_logits => None,
            _ if shape.is_empty() => Some(target.classes.len().max(2)),
            Some(coding) => Some((coding.greatest + 1).max(2)),
            None if greatest <= 1.0 => None,
            None => Some((greatest as usize).saturating_add(1)),
        };
        if classes.is_some_and(|classes| classes > MAX_OUTPUTS) {
            return Err(format!(
                "the target `{}` reaches {greatest}, which is no class; try --task regress",
                target.name
            ));
        }
        Ok(Self { shape, classes, are_logits })
    }

    /// One sample's output, with the classes first, as PyTorch has them, but after the steps of a sequence.
    pub fn output_shape(&self) -> Vec<usize> {
        match (self.classes, &self.shape[..]) {
            (None, []) => vec![1],
            (None, shape) => shape.to_vec(),
            (Some(classes), &[steps]) => vec![steps, classes],
            (Some(classes), shape) => [&[classes], shape].concat(),
        }
    }

    /// If the target has an answer at each of these positions: the outputs at each, and whether their axis is last.
    pub fn at_each_of(&self, positions: &[usize]) -> Option<(usize, bool)> {
        match (self.classes, &self.shape[..]) {
            (classes, shape) if shape == positions => {
                Some((classes.unwrap_or(1), classes.is_some() && shape.len() == 1))
            }
            (None, [rest @ .., last]) if rest == positions => Some((*last, true)),
            (None, [first, rest @ ..]) if rest == positions => Some((*first, false)),
            _ => None,
        }
    }
}
