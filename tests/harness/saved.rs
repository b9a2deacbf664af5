//! One text in the forms that editors and tools save it in.

/// Each form's name and bytes. `text` has `\n` line ends.
pub fn saved_forms(text: &str) -> Vec<(&'static str, Vec<u8>)> {
    let crlf = text.replace('\n', "\r\n");
    let marked = format!("\u{feff}{crlf}");
    let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect();
    vec![
        ("clean", text.into()),
        ("no final newline", text.trim_end().into()),
        ("trailing NUL", format!("{text}\0").into()),
        ("CR", text.replace('\n', "\r").into()),
        ("CRLF", crlf.into()),
        ("UTF-16LE", utf16(u16::to_le_bytes)),
        ("UTF-16BE", utf16(u16::to_be_bytes)),
        ("byte-order mark", marked.into()),
    ]
}
