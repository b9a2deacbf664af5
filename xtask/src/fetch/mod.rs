//! Downloads the wheels that `xtask/wheels.txt` pins, with pip, and unpacks them into `.cache`.

pub mod headers;
pub mod nvrtc;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use xshell::{Shell, cmd};

use crate::headers::Version;
use crate::support::{cache, files_under, in_parallel, root};

/// What a wheel is pinned for. This is the first word of its line.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Headers,
    Libraries,
    Libclang,
}

/// One line of `wheels.txt`.
#[derive(Debug)]
pub struct Pin {
    pub purpose: Purpose,
    pub package: String,
    release: String,
    pub version: Version,
    hashes: Vec<String>,
}

pub fn pins() -> Result<Vec<Pin>> {
    let text = fs::read_to_string(root().join("xtask/wheels.txt"))?;
    text.lines()
        .filter(|line| !line.trim().is_empty() && !line.starts_with('#'))
        .map(|line| {
            Pin::parse(line).with_context(|| {
                format!(
                    "xtask/wheels.txt: expected `PURPOSE PACKAGE==VERSION SHA256`, found `{line}`"
                )
            })
        })
        .collect()
}

/// Makes sure that every wheel with one of `purposes` is unpacked. Once it is, this runs nothing.
pub fn fetch(purposes: &[Purpose]) -> Result<()> {
    fetch_where(|pin| purposes.contains(&pin.purpose))
}

fn fetch_where(is_wanted: impl Fn(&Pin) -> bool) -> Result<()> {
    let pins = pins()?;
    let missing: Vec<_> = pins
        .iter()
        .filter(|pin| is_wanted(pin))
        .map(|pin| (pin, pin.destinations(&pins)))
        .filter(|(pin, folders)| !folders.iter().all(|folder| pin.is_unpacked_in(folder)))
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    let python = python()?;
    in_parallel(&missing, |(pin, folders)| {
        let name = format!("{} {}", pin.package, pin.release);
        eprintln!("fetching {name}");
        pin.unpack(&python, folders).with_context(|| format!("could not fetch {name}"))
    })?;
    Ok(())
}

pub fn everything_for_tests() -> Result<()> {
    headers::fetch(false)?;
    if cfg!(target_os = "linux") {
        fetch(&[Purpose::Headers])?;
        fetch(&[Purpose::Libraries, Purpose::Libclang])
    } else {
        eprintln!("fetching headers only: the libraries are pinned for Linux");
        fetch(&[Purpose::Headers])
    }
}

/// The toolkits that the pins cover, oldest first: one for each runtime wheel.
pub fn toolkit_versions(pins: &[Pin]) -> Vec<Version> {
    let mut versions: Vec<_> = pins
        .iter()
        .filter(|pin| pin.purpose == Purpose::Headers && pin.package.contains("runtime"))
        .map(|pin| pin.version)
        .collect();
    versions.sort();
    versions
}

pub fn toolkit_folder(version: Version) -> PathBuf {
    cache().join("cuda").join(version.to_string())
}

/// The CUDA major that a wheel of this package is built for.
pub fn cuda_major(package: &str) -> u32 {
    if package.contains("-cu12") { 12 } else { 13 }
}

pub fn opencl_folder() -> PathBuf {
    cache().join("opencl")
}

pub fn libclang_folder() -> PathBuf {
    cache().join("libclang")
}

impl Pin {
    fn parse(line: &str) -> Option<Self> {
        let mut words = line.split_whitespace();
        let purpose = match words.next()? {
            "headers" => Purpose::Headers,
            "libraries" => Purpose::Libraries,
            "libclang" => Purpose::Libclang,
            _ => return None,
        };
        let (package, release) = words.next()?.split_once("==")?;
        Some(Self {
            purpose,
            package: package.to_owned(),
            release: release.to_owned(),
            version: Version::parse(release)?,
            hashes: words.map(str::to_owned).collect(),
        })
    }

    /// The `crt/` headers come in a wheel of their own.
    fn is_crt(&self) -> bool {
        self.package.contains("-crt") || self.package.contains("-nvcc")
    }

    fn destinations(&self, pins: &[Pin]) -> Vec<PathBuf> {
        if self.purpose == Purpose::Libclang {
            vec![libclang_folder()]
        } else if self.package.contains("opencl") {
            vec![opencl_folder()]
        } else if !self.package.starts_with("nvidia-cuda-") || self.package.contains("cupti") {
            // These are no part of a toolkit's core, and most have version numbers of their own.
            vec![cache().join(format!("libraries/{}", cuda_major(&self.package)))]
        } else if self.is_crt() || self.package.contains("profiler") {
            // One copy serves a whole major.
            let versions = toolkit_versions(pins).into_iter();
            versions.filter(|v| v.major == self.version.major).map(toolkit_folder).collect()
        } else {
            vec![toolkit_folder(self.version)]
        }
    }

    fn stamp(&self, folder: &Path) -> (PathBuf, String) {
        let file = folder.join(format!(".{}-{:?}", self.package, self.purpose));
        (file, format!("{} {}\n", self.release, self.hashes.join(" ")))
    }

    fn is_unpacked_in(&self, folder: &Path) -> bool {
        let (file, text) = self.stamp(folder);
        fs::read_to_string(file).is_ok_and(|found| found == text)
    }

    /// Where a file of the wheel goes, if it is wanted.
    fn place(&self, member: &str) -> Option<String> {
        let name = member.rsplit('/').next()?;
        if self.purpose == Purpose::Libclang {
            return name.starts_with("libclang.").then(|| name.to_owned());
        }
        if let Some((_, header)) = member.split_once("/include/") {
            let wanted = header.starts_with("crt/") == self.is_crt() && !name.ends_with(".py");
            return wanted.then(|| format!("include/{header}"));
        }
        // CUPTI's wheel also has large libraries for hardware counters, which no test loads.
        let is_unused = name.contains(".alt.") || name.starts_with("libnvperf");
        let is_library = name.contains(".so") && !is_unused || name == "libcudadevrt.a";
        (self.purpose == Purpose::Libraries && is_library).then(|| format!("lib/{name}"))
    }

    fn unpack(&self, python: &str, folders: &[PathBuf]) -> Result<()> {
        let sh = Shell::new()?;
        let scratch = sh.create_temp_dir()?;
        let wheel = self.download(&sh, python, scratch.path())?;
        let unpacked = scratch.path().join("unpacked");
        cmd!(sh, "{python} -m zipfile -e {wheel} {unpacked}").quiet().run()?;

        let mut is_empty = true;
        for file in files_under(&unpacked)? {
            let member = file.strip_prefix(&unpacked)?.to_string_lossy().replace('\\', "/");
            let Some(place) = self.place(&member) else {
                continue;
            };
            is_empty = false;
            for folder in folders {
                // A rename never changes a library under a process that has it mapped.
                let partial = folder.join(format!("{place}.{}", std::process::id()));
                sh.create_dir(partial.parent().context("a file has a folder")?)?;
                sh.copy_file(&file, &partial)?;
                fs::rename(partial, folder.join(&place))?;
            }
        }
        ensure!(!is_empty, "the wheel has none of the files that it is pinned for");
        for folder in folders {
            let (file, text) = self.stamp(folder);
            sh.write_file(file, text)?;
        }
        Ok(())
    }

    /// Has pip download the wheel and check its hash, and keeps a copy in `.cache/wheels`.
    fn download(&self, sh: &Shell, python: &str, scratch: &Path) -> Result<PathBuf> {
        let hashes: String = self.hashes.iter().map(|h| format!(" --hash=sha256:{h}")).collect();
        let requirement = scratch.join("requirement.txt");
        sh.write_file(&requirement, format!("{}=={}{hashes}\n", self.package, self.release))?;
        // Headers are the same for every platform, so every host takes them from the same wheel.
        let platform: &[&str] = match self.purpose {
            Purpose::Headers => &["--platform", "manylinux2014_x86_64"],
            Purpose::Libraries | Purpose::Libclang => &[],
        };
        let kept = sh.create_dir(cache().join("wheels"))?;
        let fresh = scratch.join("wheel");
        let pip = || {
            cmd!(sh, "{python} -m pip download --quiet --disable-pip-version-check")
                .args(["--no-deps", "--only-binary", ":all:", "--require-hashes"])
                .args(platform)
                .arg("--requirement")
                .arg(&requirement)
                .arg("--dest")
                .arg(&fresh)
                .quiet()
        };
        let offline = pip().arg("--no-index").arg("--find-links").arg(&kept);
        let prefix = format!("{}-{}-", self.package.replace('-', "_"), self.release);
        let is_this = |path: &PathBuf| file_name(path).starts_with(&prefix);
        if !sh.read_dir(&kept)?.iter().any(is_this) || offline.ignore_stderr().run().is_err() {
            pip().run().context("pip failed; its message is above")?;
        }
        let wheel = sh.read_dir(&fresh)?.pop().context("pip downloaded nothing")?;
        let copy = kept.join(file_name(&wheel));
        if !copy.exists() {
            sh.copy_file(&wheel, copy)?;
        }
        Ok(wheel)
    }
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

pub fn has_pip() -> bool {
    python().is_ok()
}

/// The path of a Python that has pip.
fn python() -> Result<String> {
    let sh = Shell::new()?;
    for python in ["python3", "python"] {
        let probe = cmd!(sh, "{python} -c 'import pip, sys; print(sys.executable)'");
        if let Ok(path) = probe.ignore_stderr().read() {
            return Ok(path);
        }
    }
    bail!(
        "NVIDIA's headers and libraries come as Python wheels, and no python3 with pip is on PATH; install pip"
    )
}
