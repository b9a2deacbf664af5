//! Does nothing, unless the `toolkit` feature asks for libcudart to be linked.

#[cfg(feature = "toolkit")]
#[path = "src/library"]
mod library {
    #[allow(dead_code, reason = "the loader uses the rest")]
    pub(crate) mod places;
    mod version;

    pub(crate) use version::Version;
}
#[cfg(feature = "toolkit")]
#[path = "src/toolkit.rs"]
#[allow(dead_code, reason = "other crates' build scripts use the rest")]
mod toolkit;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "toolkit")]
    if let Err(error) = link() {
        for line in error.to_string().lines() {
            println!("cargo::error={line}");
        }
    }
}

#[cfg(feature = "toolkit")]
fn link() -> Result<(), Box<dyn std::error::Error>> {
    use std::path::PathBuf;
    use std::{env, fs};

    println!("cargo::rerun-if-env-changed=DOCS_RS");
    if env::var_os("DOCS_RS").is_some() {
        return Ok(());
    }
    let toolkit::Toolkit { cudart, version, .. } = toolkit::Toolkit::find()?;
    let folder = if env::var_os("CARGO_CFG_WINDOWS").is_some() {
        cudart.with_file_name("")
    } else {
        // In a folder of its own libcudart has the plain name that wheels lack, `cargo run` and
        // `cargo test` find it, and the linker sees none of a conda prefix's other libraries.
        let folder = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
        for name in ["libcudart.so".to_owned(), format!("libcudart.so.{}", version.major)] {
            fs::read(&cudart)
                .and_then(|bytes| fs::write(folder.join(name), bytes))
                .map_err(|error| format!("cannot copy {}: {error}", cudart.display()))?;
        }
        folder
    };
    println!("cargo::rustc-link-search=native={}", folder.display());
    println!("cargo::rustc-link-lib=dylib=cudart");
    Ok(())
}
