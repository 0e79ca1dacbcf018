//! Schedules are run on a mock arena, in which a buffer's contents are a hash of all that they came from.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use onnxfit_graph::RandomStream;

use super::*;

/// The contents of the outputs and of the buffers outside the arena, at the end.
fn outcome(work: &Work, schedule: &MemoryPlan) -> Vec<u64> {
    let mut outside = Vec::from_iter(0..work.buffers.len() as u64);
    let (mut arena, mut offsets) = (vec![0u64; schedule.bytes / 64], HashMap::new());
    for Slot { task: index, is_elided, placed } in &schedule.slots {
        offsets.extend(placed.iter().copied());
        let task = &work.tasks[*index];
        let cells =
            |buffer: usize| work.buffers[buffer].map(|bytes| offsets[&buffer] / 64..(offsets[&buffer] + bytes) / 64);
        let kept = task.writes.iter().filter(|&&buffer| placed.iter().all(|&(own, _)| own != buffer));
        let contents = |&buffer: &usize| cells(buffer).map_or(vec![outside[buffer]], |cells| arena[cells].to_vec());
        let read = Vec::from_iter(task.reads.iter().chain(kept).flat_map(contents));
        if *index == work.tasks.len() - 1 {
            return [read, outside].concat();
        }
        for &buffer in task.writes.iter().filter(|_| !is_elided) {
            let mut hasher = DefaultHasher::new();
            (index, buffer, &read).hash(&mut hasher);
            let value = if task.is_copy { read[0] } else { hasher.finish() };
            match cells(buffer) {
                Some(cells) => arena[cells].fill(value),
                None => outside[buffer] = value,
            }
        }
    }
    unreachable!("the last task has a slot");
}

impl Work {
    fn buffer(&mut self, bytes: Option<usize>) -> usize {
        self.buffers.push(bytes);
        self.buffers.len() - 1
    }

    fn task(&mut self, reads: &[usize], writes: &[usize]) {
        self.tasks.push(Task { reads: reads.into(), writes: writes.into(), cost: 1.0, is_copy: false });
    }

    fn compute(&mut self, reads: &[usize]) -> usize {
        let result = self.buffer(Some(64));
        self.task(reads, &[result]);
        result
    }
}

#[test]
fn any_budget_gives_the_same_contents() {
    let mut shrunk = 0;
    for seed in 0..400 {
        let (stream, mut drawn) = (RandomStream::new(seed, 0), 0);
        let mut below = |end: usize| {
            drawn += 1;
            (stream.uniform(drawn) * end as f32) as usize
        };
        let mut work = Work { alignment: 64, buffers: vec![None; 8], tasks: Vec::new() };
        for _ in 0..40 {
            let count = work.buffers.len();
            let reads = [count - 1 - below(2), below(count)];
            match (below(12), below(count)) {
                // An update of a parameter, or one more write to a buffer.
                (0, changed) if !reads.contains(&changed) => work.task(&reads, &[changed]),
                (1, changed) if !reads.contains(&changed) => {
                    let side = work.buffer(Some(64));
                    work.task(&reads, &[changed, side]);
                }
                (2, _) if work.buffers[reads[0]].is_some() => {
                    let copy = work.buffer(work.buffers[reads[0]]);
                    work.tasks.push(Task { reads: vec![reads[0]], writes: vec![copy], cost: 1.0, is_copy: true });
                }
                _ => {
                    let writes = Vec::from_iter((0..=below(2)).map(|_| work.buffer(Some(64 << below(4)))));
                    work.task(&reads, &writes);
                }
            }
        }
        work.task(&[work.buffers.len() - 1, below(work.buffers.len())], &[]);

        // The oracle gives each buffer a place of its own.
        let makes = Dependencies::of(&work).makes.into_iter().enumerate();
        let apart = |made: Vec<usize>| made.into_iter().map(|buffer| (buffer, buffer * 512)).collect();
        let slots = makes.map(|(task, made)| Slot { task, is_elided: false, placed: apart(made) }).collect();
        let expected = outcome(&work, &MemoryPlan { slots, bytes: work.buffers.len() * 512, overhead: 0.0 });
        let plain = work.plan(usize::MAX).bytes;
        for budget in [plain, plain * 3 / 4, 0] {
            let schedule = work.plan(budget);
            assert_eq!(outcome(&work, &schedule), expected, "seed {seed}, budget {budget}");
            shrunk += usize::from(schedule.overhead > 0.0);
        }
    }
    assert!(shrunk > 200, "{shrunk}");
}

/// A training step of layers whose gradients read their inner value. With a residual, nothing reads their result again.
fn network(layers: usize, has_residuals: bool) -> Work {
    let mut work = Work { alignment: 64, ..Work::default() };
    let (mut x, mut saved) = (work.buffer(None), Vec::new());
    for _ in 0..layers {
        let weight = work.buffer(None);
        let inner = work.compute(&[x, weight]);
        x = if has_residuals { work.compute(&[x, inner]) } else { inner };
        saved.push((inner, weight));
    }
    let loss = work.compute(&[x]);
    let mut gradient = loss;
    for (inner, weight) in saved.into_iter().rev() {
        gradient = work.compute(&[gradient, inner, weight]);
        work.task(&[gradient], &[weight]);
    }
    work.task(&[loss], &[]);
    work
}

#[test]
fn a_deep_network_fits_a_tenth_of_its_memory_for_about_one_more_forward_pass() {
    for has_residuals in [false, true] {
        let work = network(900, has_residuals);
        let plain = work.plan(usize::MAX);
        let tight = work.plan(plain.bytes / 10);
        assert!(plain.overhead == 0.0 && plain.bytes >= 900 * 64);
        assert!(tight.bytes <= plain.bytes / 10 && tight.overhead < 0.8, "{} {}", tight.bytes, tight.overhead);
        assert_eq!(outcome(&work, &tight), outcome(&work, &plain));
        assert!(work.for_outputs().plan(usize::MAX).bytes <= 3 * 64);
    }
}

#[test]
fn the_smallest_schedule_is_found_again_when_it_is_asked_for() {
    let work = network(60, true);
    let least = work.plan(0).bytes;
    assert!(work.plan(least).bytes <= least && least < 20 * 64, "{least}");
}
