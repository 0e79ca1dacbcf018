//! A sample is a list of fields. Each turns some of its cells into tensors, and sees what the earlier ones did.

mod arrays;
mod features;
mod image;
mod mosaic;
mod objects;
mod pixels;
mod placements;
mod target;
mod text;

pub(super) use arrays::ArraysField;
pub use features::FEATURES;
pub(super) use features::FeaturesField;
pub use image::IMAGE;
pub(super) use image::{ImageField, raw_image};
pub(super) use objects::ObjectsField;
pub(super) use pixels::PixelsField;
pub use pixels::{PIXEL_WEIGHTS, PixelTarget, whole_files};
pub(super) use placements::PlacementsField;
pub(super) use target::TargetField;
pub(super) use text::TextField;
pub use text::{CellFault, TextCells, TextEncoder, Tokens};

use super::objects::Scene;
use super::target::cell_error;
use super::{Part, Rows};
use crate::format::{CellError, Value};
use crate::{Error, NamedTensors, Placement, Result, Sample, Samples};

/// One part of a sample, such as its image, its text or its target.
pub trait Field: Send + Sync + 'static {
    /// Starts a batch of these samples.
    fn start<'a>(&'a self, samples: &Samples<'_, Rows>) -> Result<Box<dyn Collator + 'a>>;
}

/// One field's part of a batch, while that is filled.
pub trait Collator {
    /// Encodes the next sample.
    fn push(&mut self, sample: &mut SampleContext<'_, '_>) -> Result<()>;

    /// Encodes all the samples, on up to so many threads.
    fn push_all(&mut self, samples: &mut [SampleContext<'_, '_>], _threads: usize) -> Result<()> {
        samples.iter_mut().try_for_each(|sample| self.push(sample))
    }

    /// Adds its tensors after those of the earlier fields.
    fn finish(self: Box<Self>, tensors: &mut NamedTensors) -> Result<()>;
}

/// Where an image went in the model's input.
#[derive(Clone, Copy, Debug)]
pub struct Crop {
    /// The map between the original's pixels and the input's.
    pub placement: Placement,
    /// The corners of the part of the input that the image fills.
    pub window: [f64; 4],
}

/// The sample that is being encoded, and what its earlier fields have left for the later ones.
pub struct SampleContext<'a, 'chunk> {
    part: &'a Part,
    sample: &'a Sample<'chunk, Rows>,
    /// The input's cells and then the target's, once a field has asked for them.
    cells: &'a mut Vec<Value<'chunk>>,
    /// Its position in the batch.
    pub index: usize,
    /// Set by an image.
    pub crop: Option<Crop>,
    /// Set by an image: how far it was then turned about the input's centre.
    degrees: f64,
    /// Set by a mosaic: the annotations of each of its images, and where that image went.
    tiles: Vec<(&'a Scene, Crop)>,
}

impl<'a, 'chunk> SampleContext<'a, 'chunk> {
    /// `cells` is only lent for its memory.
    pub(super) fn new(
        part: &'a Part,
        sample: &'a Sample<'chunk, Rows>,
        index: usize,
        cells: &'a mut Vec<Value<'chunk>>,
    ) -> Self {
        cells.clear();
        Self { part, sample, cells, index, crop: None, degrees: 0.0, tiles: Vec::new() }
    }

    /// Splits the row into its cells, unless that has been done. A field that finds its result cached need not.
    fn split(&mut self) -> Result<&Self> {
        if self.cells.is_empty() {
            self.sample.chunk.push_cells(self.sample.id.record, self.cells)?;
        }
        Ok(self)
    }

    fn input_cells(&self) -> &[Value<'chunk>] {
        &self.cells[..self.part.schema.input_names.len()]
    }

    fn target_cells(&self) -> &[Value<'chunk>] {
        &self.cells[self.part.schema.input_names.len()..]
    }

    /// The text in each of the target's cells.
    pub fn target_texts(&mut self) -> Result<Vec<String>> {
        let row = self.split()?;
        let text = |cell: &Value<'_>| cell.label().map(String::from).map_err(|cause| row.target_error(&cause));
        row.target_cells().iter().map(text).collect()
    }

    /// Bad input in the sample's target, with its file and its row.
    pub fn target_error(&self, cause: &str) -> Error {
        self.error(&self.part.schema.target_name(), cause.to_owned())
    }

    /// Bad input in the input's cell at this position.
    fn input_error(&self, cell: usize, error: impl Into<CellError>) -> Error {
        self.error(&self.part.schema.input_names[cell], error)
    }

    fn error(&self, column: &str, error: impl Into<CellError>) -> Error {
        match error.into() {
            CellError::Cause(cause) => cell_error(self.sample.chunk.origin(self.sample.id.record), column, &cause),
            CellError::Read(error) => error,
        }
    }

    /// The image's annotations, if the data has any.
    fn scene(&self) -> Option<&'a Scene> {
        self.part.scene(self.sample.id.chunk, self.sample.chunk.row(self.sample.id.record))
    }
}
