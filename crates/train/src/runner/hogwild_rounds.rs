//! Hogwild within a run.
//!
//! In a round, workers draw batches from the queue and learn from them at their own pace, up to an agreed batch. Hooks
//! hear of all the round's steps, in order, before it and again after it. All else happens between rounds too.

use std::time::Instant;

use onnxfit_data::{Batch, LoaderState};
use serde::{Deserialize, Serialize};

use super::run::Run;
use super::team::{Method, Team};
use crate::learner::Learnt;
use crate::parallel::Hogwild;
use crate::{Learner, Progress, Result, Step};

/// At a round's end, a worker idles for half a step on average. A signal waits for that end too.
const ROUND_SECONDS: f64 = 0.25;
const MOST_STEPS: f64 = 4096.0;
const LEAST_STEPS_FOR_EACH_WORKER: u64 = 4;

pub(super) struct Rounds<L> {
    pub hogwild: Hogwild<L>,
    /// The number, within the epoch, of the next round's first batch.
    first: u64,
    /// A batch that was drawn for a later round.
    held: Option<Batch>,
    /// Whether the queue has nothing more for this worker in this epoch.
    is_drained: bool,
    /// The steps that would fill a round, at the latest one's speed.
    pace: u64,
}

#[derive(Serialize, Deserialize)]
struct Taken<Stats> {
    number: u64,
    lr: f64,
    samples: usize,
    learnt: Learnt<Stats>,
}

/// What one worker did in a round.
#[derive(Serialize, Deserialize)]
struct RoundReport<Stats> {
    steps: Vec<Taken<Stats>>,
    /// The position after the last of those.
    position: Option<LoaderState>,
    is_drained: bool,
}

impl<L: Learner> Run<L> {
    pub(super) fn begin_rounds(&mut self) -> Result<Rounds<L>> {
        let Team { workers, replica, .. } = self.team.as_mut().expect("only workers have rounds");
        let hogwild = Hogwild::new(workers, &mut self.learner, *replica)?;
        let (first, tickets) = (self.data.position().div_ceil(self.data.batch_size() as u64), hogwild.tickets.clone());
        if workers.is_main() {
            tickets.set(first);
        }
        self.data.set_tickets(move |_| tickets.draw());
        self.resume_point = Some(self.data.state());
        Ok(Rounds { hogwild, first, held: None, is_drained: false, pace: 0 })
    }

    fn rounds(&mut self) -> (&mut Rounds<L>, &mut L) {
        match &mut self.team {
            Some(Team { method: Some(Method::Hogwild(rounds)), .. }) => (rounds, &mut self.learner),
            _ => unreachable!("the workers are Hogwild's"),
        }
    }

    /// The most steps that this worker would have the next round take.
    pub(super) fn longest_round(&self) -> u64 {
        let Some(Team { method: Some(Method::Hogwild(rounds)), workers, .. }) = &self.team else { return 1 };
        let step = self.state.progress.step;
        let periods = self.hooks.iter().filter_map(|hook| hook.period()).filter(|&period| period > 0);
        let of_run = self.plan.steps.map(|steps| steps.saturating_sub(step));
        let of_epoch = self.data.batches_per_epoch().filter(|&all| all > rounds.first).map(|all| all - rounds.first);
        let limits = periods.map(|period| period - step % period).chain(of_run).chain(of_epoch);
        limits.fold(rounds.pace.max(LEAST_STEPS_FOR_EACH_WORKER * workers.count() as u64), u64::min)
    }

    /// Makes every worker's learner hold the same model, if it may not.
    pub(super) fn settle(&mut self) -> Result<()> {
        let settle = |run: &mut Self| match &mut run.team {
            Some(Team { method: Some(Method::Hogwild(rounds)), workers, .. }) => {
                rounds.hogwild.settle(workers, &mut run.learner)
            }
            _ => Ok(()),
        };
        self.timed(|timing| &mut timing.learning, settle)
    }

    pub(super) fn round(&mut self) -> Result<()> {
        let (length, start, clock) = (self.team().round_steps, self.state.progress.clone(), Instant::now());
        self.snapshots.published = None;
        let rates = self.rates(length)?;
        self.rounds().0.hogwild.unsettle();
        let own = self.take_own_steps(&rates)?;
        let reports = self.timed(|timing| &mut timing.learning, |run| run.workers().exchange(own))?;

        let is_epoch_over = reports.iter().all(|report| report.is_drained);
        let (steps, positions): (Vec<_>, Vec<_>) = reports.into_iter().map(|one| (one.steps, one.position)).unzip();
        let mut steps = Vec::from_iter(steps.into_iter().flatten());
        steps.sort_by_key(|taken| taken.number);
        let (count, rounds) = (steps.len(), self.rounds().0);
        rounds.first += length;
        rounds.pace = (count as f64 * ROUND_SECONDS / clock.elapsed().as_secs_f64()).min(MOST_STEPS) as u64;
        if let Some(position) = positions.into_iter().flatten().max_by_key(LoaderState::position) {
            self.resume_point = Some(position);
        }
        let end = self.state.progress.timing;
        for (Taken { lr, samples, learnt, .. }, done) in steps.into_iter().zip(1..) {
            let stats = learnt.or_else(|divergence| self.diverge(&divergence, self.state.progress.step))?;
            self.state.progress.lr = lr;
            self.state.progress.timing = start.timing.towards(end, f64::from(done) / count as f64);
            self.end_step(&stats, samples)?;
        }
        if is_epoch_over {
            self.begin_queue_anew();
            self.end_epoch()?;
        }
        if self.ema.is_some() && count > 0 {
            self.settle()?;
            self.update_average(count)?;
        }
        Ok(())
    }

    /// The rates of the next steps, as the main worker's hooks set them. They see the run as it will stand at each.
    fn rates(&mut self, length: u64) -> Result<Vec<f64>> {
        let Progress { step, step_in_epoch, .. } = self.state.progress;
        let rate = |ahead| {
            (self.state.progress.step, self.state.progress.step_in_epoch) = (step + ahead, step_in_epoch + ahead);
            self.begin_step(0).map(|step| step.lr)
        };
        let rates = (0..length).map(rate).collect::<Result<Vec<_>>>();
        (self.state.progress.step, self.state.progress.step_in_epoch) = (step, step_in_epoch);
        Ok(self.workers().exchange(rates?)?.swap_remove(0))
    }

    fn take_own_steps(&mut self, rates: &[f64]) -> Result<RoundReport<L::Stats>> {
        let (first, parts) = (self.rounds().0.first, self.plan.accumulate);
        let (mut steps, mut position) = (Vec::new(), None);
        while let Some(batch) = self.next_own_batch(first + rates.len() as u64)? {
            let (number, samples) = (batch.number(), batch.len());
            let step = Step::new(self.state.progress.step + number - first, rates[(number - first) as usize], samples);
            let take_step = |run: &mut Self| {
                let (rounds, learner) = run.rounds();
                rounds.hogwild.step(learner, &batch, &step, parts)
            };
            let learnt = self.timed(|timing| &mut timing.learning, take_step)?;
            let has_diverged = learnt.is_err();
            steps.push(Taken { number, lr: step.lr, samples, learnt });
            position = Some(self.data.state());
            if has_diverged {
                break;
            }
        }
        Ok(RoundReport { steps, position, is_drained: self.rounds().0.is_drained })
    }

    /// This worker's next batch, if its number is below `end`.
    fn next_own_batch(&mut self, end: u64) -> Result<Option<Batch>> {
        if matches!(self.rounds().0, Rounds { held: None, is_drained: false, .. }) {
            let drawn = self.timed(|timing| &mut timing.data, |run| run.data.next_batch())?;
            let rounds = self.rounds().0;
            (rounds.is_drained, rounds.held) = (drawn.is_none(), drawn);
        }
        Ok(self.rounds().0.held.take_if(|batch| batch.number() < end))
    }

    /// Nobody draws again before the workers have next agreed, by when all see the new count.
    fn begin_queue_anew(&mut self) {
        self.resume_point = Some(self.data.state());
        let is_main = self.plan.worker == 0;
        let rounds = self.rounds().0;
        (rounds.first, rounds.is_drained) = (0, false);
        if is_main {
            rounds.hogwild.tickets.set(0);
        }
    }
}
