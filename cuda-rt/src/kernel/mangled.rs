//! Reading a kernel's mangled name, which follows the Itanium C++ ABI on every platform.
//!
//! A kernel is a free function that returns `void`, so a small part of that grammar serves. Typed
//! kernels rely on each parameter's type, so what is not understood is reported as unknown.
//! `cpp_demangle` 0.6 gives only text, and prints the pack `T*...` of `int, float` as `int, float*`.

/// The most bytes of a symbol, and of any type in it. Substitutions let a short symbol stand for a
/// huge type.
const LENGTH_LIMIT: usize = 4096;
const DEPTH_LIMIT: usize = 64;

/// The C++ name behind a symbol.
#[derive(Debug, PartialEq)]
pub(super) struct Demangled {
    /// The `scale` of `math::scale<float>`.
    pub(super) identifier: String,
    /// Such as `math::scale<float>`. `None` if it holds what is not read here, such as a lambda.
    pub(super) name: Option<String>,
    /// The types, such as `float const*`. `None` likewise.
    pub(super) parameters: Option<Vec<String>>,
    /// The parameters of the function type that ends last in it, if there is one.
    pub(super) last_function: Option<Vec<String>>,
}

impl Demangled {
    /// `None` if the symbol is not mangled.
    pub(super) fn new(symbol: &str) -> Option<Self> {
        let rest = symbol.strip_prefix("_Z").filter(|it| it.len() <= LENGTH_LIMIT)?;
        let mut parser = Parser { rest, ..Parser::default() };
        let name = parser.name(0);
        let parameters = name.as_ref().and_then(|_| parser.parameters());
        let Parser { identifier, last_function, .. } = parser;
        Some(Self { identifier: identifier?.into(), name, parameters, last_function })
    }

    /// As much as is known of `math::scale<float>(float*, int)`.
    pub(super) fn signature(&self) -> String {
        let name = self.name.clone().unwrap_or_else(|| format!("{}<...>", self.identifier));
        let parameters = self.parameters.as_ref().map_or("...".into(), |it| it.join(", "));
        format!("{name}({parameters})")
    }
}

/// Each method takes the depth of nesting, which is 0 for the function's own name.
#[derive(Default)]
struct Parser<'a> {
    rest: &'a str,
    identifier: Option<&'a str>,
    is_template: bool,
    /// The function's own, which `T_`, `T0_` and so on stand for.
    template_arguments: Vec<String>,
    /// What `S_`, `S0_` and so on stand for: each prefix and compound type met so far.
    substitutions: Vec<String>,
    last_function: Option<Vec<String>>,
}

impl<'a> Parser<'a> {
    fn eat(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn take(&mut self, len: usize) -> Option<&'a str> {
        let taken;
        (taken, self.rest) = self.rest.split_at_checked(len)?;
        Some(taken)
    }

    /// The text before `end`, which is consumed too.
    fn until(&mut self, end: char) -> Option<&'a str> {
        let taken;
        (taken, self.rest) = self.rest.split_once(end)?;
        Some(taken)
    }

    /// `_` is 0, `0_` is 1, and so on.
    fn index(&mut self, radix: u32) -> Option<usize> {
        match self.until('_')? {
            "" => Some(0),
            digits => usize::from_str_radix(digits, radix).ok()?.checked_add(1),
        }
    }

    fn parameters(&mut self) -> Option<Vec<String>> {
        if self.is_template {
            let _return_type = self.r#type(1)?;
        }
        let mut types = Vec::new();
        while !self.rest.is_empty() && self.rest != "v" {
            types.push(self.r#type(1)?);
        }
        Some(types)
    }

    /// A name with its namespaces and template arguments.
    fn name(&mut self, depth: usize) -> Option<String> {
        let is_nested = self.eat("N");
        let mut name = String::new();
        loop {
            let mut is_new = true;
            if self.eat("St") {
                name = "std".into();
                continue;
            } else if self.eat("S") {
                let index = self.index(36)?;
                (name, is_new) = (self.substitutions.get(index)?.clone(), false);
            } else if self.eat("I") {
                self.is_template |= depth == 0;
                let arguments = self.arguments(depth + 1)?;
                name = format!("{name}<{}>", arguments.join(", "));
                if depth == 0 {
                    self.template_arguments = arguments;
                }
            } else {
                let separator = if name.is_empty() { "" } else { "::" };
                name = format!("{name}{separator}{}", self.identifier(depth)?);
            }
            let is_whole = if is_nested { self.eat("E") } else { !self.rest.starts_with('I') };
            if name.len() > LENGTH_LIMIT {
                return None;
            } else if is_new && !(is_whole && depth == 0) {
                self.substitutions.push(name.clone());
            }
            if is_whole {
                return Some(name);
            }
        }
    }

    fn identifier(&mut self, depth: usize) -> Option<&'a str> {
        let _is_static = self.eat("L");
        let digits = self.rest.find(|it: char| !it.is_ascii_digit())?;
        let len = self.take(digits)?.parse().ok()?;
        let identifier = self.take(len)?;
        if depth == 0 {
            self.identifier = Some(identifier);
        }
        Some(if identifier.starts_with("_GLOBAL__N") {
            "(anonymous namespace)"
        } else {
            identifier
        })
    }

    /// Template arguments, up to their closing `E`.
    fn arguments(&mut self, depth: usize) -> Option<Vec<String>> {
        let mut arguments = Vec::new();
        while !self.eat("E") {
            let argument = if depth > DEPTH_LIMIT {
                return None;
            } else if self.eat("J") {
                self.arguments(depth + 1)?.join(", ")
            } else if self.eat("XT") {
                self.template_parameter().filter(|_| self.eat("E"))?
            } else if self.eat("L") {
                let r#type = self.r#type(depth)?;
                match (&*r#type, &*self.until('E')?.replacen('n', "-", 1)) {
                    ("bool", value) => (value != "0").to_string(),
                    ("int", value) => value.into(),
                    (_, value) => format!("({type}){value}"),
                }
            } else {
                self.r#type(depth)?
            };
            arguments.push(Some(argument).filter(|it| it.len() <= LENGTH_LIMIT)?);
        }
        Some(arguments)
    }

    fn r#type(&mut self, depth: usize) -> Option<String> {
        if depth > DEPTH_LIMIT {
            return None;
        } else if let Some((_, name)) = BUILT_IN.iter().find(|(code, _)| self.eat(code)) {
            return Some((*name).into());
        }
        let compound = if let Some((_, suffix)) = SUFFIXES.iter().find(|(code, _)| self.eat(code)) {
            self.r#type(depth + 1)? + suffix
        } else if self.eat("T") {
            // The arguments of a template template parameter are not read.
            self.template_parameter().filter(|_| !self.rest.starts_with('I'))?
        } else if self.eat("A") {
            let parameter = if self.eat("T") { Some(self.template_parameter()?) } else { None };
            let len = self.until('_').map(|digits| parameter.unwrap_or_else(|| digits.into()))?;
            format!("{}[{len}]", self.r#type(depth + 1)?)
        } else if self.eat("F") {
            self.function(depth + 1)?
        } else {
            return self.name(depth);
        };
        self.substitutions.push(compound.clone());
        Some(compound)
    }

    /// What a template parameter stands for, after its `T`.
    fn template_parameter(&mut self) -> Option<String> {
        let index = self.index(10)?;
        self.template_arguments.get(index).cloned()
    }

    /// A function type, after its `F`.
    fn function(&mut self, depth: usize) -> Option<String> {
        let _is_extern_c = self.eat("Y");
        let returned = self.r#type(depth)?;
        let parameters = if self.eat("vE") { Vec::new() } else { self.arguments(depth)? };
        let text = format!("{returned}({})", parameters.join(", "));
        self.last_function = Some(parameters);
        Some(text).filter(|it| it.len() <= LENGTH_LIMIT)
    }
}

/// `r` is `__restrict__`, which is left out.
const SUFFIXES: [(&str, &str); 9] = [
    ("P", "*"),
    ("R", "&"),
    ("rVK", " const volatile"),
    ("rV", " volatile"),
    ("rK", " const"),
    ("r", ""),
    ("VK", " const volatile"),
    ("K", " const"),
    ("V", " volatile"),
];

const BUILT_IN: [(&str, &str); 17] = [
    ("v", "void"),
    ("b", "bool"),
    ("c", "char"),
    ("a", "signed char"),
    ("h", "unsigned char"),
    ("s", "short"),
    ("t", "unsigned short"),
    ("i", "int"),
    ("j", "unsigned int"),
    ("l", "long"),
    ("m", "unsigned long"),
    ("x", "long long"),
    ("y", "unsigned long long"),
    ("n", "__int128"),
    ("o", "unsigned __int128"),
    ("f", "float"),
    ("d", "double"),
];

#[cfg(test)]
mod tests {
    use super::*;

    fn signature(symbol: &str) -> Option<String> {
        Demangled::new(symbol).map(|it| it.signature())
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
            // A template template parameter, and a lambda.
            ("_Z1kI2TrfEvT_IT0_EPS2_S4_", "k<Tr, float>(...)"),
            ("_ZN1n1kIZ4mainEUlvE_EEvT_", "k<...>(...)"),
        ] {
            assert_eq!(signature(symbol).as_deref(), Some(expected));
        }
        assert_eq!(["add", "_Z", "_Z9a", "_Z1é"].map(signature), [None, None, None, None]);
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
            assert_eq!(signature(&format!("_Z1f{parameters}")).unwrap(), "f(...)");
        }
    }
}
