//! An open GPU: its queue, its pipelines, and what has gone wrong with it.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::time::Duration;

use onnxfit_error::{Error, ErrorKind, Result};

use crate::adapters::GpuInfo;
use crate::wgsl::Shader;

/// Past so many, the pipelines that no plan holds are let go. Graphs that depend on the data make new ones for ever.
const CACHED_PIPELINES: usize = 4096;
/// wgpu can wait without a panic only for the latest submission, so an earlier one is looked for this often.
const POLL_INTERVAL: Duration = Duration::from_micros(250);

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A forked process lacks the threads of its parent's driver, and would wait for them for ever.
pub(crate) fn refuse_forked() -> Result<()> {
    static OPENER: OnceLock<u32> = OnceLock::new();
    if *OPENER.get_or_init(std::process::id) == std::process::id() {
        return Ok(());
    }
    Err(Error::input("a process that was forked after a GPU was opened cannot use one; spawn the process instead"))
}

/// The cause of an error after which less may still fit.
#[derive(Debug)]
pub(crate) struct Exhausted;

impl fmt::Display for Exhausted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("out of memory")
    }
}

impl std::error::Error for Exhausted {}

/// A compiled shader.
#[derive(Clone)]
pub(crate) struct Pipeline {
    pub compute: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

pub(crate) struct Context {
    pub info: GpuInfo,
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    /// The first, after which nothing that the device gives is trusted.
    fault: Arc<OnceLock<String>>,
    /// By their source.
    pipelines: Mutex<HashMap<String, Pipeline>>,
}

impl Context {
    pub fn new(adapter: &wgpu::Adapter) -> Result<Self> {
        let info = GpuInfo::of(adapter);
        let wanted = wgpu::DeviceDescriptor {
            required_features: adapter.features() & wgpu::Features::TIMESTAMP_QUERY,
            required_limits: adapter.limits(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (device, queue) = pollster::block_on(adapter.request_device(&wanted)).map_err(|cause| {
            Error::new(ErrorKind::System, format!("the GPU {info} could not be opened: {cause}")).with_source(cause)
        })?;
        let fault = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (fault.clone(), fault.clone());
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| _ = on_error.set(format!("failed: {error}"))));
        device.set_device_lost_callback(move |_, cause| _ = on_loss.set(format!("was lost: {cause}")));
        Ok(Self { info, device, queue, fault, pipelines: Mutex::default() })
    }

    /// The error, if the device has failed.
    pub fn check(&self) -> Result<()> {
        refuse_forked()?;
        self.fault.get().map_or(Ok(()), |fault| {
            Err(Error::new(ErrorKind::System, format!("the GPU {} {}", self.info, fault.trim_end())))
        })
    }

    pub fn buffer(&self, bytes: usize, usage: wgpu::BufferUsages) -> Result<wgpu::Buffer> {
        let attempt = || {
            let scope = self.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
            let size = bytes.max(1).next_multiple_of(16) as u64;
            let buffer = self.device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size,
                usage,
                mapped_at_creation: false,
            });
            pollster::block_on(scope.pop()).is_none().then_some(buffer)
        };
        // What has been dropped is freed only once the queue has passed it.
        let buffer = attempt().or_else(|| self.finish().ok().and_then(|()| attempt()));
        self.check()?;
        buffer.ok_or_else(|| {
            let message = format!(
                "the GPU {} is out of memory; lower --batch-size, --image-size or --max-length, cut batches into parts \
                 with --accumulate, or end what else uses it",
                self.info
            );
            Error::new(ErrorKind::System, message).with_source(Exhausted)
        })
    }

    pub fn encoder(&self) -> wgpu::CommandEncoder {
        self.device.create_command_encoder(&Default::default())
    }

    pub fn submit(&self, encoder: wgpu::CommandEncoder) -> Result<()> {
        self.queue.submit([encoder.finish()]);
        self.check()
    }

    /// Waits for what a callback of the queue sends.
    pub fn receive<T>(&self, receiver: &mpsc::Receiver<T>) -> Result<T> {
        let core = self.device.as_core().expect("only browsers have another kind of device");
        loop {
            self.check()?;
            if let Ok(message) = receiver.try_recv() {
                return Ok(message);
            }
            let polled = core.poll(wgpu::wgt::PollType::Wait { submission_index: None, timeout: Some(POLL_INTERVAL) });
            if let Some(error) = polled.err().filter(|error| error.to_poll_error().is_none()) {
                self.fail(format_args!("was lost: {error}"));
            }
        }
    }

    pub fn fail(&self, fault: impl fmt::Display) {
        _ = self.fault.set(fault.to_string());
    }

    /// Waits for all that has been asked of the queue.
    pub fn finish(&self) -> Result<()> {
        refuse_forked()?;
        let (sender, receiver) = mpsc::channel();
        self.queue.submit([]);
        self.queue.on_submitted_work_done(move || _ = sender.send(()));
        self.receive(&receiver)
    }

    /// The pipeline of each shader. New ones are compiled on so many threads.
    pub fn compile(&self, shaders: &[&Shader], threads: usize) -> Result<Vec<Pipeline>> {
        let mut pipelines = lock(&self.pipelines);
        if pipelines.len() > CACHED_PIPELINES {
            pipelines.clear();
        }
        let mut seen = HashSet::new();
        let is_new = |shader: &&Shader| !pipelines.contains_key(&shader.source);
        let new = Vec::from_iter(shaders.iter().copied().filter(is_new).filter(|shader| seen.insert(&shader.source)));
        let (waiting, done) = (Mutex::new(new.iter()), Mutex::new(Vec::new()));
        let work = || {
            for shader in std::iter::from_fn(|| lock(&waiting).next()) {
                let pipeline = self.pipeline(shader);
                lock(&done).push((shader.source.clone(), pipeline));
            }
        };
        std::thread::scope(|scope| {
            (1..threads.min(new.len())).for_each(|_| _ = std::thread::Builder::new().spawn_scoped(scope, work));
            work();
        });
        self.check()?;
        pipelines.extend(lock(&done).drain(..));
        Ok(shaders.iter().map(|shader| pipelines[&shader.source].clone()).collect())
    }

    #[allow(unsafe_code)]
    fn pipeline(&self, shader: &Shader) -> Pipeline {
        let source =
            wgpu::ShaderModuleDescriptor { label: None, source: wgpu::ShaderSource::Wgsl((&shader.source).into()) };
        // wgpu's guard against endless loops can make a shader a hundred times slower.
        let checks = wgpu::ShaderRuntimeChecks { force_loop_bounding: false, ..wgpu::ShaderRuntimeChecks::checked() };
        // SAFETY: every loop in a generated shader ends, whatever the data. All other checks are on.
        let module = unsafe { self.device.create_shader_module_trusted(source, checks) };
        let storage = shader.bindings.iter().map(|one| wgpu::BufferBindingType::Storage { read_only: !one.is_written });
        let entry = |(ty, binding)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        };
        let entries = Vec::from_iter([wgpu::BufferBindingType::Uniform].into_iter().chain(storage).zip(0..).map(entry));
        let layout =
            self.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries });
        let layouts = wgpu::PipelineLayoutDescriptor { bind_group_layouts: &[Some(&layout)], ..Default::default() };
        let compute = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: Some(&self.device.create_pipeline_layout(&layouts)),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        Pipeline { compute, layout }
    }
}
