//! The little-endian elements of a stored tensor. A large `float32` weight is shared with the devices that compute with it.

use std::io::{self, Write};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use onnxfit_tensor::{DType, SharedTensor, Tensor, TensorType};
use prost::DecodeError;
use prost::encoding::{
    DecodeContext, WireType, check_wire_type, decode_varint, encode_key, encode_varint, encoded_len_varint, key_len,
    skip_field,
};

/// A smaller weight is cheap to hold twice.
const MIN_SHARED_BYTES: usize = 64 << 10;
const FLOAT_DATA: u32 = 4;

/// `TensorProto.float_data`. A packed list of floats is encoded just as their bytes would be.
pub type FloatData = Elements<FLOAT_DATA>;
/// `TensorProto.raw_data`.
pub type RawData = Elements<9>;

/// The field of a `TensorProto` with this tag. To `prost` it is a `oneof`, which may choose its own representation.
#[derive(Clone, Debug, PartialEq)]
pub enum Elements<const TAG: u32> {
    /// As they stand in the file.
    Bytes(Bytes),
    /// Wherever a device has put them.
    Shared(SharedTensor),
}

/// Lends a tensor's elements to [`Bytes`], so that storing it does not copy them.
struct Lent(Tensor);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl<const TAG: u32> Elements<TAG> {
    pub(crate) fn of(tensor: &Tensor) -> Self {
        if tensor.dtype() == DType::F32 && tensor.bytes().len() >= MIN_SHARED_BYTES {
            Self::Shared(SharedTensor::new(tensor.clone()))
        } else {
            Self::Bytes(Bytes::from_owner(Lent(tensor.clone())))
        }
    }

    /// So many bytes, which `fill` writes. Their type is not known yet, so [`typed`](Self::typed) must follow.
    pub(crate) fn filled_by<E>(len: usize, fill: impl FnOnce(&mut [u8]) -> Result<(), E>) -> Result<Self, E> {
        if len >= MIN_SHARED_BYTES && len.is_multiple_of(size_of::<f32>()) {
            return Ok(Self::of(&Tensor::filled_by(&TensorType::new(DType::F32, [len / size_of::<f32>()]), fill)?));
        }
        let mut bytes = vec![0; len];
        fill(&mut bytes).map(|()| Self::Bytes(bytes.into()))
    }

    /// The same bytes, as the elements of a tensor that claims this type.
    pub(crate) fn typed(self, ty: Option<&TensorType>) -> Self {
        let Self::Shared(shared) = &self else { return self };
        let Some(tensor) = (Some(shared.ty()) != ty).then(|| shared.to_tensor().ok()).flatten() else { return self };
        let shaped = ty.filter(|ty| ty.dtype == DType::F32).and_then(|ty| tensor.reshape(ty.shape.clone()).ok());
        shaped.map_or_else(|| Self::Bytes(Bytes::from_owner(Lent(tensor))), |shaped| Self::of(&shaped))
    }

    pub(crate) fn retagged<const OTHER: u32>(self) -> Elements<OTHER> {
        match self {
            Self::Bytes(bytes) => Elements::Bytes(bytes),
            Self::Shared(shared) => Elements::Shared(shared),
        }
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Shared(shared) => shared.ty().count() * shared.ty().dtype.size(),
        }
    }

    /// A number that it has in common with its clones alone.
    pub(crate) fn address(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.as_ptr().addr(),
            Self::Shared(shared) => shared.address(),
        }
    }

    pub(crate) fn write_to(&self, out: &mut dyn Write) -> io::Result<()> {
        match self {
            Self::Bytes(bytes) => out.write_all(bytes),
            Self::Shared(shared) => shared.write_to(out),
        }
    }

    /// Writes the whole field, with its tag and its length.
    pub(crate) fn write_field(&self, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(&field_header(TAG, self.len()))?;
        self.write_to(out)
    }

    pub(crate) fn encode(&self, buffer: &mut impl BufMut) {
        self.write_field(&mut buffer.writer()).expect("a device can read the weights that it holds");
    }

    pub(crate) fn encoded_len(&self) -> usize {
        key_len(TAG) + encoded_len_varint(self.len() as u64) + self.len()
    }

    pub(crate) fn merge(
        field: &mut Option<Self>,
        tag: u32,
        wire_type: WireType,
        source: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        let is_list = TAG == FLOAT_DATA;
        let len = if is_list && wire_type == WireType::ThirtyTwoBit {
            size_of::<f32>()
        } else {
            check_wire_type(WireType::LengthDelimited, wire_type)?;
            decode_varint(source)?.try_into().unwrap_or(usize::MAX)
        };
        if len > source.remaining() || (is_list && !len.is_multiple_of(size_of::<f32>())) {
            // Only `prost` can make its errors, so it is given a field that ends too soon.
            return skip_field(WireType::ThirtyTwoBit, tag, &mut &[][..], context);
        }
        *field = match field.take().filter(|_| is_list) {
            None if is_list && len == 0 => None,
            None => Some(Self::filled_by(len, |bytes| {
                source.copy_to_slice(bytes);
                Ok::<_, DecodeError>(())
            })?),
            Some(earlier) => Some(earlier.followed_by(source.take(len))),
        };
        Ok(())
    }

    /// A list may come in pieces.
    fn followed_by(self, more: impl Buf) -> Self {
        let mut joined = match self {
            Self::Bytes(bytes) => BytesMut::from(bytes),
            Self::Shared(shared) => shared.to_tensor().expect("what is being decoded is on the host").bytes().into(),
        };
        joined.put(more);
        Self::Bytes(joined.freeze())
    }
}

/// What stands before a field of so many bytes.
pub(crate) fn field_header(tag: u32, len: usize) -> Vec<u8> {
    let mut header = Vec::new();
    encode_key(tag, WireType::LengthDelimited, &mut header);
    encode_varint(len as u64, &mut header);
    header
}
