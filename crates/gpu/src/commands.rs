//! From a schedule and its memory plan to the commands of a run. This needs no GPU.

use std::ops::Range;

use onnxfit_error::{Error, Result};
use onnxfit_schedule::{Buffer, BufferId, Kernel, MemoryPlan, Schedule, Step, View};
use onnxfit_tensor::DType;

use crate::Shared;
use crate::kernels::{Checked, Generator, fill};
use crate::wgsl::{Array, Failure, Place, Placed, Shader, Space, Task, binding_count};
use crate::words::{ALIGNMENT, WORD, words_of};

/// A task of no more workgroups may share a dispatch.
const SHARED_GROUPS: usize = 4;
/// Such tasks may have so much text together. A compiler's time grows faster than a shader's length.
const SHARED_TEXT_BYTES: usize = 5 << 10;
/// A NaN, and as an index far out of range.
const POISON: u32 = 0x7fc0_dead;

pub(crate) enum Command {
    /// A shader, and the step of each of its tasks.
    Dispatch(Shader, Vec<usize>),
    /// A step that runs on the host.
    Host { step: usize, reads: Vec<Place>, writes: Vec<Place> },
    /// The outputs are ready, and nothing later can fail. The rest of the run need not be waited for.
    Outputs(Vec<Place>),
}

/// What does not depend on the memory plan.
pub(crate) struct Layout {
    /// By buffer. Those that the plan places start at 0.
    starts: Vec<(Space, usize)>,
    /// The inputs take the arena's first words.
    pub input_words: usize,
    pub constant_words: usize,
}

impl Layout {
    pub fn of(schedule: &Schedule) -> Self {
        let inputs = Vec::from_iter(schedule.graph.inputs().map(|(_, value)| words_of(schedule.graph.ty(value))));
        let (mut input_words, mut constant_words) = (0, 0);
        let take = |used: &mut usize, words: usize| {
            let start = *used;
            *used += words.next_multiple_of(ALIGNMENT / WORD);
            start
        };
        let start = |(id, buffer): (usize, &Buffer)| match buffer {
            Buffer::Arena { .. } => (Space::Arena, 0),
            Buffer::Input(position) => (Space::Arena, take(&mut input_words, inputs[*position])),
            Buffer::Constant { tensor, .. } => (Space::Constants, take(&mut constant_words, words_of(&tensor.ty()))),
            Buffer::Parameter { .. } => (Space::Parameter(id), 0),
        };
        Self { starts: schedule.buffers.iter().enumerate().map(start).collect(), input_words, constant_words }
    }

    /// The first word of an input or a constant.
    pub fn start(&self, buffer: usize) -> usize {
        self.starts[buffer].1
    }
}

pub(crate) struct Commands {
    pub list: Vec<Command>,
    /// By step.
    pub failures: Vec<Option<Failure>>,
}

impl Commands {
    pub fn new(gpu: &Shared, schedule: &Schedule, layout: &Layout, plan: &MemoryPlan) -> Result<Self> {
        let mut checked = Checked::new();
        let tasks =
            Vec::from_iter(schedule.steps.iter().map(|step| Generator::run(step, gpu.tiles, &mut checked).tasks));
        let failures = Vec::from_iter(tasks.iter().map(|tasks| tasks.iter().find_map(|task| task.failure)));
        let poison = |(id, buffer): (usize, &Buffer)| match *buffer {
            Buffer::Arena { bytes } if gpu.options.poisons && bytes > 0 => {
                Some(fill(&Array { buffer: Some(BufferId(id)), words: 0..bytes / WORD, dtype: DType::U32 }, POISON))
            }
            _ => None,
        };
        let poisons = Vec::from_iter(schedule.buffers.iter().enumerate().map(poison));

        let is_output = |view: &View| schedule.outputs.iter().any(|output| output.buffer == view.buffer);
        let is_awaited = |at: usize, step: &Step| {
            failures[at].is_some() || matches!(step.kernel, Kernel::Interpret(_)) || step.writes.iter().any(is_output)
        };
        let awaited = plan
            .slots
            .iter()
            .rposition(|slot| schedule.steps.get(slot.task).is_some_and(|step| is_awaited(slot.task, step)));

        let may_fail = failures.iter().any(Option::is_some);
        let mut list = List { gpu, may_fail, starts: layout.starts.clone(), sharing: Vec::new(), commands: Vec::new() };
        if awaited.is_none() {
            list.push(Command::Outputs(list.places(&schedule.outputs)));
        }
        for (turn, slot) in plan.slots.iter().enumerate() {
            slot.placed.iter().for_each(|&(buffer, offset)| list.starts[buffer].1 = layout.input_words + offset / WORD);
            let Some(step) = schedule.steps.get(slot.task).filter(|_| !slot.is_elided) else { continue };
            if let Kernel::Interpret(_) = step.kernel {
                // Nothing waits for a step that makes no element.
                if step.writes.iter().any(|view| view.ty.count() > 0) {
                    list.push(Command::Host {
                        step: slot.task,
                        reads: list.places(&step.reads),
                        writes: list.places(&step.writes),
                    });
                }
            } else {
                let poisons = slot.placed.iter().filter_map(|&(buffer, _)| poisons[buffer].as_ref());
                poisons.chain(&tasks[slot.task]).try_for_each(|task| list.add(task, slot.task, step)).map_err(
                    |()| {
                        let node = &schedule.graph.nodes()[step.node].name;
                        Error::input(format!(
                            "node `{node}` has larger tensors than the GPU {} can bind",
                            gpu.context.info
                        ))
                    },
                )?;
            }
            if awaited == Some(turn) {
                list.push(Command::Outputs(list.places(&schedule.outputs)));
            }
        }
        list.dispatch();
        Ok(Self { list: list.commands, failures })
    }

    pub fn shaders(&self) -> impl Iterator<Item = &Shader> {
        self.list
            .iter()
            .filter_map(|command| if let Command::Dispatch(shader, _) = command { Some(shader) } else { None })
    }
}

struct List<'a> {
    gpu: &'a Shared,
    may_fail: bool,
    /// By buffer: where it lies now.
    starts: Vec<(Space, usize)>,
    /// The tasks of the next dispatch.
    sharing: Vec<Placed<'a>>,
    commands: Vec<Command>,
}

impl<'a> List<'a> {
    fn place(&self, buffer: BufferId, words: &Range<usize>) -> Place {
        let (space, start) = self.starts[buffer.0];
        Place { space, words: start + words.start..start + words.end }
    }

    fn places(&self, views: &[View]) -> Vec<Place> {
        views.iter().map(|view| self.place(view.buffer, &Array::of(view).words)).collect()
    }

    /// Fails if the task alone needs too many bindings.
    fn add(&mut self, task: &'a Task, position: usize, step: &Step) -> Result<(), ()> {
        let place = |Array { buffer, words, .. }: &Array| {
            self.place(buffer.or(step.workspace.as_ref().map(|view| view.buffer)).expect("it has a workspace"), words)
        };
        let placed =
            Placed { task, step: position, places: task.operands.iter().map(|own| place(&own.array)).collect() };
        let fits = |tasks: &[Placed]| binding_count(tasks, self.gpu.page_words) <= self.gpu.max_bindings;
        if !fits(std::slice::from_ref(&placed)) {
            return Err(());
        }
        let is_small = task.tile.is_none() && task.groups <= SHARED_GROUPS;
        self.sharing.push(placed);
        let text_bytes: usize = self.sharing.iter().map(|placed| placed.task.text_bytes()).sum();
        if !(is_small && text_bytes <= SHARED_TEXT_BYTES && fits(&self.sharing)) {
            let last = self.sharing.pop();
            self.dispatch();
            self.sharing.extend(last);
        }
        if !is_small {
            self.dispatch();
        }
        Ok(())
    }

    fn dispatch(&mut self) {
        if !self.sharing.is_empty() {
            let shader = Shader::new(&self.sharing, self.gpu.page_words, self.gpu.max_bindings, self.may_fail);
            self.commands.push(Command::Dispatch(shader, self.sharing.drain(..).map(|placed| placed.step).collect()));
        }
    }

    fn push(&mut self, command: Command) {
        self.dispatch();
        self.commands.push(command);
    }
}
