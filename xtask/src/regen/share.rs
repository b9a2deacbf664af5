//! Makes a type that is one type in C one type in Rust, however many modules mention it.

use std::collections::BTreeMap;

use crate::api::{Api, Definition, Import};
use crate::libraries;
use crate::module::Module;

/// The types of `cuda-sys/src/opaque.rs`, which belong to no library.
const OPAQUE: [&str; 5] =
    ["CUeglStreamConnection_st", "FILE", "__half", "__nv_bfloat16", "wchar_t"];

/// Turns each type of `module`'s `api` that belongs to one of the `earlier` modules into an import.
pub fn import_all(api: &mut Api, module: Module, earlier: &BTreeMap<Module, Api>) {
    let used = module.library.used().map(Module::whole);
    let owners = if module.library == libraries::RUNTIME {
        vec![Module::DRIVER]
    } else if module.library.is_separate() {
        [Module::RUNTIME, Module::RUNTIME_13, Module::DRIVER].into_iter().chain(used).collect()
    } else {
        Vec::new()
    };
    for owner in owners {
        // cuBLASLt takes cuBLAS's enums behind `void *`, so no signature mentions them.
        let wanted = earlier[&owner].types.iter().filter(|(name, definition)| {
            api.types.contains_key(*name)
                || Some(owner) == used && matches!(definition, Definition::Enum(_))
        });
        let wanted = wanted.map(|(name, _)| name.clone()).collect();
        import(api, owner, &earlier[&owner], wanted);
    }
    for name in OPAQUE.into_iter().filter(|name| api.types.contains_key(*name)) {
        api.imports.insert(name.to_owned(), Import::Opaque);
    }
}

/// Imports the types in `pending`, and those that they are made of.
fn import(api: &mut Api, module: Module, owner: &Api, mut pending: Vec<String>) {
    while let Some(name) = pending.pop() {
        if let Some(definition) = owner.types.get(&name)
            && !api.imports.contains_key(&name)
        {
            pending.extend(definition.mentions());
            api.types.insert(name.clone(), definition.clone());
            let import = owner.imports.get(&name).copied().unwrap_or(Import::From(module));
            api.imports.insert(name, import);
        }
    }
}
