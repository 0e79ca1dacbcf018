//! Integers, casts, searches and lookups, of every type. The GPU's tests use these too.

use onnxfit_graph::{
    Binary, Compare, ConvGeometry, Extreme, Op, Optimizer, Reduce, Result, Scatter, Unary, UpdateRule, Value, Window,
    hyper,
};
use onnxfit_tensor::{DType, Tensor, TensorType};

use crate::harness::{Case, check_all as check};

const INTEGERS: [DType; 8] =
    [DType::I64, DType::I32, DType::U64, DType::U8, DType::I8, DType::U32, DType::I16, DType::U16];

/// An input that gets no gradient.
pub fn given(case: &Case, tensor: Tensor) -> Result<Value> {
    case.b.stop_gradient(case.feed(tensor)?)
}

/// Numbers at the edges of each width, and between them.
fn integers(case: &Case, dtype: DType, shape: &[usize]) -> Tensor {
    let number = |_| {
        let size = (1u64 << case.pick(&[0, 1, 2, 3, 5, 6, 7, 8, 15, 16, 24, 25, 31, 32, 33, 45, 62, 63])) as i64;
        size.wrapping_mul(case.pick(&[1, 1, -1, 3])).wrapping_add(case.pick(&[0, -1, 1, 5]))
    };
    Tensor::from_fn(shape, number).cast(dtype)
}

/// With ties, and for floats with NaNs, infinities and both zeros.
fn sortable(case: &Case, shape: &[usize]) -> Tensor {
    let special = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.0];
    let float = |_| if case.int(0..=40) == 0 { case.pick(&special) } else { case.int(0..=400) as f32 / 8.0 - 25.0 };
    if case.coin() { Tensor::from_fn(shape, float) } else { integers(case, case.pick(&INTEGERS[..4]), shape) }
}

/// A shape with one long axis, and that axis.
fn lines(case: &Case) -> (Vec<usize>, usize) {
    let mut shape = Vec::from_iter((0..case.int(1..=3)).map(|_| case.pick(&[1, 2, 5])));
    let axis = case.int(0..=shape.len() - 1);
    shape[axis] = case.pick(&[1, 7, 33, 150, 1100, 9001]);
    (shape, axis)
}

#[test]
fn integer_arithmetic() {
    for dtype in INTEGERS {
        check(1, |case| {
            let b = &case.b;
            let [x, y] = [(); 2].map(|()| integers(case, dtype, &[700]));
            let nonzero =
                |of: &Tensor| Tensor::vector(of.to_vec::<i64>().iter().map(|&n| if n == 0 { 3 } else { n }).collect());
            let [base, divisor, x, y] =
                [nonzero(&x), nonzero(&y), x, y].map(|tensor| given(case, tensor.cast(dtype)).unwrap());
            let unary = Unary::ALL.iter().map(|&kind| (Op::Unary(kind), vec![x]));
            let binary = Binary::ALL.iter().map(|&kind| match kind {
                Binary::Div | Binary::Mod | Binary::Fmod => (Op::Binary(kind), vec![x, divisor]),
                Binary::Pow => (Op::Binary(kind), vec![base, y]),
                _ => (Op::Binary(kind), vec![x, y]),
            });
            let compare = Compare::ALL.iter().map(|&kind| (Op::Compare(kind), vec![x, y]));
            for (op, operands) in unary.chain(binary).chain(compare) {
                // Those that take floats or bools only are refused.
                if let Ok(result) = b.op(op.clone(), &operands) {
                    b.output(&format!("{} of {dtype}", op.name()), result)?;
                }
            }
            let row = b.reshape(b.narrow(y, 0, 0, 7)?, [7, 1])?;
            b.output("broadcast", b.select(b.less(x, row)?, row, b.scalar_like(x, 3.0))?)?;
            case.input(&[1])
        });
    }
}

#[test]
fn casts() {
    check(1, |case| {
        let b = &case.b;
        let special = [
            f32::NAN,
            f32::INFINITY,
            -0.0,
            0.7,
            -0.7,
            255.9,
            -128.5,
            65519.0,
            65520.0,
            3e-6,
            1.0 + 1.0 / 2048.0,
            3e9,
            -1e19,
            1e19,
            1e30,
        ];
        let floats =
            Tensor::from_fn([60], |at| special[at % special.len()] * [1.0, -1.0, 0.37, 1.0039][at / special.len()]);
        let types = DType::ALL.iter().copied().filter(|&dtype| dtype != DType::F64);
        for from in [DType::F32, DType::F16, DType::BF16, DType::I64, DType::I32, DType::U64, DType::I8, DType::Bool] {
            let x = given(case, if from.is_float() { floats.cast(from) } else { integers(case, from, &[60]) })?;
            for to in types.clone().filter(|&to| to != from) {
                // Floats are compared loosely, so their bits are compared too, as far as integers can show them.
                let y = b.cast(x, to)?;
                b.output(&format!("{from} to {to}"), y)?;
                if to.is_float() {
                    let scaled =
                        b.mul_scalar(b.cast(y, DType::F32)?, if from.is_float() { 2f64.powi(30) } else { 0.5 })?;
                    b.output(&format!("{from} to {to}, exactly"), b.cast(scaled, DType::I64)?)?;
                }
            }
        }
        case.input(&[1])
    });
}

/// The other tests allow an error in proportion to a tensor's largest element. This holds each result to its own size.
#[test]
fn functions_are_accurate_at_every_scale() {
    use Unary::*;
    check(1, |case| {
        let (b, count) = (&case.b, 400);
        let spread = |top: f32| {
            let size = |at: usize| (1e-7f32.ln() + (top / 1e-7).ln() * (at / 2) as f32 / (count / 2 - 1) as f32).exp();
            Tensor::from_fn([count], |at| size(at) * [1.0, -1.0][at % 2])
        };
        let small = [Asin, Acos, Atanh, Log1p, Sin, Cos, Tan, Gelu].map(|kind| (kind, 0.99));
        let wide = [Exp, Expm1, Sigmoid, Silu, Softplus].map(|kind| (kind, 30.0));
        let wide = wide.into_iter().chain([(Sinh, 85.0), (Cosh, 85.0)]);
        for (kind, top) in
            small.into_iter().chain(wide).chain([Log, Sqrt, Tanh, Erf, Atan, Asinh].map(|kind| (kind, 1e12)))
        {
            let x = Tensor::vector(
                spread(top)
                    .to_vec::<f32>()
                    .iter()
                    .map(|&x| if matches!(kind, Log | Sqrt) { x.abs() } else { x })
                    .collect(),
            );
            let exact = onnxfit_graph::reference::evaluate(&Op::Unary(kind), &[&x], &[x.ty()]).unwrap().remove(0);
            b.output(kind.name(), b.div(b.unary(kind, given(case, x)?)?, given(case, exact)?)?)?;
        }
        // Rotary embeddings take the sines of large positions.
        b.output("turns", b.unary(Sin, given(case, spread(8000.0))?)?)?;
        b.output("far sines", b.unary(Sin, given(case, spread(1e30))?)?)?;
        b.output("far cosines", b.unary(Cos, given(case, spread(1e10))?)?)?;
        case.input(&[1])
    });
}

#[test]
fn narrow_floats_and_integers_in_layers() {
    check(8, |case| {
        let (b, dtype) = (&case.b, case.pick(&[DType::I32, DType::I64, DType::F16, DType::BF16]));
        let small = |shape: &[usize]| given(case, Tensor::from_fn(shape, |_| case.int(0..=4) as f32 - 2.0).cast(dtype));
        let product = b.add(b.matmul(small(&[2, 5, 19])?, small(&[2, 19, 6])?)?, small(&[6])?)?;
        b.output("product", b.relu(product)?)?;
        let geometry = ConvGeometry { window: Window::new([3, 2]).with_padding(1), groups: 2 };
        let image = b.conv(small(&[2, 4, 5, 7])?, small(&[6, 2, 3, 2])?, geometry)?;
        b.output("pooled", b.max_pool(image, Window::new([2, 2]), false)?.0)?;
        case.input(&[1])
    });
}

#[test]
fn reductions_and_scans_of_any_type() {
    check(24, |case| {
        let (b, (shape, axis)) = (&case.b, lines(case));
        let x = given(case, sortable(case, &shape))?;
        let kind = case.pick(&[Extreme::Max, Extreme::Min]);
        b.output("position", b.op(Op::ArgReduce { kind, axis, last: case.coin() }, &[x])?)?;
        b.output("reduced", b.reduce(case.pick(&[Reduce::Sum, Reduce::Max, Reduce::Min]), x, &[axis])?)?;
        b.output("sums", b.cumsum(x, axis, case.coin(), case.coin())?)?;
        let signs = Tensor::from_fn(&shape[..], |_| case.pick(&[1i64, -1, -1])).cast(b.dtype(x));
        b.output("product", b.reduce(Reduce::Prod, given(case, signs)?, &[axis])?)?;
        case.input(&[1])
    });
}

#[test]
fn top_k() {
    check(20, |case| {
        let (shape, axis) = lines(case);
        let (kind, k) = (case.pick(&[Extreme::Max, Extreme::Min]), case.pick(&[1, 5, 100, 10_000]).min(shape[axis]));
        case.b.output("positions", case.b.op(Op::TopK { kind, axis, k }, &[given(case, sortable(case, &shape))?])?)?;
        case.input(&[1])
    });
}

#[test]
fn gathers_and_scatters_of_elements() {
    check(20, |case| {
        let (b, (mut shape, axis)) = (&case.b, lines(case));
        shape[axis] = shape[axis].min(1100);
        let mut data = Vec::from_iter(shape.iter().map(|size| size + case.pick(&[0, 0, 0, 1])));
        data[axis] = case.pick(&[1, 6, 200]);
        let index = |_| case.int(0..=2 * data[axis] - 1) as i64 - data[axis] as i64;
        let indices = case.feed(Tensor::from_fn(&shape[..], index).cast(case.pick(&[DType::I64, DType::I32])))?;
        let [numbers, updates] = [&data, &shape].map(|shape| given(case, integers(case, DType::I64, shape)).unwrap());
        let how = case.pick(&[Scatter::Replace, Scatter::Add, Scatter::Mul, Scatter::Max, Scatter::Min]);
        b.output("scattered", b.scatter_elements(numbers, indices, updates, axis, how)?)?;
        b.output("picked", b.gather_elements(numbers, indices, axis)?)?;
        b.output("looked up", b.gather(b.cast(numbers, case.pick(&INTEGERS))?, b.narrow(indices, axis, 0, 1)?, axis)?)?;
        let [floats, updates] = [&data, &shape].map(|shape| given(case, case.tensor(shape)).unwrap());
        b.output("replaced", b.scatter_elements(floats, indices, updates, axis, Scatter::Replace)?)?;
        b.gather_elements(case.weight(&data)?, indices, axis)
    });
}

#[test]
fn random_numbers_are_the_stream_of_the_reference() {
    check(3, |case| {
        let (b, [key, first]) = (&case.b, [(); 2].map(|()| given(case, integers(case, DType::I64, &[])).unwrap()));
        let drawn = b.random(TensorType::new(DType::F32, [3001]), key, u64::MAX / case.int(1..=9) as u64, first)?;
        b.output("bits", b.cast(b.mul_scalar(drawn, 2f64.powi(24))?, DType::I32)?)?;
        case.input(&[1])
    });
}

#[test]
fn rows_catch_up() {
    check(3, |case| {
        let rule = case.pick(&[UpdateRule::Momentum { nesterov: true }, UpdateRule::Adam { decoupled: true }]);
        let step = |at: usize| Optimizer::new(rule, 0.1).hyper((at / hyper::COUNT) as u64, DType::F32).to_vec::<f32>();
        let history = Tensor::from_fn([6, hyper::COUNT], |at| {
            if at == 4 * hyper::COUNT + hyper::SKIP { 1.0 } else { step(at)[at % hyper::COUNT] }
        });
        let mut operands = vec![case.tensor(&[7, 5]), Tensor::from_fn([7], |row| row as i32), history];
        operands.extend(rule.state_names().iter().map(|_| Tensor::from_fn([7, 5], |at| 0.5 + at as f32 / 64.0)));
        let operands = Vec::from_iter(operands.into_iter().map(|tensor| given(case, tensor).unwrap()));
        for (at, result) in case.b.apply(Op::CatchUp(rule), &operands)?.into_iter().enumerate() {
            case.b.output(&format!("part {at}"), result)?;
        }
        case.input(&[1])
    });
}
