//! Model files. Neither reading nor writing one makes a second copy of its weights.

mod read;
mod stream;
mod write;

pub(crate) use read::{decode, read};
pub(crate) use write::{Order, encode, save};

/// Protobuf's limit on the size of a message.
pub(crate) const MAX_FILE_BYTES: usize = i32::MAX as usize;
