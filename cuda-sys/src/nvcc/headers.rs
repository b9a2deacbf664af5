//! Tells Cargo which files a compilation read.
//!
//! They are taken from the line markers in the preprocessed source, of which there is one for each
//! architecture. nvcc's own dependency list has no exact spelling for every path.
//!
//! Limit: a new header that hides one in a later folder goes unnoticed.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use super::{Result, cannot};

pub(super) fn watch(file: &Path) {
    println!("cargo::rerun-if-changed={}", file.display());
}

/// Watches all that went into `unit`, whose intermediate files are in `scratch`.
pub(super) fn watch_included(scratch: &Path, unit: &str) -> Result<()> {
    let mut included = BTreeSet::new();
    for entry in fs::read_dir(scratch).map_err(cannot("list", scratch))? {
        let entry = entry.map_err(cannot("list", scratch))?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with(&format!("{unit}.")) && name.ends_with(".ii") {
            let bytes = fs::read(entry.path()).map_err(cannot("read", &entry.path()))?;
            included.extend(String::from_utf8_lossy(&bytes).lines().filter_map(marked_file));
        }
    }
    for name in included {
        // A marker may also name the scratch files, `<built-in>`, or whatever a `#line` says.
        let file = Path::new(&name);
        if file.is_absolute()
            && file.is_file()
            && !file.starts_with(scratch)
            && !name.contains('\n')
        {
            watch(file);
        }
    }
    Ok(())
}

/// The file in a line such as `# 12 "file" 1` or `#line 12 "file"`.
fn marked_file(line: &str) -> Option<String> {
    let marker = line.strip_prefix("#line ").or(line.strip_prefix("# "))?;
    let (_number, quoted) = marker.split_once(" \"")?;
    let mut rest = quoted.as_bytes();
    let mut name = Vec::new();
    loop {
        let (byte, after) = match rest {
            [] => return None,
            [b'"', ..] => return String::from_utf8(name).ok(),
            // Clang writes bytes outside ASCII in octal.
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', after @ ..] => {
                ((a - b'0') * 64 + (b - b'0') * 8 + (c - b'0'), after)
            }
            [b'\\', b't', after @ ..] => (b'\t', after),
            [b'\\', byte, after @ ..] | [byte, after @ ..] => (*byte, after),
        };
        name.push(byte);
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_compilers_markers_are_read() {
        assert_eq!(marked_file(r#"# 1 "/a \"b\", c.h" 1 3"#).unwrap(), r#"/a "b", c.h"#);
        assert_eq!(marked_file(r#"# 1 "/caf\303\251.h""#).unwrap(), "/café.h");
        assert_eq!(marked_file(r#"#line 7 "C:\\tools\\a.h""#).unwrap(), r"C:\tools\a.h");
        assert_eq!(marked_file(r#"#pragma message "a.h""#), None);
    }
}
