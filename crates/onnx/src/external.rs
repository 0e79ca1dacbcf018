//! Tensors whose elements lie in files beside the model.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Component, Path, PathBuf};

use crate::error::Checked;
use crate::proto::{Bytes, ModelProto, RawData, StringStringEntryProto, TensorProto};
use crate::structure::stored_tensors;

const EXTERNAL: i32 = 1;
/// Smaller tensors stay in the model, where shape inference can read them.
const MIN_EXTERNAL_BYTES: usize = 1024;
/// Page-aligned offsets let a runtime map the tensors.
const ALIGNMENT: usize = 4096;

/// Brings external tensors into the model. Every claim is checked before any data is read.
pub(crate) fn load(model: &mut ModelProto, path: Option<&Path>) -> Checked<()> {
    let mut files: BTreeMap<PathBuf, Vec<(Range<u64>, &mut TensorProto)>> = BTreeMap::new();
    for (name, tensor) in stored_tensors(model).into_iter().filter(|(_, tensor)| tensor.data_location == EXTERNAL) {
        let path = path.ok_or_else(|| format!("tensor '{name}' lies in another file, so load the model by path"))?;
        let (file, range) = locate(tensor, path).map_err(|reason| format!("tensor '{name}': {reason}"))?;
        files.entry(file).or_default().push((range, tensor));
    }
    for (file, tensors) in files {
        read(&file, tensors).map_err(|error| format!("cannot read {}: {error}", file.display()))?;
    }
    Ok(())
}

fn read(path: &Path, tensors: Vec<(Range<u64>, &mut TensorProto)>) -> io::Result<()> {
    let mut file = File::open(path)?;
    let end = tensors.iter().map(|(range, _)| range.end).max().unwrap_or(0);
    let claimed = tensors.iter().fold(0u64, |sum, (range, _)| sum.saturating_add(range.end - range.start));
    // Refuses at once what memory cannot hold.
    Vec::<u8>::new().try_reserve_exact(claimed.min(end) as usize)?;
    // Tensors that overlap share one read, so that they cost no more memory than the file's size.
    let mut whole = vec![0; if claimed > end { end as usize } else { 0 }];
    file.read_exact(&mut whole)?;
    let whole = Bytes::from(whole);
    for (Range { start, end }, tensor) in tensors {
        tensor.raw_data = Some(if whole.is_empty() {
            file.seek(SeekFrom::Start(start))?;
            RawData::filled_by((end - start) as usize, |bytes| file.read_exact(bytes))?
        } else {
            RawData::Bytes(whole.slice(start as usize..end as usize))
        });
        tensor.external_data.clear();
        tensor.data_location = 0;
    }
    Ok(())
}

fn locate(tensor: &TensorProto, model: &Path) -> Checked<(PathBuf, Range<u64>)> {
    let entry = |key: &str| tensor.external_data.iter().find(|entry| entry.key == key).map(|entry| &entry.value);
    let number = |key: &str| {
        let parse = |text: &String| text.parse::<u64>().map_err(|_| format!("its {key} '{text}' is not a byte count"));
        entry(key).map(parse).transpose()
    };
    let location = entry("location").ok_or("it is stored externally, but names no file")?;
    let (file, size) = resolve(location, model)?;
    let offset = number("offset")?.unwrap_or(0);
    let needed = tensor.ty().map(|ty| (ty.count() * ty.dtype.size()) as u64);
    let length = number("length")?.or(needed).unwrap_or(size.saturating_sub(offset));
    let claimed = length.max(needed.unwrap_or(0));
    if offset.checked_add(claimed).is_none_or(|end| end > size) {
        return Err(format!("it claims {claimed} bytes from offset {offset}, but '{location}' holds only {size}"));
    }
    Ok((file, offset..offset + length))
}

/// The real path and the size of a data file, which must lie within the model's folder.
fn resolve(location: &str, model: &Path) -> Checked<(PathBuf, u64)> {
    let outside = || format!("its data file '{location}' lies outside the model's folder");
    if !Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(outside());
    }
    let folder = folder_of(model);
    let unreadable = |error| format!("cannot read its data file {}: {error}", folder.join(location).display());
    let file = folder.join(location).canonicalize().map_err(unreadable)?;
    // A cache or a content store links the model and its data into one folder, or into shards such as `ab/cd/`.
    let target = model.canonicalize().map_err(unreadable)?;
    let beside_target =
        file.parent() == target.parent() || (model.is_symlink() && store_of(&file) == store_of(&target));
    if !beside_target && !file.starts_with(folder.canonicalize().map_err(unreadable)?) {
        return Err(outside());
    }
    let metadata = fs::metadata(&file).map_err(unreadable)?;
    if metadata.is_file() { Ok((file, metadata.len())) } else { Err(format!("'{location}' is not a regular file")) }
}

/// The folder above those that only spread a store's files: ones named by a part of a hash, or after the file itself.
fn store_of(file: &Path) -> Option<&Path> {
    let is_shard = |folder: &Path| {
        let name = folder.file_name().unwrap_or_default().as_encoded_bytes();
        let is_short = name.len() <= 2 && name.iter().all(u8::is_ascii_alphanumeric);
        is_short || name.iter().all(u8::is_ascii_hexdigit) || folder.file_name() == file.file_name()
    };
    file.ancestors().skip(1).find(|folder| !is_shard(folder)).or(file.parent())
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Moves the large tensors of a model to `out`, which will be the file `location`.
pub(crate) fn store(model: &mut ModelProto, location: &str, out: &mut dyn Write) -> io::Result<()> {
    let mut end = 0usize;
    for (_, tensor) in stored_tensors(model) {
        if let Some(raw) = tensor.raw_elements() {
            (tensor.raw_data, tensor.float_data) = (Some(raw), None);
        } else if tensor.raw_data.is_none()
            && let Ok(typed) = tensor.to_tensor()
        {
            tensor.assign(&typed);
        }
        let Some(bytes) = tensor.raw_data.take_if(|bytes| bytes.len() >= MIN_EXTERNAL_BYTES) else { continue };
        let offset = end.next_multiple_of(ALIGNMENT);
        out.write_all(&[0; ALIGNMENT][..offset - end])?;
        bytes.write_to(out)?;
        end = offset + bytes.len();
        tensor.data_location = EXTERNAL;
        tensor.external_data =
            [("location", location.to_owned()), ("offset", offset.to_string()), ("length", bytes.len().to_string())]
                .map(|(key, value)| StringStringEntryProto { key: key.to_owned(), value })
                .into();
    }
    Ok(())
}
