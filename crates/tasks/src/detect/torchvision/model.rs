//! A torchvision detector as a task. Its scores and answers are those of any detector that gives final detections.

use std::collections::HashSet;
use std::sync::Arc;

use onnxfit_data::{BOXES, Batch, ImagePipeline, MASKS, NamedTensors, Part, TARGET};
use onnxfit_engine::Scope;
use onnxfit_graph::Value;
use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Model, TraceOptions};
use onnxfit_repair::Undo;
use onnxfit_runtime::Outputs;
use onnxfit_train::Goal;

use super::geometry::Geometry;
use super::parts::{Family, Parts};
use super::pass::{Pass, input_name};
use super::rcnn_loss::MaskSizes;
use super::sampling::Budget;
use super::walk::ancestors;
use super::{one_stage, rcnn_loss, rcnn_outputs, trainable};
use crate::augmentation::Transforms;
use crate::defaults::{Choices, Facts};
use crate::metrics::AnyMetric;
use crate::{Answer, Inference, Job, Metadata, Network, Result, Targets, TaskModel};

/// An image costs much to score, so a run of more epochs is evaluated about this often.
const EVALUATIONS: u64 = 5;

pub struct TorchvisionModel {
    /// The task of the detector as a whole, which scores and answers.
    pub finished: Arc<dyn TaskModel>,
    /// The graph that is saved, and what takes out the BatchNorm layers that it lacks.
    pub whole: Model,
    pub undo: Undo,
    pub parts: Parts,
    pub geometry: Geometry,
    pub budget: Budget,
    pub masks: Option<MaskSizes>,
    pub is_trained: bool,
}

impl TorchvisionModel {
    fn pass<'a>(&'a self, network: &'a Network, scope: &'a Scope<'a>, options: TraceOptions) -> Pass<'a> {
        Pass { b: scope.b, scope, network, options, parts: &self.parts, geometry: &self.geometry }
    }

    /// SSD's images are small and its heads have BatchNorm, as any fresh body has.
    fn usual_batch_size(&self) -> usize {
        if matches!(self.parts.family, Family::Ssd) || !self.is_trained { 8 } else { 4 }
    }
}

impl TaskModel for TorchvisionModel {
    fn targets(&self, _: &Network, part: &Batch, _: &NamedTensors) -> Result<Targets> {
        let named =
            [TARGET, BOXES, MASKS].into_iter().filter_map(|name| Some((input_name(name), part.get(name)?.clone())));
        Ok(Targets { tensors: named.collect(), count: part.len() })
    }

    fn loss(&self, network: &Network, scope: &Scope, options: TraceOptions, _: f64) -> Result<Value> {
        let pass = self.pass(network, scope, options);
        match self.parts.heads() {
            Some(heads) => rcnn_loss::loss(&pass, heads, self.budget, self.masks),
            None => one_stage::loss(&pass),
        }
    }

    fn outputs(&self, network: &Network, scope: &Scope, options: TraceOptions) -> Result<()> {
        let pass = self.pass(network, scope, options);
        match self.parts.heads() {
            Some(heads) => rcnn_outputs::outputs(&pass, heads, self.masks.map(|masks| masks.side)),
            None => one_stage::outputs(&pass),
        }
    }

    fn second_pass(&self, first: &Outputs) -> Option<NamedTensors> {
        rcnn_outputs::mask_inputs(first, self.parts.mask_head()?)
    }

    fn metric(&self, part: &Part, name: &str) -> Result<AnyMetric> {
        self.finished.metric(part, name)
    }

    fn goals(&self) -> Vec<(String, Goal)> {
        self.finished.goals().into_iter().filter(|(name, _)| name != "loss").collect()
    }

    fn answers(&self, inference: &Inference, min_score: f64) -> Result<Vec<Answer>> {
        self.finished.answers(inference, min_score)
    }

    fn export(&self, _: &Network, trained: Model, _: &Metadata) -> Result<Model> {
        trainable::put_back(&self.whole, &self.undo.apply(&trained)?)
    }

    fn defaults(&self, network: &Network, facts: &Facts, given: &Choices) -> Result<Choices> {
        let batch_size = given.batch_size.unwrap_or(self.usual_batch_size());
        let mut usual = self.finished.defaults(network, facts, &Choices { batch_size: Some(batch_size), ..*given })?;
        let steps_per_epoch = facts.samples.div_ceil(batch_size as u64).max(1);
        let epochs = usual.length.map_or(0, |length| length.steps(steps_per_epoch) / steps_per_epoch);
        if epochs > EVALUATIONS {
            usual.eval_every = Some(steps_per_epoch * epochs.div_ceil(EVALUATIONS));
        }
        if !given.is_tuned() {
            return Ok(usual);
        }
        let (lr, head_lr_factor) = if facts.is_trained { (3e-4, 3.0) } else { (1e-3, 1.0) };
        Ok(Choices { lr: Some(lr), head_lr_factor: Some(head_lr_factor), ..usual })
    }

    fn batch_size(&self) -> Option<usize> {
        Some(self.usual_batch_size())
    }

    fn frozen_by_default(&self, job: &Job, network: &Network) -> Result<Vec<String>> {
        let stem = ancestors(network.model(), self.geometry.stem.iter().filter(|_| job.is_trained).map(String::as_str));
        let read = HashSet::<&str>::from_iter(stem.into_iter().flat_map(NodeProto::reads));
        let names = network.weights().iter().map(|weight| weight.name.clone());
        let frozen = Vec::from_iter(names.filter(|name| read.contains(name.as_str())));
        if !frozen.is_empty() {
            tracing::info!("frozen: {} tensors of the layers up to stride 4; --unfreeze '*' trains them", frozen.len());
        }
        Ok(frozen)
    }

    fn transforms(&self, job: &Job, pipeline: &ImagePipeline) -> Transforms {
        self.finished.transforms(job, pipeline)
    }

    fn calibration_batches(&self, is_trained: bool) -> usize {
        self.finished.calibration_batches(is_trained)
    }

    fn samples_per_pass(&self, _: &Network) -> Option<usize> {
        Some(1)
    }

    fn writes_results(&self) -> bool {
        true
    }
}
