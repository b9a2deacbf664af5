//! Where CUDA gets installed, in the order of the search.
//!
//! The loader, the build script and xtask all compile this module, so it uses only `std`. It looks
//! at folders and never opens a library. Every folder that it offers is absolute, so the current
//! directory plays no part.
//!
//! Its lists are short. It does without `sort` and `HashSet`, which every build would have to compile.

mod headers;
mod pattern;
mod variables;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

pub(crate) use self::headers::*;
use self::pattern::expand;
pub(crate) use self::pattern::matching;

/// The variables that by custom name a toolkit.
pub(crate) const TOOLKIT_VARIABLES: [&str; 5] =
    ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDA_TOOLKIT_ROOT_DIR", "CUDAToolkit_ROOT"];

/// Where Linux systems put CUDA, below `/`. Of several matches the newest version comes first.
const LINUX_PLACES: [(&str, &str); 16] = [
    ("installer", "usr/local/cuda"),
    ("installer", "usr/local/cuda-*"),
    ("installer", "opt/cuda"),
    ("installer", "opt/nvidia/hpc_sdk/Linux_*/*/cuda"),
    ("installer", "opt/nvidia/hpc_sdk/Linux_*/*/math_libs"),
    ("installer", "opt/nvidia/hpc_sdk/Linux_*/*/comm_libs/nccl"),
    ("WSL", "usr/lib/wsl"),
    ("NixOS", "run/opengl-driver"),
    ("NixOS", "run/current-system/sw"),
    ("Jetson", "usr/lib/aarch64-linux-gnu/nvidia"),
    ("Jetson", "usr/lib/aarch64-linux-gnu/tegra"),
    ("container", "usr/local/nvidia"),
    ("distribution", "usr"),
    ("distribution", "usr/lib/*-linux-gnu/nvidia/current"),
    ("distribution", "usr/lib/cuda"),
    ("distribution", "usr/local"),
];

/// The folders of the wheels with CUDA's own headers, below `site-packages/nvidia`: one for CUDA 13,
/// many for 12.
const WHEELS: [&str; 5] = ["cu13", "cuda_runtime", "cuda_nvrtc", "cuda_nvcc", "cuda_cccl"];

/// What the search depends on.
#[derive(Clone, Debug)]
pub(crate) struct Machine {
    pub(crate) windows: bool,
    /// As in `std::env::consts::ARCH`.
    pub(crate) arch: String,
    /// The top of the file system.
    pub(crate) root: PathBuf,
    pub(crate) variables: Vec<(OsString, OsString)>,
    /// The running program.
    pub(crate) program: Option<PathBuf>,
}

/// A folder that may hold CUDA's libraries or headers.
#[derive(Clone, Debug)]
pub(crate) struct Place {
    pub(crate) root: PathBuf,
    pub(crate) found_by: &'static str,
    /// Why the folder is not to be searched, when a variable names one that is no good.
    pub(crate) fault: Option<&'static str>,
    /// Whether the libraries are in `root` itself, and never in `lib` and the like.
    flat: bool,
}

impl Place {
    pub(crate) fn new(found_by: &'static str, root: PathBuf) -> Self {
        Self { root, found_by, fault: None, flat: false }
    }

    fn flat(found_by: &'static str, root: PathBuf) -> Self {
        Self { flat: true, ..Self::new(found_by, root) }
    }
}

impl Machine {
    /// The machine that this code runs on.
    pub(crate) fn host() -> Self {
        Self {
            windows: cfg!(windows),
            arch: env::consts::ARCH.into(),
            root: "/".into(),
            variables: env::vars_os().collect(),
            program: env::current_exe().ok(),
        }
    }

    /// Every place, in the order of the search.
    pub(crate) fn places(&self) -> Vec<Place> {
        [self.named_toolkits(), self.loader_path(), self.usual_places()].concat()
    }

    /// The toolkits that `CUDA_HOME` and its like name.
    pub(crate) fn named_toolkits(&self) -> Vec<Place> {
        let mut places = Vec::new();
        for variable in TOOLKIT_VARIABLES {
            for path in self.list(variable) {
                let fault = if path.is_relative() {
                    Some("it is not an absolute path")
                } else if !path.exists() {
                    Some("it does not exist")
                } else {
                    None
                };
                let root = if fault.is_some() { path } else { toolkit_around(&path) };
                places.push(Place { fault, ..Place::new(variable, root) });
            }
        }
        unique(places)
    }

    /// Under WSL, the folder of Windows's driver. No other can reach the GPU there, and a driver
    /// package that was installed by mistake would come before it.
    pub(crate) fn wsl(&self) -> Vec<Place> {
        let is_wsl = self.root.join("dev/dxg").exists();
        Vec::from_iter(is_wsl.then(|| Place::new("WSL", self.root.join("usr/lib/wsl"))))
    }

    /// The folders in the system loader's path variable.
    pub(crate) fn loader_path(&self) -> Vec<Place> {
        let variable = if self.windows { "PATH" } else { "LD_LIBRARY_PATH" };
        unique(self.folders(variable).map(|it| Place::flat(variable, it)).collect())
    }

    /// Where CUDA is when no setting points to it: the user's environments, then the system's.
    pub(crate) fn usual_places(&self) -> Vec<Place> {
        let mut places = Vec::new();
        for prefix in self.folders("VIRTUAL_ENV") {
            places.extend(self.wheels_under(&prefix));
        }
        for prefix in self.folders("CONDA_PREFIX") {
            let root = if self.windows { prefix.join("Library") } else { prefix.clone() };
            places.push(Place::new("CONDA_PREFIX", root));
            places.extend(self.wheels_under(&prefix));
        }
        for site in self.folders("PYTHONPATH") {
            places.extend(self.wheels_in(&site));
        }
        for nvcc in self.on_path("nvcc") {
            let nvcc = if self.windows { nvcc } else { nvcc.canonicalize().unwrap_or(nvcc) };
            places.push(Place::new("nvcc on PATH", toolkit_around(&nvcc)));
        }
        // An environment that was never activated shows only in which Python runs, or would run.
        let pythons = ["python3", "python"].into_iter().flat_map(|name| self.on_path(name));
        let is_python = |path: &PathBuf| {
            path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"python"))
        };
        for python in self.program.clone().filter(is_python).into_iter().chain(pythons) {
            let prefix = toolkit_around(&python);
            if prefix.join("conda-meta").is_dir() {
                let root = if self.windows { prefix.join("Library") } else { prefix.clone() };
                places.push(Place::new("conda", root));
            }
            places.extend(self.wheels_under(&prefix));
        }
        if self.windows {
            self.windows_places(&mut places);
        } else {
            self.linux_places(&mut places);
        }
        unique(places)
    }

    fn windows_places(&self, places: &mut Vec<Place>) {
        for data in self.folders("APPDATA") {
            let sites = matching(&data, "Python/Python*/site-packages");
            places.extend(sites.iter().flat_map(|site| self.wheels_in(site)));
        }
        let programs = self.folders("ProgramFiles").next();
        let programs = programs.unwrap_or_else(|| r"C:\Program Files".into());
        let toolkits = expand(&programs, "NVIDIA GPU Computing Toolkit/CUDA/v*");
        places.extend(toolkits.into_iter().map(|root| Place::new("installer", root)));
    }

    fn linux_places(&self, places: &mut Vec<Place>) {
        for home in self.folders("HOME") {
            places.extend(self.wheels_under(&home.join(".local")));
        }
        for (found_by, pattern) in LINUX_PLACES {
            places
                .extend(expand(&self.root, pattern).into_iter().map(|it| Place::new(found_by, it)));
        }
        // The loader knows these too, but stops at the first file of a name, which may be a stub.
        for file in matching(&self.root, "etc/ld.so.conf.d/*.conf") {
            let text = fs::read_to_string(file).unwrap_or_default();
            let folders = text.lines().filter_map(|line| line.trim().strip_prefix('/'));
            places.extend(folders.map(|it| Place::flat("ld.so.conf", self.root.join(it))));
        }
        for prefix in ["usr/local", "usr", "opt/conda"] {
            places.extend(self.wheels_under(&self.root.join(prefix)));
        }
    }

    /// NVIDIA's wheels in the Python installation at `prefix`.
    fn wheels_under(&self, prefix: &Path) -> Vec<Place> {
        let sites = if self.windows { "Lib/site-packages" } else { "lib*/python3*/*-packages" };
        matching(prefix, sites).iter().flat_map(|site| self.wheels_in(site)).collect()
    }

    fn wheels_in(&self, site: &Path) -> Vec<Place> {
        let first = WHEELS.map(|name| site.join("nvidia").join(name));
        let wheels = first.into_iter().chain(matching(site, "nvidia/*"));
        let wheels = wheels.map(|root| Place::new("pip wheel", root));
        // On Windows PyTorch carries its own copies.
        let torch = self.windows.then(|| Place::flat("pip wheel", site.join("torch").join("lib")));
        wheels.chain(torch).filter(|it| it.root.is_dir()).collect()
    }

    fn on_path(&self, program: &str) -> Vec<PathBuf> {
        let name = format!("{program}{}", if self.windows { ".exe" } else { "" });
        self.folders("PATH").map(|it| it.join(&name)).filter(|it| it.is_file()).collect()
    }

    /// The existing folders of a place that may hold shared libraries.
    pub(crate) fn library_dirs(&self, place: &Place) -> Vec<PathBuf> {
        let mut folders = if place.flat {
            Vec::new()
        } else if self.windows {
            let arch = if self.arch == "aarch64" { "arm64" } else { "x64" };
            let bin = place.root.join("bin");
            vec![bin.join(arch), bin.join(&self.arch), bin]
        } else {
            let multiarch = format!("lib/{}-linux-gnu", self.arch);
            let plain = [&multiarch, "lib64", "lib"].map(|it| place.root.join(it));
            let targets = self.targets(&place.root).map(|it| it.join("lib"));
            plain.into_iter().chain(targets).collect()
        };
        folders.push(place.root.clone());
        if !place.flat {
            folders.push(place.root.join("extras/CUPTI/lib64"));
        }
        folders.retain(|folder| folder.is_dir());
        folders
    }

    /// A toolkit's folders for this architecture. Arm servers are `sbsa`, and Jetson is `aarch64`.
    fn targets(&self, root: &Path) -> impl Iterator<Item = PathBuf> {
        let sbsa = (self.arch == "aarch64").then_some("sbsa");
        let names = [self.arch.as_str()].into_iter().chain(sbsa);
        names.map(move |name| root.join(format!("targets/{name}-linux")))
    }
}

/// The top of the installation, given it or something in it such as `bin/nvcc` or `lib64`.
pub(crate) fn toolkit_around(path: &Path) -> PathBuf {
    const INNER: [&str; 10] =
        ["bin", "Scripts", "include", "lib", "lib64", "stubs", "x64", "x86_64", "arm64", "aarch64"];
    let is_inner = |path: &Path| {
        let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let for_one_target =
            name.ends_with("-linux-gnu") || path.parent().is_some_and(|it| it.ends_with("targets"));
        INNER.contains(&name) || name == "targets" || for_one_target || path.is_file()
    };
    let top = path.ancestors().find(|path| !is_inner(path));
    top.unwrap_or(path).components().collect()
}

fn unique(places: Vec<Place>) -> Vec<Place> {
    let mut kept: Vec<Place> = Vec::new();
    for place in places {
        if kept.iter().all(|other| other.root != place.root) {
            kept.push(place);
        }
    }
    kept
}

/// The paths that exist, without any that leads to the same place as an earlier one.
pub(crate) fn distinct(paths: Vec<PathBuf>) -> Vec<PathBuf> {
    let (mut kept, mut seen) = (Vec::new(), Vec::new());
    for path in paths {
        if let Some(real) = path.canonicalize().ok().filter(|real| !seen.contains(real)) {
            seen.push(real);
            kept.push(path);
        }
    }
    kept
}
