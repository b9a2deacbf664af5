//! `cargo xtask semver`: has the public API broken since a git revision?

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::support::{commit, root};

pub fn run(revision: &str) -> Result<()> {
    let sh = Shell::new()?;
    sh.change_dir(root());
    let commit = commit(&sh, revision)?;
    cmd!(sh, "cargo semver-checks --version").ignore_stderr().read().ok().context(
        "cargo-semver-checks is missing; run `cargo install cargo-semver-checks --locked`",
    )?;
    // No release may break, whatever its number. DOCS_RS lets `toolkit` build with no toolkit.
    cmd!(sh, "cargo semver-checks --baseline-rev {commit} --release-type minor --all-features")
        .args(["--package", "cuda-sys", "--package", "cuda-rt"])
        .env("DOCS_RS", "1")
        .run()?;
    Ok(())
}
