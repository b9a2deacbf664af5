//! Passes what `cuda_sys::Toolkit::find` finds to the build scripts of this crate's dependants.

use std::env;
use std::error::Error;

use cuda_sys::Toolkit;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-env-changed=DOCS_RS");
    if env::var_os("DOCS_RS").is_some() {
        return Ok(());
    }
    // With no toolkit, cuda-sys's `toolkit` feature fails the build and lists the places tried.
    let Ok(Toolkit { root, version, include, cudart, nvcc, .. }) = Toolkit::find() else {
        return Ok(());
    };
    println!("cargo::metadata=root={}", root.display());
    println!("cargo::metadata=include={}", env::join_paths(include)?.display());
    println!("cargo::metadata=lib={}", cudart.parent().unwrap_or(&root).display());
    println!("cargo::metadata=version={version}");
    if let Some(nvcc) = nvcc {
        println!("cargo::metadata=nvcc={}", nvcc.display());
    }
    Ok(())
}
