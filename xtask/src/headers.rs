//! The headers that the bindings are made from and held against.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, bail};

use crate::fetch::{self, Purpose};
use crate::libraries::{self, Library};
use crate::support::root;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
}

impl Version {
    pub const fn new(major: u32, minor: u32) -> Self {
        Self { major, minor }
    }

    /// Reads `12.4`, or the start of `12.4.127`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.split('.').map(|number| number.parse().ok());
        Some(Self::new(numbers.next()??, numbers.next()??))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// One library's header in one toolkit.
#[derive(Clone, Debug)]
pub struct Header {
    pub library: &'static Library,
    pub version: Version,
    pub include: PathBuf,
    /// Further folders to search. The CUDA 12 wheels keep `crt/` in one of its own.
    pub siblings: Vec<PathBuf>,
}

impl Header {
    pub fn is_supported(&self) -> bool {
        self.library == libraries::OPENCL || matches!(self.version.major, 12 | 13)
    }

    pub fn path(&self) -> PathBuf {
        self.include.join(self.library.headers[0])
    }

    /// The compiler flags that the header needs on any target.
    pub fn flags(&self) -> Vec<String> {
        // C99 would silently drop the alignment of CUtensorMap.
        let mut flags = vec!["-std=gnu11".to_owned()];
        let folders = [&self.include].into_iter().chain(&self.siblings);
        flags.extend(folders.map(|folder| format!("-I{}", folder.display())));
        flags.extend(self.library.flags.iter().map(|&flag| flag.to_owned()));
        flags
    }
}

impl fmt::Display for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.library.headers[0], self.version)
    }
}

/// The flags with which clang compiles for `target`, using nothing from the host's system.
pub fn freestanding_flags(target: &str) -> [String; 3] {
    let stand_ins = root().join("xtask/include");
    [format!("--target={target}"), "-nostdinc".to_owned(), format!("-I{}", stand_ins.display())]
}

/// Fetches the headers pinned for `purposes`, and lists them by library, oldest first.
pub fn pinned(purposes: &[Purpose]) -> Result<Vec<Header>> {
    fetch::fetch(purposes)?;
    let mut headers = Vec::new();
    for pin in fetch::pins()?.iter().filter(|pin| purposes.contains(&pin.purpose)) {
        let mut add = |library, version, folder: PathBuf| {
            headers.push(Header {
                library,
                version,
                include: folder.join("include"),
                siblings: Vec::new(),
            });
        };
        let toolkit = fetch::toolkit_folder(pin.version);
        if pin.package.contains("runtime") {
            add(libraries::DRIVER, pin.version, toolkit.clone());
            add(libraries::RUNTIME, pin.version, toolkit);
        } else if pin.package.contains("nvrtc") {
            add(libraries::NVRTC, pin.version, toolkit);
        } else if pin.package.contains("opencl") {
            add(libraries::OPENCL, Version::new(3, 0), fetch::opencl_folder());
        }
    }
    if let Some(other) = headers.iter().find(|header| !header.is_supported()) {
        bail!("xtask/wheels.txt pins CUDA {}; a new major needs its own module", other.version);
    }
    headers.sort_by_key(|header| (header.library, header.version));
    Ok(headers)
}
