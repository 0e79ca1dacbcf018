//! A stable sort of each of many lines, by merging. An entry finds its rank by a binary search in each of the other runs.

use onnxfit_graph::Extreme;
use onnxfit_tensor::DType;

use super::{Generator, around, define_lines};
use crate::wgsl::{Array, Task, number};

/// The runs that one pass merges.
const WAYS: usize = 32;

impl Generator<'_> {
    /// The positions of each line's elements, by rising key. Only the first `kept` of a line are set.
    ///
    /// `keyed` defines `key(line, k)`, an unsigned `vec2u`.
    pub(super) fn sort(&mut self, keyed: &Task, [lines, len]: [usize; 2], kept: usize) -> Array {
        let mut sorted = self.temporary(lines * len, DType::U32);
        let mut earlier = self.temporary(if len > WAYS { lines * len } else { 0 }, DType::U32);
        for run in std::iter::successors(Some(1), |run| Some(run * WAYS).filter(|&run| run < len)) {
            let mut task = keyed.clone();
            if run == 1 {
                task.function("fn position(line: u32, at: u32) -> u32 { return at; }");
            } else {
                std::mem::swap(&mut sorted, &mut earlier);
                task.function("fn position(line: u32, at: u32) -> u32 { return earlier(line * entries + at).x; }");
                task.read("earlier", &earlier);
            }
            task.write("sorted", &sorted).argument("entries", len).argument("kept", kept);
            task.argument("run_length", run).argument("merged_length", len.min(run * WAYS));
            let body = "let line = i / entries;
                let at = i % entries;
                if at % run_length >= kept { return; }
                let own = position(line, at);
                let entry = vec3u(key(line, own), own);
                let first = at - at % merged_length;
                var rank = 0u;
                for (var start = first; start < min(entries, first + merged_length); start += run_length) {
                    var low = start;
                    var high = min(entries, start + min(run_length, kept));
                    while low < high {
                        let middle = low + (high - low) / 2u;
                        let other = position(line, middle);
                        if lowest_entry(entry, vec3u(key(line, other), other)).z != own { low = middle + 1u; } else { high = middle; }
                    }
                    rank += low - start;
                }
                if rank < kept { set_sorted(line * entries + first + rank, vec2u(own, 0u)); }";
            self.tasks.push(task.spread(lines * len, body));
        }
        sorted
    }

    pub(super) fn top_k(&mut self, kind: Extreme, axis: usize, k: usize) {
        let sizes @ [outer, len, inner] = around(self.step.reads[0].shape(), axis);
        let mut keyed = self.task(&["x"], &[]);
        define_lines(&mut keyed, sizes);
        let key = number::key(self.step.reads[0].ty.dtype, "x(along(line, k))");
        let order = if kind == Extreme::Max { "~" } else { "" };
        keyed.function(format!("fn key(line: u32, k: u32) -> vec2u {{ return {order}{key}; }}"));
        let sorted = self.sort(&keyed, [outer * inner, len], k);
        let mut task = self.task(&[], &["y"]);
        define_lines(task.read("sorted", &sorted).argument("entries", len), [outer, k, inner]);
        let body = "let line = i / line_length; let rank = i % line_length;
            set_y(along(line, rank), sorted(line * entries + rank));";
        self.tasks.push(task.stream(outer * inner * k, body));
    }
}
