//! Synchronous steps: each worker learns from its share of a batch, and all make the same update.

use onnxfit_data::Batch;
use serde::{Deserialize, Serialize};

use super::replica::{AsReplica, Averages};
use crate::learner::{Learnt, gather, merge_all};
use crate::{Learner, Result, Step, Workers};

/// What a worker made of its share.
#[derive(Serialize, Deserialize)]
struct Share<Stats> {
    learnt: Learnt<Stats>,
    samples: usize,
    terms: u64,
    lr: f64,
}

/// Takes the synchronous steps of one worker.
pub(crate) struct Lockstep<L> {
    replica: AsReplica<L>,
}

impl<L: Learner> Lockstep<L> {
    pub fn new(learner: &mut L, replica: AsReplica<L>) -> Result<Self> {
        replica(learner).prepare()?;
        Ok(Self { replica })
    }

    /// Gives the whole batch's statistics and its number of samples, which may be 0. The main worker's rate is used.
    ///
    /// If a worker is lost, the learner is as it was before.
    pub fn step(
        &self,
        workers: &mut Workers,
        learner: &mut L,
        share: &Batch,
        step: &Step,
        parts: usize,
    ) -> Result<Learnt<(L::Stats, usize)>> {
        let mut averages = Averages::of((self.replica)(learner));
        let learnt = gather(learner, share, step, parts, |own| Ok(workers.exchange(own)?.concat()))?;
        // Whatever can fail must do so before the exchange, which is where the others can hear of it.
        (self.replica)(learner).gradients()?;
        let own = Share { learnt, samples: share.len(), terms: (self.replica)(learner).terms(), lr: step.lr };
        let summed = self.sum(workers, learner, &mut averages, own);
        if let Ok(Ok((_, whole))) = &summed
            && whole.samples > 0
        {
            let replica = (self.replica)(learner);
            if replica.terms() == 0 && whole.samples != step.samples {
                // The gradients were divided by a count that included the samples which other workers skipped.
                let factor = step.samples as f32 / whole.samples as f32;
                replica.gradients()?.into_iter().flatten().for_each(|gradient| *gradient *= factor);
            }
            learner.apply(&Step { number: step.number, ..*whole })?;
        } else {
            let replica = (self.replica)(learner);
            averages.restore(replica);
            replica.gradients()?.into_iter().for_each(|gradients| gradients.fill(0.0));
            replica.set_terms(0);
        }
        Ok(summed?.map(|(stats, whole)| (stats, whole.samples)))
    }

    fn sum(
        &self,
        workers: &mut Workers,
        learner: &mut L,
        averages: &mut Averages,
        own: Share<L::Stats>,
    ) -> Result<Learnt<(L::Stats, Step)>> {
        let own_samples = own.samples;
        let shares = workers.exchange(own)?;
        let whole = Step::new(0, shares[0].lr, shares.iter().map(|share| share.samples).sum());
        let terms = shares.iter().map(|share| share.terms).sum();
        let learnt = shares.into_iter().filter(|share| share.samples > 0).map(|share| share.learnt);
        let stats = match learnt.collect::<Learnt<Vec<_>>>() {
            Ok(all) => merge_all(all).unwrap_or_else(|| learner.empty_stats()),
            Err(divergence) => return Ok(Err(divergence)),
        };
        let replica = (self.replica)(learner);
        averages.merge(workers, replica, own_samples as f32 / whole.samples.max(1) as f32, true)?;
        replica.set_terms(terms);
        Ok(Ok((stats, whole)))
    }
}
