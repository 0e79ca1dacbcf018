//! A large weight that lies in memory once, however many models and sessions hold it.

use std::any::Any;
use std::sync::{Arc, PoisonError, RwLock};
use std::{fmt, io};

use crate::{Tensor, TensorType};

/// A tensor's elements in a device's memory, in whatever order the device keeps them.
pub trait DeviceElements: Any + Send + Sync {
    /// Writes them out in row-major order, a part at a time.
    fn write_to(&self, out: &mut dyn io::Write) -> io::Result<()>;

    /// The tensor itself, if the device reads it where it lies on the host.
    fn as_tensor(&self) -> Option<&Tensor>;

    /// The elements, which are of type `ty`, on the host.
    fn to_tensor(&self, ty: &TensorType) -> io::Result<Tensor> {
        self.as_tensor().cloned().map_or_else(|| Tensor::filled_by(ty, |mut bytes| self.write_to(&mut bytes)), Ok)
    }
}

/// Where the elements of a [`SharedTensor`] are.
pub enum Residence {
    /// In row-major order, in host memory.
    Host(Tensor),
    /// On a device, which then has the only copy.
    Device(Box<dyn DeviceElements>),
}

/// A tensor whose values never change. When its elements move to a device, they do so for all its clones.
#[derive(Clone)]
pub struct SharedTensor {
    ty: TensorType,
    residence: Arc<RwLock<Residence>>,
}

impl SharedTensor {
    /// Takes over a tensor.
    pub fn new(tensor: Tensor) -> Self {
        Self { ty: tensor.ty(), residence: Arc::new(RwLock::new(Residence::Host(tensor))) }
    }

    /// The element type and the shape.
    pub fn ty(&self) -> &TensorType {
        &self.ty
    }

    /// A number that it has in common with its clones alone.
    pub fn address(&self) -> usize {
        Arc::as_ptr(&self.residence).addr()
    }

    /// Lets `visit` see where the elements are, and move them. It must keep their values.
    pub fn relocate<T>(&self, visit: impl FnOnce(&mut Residence) -> T) -> T {
        visit(&mut self.residence.write().unwrap_or_else(PoisonError::into_inner))
    }

    /// Writes the little-endian elements, without making a copy of them all.
    pub fn write_to(&self, out: &mut dyn io::Write) -> io::Result<()> {
        match &*self.residence.read().unwrap_or_else(PoisonError::into_inner) {
            Residence::Host(tensor) => out.write_all(tensor.bytes()),
            Residence::Device(elements) => elements.write_to(out),
        }
    }

    /// The values on the host. This costs a copy only if they have moved to a device.
    pub fn to_tensor(&self) -> io::Result<Tensor> {
        match &*self.residence.read().unwrap_or_else(PoisonError::into_inner) {
            Residence::Host(tensor) => Ok(tensor.clone()),
            Residence::Device(elements) => elements.to_tensor(&self.ty),
        }
    }
}

impl PartialEq for SharedTensor {
    fn eq(&self, other: &Self) -> bool {
        let have_same_bytes = || match (self.to_tensor(), other.to_tensor()) {
            (Ok(own), Ok(other)) => own.bytes() == other.bytes(),
            _ => false,
        };
        self.ty == other.ty && (Arc::ptr_eq(&self.residence, &other.residence) || have_same_bytes())
    }
}

impl fmt::Debug for SharedTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedTensor({})", self.ty)
    }
}
