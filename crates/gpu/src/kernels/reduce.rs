//! Reductions and scans along one axis.

use onnxfit_graph::{Binary, Extreme, Reduce};

use super::fold::{Accumulator, Finish, Fold};
use super::{Generator, around, define_lines};
use crate::wgsl::{THREADS, Task, number};

impl Generator<'_> {
    /// A task that reads the lines of `x`, and a fold over them.
    fn lines(&self, sizes @ [outer, len, inner]: [usize; 3]) -> (Task, Fold) {
        let mut task = self.task(&["x"], &[]);
        define_lines(&mut task, sizes);
        (task, Fold::new(outer * inner, len, inner == 1))
    }

    pub(super) fn reduce(&mut self, kind: Reduce, sizes: [usize; 3]) {
        let join = match kind {
            Reduce::Sum => Binary::Add,
            Reduce::Prod => Binary::Mul,
            Reduce::Max => Binary::Max,
            Reduce::Min => Binary::Min,
        };
        let ((task, fold), accumulator) = (self.lines(sizes), Accumulator::of(join, self.step.reads[0].ty.dtype));
        let store = |g: &Generator, task: &mut Task| {
            g.bind(task, &[], &["y"]);
            "set_y(line, total);".to_owned()
        };
        self.fold(fold, &accumulator, task, "x(along(line, k))", Finish::Once(&store));
    }

    pub(super) fn arg_reduce(&mut self, kind: Extreme, axis: usize, last: bool) {
        let (sizes, dtype) = (around(self.step.reads[0].shape(), axis), self.step.reads[0].ty.dtype);
        let (mut task, fold) = self.lines(sizes);
        let key = match (kind, number::key(dtype, "value")) {
            (Extreme::Max, key) => format!("~{key}"),
            (Extreme::Min, key) if dtype.is_float() => format!("select({key}, vec2u(), is_nan(value))"),
            (Extreme::Min, key) => key,
        };
        // Inverted positions sort from the last.
        let order = if last { "~" } else { "" };
        task.function(format!(
            "fn entry(line: u32, k: u32) -> vec3u {{ let value = x(along(line, k)); return vec3u({key}, {order}k); }}"
        ));
        let (identity, join) = ("vec3u(0xffffffffu)".into(), "lowest_entry(a, b)".into());
        let store = |g: &Generator, task: &mut Task| {
            g.bind(task, &[], &["y"]);
            format!("set_y(line, vec2u({order}total.z, 0u));")
        };
        let accumulator = Accumulator { element: ("u32", 3), identity, join };
        self.fold(fold, &accumulator, task, "entry(line, k)", Finish::Once(&store));
    }

    /// Each lane sums a stretch of the line, adds up the stretches before its own, and goes over its own again.
    pub(super) fn cumsum(&mut self, axis: usize, exclusive: bool, reverse: bool) {
        let (mut task, fold) = self.lines(around(self.step.reads[0].shape(), axis));
        self.bind(&mut task, &[], &["y"]);
        let dtype = self.step.reads[0].ty.dtype;
        let sum = Accumulator::of(Binary::Add, dtype);
        let add = |term: &str| format!("sum = {};", number::binary(Binary::Add, dtype, "sum", term));
        let place = if reverse { "along(line, terms - 1u - k)" } else { "along(line, k)" };
        let each = |body: String| {
            format!(
                "for (var k = lane * share; k < min(end, lane * share + share); k++) {{ let at = {place}; {body} }}"
            )
        };
        let steps = [add("x(at)"), "set_y(at, sum);".into()];
        let body = format!(
            "let share = (terms + lanes - 1u) / lanes;
            var sum = {zero};
            {}
            {}
            workgroupBarrier();
            sum = {zero};
            for (var back = lane; back > 0u; back--) {{ {} }}
            workgroupBarrier();
            {}",
            each(add("x(at)")),
            sum.store("sum", |word, bits| format!("scratch[t + {}u] = {bits};", word * THREADS)),
            add(&sum.load(|word| format!("scratch[t - back * lane_stride + {}u]", word * THREADS))),
            each(if exclusive { steps.into_iter().rev().collect() } else { steps.concat() }),
            zero = sum.identity,
        );
        self.tasks.push(fold.task(task, &body));
    }
}
