//! Decodes a region of a baseline JPEG image, at full scale or reduced by 2, 4 or 8.
//!
//! It takes what cameras and most programs write: 8 bits, Huffman codes, one scan, and gray or YCbCr. For any other
//! file, and for any damage that it meets, it gives `None`, and the caller turns to a general decoder.
//!
//! The arithmetic is in integers, and is that of libjpeg-turbo's defaults, so the pixels are Pillow's on every CPU.

#![forbid(unsafe_code)]

mod colour;
mod entropy;
mod header;
mod huffman;
mod idct;
mod plane;
mod scan;

pub use header::Jpeg;
pub use scan::{Decoder, MAX_REDUCTION, Region};
