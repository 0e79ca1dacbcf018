//! Parameters. One moves to the GPU when a plan first uses it, and comes back only if the host asks for its values.

use std::io;
use std::sync::{Arc, Mutex};

use onnxfit_error::Result;
use onnxfit_runtime::DeviceBuffer;
use onnxfit_schedule::Packing;
use onnxfit_tensor::{DeviceElements, Tensor, TensorType};

use crate::Shared;
use crate::context::lock;
use crate::memory::Allocation;
use crate::words::{is_zero, rearranged, widened, words_of};

pub(crate) struct GpuBuffer {
    pub gpu: Arc<Shared>,
    ty: TensorType,
    packing: Option<Packing>,
    copies: Mutex<Copies>,
}

/// The elements in the buffer's order. At least one is there, and if both are, the host's is the newer.
struct Copies {
    host: Option<Tensor>,
    device: Option<Arc<Allocation>>,
}

impl GpuBuffer {
    pub fn new(gpu: Arc<Shared>, row_major: &Tensor, packing: Option<Packing>) -> Self {
        let host = packing.map_or_else(|| row_major.clone(), |packing| rearranged(row_major, &packing.pack()));
        Self { gpu, ty: row_major.ty(), packing, copies: Mutex::new(Copies { host: Some(host), device: None }) }
    }

    /// The elements on the GPU.
    pub fn allocation(&self) -> Result<Arc<Allocation>> {
        let mut copies = lock(&self.copies);
        let is_new = copies.device.is_none();
        let allocation = match &mut copies.device {
            Some(allocation) => allocation.clone(),
            none => none.insert(Arc::new(Allocation::new(&self.gpu, words_of(&self.ty))?)).clone(),
        };
        if let Some(host) = copies.host.as_ref().filter(|host| !(is_new && is_zero(host))) {
            allocation.upload(0, &widened(host))?;
        }
        copies.host = None;
        Ok(allocation)
    }

    fn in_own_order(&self) -> Result<Tensor> {
        match &*lock(&self.copies) {
            Copies { host: Some(host), .. } => Ok(host.clone()),
            Copies { device, .. } => device.as_ref().expect("one copy is there").read(&self.ty),
        }
    }

    fn row_major(&self) -> Result<Tensor> {
        let own = self.in_own_order()?;
        Ok(self.packing.map(|packing| rearranged(&own, &packing.unpack())).unwrap_or(own))
    }
}

impl DeviceElements for GpuBuffer {
    fn write_to(&self, out: &mut dyn io::Write) -> io::Result<()> {
        out.write_all(self.to_tensor(&self.ty)?.bytes())
    }

    fn as_tensor(&self) -> Option<&Tensor> {
        None
    }

    fn to_tensor(&self, ty: &TensorType) -> io::Result<Tensor> {
        self.row_major().map_err(io::Error::other)?.reshape(ty.shape.clone()).map_err(io::Error::other)
    }
}

impl DeviceBuffer for GpuBuffer {
    fn packing(&self) -> Option<Packing> {
        self.packing
    }

    fn copy(&self, packing: Option<Packing>) -> Result<Arc<dyn DeviceBuffer>> {
        if packing != self.packing {
            return Ok(Arc::new(Self::new(self.gpu.clone(), &self.row_major()?, packing)));
        }
        let copies = match &*lock(&self.copies) {
            Copies { host: None, device: Some(device) } => {
                Copies { host: None, device: Some(Arc::new(device.duplicate(words_of(&self.ty))?)) }
            }
            Copies { host, .. } => Copies { host: host.clone(), device: None },
        };
        Ok(Arc::new(Self { gpu: self.gpu.clone(), ty: self.ty.clone(), packing, copies: Mutex::new(copies) }))
    }

    fn map(&mut self) -> Result<&mut [f32]> {
        let own = self.in_own_order()?;
        let copies = self.copies.get_mut().unwrap_or_else(std::sync::PoisonError::into_inner);
        Ok(copies.host.insert(own).values_mut()?)
    }
}
