//! One compilation: everything that decides its result, and the calls that get it.

use std::collections::BTreeMap;
use std::ffi::{CString, OsString};
use std::path::PathBuf;

use cuda_sys::Version;

use super::includes::{self, Files};
use super::options::Search;
use super::raw::{self, Compilation};
use super::{COMPILE, Compiled, bundled, hints, log, standard};
use crate::base::error::{Error, Result};

/// A checked [`Program`](super::Program) with its target. All of it but the toolkit's paths goes
/// into the cache's key.
#[derive(Clone, Hash)]
pub(super) struct Job {
    /// The source's file name, for the log and for finding headers beside it.
    pub(super) name: OsString,
    pub(super) source: Vec<u8>,
    pub(super) headers: BTreeMap<String, Vec<u8>>,
    pub(super) options: Vec<String>,
    pub(super) search: Search,
    pub(super) name_expressions: Vec<String>,
    pub(super) architecture: String,
    /// The toolkit's header folders, which are searched last.
    pub(super) toolkit: Vec<PathBuf>,
    /// Whether every file that the result may depend on must be found.
    pub(super) is_cached: bool,
    pub(super) output: Output,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Output {
    /// A cubin or PTX.
    Code,
    /// Code for a linker, which is LTO-IR if the options ask for that.
    #[cfg(feature = "link")]
    Object,
    /// Only the lowered names.
    Names,
}

/// The first NVRTC that we have seen give lowered names without generating code.
const HAS_SYNTAX_ONLY: Version = Version::new(12, 9);

/// What an attempt to compile is given besides the job.
#[derive(Default)]
pub(super) struct Extras {
    /// The folders that are searched after the user's.
    pub(super) toolkit: Vec<PathBuf>,
    /// Standard headers that NVRTC asked for, though no `#include` shows them.
    pub(super) demanded: Vec<String>,
    /// Standard headers that go before the source, because it uses their names as nvcc allows.
    pub(super) implicit: Vec<&'static str>,
    /// Whether functions with no `__device__` or `__host__` are taken for device code. nvcc takes
    /// them for host code, which NVRTC refuses even as a declaration, and `cuda.h` is full of them.
    pub(super) default_device: bool,
    /// The outcome of unpacking NVRTC's own headers, once that was tried.
    pub(super) bundled: Option<Result<(), String>>,
}

impl Extras {
    /// Adds what the log of a failed attempt asks for. False if there is nothing more to try.
    fn extend(&mut self, log: &str) -> bool {
        match log::missing_header(log) {
            Some(name) if standard::exists(name) && !self.demanded.contains(&name.into()) => {
                self.demanded.push(name.into());
                true
            }
            Some(name) if self.bundled.is_none() && hints::package(name).is_some() => {
                let folders = bundled::unpack();
                self.bundled = Some(folders.clone().map(drop));
                let Ok(Some(folders)) = folders else { return false };
                self.toolkit.splice(..0, folders);
                self.demanded.clear();
                true
            }
            Some(_) => false,
            None => {
                let has_new_headers = self.add_implicit_headers(log);
                let needs_default_device = log.contains("-default-device") && !self.default_device;
                self.default_device |= needs_default_device;
                has_new_headers || needs_default_device
            }
        }
    }

    fn add_implicit_headers(&mut self, log: &str) -> bool {
        let before = self.implicit.len();
        for header in log::errors(log).filter_map(|error| standard::implicit::header_for(&error)) {
            if !self.implicit.contains(&header) {
                self.implicit.push(header);
            }
        }
        self.implicit.len() > before
    }
}

impl Job {
    /// Compiles, or takes the result from the cache if the job asks for that.
    pub(super) fn compile(&self) -> Result<Compiled> {
        #[cfg(feature = "cache")]
        if self.is_cached {
            return super::cache::compile(self);
        }
        self.run(&mut Files::default())
    }

    /// Compiles, and notes in `files` what the result depends on.
    ///
    /// An attempt that fails is repeated with more [`Extras`], so a program gets none that it can do
    /// without.
    pub(super) fn run(&self, files: &mut Files) -> Result<Compiled> {
        let mut extras = Extras { toolkit: self.toolkit.clone(), ..Extras::default() };
        let mut compiled = loop {
            match self.attempt(&extras, files) {
                Ok(compiled) => break compiled,
                Err(error) if error.log().is_some_and(|log| extras.extend(log)) => {}
                Err(error) => return Err(hints::explain(error, self, &extras)),
            }
        };
        if let Some(name) = extras.demanded.first() {
            files.note_gap(|| format!("what includes <{name}> was not found"));
        }
        let paths = files.answers.keys().map(|(_, path)| path.into());
        compiled.header_paths = paths.collect();
        Ok(compiled)
    }

    fn attempt(&self, extras: &Extras, files: &mut Files) -> Result<Compiled> {
        let sources = includes::gather(self, extras, files);
        let mut headers = Vec::new();
        for (name, text) in sources.headers {
            headers.push((c_string(name, "header name")?, c_string(text, "header")?));
        }
        let mut compilation = Compilation::new(
            &c_string(self.name.as_encoded_bytes(), "path")?,
            &c_string(sources.main, "source")?,
            &headers,
        )?;
        let expressions = c_strings(&self.name_expressions, "name expression")?;
        for expression in &expressions {
            compilation.add_name_expression(expression)?;
        }
        let outcome = compilation.compile(&self.all_options(extras)?);
        let log = compilation.log();
        if let Err(error) = outcome {
            return Err(error.with_log(log));
        }
        let image = match self.output {
            Output::Names => Vec::new(),
            #[cfg(feature = "link")]
            Output::Object if super::options::asks_for_lto(&self.options) => {
                compilation.lto_ir()?
            }
            _ if self.architecture.starts_with("sm_") => compilation.cubin()?,
            _ => compilation.ptx()?,
        };
        if image.is_empty() && self.output != Output::Names {
            let message = "the options ask for code that a module cannot load; \
                           leave out `-dlto` and `--optix-ir`, or give the program to a `Linker`";
            return Err(Error::invalid(COMPILE, message).with_log(log));
        }
        let mut names = BTreeMap::new();
        for (expression, c_expression) in self.name_expressions.iter().zip(&expressions) {
            names.insert(expression.clone(), compilation.lowered_name(c_expression)?);
        }
        Ok(Compiled::new(image.into(), self.architecture.clone(), log, names))
    }

    /// The user's options, and those that the target, the output and `extras` need.
    fn all_options(&self, extras: &Extras) -> Result<Vec<CString>> {
        let mut options = Vec::new();
        for name in &extras.implicit {
            options.push(c_string(format!("-include={name}"), "option")?);
        }
        options.extend(c_strings(&self.options, "option")?);
        options.push(c_string(format!("-arch={}", self.architecture), "target")?);
        if extras.default_device {
            options.push(c"-default-device".into());
        }
        if self.output == Output::Names && raw::version() >= Some(HAS_SYNTAX_ONLY) {
            options.push(c"-fdevice-syntax-only".into());
        }
        for folder in &extras.toolkit {
            let option = [b"-I", folder.as_os_str().as_encoded_bytes()].concat();
            options.push(c_string(option, "folder")?);
        }
        Ok(options)
    }
}

/// `what` names each text in the error.
pub(super) fn c_strings<'a>(
    texts: impl IntoIterator<Item = &'a String>,
    what: &str,
) -> Result<Vec<CString>> {
    texts.into_iter().map(|text| c_string(text.as_str(), what)).collect()
}

fn c_string(text: impl Into<Vec<u8>>, what: &str) -> Result<CString> {
    CString::new(text).map_err(|error| {
        let text = error.into_vec();
        let text = String::from_utf8_lossy(&text);
        Error::invalid(COMPILE, format!("the {what} {text:?} holds a NUL byte"))
    })
}
