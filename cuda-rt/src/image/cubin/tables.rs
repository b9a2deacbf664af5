//! The sections of a cubin that hold indices and offsets: symbols, relocations, attributes and notes.

use super::EXTENDED;
use super::sections::{Kind, SYMBOL_SIZE, Section, Sections};
use crate::image::region::{damaged, field, region};
use crate::image::symbols::{Names, Symbols};

const SHN_UNDEF: u64 = 0;
const SHN_ABS: u64 = 0xfff1;
const SHN_COMMON: u64 = 0xfff2;
const STB_GLOBAL: u8 = 1;
const STT_NOTYPE: u8 = 0;
const STT_FUNC: u8 = 2;
/// In `st_other`: the function is a kernel.
const STO_CUDA_ENTRY: u8 = 0x10;
/// In `st_other`: the variable is in shared memory. If it is undefined, the launch sizes it.
const STO_CUDA_SHARED: u8 = 0x40;

/// The undefined symbols that the driver supplies, by whole name and by prefix.
const BUILT_IN: [&[u8]; 4] = [b"vprintf", b"malloc", b"free", b"__assertfail"];
const BUILT_IN_PREFIXES: [&[u8]; 4] = [b"__cuda_syscall", b".nv.", b"__UDT", b"__UFT"];

/// The attribute format whose value has a length of its own.
const EIFMT_SVAL: u8 = 4;
/// The attributes whose value starts with a symbol's index: the parameters' bank, the frame size,
/// the least and greatest stack size, and the register count.
const ABOUT_A_SYMBOL: [u8; 5] = [0x0a, 0x11, 0x12, 0x23, 0x2f];
/// The attribute that lists the symbols of a function's external callees.
const EIATTR_EXTERNS: u8 = 0x0f;

/// The type of `.note.nv.tkinfo`: a version, five offsets, and the strings that they lead to.
const NOTE_TOOLKIT: u64 = 2000;
const TOOLKIT_STRINGS: usize = 24;

/// Checks each table of a cubin of `len` bytes, and gives the names in its symbol table.
pub(super) fn check(sections: &Sections, len: usize) -> Result<Symbols, String> {
    let mut found = Symbols::default();
    let mut table_budget = Budget(len);
    let mut name_budget = Budget(len);
    let wide = sections.iter().flatten().filter(|section| section.kind == Kind::SymbolSections);
    let wide: Vec<_> = wide.take(2).collect();
    for section in sections.iter() {
        let section = section?;
        let symbol_count =
            || Ok::<_, String>(sections.symbols_of(&section)?.symbols().len() as u64);
        match section.kind {
            Kind::Strings | Kind::Code | Kind::Uninitialized | Kind::Other => continue,
            Kind::Symbols => {
                let wide = wide.iter().find(|wide| wide.link() == section.index);
                check_symbols(sections, &section, wide.map_or(&[], |wide| wide.contents))?;
                if section.is_main_symbol_table() {
                    found =
                        read_names(&section, sections.strings(section.link())?, &mut name_budget)?;
                }
            }
            Kind::SymbolSections => _ = symbol_count()?,
            Kind::Relocations(size) => {
                let symbols = symbol_count()?;
                let target = sections.get(section.info())?;
                check_records(&section, size, "relocation", |record| {
                    let offset = field(record, 0, 8);
                    let symbol = field(record, 12, 4);
                    target.holds(offset, 1) && symbol < symbols
                })?;
            }
            Kind::CallGraph | Kind::Prototypes => {
                check_calls(&section, sections.symbols_of(&section)?.symbols())?;
            }
            Kind::Attributes => check_attributes(&section, Some(symbol_count()?))?,
            Kind::Compatibility => check_attributes(&section, None)?,
            Kind::Notes => check_notes(&section)?,
        }
        table_budget.spend(section.contents.len())?;
    }
    Ok(found)
}

/// How many more bytes may be read. Tables or names that overlap could otherwise cost the square
/// of the cubin's size.
struct Budget(usize);

impl Budget {
    fn spend(&mut self, bytes: usize) -> Result<(), String> {
        self.0 = self.0.checked_sub(bytes).ok_or_else(|| damaged("the cubin's tables overlap"))?;
        Ok(())
    }
}

/// Requires `fits` of each record of `size` bytes, which is a `what`.
fn check_records(
    section: &Section,
    size: usize,
    what: &str,
    mut fits: impl FnMut(&[u8]) -> bool,
) -> Result<(), String> {
    match section.contents.chunks_exact(size).position(|record| !fits(record)) {
        Some(index) => Err(stray(what, index, section)),
        None => Ok(()),
    }
}

fn stray(what: &str, index: usize, section: &Section) -> String {
    damaged(format!("{what} {index} of section {} points outside the cubin", section.index))
}

/// `wide` has 4 bytes for each symbol, if the cubin has too many sections for a 16-bit index.
fn check_symbols(sections: &Sections, table: &Section, wide: &[u8]) -> Result<(), String> {
    let names = sections.strings(table.link())?.len() as u64;
    let mut wide = wide.chunks_exact(4);
    check_records(table, SYMBOL_SIZE, "symbol", |symbol| {
        let offset = field(symbol, 8, 8);
        let len = field(symbol, 16, 8);
        let is_inside = |index| sections.get(index).is_ok_and(|home| home.holds(offset, len));
        let wide_index = wide.next();
        let has_home = match field(symbol, 6, 2) {
            SHN_UNDEF | SHN_ABS | SHN_COMMON => true,
            EXTENDED => wide_index.is_some_and(|index| is_inside(field(index, 0, 4))),
            index => is_inside(index),
        };
        let has_name = field(symbol, 0, 4) < names;
        has_name && has_home
    })
}

fn read_names(table: &Section, strings: &[u8], budget: &mut Budget) -> Result<Symbols, String> {
    let mut kernels = Names::default();
    let mut undefined = Names::default();
    let mut exported = Names::default();
    for symbol in table.symbols() {
        let is_global = symbol[4] >> 4 == STB_GLOBAL;
        let flags = symbol[5];
        let home = field(symbol, 6, 2);
        let is_defined = home != SHN_UNDEF;
        let is_kernel = is_defined && flags & STO_CUDA_ENTRY != 0;
        let is_exported = is_defined && is_global && home != SHN_COMMON;
        let is_needed = !is_defined && is_global && flags & STO_CUDA_SHARED == 0;
        if !(is_kernel || is_exported || is_needed) {
            continue;
        }
        let rest = strings.get(field(symbol, 0, 4) as usize..).unwrap_or_default();
        let name = rest.split(|&byte| byte == 0).next().unwrap_or_default();
        budget.spend(name.len())?;
        if is_kernel {
            kernels.push(name)?;
        }
        if is_exported && !is_built_in(name) {
            exported.push(name)?;
        }
        if is_needed && !is_built_in(name) {
            undefined.push(name)?;
        }
    }
    Ok(Symbols { kernels: Some(kernels), undefined, exported, ..Symbols::default() })
}

fn is_built_in(name: &[u8]) -> bool {
    BUILT_IN.contains(&name) || BUILT_IN_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// Each record starts with a symbol. In a call graph, records whose second word is -1, -2 and so on
/// start lists, and in list -1 the second word is the callee's symbol.
fn check_calls(section: &Section, symbols: &[[u8; SYMBOL_SIZE]]) -> Result<(), String> {
    let kind = |index: u64| symbols.get(index as usize).map(|symbol| symbol[4] & 0xf);
    let is_function = |index| matches!(kind(index), Some(STT_NOTYPE | STT_FUNC));
    let mut list = 0;
    check_records(section, 8, "function", |record| {
        let first = field(record, 0, 4);
        let second = field(record, 4, 4);
        if first == 0 && (second as i32) < 0 {
            list = second as i32;
            return true;
        }
        if list == -1 { is_function(first) && is_function(second) } else { kind(first).is_some() }
    })
}

/// Each attribute is a format, a number, and two bytes that are its value or its value's length.
fn check_attributes(section: &Section, symbols: Option<u64>) -> Result<(), String> {
    let mut rest = section.contents;
    let mut index = 0;
    while !rest.is_empty() {
        let stray = || stray("attribute", index, section);
        let (head, tail) = rest.split_first_chunk::<4>().ok_or_else(stray)?;
        let len = if head[0] == EIFMT_SVAL { field(head, 2, 2) as usize } else { 0 };
        let value = tail.get(..len).ok_or_else(stray)?;
        let indices = match head[1] {
            EIATTR_EXTERNS => value.len() / 4,
            number => usize::from(ABOUT_A_SYMBOL.contains(&number)),
        };
        let missing = |index: &[u8]| symbols.is_some_and(|count| field(index, 0, 4) >= count);
        if value.chunks(4).take(indices).any(missing) {
            return Err(stray());
        }
        rest = tail.get(len.next_multiple_of(4)..).unwrap_or_default();
        index += 1;
    }
    Ok(())
}

/// Each note is two lengths and a type, then its owner's name and its contents, each padded to 4.
fn check_notes(section: &Section) -> Result<(), String> {
    let mut rest = section.contents;
    let mut index = 0;
    while !rest.is_empty() {
        let part = |at, len| region(rest, at, len, "").map_err(|_| stray("note", index, section));
        let head = part(0, 12)?;
        let owner = part(12, field(head, 0, 4))?;
        let start = 12 + owner.len().next_multiple_of(4);
        let contents = part(start as u64, field(head, 4, 4))?;
        let terminated = |strings: &[u8], at: u64| {
            strings.get(at as usize..).is_some_and(|string| string.contains(&0))
        };
        let mut fits = terminated(owner, 0) && !contents.is_empty();
        if field(head, 8, 4) == NOTE_TOOLKIT {
            let strings = contents.get(TOOLKIT_STRINGS..).unwrap_or_default();
            let mut offsets = (4..TOOLKIT_STRINGS).step_by(4).map(|at| field(contents, at, 4));
            fits &= offsets.all(|at| terminated(strings, at));
        }
        if !fits {
            return Err(stray("note", index, section));
        }
        rest = rest.get(start + contents.len().next_multiple_of(4)..).unwrap_or_default();
        index += 1;
    }
    Ok(())
}
