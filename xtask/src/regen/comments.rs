//! Reads what a header says of its functions and constants only in its Doxygen comments.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use anyhow::Result;

use crate::headers::Header;
use crate::libraries;
use crate::source::own_files;

/// What surrounds a function's first declaration.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Context {
    /// The name of the header, without `.h`.
    pub header: String,
    /// The innermost Doxygen group, which is a page of the manual.
    pub group: Option<String>,
    /// Whether the comment before the declaration has a `deprecated` command.
    pub is_deprecated: bool,
}

/// The context of each name that is followed by `(`, as it is written, before any macro renames it.
pub fn read(header: &Header) -> Result<BTreeMap<String, Context>> {
    let mut contexts = BTreeMap::new();
    for file in own_files(header)? {
        let name = file.file_stem().unwrap_or_default().to_string_lossy();
        read_text(&name, &String::from_utf8_lossy(&fs::read(&file)?), &mut contexts);
    }
    Ok(contexts)
}

/// The enum constants and macros whose comments deprecate them.
pub fn deprecated_constants(header: &Header) -> Result<BTreeSet<String>> {
    let mut files = own_files(header)?;
    if header.library == libraries::RUNTIME {
        files.push(header.include.join("driver_types.h"));
    }
    let mut names = BTreeSet::new();
    for file in files {
        names.extend(deprecated_in(&String::from_utf8_lossy(&fs::read(file)?)).map(str::to_owned));
    }
    Ok(names)
}

fn deprecated_in(text: &str) -> impl Iterator<Item = &str> {
    let comments = text.match_indices("/**").chain(text.match_indices("//!<"));
    comments.filter_map(|(start, opening)| {
        let closing = if opening == "/**" { "*/" } else { "\n" };
        let (comment, after) = text[start + 3..].split_once(closing)?;
        let prose = comment.trim_start_matches(|c: char| !c.is_ascii_alphabetic());
        let first_clause = prose.split([',', '.', ':']).next()?.trim();
        let has_command = comment.contains("\\deprecated") || comment.contains("@deprecated");
        if !has_command && first_clause != "Deprecated" {
            return None;
        }
        // With `<`, a comment is about the start of its own line.
        let line = if comment.starts_with('<') {
            let (earlier, line) = text[..start].rsplit_once('\n')?;
            // After `=`, the line holds the value of the constant before it.
            (!earlier.trim_end().ends_with('=')).then_some(line)?
        } else {
            after.trim_start().lines().next()?
        };
        constant_in(line)
    })
}

/// The name in `#define NAME 1`, `NAME = 1,` or `NAME,`.
fn constant_in(line: &str) -> Option<&str> {
    let line = line.trim();
    if let Some(definition) = line.strip_prefix("#define") {
        return definition.split_whitespace().next();
    }
    let name = line.split(['=', ',']).next()?.trim();
    name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_').then_some(name)
}

fn read_text(header: &str, mut text: &str, contexts: &mut BTreeMap<String, Context>) {
    let mut groups: Vec<Option<&str>> = Vec::new();
    let mut is_deprecated = false;
    while !text.is_empty() {
        let (code, rest) = text.split_once("/*").unwrap_or((text, ""));
        let lines = code.lines().filter(|line| !line.trim_start().starts_with('#'));
        for line in lines.map(|line| line.split("//").next().unwrap_or(line)) {
            for before in line.rsplit('(').skip(1) {
                let mut words =
                    before.trim_end().rsplit(|c: char| !c.is_ascii_alphanumeric() && c != '_');
                let group = groups.iter().rev().find_map(|group| group.map(str::to_owned));
                let context = Context { header: header.to_owned(), group, is_deprecated };
                contexts.entry(words.next().unwrap_or_default().to_owned()).or_insert(context);
            }
            is_deprecated &= !line.contains(';');
        }

        let comment;
        (comment, text) = rest.split_once("*/").unwrap_or((rest, ""));
        let mut named = None;
        is_deprecated = false;
        for command in comment.split(['@', '\\']).skip(1) {
            let mut words = command.split_whitespace();
            match words.next() {
                Some("defgroup" | "addtogroup") => named = words.next(),
                Some("{") => groups.push(named),
                Some("}") => drop(groups.pop()),
                Some("deprecated") => is_deprecated = true,
                _ => {}
            }
        }
        // Such a comment is about a group, or about what comes before it.
        is_deprecated &=
            named.is_none() && !comment.starts_with("*<") && !comment.starts_with("!<");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_constant_is_deprecated_by_its_own_comment() {
        let text = r"
            A = 0, /**< Deprecated, use B */
            B = 1, /**< Replaces the deprecated A */
            H = 2, /**< Deprecated feature was used */
            I =
                B, /**< \deprecated */
            /** Old. \deprecated Since 12. */
            C,
            D,
            /** \deprecated */
            int f(int E);
            #define F 1 //!< Deprecated
            #define G 2
        ";
        assert_eq!(Vec::from_iter(deprecated_in(text)), ["A", "C", "F"]);
    }

    #[test]
    fn a_function_has_its_innermost_group_and_only_its_own_deprecation() {
        let text = r"
            /** \defgroup OUTER Title @{ */
            /** \defgroup INNER Title \deprecated @{ */
            int first(void);
            /** @} */
            /** \deprecated Use first(). */
            OLD(12) int second (void);
            int third(void);
            /** @} */
            int fourth(void);";
        let mut contexts = BTreeMap::new();
        read_text("lib", text, &mut contexts);
        let of = |name: &str| (contexts[name].group.as_deref(), contexts[name].is_deprecated);
        assert_eq!(of("first"), (Some("INNER"), false));
        assert_eq!(of("second"), (Some("OUTER"), true));
        assert_eq!(of("third"), (Some("OUTER"), false));
        assert_eq!(of("fourth"), (None, false));
    }
}
