//! Wrong signatures, fields and constants in every module, for each major of CUDA.

use std::collections::BTreeSet;
use std::fs;

use xshell::Shell;

use super::*;
use crate::api::{Api, Field, Type, Value};
use crate::fetch::{self, cuda_major};
use crate::known;
use crate::libraries::{LIBRARIES, OPENCL};

/// The newest header of each library that the bindings were made from, for each major of CUDA.
fn newest_of_each_major() -> Option<Vec<Header>> {
    let all = headers::listed().unwrap();
    let mut chosen = Vec::new();
    for library in LIBRARIES {
        for major in [12, 13] {
            let wheel = library.wheels.iter().rfind(|wheel| cuda_major(wheel) == major);
            let is_it = |header: &&Header| match wheel {
                Some(wheel) => header.include == fetch::headers::folder(wheel),
                None => header.version.major == major || library == OPENCL && major == 13,
            };
            let own = all
                .iter()
                .filter(|header| header.library == library && header.role == Role::Source);
            chosen.extend(own.into_iter().rfind(is_it).cloned());
        }
    }
    if chosen.iter().any(|header| !header.path().exists()) {
        not_run("the headers, from `cargo xtask fetch`");
        return None;
    }
    Some(chosen)
}

/// Gives every function one more parameter, moves every field, and changes every whole number.
fn plant_everywhere(api: &mut Api) {
    // Lower, since an older header may have a lower sentinel, and not a higher one.
    const CHANGE: i64 = 1_000_003;
    for function in api.functions.values_mut() {
        function.parameters.push(Field { name: "planted".to_owned(), ty: Type::named("f64") });
    }
    for constant in api.constants.values_mut() {
        if let Value::Integer(value) = &mut constant.value {
            *value = value.wrapping_sub(CHANGE);
        }
    }
    for definition in api.types.values_mut() {
        match definition {
            Definition::Enum(definition) => {
                for (_, value) in &mut definition.variants {
                    *value -= CHANGE;
                }
            }
            Definition::Record(record) => {
                for offset in record.layout.offsets.values_mut() {
                    *offset += 1;
                }
            }
            Definition::Alias(_) | Definition::Opaque => {}
        }
    }
}

#[test]
fn objects_to_every_wrong_signature_field_and_constant_of_each_module_and_major() {
    let Some(headers) = newest_of_each_major() else { return };
    // OpenCL is the same for both majors.
    assert_eq!(headers.len(), 2 * LIBRARIES.len() - 1);
    let mut bindings = Bindings::parse(&bindings::committed_files().unwrap()).unwrap();
    bindings.0.values_mut().for_each(plant_everywhere);
    let compiler = Compiler::host().unwrap();

    for header in &headers {
        let api = &bindings.0[&Module::of(header)];
        let inventory = compiler.inventory(&Source::new(header).unwrap()).unwrap();
        let problems = problems_with(&bindings, header).unwrap();
        let objected = |what: &str| -> BTreeSet<&str> {
            problems.iter().filter_map(|problem| Some(problem.split_once(what)?.0)).collect()
        };

        let signatures = objected(": the signature is");
        let in_this_version = api.functions.iter().filter(|(name, function)| {
            if header.library.is_separate() {
                (function.since..=function.until.unwrap_or(header.version))
                    .contains(&header.version)
            } else {
                inventory.words.contains(*name)
            }
        });
        let functions: BTreeSet<_> = in_this_version.map(|(name, _)| name.as_str()).collect();
        assert!(!functions.is_empty(), "{header}");
        assert_eq!(
            Vec::from_iter(signatures.symmetric_difference(&functions)),
            [&""; 0],
            "{header}"
        );

        let values = objected(": the value is");
        let constants =
            api.constants.iter().filter(|(_, it)| matches!(it.value, Value::Integer(_)));
        let constants =
            constants.map(|(name, _)| name.as_str()).chain(api.variants().map(|it| it.0));
        let in_enums: BTreeSet<_> =
            inventory.enums.values().flatten().map(String::as_str).collect();
        let mut constants: Vec<_> = constants.collect();
        constants.retain(|name| in_enums.contains(name) || inventory.macros.contains_key(*name));
        // An older header may have another value for these.
        constants
            .retain(|name| !known::is_version_macro(name) && known::difference(name).is_none());
        assert!(!constants.is_empty(), "{header}");
        constants.retain(|name| !values.contains(name));
        assert_eq!(constants, [""; 0], "{header}");

        let offsets = objected(": the offset is");
        for (record, members) in &inventory.records {
            let bound = api.record(&Type::named(record));
            for member in members
                .iter()
                .filter(|member| bound.is_some_and(|it| !it.is_reserved(&member.name)))
            {
                // A struct that has grown is reported by the name that the bindings have for it.
                let (name, _) = api.definition(&Type::named(record)).unwrap();
                let is_objected =
                    |name| offsets.contains(format!("{name}.{}", member.name).as_str());
                assert!(
                    is_objected(record) || is_objected(name),
                    "{header}: {record}.{}",
                    member.name
                );
            }
        }
    }
}

/// What `verify` finds in nvJitLink.h 13.0, with the occurrence of `old` at `index` replaced.
fn in_edited_nvjitlink(old: &str, index: usize, new: &str) -> Option<Vec<String>> {
    let is_it = |header: &Header| {
        header.library.module == "nvjitlink" && header.version == Version::new(13, 0)
    };
    let header = headers::listed().unwrap().into_iter().find(is_it).unwrap();
    let Ok(mut text) = fs::read_to_string(header.path()) else {
        not_run("the headers, from `cargo xtask fetch`");
        return None;
    };
    let (start, _) = text.match_indices(old).nth(index).unwrap();
    text.replace_range(start..start + old.len(), new);
    let folder = Shell::new().unwrap().create_temp_dir().unwrap();
    let header = Header { include: folder.path().to_owned(), ..header };
    fs::write(header.path(), text).unwrap();
    Some(problems_with(&edited_in("nvjitlink", &[]), &header).unwrap())
}

#[test]
fn objects_to_a_change_in_a_versioned_symbol_or_in_its_inline_function() {
    for (index, name) in
        ["__nvJitLinkCreate_13_0", "inline nvJitLinkResult nvJitLinkCreate"].iter().enumerate()
    {
        let Some(problems) = in_edited_nvjitlink("uint32_t numOptions", index, "double numOptions")
        else {
            return;
        };
        assert_eq!(problems.len(), 1, "{problems:#?}");
        assert!(problems[0].starts_with("nvJitLinkCreate: the signature is"), "{problems:#?}");
        assert!(problems[0].contains(name), "{problems:#?}");
    }
}

#[test]
fn objects_to_a_function_that_it_could_not_compare() {
    // This is valid C, in a form that the inventory does not read.
    let (old, new) = ("nvJitLinkResult nvJitLinkVersion(", "nvJitLinkResult (nvJitLinkVersion)(");
    let Some(problems) = in_edited_nvjitlink(old, 0, new) else { return };
    let expected = format!("nvJitLinkVersion: {}", coverage::NOT_COMPARED);
    assert!(problems.contains(&expected), "{problems:#?}");
}

#[test]
fn objects_to_a_reserved_field_that_no_header_agrees_with() {
    let Some(header) = cuda_h(Version::new(13, 5)) else { return };
    let mut bindings = edited(&[]);
    let driver = bindings.0.get_mut(&Module::DRIVER).unwrap();
    let Some(Definition::Record(record)) = driver.types.get_mut("CUmemPoolProps_st") else {
        panic!()
    };
    *record.layout.offsets.get_mut("reserved").unwrap() += 1;
    let compiler = Compiler::host().unwrap();
    let examined = [examine(&bindings, &header, &compiler, false)];
    let mut problems = coverage::unconfirmed(&bindings, &examined);
    problems.retain(|problem| problem.starts_with("CUmemPoolProps_st"));
    assert_eq!(
        problems,
        ["CUmemPoolProps_st.reserved: no header was found to agree with the bindings"]
    );
}
