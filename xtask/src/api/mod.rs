//! A C API as plain data.

pub mod parse;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::headers::Version;
use crate::module::Module;

#[derive(Clone, Debug, Default)]
pub struct Api {
    pub types: BTreeMap<String, Definition>,
    pub constants: BTreeMap<String, Constant>,
    pub functions: BTreeMap<String, Function>,
    /// Plain function names, and the symbols that the header's macros map them to.
    pub renames: BTreeMap<String, String>,
    /// Those of `types` that are defined elsewhere, and only re-exported here.
    pub imports: BTreeMap<String, Import>,
}

/// Where a re-exported type is defined.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Import {
    From(Module),
    /// In `cuda-sys/src/opaque.rs`.
    Opaque,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Definition {
    Alias(Type),
    Enum(Enum),
    Opaque,
    Record(Record),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Enum {
    pub signed: bool,
    pub variants: Vec<(String, i64)>,
}

/// A struct or a union.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    pub is_union: bool,
    /// The alignment that the header asks for, if it does.
    pub forced_align: Option<usize>,
    pub fields: Vec<Field>,
    /// The fields of a packed record that lie where Rust would not put their types.
    pub unaligned: BTreeSet<String>,
    /// Members of an anonymous union that is bound as one plain field, each with that field's name.
    pub overlays: Vec<(Field, String)>,
    pub layout: Layout,
    /// The layout on Windows, where it differs.
    pub windows_layout: Option<Layout>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    pub name: String,
    pub ty: Type,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout {
    pub size: usize,
    pub align: usize,
    pub offsets: BTreeMap<String, usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Constant {
    pub ty: Type,
    pub value: Value,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// An unsigned 64-bit value keeps its bits.
    Integer(i64),
    Float(f64),
    /// A struct's fields, in order.
    Fields(Vec<Value>),
}

#[derive(Clone, Debug)]
pub struct Function {
    pub since: Version,
    /// The last pinned version of a separate library that declares it, unless that is the newest.
    pub until: Option<Version>,
    pub parameters: Vec<Field>,
    pub returns: Type,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Type {
    Named(String),
    Pointer {
        mutable: bool,
        to: Box<Type>,
    },
    Array(Box<Type>, usize),
    /// A nullable function pointer.
    Callback {
        parameters: Vec<Type>,
        returns: Box<Type>,
    },
    Unit,
}

/// A way in which two declarations of one item can differ.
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

impl Api {
    /// This API and `other` as one.
    pub fn with(mut self, other: &Api) -> Api {
        self.types.extend(other.types.clone());
        self.constants.extend(other.constants.clone());
        self.functions.extend(other.functions.clone());
        self.renames.extend(other.renames.clone());
        self.imports.extend(other.imports.clone());
        self
    }

    /// The types that are defined here.
    pub fn own_types(&self) -> impl Iterator<Item = (&String, &Definition)> {
        self.types.iter().filter(|(name, _)| !self.imports.contains_key(*name))
    }

    /// The name and value of each enum's constants, and whether that enum is signed.
    pub fn variants(&self) -> impl Iterator<Item = (&str, i64, bool)> {
        let enums = self.types.values().filter_map(|definition| match definition {
            Definition::Enum(definition) => Some(definition),
            _ => None,
        });
        enums.flat_map(|it| it.variants.iter().map(|(name, value)| (&**name, *value, it.signed)))
    }

    /// Replaces each use of a named type for which `replacement` gives another.
    pub fn replace_types(&mut self, replacement: impl Fn(&str) -> Option<Type>) {
        let in_types = self.types.values_mut().flat_map(Definition::parts_mut);
        let in_functions = self.functions.values_mut().flat_map(|function| {
            function.parameters.iter_mut().map(|field| &mut field.ty).chain([&mut function.returns])
        });
        for ty in in_types.chain(in_functions) {
            ty.for_each_named(&mut |named| {
                if let Some(new) = named.name().and_then(&replacement) {
                    *named = new;
                }
            });
        }
    }

    /// Follows aliases until `ty` is not one.
    pub fn resolve<'a>(&'a self, ty: &'a Type) -> &'a Type {
        match ty.name().and_then(|name| self.types.get(name)) {
            Some(Definition::Alias(target)) => self.resolve(target),
            _ => ty,
        }
    }

    /// The enum, record or opaque type that `ty` is, with its name.
    pub fn definition(&self, ty: &Type) -> Option<(&String, &Definition)> {
        self.types.get_key_value(self.resolve(ty).name()?)
    }

    pub fn record(&self, ty: &Type) -> Option<&Record> {
        match self.definition(ty)? {
            (_, Definition::Record(record)) => Some(record),
            _ => None,
        }
    }

    /// `ty` with no alias left in it.
    pub fn canonical(&self, ty: &Type) -> Type {
        let mut ty = ty.clone();
        ty.for_each_named(&mut |named| {
            if let Some(Definition::Alias(target)) = named.name().and_then(|n| self.types.get(n)) {
                *named = self.canonical(target);
            }
        });
        ty
    }

    /// The alignment of `ty` on Linux.
    pub fn align_of(&self, ty: &Type) -> usize {
        match (self.resolve(ty), self.record(ty)) {
            (_, Some(record)) => record.layout.align,
            (Type::Array(element, _), _) => self.align_of(element),
            _ => self.size_of(ty),
        }
    }

    /// The size of `ty` on Linux.
    pub fn size_of(&self, ty: &Type) -> usize {
        match self.resolve(ty) {
            Type::Array(element, length) => self.size_of(element) * length,
            Type::Pointer { .. } | Type::Callback { .. } => 8,
            Type::Unit => 0,
            named @ Type::Named(name) => match name.as_str() {
                "bool" | "c_char" | "c_schar" | "c_uchar" | "i8" | "u8" => 1,
                "c_short" | "c_ushort" | "i16" | "u16" => 2,
                "c_long" | "c_ulong" | "c_longlong" | "c_ulonglong" => 8,
                "i64" | "u64" | "f64" | "isize" | "usize" => 8,
                _ => self.record(named).map_or(4, |record| record.layout.size),
            },
        }
    }
}

impl Record {
    /// Whether a field only holds room for later versions. The one field of an opaque handle is
    /// often called `reserved` too, but holds the handle's bytes.
    pub fn is_reserved(&self, field: &str) -> bool {
        self.fields.len() > 1 && crate::known::is_reserved(field)
    }
}

impl Definition {
    /// The types that this one is made of.
    pub fn parts_mut(&mut self) -> Vec<&mut Type> {
        match self {
            Self::Alias(ty) => vec![ty],
            Self::Record(record) => {
                let overlays = record.overlays.iter_mut().map(|(field, _)| field);
                record.fields.iter_mut().chain(overlays).map(|field| &mut field.ty).collect()
            }
            Self::Enum(_) | Self::Opaque => Vec::new(),
        }
    }

    /// The names of the types that this one is made of.
    pub fn mentions(&self) -> Vec<String> {
        self.clone().parts_mut().into_iter().flat_map(|ty| ty.mentions()).collect()
    }
}

impl Field {
    /// Whether this stands for a struct or union member that has no name in C.
    pub fn is_anonymous(&self) -> bool {
        self.name.starts_with("__bindgen_anon_")
    }

    /// Whether this is only the bytes that some bit-fields lie in.
    pub fn holds_bit_fields(&self) -> bool {
        self.name.starts_with("_bitfield_")
    }
}

impl Function {
    pub fn ty(&self) -> Type {
        Type::Callback {
            parameters: self.parameters.iter().map(|field| field.ty.clone()).collect(),
            returns: Box::new(self.returns.clone()),
        }
    }
}

impl Type {
    pub fn named(name: &str) -> Self {
        Self::Named(name.to_owned())
    }

    pub fn void_pointer() -> Self {
        Self::Pointer { mutable: true, to: Box::new(Self::named("c_void")) }
    }

    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Named(name) => Some(name),
            _ => None,
        }
    }

    pub fn for_each_named(&mut self, visit: &mut impl FnMut(&mut Type)) {
        match self {
            Self::Named(_) => visit(self),
            Self::Pointer { to: inner, .. } | Self::Array(inner, _) => inner.for_each_named(visit),
            Self::Callback { parameters, returns } => {
                parameters.iter_mut().for_each(|ty| ty.for_each_named(visit));
                returns.for_each_named(visit);
            }
            Self::Unit => {}
        }
    }

    pub fn mentions(&self) -> Vec<String> {
        let mut names = Vec::new();
        self.clone().for_each_named(&mut |ty| names.extend(ty.name().map(str::to_owned)));
        names
    }
}

/// Writes the value as both Rust and C would, but a struct only as a list.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Fields(fields) => {
                write!(
                    f,
                    "{{{}}}",
                    fields.iter().map(Self::to_string).collect::<Vec<_>>().join(", ")
                )
            }
        }
    }
}

/// Writes the type as Rust. With `{:#}`, a function is only its signature.
impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) => f.write_str(name),
            Self::Pointer { mutable: true, to } => write!(f, "*mut {to}"),
            Self::Pointer { mutable: false, to } => write!(f, "*const {to}"),
            Self::Array(element, length) => write!(f, "[{element}; {length}]"),
            Self::Callback { parameters, returns } => {
                let parameters: Vec<_> = parameters.iter().map(Self::to_string).collect();
                let mut function = format!("fn({})", parameters.join(", "));
                if **returns != Self::Unit {
                    function = format!("{function} -> {returns}");
                }
                if f.alternate() {
                    return f.write_str(&function);
                }
                write!(f, "Option<unsafe extern \"C\" {function}>")
            }
            Self::Unit => f.write_str("()"),
        }
    }
}
