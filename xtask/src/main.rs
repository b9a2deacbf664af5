//! The workspace's own tools. Run `cargo xtask help`.

mod api;
mod bindings;
mod bundle;
mod compiler;
mod fetch;
mod headers;
mod inventory;
mod known;
mod libraries;
mod module;
mod package;
mod quickstart;
mod regen;
mod semver;
mod source;
mod support;
mod toolkit;
mod verify;

use anyhow::Result;
use clap::Parser;

/// The workspace's own tools.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    /// Pack the GPU suite, the examples, the manual's programs and the benchmarks into dist, for a machine with no Rust
    Bundle(bundle::Options),
    /// Download the pinned headers, and the libraries that the tests load, into .cache
    Fetch,
    /// Make packages that can be published, under names with a prefix. Publishes nothing
    Package(package::Options),
    /// Run the README's program, and get NVRTC for it. With no GPU, prove the layouts instead
    Quickstart,
    /// Generate cuda-sys's bindings from the headers
    Regen(regen::Options),
    /// Hold the committed bindings against the C compiler, for every supported toolkit
    Verify(verify::Options),
    /// Check that the public API has not broken since a git revision, with cargo-semver-checks
    Semver {
        /// The tag, branch or commit to compare with
        revision: String,
    },
}

fn main() -> std::process::ExitCode {
    match run(Command::parse()) {
        Ok(()) => std::process::ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            std::process::ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Bundle(options) => bundle::run(&options),
        Command::Fetch => fetch::everything_for_tests(),
        Command::Package(options) => package::run(&options),
        Command::Quickstart => quickstart::run(),
        Command::Regen(options) => regen::run(&options),
        Command::Verify(options) => verify::run(&options),
        Command::Semver { revision } => semver::run(&revision),
    }
}
