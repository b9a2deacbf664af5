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

use cuda_sys::{Library, Loaded, signatures};
pub(crate) use symbols::Symbols;

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::text;

/// The most bytes that an image, or an unpacked entry of a fatbin, may have.
const LIMIT: usize = 1 << 30;

/// The first bytes of LTO-IR and of a static library, which only a linker takes.
pub(crate) const LTO_IR_MAGIC: &[u8] = b"\xed\x43\x4e\x7f";
pub(crate) const LIBRARY_MAGIC: &[u8] = b"!<arch>\n";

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
        let bytes = cubin::without_cupy_checksum(bytes);
        if bytes.starts_with(cubin::MAGIC) {
            Self::Cubin
        } else if bytes.starts_with(fatbin::MAGIC) {
            Self::Fatbin
        } else if bytes.starts_with(tile_ir::MAGIC) {
            Self::TileIr
        } else {
            Self::Ptx
        }
    }
}

/// An image that the driver can be given.
pub(crate) struct Image {
    /// The bytes and at least one NUL, in words for the sake of their alignment.
    words: Vec<u64>,
    /// The number of bytes in the image itself.
    len: usize,
    ptx_version: Option<(u32, u32)>,
    symbols: Arc<Symbols>,
    is_lto_only: bool,
}

impl Image {
    /// Checks and copies `bytes`, which may have any alignment.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        Self::check_loadable(bytes).map_err(|why| {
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
        Self::check_loadable(&bytes).map_err(refused)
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
    pub(crate) fn contents(&self) -> &[u8] {
        let bytes = bytemuck::cast_slice(&self.words);
        let is_text = Format::of(bytes) == Format::Ptx;
        &bytes[..self.len + usize::from(is_text)]
    }

    /// The names that the image defines and needs.
    pub(crate) fn symbols(&self) -> Arc<Symbols> {
        self.symbols.clone()
    }

    /// Whether the image is a fatbin that holds nothing but LTO-IR.
    pub(crate) fn is_lto_only(&self) -> bool {
        self.is_lto_only
    }

    /// Like [`Self::check`], and refuses what only a linker takes.
    fn check_loadable(bytes: &[u8]) -> Result<Self, String> {
        let unlinked =
            |what| format!("it is {what}, and must be linked first, with `nvrtc::Linker`");
        if bytes.starts_with(LTO_IR_MAGIC) {
            return Err(unlinked("LTO-IR"));
        }
        if bytes.starts_with(LIBRARY_MAGIC) {
            return Err(unlinked("a static library"));
        }
        let image = Self::check(bytes)?;
        if image.is_lto_only {
            return Err(unlinked("a fatbin of nothing but LTO-IR"));
        }
        Ok(image)
    }

    /// The error says why the image is refused.
    pub(crate) fn check(bytes: &[u8]) -> Result<Self, String> {
        let bytes = cubin::without_cupy_checksum(bytes);
        if bytes.len() > LIMIT {
            return Err(text::over(LIMIT));
        }
        let (bytes, trailer) = signatures::split(bytes).unwrap_or((bytes, ""));
        let mut trailer = trailer.to_owned();
        let (image, symbols) = match Format::of(bytes) {
            Format::Cubin => {
                let mut image = Self::copy(bytes, None)?;
                if cubin::lacks_last_zero(bytes) {
                    // The NUL after the copy stands in for the missing byte.
                    image.len += 1;
                }
                let symbols = cubin::check(&bytemuck::cast_slice(&image.words)[..image.len])?;
                (image, symbols)
            }
            Format::Fatbin => {
                let fatbin::Summary { newest_ptx, is_lto_only } = fatbin::check(bytes)?;
                (Self { is_lto_only, ..Self::copy(bytes, newest_ptx)? }, Symbols::default())
            }
            Format::TileIr => {
                let driver = Library::Driver.load().ok().and_then(Loaded::version);
                tile_ir::check(bytes, driver)?;
                (Self::copy(bytes, None)?, Symbols::default())
            }
            Format::Ptx => {
                let foreign = |why| format!("{}: {why}", ptx::FOREIGN);
                let mut text = text::clean(bytes).map_err(foreign)?;
                // In PTX that was saved with other line ends, or as UTF-16, the trailer shows only now.
                if trailer.is_empty()
                    && let Some((_, found)) = signatures::split(&text)
                {
                    trailer = found.to_owned();
                }
                let (version, symbols) = ptx::prepare(&mut text)?;
                (Self::copy(&text, Some(version))?, symbols)
            }
        };
        let symbols = Symbols { signatures: trailer, ..symbols };
        Ok(Self { symbols: Arc::new(symbols), ..image })
    }

    /// An image with no symbols yet.
    fn copy(bytes: &[u8], ptx_version: Option<(u32, u32)>) -> Result<Self, String> {
        // Rounding down and adding a word leaves room for at least one NUL.
        let len = bytes.len() / size_of::<u64>() + 1;
        let mut words = Vec::new();
        words.try_reserve_exact(len).map_err(|_| "the host has too little memory to copy it")?;
        words.resize(len, 0);
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        Ok(Self {
            words,
            len: bytes.len(),
            ptx_version,
            symbols: Arc::default(),
            is_lto_only: false,
        })
    }
}
