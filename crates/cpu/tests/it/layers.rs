//! Each kernel, on random sizes that straddle vector widths, tile heights and block depths.

use onnxfit_graph::{Binary, Compare, ConvGeometry, IGNORED_TARGET, Op, Reduce, Result, RoiGrid, Unary, Value, Window};
use onnxfit_tensor::{DType, Tensor};

use crate::harness::{Case, check, check_bf16};

const WIDTHS: &[usize] = &[1, 1, 2, 3, 5, 8, 13, 16, 17, 32, 47, 64, 70];

/// A window, and the spatial sizes of an image that it fits.
fn window(case: &Case) -> (Window, Vec<usize>) {
    let rank = case.pick(&[1, 2, 2, 2, 3]);
    let each = |choices: &[usize]| (0..rank).map(|_| case.pick(choices)).collect::<Vec<_>>();
    let window = Window {
        kernel: each(if rank == 3 { &[1, 2] } else { &[1, 2, 3, 3, 4] }),
        strides: each(&[1, 1, 2, 3]),
        dilations: each(&[1, 1, 1, 2]),
        pads_begin: each(&[0, 1, 1, 2]),
        pads_end: each(&[0, 1, 1, 2]),
    };
    let size = |axis: usize| {
        let extent = (window.kernel[axis] - 1) * window.dilations[axis] + 1;
        extent.saturating_sub(window.pads_begin[axis] + window.pads_end[axis]).max(1) + case.int(0..=8 / rank)
    };
    let sizes = (0..rank).map(size).collect();
    (window, sizes)
}

/// Some of the nodes that fuse into a product. `x` has its columns on `axis`.
fn epilogue(case: &Case, mut x: Value, axis: usize) -> Result<Value> {
    let (b, shape) = (&case.b, case.b.shape(x));
    let row: Vec<usize> = (axis..shape.len()).map(|at| if at == axis { shape[at] } else { 1 }).collect();
    if case.int(0..=3) == 0 {
        x = b.mul(x, b.constant(Tensor::from_fn(&row[..], |_| case.pick(&[-1.0f32, 0.5, 2.0]))))?;
    }
    if case.coin() {
        x = b.add(x, b.reshape(case.weight(&[shape[axis]])?, row)?)?;
    }
    if case.coin() {
        x = b.add(case.input(&shape)?, x)?;
    }
    if case.coin() { b.relu(x) } else { Ok(x) }
}

fn convolve(case: &Case, x: Value, outputs: usize, geometry: ConvGeometry) -> Result<Value> {
    let weight = [&[outputs, case.b.shape(x)[1] / geometry.groups], &geometry.window.kernel[..]].concat();
    epilogue(case, case.b.conv(x, case.any_weight(&weight)?, geometry)?, 1)
}

#[test]
fn convolutions() {
    check(120, |case| {
        let (window, sizes) = window(case);
        let (groups, inputs, outputs) = match case.int(0..=4) {
            0 => (case.pick(WIDTHS), 1, 1),
            1 => (case.int(2..=3), case.pick(&WIDTHS[..9]), case.pick(&WIDTHS[..9])),
            _ => (1, case.pick(WIDTHS), case.pick(WIDTHS)),
        };
        let x = case.input(&[&[case.int(1..=3), groups * inputs], &sizes[..]].concat())?;
        let x = if case.coin() { case.b.relu(x)? } else { x };
        convolve(case, x, groups * outputs, ConvGeometry { window, groups })
    });
}

#[test]
fn convolutions_large_enough_to_split() {
    check(16, |case| {
        let [batch, inputs, outputs, size, groups] = case.pick(&[
            [5, 3, 20, 23, 1],
            [3, 13, 17, 21, 1],
            [2, 150, 70, 3, 1],
            [4, 18, 18, 17, 18],
            [1, 72, 130, 5, 1],
            [7, 150, 150, 6, 150],
            [2, 40, 40, 30, 40],
            [3, 4, 72, 28, 1],
        ]);
        let window = Window::new([3, 3]).with_padding(1);
        convolve(case, case.input(&[batch, inputs, size, size])?, outputs, ConvGeometry { window, groups })
    });
}

#[test]
fn depthwise_convolutions_of_the_usual_geometries() {
    check(60, |case| {
        let (channels, kernel) =
            (case.pick(&[2, 13, 16, 40, 100, 150]), [case.pick(&[1, 2, 3, 5]), case.pick(&[3, 5, 7])]);
        let pads = || kernel.map(|size| case.int(0..=size)).to_vec();
        let strides = case.pick(&[[1, 1], [1, 1], [2, 2], [2, 2], [1, 2], [2, 1]]).to_vec();
        let window = Window { strides, pads_begin: pads(), pads_end: pads(), ..Window::new(kernel) };
        let x = case.input(&[case.int(1..=3), channels, kernel[0] + case.int(0..=9), kernel[1] + case.int(0..=16)])?;
        convolve(case, x, channels, ConvGeometry { window, groups: channels })
    });
}

#[test]
fn convolutions_wide_enough_for_winograd() {
    check(5, |case| {
        let [batch, inputs, outputs, height, width] =
            case.pick(&[[3, 32, 48, 13, 18], [2, 80, 64, 15, 14], [26, 32, 32, 16, 15], [5, 64, 80, 8, 11]]);
        let pads = || vec![case.int(0..=2), case.int(1..=2)];
        let window = Window { pads_begin: pads(), pads_end: pads(), ..Window::new([3, 3]) };
        convolve(case, case.input(&[batch, inputs, height, width])?, outputs, window.into())
    });
}

#[test]
fn winograd_on_few_patches() {
    check(6, |case| {
        let [batch, inputs, outputs, height, width] = case.pick(&[[1, 144, 80, 12, 11], [3, 80, 112, 8, 6]]);
        let (b, x) = (&case.b, case.input(&[batch, inputs, height, width])?);
        let (weight, window) = (case.weight(&[outputs, inputs, 3, 3])?, Window::new([3, 3]).with_padding(1));
        // Training through a ReLU takes the small patches, whose sums are exact here. With none, it takes the large.
        if case.coin() {
            epilogue(case, b.conv(b.relu(x)?, weight, window.into())?, 1)
        } else {
            b.conv(x, weight, window.into())
        }
    });
}

#[test]
fn dense_layers_of_many_panels_and_passes() {
    check(4, |case| {
        let [rows, inputs, outputs] = case.pick(&[[135, 256, 141], [270, 20, 600]]);
        case.b.matmul(case.input(&[rows, inputs])?, case.weight(&[inputs, outputs])?)
    });
}

#[test]
fn an_activation_between_dense_layers() {
    check(32, |case| {
        let (b, [rows, inputs, hidden]) = (&case.b, [(); 3].map(|()| case.pick(WIDTHS)));
        let weight = b.mul_scalar(case.weight(&[inputs, hidden])?, 0.5)?;
        let sum = b.add(b.matmul(case.input(&[2, rows, inputs])?, weight)?, case.weight(&[hidden])?)?;
        b.matmul(activation(case, sum)?, case.weight(&[hidden, 5])?)
    });
}

#[test]
fn operands_that_are_broadcast_over_many_blocks() {
    check(24, |case| {
        let shape = [case.int(2..=3), case.pick(&[1, 9, 47, 130]), case.pick(&[1, 16, 72, 96, 147, 384, 1152])];
        let operand = || case.input(&shape.map(|size| case.pick(&[1, size])));
        case.b.add(case.b.mul(case.input(&shape)?, operand()?)?, operand()?)
    });
}

#[test]
fn spelled_out_layer_norms() {
    check(12, |case| {
        let (b, x) = (&case.b, case.input(&[2, case.int(1..=5), case.pick(&WIDTHS[4..])])?);
        let centred = b.sub(x, b.mean(x, &[2])?)?;
        let deviation = b.sqrt(b.add_scalar(b.mean(b.square(centred)?, &[2])?, 0.01)?)?;
        let y = b.div(centred, deviation)?;
        if case.coin() { b.add(y, b.mul(centred, deviation)?) } else { Ok(y) }
    });
}

#[test]
fn transposed_convolutions() {
    check(30, |case| {
        let (window, sizes) = window(case);
        let (groups, inputs, outputs) = (case.int(1..=2), case.pick(&WIDTHS[..9]), case.pick(&WIDTHS[..9]));
        let batch = case.int(1..=2);
        let x = case.input(&[&[batch, groups * inputs], &window.output_sizes(&sizes).unwrap()[..]].concat())?;
        let weight = case.any_weight(&[&[groups * inputs, outputs], &window.kernel[..]].concat())?;
        let shape = [&[batch, groups * outputs], &sizes[..]].concat();
        epilogue(
            case,
            case.b.op(Op::ConvGradInput { geometry: ConvGeometry { window, groups }, shape }, &[x, weight])?,
            1,
        )
    });
}

#[test]
fn dense_layers() {
    check(80, |case| {
        let b = &case.b;
        let mut shape = [case.pick(WIDTHS), case.pick(WIDTHS), case.pick(WIDTHS)];
        if case.int(0..=3) == 0 {
            shape[case.int(0..=2)] = case.pick(&[129, 700, 1100]);
        }
        let [rows, inputs, outputs] = shape;
        let x = match case.int(0..=2) {
            0 => b.matrix_transpose(case.input(&[inputs, rows])?)?,
            1 => case.input(&[2, rows, inputs])?,
            _ => b.relu(case.input(&[rows, inputs])?)?,
        };
        let weight = if case.coin() {
            case.any_weight(&[inputs, outputs])?
        } else {
            b.matrix_transpose(case.any_weight(&[outputs, inputs])?)?
        };
        let y = epilogue(case, b.matmul(x, weight)?, b.rank(x) - 1)?;
        // Tied weights are read in both directions.
        if case.int(0..=3) == 0 { b.matmul(y, b.matrix_transpose(weight)?) } else { Ok(y) }
    });
}

/// An input of this shape whose axes lie in a random order.
fn scrambled(case: &Case, shape: &[usize]) -> Result<Value> {
    let perm = case.permutation(shape.len());
    let mut stored = shape.to_vec();
    perm.iter().zip(shape).for_each(|(&axis, &size)| stored[axis] = size);
    case.b.transpose(case.input(&stored)?, perm)
}

#[test]
fn batched_products() {
    check(40, |case| {
        let [rows, depth, columns] = [(); 3].map(|()| case.pick(WIDTHS));
        let left = scrambled(case, &[case.pick(&[1, 2]), 3, rows, depth])?;
        case.b.matmul(left, scrambled(case, &[2, case.pick(&[1, 3]), depth, columns])?)
    });
}

#[test]
fn products_in_bf16() {
    const WIDE: &[usize] = &[2, 7, 16, 34, 64, 70, 130];
    check_bf16(90, |case| {
        let (b, [rows, inputs, outputs]) = (&case.b, [(); 3].map(|()| case.pick(WIDE)));
        match case.int(0..=3) {
            0 => {
                let [rows, inputs] = case.pick(&[[rows, inputs], [rows, 1400], [1101, inputs]]);
                epilogue(case, b.matmul(case.input(&[rows, inputs])?, case.any_weight(&[inputs, outputs])?)?, 1)
            }
            1 => b.matmul(scrambled(case, &[2, rows, inputs])?, scrambled(case, &[2, inputs, outputs])?),
            _ => {
                let ((window, sizes), groups) = (window(case), case.pick(&[1, 1, 2]));
                let x = case.input(&[&[case.int(1..=5), groups * inputs.min(70)], &sizes[..]].concat())?;
                convolve(case, x, groups * outputs.min(70), ConvGeometry { window, groups })
            }
        }
    });
}

/// One of the ways in which exporters spell out an activation, or something that only looks like one.
fn activation(case: &Case, x: Value) -> Result<Value> {
    let b = &case.b;
    let clipped = |x, top| b.min(b.relu(x)?, b.scalar_like(x, top));
    match case.int(0..=7) {
        0 => b.relu(x),
        1 => clipped(x, 6.0),
        2 => b.mul(b.sigmoid(x)?, x),
        3 => b.mul(x, clipped(b.add_scalar(b.mul_scalar(x, 1.0 / 6.0)?, 0.5)?, 1.0)?),
        4 => b.div(b.mul(x, clipped(b.add_scalar(x, 3.0)?, 6.0)?)?, b.scalar_like(x, 6.0)),
        5 => b.mul_scalar(b.mul(x, b.add_scalar(b.erf(b.div(x, b.scalar_like(x, 2f64.sqrt()))?)?, 1.0)?)?, 0.5),
        6 => b.mul(x, b.sigmoid(b.mul_scalar(x, 1.702)?)?),
        _ => b.mul(x, clipped(b.add_scalar(b.mul_scalar(x, 0.2)?, 0.5)?, 1.0)?),
    }
}

#[test]
fn an_activation_after_a_layer_that_does_not_train() {
    check(48, |case| {
        let (b, [inputs, outputs, groups]) =
            (&case.b, case.pick(&[[3, 20, 1], [13, 70, 1], [40, 40, 40], [64, 64, 1]]));
        let fixed = |shape: &[usize]| b.constant(Tensor::from_fn(shape, |_| case.pick(&[-0.25f32, 0.03125, 0.125])));
        let geometry = ConvGeometry { window: Window::new([3, 3]).with_padding(1), groups };
        let x = b.stop_gradient(case.input(&[2, inputs, 12, 9])?)?;
        let x = b.conv(x, fixed(&[outputs, inputs / groups, 3, 3]), geometry)?;
        let x = if case.coin() { b.mul(x, fixed(&[outputs, 1, 1]))? } else { x };
        let x = activation(case, b.add(x, fixed(&[outputs, 1, 1]))?)?;
        b.mul(if case.coin() { b.relu(x)? } else { x }, case.weight(&[outputs, 1, 1])?)
    });
}

#[test]
fn batch_norm_with_an_activation() {
    check(48, |case| {
        let (b, channels) = (&case.b, case.pick(WIDTHS));
        let x = case.input(&[case.int(8..=11), channels, case.pick(&[1, 3, 20]), 3])?;
        let scale = b.mul_scalar(case.weight(&[channels])?, 4.0)?;
        let normalised = b.apply(Op::BatchNorm { eps: 1e-3 }, &[x, scale, case.weight(&[channels])?])?[0];
        if case.int(0..=3) == 0 {
            b.output("normalised", normalised)?;
        }
        activation(case, normalised)
    });
}

#[test]
fn batch_norm_with_a_max_pool() {
    check(32, |case| {
        let (b, channels) = (&case.b, case.pick(WIDTHS));
        let x = case.input(&[case.int(8..=11), channels, case.pick(&[3, 8]), 5])?;
        let normalised =
            b.apply(Op::BatchNorm { eps: 1e-3 }, &[x, case.weight(&[channels])?, case.weight(&[channels])?])?;
        let activated = if case.coin() { b.relu(normalised[0])? } else { normalised[0] };
        match case.int(0..=5) {
            0 => b.output("activated", activated)?,
            1 => b.output("mean", normalised[1])?,
            _ => {}
        }
        let window = Window::new(vec![case.int(2..=3); 2]).with_stride(case.int(1..=2)).with_padding(case.int(0..=1));
        Ok(b.max_pool(activated, window, case.coin())?.0)
    });
}

#[test]
fn pooling() {
    check(80, |case| {
        let (b, (window, sizes)) = (&case.b, window(case));
        let x = case.input(&[&[case.int(1..=3), case.pick(WIDTHS)], &sizes[..]].concat())?;
        let x = epilogue(case, x, 1)?;
        if case.coin() { b.sum_pool(x, window) } else { Ok(b.max_pool(x, window, case.coin())?.0) }
    });
}

#[test]
fn batch_norm() {
    check(40, |case| {
        let (b, channels) = (&case.b, case.pick(WIDTHS));
        let shape = [case.int(8..=11), channels, case.pick(&[1, 3, 20]), case.pick(&[1, 7])];
        // A mean far from zero would lose the variance of a careless sum of squares.
        let x = b.add_scalar(case.input(&shape[..case.int(2..=4)])?, case.pick(&[0.0, 30.0]))?;
        let results =
            b.apply(Op::BatchNorm { eps: 1e-3 }, &[x, case.weight(&[channels])?, case.weight(&[channels])?])?;
        b.output("mean", results[1])?;
        b.output("variance", results[2])?;
        epilogue(case, results[0], 1)
    });
}

#[test]
fn softmax_and_normalisation() {
    check(40, |case| {
        let (b, axis) = (&case.b, case.int(0..=2));
        let x = scrambled(case, &[case.pick(&[1, 3, 40]), case.pick(WIDTHS), case.pick(WIDTHS)])?;
        match case.int(0..=2) {
            0 => b.softmax(b.mul_scalar(x, 8.0)?, axis),
            1 => b.log_softmax(b.mul_scalar(x, 64.0)?, axis),
            _ => Ok(b.normalize(x, axis, 1e-2)?.0),
        }
    });
}

#[test]
fn cross_entropy() {
    check(30, |case| {
        let (rows, classes) = (case.pick(&[1, 7, 300]), case.pick(WIDTHS));
        let label = |_| if case.int(0..=9) == 0 { IGNORED_TARGET } else { case.int(0..=classes - 1) as i64 };
        let target = case.feed(Tensor::from_fn([rows], label))?;
        let logits = case.b.mul_scalar(case.input(&[rows, classes])?, 16.0)?;
        case.b.cross_entropy(logits, target, 1, case.pick(&[0.0, 0.1]))
    });
}

#[test]
fn reductions() {
    check(80, |case| {
        let mut shape: Vec<usize> = (0..case.int(1..=4)).map(|_| case.pick(&[1, 2, 3, 17])).collect();
        if shape.len() < 3 {
            shape[0] = case.pick(&[5, 1500, 9000]);
        }
        let axes: Vec<usize> = (0..shape.len()).filter(|_| case.coin()).collect();
        case.b.reduce(case.pick(&[Reduce::Sum, Reduce::Sum, Reduce::Max, Reduce::Min]), scrambled(case, &shape)?, &axes)
    });
}

#[test]
fn images_that_are_upsampled_shuffled_and_gated() {
    check(24, |case| {
        let (b, [batch, channels, height, width]) = (&case.b, [2, case.pick(&[2, 4, 6, 32]), 5, case.pick(&[3, 40])]);
        let x = case.input(&[batch, case.int(1..=5), height, width])?;
        let x = convolve(case, x, channels, Window::new([1, 1]).into())?;
        let x = match case.int(0..=2) {
            0 => b.broadcast(
                b.reshape(x, [batch, channels, height, 1, width, 1])?,
                [batch, channels, height, 2, width, 2],
            )?,
            1 => b.transpose(b.reshape(x, [batch, 2, channels / 2, height, width])?, [0, 2, 1, 3, 4])?,
            _ => b.mul(x, b.sum(b.mul(x, case.input(&b.shape(x))?)?, &[2, 3])?)?,
        };
        let x = b.reshape(x, [batch, channels, b.count(x) / (batch * channels * width), width])?;
        b.conv(x, case.weight(&[3, channels, 1, 1])?, Window::new([1, 1]).into())
    });
}

#[test]
fn lookups_and_dropout() {
    check(30, |case| {
        let (b, axis, shape) = (&case.b, case.int(0..=1), [case.pick(&[1, 5, 300]), case.pick(WIDTHS)]);
        let index = |_| case.int(0..=2 * shape[axis] - 1) as i64 - shape[axis] as i64;
        let indices =
            Tensor::from_fn([case.int(1..=3), case.pick(WIDTHS)], index).cast(case.pick(&[DType::I64, DType::I32]));
        let found = b.gather(case.weight(&shape)?, case.feed(indices)?, axis)?;
        let [key, first] = [7i64, 3].map(|number| case.feed(Tensor::scalar(number)));
        Ok(b.dropout(found, 0.5, key?, 1, first?)?.0)
    });
}

#[test]
fn every_elementwise_function() {
    check(3, |case| {
        let b = &case.b;
        let special = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.5, 2.5];
        let grid = |row: bool| Tensor::from_fn([6, 6], |at| special[if row { at / 6 } else { at % 6 }]);
        let operands = [[case.tensor(&[41, 300]), case.tensor(&[300])], [grid(true), grid(false)]]
            .map(|pair| pair.map(|x| b.constant(x)));
        let zero = b.stop_gradient(case.feed(Tensor::scalar(0.0f32))?)?;
        for (set, [x, y]) in operands.into_iter().enumerate() {
            let floats = [b.add(x, zero)?, y];
            let bools = floats.map(|value| b.cast(value, DType::Bool).unwrap());
            let unary = Unary::ALL.iter().map(|&kind| (Op::Unary(kind), 1));
            let binary = Binary::ALL.iter().map(|&kind| (Op::Binary(kind), 2));
            for (op, arity) in unary.chain(binary).chain(Compare::ALL.iter().map(|&kind| (Op::Compare(kind), 2))) {
                // Those that take integers only are refused, and have no kernel.
                if let Ok(result) = b.op(op.clone(), &floats[..arity]).or_else(|_| b.op(op.clone(), &bools[..arity])) {
                    b.output(&format!("{} {set}", op.name()), result)?;
                }
            }
            b.output(&format!("Where {set}"), b.select(bools[1], floats[0], zero)?)?;
        }
        case.input(&[1])
    });
}

#[test]
fn activations_whose_insides_are_computed_again() {
    check(12, |case| {
        let (b, width) = (&case.b, case.pick(WIDTHS));
        let x = b.add(
            b.matmul(case.input(&[case.pick(&[1, 7, 300]), 3])?, case.weight(&[3, width])?)?,
            case.weight(&[width])?,
        )?;
        let gate = match case.int(0..=2) {
            0 => b.add_scalar(b.erf(b.mul_scalar(x, 0.7)?)?, 1.0)?,
            1 => b.min(b.relu(b.add_scalar(b.mul_scalar(x, 0.5)?, 0.5)?)?, b.scalar_like(x, 1.0))?,
            _ => b.sigmoid(b.mul(x, case.weight(&[width])?)?)?,
        };
        b.matmul(b.mul(x, gate)?, case.weight(&[width, 2])?)
    });
}

#[test]
fn regions() {
    check(30, |case| {
        let (batch, count) = (case.int(1..=3), case.pick(&[1, 4, 40]));
        let x = case.input(&[batch, case.pick(WIDTHS), case.int(1..=20), case.int(1..=20)])?;
        // Bins and samples that divide exactly, so that no rounding moves a sample across the image's edge.
        let (bins, is_aligned) = ([(); 2].map(|()| case.pick(&[1, 2, 4])), case.coin());
        let grid = RoiGrid { bins, scale: case.pick(&[0.25, 1.0]), samples: case.pick(&[0, 1, 2]), is_aligned };
        let boxes =
            case.feed(Tensor::from_fn([count, 4], |at| (case.int(0..=80) + at % 4 / 2 * 40) as f32 / 4.0 - 4.0))?;
        let images = case.feed(Tensor::from_fn([count], |_| case.int(0..=batch + 1) as i64 - 1))?;
        case.b.op(Op::RoiAlign(grid), &[x, case.b.stop_gradient(boxes)?, images])
    });
}

#[test]
fn empty_and_integer_tensors() {
    check(2, |case| {
        let b = &case.b;
        let numbers = case.feed(Tensor::from_fn([3, 4], |at| at as i16))?;
        b.output(
            "integers",
            b.concat(&[b.matrix_transpose(b.add(numbers, numbers)?)?, b.reshape(numbers, [4, 3])?], 0)?,
        )?;
        let product = b.matmul(case.input(&[3, 0])?, case.weight(&[0, 4])?)?;
        b.concat(&[product, case.input(&[0, 4])?], 0)
    });
}
