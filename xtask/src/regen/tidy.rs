//! Makes one header's API complete, and gives its types names that later headers will not disturb.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};

use super::packing;
use super::read::Macros;
use crate::api::{Api, Constant, Definition, Type, Value};
use crate::known;
use crate::libraries;

pub fn tidy(api: &mut Api, macros: &Macros, library: &libraries::Library) -> Result<()> {
    api.functions.retain(|name, _| known::is_bindable_function(name));
    api.types.retain(|name, _| !known::is_unbound_type(name));
    if !library.is_separate() {
        // Our `stddef.h` has it, for other libraries.
        api.types.remove("wchar_t");
    }
    // `values` binds a separate library's constants.
    api.constants.retain(|name, _| !library.is_separate() && is_public(name));
    for (name, body) in macros {
        if library.is_separate() {
            add_other_name(api, name, body);
        } else if is_public(name) {
            add_other_name(api, name, body);
            add_cast(api, name, body).with_context(|| format!("cannot bind the macro {name}"))?;
        }
    }
    api.renames.retain(|name, symbol| name != symbol);
    // cuFile declares a symbol, and then makes its name a macro for a later one.
    api.functions.retain(|name, _| !api.renames.contains_key(name));
    if !library.on_windows {
        // The module still compiles there, and its layout asserts must hold with a 32-bit `long`.
        api.replace_types(|name| match name {
            "c_long" => Some(Type::named("i64")),
            "c_ulong" => Some(Type::named("u64")),
            _ => None,
        });
    }
    if library == libraries::OPENCL {
        keep_opencl_events(api);
    }
    name_enums_after_typedefs(api, library);
    name_nested_records_after_fields(api);
    packing::complete_layouts(api);
    Ok(())
}

fn is_public(name: &str) -> bool {
    ["cu", "CU", "nvrtc", "NVRTC", "CL_"].iter().any(|prefix| name.starts_with(prefix))
}

/// Adds a macro that is another name for a function, a type or an enum's constant.
fn add_other_name(api: &mut Api, name: &str, body: &[String]) {
    let words: Vec<_> = body.iter().map(String::as_str).collect();
    match words[..] {
        [target] | [_, "(", target, ")"] if api.functions.contains_key(target) => {
            api.renames.insert(name.to_owned(), target.to_owned());
        }
        [target] if api.types.contains_key(target) => {
            api.types.insert(name.to_owned(), Definition::Alias(Type::named(target)));
        }
        [target] => {
            for definition in api.types.values_mut() {
                if let Definition::Enum(definition) = definition
                    && let Some(&(_, value)) = definition.variants.iter().find(|(v, _)| v == target)
                {
                    definition.variants.push((name.to_owned(), value));
                }
            }
        }
        _ => {}
    }
}

/// Adds a macro with a cast, which bindgen drops, or a complement, which it mistypes.
fn add_cast(api: &mut Api, name: &str, body: &[String]) -> Result<()> {
    let words: Vec<_> = body.iter().map(String::as_str).collect();
    match words[..] {
        ["(", "~", "0u" | "0U", ")"] => {
            let constant =
                Constant { ty: Type::named("u32"), value: Value::Integer(u32::MAX.into()) };
            api.constants.insert(name.to_owned(), constant);
        }
        ["(", "(", ref cast @ .., ")"] if !name.starts_with("CL_") => {
            let (ty, operand) = match cast {
                ["void", "*", ")", operand @ ..] => (Type::void_pointer(), operand),
                ["int", ")", operand @ ..] => (Type::named("c_int"), operand),
                [ty, ")", operand @ ..] => (Type::named(ty), operand),
                _ => return Ok(()),
            };
            let operand = operand.concat();
            let value = match (api.constants.get(&operand), operand.strip_prefix("0x")) {
                (Some(constant), _) => constant.value.clone(),
                (None, Some(digits)) => Value::Integer(i64::from_str_radix(digits, 16)?),
                (None, None) => Value::Integer(operand.parse()?),
            };
            api.constants.insert(name.to_owned(), Constant { ty, value });
        }
        _ => {}
    }
    Ok(())
}

fn keep_opencl_events(api: &mut Api) {
    api.functions.retain(|name, function| {
        let listed = known::OPENCL_FUNCTIONS.iter().find(|(listed, _)| listed == name);
        listed.map(|&(_, since)| function.since = since).is_some()
    });
    api.constants.retain(|name, constant| {
        let Value::Integer(value) = constant.value else { return false };
        let ty = known::opencl_constant_type(name, value);
        ty.map(|ty| constant.ty = Type::named(ty)).is_some()
    });
    api.renames.clear();
    // cl_ulong is in no signature, but it is what a profiling query writes.
    let mut pending = vec!["cl_ulong".to_owned()];
    pending.extend(api.functions.values().flat_map(|function| function.ty().mentions()));
    pending.extend(api.constants.values().flat_map(|constant| constant.ty.mentions()));
    let mut needed = BTreeSet::new();
    while let Some(name) = pending.pop() {
        if let Some(definition) = api.types.get(&name)
            && needed.insert(name)
        {
            pending.extend(definition.mentions());
        }
    }
    api.types.retain(|name, _| needed.contains(name));
}

/// Defines `typedef enum tag { .. } name` as `name`, and leaves `tag` as an alias.
fn name_enums_after_typedefs(api: &mut Api, library: &libraries::Library) {
    let is_status = |name: &str| library.status.is_some_and(|[status, ..]| status == name);
    let mut names = BTreeMap::new();
    for (name, definition) in &api.types {
        if let Definition::Alias(Type::Named(tag)) = definition
            && let Some(Definition::Enum(_)) = api.types.get(tag)
            && (tag.ends_with("_enum")
                || *name == format!("{tag}_t") && library.is_separate()
                || is_status(name))
        {
            names.entry(tag.clone()).or_insert(name.clone());
        }
    }
    rename(api, &names);
    for (tag, name) in names {
        api.types.insert(tag, Definition::Alias(Type::Named(name)));
    }
}

/// bindgen numbers the unnamed types inside a record, so a new member would renumber the rest.
fn name_nested_records_after_fields(api: &mut Api) {
    let is_numbered = |name: &str| name.contains("_bindgen_ty_");
    loop {
        let mut names = BTreeMap::new();
        for (parent, definition) in api.types.iter().filter(|(name, _)| !is_numbered(name)) {
            let Definition::Record(record) = definition else {
                continue;
            };
            for field in &record.fields {
                for nested in field.ty.mentions().into_iter().filter(|name| is_numbered(name)) {
                    let field = field.name.trim_start_matches("__bindgen_");
                    names.entry(nested).or_insert(format!("{parent}_{field}"));
                }
            }
        }
        if names.is_empty() {
            return;
        }
        rename(api, &names);
    }
}

fn rename(api: &mut Api, names: &BTreeMap<String, String>) {
    for (old, new) in names {
        if let Some(definition) = api.types.remove(old) {
            api.types.insert(new.clone(), definition);
        }
    }
    api.replace_types(|name| names.get(name).map(|new| Type::named(new)));
}

pub fn note_windows_layouts(api: &mut Api, windows: Api) {
    for (name, on_windows) in windows.types {
        if let Definition::Record(on_windows) = on_windows
            && let Some(Definition::Record(record)) = api.types.get_mut(&name)
            && record.layout != on_windows.layout
        {
            record.windows_layout = Some(on_windows.layout);
        }
    }
}
