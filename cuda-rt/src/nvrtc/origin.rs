//! The programs behind an image, so that the compiler can be asked for a kernel's signature.
//!
//! The symbol of an `extern "C"` kernel tells nothing of its parameters. So the program is parsed
//! again with a *probe*: a template that is instantiated with the kernel's type, and whose mangled
//! name therefore spells it out. That is left until a typed kernel is asked for.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use rustc_hash::FxHashMap;

use super::Compiled;
use super::includes::Probe;
use super::job::{Job, Output};
use crate::base::process::lock;
use crate::image::Image;

/// Its second argument lists the size of what each parameter points to, or 0. The names are unlikely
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
static LIVE: LazyLock<Mutex<FxHashMap<usize, Weak<Origin>>>> = LazyLock::new(Mutex::default);

/// A program that went into an image.
pub(super) struct Part {
    job: Job,
    /// What it was compiled to.
    image: Arc<[u8]>,
    /// Where headers were sought, and what was there.
    stamps: Vec<(PathBuf, Option<Vec<u8>>)>,
    /// The probe's symbol, or why there is none, by the kernel's name.
    answers: Mutex<BTreeMap<String, Result<String, String>>>,
}

pub(crate) struct Origin {
    image: Arc<[u8]>,
    parts: Vec<Part>,
}

impl Origin {
    pub(super) fn new(image: &Arc<[u8]>, parts: Vec<Part>) -> Arc<Self> {
        let origin = Arc::new(Self { image: image.clone(), parts });
        lock(&LIVE).insert(image.as_ptr().addr(), Arc::downgrade(&origin));
        origin
    }

    /// `None` unless `bytes` are those of a `Compiled`, and no copy of them.
    pub(crate) fn of(bytes: &[u8]) -> Option<Arc<Self>> {
        let origin = lock(&LIVE).get(&bytes.as_ptr().addr()).and_then(Weak::upgrade);
        origin.filter(|origin| origin.image.len() == bytes.len())
    }

    /// The mangled name of the probe for an `extern "C"` kernel, or why there is none.
    pub(crate) fn probe_symbol(&self, kernel: &str) -> Result<String, String> {
        let (found, failed): (Vec<_>, Vec<_>) =
            self.parts.iter().filter_map(|part| part.probe_symbol(kernel)).partition(Result::is_ok);
        // Of LTO-IR we cannot tell whether it defines the kernel, or only declares it.
        if found.windows(2).any(|pair| pair[0] != pair[1]) {
            return Err("the linked programs disagree on its signature".into());
        }
        let first = found.into_iter().chain(failed).next();
        first.unwrap_or_else(|| Err("no program that we compiled defines it".into()))
    }
}

impl Part {
    /// Takes the list of headers out of `compiled`, which `job` has just given.
    pub(super) fn new(job: Job, compiled: &mut Compiled) -> Self {
        let stamp = |path: PathBuf| (path.clone(), Probe::Stamp.ask(&path));
        let stamps = std::mem::take(&mut compiled.header_paths).into_iter().map(stamp).collect();
        Self { job, image: compiled.image.clone(), stamps, answers: Mutex::default() }
    }

    /// `None` if this program is known not to define the kernel.
    fn probe_symbol(&self, kernel: &str) -> Option<Result<String, String>> {
        let mut answers = lock(&self.answers);
        if !answers.contains_key(kernel) {
            let alone = vec![kernel.to_owned()];
            let all = unmangled_kernels(&self.image).unwrap_or_else(|| alone.clone());
            all.iter().find(|name| *name == kernel)?;
            // One kernel that cannot be named, such as one in a namespace, fails the whole parse.
            let retry = |why| if all == alone { Err(why) } else { self.ask(&alone) };
            match self.ask(&all).or_else(retry) {
                Ok(found) => answers.extend(found),
                Err(why) => answers.extend([(kernel.to_owned(), Err(why))]),
            }
        }
        answers.get(kernel).cloned()
    }

    fn ask(&self, kernels: &[String]) -> Result<BTreeMap<String, Result<String, String>>, String> {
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
            let first = error.log().and_then(|log| log.lines().find(|it| it.contains("error")));
            let reason = first.map_or_else(|| error.to_string(), String::from);
            format!("the compiler could not name `::{}` ({reason})", kernels[0])
        })?;
        let answer = |kernel: &String| match expressions(kernel).map(|it| compiled.names.get(&it)) {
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
        lock(&LIVE).remove(&self.image.as_ptr().addr());
    }
}
