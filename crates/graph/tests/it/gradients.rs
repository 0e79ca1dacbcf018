//! Every gradient rule against central differences in `f64`.

use std::collections::BTreeSet;

use onnxfit_graph::reference::{self, Tensors};
use onnxfit_graph::*;
use onnxfit_tensor::{DType, Tensor};

const STEP: f64 = 1e-6;

/// Random values in `(low, high)`.
pub fn random(shape: &[usize], salt: usize, [low, high]: [f64; 2]) -> Tensor {
    let stream = RandomStream::new(1, salt as u64);
    Tensor::from_fn(shape, |index| low + (high - low) * f64::from(stream.uniform(index as u64)))
}

/// Checks gradients, and remembers the primitives that they passed through.
#[derive(Default)]
struct Checker {
    seen: BTreeSet<&'static str>,
}

impl Checker {
    fn check(&mut self, shapes: &[&[usize]], build: impl Fn(&Builder, &[Value]) -> Result<Value>) {
        self.check_at(shapes.iter().enumerate().map(|(salt, shape)| random(shape, salt, [-2.0, 2.0])).collect(), build);
    }

    fn check_at(&mut self, points: Vec<Tensor>, build: impl Fn(&Builder, &[Value]) -> Result<Value>) {
        let b = Builder::new();
        let feed: Tensors = points.iter().enumerate().map(|(index, x)| (index.to_string(), x.clone())).collect();
        let inputs: Vec<_> =
            points.iter().enumerate().map(|(at, x)| b.input(&at.to_string(), x.ty()).unwrap()).collect();
        let y = build(&b, &inputs).unwrap();
        // Unequal weights, or a rule that mixed up the output's elements would pass.
        let loss = b.sum_all(b.mul(y, b.constant(random(&b.shape(y), 99, [-1.0, 1.0]))).unwrap()).unwrap();
        b.output("loss", loss).unwrap();
        let forward = b.clone().finish();
        for (index, gradient) in gradients(&b, loss, &inputs).unwrap().into_iter().enumerate() {
            b.output(&index.to_string(), gradient.unwrap_or(b.full_like(inputs[index], 0.0).unwrap())).unwrap();
        }
        b.with_graph(|graph| self.seen.extend(graph.nodes().iter().map(|node| node.op.name())));
        let analytic = reference::run(&b.finish(), &feed, &Tensors::new()).unwrap().outputs;
        for (name, point) in &feed {
            assert_eq!(analytic[name].ty(), point.ty());
            for (element, ours) in analytic[name].to_vec::<f64>().into_iter().enumerate() {
                let loss_at = |shift: f64| {
                    let mut feed = feed.clone();
                    feed.get_mut(name).unwrap().values_mut::<f64>().unwrap()[element] += shift;
                    reference::run(&forward, &feed, &Tensors::new()).unwrap().outputs["loss"].to_vec::<f64>()[0]
                };
                let numeric = (loss_at(STEP) - loss_at(-STEP)) / (2.0 * STEP);
                let agrees = (ours - numeric).abs() < 1e-6 * numeric.abs().max(1.0);
                assert!(agrees, "input {name}[{element}]: {ours}, but differences give {numeric}\n{forward}");
            }
        }
    }
}

fn elementwise(c: &mut Checker) {
    for &kind in Unary::ALL {
        let range = match kind {
            Unary::Not | Unary::BitNot | Unary::IsNan | Unary::IsInf | Unary::IsFinite => continue,
            Unary::Log | Unary::Sqrt | Unary::Log1p | Unary::Reciprocal => [0.2, 3.0],
            Unary::Asin | Unary::Acos | Unary::Atanh | Unary::Tan => [-0.9, 0.9],
            Unary::Acosh => [1.2, 3.0],
            _ => [-3.0, 3.0],
        };
        c.check_at(vec![random(&[3, 4], 0, range)], |b, x| b.unary(kind, x[0]));
    }
    for &kind in Binary::ALL {
        use Binary::*;
        let base = match kind {
            And | Or | Xor | BitAnd | BitOr | BitXor | ShiftLeft | ShiftRight => continue,
            Pow => [0.3, 2.0],
            _ => [-2.0, 2.0],
        };
        for (left, right) in [(&[2, 3][..], &[2, 3][..]), (&[2, 1, 3], &[4, 1]), (&[], &[5])] {
            c.check_at(vec![random(left, 0, base), random(right, 1, [-2.0, 2.0])], |b, x| b.binary(kind, x[0], x[1]));
        }
    }
    c.check(&[&[4]], |b, x| b.pow(x[0], b.scalar_like(x[0], 3.0)));
    // Spelled-out activations take a shortcut, which what only looks like them must not.
    for (slope, shift) in [(1.0, 0.0), (1.7, 0.0), (0.5f64.sqrt(), 1.0), (0.7, 1.0), (1.0 / 6.0, 0.5), (0.2, 0.5)] {
        c.check_at(vec![random(&[40], 0, [-4.0, 4.0])], |b, x| {
            let (x, argument) = (x[0], b.mul_scalar(x[0], slope)?);
            let gate = match shift {
                0.0 => b.sigmoid(argument)?,
                1.0 => b.mul_scalar(b.add_scalar(b.erf(argument)?, shift)?, 0.5)?,
                _ => b.min(b.relu(b.add_scalar(argument, shift)?)?, b.scalar_like(x, 1.0))?,
            };
            b.add(b.mul(x, gate)?, gate)
        });
    }
    c.check(&[&[3, 1], &[4], &[3, 4]], |b, x| b.select(b.less(x[2], x[1])?, x[0], x[1]));
    c.check(&[&[3]], |b, x| b.mul(b.op(Op::Cast(DType::F64), &[x[0]])?, x[0]));
}

fn movement(c: &mut Checker) {
    c.check(&[&[2, 3, 4]], |b, x| b.reshape(b.transpose(x[0], [2, 0, 1])?, [8, 3]));
    c.check(&[&[3, 1]], |b, x| b.broadcast(x[0], [2, 3, 4]));
    c.check(&[&[5, 6]], |b, x| b.slice(x[0], &[1, 5], &[2, -2], &[2, 3]));
    c.check(&[&[2, 3]], |b, x| b.op(Op::SliceGrad { starts: vec![3, 1], steps: vec![-2, 1], shape: vec![4, 5] }, x));
    c.check(&[&[2, 1], &[2, 3]], |b, x| b.concat(&[x[0], x[1], x[0]], 1));
    // Ranges that adjoin, overlap, leave a gap or lie along another axis, beside a use of the whole.
    c.check(&[&[2, 6]], |b, x| {
        let ranges = [(1, 1, 2), (1, 0, 1), (1, 2, 2), (1, 5, 1), (0, 1, 1), (0, 0, 2)];
        let flat = |&(axis, start, length)| {
            let range = b.narrow(x[0], axis, start, length)?;
            b.reshape(range, [b.count(range)])
        };
        b.concat(&ranges.iter().map(flat).collect::<Result<Vec<_>>>()?, 0)
    });
}

fn indexing(c: &mut Checker) {
    let indices = |b: &Builder, values: [i64; 4]| b.constant(Tensor::new([2, 2], values.to_vec()).unwrap());
    c.check(&[&[2, 3, 2]], |b, x| b.gather(x[0], indices(b, [0, -1, 2, 2]), 1));
    c.check(&[&[3, 2, 2]], |b, x| b.op(Op::GatherGrad { axis: 1, size: 3 }, &[x[0], indices(b, [0, -1, 2, 2])]));
    c.check(&[&[3, 3]], |b, x| b.gather_elements(x[0], indices(b, [1, 1, -1, 0]), 1));
    for how in [Scatter::Replace, Scatter::Add, Scatter::Mul, Scatter::Max, Scatter::Min] {
        // ONNX leaves replacing the same place twice undefined.
        let places = if how == Scatter::Replace { [1, 2, -1, 0] } else { [1, 1, -1, 0] };
        c.check(&[&[2, 3], &[2, 2]], |b, x| b.scatter_elements(x[0], indices(b, places), x[1], 1, how));
    }
}

fn reductions(c: &mut Checker) {
    for kind in [Reduce::Sum, Reduce::Max, Reduce::Min, Reduce::Prod] {
        c.check(&[&[2, 3, 2]], |b, x| b.reduce(kind, x[0], &[0, 2]));
    }
    let zeros = Tensor::new([3, 3], vec![0.0, 2.0, 3.0, 0.0, 0.0, 4.0, 1.5, 2.0, -1.0]).unwrap();
    c.check_at(vec![zeros], |b, x| b.reduce(Reduce::Prod, x[0], &[1]));
    for (exclusive, reverse) in [(false, false), (true, false), (false, true), (true, true)] {
        c.check(&[&[2, 4]], |b, x| b.cumsum(x[0], 1, exclusive, reverse));
    }
}

fn products(c: &mut Checker) {
    for shapes in [[&[2, 3][..], &[3, 4]], [&[2, 2, 3], &[3, 2]], [&[2, 1, 2, 3], &[3, 3, 2]], [&[3], &[2, 3, 2]]] {
        c.check(&shapes, |b, x| b.matmul(x[0], x[1]));
    }
    let window = Window {
        kernel: vec![3, 2],
        strides: vec![2, 1],
        dilations: vec![1, 2],
        pads_begin: vec![1, 0],
        pads_end: vec![2, 1],
    };
    let geometry = ConvGeometry { window: window.clone(), groups: 2 };
    let (image, weight, output): (&[usize], &[usize], &[usize]) = (&[2, 4, 5, 4], &[6, 2, 3, 2], &[2, 6, 3, 3]);
    c.check(&[image, weight], |b, x| b.conv(x[0], x[1], geometry.clone()));
    c.check(&[output, weight], |b, x| b.op(Op::ConvGradInput { geometry: geometry.clone(), shape: image.into() }, x));
    c.check(&[image, output], |b, x| b.op(Op::ConvGradWeight(geometry.clone()), x));
    c.check(&[&[1, 2, 4], &[2, 3, 3]], |b, x| {
        b.conv_transpose(x[0], x[1], Window::new([3]).with_stride(2).into(), &[1])
    });

    c.check(&[image], |b, x| Ok(b.max_pool(x[0], window.clone(), false)?.0));
    c.check(&[image], |b, x| b.average_pool(x[0], Window::new([3, 3]).with_stride(2).with_padding(1), true, false));
    c.check(&[&[2, 4, 3, 3]], |b, x| b.op(Op::SumPoolGrad { window: window.clone(), shape: image.into() }, x));
}

fn regions(c: &mut Checker) {
    // Inside, across the edges, smaller than a pixel, and of no image.
    let boxes = [1.0, 0.5, 6.5, 7.0, -4.0, 3.0, 12.0, 14.0, 2.2, 2.2, 2.4, 2.3, 0.0, 0.0, 4.0, 4.0];
    let (boxes, images) = (Tensor::from_fn([4, 4], |at| boxes[at]), Tensor::vector(vec![1i64, 0, 1, -1]));
    let of_regions = |b: &Builder, op, x| b.op(op, &[x, b.constant(boxes.clone()), b.constant(images.clone())]);
    for (samples, is_aligned) in [(2, false), (0, true)] {
        let (grid, shape) = (RoiGrid { bins: [2, 3], scale: 0.5, samples, is_aligned }, [2, 2, 5, 4]);
        c.check(&[&shape], |b, x| of_regions(b, Op::RoiAlign(grid), x[0]));
        c.check(&[&[4, 2, 2, 3]], |b, x| of_regions(b, Op::RoiAlignGrad { grid, shape: shape.into() }, x[0]));
    }
}

fn norms_and_losses(c: &mut Checker) {
    for shape in [&[4, 3][..], &[2, 3, 2, 2]] {
        c.check(&[shape, &[3], &[3]], |b, x| b.op(Op::BatchNorm { eps: 1e-3 }, x));
    }
    c.check(&[&[2, 3, 4]], |b, x| Ok(b.normalize(x[0], 1, 1e-3)?.0));
    c.check(&[&[2, 4, 3]], |b, x| b.group_normalize(x[0], 2, 1e-3));
    c.check(&[&[2, 3, 4]], |b, x| b.softmax(x[0], 1));
    c.check(&[&[2, 3, 4]], |b, x| b.log_softmax(x[0], 2));
    let target = Tensor::new([2, 2], vec![2, IGNORED_TARGET, 0, 1]).unwrap();
    for smoothing in [0.0, 0.2] {
        c.check(&[&[2, 3, 2]], |b, x| b.cross_entropy(x[0], b.constant(target.clone()), 1, smoothing));
    }
    let logits = Tensor::vector(vec![0.0, -30.0, 30.0, 0.7]);
    c.check_at(vec![logits, random(&[4], 1, [0.0, 1.0])], |b, x| b.binary_cross_entropy(x[0], x[1]));
    c.check(&[&[3, 2], &[3, 2]], |b, x| b.mean_squared_error(x[0], x[1]));
    // Spelled out, with an inner value that is used again.
    c.check(&[&[2, 5]], |b, x| {
        let centred = b.sub(x[0], b.mean(x[0], &[1])?)?;
        let deviation = b.sqrt(b.add_scalar(b.mean(b.square(centred)?, &[1])?, 0.1)?)?;
        b.add(b.div(centred, deviation)?, deviation)
    });
}

/// The spelled-out layers are differentiated in their fused form, and the differences are taken of the nodes as written.
fn language(c: &mut Checker) {
    let fused =
        |c: &mut Checker, name: &str, shapes: &[&[usize]], build: &dyn Fn(&Builder, &[Value]) -> Result<Value>| {
            c.seen.remove(name);
            c.check(shapes, build);
            assert!(c.seen.contains(name), "{name} was not recognised");
        };
    fused(c, "RmsNormalize", &[&[2, 5]], &|b, x| {
        let root = b.sqrt(b.add_scalar(b.mean(b.square(x[0])?, &[1])?, 0.1)?)?;
        b.add(b.mul(x[0], b.div(b.scalar_like(root, 1.0), root)?)?, root)
    });
    fused(c, "Rotary", &[&[2, 3, 4]], &|b, x| {
        let table = |salt| b.constant(random(&[3, 4], salt, [-1.0, 1.0]));
        let turned = b.concat(&[b.neg(b.narrow(x[0], 2, 2, 2)?)?, b.narrow(x[0], 2, 0, 2)?], 2)?;
        b.add(b.mul(table(7), turned)?, b.mul(x[0], table(8))?)
    });
    c.check(&[&[2, 3, 1], &[1, 5]], |b, x| b.mul_scalar(b.matmul(x[0], x[1])?, 3.0));

    // Grouped heads, with every kind of mask, and a query that sees no key.
    fused(c, "Attention", &[&[2, 4, 3, 2], &[2, 2, 4, 2], &[2, 2, 4, 3]], &|b, x| {
        let repeated = |x, width| b.reshape(b.broadcast(b.unsqueeze(x, 2)?, [2, 2, 2, 4, width])?, [2, 4, 4, width]);
        let scores = b.matmul(b.mul_scalar(x[0], 0.7)?, b.matrix_transpose(repeated(x[1], 2)?)?)?;
        let scores = b.mul_scalar(b.add(scores, b.constant(random(&[4, 1, 4], 7, [-1.0, 1.0])))?, 0.9)?;
        let hidden = b.constant(Tensor::from_fn([3, 4], |at| at % 4 >= at / 4));
        let weights = b.softmax(b.select(hidden, b.scalar_like(scores, -3.0), scores)?, 3)?;
        let weights = b.select(b.unary(Unary::IsNan, weights)?, b.scalar_like(weights, 0.0), weights)?;
        let [key, first] = [7i64, 3].map(|number| b.constant(Tensor::scalar(number)));
        b.matmul(b.dropout(weights, 0.25, key, 1, first)?.0, repeated(x[2], 3)?)
    });
    // The heads are one axis with the batch for the products, and their own for the mask.
    let merged = |b: &Builder, x: &[Value], bias: Value| {
        let scores = b.add(b.reshape(b.matmul(x[0], x[1])?, [2, 2, 3, 4])?, bias)?;
        b.matmul(b.softmax(b.reshape(scores, [4, 3, 4])?, 2)?, x[2])
    };
    let shapes: [&[usize]; 4] = [&[4, 3, 2], &[4, 2, 4], &[4, 4, 2], &[2, 1, 1, 4]];
    fused(c, "Attention", &shapes[..3], &|b, x| merged(b, x, b.constant(random(shapes[3], 7, [-1.0, 1.0]))));
    c.check(&shapes, |b, x| merged(b, x, x[3]));

    c.check(&[&[3, 2], &[2, 4], &[4]], |b, x| {
        let target = b.constant(Tensor::vector(vec![2, IGNORED_TARGET, 0]));
        b.op(Op::LinearCrossEntropy { smoothing: 0.1 }, &[x[0], x[1], target, x[2]])
    });
}

/// Sorts the primitives into those that must have a case and the rest. A new one does not compile until it is listed.
macro_rules! differentiable {
    ($($checked:ident)*; $($other:ident)*) => {{
        let _ = |op: &Op| match op { $(Op::$checked { .. })|* | $(Op::$other { .. })|* => () };
        [$(stringify!($checked)),*]
    }};
}

#[test]
fn every_rule_matches_finite_differences() {
    let mut checker = Checker::default();
    for family in [elementwise, movement, indexing, reductions, products, regions, norms_and_losses, language] {
        family(&mut checker);
    }
    let wanted = differentiable!(
        Where Cast Reshape Transpose Broadcast Slice SliceGrad Concat Gather GatherGrad GatherElements ScatterElements
        Reduce CumSum MatMul Conv ConvGradInput ConvGradWeight MaxPool SumPool SumPoolGrad BatchNorm Normalize Softmax
        LogSoftmax CrossEntropy RoiAlign RoiAlignGrad RmsNormalize Attention Rotary LinearCrossEntropy;
        // Checked kind by kind above.
        Unary Binary
        // No gradient flows through these.
        Input Parameter Constant Compare StopGradient ArgReduce TopK Random
        // Differentiating these is an error.
        MaxPoolGrad BatchNormGrad NormalizeGrad CrossEntropyGrad Update CatchUp Host
        RmsNormalizeGrad AttentionGrad LinearCrossEntropyGrad
    );
    let unchecked: Vec<_> = wanted.iter().filter(|name| !checker.seen.contains(*name)).collect();
    assert!(unchecked.is_empty(), "no case covers {unchecked:?}");
}

#[test]
fn a_missing_rule_is_an_error_that_names_the_node() {
    let b = Builder::new();
    let x = b.input("x", random(&[2, 3], 0, [0.0, 1.0]).ty()).unwrap();
    let loss = b.named("norm", || b.sum_all(b.square(b.normalize(x, 1, 1e-3)?.0)?)).unwrap();
    let first = gradients(&b, loss, &[x]).unwrap()[0].unwrap();
    let error = gradients(&b, b.sum_all(first).unwrap(), &[x]).unwrap_err();
    assert_eq!(error.problem(), Some(&Problem::NoGradient));
    assert!(error.to_string().starts_with("node `norm`: NormalizeGrad"), "{error}");
}

#[test]
fn a_stopped_or_unused_value_has_no_gradient() {
    let b = Builder::new();
    let [x, unused] = ["x", "unused"].map(|name| b.input(name, Tensor::scalar(0.0).ty()).unwrap());
    let loss = b.square(b.stop_gradient(x).unwrap()).unwrap();
    assert_eq!(gradients(&b, loss, &[x, unused]).unwrap(), [None, None]);
}
