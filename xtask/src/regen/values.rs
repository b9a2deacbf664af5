//! Has clang evaluate a library's macros, many of which bindgen alone drops or mistypes.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::read::Macros;
use crate::api::{Api, Constant, Definition, Type, Value};
use crate::known;
use crate::support::files_under;

/// Starts the name of each variable that is declared to be evaluated.
pub const PREFIX: &str = "value_of_";

/// Leaves only the macros that the headers in `folder` define.
pub fn keep_own(macros: &mut Macros, folder: &Path) -> Result<()> {
    let mut own = BTreeSet::new();
    for file in files_under(folder)? {
        for line in fs::read_to_string(file)?.lines() {
            let directive = line.trim_start().strip_prefix('#').unwrap_or_default();
            if let ["define", name] = directive.split_whitespace().take(2).collect::<Vec<_>>()[..] {
                own.insert(name.to_owned());
            }
        }
    }
    macros.retain(|name, _| own.contains(name));
    Ok(())
}

/// Adds each macro that `api` has no item for yet, as a constant of the type that it has in C.
/// `read` runs bindgen on the headers followed by some more C, which starts after `lines_before`.
pub fn add(
    api: &mut Api,
    macros: &Macros,
    lines_before: usize,
    read: impl Fn(&str) -> Result<Api>,
) -> Result<()> {
    let variants: BTreeSet<_> = api.variants().map(|(name, ..)| name.to_owned()).collect();
    let wanted = macros.iter().filter(|(name, body)| {
        let is_bound = api.types.contains_key(*name) || api.renames.contains_key(*name);
        known::is_bindable_macro(name, body) && !is_bound && !variants.contains(*name)
    });
    let mut wanted: Vec<_> = wanted.collect();

    wanted.retain(|(_, body)| !is_specifier(body, macros));
    if wanted.is_empty() {
        return Ok(());
    }

    let evaluated = loop {
        let source = declarations(api, &wanted)?;
        match read(&source) {
            Ok(api) => break api.constants,
            Err(error) => {
                // A macro that clang refuses here is no constant, but part of some declaration.
                let complaint = format!("{error:#}");
                let count = wanted.len();
                let mut line = lines_before;
                wanted.retain(|(name, _)| {
                    line += 1;
                    let is_refused = complaint.contains(&format!("source.c:{line}:"));
                    if is_refused {
                        eprintln!("leaving out the macro {name}, which is not a constant");
                    }
                    !is_refused
                });
                if wanted.len() == count {
                    return Err(error);
                }
            }
        }
    };

    for (name, body) in wanted {
        let get = |name: &str| {
            let constant = evaluated.get(&format!("{PREFIX}{name}")).cloned();
            constant.with_context(|| format!("cannot bind the macro {name}"))
        };
        let constant = if let Some((record, fields)) = known::initializer(body) {
            let fields = (0..fields.len()).map(|index| Ok(get(&format!("{name}_{index}"))?.value));
            let value = Value::Fields(fields.collect::<Result<_>>()?);
            Constant { ty: Type::named(record), value }
        } else if let Some(ty) = enum_cast(api, body) {
            Constant { ty, value: get(name)?.value }
        } else if body == &["NULL"] {
            Constant { ty: Type::void_pointer(), value: Value::Integer(0) }
        } else {
            // clang has no number for a string. `verify` objects if a number goes missing here.
            let Ok(Constant { ty, value }) = get(name) else { continue };
            // A literal too large for an `int` is a `long` on Linux, and a `long long` on Windows.
            let ty = if ty == Type::named("c_ulong") { Type::named("u64") } else { ty };
            Constant { ty, value }
        };
        api.constants.insert(name.clone(), constant);
    }
    Ok(())
}

/// C that declares a variable with each macro's value, one line for each macro.
fn declarations(api: &Api, macros: &[(&String, &Vec<String>)]) -> Result<String> {
    let mut source = String::new();
    for (name, body) in macros {
        if let Some((_, fields)) = known::initializer(body) {
            for (index, field) in fields.iter().enumerate() {
                write!(source, "const long long {PREFIX}{name}_{index} = (long long)({field});")?;
            }
        } else if enum_cast(api, body).is_some() {
            write!(source, "const long long {PREFIX}{name} = {name};")?;
        } else {
            write!(source, "const __typeof__({name}) {PREFIX}{name} = {name};")?;
        }
        writeln!(source)?;
    }
    Ok(source)
}

/// The enum in a macro such as `((Enum)1)`. bindgen gives no value to a variable of such a type.
fn enum_cast(api: &Api, body: &[String]) -> Option<Type> {
    let [first, second, name, close, ..] = body else { return None };
    let ty = Type::named(name);
    let is_enum = matches!(api.definition(&ty), Some((_, Definition::Enum(_))));
    (is_enum && [first, second, close] == ["(", "(", ")"]).then_some(ty)
}

/// Whether a macro starts with a keyword such as `static`. clang would refuse it too, but noisily.
fn is_specifier<'a>(mut body: &'a [String], macros: &'a Macros) -> bool {
    // A macro may name itself, so the number of steps is bounded.
    for _ in 0..macros.len() {
        let Some(inner) = body.first().and_then(|word| macros.get(word)) else { break };
        body = inner;
    }
    let is_keyword = |word: &str| {
        matches!(word, "static" | "extern" | "inline" | "__attribute__" | "__inline__")
    };
    body.first().is_none_or(|word| is_keyword(word))
}
