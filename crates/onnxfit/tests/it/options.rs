//! Configuration files, resuming, and the library's own entry points.

use std::fs;

use onnxfit::runner::{Context, Hook, StopReason};
use onnxfit::{EvalOptions, ModelLearner, TrainOptions, Training};

use crate::support::{Workspace, cnn, mlp};

fn same_files(workspace: &Workspace, first: &str, second: &str) -> bool {
    fs::read(workspace.path(first)).unwrap() == fs::read(workspace.path(second)).unwrap()
}

#[test]
fn a_runs_own_configuration_repeats_it() {
    let workspace = Workspace::new(&cnn(5));
    workspace.images("photos", &["a", "b"], 10);
    workspace.write(
        "mine.toml",
        "epochs = 9\nbatch_size = 4\nlabel-smoothing = 0.1\nfreeze = 'body.bias'\nimage-size = 8\n",
    );
    workspace.ok("train model.onnx photos --config mine.toml --epochs 2 --threads 1 --out first");
    let config = fs::read_to_string(workspace.path("first/config.toml")).unwrap();
    assert!(
        ["epochs = 2", "batch-size = 4", "optimizer = \"adamw\""].iter().all(|line| config.contains(line)),
        "{config}"
    );
    workspace.ok("train model.onnx photos --config first/config.toml --threads 3 --out second");
    assert!(same_files(&workspace, "first/last.onnx", "second/last.onnx"));
}

#[test]
fn a_resumed_run_ends_as_an_unbroken_one() {
    let workspace = Workspace::new(&cnn(2));
    workspace.images("photos", &["a", "b"], 10);
    let train = "train model.onnx photos --schedule constant --batch-size 4 --ema 0.9 --resume";
    workspace.ok(&format!("{train} --steps 12 --out whole"));
    workspace.ok(&format!("{train} --steps 7 --out broken"));
    workspace.ok("train model.onnx photos --resume --steps 12 --out broken");
    assert!(same_files(&workspace, "whole/last.onnx", "broken/last.onnx"));
    workspace.refuses("train model.onnx photos --resume --lr 0.5 --out broken", &["`lr`"]);
    workspace.refuses("train whole/last.onnx photos --resume --out broken", &["`model-checksum`"]);
    workspace.refuses("train model.onnx photos --out broken", &["--resume"]);

    let config = fs::read_to_string(workspace.path("broken/config.toml")).unwrap();
    workspace.write("broken/config.toml", config.replace("batch-size = 4", "batch-size = 0"));
    workspace.refuses("train model.onnx photos --resume --out broken", &["config.toml: --batch-size must be 1 to"]);
}

#[derive(serde::Deserialize)]
struct StopAt {
    step: u64,
}

impl Hook<ModelLearner> for StopAt {
    fn name(&self) -> &str {
        "stop-at"
    }

    fn before_step(&mut self, run: &mut Context<'_, ModelLearner>) -> onnxfit::runner::Result<()> {
        if run.progress().step + 1 == self.step {
            run.request_stop(StopReason::Hook("enough".into()));
        }
        Ok(())
    }
}

#[test]
fn the_library_takes_hooks_in_code_and_by_name() {
    let workspace = Workspace::with_blobs(&mlp(4, 3).finish(&[3]), 3);
    let (model, data) = (workspace.path("model.onnx"), workspace.path("data.npz"));
    let options = TrainOptions::new().val(vec![data.clone()]).out(workspace.path("first"));
    let outcome = Training::new(&model, &data, options).hook(StopAt { step: 5 }).run().unwrap();
    assert_eq!(outcome.progress.step, 5);
    let (last, options) = (outcome.last_model.unwrap(), EvalOptions::new().batch_size(16));
    assert_eq!(onnxfit::evaluate(&last, &data, &options).unwrap(), outcome.metrics[0].1);
    assert_eq!(onnxfit::predict(&last, [&data], &options).unwrap().map(Result::unwrap).count(), 90);

    workspace.write("hooks.toml", "[[hooks]]\nname = 'stop-at'\nstep = 3\n");
    let options = TrainOptions::from_file(workspace.path("hooks.toml")).unwrap().out(workspace.path("second"));
    let outcome = Training::new(&model, &data, options).register("stop-at", |hook: StopAt| hook).run().unwrap();
    assert_eq!(outcome.progress.step, 3);
}
