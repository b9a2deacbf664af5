//! The file system as one compilation saw it, so that the cache can ask whether it is still so.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::Metadata;
use std::path::{Path, PathBuf};

use crate::base::text;
use crate::nvrtc::LIMIT;

/// A question about a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::nvrtc) enum Probe {
    /// The size and times of the file there.
    Stamp,
    /// The bytes of the file there.
    Contents,
    /// Where the path leads, with links resolved.
    RealPath,
}

impl Probe {
    /// `None` if there is no such thing, or it cannot be read.
    pub(in crate::nvrtc) fn ask(self, path: &Path) -> Option<Vec<u8>> {
        // Opening anything else, such as a pipe, might block.
        let file = || path.metadata().ok().filter(Metadata::is_file);
        match self {
            Self::Stamp => {
                Some(stamp(&file()?).iter().flat_map(|number| number.to_le_bytes()).collect())
            }
            Self::Contents => file().and_then(|_| text::read(path, LIMIT).ok()),
            Self::RealPath => Some(path.canonicalize().ok()?.into_os_string().into_encoded_bytes()),
        }
    }
}

/// An installer may set the time of modification, but not that of the inode's change.
#[cfg(unix)]
fn stamp(file: &Metadata) -> [i64; 5] {
    use std::os::unix::fs::MetadataExt;
    [file.len() as i64, file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()]
}

#[cfg(windows)]
fn stamp(file: &Metadata) -> [u64; 3] {
    use std::os::windows::fs::MetadataExt;
    [file.len(), file.last_write_time(), file.creation_time()]
}

/// Every question that was asked, with its answer. Each is asked once.
#[derive(Default)]
pub(in crate::nvrtc) struct Files {
    pub(in crate::nvrtc) answers: HashMap<(Probe, OsString), Option<Vec<u8>>>,
    /// The paths that the user's files and options led to, as against the search for the toolkit.
    pub(in crate::nvrtc) users_paths: HashSet<PathBuf>,
    /// Why the answers may not be all that the compilation depends on.
    pub(in crate::nvrtc) gap: Option<String>,
}

impl Files {
    pub(in crate::nvrtc) fn ask(&mut self, probe: Probe, path: impl AsRef<OsStr>) -> Option<&[u8]> {
        let answer = self.answers.entry((probe, path.as_ref().into()));
        answer.or_insert_with(|| probe.ask(Path::new(&path))).as_deref()
    }

    pub(in crate::nvrtc) fn note_gap(&mut self, why: impl FnOnce() -> String) {
        self.gap.get_or_insert_with(why);
    }
}
