//! A user's loss, as a graph or as a function that builds one for the shapes that it will get.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use onnxfit_onnx::Model;
use onnxfit_tensor::TensorType;

use crate::Result;
use crate::own::LossGraph;

/// The types of one sample's output and of its target.
pub type SampleTypes = [TensorType; 2];
type Build = dyn Fn(&SampleTypes) -> Result<LossGraph> + Send + Sync;

/// Gives the graph of a loss. Clones share what has been built.
#[derive(Clone)]
pub struct LossSource {
    build: Arc<Build>,
    /// A graph with no types serves for all.
    built: Arc<Mutex<Vec<Built>>>,
}

type Built = (Option<SampleTypes>, LossGraph);

impl LossSource {
    /// `build` is called once for each pair of types.
    pub fn deferred(build: impl Fn(&SampleTypes) -> Result<LossGraph> + Send + Sync + 'static) -> Self {
        Self { build: Arc::new(build), built: Arc::default() }
    }

    /// The first graph, by which a resume tells that the loss is the same. A learner has asked for one.
    pub fn model(&self) -> Option<Model> {
        self.built.lock().unwrap_or_else(PoisonError::into_inner).first().map(|(_, graph)| graph.model().clone())
    }

    /// The graph for a batch of these types.
    pub(crate) fn graph(&self, batch: [TensorType; 2]) -> Result<LossGraph> {
        let types = batch.map(|ty| TensorType::new(ty.dtype, &ty.shape[1..]));
        let mut built = self.built.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, graph)) = built.iter().find(|(own, _)| own.as_ref().is_none_or(|own| *own == types)) {
            return Ok(graph.clone());
        }
        let graph = (self.build)(&types)?;
        built.push((Some(types), graph.clone()));
        Ok(graph)
    }
}

impl From<LossGraph> for LossSource {
    fn from(graph: LossGraph) -> Self {
        Self { built: Arc::new(Mutex::new(vec![(None, graph.clone())])), ..Self::deferred(move |_| Ok(graph.clone())) }
    }
}

impl fmt::Debug for LossSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LossSource").finish_non_exhaustive()
    }
}
