//! Backslashes that may be half of a character.
//!
//! In Shift JIS, GBK and Big5 the second byte of a character can be `\`. If such a character ends a
//! comment, the compiler joins the next line to it, and that line silently vanishes.
//!
//! We do not guess a file's encoding. In any text that is not UTF-8, a backslash straight after a
//! byte outside ASCII is in doubt.

/// Refuses a text in which a backslash that may be such a byte would take away a line of code.
pub(super) fn check(text: &[u8]) -> Result<(), String> {
    if str::from_utf8(text).is_ok() {
        return Ok(());
    }
    let mut lines = text.split(|&byte| byte == b'\n').zip(1..).peekable();
    let mut in_block_comment = false;
    while let Some((line, number)) = lines.next() {
        in_block_comment = ends_in_block_comment(line, in_block_comment);
        let next = lines.peek().map_or(&[][..], |(next, _)| next.trim_ascii_start());
        let is_harmless = in_block_comment || next.is_empty() || next.starts_with(b"//");
        if !is_harmless && matches!(line, [.., 0x80..=0xff, b'\\']) {
            return Err(format!(
                "line {number} ends in a backslash that may be half of a Shift JIS, GBK or Big5 \
                 character, and would swallow the next line; save the file as UTF-8"
            ));
        }
    }
    Ok(())
}

/// Whether a `/*` comment is open at the end of `line`. False when in doubt.
fn ends_in_block_comment(line: &[u8], starts_in_one: bool) -> bool {
    let last = |mark: &[u8]| line.windows(2).rposition(|pair| pair == mark);
    let close = last(b"*/");
    let Some(open) = last(b"/*") else { return starts_in_one && close.is_none() };
    if close.is_some_and(|close| close + 1 >= open) {
        return false;
    }
    let may_be_in_string = line[..open].contains(&b'"');
    let may_be_in_line_comment = line[..=open].windows(2).any(|pair| pair == b"//");
    !may_be_in_string && !may_be_in_line_comment
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_half_a_character_would_swallow_is_refused() {
        for line in [
            &b"a; // \x89\xc2\x94\\"[..],
            // Big5.
            b"#pragma region \xa5\\",
            b"puts(\"/*\"); // \x94\\",
            b"/* a */ //* \x94\\",
        ] {
            let error = check(&[b"// /*\n", line, b"\n  b;\n"].concat()).unwrap_err();
            assert!(error.starts_with("line 2 "), "{error}");
        }
    }

    #[test]
    fn a_real_backslash_or_a_harmless_one_is_kept() {
        for text in [
            "#define A \"é\\\nb\"".as_bytes(),
            b"#define A /* \xf6 */ \\\nb",
            b"#define A \"\x89\xc2\" \\\n\"b\"",
            b"/*\n \x94\\\n b */",
            b"// \x94\\\n  // b\n// \x94\\\n\nb; // \x94\\",
        ] {
            assert_eq!(check(text), Ok(()), "{}", text.escape_ascii());
        }
    }
}
