//! Source, and all that is needed to compile it.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fmt;
use std::path::{Path, PathBuf};

use super::raw::Compilation;
use super::{COMPILE, Compiled, LIMIT, Target, includes};
use crate::error::{Error, ErrorKind, Result};
use crate::text;

/// CUDA C++ source with its headers and options. See the [module](super) for an example.
///
/// A byte-order mark, any line ends and a trailing NUL make no difference. The source and each
/// header may have up to 64 MiB.
///
/// The toolkit's own headers, such as `cuda_fp16.h`, are searched after any `-I` option, in the
/// folders that [`cuda_sys::include_dirs`] finds.
#[derive(Clone)]
#[doc(alias = "nvrtcProgram")]
#[must_use]
pub struct Program {
    source: Vec<u8>,
    path: Option<PathBuf>,
    headers: BTreeMap<String, Vec<u8>>,
    options: Vec<String>,
    name_expressions: Vec<String>,
}

impl Program {
    /// A program with this source.
    #[doc(alias = "nvrtcCreateProgram")]
    pub fn new(source: &str) -> Self {
        Self {
            source: source.into(),
            path: None,
            headers: BTreeMap::new(),
            options: Vec::new(),
            name_expressions: Vec::new(),
        }
    }

    /// A program whose source is in a file, which may also be UTF-16 with a byte-order mark.
    ///
    /// `#include "name"` looks beside the including file, and takes headers there in the same
    /// forms. NVRTC reads those in other folders itself, and accepts no byte-order mark.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let error = |kind, why: &dyn fmt::Display| {
            let message = format!("cannot read {}: {why}", path.display());
            Error::new(kind, "Program::from_file", message)
        };
        let bytes = text::read(path, LIMIT).map_err(|why| match why.kind() {
            std::io::ErrorKind::FileTooLarge => error(ErrorKind::InvalidInput, &why),
            _ => error(ErrorKind::Io, &why),
        })?;
        Ok(Self {
            source: text::clean(&bytes).map_err(|why| error(ErrorKind::InvalidInput, &why))?,
            path: Some(std::path::absolute(path).map_err(|why| error(ErrorKind::Io, &why))?),
            ..Self::new("")
        })
    }

    /// Adds one of NVRTC's options, such as `-DTILE=32` or `--std=c++20`.
    ///
    /// The architecture is not an option here: give it to [`compile`](Self::compile).
    pub fn option(mut self, option: impl Into<String>) -> Self {
        self.options.push(option.into());
        self
    }

    /// Makes `#include "name"` and `#include <name>` give `text`, in place of any file or earlier
    /// header of that name.
    pub fn header(mut self, name: impl Into<String>, text: &str) -> Self {
        self.headers.insert(name.into(), text.into());
        self
    }

    /// Instantiates a kernel or variable by its C++ name, such as `scale<float>` or `&math::table`.
    /// [`Compiled::lowered_name`] then gives the name to load it by.
    #[doc(alias = "nvrtcAddNameExpression")]
    pub fn name_expression(mut self, expression: impl Into<String>) -> Self {
        self.name_expressions.push(expression.into());
        self
    }

    /// Compiles for a `&Device`, to a cubin such as `"sm_90a"`, or to PTX such as `"compute_80"`.
    ///
    /// If the source is rejected the error's kind is [`ErrorKind::Compile`], and it holds the
    /// compiler's [log](Error::log).
    #[doc(alias = "nvrtcCompileProgram")]
    pub fn compile(&self, target: impl Into<Target>) -> Result<Compiled> {
        self.compile_for(&target.into())
    }

    fn compile_for(&self, target: &Target) -> Result<Compiled> {
        let mut options = self.own_options()?;
        let expressions = self.name_expressions.iter();
        let expressions = expressions.map(|it| c_string(it.as_str(), "name expression"));
        let expressions = expressions.collect::<Result<Vec<_>>>()?;
        let mut compilation = self.compilation()?;
        let architecture = target.architecture()?;

        options.push(c_string(format!("-arch={architecture}"), "target")?);
        let toolkit = cuda_sys::include_dirs();
        for folder in &toolkit {
            let option = [b"-I", folder.as_os_str().as_encoded_bytes()].concat();
            options.push(c_string(option, "folder")?);
        }
        for expression in &expressions {
            compilation.add_name_expression(expression)?;
        }

        let outcome = compilation.compile(&options);
        let log = compilation.log();
        if let Err(error) = outcome {
            return Err(explain(error, &log, &architecture, &toolkit).with_log(log));
        }
        let image = match architecture.starts_with("sm_") {
            true => compilation.cubin()?,
            false => compilation.ptx()?,
        };
        if image.is_empty() {
            let message = "the options ask for code that a module cannot load; \
                           leave out `-dlto` and `--optix-ir`";
            return Err(Error::invalid(COMPILE, message).with_log(log));
        }
        let mut names = BTreeMap::new();
        for (expression, c_expression) in self.name_expressions.iter().zip(&expressions) {
            names.insert(expression.clone(), compilation.lowered_name(c_expression)?);
        }
        Ok(Compiled { image, architecture, log, names })
    }

    fn own_options(&self) -> Result<Vec<CString>> {
        let checked = |option: &String| {
            let name = option.trim_start().split(['=', ' ']).next();
            if matches!(name, Some("-arch" | "--gpu-architecture")) {
                let message = format!(
                    "the option {option:?} would override the target; \
                     give the architecture to `compile`, as in `compile(\"sm_90a\")`"
                );
                return Err(Error::invalid(COMPILE, message));
            }
            c_string(option.as_str(), "option")
        };
        self.options.iter().map(checked).collect()
    }

    /// Hands the source and headers to NVRTC.
    fn compilation(&self) -> Result<Compilation> {
        let mut source = clean(&self.source, "the source")?;
        let mut headers = BTreeMap::new();
        for (name, text) in &self.headers {
            let text = clean(text, format_args!("the header {name:?}"))?;
            headers.insert(name.clone(), text);
        }
        let name = match &self.path {
            Some(path) => {
                includes::preload(path, &mut source, &mut headers);
                path.as_os_str().as_encoded_bytes()
            }
            None => b"program.cu",
        };
        let headers = headers
            .into_iter()
            .map(|(name, text)| Ok((c_string(name, "header name")?, c_string(text, "header")?)));
        let headers = headers.collect::<Result<Vec<_>>>()?;
        let name = c_string(name, "path")?;
        Compilation::new(&name, &c_string(source, "source")?, &headers)
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Program")
            .field("path", &self.path)
            .field("headers", &self.headers.keys())
            .field("options", &self.options)
            .field("name_expressions", &self.name_expressions)
            .finish_non_exhaustive()
    }
}

fn clean(bytes: &[u8], what: impl fmt::Display) -> Result<Vec<u8>> {
    let text = match bytes.len() > LIMIT {
        true => Err(text::over(LIMIT)),
        false => text::clean(bytes),
    };
    text.map_err(|why| Error::invalid(COMPILE, format!("{what} is refused: {why}")))
}

fn c_string(text: impl Into<Vec<u8>>, what: &str) -> Result<CString> {
    CString::new(text).map_err(|error| {
        let text = error.into_vec();
        let text = String::from_utf8_lossy(&text);
        Error::invalid(COMPILE, format!("the {what} {text:?} holds a NUL byte"))
    })
}

/// Adds what the compiler's log leaves out.
fn explain(error: Error, log: &str, architecture: &str, toolkit: &[PathBuf]) -> Error {
    if log.contains("invalid value for --gpu-architecture") || log.contains("--nv_arch") {
        let detail = format!("this NVRTC does not know {architecture}");
        error.with_kind(ErrorKind::Unsupported).with_detail(detail)
    } else if log.contains("unrecognized token") && log.contains('\u{a0}') {
        error.with_detail("it holds no-break spaces, as pasted text may; replace them with spaces")
    } else if log.contains("unrecognized token") && log.contains('\u{feff}') {
        error.with_detail("a header has a byte-order mark; save it as plain UTF-8")
    } else if !log.contains("open source file") {
        error
    } else if toolkit.is_empty() {
        error.with_detail("no toolkit headers were found; if it needs them, set CUDA_HOME")
    } else {
        error.with_detail(format_args!("toolkit headers were sought in {toolkit:?}"))
    }
}

static_assertions::assert_impl_all!(Program: Send, Sync);
