//! Random graphs, in which layouts, views, fusion and in-place updates meet in ways that no one layer shows.

use onnxfit_graph::{Reduce, Result, Value, Window};

use crate::harness::{Case, check};

/// A shape of the same count.
fn regrouped(case: &Case, count: usize) -> Vec<usize> {
    let (mut shape, mut left) = (Vec::new(), count);
    for _ in 0..case.int(0..=3) {
        let size = case.pick(&(1..=left).filter(|size| left.is_multiple_of(*size)).collect::<Vec<_>>());
        shape.push(size);
        left /= size;
    }
    shape.push(left);
    shape
}

fn grow(case: &Case, x: Value, earlier: &[Value]) -> Result<Value> {
    let (b, shape) = (&case.b, case.b.shape(x));
    let (rank, axis) = (shape.len(), case.int(0..=shape.len() - 1));
    let twins: Vec<Value> = earlier.iter().copied().filter(|&other| b.shape(other) == shape).collect();
    let is_small = b.count(x) < 2000;
    match case.int(0..=14) {
        0 => b.transpose(x, case.permutation(rank)),
        1 => b.reshape(x, regrouped(case, b.count(x))),
        2 => {
            let step = case.pick(&[1, 2, -1, -2isize]);
            let (mut starts, mut steps, mut sizes) = (vec![0; rank], vec![1; rank], shape.clone());
            (starts[axis], steps[axis]) = (case.int(0..=shape[axis] - 1), step);
            sizes[axis] =
                if step > 0 { shape[axis] - starts[axis] } else { starts[axis] + 1 }.div_ceil(step.unsigned_abs());
            b.slice(x, &starts, &steps, &sizes)
        }
        3 if is_small => b.concat(&[x, case.pick(&twins)], axis),
        4 if is_small => b.pad(x, &vec![case.int(0..=1); rank], &vec![case.int(0..=1); rank]),
        5 if is_small => b.broadcast(b.reduce(case.pick(&[Reduce::Sum, Reduce::Max]), x, &[axis])?, shape),
        6 => b.add(x, case.weight(&shape.iter().map(|&size| case.pick(&[1, size])).collect::<Vec<_>>()[axis..])?),
        7 => b.select(b.less(x, case.pick(&twins))?, x, case.input(&shape[axis..])?),
        8 if rank > 1 => b.matmul(x, case.any_weight(&[shape[rank - 1], case.pick(&[1, 5, shape[rank - 1].min(20)])])?),
        9 if rank > 2 && is_small => {
            let window = Window::new(vec![case.pick(&[1, 3]); rank - 2]);
            let weight =
                case.any_weight(&[&[case.pick(&[3, shape[1].min(20)]), shape[1]], &window.kernel[..]].concat())?;
            let padding = window.kernel[0] / 2;
            b.conv(x, weight, window.with_padding(padding).into())
        }
        10 if rank > 1 && shape[rank - 2] < 50 => b.matmul(x, b.matrix_transpose(case.pick(&twins))?),
        11 | 12 => b.relu(x),
        _ => b.add(x, case.pick(&twins)),
    }
}

#[test]
fn random_graphs() {
    check(300, |case| {
        let shape: Vec<usize> = (0..case.int(1..=4)).map(|_| case.pick(&[1, 2, 3, 4, 6])).collect();
        let mut values = vec![case.input(&shape)?, case.weight(&shape)?];
        for _ in 0..case.int(2..=10) {
            let from = values.len() - 1 - case.pick(&[0, 0, 0, 1]);
            values.push(grow(case, values[from], &values)?);
        }
        case.b.output("another", case.pick(&values))?;
        Ok(values[values.len() - 1])
    });
}

#[test]
fn chains_longer_than_one_step_holds() {
    check(3, |case| {
        let mut values = vec![case.input(&[3, 700])?];
        for _ in 0..150 {
            let other = if case.coin() { case.pick(&values) } else { case.weight(&[700])? };
            values.push(case.b.tanh(case.b.mul_scalar(case.b.add(values[values.len() - 1], other)?, 0.7)?)?);
        }
        Ok(values[values.len() - 1])
    });
}
