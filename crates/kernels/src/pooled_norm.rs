//! Batch normalisation fused with the max pool after it, as in the stem of a ResNet.
//!
//! The stem's images are the largest of a network. Apart, the two layers' gradients need three of them at once. Here
//! the normalised image and its gradient exist only a block of samples at a time, and the input's gradient overwrites
//! the input. The arithmetic is that of the separate kernels, bit for bit.

use crate::batch_norm::Backward;
use crate::{BatchNorm, Cpu, Direction, Epilogue, MaxPool, WindowAxis};

/// The least floats in a block: enough work to share among many threads.
const BLOCK_FLOATS: usize = 1 << 20;

/// A planned norm and pool. No size may be zero.
pub struct PooledNorm {
    norm: BatchNorm,
    pool: MaxPool,
    /// The floats of a block, before the pool and after it.
    block: usize,
    pooled_block: usize,
}

impl PooledNorm {
    /// The most taps that a window may have, since each winner is kept in a byte.
    pub const MAX_TAPS: usize = 256;

    /// `direction` says whether this is for [`run`](Self::run) or for [`gradient`](Self::gradient).
    pub fn new(norm: BatchNorm, axes: &[WindowAxis], direction: Direction) -> Self {
        let count = |size: fn(&WindowAxis) -> usize| axes.iter().map(size).product::<usize>();
        assert!(count(|axis| axis.kernel) <= Self::MAX_TAPS);
        let (rows, pooled_rows) = (count(|axis| axis.input), count(|axis| axis.output));
        let (batch, least) = (norm.rows / rows, BLOCK_FLOATS.div_ceil(rows * norm.channels));
        // A block holds whole chunks of the norm's sums, so that their order stays the same.
        let samples = (least..batch).find(|samples| (samples * rows).is_multiple_of(norm.chunk())).unwrap_or(batch);
        let [block, pooled_block] = [rows, pooled_rows].map(|rows| samples * rows * norm.channels);
        Self { norm, pool: MaxPool::new(norm.channels, axes, direction), block, pooled_block }
    }

    /// The floats of workspace that either direction needs.
    pub fn workspace_len(&self) -> usize {
        self.block + self.pooled_block + self.norm.workspace_len()
    }

    /// Room for a block's images and its winners, and the norm's own workspace.
    fn split<'a>(&self, workspace: &'a mut [f32]) -> (&'a mut [f32], &'a mut [i32], &'a mut [f32]) {
        let (images, rest) = workspace.split_at_mut(self.block);
        let (winners, rest) = rest.split_at_mut(self.pooled_block);
        (images, bytemuck::cast_slice_mut(winners), rest)
    }

    fn norm_of(&self, block: &[f32]) -> BatchNorm {
        BatchNorm { rows: block.len() / self.norm.channels, ..self.norm }
    }

    /// As [`BatchNorm::run`] and then [`MaxPool::run`]. The epilogue has only a bias and an activation.
    pub fn run(
        &self,
        cpu: &mut Cpu,
        [x, scale]: [&[f32]; 2],
        epilogue: Epilogue,
        workspace: &mut [f32],
        [y, mean, variance]: [&mut [f32]; 3],
        winners: &mut [u8],
    ) {
        let (images, wide, workspace) = self.split(workspace);
        let gain = self.norm.statistics(cpu, [x, scale], workspace, [mean, variance]);
        let pooled = y.chunks_mut(self.pooled_block).zip(winners.chunks_mut(self.pooled_block));
        for (x, (y, winners)) in x.chunks(self.block).zip(pooled) {
            let (images, wide) = (&mut images[..x.len()], &mut wide[..y.len()]);
            self.norm_of(x).normalize(cpu, [x, mean, gain], epilogue, images);
            self.pool.run(cpu, images, y, Some(wide));
            cpu.fill(winners, |index| wide[index] as u8);
        }
    }

    /// As [`MaxPool::gradient`] and then [`BatchNorm::gradient`]. `dx` holds the norm's input at first.
    pub fn gradient(
        &self,
        cpu: &mut Cpu,
        [dy, scale, mean, variance]: [&[f32]; 4],
        winners: &[u8],
        workspace: &mut [f32],
        [dx, dscale, dbias]: [&mut [f32]; 3],
    ) {
        let (images, wide, workspace) = self.split(workspace);
        let (factors, gain, sums) = self.norm.split_for_gradient(workspace, scale, variance);
        let pooled = || dy.chunks(self.pooled_block).zip(winners.chunks(self.pooled_block));
        let mut unpool = |cpu: &mut Cpu, (dy, winners): (&[f32], &[u8]), images: &mut [f32]| {
            cpu.fill(&mut wide[..dy.len()], |index| winners[index].into());
            self.pool.gradient(cpu, dy, &wide[..dy.len()], images);
        };
        let sums_of_block = 2 * self.norm.channels * (self.block / self.norm.channels).div_ceil(self.norm.chunk());
        for ((x, pooled), sums) in dx.chunks(self.block).zip(pooled()).zip(sums.chunks_mut(sums_of_block)) {
            let images = &mut images[..x.len()];
            unpool(cpu, pooled, images);
            self.norm_of(x).sum_chunks(cpu, x, Some(Backward::plain(images, mean, gain)), None, sums);
        }
        self.norm.combine_gradient_sums(cpu, sums, variance, factors, [dscale, dbias]);
        for (dx, pooled) in dx.chunks_mut(self.block).zip(pooled()) {
            let images = &mut images[..dx.len()];
            // A lone block's gradient is still there.
            if dy.len() > self.pooled_block {
                unpool(cpu, pooled, images);
            }
            self.norm_of(dx).input_gradient(cpu, Backward::plain(images, mean, gain), None, factors, dx);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Activation, Isa};

    #[test]
    fn blocks_give_the_bits_of_the_separate_kernels() {
        // Whole blocks and a short one; samples that end inside a chunk; a lone block.
        for (batch, side, channels, blocks) in [(9, 64, 64, 3), (70, 36, 35, 3), (3, 7, 5, 1)] {
            let axis = WindowAxis { input: side, output: side.div_ceil(2), kernel: 3, stride: 2, dilation: 1, pad: 1 };
            let (norm, axes) = (BatchNorm { rows: batch * side * side, channels, eps: 1e-5 }, [axis; 2]);
            let (len, pooled_len) = (norm.rows * channels, batch * axis.output.pow(2) * channels);
            let noise = |len, rate: f32| Vec::from_iter((0..len).map(|index| (index as f32 * rate).sin()));
            let (x, dy) = (noise(len, 1.7), noise(pooled_len, 0.9));
            let (scale, bias) = (noise(channels, 2.3), noise(channels, 0.4));
            let epilogue = Epilogue { bias: Some(&bias), activation: Some(Activation::Relu), ..Epilogue::default() };
            let [forward, backward] =
                [Direction::Forward, Direction::Backward].map(|way| PooledNorm::new(norm, &axes, way));
            assert_eq!(len.div_ceil(forward.block), blocks);
            let (cpu, workspace) = (
                &mut Cpu::new(Isa::available()[0], onnxfit_threads::Threads::new(2).unwrap()),
                &mut vec![0.0; forward.workspace_len()],
            );

            let mut apart = [pooled_len, channels, channels, len, channels, channels].map(|len| vec![0.0; len]);
            let mut fused = apart.clone();
            let [y, mean, variance, dx, dscale, dbias] = &mut apart;
            let (mut large, mut winners) = (vec![0.0; len], vec![0; pooled_len]);
            norm.run(cpu, [&x, &scale], epilogue, workspace, [&mut large, mean, variance]);
            forward.pool.run(cpu, &large, y, Some(&mut winners));
            backward.pool.gradient(cpu, &dy, &winners, &mut large);
            norm.gradient(
                cpu,
                [Some(&large), Some(&x)],
                [&scale, mean, variance, &bias],
                None,
                workspace,
                [dx, dscale, dbias],
            );

            let ([y, mean, variance, dx, dscale, dbias], mut winners) = (&mut fused, vec![0; pooled_len]);
            forward.run(cpu, [&x, &scale], epilogue, workspace, [y, mean, variance], &mut winners);
            dx.copy_from_slice(&x);
            backward.gradient(cpu, [&dy, &scale, mean, variance], &winners, workspace, [dx, dscale, dbias]);
            assert!(fused == apart, "{batch} x {side} x {channels}");
        }
    }
}
