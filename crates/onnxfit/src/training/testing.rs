//! Scoring a finished run's model on the test part, which has had no say in choosing it.

use std::path::Path;

use onnxfit_data::Location;
use onnxfit_train::{RunFolder, StopReason};
use tracing::subscriber::{NoSubscriber, with_default};

use super::Outcome;
use crate::{EvalOptions, evaluation};

/// The saved file is scored, as `eval` would score it. The run is safe by now, so a failure only costs this score.
pub(super) fn score(outcome: &mut Outcome, folder: &Path, data: &Location, options: &EvalOptions) {
    let is_finished = !matches!(outcome.reason, StopReason::Signal(_));
    let Some(model) = outcome.best_model.as_ref().or(outcome.last_model.as_ref()).filter(|_| is_finished) else {
        return;
    };
    // These are about the model as it came. The saved one records its own output and scaling.
    let options = &EvalOptions { output: None, normalize: None, ..options.clone() };
    // The run has said what there is to say of the model and the data.
    let scored = with_default(NoSubscriber::default(), || evaluation::score(model, data, options, None));
    let recorded = scored.and_then(|metrics| Ok(RunFolder::record_test(folder, outcome.test.insert(metrics))?));
    if let Err(error) = recorded {
        tracing::warn!("the test part's scores are missing: {error}. `onnxfit eval` scores that part");
    }
}
