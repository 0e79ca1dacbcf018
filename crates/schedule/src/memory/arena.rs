//! Placing buffers in one arena, so that those which are never alive together share memory.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

/// A buffer's size in bytes, and the steps during which it holds something.
pub(super) struct Lifetime {
    pub(super) bytes: usize,
    pub(super) steps: RangeInclusive<usize>,
}

/// Placing by size takes time in the square of the buffers, so it is tried only on this many.
const MAX_SORTED_BUFFERS: usize = 16_384;

/// Each buffer's offset, and the size of the arena. More time is spent on it only if `budget` is missed.
pub(super) fn place_within(buffers: &[Lifetime], budget: usize) -> (Vec<usize>, usize) {
    let quick = place(buffers);
    if quick.1 <= budget || buffers.len() > MAX_SORTED_BUFFERS {
        return quick;
    }
    std::cmp::min_by_key(quick, place_by_size(buffers), |(_, size)| *size)
}

/// Puts the largest buffers first, each as low as it can lie, which leaves fewer holes.
fn place_by_size(buffers: &[Lifetime]) -> (Vec<usize>, usize) {
    let mut order = Vec::from_iter(0..buffers.len());
    order.sort_by_key(|&index| std::cmp::Reverse(buffers[index].bytes));
    let (mut offsets, mut by_offset) = (vec![0; buffers.len()], Vec::<(usize, &Lifetime)>::new());
    for index in order {
        let (own, mut offset) = (&buffers[index], 0);
        let meets = |other: &Lifetime| own.steps.start() <= other.steps.end() && other.steps.start() <= own.steps.end();
        for (start, other) in by_offset.iter().filter(|(_, other)| meets(other)) {
            if offset + own.bytes <= *start {
                break;
            }
            offset = offset.max(start + other.bytes);
        }
        offsets[index] = offset;
        by_offset.insert(by_offset.partition_point(|&(start, _)| start <= offset), (offset, own));
    }
    (offsets, by_offset.iter().map(|(start, buffer)| start + buffer.bytes).max().unwrap_or(0))
}

/// Places the buffers in the order in which they come to life.
fn place(buffers: &[Lifetime]) -> (Vec<usize>, usize) {
    // A buffer is freed after everything that its last step needs has been placed. Larger ones choose first.
    let events = |(index, buffer): (usize, &Lifetime)| {
        let priority = usize::MAX - buffer.bytes;
        [(*buffer.steps.start(), false, priority, index), (*buffer.steps.end(), true, priority, index)]
    };
    let mut events: Vec<_> = buffers.iter().enumerate().flat_map(events).collect();
    events.sort_unstable();
    let (mut offsets, mut heap) = (vec![0; buffers.len()], Heap::default());
    for (_, frees, _, index) in events {
        let bytes = buffers[index].bytes;
        if frees { heap.free(offsets[index], bytes) } else { offsets[index] = heap.allocate(bytes) }
    }
    (offsets, heap.end)
}

/// A best-fit allocator that merges neighbouring holes.
#[derive(Default)]
struct Heap {
    end: usize,
    by_offset: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
}

impl Heap {
    fn allocate(&mut self, bytes: usize) -> usize {
        let fitting = self.by_size.range((bytes, 0)..).next().map(|&(_, offset)| offset);
        let offset = fitting.or_else(|| self.hole_ending_at(self.end)).unwrap_or(self.end);
        let hole = self.take_hole(offset);
        if hole > bytes {
            self.free(offset + bytes, hole - bytes);
        }
        self.end = self.end.max(offset + bytes);
        offset
    }

    fn free(&mut self, offset: usize, bytes: usize) {
        let start = self.hole_ending_at(offset).unwrap_or(offset);
        let size = self.take_hole(start) + bytes + self.take_hole(offset + bytes);
        self.by_offset.insert(start, size);
        self.by_size.insert((size, start));
    }

    fn hole_ending_at(&self, end: usize) -> Option<usize> {
        self.by_offset.range(..end).next_back().and_then(|(&start, size)| (start + size == end).then_some(start))
    }

    /// Removes the hole that starts at `offset`, and gives its size: zero if there is none.
    fn take_hole(&mut self, offset: usize) -> usize {
        let size = self.by_offset.remove(&offset).unwrap_or(0);
        self.by_size.remove(&(size, offset));
        size
    }
}

#[cfg(test)]
mod tests {
    use onnxfit_graph::RandomStream;

    use super::*;

    #[test]
    fn a_pipeline_needs_two_buffers() {
        let buffers: Vec<_> = (0..50).map(|step| Lifetime { bytes: 640, steps: step..=step + 1 }).collect();
        assert_eq!(place(&buffers).1, 1280);
    }

    #[test]
    fn buffers_that_live_together_never_overlap() {
        let random = |index: u64, below: f64| (f64::from(RandomStream::new(1, 0).uniform(index)) * below) as usize;
        let buffer = |index: u64| {
            let first = random(3 * index, 100.0);
            Lifetime { bytes: 1 + random(3 * index + 1, 5000.0), steps: first..=first + random(3 * index + 2, 20.0) }
        };
        let buffers: Vec<_> = (0..400).map(buffer).collect();
        [place(&buffers), place_by_size(&buffers)].into_iter().for_each(|placed| assert_apart(&buffers, placed));
    }

    fn assert_apart(buffers: &[Lifetime], (offsets, size): (Vec<usize>, usize)) {
        for (index, (a, &at)) in buffers.iter().zip(&offsets).enumerate() {
            assert!(at + a.bytes <= size);
            for (b, &other) in buffers.iter().zip(&offsets).take(index) {
                let together = a.steps.start() <= b.steps.end() && b.steps.start() <= a.steps.end();
                assert!(!together || at + a.bytes <= other || other + b.bytes <= at);
            }
        }
    }
}
