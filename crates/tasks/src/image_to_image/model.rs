//! The loss on patches, and the answers for whole images.

use onnxfit_data::dense::{Picture, Region, whole_files};
use onnxfit_data::{Augment, Batch, IMAGE, ImagePipeline, NamedTensors, Part};
use onnxfit_engine::Scope;
use onnxfit_graph::Value;
use onnxfit_onnx::TraceOptions;
use onnxfit_tensor::Tensor;
use onnxfit_train::{Goal, Schedule};

use super::tiling::{Tile, Tiling};
use crate::augmentation::{Augmentation, Transform, Transforms};
use crate::defaults::{Choices, Facts, Length};
use crate::metrics::AnyMetric;
use crate::shared::maps::sized;
use crate::shared::scores::{self, SCORES, TARGETS};
use crate::{Answer, Error, Inference, Job, Network, Purpose, Result, Targets, TaskModel};

const BATCH_SIZE: usize = 8;
/// So many times in a run that has many epochs.
const EVALUATIONS: u64 = 10;

#[derive(Clone)]
pub(super) struct Translator {
    /// It cuts out a patch.
    pub pipeline: ImagePipeline,
    /// The output's channels, their order and their scaling.
    pub coding: ImagePipeline,
    pub scale: usize,
    pub tiling: Tiling,
    /// The constant answer's red, green and blue.
    pub mean: [f32; 3],
    pub purpose: Purpose,
    pub skips_bad_samples: bool,
}

impl Translator {
    /// The whole input (0) or target (1) of a part that has one sample.
    pub fn picture(&self, part: &Batch, which: usize) -> Result<Picture> {
        let file = whole_files(part, 0)[which].ok_or_else(|| Error::internal("an image comes without its file"))?;
        let channels = [&self.pipeline, &self.coding][which].channels.count();
        Ok(Picture::decode(file, channels).map_err(|cause| part.origin(0).error(cause))?)
    }

    /// Puts together the model's answers for the tiles of an `input`.
    pub fn answer(&self, inference: &Inference, input: &Picture) -> Result<Picture> {
        let (size, enlarged) = ([input.height, input.width], |sides: [usize; 2]| sides.map(|side| side * self.scale));
        let mut answer =
            Picture { is_deep: input.is_deep, ..Picture::new(enlarged(size), self.coding.channels.count()) };
        let outputs = inference.earlier_tiles.iter().chain([&inference.outputs]);
        for (Tile { fed, kept }, outputs) in self.tiling.tiles(size).into_iter().zip(outputs) {
            let [fed, kept] = [fed, kept].map(|own| Region { start: enlarged(own.start), size: enlarged(own.size) });
            let values = outputs[SCORES].values::<f32>()?;
            if values.len() != fed.size[0] * fed.size[1] * answer.channels {
                let cause = format!("the model's answer for it has the shape {:?}", outputs[SCORES].shape());
                return Err(inference.part.origin(0).error(cause).into());
            }
            answer.paste(values, &self.coding, fed, kept);
        }
        Ok(answer)
    }
}

impl TaskModel for Translator {
    fn targets(&self, _: &Network, part: &Batch, _: &NamedTensors) -> Result<Targets> {
        let patches = scores::target_of(part)?;
        Ok(Targets { tensors: vec![(TARGETS.into(), patches.clone())], count: patches.count() })
    }

    fn loss(&self, network: &Network, scope: &Scope, options: TraceOptions, _: f64) -> Result<Value> {
        let (b, output, targets) = (scope.b, scores::forward(network, scope, false, options)?, scope.input(TARGETS)?);
        b.set_name("loss");
        Ok(b.sum_all(b.square(b.sub(b.reshape(output, b.shape(targets))?, targets)?)?)?)
    }

    fn outputs(&self, network: &Network, scope: &Scope, options: TraceOptions) -> Result<()> {
        Ok(scope.b.output(SCORES, network.forward(scope, 1, false, options)?)?)
    }

    fn samples_per_pass(&self, _: &Network) -> Option<usize> {
        Some(1)
    }

    fn tiles(&self, network: &Network, part: &Batch) -> Result<Vec<NamedTensors>> {
        let image = self.picture(part, 0)?;
        let feed = |Tile { fed, .. }| {
            let shape = [&[1], &sized(&self.pipeline, fed.size).shape()[..]].concat();
            network.feed(&Batch::new([(IMAGE, Tensor::new(shape, image.tile(&self.pipeline, fed))?)])?)
        };
        self.tiling.tiles([image.height, image.width]).into_iter().map(feed).collect()
    }

    fn metric(&self, part: &Part, name: &str) -> Result<AnyMetric> {
        let survey = part.survey().ok_or_else(|| Error::input(format!("{name} has no pairs of images")))?;
        if !self.skips_bad_samples {
            survey.check(None)?;
        }
        Ok(self.clone().into())
    }

    fn goals(&self) -> Vec<(String, Goal)> {
        let goals = [("psnr", Goal::Higher), ("psnr_gain", Goal::Higher), ("loss", Goal::Lower)];
        goals.map(|(name, goal)| (name.to_owned(), goal)).into()
    }

    fn answers(&self, inference: &Inference, _: f64) -> Result<Vec<Answer>> {
        let answer = self.answer(inference, &self.picture(&inference.part, 0)?)?;
        Ok(vec![Answer::Picture { height: answer.height, width: answer.width, image: None, png: answer.to_png() }])
    }

    fn defaults(&self, _: &Network, facts: &Facts, given: &Choices) -> Result<Choices> {
        if given.label_smoothing.is_some_and(|share| share > 0.0) {
            return Err(Error::input("--label-smoothing does not go with image-to-image"));
        }
        let steps_per_epoch = facts.samples.div_ceil(given.batch_size.unwrap_or(BATCH_SIZE) as u64).max(1);
        let epochs = u64::div_ceil(if facts.is_trained { 1000 } else { 2000 }, steps_per_epoch).clamp(3, 500);
        let steps = given.length.unwrap_or(Length::Epochs(epochs)).steps(steps_per_epoch);
        let has_many_epochs = steps / steps_per_epoch > 2 * EVALUATIONS;
        let plain = Choices {
            length: Some(Length::Epochs(epochs)),
            eval_every: has_many_epochs.then(|| (steps / EVALUATIONS).next_multiple_of(steps_per_epoch)),
            standardize: Some(false),
            ..Choices::default()
        };
        if !given.is_tuned() {
            return Ok(plain);
        }
        Ok(Choices {
            augment: Some(Augmentation::Standard),
            lr: Some(if facts.is_trained { 2e-4 } else { 2e-3 }),
            relative_lr: Some(false),
            weight_decay: Some(0.0),
            clip_norm: Some(0.1),
            schedule: Some(Schedule::Cosine),
            warmup: given.schedule.is_none().then_some((steps / 16).min(500)),
            ..plain
        })
    }

    fn batch_size(&self) -> Option<usize> {
        Some(BATCH_SIZE)
    }

    fn transforms(&self, _: &Job, _: &ImagePipeline) -> Transforms {
        Transforms::from_iter([Transform::Mirror, Transform::UpsideDown])
    }

    fn training_images(&self, mut augmented: ImagePipeline) -> Result<ImagePipeline> {
        let mut flips = Augment::default();
        (flips.flip, flips.flip_vertical) = (augmented.augment.flip, augmented.augment.flip_vertical);
        augmented.augment.crop_follows_resize = false;
        if augmented.augment != flips {
            let cause =
                "image-to-image takes only `mirror` and `upside-down`; the others would change what is to be undone";
            return Err(Error::input(format!("--augment: {cause}")));
        }
        augmented.augment.patches = true;
        Ok(augmented)
    }
}
