//! The back ends that a graph can run on.

use std::fmt;
use std::str::FromStr;

use onnxfit_cpu::CpuDevice;
use onnxfit_runtime::memory::MemoryBudget;
use onnxfit_runtime::{Reference, SessionOptions};

use crate::{Error, Result};

/// A back end. As text it is `cpu`, `gpu` or `gpu:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// Planned, on tuned kernels.
    #[default]
    Cpu,
    /// The GPU that has this number among the [`devices`]. The first, 0, is the likely fastest.
    Gpu(usize),
    /// The reference interpreter: slow, and the oracle for the others.
    Reference,
}

/// What a run tells its device besides.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(not(feature = "gpu"), allow(dead_code))]
pub(crate) struct Usage {
    /// The process's place among the workers on its machine, and how many those are.
    pub worker: Option<(usize, usize)>,
    pub is_profiled: bool,
}

impl Device {
    /// Starts the device. All sessions with these options, or with copies of them, share it.
    pub(crate) fn open(self, threads: Option<usize>, memory: MemoryBudget, usage: Usage) -> Result<SessionOptions> {
        let threads = threads.unwrap_or_else(onnxfit_cpu::physical_cores);
        Ok(match self {
            Self::Cpu => SessionOptions::new(CpuDevice::new(threads, memory)?),
            Self::Gpu(number) => gpu::open(number, threads, memory, usage)?,
            Self::Reference => SessionOptions::new(Reference::default()),
        })
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_lowercase().as_str() {
            "cpu" => Ok(Self::Cpu),
            "gpu" => Ok(Self::Gpu(0)),
            "reference" => Ok(Self::Reference),
            other => {
                other.strip_prefix("gpu:").and_then(|number| number.parse().ok()).map(Self::Gpu).ok_or_else(|| {
                    Error::input(format!(
                        "there is no device `{text}`; the choices are cpu, gpu and gpu:N, for any maker's GPU"
                    ))
                })
            }
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Gpu(number) => write!(f, "gpu:{number}"),
            Self::Reference => f.write_str("reference"),
        }
    }
}

impl serde::Serialize for Device {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// One of this machine's [`devices`].
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// What to ask for.
    pub device: Device,
    /// The CPU's instruction set, or a GPU's model.
    pub name: String,
    /// `cpu`; or a GPU that is `discrete`, `integrated`, of some `other` kind, or only `software` on the CPU.
    pub kind: &'static str,
    /// A GPU's `vulkan`, `metal` or `dx12`.
    pub api: Option<&'static str>,
    /// A GPU's driver and its version.
    pub driver: Option<String>,
}

/// The CPU, and then each GPU.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    let name = onnxfit_cpu::Isa::from_env()?.to_string();
    let cpu = DeviceInfo { device: Device::Cpu, name, kind: "cpu", api: None, driver: None };
    Ok([cpu].into_iter().chain(gpu::list()).collect())
}

pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

#[cfg(feature = "gpu")]
mod gpu {
    use onnxfit_gpu::{GpuDevice, GpuInfo, GpuKind, GpuOptions, gpus};

    use super::*;

    pub fn list() -> Vec<DeviceInfo> {
        let info = |(number, GpuInfo { name, kind, api, driver, .. })| DeviceInfo {
            device: Device::Gpu(number),
            name,
            kind: GpuKind::name(kind),
            api: Some(api),
            driver: Some(driver),
        };
        gpus().into_iter().enumerate().map(info).collect()
    }

    /// Workers take turns through the GPUs from the `first` on that are like it. Other models would round differently.
    fn alike<T: PartialEq>(all: &[T], first: usize) -> Vec<usize> {
        (first..=first).chain((first..all.len()).skip(1).filter(|&number| all[number] == all[first])).collect()
    }

    pub fn open(first: usize, threads: usize, memory: MemoryBudget, usage: Usage) -> Result<SessionOptions> {
        let (numbers, (worker, workers)) = (alike(&gpus(), first), usage.worker.unwrap_or((0, 1)));
        let number = numbers[worker % numbers.len()];
        let options = GpuOptions { threads, is_profiled: usage.is_profiled, ..GpuOptions::default() };
        let device = GpuDevice::new(number, memory, options)?;
        tracing::info!("device: gpu:{number}, {}", device.info());
        if device.info().kind == GpuKind::Software {
            tracing::warn!("gpu:{number} is a software driver that runs on the CPU, so --device cpu is far faster");
        }
        if workers > numbers.len() {
            tracing::warn!("there are fewer such GPUs than the {workers} workers, so they share");
        }
        Ok(SessionOptions::new(device))
    }

    #[test]
    fn workers_take_the_gpus_that_are_like_the_first() {
        let all = ["large", "large", "small", "large", "software"];
        assert_eq!([0, 1, 2, 7].map(|first| alike(&all, first)), [vec![0, 1, 3], vec![1, 3], vec![2], vec![7]]);
    }
}

#[cfg(not(feature = "gpu"))]
mod gpu {
    use super::*;

    pub fn list() -> Vec<DeviceInfo> {
        Vec::new()
    }

    pub fn open(_: usize, _: usize, _: MemoryBudget, _: Usage) -> Result<SessionOptions> {
        Err(Error::input("this build of onnxfit cannot use a GPU, since it lacks the `gpu` feature"))
    }
}
