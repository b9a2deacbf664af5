//! The header names that `#include MACRO` may stand for.
//!
//! We evaluate no `#if`, so we do not know which definition of a macro is in force. We therefore
//! try each definition that any file has, and leave the macro unexpanded as well, in every order.
//! That gives more names than the compiler opens, and never fewer. Where the search would be too
//! large, or needs a macro that only the compiler knows, the answer is "unknown".

use std::collections::{BTreeSet, HashMap, HashSet};

use super::scan::HeaderName;

/// The most bytes of a directive that are read, comments included.
const DIRECTIVE_LIMIT: usize = 8 << 10;
/// The most tokens of a directive, at any step of its expansion.
const TOKEN_LIMIT: usize = 128;
/// The most partial expansions of one directive.
const STEP_LIMIT: usize = 2048;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Token {
    text: String,
    /// Whether white space or a comment comes before the token.
    is_spaced: bool,
}

#[derive(PartialEq, Eq, Hash)]
struct Definition {
    /// `None` for an object-like macro.
    parameters: Option<Vec<String>>,
    /// Whether the last parameter takes all the remaining arguments.
    is_variadic: bool,
    body: Vec<Token>,
}

/// Every definition of every macro that has been read.
#[derive(Default)]
pub(super) struct Macros {
    definitions: HashMap<String, HashSet<Definition>>,
    /// The macros that have a definition which is too long to read, or has a digraph.
    unreadable: HashSet<String>,
}

impl Macros {
    /// Adds the definitions in `text`, whose lines are spliced. Those in comments count too.
    pub(super) fn read(&mut self, text: &str) {
        for (at, word) in text.match_indices("define") {
            let before = text[..at].trim_end_matches([' ', '\t', '\x0b', '\x0c']);
            if ["#", "%:", "*/"].iter().any(|sign| before.ends_with(sign)) {
                self.define(&text[at + word.len()..]);
            }
        }
    }

    /// Adds one definition. `directive` starts after the word `define`.
    pub(super) fn define(&mut self, directive: &str) {
        let (tokens, is_whole) = tokenize(directive);
        let Some((name, rest)) = tokens.split_first() else { return };
        if !is_whole {
            self.unreadable.insert(name.text.clone());
        } else if let Some(definition) = Definition::parse(rest) {
            self.definitions.entry(name.text.clone()).or_default().insert(definition);
        }
    }

    /// Every header that `operand`, which follows `#include`, may name. `None` if that is unknown.
    pub(super) fn header_names(&self, operand: &[Token]) -> Option<BTreeSet<HeaderName>> {
        let mut names = BTreeSet::new();
        let mut seen = HashSet::from([operand.to_vec()]);
        let mut pending = vec![operand.to_vec()];
        while let Some(tokens) = pending.pop() {
            names.extend(header_names_in(&tokens));
            for (at, token) in tokens.iter().enumerate() {
                if self.is_unknown(&token.text) {
                    return None;
                }
                for definition in self.definitions.get(&token.text).into_iter().flatten() {
                    let Some(expanded) = definition.expand_at(&tokens, at) else { continue };
                    if seen.len() >= STEP_LIMIT || is_too_long(&expanded) {
                        return None;
                    }
                    if seen.insert(expanded.clone()) {
                        pending.push(expanded);
                    }
                }
            }
        }
        Some(names)
    }

    /// Whether `word` may be a macro whose definition we lack, as we do `__CUDA_ARCH__`'s.
    fn is_unknown(&self, word: &str) -> bool {
        let may_be_built_in = (word.len() > 1 && word.starts_with('_')) || word.starts_with("CUDA");
        self.unreadable.contains(word) || (may_be_built_in && !self.definitions.contains_key(word))
    }
}

impl Definition {
    /// `tokens` follow the macro's name. `None` if the parameter list never closes.
    fn parse(tokens: &[Token]) -> Option<Self> {
        let is_function_like =
            tokens.first().is_some_and(|token| token.text == "(" && !token.is_spaced);
        if !is_function_like {
            return Some(Self { parameters: None, is_variadic: false, body: tokens.into() });
        }
        let close = tokens.iter().position(|token| token.text == ")")?;
        let list = &tokens[1..close];
        let name_of = |parameter: &[Token]| match parameter.first() {
            Some(token) if token.text != "." => token.text.clone(),
            _ => "__VA_ARGS__".into(),
        };
        Some(Self {
            parameters: Some(list.split(|token| token.text == ",").map(name_of).collect()),
            is_variadic: list.last().is_some_and(|token| token.text == "."),
            body: tokens[close + 1..].into(),
        })
    }

    /// `tokens` with the macro at index `at` replaced. `None` if the macro lacks its arguments.
    fn expand_at(&self, tokens: &[Token], at: usize) -> Option<Vec<Token>> {
        let after_name = &tokens[at + 1..];
        let (arguments, rest) = match &self.parameters {
            Some(parameters) => {
                let most = if self.is_variadic { parameters.len() } else { usize::MAX };
                split_arguments(after_name, most)?
            }
            None => (Vec::new(), after_name),
        };
        let mut replacement = self.substitute(&arguments);
        if let Some(first) = replacement.first_mut() {
            first.is_spaced = tokens[at].is_spaced;
        }
        Some([&tokens[..at], &replacement, rest].concat())
    }

    /// The body with its parameters replaced, and the operators `#` and `##` applied.
    fn substitute(&self, arguments: &[&[Token]]) -> Vec<Token> {
        let argument_for = |token: &Token| {
            let index = self.parameters.as_ref()?.iter().position(|name| *name == token.text)?;
            Some(arguments.get(index).copied().unwrap_or_default())
        };
        let mut result: Vec<Token> = Vec::new();
        let mut is_pasting = false;
        let mut body = self.body.iter().peekable();
        while let Some(token) = body.next() {
            if token.text == "##" {
                is_pasting = true;
                continue;
            }
            let stringized = body.peek().and_then(|next| argument_for(next));
            let mut piece = match (stringized, argument_for(token)) {
                (Some(argument), _) if token.text == "#" => {
                    body.next();
                    vec![Token { text: format!("\"{}\"", spell(argument)), is_spaced: false }]
                }
                (_, Some(argument)) => argument.to_vec(),
                _ => vec![token.clone()],
            };
            // An empty token stands for an empty argument, so that `##` has something to join.
            if piece.is_empty() {
                piece.push(Token { text: String::new(), is_spaced: false });
            }
            piece[0].is_spaced = token.is_spaced;
            if is_pasting && let Some(last) = result.last_mut() {
                last.text += &piece.remove(0).text;
            }
            is_pasting = false;
            result.extend(piece);
        }
        result.retain(|token| !token.text.is_empty());
        result
    }
}

/// Splits `(a, b) rest` into at most `most` arguments, and the rest.
fn split_arguments(tokens: &[Token], most: usize) -> Option<(Vec<&[Token]>, &[Token])> {
    if tokens.first()?.text != "(" {
        return None;
    }
    let mut arguments = Vec::new();
    let mut start = 1;
    let mut depth = 0;
    for (at, token) in tokens.iter().enumerate() {
        match &*token.text {
            "(" => depth += 1,
            ")" if depth > 1 => depth -= 1,
            ")" => {
                arguments.push(&tokens[start..at]);
                return Some((arguments, &tokens[at + 1..]));
            }
            "," if depth == 1 && arguments.len() + 1 < most => {
                arguments.push(&tokens[start..at]);
                start = at + 1;
            }
            _ => {}
        }
    }
    None
}

fn is_too_long(tokens: &[Token]) -> bool {
    let bytes: usize = tokens.iter().map(|token| token.text.len()).sum();
    tokens.len() > TOKEN_LIMIT || bytes > DIRECTIVE_LIMIT
}

/// The header that `tokens` name as they stand, if they do. C++ leaves it to the compiler whether
/// spaces between `<` and `>` count, so that form gives both spellings.
fn header_names_in(tokens: &[Token]) -> Vec<HeaderName> {
    let Some((first, rest)) = tokens.split_first() else { return Vec::new() };
    if let Some(text) = first.text.strip_prefix('"').and_then(|text| text.strip_suffix('"')) {
        return vec![HeaderName { text: text.into(), is_quoted: true }];
    }
    match rest.iter().position(|token| token.text == ">") {
        Some(close) if first.text == "<" => {
            let spaced = spell(&rest[..close]);
            [spaced.replace(' ', ""), spaced]
                .map(|text| HeaderName { text, is_quoted: false })
                .into()
        }
        _ => Vec::new(),
    }
}

/// The tokens as text, with one space wherever the source had any between them.
fn spell(tokens: &[Token]) -> String {
    let mut text = String::new();
    for token in tokens {
        if token.is_spaced && !text.is_empty() {
            text.push(' ');
        }
        text += &token.text;
    }
    text
}

/// The tokens of the directive that `text` starts in. `None` if not all can be read.
pub(super) fn operand(text: &str) -> Option<Vec<Token>> {
    let (tokens, is_whole) = tokenize(text);
    is_whole.then_some(tokens)
}

/// The tokens up to the end of the line, and whether they are all of them.
fn tokenize(text: &str) -> (Vec<Token>, bool) {
    let end = (0..=text.len().min(DIRECTIVE_LIMIT)).rfind(|&at| text.is_char_boundary(at));
    let mut rest = &text[..end.unwrap_or(0)];
    let is_cut = rest.len() < text.len();
    let is_word = |letter: char| letter.is_alphanumeric() || matches!(letter, '_' | '$');
    let mut tokens = Vec::new();
    let mut is_spaced = false;
    while let Some(first) = rest.chars().next() {
        if first == '\n' || rest.starts_with("//") {
            return (tokens, true);
        }
        // The digraph `%:` is another spelling of `#`, which is not followed here.
        if tokens.len() == TOKEN_LIMIT || rest.starts_with("%:") {
            return (tokens, false);
        }
        let is_comment = rest.starts_with("/*");
        let len = if is_comment {
            rest[2..].find("*/").map_or(rest.len(), |at| at + 4)
        } else if first == '"' {
            let close = rest[1..].find(['"', '\n']).filter(|&at| rest[1 + at..].starts_with('"'));
            close.map_or(1, |at| at + 2)
        } else if rest.starts_with("##") {
            2
        } else if is_word(first) {
            rest.find(|letter| !is_word(letter)).unwrap_or(rest.len())
        } else {
            first.len_utf8()
        };
        let is_space = is_comment || first.is_ascii_whitespace();
        if !is_space {
            tokens.push(Token { text: rest[..len].into(), is_spaced });
        }
        is_spaced = is_space;
        rest = &rest[len..];
    }
    (tokens, !is_cut)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(definitions: &str, text: &str) -> Option<Vec<String>> {
        let mut macros = Macros::default();
        macros.read(definitions);
        Some(macros.header_names(&operand(text)?)?.into_iter().map(|name| name.text).collect())
    }

    #[test]
    fn every_definition_of_a_macro_is_tried() {
        let definitions =
            "#if A\n#define STD(x) <new/x>\n#else\n # define STD(x) <old/x> // c\n#endif";
        assert_eq!(names(definitions, "STD(limits)").unwrap(), ["new/limits", "old/limits"]);
        assert_eq!(names(definitions, "NEVER_DEFINED").unwrap(), [""; 0]);
    }

    #[test]
    fn the_name_that_the_compiler_opens_is_among_the_results() {
        let definitions = "#define QUOTE(x) #x\n#define STR(x) QUOTE(x)\n#define SIZE 64\n\
            #define JOIN(a, b) a ## b\n#define CAT(a, b) JOIN(a, b)\n\
            #define ROOT lib/SYSTEM\n#define SYSTEM /* a\n b */ cuda\n\
            #define LAST(first, ...) __VA_ARGS__\n#define CALL STR\n";
        for (operand, expected) in [
            ("STR(CAT(tile_, SIZE).h)", "tile_64.h"),
            ("QUOTE(JOIN(tile_, SIZE).h)", "JOIN(tile_, SIZE).h"),
            ("STR(JOIN(, a)JOIN(b, ).h)", "ab.h"),
            ("LAST(0, <ROOT/copy.h>)", "lib/cuda/copy.h"),
            ("CALL (my  file.h)", "my file.h"),
            ("/* the */ \"a//b.h\"", "a//b.h"),
        ] {
            let found = names(definitions, operand).unwrap();
            assert!(found.iter().any(|name| name == expected), "{operand}: {found:?}");
        }
    }

    #[test]
    fn what_cannot_be_expanded_is_unknown() {
        assert_eq!(names("#define STR(x) #x", "STR(__CUDA_ARCH__)"), None);
        assert_eq!(names("#define A A A", "A"), None);
        assert_eq!(names("#define TWICE(x) TWICE(x ## x)", "TWICE(a)"), None);
        assert_eq!(names(&format!("#define A {}", "b ".repeat(TOKEN_LIMIT)), "A"), None);
    }
}
