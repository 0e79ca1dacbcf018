//! Batch normalisation in training mode, over the rows of a `[rows, channels]` array.

use std::ops::Range;

use crate::buffer::Shared;
use crate::simd::{Arithmetic, Group, STREAM_AHEAD, Vector, each_group, each_vector, multiversion, prefetch};
use crate::{Activation, Cpu, Epilogue, GRAIN};

/// A planned batch normalisation. No size may be zero.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct BatchNorm {
    pub rows: usize,
    pub channels: usize,
    pub eps: f32,
}

/// What gives the gradient of the normalised values.
#[derive(Clone, Copy)]
pub(crate) struct Backward<'a> {
    /// With none, the room for the input's gradient holds it.
    dy: Option<&'a [f32]>,
    mean: &'a [f32],
    gain: &'a [f32],
    bias: &'a [f32],
    activation: Option<Activation>,
    /// The prefetch distance, in elements.
    ahead: isize,
}

impl<'a> Backward<'a> {
    /// For a norm with no activation of its own.
    pub(crate) fn plain(dy: &'a [f32], mean: &'a [f32], gain: &'a [f32]) -> Self {
        Self { dy: Some(dy), mean, gain, bias: &[], activation: None, ahead: STREAM_AHEAD as isize }
    }

    /// That gradient for `lanes` elements from each offset, which lie in channels from `channel`. The activation's operand
    /// is computed just as the forward pass does it, so both agree on its sign.
    ///
    /// # Safety
    /// Those elements and channels must exist.
    #[inline(always)]
    unsafe fn gradient<V: Vector, const N: usize>(
        &self,
        dy: *const f32,
        deviation: Group<V, N>,
        offsets: [usize; N],
        channel: usize,
        lanes: usize,
    ) -> Group<V, N> {
        // SAFETY: the caller vouches for the offsets.
        unsafe {
            prefetch_each(dy.wrapping_offset(self.ahead), offsets);
            let dy = Group::load(dy, offsets, lanes);
            let Some(activation) = self.activation else { return dy };
            let scaled = deviation * Group::repeat(self.gain.as_ptr().add(channel), lanes);
            activation.gradients(dy, scaled + Group::repeat(self.bias.as_ptr().add(channel), lanes))
        }
    }
}

#[inline(always)]
fn prefetch_each<const N: usize>(stream: *const f32, offsets: [usize; N]) {
    offsets.into_iter().for_each(|offset| prefetch(stream.wrapping_add(offset)));
}

/// Channels whose chunk sums are combined at a time.
const STRIP: usize = 16;

impl BatchNorm {
    /// Rows that are summed in single precision. The chunks' sums are combined in double precision.
    pub(crate) fn chunk(&self) -> usize {
        (GRAIN / self.channels).clamp(64, 512)
    }

    fn chunks(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.rows).step_by(self.chunk()).map(|first| first..self.rows.min(first + self.chunk()))
    }

    /// The floats of workspace that either direction needs.
    pub fn workspace_len(&self) -> usize {
        (3 + 2 * self.rows.div_ceil(self.chunk())) * self.channels
    }

    /// Normalises and scales `x`, and applies the epilogue, whose bias is the norm's own. The results are the output,
    /// and each channel's mean and biased variance.
    pub fn run(
        &self,
        cpu: &mut Cpu,
        [x, scale]: [&[f32]; 2],
        epilogue: Epilogue,
        workspace: &mut [f32],
        [y, mean, variance]: [&mut [f32]; 3],
    ) {
        let gain = self.statistics(cpu, [x, scale], workspace, [mean, variance]);
        self.normalize(cpu, [x, mean, gain], epilogue, y);
    }

    /// Works out each channel's mean and biased variance, and gives what its deviations are multiplied by.
    pub(crate) fn statistics<'a>(
        &self,
        cpu: &mut Cpu,
        [x, scale]: [&[f32]; 2],
        workspace: &'a mut [f32],
        [mean, variance]: [&mut [f32]; 2],
    ) -> &'a [f32] {
        let channels = self.channels;
        self.check([x], [scale, mean, variance]);
        let (factor, sums) = workspace[..self.workspace_len()].split_at_mut(3 * channels);
        // Squares are taken around each chunk's first row, or a large mean would swamp the variance.
        self.sum_chunks(cpu, x, None, None, sums);
        let (gains, _) = factor.split_at_mut(channels);
        self.each_strip(cpu, [mean, variance, gains], |strip, [mean, variance, gains]| {
            let (mut total, mut squares) = ([0.0f64; STRIP], [0.0f64; STRIP]);
            for (chunk, sums) in self.chunks().zip(sums.chunks_exact(2 * channels)) {
                let (count, centres) = (chunk.len() as f64, &x[chunk.start * channels..]);
                for (lane, channel) in strip.clone().enumerate() {
                    let (shift, sum) = (f64::from(centres[channel]) - f64::from(x[channel]), f64::from(sums[channel]));
                    total[lane] += sum + count * shift;
                    squares[lane] += f64::from(sums[channels + channel]) + shift * (2.0 * sum + count * shift);
                }
            }
            for (lane, channel) in strip.enumerate() {
                let offset = total[lane] / self.rows as f64;
                mean[lane] = (f64::from(x[channel]) + offset) as f32;
                variance[lane] = (squares[lane] / self.rows as f64 - offset * offset).abs() as f32;
                gains[lane] = self.gain(scale[channel], variance[lane]);
            }
        });
        gains
    }

    /// Calls `combine` with each strip of channels, and its part of each vector.
    fn each_strip<const N: usize>(
        &self,
        cpu: &mut Cpu,
        vectors: [&mut [f32]; N],
        combine: impl Fn(Range<usize>, [&mut [f32]; N]) + Sync,
    ) {
        let (vectors, grain) = (vectors.map(Shared::new), GRAIN / 2 / self.rows.div_ceil(self.chunk()));
        cpu.run_ranges(self.channels, grain.max(1).next_multiple_of(STRIP), |channels, _| {
            for strip in channels.clone().step_by(STRIP).map(|first| first..channels.end.min(first + STRIP)) {
                // SAFETY: the strips are disjoint.
                combine(strip.clone(), vectors.each_ref().map(|vector| unsafe { vector.part(strip.clone()) }));
            }
        });
    }

    pub(crate) fn normalize(&self, cpu: &mut Cpu, [x, mean, gain]: [&[f32]; 3], epilogue: Epilogue, y: &mut [f32]) {
        self.check([x, y], [mean, gain]);
        epilogue.check(self.channels, y.len());
        let (isa, y) = (cpu.isa(), Shared::new(y));
        cpu.run_ranges(self.rows, GRAIN / self.channels, |rows, _| {
            // SAFETY: the lengths were checked, and the ranges are disjoint.
            unsafe { scale_rows(isa, rows, x.as_ptr(), mean, gain.as_ptr(), &epilogue, y.at(0)) }
        });
    }

    /// The gradients of the input, the scale and the bias. `dy` is that of the result of `activation`, if there is one.
    /// Either it or `x` may be left out, and is then what `dx` holds at first.
    pub fn gradient(
        &self,
        cpu: &mut Cpu,
        [dy, x]: [Option<&[f32]>; 2],
        [scale, mean, variance, bias]: [&[f32]; 4],
        activation: Option<Activation>,
        workspace: &mut [f32],
        [dx, dscale, dbias]: [&mut [f32]; 3],
    ) {
        assert!(dy.is_some() || x.is_some());
        self.check([], [scale, mean, variance, bias, dscale, dbias]);
        let (factors, gain, sums) = self.split_for_gradient(workspace, scale, variance);
        let mut backward = Backward { dy, bias, activation, ..Backward::plain(&[], mean, gain) };
        // A smooth activation's slope takes longer to compute again than its product with `dy` takes to store.
        if let (Some(x), Some(Activation::Silu | Activation::Gelu)) = (x, activation) {
            self.sum_chunks(cpu, x, Some(backward), Some(dx), sums);
            (backward.dy, backward.activation) = (None, None);
        } else {
            self.sum_chunks(cpu, x.unwrap_or(dx), Some(Backward { dy: dy.or(Some(dx)), ..backward }), None, sums);
        }
        self.combine_gradient_sums(cpu, sums, variance, factors, [dscale, dbias]);
        self.input_gradient(cpu, backward, x, factors, dx);
    }

    /// The workspace as room for two factors of each channel, the channels' gains, and room for the chunks' sums.
    pub(crate) fn split_for_gradient<'a>(
        &self,
        workspace: &'a mut [f32],
        scale: &[f32],
        variance: &[f32],
    ) -> (&'a mut [f32], &'a [f32], &'a mut [f32]) {
        let channels = self.channels;
        let (factors, sums) = workspace[..self.workspace_len()].split_at_mut(3 * channels);
        let (factors, gain) = factors.split_at_mut(2 * channels);
        for channel in 0..channels {
            gain[channel] = self.gain(scale[channel], variance[channel]);
        }
        (factors, gain, sums)
    }

    pub(crate) fn combine_gradient_sums(
        &self,
        cpu: &mut Cpu,
        sums: &[f32],
        variance: &[f32],
        factors: &mut [f32],
        [dscale, dbias]: [&mut [f32]; 2],
    ) {
        let channels = self.channels;
        let (shifts, slopes) = factors.split_at_mut(channels);
        self.each_strip(cpu, [dscale, dbias, shifts, slopes], |strip, [dscale, dbias, shifts, slopes]| {
            let mut totals = [[0.0f64; STRIP]; 2];
            for (index, sums) in sums.chunks_exact(channels).enumerate() {
                totals[index % 2]
                    .iter_mut()
                    .zip(&sums[strip.clone()])
                    .for_each(|(total, &sum)| *total += f64::from(sum));
            }
            for (lane, channel) in strip.enumerate() {
                let inverse_std = (variance[channel] + self.eps).sqrt().recip();
                dbias[lane] = totals[0][lane] as f32;
                dscale[lane] = totals[1][lane] as f32 * inverse_std;
                shifts[lane] = dbias[lane] / self.rows as f32;
                slopes[lane] = dscale[lane] * inverse_std / self.rows as f32;
            }
        });
    }

    /// With no `x`, `dx` holds the input and is overwritten.
    pub(crate) fn input_gradient(
        &self,
        cpu: &mut Cpu,
        backward: Backward,
        x: Option<&[f32]>,
        factors: &[f32],
        dx: &mut [f32],
    ) {
        self.check(
            [backward.dy.unwrap_or(dx), x.unwrap_or(dx), dx],
            [backward.mean, backward.gain, &factors[self.channels..]],
        );
        let (isa, dx) = (cpu.isa(), Shared::new(dx));
        cpu.run_ranges(self.rows, GRAIN / self.channels, |rows, _| {
            let x = x.map_or(dx.at(0).cast_const(), <[f32]>::as_ptr);
            // SAFETY: the lengths were checked, the ranges are disjoint, and each element is read before it is written.
            unsafe { gradient_rows(isa, rows, backward, x, factors.as_ptr(), dx.at(0)) }
        });
    }

    /// What a channel's deviations are multiplied by.
    fn gain(&self, scale: f32, variance: f32) -> f32 {
        scale / (variance + self.eps).sqrt()
    }

    fn check<const A: usize, const V: usize>(&self, arrays: [&[f32]; A], vectors: [&[f32]; V]) {
        assert!(arrays.iter().all(|array| array.len() == self.rows * self.channels));
        assert!(vectors.iter().all(|vector| vector.len() == self.channels));
    }

    /// For each chunk, the sums of the deviations from its first row and of their squares. Backward, those of the
    /// gradient and of its products with the deviations from the mean. That gradient may be `kept`.
    pub(crate) fn sum_chunks(
        &self,
        cpu: &mut Cpu,
        x: &[f32],
        backward: Option<Backward>,
        kept: Option<&mut [f32]>,
        sums: &mut [f32],
    ) {
        self.check([x, backward.and_then(|backward| backward.dy).unwrap_or(x), kept.as_deref().unwrap_or(x)], []);
        let kept = kept.map(Shared::new);
        backward.iter().for_each(|backward| self.check([], [backward.mean, backward.gain]));
        let (isa, sums, channels) = (cpu.isa(), Shared::new(sums), self.channels);
        cpu.run_ranges_backwards(self.rows, self.chunk(), |rows| {
            let (start, own) = (rows.start * channels, rows.start / self.chunk() * 2 * channels);
            let centres = backward.map_or(&x[start..start + channels], |backward| backward.mean);
            // SAFETY: the lengths were checked, and each chunk has its own sums and its own rows to keep.
            unsafe {
                let sums = sums.part(own..own + 2 * channels);
                sums.fill(0.0);
                sum_rows(
                    isa,
                    rows,
                    backward,
                    x.as_ptr(),
                    centres,
                    kept.as_ref().map(|kept| kept.at(0)),
                    sums.as_mut_ptr(),
                );
            }
        });
    }
}

multiversion! {
    /// # Safety
    /// The arrays hold `rows` rows as long as `centres`, and `sums` holds two.
    unsafe fn sum_rows<V>(
        rows: Range<usize>, backward: Option<Backward>, x: *const f32, centres: &[f32], kept: Option<*mut f32>,
        sums: *mut f32,
    ) {
        // The chunk before this one is the next.
        let (channels, ahead) = (centres.len(), -((rows.len() * centres.len()) as isize));
        let backward = backward.map(|backward| Backward { ahead, ..backward });
        let dy = backward.and_then(|backward| backward.dy).map_or(kept.map_or(x, <*mut f32>::cast_const), <[f32]>::as_ptr);
        each_group!(rows, |group| {
            each_vector!(V, channels, |channel, lanes| {
                let offsets = group.map(|row| row * channels + channel);
                prefetch_each(x.wrapping_offset(ahead), offsets);
                let deviation = Group::<V, _>::load(x, offsets, lanes) - Group::repeat(centres.as_ptr().add(channel), lanes);
                let weight = match backward {
                    Some(backward) => backward.gradient(dy, deviation, offsets, channel, lanes),
                    None => deviation,
                };
                if let Some(kept) = kept {
                    prefetch_each(kept.wrapping_offset(ahead), offsets);
                    weight.store(kept, offsets, lanes);
                }
                for (sum, part) in [(sums.add(channel), weight), (sums.add(channels + channel), weight * deviation)] {
                    (V::load(sum, lanes) + part.total()).store(sum, lanes);
                }
            });
        });
    }
}

multiversion! {
    /// # Safety
    /// `x`, `y` and the epilogue hold `rows` rows as long as `mean`, and `factor` holds one.
    unsafe fn scale_rows<V>(
        rows: Range<usize>, x: *const f32, mean: &[f32], factor: *const f32, epilogue: &Epilogue, y: *mut f32,
    ) {
        let epilogue = *epilogue;
        each_group!(rows, |group| {
            each_vector!(V, mean.len(), |channel, lanes| {
                let offsets = group.map(|row| row * mean.len() + channel);
                prefetch_each(x.wrapping_add(STREAM_AHEAD), offsets);
                prefetch_each(y.wrapping_add(STREAM_AHEAD), offsets);
                if let Some(addend) = epilogue.addend {
                    prefetch_each(addend.as_ptr().wrapping_add(STREAM_AHEAD), offsets);
                }
                let deviation = Group::<V, _>::load(x, offsets, lanes) - Group::repeat(mean.as_ptr().add(channel), lanes);
                let scaled = deviation * Group::repeat(factor.add(channel), lanes);
                epilogue.apply_to_rows(scaled, offsets, channel, lanes).store(y, offsets, lanes);
            });
        });
    }
}

multiversion! {
    /// `dx = (gradient - factors[0] - (x - mean) * factors[1]) * gain`.
    ///
    /// # Safety
    /// The arrays hold `rows` rows as long as the mean, and `factors` holds two.
    unsafe fn gradient_rows<V>(rows: Range<usize>, backward: Backward, x: *const f32, factors: *const f32, dx: *mut f32) {
        let (channels, dy) = (backward.mean.len(), backward.dy.map_or(dx.cast_const(), <[f32]>::as_ptr));
        each_group!(rows, |group| {
            each_vector!(V, channels, |channel, lanes| {
                let (offsets, factors) = (group.map(|row| row * channels + channel), factors.add(channel));
                prefetch_each(x.wrapping_add(STREAM_AHEAD), offsets);
                prefetch_each(dx.wrapping_add(STREAM_AHEAD), offsets);
                let mean = Group::repeat(backward.mean.as_ptr().add(channel), lanes);
                let deviation = Group::<V, _>::load(x, offsets, lanes) - mean;
                let explained = deviation.mul_add(Group::repeat(factors.add(channels), lanes), Group::repeat(factors, lanes));
                let rest = backward.gradient(dy, deviation, offsets, channel, lanes) - explained;
                (rest * Group::repeat(backward.gain.as_ptr().add(channel), lanes)).store(dx, offsets, lanes);
            });
        });
    }
}
