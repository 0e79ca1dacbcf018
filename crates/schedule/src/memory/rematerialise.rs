//! Choosing which buffers to drop and to compute again, by playing the tasks through.
//!
//! Whenever the live bytes would pass the target, the buffer goes that is cheapest to restore for the bytes and the time
//! that it frees. This is the greedy rule of dynamic tensor rematerialisation, with the future known.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use super::arena::Lifetime;
use super::dependencies::{Dependencies, after};
use super::{Slot, Work};

/// The most that repeats may cost, and the most turns that they may take, as multiples of the work itself.
const MAX_REPEATS: usize = 4;
/// How often an attempt starts over, each time with one more buffer that is never dropped.
const MAX_PINS: usize = 8;
/// The most tasks that are looked at to price one buffer.
const MAX_PRICED_TASKS: usize = 256;

/// Which buffers may stay in memory to restore others from, besides those that a later task needs anyway.
#[derive(Clone, Copy)]
pub(super) struct Checkpoints {
    /// The dead ones from before this task, such as a transformer's residual stream, which no gradient reads.
    pub before: usize,
    /// What such a buffer is worth beside a live one.
    pub worth: f64,
}

impl Checkpoints {
    pub const LIVE: Self = Self { before: 0, worth: 0.0 };
}

/// A schedule whose buffers are yet to be placed.
#[derive(Default)]
pub(super) struct Trace {
    /// In place of offsets, these have positions in `lifetimes`.
    pub slots: Vec<Slot>,
    pub lifetimes: Vec<Lifetime>,
    pub repeated_cost: f64,
    /// The task at which the most bytes are live, and how many.
    pub peak: (usize, usize),
}

/// A trace in which at most `target` bytes are ever live, if one is found.
pub(super) fn rematerialise(
    work: &Work,
    dependencies: &Dependencies,
    target: usize,
    checkpoints: Checkpoints,
) -> Option<Trace> {
    let horizons = dependencies.horizons(checkpoints.before);
    let (mut pinned, most_cost) = (Vec::new(), work.cost() * MAX_REPEATS as f64);
    while pinned.len() <= MAX_PINS {
        let mut simulation = Simulation {
            work,
            dependencies,
            horizons: &horizons,
            dead_worth: checkpoints.worth,
            pinned: &pinned,
            target,
            most_cost,
            now: 0,
            live_bytes: 0,
            resident: vec![None; work.buffers.len()],
            locks: vec![0; work.buffers.len()],
            candidates: BinaryHeap::new(),
            trace: Trace::default(),
        };
        match (0..work.tasks.len()).try_for_each(|task| simulation.advance(task)) {
            Ok(()) => return Some(simulation.trace),
            Err(Stuck { better_kept }) => pinned.push(better_kept?),
        }
    }
    None
}

/// The target cannot be kept to.
struct Stuck {
    /// A buffer whose dropping led there.
    better_kept: Option<usize>,
}

struct Simulation<'a> {
    work: &'a Work,
    dependencies: &'a Dependencies,
    horizons: &'a [usize],
    dead_worth: f64,
    pinned: &'a [usize],
    target: usize,
    most_cost: f64,
    now: usize,
    live_bytes: usize,
    /// By buffer: its present lifetime, if it is in memory.
    resident: Vec<Option<usize>>,
    /// By buffer: how many turns need it, up to that of the present task.
    locks: Vec<usize>,
    /// Buffers that could go, by the bits of a price that may be out of date.
    candidates: BinaryHeap<Reverse<(u64, usize)>>,
    trace: Trace,
}

impl Simulation<'_> {
    fn bytes(&self, buffer: usize) -> usize {
        self.work.buffers[buffer].unwrap_or(0)
    }

    /// Runs `task`, after those that restore what it needs.
    fn advance(&mut self, task: usize) -> Result<(), Stuck> {
        self.now = task;
        let Dependencies { needs, .. } = self.dependencies;
        let mut turns = Vec::from_iter(self.restorers(&needs[task], usize::MAX));
        self.trace.repeated_cost += turns.iter().map(|&turn| self.work.tasks[turn].cost).sum::<f64>();
        if self.trace.repeated_cost > self.most_cost || self.trace.slots.len() > (MAX_REPEATS + 1) * needs.len() {
            return Err(Stuck { better_kept: None });
        }
        turns.push(task);
        turns.iter().flat_map(|&turn| &needs[turn]).for_each(|&buffer| self.locks[buffer] += 1);
        match (0..turns.len()).find(|&index| !self.take_turn(turns[index])) {
            Some(index) => Err(Stuck { better_kept: self.shortcut(&turns[index..]) }),
            None => Ok(()),
        }
    }

    /// The tasks that make those of `buffers` which are not in memory, and what they in turn need. At most about `most`.
    fn restorers(&self, buffers: &[usize], most: usize) -> BTreeSet<usize> {
        let is_missing = |buffer: &&usize| self.resident[**buffer].is_none();
        self.writers_of(buffers.iter().filter(is_missing).copied().collect(), most)
    }

    fn writers_of(&self, mut missing: Vec<usize>, most: usize) -> BTreeSet<usize> {
        let mut tasks = BTreeSet::new();
        while let Some(buffer) = missing.pop().filter(|_| tasks.len() < most) {
            for &task in self.dependencies.writers[buffer].iter().filter(|&&task| tasks.insert(task)) {
                missing.extend(self.dependencies.needs[task].iter().filter(|&&read| self.resident[read].is_none()));
            }
        }
        tasks
    }

    /// The first of `turns` has no room. This is the next smaller buffer on the way, whose keeping would avoid it.
    fn shortcut(&self, turns: &[usize]) -> Option<usize> {
        let Dependencies { makes, needs, .. } = self.dependencies;
        let largest = makes[turns[0]].iter().chain(&needs[turns[0]]).map(|&buffer| self.bytes(buffer)).max()?;
        let made = turns[..turns.len() - 1].iter().flat_map(|&turn| &makes[turn]).copied();
        let mut on_the_way = made.filter(|&buffer| self.locks[buffer] > 0 && !self.pinned.contains(&buffer));
        on_the_way.clone().find(|&buffer| self.bytes(buffer) < largest).or(on_the_way.next())
    }

    /// Whether there was room for the task.
    fn take_turn(&mut self, task: usize) -> bool {
        let (makes, needs) = (&self.dependencies.makes[task], &self.dependencies.needs[task]);
        let slot = self.trace.slots.len();
        makes.iter().for_each(|&buffer| _ = self.release(buffer));
        let donor = match (&needs[..], &makes[..]) {
            (&[from], &[to]) if self.work.tasks[task].is_copy && self.bytes(from) == self.bytes(to) => {
                let is_last_use = self.locks[from] == 1 && after(&self.dependencies.users[from], self.now).is_none();
                is_last_use.then(|| self.release(from)).flatten()
            }
            _ => None,
        };
        self.live_bytes += makes.iter().map(|&buffer| self.bytes(buffer)).sum::<usize>();
        while self.live_bytes > self.target {
            let Some(buffer) = self.cheapest() else { return false };
            self.release(buffer);
        }
        if self.live_bytes > self.trace.peak.1 {
            self.trace.peak = (self.now, self.live_bytes);
        }
        let mut placed = Vec::with_capacity(makes.len());
        for &buffer in makes {
            let lifetime = donor.unwrap_or(self.trace.lifetimes.len());
            if donor.is_none() {
                self.trace.lifetimes.push(Lifetime { bytes: self.bytes(buffer), steps: slot..=slot });
            }
            self.resident[buffer] = Some(lifetime);
            placed.push((buffer, lifetime));
        }
        self.trace.slots.push(Slot { task, is_elided: donor.is_some(), placed });
        needs.iter().for_each(|&buffer| self.locks[buffer] -= 1);
        for &buffer in needs.iter().chain(makes) {
            let Some(lifetime) = self.resident[buffer] else { continue };
            let steps = &mut self.trace.lifetimes[lifetime].steps;
            *steps = *steps.start()..=slot;
            if self.locks[buffer] == 0 && self.next_use(buffer).is_none() {
                self.release(buffer);
            } else if self.target < usize::MAX {
                self.candidates.extend(self.price(buffer).map(|price| Reverse((price.to_bits(), buffer))));
            }
        }
        true
    }

    fn release(&mut self, buffer: usize) -> Option<usize> {
        self.resident[buffer].take().inspect(|_| self.live_bytes -= self.bytes(buffer))
    }

    /// When the buffer is next wanted, and whether a task itself needs it then.
    fn next_use(&self, buffer: usize) -> Option<(usize, bool)> {
        let as_checkpoint = (self.horizons[buffer] > self.now).then_some((self.horizons[buffer], false));
        after(&self.dependencies.users[buffer], self.now).map(|time| (time, true)).or(as_checkpoint)
    }

    /// What dropping the buffer costs for each byte and task that it frees, if it may be dropped now.
    fn price(&self, buffer: usize) -> Option<f64> {
        self.resident[buffer].filter(|_| self.locks[buffer] == 0)?;
        let Some((time, is_needed)) = self.next_use(buffer) else { return Some(0.0) };
        let is_complete = after(&self.dependencies.writers[buffer], self.now).is_none();
        if self.pinned.contains(&buffer) || is_needed && (!is_complete || time > self.dependencies.deadlines[buffer]) {
            return None;
        }
        let tasks = self.writers_of(vec![buffer], MAX_PRICED_TASKS);
        let cost: f64 = tasks.iter().map(|&task| self.work.tasks[task].cost).sum();
        let freed = self.bytes(buffer).max(1) as f64 * (time - self.now) as f64;
        Some(cost / freed * if is_needed { 1.0 } else { self.dead_worth })
    }

    fn cheapest(&mut self) -> Option<usize> {
        loop {
            let Reverse((listed, buffer)) = self.candidates.pop()?;
            match self.price(buffer) {
                // Every price creeps up as its next use nears, which is no reason to sort again.
                Some(price) if price <= f64::from_bits(listed) * 1.125 => return Some(buffer),
                Some(price) => self.candidates.push(Reverse((price.to_bits(), buffer))),
                None => {}
            }
        }
    }
}
