//! The ways through the shaders that small layers do not take.

use onnxfit_gpu::{GpuOptions, Tile};
use onnxfit_graph::{Op, Window};

use crate::harness::{check_all as check, check_with, checked};
use crate::primitives::given;

/// The weight gradient has enough terms to be split, and the three passes read their factors in each direction.
#[test]
fn every_tile() {
    for (number, tile) in Tile::in_use().enumerate() {
        check_with(GpuOptions { tile: Some(tile), ..checked() }, 1, |case| {
            let [inputs, outputs] = [[20, 132], [7, 133]][number % 2];
            let window = Window::new([3, 3]).with_padding(1).with_stride(2);
            case.b.conv(case.input(&[3, inputs, 27, 26])?, case.weight(&[outputs, inputs, 3, 3])?, window.into())
        });
    }
}

#[test]
fn folds_in_many_parts() {
    check(2, |case| {
        let (b, channels) = (&case.b, case.pick(&[3, 40]));
        let x = b.add_scalar(case.input(&[5, channels, 31, 29])?, 30.0)?;
        let y = b.apply(Op::BatchNorm { eps: 1e-3 }, &[x, case.weight(&[channels])?, case.weight(&[channels])?])?[0];
        b.output("wide rows", b.softmax(b.reshape(x, [5, channels * 31 * 29])?, 1)?)?;
        Ok(y)
    });
}

#[test]
fn more_workgroups_than_a_row_of_the_grid() {
    let options = GpuOptions { tile: Tile::in_use().last(), poisons: false, ..checked() };
    check_with(options, 1, |case| {
        let [left, right] = [[33_000, 1, 1], [33_000, 1, 4]].map(|shape| given(case, case.tensor(&shape)).unwrap());
        case.b.output("products", case.b.matmul(left, right)?)?;
        case.input(&[1])
    });
}
