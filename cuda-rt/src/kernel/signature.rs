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

/// A scalar's kind and size.
type Scalar = (Kind, usize);

/// Each scalar's name in C++, and the stem of its vector types.
const C_SCALARS: [(&str, &str, Scalar); 18] = {
    use Kind::*;
    [
        ("bool", "", (Bool, 1)),
        ("char", "", (Char, 1)),
        ("signed char", "char", (Signed, 1)),
        ("unsigned char", "uchar", (Unsigned, 1)),
        ("short", "short", (Signed, 2)),
        ("unsigned short", "ushort", (Unsigned, 2)),
        ("int", "int", (Signed, 4)),
        ("unsigned int", "uint", (Unsigned, 4)),
        ("long", "long", (Signed, size_of::<c_long>())),
        ("unsigned long", "ulong", (Unsigned, size_of::<c_long>())),
        ("long long", "longlong", (Signed, 8)),
        ("unsigned long long", "ulonglong", (Unsigned, 8)),
        ("__int128", "", (Signed, 16)),
        ("unsigned __int128", "", (Unsigned, 16)),
        ("__half", "__half", (Float, 2)),
        ("__nv_bfloat16", "__nv_bfloat16", (BFloat, 2)),
        ("float", "float", (Float, 4)),
        ("double", "double", (Float, 8)),
    ]
};

/// The scalar of a C++ type, and how many of them it holds. An address counts as a `u64`.
fn c_scalars(name: &str) -> Option<(Scalar, usize)> {
    if name.ends_with('*') {
        return Some(((Kind::Unsigned, 8), 1));
    }
    let unaligned = name.trim_end_matches("_16a").trim_end_matches("_32a");
    C_SCALARS.iter().find_map(|&(own, stem, scalar)| {
        let lanes = || unaligned.strip_prefix(stem).filter(|_| !stem.is_empty())?.parse().ok();
        let count = if name == own { Some(1) } else { lanes().filter(|it| (1..=4).contains(it)) };
        count.map(|count| (scalar, count))
    })
}

/// The scalar of a Rust type, or of an array's elements. `f16` and `bf16` may be any crate's.
fn rust_scalar(name: &str) -> Option<Scalar> {
    let element = name.trim_start_matches('[').split(';').next()?;
    let (letter, bits) = match element {
        "bool" => return Some((Kind::Bool, 1)),
        _ if element.ends_with("::f16") => return Some((Kind::Float, 2)),
        _ if element.ends_with("::bf16") => return Some((Kind::BFloat, 2)),
        _ => element.split_at_checked(1)?,
    };
    let bytes = if bits == "size" { size_of::<usize>() } else { bits.parse::<usize>().ok()? / 8 };
    let kinds = [("i", Kind::Signed), ("u", Kind::Unsigned), ("f", Kind::Float)];
    kinds.iter().find(|(own, _)| *own == letter).map(|&(_, kind)| (kind, bytes))
}

fn compare_scalars((rust, rust_bytes): Scalar, (c, c_bytes): Scalar) -> Verdict {
    use Kind::*;
    match (rust, c) {
        _ if rust_bytes != c_bytes => OTHER_TYPE,
        _ if rust == c => Verdict::Same,
        // `bool` is no `Pod`, so a buffer of them is one of `u8`.
        (Signed | Unsigned, Char) | (Unsigned, Bool) => Verdict::Same,
        // Either side may keep half-precision numbers as their bits.
        (Unsigned, Float | BFloat) | (Float | BFloat, Unsigned) if c_bytes == 2 => {
            Verdict::Unchecked
        }
        _ => OTHER_TYPE,
    }
}

/// A type with no outermost qualifiers or array bounds, and whether it was `const`.
fn unqualified(mut name: &str) -> (&str, bool) {
    let mut is_const = false;
    loop {
        let unbounded = name.rsplit_once('[').filter(|_| name.ends_with(']')).map(|(rest, _)| rest);
        let unconst = name.strip_suffix(" const");
        is_const |= unconst.is_some();
        match unbounded.or(unconst).or(name.strip_suffix(" volatile")) {
            Some(rest) => name = rest,
            None => return (name, is_const),
        }
    }
}

/// `c` is a type as `Demangled` spells it. `pointee_size` is the size of what it points to, if known.
pub(super) fn compare(rust: &Declared, c: &str, pointee_size: Option<usize>) -> Verdict {
    // A member type of a template may stand for anything, and no buffer holds a function.
    let is_member = |name: &str| name.contains(">::") && !name.ends_with(['>', '*']);
    if is_member(c) || c.ends_with(")*") {
        return Verdict::Unchecked;
    }
    let c = unqualified(c).0;
    let is_value = rust.passing == Passing::Value;
    let element = match c.strip_suffix(['*', '&']).map(unqualified) {
        None if is_value => c,
        None => return Verdict::Wrong("the kernel takes a value, and no pointer"),
        Some(_) if is_value => return Verdict::Wrong("the kernel takes a pointer"),
        Some((element, _)) if is_member(element) => return Verdict::Unchecked,
        Some((_, false)) if rust.passing == Passing::Const => {
            return Verdict::Wrong(
                "the kernel may write through it; declare it `*mut` here, or `const` there",
            );
        }
        Some(("void", _)) => return Verdict::Same,
        Some((element, _)) => element,
    };
    if element == "CUtensorMap_st" && rust.name.ends_with("::CUtensorMap_st") {
        return Verdict::Same;
    }
    let unchecked_if = |fits: bool| if fits { Verdict::Unchecked } else { OTHER_SIZE };
    match (rust_scalar(rust.name), c_scalars(element), pointee_size) {
        (_, Some(((_, bytes), count)), _) if is_value && rust.size != bytes * count => OTHER_SIZE,
        (Some(rust), Some((c, _)), _) => compare_scalars(rust, c),
        (None, Some(((_, bytes), _)), _) => unchecked_if(rust.size.is_multiple_of(bytes)),
        (Some((_, bytes)), None, Some(size)) => unchecked_if(size.is_multiple_of(bytes)),
        (None, None, Some(size)) => unchecked_if(size == rust.size),
        (_, None, None) => Verdict::Unchecked,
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
