//! Lists what a preprocessed header declares.
//!
//! This shares nothing with bindgen, so it notices whatever bindgen drops. It finds names only:
//! every size, value and type is left to the C compiler.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};

#[derive(Debug, Default)]
pub struct Inventory {
    /// How C spells each tag, such as `struct CUctx_st`.
    pub tags: BTreeMap<String, String>,
    /// The declaration of each typedef.
    pub typedefs: BTreeMap<String, String>,
    /// The members of each struct and union that has a tag or a typedef.
    pub records: BTreeMap<String, Vec<Member>>,
    /// The constants of each enum.
    pub enums: BTreeMap<String, Vec<String>>,
    /// The declaration of each function.
    pub functions: BTreeMap<String, String>,
    /// The declaration of each function that the header itself defines.
    pub inline_functions: BTreeMap<String, String>,
    /// The tokens of each macro that takes no arguments.
    pub macros: BTreeMap<String, Vec<String>>,
    pub macros_with_arguments: BTreeSet<String>,
    /// Each bit-field, as `record.field`.
    pub bit_fields: BTreeSet<String>,
    /// The functions, typedefs and enum constants with a `deprecated` attribute, and its message.
    pub deprecated: BTreeMap<String, String>,
    /// Every identifier outside comments and macro definitions. No parsing goes into this, so it
    /// shows a declaration that the parser has missed.
    pub words: BTreeSet<String>,
    /// How C spells each tag that is mentioned anywhere, even one that another header defines.
    pub mentioned_tags: BTreeMap<String, String>,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub name: String,
    pub declaration: String,
    /// The members of its type, if that is a struct or union with no name.
    pub members: Vec<Member>,
    pub is_bit_field: bool,
}

/// The body of a type that has no tag.
#[derive(Clone)]
enum Body {
    Record(Vec<Member>),
    Enum(Vec<String>),
}

struct Declaration {
    names: Vec<String>,
    text: String,
    body: Option<Body>,
}

impl Inventory {
    /// Reads the output of `cc -E -dD`, keeping what comes from files whose path contains `folder`.
    pub fn read(preprocessed: &str, folder: &str) -> Result<Self> {
        let mut inventory = Self::default();
        let mut tokens = Vec::new();
        let mut is_ours = false;
        for line in preprocessed.lines() {
            let Some(directive) = line.trim_start().strip_prefix('#') else {
                if is_ours {
                    tokens.extend(tokenize(line));
                }
                continue;
            };
            match directive.trim_start().split_once(' ') {
                Some(("define", definition)) if is_ours => {
                    let (name, body) = definition.split_once(' ').unwrap_or((definition, ""));
                    if let Some((name, _)) = name.split_once('(') {
                        inventory.macros_with_arguments.insert(name.to_owned());
                    } else {
                        let body = tokenize(body).map(String::from).collect();
                        inventory.macros.insert(name.to_owned(), body);
                    }
                }
                Some(("undef", name)) => {
                    inventory.macros.remove(name.trim());
                    inventory.macros_with_arguments.remove(name.trim());
                }
                Some((number, file)) if number.parse::<u32>().is_ok() => {
                    is_ours = file.replace("\\\\", "\\").contains(folder);
                }
                _ => {}
            }
        }
        inventory.note_words(&tokens);
        let (tokens, deprecations) = without_attributes(&tokens)?;
        inventory.read_declarations(&tokens, &deprecations)?;
        Ok(inventory)
    }

    /// Each declaration through which the header offers `function`, by the name that it declares.
    /// nvJitLink has an inline function that calls a symbol such as `__nvJitLinkCreate_12_4`.
    pub fn offers(&self, function: &str) -> Vec<(&String, &String)> {
        let start = format!("__{function}_");
        let versioned =
            self.functions.range(start.clone()..).take_while(|(name, _)| name.starts_with(&start));
        let mut offers: Vec<_> =
            versioned.filter(|(name, _)| without_release(name) == Some(function)).collect();
        if !offers.is_empty() {
            offers.extend(self.inline_functions.get_key_value(function));
        }
        offers.extend(self.functions.get_key_value(function));
        offers
    }

    fn note_words(&mut self, tokens: &[&str]) {
        let words: BTreeSet<_> = tokens.iter().filter(|token| token.starts_with(is_word)).collect();
        self.words = words.into_iter().map(|&word| word.to_owned()).collect();
        for pair in tokens.windows(2) {
            if let [keyword @ ("struct" | "union" | "enum"), tag] = pair {
                self.mentioned_tags.insert((*tag).to_owned(), format!("{keyword} {tag}"));
            }
        }
    }

    fn note_bit_fields(&mut self, record: &str, members: &[Member]) {
        for member in members {
            let path = format!("{record}.{}", member.name);
            self.note_bit_fields(&path, &member.members);
            if member.is_bit_field {
                self.bit_fields.insert(path);
            }
        }
    }

    fn read_declarations(&mut self, tokens: &[&str], deprecations: &Deprecations) -> Result<()> {
        let mut rest = tokens;
        while !rest.is_empty() {
            let start = tokens.len() - rest.len();
            let is_typedef = rest[0] == "typedef";
            let is_inline = matches!(rest[0], "static" | "inline" | "__inline" | "__inline__");
            let Declaration { names, text, body } = self.declaration(&mut rest)?;

            for (&place, message) in deprecations.range(start..tokens.len() - rest.len()) {
                let depth: i32 = tokens[start..place].iter().map(|token| nesting(token)).sum();
                // Inside an enum's braces, the attribute follows its constant.
                let subjects =
                    if depth == 0 { names.clone() } else { vec![tokens[place - 1].to_owned()] };
                self.deprecated.extend(subjects.into_iter().map(|name| (name, message.clone())));
            }
            for name in names {
                if is_typedef {
                    self.name_body(&name, body.clone());
                    self.typedefs.insert(name, text.clone());
                } else if is_inline {
                    self.inline_functions.insert(name, text.clone());
                } else {
                    self.functions.insert(name, text.clone());
                }
            }
        }
        Ok(())
    }

    fn name_body(&mut self, name: &str, body: Option<Body>) {
        match body {
            Some(Body::Record(members)) => {
                self.note_bit_fields(name, &members);
                self.records.insert(name.to_owned(), members);
            }
            Some(Body::Enum(constants)) => drop(self.enums.insert(name.to_owned(), constants)),
            None => {}
        }
    }

    /// Takes one declaration from the front of `rest`, noting the tagged types that it defines.
    fn declaration(&mut self, rest: &mut &[&str]) -> Result<Declaration> {
        let (mut names, mut words, mut body) = (Vec::new(), Vec::new(), None);
        let mut name = None;
        // Whether the current declarator is past its name.
        let mut is_named = false;
        loop {
            let token = *rest.first().context("a declaration has no end")?;
            let mut taken = &rest[..1];
            match token {
                ";" | "," | "{" => {
                    names.extend(name.take().map(str::to_owned));
                    is_named = false;
                    if token != "," {
                        *rest = &rest[if token == "{" { group(rest)?.len() } else { 1 }..];
                        return Ok(Declaration { names, text: words.join(" "), body });
                    }
                }
                "struct" | "union" | "enum" => {
                    let tag = rest.get(1).copied().filter(|tag| *tag != "{");
                    self.tags.extend(tag.map(|tag| (tag.to_owned(), format!("{token} {tag}"))));
                    words.extend([token].into_iter().chain(tag));
                    *rest = &rest[1 + usize::from(tag.is_some())..];
                    if rest.first() == Some(&"{") {
                        let braces = group(rest)?;
                        *rest = &rest[braces.len()..];
                        body = Some(self.body(token, &braces[1..braces.len() - 1])?);
                        if let Some(tag) = tag {
                            self.name_body(tag, body.take());
                        }
                    }
                    continue;
                }
                "(" | "[" => {
                    taken = group(rest)?;
                    if !is_named && taken[1] == "*" && token == "(" {
                        name = Some(taken[taken.len() - 2]);
                    }
                    is_named = true;
                }
                ":" | "=" => is_named = true,
                _ if !is_named && token.starts_with(is_word) => name = Some(token),
                _ => {}
            }
            words.extend(taken);
            *rest = &rest[taken.len()..];
        }
    }

    fn body(&mut self, keyword: &str, mut tokens: &[&str]) -> Result<Body> {
        if keyword == "enum" {
            let mut depth = 0;
            let constants = tokens.split(|token| {
                depth += nesting(token);
                depth == 0 && *token == ","
            });
            let constants = constants.filter_map(<[_]>::first);
            return Ok(Body::Enum(constants.map(|&name| name.to_owned()).collect()));
        }
        let mut members = Vec::new();
        while !tokens.is_empty() {
            let Declaration { names, text, body } = self.declaration(&mut tokens)?;
            let inner = match body {
                Some(Body::Record(inner)) => inner,
                _ => Vec::new(),
            };
            if names.is_empty() {
                // C reaches the members of an anonymous member directly.
                members.extend(inner.iter().cloned());
            }
            for name in names {
                members.push(Member {
                    name,
                    declaration: text.clone(),
                    members: inner.clone(),
                    is_bit_field: text.contains(" : "),
                });
            }
        }
        Ok(Body::Record(members))
    }
}

fn is_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

fn tokenize(mut line: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        line = line.trim_start();
        let first = line.chars().next()?;
        let length = match first {
            '"' => line[1..].find('"').map_or(line.len(), |end| end + 2),
            _ if is_word(first) => line.find(|c| !is_word(c)).unwrap_or(line.len()),
            _ => first.len_utf8(),
        };
        let token;
        (token, line) = line.split_at(length);
        Some(token)
    })
}

/// The bracketed group that starts `tokens`, with its brackets.
fn group<'a, 'b>(tokens: &'a [&'b str]) -> Result<&'a [&'b str]> {
    let mut depth = 0;
    let end = tokens.iter().position(|token| {
        depth += nesting(token);
        depth == 0
    });
    Ok(&tokens[..=end.context("a bracket is never closed")?])
}

/// How a token changes the number of open brackets.
fn nesting(token: &str) -> i32 {
    match token {
        "(" | "[" | "{" => 1,
        ")" | "]" | "}" => -1,
        _ => 0,
    }
}

/// The function behind a symbol that is named for a release: `f` for `__f_12_4`.
pub fn without_release(symbol: &str) -> Option<&str> {
    let (rest, minor) = symbol.strip_prefix("__")?.rsplit_once('_')?;
    let (function, major) = rest.rsplit_once('_')?;
    (major.parse::<u32>().is_ok() && minor.parse::<u32>().is_ok()).then_some(function)
}

/// The message of each `deprecated` attribute, by the index of the token that followed it.
type Deprecations = BTreeMap<usize, String>;

fn without_attributes<'a>(mut tokens: &[&'a str]) -> Result<(Vec<&'a str>, Deprecations)> {
    let mut kept = Vec::new();
    let mut deprecations = Deprecations::new();
    while let Some((&token, rest)) = tokens.split_first() {
        tokens = rest;
        match token {
            "__attribute__" | "__declspec" | "_Alignas" | "__pragma" | "_Static_assert" => {
                let arguments = group(tokens)?;
                if arguments.contains(&"deprecated") {
                    deprecations.insert(kept.len(), arguments.concat());
                }
                tokens = &tokens[arguments.len()..];
            }
            "__extension__" | "__stdcall" | "__cdecl" => {}
            _ => kept.push(token),
        }
    }
    Ok((kept, deprecations))
}
