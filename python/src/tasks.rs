//! What the commands do: training, scoring, inspecting and running.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Mutex;

use onnxfit::runner::{self, Hook, Launcher, Learner, Outcome, Replica, Workers};
use onnxfit::session::GraphLearner;
use onnxfit::{EvalOptions, TrainOptions, Training};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde_json::{Value, json};

use crate::arrays::{to_dict, to_tensors};
use crate::error::{OrRaise, Raised, bad_input};
use crate::given::{self, Own};
use crate::hook::PythonHook;
use crate::json::{from_python, to_python};
use crate::learner::PythonLearner;
use crate::loader::Loader;
use crate::lock;
use crate::session::{Builder, optimizer, session_options};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Interrupt>()?;
    module.add_class::<LoadedModel>()?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    module.add_function(wrap_pyfunction!(devices, module)?)?;
    module.add_function(wrap_pyfunction!(evaluate, module)?)?;
    module.add_function(wrap_pyfunction!(forward_log, module)?)?;
    module.add_function(wrap_pyfunction!(inspect, module)?)?;
    module.add_function(wrap_pyfunction!(train, module)?)?;
    module.add_function(wrap_pyfunction!(train_graph, module)?)?;
    module.add_function(wrap_pyfunction!(train_learner, module)?)
}

/// Stops work that runs on another thread.
#[pyclass(frozen, module = "onnxfit._native")]
pub struct Interrupt(pub runner::Interrupt);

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
    own: Own<'py>,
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
    let Outcome { reason, progress, loss, metrics, best, baselines, test, best_model, last_model, .. } = outcome;
    let [best_model, last_model] = [best_model, last_model].map(|path| Some(path?.to_string_lossy().into_owned()));
    json!({
        "reason": reason.to_string(), "progress": progress, "loss": loss, "metrics": metrics, "best": best,
        "best_model": best_model, "last_model": last_model, "baselines": baselines, "test": test,
    })
}

#[pyfunction]
fn train<'py>(
    py: Python<'py>,
    model: Option<PathBuf>,
    data: &Bound<'py, PyAny>,
    val: Vec<Bound<'py, PyAny>>,
    run: Surroundings<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let (raised, options, interrupt) = (Raised::default(), run.options()?, run.interrupt.get().0.clone());
    let (data, val) = (given::data(data, &raised)?, val.iter().map(|data| given::data(data, &raised)));
    let val = val.collect::<PyResult<Vec<_>>>()?;
    let options = if val.is_empty() { options } else { options.val(val) };
    let options = run.own.loss(&raised).into_iter().fold(options, TrainOptions::loss_graph);
    let options = run.own.metrics(&raised).into_iter().fold(options, TrainOptions::metric);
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

/// The first is trained on, and the others validate.
type Loaders<'py> = Vec<(String, Bound<'py, Loader>)>;

#[pyfunction]
fn train_learner<'py>(
    adapter: &Bound<'py, PyAny>,
    loaders: Loaders<'py>,
    run: Surroundings<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let raised = Raised::default();
    let learner = PythonLearner::new(adapter, &raised)?;
    run_learner(|_, _| Ok(learner), loaders, run, &raised)
}

#[pyfunction]
fn train_graph<'py>(
    builder: &Builder,
    rule: &Bound<'py, PyAny>,
    settings: &Bound<'py, PyAny>,
    loaders: Loaders<'py>,
    run: Surroundings<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let (raised, optimizer, options) = (Raised::default(), optimizer(rule)?, session_options(settings)?);
    let metrics = run.own.metrics(&raised);
    let learner = |workers: &Workers, data: &mut onnxfit_data::Loader| {
        let learner = GraphLearner::new(&builder.0, optimizer, &options.worker(workers), data)?;
        Ok(metrics.into_iter().fold(learner, GraphLearner::metric))
    };
    run_learner(learner, loaders, run, &raised)
}

fn run_learner<'py, L: Learner + Replica>(
    learner: impl FnOnce(&Workers, &mut onnxfit_data::Loader) -> onnxfit::Result<L> + Send,
    loaders: Loaders<'py>,
    run: Surroundings<'py>,
    raised: &Raised,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, options) = (run.options.py(), run.options()?);
    let (hooks, interrupt) = (run.hooks(raised)?, run.interrupt.get().0.clone());
    let taken = loaders.iter().map(|(name, loader)| Ok((name.clone(), loader.get().take(py)?)));
    let mut validation = taken.collect::<PyResult<Vec<_>>>()?;
    if validation.is_empty() {
        return Err(bad_input("there is no data to train on"));
    }
    let (progress, launcher) = (run.progress, launcher(run.worker_command));
    let outcome = py.detach(|| {
        let (_, data) = validation.remove(0);
        let hooks = hooks.into_iter().map(|hook| Box::new(hook) as Box<dyn Hook<L>>);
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
    data: &Bound<'py, PyAny>,
    results: Option<PathBuf>,
    options: &Bound<'py, PyAny>,
    own: Own<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, raised) = (options.py(), Raised::default());
    let (data, options) = (given::data(data, &raised)?, own.eval_options(options, &raised)?);
    let metrics = py.detach(|| match results {
        Some(results) => onnxfit::evaluate_with_results(model, data, results, &options),
        None => onnxfit::evaluate(model, data, &options),
    });
    to_python(py, metrics.map_err(|error| raised.exception_for(&error))?)
}

#[pyfunction]
fn inspect<'py>(model_or_data: &Bound<'py, PyAny>, options: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let (py, raised, options) = (options.py(), Raised::default(), from_python::<EvalOptions>(options)?);
    let given = given::data(model_or_data, &raised)?;
    to_python(py, py.detach(|| onnxfit::inspect(given, &options)).map_err(|error| raised.exception_for(&error))?)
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
