//! The command line, for the binary and for the Python package.

mod arguments;
mod coco;
mod devices;
mod eval;
mod inspect;
mod log;
mod predict;
mod run;
mod train;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, Write};
use std::sync::Mutex;
use std::thread;

use clap::{Parser, Subcommand};
use onnxfit::runner::Launcher;
use onnxfit::runner::hooks::print_above_progress;
use onnxfit::{Error, ErrorKind, Result};

pub use log::log_to;
pub use onnxfit_runtime::memory::Allocator;

const EXAMPLES: &str = "\
Examples:
  onnxfit train table.csv --target price
  onnxfit train resnet18.onnx photos/
  onnxfit eval runs/photos/best.onnx more-photos/
  onnxfit predict runs/photos/best.onnx cat.jpg";

/// Trains ONNX models: a model and a data set go in, a better model comes out
#[derive(Parser)]
#[command(name = "onnxfit", bin_name = "onnxfit", version, max_term_width = 120, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Train a model on a data set
    #[command(allow_negative_numbers = true, args_override_self = true)]
    Train(Box<train::Args>),
    /// Score a model on a data set
    Eval(eval::Args),
    /// Print a model's answer for each sample, as JSON Lines
    Predict(predict::Args),
    /// Show what would train in a model and why, or what a data set holds
    Inspect(inspect::Args),
    /// Run a model on arrays, and save all its outputs
    Run(run::Args),
    /// Score a COCO results file against the ground truth
    Coco(coco::Args),
    /// List the CPU's instruction set and each GPU
    Devices(devices::Args),
}

fn execute(command: Command, launcher: Launcher) -> Result<u8> {
    match command {
        Command::Train(args) => return train::run(*args, launcher),
        Command::Eval(args) => eval::run(&args)?,
        Command::Predict(args) => predict::run(&args)?,
        Command::Inspect(args) => inspect::run(args)?,
        Command::Run(args) => run::run(&args)?,
        Command::Coco(args) => print(&coco::run(&args)?)?,
        Command::Devices(args) => print(&devices::run(&args)?)?,
    }
    Ok(0)
}

/// Runs the command, whose own name is the first argument, and gives its exit code. It takes over the process's signals.
///
/// `program` is what starts this command again, for workers.
pub fn run(arguments: impl IntoIterator<Item = OsString>, program: &[OsString]) -> u8 {
    Allocator::exit_on_failure();
    log_to(show);
    let arguments = arguments::restored(arguments);
    // The parser quotes what it refuses, so it words its error from arguments that have no credentials.
    let masked = arguments.iter().map(|argument| arguments::masked(argument));
    let cli = Cli::try_parse_from(&arguments)
        .unwrap_or_else(|error| Cli::try_parse_from(masked).err().unwrap_or(error).exit());
    let launcher = arguments::launcher(program, &arguments);
    with_usual_stack(|| execute(cli.command, launcher)).unwrap_or_else(|error| {
        let message = arguments::masked_in(error.to_string(), &arguments);
        let note =
            if error.kind() == ErrorKind::Internal { "\nThis is a bug in onnxfit. Please report it." } else { "" };
        // With standard error closed, the exit code is all that is left to say.
        let _ = writeln!(io::stderr(), "error: {message}{note}");
        if error.is_bad_input() { 2 } else { 1 }
    })
}

/// A run reads its data several times, and each pass finds the same bad samples. Those are named once.
fn show(is_warning: bool, line: &str) {
    static SKIPPED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let is_new = || SKIPPED.lock().map_or(true, |mut skipped| skipped.insert(line.into()));
    if !line.starts_with("skipped ") || is_new() {
        print_above_progress(format!("{}{line}\n", if is_warning { "warning: " } else { "" }).as_bytes());
    }
}

/// The limits on how deeply a file may nest are set for a main thread on Unix. That of Windows has only 1 MiB.
fn with_usual_stack(work: impl FnOnce() -> Result<u8> + Send) -> Result<u8> {
    if cfg!(unix) {
        return work();
    }
    thread::scope(|scope| {
        let started = thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, work);
        let thread = started.map_err(|cause| Error::wrapping(ErrorKind::System, cause))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Writes to standard output. A reader that has left, as `head` does, is no failure.
fn print(text: &str) -> Result<()> {
    print_if_read(text).map(drop)
}

/// As [`print`], and says whether the reader is still there.
fn print_if_read(text: &str) -> Result<bool> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::new(ErrorKind::System, format_args!("cannot write to standard output: {error}"))
                .with_source(error))
        }
        written => Ok(written.is_ok()),
    }
}
