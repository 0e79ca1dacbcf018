//! `onnxfit train`.

use std::path::{Path, PathBuf};

use onnxfit::runner::{Interrupt, Launcher, StopReason};
use onnxfit::{Outcome, TrainOptions, Training};

use super::print;
use crate::Result;

/// The arguments of `onnxfit train`.
#[derive(clap::Args)]
#[command(override_usage = "onnxfit train [OPTIONS] [MODEL] <DATA>")]
pub struct Args {
    /// An ONNX file, or hf://OWNER/NAME[/FILE] (default: a starter that suits the data)
    model: Option<PathBuf>,
    /// A file, a folder or a glob
    // With clap's `allow_missing_positional`, no option could stand between the two paths.
    #[arg(required_unless_present = "model")]
    data: Option<PathBuf>,
    /// A TOML file of options, such as a run's config.toml; those given here win
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    options: TrainOptions,
}

pub fn run(args: Args, launcher: Launcher) -> Result<u8> {
    let configured = args.config.map(TrainOptions::from_file).transpose()?.unwrap_or_default();
    let interrupt = Interrupt::on_signals()?;
    let options = args.options.or(configured);
    let training = match (args.model, args.data) {
        (Some(model), Some(data)) => Training::new(model, data, options),
        (first, second) => Training::starter(first.or(second).unwrap_or_default(), options),
    };
    let outcome = training.interrupt(interrupt).launcher(launcher).progress(true).run()?;
    if let (StopReason::Signal(_) | StopReason::TimeLimit, Some(folder)) =
        (&outcome.reason, outcome.last_model.as_deref().and_then(Path::parent))
    {
        tracing::info!("the run is saved; to go on, give the same command with --out {} --resume", folder.display());
    }
    match (print(&summary(&outcome)), outcome.exit_code()) {
        (Err(failure), 0) => Err(failure),
        // After SIGHUP there is no terminal to write to.
        (_, code) => Ok(code),
    }
}

/// A line for each saved model, with its scores on the first validation set, and one for the test part.
fn summary(outcome: &Outcome) -> String {
    let best = outcome.best.as_ref().map_or(&[][..], |best| &best.metrics);
    // After a signal, the latest scores are those of an earlier model.
    let last = if outcome.exit_code() == 0 { &outcome.metrics[..] } else { &[] };
    let models = [(&outcome.last_model, last), (&outcome.best_model, best)];
    let lines = models.into_iter().filter_map(|(path, scores)| {
        let scores = scores.first().map_or(String::new(), |(name, metrics)| format!("  {name}: {metrics}"));
        Some(format!("{}{scores}\n", path.as_ref()?.display()))
    });
    let tested = outcome.best_model.as_ref().or(outcome.last_model.as_ref()).zip(outcome.test.as_ref());
    lines.chain(tested.map(|(path, metrics)| format!("{}  test: {metrics}\n", path.display()))).collect()
}
