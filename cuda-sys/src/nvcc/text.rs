//! What text is safe in which place, and how to quote the rest.

use std::path::Path;

/// Whether `name` will do for a file and for a library.
pub(super) fn is_name(name: &str) -> bool {
    name.starts_with(|letter: char| letter.is_ascii_alphabetic())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-".contains(letter))
}

/// Whether a shell takes `text` for one word, and leaves that unchanged.
pub(super) fn is_plain_word(text: &str) -> bool {
    !text.is_empty()
        && text.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_=+.,:/".contains(letter))
}

/// Whether a shell leaves `path` unchanged between double quotes.
pub(super) fn survives_double_quotes(path: &Path) -> bool {
    let special = if cfg!(windows) { "%" } else { "$`\"\\" };
    !path.to_string_lossy().contains(|letter: char| letter.is_control() || special.contains(letter))
}

/// Whether nvcc leaves `path` unchanged. It also splits at commas, and escapes apostrophes wrongly.
pub(super) fn survives_nvcc(path: &Path) -> bool {
    survives_double_quotes(path) && !path.to_string_lossy().contains([',', '\''])
}

/// One argument in a response file of GCC or Clang.
pub(super) fn quoted_for_gcc(argument: &str) -> String {
    format!("\"{}\"", argument.replace('\\', r"\\").replace('"', "\\\""))
}

/// One argument in a response file of MSVC, where backslashes are special only before a quote.
pub(super) fn quoted_for_msvc(argument: &str) -> String {
    let mut pieces = Vec::new();
    for piece in argument.split('"') {
        let backslashes = &piece[piece.trim_end_matches('\\').len()..];
        pieces.push(format!("{piece}{backslashes}"));
    }
    format!("\"{}\"", pieces.join("\\\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn msvc_gets_backslashes_doubled_only_before_a_quote() {
        assert_eq!(quoted_for_msvc(r"-IC:\a b\"), r#""-IC:\a b\\""#);
        assert_eq!(quoted_for_msvc(r#"-DA="x\"y""#), r#""-DA=\"x\\\"y\"""#);
    }
}
