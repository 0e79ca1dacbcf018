//! Each kind of loss, and the ways of cutting up a batch.

use onnxfit::data::read_npz;
use onnxfit::{DType, Tensor};
use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Dim, Editor, Model, ValueSpec};

use crate::support::{Chain, PLAIN, Workspace, assert_close, blobs, mlp};

/// The head's weights after a few plain steps.
fn after_steps(model: &Model, arrays: &[(&str, Tensor)], options: &str) -> Vec<f32> {
    let workspace = Workspace::new(model);
    workspace.arrays("data.npz", arrays);
    workspace.ok(&format!("train model.onnx data.npz {PLAIN} --batch-size 7 --steps 6 --out run {options}"));
    assert_ne!(workspace.weight("run/last.onnx", "head.weight"), workspace.weight("model.onnx", "head.weight"));
    workspace.weight("run/last.onnx", "head.weight")
}

#[test]
fn the_loss_is_taken_before_a_trailing_activation() {
    for (outputs, classes, activation) in [(3, 3, "Softmax"), (3, 3, "LogSoftmax"), (1, 2, "Sigmoid")] {
        let (x, target) = blobs(20, classes);
        let arrays = [("x", x), ("target", target)];
        let plain = after_steps(&mlp(4, outputs).finish(&[outputs]), &arrays, "");
        assert_close(&after_steps(&mlp(4, outputs).then(activation).finish(&[outputs]), &arrays, ""), &plain);
    }
}

#[test]
fn parts_and_a_fixed_batch_size_give_the_same_updates() {
    let x = blobs(40, 3).0.reshape([20, 2, 4]).unwrap();
    let target = Tensor::from_fn([20, 2], |at| if at % 7 < 3 { -100 } else { at as i64 % 3 });
    let arrays = [("x", x), ("target", target)];
    let model = |batch| Chain::with_batch(batch, &[2, 4]).matmul("head", 4, 3).finish(&[2, 3]);
    let whole = after_steps(&model(Dim::Unknown), &arrays, "--clip-norm 0.5");
    assert_close(&after_steps(&model(Dim::Unknown), &arrays, "--clip-norm 0.5 --accumulate 3"), &whole);
    for size in [1, 4] {
        assert_close(&after_steps(&model(Dim::Fixed(size)), &arrays, "--clip-norm 0.5 --no-repair batch"), &whole);
    }
}

#[test]
fn a_fixed_batch_size_scores_and_predicts_every_sample() {
    let [free, fixed] = [Dim::Unknown, Dim::Fixed(8)]
        .map(|batch| Workspace::with_blobs(&Chain::with_batch(batch, &[4]).gemm("head", 4, 3).finish(&[3]), 3));
    let losses =
        [&free, &fixed].map(|workspace| workspace.metric("model.onnx", "data.npz --no-repair batch", "loss") as f32);
    assert_close(&losses[..1], &losses[1..]);
    assert_eq!(fixed.rows("predict model.onnx data.npz --no-repair batch").len(), 90);
}

#[test]
fn classes_at_each_pixel() {
    let workspace = Workspace::new(&Chain::new(&[4, 2, 3]).conv("head", 4, 4, 1).finish(&[4, 2, 3]));
    let class = |sample: usize, pixel: usize| (sample + pixel) % 4;
    let x = Tensor::from_fn([30, 4, 2, 3], |at| f32::from(class(at / 24, at % 6) == at / 6 % 4));
    workspace
        .arrays("data.npz", &[("x", x), ("target", Tensor::from_fn([30, 2, 3], |at| class(at / 6, at % 6) as i64))]);
    workspace.ok("train model.onnx data.npz --epochs 20 --lr 0.3 --out run");
    assert_eq!(workspace.metric("run/last.onnx", "data.npz", "accuracy"), 1.0);
    assert_eq!(workspace.rows("predict run/last.onnx data.npz")[0]["label"], serde_json::json!([[0, 1, 2], [3, 0, 1]]));
}

#[test]
fn multi_hot_targets() {
    let workspace = Workspace::new(&mlp(4, 4).finish(&[4]));
    let target = Tensor::from_fn([64, 4], |at| f32::from((at / 4) >> (at % 4) & 1 == 1));
    workspace.arrays("data.npz", &[("x", target.clone()), ("target", target)]);
    workspace.ok("train model.onnx data.npz --epochs 30 --lr 0.1 --out run");
    assert_eq!(workspace.metric("run/last.onnx", "data.npz", "f1"), 1.0);
    assert_eq!(workspace.rows("predict run/last.onnx data.npz")[5]["label"], serde_json::json!([0, 2]));
}

#[test]
fn one_hot_targets_are_classes() {
    let workspace = Workspace::new(&mlp(4, 4).finish(&[4]));
    let target = Tensor::from_fn([64, 4], |at| f32::from(at / 4 % 4 == at % 4));
    workspace.arrays("data.npz", &[("x", target.clone()), ("target", target)]);
    workspace.ok("train model.onnx data.npz --epochs 10 --lr 0.1 --out run");
    assert_eq!(workspace.metric("run/last.onnx", "data.npz", "accuracy"), 1.0);
    assert_eq!(workspace.rows("predict run/last.onnx data.npz")[6]["label"], 2);
}

#[test]
fn regression_learns_large_targets_in_their_own_units() {
    let (workspace, x) = (Workspace::new(&mlp(4, 1).finish(&[1])), blobs(90, 4).0);
    let prices = Vec::from_iter(x.to_vec::<f32>().chunks(4).map(|row| 3e5 + 4e4 * row[0] - 2e4 * row[3]));
    workspace.arrays("data.npz", &[("x", x), ("target", Tensor::vector(prices.clone()))]);
    workspace.ok("train model.onnx data.npz --epochs 50 --out run");
    assert!(workspace.metric("run/best.onnx", "data.npz", "r2") > 0.99);
    let rows = workspace.rows("predict run/best.onnx data.npz");
    let errors =
        rows.iter().zip(&prices).map(|(row, &price)| (row["value"].as_f64().unwrap() - f64::from(price)).powi(2));
    let mean_squared_error = errors.sum::<f64>() / 90.0;
    assert!((workspace.metric("run/best.onnx", "data.npz", "loss") / mean_squared_error - 1.0).abs() < 1e-3);
}

#[test]
fn a_model_may_compute_its_own_loss() {
    let model = mlp(4, 1).finish(&[1]);
    let mut editor = model.edit();
    editor.set_input(&Chain::new(&[4]).spec("truth", &[1]));
    editor.add_node(NodeProto::new("Sub", &["y", "truth"], &["error"]));
    editor.add_node(NodeProto::new("Mul", &["error", "error"], &["squares"]));
    editor.add_node(NodeProto::new("ReduceMean", &["squares"], &["mse"]).with("keepdims", 0));
    editor.set_output(&ValueSpec::new("mse", DType::F32, []));
    let arrays = [("x", blobs(20, 3).0), ("target", Tensor::from_fn([20], |at| at as f32 / 21.0))];
    let own = after_steps(&editor.finish().unwrap(), &arrays, "--loss-output mse");
    assert_close(&own, &after_steps(&model, &arrays, "--task regress"));
}

#[test]
fn run_copes_with_a_shape_that_depends_on_an_input() {
    let mut editor = Editor::new(17);
    editor.set_input(&ValueSpec::new("x", DType::F32, [Dim::Fixed(6)]));
    editor.set_input(&ValueSpec::new("shape", DType::I64, [Dim::Fixed(2)]));
    editor.add_node(NodeProto::new("Reshape", &["x", "shape"], &["y"]));
    editor.set_output(&ValueSpec::new("y", DType::F32, [Dim::Unknown, Dim::Unknown]));
    let (workspace, x) = (Workspace::new(&editor.finish().unwrap()), Tensor::from_fn([6], |at| at as f32));
    workspace.arrays("in.npz", &[("x", x.clone()), ("shape", Tensor::vector(vec![3i64, 2]))]);
    workspace.ok("run model.onnx --inputs in.npz --outputs out.npz");
    assert_eq!(read_npz(workspace.path("out.npz")).unwrap(), [("y".to_owned(), x.reshape([3, 2]).unwrap())]);
}

#[test]
fn a_loss_that_is_not_finite_names_its_node() {
    let workspace =
        Workspace::with_blobs(&Chain::new(&[4]).gemm("body", 4, 8).then("Sqrt").gemm("head", 8, 3).finish(&[3]), 3);
    let output = workspace.output("train model.onnx data.npz --out run");
    let messages = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && messages.contains("node `Sqrt`"), "{messages}");
}

#[test]
fn a_small_trained_model_keeps_its_function_on_raw_columns() {
    let weights = [vec![3.0f32, -2.0], vec![50.0]].map(Tensor::vector);
    let model = crate::support::Chain::new(&[2]).gemm("fit", 2, 1).finish(&[1]);
    let stored = model.weights().into_iter().zip(weights);
    let exact = stored.map(|(weight, values)| (weight.name, values.reshape(weight.ty.shape).unwrap()));
    let workspace = Workspace::new(&model.with_weights(exact).unwrap());
    let x = Tensor::from_fn([60, 2], |at| 1000.0 + (at * at % 97) as f32);
    let target = Vec::from_iter(x.to_vec::<f32>().chunks(2).map(|row| 3.0 * row[0] - 2.0 * row[1] + 50.01));
    workspace.arrays("data.npz", &[("x", x), ("target", Tensor::vector(target))]);
    workspace.ok("train model.onnx data.npz --steps 1 --lr 0 --out run");
    assert!(workspace.metric("run/last.onnx", "data.npz", "r2") > 0.9999);
}
