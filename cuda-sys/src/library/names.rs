//! Which files are a library's.

use std::path::{Path, PathBuf};

use super::table::Origin;
use super::{Library, places};

impl Library {
    /// The names to ask the system loader for, best first.
    pub(super) fn names(self, windows: bool) -> &'static [&'static str] {
        if windows { self.row().windows } else { self.row().linux }
    }

    /// The library's files in a folder: the usual names, then any other version, newest first.
    pub(super) fn files_in(self, folder: &Path, windows: bool) -> Vec<PathBuf> {
        let names = self.names(windows);
        let Some(first) = names.first() else { return Vec::new() };
        let pattern = match (first.split_once(".so"), first.split_once('_')) {
            (Some((stem, _)), _) => format!("{stem}.so*"),
            (None, Some((stem, _))) if first.ends_with("_0.dll") => format!("{stem}_*_0.dll"),
            (None, Some((stem, _))) => format!("{stem}_*.dll"),
            (None, None) => (*first).to_owned(),
        };
        let mut files = places::matching(folder, &pattern);
        // A suffix such as `.bak` marks a file that someone has put out of use.
        files.retain(|file| {
            let suffix = file.extension().and_then(|suffix| suffix.to_str());
            suffix.is_some_and(|it| matches!(it, "so" | "dll") || it.parse::<u32>().is_ok())
        });
        for name in names.iter().rev() {
            if let Some(index) = files.iter().position(|file| file.ends_with(name)) {
                let usual = files.remove(index);
                files.insert(0, usual);
            }
        }
        files
    }

    /// Whether a file of this library has a name that CUDA 12's would have.
    pub(super) fn may_be_of_cuda_12(self, file: &Path, windows: bool) -> bool {
        let names = self.names(windows);
        let (name, file) = (names.get(1).or(names.first()), file.file_name().unwrap_or_default());
        name.is_some_and(|name| file.as_encoded_bytes().starts_with(name.as_bytes()))
    }

    /// The folder below `site-packages/nvidia` of the library's wheel for CUDA 12, or for any major.
    pub(super) fn wheel_folder(self) -> Option<String> {
        match self.row().origin {
            Origin::Toolkit(wheel) | Origin::Wheel(wheel) => Some(wheel.replace('-', "_")),
            Origin::DisplayDriver | Origin::OpenCl => None,
        }
    }
}
