//! Writes what makes each separate library a module and a feature of cuda-sys.

use std::fmt::{self, Write};

use anyhow::{Context, Result};

use super::write::BANNER;
use crate::libraries::{self, LIBRARIES, Library};
use crate::module::Module;

const MARKER: &str = "# One for each library. `cargo xtask regen` writes these.\n";

fn separate() -> impl Iterator<Item = &'static Library> {
    LIBRARIES.iter().filter(|library| library.is_separate())
}

/// `generated/mod.rs`, which declares every module and lists their tables of functions.
pub fn modules() -> Result<String, fmt::Error> {
    let (mut modules, mut tables) = (String::new(), String::new());
    for module in Module::all() {
        if module.library.is_separate() || module.library == libraries::OPENCL {
            writeln!(modules, "#[cfg(feature = \"{}\")]", module.folder())?;
            writeln!(tables, "    #[cfg(feature = \"{}\")]", module.folder())?;
        }
        writeln!(modules, "pub mod {};", module.folder())?;
        writeln!(tables, "    &{}::TABLE,", module.folder())?;
    }
    Ok(format!(
        "{BANNER}\n{modules}\npub(crate) static TABLES: &[&crate::call::Table] = &[\n{tables}];\n"
    ))
}

/// `generated/public.rs`, the public module of each separate library.
pub fn public_modules() -> Result<String, fmt::Error> {
    let mut out = BANNER.to_owned();
    for library @ Library { module, variant, .. } in separate() {
        writeln!(
            out,
            "\n/// The calls of [`Library::{variant}`] in `{}`. Needs the `{module}` feature.",
            library.headers.join("`, `")
        )?;
        // Interop calls return the status of the driver or the runtime, and cuBLASLt that of cuBLAS.
        let same_file = LIBRARIES.iter().find(|other| other.variant == *variant);
        let status = same_file.into_iter().chain(library.used()).find_map(|it| it.status);
        if let Some([_, _, no_library, no_symbol]) = status {
            writeln!(out, "///\n/// With no library, a call returns `{no_library}`.")?;
            writeln!(out, "/// With no such symbol, it returns `{no_symbol}`.")?;
        }
        writeln!(out, "#[doc = include_str!(\"{module}/not_bound.md\")]")?;
        writeln!(out, "#[cfg(feature = \"{module}\")]\npub mod {module} {{")?;
        writeln!(out, "    pub use crate::generated::{module}::*;\n}}")?;
    }
    Ok(out)
}

/// cuda-sys's `Cargo.toml`, with the features that follow the marker written anew.
pub fn manifest(old: &str) -> Result<String> {
    let (before, rest) = old
        .split_once(MARKER)
        .with_context(|| format!("cuda-sys/Cargo.toml lacks the line `{}`", MARKER.trim()))?;
    let mut out = format!("{before}{MARKER}");
    for library in separate() {
        writeln!(out, "{} = {:?}", library.module, library.uses.as_slice())?;
    }
    Ok(out + rest.find("\n[").map_or("", |end| &rest[end..]))
}
