//! Where bytes come from: local files, a temporary file for what had to be unpacked, and object stores.

pub(crate) mod archive;
mod blob;
mod listing;
mod local;
mod location;
mod pattern;
#[cfg(feature = "object-store")]
mod remote;
mod spool;
pub(crate) mod text;

pub(crate) use blob::Blob;
pub(crate) use blob::BlobReader;
pub(crate) use listing::{Entry, Listing, is_stray};
pub use location::Location;
pub(crate) use location::is_url;
pub(crate) use spool::Spool;
