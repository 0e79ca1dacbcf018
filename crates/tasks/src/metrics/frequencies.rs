//! How often each class occurs.

use serde::{Deserialize, Serialize};

/// What a classifier decides for a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LabelSpace {
    /// The number of separate decisions: 1, unless each of several labels is a no (class 0) or a yes (class 1).
    pub groups: usize,
    /// The number of classes that each decision is among.
    pub classes: usize,
    /// Whether it decides at each of several positions.
    pub has_positions: bool,
}

/// A number for each class of each group of a [`LabelSpace`], group by group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Frequencies {
    classes: usize,
    pub counts: Vec<f64>,
    /// Whether some target was a probability between yes and no.
    pub has_soft_targets: bool,
}

impl Frequencies {
    pub fn new(space: LabelSpace) -> Self {
        Self { classes: space.classes, counts: vec![0.0; space.groups * space.classes], has_soft_targets: false }
    }

    /// Counts targets that run through the groups in turn. Ignored ones do not count.
    pub fn add(&mut self, targets: &[f32]) {
        let groups = self.counts.len() / self.classes;
        for (index, &target) in targets.iter().enumerate().filter(|(_, target)| **target >= 0.0) {
            let counts = &mut self.counts[index % groups * self.classes..][..self.classes];
            if let (true, [no, yes]) = (target > 0.0 && target < 1.0, &mut *counts) {
                (*no, *yes) = (*no + 1.0 - f64::from(target), *yes + f64::from(target));
                self.has_soft_targets = true;
            } else if let Some(count) = counts.get_mut(target as usize) {
                *count += 1.0;
            }
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.counts.iter_mut().zip(&other.counts).for_each(|(sum, count)| *sum += count);
        self.has_soft_targets |= other.has_soft_targets;
    }

    pub fn groups(&self) -> std::slice::Chunks<'_, f64> {
        self.counts.chunks(self.classes)
    }

    /// The mean loss, on the `seen` targets, of always answering with these shares.
    pub fn cross_entropy(&self, seen: &Self) -> f64 {
        let of_group = |(own, seen): (&[f64], &[f64])| {
            let total = own.iter().sum::<f64>().max(1.0);
            // Half a sample for a class that has none keeps the loss finite.
            let surprise = |count: f64| (total / if count > 0.0 { count } else { 0.5 }).ln();
            own.iter().zip(seen).map(|(&count, seen)| seen * surprise(count)).sum::<f64>()
        };
        self.groups().zip(seen.groups()).map(of_group).sum::<f64>() / seen.counts.iter().sum::<f64>()
    }
}

/// The classes, commonest first.
pub(crate) fn by_frequency(counts: &[f64]) -> Vec<usize> {
    let mut classes = Vec::from_iter(0..counts.len());
    classes.sort_by(|&a, &b| counts[b].total_cmp(&counts[a]));
    classes
}
