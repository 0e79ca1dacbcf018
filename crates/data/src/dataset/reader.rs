//! Decodes the rows of any format into a batch.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::fields::{
    ArraysField, FeaturesField, Field, ImageField, ObjectsField, PixelTarget, PixelsField, PlacementsField,
    SampleContext, TargetField, TextCells, TextEncoder, TextField, Tokens,
};
use super::objects::ObjectEncoder;
use super::target::{TargetEncoder, Targets};
use super::{Features, Input, Part, Target};
use crate::format::own::OwnTable;
use crate::format::{Block, Value};
use crate::loader::cache::DecodedCache;
use crate::loader::lock;
use crate::{
    Chunk, ChunkReader, Error, Fingerprint, ImagePipeline, NamedTensors, Origin, Result, Sample, SampleId, Samples,
};

/// A window holds about this much, in at least `MIN_WINDOW_CHUNKS` chunks.
const WINDOW_BYTES: u64 = 16 << 20;
const MIN_WINDOW_CHUNKS: u64 = 32;

/// How samples become tensors.
#[derive(Clone, Default)]
#[non_exhaustive]
#[must_use]
pub struct Encoding {
    target: Target,
    images: Option<ImagePipeline>,
    text: Option<Arc<dyn TextEncoder>>,
    features: Option<Arc<Features>>,
    class_weights: Vec<f64>,
    placements: bool,
    pixels: Option<PixelTarget>,
    fields: Vec<Arc<dyn Field>>,
}

impl Encoding {
    /// Inputs, and the target in this form.
    pub fn new(target: Target) -> Self {
        Self { target, ..Self::default() }
    }

    /// The pipeline that [`Input::Images`] needs. Other inputs ignore it.
    pub fn images(self, pipeline: impl Into<Option<ImagePipeline>>) -> Self {
        Self { images: pipeline.into(), ..self }
    }

    /// Adds each image's [`Placement`](crate::Placement) to its batch.
    pub fn placements(self) -> Self {
        Self { placements: true, ..self }
    }

    /// Adds a target that has a value for each pixel, and each image's placement.
    #[doc(hidden)]
    pub fn pixels(self, target: PixelTarget) -> Self {
        Self { pixels: Some(target), placements: true, ..self }
    }

    /// The tokenizer that [`Input::Text`] needs. Other inputs ignore it.
    #[doc(hidden)]
    pub fn text(self, encoder: Arc<dyn TextEncoder>) -> Self {
        Self { text: Some(encoder), ..self }
    }

    /// How the cells of [`Input::Features`] are encoded. With none, they must all be numbers.
    #[doc(hidden)]
    pub fn features(self, features: Option<Arc<Features>>) -> Self {
        Self { features, ..self }
    }

    /// Adds a field after the input and the target.
    #[doc(hidden)]
    pub fn field(mut self, field: impl Field) -> Self {
        self.fields.push(Arc::new(field));
        self
    }

    /// The weight that the [`Weighted`](crate::sampler::Weighted) sampler gives a sample of each class, in order.
    pub fn class_weights(self, class_weights: Vec<f64>) -> Self {
        Self { class_weights, ..self }
    }
}

/// The [`ChunkReader`] of a [`Part`].
pub struct PartReader {
    part: Part,
    fields: Vec<Arc<dyn Field>>,
    reads_target: bool,
    keeps_tokens: bool,
    /// For the samplers, which ask for a sample's class and its length before it is decoded.
    target: Option<Arc<TargetEncoder>>,
    text: Option<Arc<dyn TextEncoder>>,
    class_weights: Vec<f64>,
}

/// A chunk of a [`PartReader`].
pub struct Rows {
    block: Box<dyn Block>,
    /// The block's row for each record.
    rows: Vec<u32>,
    /// Of the records that were tokenised for their length, until they are decoded.
    tokens: Mutex<BTreeMap<usize, Vec<Tokens>>>,
}

impl Chunk for Rows {
    fn records(&self) -> usize {
        self.rows.len()
    }

    fn bytes(&self) -> usize {
        self.block.bytes() + size_of_val(self.rows.as_slice())
    }
}

impl Rows {
    pub(super) fn read(part: &Part, chunk: usize, with_target: bool) -> Result<Self> {
        let piece = &part.pieces[chunk];
        let rows = part.rows(piece).map(|row| row as u32).collect();
        Ok(Self { block: part.read(piece, with_target)?, rows, tokens: Mutex::default() })
    }

    pub(super) fn take_tokens(&self, record: usize) -> Option<Vec<Tokens>> {
        lock(&self.tokens).remove(&record)
    }

    fn cells(&self, record: usize) -> Result<Vec<Value<'_>>> {
        self.block.row(self.rows[record] as usize)
    }

    pub(super) fn push_cells<'a>(&'a self, record: usize, cells: &mut Vec<Value<'a>>) -> Result<()> {
        self.block.push_row(self.row(record), cells)
    }

    pub(super) fn row(&self, record: usize) -> usize {
        self.rows[record] as usize
    }

    pub(super) fn origin(&self, record: usize) -> Origin {
        self.block.origin(self.rows[record] as usize)
    }
}

/// Shuffled rows are not in the CPU's cache. Asking for those of a whole batch in tight loops lets the waits overlap.
fn fetch_ahead(samples: &Samples<'_, Rows>) {
    const LINE: usize = 64;
    const LINES: usize = 4;
    let rows = Vec::from_iter(samples.iter().map(|sample| sample.chunk.rows[sample.id.record] as usize));
    let stored = Vec::from_iter(samples.iter().zip(rows).map(|(sample, row)| sample.chunk.block.stored(row)));
    let bytes = stored.iter().flat_map(|bytes| bytes.iter().step_by(LINE).take(LINES).chain(bytes.last()));
    std::hint::black_box(bytes.fold(0, |all, byte| all ^ byte));
}

impl PartReader {
    pub(super) fn new(part: Part, encoding: &Encoding) -> Result<Self> {
        let lacks = |what| Error::input(&part.schema.name, format_args!("it holds {}, and {what}", part.schema.input));
        let target = part.target_encoder(&encoding.target)?.map(Arc::new);
        let (mut fields, mut text) = (Vec::<Arc<dyn Field>>::new(), None);
        let mut target_field = target.clone().map(TargetField);
        let objects = if let Target::Objects(objects) = &encoding.target { Some(objects) } else { None };
        match &part.schema.input {
            Input::Images { .. } => {
                let pipeline = encoding.images.as_ref().ok_or_else(|| lacks("no image pipeline was given"))?;
                pipeline.check()?;
                if objects.is_some() && pipeline.augment.rotate > 0.0 {
                    return Err(Error::Options("boxes and masks cannot follow the augmentation `rotate`".into()));
                }
                let suited = objects.zip(part.scenes().ok()).map(|(objects, scenes)| objects.suited(scenes, pipeline));
                fields.push(Arc::new(ImageField(suited.unwrap_or_else(|| pipeline.clone()), part.schema.image_rules)));
                if let Some(objects) = objects {
                    fields.push(Arc::new(ObjectsField(ObjectEncoder::new(part.scenes()?, objects, pipeline))));
                }
                if let Some(target) = encoding.pixels.clone() {
                    let (size, keeps_files) =
                        ([pipeline.height, pipeline.width], pipeline.augment == crate::Augment::default());
                    fields.push(Arc::new(PixelsField { target, size, keeps_files }));
                }
                if encoding.placements || objects.is_some() {
                    fields.push(Arc::new(PlacementsField::new(&part)));
                }
            }
            _ if objects.is_some() => return Err(lacks("no boxes or masks")),
            Input::Arrays { arrays } => fields.push(Arc::new(ArraysField::new(arrays))),
            Input::Features { width, .. } => {
                let encoding = encoding.features.clone();
                if encoding.as_ref().is_some_and(|own| own.columns.len() != part.schema.input_names.len()) {
                    return Err(lacks("the model was trained on another number of columns"));
                }
                let width = encoding.as_ref().map_or(*width, |encoding| encoding.terms().len());
                fields.push(Arc::new(FeaturesField { width, encoding, target: target_field.take() }))
            }
            Input::Text { .. } | Input::Texts { .. } => {
                let encoder = encoding.text.clone().ok_or_else(|| lacks("no tokenizer was given"))?;
                fields.push(Arc::new(TextField(text.insert(encoder).clone())));
            }
        }
        fields.extend(target_field.map(|field| Arc::new(field) as _));
        fields.extend(encoding.fields.iter().cloned());
        let reads_target = target.is_some()
            || encoding.pixels.is_some()
            || !encoding.fields.is_empty()
            || text.as_ref().is_some_and(|text| text.reads_target());
        Ok(Self {
            fields,
            reads_target,
            keeps_tokens: true,
            target,
            text,
            class_weights: encoding.class_weights.clone(),
            part,
        })
    }

    fn encode(&self, fields: &[Arc<dyn Field>], samples: &Samples<'_, Rows>) -> Result<NamedTensors> {
        let mut collators = fields.iter().map(|field| field.start(samples)).collect::<Result<Vec<_>>>()?;
        if samples.threads > 1 {
            let mut cells = Vec::from_iter(samples.iter().map(|_| Vec::new()));
            let all = samples.iter().zip(&mut cells).enumerate();
            let mut all =
                Vec::from_iter(all.map(|(at, (sample, cells))| SampleContext::new(&self.part, sample, at, cells)));
            collators.iter_mut().try_for_each(|collator| collator.push_all(&mut all, samples.threads))?;
        } else {
            let mut cells = Vec::new();
            for (index, sample) in samples.iter().enumerate() {
                let mut context = SampleContext::new(&self.part, sample, index, &mut cells);
                collators.iter_mut().try_for_each(|collator| collator.push(&mut context))?;
            }
        }
        let mut tensors = Vec::new();
        collators.into_iter().try_for_each(|collator| collator.finish(&mut tensors))?;
        Ok(tensors)
    }

    /// The reader decodes the batch, and the fields then read that as they would a file's rows.
    fn decode_own(&self, own: &OwnTable, samples: &Samples<'_, Rows>) -> Result<NamedTensors> {
        let records = samples.iter().map(|&Sample { chunk: rows, id, key, cache }| {
            let chunk = rows.block.records().expect("a part reads an own table's blocks undecoded");
            let id = chunk.id(rows.row(id.record));
            Sample { chunk, id, key: if self.part.is_held_out { id.plain_key() } else { key }, cache }
        });
        let wanted = self.part.wanted(&self.part.pieces[0], self.reads_target);
        let block = own.batch(&samples.with(records), wanted)?;
        let mut fields = self.fields.clone();
        if let Input::Arrays { .. } = self.part.schema.input {
            // The reader may pad each batch to another length.
            fields[0] = Arc::new(ArraysField::like(&self.part.schema.input_names, &block.row(0)?));
        }
        let rows = Rows { block: Box::new(block), rows: (0..samples.len() as u32).collect(), tokens: Mutex::default() };
        // What the reader gives may be random, so nothing that follows from it is kept.
        let cache = &DecodedCache::new(0, None);
        let decoded = samples.iter().enumerate().map(|(record, sample)| Sample {
            chunk: &rows,
            id: SampleId { record, ..sample.id },
            key: sample.key,
            cache,
        });
        self.encode(&fields, &samples.with(decoded))
    }
}

impl ChunkReader for PartReader {
    type Chunk = Rows;

    fn chunk_count(&self) -> usize {
        self.part.pieces.len()
    }

    fn read_chunk(&self, index: usize) -> Result<Rows> {
        Rows::read(&self.part, index, self.reads_target)
    }

    fn decode(&self, samples: &Samples<'_, Rows>) -> Result<NamedTensors> {
        fetch_ahead(samples);
        match &self.part.own {
            Some(own) => self.decode_own(own, samples),
            None => self.encode(&self.fields, samples),
        }
    }

    fn reset(&self, epoch: u64) -> Result<()> {
        self.part.own.iter().try_for_each(|own| own.reader.reset(epoch))
    }

    fn chunk_len(&self, index: usize) -> Option<usize> {
        Some(self.part.pieces[index].kept)
    }

    fn fingerprint(&self) -> Fingerprint {
        self.part.fingerprint.clone()
    }

    fn shuffle_chunks(&self) -> usize {
        if let Some(own) = &self.part.own {
            return own.reader.shuffle_chunks();
        }
        WINDOW_BYTES
            .checked_div(self.part.mean_block_bytes())
            .map_or(usize::MAX, |chunks| chunks.max(MIN_WINDOW_CHUNKS) as usize)
    }

    fn total_bytes(&self) -> Option<u64> {
        let in_files = || Some(self.part.mean_block_bytes() * self.part.pieces.len() as u64);
        self.part.own.as_ref().map_or_else(in_files, |own| own.reader.total_bytes())
    }

    fn origin(&self, chunk: &Rows, id: SampleId) -> Origin {
        chunk.origin(id.record)
    }

    /// A bad sample weighs 1, so that it is drawn and reported.
    fn weight(&self, chunk: &Rows, record: usize) -> f64 {
        let class = || {
            let (cells, mut targets) = (chunk.cells(record).ok()?, Targets::default());
            self.target.as_ref()?.push(&cells[self.part.schema.input_names.len()..], &mut targets).ok()?;
            targets.class()
        };
        class().and_then(|class| self.class_weights.get(class).copied()).unwrap_or(1.0)
    }

    fn length(&self, chunk: &Rows, record: usize) -> usize {
        let length = || {
            let (encoder, cells) = (self.text.as_ref()?, chunk.cells(record).ok()?);
            let texts = encoder.encode(TextCells { cells: &cells, inputs: self.part.schema.input_names.len() }).ok()?;
            let longest = texts.iter().map(|text| text.ids.len()).max()?;
            if self.keeps_tokens {
                lock(&chunk.tokens).insert(record, texts);
            }
            Some(encoder.bucket(longest))
        };
        length().unwrap_or(0)
    }

    fn economise(&mut self) {
        self.keeps_tokens = false;
    }
}
