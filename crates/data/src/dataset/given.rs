//! Data that a program gives, where a command would give a path.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use super::{Dataset, Form, OpenOptions, open_path, tables};
use crate::format::own::{AnyReader, OwnTable};
use crate::format::texts::Texts;
use crate::{Fingerprint, Location, Result};

pub(crate) enum Given {
    /// A run may open its data several times, and the reader is looked through only once.
    Reader(AnyReader, OnceLock<Arc<OwnTable>>),
    /// With their column's name, if they are a table's, which may then be categories too.
    Texts(Arc<[String]>, Option<String>),
    /// A temporary file or folder, whose path means nothing to the user.
    Copy(PathBuf),
}

impl Given {
    pub(super) fn open(&self, location: &Location, options: &OpenOptions) -> Result<Dataset> {
        let name = &location.to_string();
        match self {
            Self::Copy(_) => open_path(location, options),
            Self::Reader(reader, opened) => {
                let table = match opened.get() {
                    Some(table) => table.clone(),
                    None => OwnTable::open(name, reader.clone())?.into(),
                };
                let table = opened.get_or_init(|| table);
                let mut data =
                    tables::of_one(name, Form::Npz, (Box::new(table.clone()), table.fingerprint()), options)?;
                let checksum = if options.labelled { table.checksum()? } else { None };
                for part in data.parts.values_mut() {
                    part.own = Some(table.clone());
                    if let Some(checksum) = checksum {
                        let facts = std::mem::take(&mut part.fingerprint);
                        part.fingerprint =
                            facts.with("the checksum of the reader's samples", format!("{checksum:08x}"));
                    }
                }
                Ok(data)
            }
            Self::Texts(texts, Some(column)) => {
                let table = Box::new(Texts::new(name, column, texts.clone()));
                tables::of_one(name, Form::Npz, (table, Fingerprint::default()), options)
            }
            Self::Texts(texts, None) => {
                let column = options.text.as_deref().unwrap_or("text");
                let table = Box::new(Texts::new(name, column, texts.clone()));
                tables::of_one(name, Form::JsonLines, (table, Fingerprint::default()), &options.clone().text(column))
            }
        }
    }
}
