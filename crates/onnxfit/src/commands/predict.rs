//! `onnxfit predict`.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use onnxfit::runner::Workers;
use onnxfit::{EvalOptions, Prediction};
use onnxfit_data::{DRAWING_SUFFIX, PICTURE_SUFFIX, PREDICTIONS_FILE, holds_other_rows};

use super::print_if_read;
use crate::paths::{OutputNames, refuse_overwriting, refuse_replacing, refuse_url};
use crate::{Error, Result};

/// The arguments of `onnxfit predict`.
#[derive(clap::Args)]
pub struct Args {
    /// An ONNX file, or hf://OWNER/NAME[/FILE]
    model: PathBuf,
    /// Images, tables, arrays, folders or globs
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// Also write the rows to predictions.jsonl in this folder, with the model's masks or images, or its boxes drawn
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Leave out detections with a lower score (default: 0.25)
    #[arg(long, value_name = "X", value_parser = score)]
    min_score: Option<f64>,
    /// Add `top` to each row: a classifier's N likeliest classes, with their scores
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Add `embedding` to each row: the vector that the model makes of the sample before its head
    #[arg(long)]
    embeddings: bool,
    #[command(flatten)]
    options: EvalOptions,
}

fn score(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|score| (0.0..=1.0).contains(score)).ok_or("expected a number from 0 to 1")
}

/// Writes `<name>.drawn.png`, with a number in it if an earlier image has taken that name.
fn draw(prediction: &Prediction, folder: &Path, names: &mut OutputNames) -> Result<()> {
    let drawn = prediction.draw().inspect_err(|error| tracing::warn!("no image is drawn: {error}"));
    let Ok(Some(image)) = drawn else { return Ok(()) };
    let path = folder.join(names.next(&prediction.input) + DRAWING_SUFFIX);
    fs::write(&path, image.to_png()).map_err(|error| Error::write(&path, error))
}

/// The inputs, less the files of an earlier run in `--out`, which a shell's `*` names along with the rest.
fn inputs(args: &Args) -> onnxfit::Result<Vec<&Path>> {
    let mut inputs = Vec::from_iter(args.inputs.iter().map(PathBuf::as_path));
    let Some(out) = &args.out else { return Ok(inputs) };
    refuse_url("--out", out)?;
    let is_output = |input: &&Path| {
        let name = input.file_name().unwrap_or_default().to_string_lossy();
        (name == PREDICTIONS_FILE || name.ends_with(DRAWING_SUFFIX) || name.ends_with(PICTURE_SUFFIX))
            && input.canonicalize().is_ok_and(|input| out.join(&*name).canonicalize().ok() == Some(input))
    };
    if !inputs.iter().all(is_output) {
        for output in inputs.extract_if(.., |input| is_output(input)) {
            tracing::info!("left out {}, which is an output", output.display());
        }
    }
    let rows = out.join(PREDICTIONS_FILE);
    // A user's own file of that name is an input too, if a folder or a glob reaches it.
    let reaches_it = |input: &&Path| {
        let root = std::path::absolute(input).unwrap_or_default().ancestors().find_map(|path| path.canonicalize().ok());
        root.zip(out.canonicalize().ok()).is_some_and(|(root, out)| out.starts_with(root))
    };
    let is_data = holds_other_rows(&rows) && inputs.iter().any(reaches_it);
    refuse_overwriting("--out", &rows, &Vec::from_iter(inputs.iter().copied().chain(is_data.then_some(&*rows))))?;
    refuse_replacing("--out", &rows, "what `predict` writes", |_| !holds_other_rows(&rows))?;
    Ok(inputs)
}

pub fn run(args: &Args) -> Result<()> {
    // Under an MPI launcher, the first of the ranks that were given the same work does it.
    let work = format!("{:?}", (std::env::current_dir().ok(), Vec::from_iter(std::env::args_os().skip(1))));
    if Workers::is_repeating(work.as_bytes())? {
        tracing::info!("an earlier rank has the same arguments, and gives the predictions");
        return Ok(());
    }
    let (mut copy, mut names) = (None, OutputNames::default());
    let predictions = onnxfit::predict(&args.model, inputs(args)?, &args.options)?;
    let predictions = args.top_k.into_iter().fold(predictions, onnxfit::Predictions::top_k);
    let predictions = if args.embeddings { predictions.embeddings() } else { predictions };
    let predictions = args.out.iter().fold(predictions, onnxfit::Predictions::out);
    for (index, prediction) in args.min_score.into_iter().fold(predictions, onnxfit::Predictions::min_score).enumerate()
    {
        let prediction = prediction?;
        if index == 0 && args.out.is_none() && prediction.answer.png().is_some() {
            tracing::info!("the model's answers are images, which --out DIR writes");
        }
        let row = format!("{}\n", serde_json::json!(prediction));
        if let Some(folder) = &args.out {
            // Made for the first row, so that a run with a mistyped input leaves an earlier file alone.
            let path = folder.join(PREDICTIONS_FILE);
            let file = copy.take().map_or_else(|| fs::create_dir_all(folder).and_then(|()| File::create(&path)), Ok);
            file.and_then(|file| copy.insert(file).write_all(row.as_bytes()))
                .map_err(|error| Error::write(&path, error))?;
            draw(&prediction, folder, &mut names)?;
        }
        if !print_if_read(&row)? && args.out.is_none() {
            break;
        }
    }
    Ok(())
}
