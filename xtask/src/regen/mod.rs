//! `cargo xtask regen`: headers → bindgen → one API for all minors → Rust files.

mod merge;
mod read;
mod split;
mod tidy;
mod write;

use std::collections::BTreeMap;

use anyhow::Result;
use xshell::Shell;

use crate::api::Api;
use crate::fetch::{self, Purpose};
use crate::headers::{self, Header, Library};
use crate::module::Module;
use crate::support::{generated, in_parallel};

#[derive(Debug, clap::Args)]
pub struct Options {}

pub fn run(_: &Options) -> Result<()> {
    use_pinned_libclang()?;
    let headers = headers::pinned(&[Purpose::Headers])?;
    let sh = Shell::new()?;
    sh.remove_path(generated())?;
    for (path, text) in generate(&headers)? {
        sh.write_file(generated().join(path), text)?;
    }
    Ok(())
}

/// Points bindgen at the pinned libclang, and keeps the caller's settings from reaching it.
fn use_pinned_libclang() -> Result<()> {
    fetch::fetch(&[Purpose::Libclang])?;
    let names = std::env::vars_os().map(|(name, _)| name);
    let extra: Vec<_> =
        names.filter(|name| name.to_string_lossy().starts_with("BINDGEN_")).collect();
    // SAFETY: this is the only thread: those that fetched have been joined.
    unsafe {
        std::env::set_var("LIBCLANG_PATH", fetch::libclang_folder());
        for name in extra {
            std::env::remove_var(name);
        }
    }
    Ok(())
}

/// The text of every generated file, by its path inside `generated/`.
fn generate(headers: &[Header]) -> Result<BTreeMap<String, String>> {
    eprintln!("reading {} headers", headers.len());
    let apis = in_parallel(headers, read::read)?;
    let merged = |library: Library, major: Option<u32>| {
        let chosen = headers.iter().zip(&apis).filter(|(header, _)| {
            header.library == library && major.is_none_or(|major| header.version.major == major)
        });
        merge::merge(&chosen.map(|(header, api)| (header.version, api)).collect::<Vec<_>>())
    };
    let mut runtime12 = merged(Library::Runtime, Some(12))?;
    let mut runtime13 = merged(Library::Runtime, Some(13))?;
    let runtime = split::take_shared(&mut runtime12, &mut runtime13);
    let nothing = Api::default();

    let mut files = BTreeMap::new();
    for (module, api, shared) in [
        (Module::Driver, &merged(Library::Driver, None)?, &nothing),
        (Module::Runtime, &runtime, &nothing),
        (Module::Runtime12, &runtime12, &runtime),
        (Module::Runtime13, &runtime13, &runtime),
        (Module::Nvrtc, &merged(Library::Nvrtc, None)?, &nothing),
        (Module::OpenCl, &merged(Library::OpenCl, None)?, &nothing),
    ] {
        files.extend(write::files(module, api, shared)?);
    }
    Ok(files)
}
