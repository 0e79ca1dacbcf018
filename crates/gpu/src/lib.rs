//! A GPU as a device: it writes the steps of a schedule as WGSL shaders, and runs them through wgpu, on Vulkan, Metal or
//! Direct3D 12.
//!
//! [`kernels`] turns each step into tasks. Once the memory plan has placed their tensors, [`commands`] assembles those
//! into shaders, and an [`executable`] submits them.

#![allow(rustdoc::private_intra_doc_links)]

mod adapters;
mod buffer;
mod commands;
mod context;
mod dispatches;
mod executable;
mod kernels;
mod memory;
mod order;
mod self_test;
mod target;
mod tiles;
mod timer;
mod wgsl;
mod words;

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicIsize, AtomicUsize};
use std::sync::{Arc, Mutex};

use onnxfit_error::{Error, Result};
use onnxfit_graph::Graph;
use onnxfit_runtime::memory::MemoryBudget;
use onnxfit_runtime::{Device, DeviceBuffer, Executable, Parameters, Precision};
use onnxfit_schedule::{Packing, Schedule};
use onnxfit_tensor::Tensor;

pub use adapters::{GpuInfo, GpuKind, gpus};
use buffer::GpuBuffer;
use context::{Context, lock};
use executable::GpuExecutable;
pub use tiles::Tile;
use tiles::Tiles;
use words::{ALIGNMENT, WORD, words_in};

/// Shaders count a tensor's words in 32 bits, with room for its place in a page.
const MAX_TENSOR_WORDS: usize = 1 << 31;
/// Whatever an adapter allows, a page has at most so many bytes.
const MAX_PAGE_BYTES: usize = 1 << 30;

/// How a [`GpuDevice`] works. The defaults are right for all but profiles, tuning and tests.
#[derive(Clone, Debug, Default)]
pub struct GpuOptions {
    /// The threads that compile shaders, if more than one.
    pub threads: usize,
    /// Whether each dispatch is timed, which makes the host wait for all of a run.
    pub is_profiled: bool,
    /// The tile of every product, in place of the table's.
    pub tile: Option<Tile>,
    /// A lower limit than the adapter's on the bytes of a binding.
    pub binding_bytes: Option<usize>,
    /// Whether a buffer is filled with NaN before a step first writes it, so that an element which is missed shows.
    pub poisons: bool,
    /// Is shown the source of each dispatch.
    pub inspects: Option<fn(&str)>,
}

/// What a device, its buffers and its plans have in common.
struct Shared {
    context: Arc<Context>,
    options: GpuOptions,
    memory: MemoryBudget,
    tiles: Tiles,
    page_words: usize,
    max_bindings: usize,
    /// The bytes that are allocated now, and the most that have been.
    held: AtomicIsize,
    peak: AtomicIsize,
    /// The bytes of weights that have been uploaded since the host last waited.
    staged: AtomicUsize,
}

impl Shared {
    fn is_timed(&self) -> bool {
        self.options.is_profiled && self.context.device.features().contains(wgpu::Features::TIMESTAMP_QUERY)
    }
}

/// A run's last dispatches may still be going, and a driver may crash if the process ends under them.
impl Drop for Shared {
    fn drop(&mut self) {
        _ = self.context.finish();
    }
}

/// One GPU. On the same one with the same driver, a run always gives the same bits.
pub struct GpuDevice(Arc<Shared>);

impl GpuDevice {
    /// Opens the GPU that has this position among the [`gpus`]. Its memory counts against `memory`.
    pub fn new(number: usize, memory: MemoryBudget, options: GpuOptions) -> Result<Self> {
        // A process opens each GPU once, so its sessions share their pipelines.
        static OPEN: Mutex<BTreeMap<usize, Arc<Context>>> = Mutex::new(BTreeMap::new());
        context::refuse_forked()?;
        let mut open = lock(&OPEN);
        if open.get(&number).is_none_or(|context| context.check().is_err()) {
            let adapter = adapters::adapters().get(number).ok_or_else(|| missing(number))?;
            let context = Arc::new(Context::new(adapter)?);
            self_test::run(Self::on(context.clone(), MemoryBudget::default(), GpuOptions::default()))?;
            open.insert(number, context);
        }
        Ok(Self::on(open[&number].clone(), memory, options))
    }

    fn on(context: Arc<Context>, memory: MemoryBudget, options: GpuOptions) -> Self {
        let limits = context.device.limits();
        let binding_bytes =
            limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(MAX_PAGE_BYTES as u64);
        let page_bytes = options.binding_bytes.unwrap_or(usize::MAX).clamp(ALIGNMENT, binding_bytes as usize);
        // The arguments' buffer counts against the second limit.
        let bindings = limits.max_storage_buffers_per_shader_stage;
        let bindings = bindings.min(limits.max_buffers_and_acceleration_structures_per_shader_stage.saturating_sub(1));
        Self(Arc::new(Shared {
            tiles: Tiles {
                workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
                is_software: context.info.kind == GpuKind::Software,
                forced: options.tile,
            },
            page_words: page_bytes / ALIGNMENT * ALIGNMENT / WORD,
            max_bindings: bindings as usize,
            held: 0.into(),
            peak: 0.into(),
            staged: 0.into(),
            context,
            options,
            memory,
        }))
    }

    /// Which GPU it is.
    pub fn info(&self) -> &GpuInfo {
        &self.0.context.info
    }
}

fn missing(number: usize) -> Error {
    let found = Vec::from_iter(gpus().iter().enumerate().map(|(number, gpu)| format!("gpu:{number} is {}", gpu.name)));
    Error::input(match found.is_empty() {
        true => {
            "no GPU was found. One needs a driver for Vulkan, Metal or Direct3D 12, and on Linux the Vulkan loader \
                 (libvulkan1); --device cpu needs none"
                .into()
        }
        false => format!("there is no gpu:{number}; {}", found.join(", ")),
    })
}

impl fmt::Debug for GpuDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GpuDevice({})", self.info())
    }
}

impl Device for GpuDevice {
    fn describe(&self) -> String {
        self.info().to_string()
    }

    fn has(&self, precision: Precision) -> bool {
        precision == Precision::F32
    }

    fn is_host(&self) -> bool {
        false
    }

    fn memory(&self) -> &MemoryBudget {
        &self.0.memory
    }

    fn upload(&self, tensor: &mut Tensor, packing: Option<Packing>) -> Result<Arc<dyn DeviceBuffer>> {
        Ok(Arc::new(GpuBuffer::new(self.0.clone(), tensor, packing)))
    }

    fn can_read(&self, buffer: &dyn DeviceBuffer) -> bool {
        (buffer as &dyn Any).downcast_ref::<GpuBuffer>().is_some_and(|buffer| {
            Arc::ptr_eq(&buffer.gpu.context, &self.0.context) && buffer.gpu.page_words == self.0.page_words
        })
    }

    fn compile(&self, graph: Graph, _: Precision, parameters: &Parameters) -> Result<Box<dyn Executable>> {
        // The twins of fused primitives have tensors of their own, which must fit too.
        let graph = onnxfit_graph::decompose(&graph, |_| false)?.unwrap_or(graph);
        for node in graph.nodes() {
            let words = |ty: &onnxfit_tensor::TensorType| ty.count().saturating_mul(words_in(ty.dtype));
            if let Some(ty) = graph.types(&node.outputs).into_iter().find(|ty| words(ty) > MAX_TENSOR_WORDS) {
                let (name, limit) = (&node.name, (WORD * MAX_TENSOR_WORDS) >> 30);
                return Err(Error::input(format!(
                    "node `{name}` gives a {ty} tensor, and on a GPU one may have at most {limit} GiB; lower --batch-size"
                )));
            }
        }
        let mut schedule = Schedule::new(&graph, &*self.0, &|name| parameters.packing(name))?;
        order::gather_small_steps(&mut schedule);
        Ok(Box::new(GpuExecutable::new(self.0.clone(), schedule)))
    }
}
