//! Some of a data set's samples: one of its own splits, or one side of a split that is made here.

use std::sync::Arc;

use super::describe::some_of;
use super::features::FeatureKind;
use super::objects::{ObjectEncoder, Scene, Scenes};
use super::pairs::Survey;
use super::roles::Finder;
use super::summary::{name_of, shape_of};
use super::target::{TargetEncoder, Targets, cell_error};
use super::yes_no::YesNo;
use super::{Column, Encoding, Input, PartReader, Target, ordered_map};
use crate::format::own::OwnTable;
use crate::format::{Block, Table, Value};
use crate::images::Rules;
use crate::{Error, Fingerprint, Origin, Result, Rng};

type TargetVisitor<'a> = dyn FnMut(&dyn Block, usize, Result<&[Value<'_>]>) -> Result<()> + 'a;

/// A sample, as [`Part::map_rows`] shows it.
pub(super) struct Row<'a, 'block> {
    /// `None` if it cannot be read.
    pub cells: Option<&'a [Value<'block>]>,
    place: Option<(&'block dyn Block, usize)>,
}

impl Row<'_, '_> {
    pub fn origin(&self) -> Origin {
        self.place.map_or_else(|| Origin::file(""), |(block, row)| block.origin(row))
    }
}

/// A file, and where the input's and the target's columns lie in it.
pub(super) struct Bound {
    pub table: Box<dyn Table>,
    /// The input's columns, then the target's.
    pub wanted: Vec<usize>,
}

/// Which columns play which role. All parts of a data set share it.
pub(super) struct Schema {
    pub name: String,
    pub input: Input,
    pub input_names: Vec<String>,
    pub targets: Vec<Column>,
    /// What each column of the input holds, if they are to be encoded.
    pub features: Vec<FeatureKind>,
    pub all_names: Vec<String>,
    /// Whether numbers must be parsed from text.
    pub is_text: bool,
    pub image_rules: Rules,
}

impl Schema {
    pub fn bind(&self, table: Box<dyn Table>) -> Result<Bound> {
        let finder = Finder::new(&*table);
        let names = self.input_names.iter().chain(self.targets.iter().map(|column| &column.name));
        Ok(Bound { wanted: names.map(|name| finder.find(name)).collect::<Result<_>>()?, table })
    }

    pub fn target_name(&self) -> String {
        name_of(&self.targets)
    }

    fn target_encoder(&self, target: &Target) -> Result<Option<TargetEncoder>> {
        if matches!(target, Target::None | Target::Objects(_)) {
            return Ok(None);
        } else if !self.targets.is_empty() {
            return Ok(Some(TargetEncoder::new(target.clone(), shape_of(&self.targets))));
        }
        let advice = match self.input {
            Input::Images { .. } => "images need labels, such as a folder for each class".into(),
            _ => format!("call it `target`, or name it with --target; there are {}", some_of(&self.all_names)),
        };
        Err(Error::input(&self.name, format_args!("it has no target: {advice}")))
    }
}

/// One of every ten samples in a row, chosen by a seed. Sorted data thus gives each class its share.
#[derive(Clone, Copy)]
struct Tenth {
    seed: u64,
    samples: u64,
    /// Whether this is the tenth itself, or the rest.
    is_held: bool,
}

impl Tenth {
    fn keeps(&self, sample: u64) -> bool {
        let held = Rng::keyed(&[self.seed, sample / 10]).below(self.samples.min(10) as usize);
        (sample % 10 == held as u64) == self.is_held
    }
}

/// A block of a file, as a chunk of a part.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    file: usize,
    block: usize,
    /// The number of its first row within the split.
    first: u64,
    /// The number of its rows that are in the part.
    pub kept: usize,
}

/// Some of a data set's samples, in the files' order. Clones are cheap.
#[derive(Clone)]
pub struct Part {
    pub(super) schema: Arc<Schema>,
    files: Arc<[Bound]>,
    pub(super) pieces: Arc<[Piece]>,
    tenths: Vec<Tenth>,
    /// Whether each sample of the whole split is kept, if they were chosen one by one.
    chosen: Option<Arc<[bool]>>,
    /// Whether its images may be files of their own.
    pub(super) lists_files: bool,
    /// The annotations of the whole split, with a scene for each row.
    pub(super) scenes: Option<Arc<Scenes>>,
    /// What the pairs of the whole split hold.
    pub(super) survey: Option<Arc<Survey>>,
    /// Its one table, if that is a user's own reader.
    pub(super) own: Option<Arc<OwnTable>>,
    /// Whether it was held out, so that such a reader is to give its samples with no augmentation.
    pub(super) is_held_out: bool,
    /// How its columns of yes and no are read, unless they hold plain 0 and 1.
    pub(super) yes_no: Option<YesNo>,
    pub(super) fingerprint: Fingerprint,
}

impl Part {
    pub(super) fn new(schema: Arc<Schema>, files: Vec<Bound>, fingerprint: Fingerprint) -> Self {
        let (mut pieces, mut first) = (Vec::new(), 0);
        for (file, bound) in files.iter().enumerate() {
            for (block, span) in bound.table.blocks().iter().enumerate() {
                pieces.push(Piece { file, block, first, kept: span.rows });
                first += span.rows as u64;
            }
        }
        Self {
            schema,
            files: files.into(),
            pieces: pieces.into(),
            tenths: Vec::new(),
            chosen: None,
            lists_files: false,
            scenes: None,
            survey: None,
            own: None,
            is_held_out: false,
            yes_no: None,
            fingerprint,
        }
    }

    /// The number of samples.
    pub fn len(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.kept as u64).sum()
    }

    /// Whether there are no samples.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Nine tenths to train on, and a tenth to validate on. No sample is in both. `None` for a single sample.
    pub fn hold_out(&self, seed: u64) -> Option<(Self, Self)> {
        let side = |is_held| {
            let mut part = self.clone();
            part.tenths.push(Tenth { seed, samples: self.len(), is_held });
            part.count_rows();
            part.fingerprint = part.fingerprint.with("the seed of the held-out tenth", seed);
            (!part.is_empty()).then_some(part)
        };
        side(false).zip(side(true))
    }

    /// Whether each sample is in the tenth that [`Self::hold_out`] gives.
    pub(super) fn in_tenth(&self, seed: u64) -> Vec<bool> {
        let tenth = Tenth { seed, samples: self.len(), is_held: true };
        self.numbers().map(|number| tenth.keeps(number as u64)).collect()
    }

    /// The samples for which `are_kept` is true.
    pub(super) fn those(&self, are_kept: impl Iterator<Item = bool>) -> Self {
        let mut chosen =
            vec![false; self.files.iter().flat_map(|file| file.table.blocks()).map(|span| span.rows).sum()];
        self.numbers().zip(are_kept).for_each(|(number, is_kept)| chosen[number] = is_kept);
        let mut part = Self { chosen: Some(chosen.into()), ..self.clone() };
        part.count_rows();
        part
    }

    fn count_rows(&mut self) {
        let pieces = self.pieces.iter().map(|piece| Piece { kept: self.rows(piece).count(), ..*piece });
        self.pieces = pieces.filter(|piece| piece.kept > 0).collect();
    }

    /// A [`ChunkReader`](crate::ChunkReader) of these samples.
    pub fn reader(&self, encoding: &Encoding) -> Result<PartReader> {
        PartReader::new(self.clone(), encoding)
    }

    /// Reads every target, so that an unknown or missing label is found before training starts.
    #[doc(hidden)]
    pub fn check_targets(&self, target: &Target) -> Result<()> {
        if let Target::Objects(objects) = target {
            return ObjectEncoder::check(self.scenes()?, self.numbers(), objects);
        }
        let Some(encoder) = self.target_encoder(target)? else { return Ok(()) };
        self.for_each_target(&mut |block, row, cells| {
            let pushed = encoder.push(cells?, &mut Targets::default());
            pushed.map_err(|cause| cell_error(block.origin(row), &self.schema.target_name(), &cause))
        })
    }

    /// The objects as the COCO evaluator takes them, in the images' own pixels and with the files' own ids.
    ///
    /// An image's position is its [`Placement::index`](crate::Placement::index), and a category's is its place in
    /// `classes`. A `difficult` object is marked as a crowd. An image that is known to be a bad sample has no objects.
    pub fn truth(&self, classes: &[String]) -> Result<onnxfit_coco::Dataset> {
        self.scenes()?.truth(self.numbers(), classes, &self.schema.name)
    }

    /// What was found in the pairs of image files that it is taken from, if it is.
    #[doc(hidden)]
    pub fn survey(&self) -> Option<&Survey> {
        self.survey.as_deref()
    }

    pub(super) fn scenes(&self) -> Result<&Scenes> {
        let cause = "it has no boxes or masks; expected COCO, VOC or YOLO annotations";
        self.scenes.as_deref().ok_or_else(|| Error::input(&self.schema.name, cause))
    }

    /// The scene of a row of a piece's block.
    pub(super) fn scene(&self, piece: usize, row: usize) -> Option<&Scene> {
        Some(&self.scenes.as_ref()?.scenes[self.pieces[piece].first as usize + row])
    }

    pub(super) fn target_encoder(&self, target: &Target) -> Result<Option<TargetEncoder>> {
        if self.scenes.is_some() && !matches!(target, Target::None | Target::Objects(_)) {
            return Err(Error::input(&self.schema.name, "it holds boxes, so the task is `detect` or `segment`"));
        }
        Ok(self
            .schema
            .target_encoder(target)?
            .map(|encoder| encoder.declaring(self.declared_classes()).coded(self.yes_no)))
    }

    /// The names that the first file declares for the target's numbers, if any.
    pub(super) fn declared_classes(&self) -> Vec<String> {
        let declared = self.files.first().and_then(|file| file.table.index().classes.get(&self.schema.target_name()));
        let label = |name: &String| Value::Text(name.into()).label().map(String::from).unwrap_or_default();
        declared.iter().flat_map(|names| names.iter()).map(label).collect()
    }

    /// Each sample's number within the split.
    pub(super) fn numbers(&self) -> impl Iterator<Item = usize> {
        self.pieces.iter().flat_map(|piece| self.rows(piece).map(move |row| piece.first as usize + row))
    }

    /// Visits each row of each block, with its target's cells.
    pub(super) fn for_each_target(&self, visit: &mut TargetVisitor<'_>) -> Result<()> {
        const PIECES_AT_ONCE: usize = 16;
        let read = |piece: &Piece| {
            let Bound { table, wanted } = &self.files[piece.file];
            Ok((*piece, table.read(piece.block, &wanted[self.schema.input_names.len()..])?))
        };
        let visit_all = |blocks: Vec<(Piece, Box<dyn Block>)>| {
            let mut cells = Vec::new();
            for (piece, block) in &blocks {
                for row in self.rows(piece) {
                    cells.clear();
                    visit(&**block, row, block.push_row(row, &mut cells).map(|()| &cells[..]))?;
                }
            }
            Ok(())
        };
        let runs = Vec::from_iter(self.pieces.chunks(PIECES_AT_ONCE));
        ordered_map::in_order(&runs, || (), |(), run| run.iter().map(read).collect(), visit_all)
    }

    pub(super) fn has_column(&self, name: &str) -> bool {
        self.files.iter().any(|file| Finder::new(&*file.table).has(name))
    }

    /// Gives `take` what `work` makes of each sample's cell in a column, or else of its input's cells, in order.
    pub(super) fn map_rows<State, T: Send>(
        &self,
        column: Option<&str>,
        threads: usize,
        state: impl Fn() -> State + Sync,
        work: impl Fn(&mut State, Row<'_, '_>) -> Result<T> + Sync,
        mut take: impl FnMut(T),
    ) -> Result<()> {
        let wanted_of = |Bound { table, wanted }: &Bound| match column {
            Some(name) => Ok(vec![Finder::new(&**table).find(name)?]),
            None => Ok(wanted[..self.schema.input_names.len()].to_vec()),
        };
        let wanted = self.files.iter().map(wanted_of).collect::<Result<Vec<_>>>()?;
        // A block may list hundreds of images, which is too much for one thread.
        let step = if self.lists_files && threads > 1 { 32 } else { usize::MAX };
        let runs = self.pieces.iter().flat_map(|piece| (0..piece.kept).step_by(step).map(move |first| (piece, first)));
        let map = |state: &mut State, &(piece, first): &(&Piece, usize)| {
            let block = match self.files[piece.file].table.read(piece.block, &wanted[piece.file]) {
                Err(error) if error.is_bad_input() => None,
                block => Some(block?),
            };
            let (mut cells, mut results) = (Vec::new(), Vec::new());
            for row in self.rows(piece).skip(first).take(step) {
                cells.clear();
                let place = block.as_deref().map(|block| (block, row));
                let is_read = place.is_some_and(|(block, row)| block.push_row(row, &mut cells).is_ok());
                results.push(work(state, Row { cells: is_read.then_some(&cells[..]), place })?);
            }
            Ok(results)
        };
        let take_all = |results: Vec<T>| {
            results.into_iter().for_each(&mut take);
            Ok(())
        };
        ordered_map::in_order_on(threads, &Vec::from_iter(runs), state, map, take_all)
    }

    /// Where the sample at this position lies: its image's file, or else its row.
    pub(super) fn origin(&self, mut sample: u64) -> Result<Origin> {
        for piece in self.pieces.iter() {
            if let Some(rest) = sample.checked_sub(piece.kept as u64) {
                sample = rest;
                continue;
            }
            let (block, row) = (self.read(piece, false)?, self.rows(piece).nth(sample as usize).unwrap_or_default());
            return Ok(match block.row(row).as_deref() {
                Ok([Value::File(file)]) => Origin::file(file.name()),
                _ => block.origin(row),
            });
        }
        Ok(Origin::file(&self.schema.name))
    }

    pub(super) fn read(&self, piece: &Piece, with_target: bool) -> Result<Box<dyn Block>> {
        let wanted = self.wanted(piece, with_target);
        match &self.own {
            Some(own) => Ok(Box::new(own.undecoded(piece.block, wanted)?)),
            None => self.files[piece.file].table.read(piece.block, wanted),
        }
    }

    /// Where the input's columns lie in a piece's file, and then the target's.
    pub(super) fn wanted(&self, piece: &Piece, with_target: bool) -> &[usize] {
        let wanted = &self.files[piece.file].wanted;
        if with_target { wanted } else { &wanted[..self.schema.input_names.len()] }
    }

    /// The rows of the piece's block that are in this part.
    pub(super) fn rows(&self, piece: &Piece) -> impl Iterator<Item = usize> {
        let (first, rows) = (piece.first, self.files[piece.file].table.blocks()[piece.block].rows);
        let is_chosen = move |row: usize| self.chosen.as_ref().is_none_or(|chosen| chosen[first as usize + row]);
        (0..rows).filter(move |&row| is_chosen(row) && self.tenths.iter().all(|tenth| tenth.keeps(first + row as u64)))
    }

    /// The size of a block in its file, on average.
    pub(super) fn mean_block_bytes(&self) -> u64 {
        let bytes = self.pieces.iter().map(|piece| self.files[piece.file].table.blocks()[piece.block].bytes);
        bytes.sum::<u64>() / self.pieces.len().max(1) as u64
    }
}

impl std::fmt::Debug for Part {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} samples of {}", self.len(), self.schema.name)
    }
}
