//! The entries' files. Each appears whole, by a rename, so processes need no lock.

use std::fs::{self, DirEntry, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::Digest;
use crate::base::text;
use crate::nvrtc::folder;

/// The most bytes that all the entries may have.
const TOTAL_LIMIT: u64 = 1 << 30;
const ENTRY_LIMIT: usize = 256 << 20;
/// What a small entry counts as. This bounds their number, and so the time to list them.
const LEAST_SIZE: u64 = 64 << 10;

/// Follows the key in the name of an entry, and of one that is being written.
const EXTENSION: &str = ".kernel";

fn file_name(key: &Digest) -> String {
    key.iter().map(|byte| format!("{byte:02x}")).collect::<String>() + EXTENSION
}

pub(super) fn read(key: &Digest) -> io::Result<Vec<u8>> {
    let path = folder::path()?.join(file_name(key));
    // Opening anything else, such as a pipe, might block.
    if !path.metadata()?.is_file() {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let bytes = text::read(&path, ENTRY_LIMIT)?;
    // The time marks the entry as used. A folder that is read-only still serves what it has.
    if let Ok(file) = File::options().write(true).open(&path) {
        _ = file.set_modified(SystemTime::now());
    }
    Ok(bytes)
}

pub(super) fn write(key: &Digest, bytes: &[u8]) -> io::Result<()> {
    if bytes.len() > ENTRY_LIMIT {
        return Err(io::Error::other(text::over(ENTRY_LIMIT)));
    }
    let folder = folder::create()?;
    let name = file_name(key);
    // Process IDs repeat among containers that share a folder.
    let random = RandomState::new().hash_one(std::process::id());
    let partial = folder.join(format!("{name}.{random:x}"));
    let mut file = File::create_new(&partial)?;
    let written = file.write_all(bytes);
    drop(file);
    let outcome = written.and_then(|()| fs::rename(&partial, folder.join(name)));
    if outcome.is_err() {
        _ = fs::remove_file(&partial);
    }
    _ = evict(&folder);
    outcome
}

/// An entry's file. The order is that of their last use.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Stored {
    last_use: SystemTime,
    size: u64,
    path: PathBuf,
}

impl Stored {
    /// `None` for the other files that the folder may hold, which must not be removed.
    fn of(file: DirEntry) -> Option<Self> {
        let name = file.file_name();
        let (key, rest) = name.to_str()?.split_at_checked(2 * size_of::<Digest>())?;
        if !key.bytes().all(|digit| digit.is_ascii_hexdigit()) || !rest.starts_with(EXTENSION) {
            return None;
        }
        let metadata = file.metadata().ok()?;
        let last_use = metadata.modified().ok()?;
        Some(Self { last_use, size: metadata.len().max(LEAST_SIZE), path: file.path() })
    }
}

/// Removes the entries that were used longest ago, until the rest are within the limit.
fn evict(folder: &Path) -> io::Result<()> {
    let mut entries: Vec<_> = folder.read_dir()?.flatten().filter_map(Stored::of).collect();
    entries.sort_unstable();
    let mut total = 0_u64;
    for entry in entries.iter().rev() {
        total = total.saturating_add(entry.size);
        if total > TOTAL_LIMIT {
            _ = fs::remove_file(&entry.path);
        }
    }
    Ok(())
}
