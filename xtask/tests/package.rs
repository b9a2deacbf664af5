//! `cargo xtask package` makes packages on which another crate can depend, and be published in turn.
//!
//! A local registry in a temporary folder stands in for the public one.
#![cfg(target_os = "linux")]

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use xshell::{Shell, cmd};

const XTASK: &str = env!("CARGO_BIN_EXE_xtask");
const CARGO: &str = env!("CARGO");
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// It uses both crates by their usual names, and passes a type of one to the other.
const PROGRAM: &str = r#"
use cuda_rt::{Error, ErrorKind};
use cuda_sys::driver::CUresult;

fn main() {
    let status = CUresult::CUDA_ERROR_OUT_OF_MEMORY.result().unwrap_err();
    assert_eq!(Error::from(status).kind(), ErrorKind::OutOfMemory);
}
"#;

fn checkout() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

#[test]
fn a_bad_prefix_or_a_folder_in_use_is_refused() -> Result<()> {
    let sh = Shell::new()?;
    let out = sh.create_temp_dir()?;
    let out = out.path();
    sh.write_file(out.join("kept"), "")?;
    for (prefix, expected) in [
        ("", "must start with a letter"),
        ("9lives", "must start with a letter"),
        ("a\"\nlinks = \"x", "must start with a letter"),
        (&"a".repeat(48), "shorten the prefix"),
        ("acme", "is not empty"),
    ] {
        let output =
            cmd!(sh, "{XTASK} package --prefix {prefix} --out {out}").ignore_status().output()?;
        let complaint = String::from_utf8(output.stderr)?;
        assert!(!output.status.success() && complaint.contains(expected), "{prefix}: {complaint}");
    }
    assert_eq!(sh.read_dir(out)?, [out.join("kept")]);
    Ok(())
}

#[test]
fn a_dependant_packages_and_builds_against_a_local_registry() -> Result<()> {
    if std::env::var_os("CUDA_TESTS_REQUIRE").is_none_or(|value| value != "1") {
        // Resolving needs the dependencies of every platform, which a build does not download.
        return Ok(writeln!(
            std::io::stderr(),
            "not run: packaging needs the network, and CUDA_TESTS_REQUIRE=1"
        )?);
    }
    let sh = Shell::new()?;
    let folder = sh.create_temp_dir()?;
    sh.change_dir(folder.path());
    sh.set_var("CARGO_TARGET_DIR", folder.path().join("target"));
    cmd!(sh, "{XTASK} package --prefix acme --repository https://example.com/cuda --out out")
        .run()?;
    let features = fill_registry(&sh)?;

    for name in ["cuda-sys", "cuda-sys-toolkit", "cuda-rt"] {
        let stem = format!("acme-{name}-{VERSION}");
        let read = |file: &str| cmd!(sh, "tar -xzOf registry/{stem}.crate {stem}/{file}").read();
        assert!(read("README.md")?.starts_with(&format!("# {name}\n")));
        for licence in ["LICENSE-MIT", "LICENSE-APACHE"] {
            assert_eq!(
                read(licence)?.trim(),
                sh.read_file(checkout().join(licence))?.trim(),
                "{name}"
            );
        }
        let manifest = read("Cargo.toml")?;
        for key in [
            "description",
            "license",
            "readme",
            "keywords",
            "categories",
            "repository",
            "rust-version",
        ] {
            assert!(manifest.contains(&format!("\n{key} = ")), "{name} has no {key}");
        }
    }

    sh.write_file(
        "user/.cargo/config.toml",
        "source.crates-io.replace-with = 'local'\nsource.local.local-registry = '../registry'\n",
    )?;
    let sys_features = &features["acme-cuda-sys"];
    let rt_features = &features["acme-cuda-rt"];
    sh.write_file(
        "user/Cargo.toml",
        format!(
            "[package]\nname = 'user'\nversion = '1.0.0'\nedition = '2024'\n[workspace]\n\
             [profile.dev]\ndebug = false\nincremental = false\n[dependencies]\n\
             acme-cuda-sys = {{ version = '{VERSION}', features = {sys_features:?} }}\n\
             acme-cuda-sys-toolkit = '{VERSION}'\n\
             acme-cuda-rt = {{ version = '{VERSION}', features = {rt_features:?} }}\n"
        ),
    )?;
    sh.write_file("user/src/main.rs", PROGRAM)?;
    sh.change_dir("user");
    // This builds what it has packaged. DOCS_RS keeps the `toolkit` feature from seeking a toolkit.
    cmd!(sh, "{CARGO} package --offline --quiet").env("DOCS_RS", "1").run()?;
    let program = folder.path().join("target/debug/user");
    Ok(cmd!(sh, "{program}").run()?)
}

/// Puts our packages and all that they depend on in the folder `registry`. Gives the features of
/// each, except `half`, which has no file of its own to leave out and is slow to build.
fn fill_registry(sh: &Shell) -> Result<BTreeMap<String, Vec<String>>> {
    let metadata = cmd!(
        sh,
        "{CARGO} metadata --format-version 1 --all-features --manifest-path out/Cargo.toml"
    );
    let metadata: Value = serde_json::from_str(&metadata.read()?)?;
    let mut features = BTreeMap::new();
    for package in metadata["packages"].as_array().context("no packages")? {
        let text = |key: &str| package[key].as_str().with_context(|| format!("no {key}"));
        let name = text("name")?;
        let file = format!("{name}-{}.crate", text("version")?);
        let source = if package["source"].is_null() {
            Path::new("out/target/package").join(&file)
        } else {
            // Cargo unpacks registry/cache/INDEX/FILE into registry/src/INDEX/.
            let unpacked =
                Path::new(text("manifest_path")?).ancestors().nth(2).context("no folder")?;
            let index = unpacked.file_name().context("no index")?;
            unpacked.join("../../cache").join(index).join(&file)
        };
        sh.write_file(Path::new("registry").join(&file), sh.read_binary_file(source)?)?;

        let checksum = cmd!(sh, "sha256sum registry/{file}").read()?;
        let dependencies = package["dependencies"].as_array().context("no dependencies")?;
        let entry = json!({
            "name": name,
            "vers": package["version"],
            "deps": dependencies.iter().map(index_dependency).collect::<Value>(),
            "features": package["features"],
            "links": package["links"],
            "cksum": checksum[..64],
        });
        let index = Path::new("registry/index").join(index_path(&name.to_lowercase()));
        let earlier = sh.read_file(&index).unwrap_or_default();
        sh.write_file(index, format!("{earlier}{entry}\n"))?;

        let all = package["features"].as_object().context("no features")?.keys();
        let wanted: Vec<_> = all.filter(|feature| *feature != "half").cloned().collect();
        features.insert(name.to_owned(), wanted);
    }
    assert!(features["acme-cuda-sys"].iter().any(|feature| feature == "nvcc"), "{features:?}");
    assert!(features["acme-cuda-rt"].iter().any(|feature| feature == "nccl"), "{features:?}");
    Ok(features)
}

/// A dependency as `cargo metadata` gives it, in the form of a registry's index.
fn index_dependency(dependency: &Value) -> Value {
    let mut entry = json!({
        "name": dependency["name"],
        "req": dependency["req"],
        "features": dependency["features"],
        "optional": dependency["optional"],
        "default_features": dependency["uses_default_features"],
        "target": dependency["target"],
        "kind": dependency["kind"],
    });
    if !dependency["rename"].is_null() {
        entry["name"] = dependency["rename"].clone();
        entry["package"] = dependency["name"].clone();
    }
    entry
}

fn index_path(name: &str) -> String {
    match name.len() {
        length @ (1 | 2) => format!("{length}/{name}"),
        3 => format!("3/{}/{name}", &name[..1]),
        _ => format!("{}/{}/{name}", &name[..2], &name[2..4]),
    }
}
