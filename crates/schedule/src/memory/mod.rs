//! The memory plan: fitting a schedule's buffers into a budget of bytes.
//!
//! If the buffers do not fit as they are, some are dropped and [rematerialised](rematerialise) when they are next
//! needed. That repeats the very tasks that made them, on the same bytes, so it changes no bit of any result.

mod arena;
mod cheap_inputs;
mod costs;
mod dependencies;
mod in_place;
mod rematerialise;

pub(crate) use cheap_inputs::drop_cheap_inputs;
pub use costs::Footprint;
use dependencies::Dependencies;
pub(crate) use in_place::overwrite_dead_images;
use rematerialise::{Checkpoints, Trace, rematerialise};

/// Each attempt aims at this share of the live bytes that the one before it aimed at.
const TIGHTENING: f64 = 0.95;
/// The search ends after so many attempts have failed.
const MAX_FAILURES: usize = 4;
/// Dead buffers are tried as the first to go, and as the last: in a deep residual network, all else follows from them.
const DEAD_WORTHS: [f64; 2] = [0.25, 16.0];

/// One kernel call. Buffers are positions in [`Work::buffers`].
#[derive(Clone, Debug, Default)]
pub(crate) struct Task {
    pub reads: Vec<usize>,
    /// A task may read these too, if an earlier one has written them.
    pub writes: Vec<usize>,
    /// Its time, in any unit.
    pub cost: f64,
    /// Whether it copies its one read to its one write, and so can be left out by handing over the memory.
    pub is_copy: bool,
}

/// What is to be scheduled.
#[derive(Clone, Debug, Default)]
pub(crate) struct Work {
    /// The bytes of each buffer in the arena, and `None` for inputs, constants and parameters.
    pub buffers: Vec<Option<usize>>,
    /// In order. The last one stands for the caller, and reads the outputs.
    pub tasks: Vec<Task>,
    pub alignment: usize,
}

/// One turn of a task.
#[derive(Clone, Debug)]
pub struct Slot {
    /// The position of the step. One past the last stands for the reading of the outputs.
    pub task: usize,
    /// Whether the task is a copy that need not run.
    pub is_elided: bool,
    /// Each buffer that this turn starts to fill, and its offset in the arena from now on.
    pub placed: Vec<(usize, usize)>,
}

/// The order in which tasks run, some more than once, and where their buffers lie.
#[derive(Clone, Debug)]
pub struct MemoryPlan {
    /// In order.
    pub slots: Vec<Slot>,
    /// The size of the arena.
    pub bytes: usize,
    /// The cost of the repeated turns, as a share of that of all tasks.
    pub overhead: f64,
}

impl Work {
    /// The cheapest schedule that was found within `budget` bytes, or else the smallest.
    pub fn plan(&self, budget: usize) -> MemoryPlan {
        let dependencies = Dependencies::of(self);
        let trace = |target, checkpoints| rematerialise(self, &dependencies, target, checkpoints);
        let plain = trace(usize::MAX, Checkpoints::LIVE).expect("with no target, nothing can fail");
        let (turn, peak) = plain.peak;
        let mut best = self.placed(plain, budget);
        if best.bytes <= budget {
            return best;
        }
        let attempt = |target| {
            let with_dead = DEAD_WORTHS.map(|worth| Checkpoints { before: turn, worth });
            let traces = [Checkpoints::LIVE].into_iter().chain(with_dead).filter_map(|kept| trace(target, kept));
            Vec::from_iter(traces.map(|trace| self.placed(trace, budget)))
        };
        // The targets do not depend on the budget, so the smallest schedule is found again when it is asked for.
        let tighter = |&target: &usize| (target > 0).then_some((target as f64 * TIGHTENING) as usize);
        let targets = Vec::from_iter(std::iter::successors(Some(peak), tighter));
        let (above, within) = targets.split_at(targets.partition_point(|&target| target > budget));
        let mut failures = 0;
        let within = within.iter().map(|&target| attempt(target)).take_while(|found| {
            failures += usize::from(found.is_empty());
            failures < MAX_FAILURES
        });
        let nearest_above = above.iter().rev().map(|&target| attempt(target)).filter(|found| !found.is_empty()).take(2);
        for mut found in within.chain(nearest_above) {
            found.sort_by(|a, b| a.overhead.total_cmp(&b.overhead));
            for schedule in found {
                if schedule.bytes <= budget {
                    return schedule;
                } else if schedule.bytes < best.bytes {
                    best = schedule;
                }
            }
        }
        best
    }

    fn placed(&self, Trace { mut slots, mut lifetimes, repeated_cost, .. }: Trace, budget: usize) -> MemoryPlan {
        lifetimes.iter_mut().for_each(|buffer| buffer.bytes = buffer.bytes.max(1).next_multiple_of(self.alignment));
        let (offsets, bytes) = arena::place_within(&lifetimes, budget);
        slots.iter_mut().flat_map(|slot| &mut slot.placed).for_each(|(_, place)| *place = offsets[*place]);
        MemoryPlan { slots, bytes, overhead: repeated_cost / self.cost().max(f64::MIN_POSITIVE) }
    }

    fn cost(&self) -> f64 {
        self.tasks.iter().map(|task| task.cost).sum()
    }

    /// Only the tasks that the outputs depend on: of a training step, the forward pass.
    pub fn for_outputs(&self) -> Self {
        let (mut is_wanted, mut tasks) = (vec![false; self.buffers.len()], Vec::new());
        for task in self.tasks.iter().rev() {
            if tasks.is_empty() || task.writes.iter().any(|&buffer| is_wanted[buffer]) {
                task.reads.iter().for_each(|&buffer| is_wanted[buffer] = true);
                tasks.push(task.clone());
            }
        }
        tasks.reverse();
        Self { buffers: self.buffers.clone(), tasks, alignment: self.alignment }
    }
}

#[cfg(test)]
mod tests;
