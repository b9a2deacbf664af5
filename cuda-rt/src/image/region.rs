//! Bounds-checked reading of little-endian structures.

use std::fmt::Display;

/// The `len` bytes at `offset`, or a message that names them as `what`.
pub(super) fn region(
    bytes: &[u8],
    offset: u64,
    len: u64,
    what: impl Display,
) -> Result<&[u8], String> {
    match offset.checked_add(len) {
        Some(end) if end <= bytes.len() as u64 => Ok(&bytes[offset as usize..end as usize]),
        _ => Err(format!(
            "{what} takes {len} bytes from offset {offset}, but there are only {} in all; \
             the image is truncated or damaged, so build or copy it again",
            bytes.len()
        )),
    }
}

/// Says that a structure contradicts itself.
pub(super) fn damaged(what: impl Display) -> String {
    format!("{what}; the image is damaged, so build or copy it again")
}

/// The `width`-byte integer at `offset` in a record whose length the caller has checked.
pub(super) fn field(record: &[u8], offset: usize, width: usize) -> u64 {
    let bytes = record.iter().skip(offset).take(width).rev();
    bytes.fold(0, |value, &byte| value << 8 | u64::from(byte))
}
