//! Writing a BatchNorm's gradient over an image that nothing reads later.
//!
//! The step waits for memory, and a fresh result would have to be fetched into the cache before it could be written.

use crate::{Buffer, Kernel, Step, View};

/// Puts a whole copy before each such step, which the memory plan then does by handing over the memory.
pub(crate) fn overwrite_dead_images(buffers: &[Buffer], steps: &mut Vec<Step>, outputs: &[View]) {
    let mut last_use = vec![0; buffers.len()];
    for (at, step) in steps.iter().enumerate() {
        step.views().for_each(|view| last_use[view.buffer.0] = at);
    }
    outputs.iter().for_each(|view| last_use[view.buffer.0] = usize::MAX);
    for (at, mut step) in std::mem::take(steps).into_iter().enumerate() {
        if let Kernel::BatchNormGrad { overwrites, .. } = &mut step.kernel {
            let is_dead = |view: &View| {
                matches!(buffers[view.buffer.0], Buffer::Arena { bytes } if view.bytes() == (0..bytes))
                    && last_use[view.buffer.0] == at
            };
            *overwrites = step.reads[..2].iter().position(is_dead);
            if let Some(position) = *overwrites {
                let (from, to) = (step.reads.remove(position), step.writes[0].clone());
                let kernel = Kernel::Copy(vec![from.span().copy_to(&to.span(), to.shape(), [&from, &to])]);
                let (reads, writes) = (vec![from], vec![to]);
                steps.push(Step { node: step.node, kernel, reads, writes, workspace: None, is_whole_copy: true });
            }
        }
        steps.push(step);
    }
}
