//! A task: the work of one grid of workgroups, before it is known where its tensors lie.

use std::ops::Range;

use onnxfit_graph::Problem;
use onnxfit_schedule::{BufferId, View};
use onnxfit_tensor::DType;

use crate::words::words_in;

/// The threads in a workgroup, unless a tile says otherwise. Every adapter allows so many.
pub(crate) const THREADS: usize = 256;
/// The elements that a thread takes where each is little work.
const STREAMED: usize = 4;

/// Elements of one type, in some of a buffer's 32-bit words.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Array {
    /// `None` is the step's workspace.
    pub buffer: Option<BufferId>,
    pub words: Range<usize>,
    pub dtype: DType,
}

impl Array {
    /// From the view's first element to its last.
    pub fn of(view: &View) -> Self {
        let (bytes, dtype) = (view.bytes(), view.ty.dtype);
        let word = |byte: usize| byte / dtype.size() * words_in(dtype);
        Self { buffer: Some(view.buffer), words: word(bytes.start)..word(bytes.end), dtype }
    }

    /// As unsigned integers, for moving elements of any type.
    pub fn bits(&self) -> Self {
        Self { dtype: if words_in(self.dtype) == 2 { DType::U64 } else { DType::U32 }, ..self.clone() }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Operand {
    pub name: String,
    pub array: Array,
    pub is_written: bool,
    /// Whether it is read four floats at a time.
    pub in_quads: bool,
}

/// What the data may do wrong in a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Failure {
    Index { size: usize },
    Label { classes: usize },
    DivisionByZero,
}

impl Failure {
    /// `value` is what the task passed to `fail`.
    pub fn problem(self, value: i64) -> Problem {
        match self {
            Self::Index { size } => Problem::Index { index: value, size },
            Self::Label { classes } => Problem::Label { label: value, classes },
            Self::DivisionByZero => Problem::DivisionByZero,
        }
    }
}

/// Its names are its own: they are made unique when several tasks share a shader.
#[derive(Clone, Debug, Default)]
pub(crate) struct Task {
    pub operands: Vec<Operand>,
    pub arguments: Vec<(String, u32)>,
    pub functions: Vec<String>,
    /// Statements that see the workgroup's number as `group`, and the thread's as `t`.
    pub body: String,
    pub groups: usize,
    /// For a tiled product: its threads, and the length of the workgroup's `tile`, an array of `vec4f`.
    pub tile: Option<(usize, usize)>,
    /// With one, the task may call `fail(value)`.
    pub failure: Option<Failure>,
}

impl Task {
    /// A measure of how long it takes to compile.
    pub fn text_bytes(&self) -> usize {
        self.functions.iter().chain([&self.body]).flat_map(|text| text.lines()).map(|line| line.trim().len()).sum()
    }

    fn bind(&mut self, name: &str, array: &Array, is_written: bool, in_quads: bool) -> &mut Self {
        if self.operands.iter().all(|operand| operand.name != name) {
            self.operands.push(Operand { name: name.into(), array: array.clone(), is_written, in_quads });
        }
        self
    }

    /// Defines `name(i)`, which gives an element as a [number](super::number).
    pub fn read(&mut self, name: &str, array: &Array) -> &mut Self {
        self.bind(name, array, false, false)
    }

    /// Defines `name(i)` as the four floats from `i` on. `i` and the array's start must be multiples of 4.
    pub fn read_quads(&mut self, name: &str, array: &Array) -> &mut Self {
        self.bind(name, array, false, true)
    }

    /// Defines `name(i)` and `set_name(i, value)`.
    pub fn write(&mut self, name: &str, array: &Array) -> &mut Self {
        self.bind(name, array, true, false)
    }

    /// Defines `name` as a `u32` that is no part of the shader's text. So steps that differ in it share a pipeline.
    pub fn argument(&mut self, name: &str, value: usize) -> &mut Self {
        if self.arguments.iter().all(|(own, _)| own != name) {
            self.arguments.push((name.into(), value as u32));
        }
        self
    }

    /// Defines `name()` as a float, in the same way.
    pub fn float(&mut self, name: &str, value: f64) -> &mut Self {
        self.argument(&format!("{name}_bits"), (value as f32).to_bits() as usize);
        self.function(format!("fn {name}() -> f32 {{ return bitcast<f32>({name}_bits); }}"))
    }

    pub fn function(&mut self, text: impl Into<String>) -> &mut Self {
        self.functions.push(text.into());
        self
    }

    /// Runs `body` for each `i` below `count`, a few to a thread.
    pub fn stream(self, count: usize, body: &str) -> Self {
        self.each(count, STREAMED, body)
    }

    /// Runs `body` for each `i` below `count`, on a thread of its own.
    pub fn spread(self, count: usize, body: &str) -> Self {
        self.each(count, 1, body)
    }

    fn each(mut self, count: usize, per_thread: usize, body: &str) -> Self {
        let per_group = THREADS * per_thread;
        self.argument("element_count", count).function(format!("fn element(i: u32) {{\n{body}\n}}"));
        let body = format!(
            "let end = min(element_count, (group + 1u) * {per_group}u);
            for (var i = group * {per_group}u + t; i < end; i += {THREADS}u) {{ element(i); }}"
        );
        Self { body, groups: count.div_ceil(per_group), ..self }
    }
}
