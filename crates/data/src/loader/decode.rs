//! Turns a worker's share of a cut into a batch, setting bad samples aside.

use std::sync::Arc;

use onnxfit_tensor::Tensor;

use super::Context;
use super::erased::Pick;
use super::order::{Cut, LazyChunk};
use super::state::Cursor;
use crate::batch::common_len;
use crate::error::guarded;
use crate::{Batch, Error, NamedTensors, Origin, Result, SampleId};

/// What a batch needs to name its samples later, and to give its memory back.
pub(crate) struct Provenance {
    context: Arc<Context>,
    records: Vec<(Arc<LazyChunk>, usize)>,
}

impl Provenance {
    pub(crate) fn origin(&self, id: SampleId) -> Option<Origin> {
        let (chunk, _) = self.records.iter().find(|(chunk, _)| chunk.index == id.chunk)?;
        Some(self.context.reader.origin(chunk.load(&self.context).as_ref().ok()?, id))
    }

    pub(crate) fn recycle(&self, tensors: impl Iterator<Item = Tensor>) {
        tensors.for_each(|tensor| self.context.buffers.give(tensor));
    }
}

/// An error, and the number of samples that it cost.
pub(super) struct Fault {
    pub error: Error,
    pub samples: u64,
}

/// One step of the stream: its faults are delivered first, then its batch.
pub(super) struct Step {
    /// The last one is the next to deliver.
    pub faults: Vec<Fault>,
    /// `None` at the end of the epoch.
    pub batch: Option<Batch>,
    pub end: Cursor,
}

pub(super) fn decode(context: &Arc<Context>, cut: Cut, threads: usize) -> Step {
    let Cut { mut records, own, lost_chunks, start, end } = cut;
    let mut faults: Vec<_> = lost_chunks.into_iter().map(|error| Fault { error, samples: 1 }).collect();
    let global_len = records.len();
    records.truncate(own.end);
    records.drain(..own.start);

    let mut picks = Vec::with_capacity(records.len());
    let mut failed_chunks: Vec<(usize, Fault)> = Vec::new();
    for ((chunk, record), position) in records.iter().zip(start.position + own.start as u64..) {
        let id = SampleId { chunk: chunk.index, record: *record };
        match chunk.load(context) {
            Ok(chunk) => picks.push(Pick { chunk, id, position }),
            Err(error) => match failed_chunks.iter_mut().find(|(index, _)| *index == id.chunk) {
                Some((_, fault)) => fault.samples += 1,
                None => failed_chunks.push((id.chunk, Fault { error: error.clone(), samples: 1 })),
            },
        }
    }
    faults.extend(failed_chunks.into_iter().map(|(_, fault)| fault));
    let tensors = decode_good(context, &mut picks, start.epoch, threads, &mut faults);
    faults.reverse();

    let ids = picks.iter().map(|pick| pick.id).collect();
    let provenance = Some(Arc::new(Provenance { context: context.clone(), records }));
    let number = start.position / context.options.batch_size as u64;
    let batch = (global_len > 0).then(|| Batch { tensors, ids, number, offset: own.start, global_len, provenance });
    Step { faults, batch, end }
}

/// Decodes what it can, and moves the rest from `picks` to `faults`.
fn decode_good(
    context: &Context,
    picks: &mut Vec<Pick<'_>>,
    epoch: u64,
    threads: usize,
    faults: &mut Vec<Fault>,
) -> NamedTensors {
    match decode_all(context, picks, epoch, threads) {
        Ok(tensors) => return tensors,
        // No sample is to blame, so none is looked for.
        Err(Error::Options(_)) => {}
        Err(_) => picks.retain(|&pick| {
            decode_all(context, &[pick], epoch, 1).map_err(|error| faults.push(Fault { error, samples: 1 })).is_ok()
        }),
    }
    decode_all(context, picks, epoch, threads).unwrap_or_else(|error| {
        faults.push(Fault { error, samples: picks.drain(..).len() as u64 });
        Vec::new()
    })
}

fn decode_all(context: &Context, picks: &[Pick<'_>], epoch: u64, threads: usize) -> Result<NamedTensors> {
    if picks.is_empty() {
        return Ok(Vec::new());
    }
    context.check_room(picks, epoch)?;
    let tensors = guarded(|| context.reader.decode(picks, epoch, threads, context))?;
    match common_len(&tensors).map_err(Error::Reader)? {
        len if len == picks.len() => Ok(tensors),
        len => Err(Error::Reader(format!("it decoded {} samples into tensors of {len}", picks.len()))),
    }
}
