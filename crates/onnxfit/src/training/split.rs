//! Which samples a run trains on, and which it is scored on.

use onnxfit_data::{Dataset, HoldOut, Location, Part, Split};
use onnxfit_tasks::shared::opened::Opened;
use onnxfit_tasks::{Edition, Request};

use crate::device::cores;
use crate::{Result, TrainOptions};

/// Each thread that looks for copies holds a decoded image.
const MOST_THREADS: usize = 8;

/// The part to train on, and those to validate on.
pub(super) fn split(
    opened: &Opened,
    data: &Dataset,
    request: &Request,
    options: &TrainOptions,
) -> Result<(Part, Vec<Part>)> {
    let (description, is_current) = (data.description(), request.edition >= Edition::Third);
    let threads = options.common.threads.unwrap_or_else(cores).clamp(1, MOST_THREADS);
    let (group, time) = (request.group.as_deref(), request.time.as_deref());
    let own = [Split::Validation, Split::Test].into_iter().find(|&split| data.part(split).is_some());
    let hold_out = |share| {
        own.iter().for_each(|own| tracing::info!("split: a share is held out, so the data's own {own} part is unused"));
        let (train, held) = data.hold_out(&HoldOut { share, seed: request.seed, group, time, threads })?;
        Ok::<_, crate::Error>((train, Vec::from_iter(held)))
    };
    let as_given = |train: Part, validation: Vec<Part>| {
        if is_current {
            train.warn_of_copies_in(&validation, threads)?;
        }
        Ok::<_, crate::Error>((train, validation))
    };
    let (train, validation) = match (options.held_out_share()?, options.val.as_deref().unwrap_or_default()) {
        (Some(share), _) => hold_out(share)?,
        (None, []) if group.or(time).is_some() || (is_current && own.is_none()) => hold_out(HoldOut::TENTH)?,
        (None, []) => {
            let (train, validation) = data.for_training(request.seed);
            as_given(train, Vec::from_iter(validation))?
        }
        (None, _) if options.has_no_validation() => (data.train().clone(), Vec::new()),
        (None, paths) => {
            let open = |path: &Location| Ok(opened.data_like(path, description, request)?.for_scoring().clone());
            as_given(data.train().clone(), paths.iter().map(open).collect::<Result<_>>()?)?
        }
    };
    let held: u64 = validation.iter().map(Part::len).sum();
    tracing::info!("data: {} samples to train on and {held} to validate on; {}", train.len(), description.input);
    for (kind, columns) in [("categories", &description.categories), ("dates", &description.dates)] {
        if !columns.is_empty() {
            tracing::info!("{kind}: {}", columns.join(", "));
        }
    }
    Ok((train, validation))
}
