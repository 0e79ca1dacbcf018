//! Which samples a run trains on, and which it is scored on.

use onnxfit_data::{Dataset, HoldOut, Location, Part, Split};
use onnxfit_tasks::shared::opened::Opened;
use onnxfit_tasks::{Edition, Request};

use crate::device::cores;
use crate::{Result, TrainOptions};

/// Each thread that looks for copies holds a decoded image.
const MOST_THREADS: usize = 8;

/// Of so many samples, a twentieth is enough to pick a model. Beyond that, a tenth is quicker to choose.
const PLENTY: std::ops::RangeInclusive<u64> = 5_000..=10_000_000;

/// The parts of a run.
pub(super) struct Parts {
    pub train: Part,
    pub validation: Vec<Part>,
    /// Whether the data's test part is kept for the end, since the data has no validation part.
    pub ends_with_test: bool,
}

pub(super) fn split(opened: &Opened, data: &Dataset, request: &Request, options: &TrainOptions) -> Result<Parts> {
    let (description, is_current) = (data.description(), request.edition >= Edition::Third);
    let threads = options.common.threads.unwrap_or_else(cores).clamp(1, MOST_THREADS);
    let (group, time) = (request.group.as_deref(), request.time.as_deref());
    let (own, test) = (data.part(Split::Validation), data.part(Split::Test));
    let only_picks = own.is_none() && test.is_some() && PLENTY.contains(&data.train().len());
    let (usual_share, mut ends_with_test) = (if only_picks { HoldOut::TENTH / 2.0 } else { HoldOut::TENTH }, false);
    let mut hold_out = |share| {
        let how = HoldOut { share, seed: request.seed, group, time, threads };
        let (train, held) = match (own, test) {
            (None, Some(test)) => {
                tracing::info!("split: a share is held out to pick the best model, and the test part scores that one");
                ends_with_test = true;
                data.hold_out_beside(test, &how)?
            }
            _ => {
                own.iter()
                    .for_each(|_| tracing::info!("split: a share is held out, so the data's own parts are unused"));
                data.hold_out(&how)?
            }
        };
        Ok::<_, crate::Error>((train, Vec::from_iter(held)))
    };
    let (train, validation) = match (options.held_out_share()?, options.val.as_deref().unwrap_or_default()) {
        (Some(share), _) => hold_out(share)?,
        (None, []) if group.or(time).is_some() || (is_current && own.is_none()) => hold_out(usual_share)?,
        (None, []) if is_current => {
            let scored = Vec::from_iter(own.into_iter().chain(test).cloned());
            (data.train_apart_from(&scored, false, threads)?, Vec::from_iter(own.cloned()))
        }
        (None, []) => {
            let (train, validation) = data.for_training(request.seed);
            (train, Vec::from_iter(validation))
        }
        (None, _) if options.has_no_validation() => (data.train().clone(), Vec::new()),
        (None, paths) => {
            let open = |path: &Location| Ok(opened.data_like(path, description, request)?.for_scoring().clone());
            let named = paths.iter().map(open).collect::<Result<Vec<_>>>()?;
            (if is_current { data.train_apart_from(&named, true, threads)? } else { data.train().clone() }, named)
        }
    };
    let held: u64 = validation.iter().map(Part::len).sum();
    tracing::info!("data: {} samples to train on and {held} to validate on; {}", train.len(), description.input);
    for (kind, columns) in [("categories", &description.categories), ("dates", &description.dates)] {
        if !columns.is_empty() {
            tracing::info!("{kind}: {}", columns.join(", "));
        }
    }
    Ok(Parts { train, validation, ends_with_test })
}
