//! A short test of what drivers are known to get wrong, which each GPU must pass before it computes for anyone.

use onnxfit_error::{Error, ErrorKind, Result};
use onnxfit_graph::{Binary, Builder, Window};
use onnxfit_runtime::{Device, Inputs, Reference, Session, SessionOptions};
use onnxfit_tensor::{DType, Tensor, TensorType, borrowed};

use crate::GpuDevice;

/// Mesa 22's software driver silently ends a thread's loops after 65,535 rounds.
const ROUNDS: usize = 70_000;
const TOLERANCE: f64 = 1e-4;

/// Each output is named for what it tests.
fn build(b: &Builder, inputs: &Inputs) -> Result<()> {
    let [ones, special, matrix, long] = ["ones", "special", "matrix", "long"].map(|name| inputs.get(name));
    let (special, matrix, long) = (special?, matrix?, long?);
    b.output("long loops", b.sum_pool(ones?, Window::new([ROUNDS]))?)?;
    b.output("tests for NaN", b.is_finite(b.relu(b.mul(special, special)?)?)?)?;
    b.output("integers", b.binary(Binary::Mod, b.mul(long, long)?, b.add_scalar(long, 1000.0)?)?)?;
    b.output("random numbers", b.random(TensorType::new(DType::F32, [8]), long, 1, long)?)?;
    let product = b.matmul(matrix, b.matrix_transpose(matrix)?)?;
    b.output("matrix products", product)?;
    Ok(b.output("sums across threads", b.softmax(product, 1)?)?)
}

pub(crate) fn run(device: GpuDevice) -> Result<()> {
    let inputs = [
        ("ones", Tensor::full(DType::F32, [1, 1, ROUNDS], 1.0)),
        ("special", Tensor::vector(vec![f32::NAN, f32::INFINITY, 1e30, -2.0])),
        ("matrix", Tensor::from_fn([37, 44], |at| (at * at % 17) as f32 / 32.0 - 0.25)),
        ("long", Tensor::scalar(2_999_999_999i64)),
    ];
    let (inputs, name) = (inputs.map(|(name, tensor)| (name.to_owned(), tensor)), device.describe());
    let [got, expected] = [SessionOptions::new(device), SessionOptions::new(Reference::default())]
        .map(|options| Session::new(options).run_once(&borrowed(&inputs), build));
    for ((test, got), (_, expected)) in got?.iter().zip(expected?.iter()) {
        let agree = |(got, expected): (f64, f64)| (got - expected).abs() <= TOLERANCE * expected.abs().clamp(0.01, 1.0);
        if !got.to_vec().into_iter().zip(expected.to_vec()).all(agree) {
            let message = format!("the GPU {name} gets {test} wrong; update its driver, or use --device cpu");
            return Err(Error::new(ErrorKind::System, message));
        }
    }
    Ok(())
}
