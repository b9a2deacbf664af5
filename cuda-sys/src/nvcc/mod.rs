//! Compiles `.cu` files in a build script.

mod headers;
mod probe;
mod session;
mod text;

use std::path::{Path, PathBuf};
use std::{env, fmt, fs};

use self::session::Session;
use crate::{Toolkit, signatures};

type Result<T, E = NvccError> = std::result::Result<T, E>;

/// Options that would undo what [`Nvcc`] arranges, and what to do instead.
const RESERVED_OPTIONS: [(&[&str], &str); 3] = [
    (
        &["arch", "gpu-architecture", "code", "gpu-code", "gencode", "generate-code"],
        "give the architectures to `Nvcc::new`",
    ),
    (
        &["rdc", "relocatable-device-code", "dc", "device-c", "dlto", "dlink-time-opt"],
        "device code is not linked, so `#include` what a kernel calls",
    ),
    (&["I", "include-path"], "use `Nvcc::include`"),
];

const PATH_RECORDING_OPTIONS: [&str; 4] =
    ["-lineinfo", "--generate-line-info", "-G", "--device-debug"];

/// Compiles `.cu` files in a build script, with the nvcc of the [`Toolkit`]. Needs the `nvcc` feature.
///
/// The program then needs only a driver to run its kernels, and starts even without one. Cargo runs
/// the script again when a source, or a header that it included, has changed. The host compiler and
/// its flags are those that the `cc` crate chooses, so `CXX` and `CXXFLAGS` apply.
///
/// ```no_run
/// // In build.rs:
/// let nvcc = cuda_sys::Nvcc::new(["sm_80", "sm_90", "compute_80"]).include("include");
/// nvcc.fatbin("kernels", "src/kernels.cu")?;
/// # Ok::<(), cuda_sys::NvccError>(())
/// ```
///
/// The program embeds that with `include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin"))`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Nvcc {
    architectures: Vec<String>,
    includes: Vec<PathBuf>,
    /// Each is `NAME=value`.
    definitions: Vec<String>,
    options: Vec<String>,
}

impl Nvcc {
    /// Compiles for each of `architectures`. One such as `sm_90` or `sm_90a` gives machine code. One
    /// such as `compute_80` gives PTX, which the driver compiles for that GPU or any later one.
    pub fn new(architectures: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            architectures: architectures.into_iter().map(Into::into).collect(),
            includes: Vec::new(),
            definitions: Vec::new(),
            options: Vec::new(),
        }
    }

    /// Adds a folder of headers, which is searched before the toolkit's.
    pub fn include(mut self, folder: impl Into<PathBuf>) -> Self {
        self.includes.push(folder.into());
        self
    }

    /// Defines a macro. `value` is C++ text, and needs no escapes.
    pub fn define(mut self, name: &str, value: &str) -> Self {
        self.definitions.push(format!("{name}={value}"));
        self
    }

    /// Adds one of nvcc's options, such as `--use_fast_math` or `-std=c++20`.
    ///
    /// nvcc passes options on through a shell, so one may hold only letters, digits and `-_=+.,:/`.
    /// It runs in a folder of its own, so a path here must be absolute.
    pub fn option(mut self, option: impl Into<String>) -> Self {
        self.options.push(option.into());
        self
    }

    /// Compiles the device code of `source` to `<name>.fatbin` in `OUT_DIR`, and returns that path.
    ///
    /// The file ends with the signatures of its `extern "C"` kernels, which cuda-rt checks typed
    /// kernels against. Learning them takes a second compilation, to PTX. On docs.rs the file is empty.
    ///
    /// # Errors
    /// There is no toolkit or no nvcc; a name, path, architecture or option is refused; or nvcc
    /// fails, in which case the error has its output.
    pub fn fatbin(&self, name: &str, source: impl AsRef<Path>) -> Result<PathBuf> {
        let targets = self.check(name)?;
        let path = out_dir()?.join(format!("{name}.fatbin"));
        let mut image = Vec::new();
        if !is_on_docs_rs() {
            let session = Session::new(self)?;
            let source = source.as_ref();
            self.check_recorded_paths(source)?;
            let fatbin = session.compile(name, source, &targets, "-fatbin", "fatbin")?;
            image = fs::read(&fatbin).map_err(cannot("read", &fatbin))?;
            signatures::append(&mut image, probe::signatures(&session, name, source, &targets)?);
        }
        fs::write(&path, image).map_err(cannot("write", &path))?;
        Ok(path)
    }

    /// Compiles `sources` with their host code, such as `<<<>>>` launchers, into the static library
    /// `name`. The crate is linked with that library, and with the toolkit's static runtime.
    ///
    /// That runtime looks for the driver at its first call, which returns an error if there is none.
    /// Its last error is its own, so have each launcher return `cudaGetLastError()`. Do not also turn
    /// on the `toolkit` feature, which links the shared runtime. On docs.rs nothing is compiled.
    ///
    /// # Errors
    /// Those of [`Self::fatbin`]; there are no sources; or the toolkit has no static runtime.
    pub fn library(
        &self,
        name: &str,
        sources: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> Result<()> {
        let targets = self.check(name)?;
        if is_on_docs_rs() {
            return Ok(());
        }
        let session = Session::new(self)?;
        let mut archive = cc::Build::new();
        let mut count = 0;
        for source in sources {
            self.check_recorded_paths(source.as_ref())?;
            let unit = format!("{name}_{count}");
            archive.object(session.compile(&unit, source.as_ref(), &targets, "-c", "o")?);
            count += 1;
        }
        if count == 0 {
            return Err(NvccError(format!("the library `{name}` has no sources")));
        }
        let archived = archive.cpp(true).try_compile(name);
        archived.map_err(|why| NvccError(format!("cannot make the library `{name}`: {why}")))?;
        link_static_runtime(&session.toolkit)
    }

    /// Refuses what is wrong before a toolkit is needed.
    fn check(&self, name: &str) -> Result<Vec<Target>> {
        if !text::is_name(name) {
            let why = "must start with a letter, and have only letters, digits, `_` and `-`";
            return Err(NvccError(format!("the name {name:?} {why}")));
        }
        for option in &self.options {
            check_option(option)?;
        }
        if let Some(definition) = self.definitions.iter().find(|text| text.contains(['\n', '\0'])) {
            return Err(NvccError(format!("the macro {definition:?} must be one line of text")));
        }
        if self.architectures.is_empty() {
            return Err(NvccError("give `Nvcc::new` an architecture, such as \"sm_90\"".into()));
        }
        self.architectures.iter().map(|name| Target::parse(name)).collect()
    }

    /// For line numbers nvcc writes paths into PTX, between double quotes that it does not escape.
    fn check_recorded_paths(&self, source: &Path) -> Result<()> {
        let records_paths = |option: &&String| PATH_RECORDING_OPTIONS.contains(&option.as_str());
        let Some(option) = self.options.iter().find(records_paths) else { return Ok(()) };
        for path in self.includes.iter().map(PathBuf::as_path).chain([source]) {
            let path = session::absolute(path)?;
            if path.contains('"') {
                let why = format!("nvcc cannot record the path {path}, which has a double quote");
                return Err(NvccError(format!("{why}; rename it, or leave out {option}")));
            }
        }
        Ok(())
    }
}

fn check_option(option: &str) -> Result<()> {
    let refused = |why: &str| NvccError(format!("the option {option:?} is refused: {why}"));
    let name = option.trim_start_matches('-').split('=').next().unwrap_or_default();
    let name = if option.starts_with("-I") { "I" } else { name };
    for (names, advice) in RESERVED_OPTIONS {
        if option.starts_with('-') && names.contains(&name) {
            return Err(refused(advice));
        }
    }
    if !text::is_plain_word(option) {
        return Err(refused(
            "nvcc would pass it to a shell. Give one word to each `Nvcc::option`, \
             and use `Nvcc::define` and `Nvcc::include` for other text",
        ));
    }
    Ok(())
}

/// One kind of code in a fatbin.
struct Target {
    /// Such as `sm_90a` or `compute_90a`.
    code: String,
    /// The PTX that the code is made from, such as `compute_90a`.
    ptx: String,
}

impl Target {
    fn parse(name: &str) -> Result<Self> {
        let version =
            name.strip_prefix("sm_").or(name.strip_prefix("compute_")).unwrap_or_default();
        let digits = version.strip_suffix(['a', 'f']).unwrap_or(version);
        if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
            let advice = "write one such as \"sm_90\", \"sm_90a\" or \"compute_80\"";
            return Err(NvccError(format!("{name:?} is no architecture; {advice}")));
        }
        Ok(Self { code: name.to_owned(), ptx: format!("compute_{version}") })
    }
}

fn link_static_runtime(toolkit: &Toolkit) -> Result<()> {
    let is_windows = env::var_os("CARGO_CFG_WINDOWS").is_some();
    let file = if is_windows { "cudart_static.lib" } else { "libcudart_static.a" };
    let mut runtime = toolkit.cudart.with_file_name(file);
    // A conda prefix links only the shared runtime into `lib`.
    if !runtime.is_file()
        && let Ok(real) = toolkit.cudart.canonicalize()
    {
        runtime = real.with_file_name(file);
    }
    // `cc` has put `OUT_DIR` on the linker's path. The toolkit's own folder would also bring a conda
    // prefix's other libraries there.
    let bytes = fs::read(&runtime).map_err(cannot("read the static runtime", &runtime))?;
    let copy = out_dir()?.join(file);
    fs::write(&copy, bytes).map_err(cannot("write", &copy))?;
    println!("cargo::rustc-link-lib=static=cudart_static");
    Ok(())
}

fn is_on_docs_rs() -> bool {
    println!("cargo::rerun-if-env-changed=DOCS_RS");
    env::var_os("DOCS_RS").is_some()
}

fn out_dir() -> Result<PathBuf> {
    let folder = env::var_os("OUT_DIR").map(PathBuf::from);
    folder.ok_or_else(|| NvccError("OUT_DIR is not set; use `Nvcc` in a build script".into()))
}

/// For `map_err` on an operation on a file.
fn cannot(verb: &str, path: &Path) -> impl FnOnce(std::io::Error) -> NvccError {
    move |why| NvccError(format!("cannot {verb} {}: {why}", path.display()))
}

/// Why [`Nvcc`] could not compile.
#[derive(Clone)]
pub struct NvccError(String);

impl fmt::Display for NvccError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Readable, because this is what a failed build script prints.
impl fmt::Debug for NvccError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for NvccError {}
