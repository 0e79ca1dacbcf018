//! New heads, and frozen weights.

use onnxfit::Tensor;
use onnxfit_onnx::proto::NodeProto;

use crate::support::{Chain, Workspace, blobs, cnn, mlp};

#[test]
fn each_kind_of_last_layer_is_replaced_for_other_classes() {
    let reshape = |chain: Chain, to: &[i64]| {
        chain.node(NodeProto::new("Reshape", &[], &[]), &[("shape", Tensor::vector(to.to_vec()))])
    };
    let convolution = Chain::new(&[4, 1, 1]).conv("head", 4, 10, 1).then("GlobalAveragePool");
    let tempered = mlp(4, 10).node(NodeProto::new("Div", &[], &[]), &[("temperature", Tensor::scalar(2f32))]);
    let product = Chain::new(&[4]).matmul("head", 4, 10);
    for chain in [mlp(4, 10), product.then("Softmax"), tempered.then("Softmax"), reshape(convolution, &[-1, 10])] {
        let workspace = Workspace::with_blobs(&chain.finish(&[10]), 3);
        workspace.ok("train model.onnx data.npz --epochs 10 --lr 0.1 --out run");
        let model = workspace.model("run/last.onnx");
        assert_eq!(model.outputs()[0].to_string(), "float32[batch, 3]");
        assert_eq!(model.tensor("head.bias").unwrap().shape(), [3]);
        assert_eq!(workspace.metric("run/last.onnx", "data.npz", "accuracy"), 1.0);
    }
}

#[test]
fn the_activation_after_a_new_head_suits_the_targets() {
    let (x, classes) = blobs(90, 3);
    let several = Tensor::from_fn([90, 3], |at| f32::from(at / 3 % 3 != at % 3));
    let numbers = |scale: f32| Tensor::from_fn([90], |sample| scale * (0.2 + 0.3 * (sample % 3) as f32));
    let cases = [
        ("Sigmoid", 1, classes, "Softmax", "accuracy"),
        ("Softmax", 3, several, "Sigmoid", "accuracy"),
        ("LogSoftmax", 10, numbers(50.5), "", "r2"),
        ("Sigmoid", 1, numbers(50.5), "", "r2"),
        ("Sigmoid", 10, numbers(1.0), "Sigmoid", "r2"),
    ];
    for (own, outputs, target, expected, metric) in cases {
        let workspace = Workspace::new(&mlp(4, outputs).then(own).then("Flatten").finish(&[outputs]));
        workspace.arrays("data.npz", &[("x", x.clone()), ("target", target)]);
        workspace.ok("train model.onnx data.npz --epochs 30 --lr 0.05 --out run");
        let model = workspace.model("run/last.onnx");
        let activations = model.graph().node.iter().filter(|node| node.is_any(&["Sigmoid", "Softmax", "LogSoftmax"]));
        assert_eq!(activations.map(|node| &*node.op_type).collect::<String>(), expected);
        assert!(workspace.metric("run/last.onnx", "data.npz", metric) > 0.9, "{own} to {expected}");
    }
}

#[test]
fn a_squeezed_logit_becomes_several() {
    let squeezed = Chain::new(&[4])
        .matmul("head", 4, 1)
        .node(NodeProto::new("Squeeze", &[], &[]), &[("axes", Tensor::vector(vec![1i64]))]);
    let workspace = Workspace::with_blobs(&squeezed.then("Sigmoid").finish(&[]), 3);
    workspace.ok("train model.onnx data.npz --epochs 10 --lr 0.1 --out run");
    assert_eq!(workspace.model("run/last.onnx").outputs()[0].to_string(), "float32[batch, 3]");
    assert_eq!(workspace.metric("run/last.onnx", "data.npz", "accuracy"), 1.0);
}

#[test]
fn a_head_stays_while_the_labels_match() {
    let workspace = Workspace::new(&cnn(2));
    workspace.images("pets", &["cat", "dog"], 4);
    workspace.images("fruit", &["fig", "plum"], 4);
    let head = |model: &str, data: &str, out: &str, options: &str| {
        workspace.ok(&format!("train {model} {data} --steps 1 --lr 0 --linear-probe 0 --out {out} {options}"));
        workspace.weight(&format!("{out}/last.onnx"), "head.weight")
    };
    let original = workspace.weight("model.onnx", "head.weight");
    assert_eq!(head("model.onnx", "pets", "pets-run", ""), original);
    assert_eq!(head("pets-run/last.onnx", "pets", "a", ""), original);
    let new = head("pets-run/last.onnx", "fruit", "b", "");
    assert_ne!(new, original);
    assert_eq!(head("model.onnx", "pets", "c", "--head new"), new);
    assert_ne!(head("model.onnx", "pets", "d", "--head new --seed 1"), new);
    workspace.refuses("train pets-run/last.onnx fruit --head keep", &["fig", "cat, dog"]);
}

#[test]
fn an_accent_names_one_class_however_it_is_stored() {
    let workspace = Workspace::new(&cnn(2));
    workspace.images("drinks/train", &["cafe\u{301}", "the\u{301}"], 4);
    workspace.images("drinks/val", &["caf\u{e9}", "th\u{e9}"], 4);
    workspace.write("labels.txt", "the\u{301}\ncaf\u{e9}\n");
    workspace.ok("train model.onnx drinks --labels labels.txt --steps 1 --out first");
    assert!(!workspace.messages("train first/last.onnx drinks --steps 1 --out second").contains("head: new"));
    assert!(workspace.ok("inspect second/last.onnx").contains("labels:  th\u{e9}, caf\u{e9}\n"));
}

#[test]
fn an_output_that_is_not_a_number_is_never_right() {
    for (outputs, classes) in [(3, 3), (1, 2)] {
        let nan = [("nan", Tensor::scalar(f32::NAN))];
        let model = mlp(4, outputs).node(NodeProto::new("Add", &[], &[]), &nan).finish(&[outputs]);
        assert_eq!(Workspace::with_blobs(&model, classes).metric("model.onnx", "data.npz", "accuracy"), 0.0);
    }
}

#[test]
fn freezing_decides_what_changes() {
    let workspace = Workspace::new(&cnn(2));
    workspace.images("pets", &["cat", "dog"], 8);
    let cases = [
        ("", [true, true, true, true]),
        ("--freeze * --unfreeze head.*", [false, false, false, true]),
        ("--freeze body.* --freeze bn.* --batchnorm keep", [false, false, true, true]),
        ("--batchnorm freeze", [true, true, false, true]),
    ];
    for (index, (options, expected)) in cases.into_iter().enumerate() {
        workspace.ok(&format!("train model.onnx pets --steps 2 --schedule constant --out {index} {options}"));
        let changed =
            |name| workspace.weight(&format!("{index}/last.onnx"), name) != workspace.weight("model.onnx", name);
        assert_eq!(["body.weight", "bn.weight", "bn.mean", "head.weight"].map(changed), expected, "{options}");
    }
    workspace.refuses("train model.onnx pets --freeze bdy.*", &["bdy.*", "matches no weight"]);
    workspace.refuses("train model.onnx pets --freeze *", &["no weight that may train"]);
}
