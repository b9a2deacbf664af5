//! The programs behind an image, so that the compiler can be asked for a kernel's signature.
//!
//! The symbol of an `extern "C"` kernel tells nothing of its parameters. So the program is parsed
//! again with a *probe*, as `cuda_sys::signatures` describes. That is left until a typed kernel is
//! asked for, or until the image is saved with its signatures.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use cuda_sys::signatures::{Answer, PROBE};

use super::Compiled;
use super::includes::Probe;
use super::job::{Job, Output};
use crate::base::sync::{self, Mutex, Rank};
use crate::image::Image;

/// Every [`Origin`]. `Module::load` is given nothing but the bytes, and finds their programs here.
static LIVE: Mutex<BTreeMap<Key, Weak<Origin>>> = Mutex::new(Rank::Leaf, BTreeMap::new());

/// Where an image lies. Sorting by length first puts the images that may be equal side by side.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    len: usize,
    address: usize,
}

impl Key {
    fn of(image: &[u8]) -> Self {
        Self { len: image.len(), address: image.as_ptr().addr() }
    }
}

/// A program that went into an image.
pub(super) struct Part {
    job: Job,
    /// What the job was compiled to.
    image: Arc<[u8]>,
    /// Where headers were sought, and what was there.
    stamps: Vec<(PathBuf, Option<Vec<u8>>)>,
    /// By the kernel's name.
    answers: Mutex<HashMap<String, Answer>>,
}

/// The programs that one image was made of.
pub(super) struct Origin {
    image: Arc<[u8]>,
    parts: Vec<Part>,
}

impl Origin {
    pub(super) fn new(image: &Arc<[u8]>, parts: Vec<Part>) -> Arc<Self> {
        let origin = Arc::new(Self { image: image.clone(), parts });
        LIVE.lock().insert(Key::of(image), Arc::downgrade(&origin));
        origin
    }
}

/// The programs, in this process, that compiled to certain bytes.
#[derive(Clone, Default)]
pub(crate) struct Origins(Vec<Arc<Origin>>);

impl Origins {
    /// Those of each `Compiled` that has these bytes, or of a module that was loaded from one.
    ///
    /// Kernels of different types can compile to the same code. So where `bytes` are no copy, but a
    /// `Compiled`'s own, the others are left out.
    pub(crate) fn of(bytes: &[u8]) -> Self {
        let key = Key::of(bytes);
        let own = LIVE.lock().get(&key).and_then(Weak::upgrade);
        if let Some(own) = own {
            return Self(vec![own]);
        }
        let same_length = Key { address: 0, ..key }..=Key { address: usize::MAX, ..key };
        // Dropping an `Origin` takes the lock, so the bytes are compared after its release.
        let mut origins: Vec<_> =
            LIVE.lock().range(same_length).filter_map(|(_, origin)| origin.upgrade()).collect();
        origins.retain(|origin| *origin.image == *bytes);
        Self(origins)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The mangled name of the probe for an `extern "C"` kernel, or why there is none.
    pub(crate) fn probe_symbol(&self, kernel: &str) -> Answer {
        let parts = self.0.iter().flat_map(|origin| &origin.parts);
        let mut best: Option<Answer> = None;
        for answer in parts.filter_map(|part| part.probe_symbol(kernel)) {
            match (&best, &answer) {
                // Of LTO-IR we cannot tell whether it defines the kernel, or only declares it.
                (Some(Ok(first)), Ok(symbol)) if first != symbol => {
                    return Err("the programs that gave this code disagree on its signature".into());
                }
                (None, _) | (Some(Err(_)), Ok(_)) => best = Some(answer),
                _ => {}
            }
        }
        best.unwrap_or_else(|| Err("no program that we compiled defines it".into()))
    }
}

impl Part {
    /// Takes the list of headers out of `compiled`, which `job` has just given.
    pub(super) fn new(job: Job, compiled: &mut Compiled) -> Self {
        let stamp = |path: PathBuf| (path.clone(), Probe::Stamp.ask(&path));
        let stamps = std::mem::take(&mut compiled.header_paths).into_iter().map(stamp).collect();
        let answers = Mutex::new(Rank::Leaf, HashMap::new());
        Self { job, image: compiled.image.clone(), stamps, answers }
    }

    /// `None` if this program is known not to define the kernel.
    ///
    /// No lock is held over the compilation, so threads that ask at the same time each compile.
    fn probe_symbol(&self, kernel: &str) -> Option<Answer> {
        if let Some(answer) = self.answers.lock().get(kernel) {
            return Some(answer.clone());
        }
        let alone = vec![kernel.to_owned()];
        let all = unmangled_kernels(&self.image).unwrap_or_else(|| alone.clone());
        if !all.iter().any(|name| name == kernel) {
            return None;
        }
        let mut found = self.ask(&all);
        // One kernel that cannot be named, such as one in a namespace, fails the whole parse.
        if found.is_err() && all != alone {
            found = self.ask(&alone);
        }
        let mut answers = self.answers.lock();
        match found {
            Ok(found) => answers.extend(found),
            Err(why) => _ = answers.entry(kernel.to_owned()).or_insert(Err(why)),
        }
        answers.get(kernel).cloned()
    }

    /// Compiles a probe for each of `kernels`, of which there is at least one.
    fn ask(&self, kernels: &[String]) -> Result<Vec<(String, Answer)>, String> {
        sync::assert_unlocked();
        let changed = self.stamps.iter().find(|(path, stamp)| Probe::Stamp.ask(path) != *stamp);
        if let Some((path, _)) = changed {
            return Err(format!("{} has changed since it was compiled", path.display()));
        }
        let expressions = |kernel: &String| {
            [format!("&::{kernel}"), format!("cuda_rt_probe<0, decltype(::{kernel})>")]
        };
        let job = Job {
            source: [&self.job.source, PROBE.as_bytes()].concat(),
            name_expressions: kernels.iter().flat_map(expressions).collect(),
            output: Output::Names,
            ..self.job.clone()
        };
        let compiled = job.compile().map_err(|error| {
            let first = error.log().and_then(|log| log.lines().find(|line| line.contains("error")));
            let reason = first.map_or_else(|| error.to_string(), String::from);
            format!("the compiler could not name `::{}` ({reason})", kernels[0])
        })?;
        let answer =
            |kernel: &String| match expressions(kernel).map(|name| compiled.names.get(&name)) {
                [Some(own), Some(probe)] if own == kernel => Ok(probe.clone()),
                _ => Err(format!("at the end of the source, `::{kernel}` means something else")),
            };
        Ok(kernels.iter().map(|kernel| (kernel.clone(), answer(kernel))).collect())
    }
}

/// `None` for an image whose kernels cannot be listed, such as LTO-IR.
pub(super) fn unmangled_kernels(image: &[u8]) -> Option<Vec<String>> {
    let symbols = Image::parse(image).ok()?.symbols();
    let names = symbols.kernels.as_ref()?.iter().filter(|name| !name.starts_with("_Z"));
    Some(names.map(String::from).collect())
}

impl Drop for Origin {
    fn drop(&mut self) {
        LIVE.lock().remove(&Key::of(&self.image));
    }
}
