//! The entries' files. Each appears whole, by a rename, so processes need no lock.

use std::fs::{self, DirEntry, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::path::Path;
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
    // Marks it as used. A folder that is read-only still serves what it has.
    _ = File::options().write(true).open(&path).and_then(|it| it.set_modified(SystemTime::now()));
    Ok(bytes)
}

pub(super) fn write(key: &Digest, bytes: &[u8]) -> io::Result<()> {
    if bytes.len() > ENTRY_LIMIT {
        return Err(io::Error::other(text::over(ENTRY_LIMIT)));
    }
    let (folder, name) = (folder::create()?, file_name(key));
    // Process IDs repeat among containers that share a folder.
    let partial =
        folder.join(format!("{name}.{:x}", RandomState::new().hash_one(std::process::id())));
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

/// Removes the entries that were used longest ago, until the rest are within the limit.
fn evict(folder: &Path) -> io::Result<()> {
    let describe = |entry: DirEntry| {
        // The folder may hold other files, which are not ours to remove.
        let name = entry.file_name();
        let (key, rest) = name.to_str()?.split_at_checked(2 * size_of::<Digest>())?;
        let is_ours = key.bytes().all(|it| it.is_ascii_hexdigit()) && rest.starts_with(EXTENSION);
        let file = is_ours.then(|| entry.metadata())?.ok()?;
        Some((file.modified().ok()?, file.len().max(LEAST_SIZE), entry.path()))
    };
    let mut entries: Vec<_> = folder.read_dir()?.flatten().filter_map(describe).collect();
    entries.sort_unstable();
    let mut total = 0_u64;
    for (_, size, path) in entries.iter().rev() {
        total = total.saturating_add(*size);
        if total > TOTAL_LIMIT {
            _ = fs::remove_file(path);
        }
    }
    Ok(())
}
