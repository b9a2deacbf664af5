//! Comparing a parameter's Rust type with its C++ type. No FFI here.

use std::ffi::c_long;

use super::args::{Declared, Passing};

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Same,
    /// Nothing that is known speaks against it.
    Unchecked,
    Wrong(&'static str),
}

const OTHER_TYPE: Verdict = Verdict::Wrong("the types differ");
const OTHER_SIZE: Verdict = Verdict::Wrong("the sizes differ");

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Signed,
    Unsigned,
    /// C's plain `char`, whose sign depends on the platform.
    Char,
    Bool,
    Float,
    BFloat,
}

#[derive(Clone, Copy)]
struct Scalar {
    kind: Kind,
    bytes: usize,
}

/// A C++ scalar, or a vector type such as `float4`.
#[derive(Clone, Copy)]
struct Vector {
    scalar: Scalar,
    lanes: usize,
}

/// Each scalar's name in C++, the stem of its vector types, its kind and its size.
const C_SCALARS: [(&str, Option<&str>, Kind, usize); 18] = [
    ("bool", None, Kind::Bool, 1),
    ("char", None, Kind::Char, 1),
    ("signed char", Some("char"), Kind::Signed, 1),
    ("unsigned char", Some("uchar"), Kind::Unsigned, 1),
    ("short", Some("short"), Kind::Signed, 2),
    ("unsigned short", Some("ushort"), Kind::Unsigned, 2),
    ("int", Some("int"), Kind::Signed, 4),
    ("unsigned int", Some("uint"), Kind::Unsigned, 4),
    ("long", Some("long"), Kind::Signed, size_of::<c_long>()),
    ("unsigned long", Some("ulong"), Kind::Unsigned, size_of::<c_long>()),
    ("long long", Some("longlong"), Kind::Signed, 8),
    ("unsigned long long", Some("ulonglong"), Kind::Unsigned, 8),
    ("__int128", None, Kind::Signed, 16),
    ("unsigned __int128", None, Kind::Unsigned, 16),
    ("__half", Some("__half"), Kind::Float, 2),
    ("__nv_bfloat16", Some("__nv_bfloat16"), Kind::BFloat, 2),
    ("float", Some("float"), Kind::Float, 4),
    ("double", Some("double"), Kind::Float, 8),
];

/// The numbers in a C++ type. An address counts as a `u64`.
fn c_vector(name: &str) -> Option<Vector> {
    if name.ends_with('*') {
        return Some(Vector { scalar: Scalar { kind: Kind::Unsigned, bytes: 8 }, lanes: 1 });
    }
    let unaligned = name.trim_end_matches("_16a").trim_end_matches("_32a");
    for (scalar_name, stem, kind, bytes) in C_SCALARS {
        let scalar = Scalar { kind, bytes };
        if name == scalar_name {
            return Some(Vector { scalar, lanes: 1 });
        }
        if let Some(digits) = stem.and_then(|stem| unaligned.strip_prefix(stem))
            && let Ok(lanes @ 1..=4) = digits.parse()
        {
            return Some(Vector { scalar, lanes });
        }
    }
    None
}

/// The scalar of a Rust type, or of an array's elements. `f16` and `bf16` may be any crate's.
fn rust_scalar(name: &str) -> Option<Scalar> {
    let element = name.trim_start_matches('[').split(';').next()?;
    if element == "bool" {
        return Some(Scalar { kind: Kind::Bool, bytes: 1 });
    }
    if element.ends_with("::f16") {
        return Some(Scalar { kind: Kind::Float, bytes: 2 });
    }
    if element.ends_with("::bf16") {
        return Some(Scalar { kind: Kind::BFloat, bytes: 2 });
    }
    let (letter, bits) = element.split_at_checked(1)?;
    let kind = match letter {
        "i" => Kind::Signed,
        "u" => Kind::Unsigned,
        "f" => Kind::Float,
        _ => return None,
    };
    let bytes = if bits == "size" { size_of::<usize>() } else { bits.parse::<usize>().ok()? / 8 };
    Some(Scalar { kind, bytes })
}

fn compare_scalars(rust: Scalar, c: Scalar) -> Verdict {
    use Kind::*;
    if rust.bytes != c.bytes {
        return OTHER_TYPE;
    }
    match (rust.kind, c.kind) {
        _ if rust.kind == c.kind => Verdict::Same,
        // `bool` is no `Pod`, so a buffer of them is one of `u8`.
        (Signed | Unsigned, Char) | (Unsigned, Bool) => Verdict::Same,
        // Either side may keep half-precision numbers as their bits.
        (Unsigned, Float | BFloat) | (Float | BFloat, Unsigned) if c.bytes == 2 => {
            Verdict::Unchecked
        }
        _ => OTHER_TYPE,
    }
}

/// A type with no outermost qualifiers or array bounds, and whether it was `const`.
fn unqualified(mut name: &str) -> (&str, bool) {
    let mut is_const = false;
    loop {
        if let Some(rest) = name.strip_suffix(" const") {
            is_const = true;
            name = rest;
        } else if let Some(rest) = name.strip_suffix(" volatile") {
            name = rest;
        } else if name.ends_with(']')
            && let Some((rest, _bound)) = name.rsplit_once('[')
        {
            name = rest;
        } else {
            return (name, is_const);
        }
    }
}

/// Whether a C++ type is a member of a template, and so may stand for anything.
fn is_member_type(name: &str) -> bool {
    name.contains(">::") && !name.ends_with(['>', '*'])
}

/// `c` is a type as `Demangled` spells it. `pointee_size` is the size of what it points to, if known.
pub(super) fn compare(rust: &Declared, c: &str, pointee_size: Option<usize>) -> Verdict {
    let is_function_pointer = c.ends_with(")*");
    if is_member_type(c) || is_function_pointer {
        return Verdict::Unchecked;
    }
    let (c, _) = unqualified(c);
    let Some(pointee) = c.strip_suffix(['*', '&']) else {
        if rust.passing != Passing::Value {
            return Verdict::Wrong("the kernel takes a value, and no pointer");
        }
        return compare_elements(rust, c, pointee_size);
    };
    if rust.passing == Passing::Value {
        return Verdict::Wrong("the kernel takes a pointer");
    }
    let (element, is_const) = unqualified(pointee);
    if is_member_type(element) {
        return Verdict::Unchecked;
    }
    if rust.passing == Passing::Const && !is_const {
        return Verdict::Wrong(
            "the kernel may write through it; declare it `*mut` here, or `const` there",
        );
    }
    if element == "void" {
        return Verdict::Same;
    }
    compare_elements(rust, element, pointee_size)
}

/// Compares two values, or what two pointers point to. `c_size` is the size of `c`, if known.
fn compare_elements(rust: &Declared, c: &str, c_size: Option<usize>) -> Verdict {
    if c == "CUtensorMap_st" && rust.name.ends_with("::CUtensorMap_st") {
        return Verdict::Same;
    }
    let unchecked_if = |fits: bool| if fits { Verdict::Unchecked } else { OTHER_SIZE };
    if let Some(Vector { scalar, lanes }) = c_vector(c) {
        if rust.passing == Passing::Value && rust.size != scalar.bytes * lanes {
            return OTHER_SIZE;
        }
        return match rust_scalar(rust.name) {
            Some(rust) => compare_scalars(rust, scalar),
            None => unchecked_if(rust.size.is_multiple_of(scalar.bytes)),
        };
    }
    let Some(c_size) = c_size else { return Verdict::Unchecked };
    match rust_scalar(rust.name) {
        Some(rust) => unchecked_if(c_size.is_multiple_of(rust.bytes)),
        None => unchecked_if(c_size == rust.size),
    }
}

#[cfg(test)]
mod tests {
    use super::Passing::{Const, Mut, Value};
    use super::*;

    /// `=` is the same, `?` unchecked and `!` wrong.
    #[test]
    fn each_pair_of_types_gets_its_verdict() {
        for (passing, name, size, c, pointee_size, expected) in [
            (Value, "f32", 4, "float", None, '='),
            (Value, "i32", 4, "float", None, '!'),
            (Value, "u32", 4, "int", None, '!'),
            (Value, "f64", 8, "float", None, '!'),
            (Value, "usize", 8, "unsigned long long", None, '='),
            (Value, "bool", 1, "bool", None, '='),
            (Value, "i32", 4, "Mode", None, '?'),
            (Value, "[f32; 4]", 16, "float4", None, '='),
            (Value, "f32", 4, "float4", None, '!'),
            (Value, "cuda_sys::CUtensorMap_st", 128, "CUtensorMap_st", None, '='),
            (Value, "cuda_sys::CUtensorMap_st", 128, "CUtensorMap_st const*", None, '!'),
            (Value, "u64", 8, "float*", None, '!'),
            (Value, "u64", 8, "void(int)*", None, '?'),
            (Mut, "u64", 8, "unsigned long long", None, '!'),
            (Mut, "f32", 4, "double*", None, '!'),
            (Mut, "f32", 4, "float const*", None, '='),
            (Const, "f32", 4, "float*", None, '!'),
            (Const, "f32", 4, "float const volatile*", None, '='),
            (Const, "f32", 4, "float4 const*", None, '='),
            (Const, "f64", 8, "double4_16a const*", None, '='),
            (Const, "i32", 4, "float4 const*", None, '!'),
            (Const, "[[f32; 2]; 3]", 24, "float const[3][2]*", None, '='),
            (Const, "u8", 1, "void const*", None, '='),
            (Const, "u8", 1, "void*", None, '!'),
            (Const, "u8", 1, "char const*", None, '='),
            (Mut, "u8", 1, "bool*", None, '='),
            (Const, "u64", 8, "float* const*", None, '='),
            (Const, "u64", 8, "float const**", None, '!'),
            (Mut, "half::binary16::f16", 2, "__half2*", None, '='),
            (Mut, "half::bfloat::bf16", 2, "__nv_bfloat162*", None, '='),
            (Mut, "half::bfloat::bf16", 2, "__half*", None, '!'),
            (Mut, "f32", 4, "__half*", None, '!'),
            (Mut, "u16", 2, "__half*", None, '?'),
            (Mut, "app::Complex", 8, "float*", None, '?'),
            (Mut, "app::Rgb", 3, "float*", None, '!'),
            (Mut, "app::Body", 16, "Body*", Some(16), '?'),
            (Mut, "app::Body", 16, "Body*", Some(32), '!'),
            (Mut, "u8", 1, "Body*", Some(32), '?'),
            (Const, "f32", 4, "Traits<float>::pointer", None, '?'),
            (Value, "f32", 4, "Outer<int>::Inner*", None, '!'),
            (Const, "f32", 4, "Box<Outer<int>::Inner>*", None, '!'),
            (Const, "i32", 4, "float const[4] const*", None, '!'),
        ] {
            let verdict = match compare(&Declared { passing, name, size }, c, pointee_size) {
                Verdict::Same => '=',
                Verdict::Unchecked => '?',
                Verdict::Wrong(_) => '!',
            };
            assert_eq!(verdict, expected, "{passing:?} {name} for {c}");
        }
    }
}
