//! Where things are in the checkout, and running work on every core.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rayon::prelude::*;
use walkdir::WalkDir;
use xshell::{Shell, cmd};

/// The root of the checkout.
pub fn root() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().expect("xtask is inside the workspace")
}

/// The ignored folder that holds all downloads.
pub fn cache() -> PathBuf {
    root().join(".cache")
}

/// The folder of the committed bindings.
pub fn generated() -> PathBuf {
    root().join("cuda-sys/src/generated")
}

/// The commit that a tag, branch or hash names.
pub fn commit(shell: &Shell, revision: &str) -> Result<String> {
    let commit = format!("{revision}^{{commit}}");
    let found = cmd!(shell, "git rev-parse --quiet --verify --end-of-options {commit}").read();
    let why = || format!("`{revision}` is not a git revision; give a tag, branch or commit");
    found.ok().with_context(why)
}

/// Maps `jobs` on one thread a core. The results keep the order of the jobs.
pub fn in_parallel<'a, J: Sync, T: Send>(
    jobs: &'a [J],
    work: impl Fn(&'a J) -> Result<T> + Send + Sync,
) -> Result<Vec<T>> {
    jobs.par_iter().with_max_len(1).map(work).collect()
}

/// Every file in `folder` and the folders inside it.
pub fn files_under(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries: Vec<_> = WalkDir::new(folder).into_iter().collect::<Result<_, _>>()?;
    Ok(entries.into_iter().filter(|it| it.path().is_file()).map(|it| it.into_path()).collect())
}

/// Says that a test cannot run, past the test runner's capture, or fails it where it must run.
#[cfg(test)]
pub fn not_run(lacks: &str) {
    use std::io::Write;

    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    assert!(
        std::env::var_os("CUDA_TESTS_REQUIRE").is_none_or(|value| value != "1"),
        "needs {lacks}"
    );
    writeln!(std::io::stderr(), "not run: {test} needs {lacks}").unwrap();
}
