//! Each check in turn, on small images built here. Real compilers' output is in the stand-in suite.

use super::*;

const PTX: &str = "// a {\n/* b ( */ .version 8.3\n.target sm_80\n.file 1 \"c{\\\".cu\"\n\
                   .entry k(.param .u64 p)\n{\n  { ret; }\n}\n";

/// Where the parts of [`cubin`] are.
const STRINGS: usize = 64;
const SYMBOL: usize = 72;
const SEGMENT: usize = 96;
const SECTIONS: usize = 152;

/// Where the entries of [`fatbin`] are.
const PACKED_PTX: usize = 16;
const PLAIN_CUBIN: usize = PACKED_PTX + 64 + 8;

/// Writes each `(offset, width, value)`.
fn with(mut bytes: Vec<u8>, fields: &[(usize, usize, u64)]) -> Vec<u8> {
    for &(offset, width, value) in fields {
        bytes[offset..][..width].copy_from_slice(&value.to_le_bytes()[..width]);
    }
    bytes
}

fn section(index: usize) -> usize {
    SECTIONS + 64 * index
}

/// Strings, one symbol, one segment, and a large section with no contents.
fn cubin() -> Vec<u8> {
    let mut bytes = b"\x7fELF\x02\x01".to_vec();
    bytes.resize(section(4), 0);
    let fields = [
        (18, 2, 190),
        (32, 8, SEGMENT as u64),
        (40, 8, SECTIONS as u64),
        (54, 2, 56),
        (56, 2, 1),
        (58, 2, 64),
        (60, 2, 4),
        (62, 2, 1),
        (section(1) + 4, 4, 3),
        (section(1) + 24, 8, STRINGS as u64),
        (section(1) + 32, 8, 8),
        (section(2) + 4, 4, 2),
        (section(2) + 24, 8, SYMBOL as u64),
        (section(2) + 32, 8, 24),
        (section(2) + 40, 4, 1),
        (section(3) + 4, 4, 8),
        (section(3) + 32, 8, 1 << 40),
    ];
    with(bytes, &fields)
}

fn fatbin() -> Vec<u8> {
    let bytes = [vec![0; PLAIN_CUBIN + 64], cubin()].concat();
    let fields = [
        (0, 4, 0xba55_ed50),
        (4, 2, 1),
        (6, 2, 16),
        (8, 8, bytes.len() as u64 - 16),
        (PACKED_PTX, 2, 1),
        (PACKED_PTX + 4, 4, 64),
        (PACKED_PTX + 8, 8, 8),
        (PACKED_PTX + 16, 4, 7),
        (PACKED_PTX + 24, 2, 5),
        (PACKED_PTX + 26, 2, 9),
        (PACKED_PTX + 56, 8, 4000),
        (PLAIN_CUBIN, 2, 2),
        (PLAIN_CUBIN + 4, 4, 64),
        (PLAIN_CUBIN + 8, 8, cubin().len() as u64),
    ];
    with(bytes, &fields)
}

fn contents(image: &Image) -> &[u8] {
    bytemuck::cast_slice(&image.words)
}

#[track_caller]
fn assert_refused(bytes: &[u8], reason: &str) {
    let Err(error) = Image::parse(bytes) else {
        panic!("accepted, but expected: {reason}");
    };
    assert_eq!(error.kind(), ErrorKind::InvalidImage);
    assert!(error.to_string().contains(reason), "{error}");
}

#[test]
fn an_image_of_any_length_is_copied_whole_and_ends_with_nul() {
    for padding in 0..8 {
        let text = PTX.to_owned() + &" ".repeat(padding);
        for bytes in [text.into_bytes(), [cubin(), vec![1; padding]].concat()] {
            let image = Image::parse(&bytes).unwrap();
            assert_eq!(contents(&image)[..=bytes.len()], [bytes, vec![0]].concat());
        }
    }
}

#[test]
fn the_ptx_version_is_reported() {
    let version = |bytes: &[u8]| Image::parse(bytes).unwrap().ptx_version();
    assert_eq!(version(PTX.as_bytes()), Some((8, 3)));
    assert_eq!(version(&fatbin()), Some((9, 5)));
    assert_eq!(version(&cubin()), None);
}

#[test]
fn accents_in_ptx_comments_are_hidden_from_the_driver() {
    let image = Image::parse(format!("// é\n{PTX}/* ü */").as_bytes()).unwrap();
    assert!(contents(&image).starts_with(format!("// ??\n{PTX}/* ?? */\0").as_bytes()));
}

#[test]
fn an_invisible_character_in_ptx_code_is_refused_with_its_line() {
    assert_refused(PTX.replace("ret;", "\u{a0}ret;").as_bytes(), "line 7 holds");
}

#[test]
fn what_is_not_cuda_is_refused() {
    assert_refused(b"", "empty");
    assert_refused(b"__global__ void k() {}", "compile CUDA source");
    assert_refused(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not PTX");
    // nvcc's wrapper around a fatbin holds a pointer, which the driver would follow.
    assert_refused(b"\xb1\x43\x62\x46\x01\0\0\0\x01\0\0\0\0\0\0\0", "not PTX");
    assert_refused(&with(cubin(), &[(18, 2, 62)]), "machine 62");
    assert_refused(b".version eight\n.target sm_80", "`.version 8.0`");
    assert_refused(b".version 8.0\n", "`.target sm_80`");
}

#[test]
fn ptx_cut_inside_a_block_is_refused() {
    for len in PTX.find("\n{").unwrap() + 2..PTX.len() - 1 {
        assert_refused(&PTX.as_bytes()[..len], "line 6 opens");
    }
    assert_refused(format!("{PTX}/* a").as_bytes(), "line 9 opens");
    assert_refused(format!("{PTX}.entry j(").as_bytes(), "line 9 opens");
}

#[test]
fn every_truncation_of_a_binary_image_is_refused() {
    for bytes in [cubin(), fatbin()] {
        for len in 4..bytes.len() {
            assert_refused(&bytes[..len], "truncated");
        }
    }
}

#[test]
fn a_cubin_that_points_outside_itself_is_refused() {
    for (field, reason) in [
        ((4, 1, 1), "64-bit"),
        ((32, 8, u64::MAX), "segment table"),
        ((40, 8, u64::MAX), "section table"),
        ((54, 2, 4096), "segment headers"),
        ((56, 2, 9), "segment table"),
        ((58, 2, 4096), "section headers"),
        ((60, 2, 5), "section table"),
        ((62, 2, 4), "section 4 is not a string table"),
        ((STRINGS + 7, 1, 1), "section 1 is not a string table"),
        ((SYMBOL, 4, 8), "symbol 0"),
        ((SYMBOL + 6, 2, 4), "symbol 0"),
        ((SEGMENT + 32, 8, 4096), "a segment"),
        ((section(2), 4, 8), "section 2 has no name"),
        ((section(2) + 24, 8, u64::MAX), "section 2 takes"),
        ((section(2) + 40, 4, 3), "section 3 is not a string table"),
        ((section(3) + 4, 4, 0), "section 3 takes"),
        ((section(3) + 4, 4, 0x7000_0008), "section 3 takes"),
    ] {
        assert_refused(&with(cubin(), &[field]), reason);
    }
    let second = [(section(3) + 4, 4, 2), (section(3) + 32, 8, 0)];
    assert_refused(&with(cubin(), &second), "several symbol tables");
}

#[test]
fn counts_too_large_for_the_header_come_from_section_zero() {
    let extended = |sections| {
        let header = [(56, 2, 0xffff), (60, 2, 0), (62, 2, 0xffff)];
        let first = [(32, 8, sections), (40, 4, 1), (44, 4, 1)];
        let first = first.map(|(offset, width, value)| (SECTIONS + offset, width, value));
        with(with(cubin(), &header), &first)
    };
    assert!(Image::parse(&extended(4)).is_ok());
    assert_refused(&extended(1 << 58), "section table");
}

#[test]
fn a_fatbin_that_points_outside_itself_is_refused() {
    for (field, reason) in [
        ((4, 2, 2), "version 2"),
        ((6, 2, 8), "8-byte header"),
        ((8, 8, u64::MAX), "body"),
        ((8, 8, 80), "entry 1 of the fatbin, the header"),
        ((PACKED_PTX + 4, 4, 0), "only 0 bytes"),
        ((PACKED_PTX + 8, 8, u64::MAX), "the payload takes"),
        ((PACKED_PTX + 16, 4, 9), "the compressed payload"),
        ((PACKED_PTX + 20, 4, 4096), "options"),
        ((PACKED_PTX + 36, 4, 4096), "the name"),
        ((PACKED_PTX + 56, 8, 1 << 40), "limit of 1024 MiB"),
        ((PLAIN_CUBIN + 64 + 60, 2, 5), "section table"),
    ] {
        assert_refused(&with(fatbin(), &[field]), reason);
    }
}

#[test]
fn an_image_past_the_limit_is_refused() {
    assert_refused(&vec![0; LIMIT + 1], "limit of 1024 MiB");
}
