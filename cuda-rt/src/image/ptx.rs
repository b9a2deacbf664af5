//! Telling whole PTX from other text. Its grammar is left to the driver, whose log says more.

use super::symbols::{Names, Symbols};
use crate::base::text::line_at;

pub(super) const FOREIGN: &str = "it is not PTX, a cubin or a fatbin";

/// Checks that `text` starts as PTX does and is not cut off inside a block, and gives its version
/// and its symbols.
///
/// Older drivers refuse bytes outside ASCII even in comments and file names, so those are replaced.
pub(super) fn prepare(text: &mut [u8]) -> Result<((u32, u32), Symbols), String> {
    let mut words = Vec::new();
    let (mut kernels, mut exported) = (Names::default(), Names::default());
    // The next name is that of a `.visible` function or variable.
    let mut is_visible = false;
    let mut last_two = [0..0, 0..0];
    // How many blocks are open, and where the outermost starts.
    let (mut depth, mut outermost) = (0_usize, 0);
    let mut at = 0;
    while let Some(&byte) = text.get(at) {
        let rest = &text[at..];
        if depth == 0 {
            outermost = at;
        }
        let (len, is_code) = match rest {
            [b'/', b'/', ..] | [b'#', ..] => (span(rest, |byte| byte != b'\n'), false),
            [b'/', b'*', comment @ ..] => match comment.windows(2).position(|end| end == b"*/") {
                Some(len) => (len + 4, false),
                None => {
                    depth += 1;
                    (rest.len(), false)
                }
            },
            [b'"', ..] => (string_len(rest), false),
            _ if byte.is_ascii_whitespace() => (span(rest, |b| b.is_ascii_whitespace()), false),
            _ => (span(rest, is_word).max(1), true),
        };
        if !is_code {
            let foreign = text[at..at + len].iter_mut().filter(|b| !b.is_ascii());
            foreign.for_each(|byte| *byte = b'?');
        } else if words.len() < 4 {
            words.push(at..at + len);
        } else if matches!(byte, b'{' | b'(') {
            depth += 1;
        } else if matches!(byte, b'}' | b')') {
            depth = depth.saturating_sub(1);
        } else if depth == 0 {
            let [linkage, directive] = last_two;
            if &text[directive.clone()] == b".entry" && &text[linkage] != b".extern" {
                kernels.push(&text[at..at + len])?;
            }
            if is_visible && is_word(byte) && byte != b'.' && !byte.is_ascii_digit() {
                exported.push(&text[at..at + len])?;
                is_visible = false;
            }
            is_visible |= &text[at..at + len] == b".visible";
            last_two = [directive, at..at + len];
        }
        at += len;
    }

    let words: Vec<_> = words.into_iter().map(|word| &text[word]).collect();
    let version = match words[..] {
        [] => return Err(format!("{FOREIGN}: it is empty, or holds only comments")),
        [b".version", number, b".target", _] => version(number),
        [b".version", ..] => None,
        _ => {
            return Err(format!(
                "{FOREIGN}: PTX starts with `.version`; compile CUDA source with `nvrtc` first"
            ));
        }
    };
    if let Some(at) = text.iter().position(|byte| !byte.is_ascii()) {
        let line = line_at(text, at);
        return Err(format!(
            "line {line} holds a character outside ASCII, such as a no-break space"
        ));
    }
    match (version, depth) {
        (Some(version), 0) => {
            Ok((version, Symbols { kernels: Some(kernels), exported, ..Symbols::default() }))
        }
        (None, _) => Err("PTX must start like `.version 8.0`, then `.target sm_80`".into()),
        _ => Err(format!(
            "the PTX is truncated: what line {} opens is never closed",
            line_at(text, outermost)
        )),
    }
}

fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_' | b'$' | b'%')
}

fn span(text: &[u8], keep: impl Fn(u8) -> bool) -> usize {
    text.iter().take_while(|&&byte| keep(byte)).count()
}

/// The length of the string that `text` starts with, which ends with its line at the latest.
fn string_len(text: &[u8]) -> usize {
    let mut len = 1;
    loop {
        len += match text[len..] {
            [] | [b'\n', ..] => return len,
            [b'"', ..] => return len + 1,
            [b'\\', b'"' | b'\\', ..] => 2,
            _ => 1,
        };
    }
}

fn version(word: &[u8]) -> Option<(u32, u32)> {
    let (major, minor) = str::from_utf8(word).ok()?.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}
