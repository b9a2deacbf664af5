//! The generated modules of cuda-sys.

use crate::headers::Header;
use crate::libraries::{self, LIBRARIES, Library};

/// Each library has one module. The runtime has one more for each major, whose ABIs differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Module {
    pub library: &'static Library,
    /// The only CUDA major that the module serves.
    pub major: Option<u32>,
}

impl Module {
    pub const DRIVER: Self = Self::whole(libraries::DRIVER);
    /// What both majors of the runtime share.
    pub const RUNTIME: Self = Self::whole(libraries::RUNTIME);
    pub const RUNTIME_12: Self = Self { major: Some(12), ..Self::RUNTIME };
    pub const RUNTIME_13: Self = Self { major: Some(13), ..Self::RUNTIME };

    pub const fn whole(library: &'static Library) -> Self {
        Self { library, major: None }
    }

    /// Every module, each after those whose types it uses.
    pub fn all() -> impl Iterator<Item = Self> {
        let first = [Self::DRIVER, Self::RUNTIME, Self::RUNTIME_12, Self::RUNTIME_13];
        let rest = LIBRARIES.iter().map(Self::whole).filter(move |it| !first.contains(it));
        first.into_iter().chain(rest)
    }

    /// The module that binds the whole of `header`.
    pub fn of(header: &Header) -> Self {
        let major = (header.library == libraries::RUNTIME).then_some(header.version.major);
        Self { library: header.library, major }
    }

    /// Its path inside `cuda_sys`.
    pub fn path(self) -> String {
        let major = self.major.map(|major| format!("::v{major}"));
        format!("{}{}", self.library.module, major.unwrap_or_default())
    }

    /// Its folder in `generated/`.
    pub fn folder(self) -> String {
        self.path().replace("::v", "")
    }
}
