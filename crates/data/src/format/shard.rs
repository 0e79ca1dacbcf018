//! WebDataset shards: tar files in which neighbouring members that share a name up to a dot make a sample.
//!
//! The rest of the name is the column. A sample's first image is the column `image`, whatever its extension, and the
//! keys of a `json` member are columns too.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use super::npy::Npy;
use super::shard_keys::KeyEnd;
use super::{Block, Index, Opening, Table, Value, changed, json};
use crate::images::is_image_name;
use crate::limits::{MAX_ROW_BYTES, MAX_SAMPLE_BYTES, check_sample_bytes};
use crate::source::{Blob, is_stray};
use crate::{Origin, Result};

const TAR_BLOCK: u64 = 512;
const MAX_COLUMNS: usize = 1024;

/// Where a column's cells come from.
struct Source {
    extension: String,
    json_key: Option<String>,
}

pub(crate) struct Shard {
    index: Index,
    file: Blob,
    sources: Arc<[Source]>,
    naming: Naming,
}

#[derive(Clone, Copy)]
struct Naming {
    key_end: KeyEnd,
    /// Whether `cls.gz` is unpacked as `cls`.
    unpacks: bool,
}

struct Member<'a> {
    path: &'a str,
    /// The sample's name, if this is its first member.
    starts: Option<&'a str>,
    extension: &'a str,
    /// Where its headers start and its padding ends.
    place: Range<u64>,
    contents: &'a mut dyn Read,
}

/// Visits the members of samples, and returns where the last member of any kind ends.
fn walk(file: &Blob, naming: Naming, mut visit: impl FnMut(Member<'_>) -> io::Result<()>) -> Result<u64> {
    let failed = |error: io::Error| match error.kind() {
        // The tar library gives its own complaints this kind; stores never do.
        io::ErrorKind::Other => file.error("it is not a tar file, or it is damaged or cut short"),
        _ => file.io_error(error),
    };
    let mut archive = tar::Archive::new(file.reader());
    let (mut sample, mut taken, mut end) = (None::<String>, HashSet::new(), 0);
    for entry in archive.entries_with_seek().map_err(failed)? {
        let mut entry = entry.map_err(failed)?;
        let start = end;
        end = entry.raw_file_position().saturating_add(entry.size().div_ceil(TAR_BLOCK).saturating_mul(TAR_BLOCK));
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let name = path.rsplit('/').next().unwrap_or_default();
        let is_metadata = path.split('/').next().is_some_and(|top| top.starts_with("__") && top.ends_with("__"));
        let is_data = entry.header().entry_type().is_file() && !is_stray(name) && !is_metadata;
        let Some((key, extension)) = naming.key_end.split(&path).filter(|_| is_data) else { continue };
        check_sample_bytes(entry.size()).map_err(|cause| Origin::file(file.name()).at(&path).error(cause))?;
        let starts = (sample.as_deref() != Some(key)).then(|| &**sample.insert(key.into()));
        if starts.is_some() {
            taken = HashSet::new();
        }
        let unpacked = extension.strip_suffix(".gz").filter(|_| naming.unpacks);
        let extension = unpacked.unwrap_or(extension).to_ascii_lowercase();
        if !taken.insert(extension.clone()) {
            return Err(Origin::file(file.name()).at(&path).error("its sample has two members of this name"));
        }
        let is_first_image = !extension.contains('.') && is_image_name(&extension) && taken.insert("image".into());
        let extension = if is_first_image { "image" } else { &extension };
        let contents: &mut dyn Read = match unpacked {
            Some(_) => &mut flate2::read::MultiGzDecoder::new(entry).take(2 * MAX_SAMPLE_BYTES + 1),
            None => &mut entry,
        };
        visit(Member { path: &path, starts, extension, place: start..end, contents }).map_err(failed)?;
    }
    Ok(end)
}

pub(crate) fn open(file: &Blob, opening: &mut Opening) -> Result<Shard> {
    let file = opening.spool.gunzip(file.clone())?;
    let naming = Naming { key_end: KeyEnd::FirstDot, unpacks: !opening.is_first_edition };
    let (mut shard, mut stray) = index(&file, naming, opening)?;
    if opening.is_first_edition {
        return Ok(shard);
    } else if shard.sources.iter().any(|source| source.extension.contains('.')) {
        let mut paths = Vec::new();
        walk(&file, naming, |member| {
            paths.push(member.path.to_owned());
            Ok(())
        })?;
        if KeyEnd::of(&paths) == KeyEnd::LastDot {
            (shard, stray) = index(&file, Naming { key_end: KeyEnd::LastDot, ..naming }, opening)?;
        }
    }
    let cause = "it lies apart from the rest of its sample; pack the shard in order, as `tar --sort=name` does";
    stray.map_or(Ok(shard), |path| Err(Origin::file(file.name()).at(path).error(cause)))
}

/// The shard, and the first member that belongs to an earlier sample.
fn index(file: &Blob, naming: Naming, opening: &Opening) -> Result<(Shard, Option<String>)> {
    // Whole samples may share a key, but then they start alike.
    let (mut first_members, mut stray, hasher) = (HashMap::new(), None, BuildHasherDefault::<DefaultHasher>::default());
    let (mut blocks, mut sample) = (Vec::new(), None::<Range<u64>>);
    let (mut sources, mut json_keys) = (Vec::<Source>::new(), Vec::new());
    let end = walk(file, naming, |Member { path, starts, extension, place, contents }| {
        if let Some(key) = starts {
            let kind = hasher.hash_one(extension);
            if *first_members.entry(hasher.hash_one(key)).or_insert(kind) != kind {
                stray.get_or_insert_with(|| path.to_owned());
            }
        }
        if let Some(done) = sample.take_if(|_| starts.is_some()) {
            opening.add_row(&mut blocks, done.start, done.end, 0);
        }
        sample.get_or_insert(place.clone()).end = place.end;
        if sources.len() < MAX_COLUMNS && sources.iter().all(|source| source.extension != extension) {
            sources.push(Source { extension: extension.into(), json_key: None });
            if extension == "json" {
                let mut text = Vec::new();
                if contents.take(MAX_ROW_BYTES + 1).read_to_end(&mut text)? as u64 > MAX_ROW_BYTES {
                    tracing::warn!("{}: its first JSON member is over the limit of {MAX_ROW_BYTES} bytes", file.name());
                }
                json_keys = json::parse_object(&text).unwrap_or_default().into_iter().map(|(key, _)| key).collect();
            }
        }
        Ok(())
    })?;
    if end.saturating_add(TAR_BLOCK) > file.len() {
        return Err(file.error("the file is cut short"));
    }
    if let Some(last) = sample {
        opening.add_row(&mut blocks, last.start, last.end, 0);
    }
    sources.retain(|source| source.extension != "json" || json_keys.is_empty());
    json_keys.retain(|key| sources.iter().all(|source| source.extension != *key));
    sources.extend(json_keys.into_iter().map(|key| Source { extension: "json".into(), json_key: Some(key) }));
    let columns = sources.iter().map(|source| source.json_key.as_ref().unwrap_or(&source.extension).clone()).collect();
    Ok((
        Shard { index: Index::new(file.name(), columns, blocks), sources: sources.into(), file: file.clone(), naming },
        stray,
    ))
}

impl Table for Shard {
    fn index(&self) -> &Index {
        &self.index
    }

    fn read(&self, block: usize, wanted: &[usize]) -> Result<Box<dyn Block>> {
        let span = self.index.blocks[block];
        let (mut keys, mut cells, mut contents) = (Vec::new(), Vec::new(), Vec::new());
        walk(&self.file.slice(span.start, span.bytes)?, self.naming, |member| {
            if let Some(key) = member.starts {
                keys.push(key.to_owned());
                cells.resize(keys.len() * wanted.len(), None);
            }
            let (own, mut read) = (cells.len() - wanted.len(), None);
            for (cell, &column) in cells[own..].iter_mut().zip(wanted) {
                if self.sources[column].extension == member.extension {
                    if read.is_none() {
                        let start = contents.len();
                        read = Some(start..start + member.contents.read_to_end(&mut contents)?);
                        check_sample_bytes((contents.len() as u64).saturating_sub(span.bytes)).map_err(|cause| {
                            io::Error::new(io::ErrorKind::InvalidData, format!("{}: {cause}", member.path))
                        })?;
                    }
                    cell.clone_from(&read);
                }
            }
            Ok(())
        })?;
        if keys.len() != span.rows {
            return Err(changed(self.name()));
        }
        contents.shrink_to_fit();
        let (name, sources) = (self.name().into(), self.sources.clone());
        Ok(Box::new(Members { name, sources, wanted: wanted.into(), keys, cells, contents }))
    }
}

struct Members {
    name: String,
    sources: Arc<[Source]>,
    wanted: Vec<usize>,
    keys: Vec<String>,
    /// For each sample and each wanted column, the member's place in `contents`.
    cells: Vec<Option<Range<usize>>>,
    contents: Vec<u8>,
}

fn cell<'a>(source: &Source, contents: &'a [u8]) -> Result<Value<'a>, String> {
    Ok(match (source.extension.rsplit('.').next(), &source.json_key) {
        // Parsed, it takes dozens of times its size.
        (Some("json"), _) if contents.len() as u64 > MAX_ROW_BYTES => {
            return Err(format!("its {} bytes of JSON are over the limit of {MAX_ROW_BYTES}", contents.len()));
        }
        (_, Some(key)) => json::cell(json::parse_object(contents)?.swap_remove(key)),
        (Some("json"), _) => json::cell(Some(serde_json::from_slice(contents).map_err(|error| error.to_string())?)),
        (Some("npy"), _) => {
            let mut rest = contents;
            let (ty, bytes) = Npy::read(&mut rest)?.elements(rest.into())?;
            Value::Array(Cow::Owned(ty), bytes)
        }
        _ if source.extension == "image" || is_image_name(&source.extension) => Value::Bytes(contents),
        _ => str::from_utf8(contents).map_or(Value::Bytes(contents), |text| Value::Text(text.trim().into())),
    })
}

impl Block for Members {
    fn bytes(&self) -> usize {
        self.contents.len() + size_of_val(self.cells.as_slice()) + self.keys.len() * 64
    }

    fn push_row<'a>(&'a self, row: usize, cells: &mut Vec<Value<'a>>) -> Result<()> {
        let value = |(place, &column): (&Option<Range<usize>>, &usize)| match place {
            Some(place) => cell(&self.sources[column], &self.contents[place.clone()]).unwrap_or_else(Value::Bad),
            None => Value::Missing,
        };
        cells.extend(self.cells[row * self.wanted.len()..].iter().zip(&self.wanted).map(value));
        Ok(())
    }

    fn origin(&self, row: usize) -> Origin {
        Origin::file(&self.name).at(format_args!("sample {}", self.keys[row]))
    }
}
