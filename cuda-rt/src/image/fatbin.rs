//! The bounds of a fatbin: a header, then entries that each have a header and a payload.
//!
//! Kinds of entry and of compression grow with each toolkit, so unknown ones are only bounded.

use super::region::{damaged, field, region};
use super::{LIMIT, cubin};

pub(super) const MAGIC: &[u8] = &0xba55_ed50_u32.to_le_bytes();

const HEADER_SIZE: u64 = 16;
const ENTRY_HEADER_SIZE: u64 = 64;

const KIND_PTX: u64 = 1;
const KIND_CUBIN: u64 = 2;
const KIND_LTO_IR: u64 = 8;

/// What a fatbin's entries have in common.
pub(super) struct Summary {
    pub(super) newest_ptx: Option<(u32, u32)>,
    pub(super) is_lto_only: bool,
}

/// Checks that every entry lies inside `bytes`.
pub(super) fn check(bytes: &[u8]) -> Result<Summary, String> {
    let header = region(bytes, 0, HEADER_SIZE, "the fatbin's header")?;
    let version = field(header, 4, 2);
    let header_len = field(header, 6, 2);
    if version != 1 || header_len < HEADER_SIZE {
        let what = format!("the fatbin has version {version} and a {header_len}-byte header");
        return Err(damaged(what));
    }
    let mut rest = region(bytes, header_len, field(header, 8, 8), "the fatbin's body")?;
    let mut summary = Summary { newest_ptx: None, is_lto_only: !rest.is_empty() };
    let mut index = 0;
    while !rest.is_empty() {
        let entry = entry(rest).map_err(|why| format!("in entry {index} of the fatbin, {why}"))?;
        let kind = field(entry, 0, 2);
        if kind == KIND_PTX {
            let minor = field(entry, 24, 2) as u32;
            let major = field(entry, 26, 2) as u32;
            summary.newest_ptx = summary.newest_ptx.max(Some((major, minor)));
        }
        summary.is_lto_only &= kind == KIND_LTO_IR;
        rest = &rest[entry.len()..];
        index += 1;
    }
    Ok(summary)
}

/// Checks the entry that `bytes` starts with, and gives all of it.
fn entry(bytes: &[u8]) -> Result<&[u8], String> {
    let header = region(bytes, 0, ENTRY_HEADER_SIZE, "the header")?;
    let header_len = field(header, 4, 4);
    if header_len < ENTRY_HEADER_SIZE {
        return Err(damaged(format!("the header has only {header_len} bytes")));
    }
    let payload = region(bytes, header_len, field(header, 8, 8), "the payload")?;
    let entry = &bytes[..header_len as usize + payload.len()];

    let name_offset = field(header, 32, 4);
    let name_len = field(header, 36, 4);
    region(entry, name_offset, name_len, "the name")?;
    region(entry, field(header, 20, 4), 0, "the list of options")?;

    let packed_len = field(header, 16, 4);
    let unpacked_len = field(header, 56, 8);
    region(payload, 0, packed_len, "the compressed payload")?;
    if unpacked_len > LIMIT as u64 {
        let over = crate::base::text::over(LIMIT);
        return Err(format!("the payload unpacks to {unpacked_len} bytes: {over}"));
    }
    if field(header, 0, 2) == KIND_CUBIN && packed_len == 0 {
        cubin::check(payload)?;
    }
    Ok(entry)
}
