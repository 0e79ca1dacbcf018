//! Options of the length, the run and the data, each by its effect.

use std::fs;

use serde_json::Value;

use crate::support::{Workspace, mlp};

fn workspace() -> Workspace {
    Workspace::with_blobs(&mlp(4, 3).finish(&[3]), 3)
}

/// One field of each row of this kind that a run logs.
fn column(workspace: &Workspace, run: &str, kind: &str, field: &str) -> Vec<f64> {
    let text = fs::read_to_string(workspace.path(&format!("{run}/metrics.jsonl"))).unwrap();
    let rows = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    rows.filter(|row| row["kind"] == kind).map(|row| row.pointer(field).unwrap().as_f64().unwrap()).collect()
}

#[test]
fn what_ends_a_run() {
    let workspace = workspace();
    let cases = [
        ("--epochs 2 --batch-size 40 --val none", 6.0),
        ("--epochs 2 --batch-size 40 --val none --drop-last", 4.0),
        ("--epochs 2 --steps 3", 3.0),
        ("--steps 100 --lr 0 --eval-every 2 --patience 2", 8.0),
    ];
    for (run, (options, steps)) in cases.into_iter().enumerate() {
        workspace.ok(&format!("train model.onnx data.npz {options} --out {run}"));
        assert_eq!(column(&workspace, &run.to_string(), "train", "/step").last(), Some(&steps), "{options}");
    }
    let messages = workspace.messages("train model.onnx data.npz --epochs 1000000 --time-limit 1ms --out cut");
    assert!(messages.contains("stopped at the time limit") && messages.contains("--out cut --resume"), "{messages}");
}

#[test]
fn the_rate_warms_up_and_follows_its_schedule() {
    let workspace = workspace();
    workspace.ok("train model.onnx data.npz --steps 5 --lr 0.5 --warmup 2 --schedule step --out run");
    let rates = Vec::from_iter(column(&workspace, "run", "train", "/lr").into_iter().map(|lr| (lr * 1e3).round()));
    assert_eq!(rates, [250.0, 500.0, 500.0, 50.0, 5.0]);
}

#[test]
fn evaluations_and_checkpoints_come_as_often_as_asked() {
    let workspace = workspace();
    workspace
        .ok("train model.onnx data.npz --steps 10 --eval-every 4 --checkpoint-every 2 --keep-checkpoints 3 --out run");
    assert_eq!(column(&workspace, "run", "eval", "/step"), [4.0, 8.0, 10.0]);
    let names = fs::read_dir(workspace.path("run/checkpoints")).unwrap().map(|entry| entry.unwrap().file_name());
    let mut steps = Vec::from_iter(names.map(|name| name.to_str().unwrap()[5..13].parse::<u64>().unwrap()));
    steps.sort_unstable();
    assert_eq!(steps, [6, 8, 10]);
}

#[test]
fn columns_the_target_and_the_labels_can_be_named() {
    let workspace = Workspace::new(&mlp(2, 3).finish(&[3]));
    let rows = (0..30).map(|row| format!("{},{},{row},{}\n", ["EU", "NA", "AS"][row % 3], row % 3, 900 + row % 2));
    workspace.write("table.csv", format!("region,a,b,c\n{}", String::from_iter(rows)));
    workspace.write("labels.txt", "NA\nEU\nAS\n");
    let train = "train model.onnx table.csv --target region --columns c,a --epochs 100";
    workspace.refuses(train, &["table.csv, row", "missing", "--labels"]);

    let scaling =
        |options: &str| workspace.messages(&format!("{train} --labels labels.txt {options}")).contains("scaling:");
    assert!(scaling("--out run") && !scaling("--standardize=false --out raw"));
    let metadata = &workspace.rows("inspect run/last.onnx --json")[0]["metadata"];
    assert_eq!(metadata["labels"], serde_json::json!(["NA", "EU", "AS"]));
    assert_eq!(metadata["columns"], serde_json::json!(["c", "a"]));
    assert_eq!(workspace.metric("run/last.onnx", "table.csv", "accuracy"), 1.0);
}

#[test]
fn the_printed_settings_give_the_same_run() {
    let workspace = workspace();
    let messages = workspace.messages("train model.onnx data.npz --epochs 3 --out first");
    let settings = messages.lines().find_map(|line| line.strip_prefix("settings: AdamW with ")).unwrap();
    workspace.ok(&format!("train model.onnx data.npz {settings} --cache-size 1kB --loader-threads 0 --out second"));
    assert_eq!(
        fs::read(workspace.path("first/last.onnx")).unwrap(),
        fs::read(workspace.path("second/last.onnx")).unwrap()
    );
}
