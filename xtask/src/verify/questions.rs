//! Turns each thing that a header declares into questions for the C compiler, each with the answer
//! that the bindings give.

use std::collections::{BTreeMap, BTreeSet};

use super::inventory::{Inventory, Member};
use super::spelling::Speller;
use crate::api::{Api, Definition, Layout, Record, Type};
use crate::headers::Header;
use crate::known;
use crate::libraries;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Aspect {
    Size,
    Alignment,
    Offset,
    Type,
    Value,
    Signature,
    Symbol,
}

#[derive(Debug)]
pub struct Question {
    pub item: String,
    pub aspect: Aspect,
    pub expression: String,
    pub expected: i64,
    /// What C and Rust each say, where the answer is only yes or no.
    pub sides: Option<(String, String)>,
}

#[derive(Debug, Default)]
pub struct Questions {
    pub asked: Vec<Question>,
    /// What the header declares and the bindings lack.
    pub missing: Vec<String>,
    /// The items of the bindings that the header declares. A member is `Record.member`.
    pub declared: BTreeSet<String>,
    /// The symbol that each function name calls.
    pub symbols: BTreeMap<String, String>,
}

pub struct Asker<'a> {
    pub header: &'a Header,
    pub inventory: &'a Inventory,
    pub api: &'a Api,
    pub on_windows: bool,
    /// Reserved fields shrink as they gain meaning, so only the newest header's are compared.
    pub is_newest: bool,
    pub questions: Questions,
}

impl<'a> Asker<'a> {
    pub fn ask(mut self) -> Questions {
        self.types();
        self.enums();
        self.records();
        self.functions();
        self.macros();
        if self.header.library == libraries::OPENCL {
            // Of OpenCL, only the core calls on events must be there.
            let is_event_call =
                |name: &str| name.contains("Event") && !name.starts_with("clEnqueue");
            let is_core = |name: &str| {
                name.ends_with(|c: char| c.is_ascii_lowercase()) && !name.contains('_')
            };
            self.questions.missing.retain(|name| is_event_call(name) && is_core(name));
        }
        self.questions
    }

    fn speller(&self) -> Speller<'a> {
        Speller { api: self.api, inventory: self.inventory }
    }

    fn number(&mut self, item: &str, aspect: Aspect, expression: String, expected: i64) {
        let item = item.to_owned();
        self.questions.asked.push(Question { item, aspect, expression, expected, sides: None });
    }

    fn yes(&mut self, item: &str, aspect: Aspect, expression: String, sides: (String, String)) {
        let (item, sides) = (item.to_owned(), Some(sides));
        self.questions.asked.push(Question { item, aspect, expression, expected: 1, sides });
    }

    /// Asks whether the C type `in_c`, declared as `declaration`, is the Rust type `ty`.
    fn same_type(&mut self, item: &str, aspect: Aspect, in_c: &str, declaration: &str, ty: &Type) {
        // A type that this header has no name for cannot be the one that it uses.
        let expression = self
            .speller()
            .spell(ty)
            .map_or("0".to_owned(), |ours| format!("__builtin_types_compatible_p({in_c}, {ours})"));
        self.yes(item, aspect, expression, (declaration.to_owned(), format!("{ty:#}")));
    }

    /// Notes that the header declares `name`, and whether the bindings have it.
    fn found<T>(&mut self, name: &str, bound: Option<T>) -> Option<T> {
        if bound.is_some() {
            self.questions.declared.insert(name.to_owned());
        } else {
            self.questions.missing.push(name.to_owned());
        }
        bound
    }

    fn types(&mut self) {
        let (api, inventory) = (self.api, self.inventory);
        for tag in inventory.tags.keys() {
            self.found(tag, api.types.get(tag));
        }
        for (name, declaration) in &inventory.typedefs {
            if self.found(name, api.types.get(name)).is_some() {
                self.same_type(
                    name,
                    Aspect::Type,
                    name,
                    declaration,
                    api.resolve(&Type::named(name)),
                );
            }
        }
    }

    fn enums(&mut self) {
        for (name, constants) in &self.inventory.enums {
            let Some((_, Definition::Enum(bound))) = self.api.definition(&Type::named(name)) else {
                self.questions.missing.push(format!("enum {name}"));
                continue;
            };
            self.number(name, Aspect::Size, format!("sizeof({})", self.speller().name(name)), 4);
            for constant in constants {
                let variant = bound.variants.iter().find(|(variant, _)| variant == constant);
                if let Some(&(_, value)) = self.found(constant, variant) {
                    self.variant(constant, bound.signed, value);
                }
            }
        }
    }

    /// An enum's signedness differs between targets, and its 32 bits do not.
    fn variant(&mut self, name: &str, signed: bool, value: i64) {
        let cast = if signed { "int" } else { "unsigned" };
        self.number(name, Aspect::Value, format!("({cast}){name}"), value);
    }

    fn layout(&self, record: &'a Record) -> &'a Layout {
        record.windows_layout.as_ref().filter(|_| self.on_windows).unwrap_or(&record.layout)
    }

    fn records(&mut self) {
        for (name, members) in &self.inventory.records {
            self.record(name, &self.speller().name(name), members, &Type::named(name));
        }
    }

    fn record(&mut self, item: &str, in_c: &str, members: &[Member], ty: &Type) {
        let Some((name, Definition::Record(record))) = self.api.definition(ty) else {
            return self.questions.missing.push(format!("struct or union {item}"));
        };
        self.questions.declared.insert(name.clone());
        let layout = self.layout(record);
        self.number(item, Aspect::Size, format!("sizeof({in_c})"), layout.size as i64);
        self.number(item, Aspect::Alignment, format!("_Alignof({in_c})"), layout.align as i64);
        for member in members {
            let item = format!("{item}.{}", member.name);
            let bound = self.member(name, record, &member.name);
            if known::is_reserved(&member.name) && !self.is_newest {
                continue;
            }
            let Some((offset, ty)) = bound else {
                self.questions.missing.push(item);
                continue;
            };
            let expression = format!("__builtin_offsetof({in_c}, {})", member.name);
            self.number(&item, Aspect::Offset, expression, offset as i64);
            let in_c = format!("__typeof__((({in_c} *)0)->{})", member.name);
            if member.members.is_empty() {
                self.same_type(&item, Aspect::Type, &in_c, &member.declaration, ty);
            } else {
                self.record(&item, &in_c, &member.members, ty);
            }
        }
    }

    /// The offset and type of the field that C calls `member`, looking inside anonymous members.
    fn member(
        &mut self,
        name: &str,
        record: &'a Record,
        member: &str,
    ) -> Option<(usize, &'a Type)> {
        let offsets = &self.layout(record).offsets;
        let overlays = record.overlays.iter().map(|(field, plain)| (field, plain));
        for (field, place) in record.fields.iter().map(|field| (field, &field.name)).chain(overlays)
        {
            let inside = if field.is_anonymous() {
                let nested = self.api.record(&field.ty)?;
                self.member(&field.ty.to_string(), nested, member)
            } else {
                // bindgen adds an underscore to a name that is a Rust keyword.
                let is_it = field.name == member || field.name.strip_suffix('_') == Some(member);
                is_it.then_some((0, &field.ty))
            };
            if let Some((offset, ty)) = inside {
                self.questions.declared.extend([name.to_owned(), format!("{name}.{}", field.name)]);
                return Some((offsets.get(place)? + offset, ty));
            }
        }
        None
    }

    fn functions(&mut self) {
        for (name, declaration) in &self.inventory.functions {
            // These are for the code that nvcc generates.
            if name.starts_with('_') {
                continue;
            }
            self.questions.symbols.insert(name.clone(), name.clone());
            if let Some(function) = self.found(name, self.api.functions.get(name)) {
                let in_c = format!("__typeof__(&{name})");
                self.same_type(name, Aspect::Signature, &in_c, declaration, &function.ty());
                self.symbol(name, name, name);
            }
        }
    }

    fn symbol(&mut self, name: &str, in_c: &str, bound: &str) {
        let expression = format!("__builtin_strcmp(EXPANDED({name}), \"{bound}\") == 0");
        self.yes(name, Aspect::Symbol, expression, (in_c.to_owned(), bound.to_owned()));
    }

    fn macros(&mut self) {
        let (api, inventory) = (self.api, self.inventory);
        let mut variants = BTreeMap::new();
        for definition in api.types.values() {
            if let Definition::Enum(bound) = definition {
                variants.extend(
                    bound.variants.iter().map(|(name, value)| (name, (bound.signed, *value))),
                );
            }
        }
        for (name, body) in &inventory.macros {
            if let Some(symbol) = body.iter().find(|word| inventory.functions.contains_key(*word)) {
                self.questions.symbols.insert(name.clone(), symbol.clone());
                if let Some(bound) = api.renames.get(name) {
                    self.questions.declared.insert(name.clone());
                    self.symbol(name, symbol, bound);
                }
            } else if let Some(constant) = api.constants.get(name) {
                self.questions.declared.insert(name.clone());
                self.number(name, Aspect::Value, name.clone(), constant.value);
                // A macro with a cast has a type of its own.
                if body.starts_with(&["(".to_owned(), "(".to_owned()]) {
                    let in_c = format!("__typeof__({name})");
                    self.same_type(name, Aspect::Type, &in_c, &body.concat(), &constant.ty);
                }
            } else if let Some(&(signed, value)) = variants.get(name) {
                self.questions.declared.insert(name.clone());
                self.variant(name, signed, value);
            } else {
                // Guards, attributes and calling conventions are not items.
                let is_item = !name.starts_with('_')
                    && !known::LEAKED_MACROS.contains(&name.as_str())
                    && body.first().is_some_and(|word| !word.starts_with("__"));
                if is_item && self.found(name, api.types.get(name)).is_some() {
                    let in_c = self.speller().name(&body.concat());
                    self.same_type(
                        name,
                        Aspect::Type,
                        &in_c,
                        &body.concat(),
                        api.resolve(&Type::named(name)),
                    );
                }
            }
        }
    }
}
