//! Separates what the runtime's two majors share from what each has alone.

use std::collections::BTreeSet;

use super::merge::{keep_plain_fields_of, merge_enums};
use crate::api::{Api, Definition, Type};
use crate::known::is_reserved;

/// Moves what is ABI-identical in `old` and `new` out of both, and returns it.
///
/// `released` is `new` as it was at the first release. A type that was shared then stays shared,
/// since what a later minor does to it is compatible with the earlier minors.
pub fn take_shared(old: &mut Api, new: &mut Api, mut released: Api) -> Api {
    for (name, definition) in &old.types {
        if let Definition::Record(record) = definition {
            keep_plain_fields_of(new, name, record);
            keep_plain_fields_of(&mut released, name, record);
        }
    }
    let different = different_types(old, &new.clone().with(&released));
    let is_shared = |ty: &Type| ty.mentions().iter().all(|name| !different.contains(name));
    let mut shared = Api::default();

    for (name, function) in &new.functions {
        if let Some(first) = old.functions.get(name)
            && old.canonical(&first.ty()) == new.canonical(&function.ty())
            && is_shared(&function.ty())
        {
            let function = crate::api::Function { since: first.since, ..function.clone() };
            shared.functions.insert(name.clone(), function);
        }
    }
    for (name, symbol) in &new.renames {
        if old.renames.get(name) == Some(symbol) && shared.functions.contains_key(symbol) {
            shared.renames.insert(name.clone(), symbol.clone());
        }
    }
    for (name, constant) in &new.constants {
        if old.constants.get(name) == Some(constant) {
            shared.constants.insert(name.clone(), constant.clone());
        }
    }
    // A shared item brings along the types that only the newer major has names for.
    let in_both = |name: &&String| old.types.contains_key(*name) && !different.contains(*name);
    let mut pending: Vec<_> = new.types.keys().filter(in_both).cloned().collect();
    pending.extend(shared.functions.values().flat_map(|function| function.ty().mentions()));
    while let Some(name) = pending.pop() {
        let Some(mut definition) = new.types.remove(&name) else {
            continue;
        };
        if let (Some(Definition::Enum(first)), Definition::Enum(last)) =
            (old.types.remove(&name), &mut definition)
        {
            *last = merge_enums(&first, last);
        }
        pending.extend(definition.mentions());
        shared.types.insert(name, definition);
    }
    for api in [old, new] {
        api.functions.retain(|name, _| !shared.functions.contains_key(name));
        api.renames.retain(|name, _| !shared.renames.contains_key(name));
        api.constants.retain(|name, _| !shared.constants.contains_key(name));
    }
    shared
}

/// The types that one definition cannot serve in both majors, and all that are made of them.
fn different_types(old: &Api, new: &Api) -> BTreeSet<String> {
    let differs = |name: &&String| old.types.contains_key(*name) && !serves_both(old, new, name);
    let mut different: BTreeSet<_> = new.types.keys().filter(differs).cloned().collect();
    loop {
        let count = different.len();
        for (name, definition) in old.types.iter().chain(&new.types) {
            if definition.mentions().iter().any(|part| different.contains(part)) {
                different.insert(name.clone());
            }
        }
        if different.len() == count {
            return different;
        }
    }
}

/// Whether the newer definition only gives meaning to room that the older one left unused.
fn serves_both(old: &Api, new: &Api, name: &str) -> bool {
    match (&old.types[name], &new.types[name]) {
        (Definition::Alias(a), Definition::Alias(b)) => old.canonical(a) == new.canonical(b),
        (Definition::Enum(_), Definition::Enum(_)) | (Definition::Opaque, Definition::Opaque) => {
            true
        }
        (Definition::Record(a), Definition::Record(b)) => {
            (a.layout.size, a.layout.align) == (b.layout.size, b.layout.align)
                && a.fields.iter().filter(|field| !is_reserved(&field.name)).all(|field| {
                    let kept = b.fields.iter().find(|kept| kept.name == field.name);
                    kept.is_some_and(|kept| old.canonical(&field.ty) == new.canonical(&kept.ty))
                        && a.layout.offsets.get(&field.name) == b.layout.offsets.get(&field.name)
                })
        }
        _ => false,
    }
}
