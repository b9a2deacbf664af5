//! Has clang evaluate a library's macros, many of which bindgen alone drops or mistypes.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::read::Macros;
use crate::api::{Api, Constant, Type, Value};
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
/// `read` runs bindgen on the headers followed by some more C.
pub fn add(api: &mut Api, macros: &Macros, read: impl Fn(&str) -> Result<Api>) -> Result<()> {
    let variants: BTreeSet<_> = api.variants().map(|(name, ..)| name.to_owned()).collect();
    let wanted = macros.iter().filter(|(name, body)| {
        let is_bound = api.types.contains_key(*name) || api.renames.contains_key(*name);
        known::is_bindable_macro(name, body) && !is_bound && !variants.contains(*name)
    });
    let wanted: Vec<_> = wanted.collect();

    let mut source = String::new();
    for (name, body) in &wanted {
        if let Some((_, fields)) = known::initializer(body) {
            for (index, field) in fields.iter().enumerate() {
                writeln!(source, "const long long {PREFIX}{name}_{index} = (long long)({field});")?;
            }
        } else {
            writeln!(source, "const __typeof__({name}) {PREFIX}{name} = {name};")?;
        }
    }
    let evaluated = read(&source)?.constants;

    for (name, body) in wanted {
        let get = |name: &str| {
            let constant = evaluated.get(&format!("{PREFIX}{name}")).cloned();
            constant.with_context(|| format!("cannot bind the macro {name}"))
        };
        let constant = if let Some((record, fields)) = known::initializer(body) {
            let fields = (0..fields.len()).map(|index| Ok(get(&format!("{name}_{index}"))?.value));
            let value = Value::Fields(fields.collect::<Result<_>>()?);
            Constant { ty: Type::named(record), value }
        } else if body == &["NULL"] {
            Constant { ty: Type::void_pointer(), value: Value::Integer(0) }
        } else {
            let Constant { ty, value } = get(name)?;
            // A literal too large for an `int` is a `long` on Linux, and a `long long` on Windows.
            let ty = if ty == Type::named("c_ulong") { Type::named("u64") } else { ty };
            Constant { ty, value }
        };
        api.constants.insert(name.clone(), constant);
    }
    Ok(())
}
