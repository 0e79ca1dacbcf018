//! Times each step of a model's training plan, with no loader and a made-up loss.
//!
//!     cargo run --release -p onnxfit-cpu --example steps -- MODEL.onnx 16x3x224x224 [RUNS] [PART] [bf16]
//!
//! The model has one input, of that shape. Only the weights whose names hold PART train, by AdamW with clipping. Each line
//! has the step's least time over the runs, so other work on the machine hardly shows.

use std::time::Duration;

use onnxfit_cpu::CpuDevice;
use onnxfit_error::Result;
use onnxfit_graph::{Optimizer, RandomStream, UpdateRule, clip_grad_norm, gradients};
use onnxfit_onnx::{Mode, Model, TraceOptions, WeightKind};
use onnxfit_runtime::{Precision, Program, Session, SessionOptions};
use onnxfit_tensor::{DType, Tensor};

fn main() -> Result<()> {
    let words = Vec::from_iter(std::env::args().skip(1));
    let (model, part) = (Model::load(&words[0])?, words.get(3).cloned().unwrap_or_default());
    let shape =
        Vec::from_iter(words[1].split('x').map(|size| size.parse::<usize>().expect("a shape such as 8x3x64x64")));
    let runs = words.get(2).map_or(10, |runs| runs.parse().expect("a number of runs"));
    let precision = if words.len() > 4 { Precision::Bf16 } else { Precision::F32 };
    let mut session = Session::new(SessionOptions::new(CpuDevice::new(1, Default::default())?).precision(precision));

    let (optimizer, mut weights) = (Optimizer::new(UpdateRule::Adam { decoupled: true }, 1e-5), model.weights());
    weights.retain(|weight| !matches!(weight.kind, WeightKind::Constant(_)));
    let trained = weights.iter().filter(|weight| weight.kind == WeightKind::Trainable && weight.name.contains(&part));
    let trained = Vec::from_iter(trained.map(|weight| (weight.name.clone(), weight.ty.clone())));
    for weight in &weights {
        session.parameters_mut().share(&weight.name, model.shared(&weight.name, DType::F32)?);
    }
    for (name, ty) in &trained {
        for state in optimizer.state_names(name) {
            session.parameters_mut().insert_zeros(&state, ty.clone())?;
        }
    }
    let (input, noise) = (model.inputs().remove(0), RandomStream::new(0, 0));
    let x = Tensor::from_fn(shape, |at| noise.uniform(at as u64)).cast(input.dtype.unwrap_or(DType::F32));
    let program = Program::new(move |b, inputs| {
        let options = TraceOptions::new().mode(Mode::Training).parameters(weights.iter().map(|weight| &weight.name));
        let options = options.random(inputs.get("key")?, b.scalar(DType::I64, 0.0));
        let mut loss = b.scalar(DType::F32, 0.0);
        for (_, output) in model.trace(b, [(&input.name, inputs.get("x")?)], &options)?.outputs()? {
            loss = b.add(loss, b.mean_all(b.square(output)?)?)?;
        }
        let values = trained.iter().map(|(name, ty)| b.parameter(name, ty.clone())).collect::<Result<Vec<_>, _>>()?;
        let found = values.iter().zip(gradients(b, loss, &values)?).filter_map(|(&x, gradient)| Some((x, gradient?)));
        let (values, found): (Vec<_>, Vec<_>) = found.unzip();
        let clipped = clip_grad_norm(b, &found, b.scalar(DType::F32, 1.0))?.0;
        optimizer.apply(b, inputs.get("hyper")?, &Vec::from_iter(values.into_iter().zip(clipped)))?;
        Ok(b.output("loss", loss)?)
    });

    let (hyper, key) = (optimizer.hyper(0, DType::F32), Tensor::scalar(0i64));
    let inputs = [("x", &x), ("hyper", &hyper), ("key", &key)];
    let printed = session.compile(&program, &inputs)?.expect("the CPU has schedules").to_string();
    session.run(&program, &inputs)?;
    let mut times = vec![[Duration::ZERO, Duration::MAX]; session.profile().0.len()];
    for _ in 0..runs {
        session.run(&program, &inputs)?;
        for ([total, least], step) in times.iter_mut().zip(session.profile().0) {
            *least = (step.time - std::mem::replace(total, step.time)).min(*least);
        }
    }
    let lines = printed.lines().filter(|line| line.contains(" -> "));
    for (([_, least], step), line) in times.iter().zip(session.profile().0).zip(lines) {
        let rate = step.flops / f64::from(runs) / least.as_secs_f64() / 1e9;
        println!("{:9.1} us {rate:6.1} GFLOP/s  {line}", 1e6 * least.as_secs_f64());
    }
    Ok(())
}
