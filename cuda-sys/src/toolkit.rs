//! Finds an installed toolkit for a build script. This crate's own compiles this module too.

use std::env;
use std::fmt::{self, Write};
use std::fs::File;
use std::io::Read;
use std::path::{self, Path, PathBuf};

use crate::library::Version;
use crate::library::places::{self, Machine, Place};

const OVERRIDE: &str = "CUDA_SYS_RUNTIME";

/// `PATH` also steers the search. It is left out because editors and shells disagree on it, and
/// each would rebuild the other's work.
const WATCHED: [&str; 5] =
    [OVERRIDE, "PKG_CONFIG_PATH", "PKG_CONFIG_LIBDIR", "CONDA_PREFIX", "VIRTUAL_ENV"];

/// The CUDA toolkit whose libcudart the `toolkit` feature links. Needs the `find-toolkit` feature.
///
/// ```no_run
/// // In build.rs:
/// let toolkit = cuda_sys::Toolkit::find()?;
/// println!("cargo::rustc-env=CUDA_ROOT={}", toolkit.root.display());
/// # Ok::<(), cuda_sys::ToolkitError>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Toolkit {
    /// Its top folder.
    pub root: PathBuf,
    /// The version of its headers.
    pub version: Version,
    /// Its header folders.
    pub include: Vec<PathBuf>,
    /// The runtime's file to link against.
    pub cudart: PathBuf,
    /// Its compiler, which a toolkit made of wheels may lack.
    pub nvcc: Option<PathBuf>,
}

impl Toolkit {
    /// Finds the toolkit for the target that Cargo is building for. Call it from a build script: it
    /// prints the lines that make Cargo run the script again when the answer may have changed.
    ///
    /// # Errors
    /// There is no usable toolkit. The error lists each place tried.
    pub fn find() -> Result<Self, ToolkitError> {
        for variable in WATCHED.iter().chain(&places::TOOLKIT_VARIABLES) {
            println!("cargo::rerun-if-env-changed={variable}");
        }
        let mut machine = Machine::host();
        if let Ok(arch) = env::var("CARGO_CFG_TARGET_ARCH") {
            machine.arch = arch;
            machine.windows = env::var_os("CARGO_CFG_WINDOWS").is_some();
        }
        let toolkit = find(&machine).map_err(ToolkitError)?;
        println!("cargo::rerun-if-changed={}", toolkit.cudart.display());
        Ok(toolkit)
    }
}

/// Why [`Toolkit::find`] found no toolkit.
#[derive(Clone)]
pub struct ToolkitError(String);

impl fmt::Display for ToolkitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Readable, because this is what a failed build script prints.
impl fmt::Debug for ToolkitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for ToolkitError {}

fn find(machine: &Machine) -> Result<Toolkit, String> {
    if let Some(file) = machine.value(OVERRIDE) {
        let toolkit = if file.is_absolute() && file.is_file() {
            examine(machine, &Place::new(OVERRIDE, places::toolkit_around(&file)))
        } else {
            Err("is not the full path of a file".into())
        };
        return toolkit.map_err(|why| format!("{OVERRIDE} is {}, which {why}", file.display()));
    }

    let mut tried = String::new();
    let mut usable = |place: Place| {
        let outcome = examine(machine, &place);
        if let Err(why) = &outcome {
            let _ = write!(tried, "\n  {} ({}) {why}", place.root.display(), place.found_by);
        }
        outcome.ok()
    };
    if let Some(toolkit) = from_pkg_config().chain(machine.named_toolkits()).find_map(&mut usable) {
        return Ok(toolkit);
    }
    // Nobody chose among these, so one with a compiler beats, say, the wheels that PyTorch brings.
    let others = machine.loader_path().into_iter().chain(machine.usual_places());
    let others =
        others.map(|place| Place::new(place.found_by, places::toolkit_around(&place.root)));
    let best = others.filter_map(usable).min_by_key(|toolkit| toolkit.nvcc.is_none());
    best.ok_or(format!(
        "this build needs a CUDA 12 or 13 toolkit: install one, or set CUDA_HOME to its \
         folder. Tried pkg-config, and:{tried}"
    ))
}

/// NVIDIA names its files like `cudart-13.0.pc`, and pkg-config can only be asked for a name.
fn from_pkg_config() -> impl Iterator<Item = Place> {
    let minors = |major| (0..16).rev().map(move |minor| format!("cudart-{major}.{minor}"));
    let names = ["cudart".to_owned()].into_iter().chain(minors(13)).chain(minors(12));
    names.filter_map(|name| {
        let lib = path::absolute(pkg_config::get_variable(&name, "libdir").ok()?).ok()?;
        Some(Place::new("pkg-config", places::toolkit_around(&lib)))
    })
}

/// The toolkit at a place, or what it lacks.
fn examine(machine: &Machine, place: &Place) -> Result<Toolkit, String> {
    if let Some(fault) = place.fault {
        return Err(format!("cannot be used: {fault}"));
    }
    let include = machine.headers_of(place);
    let version = include.iter().find_map(|folder| places::header_version(folder));
    let version = Version::decode(version.ok_or("has no CUDA headers")?);
    let major = version.major;
    if !matches!(major, 12 | 13) {
        return Err(format!("is CUDA {major}, and only CUDA 12 and 13 are supported"));
    }
    if !include.iter().any(|it| it.join("crt/host_config.h").is_file()) {
        return Err("has no crt/ headers, which come with nvcc".into());
    }
    let cudart = if machine.windows {
        let files = ["lib/x64/cudart.lib", "lib/cudart.lib"].map(|it| place.root.join(it));
        files.into_iter().find(|file| file.is_file())
    } else {
        let pattern = format!("libcudart.so.{major}*");
        let folders = machine.library_dirs(place);
        let mut files = folders.iter().flat_map(|folder| places::matching(folder, &pattern));
        files.find(|file| is_built_for(file, &machine.arch))
    };
    let cudart = cudart.ok_or_else(|| format!("has no libcudart {major} for {}", machine.arch))?;
    let nvcc = place.root.join("bin").join(format!("nvcc{}", env::consts::EXE_SUFFIX));
    let nvcc = nvcc.is_file().then_some(nvcc);
    Ok(Toolkit { root: place.root.clone(), version, include, cudart, nvcc })
}

/// A toolkit for cross-compiling holds the host's libraries too. ELF names the machine at byte 18.
fn is_built_for(file: &Path, arch: &str) -> bool {
    let mut header = [0; 19];
    let read = File::open(file).and_then(|mut file| file.read_exact(&mut header));
    read.is_ok() && !matches!((header[18], arch == "x86_64"), (62, false) | (183, true))
}
