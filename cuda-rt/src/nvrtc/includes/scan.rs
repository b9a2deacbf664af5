//! Finding the places in a text that name a header.
//!
//! Nothing is evaluated, so this also finds those in comments and behind a false `#if`. It may find
//! too many, but reports any that it cannot read.

use std::ops::Range;

/// No system has longer paths.
const NAME_LIMIT: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Directive {
    Include,
    IncludeNext,
    HasInclude,
}

#[derive(Debug, PartialEq)]
pub(super) struct Mention {
    pub(super) directive: Directive,
    /// `None` where a macro gives the name, or a comment or a spliced line is in the way.
    pub(super) name: Option<Name>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Name {
    pub(super) text: String,
    /// Written as `"name"`, not as `<name>`.
    pub(super) is_quoted: bool,
    /// Where it is, with its quotes or brackets.
    pub(super) range: Range<usize>,
}

pub(super) fn mentions(text: &[u8]) -> Vec<Mention> {
    let (mut found, mut offset) = (Vec::new(), 0);
    for chunk in text.utf8_chunks() {
        let words = chunk.valid().match_indices("include");
        found.extend(
            words.filter_map(|(at, word)| mention(text, offset + at..offset + at + word.len())),
        );
        offset += chunk.valid().len() + chunk.invalid().len();
    }
    found
}

/// The text as the compiler reads it, with each line that ends in a backslash joined to the next.
pub(super) fn spliced(text: &[u8]) -> String {
    String::from_utf8_lossy(text).replace("\\\n", "")
}

/// What the word `include` at this place is part of.
fn mention(text: &[u8], word: Range<usize>) -> Option<Mention> {
    let (before, after) = (&text[..word.start], &text[word.end..]);
    let (is_next, after) = after.strip_prefix(b"_next").map_or((false, after), |it| (true, it));
    if after.first().is_some_and(|&byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        return None;
    }
    let (mut rest, ends_comment) = (trim_start(after), |text| trim_end(text).ends_with(b"*/"));
    let directive = if let Some(before) = before.strip_suffix(b"__has_") {
        // Tests for the operator itself, and stand-ins for it, name no header.
        let before = trim_end(before);
        let before = trim_end(before.strip_suffix(b"(").unwrap_or(before));
        let words = ["defined", "define", "ifdef", "ifndef", "//", "/*"];
        if words.iter().any(|word| before.ends_with(word.as_bytes())) {
            return None;
        }
        rest = rest.strip_prefix(b"(").map_or(rest, trim_start);
        Directive::HasInclude
    } else if ends_comment(before) {
        return Some(Mention { directive: Directive::Include, name: None });
    } else {
        let before = trim_end(before);
        let before = trim_end(before.strip_suffix(b"#").or(before.strip_suffix(b"%:"))?);
        if !matches!(before, [] | [.., b'\n']) && !ends_comment(before) {
            return None;
        }
        Directive::Include
    };
    let directive = if is_next { Directive::IncludeNext } else { directive };
    Some(Mention { directive, name: name(text, text.len() - rest.len()) })
}

fn name(text: &[u8], start: usize) -> Option<Name> {
    let (end, rest) = match &text[start..] {
        [b'"', rest @ ..] => (b'"', rest),
        [b'<', rest @ ..] => (b'>', rest),
        _ => return None,
    };
    let mut line = rest.iter().take(NAME_LIMIT).take_while(|&&byte| byte != b'\n');
    let len = line.position(|&byte| byte == end)?;
    let text = str::from_utf8(&rest[..len]).ok()?.into();
    Some(Name { text, is_quoted: end == b'"', range: start..start + len + 2 })
}

fn trim_start(mut text: &[u8]) -> &[u8] {
    while let [b' ' | b'\t' | 0x0b | 0x0c, rest @ ..] = text {
        text = rest;
    }
    text
}

fn trim_end(mut text: &[u8]) -> &[u8] {
    while let [rest @ .., b' ' | b'\t' | 0x0b | 0x0c] = text {
        text = rest;
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each name as it is written, and `?` for one that cannot be read.
    fn names(text: &[u8]) -> String {
        let written = |name: Name| String::from_utf8_lossy(&text[name.range]).into_owned();
        mentions(text).into_iter().map(|it| it.name.map_or("?".into(), written)).collect()
    }

    #[test]
    fn every_spelling_is_read_or_reported() {
        for (text, expected) in [
            (&b"#include <a>\n \t# include\"b c\" // <d>"[..], "<a>\"b c\""),
            (b"// \xf6\n%:include <a>\n/* \n */ #include_next <b>", "<a><b>"),
            (b"#if __has_include ( <a> ) && !__has_include(\"b\")", "<a>\"b\""),
            (b"#include NAME\n#include /**/ <a>\n#/**/include <a>\n#include <a\n>", "????"),
            (b"#define HAS(x) __has_include(x)\n#define ASK __has_include\n", "??"),
            (b"#if defined(__has_include)\n#ifdef __has_include\n#endif // __has_include", ""),
            (b"// #include A\nint include, included;\n#includes\n#error include B", ""),
        ] {
            assert_eq!(names(text), expected, "{}", text.escape_ascii());
        }
    }
}
