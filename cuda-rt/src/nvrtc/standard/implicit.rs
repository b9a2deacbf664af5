//! The headers that nvcc includes in every file, unasked.
//!
//! We include one only after the compiler has missed a name that it declares. So a program that
//! compiles without them, perhaps with its own `int64_t`, is left as it is.

use crate::nvrtc::log::Diagnostic;

/// In the order in which a name is sought in them.
const IMPLICIT: [&str; 10] = [
    "stddef.h",
    "stdint.h",
    "limits.h",
    "float.h",
    "stdlib.h",
    "type_traits",
    "utility",
    "math.h",
    "algorithm",
    "limits",
];

/// The header that would supply what `error` misses, if there is one.
pub(in crate::nvrtc) fn header_for(error: &Diagnostic) -> Option<&'static str> {
    if let Some(name) = error.name_after("namespace \"std\" has no member") {
        return IMPLICIT.into_iter().find(|header| has_line(header, |line| mentions(line, name)));
    }
    // As in `sqrt(2)`, for which NVRTC has only the overloads of float and double.
    if let Some(name) = error.name_after("more than one instance of overloaded function") {
        return has_line("math.h", |line| mentions(line, name)).then_some("math.h");
    }
    let name = error.undefined()?;
    IMPLICIT.into_iter().find(|header| has_line(header, |line| declares_globally(line, name)))
}

fn has_line(header: &str, is_wanted: impl Fn(&str) -> bool) -> bool {
    let text = super::text(header).unwrap_or_default();
    text.lines().filter(|line| !line.starts_with("//")).any(is_wanted)
}

fn words(line: &str) -> impl Iterator<Item = &str> {
    line.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_')
}

fn mentions(line: &str, name: &str) -> bool {
    words(line).any(|word| word == name)
}

fn declares_globally(line: &str, name: &str) -> bool {
    match line.strip_prefix("#define ") {
        Some(definition) => words(definition).next() == Some(name),
        None => line.starts_with("typedef ") && mentions(line, name),
    }
}
