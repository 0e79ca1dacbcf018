//! The weights whose learning rate is a multiple of the run's.

use std::collections::BTreeMap;

use onnxfit_tasks::Adapted;
use onnxfit_tasks::defaults::Hyperparameters;
use onnxfit_tensor::Tensor;

use super::freezing::{in_order, is_matrix};
use crate::Result;

/// Under `--relative-lr`, a matrix with this root mean square takes the rate itself.
const USUAL_SIZE: f64 = 0.04;
/// A matrix of zeros must still learn.
const FACTORS: (f64, f64) = (0.25, 32.0);

/// Adam moves each value by about the rate, whatever its size. The size of trained weights follows from how they were
/// trained and exported, and differs tenfold among models of one shape, so no one rate suits them all.
pub(super) fn factors(
    adapted: &Adapted,
    trainable: &[String],
    chosen: &Hyperparameters,
) -> Result<BTreeMap<String, f64>> {
    let mut factors = BTreeMap::new();
    for name in trainable.iter().filter(|_| chosen.relative_lr) {
        let weights = adapted.network.model().tensor(name)?;
        if is_matrix(weights.shape()) {
            factors.insert(name.clone(), (root_mean_square(&weights) / USUAL_SIZE).clamp(FACTORS.0, FACTORS.1));
        }
    }
    if chosen.first_lr_factor != 1.0 {
        let ordered = in_order(&adapted.network, trainable);
        for (position, name) in ordered.iter().enumerate() {
            let depth = position as f64 / (ordered.len() - 1).max(1) as f64;
            *factors.entry(name.to_string()).or_insert(1.0) *= chosen.first_lr_factor.powf(1.0 - depth);
        }
    }
    factors.extend(adapted.new_weights.iter().map(|name| (name.clone(), chosen.head_lr_factor)));
    Ok(factors)
}

/// Of some thousands of values, spread over the tensor.
fn root_mean_square(weights: &Tensor) -> f64 {
    // A prime stride does not keep to one column.
    let stride = if weights.count() > 1 << 16 { 31 } else { 1 };
    let squares = Vec::from_iter(weights.to_vec::<f32>().into_iter().step_by(stride).map(|x| f64::from(x).powi(2)));
    (squares.iter().sum::<f64>() / squares.len() as f64).sqrt()
}
