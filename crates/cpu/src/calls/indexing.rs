//! Lookups, searches, and arithmetic on integers.

use onnxfit_graph::{Binary, Compare, Extreme, Op, Problem, Scatter, Unary};
use onnxfit_kernels::{Cpu, Elements, Gather, IntegerFunction, IntegerMap, Operand, OutOfRange, Ranking};
use onnxfit_schedule::{Step, View};
use onnxfit_tensor::{DType, TensorType};

use super::{Planned, checking, infallible};
use crate::frame::Frame;

/// Whether there is a kernel here for the operation.
pub(crate) fn has_kernel(op: &Op, inputs: &[TensorType], outputs: &[TensorType]) -> bool {
    let is_float = |ty: &TensorType| ty.dtype == DType::F32;
    let is_aligned =
        |axis: usize| (0..inputs[0].shape.len()).all(|at| at == axis || inputs[0].shape[at] == inputs[1].shape[at]);
    match *op {
        Op::Gather { .. } => inputs[1].dtype == DType::I64,
        Op::GatherGrad { .. } => inputs[1].dtype == DType::I64 && is_float(&inputs[0]),
        Op::GatherElements { axis } => inputs[1].dtype == DType::I64 && is_aligned(axis),
        Op::ScatterElements { axis, reduction: Scatter::Replace | Scatter::Add } => {
            inputs[1].dtype == DType::I64 && is_float(&inputs[0]) && is_aligned(axis)
        }
        Op::TopK { .. } | Op::ArgReduce { .. } => is_float(&inputs[0]),
        // A float is converted by way of 64 bits, so it would not saturate at 32.
        Op::Cast(DType::I64) if is_float(&inputs[0]) => true,
        _ => {
            let are_whole = inputs.iter().all(|ty| !ty.dtype.is_float());
            let has_integers = inputs.iter().chain(outputs).any(|ty| ty.dtype.is_integer());
            let are_known = inputs.iter().chain(outputs).all(|ty| elements_of(ty.dtype).is_some());
            function_of(op).is_some() && are_whole && has_integers && are_known
        }
    }
}

pub(super) fn plan(op: &Op, step: &Step) -> Planned {
    let around = |view: &View, axis: usize| {
        let shape = view.shape();
        [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()]
    };
    let gather = |table: &View, axis| {
        let [outer, size, inner] = around(table, axis);
        Gather { outer, size, inner }
    };
    let ranking = |kind, axis| {
        let [outer, len, inner] = around(&step.reads[0], axis);
        Ranking { outer, len, inner, is_descending: kind == Extreme::Max }
    };
    let (bad_index, bytes) =
        (|OutOfRange { index, size }| Problem::Index { index, size }, step.reads[0].ty.dtype.size());
    match *op {
        Op::Gather { axis } => {
            let kernel = gather(&step.reads[0], axis);
            checking(bad_index, move |cpu, f| kernel.slices(cpu, bytes, f.read(0), f.read(1), f.write(0)))
        }
        Op::GatherGrad { axis, .. } => {
            let kernel = gather(&step.writes[0], axis);
            checking(bad_index, move |cpu, f| kernel.gradient(cpu, f.read(0), f.read(1), f.write(0)))
        }
        Op::GatherElements { axis } => {
            let kernel = gather(&step.reads[0], axis);
            checking(bad_index, move |cpu, f| kernel.elements(cpu, bytes, f.read(0), f.read(1), f.write(0)))
        }
        Op::ScatterElements { axis, reduction } => {
            let (kernel, adds) = (gather(&step.reads[0], axis), reduction == Scatter::Add);
            checking(bad_index, move |cpu, f| kernel.scatter(cpu, [f.read(0), f.read(2)], f.read(1), adds, f.write(0)))
        }
        Op::TopK { kind, axis, k } => {
            let kernel = ranking(kind, axis);
            infallible(0, move |cpu, f| kernel.top_k(cpu, f.read(0), k, f.write(0)))
        }
        Op::ArgReduce { kind, axis, last } => {
            let kernel = ranking(kind, axis);
            infallible(0, move |cpu, f| kernel.extreme(cpu, f.read(0), last, f.write(0)))
        }
        _ => integer_map(op, step),
    }
}

fn integer_map(op: &Op, step: &Step) -> Planned {
    const KNOWN: &str = "the target supports it";
    let (result, count) = (&step.writes[0], step.reads.len());
    let operand = |view: &View| {
        let own = view.shape().iter().zip(&view.strides).map(|(&len, &stride)| if len == 1 { 0 } else { stride });
        let strides = Vec::from_iter(std::iter::repeat_n(0, result.shape().len() - view.shape().len()).chain(own));
        (Operand::new(result.shape(), &strides), elements_of(view.ty.dtype).expect(KNOWN))
    };
    let kernel = IntegerMap {
        function: function_of(op).expect(KNOWN),
        operands: step.reads.iter().map(operand).collect(),
        result: elements_of(result.ty.dtype).expect(KNOWN),
    };
    let call = move |cpu: &mut Cpu, frame: &Frame| {
        let sources = [0, 1, 2].map(|at: usize| frame.read(at.min(count - 1)));
        kernel.run(cpu, sources, frame.write(0)).map_err(|_| Problem::DivisionByZero)
    };
    Planned(Box::new(call), 0)
}

fn elements_of(dtype: DType) -> Option<Elements> {
    match dtype {
        DType::Bool => Some(Elements::Bool),
        DType::I32 => Some(Elements::I32),
        DType::I64 => Some(Elements::I64),
        DType::F32 => Some(Elements::F32),
        _ => None,
    }
}

fn function_of(op: &Op) -> Option<IntegerFunction> {
    macro_rules! same_names {
        ($($family:ident: $($name:ident)*;)*) => {
            match op {
                $($(Op::$family($family::$name) => Some(IntegerFunction::$name),)*)*
                Op::Cast(_) => Some(IntegerFunction::Identity),
                Op::Where => Some(IntegerFunction::Select),
                _ => None,
            }
        };
    }
    same_names! {
        Unary: Neg Abs Relu;
        Binary: Add Sub Mul Div Mod Max Min;
        Compare: Equal NotEqual Less LessOrEqual Greater GreaterOrEqual;
    }
}
