//! Says what a regeneration changes in the public API.

use std::collections::BTreeMap;

use crate::api::{Api, Definition, Type};
use crate::bindings::Bindings;
use crate::known;
use crate::module::Module;

/// One line for each item that is added, changed or removed, and a count of those that break users.
pub fn report(old: &Bindings, new: &Bindings) -> String {
    let mut changes: Vec<(Module, Change)> = Vec::new();
    for module in Module::all() {
        for change in compare(&old.0[&module], &new.0[&module]) {
            let is_runtime = module.major.is_some();
            let is_shared =
                |(at, seen): &(Module, Change)| *at == Module::RUNTIME && *seen == change;
            if !(is_runtime && changes.iter().any(is_shared)) {
                changes.push((module, change));
            }
        }
    }
    let mut lines = Vec::new();
    for (module, Change { verb, item, detail, breaks }) in &changes {
        let warning = if *breaks { "  BREAKING" } else { "" };
        lines.push(format!("{verb:8}{}::{item}: {detail}{warning}\n", module.path()));
    }
    let breaking = changes.iter().filter(|(_, change)| change.breaks).count();
    lines.push(format!("API changes: {}, of which breaking: {breaking}\n", changes.len()));
    lines.concat()
}

#[derive(PartialEq)]
struct Change {
    verb: &'static str,
    item: String,
    detail: String,
    breaks: bool,
}

/// Something that a user's code can depend on.
struct Entry {
    ty: Type,
    detail: String,
    /// Reached through an alias, so another entry is the one to report.
    is_repeat: bool,
}

impl Entry {
    fn describe(&self) -> String {
        match &self.ty {
            Type::Unit => self.detail.clone(),
            ty => format!("{ty:#} {}", self.detail).trim_end().to_owned(),
        }
    }
}

fn compare(old: &Api, new: &Api) -> Vec<Change> {
    let (before, after) = (entries(old), entries(new));
    let mut changes = Vec::new();
    let mut note = |verb, item: &String, detail, breaks| {
        changes.push(Change { verb, item: item.clone(), detail, breaks });
    };
    for (item, was) in before.iter().filter(|(_, entry)| !entry.is_repeat) {
        match after.get(item) {
            None => note("removed", item, was.describe(), true),
            Some(is)
                if was.detail != is.detail || new.canonical(&was.ty) != new.canonical(&is.ty) =>
            {
                let name = item.rsplit("::").next().unwrap_or(item);
                let detail = format!("{} -> {}", was.describe(), is.describe());
                note(
                    "changed",
                    item,
                    detail,
                    known::difference(name).is_none() && !known::is_version_macro(name),
                );
            }
            Some(_) => {}
        }
    }
    for (item, is) in &after {
        if !is.is_repeat && !before.contains_key(item) {
            note("added", item, is.describe(), false);
        }
    }
    changes
}

fn entries(api: &Api) -> BTreeMap<String, Entry> {
    let mut entries = BTreeMap::new();
    let mut add = |item: String, ty: &Type, detail: String, is_repeat| {
        entries.insert(item, Entry { ty: ty.clone(), detail, is_repeat });
    };
    for (name, definition) in &api.types {
        let named = Type::named(name);
        let (ty, is_alias) = match definition {
            Definition::Alias(target) => (target, true),
            _ => (&named, false),
        };
        let mut detail = String::new();
        match api.definition(&named) {
            Some((_, Definition::Enum(definition))) => {
                detail = if definition.signed { "(c_int)" } else { "(c_uint)" }.to_owned();
                for (variant, value) in &definition.variants {
                    add(format!("{name}::{variant}"), &Type::Unit, value.to_string(), is_alias);
                }
            }
            Some((_, Definition::Record(record))) => {
                if !is_alias {
                    detail =
                        format!("({} bytes, align {})", record.layout.size, record.layout.align);
                }
                let overlays = record.overlays.iter().map(|(member, plain)| (member, plain));
                for (field, at) in
                    record.fields.iter().map(|field| (field, &field.name)).chain(overlays)
                {
                    if !record.is_reserved(&field.name) {
                        let offset =
                            record.layout.offsets.get(at).map(|offset| format!("at {offset}"));
                        add(
                            format!("{name}.{}", field.name),
                            &field.ty,
                            offset.unwrap_or_default(),
                            is_alias,
                        );
                    }
                }
            }
            _ => {}
        }
        add(name.clone(), ty, detail, false);
    }
    for (name, constant) in &api.constants {
        add(name.clone(), &constant.ty, format!("= {}", constant.value), false);
    }
    for (name, function) in &api.functions {
        add(format!("{name}()"), &function.ty(), String::new(), false);
    }
    for (name, symbol) in &api.renames {
        add(format!("{name}()"), &Type::Unit, format!("calls {symbol}"), false);
    }
    entries
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bindings::Files;

    fn driver(files: &[(&str, &str)]) -> Bindings {
        let file = |&(kind, text): &(&str, &str)| (format!("driver/{kind}.rs"), text.to_owned());
        Bindings::parse(&files.iter().map(file).collect::<Files>()).unwrap()
    }

    #[test]
    fn a_reserved_field_that_gains_a_name_is_an_addition() {
        let old = driver(&[("records", "pub struct S { pub a: u8, pub reserved: [c_int; 2] }")]);
        let new = driver(&[(
            "records",
            "pub struct S { pub a: u8, pub usage: c_int, pub reserved: [c_int; 1] }",
        )]);
        let expected = "added   driver::S.usage: c_int\nAPI changes: 1, of which breaking: 0\n";
        assert_eq!(report(&old, &new), expected);
    }

    #[test]
    fn a_removal_and_a_new_value_are_breaking_but_a_known_difference_is_not() {
        let old = "pub const A: u32 = 1; pub const B: u32 = 1; pub const CUDA_VERSION: u32 = 1;";
        let new = "pub const A: u32 = 2; pub const CUDA_VERSION: u32 = 2;";
        assert_eq!(
            report(&driver(&[("constants", old)]), &driver(&[("constants", new)])),
            "changed driver::A: u32 = 1 -> u32 = 2  BREAKING\n\
             removed driver::B: u32 = 1  BREAKING\n\
             changed driver::CUDA_VERSION: u32 = 1 -> u32 = 2\n\
             API changes: 3, of which breaking: 2\n"
        );
    }
}
