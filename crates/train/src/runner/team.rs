//! A run on many workers. Each runs the whole loop, hooks included, and they agree on what to do between steps.
//!
//! The main worker holds all that a checkpoint would. When a worker dies, it undoes the step under way, starts new
//! workers and hands them that state.

use std::collections::BTreeMap;
use std::time::Duration;

use onnxfit_data::Fingerprint;
use serde::{Deserialize, Serialize};

use super::hogwild_rounds::Rounds;
use super::run::Run;
use crate::parallel::{AsReplica, Lockstep};
use crate::{Error, Learner, Parallel, Result, StopReason, Workers};

pub(super) struct Team<L> {
    pub workers: Workers,
    pub replica: AsReplica<L>,
    /// `None` while this worker trains alone.
    pub method: Option<Method<L>>,
    /// What was last agreed.
    signal: Option<i32>,
    is_steered: bool,
    pub round_steps: u64,
}

pub(super) enum Method<L> {
    Lockstep(Lockstep<L>),
    Hogwild(Box<Rounds<L>>),
}

impl<L> Team<L> {
    pub fn new(workers: Workers, replica: AsReplica<L>) -> Self {
        Self { workers, replica, method: None, signal: None, is_steered: false, round_steps: 1 }
    }
}

/// What one worker would do next.
#[derive(Serialize, Deserialize)]
struct Opinion {
    stop: Option<StopReason>,
    checkpoint: bool,
    evaluation: bool,
    signal: Option<i32>,
    is_steered: bool,
    /// Whether it has waited long enough for scores.
    is_late: bool,
    /// Whether it has scored its share for the oldest pending snapshot.
    has_scores: bool,
    round_steps: u64,
    new_skips: u64,
}

impl<L: Learner> Run<L> {
    pub(super) fn is_in_team(&self) -> bool {
        self.team.as_ref().is_some_and(|team| team.method.is_some())
    }

    pub(super) fn worker_count(&self) -> usize {
        self.team.as_ref().map_or(1, |team| team.workers.count())
    }

    pub(super) fn team(&mut self) -> &mut Team<L> {
        self.team.as_mut().expect("this is called only in a run with workers")
    }

    pub(super) fn workers(&mut self) -> &mut Workers {
        &mut self.team().workers
    }

    /// Among workers, a signal counts once all know of it.
    pub(super) fn signal(&self) -> Option<i32> {
        let agreed = self.team.as_ref().and_then(|team| team.signal);
        if self.is_in_team() { agreed } else { agreed.or(self.plan.interrupt.signal()) }
    }

    /// Whether a hook lets scores steer the run.
    pub(super) fn is_steered(&self) -> bool {
        self.team.as_ref().is_some_and(|team| team.is_steered)
            || self.hooks.iter().any(|hook| hook.waits_for_evaluations())
    }

    /// Brings all workers to where the main one stands, and shares out the data.
    pub(super) fn assemble(&mut self) -> Result<()> {
        if self.team.as_ref().is_none_or(|team| team.workers.is_alone()) {
            return Ok(());
        }
        let facts = self.facts()?;
        let Some(Team { workers, .. }) = &mut self.team else { return Ok(()) };
        workers.facts.extend(facts);
        workers.check_alike(&mut self.learner)?;
        let (index, count, parallel) = (workers.index(), workers.count(), workers.parallel());
        self.validation.split(index, count)?;
        self.hand_over()?;
        let method = match parallel {
            Parallel::Sync => {
                self.data.set_worker(index, count)?;
                let replica = self.team().replica;
                Method::Lockstep(Lockstep::new(&mut self.learner, replica)?)
            }
            Parallel::Hogwild => Method::Hogwild(Box::new(self.begin_rounds()?)),
        };
        self.team().method = Some(method);
        Ok(())
    }

    fn facts(&self) -> Result<BTreeMap<String, String>> {
        let plan = &self.plan;
        let shown = |limit: Option<u64>| limit.map_or("unset".into(), |limit| limit.to_string());
        let own = [
            ("the number of epochs", shown(plan.epochs)),
            ("the number of steps", shown(plan.steps)),
            ("the batch size", self.data.batch_size().to_string()),
            ("the number of batches in an epoch", shown(self.data.batches_per_epoch())),
            ("the EMA decay", plan.ema.to_string()),
        ];
        let mut facts = BTreeMap::from(own.map(|(name, value)| (name.to_owned(), value)));
        let mut add = |data: &str, fingerprint: &Fingerprint| -> Result<()> {
            let named: BTreeMap<String, String> = serde_json::from_value(serde_json::to_value(fingerprint)?)?;
            facts.extend(named.into_iter().map(|(name, value)| (format!("in {data}, {name}"), value)));
            Ok(())
        };
        add("the training data", self.data.fingerprint())?;
        for ((name, _), fingerprint) in self.validation.origins.iter().zip(&self.validation.fingerprints) {
            add(&format!("validation set `{name}`"), fingerprint)?;
        }
        Ok(facts)
    }

    /// Makes all workers' requests the same, and hands every hook the scores that all have their share of.
    /// Says whether any worker `is_late`.
    pub(super) fn agree(&mut self, is_late: bool) -> Result<bool> {
        loop {
            let own = Opinion {
                stop: self.requests.stop.clone(),
                checkpoint: self.requests.checkpoint,
                evaluation: self.requests.evaluation,
                signal: self.plan.interrupt.signal(),
                is_steered: self.is_steered(),
                is_late,
                has_scores: self.validation.has_scores(Duration::ZERO)?,
                round_steps: self.longest_round(),
                new_skips: self.new_skips(),
            };
            let all = self.workers().exchange(own)?;
            let any = |holds: fn(&Opinion) -> bool| all.iter().any(holds);
            self.requests.stop = None;
            all.iter().filter_map(|opinion| opinion.stop.clone()).for_each(|reason| self.requests.stop(reason));
            self.requests.checkpoint = any(|opinion| opinion.checkpoint);
            self.requests.evaluation = any(|opinion| opinion.evaluation);
            self.state.skipped += all.iter().map(|opinion| opinion.new_skips).sum::<u64>();
            let team = self.team.as_mut().expect("only workers agree");
            team.signal = team.signal.or(all.iter().find_map(|opinion| opinion.signal));
            team.is_steered = any(|opinion| opinion.is_steered);
            team.round_steps = all.iter().map(|opinion| opinion.round_steps).min().unwrap_or(1);
            if any(|opinion| !opinion.has_scores) {
                return Ok(any(|opinion| opinion.is_late));
            }
            // The hooks may answer with new requests, on which the workers must then agree.
            self.validation.merge(&mut team.workers)?;
            if let Some(scored) = self.validation.next(Duration::ZERO)? {
                self.receive(scored)?;
            }
        }
    }

    /// Takes one step or one of Hogwild's rounds, or ends the epoch.
    pub(super) fn advance_together(&mut self) -> Result<()> {
        if matches!(self.team().method, Some(Method::Hogwild(_))) {
            return self.round();
        }
        self.resume_point = Some(self.data.state());
        let Some(share) = self.timed(|timing| &mut timing.data, |run| run.data.next_batch())? else {
            self.resume_point = None;
            return self.end_epoch();
        };
        let step = self.begin_step(share.global_len())?;
        let take_step = |run: &mut Self| match &mut run.team {
            Some(Team { workers, method: Some(Method::Lockstep(lockstep)), .. }) => {
                lockstep.step(workers, &mut run.learner, &share, &step, run.plan.accumulate)
            }
            _ => unreachable!("the workers are synchronous"),
        };
        let learnt = self.timed(|timing| &mut timing.learning, take_step)?;
        let (stats, samples) = learnt.or_else(|divergence| self.diverge(&divergence, step.number))?;
        self.resume_point = None;
        if samples == 0 {
            return Ok(());
        }
        self.update_average(1)?;
        self.end_step(&stats, samples)
    }

    /// Goes on after `error` if it is the death of a worker, and otherwise gives it back.
    pub(super) fn recover(&mut self, mut error: Error) -> Result<()> {
        while matches!(error, Error::Workers(onnxfit_workers::Error::Died { .. })) {
            self.withdraw()?;
            if self.signal().is_some() {
                tracing::warn!("{error}");
                return Ok(());
            }
            let step = self.state.progress.step;
            self.workers().restart(&error, step)?;
            match self.assemble() {
                Ok(()) => return Ok(()),
                Err(next) => error = next,
            }
        }
        Err(error)
    }

    /// Makes this worker, whose fellows are gone, a run by itself, as of the last step that all had finished.
    fn withdraw(&mut self) -> Result<()> {
        if let Some(Method::Hogwild(rounds)) = self.team().method.take() {
            rounds.hogwild.end(&mut self.learner)?;
            self.snapshots.published = None;
        }
        if let Some(point) = self.resume_point.take() {
            self.data.load_state(&point)?;
            self.counted_skips = self.data.skipped();
        }
        self.validation.split(0, 1)
    }

    /// Ends the other workers after a run that went well.
    pub(super) fn disband(&mut self) -> Result<()> {
        if !self.is_in_team() {
            return Ok(());
        }
        self.workers().finish()?;
        self.withdraw()
    }

    /// Ends the other workers after an error. Says whether it is of a kind that leaves their model sound.
    pub(super) fn leave_team(&mut self, error: &Error) -> Result<bool> {
        let Some(team) = &mut self.team else { return Ok(false) };
        let is_sound = match error {
            // Such as new workers that were refused, since a file has changed.
            _ if team.method.is_none() => team.workers.count() > 1,
            Error::Data(_) | Error::Worker { .. } | Error::Workers(_) => true,
            _ => false,
        };
        if is_sound || team.method.is_some() {
            team.workers.fail(error);
            self.withdraw()?;
        }
        Ok(is_sound)
    }
}
