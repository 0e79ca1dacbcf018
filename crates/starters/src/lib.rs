//! The models that a run starts from when it is given none, and graphs for weights that come without one.

#![forbid(unsafe_code)]

mod arrays;
mod layers;
mod networks;
mod outputs;
mod restorer;
pub mod timm;

use onnxfit_data::{Dataset, Form, Input, Split, TargetKind};
use onnxfit_error::{Error, Result};
use onnxfit_onnx::Model;
use serde::{Deserialize, Serialize};

use arrays::{Array, Form as ArrayForm};
use outputs::Outputs;

/// Image files of at most this side get a network of their own, if there are enough of them to learn from.
const SMALL_SIDE: usize = 64;
const MANY_IMAGES: u64 = 10_000;

/// For images, boxes and masks.
pub const RESNET: Pretrained = Pretrained {
    name: "ResNet-18, pretrained on ImageNet",
    repository: "timm/resnet18.tv_in1k",
    licence: "BSD-3-Clause",
    files: &["model.safetensors", "config.json"],
};

/// For text. It is the model of sentence-transformers, exported to ONNX.
pub const MINILM: Pretrained = Pretrained {
    name: "all-MiniLM-L6-v2, pretrained on English text",
    repository: "Xenova/all-MiniLM-L6-v2",
    licence: "Apache-2.0",
    files: &["onnx/model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"],
};

/// A model on Hugging Face's hub.
#[derive(Clone, Copy, Debug)]
pub struct Pretrained {
    /// What it is, in words.
    pub name: &'static str,
    /// `OWNER/NAME`.
    pub repository: &'static str,
    /// As its model card states it.
    pub licence: &'static str,
    /// All that is read of the repository.
    pub files: &'static [&'static str],
}

/// A network with fresh weights.
pub struct Built {
    /// What it is, in words.
    pub name: &'static str,
    /// Its graph.
    pub model: Model,
    /// How it trains best.
    pub recipe: Recipe,
}

/// The settings that suit a network better than the general defaults. Each has the name of its option.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Recipe {
    pub epochs: Option<u64>,
    pub lr: Option<f64>,
    pub weight_decay: Option<f64>,
    pub label_smoothing: Option<f64>,
}

/// What a run starts from.
pub enum Starter {
    /// It is yet to be fetched.
    Pretrained(Pretrained),
    /// It was made for this data.
    Built(Built),
}

/// The options that shape a network.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wishes {
    /// Of the weights.
    pub seed: u64,
    /// Whether the target is to be read as classes, or as numbers. By default it is what it looks like.
    pub classifies: Option<bool>,
    /// The height and the width of images.
    pub image_size: Option<[usize; 2]>,
    /// The channels of images.
    pub channels: Option<usize>,
}

/// The starter that suits a data set, whose name is for messages.
pub fn choose(data: &Dataset, name: &str, wishes: Wishes) -> Result<Starter> {
    let description = data.description();
    let samples = description.splits.get(&Split::Train).copied().unwrap_or(0);
    let kind = description.target.as_ref().map(|target| target.kind);
    match (&description.input, kind) {
        (Input::Text { .. }, None) | (_, Some(TargetKind::Texts)) => {
            return Err(Error::input(format!(
                "{name} holds texts with no labels, and there is no starter for generating text: give a decoder as the \
                 model, or name a column of labels with --target"
            )));
        }
        (Input::Text { .. } | Input::Texts { .. }, _) => return Ok(Starter::Pretrained(MINILM)),
        _ => {}
    }
    let Some(target) = &description.target else {
        let advice = match description.input {
            Input::Images { .. } => "images need labels, such as a folder for each class",
            _ => "call its array or column `target`, or name it with --target",
        };
        return Err(Error::input(format!("{name} has no target: {advice}")));
    };
    if let Some(pairs) = &description.pairs {
        let built = pairs.images.as_ref().map(|images| restorer::build(images, wishes)).transpose()?;
        return Ok(built.map_or(Starter::Pretrained(RESNET), Starter::Built));
    }
    let arrays = match &description.input {
        Input::Images { size: Some([height, width, channels]), .. } if description.objects.is_none() => {
            let is_idx = description.form == Form::Idx;
            let is_small = (*height).max(*width) <= SMALL_SIDE && samples >= MANY_IMAGES;
            if !is_idx && !is_small {
                return Ok(Starter::Pretrained(RESNET));
            }
            let [height, width] = wishes.image_size.unwrap_or([*height, *width]);
            // Among files, one gray image says nothing of the others.
            let channels = wishes.channels.unwrap_or(if is_idx { *channels } else { 3 });
            vec![Array::as_it_is("image", vec![channels, height, width], ArrayForm::Grid { channels_last: false })]
        }
        Input::Images { .. } => return Ok(Starter::Pretrained(RESNET)),
        Input::Features { width, .. } => vec![Array::as_it_is("features", vec![*width], ArrayForm::Vector)],
        Input::Arrays { arrays } => arrays::measure(data.train(), arrays).map_err(|why| Error::in_file(name, why))?,
        _ => return Err(Error::in_file(name, "no starter suits its input; give a model")),
    };
    let outputs = Outputs::new(target, wishes.classifies).map_err(|why| Error::in_file(name, why))?;
    networks::build(&arrays, &outputs, samples, wishes.seed).map(Starter::Built)
}
