//! A chunked data loader that resumes exactly, and readers for the data that people have.
//!
//! [`open`] reads a data set as it lies. A [`Loader`] turns it, or a [`ChunkReader`] of your own, into batches.
//!
//! ```
//! use onnxfit_data::{Encoding, Loader, LoaderOptions, OpenOptions, Target};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("pets.csv");
//! # std::fs::write(&path, "weight,height,label\n4.1,24,cat\n30,58,dog\n3.5,22,cat\n").unwrap();
//! let data = onnxfit_data::open(path, &OpenOptions::new())?;
//! let classes = data.description().target.as_ref().unwrap().labels();
//! assert_eq!(classes, ["cat", "dog"]);
//!
//! let (train, _validation) = data.for_training(0);
//! let reader = train.reader(&Encoding::new(Target::Classes(classes)))?;
//! let mut loader = Loader::new(reader, LoaderOptions::new(32))?;
//! while let Some(batch) = loader.next_batch()? {
//!     assert_eq!(batch.get("features").unwrap().shape(), [2, 2]);
//! }
//! # Ok::<(), onnxfit_data::Error>(())
//! ```

#![forbid(unsafe_code)]

mod batch;
mod dataset;
mod error;
mod fingerprint;
mod format;
mod images;
mod limits;
mod loader;
mod memory;
mod pixels;
mod reader;
mod rng;
pub mod sampler;
mod source;

pub use batch::{Batch, SampleId, TARGET};
pub use dataset::{
    BOXES, COUNTS, Class, Column, ColumnKind, Dataset, Description, Encoding, FEATURES, Fault, Form, IGNORED, IMAGE,
    Input, MASKS, ObjectSummary, ObjectTarget, OpenOptions, Part, PartReader, Rows, Split, Target, TargetKind,
    TargetSummary, open, read_labels, read_text,
};
#[doc(hidden)]
pub use dataset::{Consumer, Feature, Features, HoldOut, InGraph, LeftOut, MaskCoding, Term, TextUse, read_labels_as};
#[doc(hidden)]
pub use dataset::{DRAWING_SUFFIX, PICTURE_SUFFIX, PREDICTIONS_FILE, holds_other_rows};
pub use dataset::{KEYPOINTS, Skeleton};
pub use error::{Error, Origin, Result};
pub use fingerprint::Fingerprint;
pub use format::composed;
pub use format::npz::{read_npz, write_npz};
pub use format::own_cells::{image_column, text_column};
#[doc(hidden)]
pub use format::{DateOrder, TextFormat};
#[doc(hidden)]
pub use images::Symmetry;
#[doc(hidden)]
pub use images::is_image_name;
pub use images::{
    Augment, Channels, Filter, Image, ImagePipeline, Layout, Normalize, PLACEMENTS, Placement, Resize, Scaled,
};
pub use loader::{Loader, LoaderOptions, LoaderState, OnBadSample};
pub use memory::InMemory;
pub use onnxfit_error::url::redact;
pub use onnxfit_tensor::{DType, Tensor, TensorType};
pub use reader::{Chunk, ChunkReader, NamedTensors, Sample, Samples};
pub use rng::Rng;
pub use source::Location;

/// What the tasks that answer for each pixel read their targets with.
#[doc(hidden)]
pub mod dense {
    pub use crate::dataset::fields::{PIXEL_WEIGHTS, PixelTarget, whole_files};
    pub use crate::dataset::pairs::{PairSummary, Pairing, PixelCount, Survey, TargetImages};
    pub use crate::pixels::{ClassMap, Code, MaskCodes, Picture, Region, VOID};
}

/// The seam by which a task adds its own part to each sample.
#[doc(hidden)]
pub mod fields {
    pub use crate::dataset::fields::{CellFault, Collator, Crop, Field, SampleContext, TextCells, TextEncoder, Tokens};
    #[doc(hidden)]
    pub use crate::format::{lists::printed_as_json, words::split_words};
}
