//! Writes a Rust type of the bindings as the C type that it claims to be.

use crate::api::{Api, Aspect, Definition, Import, Type};
use crate::inventory::Inventory;
use crate::known;

#[derive(Clone, Copy)]
pub struct Speller<'a> {
    pub api: &'a Api,
    pub inventory: &'a Inventory,
    pub is_newest: bool,
}

impl<'a> Speller<'a> {
    /// How the header spells a tag or typedef of its own.
    pub fn name(self, name: &str) -> String {
        self.inventory.tags.get(name).map_or(name, String::as_str).to_owned()
    }

    /// Whether an older or newer header points this typedef at another version of a struct whose
    /// first field says which version it is, as NVML's do. Any of them may then be passed.
    pub fn is_versioned(self, name: &str) -> bool {
        let Some(Definition::Alias(Type::Named(target))) = self.api.types.get(name) else {
            return false;
        };
        let first = self.api.record(&Type::named(target)).and_then(|record| record.fields.first());
        let declaration = self.inventory.typedefs.get(name);
        !self.is_newest
            && first.is_some_and(|field| field.name == "version")
            && target.rsplit_once("_v").zip(declaration).is_some_and(|((stem, _), declaration)| {
                declaration.starts_with(&format!("typedef {stem}_v"))
                    && !declaration.contains(target)
            })
    }

    /// The typedef through which the bindings know a struct that this header has given a new tag.
    pub fn typedef_of_new_tag(self, tag: &str) -> Option<&'a str> {
        if self.api.types.contains_key(tag) {
            return None;
        }
        let start = format!("typedef struct {tag} ");
        let mut typedefs =
            self.inventory.typedefs.values().filter_map(|it| it.strip_prefix(&start));
        typedefs.find(|name| {
            let old = self.api.definition(&Type::named(name));
            old.is_some_and(|(old, _)| !self.inventory.tags.contains_key(old))
        })
    }

    /// `ty` in C, or `None` if it names a type that this header lacks. Aliases are followed on the
    /// Rust side, so a wrong one cannot hide behind the header's typedef of the same name.
    pub fn spell(self, ty: &Type) -> Option<String> {
        if let Some(name) = ty.name()
            && (self.is_versioned(name)
                || known::difference(name).is_some_and(|it| it.aspect == Aspect::Type))
        {
            return Some(name.to_owned());
        }
        Some(match self.api.resolve(ty) {
            Type::Unit => "void".to_owned(),
            Type::Named(name) => {
                primitive(name).map(str::to_owned).or_else(|| self.definition(name))?
            }
            Type::Pointer { mutable: true, to } => format!("__typeof__({}) *", self.spell(to)?),
            Type::Pointer { mutable: false, to } => {
                format!("const __typeof__({}) *", self.spell(to)?)
            }
            Type::Array(element, length) => {
                format!("__typeof__({})[{length}]", self.spell(element)?)
            }
            Type::Callback { parameters, returns } => {
                let parameters: Option<Vec<_>> =
                    parameters.iter().map(|ty| self.spell(ty)).collect();
                let parameters = Some(parameters?.join(", ")).filter(|list| !list.is_empty());
                let parameters = parameters.as_deref().unwrap_or("void");
                format!("__typeof__({}) (*)({parameters})", self.spell(returns)?)
            }
        })
    }

    /// An enum or record, which an older header may know only by another of its names.
    fn definition(self, name: &str) -> Option<String> {
        let Inventory { tags, typedefs, .. } = self.inventory;
        if tags.contains_key(name) || typedefs.contains_key(name) {
            return Some(self.name(name));
        }
        if let Some(spelling) = self.inventory.mentioned_tags.get(name) {
            return Some(spelling.clone());
        }
        // Another module's header declares it, and is held against it there.
        match (self.api.imports.get(name), self.api.types.get(name)) {
            (Some(Import::From(_)), Some(Definition::Opaque)) => {
                return Some(format!("struct {name}"));
            }
            (Some(_), _) => {
                let is_alias =
                    |other: &&String| self.api.resolve(&Type::named(other)).name() == Some(name);
                let mentioned =
                    self.api.imports.keys().filter(|it| self.inventory.words.contains(*it));
                return Some(
                    mentioned.into_iter().find(is_alias).map_or(name, String::as_str).to_owned(),
                );
            }
            (None, _) => {}
        }
        let is_other_name = |(tag, _): &(&String, _)| {
            let other = Type::named(self.typedef_of_new_tag(tag).unwrap_or(tag));
            self.api.resolve(&other).name() == Some(name)
        };
        tags.iter().find(is_other_name).map(|(_, spelling)| spelling.clone())
    }
}

fn primitive(name: &str) -> Option<&'static str> {
    Some(match name {
        "c_void" => "void",
        "bool" => "_Bool",
        "c_char" => "char",
        "c_schar" | "i8" => "signed char",
        "c_uchar" | "u8" => "unsigned char",
        "c_short" | "i16" => "short",
        "c_ushort" | "u16" => "unsigned short",
        "c_int" | "i32" => "int",
        "c_uint" | "u32" => "unsigned",
        "c_long" => "long",
        "c_ulong" => "unsigned long",
        "c_longlong" => "long long",
        "c_ulonglong" => "unsigned long long",
        "i64" => "__INT64_TYPE__",
        "u64" => "__UINT64_TYPE__",
        "usize" => "__SIZE_TYPE__",
        "isize" => "__PTRDIFF_TYPE__",
        "f32" => "float",
        "f64" => "double",
        _ => return None,
    })
}
