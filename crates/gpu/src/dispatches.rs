//! A plan's shaders as a GPU runs them: compiled, with their arguments in a buffer, and bound to the allocations.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use onnxfit_error::Result;

use crate::Shared;
use crate::commands::Commands;
use crate::context::{Context, Pipeline};
use crate::memory::Allocation;
use crate::wgsl::{Binding, GRID_WIDTH, Space};
use crate::words::{ALIGNMENT, WORD};

/// What a run works on.
pub(crate) type Spaces = HashMap<Space, Arc<Allocation>>;

pub(crate) struct Dispatch {
    pipeline: Pipeline,
    bindings: Vec<Binding>,
    /// In words of the arguments' buffer.
    arguments: std::ops::Range<usize>,
    groups: usize,
    bound: Option<wgpu::BindGroup>,
}

impl Dispatch {
    pub fn encode(&self, pass: &mut wgpu::ComputePass) {
        pass.set_pipeline(&self.pipeline.compute);
        pass.set_bind_group(0, self.bound.as_ref(), &[]);
        pass.dispatch_workgroups(self.groups.min(GRID_WIDTH) as u32, self.groups.div_ceil(GRID_WIDTH) as u32, 1);
    }
}

pub(crate) struct Dispatches {
    /// In the order of the commands.
    pub list: Vec<Dispatch>,
    arguments: wgpu::Buffer,
    /// The allocations that they are bound to.
    ids: HashMap<Space, u64>,
}

impl Dispatches {
    pub fn new(gpu: &Shared, commands: &Commands) -> Result<Self> {
        let (shaders, mut words, mut list) = (Vec::from_iter(commands.shaders()), Vec::new(), Vec::new());
        for (shader, pipeline) in shaders.iter().zip(gpu.context.compile(&shaders, gpu.options.threads)?) {
            let start = words.len();
            words.extend(&shader.arguments);
            words.resize(words.len().next_multiple_of(ALIGNMENT / WORD), 0u32);
            let (bindings, groups) = (shader.bindings.clone(), shader.groups);
            list.push(Dispatch { pipeline, bindings, arguments: start..words.len(), groups, bound: None });
        }
        let arguments =
            gpu.context.buffer(WORD * words.len(), wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_DST)?;
        gpu.context.queue.write_buffer(&arguments, 0, bytemuck::cast_slice(&words));
        Ok(Self { list, arguments, ids: HashMap::new() })
    }

    /// Binds again those whose allocations have changed. In a steady run none has.
    pub fn bind(&mut self, context: &Context, spaces: &Spaces) {
        let moved =
            spaces.iter().filter(|(space, allocation)| self.ids.insert(**space, allocation.id) != Some(allocation.id));
        let moved = HashSet::<Space>::from_iter(moved.map(|(space, _)| *space));
        let is_stale = |dispatch: &&mut Dispatch| dispatch.bindings.iter().any(|own| moved.contains(&own.space));
        for dispatch in self.list.iter_mut().filter(is_stale) {
            let storage = dispatch.bindings.iter().map(|own| (&spaces[&own.space].pages[own.page], &own.words));
            let ranges = [(&self.arguments, &dispatch.arguments)].into_iter().chain(storage);
            let entries = Vec::from_iter(ranges.zip(0..).map(|((buffer, words), binding)| {
                let (offset, size) = ((WORD * words.start) as u64, wgpu::BufferSize::new((WORD * words.len()) as u64));
                wgpu::BindGroupEntry {
                    binding,
                    resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size }),
                }
            }));
            let wanted =
                wgpu::BindGroupDescriptor { label: None, layout: &dispatch.pipeline.layout, entries: &entries };
            dispatch.bound = Some(context.device.create_bind_group(&wanted));
        }
    }
}
