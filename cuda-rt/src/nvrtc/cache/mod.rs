//! Compiled programs, kept on disk from one process to the next.
//!
//! An entry is named by a digest of the [`Job`] and the compiler. It lists the files and folders that
//! the compilation looked at, and is used only if they are still the same. That covers the headers
//! that were found, and the places in which one was sought in vain.
//!
//! A file's times and the toolkit's place never decide whether an entry is valid, so the cache and
//! the toolkit can be copied, as into a container image.
//!
//! No failure here is an error: the program is compiled instead.

mod entry;
mod inputs;
mod store;

use std::fs::File;
use std::hash::{Hash, Hasher};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use cuda_sys::Library;
use entry::Entry;
use inputs::Inputs;
use sha2::{Digest as _, Sha256};

use super::includes::Files;
use super::job::Job;
use super::{Compiled, bundled, folder, options, raw, standard};
use crate::base::error::Result;

type Digest = [u8; 32];

/// Options with which NVRTC reads or writes files of its own choosing.
const UNCACHEABLE: [&str; 7] = [
    "pch",
    "create-pch",
    "use-pch",
    "time",
    "fdevice-time-trace",
    "use-bundled-headers",
    "Xcudafe",
];

/// Options with which the current directory and the headers' paths become part of the code.
const DEBUG: [&str; 4] = ["G", "device-debug", "lineinfo", "generate-line-info"];

/// How many bytes at each end of NVRTC's file identify it.
const LIBRARY_SAMPLE: u64 = 64 << 10;

/// The result of `job`, from the cache if it is there.
pub(super) fn compile(job: &Job) -> Result<Compiled> {
    let key = key(job);
    let roots = toolkit_roots(job);
    if let Ok(key) = &key
        && let Some(mut compiled) = load(key, &roots)
    {
        compiled.cache = Some("hit".into());
        return Ok(compiled);
    }
    let mut files = Files::default();
    let mut compiled = job.run(&mut files)?;
    let outcome = match key.and_then(|key| save(&key, &compiled, &files, &roots)) {
        Ok(()) => "stored".into(),
        Err(why) => format!("not stored: {why}"),
    };
    compiled.cache = Some(outcome);
    Ok(compiled)
}

/// The error says why the job cannot be cached.
fn key(job: &Job) -> Result<Digest, String> {
    let is_among = |names: &[&str], option: &str| names.contains(&options::name(option));
    for option in &job.options {
        // ptxas can take its options from a file.
        let is_indirect = option.contains("-optf") || option.contains("--options-file");
        if is_indirect || is_among(&UNCACHEABLE, option) {
            return Err(format!("the option {option} uses other files"));
        }
    }
    let is_debug = job.options.iter().any(|option| is_among(&DEBUG, option));
    let paths = is_debug.then(|| (std::env::current_dir().ok(), &job.toolkit));
    let placeless = Job { toolkit: vec![PathBuf::new(); job.toolkit.len()], ..job.clone() };
    Ok(digest((entry::FORMAT, env!("CARGO_PKG_VERSION"), fixed_inputs()?, placeless, paths)))
}

/// A digest of the compiler and our standard headers. The library in use stays the same even if its
/// file is replaced.
fn fixed_inputs() -> Result<Digest, String> {
    static DIGEST: OnceLock<Option<Digest>> = OnceLock::new();
    let identify = || {
        let nvrtc = Library::Nvrtc.load().ok()?;
        Some(digest((nvrtc.version(), library_sample(nvrtc.path()).ok()?, standard::all())))
    };
    DIGEST.get_or_init(identify).ok_or_else(|| "NVRTC's own file was not found".into())
}

/// The length of a library, and its first and last bytes. Those hold its build ID or link time and
/// the size of each section, which tell two builds apart. Reading all of NVRTC's 100 MB would take
/// longer than a small compilation.
fn library_sample(path: &Path) -> io::Result<(u64, Vec<u8>)> {
    let mut file = File::open(path)?;
    let len = file.metadata()?.len();
    let mut sample = Vec::new();
    for start in [0, len.saturating_sub(LIBRARY_SAMPLE)] {
        file.seek(SeekFrom::Start(start))?;
        file.by_ref().take(LIBRARY_SAMPLE).read_to_end(&mut sample)?;
    }
    Ok((len, sample))
}

/// The folders of the toolkit's headers, and the one that NVRTC's own headers are unpacked into.
fn toolkit_roots(job: &Job) -> Vec<PathBuf> {
    let mut roots = job.toolkit.clone();
    if let Ok(cache) = folder::path()
        && let Some(version) = raw::version()
    {
        roots.push(cache.join(bundled::folder_name(version)));
    }
    roots
}

fn load(key: &Digest, roots: &[PathBuf]) -> Option<Compiled> {
    let Entry { inputs, mut compiled } = Entry::decode(key, &store::read(key).ok()?)?;
    compiled.header_paths = inputs.paths_if_unchanged(roots)?;
    Some(compiled)
}

fn save(key: &Digest, compiled: &Compiled, files: &Files, roots: &[PathBuf]) -> Result<(), String> {
    let entry = Entry { inputs: Inputs::record(files, roots)?, compiled: compiled.clone() };
    store::write(key, &entry.encode(key)).map_err(|why| format!("cannot write to the cache: {why}"))
}

/// `Hash` may feed other bytes under another Rust version. That makes a miss, never a false hit.
fn digest(value: impl Hash) -> Digest {
    struct Sink(Sha256);

    impl Hasher for Sink {
        fn write(&mut self, bytes: &[u8]) {
            self.0.update(bytes);
        }

        fn finish(&self) -> u64 {
            self.0.clone().finalize().iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
        }
    }

    let mut sink = Sink(Sha256::new());
    value.hash(&mut sink);
    sink.0.finalize().into()
}
