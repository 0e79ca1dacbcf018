//! Opening data by the columns that a model knows.

use std::collections::BTreeSet;

use onnxfit_data::{Dataset, Description, Form, Input, LeftOut, Location, OpenOptions, TargetKind, TextUse};

use super::Opened;
use crate::shared::labels::respelt;
use crate::shared::{facts, maps, table, text};
use crate::{Edition, Metadata, Request, Result, Task};

impl Opened {
    /// Opens data with the columns that the model was trained on, where it has them. If `must_have_them`, a table
    /// that lacks them is refused. Several target columns are read in the order of the model's outputs.
    pub fn data(&self, path: &Location, request: &Request, base: OpenOptions, must_have_them: bool) -> Result<Dataset> {
        let data = self.data_as_given(path, request, base.clone(), must_have_them)?;
        let columns_of = |target: &str| Vec::from_iter(target.split(',').map(str::to_owned));
        let columns = data.description().target.as_ref().map_or(Vec::new(), |target| columns_of(&target.name));
        if columns.len() < 2 || request.labels.is_some() || request.edition == Edition::First {
            return Ok(data);
        }
        let own = match &self.stored {
            Some(stored) => stored.target.as_deref().map(columns_of),
            None => facts::labels(&self.original, request.edition)?.map(|(names, _)| names),
        };
        let ordered = respelt(&own.unwrap_or_default(), &columns);
        if ordered == columns || BTreeSet::from_iter(&ordered) != BTreeSet::from_iter(&columns) {
            return Ok(data);
        }
        self.data_as_given(path, &Request { target: Some(ordered.join(",")), ..request.clone() }, base, must_have_them)
    }

    /// The columns of numbers, or the column of images, that a table gives the model. Arrays are named only if
    /// another gave the groups, which would else be taken for an input.
    pub(crate) fn input_columns(data: &Description) -> Option<Vec<String>> {
        let has_columns = data.form.has_names() && matches!(data.input, Input::Features { .. } | Input::Images { .. });
        let has_groups = matches!(data.input, Input::Arrays { .. })
            && data.left_out.iter().any(|column| column.reason == LeftOut::GROUPS);
        (has_columns || has_groups).then(|| data.input.columns())
    }

    /// Opens validation data. A table is read by the `training` data's columns, in whatever order it has them.
    pub fn data_like(&self, path: &Location, training: &Description, request: &Request) -> Result<Dataset> {
        let base = training.target.iter().fold(OpenOptions::new(), |base, target| {
            base.label_sets(target.labels(), target.label_separator).knows_all_classes(target.kind != TargetKind::Real)
        });
        // --images is the training data's folder, whose images may have the same names as these.
        let open = |request: &Request| match self.data(
            path,
            &Request { images: None, ..request.clone() },
            base.clone(),
            false,
        ) {
            Ok(data) if request.images.is_none() || matches!(data.description().input, Input::Images { .. }) => {
                Ok(data)
            }
            Err(error) if request.images.is_none() => Err(error),
            _ => self.data(path, request, base.clone(), false),
        };
        let mut alike = request.clone();
        let of_pairs = |masks: bool| if masks { Task::Semantic } else { Task::ImageToImage };
        alike.task = training.pairs.as_ref().map(|pairs| of_pairs(pairs.masks.is_some())).or(alike.task);
        alike.columns = Self::input_columns(training).or(alike.columns);
        alike.text = training.input.text().or(alike.text);
        if alike.columns.is_some() || alike.text.is_some() {
            alike.target = training.target.as_ref().map(|target| target.name.clone());
        }
        open(&alike).or_else(|error| {
            // Each form has its own names for images and their labels.
            let own = Request { columns: None, target: None, ..request.clone() };
            let other = matches!(training.input, Input::Images { .. }).then(|| open(&own).ok()).flatten();
            other.filter(|data| data.description().form != training.form).ok_or(error)
        })
    }

    /// A model that is trained may take up another task than its last.
    fn text_use(&self, request: &Request) -> TextUse {
        match request.task.or(self.stored_task().filter(|&task| !self.is_for_training || task == Task::Generate)) {
            None if self.is_decoder => TextUse::Decoder,
            task => text::text_use(task),
        }
    }

    fn data_as_given(
        &self,
        path: &Location,
        request: &Request,
        base: OpenOptions,
        must_have_them: bool,
    ) -> Result<Dataset> {
        let base = request.images.iter().map(Location::expose_secret).fold(base, OpenOptions::images);
        let base = base.format(request.format).of_edition(request.edition as u8);
        let base = base.pairing(maps::pairing(self, request, self.is_for_training));
        let base = base.text_use(self.text_use(request));
        let task = request.task.or(self.stored_task()).or(self.family.as_ref().map(|family| family.task));
        let base = base.wants_keypoints(task == Some(Task::Keypoints) && request.edition >= Edition::Third);
        let base = base.model_inputs(self.original.inputs().into_iter().map(|input| input.name));
        let base = base.split_by(request.group.clone(), request.time.clone());
        let base = base.consumer(table::consumer(self, self.is_for_training, request), table::width(&self.network));
        let is_multi_label = self.stored.as_ref().is_some_and(|stored| stored.label_separator.is_some());
        let base = base.classes_may_combine(request.labels.is_some() || is_multi_label);
        let base = base.knows_all_classes(request.labels.is_some() || !self.is_for_training);
        let base = match (&request.labels, &self.stored) {
            (Some(labels), _) => base.label_sets(labels.clone(), None),
            (_, Some(stored)) => {
                base.label_sets(stored.labels.clone(), stored.label_separator.filter(|_| must_have_them))
            }
            _ => base.label_sets(facts::labels(&self.original, request.edition)?.unwrap_or_default().0, None),
        };
        let open = |columns: &[String], text: Option<&String>, target: Option<&String>| {
            let open = base.clone().columns(request.columns.as_deref().unwrap_or(columns));
            let open = request.text.as_ref().or(text).into_iter().fold(open, OpenOptions::text);
            path.open(&request.target.as_ref().or(target).into_iter().fold(open, OpenOptions::target))
        };
        let stored = self.stored.as_ref().filter(|stored| {
            !stored.columns.is_empty() || stored.target.is_some() || (stored.text.is_some() && !self.is_for_training)
        });
        let (columns, text, target, must_have_them) = match (stored, self.network.columns()) {
            (Some(Metadata { columns, text, target, .. }), _) => {
                (columns.clone(), text.as_ref(), target.as_ref(), must_have_them)
            }
            (None, Some(columns)) => (columns, None, None, true),
            (None, None) => return Ok(open(&[], None, None)?),
        };
        let first_error = match open(&columns, text.map(|text| &text.column), target) {
            Ok(data) => return Ok(data),
            Err(error) => error,
        };
        let is_table = |data: &Dataset| matches!(data.description().input, Input::Features { .. });
        match open(&[], None, None) {
            Ok(data) if must_have_them && is_table(&data) => Err(first_error.into()),
            Ok(data) => {
                if let (Input::Text { column }, Some(text), true) = (&data.description().input, text, must_have_them)
                    && text.column.split(',').all(|own| own != column)
                    && data.description().form != Form::PlainText
                    && column != "text"
                {
                    let own = &text.column;
                    tracing::warn!("{path} has no column `{own}`, so the texts are those below the header `{column}`");
                }
                Ok(data)
            }
            Err(error) => Err(error.into()),
        }
    }
}
