//! What every later release must keep: the command's options, and the run folders that users hold.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::support::{Workspace, assert_close, mlp};

fn here(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(name)
}

/// `UPDATE_HELP=1` rewrites the snapshot. An option may be added to it, but none may go or change its meaning.
#[test]
fn the_help_texts_are_those_of_the_snapshot() {
    let workspace = Workspace::new(&mlp(1, 1).finish(&[1]));
    let commands = ["", "train ", "eval ", "predict ", "inspect ", "run ", "coco "];
    let help =
        commands.map(|command| format!("$ onnxfit {command}--help\n{}", workspace.ok(&format!("{command}--help"))));
    if std::env::var_os("UPDATE_HELP").is_some() {
        fs::write(here("help.txt"), help.join("\n")).unwrap();
    }
    assert_eq!(help.join("\n"), fs::read_to_string(here("help.txt")).unwrap());
}

fn copy(workspace: &Workspace, from: &Path, to: &str) {
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let to = format!("{to}/{}", entry.file_name().display());
        if entry.path().is_dir() {
            copy(workspace, &entry.path(), &to)
        } else {
            workspace.write(&to, fs::read(entry.path()).unwrap())
        }
    }
}

/// The kind and the step of each row that a run has logged, and each one's loss.
fn logged(workspace: &Workspace, run: &str) -> (Vec<String>, Vec<f32>) {
    let text = fs::read_to_string(workspace.path(&format!("{run}/metrics.jsonl"))).unwrap();
    let row = |line: &str| {
        let row: Value = serde_json::from_str(line).unwrap();
        let loss = row["loss"].as_f64().or(row["metrics"]["loss"].as_f64()).unwrap();
        (format!("{} {}", row["kind"], row["step"]), loss as f32)
    };
    let mut rows = Vec::from_iter(text.lines().map(row));
    rows.sort_by(|a, b| a.0.cmp(&b.0));
    rows.into_iter().unzip()
}

/// Each stored run went on to its end, and then lost its later checkpoints. So it shows what a resume must come to.
#[test]
fn stored_runs_of_every_format_resume_to_their_own_result() {
    for version in fs::read_dir(here("stored")).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir())
    {
        for (model, data, run) in [
            ("mlp.onnx", "table.csv", "table-run"),
            ("cnn.onnx", "photos", "photos-run"),
            ("hub/model.onnx", "photos", "hub-run"),
        ] {
            let workspace = Workspace::new(&mlp(1, 1).finish(&[1]));
            copy(&workspace, &version, ".");
            let result = |run: &str| {
                let losses =
                    ["last", "best"].map(|which| workspace.metric(&format!("{run}/{which}.onnx"), data, "loss") as f32);
                let (rows, logged) = logged(&workspace, run);
                (rows, [&logged[..], &losses].concat())
            };
            let (rows, losses) = result(run);

            let resumed = workspace.messages(&format!("train {model} {data} --resume --out {run}"));
            assert!(resumed.contains("resuming from step 7"), "{resumed}");
            workspace.ok(&format!("train {model} {data} --config {run}/config.toml --out again"));
            // A new run is of the latest edition.
            let alike = if run == "hub-run" { vec![run] } else { vec![run, "again"] };
            for (new_rows, new_losses) in alike.into_iter().map(result) {
                assert_eq!(new_rows, rows);
                assert_close(&new_losses, &losses);
            }
        }
    }
}
