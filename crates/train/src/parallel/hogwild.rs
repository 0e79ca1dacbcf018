//! Hogwild: workers learn from whole batches, and change shared weights without waiting for each other.

use onnxfit_data::Batch;
use onnxfit_workers::SharedCounter;

use super::replica::{AsReplica, Averages};
use crate::learner::{Learnt, learn};
use crate::{Learner, Result, SharedFloats, Step, Workers};

/// The floats of a cache line. Each slice starts on one, so that a row of a table spans as few as it can.
const LINE: usize = 16;

/// One worker's hold on the shared weights.
pub(crate) struct Hogwild<L> {
    replica: AsReplica<L>,
    /// One for each of the learner's slices.
    shared: Vec<SharedFloats>,
    /// Each slice as it was before the step. `None` for those that the learner sees to by itself.
    before: Vec<Option<Vec<f32>>>,
    averages: Averages,
    /// The number of the next batch that nobody has taken.
    pub tickets: SharedCounter,
    /// Whether all workers' learners hold the shared weights.
    is_settled: bool,
}

impl<L: Learner> Hogwild<L> {
    /// Shares the main worker's weights. The others may use them after the next exchange.
    pub fn new(workers: &mut Workers, learner: &mut L, replica: AsReplica<L>) -> Result<Self> {
        let (mut places, mut end) = (Vec::new(), 0);
        learner.visit_parameters(&mut |weights| {
            places.push((end, weights.len()));
            end += weights.len().next_multiple_of(LINE);
        });
        let (all, tickets) = workers.share(end)?;
        let shared = Vec::from_iter(places.iter().map(|&(start, len)| all.slice(start, len)));
        let sparse = replica(learner).begin_hogwild(&shared, workers.count())?;
        let before = places.iter().enumerate().map(|(at, &(_, len))| (!sparse.contains(&at)).then(|| vec![0.0; len]));
        let (before, averages) = (before.collect(), Averages::of(replica(learner)));
        let mut hogwild = Self { replica, shared, before, averages, tickets, is_settled: true };
        if workers.is_main() {
            hogwild.each_slice(learner, |weights, shared, _| shared.write(0, weights));
        }
        Ok(hogwild)
    }

    /// Comes before steps, on every worker, whether or not it gets to take one.
    pub fn unsettle(&mut self) {
        self.is_settled = false;
    }

    pub fn step(&mut self, learner: &mut L, batch: &Batch, step: &Step, parts: usize) -> Result<Learnt<L::Stats>> {
        self.each_slice(learner, |weights, shared, before| {
            if let Some(before) = before {
                shared.read(0, before);
                weights.copy_from_slice(before);
            }
        });
        let learnt = learn(learner, batch, step, parts)?;
        if learnt.is_ok() {
            self.each_slice(learner, |weights, shared, before| {
                before.iter().for_each(|before| shared.add_change(0, before, weights));
            });
        }
        Ok(learnt)
    }

    /// Makes every worker's learner hold the same model. They may step again after the next exchange.
    pub fn settle(&mut self, workers: &mut Workers, learner: &mut L) -> Result<()> {
        if self.is_settled {
            return Ok(());
        }
        // In turn, since these changes reach whole tables, and two at once would undo much of each other.
        for worker in 0..workers.count() {
            if worker == workers.index() {
                (self.replica)(learner).catch_up()?;
            }
            workers.exchange(())?;
        }
        self.each_slice(learner, |weights, shared, _| shared.read(0, weights));
        self.averages.merge(workers, (self.replica)(learner), (workers.count() as f32).recip(), false)?;
        workers.exchange(())?;
        self.is_settled = true;
        Ok(())
    }

    /// Leaves the learner with the shared weights as its own. The other workers must be gone or at rest.
    pub fn end(mut self, learner: &mut L) -> Result<()> {
        if !self.is_settled {
            (self.replica)(learner).catch_up()?;
            self.each_slice(learner, |weights, shared, _| shared.read(0, weights));
        }
        (self.replica)(learner).end_hogwild();
        Ok(())
    }

    fn each_slice(&mut self, learner: &mut L, action: impl Fn(&mut [f32], &SharedFloats, &mut Option<Vec<f32>>)) {
        let mut slices = self.shared.iter().zip(&mut self.before);
        learner.visit_parameters(&mut |weights| {
            if let Some((shared, before)) = slices.next() {
                action(weights, shared, before);
            }
        });
    }
}
