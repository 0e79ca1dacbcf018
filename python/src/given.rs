//! What Python gives in the place of a file: a reader, a loss and metrics.

use std::path::PathBuf;

use onnxfit::{Data, EvalOptions, Goal, Loss, Metric, Tensor};
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::arrays::to_array;
use crate::error::Raised;
use crate::json::from_python;
use crate::reader::PythonReader;
use crate::session::Builder;

/// `source` is a path, an `onnxfit._data.Copy`, the name of a table with that of its one column and its strings, or an
/// `onnxfit._reader.Adapter`.
pub fn data(source: &Bound<'_, PyAny>, raised: &Raised) -> PyResult<Data> {
    if source.is_instance_of::<PyString>() {
        return source.extract::<PathBuf>().map(Data::from);
    }
    if let Ok((path,)) = source.extract::<(PathBuf,)>() {
        return Ok(Data::copy(&path));
    }
    if let Ok((name, column, cells)) = source.extract::<(String, String, Vec<String>)>() {
        return Ok(Data::column(&name, column, cells));
    }
    Ok(Data::reader(PythonReader::new(source, raised.clone())?))
}

/// An `onnxfit._own.Own`.
#[derive(FromPyObject)]
pub struct Own<'py> {
    build_loss: Option<Bound<'py, PyAny>>,
    /// Each one's name, whether higher is better, and its function.
    metrics: Vec<(String, bool, Bound<'py, PyAny>)>,
}

impl Own<'_> {
    pub fn loss(&self, raised: &Raised) -> Option<Loss> {
        let (build, raised) = (self.build_loss.clone()?.unbind(), raised.clone());
        Some(Loss::with_shapes(move |builder, output, target| {
            let loss = raised.call(|py| {
                let lent = Bound::new(py, Builder(std::mem::take(builder)))?;
                let loss = build.bind(py).call1((&lent, output, target)).and_then(|loss| loss.extract::<String>());
                *builder = std::mem::take(&mut lent.borrow_mut().0);
                loss
            });
            Ok(loss?)
        }))
    }

    pub fn metrics(&self, raised: &Raised) -> Vec<Metric> {
        let metric = |(name, is_higher, function): &(String, bool, Bound<'_, PyAny>)| {
            let (function, raised) = (function.clone().unbind(), raised.clone());
            let score = move |output: &Tensor, target: &Tensor| {
                let score = raised.call(|py| {
                    let arrays = (to_array(py, output.clone())?, to_array(py, target.clone())?);
                    function.bind(py).call1(arrays)?.extract::<f64>()
                });
                Ok(score?)
            };
            Metric::new(name, if *is_higher { Goal::Higher } else { Goal::Lower }, score)
        };
        self.metrics.iter().map(metric).collect()
    }

    /// The options in `given`, with these.
    pub fn eval_options(&self, given: &Bound<'_, PyAny>, raised: &Raised) -> PyResult<EvalOptions> {
        let options = self.loss(raised).into_iter().fold(from_python(given)?, EvalOptions::loss_graph);
        Ok(self.metrics(raised).into_iter().fold(options, EvalOptions::metric))
    }
}
