//! `headers.py`, on wheels in a local folder.
#![cfg(target_os = "linux")]

use std::path::Path;
use std::process::Output;

use anyhow::Result;
use xshell::{Shell, cmd};

/// Runs the script as if pip had changed its private modules.
const WITHOUT_SHORT_CUT: &str = "import partial; del partial.Index.connect";

/// Unpacks a wheel that holds `files` into `out/example-1.0`, after running the Python in `first`.
fn unpack(sh: &Shell, files: &[&str], first: &str) -> Result<Output> {
    for file in files {
        sh.write_file(file, "int f(void);\n")?;
    }
    sh.write_file(
        "example-1.0.dist-info/METADATA",
        "Metadata-Version: 2.1\nName: example\nVersion: 1.0\n",
    )?;
    sh.write_file("example-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\n")?;
    cmd!(sh, "python3 -m zipfile -c example-1.0-py3-none-any.whl nvidia example-1.0.dist-info")
        .run()?;
    let program = format!("{first}\nimport headers; headers.unpack('out', 'example==1.0')");
    let python = cmd!(sh, "python3 -B -c {program}")
        .env("PYTHONPATH", Path::new(env!("CARGO_MANIFEST_DIR")).join("src/fetch"))
        .env("PIP_NO_INDEX", "1")
        .env("PIP_FIND_LINKS", sh.current_dir());
    Ok(python.ignore_status().output()?)
}

#[test]
fn nested_headers_keep_their_folders_with_or_without_pips_private_modules() -> Result<()> {
    let mut hashes = Vec::new();
    for first in ["", WITHOUT_SHORT_CUT] {
        let sh = Shell::new()?;
        let folder = sh.create_temp_dir()?;
        sh.change_dir(folder.path());
        let output =
            unpack(&sh, &["nvidia/x/include/a.h", "nvidia/x/include/v3/detail/a.h"], first)?;
        let complaint = String::from_utf8(output.stderr)?;
        assert!(output.status.success(), "{complaint}");
        assert!(
            first.is_empty() || complaint.contains("downloading all of example"),
            "{complaint}"
        );
        assert!(sh.path_exists("out/example-1.0/a.h"));
        assert!(sh.path_exists("out/example-1.0/v3/detail/a.h"));
        hashes.push(sh.read_file("out/example-1.0/sha256")?);
    }
    assert_eq!(hashes[0], hashes[1]);
    Ok(())
}

#[test]
fn a_wheel_with_no_header_is_an_error() -> Result<()> {
    let sh = Shell::new()?;
    let folder = sh.create_temp_dir()?;
    sh.change_dir(folder.path());
    let output = unpack(&sh, &["nvidia/x/lib/libx.so"], "")?;
    assert!(!output.status.success());
    assert!(String::from_utf8(output.stderr)?.contains("example==1.0 has no header"));
    assert!(!sh.path_exists("out/example-1.0/sha256"));
    Ok(())
}
