//! Finds an installed toolkit's headers: by pkg-config, then where cuda-sys looks.

#[path = "../../cuda-sys/src/library/places/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the loader uses the rest")]
mod places;

use std::fs;
use std::path::{self, Path};

use anyhow::{Context, Result, ensure};

use crate::fetch;
use crate::headers::{self, Header, Role, Version};
use crate::libraries::{self, LIBRARIES, Library};
use places::{Machine, Place};

/// The headers of the toolkit in `folder`, or of the first that is found.
pub fn headers(folder: Option<&Path>) -> Result<Vec<Header>> {
    let machine = Machine::host();
    let pinned = fetch::toolkit_versions(&fetch::pins()?);
    let (place, mut headers) = match folder {
        Some(folder) => {
            let place = Place::new("--toolkit", places::toolkit_around(&path::absolute(folder)?));
            let headers = headers_at(&machine, &place, &pinned).with_context(|| {
                format!("{} holds no cuda.h; name a toolkit's top folder", folder.display())
            })?;
            (place, headers)
        }
        None => from_pkg_config()
            .chain(machine.places())
            .find_map(|place| headers_at(&machine, &place, &pinned).map(|headers| (place, headers)))
            .context("found no toolkit by pkg-config, CUDA_HOME or in the usual places; give --toolkit DIR")?,
    };
    let (version, root) = (headers[0].version, place.root.display());
    ensure!(
        headers[0].is_supported(),
        "{root} is CUDA {version}; only CUDA 12 and 13 are supported"
    );
    eprintln!("using CUDA {version} in {root} (from {})", place.found_by);
    for header in &headers {
        let path = header.path();
        ensure!(
            header.version != Version::default(),
            "{} does not give its version",
            path.display()
        );
    }
    headers.retain(|header| !is_too_old(header));
    Ok(headers)
}

/// NVIDIA's files are named like `cudart-13.0.pc`. The newest is tried first.
fn from_pkg_config() -> impl Iterator<Item = Place> {
    let versions = [13, 12]
        .into_iter()
        .flat_map(|major| (0..16).rev().map(move |minor| Version::new(major, minor)));
    let names = ["cudart".to_owned()]
        .into_iter()
        .chain(versions.map(|version| format!("cudart-{version}")));
    let mut config = pkg_config::Config::new();
    config.cargo_metadata(false).env_metadata(false);
    names.filter_map(move |name| {
        let include = path::absolute(config.probe(&name).ok()?.include_paths.first()?).ok()?;
        Some(Place::new("pkg-config", places::toolkit_around(&include)))
    })
}

/// The headers that a place has, starting with `cuda.h`.
fn headers_at(machine: &Machine, place: &Place, pinned: &[Version]) -> Option<Vec<Header>> {
    let mut folders = machine.headers_of(place);
    let number = folders.iter().find_map(|folder| places::header_version(folder))?;
    let toolkit = Version::new(number / 1000, number % 1000 / 10);
    // pip gives some libraries a folder each.
    if let Some(wheels) = place.root.parent().filter(|parent| parent.ends_with("nvidia")) {
        folders.extend(places::matching(wheels, "*/include"));
    }
    folders.push(place.root.join("extras/CUPTI/include"));
    let header = |library: &'static Library| {
        let include = folders.iter().find(|folder| folder.join(library.headers[0]).is_file())?;
        let version = match library.version_macros {
            // `headers` refuses a header whose version cannot be read.
            Some(prefix) => own_version(library, include, prefix).unwrap_or_default(),
            None => toolkit,
        };
        // A separate library adds to its API in any patch release.
        let is_pinned = !library.is_separate() && pinned.contains(&version);
        let role = if is_pinned { Role::Source } else { Role::Installed };
        Some(Header { library, version, include: include.clone(), siblings: folders.clone(), role })
    };
    header(libraries::DRIVER)?;
    Some(LIBRARIES.iter().filter(|it| *it != libraries::OPENCL).filter_map(header).collect())
}

/// The version that a library's headers give in the macros that start with `prefix`.
fn own_version(library: &Library, include: &Path, prefix: &str) -> Option<Version> {
    let starts = [library].into_iter().chain(library.used());
    let starts = starts.flat_map(|it| it.headers.iter().chain(it.parts));
    let files = starts.flat_map(|start| places::matching(include, &format!("{start}*")));
    let bytes: Vec<_> = files.flat_map(|file| fs::read(file).unwrap_or_default()).collect();
    let text = String::from_utf8_lossy(&bytes);
    let number = |part| {
        let (_, rest) = text.split_once(&format!("define {prefix}{part} "))?;
        rest.split_whitespace().next()?.parse().ok()
    };
    Some(Version::new(number("MAJOR")?, number("MINOR")?))
}

/// Whether a header is of a version that cuda-sys does not load, and says so.
fn is_too_old(header: &Header) -> bool {
    let versions = header.library.wheels.iter().filter_map(|it| headers::wheel_version(it).ok());
    let oldest = match header.library.module {
        // cufile.h does not give its version, so it has its toolkit's. cuFile 1.11 came with 12.6.
        "cufile" => Some(Version::new(12, 6)),
        _ => versions.min(),
    };
    let Some(oldest) = oldest.filter(|oldest| header.version < *oldest) else { return false };
    eprintln!("leaving out {header}: the bindings start at {oldest}");
    true
}
