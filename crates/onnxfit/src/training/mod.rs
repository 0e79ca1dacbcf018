//! A whole training run, from a model, a data set and some options.

mod adapters;
mod freezing;
mod learners;
mod memory;
mod rates;
mod recipe;
mod restoring;
mod setup;
mod split;
mod start;
mod testing;
mod timing;
mod workers;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use onnxfit_data::Location;
use onnxfit_hub::Watcher;
use onnxfit_tasks::ModelLearner;
use onnxfit_train::{
    Hook, HookRegistry, Interrupt, Launcher, Learner, RunOptions, Runner, StartingModel, Statistics, Workers,
};
use serde::de::DeserializeOwned;

use crate::options::{Checksums, General, rules};
use crate::{Data, Result, TrainOptions};
use setup::Setup;
use start::Start;

/// How a run ended: its metrics, and the paths of its best and last model.
pub type Outcome = onnxfit_train::Outcome<ModelLearner>;

type Hooks = Vec<Box<dyn Hook<ModelLearner>>>;

/// Trains a model on a data set, and writes a run folder.
pub fn train(model: impl AsRef<Path>, data: impl Into<Data>, options: TrainOptions) -> Result<Outcome> {
    Training::new(model, data, options).run()
}

/// Trains the starter that suits a data set, as `onnxfit train DATA` does: a network that is built for a table or an
/// array, or a pretrained one from Hugging Face's hub for images or text.
pub fn train_starter(data: impl Into<Data>, options: TrainOptions) -> Result<Outcome> {
    Training::starter(data, options).run()
}

/// A run to which hooks can be added before it starts.
///
/// ```no_run
/// use onnxfit::runner::{Context, Hook, Result, StopReason};
/// use onnxfit::{ModelLearner, TrainOptions, Training};
///
/// struct StopOnRequest;
///
/// impl Hook<ModelLearner> for StopOnRequest {
///     fn name(&self) -> &str {
///         "stop-on-request"
///     }
///
///     fn after_epoch(&mut self, run: &mut Context<'_, ModelLearner>) -> Result<()> {
///         if std::path::Path::new("STOP").exists() {
///             run.request_stop(StopReason::Hook("there is a STOP file".into()));
///         }
///         Ok(())
///     }
/// }
///
/// Training::new("model.onnx", "table.csv", TrainOptions::new()).hook(StopOnRequest).run()?;
/// # Ok::<(), onnxfit::Error>(())
/// ```
#[must_use]
pub struct Training {
    /// `None` for a starter.
    model: Option<PathBuf>,
    data: Location,
    options: TrainOptions,
    hooks: Hooks,
    registry: HookRegistry<ModelLearner>,
    interrupt: Interrupt,
    launcher: Launcher,
    progress: bool,
}

impl Training {
    /// A run with the built-in hooks that shows no progress.
    pub fn new(model: impl AsRef<Path>, data: impl Into<Data>, options: TrainOptions) -> Self {
        Self { model: Some(model.as_ref().to_owned()), ..Self::starter(data, options) }
    }

    /// As [`new`](Self::new), with the [starter](train_starter) that suits the data.
    pub fn starter(data: impl Into<Data>, options: TrainOptions) -> Self {
        let (model, data) = (None, data.into().0);
        let (hooks, registry, interrupt, launcher) = Default::default();
        Self { model, data, options, hooks, registry, interrupt, launcher, progress: false }
    }

    /// Adds a hook, in place of any of the same name.
    pub fn hook(mut self, hook: impl Hook<ModelLearner> + 'static) -> Self {
        self.hooks.push(Box::new(hook));
        self
    }

    /// Lets a configuration's `[[hooks]]` table of this name stand for the hook that `make` builds from its other keys.
    pub fn register<Options: DeserializeOwned, H: Hook<ModelLearner> + 'static>(
        mut self,
        name: &str,
        make: impl Fn(Options) -> H + 'static,
    ) -> Self {
        self.registry.register(name, make);
        self
    }

    /// Stops cleanly when this is raised.
    pub fn interrupt(self, interrupt: Interrupt) -> Self {
        Self { interrupt, ..self }
    }

    /// How the other [workers](TrainOptions::workers) are started. Each must [`run`](Self::run) the same training.
    /// By default they run this program again, with the same arguments.
    pub fn launcher(self, launcher: Launcher) -> Self {
        Self { launcher, ..self }
    }

    /// Whether to show progress and scores on standard error.
    pub fn progress(self, progress: bool) -> Self {
        Self { progress, ..self }
    }

    /// Trains. The model, the data and the options are checked against each other before the run folder is made.
    ///
    /// With many workers, or under an MPI launcher, only the main process returns. The others exit when the run ends.
    pub fn run(self) -> Result<Outcome> {
        let (free_memory, mut launcher) = memory::free_at_start(self.launcher.clone());
        let watcher = Watcher { shows_progress: self.progress, is_interrupted: &|| self.interrupt.signal().is_some() };
        let found = self.options.check().and_then(|()| {
            let options = self.options.clone().resumed()?;
            Ok((Start::find((self.model.as_deref(), &self.data), &options, watcher, &mut launcher)?, options))
        });
        // Even a process that is about to fail joins the others, so that they are not left waiting.
        let mut workers = workers::start(found.as_ref().ok().map(|(_, options)| options), launcher)?;
        let given = found.as_ref().map(|(_, options)| options.common.clone()).unwrap_or_default();
        let prepared =
            found.and_then(|(start, options)| Ok((self.prepare(&start, options, &mut workers, free_memory)?, start)));
        let ((setup, run, configured), start) = prepared.inspect_err(|error| workers::fail(&mut workers, error))?;
        let folder = run.out.clone().unwrap_or_default();
        // The main worker holds its files for those that it may restart. The others exit without dropping anything.
        let start = workers.is_main().then_some(start);
        let runner = Runner::parallel(workers, setup.learner, setup.loader, setup.validation, run)?;
        start.iter().try_for_each(|start| start.keep_in(&folder))?;
        tracing::info!("run folder: {}", folder.display());
        let mut outcome = runner.hooks(configured).hooks(self.hooks).run()?;
        if setup.ends_with_test {
            testing::score(&mut outcome, &folder, &self.data, &given);
        }
        if self.options.profile == Some(true) {
            // The run is saved, so a reader that has left is no reason to fail.
            let _ = writeln!(io::stdout(), "{}", outcome.learner.profile());
        }
        Ok(outcome)
    }

    fn prepare(
        &self,
        start: &Start,
        mut options: TrainOptions,
        workers: &mut Workers,
        free_memory: usize,
    ) -> Result<(Setup, RunOptions, Hooks)> {
        let configured = self.registry.build(options.hooks.as_deref().unwrap_or_default())?;
        warn_of_replaced_options(&self.options, &configured);
        options.suit_own_loss()?;
        start.introduce(&mut options);
        workers::fill(&mut options, workers);
        memory::share(&mut options, workers, free_memory);
        let (mut setup, sample) = Setup::new(&start.path(), &self.data, options, workers)?;
        let part = workers::share_out(&mut setup, sample);
        memory::fit(&mut setup, part.clone())?;
        setup.learner.check_device(&part, &setup.cpu)?;
        let mut run = run_options(setup.spelt_out.clone(), &setup.learner, (&start.name, &self.data), setup.checksums)?;
        (run.interrupt, run.progress) = (self.interrupt.clone(), self.progress);
        run.starting_model = match setup.spelt_out.keep_start.filter(|_| !setup.learner.starts_blind()) {
            Some(true) => StartingModel::Competes,
            Some(false) => StartingModel::Scored,
            None => StartingModel::Ignored,
        };
        Ok((setup, run, configured))
    }
}

/// What the runner is to do, and what the run folder records.
fn run_options(
    mut options: TrainOptions,
    learner: &impl Learner,
    (model, data): (&Path, &Location),
    checksums: Checksums,
) -> Result<RunOptions> {
    let goals = learner.empty_stats().goals();
    options.best_by = options.best_by.or(goals.into_iter().next().map(|(name, _)| name));

    let mut run = RunOptions::new(options.lr.unwrap_or_default());
    (run.epochs, run.steps) = (options.epochs, options.steps);
    (run.eval_every, run.checkpoint_every) = (options.eval_every, options.checkpoint_every);
    let General { accumulate, patience, ema, keep_checkpoints, .. } = options.general();
    (run.accumulate, run.patience, run.ema, run.keep_checkpoints) = (accumulate, patience, ema, keep_checkpoints);
    (run.schedule, run.warmup) = (options.schedule.unwrap_or(run.schedule), options.warmup.unwrap_or(run.warmup));
    run.time_limit = options.time_limit.filter(|&seconds| seconds > 0.0).map(Duration::from_secs_f64);
    run.settings = options.settings(model, data, checksums)?;
    run.best_by = options.best_by;
    run.resume = options.resume.unwrap_or(false);
    run.out = Some(options.out.unwrap_or_else(|| free_folder(data)));
    Ok(run)
}

/// A `[[hooks]]` table takes the place of the standard hook of its name, and so of that one's options.
fn warn_of_replaced_options(given: &TrainOptions, configured: &Hooks) {
    let given = serde_json::to_value(given).unwrap_or_default();
    for rule in rules().into_iter().filter(|rule| !given[&rule.name].is_null()) {
        if let Some(name) = rule.hook.filter(|&name| configured.iter().any(|hook| hook.name() == name)) {
            tracing::warn!("--{} has no effect, since the [[hooks]] table `{name}` takes its place", rule.name);
        }
    }
}

/// `runs/<the data's name>`, with a number after it if that is taken. A glob goes by its folder.
fn free_folder(data: &Path) -> PathBuf {
    let mut names = data.ancestors().filter_map(Path::file_name).map(|name| name.to_string_lossy());
    let name = names.find(|name| !name.contains(['*', '?', '[', '{'])).unwrap_or_default();
    let stem = name.split('.').find(|part| !part.is_empty()).unwrap_or("data");
    let stem = if cfg!(windows) { crate::paths::allowed_on_windows(stem) } else { stem.into() };
    let mut folder = Path::new("runs").join(&stem);
    if folder.join("checkpoints").is_dir() {
        let folder = folder.display();
        tracing::info!("this is a new run; --out {folder} --resume would go on with the earlier one");
    }
    let mut number = 1;
    while folder.exists() {
        number += 1;
        folder.set_file_name(format!("{stem}-{number}"));
    }
    folder
}
