//! Joins the APIs of many minors into one that serves them all.
//!
//! Nothing is ever dropped, and the newest header's form of an item wins, except where that would
//! break code written against an older one.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};

use crate::api::{Api, Definition, Enum, Record, Type};
use crate::headers::Version;
use crate::libraries::Library;

/// Merges the APIs of one library, given oldest first.
pub fn merge(library: &Library, apis: &[(Version, &Api)]) -> Result<Api> {
    let mut merged = Api::default();
    for &(version, api) in apis {
        let (older, mut api) = (merged.clone(), api.clone());
        if version > library.released {
            keep_released_aliases(&mut api, &older);
        }
        for (name, definition) in &api.types {
            let mut definition = definition.clone();
            if let (Some(Definition::Enum(old)), Definition::Enum(new)) =
                (older.types.get(name), &mut definition)
            {
                // A negative constant makes a C enum signed, which must not change a released type.
                new.signed &= version <= library.released;
                *new = merge_enums(old, new);
            }
            merged.types.insert(name.clone(), definition);
        }
        keep_renamed_tags(&mut merged, &older, &api);
        keep_plain_fields(&mut merged, &older);
        if version <= library.released {
            drop_replaced_nested_types(&mut merged, &older, &api);
        }
        merged.constants.extend(api.constants.clone());
        for (name, function) in &api.functions {
            let mut function = function.clone();
            if let Some(old) = older.functions.get(name) {
                let (from, to) = (merged.canonical(&old.ty()), merged.canonical(&function.ty()));
                ensure!(
                    from == to,
                    "{} {version} changed the signature of {name} from {from} to {to}",
                    library.product
                );
                function.since = old.since;
            }
            merged.functions.insert(name.clone(), function);
        }
    }
    merged.renames = settled_renames(apis, library.released);
    merged.renames.retain(|name, _| !merged.functions.contains_key(name));
    Ok(merged)
}

pub fn merge_enums(old: &Enum, new: &Enum) -> Enum {
    let is_gone = |(name, _): &&(String, i64)| new.variants.iter().all(|(kept, _)| kept != name);
    let mut variants = new.variants.clone();
    variants.extend(old.variants.iter().filter(is_gone).cloned());
    Enum { signed: old.signed || new.signed, variants }
}

/// When a header points a released typedef at another type, the typedef stays as it was, and that
/// header's own uses of it name the other type directly.
fn keep_released_aliases(api: &mut Api, older: &Api) {
    let mut moved = BTreeMap::new();
    for (name, definition) in &api.types {
        if let (Some(Definition::Alias(old)), Definition::Alias(new)) =
            (older.types.get(name), definition)
        {
            let (from, to) = (older.canonical(old), api.canonical(new));
            let only_its_tag_changed =
                older.definition(&from).is_some() && api.definition(&from).is_none();
            if from != to && !only_its_tag_changed {
                moved.insert(name.clone(), to);
            }
        }
    }
    api.replace_types(|name| moved.get(name).cloned());
    api.types.retain(|name, _| !moved.contains_key(name));
}

/// When a header gives a struct a new tag, the old tag becomes an alias, so both name one type.
fn keep_renamed_tags(merged: &mut Api, older: &Api, newest: &Api) {
    for (name, definition) in &older.types {
        if let Definition::Alias(Type::Named(tag)) = definition
            && let Some(Definition::Record(_) | Definition::Enum(_)) = older.types.get(tag)
            && !newest.types.contains_key(tag)
            && newest.types.contains_key(name)
        {
            merged.types.insert(tag.clone(), Definition::Alias(Type::named(name)));
        }
    }
}

/// When a header gives a name to a field's unnamed type, the name that we made up is not needed.
fn drop_replaced_nested_types(merged: &mut Api, older: &Api, newest: &Api) {
    for (name, definition) in &older.types {
        if let (Definition::Record(old), Some(Definition::Record(new))) =
            (definition, newest.types.get(name))
        {
            for field in &new.fields {
                let made_up = format!("{name}_{}", field.name);
                let was_nested = old.fields.iter().any(|was| was.ty.name() == Some(&made_up));
                if was_nested && !newest.types.contains_key(&made_up) {
                    merged.types.remove(&made_up);
                }
            }
        }
    }
}

/// When a header wraps a field in an anonymous union of the same size, the field stays plain.
fn keep_plain_fields(merged: &mut Api, older: &Api) {
    for (name, old) in &older.types {
        if let Definition::Record(old) = old {
            keep_plain_fields_of(merged, name, old);
        }
    }
}

pub fn keep_plain_fields_of(api: &mut Api, name: &str, old: &Record) {
    let Some(Definition::Record(mut record)) = api.types.get(name).cloned() else {
        return;
    };
    for field in record.fields.iter_mut().filter(|field| field.is_anonymous()) {
        let Some(union) = api.record(&field.ty).filter(|nested| nested.is_union).cloned() else {
            continue;
        };
        let Some(plain) = union.fields.iter().find(|member| {
            old.fields.iter().any(|was| was.name == member.name)
                && !crate::known::is_reserved(&member.name)
                && api.size_of(&member.ty) == union.layout.size
        }) else {
            continue;
        };
        let others = union.fields.iter().filter(|member| member.name != plain.name);
        record.overlays.extend(others.map(|member| (member.clone(), plain.name.clone())));
        for layout in [&mut record.layout].into_iter().chain(&mut record.windows_layout) {
            let offset = layout.offsets.remove(&field.name);
            layout.offsets.extend(offset.map(|offset| (plain.name.clone(), offset)));
        }
        api.types.remove(&field.ty.to_string());
        *field = plain.clone();
    }
    api.types.insert(name.to_owned(), Definition::Record(record));
}

/// The plain names that stand for one symbol in every header that has them. A header that came
/// after a name was released has no say.
fn settled_renames(apis: &[(Version, &Api)], released: Version) -> BTreeMap<String, String> {
    let mut symbols: BTreeMap<&String, BTreeSet<&String>> = BTreeMap::new();
    for (version, api) in apis {
        for (name, symbol) in &api.renames {
            if *version <= released || !symbols.contains_key(name) {
                symbols.entry(name).or_default().insert(symbol);
            }
        }
    }
    let settled = symbols.into_iter().filter(|(_, symbols)| symbols.len() == 1);
    settled
        .filter_map(|(name, symbols)| Some((name.clone(), (*symbols.first()?).clone())))
        .collect()
}
