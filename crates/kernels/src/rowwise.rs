//! Kernels on the rows of a row-major matrix: softmax, cross-entropy and normalisation.

use std::ops::Range;

use crate::buffer::Shared;
use crate::math::exp;
use crate::reduce::sum_of;
use crate::simd::{Vector, each_vector, multiversion};
use crate::{Cpu, GRAIN, Isa, OutOfRange};

/// Runs `kernel` on bands of rows. Each output comes with its elements per row, and the kernel gets its band of it.
fn each_band<const N: usize>(
    cpu: &mut Cpu,
    rows: usize,
    columns: usize,
    outputs: [(&mut [f32], usize); N],
    kernel: impl Fn(Isa, Range<usize>, [&mut [f32]; N]) + Sync,
) {
    assert!(outputs.iter().all(|(out, width)| out.len() == rows * width));
    let (isa, outputs) = (cpu.isa(), outputs.map(|(out, width)| (Shared::new(out), width)));
    cpu.run_ranges(rows, GRAIN / 2 / columns, |band, _| {
        // SAFETY: the bands are disjoint.
        let parts = outputs.each_ref().map(|(out, width)| unsafe { out.part(band.start * width..band.end * width) });
        kernel(isa, band, parts);
    });
}

/// The softmax of each row of `columns` elements, or its logarithm.
pub fn softmax(cpu: &mut Cpu, columns: usize, logarithm: bool, x: &[f32], y: &mut [f32]) {
    multiversion! {
        unsafe fn rows<V>(columns: usize, logarithm: bool, x: &[f32], y: &mut [f32]) {
            for (x, y) in x.chunks_exact(columns).zip(y.chunks_exact_mut(columns)) {
                let (max, sum) = shifted_exponentials::<V>(x.as_ptr(), Some(y.as_mut_ptr()), columns);
                if logarithm {
                    // The largest term is exactly 1. Leaving it out keeps the digits of a log-probability near 0.
                    let others = || sum_of([&*y], |[y]| if y < 1.0 { y } else { 0.0 });
                    let log_sum = if sum < 2.0 { others().ln_1p() } else { sum.ln() };
                    y.iter_mut().zip(x).for_each(|(y, x)| *y = x - max - log_sum);
                } else {
                    scale_and_shift::<V>(y, sum.recip(), 0.0);
                }
            }
        }
    }
    each_band(cpu, x.len() / columns, columns, [(y, columns)], |isa, band, [y]| {
        // SAFETY: it touches only the slices.
        unsafe { rows(isa, columns, logarithm, &x[band.start * columns..], y) }
    });
}

/// Sets `y`, if there is one, to `exp(x - max)`, and gives the maximum and the sum.
///
/// # Safety
/// Both hold `len` floats. They may be the same.
#[inline(always)]
unsafe fn shifted_exponentials<V: Vector>(x: *const f32, y: Option<*mut f32>, len: usize) -> (f32, f32) {
    // SAFETY: the caller vouches for the floats and for the CPU.
    unsafe {
        let (mut peak, mut sum) = (V::splat(f32::NEG_INFINITY), V::splat(0.0));
        each_vector!(V, len, |at, lanes| {
            peak = V::load(x.add(at), lanes).lowest_from(lanes).at_least(peak);
        });
        let max = peak.largest();
        each_vector!(V, len, |at, lanes| {
            let term = exp(V::load(x.add(at), lanes).lowest_from(lanes) - V::splat(max));
            y.into_iter().for_each(|y| term.store(y.add(at), lanes));
            sum = sum + term;
        });
        (max, sum.sum())
    }
}

/// # Safety
/// The CPU must have `V`.
#[inline(always)]
unsafe fn scale_and_shift<V: Vector>(values: &mut [f32], scale: f32, shift: f32) {
    let start = values.as_mut_ptr();
    // SAFETY: only the slice is touched.
    unsafe {
        each_vector!(V, values.len(), |at, lanes| {
            V::load(start.add(at), lanes).mul_add(V::splat(scale), V::splat(shift)).store(start.add(at), lanes);
        });
    }
}

/// The cross-entropy of rows of logits against class numbers.
#[derive(Clone, Copy, Debug)]
pub struct CrossEntropy {
    /// Logits in each row.
    pub classes: usize,
    /// The share of the target that is spread over all classes.
    pub smoothing: f32,
    /// The target whose rows give no loss and no gradient.
    pub ignored: i64,
}

impl CrossEntropy {
    /// The loss of each row.
    pub fn loss(self, cpu: &mut Cpu, logits: &[f32], targets: &[i64], loss: &mut [f32]) -> Result<(), OutOfRange> {
        assert_eq!(logits.len(), targets.len() * self.classes);
        self.check_targets(targets)?;
        each_band(cpu, targets.len(), self.classes, [(loss, 1)], |isa, band, [loss]| {
            for (row, loss) in band.zip(loss) {
                // SAFETY: the length and the targets were checked.
                unsafe { row_loss(isa, self, logits[row * self.classes..].as_ptr(), targets[row], None, loss) }
            }
        });
        Ok(())
    }

    /// The gradient of the logits, given that of each row's loss.
    pub fn gradient(
        self,
        cpu: &mut Cpu,
        weights: &[f32],
        logits: &[f32],
        targets: &[i64],
        out: &mut [f32],
    ) -> Result<(), OutOfRange> {
        assert_eq!(logits.len(), targets.len() * self.classes);
        self.check_targets(targets)?;
        each_band(cpu, targets.len(), self.classes, [(out, self.classes)], |isa, band, [out]| {
            for (row, out) in band.zip(out.chunks_exact_mut(self.classes)) {
                let (logits, gradient) =
                    (logits[row * self.classes..].as_ptr(), Some((weights[row], out.as_mut_ptr())));
                // SAFETY: the lengths and the targets were checked.
                unsafe { row_loss(isa, self, logits, targets[row], gradient, &mut 0.0) }
            }
        });
        Ok(())
    }

    /// Writes the `losses` of the `rows` whose logits lie `stride` apart. With `weights`, those become their gradient.
    /// The rows must ascend, and their targets have been checked.
    pub(crate) fn in_place(
        self,
        cpu: &mut Cpu,
        (logits, stride): (&mut [f32], usize),
        rows: &[usize],
        targets: &[i64],
        weights: Option<&[f32]>,
        losses: &mut [f32],
    ) {
        assert!(stride >= self.classes && rows.is_sorted_by(|a, b| a < b));
        let (isa, logits, losses) = (cpu.isa(), Shared::new(logits), Shared::new(losses));
        // SAFETY: each task has its own logits and its own loss.
        cpu.run(rows.len(), |at, _| unsafe {
            let (row, logits) = (rows[at], logits.part(at * stride..(at + 1) * stride).as_mut_ptr());
            let gradient = weights.map(|weights| (weights[row], logits));
            row_loss(isa, self, logits, targets[row], gradient, &mut losses.part(row..row + 1)[0]);
        });
    }

    pub(crate) fn check_targets(self, targets: &[i64]) -> Result<(), OutOfRange> {
        let stray =
            targets.iter().find(|&&target| target != self.ignored && !(0..self.classes as i64).contains(&target));
        stray.map_or(Ok(()), |&index| Err(OutOfRange { index, size: self.classes }))
    }
}

multiversion! {
    /// One row's loss and, given the gradient of that and room for it, the gradient of its logits.
    ///
    /// # Safety
    /// The target is ignored or in range, and the logits and the room, which may be the same, hold a float for each class.
    unsafe fn row_loss<V>(
        plan: CrossEntropy, logits: *const f32, target: i64, gradient: Option<(f32, *mut f32)>, loss: &mut f32,
    ) {
        let (CrossEntropy { classes, smoothing, ignored }, out) = (plan, gradient.map(|(_, out)| out));
        if target == ignored {
            *loss = 0.0;
            return out.into_iter().for_each(|out| out.write_bytes(0, classes));
        }
        let (row, own) = (std::slice::from_raw_parts(logits, classes), *logits.add(target as usize));
        let mean_gap = if smoothing > 0.0 { sum_of([row], |[x]| own - x) / classes as f32 } else { 0.0 };
        let (max, sum) = shifted_exponentials::<V>(logits, out, classes);
        *loss = sum.ln() - (own - max) + smoothing * mean_gap;
        if let Some((weight, out)) = gradient {
            let out = std::slice::from_raw_parts_mut(out, classes);
            scale_and_shift::<V>(out, weight / sum, -weight * smoothing / classes as f32);
            out[target as usize] -= weight * (1.0 - smoothing);
        }
    }
}

/// A normalisation of each row by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Norm {
    /// To zero mean and unit variance.
    Layer,
    /// To a root mean square of 1.
    Rms,
}

impl Norm {
    /// What is taken off a row, or off its gradient.
    #[inline(always)]
    fn centre(self, row: &[f32]) -> f32 {
        if self == Self::Layer { sum_of([row], |[x]| x) / row.len() as f32 } else { 0.0 }
    }

    /// Normalises each row, and keeps the factor by which it was scaled.
    pub fn run(self, cpu: &mut Cpu, eps: f32, x: &[f32], y: &mut [f32], inverse_std: &mut [f32]) {
        multiversion! {
            fn rows(norm: Norm, columns: usize, eps: f32, x: &[f32], y: &mut [f32], inverse_std: &mut [f32]) {
                for ((x, y), inverse_std) in x.chunks_exact(columns).zip(y.chunks_exact_mut(columns)).zip(inverse_std) {
                    let mean = norm.centre(x);
                    let scale = (sum_of([x], |[x]| (x - mean) * (x - mean)) / columns as f32 + eps).sqrt().recip();
                    y.iter_mut().zip(x).for_each(|(y, x)| *y = (x - mean) * scale);
                    *inverse_std = scale;
                }
            }
        }
        let columns = x.len() / inverse_std.len();
        each_band(cpu, inverse_std.len(), columns, [(y, columns), (inverse_std, 1)], |isa, band, [y, inverse_std]| {
            rows(isa, self, columns, eps, &x[band.start * columns..], y, inverse_std);
        });
    }

    /// The gradient of [`Self::run`]'s input, from its results and the gradient of the first.
    pub fn gradient(self, cpu: &mut Cpu, dy: &[f32], y: &[f32], inverse_std: &[f32], dx: &mut [f32]) {
        multiversion! {
            fn rows(norm: Norm, columns: usize, dy: &[f32], y: &[f32], inverse_std: &[f32], dx: &mut [f32]) {
                let rows = dy.chunks_exact(columns).zip(y.chunks_exact(columns)).zip(dx.chunks_exact_mut(columns));
                for (((dy, y), dx), scale) in rows.zip(inverse_std) {
                    let (mean, slope) = (norm.centre(dy), sum_of([dy, y], |[dy, y]| dy * y) / columns as f32);
                    dx.iter_mut().zip(dy).zip(y).for_each(|((dx, dy), y)| *dx = (dy - mean - y * slope) * scale);
                }
            }
        }
        let columns = y.len() / inverse_std.len();
        each_band(cpu, inverse_std.len(), columns, [(dx, columns)], |isa, band, [dx]| {
            let start = band.start * columns;
            rows(isa, self, columns, &dy[start..], &y[start..], &inverse_std[band], dx);
        });
    }
}
