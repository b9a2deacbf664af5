//! Turns each thing that a header declares into questions for the C compiler, each with the answer
//! that the bindings give.

use std::collections::{BTreeMap, BTreeSet};

use super::inventory::{Inventory, Member};
use super::spelling::Speller;
use crate::api::{Api, Aspect, Constant, Definition, Layout, Record, Type, Value};
use crate::headers::Header;
use crate::known;
use crate::libraries;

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
        Speller { api: self.api, inventory: self.inventory, is_newest: self.is_newest }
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
        // cuSOLVER declares `int64_t` itself for MSVC.
        for (name, declaration) in inventory.typedefs.iter().filter(|(name, _)| *name != "int64_t")
        {
            if self.found(name, api.types.get(name)).is_some() && !self.speller().is_versioned(name)
            {
                let ty = Type::named(name);
                self.same_type(name, Aspect::Type, name, declaration, api.resolve(&ty));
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
            let bound = self.speller().typedef_of_new_tag(name).unwrap_or(name);
            self.record(name, &self.speller().name(name), members, &Type::named(bound));
        }
    }

    fn record(&mut self, item: &str, in_c: &str, members: &[Member], ty: &Type) {
        let Some((name, Definition::Record(record))) = self.api.definition(ty) else {
            return self.questions.missing.push(format!("struct or union {item}"));
        };
        self.questions.declared.insert(name.clone());
        let layout = self.layout(record);
        // NCCL's tags change with each version, so the known differences use the bindings' name.
        let is_grown = known::difference(name).is_some_and(|it| it.aspect == Aspect::Size);
        let item = if is_grown { name } else { item };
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
            let is_last = members.last().is_some_and(|last| last.name == member.name);
            if let Type::Array(element, _) = ty
                && is_grown
                && is_last
                && !self.is_newest
            {
                // The array is what grew.
                self.same_type(
                    &item,
                    Aspect::Type,
                    &format!("__typeof__((*({in_c} *)0)[0])"),
                    &member.declaration,
                    element,
                );
            } else if member.members.is_empty() {
                self.same_type(&item, Aspect::Type, &in_c, &member.declaration, ty);
            } else if let Type::Array(element, length) = ty {
                let first = format!("__typeof__((*({in_c} *)0)[0])");
                let expression = format!("sizeof({in_c}) / sizeof({first})");
                self.number(&format!("{item}[]"), Aspect::Size, expression, *length as i64);
                self.record(&item, &first, &member.members, element);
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
                let is_it = field.name == member
                    || field.name.strip_suffix('_') == Some(member)
                    || known::RENAMED_FIELDS.contains(&(member, &field.name));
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
            if !known::is_bindable_function(name) {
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

    fn constant(&mut self, name: &str, body: &[String], Constant { ty, value }: &Constant) {
        let is_separate = self.header.library.is_separate();
        match value {
            // These say which version the header is, so only the newest agrees.
            _ if is_separate && !self.is_newest && known::is_version_macro(name) => {}
            Value::Fields(_) if !self.is_newest => {}
            Value::Fields(values) => {
                let (_, fields) = known::initializer(body).unwrap_or_default();
                self.number(name, Aspect::Size, fields.len().to_string(), values.len() as i64);
                for (index, (field, value)) in fields.iter().zip(values).enumerate() {
                    let same = format!("(long long)({field}) == {value}");
                    let sides = (field.clone(), value.to_string());
                    self.yes(&format!("{name}.{index}"), Aspect::Value, same, sides);
                }
                return;
            }
            Value::Float(_) => {
                let sides = (body.concat(), value.to_string());
                self.yes(name, Aspect::Value, format!("({name}) == {value}"), sides);
            }
            Value::Integer(value) => self.number(name, Aspect::Value, name.to_owned(), *value),
        }
        // A separate library's constants have C's types, and the others only if they have a cast.
        let has_cast = body.starts_with(&["(".to_owned(), "(".to_owned()]);
        let is_typed = if is_separate { self.is_newest } else { has_cast };
        if is_typed {
            self.same_type(name, Aspect::Type, &format!("__typeof__({name})"), &body.concat(), ty);
        }
    }

    fn macros(&mut self) {
        let (api, inventory) = (self.api, self.inventory);
        let variants: BTreeMap<_, _> =
            api.variants().map(|(name, value, signed)| (name, (signed, value))).collect();
        for (name, body) in &inventory.macros {
            if let Some(symbol) = body.iter().find(|word| inventory.functions.contains_key(*word)) {
                self.questions.symbols.insert(name.clone(), symbol.clone());
                if let Some(bound) = api.renames.get(name) {
                    self.questions.declared.insert(name.clone());
                    self.symbol(name, symbol, bound);
                }
            } else if let Some(constant) = api.constants.get(name) {
                self.questions.declared.insert(name.clone());
                self.constant(name, body, constant);
            } else if let Some(&(signed, value)) = variants.get(name.as_str()) {
                self.questions.declared.insert(name.clone());
                self.variant(name, signed, value);
            } else {
                if known::is_bindable_macro(name, body)
                    && self.found(name, api.types.get(name)).is_some()
                {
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
