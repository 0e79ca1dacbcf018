//! Tells whether flat images show anything of the images of the same names, as masks do and a class of drawings does not.

use std::collections::BTreeMap;

use super::contents;
use crate::pixels::{Code, MaskImage, Picture};
use crate::source::Blob;

const SIDE: usize = 64;
const LEAST_PAIRS: usize = 4;
const MOST_PAIRS: usize = 24;
/// The most files that are looked through for masks that are not blank.
const MOST_FILES: usize = 200;
/// Standard deviations above chance.
const SIGNIFICANT: f64 = 3.0;

/// The red, green, blue and local contrast at each place of a grid, each with a mean of 0 and a variance of 1.
fn features(image: &Blob) -> Option<[Vec<f32>; 4]> {
    let levels = Picture::decode(&contents(image).ok()?, 3).ok()?.resized([SIDE; 2]).levels;
    let contrast = |at: usize| {
        let others = [at + usize::from(at % SIDE + 1 < SIDE), if at / SIDE + 1 < SIDE { at + SIDE } else { at }];
        let step =
            |other: usize| (0..3).map(|band| (levels[3 * at + band] - levels[3 * other + band]).abs()).sum::<f32>();
        others.into_iter().map(step).sum::<f32>()
    };
    Some([0, 1, 2, 3].map(|band| {
        let values =
            Vec::from_iter((0..SIDE * SIDE).map(|at| if band < 3 { levels[3 * at + band] } else { contrast(at) }));
        let mean = values.iter().sum::<f32>() / values.len() as f32;
        let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f32>() / values.len() as f32;
        values.iter().map(|value| (value - mean) / variance.sqrt().max(1e-4)).collect()
    }))
}

/// The places of the grid that have each value, if there are several.
fn regions(mask: &Blob) -> Option<Vec<Vec<usize>>> {
    let (mask, mut regions) = (MaskImage::decode(&contents(mask).ok()?).ok()?, BTreeMap::<Code, Vec<usize>>::new());
    let middle = |at: usize, size: usize| (2 * at + 1) * size / (2 * SIDE);
    for at in 0..SIDE * SIDE {
        let value = mask.values[middle(at / SIDE, mask.height) * mask.width + middle(at % SIDE, mask.width)];
        regions.entry(value).or_default().push(at);
    }
    (regions.len() > 1).then(|| regions.into_values().collect())
}

/// How much of the features' variance lies between the regions.
fn explained(features: &[Vec<f32>; 4], regions: &[Vec<usize>]) -> f32 {
    let of = |values: &[f32], places: &[usize]| {
        places.iter().map(|&at| values[at]).sum::<f32>().powi(2) / places.len() as f32
    };
    features.iter().flat_map(|values| regions.iter().map(move |places| of(values, places))).sum()
}

/// A rank test: each mask must explain its own image better than it does the others. Each pair has its image first.
pub(in crate::dataset) fn are_related(pairs: &[(&Blob, &Blob)]) -> bool {
    let spread = pairs.iter().step_by(pairs.len().div_ceil(MOST_FILES).max(1));
    let looked = spread.filter_map(|(image, mask)| regions(mask).and_then(|regions| Some((features(image)?, regions))));
    let looked = Vec::from_iter(looked.take(MOST_PAIRS));
    let wins = |(own, regions): &([Vec<f32>; 4], Vec<Vec<usize>>)| {
        let own = explained(own, regions);
        looked.iter().filter(|(other, _)| explained(other, regions) < own).count()
    };
    let count = looked.len() as f64;
    let deviation = ((count + 1.0) / (12.0 * count * (count - 1.0))).sqrt();
    let share = looked.iter().map(wins).sum::<usize>() as f64 / (count * (count - 1.0));
    looked.len() >= LEAST_PAIRS && share >= (0.5 + SIGNIFICANT * deviation).min(1.0)
}
