//! The generated modules of cuda-sys.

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
