//! Has rustc confirm that the bindings are what `verify` read them to be.
//!
//! Every number and type that was put to the C compiler is asserted once more, in a crate that
//! uses cuda-sys through its public paths.

use std::fmt::{self, Write};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::api::{Api, Definition, Type, Value};
use crate::bindings::Bindings;
use crate::libraries::LIBRARIES;
use crate::support::root;

pub fn confirm(bindings: &Bindings) -> Result<()> {
    let mut source = "#![allow(warnings)]\nfn same<T>(_: T, _: T) {}\n".to_owned();
    for (module, api) in &bindings.0 {
        writeln!(source, "mod {} {{", module.folder())?;
        writeln!(
            source,
            "use core::{{ffi::*, mem::offset_of}};\nuse cuda_sys::{}::*;",
            module.path()
        )?;
        write_claims(&mut source, api)?;
        writeln!(source, "}}")?;
    }

    let sh = Shell::new()?;
    let folder = sh.create_dir(root().join("target/verify"))?;
    sh.change_dir(&folder);
    sh.write_file("src/lib.rs", source)?;
    let features = LIBRARIES.iter().filter(|it| it.is_separate()).map(|it| it.module);
    let features: Vec<_> = features.chain(["opencl"]).collect();
    sh.write_file(
        "Cargo.toml",
        format!(
            "[workspace]\n[package]\nname = \"claims\"\nedition = \"2024\"\n[dependencies]\n\
         cuda-sys = {{ path = \"../../cuda-sys\", features = {features:?} }}\n"
        ),
    )?;
    sh.copy_file(root().join("Cargo.lock"), "Cargo.lock")?;
    let check = || {
        let check = cmd!(sh, "cargo check --quiet --message-format short --target-dir target");
        check.env("CARGO_INCREMENTAL", "0").ignore_status()
    };
    // Only the first run has crates to download.
    let is_fetched = cmd!(sh, "cargo fetch --offline").quiet().ignore_stderr().run().is_ok();
    let output = check().args(is_fetched.then_some("--offline")).output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let complaint: Vec<_> = complaint.lines().take(20).collect();
    ensure!(
        output.status.success(),
        "rustc does not see the bindings as they are written (in {}):\n{}",
        folder.display(),
        complaint.join("\n")
    );
    Ok(())
}

fn write_claims(out: &mut String, api: &Api) -> fmt::Result {
    let mut numbers = Vec::new();
    let mut types = Vec::new();
    for (name, definition) in &api.types {
        match definition {
            Definition::Alias(target) => {
                types.push(format!("|x: *const {name}| -> *const {target} {{ x }}"))
            }
            Definition::Enum(definition) => {
                numbers.push((format!("size_of::<{name}>()"), 4));
                let variants = definition.variants.iter();
                numbers.extend(
                    variants.map(|(variant, value)| (format!("{name}::{variant}.0"), *value)),
                );
            }
            Definition::Record(record) => {
                let layout = record
                    .windows_layout
                    .as_ref()
                    .filter(|_| cfg!(windows))
                    .unwrap_or(&record.layout);
                numbers.push((format!("size_of::<{name}>()"), layout.size as i64));
                numbers.push((format!("align_of::<{name}>()"), layout.align as i64));
                for field in &record.fields {
                    let offset =
                        layout.offsets.get(&field.name).map_or(-1, |&offset| offset as i64);
                    numbers.push((format!("offset_of!({name}, {})", field.name), offset));
                    let inner = if record.unaligned.contains(&field.name) { ".0" } else { "" };
                    types
                        .push(format!("|x: {name}| -> {} {{ x.{}{inner} }}", field.ty, field.name));
                }
            }
            Definition::Opaque => {}
        }
    }
    for (name, constant) in &api.constants {
        let fields = api.record(&constant.ty).into_iter().flat_map(|record| &record.fields);
        let parts = match &constant.value {
            Value::Fields(values) => fields
                .zip(values)
                .map(|(it, value)| (format!("{name}.{}", it.name), &it.ty, value))
                .collect(),
            value => vec![(name.clone(), &constant.ty, value)],
        };
        for (place, ty, value) in parts {
            numbers.push(match (api.resolve(ty), value) {
                (Type::Pointer { .. }, &Value::Integer(value)) => {
                    (format!("unsafe {{ core::mem::transmute::<_, i64>({place}) }}"), value)
                }
                (_, &Value::Integer(value))
                    if matches!(api.definition(ty), Some((_, Definition::Enum(_)))) =>
                {
                    (format!("{place}.0"), value)
                }
                (_, &Value::Integer(value)) => (place, value),
                _ => (format!("{place} == {value}"), 1),
            });
        }
    }
    for (name, function) in &api.functions {
        let parameters: Vec<_> =
            function.parameters.iter().map(|field| field.ty.to_string()).collect();
        types.push(format!(
            "{name} as unsafe fn({}) -> {}",
            parameters.join(", "),
            function.returns
        ));
    }
    // Each function has a type of its own, so only two names of one function are the same.
    types.extend(api.renames.iter().map(|(name, symbol)| format!("crate::same({name}, {symbol})")));

    for (expression, value) in numbers {
        writeln!(out, "const _: () = assert!(({expression}) as i64 == {value});")?;
    }
    for claim in types {
        writeln!(out, "const _: () = {{ unsafe fn claim() {{ {claim}; }} }};")?;
    }
    Ok(())
}
