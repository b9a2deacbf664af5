//! Files as editors save them, turned into what NVIDIA's compilers accept.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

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
    match bytes.len() > limit {
        true => Err(too_large()),
        false => Ok(bytes),
    }
}

/// Says that an input is longer than `limit` bytes.
pub(crate) fn over(limit: usize) -> String {
    format!("it is larger than the limit of {} MiB", limit >> 20)
}

/// Gives text with no byte-order mark, no NUL, and `\n` line ends, or says why it is not text.
///
/// UTF-16 becomes UTF-8. Other bytes pass unchanged, as the compilers take any 8-bit encoding in
/// comments and strings.
pub(crate) fn clean(bytes: &[u8]) -> Result<Vec<u8>, String> {
    let decoded = match bytes {
        [0xff, 0xfe, rest @ ..] => Some(from_utf16(rest, u16::from_le_bytes)?),
        [0xfe, 0xff, rest @ ..] => Some(from_utf16(rest, u16::from_be_bytes)?),
        _ => None,
    };
    let mut text = decoded.as_ref().map_or(bytes, String::as_bytes);
    while let [0xef, 0xbb, 0xbf, rest @ ..] = text {
        text = rest;
    }
    // C strings end with NUL, and DOS files with Ctrl-Z.
    while let [rest @ .., 0 | 0x1a] = text {
        text = rest;
    }
    if let Some(at) = text.iter().position(|&byte| byte == 0) {
        return Err(format!(
            "line {} holds a NUL byte; if this is text, save it as UTF-8",
            line_at(text, at)
        ));
    }
    let mut pieces = text.split(|&byte| byte == b'\r');
    let mut clean = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        clean.push(b'\n');
        clean.extend(piece.strip_prefix(b"\n").unwrap_or(piece));
    }
    Ok(clean)
}

/// The number, from 1, of the line that holds byte `at`.
pub(crate) fn line_at(text: &[u8], at: usize) -> usize {
    1 + text.iter().take(at).filter(|&&byte| byte == b'\n').count()
}

fn from_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, odd) = bytes.as_chunks();
    let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
    match (text, odd) {
        (Ok(text), [] | [0]) => Ok(text),
        _ => Err("its UTF-16 is damaged or cut short; save it again as UTF-8".into()),
    }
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
    }

    #[test]
    fn an_inner_nul_is_refused_with_its_line() {
        assert!(clean(b"a\nb\0c").unwrap_err().contains("line 2"));
    }

    #[test]
    fn damaged_utf16_is_refused() {
        assert!(clean(b"\xff\xfea\0b").unwrap_err().contains("UTF-16"));
        assert!(clean(b"\xff\xfe\0\xd8a\0").unwrap_err().contains("UTF-16"));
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
