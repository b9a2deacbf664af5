//! A folder of real libraries, and a process that starts with only the variables given to it.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use cuda_tests::{Outcome, cache};

const ROOT: &str = "CUDA_TESTS_SCENE";

pub struct Scene {
    root: PathBuf,
    command: Command,
}

/// Arranges a scene, then runs this case again inside it, where `check` gets the scene's folder.
/// A new process is needed because the system loader reads its variables only at the start.
pub fn play(
    arrange: impl FnOnce(&mut Scene) -> Outcome,
    check: impl FnOnce(&Path) -> Outcome,
) -> Outcome {
    if let Some(root) = env::var_os(ROOT) {
        return check(root.as_ref());
    }
    // Inside the cache, so that large libraries can be hard-linked.
    let folder = tempfile::tempdir_in(cache())?;
    let root = folder.path().canonicalize()?;
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).current_dir(&root);
    command.env_clear().env(ROOT, &root);
    let mut scene = Scene { root, command };
    arrange(&mut scene)?;
    let output = scene.command.output()?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && stderr.is_empty(), "{}\n{stderr}", output.status);
    Ok(())
}

/// A real library, such as `libcudart.so.12`, of CUDA 12.9 or 13.0.
pub fn real(toolkit: &str, name: &str) -> PathBuf {
    cache().join("cuda").join(toolkit).join("lib").join(name)
}

/// The stub driver from NVIDIA's toolkit.
pub fn stub() -> PathBuf {
    cache().join("stub/libcuda.so")
}

impl Scene {
    /// Sets a variable, in which `@` stands for the scene's folder.
    pub fn set(&mut self, name: &str, value: &str) -> Outcome {
        self.command.env(name, value.replace('@', &self.root.to_string_lossy()));
        Ok(())
    }

    /// The full path for a new file, whose folder then exists.
    pub fn path(&self, file: &str) -> std::io::Result<PathBuf> {
        let path = self.root.join(file);
        fs::create_dir_all(path.parent().unwrap_or(&self.root))?;
        Ok(path)
    }

    pub fn put(&self, file: &str, source: &Path) -> Outcome {
        let (source, path) = (source.canonicalize()?, self.path(file)?);
        fs::hard_link(&source, &path).or_else(|_| fs::copy(&source, &path).map(drop))?;
        Ok(())
    }

    pub fn cudart(&self, folder: &str, toolkit: &str) -> Outcome {
        let name = format!("libcudart.so.{}", &toolkit[..2]);
        self.put(&format!("{folder}/{name}"), &real(toolkit, &name))
    }

    /// A library that can only tell its version, for those that cannot be downloaded.
    pub fn fake(&self, file: &str, function: &str, version: u32) -> Outcome {
        self.compile(file, &format!("int {function}(int *v) {{ *v = {version}; return 0; }}"))
    }

    pub fn compile(&self, file: &str, code: &str) -> Outcome {
        self.link(file, code, &[])
    }

    /// Compiles a library that asks for others of the scene by their bare names.
    pub fn link(&self, file: &str, code: &str, others: &[&str]) -> Outcome {
        let source = self.path("fake.c")?;
        fs::write(&source, code)?;
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-o"]).arg(self.path(file)?).arg(source);
        cc.arg(format!("-Wl,--no-as-needed,-soname,{}", file.rsplit('/').next().unwrap_or(file)));
        cc.args(others.iter().map(|other| self.root.join(other)));
        assert!(cc.status()?.success());
        Ok(())
    }

    pub fn driver(&self, file: &str, version: u32) -> Outcome {
        self.fake(file, "cuDriverGetVersion", version)
    }

    /// Lays out the toolkit's wheels in `site` as pip would. The names come from the wheels
    /// themselves, and the contents from their unpacked copies.
    pub fn wheels(&self, site: &str, toolkit: &str) -> Outcome {
        let unpacked = cache().join("cuda").join(toolkit);
        for entry in wheel_entries(toolkit)? {
            let inner = ["/lib/", "/include/"].iter().find_map(|it| entry.find(it));
            let source = inner.map(|start| unpacked.join(&entry[start + 1..]));
            if let Some(source) = source.filter(|it| it.is_file())
                && !self.root.join(site).join(&entry).exists()
            {
                self.put(&format!("{site}/{entry}"), &source)?;
            }
        }
        Ok(())
    }
}

fn wheel_entries(toolkit: &str) -> Result<Vec<String>, Box<dyn Error>> {
    let mut entries = Vec::new();
    for wheel in fs::read_dir(cache().join("wheels"))? {
        let wheel = wheel?;
        if wheel.file_name().to_string_lossy().contains(&format!("-{toolkit}.")) {
            let mut python = Command::new("python3");
            let listing = python.args(["-m", "zipfile", "-l"]).arg(wheel.path()).output()?;
            let listing = String::from_utf8(listing.stdout)?;
            entries.extend(listing.lines().filter_map(|it| it.split(' ').next()).map(String::from));
        }
    }
    assert!(!entries.is_empty(), "no wheel of CUDA {toolkit} is in the cache");
    Ok(entries)
}
