//! Writes a Rust type of the bindings as the C type that it claims to be.

use super::inventory::Inventory;
use crate::api::{Api, Definition, Type};

#[derive(Clone, Copy)]
pub struct Speller<'a> {
    pub api: &'a Api,
    pub inventory: &'a Inventory,
}

impl Speller<'_> {
    /// How the header spells a tag or typedef of its own.
    pub fn name(self, name: &str) -> String {
        self.inventory.tags.get(name).map_or(name, String::as_str).to_owned()
    }

    /// `ty` in C, or `None` if it names a type that this header lacks. Aliases are followed on the
    /// Rust side, so a wrong one cannot hide behind the header's typedef of the same name.
    pub fn spell(self, ty: &Type) -> Option<String> {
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
        let is_other_name = |(tag, _): &(&String, _)| matches!(self.api.types.get(*tag), Some(Definition::Alias(target)) if self.api.resolve(target).name() == Some(name));
        tags.iter().find(is_other_name).map(|(_, spelling)| spelling.clone())
    }
}

fn primitive(name: &str) -> Option<&'static str> {
    Some(match name {
        "c_void" => "void",
        "c_char" => "char",
        "c_schar" => "signed char",
        "c_uchar" | "u8" => "unsigned char",
        "c_short" => "short",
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
        "f32" => "float",
        "f64" => "double",
        _ => return None,
    })
}
