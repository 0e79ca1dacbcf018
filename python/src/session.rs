//! Builders, sessions and the gradient check.

use std::path::PathBuf;
use std::sync::Mutex;

use onnxfit::Precision;
use onnxfit::session::{self, Device, Harness, Op, Optimizer, Pass, PassLevel, Return, SessionOptions};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use serde::Deserialize;

use crate::arrays::{borrowed, dtype_named, to_array, to_dict, to_tensor, to_tensors};
use crate::error::{OrRaise, bad_input};
use crate::json::from_python;
use crate::lock;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Attribute>()?;
    module.add_class::<Builder>()?;
    module.add_class::<Session>()?;
    module.add_function(wrap_pyfunction!(check_gradients, module)?)
}

/// The value among `choices` that has this name.
fn choose<T: Copy>(what: &str, name: &str, choices: &[(&str, T)]) -> PyResult<T> {
    choices.iter().find(|(own, _)| *own == name).map(|&(_, value)| value).ok_or_else(|| {
        let names = Vec::from_iter(choices.iter().map(|&(own, _)| own));
        bad_input(format!("there is no {what} `{name}`; the choices are {}", names.join(", ")))
    })
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Returned {
    Named(String),
    EveryN(usize),
}

#[derive(Deserialize)]
struct Settings {
    anchors: Vec<(String, Returned)>,
    batches_per_step: usize,
    accumulate: usize,
    clip_norm: f64,
    seed: u64,
    device: String,
    precision: String,
    threads: Option<usize>,
    passes: String,
    switched: Vec<(String, bool)>,
}

pub fn session_options(settings: &Bound<'_, PyAny>) -> PyResult<SessionOptions> {
    const RETURNS: [(&str, Return); 3] = [("all", Return::All), ("final", Return::Final), ("sum", Return::Sum)];
    const LEVELS: [(&str, PassLevel); 3] =
        [("none", PassLevel::None), ("minimal", PassLevel::Minimal), ("all", PassLevel::All)];
    const PASSES: [(&str, Pass); 4] = [
        ("dead_code", Pass::DeadCode),
        ("fold_constants", Pass::FoldConstants),
        ("simplify", Pass::Simplify),
        ("common_subexpressions", Pass::CommonSubexpressions),
    ];
    let settings: Settings = from_python(settings)?;
    let mut options = SessionOptions::new()
        .batches_per_step(settings.batches_per_step)
        .accumulate(settings.accumulate)
        .clip_norm(settings.clip_norm)
        .seed(settings.seed)
        .device(settings.device.parse::<Device>().or_raise()?)
        .precision(choose("precision", &settings.precision, &[("f32", Precision::F32), ("bf16", Precision::Bf16)])?)
        .passes(choose("level of passes", &settings.passes, &LEVELS)?);
    for (name, returned) in settings.anchors {
        let returned = match returned {
            Returned::Named(kind) => choose("way to return an anchor", &kind.to_lowercase(), &RETURNS)?,
            Returned::EveryN(period) => Return::EveryN(period),
        };
        options = options.anchor(name, returned);
    }
    for (pass, is_on) in settings.switched {
        options = options.pass(choose("pass", &pass, &PASSES)?, is_on);
    }
    Ok(settings.threads.into_iter().fold(options, SessionOptions::threads))
}

#[derive(Deserialize)]
struct OptimizerSettings {
    rule: String,
    lr: f64,
    weight_decay: f64,
    #[serde(default)]
    momentum: f64,
    #[serde(default)]
    nesterov: bool,
    betas: Option<(f64, f64)>,
    alpha: Option<f64>,
    eps: Option<f64>,
}

pub fn optimizer(settings: &Bound<'_, PyAny>) -> PyResult<Optimizer> {
    type Make = fn(f64) -> Optimizer;
    const RULES: [(&str, Make); 5] = [
        ("sgd", Optimizer::sgd),
        ("adam", Optimizer::adam),
        ("adamw", Optimizer::adamw),
        ("adagrad", Optimizer::adagrad),
        ("rmsprop", Optimizer::rmsprop),
    ];
    let settings: OptimizerSettings = from_python(settings)?;
    let mut optimizer = choose("optimizer", &settings.rule, &RULES)?(settings.lr).weight_decay(settings.weight_decay);
    if settings.momentum != 0.0 {
        optimizer =
            if settings.nesterov { Optimizer::nesterov } else { Optimizer::momentum }(optimizer, settings.momentum);
    }
    optimizer = settings.betas.into_iter().fold(optimizer, |optimizer, (first, second)| optimizer.betas(first, second));
    Ok(settings.eps.into_iter().fold(settings.alpha.into_iter().fold(optimizer, Optimizer::alpha), Optimizer::eps))
}

/// The value of an operator's attribute.
#[pyclass(frozen, module = "onnxfit._native")]
struct Attribute(session::Attribute);

#[pymethods]
impl Attribute {
    #[new]
    fn new(kind: &str, value: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self(match kind {
            "int" => value.extract::<i64>()?.into(),
            "float" => value.extract::<f32>()?.into(),
            "str" => value.extract::<String>()?.as_str().into(),
            "ints" => value.extract::<Vec<i64>>()?.into(),
            "floats" => value.extract::<Vec<f32>>()?.into(),
            "strs" => Vec::from_iter(value.extract::<Vec<String>>()?.iter().map(String::as_str)).into(),
            "dtype" => to_tensor("the attribute", value)?.dtype().into(),
            _ => (&to_tensor("the attribute", value)?).into(),
        }))
    }
}

#[pyclass(module = "onnxfit._native")]
pub struct Builder(pub session::Builder);

#[pymethods]
impl Builder {
    #[new]
    fn new(opset: u32) -> Self {
        Self(session::Builder::with_opset(opset))
    }

    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        py.detach(|| session::Builder::load(path)).map(Self).or_raise()
    }

    #[staticmethod]
    fn from_bytes(py: Python<'_>, data: &[u8]) -> PyResult<Self> {
        py.detach(|| session::Builder::from_bytes(data)).map(Self).or_raise()
    }

    #[staticmethod]
    fn from_parts(graph: &[u8], notes: &str, defaults: &Bound<'_, PyAny>) -> PyResult<Self> {
        session::Builder::from_parts(graph.into(), notes, to_tensors(defaults)?.into_iter().collect())
            .map(Self)
            .or_raise()
    }

    fn to_parts<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyBytes>, String, Bound<'py, PyDict>)> {
        let (graph, notes, defaults) = self.0.to_parts().or_raise()?;
        Ok((PyBytes::new(py, &graph), notes, to_dict(py, defaults)?))
    }

    /// An array of the value's type, and its shape.
    fn type_of<'py>(&self, py: Python<'py>, value: &str) -> PyResult<(Bound<'py, PyAny>, Vec<Option<usize>>)> {
        let (dtype, shape) = self.0.type_of(value).or_raise()?;
        Ok((to_array(py, onnxfit::Tensor::zeros(dtype, [1]))?, shape))
    }

    fn opset(&self) -> u32 {
        self.0.opset()
    }

    fn inputs(&self) -> Vec<String> {
        self.0.inputs()
    }

    fn outputs(&self) -> Vec<String> {
        self.0.outputs()
    }

    fn push_prefix(&mut self, prefix: &str) {
        self.0.push_prefix(prefix);
    }

    fn pop_prefix(&mut self) {
        self.0.pop_prefix();
    }

    fn input(&mut self, name: &str, dtype: &str, shape: Vec<i64>) -> PyResult<String> {
        let dtype = dtype_named(dtype).ok_or_else(|| bad_input(format!("the input `{name}` cannot hold {dtype}")))?;
        Ok(self.0.input(name, dtype, &shape))
    }

    fn set_default(&mut self, name: &str, data: &Bound<'_, PyAny>) -> PyResult<()> {
        to_tensor(name, data).map(|data| self.0.set_default(name, &data))
    }

    fn weight(&mut self, name: &str, initial: &Bound<'_, PyAny>) -> PyResult<String> {
        Ok(self.0.weight(name, &to_tensor(name, initial)?))
    }

    fn constant(&mut self, value: &Bound<'_, PyAny>) -> PyResult<String> {
        Ok(self.0.constant(&to_tensor("the constant", value)?))
    }

    fn set_trainable(&mut self, name: &str, trainable: bool) {
        self.0.set_trainable(name, trainable);
    }

    fn op(
        &mut self,
        op_type: &str,
        inputs: Vec<String>,
        count: usize,
        name: &str,
        domain: &str,
        attributes: Vec<(String, Py<Attribute>)>,
    ) -> Vec<String> {
        let op = Op::new(op_type).named(name).domain(domain);
        let op = attributes.iter().fold(op, |op, (name, value)| op.with(name, value.get().0.clone()));
        self.0.multi_op(op, &Vec::from_iter(inputs.iter().map(String::as_str)), count)
    }

    fn loss(&mut self, kind: &str, prediction: &str, target: &str) -> PyResult<String> {
        type Add = fn(&mut session::Builder, &str, &str) -> String;
        const LOSSES: [(&str, Add); 4] = [
            ("mean_squared_error", session::Builder::mean_squared_error),
            ("mean_absolute_error", session::Builder::mean_absolute_error),
            ("binary_cross_entropy", session::Builder::binary_cross_entropy),
            ("cross_entropy", session::Builder::cross_entropy),
        ];
        Ok(choose("loss", kind, &LOSSES)?(&mut self.0, prediction, target))
    }

    /// `build` adds to this same object, so the graph is put back into it for the length of the call.
    fn subgraph(this: &Bound<'_, Self>, build: &Bound<'_, PyAny>) -> PyResult<Attribute> {
        let (mut builder, mut failure) = (std::mem::take(&mut this.borrow_mut().0), None);
        let graph = builder.subgraph(|builder| {
            std::mem::swap(builder, &mut this.borrow_mut().0);
            let outputs = build.call0().and_then(|outputs| outputs.extract::<Vec<String>>());
            std::mem::swap(builder, &mut this.borrow_mut().0);
            outputs.map_err(|exception| failure = Some(exception)).unwrap_or_default()
        });
        this.borrow_mut().0 = builder;
        failure.map_or(Ok(Attribute(graph)), Err)
    }

    fn output(&mut self, value: &str) {
        self.0.output(value);
    }

    fn remove_output(&mut self, name: &str) -> PyResult<()> {
        self.0.remove_output(name).or_raise()
    }

    fn set_loss(&mut self, value: &str) {
        self.0.set_loss(value);
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.0.save(path)).or_raise()
    }

    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &py.detach(|| self.0.to_bytes()).or_raise()?))
    }
}

#[pyclass(frozen, module = "onnxfit._native")]
struct Session(Mutex<session::Session>);

impl Session {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut session::Session) -> onnxfit::Result<T> + Send,
    ) -> PyResult<T> {
        py.detach(|| work(&mut lock(&self.0))).or_raise()
    }
}

#[pymethods]
impl Session {
    #[new]
    fn new(
        py: Python<'_>,
        builder: &Builder,
        rule: Option<&Bound<'_, PyAny>>,
        settings: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let (optimizer, options) = (rule.map(optimizer).transpose()?, session_options(settings)?);
        let session = py.detach(|| match optimizer {
            Some(optimizer) => session::Session::training(&builder.0, optimizer, &options),
            None => session::Session::inference(&builder.0, &options),
        });
        Ok(Self(Mutex::new(session.or_raise()?)))
    }

    fn prepare(&self, inputs: &Bound<'_, PyAny>) -> PyResult<()> {
        let tensors = to_tensors(inputs)?;
        self.with(inputs.py(), |session| session.prepare(&borrowed(&tensors)))
    }

    fn run<'py>(&self, inputs: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
        let tensors = to_tensors(inputs)?;
        to_dict(inputs.py(), self.with(inputs.py(), |session| session.run(&borrowed(&tensors)))?)
    }

    fn compilations(&self, py: Python<'_>) -> PyResult<usize> {
        self.with(py, |session| Ok(session.compilations()))
    }

    fn set_optimizer(&self, rule: &Bound<'_, PyAny>) -> PyResult<()> {
        let optimizer = optimizer(rule)?;
        self.with(rule.py(), |session| session.set_optimizer(optimizer))
    }

    fn read_weights<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        to_dict(py, self.with(py, |session| session.read_weights())?)
    }

    fn write_weights(&self, weights: &Bound<'_, PyAny>) -> PyResult<()> {
        let tensors = to_tensors(weights)?.into_iter().collect();
        self.with(weights.py(), |session| session.write_weights(&tensors))
    }

    fn optimizer_state<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        to_dict(py, self.with(py, session::Session::optimizer_state)?)
    }

    fn load_optimizer_state(&self, state: &Bound<'_, PyAny>) -> PyResult<()> {
        let tensors = to_tensors(state)?.into_iter().collect();
        self.with(state.py(), |session| session.load_optimizer_state(&tensors))
    }

    fn reset_weights(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, session::Session::reset_weights)
    }

    fn to_builder(&self, py: Python<'_>) -> PyResult<Builder> {
        self.with(py, |session| session.to_builder()).map(Builder)
    }
}

#[pyfunction]
fn check_gradients(
    builder: &Builder,
    settings: &Bound<'_, PyAny>,
    inputs: &Bound<'_, PyAny>,
    tolerance: f64,
) -> PyResult<f64> {
    let (options, tensors) = (session_options(settings)?, to_tensors(inputs)?);
    let copy = |own: &mut session::Builder| {
        *own = builder.0.clone();
        None::<String>
    };
    let check = || Harness::training(copy).options(options).tolerance(tolerance).check_gradients(&borrowed(&tensors));
    inputs.py().detach(check).or_raise()
}
