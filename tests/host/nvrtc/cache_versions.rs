//! A cache folder that also holds entries of format version 1.
//!
//! The key of such an entry covers the text of standard headers that have changed since. So no
//! program has its inputs any more, and none may be given its code.

use std::error::Error;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use cuda_tests::{Case, Outcome, cases, with_each_nvrtc};
use sha2::{Digest, Sha256};

use super::cache::{entries, expect, expect_new, scratch, storing};

const TOTAL_LIMIT: u64 = 1 << 30;
/// What a small entry counts as.
const LEAST_SIZE: u64 = 64 << 10;

pub fn cases() -> Vec<Case> {
    with_each_nvrtc(cases![
        an_entry_of_version_1_is_compiled_again,
        entries_of_version_1_stay_until_their_room_is_needed,
    ])
}

/// The entry of a program with no headers, whose code stores `value`. Versions 1 and 2 have the same
/// fields, but for the meaning of the second.
fn entry(
    version: u32,
    key: &[u8; 32],
    second_field: &[u8],
    value: i64,
) -> Result<Vec<u8>, Box<dyn Error>> {
    let code = storing(value).compile("compute_80")?;
    let mut body = Vec::new();
    // The files that were looked at come first. The log and the lowered names come last.
    for field in [b"", second_field, code.as_ref(), b"compute_80", b"", b""] {
        body.extend((field.len() as u64).to_le_bytes());
        body.extend(field);
    }
    let mut checksum = Sha256::new();
    for part in [&key[..], &body] {
        checksum.update(part.len().to_ne_bytes());
        checksum.update(part);
    }
    Ok([format!("cuda-rt cache {version}\n").as_bytes(), &checksum.finalize(), &body].concat())
}

/// In version 1 the second field is a digest of what the files held, which here is nothing.
fn entry_of_version_1(key: &[u8; 32], value: i64) -> Result<Vec<u8>, Box<dyn Error>> {
    entry(1, key, &Sha256::digest(b""), value)
}

fn path_of(key: &[u8; 32]) -> PathBuf {
    let name: String = key.iter().map(|byte| format!("{byte:02x}")).collect();
    Path::new("cache").join(name + ".kernel")
}

fn key_of(path: &Path) -> Result<[u8; 32], Box<dyn Error>> {
    let name = path.file_name().ok_or("the entry has no name")?.to_string_lossy();
    let mut key = [0; 32];
    for (at, byte) in key.iter_mut().enumerate() {
        *byte = u8::from_str_radix(&name[2 * at..][..2], 16)?;
    }
    Ok(key)
}

fn an_entry_of_version_1_is_compiled_again() -> Outcome {
    let _folder = scratch()?;
    expect(&storing(2), "stored", 2);
    let path = entries()?.pop().ok_or("there is no entry")?;
    let key = key_of(&path)?;

    // This hit, with another program's code, shows that `entry` writes a whole entry.
    fs::write(&path, entry(2, &key, b"", 1)?)?;
    expect(&storing(2), "hit", 1);

    fs::write(&path, entry_of_version_1(&key, 1)?)?;
    expect_new(&storing(2), 2);
    Ok(())
}

fn entries_of_version_1_stay_until_their_room_is_needed() -> Outcome {
    let _folder = scratch()?;
    fs::create_dir("cache")?;
    let write_old = |key: [u8; 32], days: u64| -> Result<_, Box<dyn Error>> {
        let path = path_of(&key);
        fs::write(&path, entry_of_version_1(&key, 7)?)?;
        let last_use = SystemTime::now() - Duration::from_secs(days * 86_400);
        File::options().append(true).open(&path)?.set_modified(last_use)?;
        Ok(path)
    };
    let newer = write_old([1; 32], 1)?;
    let older = write_old([2; 32], 2)?;
    let whole = fs::read(&newer)?;
    // This leaves room for one more entry.
    File::create(path_of(&[3; 32]))?.set_len(TOTAL_LIMIT - 3 * LEAST_SIZE)?;

    expect_new(&storing(1), 1);
    assert!(older.exists(), "an entry was removed though there was room");

    expect_new(&storing(2), 2);
    assert!(!older.exists(), "the entries exceed the limit");
    assert_eq!(fs::read(&newer)?, whole);
    expect(&storing(1), "hit", 1);
    Ok(())
}
