//! The memory that one kernel call may touch.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::Range;

use bytemuck::Pod;
use onnxfit_schedule::{Step, View};

/// Some bytes of a buffer.
pub(crate) struct Region {
    pub buffer: usize,
    pub bytes: Range<usize>,
}

impl Region {
    pub fn of(view: &View) -> Self {
        Self { buffer: view.buffer.0, bytes: view.bytes() }
    }
}

/// A step's views as ranges of bytes.
pub(crate) struct Regions {
    reads: Vec<Region>,
    /// The workspace is the last, if there is one.
    writes: Vec<Region>,
    has_workspace: bool,
}

impl Regions {
    /// Panics unless each buffer that the step writes is touched through that one view only.
    pub fn of(step: &Step) -> Self {
        assert!(step.written().all(|write| step.views().filter(|view| view.buffer == write.buffer).count() == 1));
        let (reads, writes) = (step.reads.iter().map(Region::of).collect(), step.written().map(Region::of).collect());
        Self { reads, writes, has_workspace: step.workspace.is_some() }
    }
}

/// A buffer's bytes during one run.
#[derive(Clone, Copy)]
pub(crate) struct Place(pub(crate) *mut [u8]);

// SAFETY: places are followed only by the thread that is running the plan, during the run that set them.
unsafe impl Send for Place {}

impl Place {
    /// # Safety
    /// The place must be valid.
    pub(crate) unsafe fn part(self, bytes: &Range<usize>) -> *mut [u8] {
        assert!(bytes.start <= bytes.end && bytes.end <= self.0.len());
        // SAFETY: the range was just shown to be inside.
        std::ptr::slice_from_raw_parts_mut(unsafe { self.0.cast::<u8>().add(bytes.start) }, bytes.len())
    }
}

/// A step's regions as slices.
pub(crate) struct Frame<'a> {
    step: &'a Regions,
    places: &'a [Place],
    /// A bit for each written region that has been handed out.
    taken: Cell<u64>,
}

impl<'a> Frame<'a> {
    /// # Safety
    /// While the frame lives, the places of the step's buffers must be valid, and those that it writes must be
    /// writable, overlap none of the others, and be touched by nothing else.
    pub(crate) unsafe fn new(step: &'a Regions, places: &'a [Place]) -> Self {
        Self { step, places, taken: Cell::new(0) }
    }

    pub(crate) fn read<T: Pod>(&self, index: usize) -> &'a [T] {
        let region = &self.step.reads[index];
        // SAFETY: the place is valid, and nothing writes to it while the frame lives.
        bytemuck::cast_slice(unsafe { &*self.places[region.buffer].part(&region.bytes) })
    }

    pub(crate) fn write<T: Pod>(&self, index: usize) -> &'a mut [T] {
        let (region, bit) = (&self.step.writes[index], 1u64.checked_shl(index as u32).unwrap_or(0));
        assert!(self.taken.replace(self.taken.get() | bit) & bit != bit, "a region is handed out once");
        // SAFETY: the place is valid and the frame's alone, and this is the only reference to it.
        bytemuck::cast_slice_mut(unsafe { &mut *self.places[region.buffer].part(&region.bytes) })
    }

    pub(crate) fn workspace(&self) -> &'a mut [f32] {
        if self.step.has_workspace { self.write(self.step.writes.len() - 1) } else { &mut [] }
    }

    /// The first regions that are read, as floats.
    pub(crate) fn inputs<const N: usize>(&self) -> [&'a [f32]; N] {
        std::array::from_fn(|index| self.read(index))
    }

    /// The first regions that are written, as floats.
    pub(crate) fn outputs<const N: usize>(&self) -> [&'a mut [f32]; N] {
        std::array::from_fn(|index| self.write(index))
    }
}
