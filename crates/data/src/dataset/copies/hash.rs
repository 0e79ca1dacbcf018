//! Hashes of cells. A resume must find the same split, so unlike the standard library's they never change.

use crate::format::{Value, parse_number};
use crate::rng::mix;

pub(super) fn of_bytes(bytes: &[u8]) -> u64 {
    // Four chains, so that the multiplications overlap.
    let (blocks, rest) = bytes.as_chunks::<32>();
    let mut lanes = [1, 2, 3, 4];
    for block in blocks {
        for (lane, word) in lanes.iter_mut().zip(block.as_chunks().0) {
            *lane = mix(*lane ^ u64::from_le_bytes(*word));
        }
    }
    let tail = rest.chunks(8).map(|bytes| bytes.iter().fold(0, |word, &byte| (word << 8) | u64::from(byte)));
    combined(lanes.into_iter().filter(|_| !blocks.is_empty()).chain(tail).chain([bytes.len() as u64]))
}

pub(super) fn combined(parts: impl IntoIterator<Item = u64>) -> u64 {
    parts.into_iter().fold(0, |hash, part| mix(hash.wrapping_add(1) ^ part))
}

/// `1` and `1.0` are one value, as are all gaps. `None` for a cell that cannot be read.
pub(in crate::dataset) fn of_cell(cell: &Value<'_>) -> Option<u64> {
    let of_number = |number: f64| (number + 0.0).to_bits();
    Some(match cell {
        Value::Text(text) => match parse_number(text) {
            Some(number) => of_number(number),
            None if cell.seems_missing() => u64::MAX,
            None => of_bytes(cell.label().ok()?.as_bytes()),
        },
        Value::Float(number) | Value::Date(number) if !number.is_nan() => of_number(*number),
        Value::Missing | Value::Float(_) | Value::Date(_) => u64::MAX,
        Value::Names(names) => of_bytes(names.as_bytes()),
        Value::Array(_, bytes) => of_bytes(bytes),
        Value::Bytes(bytes) => of_bytes(bytes),
        Value::File(_) | Value::Bad(_) => return None,
    })
}
