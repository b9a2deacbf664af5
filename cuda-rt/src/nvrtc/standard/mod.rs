//! The standard C and C++ headers, which NVRTC lacks.
//!
//! The small ones are the `.h` files here, each of which serves for both its C and its C++ name.
//! The large ones forward to libcu++.

mod forwarded;
pub(super) mod implicit;

use forwarded::FORWARDED;

const ALGORITHM: &str = include_str!("algorithm.h");
const ASSERT: &str = include_str!("assert.h");
const FLOAT: &str = include_str!("float.h");
const INTTYPES: &str = include_str!("inttypes.h");
const LIBC: &str = include_str!("libc.h");
const LIMITS: &str = include_str!("limits.h");
const MATH: &str = include_str!("math.h");
const NUMERIC_LIMITS: &str = include_str!("numeric_limits.h");
const STDDEF: &str = include_str!("stddef.h");
const STDINT: &str = include_str!("stdint.h");
const TYPES: &str = include_str!("types.h");

/// Names, and the files that make up each. None includes another, so that a user's header of one
/// name leaves the rest as they are.
const OWN: [(&[&str], &[&str]); 13] = [
    (&["algorithm"], &[STDDEF, ALGORITHM]),
    (&["assert.h", "cassert"], &[ASSERT]),
    (&["float.h", "cfloat"], &[FLOAT]),
    (&["inttypes.h", "cinttypes"], &[STDINT, INTTYPES]),
    (&["limits"], &[STDDEF, FLOAT, NUMERIC_LIMITS]),
    (&["limits.h", "climits"], &[LIMITS]),
    (&["math.h", "cmath"], &[STDDEF, MATH]),
    (&["stddef.h", "cstddef"], &[STDDEF]),
    (&["stdint.h", "cstdint"], &[STDDEF, STDINT]),
    (&["stdlib.h", "cstdlib", "sys/types.h"], &[STDDEF, TYPES, LIBC]),
    (&["stdio.h", "cstdio", "stdarg.h", "cstdarg", "time.h", "ctime"], &[STDDEF, LIBC]),
    (&["string.h", "cstring", "memory.h"], &[STDDEF, LIBC]),
    // All that device code can use of these is built in.
    (&["initializer_list", "new", "stdbool.h"], &[STDDEF]),
];

/// The header of libcu++ that our `stdint.h` includes, in a program that has libcu++.
pub(super) const LIBCUDACXX_STDINT: &str = "cuda/std/cstdint";

/// Goes before a header of ours in a program that also has libcu++. libcu++ defines the same macros
/// in other words, which NVRTC would warn of.
pub(super) const BESIDE_LIBCUDACXX: &str =
    "#pragma nv_diag_suppress 47\n#define CUDA_RT_LIBCUDACXX_STDINT <cuda/std/cstdint>\n";

/// Whether [`text`] has a header of this name.
pub(super) fn exists(name: &str) -> bool {
    OWN.iter().any(|(names, _)| names.contains(&name)) || is_forwarded(name)
}

/// Whether this header needs libcu++'s `cuda/std/{name}`.
pub(super) fn is_forwarded(name: &str) -> bool {
    FORWARDED.iter().any(|forwarded| forwarded.header == name)
}

pub(super) fn text(name: &str) -> Option<String> {
    if let Some((_, files)) = OWN.iter().find(|(names, _)| names.contains(&name)) {
        return Some(files.concat());
    }
    let forwarded = FORWARDED.iter().find(|forwarded| forwarded.header == name)?;
    Some(STDDEF.to_owned() + &forwarded.text())
}

/// The text of every header, for the cache's key.
#[cfg(feature = "cache")]
pub(super) fn all() -> impl std::hash::Hash {
    (OWN, FORWARDED.each_ref().map(|forwarded| forwarded.text()), BESIDE_LIBCUDACXX)
}
