//! Matrix products, convolutions and their gradients, each as a [`Product`].
//!
//! Packed weights lie by group, tap, input channel and output channel; depthwise ones by tap and channel.

use onnxfit_graph::UpdateRule;
use onnxfit_schedule::{ConvShape, Direction, Epilogue, Layer};

use super::Generator;
use super::product::{Factor, Product};
use super::windows::{Backward, define_forward, pixel_count};
use crate::wgsl::{Task, collapse, dot, signed, unravel};

/// A convolution's channels.
struct Channels {
    groups: usize,
    /// In each group.
    inputs: usize,
    outputs: usize,
    taps: usize,
    is_depthwise: bool,
}

impl Channels {
    fn of(shape: &ConvShape) -> Self {
        let (groups, taps) = (shape.groups, shape.window.kernel.iter().product());
        let [inputs, outputs] = [shape.input[1] / groups, shape.output[1] / groups];
        Self { groups, inputs, outputs, taps, is_depthwise: shape.is_depthwise() }
    }

    /// The position of a packed weight. Its `row` counts the taps' input channels.
    fn weight(&self, group: &str, row: &str, output: &str) -> String {
        match self.is_depthwise {
            true => format!("({row}) * {}u + {group}", self.groups),
            false => format!("(({group}) * {}u + {row}) * {}u + {output}", self.taps * self.inputs, self.outputs),
        }
    }

    /// The position in an image that has so many channels in each group.
    fn element(&self, per_group: usize, pixel: &str, group: &str, channel: &str) -> String {
        format!("(({pixel}) * {}u + {group}) * {per_group}u + {channel}", self.groups)
    }

    /// The address of the input under an output `pixel`, for a `row` of the weights.
    fn patch(&self, pixel: &str, row: &str) -> String {
        let at = self.element(self.inputs, "met.x", "z", &format!("{row} % {}u", self.inputs));
        format!("let met = meet({pixel}, {row} / {}u); let is_inside = met.y != 0u; let at = {at};", self.inputs)
    }
}

fn always(at: String) -> String {
    format!("let is_inside = true; let at = {at};")
}

impl Generator<'_> {
    /// An operand whose elements come in runs of this length.
    fn factor(&self, position: usize, along_terms: bool, run: usize, address: String) -> Factor {
        let array = self.operand(position);
        Factor { in_quads: run.is_multiple_of(4) && array.words.start.is_multiple_of(4), array, along_terms, address }
    }

    /// An operand that is a stack of matrices, with these strides for its rows and its terms.
    fn matrices(&self, position: usize, [rows, depth]: [usize; 2], [row, term]: [usize; 2]) -> Factor {
        let view = &self.step.reads[position];
        let stacked = view.strides.len() - 2;
        let (sizes, strides) = collapse(&view.shape()[..stacked], &[signed(&view.strides[..stacked])]);
        let at = format!("{} + r * {row}u + k * {term}u", dot("z", strides[0].iter().copied()));
        let along_terms = depth > 1 && term == 1 || row != 1 && term < row;
        let (len, own, other) = if along_terms { (depth, term, row) } else { (rows, row, term) };
        let is_aligned = own == 1 && other.is_multiple_of(4) && strides[0].iter().all(|stride| stride % 4 == 0);
        self.factor(position, along_terms, if is_aligned { len } else { 1 }, unravel("z", &sizes, "z") + &always(at))
    }

    pub(super) fn matmul(&mut self, packed: Option<Direction>, epilogue: Epilogue) {
        let last_two = |sizes: &[usize]| [sizes[sizes.len() - 2], sizes[sizes.len() - 1]];
        let (left, right) = (&self.step.reads[0], &self.step.reads[1]);
        let ([rows, depth], [_, columns], [term, column]) =
            (last_two(left.shape()), last_two(right.shape()), last_two(&right.strides));
        let of_right = match packed {
            None => [column, term],
            Some(Direction::Forward) => [1, columns],
            Some(Direction::Backward) => [depth, 1],
        };
        let factors =
            [self.matrices(0, [rows, depth], last_two(&left.strides)), self.matrices(1, [columns, depth], of_right)];
        let store = |g: &Generator, task: &mut Task| {
            g.define_finish(task.argument("result_rows", rows).argument("result_columns", columns), epilogue);
            "finish((z * result_rows + m) * result_columns + n, n, value);".to_owned()
        };
        let batch = left.ty.count() / (rows * depth);
        self.product(Product { batch, rows, columns, depth, factors, base: Task::default(), store: &store });
    }

    pub(super) fn convolution(&mut self, shape: &ConvShape, direction: Direction, epilogue: Epilogue) {
        let (c, mut base) = (Channels::of(shape), Task::default());
        let Channels { groups, inputs, outputs, taps, .. } = c;
        if direction == Direction::Backward {
            return self.input_gradient(shape, epilogue);
        }
        define_forward(&mut base, shape);
        let factors = [
            self.factor(0, true, inputs, c.patch("r", "k")),
            self.factor(1, false, outputs, always(c.weight("z", "k", "r"))),
        ];
        let store = |g: &Generator, task: &mut Task| {
            g.define_finish(task, epilogue);
            format!("finish({}, z * {outputs}u + n, value);", c.element(outputs, "m", "z", "n"))
        };
        let (rows, depth) = (pixel_count(&shape.output), taps * inputs);
        self.product(Product { batch: groups, rows, columns: outputs, depth, factors, base, store: &store });
    }

    /// Each `z` is a phase of the input's pixels, and a group.
    fn input_gradient(&mut self, shape: &ConvShape, epilogue: Epilogue) {
        let (c, walk, mut base) = (Channels::of(shape), Backward::new(shape), Task::default());
        let (Channels { groups, inputs, outputs, .. }, [phases, rows, turns]) = (&c, walk.sizes());
        walk.define(&mut base);
        let (phase, group) = (format!("z / {groups}u"), format!("z % {groups}u"));
        let (turn, output) = (format!("k / {outputs}u"), format!("k % {outputs}u"));
        let address =
            |call: String, at: String| format!("let met = {call}; let is_inside = met.y != 0u; let at = {at};");
        let of_dy = address(format!("meet({phase}, r, {turn})"), c.element(*outputs, "met.x", &group, &output));
        let weight = c.weight(&group, &format!("met.x * {inputs}u + r"), &output);
        let of_weights = address(format!("tap_of({phase}, {turn})"), weight);
        let factors = [self.factor(0, true, *outputs, of_dy), self.factor(1, true, *outputs, of_weights)];
        let store = |g: &Generator, task: &mut Task| {
            g.define_finish(task, epilogue);
            let at = c.element(*inputs, "pixel.x", &group, "n");
            format!(
                "let pixel = pixel_of({phase}, m); if pixel.y != 0u {{ finish({at}, {group} * {inputs}u + n, value); }}"
            )
        };
        let (batch, depth) = (phases * groups, turns * outputs);
        self.product(Product { batch, rows, columns: *inputs, depth, factors, base, store: &store });
    }

    pub(super) fn weight_gradient(&mut self, layer: &Layer, update: Option<UpdateRule>) {
        let mut base = Task::default();
        let ([batch, rows, columns, depth], factors, at) = match layer {
            Layer::Dense => {
                let (x, outputs) = (&self.step.reads[0], self.step.reads[1].shape()[1]);
                let (samples, inputs) = (x.shape()[0], x.shape()[1]);
                let factors = [
                    self.matrices(0, [inputs, samples], [x.strides[1], x.strides[0]]),
                    self.matrices(1, [outputs, samples], [1, outputs]),
                ];
                ([1, inputs, outputs, samples], factors, format!("m * {outputs}u + n"))
            }
            Layer::Conv(shape) => {
                define_forward(&mut base, shape);
                let c = Channels::of(shape);
                let of_dy = always(c.element(c.outputs, "k", "z", "r"));
                let factors =
                    [self.factor(0, false, c.inputs, c.patch("k", "r")), self.factor(1, false, c.outputs, of_dy)];
                ([c.groups, c.taps * c.inputs, c.outputs, pixel_count(&shape.output)], factors, c.weight("z", "m", "n"))
            }
        };
        let store = |g: &Generator, task: &mut Task| {
            match update {
                Some(rule) => g.define_update(task, rule, 2),
                None => g.bind(task, &[], &["gradient"]),
            }
            format!("{}({at}, value);", if update.is_some() { "update" } else { "set_gradient" })
        };
        self.product(Product { batch, rows, columns, depth, factors, base, store: &store });
    }
}
