//! The C++ name and parameter types behind a kernel's symbol.
//!
//! `cpp_demangle` turns the symbol into text, and this module takes that text apart. A typed kernel
//! is refused on the strength of each parameter's type, so a wrong type is worse than none. Where the
//! text may mislead, the parameters are therefore reported as unknown. See [`UNRELIABLE_CODES`].
//!
//! Limit: the depth of recursion and the size of the text are bounded, but `cpp_demangle` backtracks.
//! A malformed symbol whose templates nest a dozen deep can take it very long. So a symbol is
//! demangled only when it is needed, and [`identifier`] serves for searching.

use std::{fmt, thread};

use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};

/// The most bytes of a symbol that is demangled.
const SYMBOL_LIMIT: usize = 4096;
/// The most bytes of demangled text. Substitutions let a short symbol stand for gigabytes.
const TEXT_LIMIT: usize = 64 << 10;
/// How deeply `cpp_demangle` may recurse. A nested template takes up to six levels.
const RECURSION_LIMIT: u32 = 256;
/// In a debug build that recursion takes up to 12 MiB of stack.
const STACK_BYTES: usize = 32 << 20;

/// Codes of the Itanium ABI after which the text may not give the true types of the parameters.
const UNRELIABLE_CODES: [&str; 7] = [
    // A pack: `cpp_demangle` prints `T*...` of `int, float` as `int, float*`.
    "Dp", // `decltype` and `typename T::member`, which may stand for any type.
    "Dt", "DT", "NT",
    // `T::value`, a lambda, and a name inside a function. Compilers number the substitutions that
    // follow these in different ways.
    "sr", "Ul", "Z",
];

/// The C++ name behind a symbol.
#[derive(Debug, PartialEq)]
pub(super) struct Demangled {
    /// The `scale` of `math::scale<float>`.
    pub(super) identifier: String,
    /// Such as `math::scale<float>`. `None` if the symbol is malformed or beyond the limits.
    pub(super) name: Option<String>,
    /// The types, such as `float const*`, as [`postfix`] spells them. `None` if they are not known.
    pub(super) parameters: Option<Vec<String>>,
    /// The parameters of the last function type among the template arguments, if there is one.
    pub(super) last_function: Option<Vec<String>>,
}

impl Demangled {
    /// `None` if the symbol is not mangled.
    pub(super) fn new(symbol: &str) -> Option<Self> {
        let identifier = identifier(symbol)?.into();
        let mut demangled = Self { identifier, name: None, parameters: None, last_function: None };
        // On a thread of its own, `cpp_demangle` can neither overflow the caller's stack nor panic
        // there. After any failure, what has not been read stays unknown.
        thread::scope(|scope| {
            let builder = thread::Builder::new().stack_size(STACK_BYTES);
            if let Ok(reader) = builder.spawn_scoped(scope, || demangled.read(symbol)) {
                let _ = reader.join();
            }
        });
        Some(demangled)
    }

    /// Fills in what `cpp_demangle` can tell of the symbol.
    fn read(&mut self, symbol: &str) {
        let Some((parsed, unparsed)) = parse(symbol) else { return };
        let name_only = DemangleOptions::new().no_params().no_return_type();
        self.name = print(&parsed, name_only).map(|printed| printed.text);
        if unparsed.is_empty()
            && let Some(whole) = print(&parsed, DemangleOptions::new())
            && is_reliable(symbol, &whole.pieces)
        {
            self.parameters = last_parameter_list(&whole.text);
            self.last_function = self.name.as_deref().and_then(last_function_argument);
        }
    }

    /// As much as is known of `math::scale<float>(float*, int)`.
    pub(super) fn signature(&self) -> String {
        let name = self.name.clone().unwrap_or_else(|| format!("{}<...>", self.identifier));
        let parameters = self.parameters.as_ref().map_or("...".into(), |types| types.join(", "));
        format!("{name}({parameters})")
    }
}

/// The `scale` of the symbol for `math::scale<float>`. It comes before any type, so it can be read
/// even where the rest cannot. `None` if the symbol is not mangled.
pub(super) fn identifier(symbol: &str) -> Option<&str> {
    let mut rest = symbol.strip_prefix("_Z")?;
    let is_nested = rest.starts_with('N');
    let mut last = None;
    loop {
        // These codes mean "nested", "static" and `std::`.
        rest = rest.trim_start_matches(['N', 'L']).trim_start_matches("St");
        let after_digits = rest.trim_start_matches(|letter: char| letter.is_ascii_digit());
        let Ok(len) = rest[..rest.len() - after_digits.len()].parse() else { return last };
        let (name, after_name) = after_digits.split_at_checked(len)?;
        if !is_nested {
            return Some(name);
        }
        last = Some(name);
        rest = after_name;
    }
}

/// Also returns the end of the symbol that was not understood.
fn parse(symbol: &str) -> Option<(Symbol<&[u8]>, &[u8])> {
    if symbol.len() > SYMBOL_LIMIT {
        return None;
    }
    let options = ParseOptions::default().recursion_limit(RECURSION_LIMIT);
    Symbol::with_tail_and_options(symbol, &options).ok()
}

/// What `cpp_demangle` has written, up to [`TEXT_LIMIT`].
#[derive(Default)]
struct Printed {
    text: String,
    /// The pieces of `text` that may be identifiers.
    pieces: Vec<String>,
}

impl fmt::Write for Printed {
    fn write_str(&mut self, piece: &str) -> fmt::Result {
        if self.text.len() + piece.len() > TEXT_LIMIT {
            return Err(fmt::Error);
        }
        // `__restrict__` makes no difference to a caller.
        if piece == "restrict" && self.text.ends_with(' ') {
            self.text.pop();
            return Ok(());
        }
        self.text += piece;
        if !piece.contains([' ', ':', '<', '>', '*']) && !self.pieces.iter().any(|old| old == piece)
        {
            self.pieces.push(piece.into());
        }
        Ok(())
    }
}

fn print(symbol: &Symbol<&[u8]>, options: DemangleOptions) -> Option<Printed> {
    let mut printed = Printed::default();
    symbol.structured_demangle(&mut printed, &options.recursion_limit(RECURSION_LIMIT)).ok()?;
    printed.text = printed.text.replace(" >", ">");
    Some(printed)
}

/// Whether the symbol has none of the [`UNRELIABLE_CODES`], outside its identifiers.
fn is_reliable(symbol: &str, identifiers: &[String]) -> bool {
    let mut codes = symbol.trim_start_matches("_Z").to_owned();
    for identifier in identifiers {
        codes = codes.replace(&format!("{}{identifier}", identifier.len()), " ");
    }
    // An anonymous namespace is not printed by its identifier, which holds the name of its file.
    for (start, _) in symbol.match_indices("_GLOBAL__N") {
        let two_digits = symbol.get(start.saturating_sub(2)..start).unwrap_or_default();
        let len = two_digits.parse::<usize>().unwrap_or(0);
        if let Some(identifier) = symbol.get(start..start + len) {
            codes = codes.replace(&format!("{len}{identifier}"), " ");
        }
    }
    // This `Z` is a digit in the number of a substitution.
    codes = codes.replace("Z_", " ");
    !UNRELIABLE_CODES.iter().any(|code| codes.contains(code))
}

/// The bytes of `text` that are inside no brackets, with their offsets. The outermost brackets
/// themselves are among them.
fn outside_brackets(text: &str) -> impl Iterator<Item = (usize, u8)> {
    let mut depth = 0;
    text.bytes().enumerate().filter(move |(_, byte)| {
        depth -= i32::from(b")>]".contains(byte));
        let is_outside = depth == 0;
        depth += i32::from(b"(<[".contains(byte));
        is_outside
    })
}

/// The items of the list with which `text` ends, such as `a` and `b<c, d>` of `f(a, b<c, d>)`.
fn last_list(text: &str, open: u8, close: char) -> Option<Vec<&str>> {
    let (start, _) = outside_brackets(text).filter(|&(_, byte)| byte == open).last()?;
    let list = text[start + 1..].strip_suffix(close)?;
    let mut items = Vec::new();
    let mut item_start = 0;
    for (comma, _) in outside_brackets(list).filter(|&(_, byte)| byte == b',') {
        items.push(list[item_start..comma].trim());
        item_start = comma + 1;
    }
    if !list.is_empty() {
        items.push(list[item_start..].trim());
    }
    Some(items)
}

/// The parameter types of a function or a function type.
fn last_parameter_list(function: &str) -> Option<Vec<String>> {
    // An operator such as `<` would be taken for a bracket.
    if function.matches('<').count() != function.matches('>').count() {
        return None;
    }
    Some(last_list(function, b'(', ')')?.into_iter().map(postfix).collect())
}

fn last_function_argument(name: &str) -> Option<Vec<String>> {
    last_list(name, b'<', '>')?.into_iter().rev().find_map(last_parameter_list)
}

/// Spells a type so that it reads from the right: `int (*) [4]` becomes `int[4]*`.
fn postfix(name: &str) -> String {
    let mut name = name.to_owned();
    while let Some((open, close)) = declarator(&name) {
        let [before, inside, after] = [&name[..open], &name[open + 1..close], &name[close + 1..]];
        name = [before.trim_end(), after.trim_start(), inside].concat();
    }
    name
}

/// The offsets of the parentheses in `int (*) [4]`.
fn declarator(name: &str) -> Option<(usize, usize)> {
    let mut outside = outside_brackets(name);
    let (open, _) =
        outside.find(|&(at, byte)| byte == b'(' && name[at + 1..].starts_with(['*', '&']))?;
    let (close, _) = outside.next()?;
    Some((open, close))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn signature(symbol: &str) -> Option<String> {
        Demangled::new(symbol).map(|demangled| demangled.signature())
    }

    #[test]
    fn signatures_read_as_in_the_source() {
        for (symbol, expected) in [
            ("_Z3addv", "add()"),
            (
                "_ZL3addPfPKfS1_S_m",
                "add(float*, float const*, float const*, float*, unsigned long)",
            ),
            (
                "_Z5scaleIfLi4ELb1ELjn2EEvPT_S0_",
                "scale<float, 4, true, (unsigned int)-2>(float*, float)",
            ),
            ("_ZN4math3dotENS_3VecIdEEPS1_", "math::dot(math::Vec<double>, math::Vec<double>*)"),
            ("_ZN12_GLOBAL__N_11kEP6__half", "(anonymous namespace)::k(__half*)"),
            ("_Z1kIJifEEvSt5arrayIiLi2EE", "k<int, float>(std::array<int, 2>)"),
            ("_Z1kPFviEPrKPfPA4_iS1_", "k(void(int)*, float* const*, int[4]*, float*)"),
            ("_Z1kIfLi4EEvP3VecIT_XT0_EEPAT0__f", "k<float, 4>(Vec<float, 4>*, float[4]*)"),
            ("_Z1kI2TrfEvT_IT0_EPS2_S4_", "k<Tr, float>(Tr<float>, float*, float*)"),
            ("_Z1kPA3_A2_KfPPFviE", "k(float const[3][2]*, void(int)**)"),
            // Identifiers that look like unreliable codes.
            ("_Z3usrP3Dp41Z", "usr(Dp4*, Z)"),
            ("_ZN20_GLOBAL__N__6_usr_cu1kEPf", "(anonymous namespace)::k(float*)"),
            // A pack, a member type, a lambda, and an expression that is not understood.
            ("_Z1kIJifEEvDpPT_", "k<int, float>(...)"),
            ("_Z1kI3CfgEvNT_1pE", "k<Cfg>(...)"),
            ("_ZN1n1kIZ4mainEUlvE_EEvT_", "n::k<main::{lambda()#1}>(...)"),
            ("_Z1kIiENSt9enable_ifIXsrSt11is_integralIT_E5valueEvE4typeEPS2_", "k<int>(...)"),
        ] {
            assert_eq!(signature(symbol).as_deref(), Some(expected));
        }
        assert_eq!(["add", "_Z", "_Z9a", "_Z1é"].map(signature), [None, None, None, None]);
    }

    #[test]
    fn a_function_type_among_the_template_arguments_gives_its_parameters() {
        let probe = Demangled::new("_Z5probeIFYvPA4_Kf3VecIiLi2EEE1sIJLi16ELi0EEEEvv").unwrap();
        assert_eq!(probe.last_function.unwrap(), ["float const[4]*", "Vec<int, 2>"]);
        assert!(probe.name.unwrap().ends_with(", s<16, 0>>"));
    }

    #[test]
    fn deeply_nested_templates_are_read() {
        let symbol = format!("_Z1f1aI{}i{}", "S_I".repeat(24), "E".repeat(25));
        let expected = format!("f({}int{})", "a<".repeat(25), ">".repeat(25));
        assert_eq!(signature(&symbol).unwrap(), expected);
    }

    #[test]
    fn a_damaged_symbol_keeps_its_identifier() {
        let mut random = fastrand::Rng::with_seed(1);
        let codes = b"0123_ACDEFIJKLMNPRSTUXZcfilpstv(<";
        for _ in 0..500 {
            let mut rest = *b"IfLi4EEvP3VecIT_XT0_EEPAT0__fPFviEN1n1AES3_";
            for _ in 0..3 {
                rest[random.usize(..rest.len())] = codes[random.usize(..codes.len())];
            }
            let symbol = format!("_Z1k{}", str::from_utf8(&rest).unwrap());
            assert_eq!(Demangled::new(&symbol).unwrap().identifier, "k", "{symbol}");
        }
    }

    #[test]
    fn a_symbol_that_stands_for_gigabytes_or_nests_without_end_is_given_up() {
        // Each parameter is a pair of the one before.
        let digit = |n| char::from_digit(n, 36).unwrap().to_ascii_uppercase();
        let doubling = String::from_iter((0..35).map(|n| format!("S_IS{0}_S{0}_E", digit(n))));
        let first = signature(&format!("_Z1f1PIiiE{}", &doubling[..10])).unwrap();
        assert_eq!(first, "f(P<int, int>, P<P<int, int>, P<int, int>>)");
        for parameters in [format!("1PIiiE{doubling}"), "P".repeat(4000) + "i", "1aI".repeat(1000)]
        {
            assert_eq!(Demangled::new(&format!("_Z1f{parameters}")).unwrap().parameters, None);
        }
    }
}
