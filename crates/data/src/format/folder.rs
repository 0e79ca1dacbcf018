//! Image files, labelled by their folders or paired with other files.

use std::sync::Arc;

use super::{Block, Index, Span, Table, Value};
use crate::source::Blob;
use crate::{Origin, Result};

const BLOCK_ROWS: usize = 256;

/// An image, and the name of its class's folder.
type File = (Blob, Option<Arc<str>>);

pub(crate) struct Folder {
    index: Index,
    files: Arc<[File]>,
    /// Each image's target, if those are files.
    targets: Arc<[Blob]>,
}

impl Folder {
    pub fn of_pairs(name: &str, pairs: Vec<[Blob; 2]>) -> Self {
        let (files, targets): (Vec<_>, Vec<_>) =
            pairs.into_iter().map(|[image, target]| ((image, None), target)).unzip();
        let mut folder = Self { targets: targets.into(), ..Self::new(name, files) };
        folder.index.columns = ["image", crate::TARGET].map(String::from).into();
        folder
    }

    pub fn new(name: &str, files: Vec<File>) -> Self {
        let labelled = files.iter().any(|(_, class)| class.is_some());
        let columns = ["image", "label"][..1 + usize::from(labelled)].iter().map(|&name| name.into()).collect();
        // A block holds nothing but a range of the list, so any number of them can be shuffled together.
        let block = |(index, files): (usize, &[File])| Span {
            first_row: (index * BLOCK_ROWS) as u64,
            rows: files.len(),
            ..Span::default()
        };
        let blocks = files.chunks(BLOCK_ROWS).enumerate().map(block).collect();
        Self { index: Index::new(name, columns, blocks), files: files.into(), targets: Arc::default() }
    }
}

impl Table for Folder {
    fn index(&self) -> &Index {
        &self.index
    }

    fn read(&self, block: usize, wanted: &[usize]) -> Result<Box<dyn Block>> {
        Ok(Box::new(Files {
            files: self.files.clone(),
            targets: self.targets.clone(),
            first: block * BLOCK_ROWS,
            wanted: wanted.into(),
        }))
    }
}

struct Files {
    files: Arc<[File]>,
    targets: Arc<[Blob]>,
    first: usize,
    wanted: Vec<usize>,
}

impl Block for Files {
    fn bytes(&self) -> usize {
        0
    }

    fn push_row<'a>(&'a self, row: usize, cells: &mut Vec<Value<'a>>) -> Result<()> {
        let (file, class) = &self.files[self.first + row];
        let cell = |&column: &usize| match column {
            0 => Value::File(file),
            _ if !self.targets.is_empty() => Value::File(&self.targets[self.first + row]),
            _ => class.as_deref().map_or(Value::Missing, |class| Value::Text(class.into())),
        };
        cells.extend(self.wanted.iter().map(cell));
        Ok(())
    }

    fn origin(&self, row: usize) -> Origin {
        Origin::file(self.files[self.first + row].0.name())
    }
}
