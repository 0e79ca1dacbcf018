//! Gathers and scatters. A scatter sorts its indices, so that each result can find its own updates and apply them in order.

use onnxfit_graph::{Binary, Scatter};
use onnxfit_tensor::shape::strides;

use super::{Generator, around, define_lines};
use crate::wgsl::{Array, Failure, Task, dot, number, signed, unravel};

impl Generator<'_> {
    /// Defines `index(i)`: the step's second read, as a position on an axis of `size`. One that is out of range gives 0.
    fn indexed(&mut self, size: usize) -> Task {
        let mut task = Task { failure: self.first_check(1, Failure::Index { size }), ..Task::default() };
        let fail = if task.failure.is_some() { "fail(given);" } else { "" };
        task.read("indices", &self.operand(1)).argument("size", size).function(format!(
            "fn index(i: u32) -> u32 {{
                let given = indices(i);
                let place = select(given, long_add(given, vec2u(size, 0u)), is_negative(given, true));
                if is_below(place, vec2u(size, 0u)) {{ return place.x; }}
                {fail}
                return 0u;
            }}"
        ));
        task
    }

    /// A task that copies bits from `x` to `y`.
    fn gathering(&mut self, axis: usize) -> Task {
        let mut task = self.indexed(self.step.reads[0].shape()[axis]);
        task.read("x", &self.operand(0).bits()).write("y", &self.written(0).bits());
        task
    }

    pub(super) fn gather(&mut self, axis: usize) {
        let (mut task, [outer, _, inner]) = (self.gathering(axis), around(self.step.reads[0].shape(), axis));
        let count = self.step.reads[1].ty.count();
        task.argument("inner", inner).argument("lookups", count);
        let body = "let slice = i / inner;
            set_y(i, x((slice / lookups * size + index(slice % lookups)) * inner + i % inner));";
        self.tasks.push(task.stream(outer * count * inner, body));
    }

    pub(super) fn gather_elements(&mut self, axis: usize) {
        let (task, indices) = (self.gathering(axis), &self.step.reads[1]);
        let mut strides = signed(&strides(self.step.reads[0].shape()));
        let (stride, coordinates) = (std::mem::take(&mut strides[axis]), unravel("i", indices.shape(), "c"));
        let body = format!("{coordinates} set_y(i, x({} + index(i) * {stride}u));", dot("c", strides));
        self.tasks.push(task.stream(indices.ty.count(), &body));
    }

    /// Sorts the indices, which are lines along the middle of these `sizes`. Gives a task that has their keys, and
    /// statements that run `body` for each position `k` on `line` whose index is `wanted`.
    fn for_each_match(&mut self, size: usize, sizes @ [outer, len, inner]: [usize; 3], body: &str) -> (Task, String) {
        let keyed = |g: &mut Self| {
            let mut task = g.indexed(size);
            define_lines(&mut task, sizes);
            task.function("fn key(line: u32, k: u32) -> vec2u { return vec2u(index(along(line, k)), 0u); }");
            task
        };
        let for_sorting = keyed(self);
        let sorted: Array = self.sort(&for_sorting, [outer * inner, len], len);
        let mut task = keyed(self);
        task.read("sorted", &sorted);
        let statements = format!(
            "var low = 0u;
            var high = line_length;
            while low < high {{
                let middle = low + (high - low) / 2u;
                if key(line, sorted(line * line_length + middle).x).x < wanted {{ low = middle + 1u; }} else {{ high = middle; }}
            }}
            for (; low < line_length; low++) {{
                let k = sorted(line * line_length + low).x;
                if key(line, k).x != wanted {{ break; }}
                {body}
            }}"
        );
        (task, statements)
    }

    pub(super) fn gather_gradient(&mut self, axis: usize) {
        let ([outer, size, width], dtype) = (around(self.step.writes[0].shape(), axis), self.step.writes[0].ty.dtype);
        let add = number::binary(Binary::Add, dtype, "sum", "dy((slice / size * line_length + k) * width + i % width)");
        let (mut task, sums) =
            self.for_each_match(size, [1, self.step.reads[1].ty.count(), 1], &format!("sum = {add};"));
        self.bind(task.argument("width", width), &["dy"], &["dx"]);
        let body = format!(
            "let slice = i / width; let wanted = slice % size; let line = 0u;
            var sum = {};
            {sums}
            set_dx(i, sum);",
            number::whole(dtype, 0)
        );
        self.tasks.push(task.spread(outer * size * width, &body));
    }

    pub(super) fn scatter_elements(&mut self, axis: usize, reduction: Scatter) {
        let (data, indices) = (&self.step.reads[0], self.step.reads[1].shape());
        let update = "updates(along(line, k))";
        let joined = |kind| number::binary(kind, data.ty.dtype, "value", update);
        let new = match reduction {
            Scatter::Replace => update.into(),
            Scatter::Add => joined(Binary::Add),
            Scatter::Mul => joined(Binary::Mul),
            Scatter::Max => joined(Binary::Max),
            Scatter::Min => joined(Binary::Min),
        };
        let (mut task, applies) =
            self.for_each_match(data.shape()[axis], around(indices, axis), &format!("value = {new};"));
        self.bind(&mut task, &["x", "indices", "updates"], &["y"]);
        // The indices may be smaller than the data along the other axes.
        let mut lines = indices.to_vec();
        lines[axis] = 1;
        let mut line_strides = signed(&strides(&lines));
        line_strides[axis] = 0;
        let shorter = (0..lines.len()).filter(|&other| other != axis && lines[other] < data.shape()[other]);
        let is_covered = String::from_iter(shorter.map(|other| format!(" & (c{other} < {}u)", lines[other])));
        let body = format!(
            "{}var value = x(i);
            if true{is_covered} {{ let line = {}; let wanted = c{axis}; {applies} }}
            set_y(i, value);",
            unravel("i", data.shape(), "c"),
            dot("c", line_strides)
        );
        self.tasks.push(task.spread(data.ty.count(), &body));
    }
}
