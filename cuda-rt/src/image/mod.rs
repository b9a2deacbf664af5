//! PTX, cubins, fatbins and Tile IR, checked before the driver sees them.
//!
//! The driver takes an image as a pointer with no length, and believes the offsets inside it. So an
//! [`Image`] is an aligned copy that ends with NUL, and whose tables, sections and names are known
//! to lie inside it. What the sections say, machine code included, is for the driver to judge.

mod cubin;
mod fatbin;
mod ptx;
mod region;
mod symbols;
#[cfg(test)]
mod tests;
mod tile_ir;

use std::ffi::c_void;
use std::path::Path;
use std::sync::Arc;

use cuda_sys::Library;
pub(crate) use symbols::Symbols;

use crate::error::{Error, ErrorKind, Result};
use crate::text;

/// The most bytes that an image, or an unpacked entry of a fatbin, may have.
const LIMIT: usize = 1 << 30;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Cubin,
    Fatbin,
    TileIr,
    Ptx,
}

impl Format {
    /// What starts like no binary format is taken for PTX.
    pub(crate) fn of(bytes: &[u8]) -> Self {
        let binary = [
            (cubin::MAGIC, Self::Cubin),
            (fatbin::MAGIC, Self::Fatbin),
            (tile_ir::MAGIC, Self::TileIr),
        ];
        binary.iter().find(|(magic, _)| bytes.starts_with(magic)).map_or(Self::Ptx, |it| it.1)
    }
}

/// An image that the driver can be given.
pub(crate) struct Image {
    words: Vec<u64>,
    #[cfg_attr(not(feature = "link"), expect(dead_code))]
    len: usize,
    ptx_version: Option<(u32, u32)>,
    symbols: Arc<Symbols>,
}

impl Image {
    /// Checks and copies `bytes`, which may have any alignment.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        Self::check(bytes).map_err(|why| {
            let message = format!("the {}-byte image is refused: {why}", bytes.len());
            Error::new(ErrorKind::InvalidImage, "Module::load", message)
        })
    }

    /// Reads and checks a file.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let error = |kind, message| Error::new(kind, "Module::load_file", message);
        let refused = |why| {
            let message = format!("{} is refused: {why}", path.display());
            error(ErrorKind::InvalidImage, message)
        };
        let bytes = text::read(path, LIMIT).map_err(|why| match why.kind() {
            std::io::ErrorKind::FileTooLarge => refused(why.to_string()),
            _ => error(ErrorKind::Io, format!("cannot read {}: {why}", path.display())),
        })?;
        Self::check(&bytes).map_err(refused)
    }

    /// The start of the image, valid while `self` lives.
    pub(crate) fn as_ptr(&self) -> *const c_void {
        self.words.as_ptr().cast()
    }

    /// The version of the image's PTX, or of the newest PTX in a fatbin.
    pub(crate) fn ptx_version(&self) -> Option<(u32, u32)> {
        self.ptx_version
    }

    /// The checked bytes, and the NUL that follows them if they are PTX.
    #[cfg(feature = "link")]
    pub(crate) fn contents(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)
            [..self.len + usize::from(Format::of(bytemuck::cast_slice(&self.words)) == Format::Ptx)]
    }

    /// The names that the image defines and needs.
    pub(crate) fn symbols(&self) -> Arc<Symbols> {
        self.symbols.clone()
    }

    /// The error says why the image is refused.
    pub(crate) fn check(bytes: &[u8]) -> Result<Self, String> {
        match Format::of(bytes) {
            _ if bytes.len() > LIMIT => Err(text::over(LIMIT)),
            Format::Cubin => Self::copy(bytes, None, cubin::check(bytes)?),
            Format::Fatbin => Self::copy(bytes, fatbin::check(bytes)?, Symbols::default()),
            Format::TileIr => {
                tile_ir::check(bytes, Library::Driver.load().ok().and_then(|it| it.version()))?;
                Self::copy(bytes, None, Symbols::default())
            }
            Format::Ptx => {
                let foreign = |why| format!("{}: {why}", ptx::FOREIGN);
                let mut text = text::clean(bytes).map_err(foreign)?;
                let (version, symbols) = ptx::prepare(&mut text)?;
                Self::copy(&text, Some(version), symbols)
            }
        }
    }

    fn copy(
        bytes: &[u8],
        ptx_version: Option<(u32, u32)>,
        symbols: Symbols,
    ) -> Result<Self, String> {
        // Rounding down and adding a word leaves room for at least one NUL.
        let len = bytes.len() / size_of::<u64>() + 1;
        let mut words = Vec::new();
        words.try_reserve_exact(len).map_err(|_| "the host has too little memory to copy it")?;
        words.resize(len, 0);
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        Ok(Self { words, len: bytes.len(), ptx_version, symbols: Arc::new(symbols) })
    }
}
