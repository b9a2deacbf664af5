//! Turns each thing that a header declares into questions for the C compiler, each with the answer
//! that the bindings give.

use std::collections::{BTreeMap, BTreeSet};

use super::spelling::Speller;
use crate::api::{Api, Aspect, Constant, Definition, Function, Layout, Record, Type, Value};
use crate::headers::Header;
use crate::inventory::{Inventory, Member, without_release};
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
    /// The items of the bindings that the expected answer confirms. A field is `Record.field`.
    pub confirms: Vec<String>,
    /// Whether this header is free to answer otherwise. Some header must still agree.
    pub may_differ: bool,
}

#[derive(Debug, Default)]
pub struct Questions {
    pub asked: Vec<Question>,
    /// What the header declares and the bindings lack.
    pub missing: Vec<String>,
    /// The header's macros that the bindings lack. Only those that are constants are missing.
    pub unbound_macros: Vec<String>,
    /// The bound functions that the header names, and that no question is about.
    pub skipped: Vec<String>,
    /// The items of the bindings that the header declares. A member is `Record.member`.
    pub declared: BTreeSet<String>,
    /// The symbol that each function name calls.
    pub symbols: BTreeMap<String, String>,
}

/// A field of the bindings, as seen from a record that may hold it in an anonymous member.
struct BoundField<'a> {
    offset: usize,
    ty: &'a Type,
    /// The field and each anonymous member around it, as `Record.field`.
    path: Vec<String>,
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
        self.find_skipped_functions();
        if self.header.library == libraries::OPENCL {
            // Of OpenCL, only the core calls on events must be there.
            let is_event_call =
                |name: &str| name.contains("Event") && !name.starts_with("clEnqueue");
            let is_core = |name: &str| {
                name.ends_with(|c: char| c.is_ascii_lowercase()) && !name.contains('_')
            };
            self.questions.unbound_macros.clear();
            self.questions.missing.retain(|name| is_event_call(name) && is_core(name));
        }
        self.questions
    }

    fn find_skipped_functions(&mut self) {
        let signatures = self.questions.asked.iter().filter(|it| it.aspect == Aspect::Signature);
        let compared: BTreeSet<_> = signatures.map(|question| question.item.as_str()).collect();
        let named = self.inventory.words.iter().map(|word| without_release(word).unwrap_or(word));
        let skipped =
            named.filter(|name| self.api.functions.contains_key(*name) && !compared.contains(name));
        self.questions.skipped = skipped.map(str::to_owned).collect();
    }

    /// Lets this header differ in the answers to the questions from index `first` on.
    fn allow_differences_from(&mut self, first: usize) {
        for question in &mut self.questions.asked[first..] {
            question.may_differ = true;
        }
    }

    fn speller(&self) -> Speller<'a> {
        Speller { api: self.api, inventory: self.inventory, is_newest: self.is_newest }
    }

    fn number(
        &mut self,
        item: &str,
        aspect: Aspect,
        expression: String,
        expected: i64,
    ) -> &mut Question {
        let confirms = match aspect {
            Aspect::Value | Aspect::Signature => vec![item.to_owned()],
            _ => Vec::new(),
        };
        let item = item.to_owned();
        let index = self.questions.asked.len();
        let question = Question {
            item,
            aspect,
            expression,
            expected,
            sides: None,
            confirms,
            may_differ: false,
        };
        self.questions.asked.push(question);
        &mut self.questions.asked[index]
    }

    fn yes(
        &mut self,
        item: &str,
        aspect: Aspect,
        expression: String,
        sides: (String, String),
    ) -> &mut Question {
        let question = self.number(item, aspect, expression, 1);
        question.sides = Some(sides);
        question
    }

    /// Asks whether the C type `in_c`, declared as `declaration`, is the Rust type `ty`.
    fn same_type(&mut self, item: &str, aspect: Aspect, in_c: &str, declaration: &str, ty: &Type) {
        let expression = self.is_compatible(in_c, ty);
        self.yes(item, aspect, expression, (declaration.to_owned(), format!("{ty:#}")));
    }

    /// A C expression that says whether the C type `in_c` is the Rust type `ty`.
    fn is_compatible(&self, in_c: &str, ty: &Type) -> String {
        match self.speller().spell(ty) {
            Some(ours) => format!("__builtin_types_compatible_p({in_c}, {ours})"),
            // A type that this header has no name for cannot be the one that it uses.
            None => "0".to_owned(),
        }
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
        for tag in inventory.tags.keys().filter(|tag| !known::is_unbound_type(tag)) {
            self.found(tag, api.types.get(tag));
        }
        for (name, declaration) in &inventory.typedefs {
            if known::is_unbound_type(name) {
                continue;
            }
            if self.found(name, api.types.get(name)).is_some() && !self.speller().is_versioned(name)
            {
                let ty = Type::named(name);
                self.same_type(name, Aspect::Type, name, declaration, api.resolve(&ty));
            }
        }
        // What the header takes from the system's headers, such as `off_t` and `GLuint`.
        for (name, definition) in api.own_types() {
            let is_own = inventory.typedefs.contains_key(name) || inventory.tags.contains_key(name);
            if is_own || !inventory.words.contains(name) {
                continue;
            }
            if inventory.mentioned_tags.contains_key(name) {
                self.questions.declared.insert(name.clone());
            } else if let Definition::Alias(target) = definition {
                self.questions.declared.insert(name.clone());
                self.same_type(name, Aspect::Type, name, name, target);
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
            if known::is_unbound_type(name) {
                continue;
            }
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
        // C cannot tell where a bit-field is. The size and the other offsets fix its bytes.
        for member in members.iter().filter(|member| !member.is_bit_field) {
            let item = format!("{item}.{}", member.name);
            let bound = self.member(name, record, &member.name);
            let may_differ = record.is_reserved(&member.name) && !self.is_newest;
            let Some(BoundField { offset, ty, path }) = bound else {
                if !may_differ {
                    self.questions.missing.push(item);
                }
                continue;
            };
            let first_question = self.questions.asked.len();
            let expression = format!("__builtin_offsetof({in_c}, {})", member.name);
            self.number(&item, Aspect::Offset, expression, offset as i64).confirms = path;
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
            if may_differ {
                self.allow_differences_from(first_question);
            }
        }
    }

    /// The field that C calls `member`, looking inside anonymous members.
    fn member(&mut self, name: &str, record: &'a Record, member: &str) -> Option<BoundField<'a>> {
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
                is_it.then_some(BoundField { offset: 0, ty: &field.ty, path: Vec::new() })
            };
            if let Some(mut found) = inside {
                self.questions.declared.extend([name.to_owned(), format!("{name}.{}", field.name)]);
                found.offset += offsets.get(place)?;
                found.path.push(format!("{name}.{}", field.name));
                return Some(found);
            }
        }
        None
    }

    fn functions(&mut self) {
        let (api, inventory) = (self.api, self.inventory);
        for (symbol, declaration) in &inventory.functions {
            let name = without_release(symbol).unwrap_or(symbol);
            let is_variadic = declaration.contains(". . .");
            // cuFile declares a symbol, and then makes its name a macro for a later one.
            let is_replaced = inventory.macros.get(name).is_some_and(|body| !body.contains(symbol));
            if known::is_bindable_function(name) && !is_variadic && !is_replaced {
                self.found(name, api.functions.get(name));
                self.questions.symbols.insert(name.to_owned(), name.to_owned());
            }
        }
        for (name, function) in &api.functions {
            let ty = function.ty();
            for (offered, declaration) in inventory.offers(name) {
                let in_c = format!("__typeof__(&{offered})");
                let mut expression = self.is_compatible(&in_c, &ty);
                if declaration.ends_with("( )") && !function.parameters.is_empty() {
                    // To C, `f()` agrees with almost any parameters. The headers mean none.
                    expression = "0".to_owned();
                } else if offered != name {
                    // The symbol behind an inline function may promise not to change a list.
                    expression += &format!(
                        " || {}",
                        self.is_compatible(&in_c, &with_constant_lists(function))
                    );
                }
                self.yes(
                    name,
                    Aspect::Signature,
                    expression,
                    (declaration.clone(), format!("{ty:#}")),
                );
                if offered == name {
                    self.symbol(name, name, name);
                }
            }
        }
    }

    fn symbol(&mut self, name: &str, in_c: &str, bound: &str) -> &mut Question {
        let expression = format!("__builtin_strcmp(EXPANDED({name}), \"{bound}\") == 0");
        self.yes(name, Aspect::Symbol, expression, (in_c.to_owned(), bound.to_owned()))
    }

    fn constant(&mut self, name: &str, body: &[String], Constant { ty, value }: &Constant) {
        let is_separate = self.header.library.is_separate();
        match value {
            // These say which version the header is, so only the newest agrees.
            Value::Integer(value)
                if is_separate && !self.is_newest && known::is_version_macro(name) =>
            {
                self.number(name, Aspect::Value, name.to_owned(), *value).may_differ = true;
            }
            Value::Fields(_) if !self.is_newest => {}
            Value::Fields(values) => {
                let (_, fields) = known::initializer(body).unwrap_or_default();
                self.number(name, Aspect::Size, fields.len().to_string(), values.len() as i64);
                for (index, (field, value)) in fields.iter().zip(values).enumerate() {
                    let same = format!("(long long)({field}) == {value}");
                    let sides = (field.clone(), value.to_string());
                    self.yes(&format!("{name}.{index}"), Aspect::Value, same, sides).confirms =
                        vec![name.to_owned()];
                }
                return;
            }
            Value::Float(_) => {
                let sides = (body.concat(), value.to_string());
                self.yes(name, Aspect::Value, format!("({name}) == {value}"), sides);
            }
            Value::Integer(value) => {
                self.number(name, Aspect::Value, name.to_owned(), *value);
            }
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
                    self.symbol(name, symbol, bound).confirms.push(name.clone());
                }
            } else if let Some(constant) = api.constants.get(name) {
                self.questions.declared.insert(name.clone());
                self.constant(name, body, constant);
            } else if let Some(&(signed, value)) = variants.get(name.as_str()) {
                self.questions.declared.insert(name.clone());
                self.variant(name, signed, value);
            } else if !known::is_bindable_macro(name, body) {
                continue;
            } else if api.types.contains_key(name) {
                self.questions.declared.insert(name.clone());
                let in_c = self.speller().name(&body.concat());
                self.same_type(
                    name,
                    Aspect::Type,
                    &in_c,
                    &body.concat(),
                    api.resolve(&Type::named(name)),
                );
            } else if inventory.typedefs.contains_key(&body.concat()) {
                self.questions.missing.push(name.clone());
            } else {
                self.questions.unbound_macros.push(name.clone());
            }
        }
    }
}

/// A function's type, with each `const T **` made a `const T *const *`.
fn with_constant_lists(function: &Function) -> Type {
    let mut function = function.clone();
    for parameter in &mut function.parameters {
        if let Type::Pointer { mutable, to } = &mut parameter.ty
            && matches!(**to, Type::Pointer { mutable: false, .. })
        {
            *mutable = false;
        }
    }
    function.ty()
}
