//! Bad input ends with code 2 and one message, and leaves no run folder.

use std::fs;

use onnxfit::{DType, Tensor};
use onnxfit_onnx::Dim;
use onnxfit_onnx::proto::StringStringEntryProto;
use prost::Message;

use crate::support::{Chain, Workspace, blobs, cnn, mlp, native};

fn workspace() -> Workspace {
    Workspace::with_blobs(&mlp(4, 3).finish(&[3]), 3)
}

#[test]
fn a_file_that_is_no_model() {
    let workspace = workspace();
    let bytes = fs::read(workspace.path("model.onnx")).unwrap();
    workspace.write("cut.onnx", &bytes[..bytes.len() / 2]);
    workspace.write("text.onnx", "not a model\n");
    workspace.write("empty.onnx", "");
    for file in ["cut.onnx", "text.onnx", "empty.onnx", "absent.onnx"] {
        for command in ["train FILE data.npz", "eval FILE data.npz", "predict FILE data.npz", "inspect FILE"] {
            workspace.refuses(&command.replace("FILE", file), &[file]);
        }
    }
    workspace.refuses("train data.npz model.onnx", &["the model comes first"]);
}

#[test]
fn all_unsupported_operators_are_listed() {
    let workspace = Workspace::with_blobs(&mlp(4, 3).then("Frobnicate").then("Twiddle").finish(&[3]), 3);
    workspace.refuses("train model.onnx data.npz", &["Frobnicate, at `Frobnicate`", "Twiddle, at `Twiddle`"]);
}

#[test]
fn tensors_that_lie_about_their_bytes() {
    let workspace = workspace();
    let mut huge = workspace.model("model.onnx").proto().clone();
    huge.graph.initializer[0].dims = vec![1 << 20, 1 << 20];
    workspace.write("huge.onnx", huge.encode_to_vec());
    workspace.refuses("train huge.onnx data.npz", &["huge.onnx", "body.weight"]);

    let mut escaping = workspace.model("model.onnx").proto().clone();
    let weight = &mut escaping.graph.initializer[0];
    (weight.raw_data, weight.data_location) = (Default::default(), 1);
    weight.external_data = vec![StringStringEntryProto { key: "location".into(), value: "../data.npz".into() }];
    workspace.write("inner/escaping.onnx", escaping.encode_to_vec());
    workspace.refuses("train inner/escaping.onnx data.npz", &["../data.npz"]);
}

#[test]
fn a_huge_fixed_batch_is_not_made_up() {
    let workspace = Workspace::new(&Chain::with_batch(Dim::Fixed(1 << 32), &[4]).gemm("head", 4, 3).finish(&[3]));
    assert!(workspace.ok("inspect model.onnx").contains("stays fixed at 4294967296"));
}

#[test]
fn data_that_does_not_fit_shows_both_shapes() {
    let (workspace, (x, target)) = (workspace(), blobs(90, 3));
    workspace.arrays("wide.npz", &[("x", Tensor::zeros(DType::F32, [90, 5])), ("target", target.clone())]);
    for command in ["train model.onnx", "eval model.onnx", "predict model.onnx", "train model.onnx data.npz --val"] {
        workspace.refuses(&format!("{command} wide.npz"), &["wide.npz", "[N, 5]", "[batch, 4]"]);
    }
    workspace.refuses("run model.onnx --inputs wide.npz --outputs out.npz", &["[90, 5]", "[batch, 4]"]);
    workspace.arrays("deep.npz", &[("x", x.clone()), ("target", Tensor::full(DType::F32, [90, 2, 5], 0.5))]);
    workspace.refuses("train model.onnx deep.npz", &["[N, 2, 5]", "[N, 3]"]);
    workspace.arrays("other.npz", &[("a", x.clone()), ("b", x.clone()), ("target", target)]);
    workspace.refuses("train model.onnx other.npz", &["`x`", "`a`", "`b`"]);
    workspace.arrays("bare.npz", &[("x", x)]);
    workspace.refuses("train model.onnx bare.npz", &["bare.npz", "no target"]);

    let workspace = Workspace::new(&cnn(2));
    workspace.images("photos", &["a", "b"], 3);
    workspace.refuses("train model.onnx photos --image-size 16384 --channels rgb", &["16384x16384", "over the limit"]);
    workspace.refuses("train model.onnx photos --image-size 16", &["[N, 1, 16, 16]", "[batch, 1, 8, 8]"]);
}

#[test]
fn run_takes_only_inputs_and_keeps_its_files() {
    let (workspace, (x, _)) = (workspace(), blobs(2, 3));
    workspace.arrays("both.npz", &[("x", x), ("y", Tensor::zeros(DType::F32, [2, 3]))]);
    workspace.refuses("run model.onnx --inputs both.npz --outputs out.npz", &["no input `y`", "`x`"]);
    workspace.refuses("run model.onnx --inputs data.npz --outputs ./data.npz", &["would overwrite"]);
}

#[test]
fn folders_at_the_wrong_level() {
    let workspace = Workspace::new(&cnn(2));
    workspace.images("all/old", &["cat", "dog"], 3);
    workspace.images("all/new", &["cat", "dog"], 3);
    workspace.refuses("train model.onnx all", &["could be new, old, or the folders within them, cat, dog", "--labels"]);
    workspace.messages("train model.onnx all/old --steps 1 --out run");
    workspace.refuses("train model.onnx all/old/cat", &["a folder for each class"]);
    for command in ["eval run all/old", "inspect run"] {
        workspace.refuses(command, &["a folder", &native("run/best.onnx")]);
    }
}

#[test]
fn a_label_out_of_range() {
    let workspace = workspace();
    for label in [3i64, 70, -1] {
        let (x, mut target) = blobs(90, 3);
        target.values_mut().unwrap()[80] = label;
        workspace.arrays("bad.npz", &[("x", x), ("target", target)]);
        for command in ["train model.onnx bad.npz", "train model.onnx bad.npz --head keep", "eval model.onnx bad.npz"] {
            workspace.refuses(command, &["bad.npz", &format!("label {label} is out of range"), "3 classes"]);
        }
    }
    workspace.ok("train model.onnx bad.npz --on-bad-sample skip --epochs 1 --out run");
}

#[test]
fn an_empty_folder() {
    let workspace = workspace();
    fs::create_dir(workspace.path("nothing")).unwrap();
    workspace.refuses("train model.onnx nothing", &["nothing", "empty"]);
}

#[test]
fn options_that_cannot_work() {
    let workspace = workspace();
    workspace.write("typo.toml", "epoch = 3\n");
    workspace.write("kind.toml", "epochs = 'many'\n");
    workspace.write("broken.toml", "epochs 3\n");
    let cases: [(&str, &[&str]); 14] = [
        ("--config typo.toml", &["typo.toml", "`epoch`", "`epochs`"]),
        ("--config kind.toml", &["kind.toml", "epochs", "many"]),
        ("--config broken.toml", &["broken.toml", "line 1"]),
        ("--lr -1", &["--lr", "-1"]),
        ("--lr nan", &["--lr"]),
        ("--batch-size 0", &["--batch-size"]),
        ("--optimizer lion", &["lion", "adamw"]),
        ("--resume", &["--out"]),
        ("--out tuned.onnx", &["folder", "best.onnx"]),
        ("--warmup 18446744073709551615", &["--warmup", "at most"]),
        ("--val 20", &["between 0 and 1"]),
        ("--output z", &["`z`", "`y`"]),
        ("--best-by speed", &["speed", "accuracy"]),
        ("--val none --patience 2", &["patience"]),
    ];
    for (options, parts) in cases {
        workspace.refuses(&format!("train model.onnx data.npz {options}"), parts);
    }
}

#[test]
fn marks_beside_the_classes_are_labels_out_of_range() {
    let (workspace, (x, target)) = (workspace(), blobs(90, 3));
    for mark in [-1, 99] {
        let mut labels = target.to_vec::<i64>();
        labels[10..14].fill(mark);
        workspace.arrays("marked.npz", &[("x", x.clone()), ("target", Tensor::vector(labels))]);
        workspace.refuses("train model.onnx marked.npz", &["marked.npz", &mark.to_string(), "out of range"]);
    }
}

#[test]
fn with_no_task_that_fits_each_gives_its_reason() {
    let workspace = workspace();
    workspace.arrays("bare.npz", &[("x", blobs(9, 3).0)]);
    let reasons = [
        "no task fits model.onnx and bare.npz",
        "classify, regress: ",
        "--target",
        "detect, segment, keypoints: ",
        "no boxes",
    ];
    workspace.refuses("train model.onnx bare.npz", &reasons);
    workspace.refuses("train model.onnx data.npz --task segment", &["has no boxes", "try --task classify"]);
}

#[test]
fn predict_warns_once_of_each_sample_that_it_skips() {
    let workspace = Workspace::new(&cnn(2));
    workspace.images("photos", &["a"], 2);
    workspace.write("photos/a/0.png", "no image");
    let command = "predict model.onnx photos/a --on-bad-sample skip";
    assert_eq!((workspace.rows(command).len(), workspace.messages(command).matches("0.png").count()), (1, 1));
}
