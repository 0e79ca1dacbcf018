//! A task that onnxfit lacks, from this one module and one line in the registry: counts, by Poisson regression.

use onnxfit::{Answer, EvalOptions, Result, Task, TrainOptions};
use onnxfit_data::{Batch, NamedTensors, Part, Target};
use onnxfit_engine::Scope;
use onnxfit_graph::Value;
use onnxfit_onnx::TraceOptions;
use onnxfit_tasks::defaults::{Choices, Facts, Length};
use onnxfit_tasks::metrics::{AnyMetric, MeanLoss};
use onnxfit_tasks::shared::head_fit::{HeadFit, Need};
use onnxfit_tasks::shared::{examined, scores};
use onnxfit_tasks::{
    Adapted, Fit, Inference, Job, LOSSES, Metadata, Network, Purpose, Targets, TaskKind, TaskModel, registry,
};
use onnxfit_tensor::DType;
use onnxfit_train::Goal;

use crate::support::*;

const POISSON: Task = Task::Registered("poisson");

struct Poisson;

impl TaskKind for Poisson {
    fn task(&self) -> Task {
        POISSON
    }

    fn fits(&self, job: &Job) -> Result<Fit> {
        let is_count = job.description().target.as_ref().is_some_and(|target| target.name == "count");
        Ok(match examined::misfit(job)? {
            Some(reason) => Fit::No(reason),
            None if is_count => Fit::Certain,
            None => Fit::OnRequest("no column is called `count`".into()),
        })
    }

    fn adapt(&self, job: &Job) -> Result<Adapted> {
        let (mut fit, mut target) = (HeadFit::new(job)?, Target::None);
        if job.purpose != Purpose::Predict {
            fit.meet(Need::of_elements(fit.target()?, &fit.output), false, false)?;
            target = Target::Real;
        }
        let metadata = Metadata::new(POISSON, fit.network.output(), "log-rate");
        Ok(fit.finish(metadata, target, Self))
    }

    fn describe(&self, _: &serde_json::Value) -> serde_json::Result<String> {
        Ok("Poisson likelihood".into())
    }
}

/// The negative log-likelihood, but for a constant: `exp(x) - count * x`.
fn terms(scope: &Scope, log_rates: Value, counts: Value) -> Result<Value> {
    let b = scope.b;
    Ok(b.sub(b.exp(log_rates)?, b.mul(counts, log_rates)?)?)
}

impl TaskModel for Poisson {
    fn targets(&self, _: &Network, part: &Batch, _: &NamedTensors) -> Result<Targets> {
        let fault = |count: f64| (count < 0.0).then(|| format!("{count} is no count"));
        scores::targets(part, scores::target_of(part)?.to_vec(), DType::F32, fault)
    }

    fn loss(&self, network: &Network, scope: &Scope, options: TraceOptions, _: f64) -> Result<Value> {
        let log_rates = scores::forward(network, scope, false, options)?;
        Ok(scope.b.sum_all(terms(scope, log_rates, scope.input(scores::TARGETS)?)?)?)
    }

    fn outputs(&self, network: &Network, scope: &Scope, options: TraceOptions) -> Result<()> {
        let log_rates = scores::forward(network, scope, false, options)?;
        if let Some(counts) = scope.find(scores::TARGETS) {
            scope.b.output(LOSSES, terms(scope, log_rates, counts)?)?;
        }
        Ok(scope.b.output(scores::SCORES, scope.b.exp(log_rates)?)?)
    }

    fn metric(&self, _: &Part, _: &str) -> Result<AnyMetric> {
        Ok(MeanLoss.into())
    }

    fn goals(&self) -> Vec<(String, Goal)> {
        vec![("loss".into(), Goal::Lower)]
    }

    fn answers(&self, inference: &Inference, _: f64) -> Result<Vec<Answer>> {
        scores::each_sample(inference, Answer::numbers)
    }

    fn defaults(&self, _: &Network, _: &Facts, _: &Choices) -> Result<Choices> {
        Ok(Choices { length: Some(Length::Steps(400)), lr: Some(0.05), weight_decay: Some(0.0), ..Choices::default() })
    }
}

/// A folder whose table has the count `low` where `x` is 0, and each of `highs` in turn where it is 1.
fn with_counts(low: u32, highs: &[u32]) -> Workspace {
    registry::register(&Poisson);
    let workspace = Workspace::new(&mlp(1, 1).finish(&[1]));
    let rows = (0..60).map(|row| format!("0.0,{low}\n1.0,{}\n", highs[row % highs.len()]));
    workspace.write("visits.csv", format!("x,count\n{}", String::from_iter(rows)));
    workspace
}

fn train(workspace: &Workspace, options: TrainOptions) -> Result<onnxfit::Outcome> {
    onnxfit::train(
        workspace.path("model.onnx"),
        workspace.path("visits.csv"),
        options.target("count").out(workspace.path("run")),
    )
}

#[test]
fn a_registered_task_is_chosen_trained_scored_and_used() {
    let workspace = with_counts(2, &[7, 9, 11]);
    let model = train(&workspace, TrainOptions::new().val(["none"])).unwrap().last_model.unwrap();
    let config = std::fs::read_to_string(workspace.path("run/config.toml")).unwrap();
    assert!(config.contains("task = \"poisson\"") && config.contains("steps = 400"), "{config}");

    // The likeliest rate is the mean count.
    let (table, options) = (workspace.path("visits.csv"), EvalOptions::new());
    let rate = |row: Result<onnxfit::Prediction>| serde_json::json!(row.unwrap())["value"].as_f64().unwrap();
    let rates = Vec::from_iter(onnxfit::predict(&model, [&table], &options).unwrap().map(rate));
    assert!((rates[0] - 2.0).abs() < 0.1 && (rates[1] - 9.0).abs() < 0.3, "{rates:?}");
    let least = [2.0f64, 9.0].iter().map(|rate| rate - rate * rate.ln()).sum::<f64>() / 2.0;
    assert!((onnxfit::evaluate(&model, &table, &options).unwrap().get("loss").unwrap() - least).abs() < 0.01);

    // The command has no such task.
    workspace.refuses("predict run/last.onnx visits.csv", &["`poisson`", "a later onnxfit"]);
}

#[test]
fn two_tasks_that_both_fit_are_left_to_the_user() {
    let workspace = with_counts(0, &[1]);
    let error = train(&workspace, TrainOptions::new()).err().unwrap();
    assert!(error.is_bad_input() && error.to_string().contains("give --task classify or --task poisson"), "{error}");
    assert!(!workspace.path("run").exists());
    train(&workspace, TrainOptions::new().task(POISSON).steps(2)).unwrap();
}
