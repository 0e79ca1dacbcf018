//! What the commands do: training, scoring, predicting, inspecting and running.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Mutex;

use onnxfit::runner::{self, Hook, Launcher, Outcome};
use onnxfit::{EvalOptions, Predictions, TrainOptions, Training};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde_json::{Value, json};

use crate::arrays::{to_dict, to_tensors};
use crate::error::{OrRaise, Raised, bad_input};
use crate::hook::PythonHook;
use crate::json::{from_python, to_python};
use crate::learner::PythonLearner;
use crate::loader::Loader;
use crate::lock;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Interrupt>()?;
    module.add_class::<LoadedModel>()?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    module.add_function(wrap_pyfunction!(devices, module)?)?;
    module.add_function(wrap_pyfunction!(evaluate, module)?)?;
    module.add_function(wrap_pyfunction!(forward_log, module)?)?;
    module.add_function(wrap_pyfunction!(inspect, module)?)?;
    module.add_function(wrap_pyfunction!(predict, module)?)?;
    module.add_function(wrap_pyfunction!(train, module)?)?;
    module.add_function(wrap_pyfunction!(train_learner, module)?)
}

/// Stops work that runs on another thread.
#[pyclass(frozen, module = "onnxfit._native")]
struct Interrupt(runner::Interrupt);

#[pymethods]
impl Interrupt {
    #[new]
    fn new() -> Self {
        Self(runner::Interrupt::default())
    }

    fn send(&self, signal: i32) {
        self.0.raise(signal);
    }
}

/// Sends the library's notes and warnings to the logger `onnxfit`.
#[pyfunction]
fn forward_log() {
    onnxfit::commands::log_to(|is_warning, line| {
        Python::try_attach(|py| {
            let logger = py.import("logging").and_then(|logging| logging.call_method1("getLogger", ("onnxfit",)));
            let logged =
                logger.and_then(|logger| logger.call_method1(if is_warning { "warning" } else { "info" }, (line,)));
            logged.map(drop).unwrap_or_else(|exception| exception.write_unraisable(py, None));
        });
    });
}

fn launcher(command: Vec<OsString>) -> Launcher {
    command.split_first().map(|(program, arguments)| Launcher::new(program, arguments)).unwrap_or_default()
}

/// Runs the `onnxfit` command, whose workers are started by `program`. Gives its exit code.
#[pyfunction]
fn command(py: Python<'_>, arguments: Vec<OsString>, program: Vec<OsString>) -> u8 {
    py.detach(|| onnxfit::commands::run(arguments, &program))
}

#[pyfunction]
fn devices(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    to_python(py, &py.detach(onnxfit::devices).or_raise()?)
}

/// What a run needs besides its model and its data: an `onnxfit._tasks.Surroundings`.
#[derive(FromPyObject)]
struct Surroundings<'py> {
    options: Bound<'py, PyAny>,
    config: Option<PathBuf>,
    hooks: Vec<Bound<'py, PyAny>>,
    interrupt: Bound<'py, Interrupt>,
    progress: bool,
    worker_command: Vec<OsString>,
}

impl Surroundings<'_> {
    fn options(&self) -> PyResult<TrainOptions> {
        let configured = self.config.as_ref().map(TrainOptions::from_file).transpose().or_raise()?;
        Ok(from_python::<TrainOptions>(&self.options)?.or(configured.unwrap_or_default()))
    }

    fn hooks(&self, raised: &Raised) -> PyResult<Vec<PythonHook>> {
        self.hooks.iter().map(|adapter| PythonHook::new(adapter, raised)).collect()
    }
}

fn summary<L>(outcome: Outcome<L>) -> Value {
    let Outcome { reason, progress, loss, metrics, best, baselines, best_model, last_model, .. } = outcome;
    let [best_model, last_model] = [best_model, last_model].map(|path| Some(path?.to_string_lossy().into_owned()));
    json!({
        "reason": reason.to_string(), "progress": progress, "loss": loss, "metrics": metrics, "best": best,
        "best_model": best_model, "last_model": last_model, "baselines": baselines,
    })
}

#[pyfunction]
fn train<'py>(
    py: Python<'py>,
    model: Option<PathBuf>,
    data: PathBuf,
    run: Surroundings<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let (raised, options, interrupt) = (Raised::default(), run.options()?, run.interrupt.get().0.clone());
    let (hooks, progress, launcher) = (run.hooks(&raised)?, run.progress, launcher(run.worker_command));
    let outcome = py.detach(|| {
        let training = match model {
            Some(model) => Training::new(model, data, options),
            None => Training::starter(data, options),
        };
        let training = training.interrupt(interrupt).progress(progress).launcher(launcher);
        hooks.into_iter().fold(training, Training::hook).run().map(summary)
    });
    to_python(py, outcome.map_err(|error| raised.exception_for(&error))?)
}

/// `loaders` are named; the first is trained on, and the others validate.
#[pyfunction]
fn train_learner<'py>(
    adapter: &Bound<'py, PyAny>,
    loaders: Vec<(String, Bound<'py, Loader>)>,
    run: Surroundings<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, raised) = (adapter.py(), Raised::default());
    let (learner, options) = (PythonLearner::new(adapter, &raised)?, run.options()?);
    let (hooks, interrupt) = (run.hooks(&raised)?, run.interrupt.get().0.clone());
    let taken = loaders.iter().map(|(name, loader)| Ok((name.clone(), loader.get().take(py)?)));
    let mut validation = taken.collect::<PyResult<Vec<_>>>()?;
    if validation.is_empty() {
        return Err(bad_input("there is no data to train on"));
    }
    let (progress, launcher) = (run.progress, launcher(run.worker_command));
    let outcome = py.detach(|| {
        let (_, data) = validation.remove(0);
        let hooks = hooks.into_iter().map(|hook| Box::new(hook) as Box<dyn Hook<PythonLearner>>);
        let runner = options.runner(learner, (data, validation), interrupt, launcher, progress)?;
        Ok(summary(runner.hooks(hooks).run()?))
    });
    let exception = |error: onnxfit::Error| {
        let of_reader = loaders.iter().find_map(|(_, loader)| loader.get().raised.cause_of(&error));
        of_reader.unwrap_or_else(|| raised.exception_for(&error))
    };
    to_python(py, outcome.map_err(exception)?)
}

#[pyfunction]
fn evaluate<'py>(
    model: PathBuf,
    data: PathBuf,
    results: Option<PathBuf>,
    options: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, options) = (options.py(), from_python::<EvalOptions>(options)?);
    let metrics = py.detach(|| match results {
        Some(results) => onnxfit::evaluate_with_results(model, data, results, &options),
        None => onnxfit::evaluate(model, data, &options),
    });
    to_python(py, metrics.or_raise()?)
}

#[pyfunction]
fn predict<'py>(
    model: PathBuf,
    inputs: Vec<PathBuf>,
    options: &Bound<'py, PyAny>,
    min_score: Option<f64>,
    top_k: Option<i64>,
    out: Option<PathBuf>,
    interrupt: &Interrupt,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, options) = (options.py(), from_python::<EvalOptions>(options)?);
    let rows = py.detach(|| {
        let rows = min_score.into_iter().fold(onnxfit::predict(model, inputs, &options)?, Predictions::min_score);
        let rows = top_k.into_iter().fold(rows, |rows, count| rows.top_k(count.max(0) as usize));
        let rows = out.into_iter().fold(rows, Predictions::out).take_while(|_| interrupt.0.signal().is_none());
        rows.collect::<onnxfit::Result<Vec<_>>>()
    });
    to_python(py, rows.or_raise()?)
}

#[pyfunction]
fn inspect<'py>(path: PathBuf, options: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let (py, options) = (options.py(), from_python::<EvalOptions>(options)?);
    to_python(py, py.detach(|| onnxfit::inspect(path, &options)).or_raise()?)
}

#[pyclass(frozen, module = "onnxfit._native")]
struct LoadedModel(Mutex<onnxfit::LoadedModel>);

#[pymethods]
impl LoadedModel {
    #[new]
    fn new(py: Python<'_>, model: &[u8], device: &str, threads: Option<usize>) -> PyResult<Self> {
        let options = EvalOptions::new().device(device.parse().or_raise()?);
        let options = threads.into_iter().fold(options, EvalOptions::threads);
        Ok(Self(Mutex::new(py.detach(|| onnxfit::LoadedModel::from_bytes(model, &options)).or_raise()?)))
    }

    fn run<'py>(&self, inputs: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
        let tensors = to_tensors(inputs)?;
        to_dict(inputs.py(), inputs.py().detach(|| lock(&self.0).run(&tensors)).or_raise()?)
    }
}
