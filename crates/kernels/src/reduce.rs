//! Reductions over the middle axis of a contiguous `[outer, len, inner]` array.

use crate::buffer::Shared;
use crate::simd::{STREAM_AHEAD, each_vector, multiversion, prefetch};
use crate::{Cpu, GRAIN, Isa};

/// How elements are combined. NaN wins a maximum or a minimum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Reducer {
    Sum,
    Max,
    Min,
}

/// A planned reduction. No size may be zero.
///
/// A long axis is cut into chunks whose results are reduced in turn, which feeds the threads and keeps sums accurate.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Reduction {
    pub reducer: Reducer,
    pub outer: usize,
    pub len: usize,
    pub inner: usize,
}

impl Reduction {
    fn chunk(&self) -> usize {
        (GRAIN / self.inner).max(128)
    }

    /// The reduction of the chunks' results, if there are several.
    fn next_stage(&self) -> Option<Self> {
        (self.len > self.chunk()).then(|| Self { len: self.len.div_ceil(self.chunk()), ..*self })
    }

    /// The floats of workspace that [`Self::run`] needs.
    pub fn workspace_len(&self) -> usize {
        self.next_stage().map_or(0, |next| next.outer * next.len * next.inner + next.workspace_len())
    }

    /// Reduces `values` into `out`.
    pub fn run(&self, cpu: &mut Cpu, values: &[f32], workspace: &mut [f32], out: &mut [f32]) {
        self.run_scaled(cpu, values, None, workspace, out);
    }

    /// As [`Self::run`]. A sum may have a factor for each value.
    pub fn run_scaled(
        &self,
        cpu: &mut Cpu,
        values: &[f32],
        factors: Option<&[f32]>,
        workspace: &mut [f32],
        out: &mut [f32],
    ) {
        assert!(factors.is_none_or(|factors| factors.len() == values.len() && self.reducer == Reducer::Sum));
        let Some(next) = self.next_stage() else { return self.reduce_chunks(cpu, values, factors, out) };
        let (partial, workspace) = workspace.split_at_mut(next.outer * next.len * next.inner);
        self.reduce_chunks(cpu, values, factors, partial);
        next.run(cpu, partial, workspace, out);
    }

    fn reduce_chunks(&self, cpu: &mut Cpu, values: &[f32], factors: Option<&[f32]>, out: &mut [f32]) {
        let Self { reducer, outer, len, inner } = *self;
        let chunk = self.chunk().min(len);
        // Columns are summed apart, so narrower strips for more threads change no bit.
        let wanted = (cpu.threads() / (outer * len.div_ceil(chunk))).max(1);
        let width = inner.div_ceil(wanted).next_multiple_of(64).min(1024).min(inner);
        let (chunks, strips) = (len.div_ceil(chunk), inner.div_ceil(width));
        assert!(values.len() == outer * len * inner && out.len() == outer * chunks * inner);
        let (isa, out) = (cpu.isa(), Shared::new(out));
        cpu.run_ranges(outer * chunks * strips, GRAIN / (chunk * width), |tasks, _| {
            for task in tasks {
                let (result, column) = (task / strips, task % strips * width);
                let first = result % chunks * chunk;
                let (rows, start) = (chunk.min(len - first), (result / chunks * len + first) * inner + column);
                // SAFETY: each task has its own strip of its own result.
                let out = unsafe { out.part(result * inner + column..result * inner + inner.min(column + width)) };
                let factors = factors.map(|factors| &factors[start..]);
                match reducer {
                    _ if inner == 1 => reduce_run(isa, reducer, &values[start..start + rows], factors, &mut out[0]),
                    Reducer::Sum => add_scaled_rows(isa, &values[start..], factors, inner, rows, out),
                    _ => extreme_rows(isa, reducer, &values[start..], inner, rows, out),
                }
            }
        });
    }
}

/// Combines one term for each place in the slices, in 16 independent lanes so that the loop vectorises.
#[inline(always)]
fn fold_lanes<const N: usize>(
    slices: [&[f32]; N],
    identity: f32,
    term: impl Fn([f32; N]) -> f32,
    combine: impl Fn(f32, f32) -> f32,
) -> f32 {
    let mut lanes = [identity; 16];
    let split = slices.map(|slice| slice[..slices[0].len()].as_chunks::<16>());
    for chunk in 0..split[0].0.len() {
        let chunks = split.map(|(chunks, _)| &chunks[chunk]);
        chunks.iter().for_each(|chunk| prefetch(chunk.as_ptr().wrapping_add(STREAM_AHEAD)));
        for (index, lane) in lanes.iter_mut().enumerate() {
            *lane = combine(*lane, term(chunks.map(|chunk| chunk[index])));
        }
    }
    let mut total = identity;
    if !split[0].0.is_empty() {
        let quarters: [f32; 4] = std::array::from_fn(|at| {
            combine(combine(lanes[at], lanes[at + 8]), combine(lanes[at + 4], lanes[at + 12]))
        });
        total = combine(combine(quarters[0], quarters[2]), combine(quarters[1], quarters[3]));
    }
    for index in 0..split[0].1.len() {
        total = combine(total, term(split.map(|(_, rest)| rest[index])));
    }
    total
}

#[inline(always)]
pub(crate) fn sum_of<const N: usize>(slices: [&[f32]; N], term: impl Fn([f32; N]) -> f32) -> f32 {
    fold_lanes(slices, 0.0, term, |a, b| a + b)
}

#[inline(always)]
fn max_of(values: &[f32]) -> f32 {
    fold_lanes([values], f32::NEG_INFINITY, |[x]| x, larger)
}

#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b || a.is_nan() { a } else { b }
}

multiversion! {
    fn reduce_run(reducer: Reducer, values: &[f32], factors: Option<&[f32]>, out: &mut f32) {
        *out = match reducer {
            Reducer::Sum => match factors {
                Some(factors) => sum_of([values, factors], |[x, y]| x * y),
                None => sum_of([values], |[x]| x),
            },
            Reducer::Max => max_of(values),
            Reducer::Min => -fold_lanes([values], f32::NEG_INFINITY, |[x]| -x, larger),
        };
    }
}

multiversion! {
    fn extreme_rows(reducer: Reducer, values: &[f32], stride: usize, rows: usize, out: &mut [f32]) {
        let sign = if reducer == Reducer::Max { 1.0 } else { -1.0 };
        out.copy_from_slice(&values[..out.len()]);
        for row in 1..rows {
            for (out, value) in out.iter_mut().zip(&values[row * stride..]) {
                *out = sign * larger(sign * *out, sign * value);
            }
        }
    }
}

/// Sets `out` to the sum of `rows` runs of its length, `stride` apart.
pub(crate) fn add_rows(isa: Isa, values: &[f32], stride: usize, rows: usize, out: &mut [f32]) {
    add_scaled_rows(isa, values, None, stride, rows, out);
}

fn add_scaled_rows(isa: Isa, values: &[f32], factors: Option<&[f32]>, stride: usize, rows: usize, out: &mut [f32]) {
    multiversion! {
        unsafe fn add<V>(values: *const f32, factors: Option<*const f32>, stride: usize, rows: usize, out: *mut f32, len: usize) {
            let ahead = STREAM_AHEAD.div_ceil(stride).max(8) * stride;
            for first in (0..rows).step_by(8) {
                each_vector!(V, len, |at, lanes| {
                    let mut sum = V::splat(0.0);
                    for at in (first..rows.min(first + 8)).map(|row| row * stride + at) {
                        let value = V::load(values.add(at), lanes);
                        prefetch(values.wrapping_add(at + ahead));
                        factors.into_iter().for_each(|factors| prefetch(factors.wrapping_add(at + ahead)));
                        sum = match factors {
                            Some(factors) => value.mul_add(V::load(factors.add(at), lanes), sum),
                            None => sum + value,
                        };
                    }
                    (V::load(out.add(at), lanes) + sum).store(out.add(at), lanes);
                });
            }
        }
    }
    assert!(rows > 0 && (rows - 1) * stride + out.len() <= values.len().min(factors.unwrap_or(values).len()));
    out.fill(0.0);
    // SAFETY: the rows were just shown to lie in both slices.
    unsafe { add(isa, values.as_ptr(), factors.map(<[f32]>::as_ptr), stride, rows, out.as_mut_ptr(), out.len()) }
}
