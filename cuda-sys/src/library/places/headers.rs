//! Finds CUDA's headers among the places of the search.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use super::{Machine, Place, WHEELS, distinct, toolkit_around};

/// A folder is CUDA's if it has one of these. The CUDA 12 wheels have one each.
const LANDMARKS: [&str; 4] = ["cuda_runtime.h", "crt/host_config.h", "nvrtc.h", "nv/target"];

/// The header folders of the whole machine. Those installed with the library at `beside` come
/// first, and those of another version than `major` last.
pub(crate) fn include_dirs(
    machine: &Machine,
    beside: Option<&Path>,
    major: Option<u32>,
) -> Vec<PathBuf> {
    let real = beside.and_then(|library| library.canonicalize().ok());
    let libraries = beside.into_iter().chain(real.as_deref());
    let own = libraries.map(|library| Place::new("library", toolkit_around(library)));
    let (mut folders, mut of_other_majors) = (Vec::new(), Vec::new());
    for place in own.chain(machine.places()) {
        let mut headers = machine.headers_of(&place);
        let version = headers.iter().find_map(|folder| header_version(folder));
        let is_other = major.zip(version).is_some_and(|(major, version)| version / 1000 != major);
        if is_other { &mut of_other_majors } else { &mut folders }.append(&mut headers);
    }
    folders.append(&mut of_other_majors);
    distinct(folders)
}

impl Machine {
    /// The header folders of the installation that a place belongs to.
    pub(crate) fn headers_of(&self, place: &Place) -> Vec<PathBuf> {
        if place.fault.is_some() {
            return Vec::new();
        }
        let root = toolkit_around(&place.root);
        let mut roots: Vec<_> = self.targets(&root).collect();
        let split_wheels = &WHEELS[1..];
        if split_wheels.iter().any(|name| root.ends_with(name)) {
            roots.extend(split_wheels.iter().map(|name| root.with_file_name(name)));
        } else {
            roots.insert(0, root);
        }
        // CUDA 13 keeps libcu++, CUB and Thrust one level down.
        let folders =
            roots.iter().flat_map(|it| [it.join("include"), it.join("include").join("cccl")]);
        distinct(
            folders
                .filter(|folder| LANDMARKS.iter().any(|file| folder.join(file).is_file()))
                .collect(),
        )
    }
}

/// The `CUDA_VERSION` of the `cuda.h` in a folder, where 12040 is 12.4.
pub(crate) fn header_version(folder: &Path) -> Option<u32> {
    let lines = BufReader::new(File::open(folder.join("cuda.h")).ok()?).lines();
    lines
        .map_while(Result::ok)
        .find_map(|line| line.strip_prefix("#define CUDA_VERSION")?.trim().parse().ok())
}
