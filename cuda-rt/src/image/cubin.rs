//! The bounds of a cubin, which is a 64-bit little-endian ELF file.

use super::region::{damaged, field, region};

pub(super) const MAGIC: &[u8] = b"\x7fELF";

const EM_CUDA: u64 = 190;
const HEADER_SIZE: u64 = 64;
const SECTION_SIZE: usize = 64;
const SEGMENT_SIZE: usize = 56;
const SYMBOL_SIZE: usize = 24;

/// In a 16-bit field: the real value is in section 0.
const EXTENDED: u64 = 0xffff;
/// Section indices from here on have special meanings.
const SHN_LORESERVE: u64 = 0xff00;

const SHT_NULL: u64 = 0;
const SHT_SYMTAB: u64 = 2;
const SHT_STRTAB: u64 = 3;
/// `SHT_NOBITS`, and NVIDIA's types for global, local, shared and reserved shared memory. Their
/// sizes count device memory, and they take no room in the file.
const WITHOUT_CONTENTS: [u64; 5] = [8, 0x7000_0007, 0x7000_0009, 0x7000_000a, 0x7000_0015];

struct Section<'a> {
    name: u64,
    kind: u64,
    link: u64,
    contents: &'a [u8],
}

/// Checks that every table, section, segment and name lies inside `bytes`.
pub(super) fn check(bytes: &[u8]) -> Result<(), String> {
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

    let (offset, stride) = (field(header, 40, 8), field(header, 58, 2));
    let first = table::<SECTION_SIZE>(bytes, offset, 1, stride, "section")?.as_flattened();
    let count = match field(header, 60, 2) {
        0 => field(first, 32, 8),
        count => count,
    };
    let sections = table::<SECTION_SIZE>(bytes, offset, count, stride, "section")?
        .iter()
        .enumerate()
        .map(|(index, record)| section(bytes, index, record))
        .collect::<Result<Vec<_>, _>>()?;
    let names = match field(header, 62, 2) {
        EXTENDED => strings(&sections, field(first, 40, 4))?,
        index => strings(&sections, index)?,
    };
    if let Some(index) = sections.iter().position(|s| s.name >= names) {
        return Err(damaged(format!("section {index} has no name")));
    }
    let mut symbol_tables = sections.iter().filter(|s| s.kind == SHT_SYMTAB);
    if let Some(symbols) = symbol_tables.next() {
        check_symbols(symbols, &sections)?;
    }
    if symbol_tables.next().is_some() {
        return Err(damaged("the cubin has several symbol tables"));
    }

    let count = match field(header, 56, 2) {
        0 => return Ok(()),
        EXTENDED => field(first, 44, 4),
        count => count,
    };
    let (offset, stride) = (field(header, 32, 8), field(header, 54, 2));
    for record in table::<SEGMENT_SIZE>(bytes, offset, count, stride, "segment")? {
        let (offset, len) = (field(record, 8, 8), field(record, 32, 8));
        region(bytes, offset, len, "a segment of the cubin")?;
    }
    Ok(())
}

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

fn section<'a>(bytes: &'a [u8], index: usize, record: &[u8]) -> Result<Section<'a>, String> {
    let kind = field(record, 4, 4);
    let contents = if (index, kind) == (0, SHT_NULL) || WITHOUT_CONTENTS.contains(&kind) {
        &[]
    } else {
        let (offset, len) = (field(record, 24, 8), field(record, 32, 8));
        region(bytes, offset, len, format_args!("section {index}"))?
    };
    Ok(Section { name: field(record, 0, 4), kind, link: field(record, 40, 4), contents })
}

/// The length of the string table in section `index`. A string that starts in it ends in it.
fn strings(sections: &[Section], index: u64) -> Result<u64, String> {
    match sections.get(index as usize) {
        Some(table) if table.kind == SHT_STRTAB && table.contents.ends_with(&[0]) => {
            Ok(table.contents.len() as u64)
        }
        _ => Err(damaged(format!("section {index} is not a string table"))),
    }
}

fn check_symbols(symbols: &Section, sections: &[Section]) -> Result<(), String> {
    let names = strings(sections, symbols.link)?;
    let missing = sections.len() as u64..SHN_LORESERVE;
    let (symbols, _) = symbols.contents.as_chunks::<SYMBOL_SIZE>();
    let stray =
        |s: &[u8; SYMBOL_SIZE]| field(s, 0, 4) >= names || missing.contains(&field(s, 6, 2));
    match symbols.iter().position(stray) {
        Some(index) => Err(damaged(format!("symbol {index} points outside the cubin"))),
        None => Ok(()),
    }
}
