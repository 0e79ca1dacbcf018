//! The GPUs of this machine.

use std::fmt;

use wgpu::DeviceType;

/// What kind of device an adapter is. The likely fastest is first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum GpuKind {
    /// With memory of its own.
    Discrete,
    /// Beside the CPU, and in its memory.
    Integrated,
    /// Behind a hypervisor, or of a kind that the driver does not say.
    Other,
    /// No GPU at all: a driver that runs shaders on the CPU.
    Software,
}

impl GpuKind {
    /// In one lowercase word.
    pub fn name(self) -> &'static str {
        match self {
            Self::Discrete => "discrete",
            Self::Integrated => "integrated",
            Self::Other => "other",
            Self::Software => "software",
        }
    }
}

/// A GPU, as its driver describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuInfo {
    /// Its model.
    pub name: String,
    /// Its kind.
    pub kind: GpuKind,
    /// `vulkan`, `metal` or `dx12`.
    pub api: &'static str,
    /// The driver's name and version.
    pub driver: String,
}

impl GpuInfo {
    pub(crate) fn of(adapter: &wgpu::Adapter) -> Self {
        let info = adapter.get_info();
        let kind = match info.device_type {
            DeviceType::DiscreteGpu => GpuKind::Discrete,
            DeviceType::IntegratedGpu => GpuKind::Integrated,
            DeviceType::VirtualGpu | DeviceType::Other => GpuKind::Other,
            DeviceType::Cpu => GpuKind::Software,
        };
        let driver = format!("{} {}", info.driver, info.driver_info).trim().to_owned();
        Self { name: info.name, kind, api: info.backend.to_str(), driver }
    }
}

impl fmt::Display for GpuInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.name, self.api)?;
        if self.driver.is_empty() { Ok(()) } else { write!(f, " with {}", self.driver) }
    }
}

/// The GPUs, in the order of their numbers.
pub fn gpus() -> Vec<GpuInfo> {
    adapters().iter().map(GpuInfo::of).collect()
}

/// Where two APIs reach the same GPUs, as on Windows, only the one with the best GPU counts.
pub(crate) fn adapters() -> &'static [wgpu::Adapter] {
    static ADAPTERS: std::sync::LazyLock<Vec<wgpu::Adapter>> = std::sync::LazyLock::new(|| {
        let mut wanted = wgpu::InstanceDescriptor::new_without_display_handle();
        wanted.flags = wgpu::InstanceFlags::empty();
        let instance = wgpu::Instance::new(wanted.with_env());
        let mut adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY));
        adapters.sort_by_key(|adapter| (GpuInfo::of(adapter).kind, adapter.get_info().backend as u8));
        let api = adapters.first().map(|best| best.get_info().backend);
        adapters.retain(|adapter| Some(adapter.get_info().backend) == api);
        adapters
    });
    &ADAPTERS
}
