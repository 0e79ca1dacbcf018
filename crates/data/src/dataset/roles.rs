//! Decides which columns are the input and which the target.

use onnxfit_tensor::DType;

use super::describe::some_of;
use super::fields::raw_image;
use super::{Column, ColumnKind, Form, Input, OpenOptions};
use crate::format::{Table, Value, parse_number};
use crate::images::{is_image, is_image_name};
use crate::{Error, Image, Result, TARGET};

const SAMPLE_ROWS: usize = 200;
const TARGET_NAMES: [&str; 9] = ["target", "label", "labels", "class", "cls", "y", "category", "intent", "outcome"];
const TEXT_NAMES: [&str; 6] = ["text", "sentence", "review", "content", "message", "txt"];
const ROW_NUMBER_NAMES: [&str; 6] = ["", "id", "idx", "index", "unnamed:0", "indexlevel0"];

/// A name without its letter case, spaces and underscores.
fn plain(name: &str) -> String {
    name.chars().filter(|&c| !c.is_whitespace() && c != '_').flat_map(char::to_lowercase).collect()
}

/// Finds columns by name: exactly, or else whatever the letter case and spaces.
pub(super) struct Finder<'a> {
    table: &'a dyn Table,
    by_plain_name: std::collections::HashMap<String, Vec<usize>>,
}

impl<'a> Finder<'a> {
    pub fn new(table: &'a dyn Table) -> Self {
        let mut by_plain_name = std::collections::HashMap::<_, Vec<_>>::new();
        for (index, name) in table.columns().iter().enumerate() {
            by_plain_name.entry(plain(name)).or_default().push(index);
        }
        Self { table, by_plain_name }
    }

    pub fn has(&self, name: &str) -> bool {
        self.by_plain_name.contains_key(&plain(name))
    }

    pub fn find(&self, name: &str) -> Result<usize> {
        let columns = self.table.columns();
        let alike = self.by_plain_name.get(&plain(name)).map(Vec::as_slice).unwrap_or_default();
        let exact: Vec<usize> = alike.iter().copied().filter(|&index| columns[index] == name).collect();
        let cause = match (&exact[..], alike) {
            (&[index], _) | (_, &[index]) => return Ok(index),
            (_, []) => {
                format!("it has no `{name}`; it has {}", some_of(columns.iter().map(|name| format!("`{name}`"))))
            }
            _ => format!("{} columns are named `{name}`; rename all but one", alike.len()),
        };
        Err(Error::input(self.table.name(), cause))
    }
}

/// What the first rows of a column were seen to hold.
#[derive(Default)]
struct Evidence {
    numbers: usize,
    texts: usize,
    /// How many of the texts are named as image files are.
    image_names: usize,
    unusable: usize,
    other: Option<ColumnKind>,
    image_size: Option<[usize; 3]>,
}

impl Evidence {
    fn add(&mut self, value: &Value<'_>, form: Form) {
        match value {
            _ if value.seems_missing() => {}
            Value::Text(text) if parse_number(text).is_none() && !looks_numeric(text) => {
                self.texts += 1;
                self.image_names += usize::from(text.contains('.') && is_image_name(text));
            }
            Value::Text(_) | Value::Float(_) => self.numbers += 1,
            Value::Bad(_) if form == Form::Csv => self.numbers += 1,
            Value::Bad(_) => self.unusable += 1,
            Value::Bytes(bytes) if !is_image(bytes) => self.unusable += 1,
            _ if self.other.is_some() => {}
            Value::Array(ty, _) => {
                self.other = Some(ColumnKind::Array { dtype: ty.dtype, shape: ty.shape.clone() });
                self.image_size = raw_image(value).map(|view| [view.height, view.width, view.channels]);
            }
            _ => {
                let image = value.file().ok().and_then(|file| Image::decode(&file, "").ok());
                self.image_size = image.map(|image| [image.height(), image.width(), image.channels()]);
                self.other = Some(ColumnKind::Image);
            }
        }
    }

    fn kind(&self) -> ColumnKind {
        self.other.clone().unwrap_or(match (self.numbers, self.texts) {
            (0, 0) if self.unusable > 0 => ColumnKind::Other,
            (0, 0) => ColumnKind::Empty,
            (numbers, texts) if numbers >= texts => ColumnKind::Number,
            _ => ColumnKind::Text,
        })
    }
}

/// Whether text is a dressed-up number, such as `$1,200` or `15%`. Its column must be refused, not left out as text.
fn looks_numeric(text: &str) -> bool {
    let bare: String = text.chars().filter(|&c| !c.is_whitespace() && !",.'$€£¥%()".contains(c)).collect();
    // Dots that do not set off thousands are a date's, as in `02.01.2024`.
    let is_date = matches!(text.split('.').collect::<Vec<_>>()[..], [_, month, _] if month.len() < 3);
    !is_date && parse_number(&bare).is_some()
}

fn survey(table: &dyn Table, form: Form) -> Result<Vec<Evidence>> {
    let all: Vec<usize> = (0..table.columns().len()).collect();
    let mut evidence: Vec<_> = all.iter().map(|_| Evidence::default()).collect();
    let (mut rows, mut bytes) = (0, 0);
    for (index, span) in table.blocks().iter().enumerate() {
        let block = table.read(index, &all)?;
        for values in (0..span.rows.min(SAMPLE_ROWS - rows)).filter_map(|row| block.row(row).ok()) {
            evidence.iter_mut().zip(&values).for_each(|(evidence, value)| evidence.add(value, form));
        }
        (rows, bytes) = (rows + span.rows, bytes + block.bytes());
        if rows >= SAMPLE_ROWS || bytes > 4 << 20 {
            break;
        }
    }
    Ok(evidence)
}

/// The column that names image files, if those are the table's input. Beside numbers or a column that is named like
/// text, the options must say so. In a given folder, the names need no extension.
pub(super) fn image_names(table: &dyn Table, form: Form, options: &OpenOptions) -> Result<Option<String>> {
    if !matches!(form, Form::Csv | Form::JsonLines | Form::Parquet)
        || options.text.is_some()
        || options.columns.len() > 1
    {
        return Ok(None);
    }
    let evidence = survey(table, form)?;
    if evidence.iter().any(|seen| seen.kind() == ColumnKind::Image) {
        return Ok(None);
    }
    let is_one_of = |name: &str, names: &[&str]| names.iter().any(|other| plain(other) == plain(name));
    let has_extension = |seen: &Evidence| 2 * seen.image_names > seen.texts;
    let mut free = Vec::from_iter(table.columns().iter().zip(&evidence).skip(table.partitions()));
    let targets = options.target.as_ref().map_or(TARGET_NAMES.into(), |given| Vec::from_iter(given.split(',')));
    if let [given] = &options.columns[..] {
        free.retain(|(name, _)| is_one_of(name, &[given]));
    } else if free.iter().any(|(name, _)| is_one_of(name, &targets)) {
        free.retain(|(name, _)| !is_one_of(name, &targets));
    } else if let Some(last) = free.iter().rposition(|(_, seen)| !has_extension(seen)).filter(|_| options.labelled) {
        free.remove(last);
    }
    free.retain(|(name, seen)| !name.is_empty() && seen.kind() != ColumnKind::Empty);
    let is_rival = |(name, seen): &(&String, &Evidence)| match seen.kind() {
        ColumnKind::Text => is_one_of(name, &TEXT_NAMES) && !has_extension(seen),
        _ => !is_one_of(name, &ROW_NUMBER_NAMES),
    };
    match (free.iter().find(|(_, seen)| has_extension(seen)), &free[..]) {
        (Some((name, _)), _) if options.images.is_some() || !free.iter().any(is_rival) => Ok(Some((*name).clone())),
        _ if options.images.is_none() => Ok(None),
        (_, [(only, _)]) => Ok(Some((*only).clone())),
        _ => Err(Error::input(table.name(), "no column plainly names the images; choose one with --columns")),
    }
}

pub(super) struct Roles {
    pub columns: Vec<Column>,
    pub input: Input,
    pub targets: Vec<Column>,
}

pub(super) fn assign(table: &dyn Table, form: Form, options: &OpenOptions) -> Result<Roles> {
    let evidence = survey(table, form)?;
    let named = table.columns().iter().zip(&evidence);
    let columns = named.map(|(name, evidence)| Column { name: name.clone(), kind: evidence.kind() }).collect();
    let chooser = Chooser { table, form, options, finder: Finder::new(table), columns, evidence };
    let given = chooser.given_inputs()?;
    let targets = chooser.targets(&given)?;
    let input = chooser.input(if given.is_empty() { chooser.default_inputs(&targets) } else { given })?;
    let targets = targets.iter().filter(|_| options.labelled).map(|&index| chooser.columns[index].clone()).collect();
    Ok(Roles { columns: chooser.columns, input, targets })
}

struct Chooser<'a> {
    table: &'a dyn Table,
    form: Form,
    options: &'a OpenOptions,
    finder: Finder<'a>,
    columns: Vec<Column>,
    evidence: Vec<Evidence>,
}

impl Chooser<'_> {
    fn given_inputs(&self) -> Result<Vec<usize>> {
        let names = self.options.text.as_ref().map_or(&self.options.columns[..], std::slice::from_ref);
        names.iter().filter(|_| self.form.has_names()).map(|name| self.finder.find(name)).collect()
    }

    fn targets(&self, inputs: &[usize]) -> Result<Vec<usize>> {
        let Some(given) = self.options.target.as_deref().filter(|_| self.form.has_names()) else {
            return Ok(self.default_target(inputs).into_iter().collect());
        };
        let names: Vec<&str> = if self.finder.has(given) { vec![given] } else { given.split(',').collect() };
        let present = names.iter().filter(|name| self.options.labelled || self.finder.has(name));
        let targets: Vec<usize> = present.map(|name| self.finder.find(name)).collect::<Result<_>>()?;
        match targets.iter().find(|target| inputs.contains(target)) {
            Some(&both) => {
                Err(Error::Options(format!("`{}` is both an input and the target", self.columns[both].name)))
            }
            None => Ok(targets),
        }
    }

    fn default_target(&self, inputs: &[usize]) -> Option<usize> {
        let named = |name: &str| self.finder.find(name).ok().filter(|index| !inputs.contains(index));
        if self.form == Form::Npz {
            // Any other name may be one of the model's inputs.
            return named(TARGET);
        }
        let is_table = self.form.has_names() && self.columns.len() > 1 && self.options.labelled;
        TARGET_NAMES.iter().find_map(|name| named(name)).or_else(|| {
            let is_free = |index: &usize| {
                !matches!(self.columns[*index].kind, ColumnKind::Empty | ColumnKind::Other | ColumnKind::Image)
                    && !inputs.contains(index)
            };
            let last = (0..self.columns.len()).rfind(is_free).filter(|_| is_table)?;
            tracing::info!("the target is the last column, `{}`; --target names another", self.columns[last].name);
            Some(last)
        })
    }

    fn default_inputs(&self, targets: &[usize]) -> Vec<usize> {
        let free = || (0..self.columns.len()).filter(|index| !targets.contains(index));
        if matches!(self.form, Form::Npz | Form::Idx) {
            let (texts, arrays): (_, Vec<_>) = free().partition(|&index| self.columns[index].kind == ColumnKind::Text);
            return if arrays.is_empty() { texts } else { arrays };
        }
        let is_named = |index: usize, names: &[&str]| names.contains(&plain(&self.columns[index].name).as_str());
        let of_kind = |kind: ColumnKind| free().filter(move |&index| self.columns[index].kind == kind);
        let named_text = of_kind(ColumnKind::Text).find(|&index| is_named(index, &TEXT_NAMES));
        if let Some(only) = of_kind(ColumnKind::Image).next().or(named_text) {
            return vec![only];
        }
        let (numeric, unused): (Vec<usize>, Vec<usize>) = free()
            .filter(|&index| index >= self.table.partitions() && !is_named(index, &ROW_NUMBER_NAMES))
            .filter(|&index| !matches!(self.columns[index].kind, ColumnKind::Other | ColumnKind::Empty))
            .partition(|&index| self.columns[index].kind != ColumnKind::Text);
        if numeric.is_empty() {
            return unused;
        }
        let left_out = free().filter(|index| numeric.binary_search(index).is_err());
        let left_out = some_of(left_out.map(|index| &self.columns[index].name).filter(|name| !name.is_empty()));
        if !left_out.is_empty() {
            tracing::warn!(
                "{}: left out, as row numbers, partitions or not numbers: {left_out}; --columns chooses",
                self.table.name()
            );
        }
        numeric
    }

    fn input(&self, indices: Vec<usize>) -> Result<Input> {
        let chosen: Vec<Column> = indices.iter().map(|&index| self.columns[index].clone()).collect();
        let fail = |cause: String| Err(Error::input(self.table.name(), cause));
        let is_array = |column: &Column| matches!(column.kind, ColumnKind::Array { .. });
        if let [Column { name, kind }] = &chosen[..] {
            let size = self.evidence[indices[0]].image_size;
            let is_raw_image = matches!(kind, ColumnKind::Array { dtype: DType::U8, .. }) && size.is_some();
            if *kind == ColumnKind::Image || (self.form == Form::Idx && is_raw_image) {
                return Ok(Input::Images { column: name.clone(), size });
            } else if *kind == ColumnKind::Text || (self.options.text.is_some() && self.form.has_names()) {
                return Ok(Input::Text { column: name.clone() });
            }
        }
        if chosen.is_empty() {
            return fail(format!("no column is left for the input, of {}", some_of(self.table.columns())));
        } else if chosen.iter().all(is_array) {
            return Ok(Input::Arrays { arrays: chosen });
        } else if chosen.iter().all(|column| column.kind == ColumnKind::Text) {
            let names = some_of(chosen.iter().map(|column| &column.name));
            return fail(format!("several columns hold text ({names}); choose one with --text"));
        }
        let width = |column: &Column| match &column.kind {
            ColumnKind::Array { shape, .. } => shape.iter().product(),
            _ => 1,
        };
        let width = chosen.iter().map(width).sum();
        Ok(Input::Features { columns: chosen.into_iter().map(|column| column.name).collect(), width })
    }
}
