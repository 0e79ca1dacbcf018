//! Code that watches a run and steers it.

use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Baseline, Details, Error, Learner, Metrics, Result};

/// Where a run stands.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Progress {
    /// The number of finished updates.
    pub step: u64,
    /// The number of finished epochs.
    pub epoch: u64,
    /// The number of finished updates in this epoch.
    pub step_in_epoch: u64,
    /// The number of samples learned from.
    pub samples: u64,
    /// The length of an epoch. Data that does not give it has none until the first epoch ends.
    pub steps_per_epoch: Option<u64>,
    /// The length of the run, if it is known.
    pub total_steps: Option<u64>,
    /// The learning rate of the step under way, or else of the latest one.
    pub lr: f64,
    /// The time so far, over all resumes.
    pub timing: Timing,
}

impl Progress {
    /// The number of epochs, with the finished share of this one.
    pub fn fractional_epoch(&self) -> f64 {
        self.epoch as f64 + self.steps_per_epoch.map_or(0.0, |steps| self.step_in_epoch as f64 / steps.max(1) as f64)
    }

    /// Whether the finished steps are a multiple of `steps`. Never true for 0.
    pub fn every_steps(&self, steps: u64) -> bool {
        self.step > 0 && self.step.is_multiple_of(steps)
    }

    /// Whether the finished epochs are a multiple of `epochs`, for use in [`Hook::after_epoch`]. Never true for 0.
    pub fn every_epochs(&self, epochs: u64) -> bool {
        self.epoch > 0 && self.epoch.is_multiple_of(epochs)
    }
}

/// Where the training thread's time went, in seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Timing {
    /// Waiting for batches.
    pub data: f64,
    /// In the learner's steps.
    pub learning: f64,
    /// Taking snapshots and waiting for their scores.
    pub evaluation: f64,
    /// Copying state for checkpoints and waiting for the disk.
    pub saving: f64,
    /// In hooks and in the runner itself.
    pub other: f64,
}

impl Timing {
    /// The wall-clock time.
    pub fn total(&self) -> f64 {
        self.data + self.learning + self.evaluation + self.saving + self.other
    }

    /// The times at this share of the way to `later`.
    pub(crate) fn towards(self, later: Self, share: f64) -> Self {
        let between = |account: fn(&Self) -> f64| account(&self) + share * (account(&later) - account(&self));
        Self {
            data: between(|timing| timing.data),
            learning: between(|timing| timing.learning),
            evaluation: between(|timing| timing.evaluation),
            saving: between(|timing| timing.saving),
            other: between(|timing| timing.other),
        }
    }
}

/// Why a run ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StopReason {
    /// It reached its epochs or steps.
    Completed,
    /// Its metric no longer improved. A resume does not train further.
    EarlyStopping,
    /// Its time ran out.
    TimeLimit,
    /// The signal with this number came.
    Signal(i32),
    /// A hook asked, for this reason.
    Hook(String),
}

impl fmt::Display for StopReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Completed => f.write_str("finished"),
            Self::EarlyStopping => f.write_str("stopped early, as the metric no longer improved"),
            Self::TimeLimit => f.write_str("stopped at the time limit"),
            Self::Signal(signal) => write!(f, "stopped by signal {signal}"),
            Self::Hook(reason) => write!(f, "stopped: {reason}"),
        }
    }
}

/// The training loss over a stretch of steps.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct LossReport {
    /// The last step of the stretch, counted from 1.
    pub step: u64,
    /// The fractional epoch at its end.
    pub epoch: f64,
    /// The mean loss per sample.
    pub loss: f64,
    /// The learning rate of its last step.
    pub lr: f64,
    /// The run's time at its end.
    pub seconds: f64,
}

/// How one snapshot did on one validation set.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Score<Stats> {
    /// The name of the set.
    pub dataset: String,
    /// The learner's statistics.
    pub stats: Stats,
    /// Their metrics.
    pub metrics: Metrics,
    /// Their details for the report.
    pub details: Details,
    /// The constant answer's metrics on the same set.
    pub(crate) constant: Option<Metrics>,
}

/// How one snapshot did on every validation set.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Evaluation<Stats> {
    /// The step at which the snapshot was taken.
    pub step: u64,
    /// One for each set, in order. The first picks the best model.
    pub scores: Vec<Score<Stats>>,
    /// Whether this is the best evaluation so far. The [starting model](crate::StartingModel) is not among them.
    pub is_best: bool,
}

/// What hooks have asked for, and the runner has yet to do.
#[derive(Default)]
pub(crate) struct Requests {
    pub stop: Option<StopReason>,
    pub checkpoint: bool,
    pub evaluation: bool,
    pub loss: Option<LossReport>,
}

impl Requests {
    pub fn stop(&mut self, reason: StopReason) {
        if self.stop.is_none() || reason == StopReason::EarlyStopping {
            self.stop = Some(reason);
        }
    }
}

/// A hook's view of the run. Hooks ask, and the runner acts between steps.
pub struct Context<'a, L> {
    pub(crate) learner: &'a mut L,
    pub(crate) progress: &'a mut Progress,
    pub(crate) requests: &'a mut Requests,
    pub(crate) folder: Option<&'a Path>,
    pub(crate) worker: usize,
    pub(crate) baselines: &'a [Baseline],
    /// Whether the best model is still the one from before the first step.
    pub(crate) is_start_best: bool,
}

impl<L> Context<'_, L> {
    /// Where the run stands.
    pub fn progress(&self) -> &Progress {
        self.progress
    }

    /// The model being trained.
    pub fn learner(&mut self) -> &mut L {
        self.learner
    }

    /// The run folder, if this run has one.
    pub fn folder(&self) -> Option<&Path> {
        self.folder
    }

    /// Whether this is the worker that should log and write files.
    pub fn is_main_worker(&self) -> bool {
        self.worker == 0
    }

    /// Sets the learning rate, until it is set again.
    pub fn set_lr(&mut self, lr: f64) {
        self.progress.lr = lr;
    }

    /// Asks for the run to end. The first reason given stands, but early stopping prevails: it outlasts a resume.
    pub fn request_stop(&mut self, reason: StopReason) {
        self.requests.stop(reason);
    }

    /// Asks for a checkpoint.
    pub fn request_checkpoint(&mut self) {
        self.requests.checkpoint = true;
    }

    /// Asks for a snapshot to be saved as the last model and scored. A step is evaluated at most once.
    pub fn request_evaluation(&mut self) {
        self.requests.evaluation = true;
    }

    /// Has every hook told that this was the mean loss since the previous report.
    pub fn report_loss(&mut self, loss: f64) {
        let progress = &*self.progress;
        let (epoch, seconds) = (progress.fractional_epoch(), progress.timing.total());
        self.requests.loss = Some(LossReport { step: progress.step, epoch, loss, lr: progress.lr, seconds });
    }
}

/// Declares [`Hook`]'s events and their forwarding by [`MainWorkerOnly`] from one list.
macro_rules! hook_with_events {
    ($($(#[$doc:meta])* fn $event:ident($($argument:ident: $type:ty),*);)*) => {
        /// Code that the runner calls, on the training thread, as the run goes. An error ends the run.
        #[allow(unused_variables)]
        pub trait Hook<L: Learner> {
            /// The name under which the hook's state is saved. A run has one hook of each name.
            fn name(&self) -> &str;

            /// Hooks with a lower number are called first; equal ones, in the order in which they were added.
            fn priority(&self) -> i32 {
                0
            }

            /// Whether every earlier evaluation must have arrived when [`before_evaluation`](Self::before_evaluation)
            /// is called. A hook that lets scores steer the run says so, and acts only there: then timing changes
            /// nothing.
            fn waits_for_evaluations(&self) -> bool {
                false
            }

            /// The number of steps between this hook's requests, if it is fixed. Hogwild's workers, which otherwise
            /// meet a few times a second, then meet at each multiple of it.
            fn period(&self) -> Option<u64> {
                None
            }

            $($(#[$doc])* fn $event(&mut self, run: &mut Context<'_, L>, $($argument: $type),*) -> Result<()> {
                Ok(())
            })*

            /// What a checkpoint should keep of this hook.
            fn state(&mut self) -> Result<Value> {
                Ok(Value::Null)
            }

            /// Takes back a state other than null, ahead of [`before_run`](Self::before_run).
            fn load_state(&mut self, state: Value) -> Result<()> {
                Ok(())
            }
        }

        impl<L: Learner, H: Hook<L>> Hook<L> for MainWorkerOnly<H> {
            fn name(&self) -> &str {
                self.0.name()
            }

            fn priority(&self) -> i32 {
                self.0.priority()
            }

            fn waits_for_evaluations(&self) -> bool {
                self.0.waits_for_evaluations()
            }

            fn period(&self) -> Option<u64> {
                self.0.period()
            }

            $(fn $event(&mut self, run: &mut Context<'_, L>, $($argument: $type),*) -> Result<()> {
                if run.is_main_worker() { self.0.$event(run, $($argument),*) } else { Ok(()) }
            })*

            fn state(&mut self) -> Result<Value> {
                self.0.state()
            }

            fn load_state(&mut self, state: Value) -> Result<()> {
                self.0.load_state(state)
            }
        }
    };
}

/// A hook that gets its events only on the main worker.
#[derive(Debug)]
pub struct MainWorkerOnly<H>(pub H);

hook_with_events! {
    /// The run starts or resumes.
    fn before_run();
    /// An epoch starts. A resume within the epoch does not repeat this.
    fn before_epoch();
    /// A batch is ready. This is the place to set the learning rate.
    fn before_step();
    /// The weights were updated, from this many samples.
    fn after_step(stats: &L::Stats, samples: usize);
    /// An epoch ended.
    fn after_epoch();
    /// A hook has reported the training loss.
    fn on_loss(report: &LossReport);
    /// A snapshot is about to be taken for an evaluation that a hook asked for.
    fn before_evaluation();
    /// Scores have arrived. They come in the order of their steps, but when they come depends on timing.
    fn on_evaluation(evaluation: &Evaluation<L::Stats>);
    /// The starting model's scores have arrived.
    #[doc(hidden)]
    fn on_starting_scores(scores: &[Score<L::Stats>]);
    /// A checkpoint is safely on disk, in this folder.
    fn on_checkpoint(path: &Path);
    /// Training is over and its last checkpoint taken; the closing evaluation follows. A signal skips this.
    fn after_last_step();
    /// The run has ended without an error, and its models are on disk.
    fn after_run(reason: &StopReason);
    /// The run is ending with this error.
    fn on_error(error: &Error);
}
