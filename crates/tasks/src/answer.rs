//! What a model's output says about a sample.

use onnxfit_data::Image;
use serde::Serialize;
use serde_json::{Value, json};

use crate::detect::{self, Detection};
use crate::shared::feed::without_ones;

/// A model's answer for one sample. Where the model answers for several positions, each field is a nested array.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Answer {
    /// The likeliest class, or with multi-hot targets a list of those that are likelier than not.
    #[non_exhaustive]
    Class {
        /// The class's name, or its number if the classes are just 0, 1, 2 and so on.
        label: Value,
        /// Its probability.
        score: Value,
        /// If they were asked for, the likeliest classes: a list of objects with `label` and `score`, best first.
        #[serde(skip_serializing_if = "Option::is_none")]
        top: Option<Value>,
    },
    /// What a regression gives.
    #[non_exhaustive]
    Number {
        /// The model's output.
        value: Value,
    },
    /// What a detector gives.
    #[non_exhaustive]
    Objects {
        /// Best first.
        detections: Vec<Detection>,
    },
    /// A class for each pixel, which [`png`](Self::png) gives.
    #[non_exhaustive]
    Mask {
        /// The classes that occur, commonest first: a list of objects with `label` and `share`.
        classes: Value,
        /// The path of the mask's file, if that was written.
        #[serde(skip_serializing_if = "Option::is_none")]
        mask: Option<String>,
        #[doc(hidden)]
        #[serde(skip)]
        png: Vec<u8>,
    },
    /// An image, which [`png`](Self::png) gives.
    #[non_exhaustive]
    Picture {
        /// Its number of rows.
        height: usize,
        /// Its number of columns.
        width: usize,
        /// The path of its file, if that was written.
        #[serde(skip_serializing_if = "Option::is_none")]
        image: Option<String>,
        #[doc(hidden)]
        #[serde(skip)]
        png: Vec<u8>,
    },
    /// What a tagger finds in a text.
    #[non_exhaustive]
    Entities {
        /// In the text's order.
        entities: Vec<Entity>,
    },
    /// What an embedding model gives.
    #[non_exhaustive]
    Embedding {
        /// The text's vector.
        embedding: Vec<f32>,
    },
    /// What a decoder generates.
    #[non_exhaustive]
    Text {
        /// What follows the prompt.
        text: String,
    },
}

/// A run of words with one tag.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Entity {
    /// Its type: the tag without its `B-` or `I-`.
    pub label: String,
    /// Its words.
    pub text: String,
    /// Its first character in the text, counted in Unicode code points as Python does.
    pub start: usize,
    /// The character after its last.
    pub end: usize,
    /// The mean probability of its words' tags.
    pub score: f64,
}

impl Answer {
    /// A copy of the sample's image with the detections drawn on it, if this is a detector's answer.
    pub fn draw(&self, image: &Image) -> Option<Image> {
        if let Self::Objects { detections } = self { Some(detect::draw(image, detections)) } else { None }
    }

    /// The contents of a PNG file, if the answer is a mask or an image.
    pub fn png(&self) -> Option<&[u8]> {
        if let Self::Mask { png, .. } | Self::Picture { png, .. } = self { Some(png) } else { None }
    }

    /// Notes where [`png`](Self::png) was written.
    #[doc(hidden)]
    pub fn set_path(&mut self, written: String) {
        if let Self::Mask { mask: path, .. } | Self::Picture { image: path, .. } = self {
            *path = Some(written);
        }
    }

    /// A mask with so many pixels of each class.
    pub(crate) fn mask(counts: &[u64], labels: &[String], png: Vec<u8>) -> Self {
        let mut classes = Vec::from_iter((0..counts.len()).filter(|&class| counts[class] > 0));
        classes.sort_by_key(|&class| std::cmp::Reverse(counts[class]));
        // Classes with no names go by their values in a mask.
        let value = |label: &String| label.parse::<u16>().ok().filter(|value| value.to_string() == *label);
        let values = labels.iter().map(value).collect::<Option<Vec<_>>>();
        let label = |class: usize| values.as_ref().map_or_else(|| name(labels, class), |values| values[class].into());
        let pixels = counts.iter().sum::<u64>() as f64;
        let entry = |class| json!({"label": label(class), "share": number((counts[class] as f64 / pixels) as f32)});
        Self::Mask { classes: classes.into_iter().map(entry).collect(), mask: None, png }
    }

    /// Whether [`draw`](Self::draw) has anything to show, so that the image is worth reading.
    #[doc(hidden)]
    pub fn is_drawn(&self) -> bool {
        matches!(self, Self::Objects { .. })
    }

    /// The score from which a detection is shown to people, unless they ask for another.
    #[doc(hidden)]
    pub const SHOWN_SCORE: f64 = 0.25;

    /// One sample's numbers, which have this shape.
    #[doc(hidden)]
    pub fn numbers(values: &[f32], shape: &[usize]) -> Self {
        Self::Number { value: nested(values.iter().copied().map(number).collect(), &without_ones(shape)) }
    }

    /// A class and its probability for each place in `shape`. A class with no label goes by its number.
    pub(crate) fn classes(picks: Vec<(usize, f32)>, shape: &[usize], labels: &[String]) -> Self {
        let (names, scores) = picks.into_iter().map(|(class, score)| (name(labels, class), number(score))).unzip();
        Self::Class { label: nested(names, shape), score: nested(scores, shape), top: None }
    }

    /// Adds a list of classes and their probabilities for each place in `shape`.
    pub(crate) fn with_top(mut self, ranked: Vec<Vec<(usize, f32)>>, shape: &[usize], labels: &[String]) -> Self {
        let entry = |(class, score): (usize, f32)| json!({"label": name(labels, class), "score": number(score)});
        let lists = ranked.into_iter().map(|picks| Value::from_iter(picks.into_iter().map(entry)));
        if let Self::Class { top, .. } = &mut self {
            *top = Some(nested(lists.collect(), shape));
        }
        self
    }
}

fn name(labels: &[String], class: usize) -> Value {
    labels.get(class).map_or(Value::from(class), |name| name.as_str().into())
}

/// Goes through text, so that 0.1 does not become 0.10000000149.
pub(crate) fn number(value: f32) -> Value {
    value.to_string().parse::<f64>().map_or(Value::Null, Value::from)
}

fn nested(mut values: Vec<Value>, shape: &[usize]) -> Value {
    let Some((_, inner)) = shape.split_first() else { return values.pop().unwrap_or_default() };
    for &size in inner.iter().rev() {
        values = values.chunks(size).map(Value::from).collect();
    }
    values.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_their_digits_and_their_shape() {
        assert_eq!(json!(Answer::numbers(&[0.1], &[1])), json!({"value": 0.1}));
        assert_eq!(json!(Answer::numbers(&[1.0; 4], &[2, 2])), json!({"value": [[1.0, 1.0], [1.0, 1.0]]}));
    }
}
