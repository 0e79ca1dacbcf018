//! A learner that is a Python object: an `onnxfit._learner.Adapter`.

use std::path::Path;
use std::sync::Arc;

use onnxfit::runner::{Goal, Learner, Metrics, Replica, Result, Snapshot, Statistics, Step, Tensors};
use onnxfit_data::{Batch, write_npz};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use serde::{Deserialize, Serialize};

use crate::arrays::{to_dict, to_tensors};
use crate::error::Raised;

/// Sums of the means that a learner gives for its batches.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sums {
    samples: f64,
    sums: Metrics,
    /// Each metric that can pick the best model, and whether higher is better.
    goals: Vec<(String, bool)>,
}

impl Statistics for Sums {
    fn merge(&mut self, other: Self) {
        let own = self.sums.iter().map(|(name, sum)| (name, sum + other.sums.get(name).unwrap_or(0.0)));
        self.sums = own.chain(other.sums.iter().filter(|(name, _)| self.sums.get(name).is_none())).collect();
        self.samples += other.samples;
    }

    fn loss(&self) -> f64 {
        self.sums.get("loss").map_or(0.0, |sum| sum / self.samples)
    }

    fn metrics(&self) -> Metrics {
        self.sums.iter().map(|(name, sum)| (name, sum / self.samples)).collect()
    }

    fn goals(&self) -> Vec<(String, Goal)> {
        let goal =
            |(name, is_higher): &(String, bool)| (name.clone(), if *is_higher { Goal::Higher } else { Goal::Lower });
        self.goals.iter().map(goal).collect()
    }
}

struct Shared {
    adapter: Py<PyAny>,
    raised: Raised,
    empty: Sums,
}

impl Shared {
    fn call<T>(&self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T> {
        self.raised.call(|py| call(self.adapter.bind(py)))
    }

    fn sums(&self, means: Vec<(String, f64)>, batch: &Batch) -> Sums {
        let samples = batch.len() as f64;
        Sums {
            samples,
            sums: means.into_iter().map(|(name, mean)| (name, mean * samples)).collect(),
            ..self.empty.clone()
        }
    }

    fn tensors(&self, method: &str) -> Result<Tensors> {
        self.call(|adapter| Ok(to_tensors(&adapter.call_method0(method)?)?.into_iter().collect()))
    }

    fn give(&self, method: &str, tensors: Tensors) -> Result<()> {
        self.call(|adapter| adapter.call_method1(method, (to_dict(adapter.py(), tensors)?,)).map(drop))
    }

    /// Copies of the arrays that a method lists. Python code can reach the arrays themselves at any time.
    fn read_floats(&self, method: &str) -> Result<Vec<Vec<f32>>> {
        self.call(|adapter| {
            let arrays: Vec<PyBuffer<f32>> = adapter.call_method0(method)?.extract()?;
            arrays.iter().map(|array| array.to_vec(adapter.py())).collect()
        })
    }

    fn write_floats(&self, method: &str, values: &[Vec<f32>]) -> Result<()> {
        self.call(|adapter| {
            let arrays: Vec<PyBuffer<f32>> = adapter.call_method0(method)?.extract()?;
            arrays.iter().zip(values).try_for_each(|(array, values)| array.copy_from_slice(adapter.py(), values))
        })
    }
}

pub struct PythonLearner {
    shared: Arc<Shared>,
    /// The gradients, from when the workers ask for them until they are applied.
    lent: Option<Vec<Vec<f32>>>,
    /// A failure within a method that cannot report one. The next that can, does.
    failure: Result<()>,
}

impl PythonLearner {
    pub fn new(adapter: &Bound<'_, PyAny>, raised: &Raised) -> PyResult<Self> {
        let empty = Sums { samples: 0.0, sums: Metrics::default(), goals: adapter.call_method0("goals")?.extract()? };
        let shared = Arc::new(Shared { adapter: adapter.clone().unbind(), raised: raised.clone(), empty });
        Ok(Self { shared, lent: None, failure: Ok(()) })
    }

    fn report_failure(&mut self) -> Result<()> {
        std::mem::replace(&mut self.failure, Ok(()))
    }
}

impl Learner for PythonLearner {
    type Stats = Sums;
    type Snapshot = PythonSnapshot;

    const EXTENSION: &'static str = "npz";

    fn empty_stats(&self) -> Sums {
        self.shared.empty.clone()
    }

    fn accumulate(&mut self, part: &Batch, step: &Step) -> Result<Sums> {
        self.report_failure()?;
        let means = self.shared.call(|adapter| {
            let arrays = to_dict(adapter.py(), part.tensors().iter().cloned())?;
            adapter.call_method1("accumulate", (arrays, step.number, step.lr, step.samples))?.extract()
        })?;
        Ok(self.shared.sums(means, part))
    }

    fn apply(&mut self, step: &Step) -> Result<()> {
        self.lent.take().into_iter().try_for_each(|summed| self.shared.write_floats("gradients", &summed))?;
        self.shared.call(|adapter| adapter.call_method1("apply", (step.number, step.lr, step.samples)).map(drop))
    }

    fn visit_parameters(&mut self, visit: &mut dyn FnMut(&mut [f32])) {
        let visited = self.shared.read_floats("parameters").and_then(|mut parameters| {
            parameters.iter_mut().for_each(|values| visit(values));
            self.shared.write_floats("parameters", &parameters)
        });
        self.failure = self.report_failure().and(visited);
    }

    fn snapshot(&mut self) -> Result<PythonSnapshot> {
        self.report_failure()?;
        Ok(PythonSnapshot { shared: self.shared.clone(), weights: self.shared.tensors("weights")? })
    }

    fn load_weights(&mut self, weights: Tensors) -> Result<()> {
        self.shared.give("load_weights", weights)
    }

    fn optimizer_state(&mut self) -> Result<Tensors> {
        self.shared.tensors("state")
    }

    fn load_optimizer_state(&mut self, state: Tensors) -> Result<()> {
        self.shared.give("load_state", state)
    }
}

impl Replica for PythonLearner {
    fn gradients(&mut self) -> Result<Vec<&mut [f32]>> {
        let lent = self.lent.take().map_or_else(|| self.shared.read_floats("gradients"), Ok)?;
        Ok(self.lent.insert(lent).iter_mut().map(Vec::as_mut_slice).collect())
    }
}

pub struct PythonSnapshot {
    shared: Arc<Shared>,
    weights: Tensors,
}

impl Snapshot for PythonSnapshot {
    type Stats = Sums;

    fn score(&self, _dataset: &str, batches: &mut dyn Iterator<Item = Batch>) -> Result<Sums> {
        let weights = self.shared.call(|adapter| Ok(to_dict(adapter.py(), self.weights.clone())?.unbind()))?;
        let mut total = self.shared.empty.clone();
        for batch in batches.filter(|batch| !batch.is_empty()) {
            let means = self.shared.call(|adapter| {
                adapter
                    .call_method1("score", (&weights, to_dict(adapter.py(), batch.tensors().iter().cloned())?))?
                    .extract()
            })?;
            total.merge(self.shared.sums(means, &batch));
        }
        Ok(total)
    }

    fn save(&self, path: &Path) -> Result<()> {
        Ok(write_npz(path, &Vec::from_iter(self.weights.clone()))?)
    }

    fn weights(&self) -> Result<Tensors> {
        Ok(self.weights.clone())
    }
}
