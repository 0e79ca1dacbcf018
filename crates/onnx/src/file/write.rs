//! Encoding a model a piece at a time, and replacing its file safely.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use prost::Message;
use prost::encoding::{DecodeContext, decode_key, skip_field};
use tempfile::NamedTempFile;

use crate::elements::{Elements, field_header};
use crate::external::{self, folder_of};
use crate::proto::{ModelProto, TensorProto};

const GRAPH_FIELD: u32 = 7;
const NODE_FIELD: u32 = 1;
const INITIALIZER_FIELD: u32 = 5;

/// Where a model's graph, and the graph's initializers, stand among their sibling fields.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Order {
    /// Where their tags put them, as in any protobuf encoder's output.
    ByTag,
    /// At the end, so that no cut file can pass for a whole one.
    WeightsLast,
}

pub(crate) fn encode(mut model: ModelProto, order: Order, out: &mut dyn Write) -> io::Result<()> {
    let mut graph = std::mem::take(&mut model.graph);
    let header = field_header(GRAPH_FIELD, graph.encoded_len());
    let (nodes, initializers) = (std::mem::take(&mut graph.node), std::mem::take(&mut graph.initializer));
    let (model, graph) = (model.encode_to_vec(), graph.encode_to_vec());
    // A decoder merges the graph into the empty one that is left in its place.
    let [(model_start, model_end), (graph_start, graph_end)] = match order {
        Order::ByTag => [around(&model, GRAPH_FIELD), around(&graph, INITIALIZER_FIELD)],
        Order::WeightsLast => [(&model[..], &[][..]), (&graph, &[])],
    };
    out.write_all(model_start)?;
    out.write_all(&header)?;
    for node in nodes {
        out.write_all(&field_header(NODE_FIELD, node.encoded_len()))?;
        out.write_all(&node.encode_to_vec())?;
    }
    out.write_all(graph_start)?;
    for mut tensor in initializers {
        out.write_all(&field_header(INITIALIZER_FIELD, tensor.encoded_len()))?;
        if let Some(raw) = tensor.raw_data.take() {
            encode_with(&tensor, &raw, out)?;
        } else if let Some(floats) = tensor.float_data.take() {
            encode_with(&tensor, &floats, out)?;
        } else {
            out.write_all(&tensor.encode_to_vec())?;
        }
    }
    out.write_all(graph_end)?;
    out.write_all(model_end)
}

/// Encodes a tensor, and the elements that were taken out of it.
fn encode_with<const TAG: u32>(tensor: &TensorProto, elements: &Elements<TAG>, out: &mut dyn Write) -> io::Result<()> {
    let rest = tensor.encode_to_vec();
    let (start, end) = around(&rest, TAG);
    out.write_all(start)?;
    elements.write_field(out)?;
    out.write_all(end)
}

/// The fields of an encoded message that come before a tag, and those that come after it.
fn around(message: &[u8], tag: u32) -> (&[u8], &[u8]) {
    let start_of = |least: u32| {
        let (mut rest, mut start) = (message, 0);
        while let Some((own, wire_type)) = decode_key(&mut rest).ok().filter(|&(own, _)| own < least) {
            skip_field(wire_type, own, &mut rest, DecodeContext::default()).expect("it has just been encoded");
            start = message.len() - rest.len();
        }
        start
    };
    (&message[..start_of(tag)], &message[start_of(tag + 1)..])
}

/// Writes a model, with its large tensors in `<path>.data` if `separate`. Nothing is replaced until all is written.
pub(crate) fn save(mut model: ModelProto, path: &Path, separate: bool) -> io::Result<()> {
    let location = format!("{}.data", path.file_name().unwrap_or_default().to_string_lossy());
    let data = separate.then(|| stage(path, |out| external::store(&mut model, &location, out))).transpose()?;
    let graph = stage(path, |out| encode(model, Order::WeightsLast, out))?;
    if let Some(data) = data {
        publish(data, &path.with_file_name(location))?;
    }
    publish(graph, path)
}

/// On Windows, `persist` neither takes long paths nor replaces a file that is being read. The standard rename does both.
fn publish(staged: NamedTempFile, path: &Path) -> io::Result<()> {
    let mut staged = staged.into_temp_path();
    std::fs::rename(&staged, path).map(|()| staged.disable_cleanup(true))
}

/// Writes a temporary file in the folder of `path`, through to the disk.
fn stage(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<NamedTempFile> {
    // Creating the file ourselves gives it ordinary permissions, where a temporary file's are private.
    let staged = tempfile::Builder::new().make_in(folder_of(path), |path| File::create_new(path))?;
    let mut out = BufWriter::new(staged.as_file());
    write(&mut out)?;
    onnxfit_error::os::synced_if_possible(out.into_inner()?.sync_all())?;
    Ok(staged)
}
