//! Compiled programs, kept on disk from one process to the next.
//!
//! An entry is named by a digest of the [`Job`] and the compiler. It lists what the compilation
//! asked of the file system, and is used only if all the answers are still the same. That covers
//! the headers that were found, and the places in which one was sought in vain.
//!
//! No failure here is an error: the program is compiled instead.

mod entry;
mod store;

use std::ffi::OsString;
use std::hash::{Hash, Hasher};
use std::path::Path;
use std::sync::OnceLock;

use cuda_sys::Library;
use entry::Entry;
use sha2::{Digest as _, Sha256};

use super::includes::{Files, Probe};
use super::job::Job;
use super::{Compiled, options, standard};
use crate::error::Result;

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

/// Options with which the current directory becomes part of the code.
const DEBUG: [&str; 4] = ["G", "device-debug", "lineinfo", "generate-line-info"];

/// The result of `job`, from the cache if it is there.
pub(super) fn compile(job: &Job) -> Result<Compiled> {
    let key = key(job);
    if let Some(mut compiled) = key.as_ref().ok().and_then(load) {
        compiled.cache = Some("hit".into());
        return Ok(compiled);
    }
    let mut files = Files::default();
    let mut compiled = job.run(&mut files)?;
    let outcome = match key.and_then(|key| save(&key, &compiled, files)) {
        Ok(()) => "stored".into(),
        Err(why) => format!("not stored: {why}"),
    };
    compiled.cache = Some(outcome);
    Ok(compiled)
}

fn key(job: &Job) -> Result<Digest, String> {
    let option_among =
        |names: &[&str]| job.options.iter().find(|it| names.contains(&options::name(it)));
    // ptxas can take its options from a file.
    let is_indirect = |it: &&String| it.contains("-optf") || it.contains("--options-file");
    if let Some(option) = option_among(&UNCACHEABLE).or(job.options.iter().find(is_indirect)) {
        return Err(format!("the option {option} uses other files"));
    }
    let directory = option_among(&DEBUG).map(|_| std::env::current_dir().ok());
    Ok(digest((entry::FORMAT, env!("CARGO_PKG_VERSION"), fixed_inputs()?, job, directory)))
}

/// A digest of the compiler and our standard headers. The library in use stays the same even if its
/// file is replaced.
fn fixed_inputs() -> Result<Digest, String> {
    static DIGEST: OnceLock<Option<Digest>> = OnceLock::new();
    let identify = || {
        let nvrtc = Library::Nvrtc.load().ok()?;
        let file = (Probe::RealPath.ask(nvrtc.path())?, Probe::Stamp.ask(nvrtc.path())?);
        Some(digest((nvrtc.version(), file, standard::all())))
    };
    DIGEST.get_or_init(identify).ok_or_else(|| "NVRTC's own file was not found".into())
}

fn load(key: &Digest) -> Option<Compiled> {
    let mut entry = Entry::decode(key, &store::read(key).ok()?)?;
    entry.compiled.header_paths = entry.questions.iter().map(|(_, path)| path.into()).collect();
    let answers = entry.questions.iter().map(|(probe, path)| probe.ask(Path::new(path)));
    (digest_each(answers) == entry.answers).then_some(entry.compiled)
}

fn save(key: &Digest, compiled: &Compiled, files: Files) -> Result<(), String> {
    if let Some(gap) = files.gap {
        return Err(gap);
    }
    // NVRTC read the files after we did. Their stamps show even a change that was undone.
    let mut answers = files.answers.iter();
    if let Some(((_, path), _)) =
        answers.find(|((probe, path), it)| probe.ask(Path::new(path)) != **it)
    {
        return Err(format!("{} changed meanwhile", path.display()));
    }
    // From now on a file that is known by its contents may be touched, or checked out again.
    let is_read = |path: &OsString| files.answers.contains_key(&(Probe::Contents, path.clone()));
    let kept =
        files.answers.iter().filter(|((probe, path), _)| *probe != Probe::Stamp || !is_read(path));
    let question = |((probe, path), _): (&(Probe, OsString), _)| match path.to_str() {
        Some(path) => Ok((*probe, path.into())),
        None => Err(format!("{} is not Unicode", path.display())),
    };
    let entry = Entry {
        questions: kept.clone().map(question).collect::<Result<_, _>>()?,
        answers: digest_each(kept.map(|(_, answer)| answer)),
        compiled: compiled.clone(),
    };
    store::write(key, &entry.encode(key)).map_err(|why| format!("cannot write to the cache: {why}"))
}

/// `Hash` may feed other bytes under another Rust version. That makes a miss, never a false hit.
fn digest(value: impl Hash) -> Digest {
    digest_each([value])
}

fn digest_each(values: impl IntoIterator<Item: Hash>) -> Digest {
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
    values.into_iter().for_each(|value| value.hash(&mut sink));
    sink.0.finalize().into()
}
