//! Opening data by the columns that a model knows.

use std::collections::BTreeSet;

use onnxfit_data::{Dataset, Input, Location, OpenOptions};
use onnxfit_tasks::{Metadata, respelt};

use super::Opened;
use crate::options::Edition;
use crate::{EvalOptions, Result, facts};

impl Opened {
    /// Opens data with the columns that the model was trained on, where it has them. If `must_have_them`, a table
    /// that lacks them is refused. Several target columns are read in the order of the model's outputs.
    pub fn data(
        &self,
        path: &Location,
        options: &EvalOptions,
        base: OpenOptions,
        must_have_them: bool,
    ) -> Result<Dataset> {
        let data = self.data_as_given(path, options, base.clone(), must_have_them)?;
        let columns_of = |target: &str| Vec::from_iter(target.split(',').map(str::to_owned));
        let columns = data.description().target.as_ref().map_or(Vec::new(), |target| columns_of(&target.name));
        if columns.len() < 2 || options.labels.is_some() || options.edition == Edition::First {
            return Ok(data);
        }
        let own = match &self.stored {
            Some(stored) => stored.target.as_deref().map(columns_of),
            None => facts::labels(&self.original, options.edition)?.map(|(names, _)| names),
        };
        let ordered = respelt(&own.unwrap_or_default(), &columns);
        if ordered == columns || BTreeSet::from_iter(&ordered) != BTreeSet::from_iter(&columns) {
            return Ok(data);
        }
        self.data_as_given(
            path,
            &EvalOptions { target: Some(ordered.join(",")), ..options.clone() },
            base,
            must_have_them,
        )
    }

    fn data_as_given(
        &self,
        path: &Location,
        options: &EvalOptions,
        base: OpenOptions,
        must_have_them: bool,
    ) -> Result<Dataset> {
        let base = options.images.iter().map(Location::expose_secret).fold(base, OpenOptions::images);
        let open = |columns: &[String], text: Option<&String>, target: Option<&String>| {
            let open = base.clone().columns(options.columns.as_deref().unwrap_or(columns));
            let open = options.text.as_ref().or(text).into_iter().fold(open, OpenOptions::text);
            onnxfit_data::open(
                path.expose_secret(),
                &options.target.as_ref().or(target).into_iter().fold(open, OpenOptions::target),
            )
        };
        let stored = self.stored.as_ref().filter(|stored| !stored.columns.is_empty() || stored.target.is_some());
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
                    && *column != text.column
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
