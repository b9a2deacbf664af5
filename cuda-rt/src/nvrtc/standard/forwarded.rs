//! The standard headers that forward to libcu++.
//!
//! Each name is brought into `std` by itself. A `using namespace` would bring libcu++'s `sqrt` and
//! its like too, and a program with `using namespace std` would find them ambiguous with NVRTC's.
//! So a name belongs here only if every libcu++ from CUDA 12.0 on that has the header has it.

use std::fmt::Write;

/// `<{header}>`, made of `<cuda/std/{header}>`.
pub(super) struct Forwarded {
    pub(super) header: &'static str,
    /// The standard headers that a program expects to come with it.
    includes: &'static [&'static str],
    /// Names, under the preprocessor condition on which they exist. `is_void/_v` stands for
    /// `is_void` and, from C++14, `is_void_v`.
    names: &'static [(&'static str, &'static str)],
}

impl Forwarded {
    pub(super) fn text(&self) -> String {
        let mut text = format!("#pragma once\n#include <cuda/std/{}>\n", self.header);
        text.extend(self.includes.iter().map(|header| format!("#include <{header}>\n")));
        for (condition, names) in self.names {
            let mut plain = String::new();
            let mut suffixed = String::new();
            for name in names.split_whitespace() {
                let (name, suffix) = name.split_once('/').unwrap_or((name, ""));
                _ = write!(plain, "using ::cuda::std::{name}; ");
                if !suffix.is_empty() {
                    _ = write!(suffixed, "using ::cuda::std::{name}{suffix}; ");
                }
            }
            _ = writeln!(text, "#if {condition}\nnamespace std {{ {plain}}}");
            _ = writeln!(text, "#if {CXX14}\nnamespace std {{ {suffixed}}}\n#endif\n#endif");
        }
        if self.header == "complex" {
            text += include_str!("complex.h");
        }
        text
    }
}

const ALWAYS: &str = "1";
const CXX14: &str = "__cplusplus >= 201402L";
const CXX17: &str = "__cplusplus >= 201703L";
const CXX20: &str = "__cplusplus >= 202002L";

const TRAITS: &str = "
    integral_constant true_type false_type conditional/_t enable_if/_t common_type/_t decay/_t
    underlying_type/_t make_signed/_t make_unsigned/_t
    add_const/_t add_volatile/_t add_cv/_t add_pointer/_t add_lvalue_reference/_t
    add_rvalue_reference/_t remove_const/_t remove_volatile/_t remove_cv/_t remove_pointer/_t
    remove_reference/_t remove_extent/_t remove_all_extents/_t
    is_same/_v is_base_of/_v is_convertible/_v alignment_of/_v rank/_v extent/_v
    is_void/_v is_integral/_v is_floating_point/_v is_arithmetic/_v is_signed/_v is_unsigned/_v
    is_array/_v is_enum/_v is_union/_v is_class/_v is_function/_v is_pointer/_v is_null_pointer/_v
    is_reference/_v is_lvalue_reference/_v is_rvalue_reference/_v is_member_pointer/_v
    is_fundamental/_v is_scalar/_v is_object/_v is_compound/_v is_const/_v is_volatile/_v
    is_trivial/_v is_trivially_copyable/_v is_standard_layout/_v is_pod/_v is_empty/_v
    is_polymorphic/_v is_abstract/_v is_constructible/_v is_default_constructible/_v
    is_copy_constructible/_v is_move_constructible/_v is_assignable/_v is_copy_assignable/_v
    is_move_assignable/_v is_destructible/_v is_trivially_constructible/_v
    is_trivially_default_constructible/_v is_trivially_copy_constructible/_v
    is_trivially_destructible/_v is_nothrow_constructible/_v is_nothrow_move_constructible/_v
    is_nothrow_move_assignable/_v aligned_storage/_t declval";

const fn forwarded(
    header: &'static str,
    includes: &'static [&'static str],
    names: &'static [(&'static str, &'static str)],
) -> Forwarded {
    Forwarded { header, includes, names }
}

#[rustfmt::skip]
pub(super) const FORWARDED: [Forwarded; 12] = [
    forwarded("type_traits", &[], &[
        (ALWAYS, TRAITS),
        (CXX17, "bool_constant void_t conjunction/_v disjunction/_v negation/_v invoke_result/_t
                 is_invocable/_v is_invocable_r/_v is_aggregate/_v"),
        (CXX20, "remove_cvref/_t type_identity/_t"),
    ]),
    forwarded("utility", &["type_traits"], &[
        (ALWAYS, "pair make_pair get swap"),
        ("!defined(__NV_BUILTIN_MOVE_FORWARD)", "move forward"),
        (CXX14, "exchange integer_sequence index_sequence make_integer_sequence
                 make_index_sequence index_sequence_for"),
    ]),
    // libcu++ declares `std::tuple_size` and `std::tuple_element` itself, for structured bindings.
    forwarded("tuple", &["utility"], &[
        (ALWAYS, "tuple make_tuple forward_as_tuple tie tuple_cat ignore get swap"),
        (CXX17, "apply make_from_tuple tuple_size_v tuple_element_t"),
    ]),
    forwarded("array", &["utility"], &[(ALWAYS, "array get swap begin end")]),
    forwarded("functional", &["utility"], &[
        (ALWAYS, "plus minus multiplies divides modulus negate equal_to not_equal_to less greater
                  less_equal greater_equal logical_and logical_or logical_not bit_and bit_or
                  bit_xor reference_wrapper ref cref"),
        (CXX17, "invoke"),
    ]),
    forwarded("iterator", &["utility"], &[
        (ALWAYS, "iterator_traits reverse_iterator input_iterator_tag output_iterator_tag
                  forward_iterator_tag bidirectional_iterator_tag random_access_iterator_tag
                  advance distance next prev begin end"),
        (CXX17, "size data empty"),
    ]),
    forwarded("complex", &["cmath"], &[(ALWAYS, "complex real imag arg norm conj polar proj")]),
    forwarded("atomic", &["cstdint"], &[
        (ALWAYS, "atomic atomic_ref atomic_flag atomic_thread_fence memory_order
                  memory_order_relaxed memory_order_acquire memory_order_release
                  memory_order_acq_rel memory_order_seq_cst"),
    ]),
    forwarded("bit", &[], &[
        (CXX20, "popcount countl_zero countl_one countr_zero countr_one rotl rotr"),
    ]),
    forwarded("ratio", &["cstdint"], &[
        (ALWAYS, "ratio ratio_add ratio_subtract ratio_multiply ratio_divide nano micro milli kilo
                  mega giga"),
    ]),
    forwarded("optional", &["utility"], &[(CXX17, "optional make_optional nullopt nullopt_t")]),
    forwarded("span", &[], &[(CXX20, "span dynamic_extent")]),
];
