//! Does nothing, unless the `toolkit` feature asks for libcudart to be linked.

#[cfg(feature = "toolkit")]
#[path = "src/library/places/mod.rs"]
#[allow(dead_code, reason = "the loader uses the rest")]
mod places;
#[cfg(feature = "toolkit")]
#[path = "build/toolkit.rs"]
mod toolkit;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "toolkit")]
    if let Err(message) = toolkit::link() {
        for line in message.lines() {
            println!("cargo::error={line}");
        }
    }
}
