//! Decoding a model file, and saying what a wrong file is.

use std::fs;
use std::path::Path;

use prost::Message;
use prost::bytes::Buf;

use super::MAX_FILE_BYTES;
use super::stream::FileStream;
use crate::error::{Checked, Error, Result};
use crate::proto::ModelProto;
use crate::structure_size::{MAX_STRUCTURE_BYTES, is_too_heavy};

/// Enough of a file to tell its format by.
const SIGNATURE_BYTES: usize = 64;

pub(crate) fn read(path: &Path) -> Result<ModelProto> {
    let unreadable = |cause| Error::Read { path: path.to_owned(), cause };
    let invalid = |reason: &str| Error::Invalid { model: path.display().to_string(), reason: reason.to_owned() };
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if metadata.is_dir() {
        let usual = ["best.onnx", "model.onnx", "onnx/model.onnx"].map(|name| path.join(name));
        let hint = usual.iter().find(|file| file.is_file()).map(|file| format!("; give {}", file.display()));
        return Err(invalid(&format!("this is a folder, not an ONNX file{}", hint.unwrap_or_default())));
    }
    if !metadata.is_file() {
        return Err(invalid("this is not a regular file"));
    }
    if metadata.len() > MAX_FILE_BYTES as u64 {
        return Err(invalid("this is not an ONNX model, whose limit is 2 GB with larger weights in a separate file"));
    }
    // Refuses at once a file that memory cannot hold.
    let len = metadata.len() as usize;
    Vec::<u8>::new().try_reserve_exact(len).map_err(|error| unreadable(error.into()))?;
    let open = || FileStream::open(path, len).map_err(unreadable);
    let (first, mut second) = (open()?, open()?);
    let model = decode(first, &mut second);
    second.finish().map_err(unreadable)?;
    model.map_err(|reason| invalid(&reason))
}

/// Decodes a model. Both arguments give its bytes: one to weigh, and one to keep.
pub(crate) fn decode(preview: impl Buf, source: impl Buf) -> Checked<ModelProto> {
    let bytes = Vec::from_iter(source.chunk().iter().copied().take(SIGNATURE_BYTES));
    if is_too_heavy(preview) {
        return Err(format!("its nodes and names would take more than the limit of {MAX_STRUCTURE_BYTES} bytes"));
    }
    let cause = match ModelProto::decode(source) {
        Ok(model) if model.graph.output.is_empty() => "it has no graph with outputs".to_owned(),
        // Exporters write the operator sets after the graph, so a cut can fall between the two.
        Ok(model) if model.opset_import.is_empty() => "it names no operator set".to_owned(),
        Ok(model) => return Ok(model),
        Err(error) => error.to_string().rsplit(": ").next().unwrap_or_default().to_owned(),
    };
    Err(match other_format(&bytes) {
        Some(format) => format!("this is not an ONNX model, but {format}"),
        None if cause.contains("recursion") => "its subgraphs are nested too deeply; the limit is about 30".to_owned(),
        None if bytes.starts_with(&[0x08]) => format!("the ONNX file is truncated or damaged ({cause})"),
        None => "this is not an ONNX model".to_owned(),
    })
}

fn other_format(bytes: &[u8]) -> Option<&'static str> {
    const SIGNATURES: [(usize, &[u8], &str); 10] = [
        (0, b"version https://git-lfs", "a Git LFS pointer; run `git lfs pull` to get the model"),
        (0, b"PK\x03\x04", "a zip archive, such as a PyTorch or Keras checkpoint; export it to ONNX first"),
        (0, b"\x80\x02", "a Python pickle, such as a PyTorch checkpoint; export it to ONNX first"),
        (0, b"\x89HDF", "an HDF5 file, such as a Keras model; export it to ONNX first"),
        (0, b"\x1f\x8b", "a gzip archive; unpack it first"),
        (0, b"GGUF", "a GGUF file"),
        (0, b"<", "a web page or XML; the download may have failed"),
        (4, b"TFL3", "a TensorFlow Lite model; convert it to ONNX first"),
        (4, b"ORTM", "a model in onnxruntime's own format; use the .onnx file that it was made from"),
        (6, b"\0\0{\"", "a safetensors file, which has weights and no graph; export the model to ONNX first"),
    ];
    if bytes.is_empty() {
        return Some("an empty file");
    }
    let matches = |offset: usize, magic| bytes.get(offset..).is_some_and(|rest| rest.starts_with(magic));
    SIGNATURES.iter().find(|(offset, magic, _)| matches(*offset, magic)).map(|signature| signature.2)
}
