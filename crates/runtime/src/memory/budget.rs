//! The room that a limit leaves for arenas and other passing needs, in which threads take turns if they must.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use onnxfit_error::Result;
use onnxfit_schedule::{MemoryPlan, Schedule};

use super::{MemoryLimit, release_free_pages, resident_bytes};

/// With no limit given, a plan of up to this size is not worth asking the system about.
const NEGLIGIBLE_BYTES: usize = 16 << 20;
/// More bytes than any room has.
const ALL: usize = usize::MAX;

/// The memory of some sessions, which recompute values rather than exceed it. Clones share it. The default has no limit.
#[derive(Clone, Default)]
pub struct MemoryBudget(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    returned: Condvar,
}

#[derive(Default)]
struct State {
    limit: Option<MemoryLimit>,
    /// What the process may yet take outside the budget.
    growth: usize,
    /// Once it is settled: the bytes outside the budget, and those in it.
    split: Option<(usize, usize)>,
    /// Arenas between runs.
    idle: Vec<Block>,
    lent: Vec<(ThreadId, usize)>,
    waiting: VecDeque<ThreadId>,
    sessions: usize,
}

/// An arena's memory, in whatever type the device gave it.
struct Block {
    /// The number of the session that had it last.
    session: usize,
    bytes: usize,
    memory: Box<dyn Any + Send>,
}

impl State {
    fn lent_bytes(&self) -> usize {
        self.lent.iter().map(|(_, bytes)| bytes).sum()
    }

    fn held_bytes(&self) -> usize {
        self.lent_bytes() + self.idle.iter().map(|block| block.bytes).sum::<usize>()
    }

    fn room(&self) -> usize {
        self.split.map_or(usize::MAX, |(_, room)| room)
    }

    /// Frees idle arenas until so many more bytes fit.
    fn make_room(&mut self, bytes: usize) {
        while self.held_bytes().saturating_add(bytes) > self.room() && self.idle.pop().is_some() {}
    }
}

impl MemoryBudget {
    /// What `limit` leaves whenever a plan is first run, if the process may take `growth` bytes more for other things.
    pub fn new(limit: MemoryLimit, growth: usize) -> Self {
        let state = Mutex::new(State { limit: Some(limit), growth, ..State::default() });
        Self(Arc::new(Shared { state, returned: Condvar::new() }))
    }

    /// Fixes the budget at what `limit` leaves besides `outside` bytes. From now on, threads wait for their share of it.
    pub fn settle(&self, limit: MemoryLimit, outside: usize) {
        let mut state = self.state();
        (state.limit, state.split) = (Some(limit), Some((outside, limit.share().saturating_sub(outside))));
    }

    /// Sets bytes aside that the caller is about to allocate, waiting for them if need be.
    pub fn reserve(&self, bytes: usize) -> Reservation {
        let mut state = self.wait_for(bytes);
        state.make_room(bytes);
        self.lend(&mut state, bytes, true)
    }

    /// Waits for other threads to return what they have, and frees all the arenas.
    pub fn free_arenas(&self) {
        self.wait_for(ALL).idle.clear();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits, first come first served, until the bytes are free or no other thread has any to return.
    fn wait_for(&self, bytes: usize) -> MutexGuard<'_, State> {
        let (mut state, own) = (self.state(), thread::current().id());
        // Those in the queue may be waiting for what this thread already has.
        let place = if state.lent.iter().any(|&(thread, _)| thread == own) { 0 } else { state.waiting.len() };
        state.waiting.insert(place, own);
        let must_wait = |state: &mut State| {
            let fits = bytes != ALL && state.lent_bytes().saturating_add(bytes) <= state.room();
            state.waiting[0] != own || !fits && state.lent.iter().any(|&(thread, _)| thread != own)
        };
        let mut state = self.0.returned.wait_while(state, must_wait).unwrap_or_else(PoisonError::into_inner);
        state.waiting.pop_front();
        self.wake(&state);
        state
    }

    fn wake(&self, state: &State) {
        if !state.waiting.is_empty() {
            self.0.returned.notify_all();
        }
    }

    fn lend(&self, state: &mut State, bytes: usize, is_on_heap: bool) -> Reservation {
        let loan = (thread::current().id(), bytes);
        state.lent.push(loan);
        Reservation { budget: self.clone(), loan, is_on_heap, arena: None }
    }
}

impl std::fmt::Debug for MemoryBudget {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("MemoryBudget").field(&self.state().limit).finish()
    }
}

/// Bytes of a [`MemoryBudget`], which return to it when this is dropped.
#[must_use]
pub struct Reservation {
    budget: MemoryBudget,
    loan: (ThreadId, usize),
    is_on_heap: bool,
    arena: Option<Block>,
}

impl Reservation {
    /// The arena, if that is what was reserved.
    pub fn memory<T: Any>(&mut self) -> Option<&mut T> {
        self.arena.as_mut()?.memory.downcast_mut()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.is_on_heap && self.loan.1 > NEGLIGIBLE_BYTES {
            release_free_pages();
        }
        let mut state = self.budget.state();
        if let Some(index) = state.lent.iter().position(|&loan| loan == self.loan) {
            state.lent.swap_remove(index);
        }
        state.idle.extend(self.arena.take());
        self.budget.wake(&state);
    }
}

/// A session's claim to an arena. That is as large as its largest plan has needed, and holds nothing between runs.
pub struct Arena {
    budget: MemoryBudget,
    session: usize,
}

impl Arena {
    pub(crate) fn new(budget: MemoryBudget) -> Self {
        let mut state = budget.state();
        state.sessions += 1;
        let session = state.sessions;
        drop(state);
        Self { budget, session }
    }

    /// The memory plan that fits the room that there is, beside inputs of so many bytes.
    pub fn plan(&self, schedule: &Schedule, input_bytes: usize) -> Result<MemoryPlan> {
        let (plain, copies) = (schedule.plan_memory(usize::MAX), schedule.copied_bytes());
        let bytes = plain.bytes + copies;
        let state = self.budget.state();
        let Some(limit) = state.limit.filter(|limit| limit.bytes.is_some() || bytes > NEGLIGIBLE_BYTES) else {
            return Ok(plain);
        };
        let (outside, room) = state.split.unwrap_or_else(|| {
            // The next inputs may be read while these are in use.
            let outside = resident_bytes().saturating_sub(state.held_bytes()) + state.growth + input_bytes;
            (outside, limit.share().saturating_sub(outside))
        });
        drop(state);
        let plan = if bytes > room { schedule.plan_memory(room.saturating_sub(copies)) } else { plain };
        if plan.bytes + copies > room { Err(limit.refusal(outside + plan.bytes + copies, "")) } else { Ok(plan) }
    }

    /// At least so many bytes, for one run. `allocate` is called if no idle arena has them.
    pub fn lease<T: Any + Send>(&self, bytes: usize, allocate: impl FnOnce() -> Result<T>) -> Result<Reservation> {
        let (mut state, session) = (self.budget.wait_for(bytes), self.session);
        state.idle.retain(|block| block.session != session || block.bytes >= bytes);
        let is_tight = state.held_bytes().saturating_add(bytes) > state.room();
        let own = state.idle.iter().position(|block| block.session == session);
        let other = state.idle.iter().position(|block| is_tight && block.bytes >= bytes && block.memory.is::<T>());
        let block = match own.or(other) {
            Some(index) => Block { session, ..state.idle.swap_remove(index) },
            None => {
                state.make_room(bytes);
                Block { session, bytes, memory: Box::new(allocate()?) }
            }
        };
        let mut lease = self.budget.lend(&mut state, block.bytes, false);
        lease.arena = Some(block);
        Ok(lease)
    }

    pub(crate) fn free(&self) {
        self.budget.state().idle.retain(|block| block.session != self.session);
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        self.free();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_take_turns_and_one_that_holds_bytes_can_take_more() {
        let budget = MemoryBudget::default();
        budget.settle(MemoryLimit { bytes: Some(1100), processes: 1, advice: "" }, 100);
        let work = |reserved: usize, bytes: usize| {
            let arena = Arena::new(budget.clone());
            for _ in 0..300 {
                let _batch = (reserved > 0).then(|| budget.reserve(reserved));
                let mut lease = arena.lease(bytes, || Ok(vec![0u8; bytes])).unwrap();
                assert!(lease.memory::<Vec<u8>>().unwrap().len() >= bytes && budget.state().held_bytes() <= 1000);
                thread::yield_now();
            }
        };
        thread::scope(|scope| {
            for (reserved, bytes) in [(0, 900), (200, 700), (0, 300)] {
                scope.spawn(move || work(reserved, bytes));
            }
        });
        assert_eq!(budget.state().held_bytes(), 0);
    }
}
