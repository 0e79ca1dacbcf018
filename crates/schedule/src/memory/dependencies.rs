//! Which tasks make and need each buffer, and for how long it could be made again.

use super::Work;

/// Times are positions among the tasks.
pub(super) struct Dependencies {
    /// By task: the arena's buffers that it is the first to write.
    pub makes: Vec<Vec<usize>>,
    /// By task: the arena's buffers that must be there before it runs.
    pub needs: Vec<Vec<usize>>,
    /// By buffer, in order: the tasks that write it, and those that need it.
    pub writers: Vec<Vec<usize>>,
    pub users: Vec<Vec<usize>>,
    /// By buffer: the last task before which repeating its writers gives the same bytes. After that, an update has
    /// overwritten a parameter that it depends on.
    pub deadlines: Vec<usize>,
}

impl Dependencies {
    pub fn of(work: &Work) -> Self {
        let is_in_arena = |buffer: &usize| work.buffers[*buffer].is_some();
        let (mut writers, mut users) = (vec![Vec::new(); work.buffers.len()], vec![Vec::new(); work.buffers.len()]);
        let (mut makes, mut needs) = (Vec::new(), Vec::new());
        for (time, task) in work.tasks.iter().enumerate() {
            let written = task.writes.iter().copied().filter(is_in_arena);
            let (made, mut needed): (Vec<usize>, Vec<usize>) = written.partition(|&buffer| writers[buffer].is_empty());
            needed.extend(task.reads.iter().copied().filter(is_in_arena));
            needed.sort_unstable();
            needed.dedup();
            task.writes.iter().for_each(|&buffer| writers[buffer].push(time));
            needed.iter().for_each(|&buffer| users[buffer].push(time));
            makes.push(made);
            needs.push(needed);
        }
        let mut deadlines = vec![usize::MAX; work.buffers.len()];
        for (time, task) in work.tasks.iter().enumerate() {
            let of_read = |buffer: &usize| match (after(&writers[*buffer], time), is_in_arena(buffer)) {
                (Some(overwritten), false) => overwritten,
                (Some(_), true) => 0,
                (None, _) => deadlines[*buffer],
            };
            // Repeated for the sake of one buffer, such a task would change another a second time.
            let has_side_effect = !task.writes.iter().all(is_in_arena)
                || task.writes.len() > 1 && task.writes.iter().any(|&buffer| writers[buffer].len() > 1);
            let deadline = if has_side_effect { 0 } else { task.reads.iter().map(of_read).min().unwrap_or(usize::MAX) };
            for &buffer in task.writes.iter().filter(|buffer| is_in_arena(buffer)) {
                deadlines[buffer] = deadlines[buffer].min(deadline);
            }
        }
        Self { makes, needs, writers, users, deadlines }
    }

    /// By buffer that is made before `turn`: the last time at which it could help to make one of those again.
    pub fn horizons(&self, turn: usize) -> Vec<usize> {
        let mut horizons = vec![0; self.users.len()];
        for (makes, needs) in self.makes.iter().zip(&self.needs).take(turn).rev() {
            let wanted = |&buffer: &usize| {
                self.users[buffer].last().map_or(0, |&last| last.max(horizons[buffer])).min(self.deadlines[buffer])
            };
            let latest = makes.iter().map(wanted).max().unwrap_or(0);
            needs.iter().for_each(|&buffer| horizons[buffer] = latest.max(horizons[buffer]));
        }
        horizons
    }
}

/// The first of the sorted `times` that is later than `now`.
pub(super) fn after(times: &[usize], now: usize) -> Option<usize> {
    times.get(times.partition_point(|&time| time <= now)).copied()
}
