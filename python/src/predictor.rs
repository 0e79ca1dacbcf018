//! A model that is loaded once, and answers many calls.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use onnxfit::{EvalOptions, Predictions};
use pyo3::prelude::*;
use serde::Deserialize;

use crate::error::{OrRaise, Raised};
use crate::given::data;
use crate::json::{from_python, to_python};
use crate::tasks::Interrupt;

/// How often a long call looks for Ctrl-C.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// What the rows are to hold.
#[derive(Deserialize)]
struct Wanted {
    min_score: Option<f64>,
    top_k: Option<i64>,
    embeddings: bool,
    out: Option<PathBuf>,
}

#[pyclass(frozen, module = "onnxfit._native")]
pub struct Predictor(onnxfit::Predictor);

#[pymethods]
impl Predictor {
    #[new]
    fn new(model: PathBuf, options: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (py, options) = (options.py(), from_python::<EvalOptions>(options)?);
        py.detach(|| onnxfit::Predictor::load(model, &options)).map(Self).or_raise()
    }

    fn predict<'py>(
        &self,
        inputs: Vec<Bound<'py, PyAny>>,
        wanted: &Bound<'py, PyAny>,
        interrupt: &Interrupt,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, raised, Wanted { min_score, top_k, embeddings, out }) =
            (wanted.py(), Raised::default(), from_python(wanted)?);
        let inputs = inputs.iter().map(|input| data(input, &raised)).collect::<PyResult<Vec<_>>>()?;
        let (mut signalled, mut looked) = (Ok(()), Instant::now());
        let rows = py.detach(|| {
            let rows = min_score.into_iter().fold(self.0.predict(inputs), Predictions::min_score);
            let rows = top_k.into_iter().fold(rows, |rows, count| rows.top_k(count.max(0) as usize));
            let rows = out.into_iter().fold(if embeddings { rows.embeddings() } else { rows }, Predictions::out);
            let rows = rows.take_while(|_| {
                if looked.elapsed() > SIGNAL_INTERVAL {
                    (signalled, looked) =
                        (Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(())), Instant::now());
                }
                signalled.is_ok() && interrupt.0.signal().is_none()
            });
            rows.collect::<onnxfit::Result<Vec<_>>>()
        });
        signalled?;
        to_python(py, rows.map_err(|error| raised.exception_for(&error))?)
    }
}
