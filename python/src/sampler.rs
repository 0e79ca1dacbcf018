//! A sampler that is a Python object: an `onnxfit._samplers.Adapter`.

use onnxfit_data::sampler::{Draw, Sampler};
use onnxfit_data::{Error, Result};
use pyo3::prelude::*;

use crate::error::Raised;
use crate::reader::call_from_loader;

pub struct PythonSampler {
    adapter: Py<PyAny>,
    raised: Raised,
    name: String,
}

impl PythonSampler {
    pub fn new(adapter: &Bound<'_, PyAny>, raised: &Raised) -> PyResult<Self> {
        Ok(Self {
            name: adapter.getattr("name")?.extract()?,
            adapter: adapter.clone().unbind(),
            raised: raised.clone(),
        })
    }

    fn call<T>(&self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T> {
        call_from_loader(|py| {
            call(self.adapter.bind(py)).map_err(|exception| Error::Reader(self.raised.keep(exception)))
        })
    }
}

impl std::fmt::Debug for PythonSampler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

impl Sampler for PythonSampler {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn order(&self, draw: &mut Draw<'_>) -> Result<Vec<usize>> {
        let weights = Vec::from_iter((0..draw.count).map(draw.weight));
        self.call(|adapter| adapter.call_method1("order", (weights, draw.rng.bits()))?.extract())
    }

    /// If this raises, so does `order`, which reports it.
    fn draws(&self, count: usize) -> usize {
        self.call(|adapter| adapter.call_method1("draws", (count,))?.extract()).unwrap_or(count)
    }
}
