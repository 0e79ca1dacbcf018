//! Parameters and constants in the CPU's memory.

use std::io;
use std::sync::Arc;

use onnxfit_error::Result;
use onnxfit_kernels::{Buffer, Cpu};
use onnxfit_runtime::DeviceBuffer;
use onnxfit_schedule::{Packing, StridedCopy};
use onnxfit_tensor::{DeviceElements, Tensor};

use crate::calls::planned_copy;

/// A packed weight changes its order in slabs of about so many floats.
const SLAB: usize = 1 << 19;
/// A weight of more floats gives back its old memory slab by slab, as it is packed.
const LARGE: usize = 4 << 20;

pub(crate) struct CpuBuffer {
    cpu: Cpu,
    storage: Storage,
}

enum Storage {
    /// A row-major tensor is read where it lies, until it is written.
    Borrowed(Tensor),
    /// Only `float32` elements are ever packed.
    Own(Buffer, Option<Packing>),
}

fn copy_floats(cpu: &Cpu, copies: impl IntoIterator<Item = StridedCopy>, from: &[u8], to: &mut [u8]) {
    copies.into_iter().for_each(|copy| planned_copy(&copy).run(&mut cpu.clone(), size_of::<f32>(), from, to));
}

/// Fresh optimizer state is the same in any order, and takes no memory for as long as nothing writes it.
fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(4096).all(|page| page.iter().fold(0, |any, byte| any | byte) == 0)
}

fn copy_of(bytes: &[u8]) -> Result<Buffer> {
    let mut copy = Buffer::zeroed(bytes.len())?;
    if !is_zero(bytes) {
        copy.copy_from_slice(bytes);
    }
    Ok(copy)
}

impl CpuBuffer {
    /// This may empty `tensor`, but only if it succeeds.
    pub fn new(cpu: Cpu, tensor: &mut Tensor, packing: Option<Packing>) -> Result<Self> {
        let Some(order) = packing else { return Ok(Self { cpu, storage: Storage::Borrowed(tensor.clone()) }) };
        if tensor.count() <= LARGE {
            return Self::packed(cpu, tensor.bytes(), order);
        }
        let mut packed = Buffer::in_small_pages(tensor.bytes().len())?;
        let mut values = std::mem::replace(tensor, Tensor::scalar(false)).into_floats();
        for (range, copies) in order.slabs(SLAB).into_iter().rev() {
            copy_floats(&cpu, copies, bytemuck::cast_slice(&values[range.clone()]), &mut packed);
            values.truncate(range.start);
            values.shrink_to_fit();
        }
        packed.ask_for_huge_pages();
        Ok(Self { cpu, storage: Storage::Own(packed, packing) })
    }

    fn packed(cpu: Cpu, row_major: &[u8], packing: Packing) -> Result<Self> {
        let mut packed = Buffer::zeroed(row_major.len())?;
        if !is_zero(row_major) {
            copy_floats(&cpu, packing.pack(), row_major, &mut packed);
        }
        Ok(Self { cpu, storage: Storage::Own(packed, Some(packing)) })
    }

    pub fn bytes(&self) -> &[u8] {
        match &self.storage {
            Storage::Borrowed(tensor) => tensor.bytes(),
            Storage::Own(bytes, _) => bytes,
        }
    }

    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        if let Storage::Borrowed(tensor) = &self.storage {
            self.storage = Storage::Own(copy_of(tensor.bytes())?, None);
        }
        let Storage::Own(bytes, _) = &mut self.storage else { unreachable!("it has just been copied") };
        Ok(bytes)
    }
}

impl DeviceElements for CpuBuffer {
    fn write_to(&self, out: &mut dyn io::Write) -> io::Result<()> {
        let Some(packing) = self.packing() else { return out.write_all(self.bytes()) };
        let mut slab: Vec<f32> = Vec::new();
        for (range, copies) in packing.slabs(SLAB) {
            slab.resize(range.len(), 0.0);
            let bytes = bytemuck::cast_slice_mut(&mut slab);
            copy_floats(&self.cpu, copies.into_iter().map(StridedCopy::reversed), self.bytes(), bytes);
            out.write_all(bytes)?;
        }
        Ok(())
    }

    fn as_tensor(&self) -> Option<&Tensor> {
        if let Storage::Borrowed(tensor) = &self.storage { Some(tensor) } else { None }
    }
}

impl DeviceBuffer for CpuBuffer {
    fn packing(&self) -> Option<Packing> {
        if let Storage::Own(_, packing) = self.storage { packing } else { None }
    }

    fn copy(&self, packing: Option<Packing>) -> Result<Arc<dyn DeviceBuffer>> {
        let (cpu, bytes) = (self.cpu.clone(), self.bytes());
        Ok(match (self.packing(), packing) {
            (own, _) if own == packing => Arc::new(Self { cpu, storage: Storage::Own(copy_of(bytes)?, packing) }),
            (None, Some(packing)) => Arc::new(Self::packed(cpu, bytes, packing)?),
            (own, _) => {
                let mut row_major = Buffer::zeroed(bytes.len())?;
                copy_floats(&cpu, own.iter().flat_map(Packing::unpack), bytes, &mut row_major);
                Arc::new(match packing {
                    Some(packing) => Self::packed(cpu, &row_major, packing)?,
                    None => Self { cpu, storage: Storage::Own(row_major, None) },
                })
            }
        })
    }

    fn map(&mut self) -> Result<&mut [f32]> {
        Ok(bytemuck::cast_slice_mut(self.bytes_mut()?))
    }
}
