//! Gets the headers of the libraries whose wheels are too large to download.
//!
//! Part of a wheel cannot be checked against the wheel's hash, so `xtask/headers.lock` pins a hash
//! of the headers themselves.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::libraries::LIBRARIES;
use crate::support::{cache, root};

const LOCK: &str = "xtask/headers.lock";
const BANNER: &str =
    "# The SHA-256 of each wheel's headers. `cargo xtask regen` adds new wheels.\n";

/// Where the headers of a wheel, given as `PACKAGE==RELEASE`, are kept.
pub fn folder(wheel: &str) -> PathBuf {
    cache().join("headers").join(wheel.replace("==", "-"))
}

/// Makes sure that every wheel of the table has its headers unpacked, with the pinned hash. With
/// `may_pin`, a new wheel's hash is written to the lock file.
pub fn fetch(may_pin: bool) -> Result<()> {
    let old = fs::read_to_string(root().join(LOCK)).context(LOCK)?;
    let pinned: BTreeMap<_, _> = old.lines().filter_map(|line| line.split_once(' ')).collect();
    let wheels: BTreeSet<_> = LIBRARIES.iter().flat_map(|it| it.wheels).copied().collect();
    let hash_of = |wheel: &str| fs::read_to_string(folder(wheel).join("sha256")).ok();

    let mut missing = Vec::new();
    for &wheel in &wheels {
        let pin = pinned.get(wheel).copied();
        ensure!(may_pin || pin.is_some(), "{LOCK} lacks {wheel}; run `cargo xtask regen`");
        if pin.is_none() || hash_of(wheel).as_deref() != pin {
            missing.push(wheel);
        }
    }
    if !missing.is_empty() {
        eprintln!("fetching the headers of {} wheels", missing.len());
        let (sh, python) = (Shell::new()?, super::python()?);
        let (script, cache) = (root().join("xtask/src/fetch/headers.py"), cache().join("headers"));
        let fetch = cmd!(sh, "{python} {script} {cache} {missing...}");
        fetch.quiet().run().ok().context("could not fetch the headers; the reason is above")?;
    }

    let mut new = BANNER.to_owned();
    for wheel in wheels {
        let hash = hash_of(wheel).with_context(|| format!("{wheel} was not unpacked"))?;
        ensure!(
            pinned.get(wheel).is_none_or(|pin| *pin == hash),
            "the headers of {wheel} have the hash {hash}, which is not the one in {LOCK}"
        );
        new.push_str(&format!("{wheel} {hash}\n"));
    }
    if may_pin && new != old {
        fs::write(root().join(LOCK), new)?;
    }
    Ok(())
}
