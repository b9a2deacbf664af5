//! Judges the C compiler's answers, one header at a time and then all together.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};

use super::coverage;
use super::questions::{Asker, Question, Questions};
use crate::api::{Api, Aspect};
use crate::bindings::Bindings;
use crate::compiler::Compiler;
use crate::headers::{Header, Role};
use crate::known;
use crate::libraries;
use crate::module::Module;
use crate::source::Source;

/// One header, as one compiler sees it.
pub struct Examined<'a> {
    pub header: &'a Header,
    pub compiler: &'a Compiler,
    pub questions: Questions,
    pub answers: Vec<i64>,
    is_newest: bool,
}

pub fn examine<'a>(
    bindings: &Bindings,
    header: &'a Header,
    source: &Source,
    compiler: &'a Compiler,
    is_newest: bool,
) -> Result<Examined<'a>> {
    let context = || format!("{header} for {}", compiler.target);
    let mut questions = Asker {
        header,
        inventory: &compiler.inventory(source).with_context(context)?,
        api: &bindings.0[&Module::of(header)],
        on_windows: compiler.is_for_windows(),
        is_newest,
        questions: Questions::default(),
    }
    .ask();
    if header.role != Role::Between {
        for name in std::mem::take(&mut questions.unbound_macros) {
            if compiler.is_constant(source, &name)? {
                questions.missing.push(name);
            }
        }
    }
    let expressions = questions.asked.iter().map(|question| question.expression.as_str());
    let answers = compiler.evaluate(source, expressions).with_context(context)?;
    Ok(Examined { header, compiler, questions, answers, is_newest })
}

/// Each remark, which reads `item: text`, and the headers that give rise to it.
pub type Remarks = BTreeMap<String, BTreeSet<String>>;

#[derive(Debug, Default)]
pub struct Findings {
    /// Where the bindings are wrong.
    pub problems: Remarks,
    /// What a version that is not pinned adds. A program that uses the bindings is not harmed.
    pub notes: Remarks,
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

    fn object(&mut self, problem: String, place: &str) {
        self.problems.entry(problem).or_default().insert(place.to_owned());
    }

    fn note(&mut self, note: String, place: &str) {
        self.notes.entry(note).or_default().insert(place.to_owned());
    }

    fn judge(&mut self, examined: &Examined<'_>, api: &Api) {
        let Examined { header, compiler, questions, answers, .. } = examined;
        let place = format!("{header} for {}", compiler.target);
        for item in &questions.missing {
            let remark = format!("{item}: in C, but not in the bindings");
            match header.role {
                Role::Source => self.object(remark, &place),
                // It came and went between two sources. The module's docs list it as not bound.
                Role::Between => {}
                Role::Installed => self.note(remark, &place),
            }
        }
        for function in &questions.skipped {
            self.object(format!("{function}: {}", coverage::NOT_COMPARED), &place);
        }
        let is_source = header.role == Role::Source;
        for (question, &answer) in questions.asked.iter().zip(answers) {
            let Question { item, aspect, expected, .. } = question;
            let is_name = matches!(aspect, Aspect::Symbol | Aspect::Type) && !item.contains('.');
            let name = || (Module::of(header), item.clone());
            if answer == *expected {
                self.confirmed_names.extend(is_name.then(name));
                continue;
            }
            if question.may_differ {
                continue;
            }
            let is_known = known::difference(item).is_some_and(|known| known.aspect == *aspect);
            let what = format!("{aspect:?}").to_lowercase();
            let remark = match &question.sides {
                Some((c, rust)) => {
                    format!("{item}: the {what} is `{c}` in C, but `{rust}` in Rust")
                }
                None => format!("{item}: the {what} is {answer} in C, but {expected} in Rust"),
            };
            if is_name
                && header.version > header.library.released
                && self.confirmed_names.contains(&name())
            {
                // A released name keeps its meaning when a later header moves it.
            } else if !is_source && known::INTERIM_VALUES.contains(&(item, answer)) {
                self.note(remark, &place);
            } else if header.version < known::RENUMBERED_IN
                && [answer, *expected].iter().all(|&value| known::is_renumbered(item, value))
            {
                // The bindings' docs warn of each.
            } else if is_known && answer < *expected && !examined.is_newest {
                self.excused.insert(item.clone());
            } else if !is_source && is_addition(question, answer, is_known, questions) {
                self.note(remark, &place);
            } else {
                self.object(remark, &place);
            }
        }
        if header.role != Role::Installed && header.library != libraries::OPENCL {
            self.judge_versions(examined, api, &place);
        }
    }

    /// Checks the versions that each function is marked as being in.
    fn judge_versions(
        &mut self,
        Examined { header, questions, .. }: &Examined<'_>,
        api: &Api,
        place: &str,
    ) {
        let version = header.version;
        for (name, function) in &api.functions {
            let (since, until) = (function.since, function.until.unwrap_or(version));
            let problem = if questions.declared.contains(name) {
                if version < since {
                    format!("in C already, but marked as since {since}")
                } else if version > until {
                    format!("still in C, but marked as until {until}")
                } else {
                    continue;
                }
            } else if version == since {
                format!("not in C yet, but marked as since {since}")
            } else if function.until == Some(version) {
                format!("not in C, but marked as until {until}")
            } else if header.role == Role::Between {
                // A release between two sources may lack a function for a while. Its docs say so.
                continue;
            } else if header.library.is_separate() && (since..=until).contains(&version) {
                format!("not in C, but marked as in {since} to {until}")
            } else {
                continue;
            };
            self.object(format!("{name}: {problem}"), place);
        }
    }

    /// Adds what shows only when `examined` covers every supported header: an item that is in none
    /// of them, a plain name that should be bound, and a known difference that explains too much.
    pub fn add_whole(&mut self, bindings: &Bindings, examined: &[Examined<'_>]) {
        for problem in coverage::unconfirmed(bindings, examined) {
            self.object(problem, "every header");
        }
        let mut agreed = BTreeSet::new();
        let mut excused = BTreeSet::new();
        for Examined { header, questions, answers, .. } in examined {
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
            self.object(format!("{item}: {value} in Rust, but less in C"), "every header");
        }
        for item in known::DIFFERENCES.iter().flat_map(|difference| difference.items) {
            if !self.excused.contains(*item) {
                self.object(
                    format!("{item}: listed as a known difference, but does not differ"),
                    "every header",
                );
            }
        }

        for (module, api) in &bindings.0 {
            let own: Vec<_> =
                examined.iter().filter(|one| Module::of(one.header) == *module).collect();
            let mut symbols: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
            for (name, symbol) in own.iter().flat_map(|one| &one.questions.symbols) {
                symbols.entry(name).or_default().insert(symbol);
            }
            for (name, symbols) in symbols {
                if symbols.len() == 1 && !symbols.contains(name) && !api.renames.contains_key(name)
                {
                    self.object(
                        format!("{name}: a name for {symbols:?} in C, but not in the bindings"),
                        "every header",
                    );
                }
            }
        }
    }
}

/// Whether an answer that is not the bindings' only shows that another version has more to offer.
fn is_addition(question: &Question, answer: i64, is_known: bool, questions: &Questions) -> bool {
    let Question { item, aspect, expected, sides, .. } = question;
    match (aspect, sides) {
        (Aspect::Value, None) => (is_known || known::is_sentinel(item)) && answer > *expected,
        (Aspect::Size, None) => is_known,
        // A plain name stands for a new symbol or struct, and the bindings keep the old one.
        (Aspect::Symbol | Aspect::Type, Some((in_c, _))) if !item.contains('.') => {
            in_c.split(' ').any(|word| questions.missing.iter().any(|new| new == word))
        }
        _ => false,
    }
}
