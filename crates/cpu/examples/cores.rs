//! Models a training step on many cores, from a run on one.
//!
//!     cargo run --release -p onnxfit-cpu --example cores -- MODEL.onnx 64x3x224x224 2:60 16:200 64:400
//!
//! Each `CORES:GB/s` is a machine, and the bandwidth that all its cores share. The step is cut up as it would be for so many
//! threads, and each task is timed here, on one. A job's tasks are then list-scheduled on the cores. Jobs and the serial
//! parts between them run in order, as they do in a real step. No step is faster than the bandwidth can move its operands,
//! as though no cache held any.
//!
//! The model has no slower clock under load, no NUMA, and no loader. Machines that this one can stand for are timed too.

mod training;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::time::{Duration, Instant};

use onnxfit_cpu::{CpuDevice, Isa};
use onnxfit_error::Result;
use onnxfit_threads::{Stretch, Threads, physical_cores};
use training::Training;

const RUNS: usize = 3;
/// What it is taken to cost to start and to end a job, for each doubling of the threads.
const JOB_OVERHEAD: Duration = Duration::from_micros(1);
/// How long a real machine is timed, so that each step has a turn at which all the cores are free.
const MEASURING: Duration = Duration::from_secs(15);
const SHOWN_STEPS: usize = 6;

/// Each task goes to the core that is free first.
fn makespan(tasks: &[Duration], cores: usize) -> Duration {
    let mut ends = BinaryHeap::from(vec![Reverse(Duration::ZERO); cores]);
    for &task in tasks {
        ends.peek_mut().expect("there is a core").0 += task;
    }
    let overhead = JOB_OVERHEAD * cores.min(tasks.len()).max(1).ilog2();
    ends.into_iter().map(|Reverse(end)| end).max().unwrap_or_default() + overhead
}

/// Keeps the lesser time of each task, which is the one that other work on the machine has disturbed less.
fn keep_least(least: &mut Stretch, new: Stretch) {
    least.serial = least.serial.min(new.serial);
    least
        .jobs
        .iter_mut()
        .flatten()
        .zip(new.jobs.into_iter().flatten())
        .for_each(|(least, new)| *least = new.min(*least));
}

/// By step: its line, its modelled seconds, and the seconds that its tasks took in all.
fn model(words: &[String], cores: usize, bandwidth: f64) -> Result<Vec<(String, f64, f64)>> {
    let threads = Threads::recorded(cores);
    let device = CpuDevice::with_threads(Isa::from_env()?, threads.clone(), Default::default());
    let mut training = Training::new(device, &words[0], &words[1], "")?;
    let (lines, mut least) = (training.lines()?, Vec::<Stretch>::new());
    // The first step also packs the weights.
    training.step()?;
    for _ in 0..RUNS {
        threads.take_recording();
        training.step()?;
        let stretches = threads.take_recording();
        assert_eq!(stretches.len(), lines.len(), "each step runs once");
        if least.is_empty() {
            least.clone_from(&stretches);
        }
        least.iter_mut().zip(stretches).for_each(|(least, new)| keep_least(least, new));
    }
    let steps = lines.into_iter().zip(least).zip(training.session.profile().0).map(|((line, stretch), step)| {
        let on = |cores| (stretch.serial + stretch.jobs.iter().map(|job| makespan(job, cores)).sum()).as_secs_f64();
        (line, on(cores).max(step.bytes / RUNS as f64 / bandwidth), on(1))
    });
    Ok(steps.collect())
}

/// The sum of each step's least time.
fn measure(words: &[String], threads: usize) -> Result<f64> {
    let mut training = Training::new(CpuDevice::new(threads, Default::default())?, &words[0], &words[1], "")?;
    let mut times = vec![[Duration::ZERO, Duration::MAX]; training.lines()?.len()];
    training.step()?;
    let start = Instant::now();
    while start.elapsed() < MEASURING {
        training.step()?;
        for ([total, least], step) in times.iter_mut().zip(training.session.profile().0) {
            *least = (step.time - std::mem::replace(total, step.time)).min(*least);
        }
    }
    Ok(times.iter().map(|[_, least]| least.as_secs_f64()).sum())
}

fn main() -> Result<()> {
    let words = Vec::from_iter(std::env::args().skip(1));
    let alone: f64 = model(&words, 1, f64::INFINITY)?.iter().map(|step| step.1).sum();
    println!("1 core: {:.1} ms", 1e3 * alone);
    for machine in &words[2..] {
        let parse = |(cores, rate): (&str, &str)| Some((cores.parse().ok()?, rate.parse::<f64>().ok()?));
        let (cores, rate) = machine.split_once(':').and_then(parse).expect("a machine such as 16:200");
        let steps = model(&words, cores, 1e9 * rate)?;
        let [seconds, work] = steps.iter().fold([0.0; 2], |[seconds, work], step| [seconds + step.1, work + step.2]);
        // The two runs differ by noise too, so the faster is taken as one core's.
        let (milliseconds, speed) = (1e3 * seconds, alone.min(work) / seconds);
        print!("\n{cores} cores at {rate} GB/s: {milliseconds:.1} ms modelled, {speed:.1} times one core");
        println!(", with {:.2} times its work", work / alone);
        if cores <= physical_cores() {
            println!("  measured: {:.1} ms", 1e3 * measure(&words, cores)?);
        }
        let mut lost = HashMap::new();
        for (line, seconds, work) in &steps {
            *lost.entry(line.split([':', '(']).next().unwrap_or_default().trim()).or_insert(0.0) +=
                seconds - work / cores as f64;
        }
        let mut lost = Vec::from_iter(lost);
        lost.sort_by(|a, b| b.1.total_cmp(&a.1));
        lost.iter().take(SHOWN_STEPS).for_each(|(kind, seconds)| println!("  {:.1} ms lost in {kind}", 1e3 * seconds));
    }
    Ok(())
}
