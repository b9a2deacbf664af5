//! A cubin's section table, and the links between its sections.

use crate::image::region::{damaged, field, region};

pub(super) const SECTION_SIZE: usize = 64;
pub(super) const SYMBOL_SIZE: usize = 24;

const SHT_PROGBITS: u64 = 1;
const SHT_SYMTAB: u64 = 2;
const SHT_STRTAB: u64 = 3;
const SHT_RELA: u64 = 4;
const SHT_NOTE: u64 = 7;
const SHT_NOBITS: u64 = 8;
const SHT_REL: u64 = 9;
const SHT_SYMTAB_SHNDX: u64 = 18;
const SHT_CUDA_CAPMERC: u64 = 0x7000_0016;
const SHF_EXECINSTR: u64 = 4;
const SHF_INFO_LINK: u64 = 0x40;

/// What a section holds. Types from 0x7000_0000 are NVIDIA's. From sm_100 on, a cubin has each of
/// its tables a second time, under another type, for the code in its `.nv.capmerc` sections.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Strings,
    Symbols,
    /// For each symbol, the section index that is too large for its own field.
    SymbolSections,
    /// Records of this many bytes.
    Relocations(usize),
    Notes,
    /// `.nv.info`: the attributes of functions.
    Attributes,
    /// `.nv.compat`: attributes of the whole cubin, which name no symbol.
    Compatibility,
    CallGraph,
    Prototypes,
    Code,
    /// Global, local or shared memory, which takes no room in the file.
    Uninitialized,
    Other,
}

impl Kind {
    fn of(record: &[u8]) -> Self {
        match field(record, 4, 4) {
            SHT_PROGBITS if field(record, 8, 8) & SHF_EXECINSTR != 0 => Self::Code,
            SHT_CUDA_CAPMERC => Self::Code,
            SHT_SYMTAB | 0x7000_0085 => Self::Symbols,
            SHT_STRTAB => Self::Strings,
            SHT_RELA | 0x7000_0082 => Self::Relocations(24),
            SHT_NOTE => Self::Notes,
            SHT_NOBITS | 0x7000_0007 | 0x7000_0009 | 0x7000_000a | 0x7000_0015 => {
                Self::Uninitialized
            }
            SHT_REL => Self::Relocations(16),
            SHT_SYMTAB_SHNDX => Self::SymbolSections,
            0x7000_0000 | 0x7000_0083 => Self::Attributes,
            0x7000_0001 | 0x7000_008a => Self::CallGraph,
            0x7000_0002 | 0x7000_008b => Self::Prototypes,
            0x7000_0086 => Self::Compatibility,
            _ => Self::Other,
        }
    }

    /// The size of each record, for a table whose records are all alike.
    fn record_size(self) -> Option<usize> {
        match self {
            Self::Symbols => Some(SYMBOL_SIZE),
            Self::Relocations(size) => Some(size),
            Self::CallGraph | Self::Prototypes => Some(8),
            Self::SymbolSections => Some(4),
            _ => None,
        }
    }
}

/// One section, whose contents lie inside the cubin.
pub(super) struct Section<'a> {
    pub(super) index: u64,
    pub(super) kind: Kind,
    pub(super) contents: &'a [u8],
    record: &'a [u8],
}

impl Section<'_> {
    /// Whether a symbol or a relocation may cover these bytes of the section.
    pub(super) fn holds(&self, offset: u64, len: u64) -> bool {
        // Offsets into encoded code count its decoded bytes. Before linking, the value of a symbol
        // in uninitialized memory is its alignment.
        field(self.record, 4, 4) == SHT_CUDA_CAPMERC
            || self.kind == Kind::Uninitialized
            || offset.saturating_add(len) <= self.contents.len() as u64
    }

    /// `sh_link`: the section of a symbol table's strings, or of another table's symbols.
    pub(super) fn link(&self) -> u64 {
        field(self.record, 40, 4)
    }

    /// `sh_info`: mostly, the section that this one is about.
    pub(super) fn info(&self) -> u64 {
        field(self.record, 44, 4)
    }

    /// Whether this is the symbol table by which the driver finds names.
    pub(super) fn is_main_symbol_table(&self) -> bool {
        field(self.record, 4, 4) == SHT_SYMTAB
    }

    pub(super) fn symbols(&self) -> &[[u8; SYMBOL_SIZE]] {
        self.contents.as_chunks().0
    }
}

/// The section table. It is read in place, so checking it takes no memory.
pub(super) struct Sections<'a> {
    bytes: &'a [u8],
    records: &'a [[u8; SECTION_SIZE]],
    /// The index of the main symbol table, or 0.
    symbol_table: u64,
}

impl<'a> Sections<'a> {
    pub(super) fn new(bytes: &'a [u8], records: &'a [[u8; SECTION_SIZE]]) -> Self {
        let symbol_table = records.iter().position(|record| field(record, 4, 4) == SHT_SYMTAB);
        Self { bytes, records, symbol_table: symbol_table.unwrap_or(0) as u64 }
    }

    pub(super) fn get(&self, index: u64) -> Result<Section<'a>, String> {
        let record = self.records.get(index as usize);
        let record = record.ok_or_else(|| damaged(format!("there is no section {index}")))?;
        let kind = Kind::of(record);
        let contents = if index == 0 || kind == Kind::Uninitialized {
            &[]
        } else {
            let offset = field(record, 24, 8);
            let len = field(record, 32, 8);
            region(self.bytes, offset, len, format_args!("section {index}"))?
        };
        Ok(Section { index, kind, contents, record })
    }

    /// Every section but the empty first.
    pub(super) fn iter(&self) -> impl Iterator<Item = Result<Section<'a>, String>> {
        (1..self.records.len() as u64).map(|index| self.get(index))
    }

    /// The string table in section `index`. A string that starts in it ends in it.
    pub(super) fn strings(&self, index: u64) -> Result<&'a [u8], String> {
        match self.get(index) {
            Ok(table) if table.kind == Kind::Strings && table.contents.ends_with(&[0]) => {
                Ok(table.contents)
            }
            _ => Err(damaged(format!("section {index} is not a string table"))),
        }
    }

    /// The symbol table that `section` links to, or else the main one. NVIDIA's tools may leave the
    /// link out, and with debug information CUDA 12.0 gets it wrong.
    pub(super) fn symbols_of(&self, section: &Section) -> Result<Section<'a>, String> {
        let table = |index| self.get(index).ok().filter(|table| table.kind == Kind::Symbols);
        let symbols = table(section.link()).or_else(|| table(self.symbol_table));
        symbols.ok_or_else(|| damaged(format!("section {} has no symbol table", section.index)))
    }

    /// Checks each section's header. Section `names` holds their names.
    pub(super) fn check(&self, names: u64) -> Result<(), String> {
        let names = self.strings(names)?.len() as u64;
        for section in self.iter() {
            let section = section?;
            let refuse = |what| Err(damaged(format!("section {} {what}", section.index)));
            if field(section.record, 0, 4) >= names {
                return refuse("has no name");
            }
            let alignment = field(section.record, 48, 8);
            if alignment != 0 && !alignment.is_power_of_two() {
                return refuse("has an impossible alignment");
            }
            let stride = field(section.record, 56, 8);
            if let Some(size) = section.kind.record_size()
                && (stride != size as u64 || section.contents.len() % size != 0)
            {
                return refuse("has records of the wrong size");
            }
            if section.link() >= self.records.len() as u64 || !self.info_fits(&section)? {
                return refuse(
                    "refers to a section or symbol that is missing, or of the wrong kind",
                );
            }
            if section.is_main_symbol_table() && section.index != self.symbol_table {
                return Err(damaged("the cubin has several symbol tables"));
            }
        }
        Ok(())
    }

    /// Whether a section's `sh_info` is valid. Its meaning depends on the section's kind.
    fn info_fits(&self, section: &Section) -> Result<bool, String> {
        let info = section.info();
        let about = self.get(info).ok().map(|other| other.kind);
        let is_index = field(section.record, 8, 8) & SHF_INFO_LINK != 0;
        Ok(match section.kind {
            // How many of the symbols are local.
            Kind::Symbols => info <= section.symbols().len() as u64,
            // The function's symbol. The top byte may count its registers.
            Kind::Code => {
                let symbols = self.symbols_of(section)?;
                let symbol = symbols.symbols().get(info as usize & 0xff_ffff);
                let home = symbol.map(|symbol| field(symbol, 6, 2));
                home == Some(section.index) || home == Some(super::EXTENDED)
            }
            Kind::Relocations(_) => info != 0 && about.is_some(),
            Kind::Notes if !is_index && info == u32::MAX.into() => true,
            Kind::Notes => info == 0 || about == Some(Kind::Compatibility),
            // A function's own attributes, constants or memory.
            _ if is_index || (section.kind == Kind::Attributes && info != 0) => {
                about == Some(Kind::Code)
            }
            _ => about.is_some(),
        })
    }
}
