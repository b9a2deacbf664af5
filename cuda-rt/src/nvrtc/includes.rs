//! Headers beside a source file that NVRTC cannot read for itself.
//!
//! NVRTC rejects a header with a byte-order mark, and an editor that marks a `.cu` file marks its
//! headers too. If any header needs it, all that are reached through `#include "name"` are handed
//! over in memory. Each goes by its full path, so that equal names in different folders stay apart
//! and `#pragma once` knows a file under any spelling.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use super::LIMIT;
use crate::text;

type Headers = BTreeMap<String, Vec<u8>>;

/// Adds the headers that `source`, the clean text of `path`, needs from us, and points it at them.
///
/// What cannot be read is left to NVRTC, which knows whether the `#include` is in force.
pub(super) fn preload(path: &Path, source: &mut Vec<u8>, headers: &mut Headers) {
    let mut walk =
        Walk { given: headers, found: Headers::new(), unvisited: Vec::new(), needed: false };
    let redirected = walk.redirect(path, source);
    while let Some((name, text)) = walk.unvisited.pop() {
        let text = walk.redirect(Path::new(&name), &text);
        walk.found.insert(name, text);
    }
    if walk.needed {
        let found = walk.found;
        *source = redirected;
        headers.extend(found);
    }
}

struct Walk<'a> {
    given: &'a Headers,
    found: Headers,
    unvisited: Vec<(String, Vec<u8>)>,
    /// Whether NVRTC would reject or misread any file found.
    needed: bool,
}

impl Walk<'_> {
    /// The `text` of `file`, with full paths in its includes.
    fn redirect(&mut self, file: &Path, text: &[u8]) -> Vec<u8> {
        let mut redirected = Vec::with_capacity(text.len());
        for line in text.split_inclusive(|&byte| byte == b'\n') {
            let include = quoted_include(line)
                .and_then(|name| Some((self.find(file, &line[name.clone()])?, name)));
            match include {
                Some((path, name)) => {
                    redirected.extend(&line[..name.start]);
                    redirected.extend(path.as_bytes());
                    redirected.extend(&line[name.end..]);
                }
                None => redirected.extend(line),
            }
        }
        redirected
    }

    /// Reads the header that `file` calls `name`, and gives its full path.
    fn find(&mut self, file: &Path, name: &[u8]) -> Option<String> {
        let name = str::from_utf8(name).ok()?;
        if self.given.contains_key(name) {
            return None;
        }
        let path = file.parent()?.join(name).canonicalize().ok()?;
        let full = path.to_str().filter(|path| !path.contains(['"', '\n']))?;
        if !self.found.contains_key(full) {
            if !path.is_file() {
                return None;
            }
            let bytes = text::read(&path, LIMIT).ok()?;
            let text = text::clean(&bytes).ok()?;
            self.needed |= text != bytes;
            self.found.insert(full.into(), Vec::new());
            self.unvisited.push((full.into(), text));
        }
        Some(full.into())
    }
}

/// Where the name is, if `line` is `#include "name"`.
fn quoted_include(line: &[u8]) -> Option<Range<usize>> {
    let mut rest = line;
    for token in ["#", "include", "\""] {
        rest = rest.trim_ascii_start().strip_prefix(token.as_bytes())?;
    }
    let start = line.len() - rest.len();
    Some(start..start + rest.iter().position(|&byte| byte == b'"')?)
}
