//! `onnxfit eval`.

use std::path::PathBuf;

use onnxfit::EvalOptions;

use super::print;
use crate::Result;

/// The arguments of `onnxfit eval`.
#[derive(clap::Args)]
pub struct Args {
    /// An ONNX file, or hf://OWNER/NAME[/FILE]
    model: PathBuf,
    /// A file, a folder or a glob; of data that is split, the validation part or else the test part is scored
    data: PathBuf,
    /// Print the metrics as one JSON object
    #[arg(long)]
    json: bool,
    /// Write a detector's detections to this file, as COCO results
    #[arg(long, value_name = "FILE")]
    results: Option<PathBuf>,
    #[command(flatten)]
    options: EvalOptions,
}

pub fn run(args: &Args) -> Result<()> {
    let metrics = match &args.results {
        Some(results) => onnxfit::evaluate_with_results(&args.model, &args.data, results, &args.options)?,
        None => onnxfit::evaluate(&args.model, &args.data, &args.options)?,
    };
    print(&if args.json { format!("{}\n", serde_json::json!(metrics)) } else { format!("{metrics:#}\n") })
}
