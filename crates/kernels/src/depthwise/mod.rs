//! Depthwise convolution, by whichever kernel suits its geometry.

mod sliding;
mod spreading;

use crate::{Convolution, Cpu, Direction, Epilogue, WindowSum};
use sliding::Sliding;
use spreading::Spreading;

/// A planned depthwise convolution over channels-last images, with `[taps, channels]` weights. No size may be zero.
pub struct Depthwise(Kernel);

enum Kernel {
    Sliding(Sliding),
    Spreading(Spreading),
    General(WindowSum),
}

impl Depthwise {
    /// A convolution, or its gradient with respect to the input.
    pub fn new(sizes: &Convolution, direction: Direction) -> Self {
        assert!(sizes.is_depthwise());
        let general = || Kernel::General(WindowSum::new(sizes.batch, sizes.inputs, &sizes.axes, direction));
        let spreading = || Spreading::new(sizes, direction).map(Kernel::Spreading);
        Self(Sliding::new(sizes, direction).map(Kernel::Sliding).or_else(spreading).unwrap_or_else(general))
    }

    /// Computes it into `out`.
    pub fn run(&self, cpu: &mut Cpu, [source, weights]: [&[f32]; 2], epilogue: Epilogue, out: &mut [f32]) {
        match &self.0 {
            Kernel::Sliding(sliding) => sliding.run(cpu, [source, weights], epilogue, out),
            Kernel::Spreading(spreading) => spreading.run(cpu, [source, weights], epilogue, out),
            Kernel::General(sum) => sum.run(cpu, source, Some(weights), epilogue, out),
        }
    }

    /// The floats of workspace that [`Self::weight_gradient`] needs.
    pub fn workspace_len(&self) -> usize {
        match &self.0 {
            Kernel::Sliding(sliding) => sliding.workspace_len(),
            Kernel::Spreading(_) => 0,
            Kernel::General(sum) => sum.workspace_len(),
        }
    }

    /// The gradient of the weights of a forward convolution.
    pub fn weight_gradient(&self, cpu: &mut Cpu, x: &[f32], dy: &[f32], workspace: &mut [f32], out: &mut [f32]) {
        match &self.0 {
            Kernel::Sliding(sliding) => sliding.weight_gradient(cpu, x, dy, workspace, out),
            Kernel::Spreading(_) => unreachable!("only backward plans spread"),
            Kernel::General(sum) => sum.weight_gradient(cpu, x, dy, workspace, out),
        }
    }
}
