//! Our standard headers against nvcc's, name by name.
//!
//! Both compilers turn one source into PTX. It has a variable for each expression's value, and
//! another whose symbol spells out the expression's type.

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::time::Duration;

use cuda_rt::nvrtc::Program;
use cuda_tests::{Case, Outcome, cases, with_each_nvrtc};

use super::{nvcc, nvcc_path, ptx};

pub fn cases() -> Vec<Case> {
    let cases = cases![
        our_own_names_have_nvccs_types_and_values,
        the_names_that_libcudacxx_has_too_keep_nvccs_types_and_values,
    ];
    let prepare = |case: Case| case.needs_file(nvcc_path()).limit(Duration::from_secs(120));
    with_each_nvrtc(cases.into_iter().map(prepare).collect())
}

const OWN_HEADERS: &str = "algorithm cassert cfloat cinttypes climits cmath cstdarg cstddef cstdint \
    cstdio cstdlib cstring ctime limits math.h stddef.h stdlib.h sys/types.h";
const FORWARDED_HEADERS: &str = "array atomic bit complex functional iterator optional ratio span \
    tuple type_traits utility";

/// Macros that must be there. Every other macro that our headers define is compared too.
const USUAL_MACROS: &str = "CHAR_BIT INT_MAX LONG_MIN ULLONG_MAX SIZE_MAX SSIZE_MAX FLT_MAX DBL_MIN \
    INFINITY NAN HUGE_VAL M_PI M_SQRT2 M_PIf FP_NAN FP_NORMAL MAXFLOAT RAND_MAX \
    EOF EXIT_FAILURE INT_FAST16_MAX UINT_FAST32_MAX PRIu32 PRIo32 PRId64 PRIdMAX PRIuFAST16";

const INTEGER_TYPES: &str = "int8_t int16_t int32_t int64_t int_least8_t int_least16_t int_least32_t \
    int_least64_t int_fast8_t int_fast16_t int_fast32_t int_fast64_t intptr_t intmax_t";
const TYPES: &str = "size_t ptrdiff_t float_t double_t clock_t";

const LIMITS_MEMBERS: &str = "is_specialized is_signed is_integer is_exact is_bounded is_modulo \
    is_iec559 has_infinity has_quiet_NaN has_signaling_NaN has_denorm has_denorm_loss round_style \
    tinyness_before radix digits digits10 max_digits10 min_exponent max_exponent min_exponent10 \
    max_exponent10 min() max() lowest() epsilon() round_error() denorm_min() infinity() quiet_NaN()";
#[rustfmt::skip]
const NUMBERS: [&str; 20] = [
    "bool", "char", "signed char", "unsigned char", "wchar_t", "char8_t", "char16_t", "char32_t",
    "short", "unsigned short", "int", "unsigned", "long", "unsigned long", "long long",
    "unsigned long long", "__int128", "unsigned __int128", "float", "double",
];

const UNARY: &str = "acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 fabs \
    floor ilogb lgamma llrint llround log log10 log1p log2 logb lrint lround nearbyint rint round sin \
    sinh sqrt tan tanh tgamma trunc abs isfinite isinf isnan signbit";
const BINARY: &str = "atan2 copysign fdim fmax fmin fmod hypot nextafter pow remainder";
const COMPARISONS: &str = "isgreater isgreaterequal isless islessequal islessgreater isunordered";

const TRAITS: &str = "is_void is_integral is_floating_point is_arithmetic is_signed is_unsigned \
    is_array is_enum is_class is_pointer is_reference is_fundamental is_scalar is_compound \
    is_const is_trivially_copyable is_standard_layout is_empty is_default_constructible alignment_of";
const COMPLEX_FUNCTIONS: &str = "real imag abs arg norm conj proj exp log log10 sqrt sin cos tan asin \
    acos atan sinh cosh tanh asinh acosh atanh";

/// One thing to compare.
enum Fact {
    /// A constant expression's type and value.
    Value(String),
    Type(String),
    /// A macro that is a string literal.
    Text(String),
}

fn type_of(expression: impl AsRef<str>) -> Fact {
    Fact::Type(format!("decltype({})", expression.as_ref()))
}

fn words(list: &str) -> impl Iterator<Item = &str> {
    list.split_whitespace()
}

/// The public macros that the `.h` files of our headers define.
fn supplied_macros() -> Result<Vec<String>, Box<dyn Error>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../cuda-rt/src/nvrtc/standard");
    let mut names = Vec::new();
    for file in fs::read_dir(folder)? {
        let text = fs::read_to_string(file?.path())?;
        let defined = text.lines().filter_map(|line| words(line.strip_prefix("#define ")?).next());
        let is_constant = |name: &&str| name.starts_with(char::is_uppercase);
        let public = defined.filter(is_constant).filter(|name| !name.starts_with("CUDA_RT_"));
        names.extend(public.map(|name| name.replace("(value)", "(1)")));
    }
    assert!(names.len() > 150, "{names:?}");
    Ok(names)
}

fn macro_facts() -> Result<Vec<Fact>, Box<dyn Error>> {
    let names = supplied_macros()?.into_iter().chain(words(USUAL_MACROS).map(String::from));
    let fact =
        |name: String| if name.starts_with("PRI") { Fact::Text(name) } else { Fact::Value(name) };
    Ok(names.map(fact).collect())
}

fn type_facts() -> Vec<Fact> {
    let unsigned = words(INTEGER_TYPES).map(|name| format!("u{name}"));
    let names = words(INTEGER_TYPES).chain(words(TYPES)).map(String::from).chain(unsigned);
    let mut facts = Vec::new();
    for name in names {
        facts.push(Fact::Type(format!("std::{name}")));
        facts.push(Fact::Type(name));
    }
    facts.extend(words("ssize_t off_t ushort uint ulong").map(|name| Fact::Type(name.into())));
    facts
}

fn limits_facts() -> Vec<Fact> {
    let mut facts = Vec::new();
    for number in NUMBERS.into_iter().chain(["const int", "Plain"]) {
        let fact = |member| Fact::Value(format!("std::numeric_limits<{number}>::{member}"));
        facts.extend(words(LIMITS_MEMBERS).map(fact));
    }
    facts
}

/// Whether NVRTC has this overload built in with another type than nvcc's, as the manual says. No
/// header can replace it.
fn is_nvrtcs_own(call: &str) -> bool {
    let (name, arguments) = call.split_once('(').unwrap();
    let is_test = ["isfinite", "isinf", "isnan", "signbit"].contains(&name);
    call == "pow(1.f,1)" || is_test && arguments.contains('.')
}

fn function_facts() -> Vec<Fact> {
    let mut calls = Vec::new();
    for name in words(UNARY) {
        calls.extend(words("1.f 1. 1 1L").map(|x| format!("{name}({x})")));
    }
    for name in words(BINARY).chain(words(COMPARISONS)) {
        let pairs = words("1.f,1.f 1.,1. 1.f,1. 1.,1.f 1.f,1 1,1.f 1.,1 1,1 1.f,1u 1.f,1L");
        calls.extend(pairs.map(|pair| format!("{name}({pair})")));
    }
    let others = "fma(1.f,1.f,1.f) fma(1.f,1.f,1) fma(1.f,1.,1.f) ldexp(1.f,1) ldexp(1,1) scalbn(1.f,1) \
        scalbln(1.f,1L) frexp(1.f,(int*)0) frexp(1,(int*)0) modf(1.f,(float*)0) modf(1.,(double*)0) \
        remquo(1.f,1.f,(int*)0) nan(\"\") fpclassify(1.f) isnormal(1.) abs(1LL) \
        abs(short(1)) labs(1) llabs(1) malloc(1) memcpy(0,0,0) memset(0,0,0) printf(\"\") clock()";
    calls.extend(words(others).map(String::from));
    let mut facts = Vec::new();
    for call in calls {
        facts.push(type_of(format!("std::{call}")));
        if !is_nvrtcs_own(&call) {
            facts.push(type_of(call));
        }
    }
    facts.extend(words("std::numeric_limits<float>::signaling_NaN()").map(type_of));
    let constants = "std::min(2,1) std::max(1.f,2.f) std::clamp(9,1,4) std::min({3,1,2}) \
        std::max({1.,3.}) offsetof(Plain,second) alignof(std::max_align_t) \
        std::to_integer<int>(std::byte(6)&std::byte(3)) \
        std::to_integer<int>(~std::byte(1)>>1|std::byte(128)) std::to_integer<int>(std::byte(5)<<1^std::byte(3))";
    facts.extend(words(constants).map(|constant| Fact::Value(constant.into())));
    facts
}

fn forwarded_facts() -> Vec<Fact> {
    let mut facts = Vec::new();
    for name in words(TRAITS) {
        let types = ["int", "unsigned", "char", "float", "__half", "Plain", "int *const"];
        facts.extend(types.map(|subject| Fact::Value(format!("std::{name}_v<{subject}>"))));
    }
    facts.push(Fact::Type("cuda::std::int_fast16_t".into()));
    for name in words(COMPLEX_FUNCTIONS) {
        for call in [format!("std::{name}"), name.into()] {
            facts.push(Fact::Value(format!("sizeof({call}(std::complex<float>()))")));
        }
    }
    let types = "std::make_unsigned_t<long> std::make_signed_t<char> std::common_type_t<int,float> \
        std::decay_t<int[2]> std::remove_cvref_t<int&> std::conditional_t<false,int,char> \
        std::tuple_element_t<1,std::tuple<int,char>> std::array<int,2>::size_type \
        std::iterator_traits<int*>::difference_type std::invoke_result_t<std::plus<>,int,float>";
    facts.extend(words(types).map(|name| Fact::Type(name.into())));
    let constants = "sizeof(std::pow(std::complex<float>(),2.f)) sizeof(std::pow(2.,std::complex<double>())) \
        sizeof(std::complex<double>) sizeof(std::array<short,3>) sizeof(std::pair<char,int>) \
        sizeof(std::optional<int>) sizeof(std::atomic<int>) sizeof(std::span<int>) \
        std::popcount(7u) std::rotl(1u,33) std::countl_zero(1ull) std::ratio<6,4>::num std::milli::den \
        std::dynamic_extent std::get<1>(std::make_tuple(1,2.f)) std::greater<int>()(2,1) \
        std::index_sequence<1,2>::size()";
    facts.extend(words(constants).map(|constant| Fact::Value(constant.into())));
    facts
}

fn source(headers: &[&str], facts: &[Fact]) -> Result<String, std::fmt::Error> {
    let mut source = String::new();
    for header in headers.iter().flat_map(|list| words(list)) {
        writeln!(source, "#include <{header}>")?;
    }
    source += "struct Plain { int first; short second; };
        struct Text { char letters[8]; };
        template <int, class> __device__ char type;\n";
    for (index, fact) in facts.iter().enumerate() {
        let type_name = match fact {
            Fact::Type(name) => name.clone(),
            Fact::Value(value) => {
                write!(source, "__device__ auto value_{index}_ = {value}; ")?;
                format!("decltype(value_{index}_)")
            }
            Fact::Text(text) => {
                write!(source, "__device__ Text value_{index}_ = {{{text}}}; ")?;
                "Text".into()
            }
        };
        writeln!(source, "template __device__ char type<{index}, {type_name}>;")?;
    }
    Ok(source)
}

/// For each fact's index, its mangled type and its variable's initial value, if not zero.
fn findings(ptx: &str) -> BTreeMap<usize, (String, String)> {
    let mut findings = BTreeMap::<usize, (String, String)>::new();
    for line in ptx.lines() {
        if let Some((_, symbol)) = line.split_once(" _Z4typeILi") {
            let (index, mangled) = symbol.split_once('E').unwrap();
            let mangled = mangled.strip_suffix("E;").unwrap();
            findings.entry(index.parse().unwrap()).or_default().0 = mangled.into();
        } else if let Some((_, variable)) = line.split_once(" value_") {
            let (index, rest) = variable.split_once('_').unwrap();
            let value = rest.split_once("= ").map_or("", |(_, value)| value);
            findings.entry(index.parse().unwrap()).or_default().1 = value.into();
        }
    }
    findings
}

/// Whether the fact is about `int64_t`, or a type that follows it. Those are `long long` here, as
/// the manual says, and `long` under nvcc.
fn follows_int64(name: &str) -> bool {
    let name = name.to_lowercase();
    let marks = ["64", "intptr", "intmax", "std::ratio", "std::milli"];
    let is_format = name.starts_with("pri") && (name.ends_with("ptr") || name.ends_with("max"));
    is_format || marks.iter().any(|mark| name.contains(mark))
}

fn compare(headers: &[&str], facts: &[Fact]) -> Outcome {
    let source = source(headers, facts)?;
    let theirs =
        nvcc(&source, &["-ptx", "-arch=sm_80", "-std=c++20", "-w", "--expt-relaxed-constexpr"])?;
    let theirs = findings(str::from_utf8(&theirs)?);
    let ours =
        findings(&ptx(&Program::new(&source).option("-std=c++20").option("-device-int128"))?);
    assert_eq!([ours.len(), theirs.len()], [facts.len(); 2]);

    let mut differences = Vec::new();
    for (index, Fact::Value(name) | Fact::Type(name) | Fact::Text(name)) in facts.iter().enumerate()
    {
        let (mut expected_type, mut expected_value) = theirs[&index].clone();
        if follows_int64(name) {
            // These are the mangled `long` and `unsigned long`, and the `l` of a format.
            expected_type = expected_type.replace('l', "x").replace('m', "y");
            expected_value = expected_value.replace("{108, ", "{108, 108, ");
        }
        let expected = (expected_type, expected_value);
        if ours[&index] != expected {
            differences.push(format!("{name} is {:?}, and not {expected:?}", ours[&index]));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    Ok(())
}

fn own_facts() -> Result<Vec<Fact>, Box<dyn Error>> {
    Ok([macro_facts()?, type_facts(), limits_facts(), function_facts()]
        .into_iter()
        .flatten()
        .collect())
}

fn our_own_names_have_nvccs_types_and_values() -> Outcome {
    compare(&[OWN_HEADERS], &own_facts()?)
}

fn the_names_that_libcudacxx_has_too_keep_nvccs_types_and_values() -> Outcome {
    let mut facts = own_facts()?;
    facts.extend(forwarded_facts());
    compare(
        &[OWN_HEADERS, FORWARDED_HEADERS, "cuda_fp16.h cuda/std/cmath cuda/std/cstdint"],
        &facts,
    )
}
