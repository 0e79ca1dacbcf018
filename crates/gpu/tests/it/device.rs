//! What the GPU promises beyond right numbers.

use onnxfit_gpu::{GpuDevice, GpuOptions};
use onnxfit_graph::{Binary, Optimizer, UpdateRule, gradients, skip_unless_finite};
use onnxfit_runtime::{Program, Session};
use onnxfit_tensor::{DType, Tensor, TensorType};

use crate::harness::{checked, session};

fn table() -> Tensor {
    Tensor::from_fn([9, 5], |at| (at % 7) as f32 / 7.0 - 0.4)
}

/// A step that classifies `x` plus the rows of a table, where the labels are divided by `divisor`.
fn lookup_step(session: &mut Session) -> impl Fn(&mut Session, f32, [i64; 3]) -> onnxfit_error::Result<f32> + use<> {
    session.parameters_mut().insert("table", &table()).unwrap();
    let sgd = Optimizer::new(UpdateRule::Sgd, 0.5);
    let program = Program::new(move |b, inputs| {
        let table = b.parameter("table", TensorType::new(DType::F32, [9, 5]))?;
        let logits = b.relu(b.add(b.gather(table, inputs.get("rows")?, 0)?, inputs.get("x")?)?)?;
        let labels = b.binary(Binary::Div, inputs.get("labels")?, inputs.get("divisor")?)?;
        let loss = b.sum_all(b.cross_entropy(logits, labels, 1, 0.0)?)?;
        let hyper = skip_unless_finite(b, b.constant(sgd.hyper(0, DType::F32)), loss)?;
        sgd.apply(b, hyper, &[(table, gradients(b, loss, &[table])?[0].unwrap())])?;
        Ok(b.output("loss", loss)?)
    });
    move |session, x, [row, label, divisor]| {
        let (rows, labels) = (Tensor::vector(vec![1, row]), Tensor::vector(vec![0, label]));
        let inputs =
            [("x", &Tensor::scalar(x)), ("rows", &rows), ("labels", &labels), ("divisor", &Tensor::scalar(divisor))];
        Ok(session.run(&program, &inputs)?["loss"].to_vec()[0])
    }
}

#[test]
fn bad_data_is_named_and_changes_no_weight() {
    let Some(mut session) = session(checked(), Default::default()) else { return };
    let step = lookup_step(&mut session);
    for (numbers, cause) in [
        ([-10, 2, 1], "index -10 is out of range for an axis of size 9"),
        ([1 << 40, 2, 1], "index 1099511627776 is out of range"),
        ([3, 5, 1], "label 5 is out of range for 5 classes"),
        ([3, 2, 0], "division by zero"),
    ] {
        let error = step(&mut session, 0.5, numbers).unwrap_err();
        assert!(error.is_bad_input() && error.to_string().contains(cause), "{error}");
    }
    for x in [f32::NAN, f32::INFINITY] {
        assert!(step(&mut session, x, [3, 2, 1]).unwrap().is_nan());
    }
    assert_eq!(session.parameters().get("table").unwrap(), table());
    let losses = [(); 2].map(|()| step(&mut session, 0.5, [3, 2, 1]).unwrap());
    assert!(losses[1] < losses[0]);
}

#[test]
fn the_host_waits_only_for_the_loss() {
    let Some(mut session) = session(GpuOptions::default(), Default::default()) else { return };
    lookup_step(&mut session)(&mut session, 0.5, [3, 2, 1]).unwrap();
    let traffic = session.profile().1.unwrap();
    // The second submission is the backward pass. Besides the loss, four words say whether an index was out of range.
    assert_eq!([traffic.submissions, traffic.host_calls, traffic.read_bytes], [2, 0, 4 + 16]);
}

#[test]
fn snapshots_and_the_hosts_writes_keep_their_order() {
    let Some(mut session) = session(checked(), Default::default()) else { return };
    let step = lookup_step(&mut session);
    let first = step(&mut session, 0.5, [3, 2, 1]).unwrap();
    let (snapshot, after_one) = (session.parameters().clone(), session.parameters().get("table").unwrap());
    step(&mut session, 0.5, [3, 2, 1]).unwrap();
    assert_eq!(snapshot.get("table").unwrap(), after_one);
    assert_ne!(session.parameters().get("table").unwrap(), after_one);

    session.parameters_mut().flat_mut("table").unwrap().copy_from_slice(table().values().unwrap());
    assert_eq!(step(&mut session, 0.5, [3, 2, 1]).unwrap(), first);
    assert_eq!(session.parameters().get("table").unwrap(), after_one);
}

#[test]
fn host_calls_and_float64_leave_the_gpu_and_are_named() {
    let options = GpuOptions { is_profiled: true, ..checked() };
    let Some(mut session) = session(options, Default::default()) else { return };
    let program = Program::new(|b, inputs| {
        let x = inputs.get("x")?;
        let reversed = |given: &[Tensor]| vec![Tensor::vector(given[0].to_vec::<bool>().into_iter().rev().collect())];
        let is_negative = b.less(x, b.scalar_like(x, 0.0))?;
        let flags = b.host("reverse", &[is_negative], vec![b.ty(is_negative)], reversed)?[0];
        let precise = b.add_scalar(b.cast(b.select(flags, x, b.neg(x)?)?, DType::F64)?, 1e-12)?;
        Ok(b.output("y", precise)?)
    });
    let y = session.run(&program, &[("x", &Tensor::vector(vec![-1.0f32, 2.0, 3.0]))]).unwrap()["y"].to_vec::<f64>();
    assert_eq!(y, [1.0 + 1e-12, -2.0 + 1e-12, 3.0 + 1e-12]);
    let kinds = Vec::from_iter(session.profile().0.into_iter().map(|step| step.kind));
    assert_eq!(kinds, ["elementwise", "host call", "elementwise", "reference", "reference"]);
}

#[test]
fn a_gpu_that_is_not_there_is_refused() {
    let error = GpuDevice::new(99, Default::default(), GpuOptions::default()).unwrap_err();
    assert!(
        error.is_bad_input() && ["no gpu:99", "no GPU was found"].iter().any(|cause| error.to_string().contains(cause))
    );
}
