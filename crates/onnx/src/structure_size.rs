//! How much memory a model's file would take once decoded. An empty node is 2 bytes in a file, and over 200 in memory.

use prost::bytes::Buf;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use crate::proto::{AttributeProto, Dimension, FunctionProto, GraphProto, NodeProto, TensorProto, ValueInfoProto};

/// The most memory for a model's structure, which leaves out the contents of its tensors and strings.
pub(crate) const MAX_STRUCTURE_BYTES: usize = 1 << 30;
/// The decoder refuses deeper messages.
const MAX_DEPTH: usize = 100;

/// The messages that hold lists, or lead to one that does.
#[derive(Clone, Copy)]
enum Message {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
    ValueInfo,
    Type,
    TensorType,
    Shape,
}

impl Message {
    /// What the field with this tag holds, and its size in memory. No string or other message exceeds a dimension.
    fn field(self, tag: u32) -> (Option<Self>, usize) {
        use Message::{Attribute, Function, Graph, Model, Node, Shape, Tensor, TensorType, Type, ValueInfo};
        match (self, tag) {
            (Model, 25) => (Some(Function), size_of::<FunctionProto>()),
            (Model, 7) | (Attribute, 6 | 11) => (Some(Graph), size_of::<GraphProto>()),
            (Graph, 1) | (Function, 7) => (Some(Node), size_of::<NodeProto>()),
            (Node, 5) | (Function, 11) => (Some(Attribute), size_of::<AttributeProto>()),
            (Graph, 5) | (Attribute, 5 | 10) => (Some(Tensor), size_of::<TensorProto>()),
            (Graph, 11..=13) | (Function, 12) => (Some(ValueInfo), size_of::<ValueInfoProto>()),
            (ValueInfo, 2) => (Some(Type), 0),
            (Type, 1) => (Some(TensorType), 0),
            (TensorType, 2) => (Some(Shape), 0),
            _ => (None, size_of::<Dimension>()),
        }
    }

    /// Adds the sizes of the fields to `total`. It stops past the limit, and at damage, which the decoder will name.
    fn weigh(self, source: &mut impl Buf, len: usize, depth: usize, total: &mut usize) -> Option<()> {
        let end = source.remaining().checked_sub(len)?;
        while source.remaining() > end && *total <= MAX_STRUCTURE_BYTES {
            let (tag, wire_type) = decode_key(source).ok()?;
            if wire_type != WireType::LengthDelimited {
                skip_field(wire_type, tag, source, DecodeContext::default()).ok()?;
                continue;
            }
            let len = decode_varint(source).ok()?.try_into().ok().filter(|&len| len <= source.remaining())?;
            let (inner, size) = self.field(tag);
            *total += size;
            match inner.filter(|_| depth < MAX_DEPTH) {
                Some(inner) => inner.weigh(source, len, depth + 1, total)?,
                None => source.advance(len),
            }
        }
        Some(())
    }
}

impl NodeProto {
    /// About the memory that a copy takes. Raw tensor data is shared.
    pub(crate) fn memory(&self) -> usize {
        let names = self.input.iter().chain(&self.output).map(|name| size_of::<String>() + name.len());
        size_of::<Self>() + names.chain(self.attribute.iter().map(AttributeProto::memory)).sum::<usize>()
    }
}

impl AttributeProto {
    /// About the memory that a copy takes. Raw tensor data is shared.
    pub(crate) fn memory(&self) -> usize {
        let nodes = self.g.as_deref().into_iter().chain(&self.graphs).flat_map(|graph| &graph.node);
        let numbers = self.floats.len() + self.ints.len();
        size_of::<Self>() + numbers * size_of::<i64>() + nodes.map(NodeProto::memory).sum::<usize>()
    }
}

pub(crate) fn is_too_heavy(mut file: impl Buf) -> bool {
    let (len, mut total) = (file.remaining(), 0);
    Message::Model.weigh(&mut file, len, 0, &mut total);
    total > MAX_STRUCTURE_BYTES
}
