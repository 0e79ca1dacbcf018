//! Chooses the input's columns, and says why each of the others is left out.

use onnxfit_tensor::DType;

use super::{Chooser, ROW_NUMBER_NAMES, TEXT_NAMES, plain};
use crate::dataset::describe::some_of;
use crate::dataset::features::FeatureKind;
use crate::dataset::{Column, ColumnKind, Consumer, Form, Input, LeftOut};
use crate::{Error, Result};

const INDEX_NAMES: [&str; 5] = ["level0", "rowid", "rownumber", "rownames", "uuid"];
/// Names of one half of a pair of texts, without which the other cannot give the label.
const PAIR_NAMES: [&str; 9] =
    ["textpair", "text2", "textb", "sentence2", "question", "query", "premise", "hypothesis", "context"];
/// What Label Studio's JSON-MIN and CSV exports say of each annotation. The first two mark such a file.
const ANNOTATION_NAMES: [&str; 7] =
    ["annotationid", "leadtime", "annotator", "createdat", "updatedat", "updatedby", "agreement"];
const ID_WORDS: [&str; 7] = ["id", "uuid", "guid", "key", "no", "nr", "index"];
/// Endings that are no `id` run together with a noun, as `customerid` is.
const WORDS_IN_ID: [&str; 12] =
    ["aid", "bid", "acid", "lipid", "fluid", "liquid", "solid", "valid", "humid", "grid", "oid", "covid"];
/// Names of an index if the column holds a run of numbers, and otherwise of anything.
const COUNTER_WORDS: [&str; 13] =
    ["line", "row", "record", "entry", "number", "num", "serial", "sno", "seq", "sample", "case", "obs", "observation"];

impl Chooser<'_> {
    pub(super) fn is_named_text(&self, index: usize) -> bool {
        self.columns[index].kind == ColumnKind::Text && self.is_named(index, &TEXT_NAMES)
    }

    fn last_word(&self, index: usize) -> &str {
        let name = self.columns[index].name.trim_end_matches('.');
        name.rsplit(|c: char| !c.is_alphanumeric()).next().unwrap_or_default()
    }

    /// Whether its name ends like `customer_id`, `CustomerID`, `customerid` or `Ticket #`, and it has hardly any repeats.
    pub(super) fn has_id_name(&self, index: usize) -> bool {
        let (word, lower) = (self.last_word(index), self.last_word(index).to_lowercase());
        let is_joined = lower.ends_with("id") && !WORDS_IN_ID.iter().any(|ending| lower.ends_with(ending));
        let is_named = ID_WORDS.contains(&lower.as_str()) || word.ends_with("Id") || word.ends_with("ID") || is_joined;
        // A count may be named so too, but does not rise from row to row.
        let is_numbered = self.columns[index].name.ends_with('#')
            && !self.evidence[index].is_shuffled
            && index + 1 < self.columns.len()
            && !self.options.is_before_third_edition;
        (is_named || is_numbered) && self.evidence[index].is_unique()
    }

    /// Whether it numbers the rows, under a name that does not say so. A dose, a time or a rank may do that too.
    pub(super) fn may_be_index(&self, index: usize) -> bool {
        // With no header, the last place is all that marks a target.
        let is_last_unnamed = index + 1 == self.columns.len() && self.columns[index].name.parse::<usize>().is_ok();
        let is_current = !self.options.is_first_edition && self.form.is_table();
        is_current && self.columns.len() > 2 && self.evidence[index].counts_rows(self.rows) && !is_last_unnamed
    }

    /// Whether a labelling tool has added it, to say who labelled the row and when.
    fn is_about_annotation(&self, index: usize) -> bool {
        let is_export = ANNOTATION_NAMES[..2].iter().all(|name| self.finder.has(name));
        is_export && !self.options.is_before_third_edition && self.is_named(index, &ANNOTATION_NAMES)
    }

    /// Whether it numbers or identifies the rows, and so says nothing that holds for others.
    pub(super) fn is_index(&self, index: usize) -> bool {
        let (name, seen) = (&self.columns[index].name, &self.evidence[index]);
        if self.options.is_first_edition || !self.form.is_table() {
            return self.is_named(index, &ROW_NUMBER_NAMES) || self.is_array_of_ids(index);
        }
        let is_counter = name == "#" || COUNTER_WORDS.contains(&self.last_word(index).to_lowercase().as_str());
        self.is_named(index, &ROW_NUMBER_NAMES)
            || self.is_named(index, &INDEX_NAMES)
            || plain(name).starts_with("unnamed:0")
            || self.table.index().row_labels.contains(name)
            || self.has_id_name(index)
            || self.is_about_annotation(index)
            || (self.columns.len() > 2 && is_counter && seen.is_run(self.rows))
    }

    /// Whether it is an array with a whole number for each sample, named as ids are, and no input of the model.
    fn is_array_of_ids(&self, index: usize) -> bool {
        let Column { name, kind: ColumnKind::Array { dtype, shape } } = &self.columns[index] else { return false };
        let is_named = self.is_named(index, &ROW_NUMBER_NAMES) || self.is_named(index, &INDEX_NAMES);
        !self.options.is_before_third_edition
            && shape.iter().all(|&side| side == 1)
            && !self.options.model_inputs.contains(name)
            && (is_named || (!dtype.is_float() && self.last_word(index).eq_ignore_ascii_case("id")))
    }

    /// Whether it holds images that a program has decoded.
    fn holds_decoded_images(&self, index: usize) -> bool {
        self.table.index().image_columns.contains(&self.columns[index].name)
    }

    /// What a column gives a row of features, or why it gives nothing.
    fn feature(&self, index: usize) -> Result<FeatureKind, &'static str> {
        let seen = &self.evidence[index];
        match seen.kind() {
            _ if seen.holds_dates() => seen
                .date_order()
                .map(FeatureKind::Date)
                .ok_or("dates whose day and month cannot be told apart; write them as 2024-01-31"),
            ColumnKind::Empty => Err("empty"),
            ColumnKind::Other => Err("neither numbers nor names"),
            ColumnKind::Text if seen.is_prose() => Err("free text"),
            ColumnKind::Text if seen.is_unique() || seen.names_images() => Err("a different text in nearly every row"),
            _ if seen.holds_categories() => Ok(FeatureKind::Category),
            _ => Ok(FeatureKind::Number),
        }
    }

    /// The kind of each column of the input, if the columns are to be encoded.
    pub(super) fn features(&self, indices: &[usize], input: &Input) -> Vec<FeatureKind> {
        let is_plain = matches!(input, Input::Features { width, .. } if *width == indices.len());
        let kind = |&index: &usize| match (self.feature(index), &self.evidence[index]) {
            (Ok(kind), _) => kind,
            (_, seen) if seen.holds_categories() && !seen.holds_dates() => FeatureKind::Category,
            _ => FeatureKind::Number,
        };
        indices.iter().filter(|_| is_plain && self.encodes()).map(kind).collect()
    }

    /// Says what training would: a column whose cells are mostly bad is refused, and one with a few is named.
    pub(super) fn check_cells(&self, indices: &[usize], features: &[FeatureKind]) -> Result<()> {
        for (&index, kind) in indices.iter().zip(features) {
            let seen = &self.evidence[index];
            let faults = if *kind == FeatureKind::Number { &seen.no_numbers } else { &seen.unreadable };
            let Some((origin, cause)) = &faults.first else { continue };
            let error = origin.clone().error(format_args!("`{}`: {cause}", self.columns[index].name));
            if 2 * faults.count > seen.filled {
                return Err(error);
            }
            tracing::warn!("{error}");
        }
        Ok(())
    }

    fn encodes(&self) -> bool {
        self.options.consumer != Consumer::Numbers && self.form.is_table()
    }

    pub(super) fn reason_to_leave_out(&self, index: usize, input: &Input, is_given: bool) -> &'static str {
        match input {
            _ if Some(index) == self.group => LeftOut::GROUPS,
            _ if is_given => "not among the chosen columns",
            _ if index < self.table.partitions() => "a partition",
            _ if self.is_about_annotation(index) => "about the annotation",
            _ if self.is_index(index) => "an index or an id",
            Input::Text { .. } | Input::Texts { .. } if self.evidence[index].holds_codes() => "an index or an id",
            Input::Text { .. } if self.is_free_text(index) && !self.evidence[index].holds_dates() => {
                "a second text; the input is one text"
            }
            Input::Text { .. } => "the input is a text",
            Input::Texts { .. } => "the input is other texts",
            Input::Images { .. } => "the input is an image",
            _ if self.may_be_index(index) => "it numbers the rows, and the model is not known to have a place for it",
            _ => self.feature(index).err().unwrap_or("the model's input is for the columns of numbers alone"),
        }
    }

    /// Refuses to choose one text of a pair for a model.
    pub(super) fn check_lone_text(&self, input: &Input, unused: &[usize]) -> Result<()> {
        let is_for_model =
            self.options.labelled && self.options.consumer != Consumer::Unknown && !self.options.is_first_edition;
        let is_half =
            |index: &&usize| self.columns[**index].kind == ColumnKind::Text && self.is_named(**index, &PAIR_NAMES);
        match (input, unused.iter().find(is_half)) {
            (Input::Text { column }, Some(&other)) if is_for_model => {
                let other = &self.columns[other].name;
                let cause = format_args!("`{column}` and `{other}` are a pair of texts; name one or both with --text");
                Err(Error::input(self.table.name(), cause))
            }
            _ => Ok(()),
        }
    }

    /// The model's width settles whether a column that may be an index is one.
    pub(super) fn default_inputs(&self, targets: &[usize]) -> Vec<usize> {
        let [without, with] = [false, true].map(|with_counters| self.inputs_among(targets, with_counters));
        let fits = |inputs: &[usize]| self.options.row_width == Some(inputs.len());
        if let Some(text) = (!without.is_empty()).then(|| self.text_in_place_of(&without, targets)).flatten() {
            return vec![text];
        } else if without.is_empty() || (fits(&with) && !fits(&without)) {
            for index in with.iter().filter(|&&index| self.may_be_index(index)) {
                let (file, name) = (self.table.name(), &self.columns[*index].name);
                tracing::warn!("{file}: `{name}` is an input, though it numbers the rows; --columns chooses");
            }
            return with;
        }
        without
    }

    fn inputs_among(&self, targets: &[usize], with_counters: bool) -> Vec<usize> {
        let others = self.others(targets);
        let free = || others.iter().copied();
        let is_text = |index: &usize| self.columns[*index].kind == ColumnKind::Text;
        if matches!(self.form, Form::Npz | Form::Npy | Form::Idx) {
            if let Some(only) = free().find(|&index| self.holds_decoded_images(index)) {
                return vec![only];
            }
            let has_others = free().any(|index| !self.is_array_of_ids(index));
            let kept = free().filter(|&index| !(has_others && self.is_array_of_ids(index)));
            let (texts, arrays): (_, Vec<_>) = kept.partition(is_text);
            return if arrays.is_empty() { texts } else { arrays };
        }
        let is_index = |index: usize| self.is_index(index) || (!with_counters && self.may_be_index(index));
        let candidates = Vec::from_iter(free().filter(|&index| index >= self.table.partitions() && !is_index(index)));
        let those =
            |test: &dyn Fn(usize) -> bool| Vec::from_iter(candidates.iter().copied().filter(|&index| test(index)));
        let numbers = those(&|index| matches!(self.columns[index].kind, ColumnKind::Number | ColumnKind::Array { .. }));
        let has_arrays = numbers.iter().any(|&index| self.columns[index].kind != ColumnKind::Number);
        let features = those(&|index| self.encodes() && !has_arrays && self.feature(index).is_ok());
        let takes_row = self.options.consumer == Consumer::Row && !features.is_empty();
        let image = free().find(|&index| self.columns[index].kind == ColumnKind::Image);
        if let Some(only) = image.or(free().find(|&index| !takes_row && self.is_named_text(index))) {
            return vec![only];
        }
        let prose = those(&|index| !self.options.is_first_edition && self.evidence[index].is_prose());
        let texts = those(&|index| is_text(&index));
        match self.options.consumer {
            _ if numbers.is_empty() && !takes_row && !prose.is_empty() => prose,
            Consumer::Row if self.options.row_width == Some(numbers.len()) && numbers.len() != features.len() => {
                numbers
            }
            _ if takes_row || features.len() > 1 || (!features.is_empty() && !numbers.is_empty()) => features,
            _ if numbers.is_empty() => texts,
            _ => numbers,
        }
    }

    /// Whether these are arrays of one number each, which a model of a table has asked for as its columns.
    fn are_named_cells(&self, chosen: &[Column]) -> bool {
        let is_cell = |Column { name, kind }: &Column| {
            matches!(kind, ColumnKind::Array { shape, .. } if shape.is_empty())
                && !self.options.model_inputs.contains(name)
        };
        let is_asked = self.options.consumer == Consumer::Row && self.options.columns.len() > 1;
        is_asked && !self.options.is_before_third_edition && chosen.iter().all(is_cell)
    }

    pub(super) fn input(&self, indices: &[usize]) -> Result<Input> {
        let chosen: Vec<Column> = indices.iter().map(|&index| self.columns[index].clone()).collect();
        let fail = |cause: String| Err(Error::input(self.table.name(), cause));
        let is_array = |column: &Column| matches!(column.kind, ColumnKind::Array { .. });
        let are_features = self.encodes()
            && self.options.text.is_none()
            && match self.options.consumer {
                Consumer::Row if !self.options.columns.is_empty() => true,
                consumer => {
                    (indices.len() > 1 || consumer != Consumer::Unknown)
                        && indices.iter().all(|&index| self.feature(index).is_ok())
                }
            };
        if let [Column { name, kind }] = &chosen[..] {
            let size = self.evidence[indices[0]].image_size;
            let is_raw_image = matches!(kind, ColumnKind::Array { dtype: DType::U8, .. }) && size.is_some();
            if *kind == ColumnKind::Image
                || (self.form == Form::Idx && is_raw_image)
                || self.holds_decoded_images(indices[0])
            {
                return Ok(Input::Images { column: name.clone(), size });
            } else if (*kind == ColumnKind::Text && !are_features)
                || (self.options.text.is_some() && self.form.has_names())
            {
                return Ok(Input::Text { column: name.clone() });
            }
        }
        if chosen.is_empty() && self.finder.has("annotations") && self.finder.has("data") {
            return fail("of Label Studio's full JSON only boxes and masks are read; export JSON-MIN or CSV".into());
        } else if chosen.is_empty() {
            return fail(format!("no column is left for the input, of {}", some_of(self.table.columns())));
        } else if chosen.iter().all(is_array) && !self.are_named_cells(&chosen) {
            return Ok(Input::Arrays { arrays: chosen });
        } else if !are_features && chosen.iter().all(|column| column.kind == ColumnKind::Text) {
            let names = some_of(chosen.iter().map(|column| &column.name));
            return fail(format!(
                "several columns hold text ({names}); name one with --text, or a pair with --text A,B"
            ));
        }
        let width = |column: &Column| match &column.kind {
            ColumnKind::Array { shape, .. } => shape.iter().product(),
            _ => 1,
        };
        let width = chosen.iter().map(width).sum();
        Ok(Input::Features { columns: chosen.into_iter().map(|column| column.name).collect(), width })
    }
}
