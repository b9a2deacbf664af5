//! Makes sure that nothing in the bindings escaped the C compiler.

use std::collections::BTreeSet;

use super::findings::Examined;
use crate::api::{Api, Definition};
use crate::bindings::Bindings;
use crate::module::Module;

pub const NOT_COMPARED: &str = "in C, but `verify` did not compare it";

/// A problem for each item that no header has confirmed. `examined` covers every supported header.
pub fn unconfirmed(bindings: &Bindings, examined: &[Examined<'_>]) -> Vec<String> {
    let mut problems = Vec::new();
    for (module, api) in &bindings.0 {
        // Either major of the runtime may confirm what they share, and only its own the rest.
        let is_own = |one: &&Examined<'_>| {
            Module::of(one.header) == *module || Module::whole(one.header.library) == *module
        };
        let mut declared = BTreeSet::new();
        let mut confirmed = BTreeSet::new();
        for Examined { questions, answers, .. } in examined.iter().filter(is_own) {
            declared.extend(&questions.declared);
            for (question, &answer) in questions.asked.iter().zip(answers) {
                if answer == question.expected {
                    confirmed.extend(&question.confirms);
                }
            }
        }
        let shared = match module.major {
            Some(_) => items(&bindings.0[&Module::RUNTIME]),
            None => BTreeSet::new(),
        };
        for item in items(api).difference(&shared) {
            if !declared.contains(item) {
                problems.push(format!("{item}: in the bindings, but not in C"));
            } else if !confirmed.contains(item) && !api.types.contains_key(item) {
                problems.push(format!("{item}: no header was found to agree with the bindings"));
            }
        }
    }
    problems
}

/// Every item of `api`. A field is `Record.field`.
fn items(api: &Api) -> BTreeSet<String> {
    let names = api.constants.keys().chain(api.functions.keys()).chain(api.renames.keys());
    let mut items: BTreeSet<_> = names.cloned().collect();
    for (name, definition) in api.own_types() {
        items.insert(name.clone());
        match definition {
            Definition::Enum(definition) => {
                items.extend(definition.variants.iter().map(|(variant, _)| variant.clone()));
            }
            Definition::Record(record) => {
                let fields = record.fields.iter().filter(|field| !field.holds_bit_fields());
                items.extend(fields.map(|field| format!("{name}.{}", field.name)));
            }
            Definition::Alias(_) | Definition::Opaque => {}
        }
    }
    items
}
