//! The planes of all patches, in a workspace that every task reads.

use std::ops::Range;

use super::transforms::Planes;
use super::{Patches, plane_stride};
use crate::buffer::Shared;
use crate::{Cpu, GRAIN, Isa};

/// Planes ordered by block of channels, plane, patch and channel, which is the order in which a task reads them.
#[derive(Clone, Copy)]
pub(super) struct Blocks<'a> {
    pub(super) patches: &'a Patches,
    pub(super) channels: usize,
    /// The channels in a block. The last may have fewer.
    pub(super) width: usize,
}

/// [`read_sources`](super::transforms::read_sources) or [`read_targets`](super::transforms::read_targets).
type Transform = unsafe fn(Isa, &Patches, *const f32, &Planes);

impl Blocks<'_> {
    pub(super) fn count(&self) -> usize {
        self.channels.div_ceil(self.width)
    }

    fn stride(&self) -> usize {
        plane_stride(self.patches.count() * self.width)
    }

    /// The floats that they take.
    pub(super) fn floats(&self) -> usize {
        self.count() * self.patches.planes() * self.stride()
    }

    /// Some patches of a block, in the workspace that starts at `start`.
    pub(super) fn planes(&self, start: *const f32, block: usize, patches: Range<usize>) -> Planes {
        let channels = block * self.width..self.channels.min((block + 1) * self.width);
        let offset = block * self.patches.planes() * self.stride() + patches.start * channels.len();
        Planes { start: start.cast_mut().wrapping_add(offset), stride: self.stride(), patches, channels }
    }

    /// # Safety
    /// `images` have the length that the patches say, and as many channels as the blocks.
    pub(super) unsafe fn fill(&self, cpu: &mut Cpu, transform: Transform, images: &[f32], workspace: &mut [f32]) {
        let (isa, workspace) = (cpu.isa(), Shared::new(&mut workspace[..self.floats()]));
        let grain = 4 * GRAIN / (self.patches.planes() * self.channels);
        cpu.run_ranges(self.patches.count(), grain, |own, _| {
            for planes in (0..self.count()).map(|block| self.planes(workspace.at(0), block, own.clone())) {
                // SAFETY: each task has its own patches, and the caller vouches for the images.
                unsafe { transform(isa, self.patches, images.as_ptr(), &planes) }
            }
        });
    }
}
