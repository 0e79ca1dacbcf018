//! Deciding on a run's scaling, from a sample of its data.

use onnxfit_data::Loader;
use onnxfit_train::Statistics;

use super::{Moments, Scaling};
use crate::metrics::MeanLoss;
use crate::{Adapted, Edition, Evaluator, Job, Network, Result};

/// The size and the number of the batches that columns are measured on. Images are large, and slow to read.
fn sampling(adapted: &Adapted) -> (usize, usize) {
    if adapted.metadata.image.is_some() { (16, 16) } else { (256, 64) }
}

/// The network, training on standardised columns and targets where those need it and a `trainable` layer can absorb it.
pub fn standardised(job: &Job, adapted: &Adapted, trainable: &[String], is_probed: bool) -> Result<Network> {
    let Adapted { network, metadata, model: task, new_weights, .. } = adapted;
    let has_raw_numbers = match (&metadata.image, &metadata.text) {
        (Some(_), _) => task.has_real_targets() && job.request.edition >= Edition::Third,
        (_, text) => text.is_none() || task.has_real_targets(),
    };
    if !has_raw_numbers || !Scaling::is_possible(network) {
        return Ok(network.clone());
    }
    let mut moments = Moments::default();
    for batch in shuffled(job, adapted)?.batches().take(sampling(adapted).1) {
        moments.add(network, &batch?)?;
    }
    let scaling = Scaling::new(network, &moments, task.has_real_targets(), trainable);
    let Some(what) = scaling.describe() else { return Ok(network.clone()) };
    tracing::info!("scaling: training on standardised {what}; the saved model still uses raw ones");
    let keeps_function = job.is_trained || does_better(job, adapted, scaling.clone().apply(network, false, true)?)?;
    scaling.apply(network, keeps_function, !new_weights.is_empty() && !is_probed)
}

fn shuffled(job: &Job, adapted: &Adapted) -> Result<Loader> {
    Ok(Loader::new(
        job.part.reader(&adapted.encoding)?,
        job.request.loader(sampling(adapted).0).shuffle(true).threads(0),
    )?)
}

/// Whether the network has a clearly lower loss than `other`. A small trained model shows itself this way only, since
/// its weights are too few to tell by.
fn does_better(job: &Job, adapted: &Adapted, other: Network) -> Result<bool> {
    let batch = shuffled(job, adapted)?.next_batch()?;
    let loss = |network: Network| -> Result<f64> {
        let mut evaluator = Evaluator::new(network, adapted.model.clone(), job.request.session.clone())?;
        Ok(evaluator.score(&MeanLoss.into(), batch.iter().cloned().map(Ok))?.loss())
    };
    Ok(loss(adapted.network.clone())? < 0.8 * loss(other)?)
}
