//! Files as editors save them, turned into what NVIDIA's compilers accept.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// Reads a whole file, or fails as soon as it is known to be longer than `limit` bytes.
pub(crate) fn read(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    let too_large = || io::Error::new(io::ErrorKind::FileTooLarge, over(limit));
    let expected = file.metadata()?.len();
    if expected > limit as u64 {
        return Err(too_large());
    }
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(expected as usize)?;
    // Pipes and devices report no length, and may never end.
    file.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit {
        return Err(too_large());
    }
    Ok(bytes)
}

/// Says that an input is longer than `limit` bytes.
pub(crate) fn over(limit: usize) -> String {
    format!("it is larger than the limit of {} MiB", limit >> 20)
}

/// Gives text with no byte-order mark, no NUL, and `\n` line ends, or says why it is not text.
///
/// No encoding is guessed. UTF-16 with a byte-order mark becomes UTF-8. Other bytes pass unchanged, as the compilers take any 8-bit encoding in
/// comments and strings.
pub(crate) fn clean(bytes: &[u8]) -> Result<Vec<u8>, String> {
    let mut text = Vec::new();
    text.try_reserve_exact(bytes.len()).map_err(|why| why.to_string())?;
    let mut decoder = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(bytes);
    decoder.read_to_end(&mut text).map_err(|why| why.to_string())?;

    trim_marks(&mut text);
    unify_line_ends(&mut text);
    if text.contains(&0) {
        let nul = text.iter().take_while(|&&byte| byte != 0).count();
        let line = line_at(&text, nul);
        return Err(format!("line {line} holds a NUL byte; if this is text, save it as UTF-8"));
    }
    Ok(text)
}

/// Removes the marks that tools put before and after a text.
fn trim_marks(text: &mut Vec<u8>) {
    let mut kept = &text[..];
    // A tool that adds a byte-order mark may have found one there already.
    while let [0xef, 0xbb, 0xbf, rest @ ..] = kept {
        kept = rest;
    }
    let start = text.len() - kept.len();
    // C strings end with NUL, which after UTF-16 decodes as U+FFFD. DOS files end with Ctrl-Z.
    while let [rest @ .., 0 | 0x1a] | [rest @ .., 0xef, 0xbf, 0xbd] = kept {
        kept = rest;
    }
    text.truncate(start + kept.len());
    text.drain(..start);
}

/// Turns `\r\n` and a lone `\r` into `\n`.
fn unify_line_ends(text: &mut Vec<u8>) {
    if !text.contains(&b'\r') {
        return;
    }
    let mut follows_return = false;
    text.retain_mut(|byte| {
        let ends_pair = follows_return && *byte == b'\n';
        follows_return = *byte == b'\r';
        if follows_return {
            *byte = b'\n';
        }
        !ends_pair
    });
}

/// The number, from 1, of the line that holds byte `at`.
pub(crate) fn line_at(text: &[u8], at: usize) -> usize {
    1 + text.iter().take(at).filter(|&&byte| byte == b'\n').count()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "// größe 😀\nint a;\n\nint b;\n";

    fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        let marked = format!("\u{feff}{text}");
        marked.encode_utf16().flat_map(bytes).collect()
    }

    #[test]
    fn every_saved_form_gives_the_same_text() {
        for line_end in ["\n", "\r\n", "\r"] {
            for end in ["", "\0", "\0\0\0", "\x1a"] {
                let text = TEXT.replace('\n', line_end) + end;
                for form in [
                    text.clone().into_bytes(),
                    format!("\u{feff}{text}").into_bytes(),
                    format!("\u{feff}\u{feff}{text}").into_bytes(),
                    utf16(&text, u16::to_le_bytes),
                    utf16(&text, u16::to_be_bytes),
                    [utf16(&text, u16::to_le_bytes), vec![0]].concat(),
                ] {
                    assert_eq!(clean(&form).unwrap(), TEXT.as_bytes(), "{form:?}");
                }
            }
        }
    }

    #[test]
    fn legacy_encodings_keep_their_bytes() {
        assert_eq!(clean(b"\"gr\xf6\xdfe\"").unwrap(), b"\"gr\xf6\xdfe\"");
        assert_eq!(clean(b"\xef\xbb\xbf\"\xf6\"").unwrap(), b"\"\xf6\"");
    }

    #[test]
    fn an_inner_nul_is_refused_with_its_line() {
        assert!(clean(b"a\nb\0c").unwrap_err().contains("line 2"));
    }

    #[test]
    fn a_file_may_reach_the_limit_but_not_pass_it() {
        let path = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml"));
        let whole = std::fs::read(path).unwrap();
        assert_eq!(read(path, whole.len()).unwrap(), whole);
        let error = read(path, whole.len() - 1).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::FileTooLarge);
    }

    #[test]
    #[cfg(unix)]
    fn an_endless_file_is_refused() {
        let error = read(Path::new("/dev/zero"), 1 << 20).unwrap_err();
        assert!(error.to_string().contains("limit of 1 MiB"), "{error}");
    }
}
