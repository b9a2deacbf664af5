//! The headers that the bindings are made from and held against.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use crate::fetch::{self, Purpose};
use crate::libraries::{self, LIBRARIES, Library};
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
    pub role: Role,
}

/// What a header has to do with the bindings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// The bindings were made from it, and so must have all that it declares.
    Source,
    /// A release between two sources. It tells in which version each function came and went.
    Between,
    /// It is of a toolkit on this machine, and may be newer than the bindings.
    Installed,
}

impl Header {
    pub fn is_supported(&self) -> bool {
        self.library.product != "CUDA" || matches!(self.version.major, 12 | 13)
    }

    pub fn path(&self) -> PathBuf {
        self.include.join(self.library.headers[0])
    }
}

/// Whether `header` is the last of its library in `headers`, which are oldest first.
pub fn is_newest(header: &Header, headers: &[Header]) -> bool {
    let last = headers.iter().rfind(|other| other.library == header.library);
    last.is_some_and(|last| std::ptr::eq(last, header))
}

impl fmt::Display for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.library.headers[0], self.version)
    }
}

/// The flags with which clang compiles for `target`, using nothing from the host's system.
pub fn freestanding_flags(target: &str) -> [String; 3] {
    [format!("--target={target}"), "-nostdinc".to_owned(), format!("-I{}", stand_ins().display())]
}

/// The folder of our own versions of the system's headers.
pub fn stand_ins() -> PathBuf {
    root().join("xtask/include")
}

/// Fetches every pinned header. Lists them by library, oldest first.
pub fn pinned() -> Result<Vec<Header>> {
    fetch::fetch(&[Purpose::Headers])?;
    fetch::headers::fetch(false)?;
    listed()
}

/// Every pinned header, whether or not it has been fetched.
pub fn listed() -> Result<Vec<Header>> {
    let pins = fetch::pins()?;
    let toolkits = fetch::toolkit_versions(&pins);
    let locked = fetch::headers::locked()?;
    let mut headers = Vec::new();
    for library in LIBRARIES {
        for wheel in library.wheels {
            headers.push(in_wheel(library, wheel, &toolkits)?);
        }
        for wheel in locked.keys() {
            if library.is_in(wheel) && !library.wheels.contains(&wheel.as_str()) {
                headers
                    .push(Header { role: Role::Between, ..in_wheel(library, wheel, &toolkits)? });
            }
        }
    }
    for pin in pins.iter().filter(|pin| pin.purpose == Purpose::Headers) {
        let mut add = |library, version, folder: PathBuf| {
            headers.push(Header {
                library,
                version,
                include: folder.join("include"),
                siblings: Vec::new(),
                role: Role::Source,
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
        bail!("{other} is pinned; a new major of CUDA needs its own module");
    }
    headers.sort_by_key(|header| (header.library, header.version));
    Ok(headers)
}

/// The version of a library in a wheel that is given as `PACKAGE==RELEASE`.
pub fn wheel_version(wheel: &str) -> Result<Version> {
    let version = wheel.split_once("==").and_then(|(_, release)| Version::parse(release));
    version.with_context(|| format!("expected a wheel as `PACKAGE==RELEASE`, found `{wheel}`"))
}

/// A separate library's header, read with the newest of its CUDA major's other headers.
pub fn in_wheel(library: &'static Library, wheel: &str, toolkits: &[Version]) -> Result<Header> {
    let major = fetch::cuda_major(wheel);
    let toolkit = toolkits.iter().rfind(|toolkit| toolkit.major == major);
    let mut used = library.used().into_iter().flat_map(|used| used.wheels);
    let used = used.rfind(|wheel| fetch::cuda_major(wheel) == major);
    let toolkit = toolkit.map(|&version| fetch::toolkit_folder(version).join("include"));
    Ok(Header {
        library,
        version: wheel_version(wheel)?,
        include: fetch::headers::folder(wheel),
        siblings: toolkit.into_iter().chain(used.map(|it| fetch::headers::folder(it))).collect(),
        role: Role::Source,
    })
}
