//! L-BFGS, for the small convex problems of a linear probe.

use std::collections::VecDeque;

use crate::Result;

const HISTORY: usize = 6;
/// It has converged once a step gains less than this part of the value.
const TOLERANCE: f64 = 1e-4;
const MAX_HALVINGS: usize = 30;

fn dot(left: &[f32], right: &[f32]) -> f64 {
    left.iter().zip(right).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn plus(base: &[f32], factor: f64, other: &[f32]) -> Vec<f32> {
    base.iter().zip(other).map(|(base, other)| base + factor as f32 * other).collect()
}

/// Goes from `point` towards the minimum of a function, which gives its value and its gradient.
pub(super) fn minimise(
    mut point: Vec<f32>,
    max_steps: usize,
    mut function: impl FnMut(&[f32]) -> Result<(f64, Vec<f32>)>,
) -> Result<Vec<f32>> {
    let (mut value, mut gradient) = function(&point)?;
    // Each step, the change in the gradient, and their product.
    let mut history = VecDeque::<(Vec<f32>, Vec<f32>, f64)>::new();
    for _ in 0..max_steps {
        let (mut direction, mut shares) = (gradient.clone(), Vec::new());
        for (step, change, curvature) in history.iter().rev() {
            let share = dot(step, &direction) / curvature;
            direction = plus(&direction, -share, change);
            shares.push(share);
        }
        // With no history, this is the step that would end a parabola with its minimum at 0.
        let first = value / dot(&gradient, &gradient);
        let scale = history.back().map_or(first, |(_, change, curvature)| curvature / dot(change, change));
        direction.iter_mut().for_each(|value| *value *= scale as f32);
        for ((step, change, curvature), share) in history.iter().zip(shares.iter().rev()) {
            direction = plus(&direction, share - dot(change, &direction) / curvature, step);
        }

        let (slope, mut found) = (dot(&gradient, &direction), None);
        for length in (0..MAX_HALVINGS).map(|halvings| 0.5f64.powi(halvings as i32)).take_while(|_| slope > 0.0) {
            let next = plus(&point, -length, &direction);
            let (next_value, next_gradient) = function(&next)?;
            if next_value <= value - 1e-4 * length * slope {
                found = Some((next, next_value, next_gradient));
                break;
            }
        }
        let Some((next, next_value, next_gradient)) = found else { break };
        let (step, change) = (plus(&next, -1.0, &point), plus(&next_gradient, -1.0, &gradient));
        let (curvature, has_converged) =
            (dot(&step, &change), history.len() > 1 && value - next_value < TOLERANCE * value);
        (point, value, gradient) = (next, next_value, next_gradient);
        if has_converged || curvature <= 0.0 {
            break;
        }
        history.push_back((step, change, curvature));
        history.drain(..history.len().saturating_sub(HISTORY));
    }
    Ok(point)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_the_bottom_of_a_narrow_valley_at_any_scale() {
        for size in [1e-3, 1.0, 1e5] {
            let valley = |x: &[f32]| {
                let (along, across) = (x[0] + x[1] - 3.0 * size, x[0] - x[1] - size);
                let gradient = vec![2.0 * along + 200.0 * across, 2.0 * along - 200.0 * across];
                Ok((f64::from(along * along + 100.0 * across * across), gradient))
            };
            let found = minimise(vec![0.0; 2], 30, valley).unwrap();
            assert!((found[0] / size - 2.0).abs() < 1e-3 && (found[1] / size - 1.0).abs() < 1e-3, "{found:?}");
        }
    }
}
