//! `cargo xtask regen`: headers → bindgen → one API for all minors → Rust files.

mod changes;
mod comments;
mod features;
mod history;
mod merge;
mod packing;
mod read;
mod share;
mod split;
#[cfg(test)]
mod tests;
mod tidy;
mod values;
mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use xshell::Shell;

use crate::api::Api;
use crate::bindings::{self, Bindings, Files};
use crate::fetch::{self, Purpose};
use crate::headers::{self, Header, Role};
use crate::libraries::{self, LIBRARIES};
use crate::module::Module;
use crate::support::{generated, in_parallel};
use crate::toolkit;
use history::{History, Release};

/// The path of cuda-sys's manifest from `generated/`.
const MANIFEST: &str = "../../Cargo.toml";

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Write nothing, and fail if the committed bindings are not what would be written
    #[arg(long)]
    check: bool,
    /// Take one minor's headers from an installed toolkit instead. With no DIR, find one
    #[arg(long, value_name = "DIR")]
    toolkit: Option<Option<PathBuf>>,
}

pub fn run(options: &Options) -> Result<()> {
    let installed = options.toolkit.as_ref().map(|folder| toolkit::headers(folder.as_deref()));
    let mut installed = installed.transpose()?.unwrap_or_default();
    installed.retain(|header| !header.library.is_separate());
    fetch::headers::fetch(!options.check)?;
    let mut headers = headers::pinned()?;
    let key = |header: &Header| (header.library, header.version);
    headers.retain(|pinned| installed.iter().all(|header| key(header) != key(pinned)));
    headers.extend(installed);
    headers.sort_by_key(key);
    use_pinned_libclang()?;

    let (mut old, mut new) = (bindings::committed_files()?, generate(&headers)?);
    let manifest = fs::read_to_string(generated().join(MANIFEST))?;
    new.insert(MANIFEST.to_owned(), features::manifest(&manifest)?);
    old.insert(MANIFEST.to_owned(), manifest);
    let paths: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    let stale: Vec<_> = paths.into_iter().filter(|path| old.get(*path) != new.get(*path)).collect();
    if stale.is_empty() {
        println!("The bindings are up to date.");
        return Ok(());
    }
    match Bindings::parse(&old) {
        Ok(old) => print!("{}", changes::report(&old, &Bindings::parse(&new)?)),
        Err(error) => {
            println!("Cannot list the changes, since the old bindings do not parse: {error:#}")
        }
    }
    ensure!(
        !options.check,
        "these files in cuda-sys/src/generated are out of date; run `cargo xtask regen`: {stale:?}"
    );
    let sh = Shell::new()?;
    for path in &stale {
        match new.get(*path) {
            Some(text) => sh.write_file(generated().join(path), text)?,
            None => sh.remove_path(generated().join(path))?,
        }
    }
    println!("Updated {} files. Now run `cargo xtask verify`.", stale.len());
    Ok(())
}

/// Points bindgen at the pinned libclang, and keeps the caller's settings from reaching it.
fn use_pinned_libclang() -> Result<()> {
    fetch::fetch(&[Purpose::Libclang])?;
    let names = std::env::vars_os().map(|(name, _)| name);
    let extra: Vec<_> =
        names.filter(|name| name.to_string_lossy().starts_with("BINDGEN_")).collect();
    // SAFETY: only libclang reads the environment without Rust's lock, and it has not started.
    unsafe {
        std::env::set_var("LIBCLANG_PATH", fetch::libclang_folder());
        for name in extra {
            std::env::remove_var(name);
        }
    }
    Ok(())
}

fn generate(all: &[Header]) -> Result<Files> {
    eprintln!("reading {} headers", all.len());
    let releases = in_parallel(all, Release::read)?;
    let headers: Vec<_> =
        all.iter().filter(|header| header.role != Role::Between).cloned().collect();
    let apis = in_parallel(&headers, |header| {
        let newest = headers.iter().rfind(|other| Module::of(other) == Module::of(header));
        read::read(header, newest.is_some_and(|newest| std::ptr::eq(newest, header)))
    })?;
    let versions = |module| -> Vec<_> {
        let own = headers.iter().zip(&apis).filter(|(header, _)| Module::of(header) == module);
        own.map(|(header, api)| (header.version, api)).collect()
    };
    let merged = |module: Module| merge::merge(module.library, &versions(module));
    let mut released = versions(Module::RUNTIME_13);
    released.retain(|&(version, _)| version <= libraries::RUNTIME.released);
    let released = merge::merge(libraries::RUNTIME, &released)?;
    let (mut runtime12, mut runtime13) = (merged(Module::RUNTIME_12)?, merged(Module::RUNTIME_13)?);
    let runtime = split::take_shared(&mut runtime12, &mut runtime13, released);
    let mut runtimes = BTreeMap::from([
        (Module::RUNTIME, runtime),
        (Module::RUNTIME_12, runtime12),
        (Module::RUNTIME_13, runtime13),
    ]);

    let mut files = Files::from([
        ("mod.rs".to_owned(), features::modules()?),
        ("public.rs".to_owned(), features::public_modules()?),
    ]);
    let (mut done, nothing) = (BTreeMap::new(), Api::default());
    for module in Module::all() {
        let mut api = runtimes.remove(&module).map_or_else(|| merged(module), Ok)?;
        share::import_all(&mut api, module, &done);
        let shared = if module.major.is_some() { &done[&Module::RUNTIME] } else { &nothing };
        let history = History::of(module, &releases);
        history.date(&mut api);
        files.extend(write::files(module, &api, shared, &history)?);
        done.insert(module, api);
    }
    for library in LIBRARIES.iter().filter(|library| *library != libraries::OPENCL) {
        let own = done.iter().filter(|(module, _)| module.library == library);
        let bound = own.fold(Api::default(), |bound, (_, api)| bound.with(api));
        let list = History::of(Module::whole(library), &releases).not_bound(&bound);
        files.insert(format!("{}/not_bound.md", library.module), list);
    }
    Ok(files)
}
