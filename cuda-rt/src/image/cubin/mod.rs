//! The bounds of a cubin, which is a 64-bit little-endian ELF file.
//!
//! This file checks the header and the segments, `sections` the section table, and `tables` the
//! sections that hold indices and offsets.

mod sections;
mod tables;

use sections::{SECTION_SIZE, Sections};

use super::Symbols;
use super::region::{damaged, field, region};

pub(super) const MAGIC: &[u8] = b"\x7fELF";

const EM_CUDA: u64 = 190;
/// In this version of the ABI, one of these bits of the header's flags gives the form of the code.
const ABI_WITH_CODE_FORMS: u8 = 8;
const CODE_FORMS: u8 = 0b111;
const HEADER_SIZE: u64 = 64;
const SEGMENT_SIZE: usize = 56;

/// In a 16-bit count or index: the real value is kept elsewhere, in a wider field.
const EXTENDED: u64 = 0xffff;

/// The length of the hexadecimal checksum that goes before a cubin in CuPy's kernel cache.
const CUPY_CHECKSUM_SIZE: usize = 40;

/// The cubin in a file of CuPy's kernel cache. Other bytes are returned as they are.
pub(super) fn without_cupy_checksum(bytes: &[u8]) -> &[u8] {
    match bytes.split_at_checked(CUPY_CHECKSUM_SIZE) {
        Some((checksum, cubin))
            if checksum.iter().all(u8::is_ascii_hexdigit) && cubin.starts_with(MAGIC) =>
        {
            cubin
        }
        _ => bytes,
    }
}

/// Whether just the last byte of the section or segment table is missing. CuPy takes that byte for
/// a string's NUL, and leaves it off. It is the top byte of a 64-bit size, so it is always zero.
pub(super) fn lacks_last_zero(bytes: &[u8]) -> bool {
    let Some(header) = bytes.get(..HEADER_SIZE as usize) else { return false };
    let sections_end = field(header, 40, 8).checked_add(field(header, 60, 2) * SECTION_SIZE as u64);
    let segments_end = field(header, 32, 8).checked_add(field(header, 56, 2) * SEGMENT_SIZE as u64);
    [sections_end, segments_end].contains(&Some(bytes.len() as u64 + 1))
}

/// Checks that every index and offset of the cubin's tables leads to something inside `bytes`.
pub(super) fn check(bytes: &[u8]) -> Result<Symbols, String> {
    let header = region(bytes, 0, HEADER_SIZE, "the cubin's header")?;
    let machine = field(header, 18, 2);
    if machine != EM_CUDA {
        return Err(format!(
            "it is an ELF file for machine {machine}, not a cubin; \
             build it with `nvcc -cubin`, `-fatbin` or `-ptx`"
        ));
    }
    if !header.starts_with(b"\x7fELF\x02\x01") {
        return Err("it is not a 64-bit little-endian cubin; build it with CUDA 12 or later".into());
    }

    if header[8] == ABI_WITH_CODE_FORMS && (header[48] & CODE_FORMS).count_ones() > 1 {
        return Err(damaged("the header's flags name several forms of code"));
    }

    let offset = field(header, 40, 8);
    let stride = field(header, 58, 2);
    let first = table::<SECTION_SIZE>(bytes, offset, 1, stride, "section")?.as_flattened();
    // Section 0 is all zeros, but for the values that are too large for the header.
    let mut expected = [0; SECTION_SIZE];
    // A value of the header. If that is `escape`, the real one is the field of section 0 at `at`.
    let mut widened = |short: u64, escape: u64, at: usize, width: usize| {
        if short != escape {
            return short;
        }
        expected[at..][..width].copy_from_slice(&first[at..][..width]);
        field(first, at, width)
    };
    let section_count = widened(field(header, 60, 2), 0, 32, 8);
    let section_of_names = widened(field(header, 62, 2), EXTENDED, 40, 4);
    let segment_count = widened(field(header, 56, 2), EXTENDED, 44, 4);
    if first != expected {
        return Err(damaged("section 0 is not empty"));
    }

    let sections = Sections::new(bytes, table(bytes, offset, section_count, stride, "section")?);
    sections.check(section_of_names)?;
    if segment_count > 0 {
        let offset = field(header, 32, 8);
        let stride = field(header, 54, 2);
        for record in table::<SEGMENT_SIZE>(bytes, offset, segment_count, stride, "segment")? {
            let offset = field(record, 8, 8);
            let len = field(record, 32, 8);
            region(bytes, offset, len, "a segment of the cubin")?;
        }
    }
    tables::check(&sections, bytes.len())
}

/// The `count` records of a table. `of` names them in errors.
fn table<'a, const SIZE: usize>(
    bytes: &'a [u8],
    offset: u64,
    count: u64,
    stride: u64,
    of: &str,
) -> Result<&'a [[u8; SIZE]], String> {
    if stride != SIZE as u64 {
        let what = format!("the cubin's {of} headers have {stride} bytes each, not {SIZE}");
        return Err(damaged(what));
    }
    let len = count.saturating_mul(stride);
    let table = region(bytes, offset, len, format_args!("the cubin's {of} table"))?;
    Ok(table.as_chunks().0)
}
