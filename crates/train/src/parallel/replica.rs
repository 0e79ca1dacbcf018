//! What a learner must add to train on many workers.

use crate::{Result, SharedFloats, Workers};

/// A [`Learner`](crate::Learner) of which each worker has a copy.
///
/// Synchronous workers each `accumulate` their share of a batch, unless it is empty. Their gradients are then added up,
/// and all `apply` the sum. So a gradient must either be divided by [`Step::samples`](crate::Step::samples) as it is
/// gathered, or in `apply` by the number of [`terms`](Self::terms).
///
/// Before each of its steps, a Hogwild worker gets the shared weights through `visit_parameters`. What the step has
/// changed is then added to them. The optimizer's state stays each worker's own.
pub trait Replica {
    /// The gradients gathered since the last update, in an order and a layout that is the same on every worker.
    fn gradients(&mut self) -> Result<Vec<&mut [f32]>>;

    /// Comes before synchronous steps, once all workers hold the same weights. It is the place to fix that layout.
    fn prepare(&mut self) -> Result<()> {
        Ok(())
    }

    /// The number of loss terms gathered since the last update, if `apply` divides by it.
    fn terms(&self) -> u64 {
        0
    }

    /// Takes the sum of all workers' [`terms`](Self::terms), ahead of `apply`.
    fn set_terms(&mut self, _terms: u64) {}

    /// What a forward pass changes, such as BatchNorm's statistics. The workers' changes are averaged.
    fn running_averages(&mut self) -> Vec<&mut [f32]> {
        Vec::new()
    }

    /// Comes before Hogwild's steps, with a copy in shared memory for each slice of `visit_parameters`. The copies
    /// are filled after this call, so it is the place to fix the weights' layout.
    ///
    /// Gives the positions of the slices whose shared copies the learner will read and update by itself, such as tables of
    /// which a step needs only a few rows. Its own copies of those are refreshed only before a snapshot.
    fn begin_hogwild(&mut self, _shared: &[SharedFloats], _workers: usize) -> Result<Vec<usize>> {
        Ok(Vec::new())
    }

    /// Makes any changes to the shared copies that the learner has put off.
    fn catch_up(&mut self) -> Result<()> {
        Ok(())
    }

    /// Lets go of the shared copies. The learner's own weights are up to date.
    fn end_hogwild(&mut self) {}
}

/// Lets code that knows only a `Learner` reach the rest.
pub(crate) type AsReplica<L> = fn(&mut L) -> &mut (dyn Replica + 'static);

/// The running averages as they were when all workers last had the same ones.
pub(super) struct Averages(Vec<f32>);

impl Averages {
    pub fn of(replica: &mut dyn Replica) -> Self {
        Self(replica.running_averages().concat())
    }

    /// Gives all workers the mean of their changes since then, in which this worker's has this weight.
    /// Averaging the values themselves would move, by rounding, even those that nobody has changed.
    /// `with_gradients` sums the gradients in the same collective.
    pub fn merge(
        &mut self,
        workers: &mut Workers,
        replica: &mut dyn Replica,
        weight: f32,
        with_gradients: bool,
    ) -> Result<()> {
        let mut changes = replica.running_averages().concat();
        changes.iter_mut().zip(&self.0).for_each(|(value, old)| *value = (*value - old) * weight);
        // A learner whose device has failed lends none, and says so at its next step.
        changes.resize(self.0.len(), 0.0);
        let mut parts = if with_gradients { replica.gradients()? } else { Vec::new() };
        parts.push(&mut changes);
        workers.sum(&mut parts)?;
        self.0.iter_mut().zip(changes).for_each(|(value, change)| *value += change);
        self.restore(replica);
        Ok(())
    }

    pub fn restore(&self, replica: &mut dyn Replica) {
        let mut rest = &self.0[..];
        for averages in replica.running_averages() {
            let own;
            (own, rest) = rest.split_at(averages.len());
            averages.copy_from_slice(own);
        }
    }
}
