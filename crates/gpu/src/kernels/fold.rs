//! Folding each of many lines of terms into one value, in a fixed tree.
//!
//! Some lanes of a workgroup share a line. If there are too few lines to fill a GPU, each is cut into parts, and a
//! second task folds the parts' results.

use onnxfit_graph::Binary;
use onnxfit_tensor::DType;

use super::Generator;
use crate::tiles::FULL_GRID;
use crate::wgsl::{THREADS, Task, number};

/// So many lines keep a GPU busy with one thread each.
const MANY_LINES: usize = 1 << 15;
/// A part is not worth fewer terms for each lane.
const LEAST_TERMS: usize = 32;

/// A value of up to three words, and how two of them join.
#[derive(Clone)]
pub(super) struct Accumulator {
    /// `f32` or `u32`, and how many.
    pub element: (&'static str, usize),
    pub identity: String,
    /// An expression of `a` and `b`.
    pub join: String,
}

impl Accumulator {
    pub fn of(kind: Binary, dtype: DType) -> Self {
        let [lowest, highest] = number::limits(dtype);
        let identity = match kind {
            Binary::Max => lowest,
            Binary::Min => highest,
            _ => number::whole(dtype, u32::from(kind == Binary::Mul)),
        };
        let element = if dtype.is_float() { ("f32", 1) } else { ("u32", 2) };
        Self { element, identity, join: number::binary(kind, dtype, "a", "b") }
    }

    /// Two sums.
    pub fn pair() -> Self {
        Self { element: ("f32", 2), identity: "vec2f()".into(), join: "add_pairs(a, b)".into() }
    }

    /// The count, the mean and the sum of squared deviations, by Welford's method. A term is `vec3f(1, x, 0)`.
    pub fn moments() -> Self {
        Self { element: ("f32", 3), identity: "vec3f()".into(), join: "join_moments(a, b)".into() }
    }

    fn ty(&self) -> String {
        let (scalar, count) = self.element;
        if count == 1 { scalar.into() } else { format!("vec{count}<{scalar}>") }
    }

    /// The value whose words `word` gives.
    pub fn load(&self, word: impl Fn(usize) -> String) -> String {
        let (scalar, count) = self.element;
        let parts = Vec::from_iter((0..count).map(|at| format!("bitcast<{scalar}>({})", word(at))));
        format!("{}({})", self.ty(), parts.join(", "))
    }

    /// Statements that `put` each word of a variable.
    pub fn store(&self, value: &str, put: impl Fn(usize, String) -> String) -> String {
        let part = |at: usize| if self.element.1 == 1 { value.into() } else { format!("{value}[{at}]") };
        (0..self.element.1).map(|at| put(at, format!("bitcast<u32>({})", part(at)))).collect()
    }
}

/// How lines are shared out. Its statements see `line`, `lane` and `part`, and the counts `lines`, `terms` and `lanes`.
#[derive(Clone, Copy)]
pub(super) struct Fold {
    lines: usize,
    len: usize,
    /// Whether neighbours in memory are terms of one line, rather than the same term of neighbouring lines.
    is_contiguous: bool,
    lanes: usize,
    parts: usize,
}

impl Fold {
    /// With each line in one workgroup.
    pub fn new(lines: usize, len: usize, is_contiguous: bool) -> Self {
        let lanes = match len {
            ..=16 => 1,
            _ if !is_contiguous && lines >= MANY_LINES => 1,
            _ if !is_contiguous => THREADS / lines.next_power_of_two().min(32),
            17..=128 => 8,
            129..=2048 => 32,
            _ => THREADS,
        };
        Self { lines, len, is_contiguous, lanes, parts: 1 }
    }

    fn blocks(&self) -> usize {
        self.lines.div_ceil(THREADS / self.lanes)
    }

    /// Runs `body` for each of this lane's terms `k`.
    pub fn each(&self, body: &str) -> String {
        format!("for (var k = begin + lane; k < end; k += lanes) {{ {body} }}\n")
    }

    /// Gives every lane the fold of `term`, an expression of `line` and `k`, as the variable `name`.
    pub fn total(&self, task: &mut Task, name: &str, accumulator: &Accumulator, term: &str) -> String {
        self.total_of(task, name, accumulator, |body| self.each(body), term)
    }

    fn total_of(
        &self,
        task: &mut Task,
        name: &str,
        accumulator: &Accumulator,
        each: impl Fn(&str) -> String,
        term: &str,
    ) -> String {
        let (ty, Accumulator { identity, join, .. }) = (accumulator.ty(), accumulator);
        task.function(format!("fn {name}_with(a: {ty}, b: {ty}) -> {ty} {{ return {join}; }}"));
        let own = format!("var {name} = {identity};\n{}", each(&format!("{name} = {name}_with({name}, {term});")));
        if self.lanes == 1 {
            return own;
        }
        let load = |thread: &str| accumulator.load(|word| format!("scratch[{thread} + {}u]", word * THREADS));
        let store = accumulator.store(name, |word, bits| format!("scratch[t + {}u] = {bits};", word * THREADS));
        format!(
            "{own}{store}
            workgroupBarrier();
            for (var gap = lanes / 2u; gap > 0u; gap /= 2u) {{
                if lane < gap {{ {name} = {name}_with({name}, {}); {store} }}
                workgroupBarrier();
            }}
            {name} = {};
            workgroupBarrier();\n",
            load("t + gap * lane_stride"),
            load("t - lane * lane_stride"),
        )
    }

    /// The task that runs `body`. A thread with no line has no terms, and no first lane.
    pub fn task(&self, mut task: Task, body: &str) -> Task {
        let slots = THREADS / self.lanes;
        let [lane_stride, slot_stride] = if self.is_contiguous { [1, self.lanes] } else { [slots, 1] };
        task.argument("lanes", self.lanes).argument("lane_stride", lane_stride);
        task.argument("slots", slots).argument("slot_stride", slot_stride);
        task.argument("lines", self.lines).argument("terms", self.len);
        task.argument("blocks", self.blocks()).argument("chunk", self.len.div_ceil(self.parts));
        let body = format!(
            "let lane = t / lane_stride % lanes;
            let part = group / blocks;
            let own_line = group % blocks * slots + t / slot_stride % slots;
            let line = min(own_line, lines - 1u);
            let is_first_lane = (lane == 0u) & (own_line < lines);
            let begin = part * chunk;
            let end = select(0u, min(terms, begin + chunk), own_line < lines);
            {body}"
        );
        Task { body, groups: self.blocks() * self.parts, ..task }
    }
}

/// What is done with each line's `total`. Each gives statements, and binds what those need.
pub(super) enum Finish<'a> {
    /// By one thread.
    Once(&'a dyn Fn(&Generator, &mut Task) -> String),
    /// By all the lanes of all the parts, which may go over their terms again.
    Everywhere(&'a dyn Fn(&Generator, &mut Task, &Fold) -> String),
}

impl Generator<'_> {
    /// Folds a `term`, whose operands `task` has, in as many parts as it takes to fill a GPU.
    pub(super) fn fold(&mut self, fold: Fold, accumulator: &Accumulator, mut task: Task, term: &str, finish: Finish) {
        // Where every part reads every part's result, there must be fewer.
        let most = if let Finish::Everywhere(_) = finish { (fold.len / 2).isqrt() } else { usize::MAX };
        let parts = (2 * FULL_GRID / fold.blocks()).min(fold.len / (fold.lanes * LEAST_TERMS)).min(most).max(1);
        let mut fold = Fold { parts, ..fold };
        let mut total = fold.total(&mut task, "total", accumulator, term);
        if parts > 1 {
            let partials = self.temporary(accumulator.element.1 * parts * fold.lines, DType::U32);
            let place = |word: usize, part: &str| format!("({word}u * part_count + {part}) * lines + line");
            let put = |word, bits| format!("set_partial({}, vec2u({bits}, 0u));", place(word, "part"));
            task.write("partial", &partials).argument("part_count", parts);
            self.tasks
                .push(fold.task(task, &format!("{total} if is_first_lane {{ {} }}", accumulator.store("total", put))));

            if let Finish::Once(_) = finish {
                fold = Fold::new(fold.lines, parts, false);
            }
            task = Task::default();
            task.read("partial", &partials).argument("part_count", parts);
            let each = |body: &str| format!("for (var k = lane; k < part_count; k += lanes) {{ {body} }}\n");
            let partial = accumulator.load(|word| format!("partial({}).x", place(word, "k")));
            total = fold.total_of(&mut task, "total", accumulator, each, &partial);
        }
        let finish = match finish {
            Finish::Once(finish) => format!("if is_first_lane {{ {} }}", finish(self, &mut task)),
            Finish::Everywhere(finish) => finish(self, &mut task, &fold),
        };
        self.tasks.push(fold.task(task, &(total + &finish)));
    }
}
