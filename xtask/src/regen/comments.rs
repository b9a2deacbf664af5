//! Reads what a header says of each function only in its Doxygen comments.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Result;

use crate::headers::Header;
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
