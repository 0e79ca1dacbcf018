//! Loading, saving and editing.

use std::fs;
use std::path::Path;

use onnxfit_onnx::proto::{ModelProto, NodeProto, StringStringEntryProto};
use onnxfit_onnx::{Dim, Editor, Model, ValueSpec};
use onnxfit_tensor::{DType, Tensor};
use prost::Message;

fn linear(dtype: DType) -> Editor {
    let mut editor = Editor::new(17);
    let batch = || Dim::Named("batch".into());
    editor.set_input(&ValueSpec::new("x", dtype, [batch(), Dim::Fixed(32)]));
    editor.add_node(NodeProto::new("Relu", &["h"], &["y"]));
    editor.add_node(NodeProto::new("MatMul", &["x", "w"], &["h"]));
    editor.add_initializer("w", &Tensor::from_fn([32, 16], |index| index as f32).cast(dtype));
    editor.set_output(&ValueSpec::new("y", dtype, [batch(), Dim::Fixed(16)]));
    editor
}

fn refusal(path: &Path) -> String {
    let error = Model::load(path).unwrap_err();
    assert_eq!(error.kind(), onnxfit_error::ErrorKind::Input);
    error.to_string()
}

#[test]
fn saving_and_loading_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    let model = linear(DType::F32).finish().unwrap().with_metadata("key", "value").unwrap();
    assert_eq!(model.graph().node[0].op_type, "MatMul");
    model.save(&path).unwrap();
    let first = fs::read(&path).unwrap();
    let loaded = Model::load(&path).unwrap();
    assert_eq!(loaded.proto(), model.proto());
    assert_eq!(loaded.metadata("key"), Some("value"));
    assert_eq!(loaded.inputs()[0].to_string(), "float32[batch, 32]");
    loaded.save(&path).unwrap();
    assert_eq!(fs::read(&path).unwrap(), first);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);

    model.save_with_external_data(&path).unwrap();
    assert!(fs::metadata(&path).unwrap().len() < 1000);
    assert_eq!(Model::load(&path).unwrap().proto(), model.proto());
}

#[test]
fn new_weights_keep_the_stored_type_and_shape() {
    let model = linear(DType::F16).finish().unwrap();
    let changed = model.with_weights([("w", Tensor::full(DType::F32, [32, 16], 0.5))]).unwrap();
    assert_eq!(changed.tensor("w").unwrap(), Tensor::full(DType::F16, [32, 16], 0.5));
    let error = model.with_weights([("w", Tensor::scalar(1f32))]).unwrap_err().to_string();
    assert!(error.contains("float16[32, 16]") && error.contains("float32[]"), "{error}");
}

#[test]
fn every_truncation_is_refused() {
    let bytes = linear(DType::F32).finish().unwrap().to_bytes();
    for length in 1..bytes.len() {
        let error = Model::from_bytes(bytes[..length].to_vec()).unwrap_err().to_string();
        assert!(error.contains("truncated"), "{length}: {error}");
    }
}

#[test]
fn millions_of_empty_parts_are_refused_before_they_are_decoded() {
    let field = |tag: u8, contents: Vec<u8>| {
        let mut bytes = vec![tag << 3 | 2];
        prost::encode_length_delimiter(contents.len(), &mut bytes).unwrap();
        [bytes, contents].concat()
    };
    let nodes = field(1, Vec::new()).repeat(6 << 20);
    let attributes = field(1, field(5, Vec::new()).repeat(6 << 20));
    for graph in [nodes, attributes] {
        let error = Model::from_bytes(field(7, graph)).unwrap_err().to_string();
        assert!(error.contains("more than the limit of 1073741824 bytes"), "{error}");
    }
}

#[test]
fn other_files_are_named() {
    for (bytes, expected) in [
        (&b""[..], "an empty file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"PK\x03\x04archive/data.pkl", "PyTorch"),
        (b"a,b\n1,2\n", "not an ONNX model"),
    ] {
        let error = Model::from_bytes(bytes).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn malformed_graphs_are_refused() {
    type Damage = fn(&mut ModelProto);
    let cases: [(Damage, &str); 6] = [
        (|model| model.graph.initializer[0].dims = vec![1 << 30, 1 << 20], "but the file holds 2048"),
        (|model| model.graph.initializer[0].dims = vec![-1], "negative"),
        (|model| model.graph.initializer[0].dims = vec![0, i64::MAX, i64::MAX], "too large"),
        (|model| model.graph.node[0].input[0] = "y".into(), "cycle"),
        (|model| model.graph.node[0].input[0] = "z".into(), "reads 'z', which nothing defines"),
        (|model| model.graph.node[0].output.push("y".into()), "defined twice"),
    ];
    for (damage, expected) in cases {
        let mut proto = linear(DType::F32).finish().unwrap().proto().clone();
        damage(&mut proto);
        let error = Model::from_proto(proto).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn external_data_must_be_inside_the_folder_and_long_enough() {
    let root = tempfile::tempdir().unwrap();
    let path = root.path().join("inner/model.onnx");
    fs::create_dir(root.path().join("inner")).unwrap();
    fs::write(root.path().join("outer.data"), [0; 2048]).unwrap();
    fs::write(root.path().join("inner/short.data"), [0; 100]).unwrap();
    let load = |location: &str| {
        let mut proto = linear(DType::F32).finish().unwrap().proto().clone();
        let weight = &mut proto.graph.initializer[0];
        (weight.raw_data, weight.data_location) = (None, 1);
        weight.external_data.push(StringStringEntryProto { key: "location".into(), value: location.into() });
        fs::write(&path, proto.encode_to_vec()).unwrap();
        refusal(&path)
    };
    assert!(load("../outer.data").contains("outside the model's folder"));
    assert!(load(root.path().join("outer.data").to_str().unwrap()).contains("outside the model's folder"));
    assert!(load("short.data").contains("claims 2048 bytes from offset 0, but 'short.data' holds only 100"));
    assert!(load("absent.data").contains("cannot read its data file"));
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("../outer.data", root.path().join("inner/link.data")).unwrap();
        assert!(load("link.data").contains("outside the model's folder"));
    }
}

#[cfg(unix)]
#[test]
fn a_hugging_face_cache_loads() {
    let root = tempfile::tempdir().unwrap();
    let (blobs, snapshot) = (root.path().join("blobs"), root.path().join("snapshots/main"));
    fs::create_dir_all(&blobs).unwrap();
    fs::create_dir_all(&snapshot).unwrap();
    let model = linear(DType::F32).finish().unwrap();
    model.save_with_external_data(snapshot.join("model.onnx")).unwrap();
    for (name, blob) in [("model.onnx", "1a"), ("model.onnx.data", "2b")] {
        fs::rename(snapshot.join(name), blobs.join(blob)).unwrap();
        std::os::unix::fs::symlink(format!("../../blobs/{blob}"), snapshot.join(name)).unwrap();
    }
    assert_eq!(Model::load(snapshot.join("model.onnx")).unwrap().proto(), model.proto());
}

#[cfg(unix)]
#[test]
fn links_may_lead_into_the_shards_of_one_store_and_nowhere_else() {
    let model = linear(DType::F32).finish().unwrap();
    for (graph, data, loads) in [
        ("store/1a/ffe0", "store/2b/09c1", true),
        ("objects/Xq/7z/KEY.onnx/KEY.onnx", "objects/pW/m9/KEY.data/KEY.data", true),
        ("store/1a/ffe0", "private/2b/09c1", false),
        ("unpacked/model", "private/key", false),
    ] {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("work/model.onnx");
        fs::create_dir(root.path().join("work")).unwrap();
        model.save_with_external_data(&path).unwrap();
        for (link, target) in [(path.clone(), graph), (path.with_extension("onnx.data"), data)] {
            let target = root.path().join(target);
            fs::create_dir_all(target.parent().unwrap()).unwrap();
            fs::rename(&link, &target).unwrap();
            std::os::unix::fs::symlink(target, link).unwrap();
        }
        match loads {
            true => assert_eq!(Model::load(&path).unwrap().proto(), model.proto()),
            false => assert!(refusal(&path).contains("outside the model's folder")),
        }
    }
}

#[test]
fn a_head_can_be_replaced() {
    let mut editor = linear(DType::F32).finish().unwrap().edit();
    let weight = editor.add_initializer("w", &Tensor::zeros(DType::F32, [32, 3]));
    assert_eq!(weight, "w_1");
    let logits = editor.add_value("h", NodeProto::new("Gemm", &["x", &weight], &[]).with("alpha", 2f32));
    editor.replace_uses("h", &logits);
    editor.prune();
    let model = editor.finish().unwrap();
    assert_eq!(model.graph().node.iter().map(|node| node.op_type.as_str()).collect::<Vec<_>>(), ["Gemm", "Relu"]);
    assert!(model.stored("w").is_none());
    assert_eq!(model.consumers(&logits).next(), model.producer("y"));
}
