//! What a training run measures on a sample of its data, before its first step.

mod features;
mod lbfgs;
mod levels;
mod linear;
mod normalisation;
mod probe;
mod transforms;

use onnxfit_data::{Batch, Encoding, ImagePipeline, Input, Loader, LoaderOptions, OnBadSample, Part};
use tracing::subscriber::{NoSubscriber, with_default};

pub use levels::Levels;
pub use normalisation::Normalisation;
pub use probe::{Budget, probed};
pub use transforms::{Shapes, suitable_transforms};

use crate::{Adapted, Job, Result, Task};

/// The pixels in RGB, the file, and a decoder's own planes.
const DECODING_BYTES_PER_PIXEL: usize = 5;

/// What a thread takes to decode an image of the size of the first.
pub fn decoding_bytes(job: &Job) -> usize {
    match job.description().input {
        Input::Images { size: Some([height, width, _]), .. } => height * width * DECODING_BYTES_PER_PIXEL,
        _ => 0,
    }
}

/// Says what the model will not see of a part's inputs: the ends of long texts, or levels that are out of its scale.
pub fn warn_of_losses(part: &Part, adapted: &Adapted) -> Result<()> {
    adapted.preprocessing.image.iter().try_for_each(|pipeline| Levels::check(part, pipeline))?;
    let has_windows = matches!(adapted.metadata.task, Task::Tag | Task::Generate);
    if let Some(text) = adapted.preprocessing.text.as_ref().filter(|_| !has_windows)
        && let (count @ 1.., seen) = part.cut_texts(&*text.encoder)?
    {
        let (length, among) = (text.pipeline.max_length, if seen < part.len() { " that were looked at" } else { "" });
        tracing::warn!("the texts of {count} of the {seen} samples{among} are cut to {length} tokens by --max-length");
    }
    Ok(())
}

/// A shuffled order that passes over bad samples. Those are reported when the data is read in earnest.
fn order(job: &Job, batch_size: usize) -> LoaderOptions {
    let order = job.request.loader(batch_size).shuffle(true).seed(job.request.seed);
    // The memory budget, which would count these threads, is not settled yet.
    order.on_bad_sample(OnBadSample::Skip).cache_size(0).threads_within_room(decoding_bytes(job))
}

/// Few enough that measuring takes less memory than training.
fn images_at_once(pipeline: &ImagePipeline) -> usize {
    ((1 << 19) / (pipeline.height * pipeline.width)).clamp(1, 8)
}

/// Batches with about `count` samples in all, and none empty.
fn sample(
    job: &Job,
    encoding: &Encoding,
    order: LoaderOptions,
    count: usize,
) -> Result<impl Iterator<Item = Result<Batch>> + use<>> {
    let mut loader = Loader::new(job.part.reader(encoding)?, order)?;
    let batches = count.div_ceil(loader.batch_size());
    let all = std::iter::from_fn(move || silently(|| loader.next_batch()).transpose()).take(batches);
    Ok(all.filter(|batch| !batch.as_ref().is_ok_and(Batch::is_empty)).map(|batch| Ok(batch?)))
}

fn silently<T>(work: impl FnOnce() -> T) -> T {
    with_default(NoSubscriber::default(), work)
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}
