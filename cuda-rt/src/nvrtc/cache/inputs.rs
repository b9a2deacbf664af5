//! The files and folders that a compiled program depends on, and whether they have changed.
//!
//! A path inside the toolkit is kept relative to the toolkit's folder, its *root*, and a file counts
//! by its contents. So a copy of the toolkit is as good as the original.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::{Digest, digest};
use crate::nvrtc::includes::{Files, Probe};

pub(super) struct Inputs {
    pub(super) list: Vec<Input>,
    /// A digest of the roots, if the program names a path inside one of them itself. That path does
    /// not move with the toolkit, so the entry is valid only while the roots stay.
    pub(super) fixed_roots: Option<Digest>,
}

pub(super) struct Input {
    pub(super) place: Place,
    pub(super) seen: Seen,
}

pub(super) struct Place {
    /// The index of the root that `path` is relative to, if any.
    pub(super) root: Option<usize>,
    pub(super) path: String,
}

/// What the compilation found at a place.
#[derive(PartialEq)]
pub(super) enum Seen {
    NoFile,
    File {
        contents: Digest,
        /// A digest of the file's path, size and times, which spares reading the file while they
        /// stay the same. `None` for a file that is always read, as the user's own are.
        stamp: Option<Digest>,
    },
    NoFolder,
    Folder {
        /// Folders that links make one and the same share this number.
        same_as: usize,
    },
}

/// Numbers the distinct folders in the order in which they are first seen.
#[derive(Default)]
struct Folders(HashMap<Vec<u8>, usize>);

impl Folders {
    fn see(&mut self, real_path: Option<Vec<u8>>) -> Seen {
        let Some(real_path) = real_path else { return Seen::NoFolder };
        let next = self.0.len();
        Seen::Folder { same_as: *self.0.entry(real_path).or_insert(next) }
    }
}

impl Place {
    fn new(path: &Path, roots: &[PathBuf]) -> Result<Self, String> {
        let root = roots.iter().position(|root| path.starts_with(root));
        let relative = root.and_then(|index| path.strip_prefix(&roots[index]).ok());
        match relative.unwrap_or(path).to_str() {
            Some(text) => Ok(Self { root, path: text.into() }),
            None => Err(format!("{} is not Unicode", path.display())),
        }
    }

    fn resolve(&self, roots: &[PathBuf]) -> Option<PathBuf> {
        match self.root {
            Some(index) => Some(roots.get(index)?.join(&self.path)),
            None => Some(self.path.clone().into()),
        }
    }
}

impl Inputs {
    /// What a compilation that has just ended depends on. The error says why that is not known.
    pub(super) fn record(files: &Files, roots: &[PathBuf]) -> Result<Self, String> {
        if let Some(gap) = &files.gap {
            return Err(gap.clone());
        }
        let mut list = Vec::new();
        let mut folders = Folders::default();
        for ((probe, path), answer) in &files.answers {
            let path = Path::new(path);
            let seen = match (probe, answer) {
                (Probe::RealPath, _) => Some(folders.see(answer.clone())),
                (Probe::Stamp, None) => Some(Seen::NoFile),
                (Probe::Stamp, Some(stamp)) => Some(see_file(files, path, stamp)),
                // The file has a stamp too.
                (Probe::Contents, _) => None,
            };
            // NVRTC read the files after we did. Their stamps show even a change that was undone.
            if probe.ask(path) != *answer {
                return Err(format!("{} changed meanwhile", path.display()));
            }
            if let Some(seen) = seen {
                list.push(Input { place: Place::new(path, roots)?, seen });
            }
        }
        let is_in_a_root = |path: &PathBuf| roots.iter().any(|root| path.starts_with(root));
        let fixed_roots = files.users_paths.iter().any(is_in_a_root).then(|| digest(roots));
        Ok(Self { list, fixed_roots })
    }

    /// The inputs' paths, or `None` if any of them has changed.
    pub(super) fn paths_if_unchanged(&self, roots: &[PathBuf]) -> Option<Vec<PathBuf>> {
        if self.fixed_roots.is_some_and(|fixed| fixed != digest(roots)) {
            return None;
        }
        let mut folders = Folders::default();
        let mut paths = Vec::new();
        for Input { place, seen } in &self.list {
            let path = place.resolve(roots)?;
            let is_unchanged = match seen {
                Seen::NoFile => Probe::Stamp.ask(&path).is_none(),
                Seen::File { contents, stamp } => {
                    Some(digest((&path, Probe::Stamp.ask(&path)?))) == *stamp
                        || digest(Probe::Contents.ask(&path)) == *contents
                }
                Seen::NoFolder | Seen::Folder { .. } => {
                    folders.see(Probe::RealPath.ask(&path)) == *seen
                }
            };
            if !is_unchanged {
                return None;
            }
            paths.push(path);
        }
        Some(paths)
    }
}

/// The compilation kept the contents of the user's files. A file of the toolkit is read again.
fn see_file(files: &Files, path: &Path, stamp: &[u8]) -> Seen {
    if let Some(contents) = files.answers.get(&(Probe::Contents, path.into())) {
        return Seen::File { contents: digest(contents), stamp: None };
    }
    let stamp = has_own_times(path).then(|| digest((path, stamp)));
    Seen::File { contents: digest(Probe::Contents.ask(path)), stamp }
}

/// Whether a change to the file would change its times. A read-only file system that is built from
/// an archive, such as SquashFS, may give every file in every build the same whole second.
#[cfg(unix)]
fn has_own_times(path: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    path.metadata().is_ok_and(|file| file.ctime_nsec() != 0)
}

#[cfg(not(unix))]
fn has_own_times(_: &Path) -> bool {
    true
}
