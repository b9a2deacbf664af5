//! Finds an installed toolkit's headers: by pkg-config, then where cuda-sys looks.

#[path = "../../cuda-sys/src/library/places/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the loader uses the rest")]
mod places;

use std::path::{self, Path};

use anyhow::{Context, Result, ensure};

use crate::headers::{Header, Version};
use crate::libraries::{self, Library};
use places::{Machine, Place};

/// The headers of the toolkit in `folder`, or of the first that is found.
pub fn headers(folder: Option<&Path>) -> Result<Vec<Header>> {
    let machine = Machine::host();
    let (place, headers) = match folder {
        Some(folder) => {
            let place = Place::new("--toolkit", places::toolkit_around(&path::absolute(folder)?));
            let headers = headers_at(&machine, &place).with_context(|| {
                format!("{} holds no cuda.h; name a toolkit's top folder", folder.display())
            })?;
            (place, headers)
        }
        None => from_pkg_config()
            .chain(machine.places())
            .find_map(|place| headers_at(&machine, &place).map(|headers| (place, headers)))
            .context("found no toolkit by pkg-config, CUDA_HOME or in the usual places; give --toolkit DIR")?,
    };
    let (version, root) = (headers[0].version, place.root.display());
    ensure!(
        headers[0].is_supported(),
        "{root} is CUDA {version}; only CUDA 12 and 13 are supported"
    );
    eprintln!("using CUDA {version} in {root} (from {})", place.found_by);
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
fn headers_at(machine: &Machine, place: &Place) -> Option<Vec<Header>> {
    let folders = machine.headers_of(place);
    let number = folders.iter().find_map(|folder| places::header_version(folder))?;
    let version = Version::new(number / 1000, number % 1000 / 10);
    let header = |library: &'static Library| {
        let include = folders.iter().find(|folder| folder.join(library.headers[0]).is_file())?;
        Some(Header { library, version, include: include.clone(), siblings: folders.clone() })
    };
    let others = [libraries::RUNTIME, libraries::NVRTC].into_iter().filter_map(header);
    Some([header(libraries::DRIVER)?].into_iter().chain(others).collect())
}
