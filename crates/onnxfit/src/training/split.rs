//! Which samples a run trains on, and which it is scored on.

use std::path::Path;

use onnxfit_data::{Dataset, Location, Part};
use onnxfit_tasks::Request;
use onnxfit_tasks::shared::opened::Opened;

use crate::{Error, Result, TrainOptions};

/// The part to train on, and those to validate on.
pub(super) fn split(
    opened: &Opened,
    data: &Dataset,
    request: &Request,
    options: &TrainOptions,
) -> Result<(Part, Vec<Part>)> {
    let description = data.description();
    let is_none = |path: &Path| path.as_os_str().eq_ignore_ascii_case("none");
    let (train, validation) = match options.val.as_deref().unwrap_or_default() {
        [] => {
            let (train, validation) = data.for_training(request.seed);
            (train, Vec::from_iter(validation))
        }
        [only] if is_none(only) => (data.train().clone(), Vec::new()),
        paths if paths.iter().any(|path| is_none(path)) => {
            return Err(Error::input("--val none cannot go with other validation data"));
        }
        paths => {
            let open = |path: &Location| Ok(opened.data_like(path, description, request)?.for_scoring().clone());
            (data.train().clone(), paths.iter().map(open).collect::<Result<_>>()?)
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
