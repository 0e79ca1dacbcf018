//! `onnxfit coco`: scores a results file against the ground truth.

use std::io::{self, Write};
use std::num::NonZero;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use onnxfit_coco::{self as coco, AreaRange, Dataset, Document, Evaluation, Evaluator, Id, IouType, Params};
use serde_json::{Map, Value, json};

/// The arguments of `onnxfit coco`.
#[derive(clap::Args)]
pub struct Args {
    /// A COCO annotation file
    truth: PathBuf,
    /// A COCO results file
    results: PathBuf,
    /// bbox, segm or keypoints (default: each that the first result and the truth both have)
    #[arg(long, value_name = "TYPE", value_delimiter = ',')]
    iou_type: Vec<IouType>,
    /// Print JSON: the summary at full precision, each class, and precision-recall curves
    #[arg(long)]
    json: bool,
    /// Add the whole precision, recall and score arrays to the JSON
    #[arg(long, requires = "json")]
    arrays: bool,
    /// Add a table of the classes to the summary
    #[arg(long)]
    per_class: bool,
    /// Limits on the detections of one image and class (default: 1,10,100; 20 for keypoints)
    #[arg(long, value_name = "A,B,C", value_delimiter = ',', value_parser = number::<usize>)]
    max_dets: Option<Vec<usize>>,
    /// The spread of each keypoint (default: those of COCO's 17)
    #[arg(long, value_name = "S,...", value_delimiter = ',', value_parser = number::<f64>)]
    sigmas: Option<Vec<f64>>,
    /// The least overlaps that count as a match (default: 0.5 to 0.95 in steps of 0.05)
    #[arg(long, value_name = "T,...", value_delimiter = ',', value_parser = number::<f64>)]
    iou_thresholds: Option<Vec<f64>>,
    /// The recalls at which precision is sampled (default: 0 to 1 in steps of 0.01)
    #[arg(long, value_name = "R,...", value_delimiter = ',', value_parser = number::<f64>)]
    recall_thresholds: Option<Vec<f64>>,
    /// Change or add size buckets, in square pixels, as in small=0:256,medium=256:9216
    #[arg(long, value_name = "NAME=MIN:MAX,...", value_delimiter = ',', value_parser = area_range)]
    area_ranges: Vec<AreaRange>,
    /// Score only these categories, by id or name
    #[arg(long, value_name = "ID,...", value_delimiter = ',')]
    categories: Option<Vec<String>>,
    /// Score only these images
    #[arg(long, value_name = "ID,...", value_delimiter = ',')]
    image_ids: Option<Vec<String>>,
    /// Let a detection match an object of any class
    #[arg(long)]
    class_agnostic: bool,
    /// Drop results whose image is not in the truth, instead of failing
    #[arg(long)]
    drop_unknown_images: bool,
    /// Threads that compute (default: one for each core)
    #[arg(long, value_name = "N")]
    threads: Option<NonZero<usize>>,
}

/// An error of the evaluator, with the option that mends it.
fn with_hint(error: coco::Error) -> onnxfit::Error {
    let hint = match error {
        coco::Error::UnknownImages { .. } => ". To leave them out, pass --drop-unknown-images",
        coco::Error::Sigmas { .. } => ". Pass one for each keypoint, as in --sigmas 0.05,0.05,0.08",
        _ => "",
    };
    onnxfit::Error::new(error.kind(), format_args!("{error}{hint}")).with_source(error)
}

/// Returns what goes to standard output. Warnings go to standard error.
pub fn run(args: &Args) -> onnxfit::Result<String> {
    score(args).map_err(with_hint)
}

fn score(args: &Args) -> coco::Result<String> {
    let truth = Arc::new(Dataset::parse_with_threads(&Document::read(&args.truth)?, args.threads)?);
    let results = Document::read(&args.results)?;
    let mut evaluations = Vec::new();
    for iou_type in args.iou_types(&truth, &results)? {
        evaluations.push(Evaluator::new(truth.clone(), args.params(iou_type, &truth)?)?.score_document(&results)?);
    }
    let mut shown = Vec::new();
    for message in evaluations.iter().flat_map(|evaluation| evaluation.warnings().messages()) {
        if !shown.contains(&message) {
            // A closed standard error must not cost the scores.
            let _ = writeln!(io::stderr(), "warning: {message}");
            shown.push(message);
        }
    }
    Ok(if args.json { args.as_json(&evaluations) } else { args.as_text(&evaluations) })
}

impl Args {
    fn iou_types(&self, truth: &Dataset, results: &Document) -> coco::Result<Vec<IouType>> {
        if !self.iou_type.is_empty() {
            return Ok(self.iou_type.clone());
        }
        let mut types = results.result_types()?;
        types.retain(|&iou_type| truth.supports(iou_type));
        Ok(if types.is_empty() { vec![IouType::Bbox] } else { types })
    }

    fn params(&self, iou_type: IouType, truth: &Dataset) -> coco::Result<Params> {
        let mut params = Params::new(iou_type);
        params.max_dets = self.max_dets.clone().unwrap_or(params.max_dets);
        params.sigmas = self.sigmas.clone().unwrap_or(params.sigmas);
        params.iou_thresholds = self.iou_thresholds.clone().unwrap_or(params.iou_thresholds);
        params.recall_thresholds = self.recall_thresholds.clone().unwrap_or(params.recall_thresholds);
        for range in &self.area_ranges {
            match params.area_ranges.iter_mut().find(|standard| standard.name == range.name) {
                Some(standard) => *standard = range.clone(),
                None => params.area_ranges.push(range.clone()),
            }
        }
        params.images =
            resolve(&self.image_ids, "image", |text| spellings(text).find(|id| truth.find_image(id).is_some()))?;
        params.categories = resolve(&self.categories, "category", |text| {
            let by_name = || Some(truth.categories().iter().find(|category| category.name == text)?.id.clone());
            spellings(text).find(|id| truth.find_category(id).is_some()).or_else(by_name)
        })?;
        params.class_agnostic = self.class_agnostic;
        params.drop_unknown_images = self.drop_unknown_images;
        params.threads = self.threads;
        Ok(params)
    }

    fn as_text(&self, evaluations: &[Evaluation]) -> String {
        let section = |evaluation: &Evaluation| {
            let heading =
                if evaluations.len() > 1 { format!("{}\n", evaluation.params().iou_type) } else { String::new() };
            let table = if self.per_class { format!("\n{}", evaluation.class_table()) } else { String::new() };
            format!("{heading}{evaluation}{table}")
        };
        evaluations.iter().map(section).collect::<Vec<_>>().join("\n")
    }

    fn as_json(&self, evaluations: &[Evaluation]) -> String {
        let section = |evaluation: &Evaluation| {
            let mut report = evaluation.to_json();
            if self.arrays {
                report["arrays"] = json!({
                    "shape": evaluation.shape(),
                    "precision": evaluation.precision(),
                    "recall": evaluation.recall(),
                    "scores": evaluation.scores(),
                });
            }
            (evaluation.params().iou_type.to_string(), report)
        };
        format!("{}\n", Value::Object(evaluations.iter().map(section).collect::<Map<_, _>>()))
    }
}

/// The ids that a typed word can stand for: a string, and perhaps a number.
fn spellings(text: &str) -> impl Iterator<Item = Id> {
    let id = Id::from(text);
    [Some(id.clone()), id.retyped()].into_iter().flatten()
}

fn resolve(
    typed: &Option<Vec<String>>,
    what: &str,
    find: impl Fn(&str) -> Option<Id>,
) -> coco::Result<Option<Vec<Id>>> {
    let one = |text: &String| {
        find(text.trim()).ok_or_else(|| coco::Error::Params(format!("the truth has no {what} {text:?}")))
    };
    typed.as_ref().map(|typed| typed.iter().map(one).collect()).transpose()
}

fn number<T: FromStr>(text: &str) -> Result<T, T::Err> {
    text.trim().parse()
}

fn area_range(text: &str) -> Result<AreaRange, &'static str> {
    let parse = || {
        let (name, bounds) = text.split_once('=')?;
        let (min, max) = bounds.split_once(':')?;
        Some(AreaRange::new(name.trim(), number(min).ok()?, number(max).ok()?))
    };
    parse().ok_or("expected NAME=MIN:MAX, as in small=0:1024")
}
