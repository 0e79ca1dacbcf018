//! The interpreter on cases worked out from the definitions. ONNX's node tests and PyTorch check it more widely.

use onnxfit_graph::{
    Binary, Builder, Optimizer, Problem, Result, UpdateRule, Value, Window, clip_grad_norm, reference,
};
use onnxfit_tensor::{DType, Tensor};

fn value(build: impl Fn(&Builder) -> Result<Value>) -> Result<Vec<f64>> {
    let b = Builder::new();
    Ok(b.try_constant_value(build(&b)?)?.unwrap().to_vec())
}

fn floats(b: &Builder, shape: &[usize], values: &[f64]) -> Value {
    b.constant(Tensor::new(shape, values.to_vec()).unwrap())
}

#[test]
fn windows_stride_pad_and_round_up() {
    let row = |b: &Builder| floats(b, &[1, 1, 5], &[1.0, 5.0, 2.0, 4.0, 3.0]);
    let halves = || Window::new([2]).with_stride(2);
    let filter = |b: &Builder| floats(b, &[1, 1, 2], &[10.0, 1.0]);
    assert_eq!(value(|b| b.conv(row(b), filter(b), halves().with_padding(1).into())).unwrap(), [1.0, 52.0, 43.0]);
    assert_eq!(value(|b| Ok(b.max_pool(row(b), halves(), false)?.0)).unwrap(), [5.0, 4.0]);
    assert_eq!(value(|b| b.average_pool(row(b), halves(), true, false)).unwrap(), [3.0, 3.0, 3.0]);
}

#[test]
fn a_host_function_is_checked_and_stops_gradients() {
    let reversed = |b: &Builder, x: Value, declared: usize| {
        let ty = onnxfit_tensor::TensorType::new(DType::F64, [declared]);
        let reverse =
            |inputs: &[Tensor]| vec![Tensor::vector(Vec::from_iter(inputs[0].to_vec::<f64>().into_iter().rev()))];
        Ok(b.host("reverse", &[x], vec![ty], reverse)?[0])
    };
    let gradient = value(|b| {
        let x = floats(b, &[2], &[1.0, 2.0]);
        Ok(onnxfit_graph::gradients(b, b.mul(x, reversed(b, x, 2)?)?, &[x])?[0].unwrap())
    });
    assert_eq!(gradient.unwrap(), [2.0, 1.0]);
    let error = value(|b| reversed(b, floats(b, &[2], &[1.0, 2.0]), 3)).unwrap_err().to_string();
    assert!(error.contains("reverse") && error.contains("expected shape [3]"), "{error}");
}

#[test]
fn integers_are_exact_and_faults_are_errors() {
    let binary =
        |kind, x: i64, y: i64| value(|b| b.binary(kind, b.constant(Tensor::scalar(x)), b.constant(Tensor::scalar(y))));
    assert_eq!([Binary::Div, Binary::Mod, Binary::Fmod].map(|kind| binary(kind, -7, 2).unwrap()[0]), [-3.0, 1.0, -1.0]);
    assert_eq!(binary(Binary::Sub, i64::MAX, i64::MAX - 1).unwrap(), [1.0]);
    assert_eq!(binary(Binary::Div, 1, 0).unwrap_err().problem(), Some(&Problem::DivisionByZero));
    let stray = value(|b| b.gather(floats(b, &[2], &[0.0; 2]), b.constant(Tensor::scalar(-3i64)), 0));
    assert_eq!(stray.unwrap_err().problem(), Some(&Problem::Index { index: -3, size: 2 }));
}

#[test]
fn a_type_error_names_the_node_and_its_operands() {
    let error =
        value(|b| b.named("sum", || b.add(floats(b, &[2], &[0.0; 2]), floats(b, &[3], &[0.0; 3])))).unwrap_err();
    assert_eq!(error.to_string(), "node `sum`: Add(float64[2], float64[3]): shapes [2] and [3] do not broadcast");
}

#[test]
fn clipping_scales_to_the_joint_norm() {
    let clipped = |limit| {
        value(|b| {
            Ok(clip_grad_norm(b, &[floats(b, &[], &[3.0]), floats(b, &[], &[4.0])], floats(b, &[], &[limit]))?.0[0])
        })
    };
    assert!((clipped(1.0).unwrap()[0] - 0.6).abs() < 1e-6);
    assert_eq!(clipped(9.0).unwrap(), [3.0]);
}

#[test]
fn adams_first_step_is_the_rate_and_a_loss_that_is_not_finite_skips_it() {
    let step = |loss: f64| {
        let (optimizer, b) = (Optimizer::new(UpdateRule::Adam { decoupled: false }, 0.25), Builder::new());
        let [hyper, loss] = [optimizer.hyper(0, DType::F64), Tensor::scalar(loss)].map(|tensor| b.constant(tensor));
        let hyper = b.constant_value(onnxfit_graph::skip_unless_finite(&b, hyper, loss).unwrap()).unwrap();
        let [weight, gradient, zero] = [1.0, 50.0, 0.0].map(Tensor::scalar);
        let operands = [&weight, &gradient, &hyper, &zero, &zero];
        let results = reference::evaluate(&onnxfit_graph::Op::Update(optimizer.rule), &operands, &vec![zero.ty(); 3]);
        results.unwrap().iter().map(|result| result.to_vec::<f32>()[0]).collect::<Vec<_>>()
    };
    assert_eq!(step(7.0), [0.75, 5.0, 2.5]);
    assert_eq!([f64::NAN, f64::NEG_INFINITY].map(step), [[1.0, 0.0, 0.0]; 2]);
}

#[test]
fn assumed_values_are_known_but_not_constant() {
    let b = Builder::new();
    let x = b.input("x", Tensor::scalar(0.0).ty()).unwrap();
    let square = b.square(x).unwrap();
    assert_eq!(b.known_value(square).unwrap(), None);
    assert!(b.assume(x, Tensor::scalar(3)).is_err());
    b.assume(x, Tensor::scalar(3.0)).unwrap();
    assert_eq!((b.known_value(square).unwrap(), b.constant_value(square)), (Some(Tensor::scalar(9.0)), None));
}

#[test]
fn a_huge_product_of_constants_is_not_worked_out_ahead() {
    let b = Builder::new();
    let ones = b.full(DType::F32, [1 << 14, 1 << 14], 1.0).unwrap();
    let error = b.try_constant_value(b.matmul(ones, ones).unwrap()).unwrap_err().to_string();
    assert!(error.contains("past the limit of 268435472 bytes"), "{error}");
    let ones = b.full(DType::F32, [1 << 11, 1 << 11], 1.0).unwrap();
    let error = b.try_constant_value(b.matmul(ones, ones).unwrap()).unwrap_err().to_string();
    assert!(error.contains("past the limit of 268435488 operations"), "{error}");
}
