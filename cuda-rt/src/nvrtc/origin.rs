//! The programs behind an image, so that the compiler can be asked for a kernel's signature.
//!
//! The symbol of an `extern "C"` kernel tells nothing of its parameters. So the program is parsed
//! again with a *probe*: a template that is instantiated with the kernel's type, and whose mangled
//! name therefore spells it out. That is left until a typed kernel is asked for.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use rustc_hash::FxHashMap;

use super::job::{Job, Output};
use crate::error::Result;
use crate::image::Image;
use crate::process::lock;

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

/// A program that went into an image, and what it was compiled to.
pub(super) type Part = (Job, Arc<[u8]>);

pub(crate) struct Origin {
    image: Arc<[u8]>,
    parts: Vec<Part>,
    /// The probe's symbol, by the kernel's name.
    answers: Mutex<BTreeMap<String, String>>,
}

impl Origin {
    pub(super) fn new(image: &Arc<[u8]>, parts: Vec<Part>) -> Arc<Self> {
        let origin = Arc::new(Self { image: image.clone(), parts, answers: Mutex::default() });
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
        let mut answers = lock(&self.answers);
        let mut why = "no program that we compiled defines it".to_owned();
        for (job, image) in &self.parts {
            if answers.contains_key(kernel) {
                break;
            }
            let alone = vec![kernel.to_owned()];
            let all = unmangled_kernels(image).unwrap_or_else(|| alone.clone());
            if !all.iter().any(|name| name == kernel) {
                continue;
            }
            // One kernel that cannot be named, such as one in a namespace, fails the whole parse.
            let retry = |error| if all == alone { Err(error) } else { ask(job, &alone) };
            match ask(job, &all).or_else(retry) {
                Ok(found) => answers.extend(found),
                Err(error) => {
                    let first =
                        error.log().and_then(|log| log.lines().find(|it| it.contains("error")));
                    let reason = first.map_or_else(|| error.to_string(), String::from);
                    why = format!("the compiler could not name `::{kernel}` ({reason})");
                }
            }
        }
        answers.get(kernel).cloned().ok_or(why)
    }
}

/// `None` for an image whose kernels cannot be listed, such as LTO-IR.
fn unmangled_kernels(image: &[u8]) -> Option<Vec<String>> {
    let symbols = Image::parse(image).ok()?.symbols();
    let names = symbols.kernels.as_ref()?.iter().filter(|name| !name.starts_with("_Z"));
    Some(names.map(String::from).collect())
}

/// Gives each kernel's name with its probe's symbol.
fn ask(job: &Job, kernels: &[String]) -> Result<Vec<(String, String)>> {
    let expression = |kernel: &String| format!("cuda_rt_probe<decltype(::{kernel})>");
    let compiled = Job {
        source: [&job.source, PROBE.as_bytes()].concat(),
        name_expressions: kernels.iter().map(expression).collect(),
        output: Output::Names,
        ..job.clone()
    }
    .compile()?;
    let answer =
        |kernel: &String| Ok((kernel.clone(), compiled.lowered_name(&expression(kernel))?.into()));
    kernels.iter().map(answer).collect()
}

impl Drop for Origin {
    fn drop(&mut self) {
        lock(&LIVE).remove(&self.image.as_ptr().addr());
    }
}
