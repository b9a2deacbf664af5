//! Somebody else's crate, in a folder outside the checkout.

use std::error::Error;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

use cuda_tests::Outcome;
use tempfile::TempDir;

pub struct Project(TempDir);

pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the tests are inside the workspace")
}

/// Runs a command that must succeed.
pub fn run(command: &mut Command) -> Result<Output, Box<dyn Error>> {
    let output = command.output()?;
    match output.status.success() {
        true => Ok(output),
        false => Err(format!("{command:?}\n{}", String::from_utf8_lossy(&output.stderr)).into()),
    }
}

impl Project {
    /// A program that aborts on a panic. `manifest` continues its `[dependencies]`.
    pub fn new(manifest: &str, main: &str) -> Result<Self, Box<dyn Error>> {
        let project = Self(TempDir::new()?);
        // In a shared target folder, Cargo would take one program for another of the same version.
        let patch = BuildHasherDefault::<DefaultHasher>::new().hash_one((manifest, main));
        let manifest = format!(
            "[package]\nname = 'user'\nversion = '0.0.{patch}'\nedition = '2024'\n[workspace]\n\
             [profile.dev]\npanic = 'abort'\ndebug = false\nincremental = false\n\
             [dependencies]\n{manifest}"
        );
        project.write("Cargo.toml", &manifest)?;
        project.write("src/main.rs", main)?;
        // The versions that are downloaded already.
        fs::copy(checkout().join("Cargo.lock"), project.path("Cargo.lock"))?;
        project.link_tools()?;
        Ok(project)
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub fn write(&self, file: &str, text: &str) -> Outcome {
        let path = self.path(file);
        fs::create_dir_all(path.parent().ok_or("no folder")?)?;
        Ok(fs::write(path, text)?)
    }

    /// Makes a program of this machine available to the build.
    pub fn allow(&self, program: &str) -> Outcome {
        let path = env::var_os("PATH").unwrap_or_default();
        let found = env::split_paths(&path).map(|it| it.join(program)).find(|it| it.is_file());
        self.link(&found.ok_or(format!("no {program} on the PATH"))?)
    }

    fn link_tools(&self) -> Outcome {
        fs::create_dir(self.path("tools"))?;
        let sysroot = run(Command::new("rustc").args(["--print", "sysroot"]))?.stdout;
        self.link(&Path::new(str::from_utf8(&sysroot)?.trim()).join("bin/rustc"))?;
        // rustc links through these.
        self.allow("cc").and(self.allow("ld"))
    }

    fn link(&self, program: &Path) -> Outcome {
        let link = self.path("tools").join(program.file_name().ok_or("no name")?);
        Ok(std::os::unix::fs::symlink(program, link)?)
    }

    /// Cargo, with nothing on the `PATH` but rustc and the linker: no CUDA, clang or Python.
    pub fn cargo(&self, arguments: &[&str]) -> Command {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(arguments).current_dir(self.0.path());
        for (name, _) in
            env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"CUDA"))
        {
            cargo.env_remove(name);
        }
        cargo.env("PATH", self.path("tools")).env("CARGO_TARGET_DIR", self.path("target"));
        cargo.env("CARGO_TERM_COLOR", "never").env_remove("RUSTFLAGS");
        cargo
    }
}
