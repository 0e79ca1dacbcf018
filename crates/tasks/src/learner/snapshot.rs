//! A learner's model at one moment, to be scored or saved while training goes on.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use onnxfit_data::Batch;
use onnxfit_onnx::Model;
use onnxfit_repair::Undo;
use onnxfit_runtime::{Parameters, Session, SessionOptions};
use onnxfit_train::{Goal, Snapshot, Tensors};

use crate::metrics::{AnyMetric, Stats};
use crate::own::Own;
use crate::shared::{decoder, table, ultralytics};
use crate::{Error, Evaluator, Metadata, Network, Result, TaskModel};

/// What a learner and its snapshots have in common.
pub(super) struct Shared {
    pub network: Arc<Network>,
    pub task: Arc<dyn TaskModel>,
    pub own: Own,
    pub metadata: Metadata,
    pub goals: Arc<[(String, Goal)]>,
    /// The trained weights, and then the running statistics.
    pub changing: Vec<String>,
    pub changing_bytes: usize,
    /// All other weights. These are the learner's own buffers, not copies.
    pub frozen: Parameters,
    /// What an evaluation takes besides its arena.
    pub scoring_bytes: AtomicUsize,
    pub undo: Undo,
    pub options: SessionOptions,
    /// Made for the first evaluation, and kept so that its plans are compiled once.
    pub evaluator: Mutex<Option<Evaluator>>,
    /// For each validation set, by its name.
    pub metrics: Mutex<HashMap<String, AnyMetric>>,
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A learner's model at one moment.
pub struct ModelSnapshot {
    pub(super) shared: Arc<Shared>,
    pub(super) weights: Parameters,
}

impl ModelSnapshot {
    fn tensors(&self) -> Result<Tensors> {
        self.weights.names().map(|name| Ok((name.to_owned(), self.weights.get(name)?))).collect()
    }

    /// The user's graph, with these weights and the metadata that `eval` and `predict` need.
    fn model(&self) -> Result<Model> {
        let Shared { network, metadata, task, undo, .. } = &*self.shared;
        let trained = network.scaling.absorb(&network.model().with_weights(self.tensors()?)?, true)?;
        let exported = task.export(network, undo.apply(&trained)?, metadata)?;
        let exported = table::nodes::added(decoder::without_default_branch(exported)?, metadata)?;
        metadata.write(&ultralytics::updated(&exported, metadata)?)
    }
}

impl Snapshot for ModelSnapshot {
    type Stats = Stats;

    fn score(&self, dataset: &str, batches: &mut dyn Iterator<Item = Batch>) -> onnxfit_train::Result<Stats> {
        let Shared { network, task, frozen, changing, options, evaluator, metrics, goals, .. } = &*self.shared;
        let metric = lock(metrics).get(dataset).cloned();
        let metric = metric.ok_or_else(|| Error::input(format!("the run has no validation set `{dataset}`")))?;
        let mut kept = lock(evaluator);
        let _reserved = self.shared.reserve_for_scoring();
        let evaluator = kept.get_or_insert_with(|| {
            let mut session = Session::new(options.clone());
            session.parameters_mut().append(frozen.clone());
            Evaluator::on(session, network.clone(), task.clone()).with_own(&self.shared.own)
        });
        evaluator.parameters_mut().append(self.weights.clone());
        let stats = evaluator.score(&metric, batches.map(Ok));
        // Held until the next evaluation, they would be one more copy.
        changing.iter().for_each(|name| evaluator.parameters_mut().remove(name));
        Ok(stats?.with_goals(goals))
    }

    fn save(&self, path: &Path) -> onnxfit_train::Result<()> {
        let _reserved = self.shared.reserve_for_saving();
        Ok(self.model()?.save(path).map_err(Error::from)?)
    }

    fn weights(&self) -> onnxfit_train::Result<Tensors> {
        Ok(self.tensors()?)
    }
}
