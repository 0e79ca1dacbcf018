//! The named store of weights and state, which outlives plans.

use std::any::Any;
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use onnxfit_error::{Error, ErrorKind, Result};
use onnxfit_schedule::Packing;
use onnxfit_tensor::{DType, DeviceElements, Residence, SharedTensor, Tensor, TensorType};

use crate::memory::release_free_pages;
use crate::{Device, DeviceBuffer};

/// The pages of a smaller weight are not worth handing back to the system.
const LARGE_BYTES: usize = 1 << 20;

/// Tensors by name. The device may keep one in an order of its own, but it is always read and written row-major.
///
/// Clones and [snapshots](Self::snapshot) share their buffers, each until one side writes to it.
#[derive(Clone)]
pub struct Parameters {
    device: Arc<dyn Device>,
    entries: BTreeMap<String, Entry>,
    /// The order in which each pinned parameter is shown flat.
    pins: BTreeMap<String, Option<Packing>>,
}

#[derive(Clone)]
struct Entry {
    ty: TensorType,
    data: Data,
}

#[derive(Clone)]
enum Data {
    /// A model's weight that no plan has read yet.
    Shared(SharedTensor),
    Placed(Arc<dyn DeviceBuffer>),
}

/// A model's weight that has moved to a device.
struct Moved(Arc<dyn DeviceBuffer>);

impl DeviceElements for Moved {
    fn write_to(&self, out: &mut dyn io::Write) -> io::Result<()> {
        self.0.write_to(out)
    }

    fn as_tensor(&self) -> Option<&Tensor> {
        self.0.as_tensor()
    }
}

impl Parameters {
    pub(crate) fn new(device: Arc<dyn Device>) -> Self {
        Self { device, entries: BTreeMap::new(), pins: BTreeMap::new() }
    }

    /// Adds a tensor's values, or replaces what has that name.
    pub fn insert(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        let data = Data::Placed(self.device.upload(&mut tensor.clone(), None)?);
        self.entries.insert(name.to_owned(), Entry { ty: tensor.ty(), data });
        Ok(())
    }

    /// Adds zeros, or replaces what has that name.
    pub fn insert_zeros(&mut self, name: &str, ty: TensorType) -> Result<()> {
        let zeros = Tensor::filled_by(&ty, |_| Ok::<_, Error>(()))?;
        self.insert(name, &zeros)
    }

    /// Adds a model's weight. When a plan first reads it, it moves to the device, where the model and all other stores
    /// find it too. So a weight that nothing writes is in memory once.
    pub fn share(&mut self, name: &str, weight: SharedTensor) {
        self.entries.insert(name.to_owned(), Entry { ty: weight.ty().clone(), data: Data::Shared(weight) });
    }

    /// A parameter's values, row-major.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        let Entry { ty, data } = self.entry(name)?;
        match data {
            Data::Shared(weight) => weight.to_tensor(),
            Data::Placed(buffer) => buffer.to_tensor(ty),
        }
        .map_err(unreadable)
    }

    /// The type of a parameter, if there is one of that name.
    pub fn ty(&self, name: &str) -> Option<&TensorType> {
        self.entries.get(name).map(|entry| &entry.ty)
    }

    /// The names, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// A `float32` parameter's elements in the device's order, which sessions with the same programs share.
    pub fn flat_mut(&mut self, name: &str) -> Result<&mut [f32]> {
        self.entries.get_mut(name).ok_or_else(|| missing(name))?.flat(name, self.pins.get(name), &*self.device)
    }

    /// [`flat_mut`](Self::flat_mut) for several different parameters at once.
    pub fn flats_mut(&mut self, names: &[String]) -> Result<Vec<&mut [f32]>> {
        let mut entries = BTreeMap::from_iter(&mut self.entries);
        let flat = |name: &String| {
            entries.remove(name).ok_or_else(|| missing(name))?.flat(name, self.pins.get(name), &*self.device)
        };
        names.iter().map(flat).collect()
    }

    /// Makes a parameter's present order the one in which it is always shown flat, whatever plans run later and
    /// whatever replaces it, which must have the same type. The first pin stands.
    pub fn pin(&mut self, name: &str) -> Result<()> {
        let packing = self.entry(name)?.packing();
        self.pins.entry(name.to_owned()).or_insert(packing);
        Ok(())
    }

    /// A new store with the present values of each `(name here, name there)`.
    pub fn snapshot<'a>(&self, names: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        let entries = names.into_iter().map(|(from, to)| Ok((to.to_owned(), self.entry(from)?.clone())));
        Ok(Self { entries: entries.collect::<Result<_>>()?, ..Self::new(self.device.clone()) })
    }

    /// Adds a parameter of a store that may be on another device.
    pub fn import(&mut self, name: &str, other: &Self) -> Result<()> {
        match other.entry(name)? {
            Entry { data: Data::Placed(buffer), .. } if !self.device.can_read(&**buffer) => {
                self.insert(name, &other.get(name)?)?
            }
            entry => _ = self.entries.insert(name.to_owned(), entry.clone()),
        }
        Ok(())
    }

    /// Moves in all of `other`, replacing what has the same name.
    pub fn append(&mut self, mut other: Self) {
        self.entries.append(&mut other.entries);
    }

    /// Lets go of a parameter.
    pub fn remove(&mut self, name: &str) {
        self.entries.remove(name);
    }

    /// For devices: the order that a parameter is in now.
    pub fn packing(&self, name: &str) -> Option<Packing> {
        self.entries.get(name)?.packing()
    }

    /// For devices: a parameter's buffer in the order that a plan wants, in which it then stays.
    pub fn buffer(&mut self, name: &str, ty: &TensorType, packing: Option<Packing>) -> Result<&dyn DeviceBuffer> {
        let entry = self.entries.get_mut(name).ok_or_else(|| missing(name))?;
        entry.check_type(name, ty)?;
        Ok(&**entry.placed(packing, &*self.device)?)
    }

    /// As [`buffer`](Self::buffer), for writing. A buffer that anything else holds is copied first.
    pub fn buffer_mut(
        &mut self,
        name: &str,
        ty: &TensorType,
        packing: Option<Packing>,
    ) -> Result<&mut dyn DeviceBuffer> {
        let entry = self.entries.get_mut(name).ok_or_else(|| missing(name))?;
        entry.check_type(name, ty)?;
        entry.owned(packing, &*self.device)
    }

    pub(crate) fn check_type(&self, name: &str, ty: &TensorType) -> Result<()> {
        self.entry(name)?.check_type(name, ty)
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        self.entries.get(name).ok_or_else(|| missing(name))
    }
}

impl Entry {
    fn packing(&self) -> Option<Packing> {
        if let Data::Placed(buffer) = &self.data { buffer.packing() } else { None }
    }

    fn check_type(&self, name: &str, ty: &TensorType) -> Result<()> {
        if self.ty == *ty {
            return Ok(());
        }
        Err(onnxfit_graph::Error::Mismatch { name: name.into(), expected: ty.clone(), got: self.ty.clone() }.into())
    }

    fn flat(&mut self, name: &str, pin: Option<&Option<Packing>>, device: &dyn Device) -> Result<&mut [f32]> {
        self.check_type(name, &TensorType::new(DType::F32, self.ty.shape.clone()))?;
        self.owned(pin.copied().unwrap_or(self.packing()), device)?.map()
    }

    fn placed(&mut self, packing: Option<Packing>, device: &dyn Device) -> Result<&mut Arc<dyn DeviceBuffer>> {
        if let Data::Shared(weight) = &self.data {
            self.data = Data::Placed(moved(weight, packing, device)?);
        }
        let Data::Placed(buffer) = &mut self.data else { unreachable!("it has just been placed") };
        if buffer.packing() != packing {
            *buffer = buffer.copy(packing)?;
        }
        Ok(buffer)
    }

    fn owned(&mut self, packing: Option<Packing>, device: &dyn Device) -> Result<&mut dyn DeviceBuffer> {
        let buffer = self.placed(packing, device)?;
        if Arc::get_mut(buffer).is_none() {
            *buffer = buffer.copy(packing)?;
        }
        Ok(Arc::get_mut(buffer).expect("nothing else holds a new copy"))
    }
}

/// A weight's buffer on the device. It is in this order, unless it had moved there in another.
///
/// A weight moves on from the host to a GPU, but never back: the host then gets a copy.
fn moved(weight: &SharedTensor, packing: Option<Packing>, device: &dyn Device) -> Result<Arc<dyn DeviceBuffer>> {
    weight.relocate(|residence| {
        let buffer = match residence {
            Residence::Host(tensor) => device.upload(tensor, packing)?,
            Residence::Device(elements) => {
                let moved = (&**elements as &dyn Any).downcast_ref::<Moved>();
                if let Some(Moved(buffer)) = moved.filter(|moved| device.can_read(&*moved.0)) {
                    return Ok(buffer.clone());
                }
                let copy = device.upload(&mut elements.to_tensor(weight.ty()).map_err(unreadable)?, packing)?;
                if device.is_host() {
                    return Ok(copy);
                }
                copy
            }
        };
        *residence = Residence::Device(Box::new(Moved(buffer.clone())));
        (weight.ty().count() * weight.ty().dtype.size() >= LARGE_BYTES).then(release_free_pages);
        Ok(buffer)
    })
}

fn unreadable(error: io::Error) -> Error {
    Error::wrapping(ErrorKind::System, error)
}

fn missing(name: &str) -> Error {
    onnxfit_graph::Error::Missing { name: name.into() }.into()
}
