//! A step: one kernel call, and the memory that it may touch.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::Range;

use bytemuck::Pod;
use onnxfit_graph::Problem;
use onnxfit_kernels::{Buffer, Cpu};
use onnxfit_tensor::TensorType;

use crate::packing::Packing;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct BufferId(pub(super) usize);

/// Where a buffer's bytes are.
pub(super) enum Home {
    Arena {
        bytes: usize,
    },
    /// The input at this position.
    Input(usize),
    Parameter {
        name: String,
        ty: TensorType,
        packing: Option<Packing>,
    },
    Constant(Buffer),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Region {
    pub(super) buffer: BufferId,
    pub(super) bytes: Range<usize>,
}

pub(super) type Kernel = Box<dyn Fn(&mut Cpu, &Frame) -> Result<(), Problem> + Send>;

pub(super) fn infallible(kernel: impl Fn(&mut Cpu, &Frame) + Send + 'static) -> Kernel {
    Box::new(move |cpu, frame| {
        kernel(cpu, frame);
        Ok(())
    })
}

pub(super) struct Step {
    /// The position of the node that errors and profiles name.
    pub(super) node: usize,
    /// What kind of work it is, for profiles.
    pub(super) kind: &'static str,
    pub(super) reads: Vec<Region>,
    /// A kernel may read these too.
    pub(super) writes: Vec<Region>,
    /// Whether it only copies the start of one buffer to another, byte for byte.
    pub(super) is_whole_copy: bool,
    pub(super) kernel: Kernel,
}

impl Step {
    pub(super) fn buffers(&self) -> impl Iterator<Item = BufferId> {
        self.reads.iter().chain(&self.writes).map(|region| region.buffer)
    }

    /// Whether each buffer that the step writes is touched through that one region only.
    pub(super) fn writes_are_exclusive(&self) -> bool {
        self.writes.iter().all(|write| self.buffers().filter(|&buffer| buffer == write.buffer).count() == 1)
    }
}

/// A buffer's bytes during one run.
#[derive(Clone, Copy)]
pub(super) struct Place(pub(super) *mut [u8]);

// SAFETY: places are followed only by the thread that is running the plan, during the run that set them.
unsafe impl Send for Place {}

impl Place {
    /// # Safety
    /// The place must be valid.
    pub(super) unsafe fn part(self, bytes: &Range<usize>) -> *mut [u8] {
        assert!(bytes.start <= bytes.end && bytes.end <= self.0.len());
        // SAFETY: the range was just shown to be inside.
        std::ptr::slice_from_raw_parts_mut(unsafe { self.0.cast::<u8>().add(bytes.start) }, bytes.len())
    }
}

/// A step's regions as slices.
pub(super) struct Frame<'a> {
    step: &'a Step,
    places: &'a [Place],
    /// A bit for each written region that has been handed out.
    taken: Cell<u64>,
}

impl<'a> Frame<'a> {
    /// # Safety
    /// While the frame lives, the places of the step's buffers must be valid, and those that it writes must be
    /// writable, overlap none of the others, and be touched by nothing else.
    pub(super) unsafe fn new(step: &'a Step, places: &'a [Place]) -> Self {
        Self { step, places, taken: Cell::new(0) }
    }

    pub(super) fn read<T: Pod>(&self, index: usize) -> &'a [T] {
        let region = &self.step.reads[index];
        // SAFETY: the place is valid, and nothing writes to it while the frame lives.
        bytemuck::cast_slice(unsafe { &*self.places[region.buffer.0].part(&region.bytes) })
    }

    pub(super) fn write<T: Pod>(&self, index: usize) -> &'a mut [T] {
        let (region, bit) = (&self.step.writes[index], 1u64.checked_shl(index as u32).unwrap_or(0));
        assert!(self.taken.replace(self.taken.get() | bit) & bit != bit, "a region is handed out once");
        // SAFETY: the place is valid and the frame's alone, and this is the only reference to it.
        bytemuck::cast_slice_mut(unsafe { &mut *self.places[region.buffer.0].part(&region.bytes) })
    }

    /// The first regions that are read, as floats.
    pub(super) fn inputs<const N: usize>(&self) -> [&'a [f32]; N] {
        std::array::from_fn(|index| self.read(index))
    }

    /// The first regions that are written, as floats.
    pub(super) fn outputs<const N: usize>(&self) -> [&'a mut [f32]; N] {
        std::array::from_fn(|index| self.write(index))
    }
}
