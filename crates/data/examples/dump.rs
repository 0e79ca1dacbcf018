//! Reads one epoch of a data set, prints its description and its samples' origins as JSON, and saves its tensors.
//!
//! `dump DATA [SETTINGS]`, where the settings are a JSON object with the fields of [`Settings`].

use std::process::ExitCode;
use std::time::{Duration, Instant};

use onnxfit_data::{
    Encoding, Error, HoldOut, ImagePipeline, Loader, LoaderOptions, ObjectTarget, OnBadSample, OpenOptions, Target,
    TargetKind, Tensor,
};
use serde::Deserialize;
use serde_json::json;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    target: Option<String>,
    columns: Vec<String>,
    images: Option<String>,
    mask_stride: Option<usize>,
    pipeline: Option<ImagePipeline>,
    on_bad_sample: OnBadSample,
    shuffle: bool,
    seed: u64,
    batch_size: Option<usize>,
    threads: Option<usize>,
    cache_size: Option<usize>,
    copy_bytes: Option<u64>,
    /// Read as a run of this earlier edition does.
    edition: Option<u8>,
    /// Read only this share, held out as training does it, by these columns.
    held_out: Option<f64>,
    group: Option<String>,
    time: Option<String>,
    /// Only count and time the samples, keeping none.
    count_only: bool,
    /// Microseconds to wait after each batch, as a training step would.
    step_micros: u64,
    /// The NPZ file to write.
    out: Option<String>,
}

/// The most memory that this process has held, where the system tells.
fn peak_kib() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()
}

fn dump(path: &str, settings: Settings) -> Result<serde_json::Value, Error> {
    let start = Instant::now();
    let mut options =
        OpenOptions::new().columns(settings.columns).split_by(settings.group.clone(), settings.time.clone());
    if let Some(target) = settings.target {
        options = options.target(target);
    }
    if let Some(folder) = settings.images {
        options = options.images(folder);
    }
    if let Some(bytes) = settings.copy_bytes {
        options = options.copy_bytes(bytes);
    }
    let options = settings.edition.into_iter().fold(options, OpenOptions::of_edition);
    let data = onnxfit_data::open(path, &options)?;
    let (group, time, threads) = (settings.group.as_deref(), settings.time.as_deref(), settings.threads.unwrap_or(2));
    let split =
        settings.held_out.map(|share| data.hold_out(&HoldOut { share, seed: settings.seed, group, time, threads }));
    let part = split.transpose()?.and_then(|(_, held)| held).unwrap_or_else(|| data.train().clone());
    let target = data.description().target.as_ref().map_or(Target::None, |summary| match summary.kind {
        TargetKind::Classes => Target::Classes(summary.labels()),
        TargetKind::Objects => {
            // Batches are joined, so all need the same number of objects.
            let most = data.description().objects.as_ref().map_or(1, |objects| objects.most_in_an_image);
            let boxes = ObjectTarget::new(summary.labels()).pad_to(most);
            Target::Objects(settings.mask_stride.into_iter().fold(boxes, ObjectTarget::masks))
        }
        _ => Target::Real,
    });
    let options = LoaderOptions::new(settings.batch_size.unwrap_or(64))
        .shuffle(settings.shuffle)
        .seed(settings.seed)
        .threads(threads)
        .cache_size(settings.cache_size.unwrap_or(LoaderOptions::DEFAULT_CACHE_SIZE))
        .on_bad_sample(settings.on_bad_sample);
    let mut loader = Loader::new(part.reader(&Encoding::new(target).images(settings.pipeline))?, options)?;

    let (mut samples, mut batches) = (0, Vec::new());
    while let Some(batch) = loader.next_batch()? {
        samples += batch.len();
        std::thread::sleep(Duration::from_micros(settings.step_micros));
        batches.extend((!settings.count_only).then_some(batch));
    }
    let seconds = start.elapsed().as_secs_f64();

    if let (Some(out), Some(first)) = (settings.out, batches.first()) {
        let join = |(index, (name, tensor)): (usize, &(String, Tensor))| {
            let bytes: Vec<&[u8]> = batches.iter().map(|batch| batch.tensors()[index].1.bytes()).collect();
            let shape = [&[samples], &tensor.shape()[1..]].concat();
            Ok((name.clone(), Tensor::from_bytes(tensor.dtype(), shape, &bytes.concat())?))
        };
        onnxfit_data::write_npz(
            out,
            &first.tensors().iter().enumerate().map(join).collect::<Result<Vec<_>, Error>>()?,
        )?;
    }
    let origins = batches.iter().flat_map(|batch| (0..batch.len()).map(|sample| batch.origin(sample).to_string()));
    Ok(json!({
        "description": data.description(),
        "samples": samples,
        "skipped": loader.skipped(),
        "seconds": seconds,
        "peak_kib": peak_kib(),
        "origins": origins.collect::<Vec<_>>(),
    }))
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let settings = serde_json::from_str(arguments.get(1).map_or("{}", String::as_str));
    let result = match (arguments.first(), settings) {
        (Some(path), Ok(settings)) => dump(path, settings),
        (None, _) => Err(Error::Options("usage: dump DATA [SETTINGS]".into())),
        (_, Err(error)) => Err(Error::Options(format!("bad settings: {error}"))),
    };
    match result {
        Ok(report) => {
            println!("{report}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(if error.is_bad_input() { 2 } else { 1 })
        }
    }
}
