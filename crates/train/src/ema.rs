//! An exponential moving average (EMA) of the weights.

use crate::{Learner, Result};

/// A learner that keeps the average itself, beside its weights, so that neither has to leave the device.
pub trait MovingAverage<S> {
    /// Makes the average equal to the weights.
    fn reset(&mut self) -> Result<()>;

    /// `average += rate * (weight - average)`.
    fn update(&mut self, rate: f32) -> Result<()>;

    /// A snapshot with the average in place of the trained weights.
    fn snapshot(&mut self) -> Result<S>;
}

/// As in PyTorch's `AveragedModel`, the first update is a copy.
pub(crate) struct Ema {
    decay: f64,
    is_started: bool,
    /// The average in the learner's flat layout, unless the learner keeps it.
    slices: Vec<Vec<f32>>,
}

impl Ema {
    pub fn new(decay: f64) -> Self {
        Self { decay, is_started: false, slices: Vec::new() }
    }

    pub fn is_started(&self) -> bool {
        self.is_started
    }

    /// Makes the average equal to the learner's weights.
    pub fn copy_from(&mut self, learner: &mut impl Learner) -> Result<()> {
        self.is_started = true;
        self.with(learner, |average| average.reset())
    }

    /// Moves the average as far as so many steps at the learner's present weights would.
    pub fn update(&mut self, learner: &mut impl Learner, steps: usize) -> Result<()> {
        if !self.is_started {
            return self.copy_from(learner);
        }
        let rate = (1.0 - self.decay.powf(steps as f64)) as f32;
        self.with(learner, |average| average.update(rate))
    }

    /// A snapshot of the averaged model.
    pub fn snapshot<L: Learner>(&mut self, learner: &mut L) -> Result<L::Snapshot> {
        if self.is_started { self.with(learner, |average| average.snapshot()) } else { learner.snapshot() }
    }

    fn with<L: Learner, T>(
        &mut self,
        learner: &mut L,
        action: impl FnOnce(&mut dyn MovingAverage<L::Snapshot>) -> T,
    ) -> T {
        match learner.moving_average() {
            Some(own) => action(own),
            None => action(&mut OnHost { learner, slices: &mut self.slices }),
        }
    }
}

/// The average of any learner's weights, by way of [`Learner::visit_parameters`].
struct OnHost<'a, L> {
    learner: &'a mut L,
    slices: &'a mut Vec<Vec<f32>>,
}

impl<L: Learner> OnHost<'_, L> {
    fn with_each(&mut self, action: impl Fn(&mut [f32], &mut [f32])) {
        let mut slices = self.slices.iter_mut();
        self.learner.visit_parameters(&mut |weights| {
            if let Some(averages) = slices.next() {
                action(averages, weights);
            }
        });
    }
}

impl<L: Learner> MovingAverage<L::Snapshot> for OnHost<'_, L> {
    fn reset(&mut self) -> Result<()> {
        self.slices.clear();
        self.learner.visit_parameters(&mut |weights| self.slices.push(weights.to_vec()));
        Ok(())
    }

    fn update(&mut self, rate: f32) -> Result<()> {
        self.with_each(|averages, weights| {
            for (average, weight) in averages.iter_mut().zip(&*weights) {
                *average += rate * (weight - *average);
            }
        });
        Ok(())
    }

    /// Only the learner can unpack its layout, so the average is lent to it.
    fn snapshot(&mut self) -> Result<L::Snapshot> {
        self.with_each(<[f32]>::swap_with_slice);
        let snapshot = self.learner.snapshot();
        self.with_each(<[f32]>::swap_with_slice);
        snapshot
    }
}
