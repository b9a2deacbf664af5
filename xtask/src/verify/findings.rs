//! Judges the C compiler's answers, one header at a time and then all together.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};

use super::compiler::Compiler;
use super::questions::{Asker, Aspect, Questions};
use crate::api::{Api, Definition};
use crate::bindings::Bindings;
use crate::headers::Header;
use crate::known;
use crate::libraries;
use crate::module::Module;

/// One header, as one compiler sees it.
pub struct Examined<'a> {
    pub header: &'a Header,
    pub compiler: &'a Compiler,
    pub questions: Questions,
    pub answers: Vec<i64>,
}

pub fn examine<'a>(
    bindings: &Bindings,
    header: &'a Header,
    compiler: &'a Compiler,
    is_newest: bool,
) -> Result<Examined<'a>> {
    let context = || format!("{header} for {}", compiler.target);
    let questions = Asker {
        header,
        inventory: &compiler.inventory(header).with_context(context)?,
        api: &bindings.0[&Module::of(header)],
        on_windows: compiler.is_for_windows(),
        is_newest,
        questions: Questions::default(),
    }
    .ask();
    let expressions = questions.asked.iter().map(|question| question.expression.as_str());
    let answers = compiler.evaluate(header, expressions).with_context(context)?;
    Ok(Examined { header, compiler, questions, answers })
}

#[derive(Debug, Default)]
pub struct Findings {
    /// Each problem, and the headers that show it.
    pub problems: BTreeMap<String, BTreeSet<String>>,
    /// The items of the known differences that were met.
    pub excused: BTreeSet<String>,
    /// The plain names of functions and types that some header has confirmed.
    confirmed_names: BTreeSet<(Module, String)>,
}

impl Findings {
    /// Everything in which a header disagrees with the bindings. `examined` is oldest first.
    pub fn of(bindings: &Bindings, examined: &[Examined<'_>]) -> Self {
        let mut findings = Self::default();
        for one in examined {
            findings.judge(one, &bindings.0[&Module::of(one.header)]);
        }
        findings
    }

    fn note(&mut self, problem: String, place: impl ToString) {
        self.problems.entry(problem).or_default().insert(place.to_string());
    }

    fn judge(
        &mut self,
        Examined { header, compiler, questions, answers }: &Examined<'_>,
        api: &Api,
    ) {
        let place = format!("{header} for {}", compiler.target);
        for item in &questions.missing {
            self.note(format!("{item}: in C, but not in the bindings"), &place);
        }
        for (question, &answer) in questions.asked.iter().zip(answers) {
            let (item, expected) = (&question.item, question.expected);
            let aspect = format!("{:?}", question.aspect).to_lowercase();
            let may_grow =
                matches!(question.aspect, Aspect::Size | Aspect::Alignment | Aspect::Value);
            let is_name =
                matches!(question.aspect, Aspect::Symbol | Aspect::Type) && !item.contains('.');
            let name = (Module::of(header), item.clone());
            match &question.sides {
                _ if answer == expected => self.confirmed_names.extend(is_name.then_some(name)),
                // A released name keeps its meaning when a later header moves it.
                _ if is_name
                    && header.version > known::FIRST_RELEASE
                    && self.confirmed_names.contains(&name) => {}
                Some((c, rust)) => self.note(
                    format!("{item}: the {aspect} is `{c}` in C, but `{rust}` in Rust"),
                    &place,
                ),
                None if may_grow && answer < expected && known::difference(item).is_some() => {
                    self.excused.insert(item.clone());
                }
                None => self.note(
                    format!("{item}: the {aspect} is {answer} in C, but {expected} in Rust"),
                    &place,
                ),
            }
        }
        for (name, function) in api.functions.iter().filter(|_| header.library != libraries::OPENCL)
        {
            let (since, is_declared) = (function.since, questions.declared.contains(name));
            if is_declared && header.version < since {
                self.note(format!("{name}: in C already, but marked as since {since}"), &place);
            } else if !is_declared && header.version == since {
                self.note(format!("{name}: not in C yet, but marked as since {since}"), &place);
            }
        }
    }

    /// Adds what shows only when `examined` covers every supported header: an item that is in none
    /// of them, a plain name that should be bound, and a known difference that explains too much.
    pub fn add_whole(&mut self, bindings: &Bindings, examined: &[Examined<'_>]) {
        let mut declared: BTreeMap<_, BTreeSet<&String>> = BTreeMap::new();
        let mut agreed = BTreeSet::new();
        let mut excused = BTreeSet::new();
        for Examined { header, questions, answers, .. } in examined {
            declared.entry(header.library).or_default().extend(&questions.declared);
            for (question, &answer) in questions.asked.iter().zip(answers) {
                if self.excused.contains(&question.item) {
                    let set = if answer == question.expected { &mut agreed } else { &mut excused };
                    set.insert((
                        header.library,
                        &question.item,
                        question.aspect,
                        question.expected,
                    ));
                }
            }
        }
        for (_, item, _, value) in excused.difference(&agreed) {
            self.note(format!("{item}: {value} in Rust, but less in C"), "every header");
        }
        for item in known::DIFFERENCES.iter().flat_map(|difference| difference.items) {
            if !self.excused.contains(*item) {
                self.note(
                    format!("{item}: listed as a known difference, but does not differ"),
                    "every header",
                );
            }
        }

        for (module, api) in &bindings.0 {
            let own: Vec<_> =
                examined.iter().filter(|one| Module::of(one.header) == *module).collect();
            let Some(first) = own.first() else { continue };
            for item in items(api).filter(|item| !declared[&first.header.library].contains(item)) {
                self.note(format!("{item}: in the bindings, but not in C"), "every header");
            }
            let mut symbols: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
            for (name, symbol) in own.iter().flat_map(|one| &one.questions.symbols) {
                symbols.entry(name).or_default().insert(symbol);
            }
            for (name, symbols) in symbols {
                if symbols.len() == 1 && !symbols.contains(name) && !api.renames.contains_key(name)
                {
                    self.note(
                        format!("{name}: a name for {symbols:?} in C, but not in the bindings"),
                        "every header",
                    );
                }
            }
        }
    }
}

/// Every item of `api`, named as in [`Questions::declared`].
fn items(api: &Api) -> impl Iterator<Item = String> {
    let names = api.types.keys().chain(api.constants.keys());
    let names = names.chain(api.functions.keys()).chain(api.renames.keys());
    let members = api.types.iter().flat_map(|(name, definition)| match definition {
        Definition::Enum(definition) => {
            definition.variants.iter().map(|(name, _)| name.clone()).collect()
        }
        Definition::Record(record) => {
            record.fields.iter().map(|field| format!("{name}.{}", field.name)).collect()
        }
        Definition::Alias(_) | Definition::Opaque => Vec::new(),
    });
    names.cloned().chain(members)
}
