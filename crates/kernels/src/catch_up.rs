//! Replaying the optimizer steps that rows of an embedding table have missed, with a gradient of zero.
//!
//! The arithmetic is that of the ordinary update, so the rows end with the very bits that dense steps would have given
//! them. It is far faster only because a block of rows stays in the cache for all its steps.

use crate::buffer::Shared;
use crate::simd::multiversion;
use crate::update::step;
use crate::{Cpu, Hyper, Isa, Rule};

/// The floats of a task's rows. With their state and a gradient, they fit the first-level cache.
const BLOCK: usize = 1536;

/// The steps that some rows have missed.
pub struct CatchUp<'a> {
    /// The optimizer's formula.
    pub rule: Rule,
    /// The hyperparameters of each step so far.
    pub history: &'a [Hyper],
    /// For each row, the first step that it has missed.
    pub since: &'a [i32],
}

impl CatchUp<'_> {
    /// Both sides hold the rows, then each state that the rule keeps, and then empty slices.
    pub fn run(&self, cpu: &mut Cpu, from: [&[f32]; 3], to: [&mut [f32]; 3]) {
        let (isa, parts, width) = (cpu.isa(), 1 + self.rule.states(), from[0].len() / self.since.len());
        assert!((0..parts).all(|part| [from[part].len(), to[part].len()] == [self.since.len() * width; 2]));
        let (to, decay) = (to.map(Shared::new), self.decay_at_rest());
        let has_momentum = matches!(self.rule, Rule::Momentum { .. } | Rule::Adam { .. });
        cpu.run_ranges(self.since.len(), BLOCK / width, |rows, scratch| {
            // Rows that still move come first. In each group, those that have missed the most do.
            let steps = self.history.len();
            let key = |row: usize| {
                let has_stopped = || !has_momentum || from[1][row * width..][..width].iter().all(|m| m.to_bits() == 0);
                (self.since[row] as usize).min(steps) + if decay.is_some() && has_stopped() { steps + 1 } else { 0 }
            };
            let len = rows.len() * width;
            // SAFETY: the scratch has that many floats, and nothing else uses them until the task ends.
            let floats = unsafe { std::slice::from_raw_parts_mut(scratch.at_least(4 * len), 4 * len) };
            let (block, zeros) = floats.split_at_mut(3 * len);
            let order = &mut scratch.rows;
            order.clear();
            order.extend(rows.map(|row| [key(row), row]));
            order.sort_unstable();
            let places =
                || (0..parts).flat_map(|part| order.iter().zip(0..).map(move |(&[_, row], at)| (part, row, at)));
            for (part, row, at) in places() {
                block[part * len + at * width..][..width].copy_from_slice(&from[part][row * width..][..width]);
            }

            zeros.fill(0.0);
            for (time, hyper) in self.history.iter().enumerate().skip(order[0][0]) {
                let behind = order.partition_point(|&[key, _]| key <= time) * width;
                let [weight, first, second] = [0, 1, 2].map(|part| block.as_mut_ptr().wrapping_add(part * len));
                // SAFETY: each of the three parts has `len` floats, of which this takes the first `behind`.
                unsafe { step(isa, self.rule, hyper, &zeros[..behind], weight, first, second) };
            }
            let mut start = 0;
            for run in order.chunk_by(|a, b| a[0] == b[0]) {
                if let (Some(since), Some([weights, squares])) = (run[0][0].checked_sub(steps + 1), &decay) {
                    for (part, factors) in [(0, weights), (parts - 1, squares)] {
                        let values = &mut block[part * len + start..][..run.len() * width];
                        multiply_in_turn(isa, values, factors.get(since..).unwrap_or_default());
                    }
                }
                start += run.len() * width;
            }

            for (part, row, at) in places() {
                // SAFETY: each row belongs to one task.
                let target = unsafe { to[part].part(row * width..(row + 1) * width) };
                target.copy_from_slice(&block[part * len + at * width..][..width]);
            }
        });
    }

    /// Without momentum, a step only multiplies the weights and the second moment. These are the factors of each,
    /// unless weight decay is added to the gradient, which keeps every row moving.
    fn decay_at_rest(&self) -> Option<[Vec<f32>; 2]> {
        let is_decoupled = self.rule == Rule::Adam { decoupled: true };
        let can_rest = |hyper: &Hyper| (is_decoupled || hyper.weight_decay == 0.0) && hyper.eps > 0.0;
        let factors =
            |applies: bool, factor: fn(&Hyper) -> f32| self.history.iter().filter(|_| applies).map(factor).collect();
        self.history.iter().all(can_rest).then(|| {
            let has_squares = matches!(self.rule, Rule::Adam { .. } | Rule::RmsProp);
            [
                factors(is_decoupled, |hyper| 1.0 - hyper.lr * hyper.weight_decay),
                factors(has_squares, |hyper| hyper.betas[1]),
            ]
        })
    }
}

/// Multiplies each value by each factor, rounding every time.
fn multiply_in_turn(isa: Isa, values: &mut [f32], factors: &[f32]) {
    if !factors.is_empty() && values.iter().any(|&value| value != 0.0) {
        // SAFETY: the slices are all that it touches.
        unsafe { multiply_in_registers(isa, values, factors) }
    }
}

multiversion! {
    /// # Safety
    /// It has no conditions, and is unsafe only for its vectors.
    unsafe fn multiply_in_registers<V>(values: &mut [f32], factors: &[f32]) {
        const VECTORS: usize = 8;
        for chunk in values.chunks_mut(VECTORS * V::LANES) {
            let (start, len) = (chunk.as_mut_ptr(), chunk.len());
            let lanes = |vector: usize| len.saturating_sub(vector * V::LANES).min(V::LANES);
            let mut held = [V::splat(0.0); VECTORS];
            for (vector, value) in held.iter_mut().enumerate().take(len.div_ceil(V::LANES)) {
                *value = V::load(start.add(vector * V::LANES), lanes(vector));
            }
            for &factor in factors {
                for value in &mut held {
                    *value = *value * V::splat(factor);
                }
            }
            for (vector, value) in held.iter().enumerate().take(len.div_ceil(V::LANES)) {
                value.store(start.add(vector * V::LANES), lanes(vector));
            }
        }
    }
}
