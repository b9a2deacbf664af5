//! Finding the places in a text that name a header.
//!
//! Nothing is evaluated, so this also finds those in comments and behind a false `#if`. It may find
//! too many, but reports any that it cannot read.

use std::ops::Range;

/// No system has longer paths.
const NAME_LIMIT: usize = 4096;
/// How far back from a word its line is read.
const LINE_LIMIT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Directive {
    Include,
    /// `#include_next` or `__has_include_next`.
    IncludeNext,
    HasInclude,
}

#[derive(Debug, PartialEq)]
pub(super) struct Mention {
    pub(super) directive: Directive,
    pub(super) operand: Operand,
}

#[derive(Debug, PartialEq)]
pub(super) enum Operand {
    Name(Name),
    /// A macro gives the name, or a comment or a spliced line is in the way. It starts at this offset.
    Computed(usize),
    /// The parameter of this macro, which only passes it on: `#define HAS(x) __has_include(x)`.
    ParameterOf(String),
}

/// The name in `#include "text"` or `#include <text>`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct HeaderName {
    pub(super) text: String,
    pub(super) is_quoted: bool,
}

#[derive(Debug, PartialEq)]
pub(super) struct Name {
    pub(super) header: HeaderName,
    /// Where the name is in the text, with its quotes or brackets.
    pub(super) range: Range<usize>,
}

/// The `#include` directives of a text.
pub(super) fn includes(text: &[u8]) -> Vec<Mention> {
    occurrences(text, "include").filter_map(|word| include(text, word)).collect()
}

/// The uses of `operator`, which is `__has_include` or a macro that wraps it.
pub(super) fn questions(text: &[u8], operator: &str) -> Vec<Mention> {
    occurrences(text, operator).filter_map(|word| question(text, word)).collect()
}

/// The text as the compiler reads it, with each line that ends in a backslash joined to the next.
pub(super) fn spliced(text: &[u8]) -> String {
    String::from_utf8_lossy(text).replace("\\\n", "")
}

fn occurrences(text: &[u8], word: &str) -> impl Iterator<Item = Range<usize>> {
    let mut next_offset = 0;
    text.utf8_chunks().flat_map(move |chunk| {
        let offset = next_offset;
        next_offset += chunk.valid().len() + chunk.invalid().len();
        chunk.valid().match_indices(word).map(move |(at, _)| offset + at..offset + at + word.len())
    })
}

fn is_word_byte(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || *byte == b'_'
}

/// The directive of the keyword that `after` follows, and the text after any `_next`. `None` if the
/// keyword is only the start of a longer word.
fn end_of_keyword(after: &[u8], plain: Directive) -> Option<(Directive, &[u8])> {
    let (directive, rest) = match after.strip_prefix(b"_next") {
        Some(rest) => (Directive::IncludeNext, rest),
        None => (plain, after),
    };
    if rest.first().is_some_and(is_word_byte) {
        return None;
    }
    Some((directive, trim_start(rest)))
}

/// The directive that the word `include` at this place belongs to, if any.
fn include(text: &[u8], word: Range<usize>) -> Option<Mention> {
    let (directive, rest) = end_of_keyword(&text[word.end..], Directive::Include)?;
    let start = text.len() - rest.len();
    let before = trim_end(&text[..word.start]);
    // The comment may hide a `#`.
    if before.ends_with(b"*/") {
        return Some(Mention { directive, operand: Operand::Computed(start) });
    }
    let before_hash = trim_end(before.strip_suffix(b"#").or(before.strip_suffix(b"%:"))?);
    if !matches!(before_hash, [] | [.., b'\n'] | [.., b'*', b'/']) {
        return None;
    }
    let operand = name(text, start).map_or(Operand::Computed(start), Operand::Name);
    Some(Mention { directive, operand })
}

/// The question that the operator at this place asks, if it asks one.
fn question(text: &[u8], word: Range<usize>) -> Option<Mention> {
    let before = &text[..word.start];
    if before.last().is_some_and(is_word_byte) || ends_in_line_comment(before) {
        return None;
    }
    let (directive, rest) = end_of_keyword(&text[word.end..], Directive::HasInclude)?;
    // Tests for the operator itself, and stand-ins for it, name no header.
    let previous = trim_end(before);
    let previous = trim_end(previous.strip_suffix(b"(").unwrap_or(previous));
    let words = ["defined", "define", "undef", "ifdef", "ifndef", "/*"];
    if words.iter().any(|word| previous.ends_with(word.as_bytes())) {
        return None;
    }
    let argument = rest.strip_prefix(b"(").map_or(rest, trim_start);
    let start = text.len() - argument.len();
    let operand = match (function_like_macro(before), name(text, start)) {
        (Some((wrapper, parameter)), _) if is_only_argument(argument, parameter) => {
            Operand::ParameterOf(wrapper.into())
        }
        // In a macro's body, a name may hold that macro's parameters.
        (None, Some(name)) => Operand::Name(name),
        _ => Operand::Computed(start),
    };
    Some(Mention { directive, operand })
}

fn last_line(text: &[u8]) -> Option<&str> {
    let near = &text[text.len().saturating_sub(LINE_LIMIT)..];
    str::from_utf8(near.rsplit(|&byte| byte == b'\n').next()?).ok()
}

/// False when in doubt, as where the `//` may be inside a name or a block comment.
fn ends_in_line_comment(before: &[u8]) -> bool {
    let comment = last_line(before).and_then(|line| line.split_once("//"));
    comment.is_some_and(|(_, text)| !text.contains(['"', '>']) && !text.contains("*/"))
}

/// The name and the parameter list, if the last line of `before` starts like `#define HAS(x)`.
fn function_like_macro(before: &[u8]) -> Option<(&str, &str)> {
    let definition =
        last_line(before)?.trim_start().strip_prefix('#')?.trim_start().strip_prefix("define")?;
    let (name, rest) = definition.trim_start().split_once('(')?;
    let (parameters, _) = rest.split_once(')')?;
    let is_name = !name.is_empty() && name.as_bytes().iter().all(is_word_byte);
    is_name.then_some((name, parameters.trim()))
}

/// Whether `arguments`, the text after an opening parenthesis, are just `parameter`.
fn is_only_argument(arguments: &[u8], parameter: &str) -> bool {
    let rest = arguments.strip_prefix(parameter.as_bytes());
    rest.is_some_and(|rest| trim_start(rest).starts_with(b")"))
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
    Some(Name {
        header: HeaderName { text, is_quoted: end == b'"' },
        range: start..start + len + 2,
    })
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
        let written = |mention: Mention| match mention.operand {
            Operand::Name(name) => String::from_utf8_lossy(&text[name.range]).into_owned(),
            Operand::Computed(_) => "?".into(),
            Operand::ParameterOf(wrapper) => wrapper,
        };
        includes(text).into_iter().chain(questions(text, "__has_include")).map(written).collect()
    }

    #[test]
    fn every_spelling_is_read_or_reported() {
        for (text, expected) in [
            (&b"#include <a>\n \t# include\"b c\" // <d>"[..], "<a>\"b c\""),
            (b"// \xf6\n%:include <a>\n/* \n */ #include_next <b>", "<a><b>"),
            (b"#if __has_include ( <a> ) && !__has_include(\"b\")", "<a>\"b\""),
            (b"#include NAME\n#include /**/ <a>\n#/**/include <a>\n#include <a\n>", "????"),
            (b"#define HAS(x) __has_include(x)\n#define ASK __has_include\n", "HAS?"),
            (b"#define HAS(x) __has_include(<lib/x.h>)\n#define ALL(x) __has_include(y)", "??"),
            (b"#if defined(__has_include)\n#ifdef __has_include\n#endif // has __has_include", ""),
            (b"// #include A\nint include, included;\n#includes\n#error include B", ""),
        ] {
            assert_eq!(names(text), expected, "{}", text.escape_ascii());
        }
    }
}
