//! A segmenter's loss and answers.

use std::sync::Arc;

use onnxfit_data::dense::{ClassMap, MaskCodes, PIXEL_WEIGHTS, PixelCount};
use onnxfit_data::{Batch, IGNORED, ImagePipeline, Input, Layout, NamedTensors, Part, Placement};
use onnxfit_engine::Scope;
use onnxfit_graph::Value;
use onnxfit_onnx::TraceOptions;
use onnxfit_train::Goal;

use super::logits::Logits;
use super::{decoder, defaults};
use crate::augmentation::Transforms;
use crate::defaults::{Choices, Facts};
use crate::detect::stem_weights;
use crate::metrics::AnyMetric;
use crate::shared::network::Scored;
use crate::shared::scores::{self, SCORES, TARGETS};
use crate::{Answer, Error, Inference, Job, LOSSES, Network, Purpose, Result, Targets, TaskModel};

/// The input by which each pixel's term of the loss is multiplied.
const TERM_WEIGHTS: &str = "onnxfit::term-weights";
/// What an auxiliary output's loss counts for, as in torchvision's recipe.
const AUXILIARY_WEIGHT: f64 = 0.5;

#[derive(Clone)]
pub(super) struct Segmenter {
    pub pipeline: ImagePipeline,
    pub codes: Arc<MaskCodes>,
    pub labels: Arc<[String]>,
    pub auxiliary: Arc<[String]>,
    /// For each class, in the part that it is trained or scored on.
    pub counts: Arc<[PixelCount]>,
    /// Whether it can train on inputs of another size than those that it is scored on.
    pub takes_patches: bool,
    pub purpose: Purpose,
    pub skips_bad_samples: bool,
}

impl Segmenter {
    fn size(&self) -> [usize; 2] {
        [self.pipeline.height, self.pipeline.width]
    }

    fn trains_on_patches(&self) -> bool {
        self.takes_patches && defaults::is_large(&self.pipeline)
    }

    /// A sample's classes, on a grid of this size over its image, or else on the image's own.
    pub fn classes(&self, inference: &Inference, sample: usize, size: Option<[usize; 2]>) -> Result<ClassMap> {
        let (scores, placement) = (&inference.outputs[SCORES], placement(inference, sample)?);
        let shape = *scores.shape().last_chunk::<3>().ok_or_else(|| Error::internal("the scores are no maps"))?;
        let each = shape.iter().product::<usize>();
        let own = &scores.values::<f32>()?[sample * each..][..each];
        Ok(ClassMap::likeliest(
            (own, shape),
            (&placement, self.size()),
            size.unwrap_or([placement.height, placement.width]),
        ))
    }
}

pub(super) fn placement(inference: &Inference, sample: usize) -> Result<Placement> {
    Placement::of(&inference.part, sample).ok_or_else(|| Error::internal("an image has no placement"))
}

/// The values that a trace must give for the logits of these networks.
fn wanted<'a>(networks: impl Iterator<Item = &'a Network>) -> Vec<String> {
    networks.flat_map(|network| [network.output(), network.logits()]).map(str::to_owned).collect()
}

impl TaskModel for Segmenter {
    fn targets(&self, _: &Network, part: &Batch, _: &NamedTensors) -> Result<Targets> {
        let classes = scores::target_of(part)?;
        let count = classes.values::<i64>()?.iter().filter(|&&class| class != IGNORED).count();
        let weights = part.get(PIXEL_WEIGHTS).map(|weights| (TERM_WEIGHTS.to_owned(), weights.clone()));
        Ok(Targets { tensors: [(TARGETS.to_owned(), classes.clone())].into_iter().chain(weights).collect(), count })
    }

    fn loss(&self, network: &Network, scope: &Scope, options: TraceOptions, label_smoothing: f64) -> Result<Value> {
        let others = self.auxiliary.iter().map(|name| network.scoring(name)).collect::<Result<Vec<_>>>()?;
        let (has_decoder, mut names) = (decoder::is_in(network.model()), wanted(others.iter().chain([network])));
        names.extend(has_decoder.then(|| decoder::COARSE_LOGITS.to_owned()));
        let (b, trace, targets) = (scope.b, network.trace(scope, options, &names)?, scope.input(TARGETS)?);
        let size = [b.shape(targets)[1], b.shape(targets)[2]];
        let input = (size, self.pipeline.layout);
        // The loss enlarges a decoder's logits as its last node would, but faster.
        let logits = match has_decoder {
            true => Logits::new(b, network, trace.value(decoder::COARSE_LOGITS)?, (size, Layout::Nchw))?,
            false => Logits::of(b, network, &trace, input)?,
        };
        let others = others.iter().map(|other| Logits::of(b, other, &trace, input)).collect::<Result<Vec<_>>>()?;
        b.set_name("loss");
        let mut terms = logits.terms(b, targets, label_smoothing)?;
        for other in others {
            terms = b.add(terms, b.mul_scalar(other.terms(b, targets, label_smoothing)?, AUXILIARY_WEIGHT)?)?;
        }
        Ok(b.sum_all(scope.find(TERM_WEIGHTS).map_or(Ok(terms), |weights| b.mul(terms, weights))?)?)
    }

    fn outputs(&self, network: &Network, scope: &Scope, options: TraceOptions) -> Result<()> {
        let (b, trace) = (scope.b, network.trace(scope, options, &wanted([network].into_iter()))?);
        let logits = Logits::of(b, network, &trace, (self.size(), self.pipeline.layout))?;
        if b.shape(logits.values)[3] != self.labels.len() {
            return Err(network.model().refusal(format!(
                "its output `{}` has no {} classes",
                network.output(),
                self.labels.len()
            )));
        }
        if let Some(targets) = scope.find(TARGETS) {
            b.output(LOSSES, b.sum(logits.terms(b, targets, 0.0)?, &[2])?)?;
        }
        Ok(b.output(SCORES, logits.values)?)
    }

    fn metric(&self, part: &Part, name: &str) -> Result<AnyMetric> {
        let survey = part.survey().ok_or_else(|| Error::input(format!("{name} has no masks")))?;
        if !self.skips_bad_samples {
            survey.check(Some(&self.codes))?;
        }
        Ok(self.clone().into())
    }

    fn goals(&self) -> Vec<(String, Goal)> {
        let goals = [("miou", Goal::Higher), ("dice", Goal::Higher), ("accuracy", Goal::Higher), ("loss", Goal::Lower)];
        goals.map(|(name, goal)| (name.to_owned(), goal)).into()
    }

    fn answers(&self, inference: &Inference, _: f64) -> Result<Vec<Answer>> {
        let answer = |sample| {
            let (map, mut counts) = (self.classes(inference, sample, None)?, vec![0; self.labels.len()]);
            map.compare(&map, |class, _, pixels| counts[usize::from(class)] += pixels);
            Ok(Answer::mask(&counts, &self.labels, self.codes.to_png(&map)))
        };
        (0..inference.part.len()).map(answer).collect()
    }

    fn defaults(&self, network: &Network, facts: &Facts, given: &Choices) -> Result<Choices> {
        let pixels = |pipeline: &ImagePipeline| (pipeline.height * pipeline.width) as f64;
        let share = pixels(&defaults::patches(self.pipeline.clone())) / pixels(&self.pipeline);
        Ok(defaults::choose(network, if self.trains_on_patches() { share } else { 1.0 }, facts, given))
    }

    fn batch_size(&self) -> Option<usize> {
        Some(defaults::BATCH_SIZE)
    }

    fn frozen_by_default(&self, job: &Job, network: &Network) -> Result<Vec<String>> {
        let Some(backbone) = decoder::backbone(network.model()).filter(|_| job.is_trained) else {
            return Ok(Vec::new());
        };
        stem_weights(&Network::new(backbone, &Scored::FirstOutput, job.request.session.clone())?, &self.pipeline)
    }

    fn transforms(&self, job: &Job, _: &ImagePipeline) -> Transforms {
        let is_gray = matches!(job.description().input, Input::Images { size: Some([.., 1]), .. });
        defaults::transforms(&self.counts, self.trains_on_patches(), is_gray)
    }

    fn training_images(&self, augmented: ImagePipeline) -> Result<ImagePipeline> {
        let crops = augmented.augment.min_crop_area.is_some() && self.trains_on_patches();
        Ok(if crops { defaults::patches(augmented) } else { augmented })
    }

    fn calibration_batches(&self, _: bool) -> usize {
        // Each image has thousands of positions to measure on.
        3
    }
}
