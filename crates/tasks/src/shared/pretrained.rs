//! Telling trained weights from freshly drawn ones.

use onnxfit_onnx::{Weight, WeightKind};
use onnxfit_tensor::DType;

use crate::{Metadata, Network, Result, registry};

/// Enough of a matrix to tell by.
const MAX_ROWS: usize = 256;
/// Below this, chance hides what training does.
const MIN_SIDE: usize = 3;

/// Whether a network seems to have been trained.
///
/// An initialiser draws all of a matrix from one distribution, so its rows and columns differ only by chance.
/// Training gives them means and sizes of their own.
pub fn looks_trained(network: &Network) -> Result<bool> {
    if Metadata::read(network.model())?.is_some() {
        return Ok(true);
    }
    let mut matrices = trained_matrices(network)?;
    // The fresh heads of torchvision's detectors may have more layers than the trained body before them.
    if registry::family(network.model()).is_some_and(|family| family.takes_one_image) {
        let reads = Vec::from_iter(network.model().graph().node.iter().flat_map(|node| node.reads()));
        matrices.sort_by_cached_key(|(weight, _)| reads.iter().position(|name| *name == weight.name));
        matrices.truncate(matrices.len().div_ceil(2));
    }
    let trained = matrices.iter().filter(|(_, is_trained)| *is_trained).count();
    Ok(trained > 0 && 2 * trained >= matrices.len())
}

/// Each weight that is large enough to tell by, and whether it seems to have been trained.
pub(crate) fn trained_matrices(network: &Network) -> Result<Vec<(&Weight, bool)>> {
    let mut matrices = Vec::new();
    for weight in network.weights().iter().filter(|weight| weight.kind == WeightKind::Trainable) {
        let [rows, _, ..] = weight.ty.shape[..] else { continue };
        let columns = weight.ty.count() / rows;
        if rows.min(columns) >= MIN_SIDE {
            let model = network.model();
            let Some(stored) = model.stored(&weight.name) else { continue };
            let first_rows = stored.leading(rows.min(MAX_ROWS) * columns).map_err(|cause| model.refusal(cause))?;
            matrices.push((weight, has_structure(first_rows.cast(DType::F32).values()?, columns)));
        }
    }
    Ok(matrices)
}

fn has_structure(values: &[f32], columns: usize) -> bool {
    let rows = values.len() / columns;
    [1, 2].into_iter().any(|power| {
        let terms = || values.iter().map(|&value| f64::from(value).powi(power));
        let mean = terms().sum::<f64>() / values.len() as f64;
        let variance = terms().map(|term| (term - mean).powi(2)).sum::<f64>() / values.len() as f64;
        let (mut by_row, mut by_column) = (vec![0.0; rows], vec![0.0; columns]);
        for (index, term) in terms().enumerate() {
            by_row[index / columns] += term - mean;
            by_column[index % columns] += term - mean;
        }
        // By chance alone, this ratio is a chi-squared over its degrees of freedom: about 1, give or take `spread`.
        [by_row, by_column].iter().any(|sums| {
            let ratio = sums.iter().map(|sum| sum * sum).sum::<f64>() / (values.len() as f64 * variance);
            let spread = (2.0 / (sums.len() - 1) as f64).sqrt();
            ratio > 1.2 + 4.0 * spread
        })
    })
}

#[cfg(test)]
mod tests {
    use onnxfit_data::Rng;

    use super::*;

    #[test]
    fn rows_of_their_own_size_are_structure_and_chance_is_not() {
        for seed in 0..20 {
            let mut rng = Rng::keyed(&[seed]);
            let drawn: Vec<f32> = (0..64 * 30).map(|_| rng.uniform(-0.1, 0.1) as f32).collect();
            assert!(!has_structure(&drawn, 30));
            let grown: Vec<f32> = drawn.iter().enumerate().map(|(at, x)| x * (1 + at / 30 % 2) as f32).collect();
            assert!(has_structure(&grown, 30));
        }
    }
}
