//! `onnxfit run`.

use std::path::PathBuf;

use onnxfit::{Device, EvalOptions};
use onnxfit_data::{read_npz, write_npz};

use crate::paths::{refuse_overwriting, refuse_replacing};

/// The arguments of `onnxfit run`.
#[derive(clap::Args)]
pub struct Args {
    /// An ONNX file, or hf://OWNER/NAME[/FILE]
    model: PathBuf,
    /// An array for each input, named as in the graph
    #[arg(long, value_name = "IN.npz")]
    inputs: PathBuf,
    /// Where to write an array for each output
    #[arg(long, value_name = "OUT.npz")]
    outputs: PathBuf,
    /// cpu, gpu or gpu:N, as `onnxfit devices` lists them (default: cpu)
    #[arg(long, value_name = "NAME")]
    device: Option<Device>,
    /// Threads that compute (default: one for each core)
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// The most memory for this process, such as 8GiB (default: what is free)
    #[arg(long, value_name = "SIZE", value_parser = crate::options::byte_count)]
    memory_limit: Option<usize>,
}

pub fn run(args: &Args) -> onnxfit::Result<()> {
    refuse_overwriting("--outputs", &args.outputs, &[&args.model, &args.inputs])?;
    refuse_replacing("--outputs", &args.outputs, "an .npz file", |head| {
        head.starts_with(b"PK") && head.windows(4).any(|bytes| bytes == b".npy")
    })?;
    let options = args.threads.into_iter().fold(EvalOptions::new(), EvalOptions::threads);
    let options = args.memory_limit.into_iter().fold(options, EvalOptions::memory_limit);
    let options = args.device.into_iter().fold(options, EvalOptions::device);
    let outputs = onnxfit::run(&args.model, &read_npz(&args.inputs)?, &options)?;
    Ok(write_npz(&args.outputs, &outputs)?)
}
