//! NumPy's `.npz` format: a zip file of `.npy` arrays.

use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use onnxfit_tensor::{DType, Tensor};
use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::Opening;
use super::arrays::{Array, Arrays, leave_out_legends};
use super::npy::{Npy, encode_header, to_row_major};
use crate::dataset::split_of_word;
use crate::limits::{check_sample_bytes, check_unpacked_bytes};
use crate::source::{Blob, Entry, Spool};
use crate::{Error, NamedTensors, Result, Split, TARGET};

/// Uncompressed files up to this size have their checksums verified when they are opened.
const VERIFIED_BYTES: u64 = 256 << 20;

struct Member<'a> {
    name: String,
    npy: Npy,
    /// The bytes after the header.
    stream: &'a mut dyn Read,
    /// Where the member starts in the file, unless it is compressed.
    stored_at: Option<u64>,
}

fn for_each_member(file: &Blob, mut visit: impl FnMut(Member<'_>) -> Result<()>) -> Result<()> {
    let not_npz = |error| match error {
        ZipError::Io(error) => file.io_error(error),
        other => file.error(format_args!("it is not an NPZ file, or it is cut short ({other})")),
    };
    let mut archive = ZipArchive::new(file.reader()).map_err(not_npz)?;
    let mut unpacked = 0u64;
    for index in 0..archive.len() {
        unpacked = unpacked.saturating_add(archive.by_index_raw(index).map_err(not_npz)?.size());
    }
    check_unpacked_bytes(unpacked, file.len()).map_err(|cause| file.error(cause))?;
    for index in 0..archive.len() {
        let member = archive.by_index(index).map_err(not_npz)?;
        let Some(name) = String::from_utf8_lossy(member.name_raw()).strip_suffix(".npy").map(str::to_owned) else {
            continue;
        };
        let stored_at = member.data_start().filter(|_| member.compression() == CompressionMethod::Stored);
        let size = member.size();
        let mut stream = member.take(size.saturating_add(1));
        let in_member = |cause| file.error(format_args!("array `{name}`: {cause}"));
        let npy = Npy::read(&mut stream).map_err(in_member)?;
        npy.check_len(size.saturating_sub(npy.data_start)).map_err(in_member)?;
        visit(Member { name, npy, stream: &mut stream, stored_at })?;
    }
    Ok(())
}

/// The split that an array's name has a word for, and the rest of the name: `x_train` is `x` of the training part.
pub(crate) fn split_in_name(name: &str) -> Option<(Split, String)> {
    let mut words = Vec::from_iter(name.split(['_', '-', '.']));
    let (at, split) = words.iter().enumerate().find_map(|(at, word)| Some((at, split_of_word(word)?)))?;
    words.remove(at);
    Some((split, words.join("_"))).filter(|(_, rest)| !rest.is_empty())
}

/// The names of a file's arrays.
pub(crate) fn names(file: &Blob) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for_each_member(file, |member| {
        names.push(member.name);
        Ok(())
    })?;
    Ok(names)
}

/// Opens `.npy` files as the arrays of one table, each under its file's name.
pub(crate) fn open_bare(name: &str, entries: &[Entry], opening: &mut Opening) -> Result<Arrays> {
    let mut arrays = Vec::new();
    for entry in entries {
        let file = opening.spool.gunzip(entry.blob.clone())?;
        let npy = Npy::read(&mut file.reader()).map_err(|cause| file.error(cause))?;
        let len = file.len().saturating_sub(npy.data_start);
        npy.check_len(len).map_err(|cause| file.error(cause))?;
        let mut data = file.slice(npy.data_start, len)?;
        if npy.fortran_order && len > 0 {
            data = transpose(&npy, &data, &mut opening.spool)?;
        }
        let stem = entry.file_name().split('.').next().unwrap_or_default();
        let column = split_in_name(stem).map_or(stem.into(), |(_, rest)| rest);
        arrays.push((if split_of_word(stem).is_some() { "x".into() } else { column }, Array::new(npy.header, &data)?));
    }
    if !opening.is_before_third_edition {
        leave_out_legends(name, &mut arrays);
    }
    Arrays::new(name, arrays, opening)
}

pub(crate) fn open(file: &Blob, opening: &mut Opening) -> Result<Arrays> {
    let mut arrays = Vec::new();
    for_each_member(file, |Member { name, npy, stream, stored_at }| {
        let name = match (opening.split, split_in_name(&name)) {
            (None, _) => name,
            (Some(wanted), Some((split, rest))) if split == wanted => rest,
            _ => return Ok(()),
        };
        let mut data = match stored_at {
            None => opening.spool.unpack(file, stream)?,
            Some(start) => {
                if file.len() <= VERIFIED_BYTES {
                    io::copy(stream, &mut io::sink()).map_err(|error| file.io_error(error))?;
                }
                file.slice(start + npy.data_start, npy.header.bytes_of(&npy.header.shape))?
            }
        };
        if npy.fortran_order && data.len() > 0 {
            data = transpose(&npy, &data, &mut opening.spool)?;
        }
        arrays.push((name, Array::new(npy.header, &data)?));
        Ok(())
    })?;
    if !opening.is_before_third_edition {
        leave_out_legends(file.name(), &mut arrays);
    }
    let rows = arrays.iter().find_map(|(_, array)| array.rows());
    for (name, array) in &mut arrays {
        if let Some(rows) = rows.filter(|_| name != TARGET) {
            array.repeat_if_scalar(rows, &mut opening.spool)?;
        }
    }
    Arrays::new(file.name(), arrays, opening)
}

/// Rewrites a Fortran-order array row by row, a stripe of rows at a time.
fn transpose(npy: &Npy, data: &Blob, spool: &mut Spool) -> Result<Blob> {
    const STRIPE_BYTES: usize = 64 << 20;
    let (shape, item) = (&npy.header.shape, npy.header.item_bytes());
    let row_bytes = check_sample_bytes(npy.header.bytes_of(&shape[1..])).map_err(|cause| data.error(cause))?;
    let (start, step) = (spool.len(), (STRIPE_BYTES / row_bytes.max(1)).max(1));
    for first in (0..shape[0]).step_by(step) {
        let rows = step.min(shape[0] - first);
        let stripe = if rows == shape[0] {
            data.read(0, (rows * row_bytes) as u64)?
        } else {
            let run = |element| data.read(((element * shape[0] + first) * item) as u64, (rows * item) as u64);
            (0..row_bytes / item).map(run).collect::<Result<Vec<_>>>()?.concat()
        };
        spool.append(&to_row_major(&stripe, &[&[rows], &shape[1..]].concat(), item))?;
    }
    spool.since(start, data.name())
}

/// Reads every array of an NPZ file, in the file's order.
pub fn read_npz(path: impl AsRef<Path>) -> Result<NamedTensors> {
    let file = Blob::open(path.as_ref())?;
    let mut tensors = Vec::new();
    for_each_member(&file, |Member { name, npy, stream, .. }| {
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes).map_err(|error| file.io_error(error))?;
        let elements = npy.elements(bytes.into());
        let (ty, bytes) = elements.map_err(|cause| file.error(format_args!("array `{name}`: {cause}")))?;
        tensors.push((name, Tensor::from_bytes(ty.dtype, ty.shape, &bytes)?));
        Ok(())
    })?;
    Ok(tensors)
}

/// Writes tensors as an uncompressed NPZ file. NumPy has no `bfloat16`, so that is written as `float32`.
pub fn write_npz(path: impl AsRef<Path>, tensors: &[(String, Tensor)]) -> Result<()> {
    let write = || -> io::Result<()> {
        let mut archive = ZipWriter::new(BufWriter::new(std::fs::File::create(&path)?));
        for (name, tensor) in tensors {
            let tensor = if tensor.dtype() == DType::BF16 { tensor.cast(DType::F32) } else { tensor.clone() };
            let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
            archive.start_file(format!("{name}.npy"), options)?;
            archive.write_all(&encode_header(&tensor).ok_or(io::ErrorKind::Unsupported)?)?;
            archive.write_all(tensor.bytes())?;
        }
        archive.finish()?.flush()
    };
    write().map_err(|error| Error::io(path.as_ref().display(), error))
}
