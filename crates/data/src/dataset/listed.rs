//! Tables that list image files by name, such as a competition's `labels.csv` or Hugging Face's `metadata.csv`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::OpenOptions;
use super::files::{Files, Indexed, above, places, stem};
use super::roles::Finder;
use crate::format::mapped::{CellMap, Mapped};
use crate::format::{Table, Value};
use crate::source::{Blob, Entry, Spool};
use crate::{Error, Result};

/// The name in a cell, and its file if that was found.
type Listed = (Box<str>, Option<Blob>);

/// For each block of a table, what its rows name.
struct ImageList(Vec<Box<[Listed]>>);

/// Looks for the files of `column`: in `--images`, or else near the table. Those that it finds join `found`.
pub(super) fn with_images(
    table: Box<dyn Table>,
    column: &str,
    archive: Option<Indexed<'_>>,
    options: &OpenOptions,
    spool: &mut Spool,
    found: &mut Vec<Entry>,
) -> Result<Box<dyn Table>> {
    let (column, mut finder) = (Finder::new(&*table).find(column)?, Files::new(archive, options, spool));
    let base = options.images.as_deref().map_or_else(|| above(Path::new(table.name())), PathBuf::from);
    finder.reach(&base)?;
    // `train.csv` goes with `train/` or `train_images/`.
    let own = stem(table.name());
    let folders = [own, &format!("{own}_images"), "", "images"].map(|name| base.join(name));
    let folders: Vec<PathBuf> = folders.into_iter().filter(|folder| finder.is_folder(folder)).collect();

    let mut files = Vec::<Box<[Listed]>>::new();
    for (index, span) in table.blocks().iter().enumerate() {
        let block = table.read(index, &[column])?;
        let listed = (0..span.rows).map(|row| {
            let name =
                block.row(row).ok().and_then(|cells| cells[0].label().ok().map(String::from)).unwrap_or_default();
            // Classes' folders often hold files of the same name, so a path keeps its last folder.
            let found = places(&folders, &name, 2).find_map(|path| finder.get(&path));
            let found = found.or_else(|| finder.image(&folders, &name).filter(|_| !name.is_empty()));
            (name.into(), found)
        });
        files.push(listed.collect());
    }
    let mut all = files.iter().flat_map(|block| block.iter());
    found.extend(all.clone().filter_map(|(name, file)| Some(Entry { path: (**name).into(), blob: file.clone()? })));
    match all.clone().next() {
        Some((name, _)) if !name.is_empty() && all.all(|(_, file)| file.is_none()) => {
            let cause = format!(
                "none of its images, such as {name}, was found; --images names their folder, and --text or --columns \
                 another input"
            );
            Err(Error::input(table.name(), cause))
        }
        _ => Ok(Box::new(Mapped { table, columns: [column].into(), map: Arc::new(ImageList(files)) })),
    }
}

impl CellMap for ImageList {
    fn map<'a>(&'a self, block: usize, row: usize, cell: Value<'a>) -> Value<'a> {
        match &self.0[block][row] {
            (_, Some(file)) => Value::File(file),
            (_, None) if matches!(cell, Value::Bytes(_)) => cell,
            (name, None) if name.is_empty() => Value::Missing,
            (name, None) => Value::Bad(format!("the image {name} was not found")),
        }
    }
}
