//! What a session promises beyond right numbers.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use onnxfit_cpu::CpuDevice;
use onnxfit_graph::{ConvGeometry, Extreme, Op, Optimizer, RandomStream, UpdateRule, Window, gradients};
use onnxfit_runtime::{Precision, Program, Reference, Session, SessionOptions};
use onnxfit_tensor::{DType, Tensor, TensorType};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[allow(unsafe_code)]
// SAFETY: it only passes calls on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises carry over.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises carry over.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn cpu() -> SessionOptions {
    SessionOptions::new(CpuDevice::new(1, Default::default()).unwrap())
}

fn ramp(shape: &[usize]) -> Tensor {
    Tensor::from_fn(shape, |at| (at % 7) as f32 / 7.0 - 0.4)
}

/// A small classifier's training step, and its inputs.
fn classifier(session: &mut Session, labels: Vec<i64>) -> (Program, [(&'static str, Tensor); 3]) {
    let shapes: [(&str, &[usize]); 3] = [("filters", &[4, 2, 3, 3]), ("bias", &[4]), ("dense", &[3, 36])];
    let optimizer = Optimizer::new(UpdateRule::Adam { decoupled: true }, 0.01);
    for (name, shape) in shapes {
        session.parameters_mut().insert(name, &ramp(shape)).unwrap();
        for state in optimizer.state_names(name) {
            session.parameters_mut().insert_zeros(&state, TensorType::new(DType::F32, shape)).unwrap();
        }
    }
    let program = Program::new(move |b, inputs| {
        let weights = shapes.map(|(name, shape)| b.parameter(name, TensorType::new(DType::F32, shape)).unwrap());
        let features =
            b.relu(b.add_bias(b.conv(inputs.get("x")?, weights[0], Window::new([3, 3]).into())?, weights[1])?)?;
        let pooled = b.max_pool(features, Window::new([2, 2]).with_stride(2), false)?.0;
        let logits = b.matmul(b.reshape(pooled, [2, 36])?, b.matrix_transpose(weights[2])?)?;
        let labels = inputs.get("y")?;
        let loss = b.named("loss", || b.mean_all(b.cross_entropy(logits, labels, 1, 0.0)?))?;
        let pairs: Vec<_> = weights.into_iter().zip(gradients(b, loss, &weights)?.into_iter().flatten()).collect();
        optimizer.apply(b, inputs.get("hyper")?, &pairs)?;
        Ok(b.output("loss", loss)?)
    });
    (program, [("x", ramp(&[2, 2, 8, 8])), ("y", Tensor::vector(labels)), ("hyper", optimizer.hyper(0, DType::F32))])
}

fn borrowed<'a>(inputs: &'a [(&'static str, Tensor)]) -> Vec<(&'static str, &'a Tensor)> {
    inputs.iter().map(|(name, tensor)| (*name, tensor)).collect()
}

#[test]
#[cfg_attr(separate_buffers, ignore = "each buffer is an allocation")]
fn a_steady_step_allocates_nothing_and_is_fused() {
    let mut session = Session::new(cpu());
    let (program, inputs) = classifier(&mut session, vec![0, 2]);
    let inputs = borrowed(&inputs);
    session.run(&program, &inputs).unwrap();
    let before = ALLOCATIONS.get();
    session.run(&program, &inputs).unwrap();
    assert_eq!(ALLOCATIONS.get(), before);

    let count = |kind: &str| session.profile().0.iter().filter(|step| step.kind == kind).count();
    assert_eq!([count("weight gradient and update"), count("weight gradient"), count("reference")], [2, 0, 0]);
    assert_eq!(
        session.profile().0.iter().map(|step| step.kind).take(3).collect::<Vec<_>>(),
        ["copy", "convolution", "max pool"]
    );
    let products = session.profile().0.into_iter().filter(|step| step.flops > 0.0);
    let kinds = Vec::from_iter(products.map(|step| step.kind));
    assert_eq!((kinds.len(), kinds[0]), (5, "convolution"), "{}", session.profile());
}

#[test]
fn a_freed_workspace_changes_no_later_step() {
    let weights = |frees: bool| {
        let mut session = Session::new(cpu());
        let (program, inputs) = classifier(&mut session, vec![0, 2]);
        for _ in 0..3 {
            session.run(&program, &borrowed(&inputs)).unwrap();
            frees.then(|| session.free_workspace());
        }
        Vec::from_iter(session.parameters().names().map(|name| session.parameters().get(name).unwrap()))
    };
    assert_eq!(weights(true), weights(false));
}

#[test]
fn results_and_snapshots_outlive_later_runs() {
    let mut session = Session::new(cpu());
    let (program, inputs) = classifier(&mut session, vec![0, 2]);
    let first = session.run(&program, &borrowed(&inputs)).unwrap()["loss"].clone();
    let (value, dense) = (first.to_vec::<f32>(), session.parameters().get("dense").unwrap());
    let snapshot = session.parameters().snapshot([("dense", "kept")]).unwrap();
    assert_ne!(session.run(&program, &borrowed(&inputs)).unwrap()["loss"], first);
    assert_eq!(first.to_vec::<f32>(), value);
    assert_eq!(snapshot.get("kept").unwrap(), dense);
    assert_ne!(session.parameters().get("dense").unwrap(), dense);
}

#[test]
fn errors_name_the_node_or_the_parameter() {
    for options in [cpu(), SessionOptions::new(Reference::default())] {
        let mut session = Session::new(options);
        let (program, inputs) = classifier(&mut session, vec![0, 3]);
        let message = |session: &mut Session| session.run(&program, &borrowed(&inputs)).unwrap_err().to_string();
        let bad_label = message(&mut session);
        assert!(bad_label.starts_with("node `loss`") && bad_label.ends_with("label 3 is out of range for 3 classes"));
        session.parameters_mut().insert("bias", &ramp(&[5])).unwrap();
        assert_eq!(message(&mut session), "`bias` must be float32[4], got float32[5]");
    }
}

#[test]
fn parameters_can_swap() {
    let mut session = Session::new(cpu());
    let swap = Program::new(|b, _| {
        let [left, right] = ["left", "right"].map(|name| b.parameter(name, TensorType::new(DType::I32, [])).unwrap());
        b.update("left", right)?;
        b.update("right", left)?;
        Ok(b.output("old left", left)?)
    });
    session.parameters_mut().insert("left", &Tensor::scalar(1)).unwrap();
    session.parameters_mut().insert("right", &Tensor::scalar(2)).unwrap();
    assert_eq!(session.run(&swap, &[]).unwrap()["old left"], Tensor::scalar(1));
    assert_eq!(["left", "right"].map(|name| session.parameters().get(name).unwrap()), [2, 1].map(Tensor::scalar));
}

#[test]
fn plans_are_cached_up_to_a_bound() {
    let (mut session, builds) = (Session::new(cpu()), Arc::new(AtomicUsize::new(0)));
    let counter = builds.clone();
    let program = Program::new(move |b, inputs| {
        counter.fetch_add(1, Ordering::Relaxed);
        Ok(b.output("y", b.neg(inputs.get("x")?)?)?)
    });
    let mut builds_for = |sizes: &[usize]| {
        sizes.iter().for_each(|&size| _ = session.run(&program, &[("x", &ramp(&[size]))]).unwrap());
        builds.swap(0, Ordering::Relaxed)
    };
    assert_eq!(builds_for(&[1, 2, 1, 2]), 2);
    assert_eq!(builds_for(&(3..100).collect::<Vec<_>>()), 97);
    assert_eq!(builds_for(&[99, 1]), 1);
}

#[test]
fn bf16_rounds_the_operands_of_products_and_not_their_sums() {
    let square = Program::new(|b, inputs| Ok(b.output("y", b.matmul(inputs.get("x")?, inputs.get("x")?)?)?));
    // Just above the middle between 1 and the next bf16 number.
    let (given, rounded) = (1.0 + 1.5 / 256.0, 1.0 + 1.0 / 128.0);
    let mut session = Session::new(cpu().precision(Precision::Bf16));
    let outputs = session.run(&square, &[("x", &Tensor::from_fn([64, 64], |_| given as f32))]).unwrap();
    let factor: f64 = if cpu().device().has(Precision::Bf16) { rounded } else { given };
    assert_eq!(outputs["y"].to_vec::<f64>(), [64.0 * factor * factor; 64 * 64]);
}

#[test]
fn a_schedule_prints_its_steps() {
    let mut session = Session::new(cpu());
    let (program, inputs) = classifier(&mut session, vec![0, 2]);
    let schedule = session.compile(&program, &borrowed(&inputs)).unwrap().unwrap();
    let printed = schedule.to_string();
    assert!(printed.lines().count() > schedule.steps.len(), "{printed}");
    assert!(
        ["filters", "convolution", "weight gradient and update"].iter().all(|word| printed.contains(word)),
        "{printed}"
    );
}

#[test]
fn a_shared_weight_moves_to_the_device_once_and_is_copied_only_when_written() {
    let (options, values) = (cpu(), ramp(&[40, 50]));
    let weight = onnxfit_tensor::SharedTensor::new(values.clone());
    let ty = values.ty();
    let multiply =
        Program::new(move |b, inputs| Ok(b.output("y", b.matmul(inputs.get("x")?, b.parameter("w", ty.clone())?)?)?));
    let [mut writer, mut reader] = [0, 1].map(|_| {
        let mut session = Session::new(options.clone());
        session.parameters_mut().share("w", weight.clone());
        session.run(&multiply, &[("x", &ramp(&[8, 40]))]).unwrap();
        session
    });
    let address = |session: &mut Session| {
        let store = session.parameters_mut();
        std::ptr::from_ref(store.buffer("w", &values.ty(), store.packing("w")).unwrap()).addr()
    };
    assert!(reader.parameters().packing("w").is_some());
    assert_eq!(address(&mut writer), address(&mut reader));
    writer.parameters_mut().flat_mut("w").unwrap().fill(0.0);
    assert_eq!([reader.parameters().get("w").unwrap(), weight.to_tensor().unwrap()], [values.clone(), values]);
}

#[test]
fn catching_up_agrees_with_the_reference() {
    for rule in [UpdateRule::Sgd, UpdateRule::Momentum { nesterov: true }, UpdateRule::Adam { decoupled: true }] {
        let program = Program::new(move |b, inputs| {
            let operands = Vec::from_iter(inputs.iter().map(|(_, value)| value).take(3 + rule.state_names().len()));
            Ok(b.output("rows", b.apply(Op::CatchUp(rule), &operands)?[0])?)
        });
        let history = (0..6).flat_map(|step| Optimizer::new(rule, 0.1).hyper(step, DType::F32).to_vec::<f32>());
        let inputs = [
            ("rows", ramp(&[9, 21])),
            ("since", Tensor::from_fn([9], |row| row as i32 % 7)),
            ("history", Tensor::new([6, onnxfit_graph::hyper::COUNT], history.collect()).unwrap()),
            ("first", ramp(&[9, 21])),
            ("second", Tensor::full(DType::F32, [9, 21], 0.5)),
        ];
        let [fast, slow] = [cpu(), SessionOptions::new(Reference::default())]
            .map(|options| Session::new(options).run(&program, &borrowed(&inputs)).unwrap()["rows"].to_vec::<f32>());
        assert!(fast.iter().zip(&slow).all(|(fast, slow)| (fast - slow).abs() < 1e-5), "{rule:?}");
    }
}

#[test]
fn a_large_gated_product_is_made_again_for_the_weights_gradient() {
    let program = Program::new(|b, inputs| {
        let weight = |name, shape: [usize; 2]| b.parameter(name, TensorType::new(DType::F32, shape));
        let (gate, up, down) = (weight("gate", [4, 512])?, weight("up", [4, 512])?, weight("down", [512, 4])?);
        let (x, mut results) = (inputs.get("x")?, Vec::new());
        for x in [x, b.neg(x)?, b.square(x)?, b.abs(x)?] {
            results.push(b.matmul(b.mul(b.matmul(x, gate)?, b.matmul(x, up)?)?, down)?);
        }
        let found = gradients(b, b.sum_all(b.square(b.concat(&results, 1)?)?)?, &[gate, up, down])?;
        Ok(["gate", "up", "down"]
            .iter()
            .zip(found)
            .try_for_each(|(name, gradient)| b.output(name, gradient.unwrap()))?)
    });
    let mut session = Session::new(cpu());
    for (name, shape) in [("gate", [4, 512]), ("up", [4, 512]), ("down", [512, 4])] {
        session.parameters_mut().insert(name, &ramp(&shape)).unwrap();
    }
    // The rows repeat after seven, so the large batch's mean gradient is the small one's.
    let [small, large] = [7, 7 * 3600].map(|rows| {
        let x = ramp(&[rows, 4]);
        let printed = session.compile(&program, &[("x", &x)]).unwrap().unwrap().to_string();
        let sums = session.run(&program, &[("x", &x)]).unwrap()["down"].to_vec::<f64>();
        (printed.matches("elementwise").count(), Vec::from_iter(sums.iter().map(|sum| sum / rows as f64)))
    });
    // The four products, and the three functions of `x`.
    assert_eq!(large.0, small.0 + 7);
    let scale = small.1.iter().fold(0.0, |scale: f64, mean| scale.max(mean.abs()));
    assert!(small.1.iter().zip(large.1).all(|(small, large)| (small - large).abs() < 1e-4 * scale));
}

/// These are too large for the reference, and large enough for each split that only many samples or threads bring about.
#[test]
fn large_layers_have_the_same_bits_on_any_number_of_threads() {
    let layers = [[40, 3, 8, 96, 1], [24, 16, 16, 56, 16], [8, 256, 192, 14, 1], [16, 64, 64, 48, 1]];
    for ([batch, inputs, outputs, size, groups], kernel) in
        layers.into_iter().flat_map(|layer| [(layer, 1), (layer, 3)])
    {
        let program = Program::new(move |b, given| {
            let geometry = ConvGeometry { window: Window::new([kernel; 2]).with_padding(kernel / 2), groups };
            let [x, weights, scale] = ["x", "weights", "scale"].map(|name| given.get(name).unwrap());
            let normalised = b.op(Op::BatchNorm { eps: 1e-3 }, &[b.conv(x, weights, geometry)?, scale, scale])?;
            let loss = b.sum_all(b.square(b.mul(normalised, b.sigmoid(normalised)?)?)?)?;
            let found = gradients(b, loss, &[x, weights, scale])?.into_iter().flatten();
            Ok(found.enumerate().try_for_each(|(at, gradient)| b.output(&at.to_string(), gradient))?)
        });
        let noise = |shape: &[usize]| Tensor::from_fn(shape, |at| RandomStream::new(1, 0).uniform(at as u64) - 0.5);
        let (x, weights) = (noise(&[batch, inputs, size, size]), noise(&[outputs, inputs / groups, kernel, kernel]));
        let inputs = [("x", x), ("weights", weights), ("scale", noise(&[outputs]))];
        let [one, others @ ..] = [1, 2, 16, 64].map(|threads| {
            let mut session = Session::new(SessionOptions::new(CpuDevice::new(threads, Default::default()).unwrap()));
            Vec::from_iter(session.run(&program, &borrowed(&inputs)).unwrap().iter().map(|(_, x)| x.bytes().to_vec()))
        });
        assert!(others.iter().all(|other| *other == one), "{outputs} channels, a window of {kernel}");
    }
}

#[test]
fn indices_and_integers_have_kernels_that_report_bad_data() {
    let program = Program::new(|b, inputs| {
        let (x, divisor) = (inputs.get("x")?, inputs.get("divisor")?);
        let best = b.top_k(Extreme::Max, x, 1, 2)?;
        let places = b.div(b.mul_scalar(b.add(best, b.arg_reduce(Extreme::Min, x, 1, false)?)?, 2.0)?, divisor)?;
        let picked = b.gather_elements(x, places, 1)?;
        Ok(b.output("dx", gradients(b, b.sum_all(picked)?, &[x])?[0].unwrap())?)
    });
    let mut session = Session::new(cpu());
    let mut run = |divisor: i64| {
        let inputs = [("x", &ramp(&[3, 7])), ("divisor", &Tensor::scalar(divisor))];
        session.run(&program, &inputs).map(drop).map_err(|error| error.to_string())
    };
    assert!(run(0).unwrap_err().ends_with("integer division by zero"));
    assert!(run(1).unwrap_err().ends_with("index 12 is out of range for an axis of size 7"));
    run(2).unwrap();
    assert!(session.profile().0.iter().all(|step| step.kind != "reference"));
}

#[test]
fn an_activation_whose_slope_is_fused_is_still_not_kept() {
    let program = Program::new(|b, inputs| {
        let [up, down] = [("up", [4, 512]), ("down", [512, 4])]
            .map(|(name, shape)| b.parameter(name, TensorType::new(DType::F32, shape)).unwrap());
        let hidden = b.unary(onnxfit_graph::Unary::Gelu, b.matmul(inputs.get("x")?, up)?)?;
        let found = gradients(b, b.sum_all(b.square(b.matmul(hidden, down)?)?)?, &[up, down])?;
        Ok(["up", "down"].iter().zip(found).try_for_each(|(name, gradient)| b.output(name, gradient.unwrap()))?)
    });
    let mut session = Session::new(cpu());
    for (name, shape) in [("up", [4, 512]), ("down", [512, 4])] {
        session.parameters_mut().insert(name, &ramp(&shape)).unwrap();
    }
    let printed = session.compile(&program, &[("x", &ramp(&[100_000, 4]))]).unwrap().unwrap().to_string();
    assert_eq!(["slope of Gelu", "elementwise (Gelu)"].map(|step| printed.matches(step).count()), [1, 2], "{printed}");
}
