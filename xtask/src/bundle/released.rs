//! An earlier release's tests and examples, with today's crates.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::support::commit;

/// Copies the workspace, puts that revision's programs in it, and returns its folder.
pub fn workspace(shell: &Shell, revision: &str) -> Result<PathBuf> {
    let commit = commit(shell, revision)?;
    shell.remove_path("target/released/workspace")?;
    let folder = shell.create_dir("target/released/workspace")?;
    cmd!(shell, "cp -a Cargo.toml Cargo.lock cuda-sys cuda-rt xtask {folder}").run()?;
    let programs = cmd!(shell, "git archive {commit} tests cuda-rt/examples").output()?.stdout;
    // With new dates, so that cargo takes nothing from another revision's build.
    cmd!(shell, "tar --extract --touch --directory {folder}").stdin(programs).run()?;
    Ok(folder)
}
