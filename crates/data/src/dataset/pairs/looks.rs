//! Tells by a few pairs whether the targets are masks, versions of their images, or neither.

use std::collections::{HashMap, HashSet};

use super::matching::File;
use super::names::{Role, says_degraded};
use super::{PairKind, contents};
use crate::pixels::{Code, MaskImage, Picture};

/// So many pairs are taken from all over the data, and as many again for their large targets, since masks may be blank.
const PAIRS: usize = 6;
const THUMBNAIL_SIDE: usize = 12;
const FEW_VALUES: usize = 64;

struct Look {
    size: [usize; 2],
    /// The share of its pixels that equal the one before.
    flatness: f64,
    values: usize,
    /// The values that each fill a hundredth of it.
    common: Vec<Code>,
    thumbnail: Picture,
}

impl Look {
    fn of(file: &File) -> Option<Self> {
        let bytes = contents(&file.entry.blob).ok()?;
        let mut picture = Picture::decode(&bytes, 1).ok()?;
        // Floats may go far beyond white.
        let brightest = picture.levels.iter().copied().fold(1.0, f32::max);
        picture.levels.iter_mut().for_each(|level| *level /= brightest);
        let (size, thumbnail) = ([picture.height, picture.width], picture.resized([THUMBNAIL_SIDE; 2]));
        let Ok(mask) = MaskImage::decode(&bytes) else {
            // Floats with fractions.
            return Some(Self { size, flatness: 0.0, values: usize::MAX, common: Vec::new(), thumbnail });
        };
        let (mut counts, mut runs) = (HashMap::<Code, usize>::new(), 0);
        for run in mask.values.chunk_by(Code::eq) {
            runs += 1;
            if counts.len() < 1 << 12 {
                *counts.entry(mask.shown(run[0])).or_default() += run.len();
            }
        }
        let (pixels, values) = (mask.values.len(), counts.len());
        Some(Self {
            size,
            flatness: 1.0 - (runs - 1) as f64 / pixels as f64,
            values,
            common: counts.into_iter().filter(|(_, count)| 100 * count >= pixels).map(|(code, _)| code).collect(),
            thumbnail,
        })
    }

    fn correlation(&self, other: &Self) -> f64 {
        let [own, other] = [self, other].map(|look| {
            let levels = &look.thumbnail.levels;
            let mean = levels.iter().sum::<f32>() / levels.len() as f32;
            Vec::from_iter(levels.iter().map(|level| f64::from(level - mean)))
        });
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        dot(&own, &other) / (dot(&own, &own) * dot(&other, &other)).sqrt().max(1e-9)
    }
}

/// `is_sure` says that they are pairs, so that only their kind is open.
pub(super) fn kind(pairs: &[(&File, &File)], is_sure: bool) -> Option<PairKind> {
    let mut by_size = Vec::from_iter(0..pairs.len());
    by_size.sort_by_key(|&at| std::cmp::Reverse(pairs[at].1.entry.blob.len()));
    let mut chosen = Vec::from_iter((0..pairs.len()).step_by(pairs.len().div_ceil(PAIRS)));
    chosen.extend(by_size.into_iter().take(PAIRS));
    chosen.sort_unstable();
    chosen.dedup();
    let looks = Vec::from_iter(chosen.iter().filter_map(|&at| Look::of(pairs[at].0).zip(Look::of(pairs[at].1))));
    let mean = |value: &dyn Fn(&Look, &Look) -> f64| {
        looks.iter().map(|(image, target)| value(image, target)).sum::<f64>() / looks.len() as f64
    };
    let mostly = |test: &dyn Fn(&Look, &Look) -> bool| mean(&|image, target| f64::from(test(image, target))) > 0.7;

    let (image, target) = pairs[pairs.len() / 2];
    let is_named = is_sure || image.is_called_input() || (target.has_sibling && target.role == Some(Role::Mask));
    if target.role == Some(Role::Mask) && is_named {
        // Files that cannot be read are reported as bad masks.
        let are_photographs = mostly(&|_, target| target.flatness < 0.15 && target.values > FEW_VALUES);
        return (is_sure || !are_photographs).then_some(PairKind::Masks);
    }
    let are_aligned = mostly(&|image, target| super::check_mask_size(image.size, target.size).is_ok());
    let are_flat = mostly(&|_, target| target.flatness >= 0.5 || target.values <= FEW_VALUES);
    let are_flatter = mean(&|image, target| target.flatness - image.flatness) > 0.1
        && looks.iter().any(|(_, target)| target.values > 1);
    let is_twin = target.has_sibling && target.role == Some(Role::Target) && !target.is_tagged();

    // A clean drawing is flat too, but it has its input's levels, and more of them than masks have.
    let levels = HashSet::<&Code>::from_iter(looks.iter().flat_map(|(_, target)| &target.common)).len();
    let are_close = mean(&|image, target| image.thumbnail.mean_squared_error(&target.thumbnail).sqrt()) < 0.05;
    let are_versions = target.role == Some(Role::Clean)
        || says_degraded(image.folder())
        || mostly(&|image, target| target.size[0] >= 2 * image.size[0])
        || (are_close && levels > 8);
    let strangers =
        looks.iter().zip(looks.iter().cycle().skip(1)).map(|((image, _), (_, other))| image.correlation(other));
    let by_chance = if looks.len() > 1 { strangers.sum::<f64>() / looks.len() as f64 } else { 0.0 };
    let likeness = mean(&|image, target| image.correlation(target));
    let are_alike = are_aligned && likeness > 0.4 && 1.0 - likeness < 0.6 * (1.0 - by_chance);
    // Two folders of unrelated drawings are classes, whatever their names.
    let are_masks = are_flat && are_aligned && (are_flatter || (is_named && !is_twin && (is_sure || are_alike)));
    let is_input_and_target = image.role == Some(Role::Input) && image.folder().to_lowercase().contains("input");
    // `face` beside `mask` may show the same people.
    let are_images = !is_twin
        && (is_sure || target.role != Some(Role::Mask))
        && (is_sure || are_alike || (is_input_and_target && are_aligned));
    match (are_masks, are_images) {
        (_, true) if are_versions || !are_masks => Some(PairKind::Images),
        _ => are_masks.then_some(PairKind::Masks),
    }
}
