//! Starting a new classifier from the mean features of each class.
//!
//! A random head spends the first part of a short run catching up, and its gradients meanwhile disturb a trained
//! encoder. One that points at each class's mean is already a fair classifier.

use onnxfit_data::Loader;
use onnxfit_engine::Computation;
use onnxfit_onnx::TraceOptions;
use onnxfit_tensor::{Tensor, borrowed};

use crate::shared::head::Head;
use crate::shared::scores::{self, SCORES};
use crate::{Adapted, Job, Network, Result};

/// The factors by which cosines may become logits.
const SHARPNESS: [f64; 5] = [1.0, 2.0, 4.0, 8.0, 16.0];
/// Enough samples to find each class's mean features by: this many for each class, within bounds.
const SAMPLES: (usize, usize, usize) = (16, 256, 2048);
const BATCH_SIZE: usize = 32;

/// The network with its dense head set from some of the samples. Other heads stay as they are.
pub(super) fn imprinted(job: &Job, adapted: &Adapted) -> Result<Network> {
    let Adapted { network, metadata, preprocessing, encoding, .. } = adapted;
    let Ok(head) = Head::find(network) else { return Ok(network.clone()) };
    let Some(body) = head.body(network)? else { return Ok(network.clone()) };
    tracing::info!("head: starts from the mean features of each class");
    let (mut session, traced) = (body.session(job.request.session.clone())?, body.clone());
    let mut forward = Computation::forward(move |scope| {
        Ok(scope.b.output(SCORES, scores::forward(&traced, scope, false, TraceOptions::new())?)?)
    });
    let order = preprocessing.bucketed(job.request.loader(BATCH_SIZE).shuffle(true).threads(0));
    let count = (SAMPLES.0 * metadata.labels.len()).clamp(SAMPLES.1, SAMPLES.2);
    let mut samples = Vec::new();
    for batch in Loader::new(job.part.reader(encoding)?, order)?.batches().take(count / BATCH_SIZE) {
        let batch = batch?;
        let Some(classes) = batch.target().filter(|target| target.dtype().is_integer()) else {
            return Ok(network.clone());
        };
        let mut features = Vec::new();
        for inputs in body.passes(&batch)? {
            let rows = &forward.run(&mut session, &borrowed(&inputs))?[SCORES];
            features.extend(rows.values::<f32>()?.chunks(rows.count() / rows.shape()[0]).map(<[f32]>::to_vec));
        }
        let classes = classes.to_vec::<i64>().into_iter().map(|class| usize::try_from(class).ok());
        samples.extend(classes.zip(features).filter_map(|(class, features)| Some((class?, features))));
    }
    let Some((rows, biases)) = nearest_mean(samples, head.outputs()) else { return Ok(network.clone()) };
    let width = rows[0].len();
    head.with_values(network, &Tensor::new([rows.len(), width], rows.concat())?, &Tensor::vector(biases))
}

fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(a, b)| a * b).sum()
}

/// The rows and biases of a layer that gives the cosine between a centred sample and each class's mean, sharpened.
fn nearest_mean(samples: Vec<(usize, Vec<f32>)>, classes: usize) -> Option<(Vec<Vec<f64>>, Vec<f64>)> {
    let (count, width) = (samples.len() as f64, samples.first()?.1.len());
    let centre =
        Vec::from_iter((0..width).map(|at| samples.iter().map(|(_, x)| f64::from(x[at])).sum::<f64>() / count));
    let centred = |features: Vec<f32>| Vec::from_iter(features.into_iter().zip(&centre).map(|(x, c)| f64::from(x) - c));
    let samples = Vec::from_iter(samples.into_iter().map(|(class, features)| (class, centred(features))));
    let radius = samples.iter().map(|(_, x)| dot(x, x).sqrt()).sum::<f64>() / count;
    if !radius.is_normal() {
        return None;
    }
    let mut sums = vec![vec![0.0; width]; classes];
    for (class, features) in &samples {
        sums.get_mut(*class)?.iter_mut().zip(features).for_each(|(sum, x)| *sum += x);
    }
    let inverse_length = |sum: &[f64]| (dot(sum, sum).sqrt() * radius).max(1e-6 * radius * radius).recip();
    let factors = Vec::from_iter(sums.iter().map(|sum| inverse_length(sum)));

    // Each sample is scored with itself left out of its class's mean, or few samples would always look certain.
    let mut losses = [0.0; SHARPNESS.len()];
    for (class, x) in &samples {
        let mut cosines = Vec::from_iter(sums.iter().zip(&factors).map(|(sum, factor)| dot(sum, x) * factor));
        let others = Vec::from_iter(sums[*class].iter().zip(x).map(|(sum, x)| sum - x));
        cosines[*class] = dot(&others, x) * inverse_length(&others);
        for (loss, sharpness) in losses.iter_mut().zip(SHARPNESS) {
            *loss += cosines.iter().map(|cosine| (sharpness * (cosine - cosines[*class])).exp()).sum::<f64>().ln();
        }
    }
    let (sharpness, _) = SHARPNESS.into_iter().zip(losses).min_by(|a, b| a.1.total_cmp(&b.1))?;
    let scaled = |(sum, factor): (&Vec<f64>, &f64)| Vec::from_iter(sum.iter().map(|x| x * factor * sharpness));
    let rows = Vec::from_iter(sums.iter().zip(&factors).map(scaled));
    let biases = rows.iter().map(|row| -dot(row, &centre)).collect();
    Some((rows, biases))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clusters_far_from_the_origin_are_told_apart() {
        let sample =
            |n: usize| (n % 3, Vec::from_iter((0..4).map(|at| 50.0 + f32::from(at == n % 3) + n as f32 / 99.0)));
        let (rows, biases) = nearest_mean((0..12).map(sample).collect(), 4).unwrap();
        for (class, features) in (12..18).map(sample) {
            let features = Vec::from_iter(features.into_iter().map(f64::from));
            let logits = Vec::from_iter(rows.iter().zip(&biases).map(|(row, bias)| dot(row, &features) + bias));
            assert!((0..4).all(|other| other == class || logits[class] > logits[other] + 5.0), "{logits:?}");
        }
        assert_eq!(nearest_mean(vec![(0, vec![1.0]), (1, vec![1.0])], 2), None);
    }
}
