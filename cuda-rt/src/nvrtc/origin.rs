//! The programs behind an image, so that the compiler can be asked for a kernel's signature.
//!
//! The symbol of an `extern "C"` kernel tells nothing of its parameters. So the program is parsed
//! again with a *probe*, as `cuda_sys::signatures` describes. That is left until a typed kernel is
//! asked for, or until the image is saved with its signatures.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use cuda_sys::signatures::{Answer, PROBE};

use super::includes::Probe;
use super::job::{Job, Output};
use super::{Compiled, log};
use crate::base::error::Error;
use crate::base::sync::{self, Mutex, Rank};
use crate::image::Image;

/// The file that NVRTC's log gives as the place of an error in a name expression.
const NAME_EXPRESSIONS_FILE: &str = "__nv_name_map";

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
        let mut kernels = unmangled_kernels(&self.image).unwrap_or_else(|| vec![kernel.into()]);
        if !kernels.iter().any(|name| name == kernel) {
            return None;
        }
        kernels.retain(|name| name == kernel || !self.answers.lock().contains_key(name));
        let found = self.ask(kernel, kernels);
        let mut answers = self.answers.lock();
        for (name, answer) in found {
            answers.entry(name).or_insert(answer);
        }
        answers.get(kernel).cloned()
    }

    /// The answer for `wanted`, which is among `kernels`, and those that were learnt on the way.
    ///
    /// One kernel that cannot be named, such as one in a namespace, fails the whole parse. So the
    /// parse is repeated without the kernels that the log blames, or else with `wanted` alone.
    fn ask(&self, wanted: &str, mut kernels: Vec<String>) -> HashMap<String, Answer> {
        sync::assert_unlocked();
        let mut answers = HashMap::new();
        let changed = self.stamps.iter().find(|(path, stamp)| Probe::Stamp.ask(path) != *stamp);
        if let Some((path, _)) = changed {
            let why = format!("{} has changed since it was compiled", path.display());
            answers.insert(wanted.into(), Err(why));
        }
        while !answers.contains_key(wanted) {
            let error = match self.compile_probes(&kernels) {
                Ok(found) => {
                    answers.extend(found);
                    break;
                }
                Err(error) => error,
            };
            let log = error.log().unwrap_or_default();
            let blamed = blamed_kernels(log, &kernels);
            if !blamed.is_empty() {
                kernels.retain(|kernel| !blamed.contains_key(kernel));
                answers.extend(blamed);
            } else if kernels.len() > 1 {
                kernels = vec![wanted.into()];
            } else {
                let first = log.lines().find(|line| line.contains("error"));
                let reason = first.map_or_else(|| error.to_string(), String::from);
                answers.insert(wanted.into(), not_named(wanted, &reason));
            }
        }
        answers
    }

    /// Parses the program with a probe for each of `kernels`.
    fn compile_probes(&self, kernels: &[String]) -> Result<HashMap<String, Answer>, Error> {
        let expressions = |kernel: &String| {
            [format!("&::{kernel}"), format!("cuda_rt_probe<0, decltype(::{kernel})>")]
        };
        let job = Job {
            source: [&self.job.source, PROBE.as_bytes()].concat(),
            name_expressions: kernels.iter().flat_map(expressions).collect(),
            output: Output::Names,
            ..self.job.clone()
        };
        let compiled = job.compile()?;
        let answer =
            |kernel: &String| match expressions(kernel).map(|name| compiled.names.get(&name)) {
                [Some(own), Some(probe)] if own == kernel => Ok(probe.clone()),
                _ => Err(format!("at the end of the source, `::{kernel}` means something else")),
            };
        Ok(kernels.iter().map(|kernel| (kernel.clone(), answer(kernel))).collect())
    }
}

/// Those of `kernels` that an error in a name expression quotes, as in `the global scope has no "add"`.
fn blamed_kernels(log: &str, kernels: &[String]) -> HashMap<String, Answer> {
    let mut blamed = HashMap::new();
    for error in log::errors(log).filter(|error| error.file == NAME_EXPRESSIONS_FILE) {
        if let Some(name) = error.message.split('"').nth(1)
            && kernels.iter().any(|kernel| kernel == name)
        {
            blamed.entry(name.into()).or_insert_with(|| not_named(name, error.message));
        }
    }
    blamed
}

fn not_named(kernel: &str, reason: &str) -> Answer {
    Err(format!("the compiler could not name `::{kernel}` ({reason})"))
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
