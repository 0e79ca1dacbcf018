//! What came with a model: its own metadata, and the files that a hub keeps beside it.
//!
//! Every fact is taken from the first of these that gives it: an option, onnxfit's own metadata, what is read here,
//! what the graph shows, and last a convention, which is printed as a guess.

#[cfg(feature = "text")]
pub(crate) mod generation;
mod labels;
mod pooling;
mod processor;
mod timm;
#[cfg(feature = "text")]
mod tokenizer;

use std::io::Read;
use std::path::{Path, PathBuf};

use crate::shared::ultralytics;
use onnxfit_data::{ImagePipeline, read_text};
use onnxfit_onnx::Model;
use serde_json::Value;

use crate::Edition;
use crate::{Error, Result};
pub use labels::in_config as labels_in_config;
pub(crate) use labels::of_model as labels;
#[cfg(feature = "text")]
pub(crate) use pooling::module_types;
pub(crate) use pooling::pooling;
#[cfg(feature = "text")]
pub(crate) use tokenizer::tokenizer_settings;

/// ImageNet-21k's names take 2 MB.
const MAX_BYTES: u64 = 64 << 20;
const CONFIG: &str = "config.json";

/// A JSON file of settings.
struct File {
    path: PathBuf,
    value: Value,
}

impl File {
    fn read(path: PathBuf) -> Result<Self> {
        Self::parse(&read_text(&path, MAX_BYTES)?, path)
    }

    fn parse(text: &str, path: PathBuf) -> Result<Self> {
        let value = serde_json::from_str(&without_non_finite(text))
            .map_err(|cause| Error::input(format!("{}: {cause}", path.display())))?;
        Ok(Self { path, value })
    }

    fn near(model: &Model, name: &str) -> Result<Option<Self>> {
        model.path().and_then(|model| file_near(model, name)).map(Self::read).transpose()
    }

    /// The model's `config.json`, if it has this key. Many programs have a file of that name, which is not ours to judge.
    fn config(model: &Model, key: &str) -> Result<Option<Self>> {
        for path in model.path().into_iter().flat_map(|model| files_near(model, CONFIG)) {
            let (text, quoted) = (read_text(&path, MAX_BYTES), format!("\"{key}\""));
            let has_key = match &text {
                Ok(text) => text.contains(&quoted),
                Err(_) => first_bytes(&path).is_none_or(|bytes| String::from_utf8_lossy(&bytes).contains(&quoted)),
            };
            if has_key {
                return Self::parse(&text?, path).map(Some);
            }
        }
        Ok(None)
    }

    fn refuse(&self, cause: impl std::fmt::Display) -> Error {
        Error::input(format!("{}: {cause}", self.path.display()))
    }

    fn name(&self) -> String {
        self.path.display().to_string()
    }
}

fn first_bytes(path: &Path) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes)).ok().map(|_| bytes)
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. They become `null`.
fn without_non_finite(text: &str) -> String {
    let (mut cleaned, mut is_quoted) = (String::with_capacity(text.len()), false);
    for piece in text.split_inclusive('"') {
        if is_quoted {
            cleaned += piece;
        } else {
            cleaned += &["-Infinity", "Infinity", "NaN"]
                .iter()
                .fold(piece.to_owned(), |piece, word| piece.replace(word, "null"));
        }
        let backslashes = piece.bytes().rev().skip(1).take_while(|&byte| byte == b'\\').count();
        is_quoted ^= backslashes % 2 == 0;
    }
    cleaned
}

/// Hugging Face repositories keep a model's other files beside it, or one folder up.
fn files_near(model: &Path, name: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let folder = model.parent().unwrap_or(Path::new(""));
    [folder.join(name), folder.join("..").join(name)].into_iter().filter(|path| path.is_file())
}

pub(crate) fn file_near(model: &Path, name: &str) -> Option<PathBuf> {
    files_near(model, name).next()
}

/// The class of transformers that the model was exported from.
pub(crate) fn architecture(model: &Model) -> Result<Option<String>> {
    let config = File::config(model, "architectures")?;
    Ok(config.and_then(|config| config.value["architectures"][0].as_str().map(str::to_owned)))
}

/// Whether the model was trained to give each class a yes or a no.
pub(crate) fn is_multi_label(model: &Model) -> Result<bool> {
    Ok(File::config(model, "problem_type")?
        .is_some_and(|config| config.value["problem_type"] == "multi_label_classification"))
}

/// Where an image pipeline's settings are from.
#[derive(Default)]
pub(crate) struct ImageSources {
    pub size: Option<String>,
    pub values: Option<String>,
}

/// Makes a pipeline follow what came with the model. `own_size` is the model's fixed size, or else that of the data.
pub(crate) fn follow_images(
    model: &Model,
    pipeline: &mut ImagePipeline,
    own_size: Option<[usize; 2]>,
    edition: Edition,
) -> Result<ImageSources> {
    if edition == Edition::First {
        return processor::follow_first_edition(model, pipeline).map(|()| ImageSources::default());
    }
    let (file, has_values) = if let Some(file) = processor::find(model)? {
        let has_values = processor::follow(&file, pipeline, own_size)?;
        (file, has_values)
    } else if let Some(file) = timm::find(model)? {
        let has_values = timm::follow(&file, pipeline, own_size)?;
        (file, has_values)
    } else {
        let size = ultralytics::image_size(model);
        size.into_iter().for_each(|size| [pipeline.height, pipeline.width] = size);
        return Ok(ImageSources { size: size.map(|_| "the model's `imgsz`".into()), values: None });
    };
    Ok(ImageSources { size: Some(file.name()), values: has_values.then(|| file.name()) })
}

/// A number or a list of numbers, for at most so many channels.
fn numbers(file: &File, settings: &Value, key: &str, channels: usize) -> Result<Option<Vec<f64>>> {
    let listed = match &settings[key] {
        Value::Null => return Ok(None),
        Value::Array(listed) => &listed[..],
        single => std::slice::from_ref(single),
    };
    let numbers = listed.iter().take(channels).map(Value::as_f64).collect::<Option<Vec<_>>>();
    let numbers = numbers.filter(|numbers| [1, channels].contains(&numbers.len()));
    numbers
        .map(Some)
        .ok_or_else(|| file.refuse(format_args!("`{key}` must be a number, or one for each of {channels} channels")))
}
