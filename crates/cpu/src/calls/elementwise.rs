//! Chains of elementwise functions.

use onnxfit_graph::{Binary, Compare, Op, Unary};
use onnxfit_kernels::{self as kernels, Activation, Function, Operand, Source, Target};
use onnxfit_schedule::{Chain, Instruction, Step};
use onnxfit_tensor::DType;

use super::{Planned, infallible};

pub(super) fn chain(Chain { shape, strides, instructions, kept }: &Chain, step: &Step) -> Planned {
    let instruction = |Instruction { op, arguments }: &Instruction| kernels::Instruction {
        function: function_of(op).expect("the target supports what is in a chain"),
        arguments: [0, 1, 2].map(|at| arguments[at.min(arguments.len() - 1)]),
    };
    let operands = strides.iter().map(|strides| Operand::new(shape, strides)).collect();
    let chain =
        kernels::Chain::new(shape.iter().product(), operands, instructions.iter().map(instruction).collect(), kept);
    let [reads_bool, writes_bool] =
        [&step.reads, &step.writes].map(|views| Vec::from_iter(views.iter().map(|view| view.ty.dtype == DType::Bool)));
    infallible(0, move |cpu, frame| {
        chain.run(
            cpu,
            |at| if reads_bool[at] { Source::Bools(frame.read(at)) } else { Source::Floats(frame.read(at)) },
            |at| if writes_bool[at] { Target::Bools(frame.write(at)) } else { Target::Floats(frame.write(at)) },
        );
    })
}

pub(crate) fn activation_of(kind: Unary) -> Option<Activation> {
    match kind {
        Unary::Relu => Some(Activation::Relu),
        Unary::Relu6 => Some(Activation::Relu6),
        Unary::HardSwish => Some(Activation::HardSwish),
        Unary::Silu => Some(Activation::Silu),
        Unary::Gelu => Some(Activation::Gelu),
        _ => None,
    }
}

pub(crate) fn function_of(op: &Op) -> Option<Function> {
    macro_rules! same_names {
        ($kind:expr, $family:ident: $($name:ident)*; $($rest:tt)*) => {
            match $kind { $($family::$name => Function::$name,)* $($rest)* }
        };
    }
    Some(match op {
        Op::Unary(kind) => same_names!(kind,
            Unary: Neg Abs Sign Exp Log Sqrt Reciprocal Tanh Sigmoid Erf Softplus Floor Ceil Round Sin Cos IsNan
                IsFinite;
            Unary::Not => Function::IsZero,
            _ => Function::Activate(activation_of(*kind)?),
        ),
        Op::Binary(kind) => same_names!(kind,
            Binary: Add Sub Mul Div Pow Max Min;
            Binary::And => Function::Min,
            Binary::Or => Function::Max,
            Binary::Xor => Function::NotEqual,
            _ => Function::Backpropagate(activation_of(kind.activation()?)?),
        ),
        Op::Compare(kind) => same_names!(kind, Compare: Equal NotEqual Less LessOrEqual Greater GreaterOrEqual;),
        Op::Where => Function::Select,
        Op::Cast(DType::Bool) => Function::IsNonZero,
        Op::Cast(_) => Function::Identity,
        _ => return None,
    })
}
