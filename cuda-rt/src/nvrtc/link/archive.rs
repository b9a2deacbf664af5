//! The bounds of a static library's members, which nvJitLink believes.

use crate::image::LIBRARY_MAGIC;

const HEADER_SIZE: usize = 60;
/// Where a member's header has its size, in decimal.
const SIZE_FIELD: std::ops::Range<usize> = 48..58;

/// `bytes` start with [`LIBRARY_MAGIC`].
pub(super) fn check(bytes: &[u8]) -> Result<(), String> {
    let mut at = LIBRARY_MAGIC.len();
    while at < bytes.len() {
        let Some(end) = end_of_member(bytes, at) else {
            return Err(format!("the library is truncated or damaged after byte {at}"));
        };
        at = end.next_multiple_of(2);
    }
    Ok(())
}

/// `None` unless the member whose header is at `start` lies inside `bytes`.
fn end_of_member(bytes: &[u8], start: usize) -> Option<usize> {
    let header = bytes.get(start..start + HEADER_SIZE)?;
    let size: usize = str::from_utf8(&header[SIZE_FIELD]).ok()?.trim_end().parse().ok()?;
    (start + HEADER_SIZE).checked_add(size).filter(|&end| end <= bytes.len())
}
