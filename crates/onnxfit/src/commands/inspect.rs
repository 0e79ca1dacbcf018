//! `onnxfit inspect`.

use std::path::PathBuf;

use onnxfit::{EvalOptions, Task};

use super::print;
use crate::Result;

/// The arguments of `onnxfit inspect`.
#[derive(clap::Args)]
pub struct Args {
    /// An .onnx file, hf://OWNER/NAME[/FILE], or a data set
    #[arg(value_name = "MODEL|DATA")]
    path: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Read the data as this task would, such as classify, semantic or keypoints (default: inferred)
    #[arg(long, value_parser = task_named)]
    task: Option<Task>,
    /// The folder of the images that annotations or a table name (default: found beside those)
    #[arg(long, value_name = "DIR")]
    images: Option<PathBuf>,
    /// The target's column, or several joined by commas (default: inferred)
    #[arg(long, value_name = "COLUMN")]
    target: Option<String>,
    /// The input's columns, in order (default: all that a model can take)
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    columns: Vec<String>,
    /// The column of texts (default: inferred)
    #[arg(long, value_name = "COLUMN")]
    text: Option<String>,
    /// The encoding of text files, such as windows-1252 (default: UTF-8, or what a byte-order mark says)
    #[arg(long, value_name = "LABEL")]
    encoding: Option<String>,
    /// What parts the cells of a CSV file: one character, or tab (default: inferred)
    #[arg(long, value_name = "C")]
    delimiter: Option<String>,
    /// The decimal mark, a point or a comma; the other then sets off thousands (default: inferred)
    #[arg(long, value_name = "C")]
    decimal: Option<String>,
    /// A table's first row is a sample, and its columns are named 1, 2 and so on (default: inferred)
    #[arg(long)]
    no_header: bool,
    /// A file of the classes' names, which settles the folders or the column that hold them
    #[arg(long, value_name = "FILE")]
    labels: Option<std::path::PathBuf>,
}

fn task_named(name: &str) -> serde_json::Result<Task> {
    serde_json::from_value(name.trim().to_lowercase().into())
}

pub fn run(args: Args) -> Result<()> {
    let options = args.target.into_iter().fold(EvalOptions::new().columns(args.columns), EvalOptions::target);
    let options = args.task.into_iter().fold(options, EvalOptions::task);
    let options = args.images.into_iter().fold(options, EvalOptions::images);
    let options = args.labels.into_iter().fold(options, EvalOptions::labels);
    let options = args.text.into_iter().fold(options, EvalOptions::text);
    let options = args.encoding.into_iter().fold(options, EvalOptions::encoding);
    let options = args.delimiter.into_iter().fold(options, EvalOptions::delimiter);
    let options = args.decimal.into_iter().fold(options, EvalOptions::decimal).no_header(args.no_header);
    let inspection = onnxfit::inspect(args.path, &options)?;
    print(&if args.json { format!("{}\n", serde_json::json!(inspection)) } else { format!("{inspection}\n") })
}
