//! Lists what a preprocessed header declares.
//!
//! This shares nothing with bindgen, so it notices whatever bindgen drops. It finds names only:
//! every size, value and type is left to the C compiler.

use std::collections::BTreeMap;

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
    /// The tokens of each macro that takes no arguments.
    pub macros: BTreeMap<String, Vec<String>>,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub name: String,
    pub declaration: String,
    /// The members of its type, if that is a struct or union with no name.
    pub members: Vec<Member>,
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
                    if !name.contains('(') {
                        inventory
                            .macros
                            .insert(name.to_owned(), tokenize(body).map(String::from).collect());
                    }
                }
                Some(("undef", name)) => drop(inventory.macros.remove(name.trim())),
                Some((number, file)) if number.parse::<u32>().is_ok() => {
                    is_ours = file.replace("\\\\", "\\").contains(folder);
                }
                _ => {}
            }
        }
        let tokens = without_attributes(&tokens)?;
        let mut rest = &tokens[..];
        while !rest.is_empty() {
            let (is_typedef, is_inline) = (rest[0] == "typedef", rest[0] == "static");
            let Declaration { names, text, body } = inventory.declaration(&mut rest)?;
            for name in names {
                if is_typedef {
                    inventory.name_body(&name, body.clone());
                    inventory.typedefs.insert(name, text.clone());
                } else if !is_inline {
                    inventory.functions.insert(name, text.clone());
                }
            }
        }
        Ok(inventory)
    }

    fn name_body(&mut self, name: &str, body: Option<Body>) {
        match body {
            Some(Body::Record(members)) => drop(self.records.insert(name.to_owned(), members)),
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
                _ if !is_named && token.starts_with(is_word) => name = Some(token),
                _ => {}
            }
            words.extend(taken);
            *rest = &rest[taken.len()..];
        }
    }

    fn body(&mut self, keyword: &str, mut tokens: &[&str]) -> Result<Body> {
        if keyword == "enum" {
            let constants = tokens.split(|token| *token == ",").filter_map(<[_]>::first);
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
                members.push(Member { name, declaration: text.clone(), members: inner.clone() });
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
        depth += i32::from(matches!(*token, "(" | "[" | "{"));
        depth -= i32::from(matches!(*token, ")" | "]" | "}"));
        depth == 0
    });
    Ok(&tokens[..=end.context("a bracket is never closed")?])
}

fn without_attributes<'a>(mut tokens: &[&'a str]) -> Result<Vec<&'a str>> {
    let mut kept = Vec::new();
    while let Some((&token, rest)) = tokens.split_first() {
        tokens = rest;
        match token {
            "__attribute__" | "__declspec" | "_Alignas" | "__pragma" => {
                tokens = &tokens[group(tokens)?.len()..];
            }
            "__extension__" | "__stdcall" | "__cdecl" => {}
            _ => kept.push(token),
        }
    }
    Ok(kept)
}
