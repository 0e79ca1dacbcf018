//! A built graph with its own loss, a reader of its own, two workers, a hook, and a metric scored in the background.
//!
//! `cargo run --release --example five_parts -- runs/wave`. Stop it at any time, and the same command goes on.

use std::ops::Range;

use onnxfit::data::{self, ChunkReader, Loader, LoaderOptions, NamedTensors, Rng, Samples};
use onnxfit::runner::{self, Context, Hook, RunOptions, Runner, WorkerOptions, Workers};
use onnxfit::session::{Builder, GraphLearner, Optimizer, SessionOptions};
use onnxfit::{DType, Goal, Metric, Tensor};

/// Points on a sine wave. Each is moved a little, anew in each epoch.
struct Wave;

impl ChunkReader for Wave {
    type Chunk = Range<usize>;

    fn chunk_count(&self) -> usize {
        8
    }

    fn read_chunk(&self, index: usize) -> data::Result<Range<usize>> {
        Ok(64 * index..64 * (index + 1))
    }

    fn decode(&self, samples: &Samples<'_, Range<usize>>) -> data::Result<NamedTensors> {
        let places = samples.iter().map(|one| (one.chunk.start + one.id.record) as f64 + one.rng().uniform(0.0, 1.0));
        let x = Vec::from_iter(places.map(|place| place as f32 / 128.0 - 2.0));
        let target = Tensor::from_fn([x.len(), 1], |at| (2.0 * x[at]).sin());
        Ok(vec![("x".into(), Tensor::new([x.len(), 1], x)?), ("target".into(), target)])
    }
}

fn graph() -> Builder {
    let (mut b, mut rng) = (Builder::new(), Rng::keyed(&[0]));
    let [x, target] = ["x", "target"].map(|name| b.input(name, DType::F32, &[-1, 1]));
    let [first, bias, last] = [("first", [1, 32], 2.0), ("bias", [1, 32], 2.0), ("last", [32, 1], 0.1)]
        .map(|(name, shape, size)| b.weight(name, &Tensor::from_fn(shape, |_| rng.uniform(-size, size) as f32)));
    let sums = b.op("Gemm", &[&x, &first, &bias]);
    let hidden = b.op("Tanh", &[&sums]);
    let y = b.matmul(&hidden, &last);
    b.output(&y);
    // The logarithm of the error's hyperbolic cosine, which forgives outliers.
    let error = b.sub(&y, &target);
    let terms = ["Cosh", "Log"].into_iter().fold(error, |value, op| b.op(op, &[&value]));
    b.set_loss(&terms);
    b
}

struct HalveTheRate;

impl Hook<GraphLearner> for HalveTheRate {
    fn name(&self) -> &str {
        "halve-the-rate"
    }

    fn before_step(&mut self, run: &mut Context<'_, GraphLearner>) -> runner::Result<()> {
        run.set_lr(0.02 * 0.5f64.powi(run.progress().epoch as i32 / 10));
        Ok(())
    }
}

fn main() -> onnxfit::Result<()> {
    let workers = Workers::start(WorkerOptions::new(2))?;
    let mut data = Loader::new(Wave, LoaderOptions::new(32))?;
    let validation = vec![("val".into(), Loader::new(Wave, LoaderOptions::new(64).seed(1))?)];
    let worst_error = Metric::new("worst_error", Goal::Lower, |output, target| {
        let pairs = output.to_vec::<f64>().into_iter().zip(target.to_vec::<f64>());
        Ok(pairs.map(|(output, target)| (output - target).abs()).fold(0.0, f64::max))
    });
    let options = SessionOptions::new().worker(&workers);
    let learner = GraphLearner::new(&graph(), Optimizer::adam(0.02), &options, &mut data)?.metric(worst_error);

    let mut run = RunOptions::new(0.02);
    (run.epochs, run.best_by) = (Some(60), Some("worst_error".into()));
    (run.out, run.resume) = (Some(std::env::args_os().nth(1).unwrap_or("runs/wave".into()).into()), true);
    let outcome = Runner::parallel(workers, learner, data, validation, run)?.hook(HalveTheRate).run()?;
    outcome.metrics.iter().for_each(|(name, metrics)| println!("{name}: {metrics}"));
    Ok(())
}
