//! Trying the usual ways to scale pixels, where nothing says which one a model was trained with.

use onnxfit_data::{Channels, Encoding, ImagePipeline, Normalize};
use onnxfit_train::Statistics;

use super::features::Extractor;
use super::linear::LinearModel;
use super::{images_at_once, mean, order, sample, silently};
use crate::metrics::MeanLoss;
use crate::shared::images;
use crate::{Adapted, Evaluator, Job, Result, word_of};

/// For a head that stays, and for a probe, which needs more to tell by.
const SAMPLES: [usize; 2] = [64, 192];
/// By how many standard errors a way must beat the conventional one.
const CLEARLY: f64 = 2.0;
/// A head knows the data's classes if its loss is below this part of the constant answer's.
const KNOWING: f64 = 0.8;

/// One of the usual ways to scale pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Normalisation {
    /// One that `--normalize` names.
    Named(Normalize),
    /// From 0 to 255 with blue first, less ImageNet's means, as in Caffe and in Keras' ResNets.
    Caffe,
    /// MNIST's statistics, as in PyTorch's examples.
    Mnist,
}

impl Normalisation {
    pub(crate) fn name(self) -> String {
        match self {
            Self::Named(normalize) => format!("`{}`", word_of(normalize)),
            Self::Caffe => "Caffe's".into(),
            Self::Mnist => "MNIST's".into(),
        }
    }

    pub(crate) fn apply(self, mut pipeline: ImagePipeline) -> ImagePipeline {
        match self {
            Self::Named(normalize) => return pipeline.normalize(normalize),
            Self::Caffe => {
                let means = [103.939, 116.779, 123.68].map(|mean: f32| mean / 255.0);
                (pipeline.channels, pipeline.mean, pipeline.std) = (Channels::Bgr, means.into(), vec![1.0 / 255.0]);
            }
            Self::Mnist => (pipeline.mean, pipeline.std) = (vec![0.1307], vec![0.3081]),
        }
        pipeline
    }

    /// The way that suits the model best on a sample, if it would be a guess otherwise and the sample can tell.
    ///
    /// A head that knows the data's classes tells by its own loss. Otherwise a linear probe's held-out loss does.
    pub fn measure(job: &Job) -> Result<Option<Self>> {
        // Targets that are images are scaled as their inputs are, so the losses could not be compared.
        if job.description().pairs.as_ref().is_some_and(|pairs| pairs.images.is_some()) {
            return Ok(None);
        }
        let Some(guess) = images::guessed_normalisation(job)? else { return Ok(None) };
        // What does not fit is reported when the job is adapted in earnest.
        let Ok(adapted) = silently(|| job.adapt()) else { return Ok(None) };
        let Some(pipeline) = &adapted.preprocessing.image else { return Ok(None) };
        let named = [Normalize::Imagenet, Normalize::Unit, Normalize::Symmetric, Normalize::None];
        let mut ways =
            Vec::from_iter([guess].into_iter().chain(named.into_iter().filter(|&way| way != guess)).map(Self::Named));
        match pipeline.channels {
            Channels::Gray => ways.push(Self::Mnist),
            Channels::Rgb if job.request.channels.is_some() => {}
            _ => ways.push(Self::Caffe),
        }
        let scaled =
            |way: &Self| job.request.measured.levels.iter().fold(way.apply(pipeline.clone()), |own, to| to.apply(own));
        let encodings = Vec::from_iter(ways.iter().map(|way| adapted.encoding.clone().images(scaled(way))));

        let mut extractor = Extractor::new(job, &adapted)?;
        let mut probe = |encoding: &Encoding, count: usize| {
            let Some(extractor) = &mut extractor else { return Ok(None) };
            let features = extractor.run(sample(job, encoding, order(job, images_at_once(pipeline)), count)?)?;
            features.map_or(Ok(None), |features| LinearModel::new(job, &adapted, features, true))
        };
        if adapted.new_weights.is_empty() {
            let constant = probe(&encodings[0], SAMPLES[0])?.map(|mut model| model.constant_loss()).transpose()?;
            if constant.is_some() || job.is_trained {
                let losses = own_losses(job, &adapted, &encodings)?;
                let best = clearly_best(&losses);
                // The constant's loss is summed over a sample's targets, and the head's is their mean.
                let each = job.description().target.as_ref().map_or(1, |target| target.shape.iter().product());
                if constant.is_none_or(|constant| mean(&losses[best]) * (each as f64) < KNOWING * constant) {
                    return Ok(Some(ways[best]));
                }
            }
        }
        let mut losses = Vec::new();
        for encoding in encodings.iter().filter(|_| job.is_trained) {
            match probe(encoding, SAMPLES[1])? {
                Some(mut model) => losses.push(model.cross_validate()?.losses),
                None if losses.is_empty() => return Ok(None),
                None => losses.push(Vec::new()),
            }
        }
        Ok((!losses.is_empty()).then(|| ways[clearly_best(&losses)]))
    }
}

/// For each encoding, the network's loss on each of the same few small batches.
fn own_losses(job: &Job, adapted: &Adapted, encodings: &[Encoding]) -> Result<Vec<Vec<f64>>> {
    let mut evaluator = Evaluator::new(adapted.network.clone(), adapted.model.clone(), job.request.device.clone())?;
    let losses = |encoding: &Encoding| {
        let batches = sample(job, encoding, order(job, 2), SAMPLES[0])?;
        batches.map(|batch| Ok(evaluator.score(&MeanLoss.into(), [batch].into_iter())?.loss())).collect()
    };
    encodings.iter().map(losses).collect()
}

/// The position of the lowest losses that are clearly below the first's on the same samples, or else 0.
fn clearly_best(losses: &[Vec<f64>]) -> usize {
    let is_better = |at: &usize| {
        let gains = Vec::from_iter(losses[0].iter().zip(&losses[*at]).map(|(first, own)| first - own));
        let gain = mean(&gains);
        let variance = mean(&Vec::from_iter(gains.iter().map(|own| (own - gain).powi(2))));
        gain > CLEARLY * (variance / (gains.len() as f64 - 1.0)).sqrt()
    };
    (1..losses.len()).filter(is_better).min_by(|&a, &b| mean(&losses[a]).total_cmp(&mean(&losses[b]))).unwrap_or(0)
}
