//! Times each step of a model's training plan on one thread.
//!
//!     cargo run --release -p onnxfit-cpu --example kernel_times -- MODEL.onnx 16x3x224x224 [RUNS] [PART]
//!
//! The model has one input, of that shape. Only the weights whose names hold PART train. Each line has the step's least
//! time over the runs, so other work on the machine hardly shows.

mod training;

use std::time::Duration;

use onnxfit_cpu::CpuDevice;
use onnxfit_error::Result;
use training::Training;

fn main() -> Result<()> {
    let words = Vec::from_iter(std::env::args().skip(1));
    let (device, part) = (CpuDevice::new(1, Default::default())?, words.get(3).map_or("", String::as_str));
    let mut training = Training::new(device, &words[0], &words[1], part)?;
    let (runs, lines) = (words.get(2).map_or(10, |runs| runs.parse().expect("a number of runs")), training.lines()?);
    let mut times = vec![[Duration::ZERO, Duration::MAX]; lines.len()];
    training.step()?;
    for _ in 0..runs {
        training.step()?;
        for ([total, least], step) in times.iter_mut().zip(training.session.profile().0) {
            *least = (step.time - std::mem::replace(total, step.time)).min(*least);
        }
    }
    for (([_, least], step), line) in times.iter().zip(training.session.profile().0).zip(lines) {
        let rate = step.flops / f64::from(runs) / least.as_secs_f64() / 1e9;
        println!("{:9.1} us {rate:6.1} GFLOP/s  {line}", 1e6 * least.as_secs_f64());
    }
    Ok(())
}
