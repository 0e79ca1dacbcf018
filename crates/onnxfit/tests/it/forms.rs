//! Training, scoring and predicting on each form of data.

use onnxfit::Tensor;
use onnxfit::data::{Rng, read_npz};

use crate::support::{Workspace, band, blobs, cnn, mlp, native};

#[test]
fn arrays_train_with_no_options() {
    let workspace = Workspace::with_blobs(&mlp(4, 3).finish(&[3]), 3);
    assert!(workspace.ok("train model.onnx data.npz").contains(&native("runs/data/best.onnx")));
    for file in ["last.onnx", "config.toml", "metrics.jsonl", "report.html", "checkpoints", "tensorboard"] {
        assert!(workspace.path("runs/data").join(file).exists(), "{file}");
    }
    assert_eq!(workspace.metric("runs/data/best.onnx", "data.npz", "accuracy"), 1.0);
    let rows = workspace.rows("predict runs/data/best.onnx data.npz --out answers");
    assert!(rows.len() == 90 && rows.iter().enumerate().all(|(at, row)| row["label"] == at % 3));
    assert_eq!(std::fs::read_to_string(workspace.path("answers/predictions.jsonl")).unwrap().lines().count(), 90);
    assert!(workspace.ok("train model.onnx data.npz --steps 1").contains(&native("runs/data-2/best.onnx")));
}

/// Columns of very different sizes, of which the two small ones tell the class.
fn raw_table() -> (String, Tensor) {
    let x = blobs(90, 2).0.to_vec::<f32>();
    let scales = [(0.001, 0.0), (0.01, 0.5), (1e4, 5e4), (10.0, 2000.0)];
    let x = Tensor::from_fn([90, 4], |at| x[at] * scales[at % 4].0 + scales[at % 4].1);
    let line =
        |(at, row): (usize, &[f32])| format!("{},{},{},{},{}\n", row[0], row[1], row[2], row[3], ["no", "yes"][at % 2]);
    (format!("a,b,c,d,label\n{}", x.to_vec().chunks(4).enumerate().map(line).collect::<String>()), x)
}

#[test]
fn a_raw_table_gives_a_model_that_takes_raw_columns() {
    let (workspace, (table, x)) = (Workspace::new(&mlp(4, 2).finish(&[2])), raw_table());
    workspace.write("table.csv", &table);
    workspace.ok("train model.onnx table.csv --epochs 30 --out run");
    assert_eq!(workspace.metric("run/last.onnx", "table.csv", "accuracy"), 1.0);
    assert_eq!(workspace.model("run/last.onnx").graph().node, workspace.model("model.onnx").graph().node);

    workspace.arrays("in.npz", &[("x", x)]);
    workspace.ok("run run/last.onnx --inputs in.npz --outputs out.npz");
    let logits = read_npz(workspace.path("out.npz")).unwrap()[0].1.to_vec::<f32>();
    assert!(logits.chunks(2).enumerate().all(|(at, pair)| pair[at % 2] > pair[1 - at % 2]));

    workspace.write("new.csv", "d,c,b,a,note\n2000,50000,0.52,0,first\n2000,50000,0.5,0.002,second\n");
    let rows = workspace.rows("predict run/last.onnx new.csv");
    assert_eq!([&rows[0]["label"], &rows[1]["label"]], ["yes", "no"]);

    // Going on from a trained model starts from what it has learnt.
    workspace.ok("train run/last.onnx table.csv --steps 1 --lr 0 --out again");
    assert_eq!(workspace.metric("again/last.onnx", "table.csv", "accuracy"), 1.0);
}

#[test]
fn a_folder_of_images() {
    let workspace = Workspace::new(&cnn(3));
    workspace.images("photos", &["top", "upper", "lower"], 20);
    workspace.ok("train model.onnx photos --epochs 10 --normalize symmetric --out run");
    assert_eq!(workspace.metric("run/last.onnx", "photos", "accuracy"), 1.0);
    let rows = workspace.rows("predict run/last.onnx photos/lower/3.png photos/top");
    assert_eq!((rows.len(), &rows[0]["input"], &rows[0]["label"]), (21, &"photos/lower/3.png".into(), &"lower".into()));
    assert!(rows[1..].iter().all(|row| row["label"] == "top" && row["score"].as_f64().unwrap() > 0.5));
    let metadata = &workspace.rows("inspect run/last.onnx --json")[0]["metadata"];
    assert_eq!((&metadata["version"], &metadata["image"]["mean"][0]), (&1.into(), &0.5.into()));
    assert_eq!(workspace.rows("inspect photos --json")[0]["samples"], 60);
}

#[test]
fn idx_files_feed_a_flat_input() {
    let workspace = Workspace::new(&mlp(64, 4).finish(&[4]));
    let mut rng = Rng::keyed(&[2]);
    for (split, samples) in [("train", 80u8), ("t10k", 12)] {
        let labels = Vec::from_iter((0..samples).map(|sample| sample % 4));
        let pixels = Vec::from_iter(labels.iter().flat_map(|&class| band(class.into(), &mut rng)));
        let header = [0, 0, 8, 3, 0, 0, 0, samples, 0, 0, 0, 8, 0, 0, 0, 8];
        workspace.write(&format!("idx/{split}-images-idx3-ubyte"), [&header[..], &pixels].concat());
        workspace
            .write(&format!("idx/{split}-labels-idx1-ubyte"), [&[0, 0, 8, 1, 0, 0, 0, samples][..], &labels].concat());
    }
    workspace.ok("train model.onnx idx --epochs 10 --out run");
    assert_eq!(workspace.metric("run/last.onnx", "idx", "accuracy"), 1.0);
    assert_eq!(workspace.rows("predict run/last.onnx idx").len(), 92);
}
