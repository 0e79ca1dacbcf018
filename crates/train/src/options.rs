//! The standard run.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use onnxfit_data::Loader;

use crate::hooks::{
    Checkpoints, EarlyStopping, Evaluate, Interval, LearningRate, LossReports, MetricsLog, ProgressBar, Report,
    TensorBoard, TimeLimit,
};
use crate::{
    Error, Interrupt, Learner, MainWorkerOnly, Replica, Result, RunFolder, Runner, Schedule, Settings, StartingModel,
    Workers,
};

/// The options of [`Runner::standard`]. Make them with [`new`](Self::new), then set the fields that differ.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunOptions {
    /// The number of epochs. With `steps` too, the run ends at whichever comes first.
    pub epochs: Option<u64>,
    /// The number of updates.
    pub steps: Option<u64>,
    /// The number of parts that each batch is cut into.
    pub accumulate: usize,
    /// The number of evaluations in a row with no new best after which the run stops. 0 turns this off.
    pub patience: u64,
    /// How long this process may train.
    pub time_limit: Option<Duration>,
    /// The highest learning rate.
    pub lr: f64,
    /// The learning rate's shape.
    pub schedule: Schedule,
    /// The number of steps over which the learning rate rises.
    pub warmup: u64,
    /// The decay of the moving average of the weights. 0 turns it off.
    pub ema: f64,
    /// The steps between evaluations. `None` is each epoch, and 0 is only at the end.
    pub eval_every: Option<u64>,
    /// The metric that picks the best model. `None` is the learner's default.
    pub best_by: Option<String>,
    /// What is done with the model as it is before the first step. By default, nothing.
    pub starting_model: StartingModel,
    /// The steps between checkpoints. `None` is the default of [`Checkpoints`], and 0 is only at the end.
    pub checkpoint_every: Option<u64>,
    /// The number of checkpoints to keep. 0 keeps them all.
    pub keep_checkpoints: usize,
    /// The run folder. With none, nothing is written.
    pub out: Option<PathBuf>,
    /// Whether to go on with the run in `out`, if there is one.
    pub resume: bool,
    /// What `config.toml` and the report record, and what a resume is checked against.
    pub settings: Settings,
    /// What stops the run cleanly. A program passes [`Interrupt::on_signals`].
    pub interrupt: Interrupt,
    /// Whether to show progress and scores on standard error.
    pub progress: bool,
}

impl RunOptions {
    /// A run at this constant learning rate, evaluated each epoch, with no length and no folder.
    pub fn new(lr: f64) -> Self {
        Self {
            epochs: None,
            steps: None,
            accumulate: 1,
            patience: 0,
            time_limit: None,
            lr,
            schedule: Schedule::Constant,
            warmup: 0,
            ema: 0.0,
            eval_every: None,
            best_by: None,
            starting_model: StartingModel::Ignored,
            checkpoint_every: None,
            keep_checkpoints: 2,
            out: None,
            resume: false,
            settings: Settings::default(),
            interrupt: Interrupt::default(),
            progress: true,
        }
    }
}

impl<L: Learner + Replica> Runner<L> {
    /// The [standard](Self::standard) run, on many workers. Each of them calls this with the same arguments, and
    /// with loaders that are not yet split. Only the main worker has the run folder.
    pub fn parallel(
        mut workers: Workers,
        learner: L,
        data: Loader,
        validation: Vec<(String, Loader)>,
        mut options: RunOptions,
    ) -> Result<Self> {
        if !workers.is_main() {
            (options.out, options.resume) = (None, false);
        }
        workers.facts.extend(options.settings.binding());
        workers.facts.insert("the learning rate".into(), options.lr.to_string());
        let runner = Self::standard(learner, data, validation, options).inspect_err(|error| workers.fail(error))?;
        Ok(runner.workers(workers))
    }
}

impl<L: Learner> Runner<L> {
    /// A run with the built-in hooks that `options` call for. This claims the run folder; more hooks can be added.
    ///
    /// `validation` holds named sets, of which the first picks the best model.
    pub fn standard(learner: L, data: Loader, validation: Vec<(String, Loader)>, options: RunOptions) -> Result<Self> {
        if options.resume && options.out.is_none() {
            return Err(Error::Options("--resume needs --out, to say which run to resume".into()));
        }
        let mut runner = Self::new(learner, data)
            .hook(LearningRate::new(options.lr, options.schedule).warmup(options.warmup))
            .hook(LossReports::default())
            .hook(Evaluate::new(options.eval_every.map_or(Interval::Epochs(1), Interval::Steps)));
        runner = runner.accumulate(options.accumulate).ema(options.ema).keep_checkpoints(options.keep_checkpoints);
        runner = options.epochs.into_iter().fold(runner, Self::epochs);
        runner = options.steps.into_iter().fold(runner, Self::steps);
        runner = options.best_by.into_iter().fold(runner, Self::best_by).interrupt(options.interrupt);
        runner = runner.starting_model(options.starting_model);
        for (name, data) in validation {
            runner = runner.validate(name, data);
        }
        if let Some(patience) = NonZeroU64::new(options.patience) {
            runner = runner.hook(EarlyStopping::new(patience));
        }
        if let Some(limit) = options.time_limit {
            runner = runner.hook(TimeLimit::new(limit));
        }
        if options.progress {
            runner = runner.hook(MainWorkerOnly(ProgressBar::default()));
        }
        runner.check()?;
        let Some(out) = options.out else { return Ok(runner) };
        Ok(runner
            .folder(RunFolder::open(out, &options.settings, options.resume)?)
            .hook(options.checkpoint_every.map(Interval::Steps).map(Checkpoints::new).unwrap_or_default())
            .hook(MainWorkerOnly(MetricsLog::default()))
            .hook(MainWorkerOnly(TensorBoard::default()))
            .hook(MainWorkerOnly(Report::default())))
    }
}
