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
        (section(2) + 56, 8, 24),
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
fn ptx_keeps_its_signatures_in_every_saved_form() {
    let mut bytes = PTX.as_bytes().to_vec();
    signatures::append(&mut bytes, [("k".to_owned(), Ok("_Z1p".to_owned()))]);
    let text = String::from_utf8(bytes).unwrap();
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let with_crlf = text.replace('\n', "\r\n").into_bytes();
    let with_nul = format!("{text}\0").into_bytes();
    for saved in [text.into_bytes(), with_crlf, with_nul, utf16] {
        let symbols = Image::parse(&saved).unwrap().symbols();
        assert_eq!(signatures::find(&symbols.signatures, "k"), Some(Ok("_Z1p".into())));
    }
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
    // A cubin may lack its last zero.
    for bytes in [&cubin()[..cubin().len() - 1], &fatbin()] {
        for len in 4..bytes.len() {
            assert_refused(&bytes[..len], "truncated");
        }
    }
}

#[test]
fn a_cubin_as_cupy_saves_it_is_made_whole() {
    let whole = cubin();
    let short = &whole[..whole.len() - 1];
    for saved in [short.to_vec(), [&[b'e'; 40], short].concat()] {
        let image = Image::parse(&saved).unwrap();
        assert_eq!(contents(&image)[..image.len], whole);
    }
    // Here the last byte belongs to a section, and might have had any value.
    let with_table = cubin_with_table(0x7000_0002, 0, 8, &[0, 77]);
    assert_refused(&with_table[..with_table.len() - 1], "truncated");
}

#[test]
fn what_only_a_linker_takes_is_sent_there() {
    let lto_only = with(fatbin(), &[(PACKED_PTX, 2, 8), (PLAIN_CUBIN, 2, 8)]);
    for bytes in [&lto_only, LTO_IR_MAGIC, LIBRARY_MAGIC] {
        assert_refused(bytes, "must be linked first");
    }
    assert!(Image::parse(&with(fatbin(), &[(PACKED_PTX, 2, 8)])).is_ok());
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
        ((section(0) + 4, 4, 1), "section 0 is not empty"),
        ((section(0) + 32, 8, 4), "section 0 is not empty"),
        ((section(2), 4, 8), "section 2 has no name"),
        ((section(2) + 44, 4, 2), "section 2 refers"),
        ((section(2) + 56, 8, 0), "wrong size"),
        ((section(3) + 40, 4, 4), "section 3 refers"),
        ((section(3) + 44, 4, 4), "section 3 refers"),
        ((section(3) + 48, 8, 3), "alignment"),
        ((section(2) + 24, 8, u64::MAX), "section 2 takes"),
        ((section(2) + 40, 4, 3), "section 3 is not a string table"),
        ((section(3) + 4, 4, 0), "section 3 takes"),
        ((section(3) + 4, 4, 0x7000_0008), "section 3 takes"),
    ] {
        assert_refused(&with(cubin(), &[field]), reason);
    }
    assert_refused(&with(cubin(), &[(8, 1, 8), (48, 1, 0xff)]), "several forms of code");
    let second = [(section(3) + 4, 4, 2), (section(3) + 32, 8, 0), (section(3) + 56, 8, 24)];
    assert_refused(&with(cubin(), &second), "several symbol tables");
}

/// [`cubin`] with a fifth section, of this type and about section `info`, that holds these words.
fn cubin_with_table(kind: u64, info: u64, stride: u64, words: &[u32]) -> Vec<u8> {
    let contents: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    let fields = [
        (60, 2, 5),
        (section(4) + 4, 4, kind),
        (section(4) + 24, 8, section(5) as u64),
        (section(4) + 32, 8, contents.len() as u64),
        (section(4) + 40, 4, 2),
        (section(4) + 44, 4, info),
        (section(4) + 56, 8, stride),
    ];
    with([cubin(), vec![0; 64], contents].concat(), &fields)
}

#[test]
fn a_table_is_refused_once_an_index_or_offset_is_one_too_large() {
    // The type, `sh_info` and record size, then the words, and those of them that are at their limit.
    type Table = ((u64, u64, u64), &'static [u32], &'static [usize], &'static str);
    let tables: [Table; 8] = [
        ((4, 1, 24), &[7, 0, 0, 0, 0, 0], &[0, 1, 3], "relocation 0"),
        ((9, 1, 16), &[0, 0, 0, 0, 7, 0, 0, 0], &[4, 7], "relocation 1"),
        ((0x7000_0000, 0, 0), &[0x00ff_1b03, 0x0008_2f04, 0, 32], &[2], "attribute 1"),
        ((0x7000_0000, 0, 0), &[0x0008_0f04, 0, 0], &[1, 2], "attribute 0"),
        ((0x7000_0001, 0, 8), &[0, u32::MAX, 0, 0], &[2, 3], "function 1"),
        ((0x7000_0002, 0, 8), &[0, 77], &[0], "function 0"),
        ((7, 0, 0), &[4, 4, 1000, 0x41, 0], &[0, 1], "note 0"),
        ((7, 0, 0), &[4, 28, 2000, 0x41, 2, 3, 3, 3, 3, 3, 0], &[5, 9], "note 0"),
    ];
    for ((kind, info, stride), words, at_limit, reason) in tables {
        Image::parse(&cubin_with_table(kind, info, stride, words)).map(drop).expect(reason);
        for &index in at_limit {
            let mut words = words.to_vec();
            words[index] += 1;
            assert_refused(&cubin_with_table(kind, info, stride, &words), reason);
        }
    }
    let call = cubin_with_table(0x7000_0001, 0, 8, &[0, u32::MAX, 0, 0]);
    let of_a_section = [(SYMBOL + 4, 1, 3)];
    assert_refused(&with(call, &of_a_section), "function 1");
    assert_refused(&cubin_with_table(0x7000_0086, 0, 0, &[0x0005_0b04, 0]), "attribute 0");
    assert_refused(&cubin_with_table(0x7000_0000, 1, 0, &[]), "section 4 refers");
    let past_its_section = [(SYMBOL + 6, 2, 1), (SYMBOL + 8, 8, 4), (SYMBOL + 16, 8, 5)];
    assert_refused(&with(cubin(), &past_its_section), "symbol 0");
}

#[test]
fn tables_that_overlap_are_refused_before_they_cost_more_than_the_cubin() {
    let cubin = cubin_with_table(0x7000_0086, 0, 0, &[1; 1000]);
    let mut twice = cubin.clone();
    twice.copy_within(section(4)..section(5), section(3));
    assert!(Image::parse(&cubin).is_ok());
    assert_refused(&twice, "overlap");
}

#[test]
fn a_cubin_tells_its_kernels_from_what_it_lacks() {
    let names = |name: &[u8; 4], binding: u64, flags: u64, section: u64| {
        let name = u32::from_le_bytes(*name).into();
        let fields = [(STRINGS, 4, name), (SYMBOL + 4, 1, binding << 4), (SYMBOL + 5, 1, flags)];
        let bytes = with(with(cubin(), &fields), &[(SYMBOL + 6, 2, section)]);
        let symbols = Image::parse(&bytes).unwrap().symbols();
        [symbols.kernels.as_ref().unwrap(), &symbols.undefined]
            .map(|names| String::from_iter(names.iter()))
    };
    assert_eq!(names(b"blur", 1, 0x10, 3), ["blur", ""]);
    assert_eq!(names(b"blur", 1, 0x10, 0), ["", "blur"]);
    // A device function, a weak symbol, dynamic shared memory, and one of the driver's own.
    for none in [
        names(b"blur", 1, 0, 3),
        names(b"blur", 2, 0, 0),
        names(b"tile", 1, 0x40, 0),
        names(b"free", 1, 0, 0),
    ] {
        assert_eq!(none, ["", ""]);
    }
}

#[test]
fn ptx_lists_the_kernels_that_it_defines() {
    let more = ".extern .entry theirs();\n// .entry no\n.func f() {}\n.weak .entry\n  $a$1 {}";
    let symbols = Image::parse(format!("{PTX}{more}").as_bytes()).unwrap().symbols();
    assert_eq!(Vec::from_iter(symbols.kernels.as_ref().unwrap().iter()), ["k", "$a$1"]);
}

#[test]
fn tile_ir_is_bounded_and_needs_a_driver_that_loads_it() {
    // A section of 130 bytes that is aligned to 32, and one of 1 byte.
    let head = b"\x7fTileIR\0\x0d\x01\0\0\x82\x82\x01\x20";
    let bytes = [&head[..], &[0xcb; 16], &[7; 130], b"\x01\x01\x07\0"].concat();
    let check =
        |bytes: &[u8], minor| tile_ir::check(bytes, Some(cuda_sys::Version::new(13, minor)));
    assert_eq!(check(&bytes, 1), Ok(()));
    assert!(check(&bytes, 0).unwrap_err().contains("needs a CUDA 13.1 driver"));
    for len in tile_ir::MAGIC.len()..bytes.len() {
        assert_refused(&bytes[..len], "truncated");
    }
    assert_refused(&with(bytes, &[(15, 1, 0)]), "aligned to 0");
    assert_refused(&[&head[..13], &[0xff; 20]].concat(), "does not end");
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
