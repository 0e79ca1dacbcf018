//! Kernels that make each element by itself: copies, chains, epilogues and random numbers.

use onnxfit_graph::{Binary, Op};
use onnxfit_schedule::{Chain, Epilogue, StridedCopy};
use onnxfit_tensor::DType;

use super::Generator;
use crate::wgsl::{Array, Failure, Task, collapse, dot, number, signed, unravel};

/// Sets each word of an array.
pub(crate) fn fill(array: &Array, word: u32) -> Task {
    let mut task = Task::default();
    task.write("y", &Array { dtype: DType::U32, ..array.clone() }).argument("filling", word as usize);
    task.stream(array.words.len(), "set_y(i, vec2u(filling, 0u));")
}

impl Generator<'_> {
    pub(super) fn copy(&mut self, StridedCopy { shape, from, to }: &StridedCopy) {
        // Neighbouring threads write neighbouring elements.
        let mut order = Vec::from_iter(0..shape.len());
        order.sort_by_key(|&axis| std::cmp::Reverse(to.strides[axis].unsigned_abs()));
        let strides = [from, to].map(|span| Vec::from_iter(order.iter().map(|&axis| span.strides[axis])));
        let (sizes, strides) = collapse(&Vec::from_iter(order.iter().map(|&axis| shape[axis])), &strides);
        let [source, target] = [0, 1].map(|side| dot("c", strides[side].iter().copied()));
        let mut task = Task::default();
        task.read("x", &self.operand(0).bits()).write("y", &self.written(0).bits());
        task.argument("x_first", from.offset).argument("y_first", to.offset);
        let body = format!("{} set_y(y_first + {target}, x(x_first + {source}));", unravel("i", &sizes, "c"));
        self.tasks.push(task.stream(shape.iter().product(), &body));
    }

    pub(super) fn chain(&mut self, chain: &Chain) {
        let (sizes, strides) = collapse(&chain.shape, &Vec::from_iter(chain.strides.iter().map(|own| signed(own))));
        let dense = signed(&onnxfit_tensor::shape::strides(&sizes));
        let (mut task, mut body, mut values) = (Task::default(), unravel("i", &sizes, "c"), Vec::new());
        for (at, strides) in strides.into_iter().enumerate() {
            task.read(&format!("x{at}"), &self.operand(at));
            let place = if strides == dense { "i".into() } else { dot("c", strides) };
            body += &format!("let v{at} = x{at}({place});\n");
            values.push((format!("v{at}"), self.step.reads[at].ty.dtype));
        }
        for instruction in &chain.instructions {
            let operands = Vec::from_iter(instruction.arguments.iter().map(|&at| &values[at]));
            if let (Op::Binary(kind), [(a, dtype), (b, _)]) = (&instruction.op, &operands[..])
                && let Some(divides_by_zero) = number::divides_by_zero(*kind, *dtype, a, b)
            {
                task.failure = Some(Failure::DivisionByZero);
                body += &format!("if {divides_by_zero} {{ fail(vec2u()); }}\n");
            }
            let (name, (result, dtype)) = (format!("v{}", values.len()), number::apply(&instruction.op, &operands));
            body += &format!("let {name} = {result};\n");
            values.push((name, dtype));
        }
        for (at, kept) in chain.kept.iter().enumerate() {
            task.write(&format!("y{at}"), &self.written(at));
            body += &format!("set_y{at}(i, v{});\n", chain.strides.len() + kept);
        }
        self.tasks.push(task.stream(chain.shape.iter().product(), &body));
    }

    /// Defines `finish(i, column, value)`, which applies the epilogue and stores the step's first result.
    pub(super) fn define_finish(&self, task: &mut Task, epilogue: Epilogue) {
        let dtype = self.step.writes[0].ty.dtype;
        let mut combined = |value: String, operand: Option<usize>, kind: Binary, [name, at]: [&str; 2]| {
            let Some(position) = operand else { return value };
            task.read(name, &self.operand(position));
            number::binary(kind, dtype, &value, &format!("{name}({at})"))
        };
        // A sum of integers wraps before an activation looks at its sign.
        let mut value = combined("value".into(), epilogue.scale, Binary::Mul, ["column_scale", "column"]);
        value = combined(value, epilogue.bias, Binary::Add, ["column_bias", "column"]);
        value = number::stored(dtype, &combined(value, epilogue.addend, Binary::Add, ["addend", "i"]));
        value = epilogue.activation.into_iter().fold(value, |value, kind| number::unary(kind, dtype, &value));
        value = combined(value, epilogue.gate, Binary::ReluGrad, ["gate", "i"]);
        let ty = number::type_of(dtype);
        task.write("result", &self.written(0));
        task.function(format!("fn finish(i: u32, column: u32, value: {ty}) {{ set_result(i, {value}); }}"));
    }

    /// The stream of [`RandomStream`](onnxfit_graph::RandomStream).
    pub(super) fn random(&mut self, salt: u64) {
        let mut task = self.task(&["key", "first"], &["y"]);
        task.argument("salt_low", salt as u32 as usize).argument("salt_high", (salt >> 32) as usize);
        let body = "let seed = split_mix(split_mix(key(0u), vec2u()), vec2u(salt_low, salt_high));
            set_y(i, f32(split_mix(seed, long_add(first(0u), vec2u(i, 0u))).y >> 8u) * 0x1p-24f);";
        self.tasks.push(task.stream(self.step.writes[0].ty.count(), body));
    }
}
