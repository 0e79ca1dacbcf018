//! What a saved model records about its use, so that evaluation and prediction need nothing else.

use onnxfit_data::{Features, ImagePipeline};
use onnxfit_onnx::Model;
use serde::{Deserialize, Serialize};

use crate::shared::own_loss;
use crate::shared::text::TextPipeline;
use crate::{Result, Task, registry};

const KEY: &str = "onnxfit";
const VERSION: u64 = 1;

/// The JSON value under the key `onnxfit` of a model's metadata.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Metadata {
    version: u64,
    /// What the model was trained to do.
    pub task: Task,
    /// The output that was scored.
    pub output: String,
    /// The loss on that output, in the task's own terms.
    pub criterion: serde_json::Value,
    /// The names of the classes, in the output's order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
    /// How images become the input.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<ImagePipeline>,
    /// How texts become the input.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<TextPipeline>,
    /// The columns of a table that make the input, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub columns: Vec<String>,
    /// How those columns are encoded.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub features: Option<Features>,
    /// What parted the tags in a cell, if the target listed each sample's labels.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label_separator: Option<char>,
    /// The column or the array that held the target.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
}

impl Metadata {
    /// Metadata with no labels and no preprocessing.
    pub fn new(task: Task, output: &str, criterion: impl Serialize) -> Self {
        let criterion = serde_json::json!(criterion);
        let (labels, image, text, columns, features, label_separator, target) = Default::default();
        Self {
            version: VERSION,
            task,
            output: output.into(),
            criterion,
            labels,
            image,
            text,
            columns,
            features,
            label_separator,
            target,
        }
    }

    /// What a model records, if onnxfit saved it.
    pub fn read(model: &Model) -> Result<Option<Self>> {
        let Some(text) = model.metadata(KEY) else { return Ok(None) };
        let damaged = |cause| model.refusal(format!("its `{KEY}` metadata is damaged: {cause}"));
        let value: serde_json::Value = serde_json::from_str(text).map_err(damaged)?;
        if let Some(version) = value["version"].as_u64().filter(|&version| version > VERSION) {
            return Err(model.refusal(format!("its metadata has version {version}, which needs a later onnxfit")));
        }
        if let Some(task) = value["task"].as_str().filter(|task| registry::named(task).is_none()) {
            return Err(model.refusal(format!("it was trained for the task `{task}`, which needs a later onnxfit")));
        }
        let metadata: Self = serde_json::from_value(value).map_err(damaged)?;
        metadata.described_loss().map_err(damaged)?;
        Ok(Some(metadata))
    }

    /// Whether the scored output is a loss that the model computes itself.
    pub(crate) fn has_own_loss(&self) -> bool {
        self.criterion == own_loss::criterion()
    }

    /// The task and its loss, in words.
    pub fn describe(&self) -> String {
        format!("{}, by {} on `{}`", self.task, self.described_loss().unwrap_or_default(), self.output)
    }

    fn described_loss(&self) -> serde_json::Result<String> {
        if self.has_own_loss() {
            return Ok("the model's own loss".into());
        }
        registry::kind_of(self.task).map_err(serde::de::Error::custom)?.describe(&self.criterion)
    }

    /// A copy of the model that records this.
    pub fn write(&self, model: &Model) -> Result<Model> {
        Ok(model.with_metadata(KEY, &serde_json::json!(self).to_string())?)
    }
}
