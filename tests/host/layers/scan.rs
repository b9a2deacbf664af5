//! Just enough of a Rust lexer to list the paths in a file's code.

/// A word, `::` or one other character, with its line. Comments and literals give none.
#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub text: &'a str,
    pub line: usize,
}

fn is_in_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

fn is_word(text: &str) -> bool {
    text.starts_with(is_in_word)
}

/// The length of the comment or literal that `rest` starts with, if it does.
fn skipped_len(rest: &str) -> Option<usize> {
    let through = |from: usize, end: &str| Some(from + rest[from..].find(end)? + end.len());
    if rest.starts_with("//") {
        return Some(rest.find('\n').unwrap_or(rest.len()));
    }
    if rest.starts_with("/*") {
        return through(2, "*/");
    }
    if let Some(raw) = ["r", "br", "cr"].iter().find_map(|prefix| rest.strip_prefix(prefix)) {
        let from_quote = raw.trim_start_matches('#');
        if from_quote.starts_with('"') {
            let hashes = &raw[..raw.len() - from_quote.len()];
            return through(rest.len() - from_quote.len() + 1, &format!("\"{hashes}"));
        }
    }
    let mut characters = rest.char_indices();
    let (_, quote) = characters.next()?;
    let is_character =
        rest.starts_with("'\\") || quote == '\'' && rest.chars().nth(2) == Some('\'');
    if quote != '"' && !is_character {
        return None;
    }
    while let Some((at, character)) = characters.next() {
        if character == '\\' {
            characters.next();
        } else if character == quote {
            return Some(at + 1);
        }
    }
    None
}

pub fn tokens(source: &str) -> Vec<Token<'_>> {
    let mut tokens = Vec::new();
    let mut rest = source;
    let mut line = 1;
    while let Some(first) = rest.chars().next() {
        let skipped = skipped_len(rest);
        let len = if let Some(len) = skipped {
            len
        } else if is_in_word(first) {
            rest.find(|character| !is_in_word(character)).unwrap_or(rest.len())
        } else if rest.starts_with("::") {
            2
        } else {
            first.len_utf8()
        };
        let (text, after) = rest.split_at(len);
        if skipped.is_none() && !first.is_whitespace() {
            tokens.push(Token { text, line });
        }
        line += text.matches('\n').count();
        rest = after;
    }
    tokens
}

/// A path of two segments or more. A `use` with braces gives one for each leaf.
pub struct Path<'a> {
    pub segments: Vec<&'a str>,
    pub line: usize,
    /// How many `mod name { .. }` blocks it lies in.
    pub inline_modules: usize,
}

/// Reads the path or `use` tree that starts at `tokens[*at]`, and adds its leaves.
fn read_tree<'a>(
    tokens: &[Token<'a>],
    at: &mut usize,
    mut segments: Vec<&'a str>,
    leaves: &mut Vec<Vec<&'a str>>,
) {
    let text = |at: usize| tokens.get(at).map_or("", |token| token.text);
    while is_word(text(*at)) || text(*at) == "*" {
        segments.push(text(*at));
        *at += 1;
        if text(*at) != "::" {
            return leaves.push(segments);
        }
        *at += 1;
    }
    if text(*at) != "{" {
        return leaves.push(segments);
    }
    while !matches!(text(*at), "}" | "") {
        // Past the brace, a comma, or a part of `as name`.
        let starts_branch = matches!(text(*at), "{" | ",");
        *at += 1;
        if starts_branch && text(*at) != "}" {
            read_tree(tokens, at, segments.clone(), leaves);
        }
    }
    *at += 1;
}

pub fn paths<'a>(tokens: &[Token<'a>]) -> Vec<Path<'a>> {
    let mut paths = Vec::new();
    // For each open brace, whether it is a module's.
    let mut braces = Vec::new();
    let mut at = 0;
    while let Some(&Token { text, line }) = tokens.get(at) {
        if is_word(text) && tokens.get(at + 1).is_some_and(|next| next.text == "::") {
            let inline_modules = braces.iter().filter(|&&is_module| is_module).count();
            let mut leaves = Vec::new();
            read_tree(tokens, &mut at, Vec::new(), &mut leaves);
            paths.extend(leaves.into_iter().map(|segments| Path {
                segments,
                line,
                inline_modules,
            }));
            continue;
        }
        if text == "{" {
            braces.push(at >= 2 && tokens[at - 2].text == "mod");
        } else if text == "}" {
            braces.pop();
        }
        at += 1;
    }
    paths
}
