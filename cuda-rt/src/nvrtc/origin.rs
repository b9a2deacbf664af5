//! The programs behind an image, so that the compiler can be asked for a kernel's signature.
//!
//! The symbol of an `extern "C"` kernel tells nothing of its parameters. So the program is parsed
//! again with a *probe*: a template that is instantiated with the kernel's type, and whose mangled
//! name therefore spells it out. That is left until a typed kernel is asked for.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use super::Compiled;
use super::includes::Probe;
use super::job::{Job, Output};
use crate::base::sync::{self, Mutex, Rank};
use crate::image::Image;

/// The probe. Its second argument lists the size of what each parameter points to, or 0. The names are unlikely
/// to be a program's macros.
const PROBE: &str = "

template <class, class = void> struct cuda_rt_pointee { static const int cuda_rt_size = 0; };
template <class cuda_rt_T> struct cuda_rt_pointee<cuda_rt_T *, decltype(void(sizeof(cuda_rt_T)))> {
    static const int cuda_rt_size = sizeof(cuda_rt_T);
};
template <int...> struct cuda_rt_sizes;
template <class> struct cuda_rt_pointees;
template <class... cuda_rt_P> struct cuda_rt_pointees<void(cuda_rt_P...)> {
    typedef cuda_rt_sizes<cuda_rt_pointee<cuda_rt_P>::cuda_rt_size...> cuda_rt_type;
};
template <class cuda_rt_F, class = typename cuda_rt_pointees<cuda_rt_F>::cuda_rt_type>
__global__ void cuda_rt_probe() {}
";

/// Every [`Origin`], by the address of its image. `Module::load` is given nothing but the bytes.
static LIVE: Mutex<BTreeMap<usize, Weak<Origin>>> = Mutex::new(Rank::Leaf, BTreeMap::new());

/// The probe's symbol, or why there is none.
type Answer = Result<String, String>;

/// A program that went into an image.
pub(super) struct Part {
    job: Job,
    /// What the job was compiled to.
    image: Arc<[u8]>,
    /// Where headers were sought, and what was there.
    stamps: Vec<(PathBuf, Option<Vec<u8>>)>,
    /// By the kernel's name.
    answers: Mutex<BTreeMap<String, Answer>>,
}

/// The programs that one image was made of.
pub(crate) struct Origin {
    image: Arc<[u8]>,
    parts: Vec<Part>,
}

impl Origin {
    pub(super) fn new(image: &Arc<[u8]>, parts: Vec<Part>) -> Arc<Self> {
        let origin = Arc::new(Self { image: image.clone(), parts });
        LIVE.lock().insert(image.as_ptr().addr(), Arc::downgrade(&origin));
        origin
    }

    /// `None` unless `bytes` are those of a `Compiled`, and no copy of them.
    pub(crate) fn of(bytes: &[u8]) -> Option<Arc<Self>> {
        let origin = LIVE.lock().get(&bytes.as_ptr().addr()).and_then(Weak::upgrade);
        origin.filter(|origin| origin.image.len() == bytes.len())
    }

    /// The mangled name of the probe for an `extern "C"` kernel, or why there is none.
    pub(crate) fn probe_symbol(&self, kernel: &str) -> Result<String, String> {
        let mut best: Option<Answer> = None;
        for answer in self.parts.iter().filter_map(|part| part.probe_symbol(kernel)) {
            match (&best, &answer) {
                // Of LTO-IR we cannot tell whether it defines the kernel, or only declares it.
                (Some(Ok(first)), Ok(symbol)) if first != symbol => {
                    return Err("the linked programs disagree on its signature".into());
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
        let answers = Mutex::new(Rank::Leaf, BTreeMap::new());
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
    fn ask(&self, kernels: &[String]) -> Result<BTreeMap<String, Answer>, String> {
        sync::assert_unlocked();
        let changed = self.stamps.iter().find(|(path, stamp)| Probe::Stamp.ask(path) != *stamp);
        if let Some((path, _)) = changed {
            return Err(format!("{} has changed since it was compiled", path.display()));
        }
        let expressions = |kernel: &String| {
            [format!("&::{kernel}"), format!("cuda_rt_probe<decltype(::{kernel})>")]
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
fn unmangled_kernels(image: &[u8]) -> Option<Vec<String>> {
    let symbols = Image::parse(image).ok()?.symbols();
    let names = symbols.kernels.as_ref()?.iter().filter(|name| !name.starts_with("_Z"));
    Some(names.map(String::from).collect())
}

impl Drop for Origin {
    fn drop(&mut self) {
        LIVE.lock().remove(&self.image.as_ptr().addr());
    }
}
