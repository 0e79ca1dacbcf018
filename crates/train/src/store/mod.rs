//! Everything that a run keeps on disk.

mod checkpoint;
mod files;
mod folder;
mod journal;
mod writer;

pub(crate) use checkpoint::{Checkpoint, Contents, Part};
pub(crate) use files::replace;
pub use folder::RunFolder;
pub(crate) use folder::{BASELINES_FILE, BEST, LAST, METRICS_FILE, REPORT_FILE, TENSORBOARD_FILE};
pub(crate) use journal::Journal;
pub(crate) use writer::Writer;
