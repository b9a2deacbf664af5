//! Gets the headers of the libraries whose wheels are too large to download.
//!
//! Part of a wheel cannot be checked against the wheel's hash, so `xtask/headers.lock` pins a hash
//! of the headers themselves.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::headers::{Version, wheel_version};
use crate::libraries::{LIBRARIES, Library, package_of};
use crate::support::{cache, root};

const LOCK: &str = "xtask/headers.lock";
const BANNER: &str =
    "# The SHA-256 of each wheel's headers. `cargo xtask regen` adds new wheels.\n";

/// Where the headers of a wheel, given as `PACKAGE==RELEASE`, are kept.
pub fn folder(wheel: &str) -> PathBuf {
    cache().join("headers").join(wheel.replace("==", "-"))
}

/// The hash of each wheel in the lock file.
pub fn locked() -> Result<BTreeMap<String, String>> {
    let text = fs::read_to_string(root().join(LOCK)).context(LOCK)?;
    let lines = text.lines().filter(|line| !line.starts_with('#'));
    let pairs = lines.filter_map(|line| line.split_once(' '));
    Ok(pairs.map(|(wheel, hash)| (wheel.to_owned(), hash.to_owned())).collect())
}

/// Makes sure that every wheel of the table and the lock file has its headers unpacked, with the
/// pinned hash. With `may_pin`, a new wheel and the releases before it are added to the lock file.
pub fn fetch(may_pin: bool) -> Result<()> {
    let pinned = locked()?;
    let mut wheels: BTreeSet<String> = pinned.keys().cloned().collect();
    wheels.retain(|wheel| LIBRARIES.iter().any(|library| library.is_in(wheel)));
    for library in LIBRARIES {
        if let Some(new) = library.wheels.iter().find(|wheel| !pinned.contains_key(**wheel)) {
            ensure!(may_pin, "{LOCK} lacks {new}; run `cargo xtask regen`");
            wheels.extend(library.wheels.iter().map(|&wheel| wheel.to_owned()));
            wheels.extend(releases_between(library, &wheels)?);
        }
    }

    let hash_of = |wheel: &str| fs::read_to_string(folder(wheel).join("sha256")).ok();
    let is_unpacked =
        |wheel: &String| hash_of(wheel).is_some_and(|hash| pinned.get(wheel) == Some(&hash));
    let missing: Vec<_> = wheels.iter().filter(|wheel| !is_unpacked(wheel)).collect();
    if !missing.is_empty() {
        eprintln!("fetching the headers of {} wheels", missing.len());
        let (sh, python) = (Shell::new()?, super::python()?);
        let (script, cache) = (root().join("xtask/src/fetch/headers.py"), cache().join("headers"));
        let fetch = cmd!(sh, "{python} -B {script} {cache} {missing...}");
        fetch.quiet().run().ok().context("could not fetch the headers; the reason is above")?;
    }

    let mut hashes = BTreeMap::new();
    for wheel in wheels {
        let hash = hash_of(&wheel).with_context(|| format!("{wheel} was not unpacked"))?;
        ensure!(
            pinned.get(&wheel).is_none_or(|pin| *pin == hash),
            "the headers of {wheel} have the hash {hash}, which is not the one in {LOCK}"
        );
        for library in LIBRARIES.iter().filter(|library| library.is_in(&wheel)) {
            let header = library.headers[0];
            ensure!(
                folder(&wheel).join(header).is_file(),
                "{wheel} has no include/{header}; its headers are in {}",
                folder(&wheel).display()
            );
        }
        hashes.insert(wheel, hash);
    }
    if may_pin && hashes != pinned {
        let lines: String =
            hashes.iter().map(|(wheel, hash)| format!("{wheel} {hash}\n")).collect();
        fs::write(root().join(LOCK), format!("{BANNER}{lines}"))?;
    }
    Ok(())
}

/// The last release of each minor version between a library's oldest and newest wheel, unless
/// `known` has a release of that minor.
fn releases_between(library: &Library, known: &BTreeSet<String>) -> Result<Vec<String>> {
    let known = known.iter().filter(|wheel| library.is_in(wheel));
    let mut versions: BTreeSet<_> =
        known.map(|wheel| wheel_version(wheel)).collect::<Result<_>>()?;
    let range = *versions.first().context("no wheel")?..*versions.last().context("no wheel")?;
    let packages: BTreeSet<_> = library.wheels.iter().map(|wheel| package_of(wheel)).collect();
    let mut wheels = Vec::new();
    for package in packages {
        for release in releases_of(package)? {
            if Version::parse(&release).is_some_and(|it| range.contains(&it) && versions.insert(it))
            {
                wheels.push(format!("{package}=={release}"));
            }
        }
    }
    Ok(wheels)
}

/// The releases that pip finds of a package, newest first.
fn releases_of(package: &str) -> Result<Vec<String>> {
    let (sh, python) = (Shell::new()?, super::python()?);
    let script = root().join("xtask/src/fetch/headers.py");
    let listing = cmd!(sh, "{python} -B {script} --releases {package}").read();
    let listing =
        listing.ok().with_context(|| format!("pip cannot list the releases of {package}"))?;
    Ok(listing.split_whitespace().map(str::to_owned).collect())
}
