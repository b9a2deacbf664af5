//! Telling whole PTX from other text. Its grammar is left to the driver, whose log says more.

use std::ops::Range;

use super::symbols::{Names, Symbols};
use crate::base::text::line_at;

pub(super) const FOREIGN: &str = "it is not PTX, a cubin or a fatbin";

/// The words of `.version 8.0 .target sm_80`.
const HEADER_WORDS: usize = 4;

/// Checks that `text` starts as PTX does and is not cut off inside a block, and gives its version
/// and its symbols.
///
/// Older drivers refuse bytes outside ASCII even in comments and file names, so those are replaced.
pub(super) fn prepare(text: &mut [u8]) -> Result<((u32, u32), Symbols), String> {
    let mut header = Vec::new();
    let mut declarations = Declarations::default();
    // How many blocks or comments are open.
    let mut depth = 0_usize;
    // Where the outermost of them starts.
    let mut outermost = 0;
    let mut at = 0;
    while let Some(&first_byte) = text.get(at) {
        if depth == 0 {
            outermost = at;
        }
        let (token, len) = next_token(&text[at..]);
        let range = at..at + len;
        at += len;
        if token != Token::Code {
            replace_non_ascii(&mut text[range]);
            if token == Token::UnclosedComment {
                depth += 1;
            }
        } else if header.len() < HEADER_WORDS {
            header.push(range);
        } else if matches!(first_byte, b'{' | b'(') {
            depth += 1;
        } else if matches!(first_byte, b'}' | b')') {
            depth = depth.saturating_sub(1);
        } else if depth == 0 {
            declarations.read(text, range)?;
        }
    }

    let header: Vec<_> = header.into_iter().map(|word| &text[word]).collect();
    let version = match header[..] {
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
    let Some(version) = version else {
        return Err("PTX must start like `.version 8.0`, then `.target sm_80`".into());
    };
    if depth > 0 {
        let line = line_at(text, outermost);
        return Err(format!("the PTX is truncated: what line {line} opens is never closed"));
    }
    let Declarations { kernels, exported, .. } = declarations;
    Ok((version, Symbols { kernels: Some(kernels), exported, ..Symbols::default() }))
}

#[derive(Clone, Copy, PartialEq)]
enum Token {
    /// A word, or one sign.
    Code,
    /// White space, a comment, a string or a line for the preprocessor.
    Ignored,
    UnclosedComment,
}

/// The token that `text` starts with, and its length. `text` is not empty.
fn next_token(text: &[u8]) -> (Token, usize) {
    match text {
        [b'/', b'/', ..] | [b'#', ..] => (Token::Ignored, span(text, |byte| byte != b'\n')),
        [b'/', b'*', comment @ ..] => match comment.windows(2).position(|end| end == b"*/") {
            Some(len) => (Token::Ignored, len + 4),
            None => (Token::UnclosedComment, text.len()),
        },
        [b'"', ..] => (Token::Ignored, string_len(text)),
        [first, ..] if first.is_ascii_whitespace() => {
            (Token::Ignored, span(text, |byte| byte.is_ascii_whitespace()))
        }
        _ => (Token::Code, span(text, is_word).max(1)),
    }
}

fn replace_non_ascii(text: &mut [u8]) {
    for byte in text.iter_mut().filter(|byte| !byte.is_ascii()) {
        *byte = b'?';
    }
}

/// Collects names from the tokens that are outside all blocks.
#[derive(Default)]
struct Declarations {
    kernels: Names,
    exported: Names,
    /// The next name is that of a `.visible` function or variable.
    is_visible: bool,
    /// Where the two tokens before the next one are.
    last_two: [Range<usize>; 2],
}

impl Declarations {
    fn read(&mut self, text: &[u8], token: Range<usize>) -> Result<(), String> {
        let word = &text[token.clone()];
        let [linkage, directive] = self.last_two.clone();
        if &text[directive.clone()] == b".entry" && &text[linkage] != b".extern" {
            self.kernels.push(word)?;
        }
        let is_name = is_word(word[0]) && word[0] != b'.' && !word[0].is_ascii_digit();
        if self.is_visible && is_name {
            self.exported.push(word)?;
            self.is_visible = false;
        }
        self.is_visible |= word == b".visible";
        self.last_two = [directive, token];
        Ok(())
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
