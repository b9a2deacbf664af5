//! The generated modules of cuda-sys.

use crate::headers::{Header, Library};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Module {
    Driver,
    /// What both majors of the runtime share.
    Runtime,
    Runtime12,
    Runtime13,
    Nvrtc,
    OpenCl,
}

impl Module {
    pub const ALL: [Self; 6] =
        [Self::Driver, Self::Runtime, Self::Runtime12, Self::Runtime13, Self::Nvrtc, Self::OpenCl];

    /// The module that binds the whole of `header`.
    pub fn of(header: &Header) -> Self {
        match (header.library, header.version.major) {
            (Library::Driver, _) => Self::Driver,
            (Library::Runtime, 12) => Self::Runtime12,
            (Library::Runtime, _) => Self::Runtime13,
            (Library::Nvrtc, _) => Self::Nvrtc,
            (Library::OpenCl, _) => Self::OpenCl,
        }
    }

    /// Its path inside `cuda_sys`.
    pub fn path(self) -> &'static str {
        match self {
            Self::Runtime12 => "runtime::v12",
            Self::Runtime13 => "runtime::v13",
            _ => self.folder(),
        }
    }

    /// Its folder in `generated/`.
    pub fn folder(self) -> &'static str {
        match self {
            Self::Driver => "driver",
            Self::Runtime => "runtime",
            Self::Runtime12 => "runtime12",
            Self::Runtime13 => "runtime13",
            Self::Nvrtc => "nvrtc",
            Self::OpenCl => "opencl",
        }
    }

    /// What its `functions!` block says of where the symbols are: the library, and the only major.
    pub fn table(self) -> &'static str {
        match self {
            Self::Driver => "Driver, None",
            Self::Runtime => "Runtime, None",
            Self::Runtime12 => "Runtime, Some(12)",
            Self::Runtime13 => "Runtime, Some(13)",
            Self::Nvrtc => "Nvrtc, None",
            Self::OpenCl => "OpenCl, None",
        }
    }

    /// What its version numbers are versions of.
    pub fn product(self) -> &'static str {
        if self == Self::OpenCl { "OpenCL" } else { "CUDA" }
    }
}
