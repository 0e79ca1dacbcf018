//! Targets whose values are not plain indices, but stand for a class at each pixel.

use onnxfit_data::{MaskCoding, TargetKind, TargetSummary};

use crate::shared::examined::Examined;
use crate::shared::feed::without_ones;
use crate::shared::head_fit::classes_in;

/// The target's coding, if the output can be read as that of such masks.
pub(super) fn coding(target: &TargetSummary, examined: &Examined) -> Option<MaskCoding> {
    let (coding, wanted, given) = (target.mask?, without_ones(&target.shape), without_ones(&examined.output));
    let fits = if given.len() == wanted.len() + 1 {
        // A model with a class for each byte has no use for a coding.
        examined.hidden.is_some() || classes_in(target, &examined.output) != 256 || coding.void == Some(-1)
    } else {
        // -1, 0 and 1 are as likely numbers.
        given == wanted && coding.greatest <= 1 && coding.void != Some(-1)
    };
    fits.then_some(coding)
}

/// The target as it is once its coding is undone.
pub(super) fn decoded(target: &TargetSummary, examined: &Examined) -> TargetSummary {
    let mut decoded = target.clone();
    decoded.mask = coding(target, examined);
    if let Some(coding) = decoded.mask {
        (decoded.kind, decoded.range) = (TargetKind::PerPosition, Some((0.0, coding.greatest as f64)));
    }
    decoded
}
