//! A model, a data set and a request: what a task is asked about.

use std::cell::OnceCell;
use std::path::Path;

use onnxfit_data::{Dataset, Description, Input, Location, Part};

use crate::shared::examined::Examined;
use crate::shared::labels::OwnLabels;
use crate::shared::opened::Opened;
use crate::{Adapted, Request, Result, registry};

/// What is to be done with a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// It is trained, and may get a new head.
    Train,
    /// It is scored as it is.
    Score,
    /// It answers for samples that have no targets.
    Predict,
}

/// All that a task may look at, to say whether it fits and to adapt the network.
pub struct Job<'a> {
    /// The model.
    pub opened: &'a Opened,
    /// The data set.
    pub data: &'a Dataset,
    /// Where the data set is.
    pub path: &'a Location,
    /// The samples to train on, to score or to answer for.
    pub part: &'a Part,
    /// The options.
    pub request: &'a Request,
    /// What is to be done.
    pub purpose: Purpose,
    /// The number of samples that a training run is scored on.
    pub held_out: u64,
    /// Whether the weights look trained.
    pub is_trained: bool,
    pub(crate) own_labels: Option<OwnLabels>,
    examined: OnceCell<Examined>,
}

impl<'a> Job<'a> {
    /// A job on `part` of the data set at `path`.
    pub fn new(
        opened: &'a Opened,
        (data, path, part): (&'a Dataset, &'a Location, &'a Part),
        request: &'a Request,
        purpose: Purpose,
    ) -> Result<Self> {
        let (is_trained, own_labels) = (opened.looks_trained()?, opened.own_labels(request)?);
        Ok(Self {
            opened,
            data,
            path,
            part,
            request,
            purpose,
            held_out: 0,
            is_trained,
            own_labels,
            examined: OnceCell::new(),
        })
    }

    /// Chooses the task, and has it adapt the network. The metadata then says how samples become inputs, too.
    pub fn adapt(&self) -> Result<Adapted> {
        let mut adapted = registry::choose(self)?.adapt(self)?;
        let (Adapted { metadata, preprocessing, .. }, data) = (&mut adapted, self.description());
        metadata.image.clone_from(&preprocessing.image);
        metadata.text = preprocessing.text.as_ref().map(|text| text.pipeline.clone());
        metadata.columns = Opened::input_columns(data).unwrap_or_default();
        metadata.features = preprocessing.features.as_deref().cloned();
        metadata.label_separator = data.target.as_ref().and_then(|target| target.label_separator);
        metadata.target = data.target.as_ref().filter(|_| data.form.has_names()).map(|target| target.name.clone());
        Ok(adapted)
    }

    /// What the data set holds.
    pub fn description(&self) -> &'a Description {
        self.data.description()
    }

    /// Whether the samples are images.
    pub fn has_images(&self) -> bool {
        matches!(self.description().input, Input::Images { .. })
    }

    /// What the network makes of the first samples. That is found out once, for all tasks.
    pub fn examined(&self) -> Result<&Examined> {
        if let Some(examined) = self.examined.get() {
            return Ok(examined);
        }
        let examined = Examined::new(self)?;
        Ok(self.examined.get_or_init(|| examined))
    }

    /// The model's file, for messages.
    pub fn model_name(&self) -> std::path::Display<'a> {
        self.opened.network.model().path().unwrap_or(Path::new("the model")).display()
    }

    /// What was seen, for a message.
    pub(crate) fn describe(&self) -> String {
        let Description { input, target, .. } = self.description();
        let target = target.as_ref().map_or(String::new(), |target| format!(", and the target `{}`", target.name));
        format!("{} and {}, which holds {input}{target}", self.model_name(), self.path)
    }
}
