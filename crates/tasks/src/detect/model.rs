//! A detector as a task: its loss, its answers and its export.

use std::collections::HashSet;
use std::sync::Arc;

use onnxfit_data::{Augment, Batch, ImagePipeline, NamedTensors, Part, composed};
use onnxfit_engine::Scope;
use onnxfit_graph::Value;
use onnxfit_onnx::{Model, TraceOptions};
use onnxfit_train::Goal;

use super::detector::{Detector, placement};
use super::metric::DetectionMetric;
use super::queries::Queries;
use super::{Form, Parts, backbone, decoding, defaults, one_to_many};
use crate::augmentation::Transforms;
use crate::defaults::{Choices, Facts};
use crate::metrics::AnyMetric;
use crate::metrics::average_precision::AveragePrecision;
use crate::shared::ultralytics;
use crate::{Answer, Error, Inference, Job, Metadata, Network, Purpose, Result, Targets, TaskModel};

pub(super) struct DetectionModel {
    pub detector: Arc<Detector>,
    pub purpose: Purpose,
    /// How many of the data's classes have objects.
    pub present_classes: usize,
    /// The classes of the data's objects that the model lacks.
    pub unknown_classes: Vec<String>,
    /// The classes whose detections are kept for `--results`.
    pub written_classes: Vec<String>,
}

impl TaskModel for DetectionModel {
    fn targets(&self, _: &Network, part: &Batch, _: &NamedTensors) -> Result<Targets> {
        self.detector.targets(part)
    }

    fn loss(&self, network: &Network, scope: &Scope, options: TraceOptions, _: f64) -> Result<Value> {
        let (_, loss) = self.detector.trace(network, scope, options, true)?;
        loss.ok_or_else(|| Error::input("a detector's batch has no objects to learn from"))
    }

    fn outputs(&self, network: &Network, scope: &Scope, options: TraceOptions) -> Result<()> {
        self.detector.outputs(network, scope, options)
    }

    fn metric(&self, part: &Part, name: &str) -> Result<AnyMetric> {
        let truth = part.truth(&[&self.detector.labels[..], &self.unknown_classes].concat())?;
        if truth.annotations().is_empty() && self.purpose == Purpose::Train {
            tracing::warn!("the images of `{name}` have no objects, so each of its APs will be -1");
        }
        let written: HashSet<_> = self.written_classes.iter().map(|name| composed(name)).collect();
        let is_written = truth.categories().iter().map(|class| written.contains(&composed(&class.name))).collect();
        let truth = match &self.detector.skeleton {
            Some(skeleton) => AveragePrecision::of_keypoints(truth, skeleton.sigmas_or_usual())?,
            None => AveragePrecision::new(truth, self.detector.convention.masks)?,
        };
        Ok(DetectionMetric { detector: self.detector.clone(), truth, is_written, results: Default::default() }.into())
    }

    fn goals(&self) -> Vec<(String, Goal)> {
        let keypoints = self.detector.skeleton.iter().flat_map(|_| AveragePrecision::keypoint_goals());
        let others = AveragePrecision::goals(self.detector.convention.masks);
        keypoints.chain(others).chain([("loss".to_owned(), Goal::Lower)]).collect()
    }

    fn answers(&self, inference: &Inference, min_score: f64) -> Result<Vec<Answer>> {
        let answer = |image: usize| {
            let raw = self.detector.select(inference, image, min_score as f32)?;
            Ok(Answer::Objects { detections: self.detector.placed(&raw, &placement(&inference.part, image)?)? })
        };
        (0..inference.part.len()).map(answer).collect()
    }

    fn export(&self, network: &Network, trained: Model, _: &Metadata) -> Result<Model> {
        let Detector { parts, convention, pipeline, labels, skeleton, ending, .. } = &*self.detector;
        let model = match (parts, convention.form) {
            (Parts::Dense(dense), Form::Pyramid) => {
                let layout = decoding::Maps::measure(network, dense, pipeline)?;
                decoding::append(&trained, dense, &layout, pipeline, convention.selection())?
            }
            (Parts::Dense(dense), Form::Yolo) => {
                let model = match ending {
                    Some(ending) => {
                        let cells = decoding::Maps::measure(network, dense, pipeline)?.cells();
                        ending.append(&one_to_many::removed(&trained)?, dense, cells)?
                    }
                    None => trained,
                };
                match skeleton.as_ref().zip(dense.keypoints.as_ref()) {
                    Some((skeleton, maps)) => {
                        ultralytics::with_keypoints(&model, skeleton, maps.numbers, labels.len())?
                    }
                    None => model,
                }
            }
            (_, Form::YoloAnchors) => trained,
            _ => Queries::hiding_proposals(&trained)?,
        };
        // Ultralytics' predictor would read the boxes of our own head as a YOLO's raw output.
        ultralytics::without_classifier_metadata(&model)
    }

    fn defaults(&self, network: &Network, facts: &Facts, given: &Choices) -> Result<Choices> {
        defaults::choose(network, &self.detector, self.present_classes, facts, given)
    }

    fn batch_size(&self) -> Option<usize> {
        Some(defaults::BATCH_SIZE)
    }

    fn frozen_by_default(&self, job: &Job, network: &Network) -> Result<Vec<String>> {
        let mut stem = if job.is_trained {
            backbone::stem_weights(&job.opened.network, &self.detector.pipeline)?
        } else {
            Vec::new()
        };
        stem.retain(|name| network.model().stored(name).is_some());
        if !stem.is_empty() {
            tracing::info!("frozen: {} tensors of the layers up to stride 4; --unfreeze '*' trains them", stem.len());
        }
        Ok(stem)
    }

    fn transforms(&self, job: &Job, _: &ImagePipeline) -> Transforms {
        let usual = defaults::transforms(job.description().objects.as_ref());
        self.detector.skeleton.as_ref().map_or(usual, |skeleton| defaults::with_keypoints(usual, skeleton))
    }

    fn augmentation(&self, _: &ImagePipeline) -> Augment {
        Augment::for_objects()
    }

    /// Large images show each channel at many places. In a fresh detector, the signal dies out long before the head.
    fn calibration_batches(&self, is_trained: bool) -> usize {
        if is_trained { 2 } else { 0 }
    }

    fn samples_per_pass(&self, network: &Network) -> Option<usize> {
        self.detector.is_finished().then_some(1).or(network.fixed_batch())
    }

    fn inputs(&self, network: &Network, part: &Batch) -> Result<NamedTensors> {
        self.detector.inputs(network, part)
    }

    fn writes_results(&self) -> bool {
        true
    }
}
