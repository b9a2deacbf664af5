//! Reads declarations from Rust source: bindgen's output, or the committed bindings.

use anyhow::{Context, Result, bail};

use super::{Api, Constant, Definition, Enum, Field, Function, Record, Type, Value};
use crate::headers::Version;

/// Adds one item of Rust source to `api`. Items that declare nothing of C's are passed over.
pub fn add_item(api: &mut Api, item: &syn::Item, since: Version) -> Result<()> {
    let mut define = |name: &syn::Ident, definition| api.types.insert(name.to_string(), definition);
    match item {
        syn::Item::Type(alias) => {
            define(&alias.ident, Definition::Alias(Type::from_syn(&alias.ty)?));
        }
        syn::Item::Use(item) => {
            if let Some((name, target)) = renaming(&item.tree) {
                define(name, Definition::Alias(Type::Named(target.to_string())));
            }
        }
        syn::Item::Struct(item) => {
            if !item.generics.params.is_empty() {
                // One of bindgen's helpers, which `Type::from_syn` sees through.
                return Ok(());
            }
            let first = item.fields.iter().next().context("a struct with no fields")?;
            let definition = match &first.ident {
                None => Definition::Enum(Enum {
                    signed: Type::from_syn(&first.ty)? == Type::named("c_int"),
                    variants: Vec::new(),
                }),
                Some(name) if name == "_unused" => Definition::Opaque,
                Some(_) => record(&item.attrs, item.fields.iter(), false)?,
            };
            define(&item.ident, definition);
        }
        syn::Item::Union(item) => {
            define(&item.ident, record(&item.attrs, item.fields.named.iter(), true)?);
        }
        syn::Item::Impl(block) if block.generics.params.is_empty() => {
            let name = Type::from_syn(&block.self_ty)?.to_string();
            for item in &block.items {
                if let syn::ImplItem::Const(constant) = item
                    && let Some(Definition::Enum(definition)) = api.types.get_mut(&name)
                {
                    definition
                        .variants
                        .push((constant.ident.to_string(), integer(&constant.expr)?));
                }
            }
        }
        syn::Item::Const(constant) => {
            if let Ok(value) = value(&constant.expr) {
                let ty = Type::from_syn(&constant.ty)?;
                api.constants.insert(constant.ident.to_string(), Constant { ty, value });
            }
        }
        syn::Item::ForeignMod(block) => {
            for item in &block.items {
                if let syn::ForeignItem::Fn(item) = item
                    && item.sig.variadic.is_none()
                {
                    api.functions.insert(item.sig.ident.to_string(), function(&item.sig, since)?);
                }
            }
        }
        _ => {}
    }
    Ok(())
}

pub fn function(signature: &syn::Signature, since: Version) -> Result<Function> {
    let parameter = |input: &syn::FnArg| match input {
        syn::FnArg::Typed(syn::PatType { pat, ty, .. }) => match &**pat {
            syn::Pat::Ident(name) => {
                Ok(Field { name: name.ident.to_string(), ty: Type::from_syn(ty)? })
            }
            _ => bail!("{} has a parameter with no name", signature.ident),
        },
        syn::FnArg::Receiver(_) => bail!("{} is a method", signature.ident),
    };
    Ok(Function {
        since,
        until: None,
        parameters: signature.inputs.iter().map(parameter).collect::<Result<_>>()?,
        returns: Type::from_return(&signature.output)?,
    })
}

fn record<'a>(
    attributes: &[syn::Attribute],
    fields: impl Iterator<Item = &'a syn::Field>,
    is_union: bool,
) -> Result<Definition> {
    let mut record = Record { is_union, ..Record::default() };
    for attribute in attributes.iter().filter(|attribute| attribute.path().is_ident("repr")) {
        attribute.parse_nested_meta(|meta| {
            if meta.path.is_ident("align") {
                let content;
                syn::parenthesized!(content in meta.input);
                record.forced_align = Some(content.parse::<syn::LitInt>()?.base10_parse()?);
            } else if meta.input.peek(syn::token::Paren) {
                // The offsets say all that `packed(N)` does.
                meta.input.parse::<syn::Expr>()?;
            }
            Ok(())
        })?;
    }
    for field in fields {
        let name = field.ident.as_ref().context("a field with no name")?.to_string();
        if name.starts_with("_bitfield_align") || name.starts_with("_bindgen_align") {
            continue;
        }
        let unaligned = argument_of(&field.ty, "Unaligned");
        if unaligned.is_some() {
            record.unaligned.insert(name.clone());
        }
        record.fields.push(Field { name, ty: Type::from_syn(unaligned.unwrap_or(&field.ty))? });
    }
    Ok(Definition::Record(record))
}

/// The `T` of `generic<T>`.
fn argument_of<'a>(ty: &'a syn::Type, generic: &str) -> Option<&'a syn::Type> {
    let syn::Type::Path(path) = ty else { return None };
    let last = path.path.segments.last().filter(|last| last.ident == generic)?;
    let syn::PathArguments::AngleBracketed(list) = &last.arguments else { return None };
    match list.args.first()? {
        syn::GenericArgument::Type(argument) => Some(argument),
        _ => None,
    }
}

/// The new name and the old in `use path::old as new`.
pub fn renaming(tree: &syn::UseTree) -> Option<(&syn::Ident, &syn::Ident)> {
    match tree {
        syn::UseTree::Path(path) => renaming(&path.tree),
        syn::UseTree::Rename(rename) => Some((&rename.rename, &rename.ident)),
        _ => None,
    }
}

impl Type {
    pub fn from_syn(ty: &syn::Type) -> Result<Self> {
        if let Some(inner) = argument_of(ty, "Option").or(argument_of(ty, "__BindgenBitfieldUnit"))
        {
            return Self::from_syn(inner);
        }
        if let Some(element) = argument_of(ty, "__IncompleteArrayField") {
            return Ok(Self::Array(Box::new(Self::from_syn(element)?), 0));
        }
        Ok(match ty {
            syn::Type::Ptr(pointer) => Self::Pointer {
                mutable: pointer.mutability.is_some(),
                to: Box::new(Self::from_syn(&pointer.elem)?),
            },
            syn::Type::Array(array) => Self::Array(
                Box::new(Self::from_syn(&array.elem)?),
                usize::try_from(integer(&array.len)?)?,
            ),
            syn::Type::BareFn(function) => Self::Callback {
                parameters: (function.inputs.iter())
                    .map(|input| Self::from_syn(&input.ty))
                    .collect::<Result<_>>()?,
                returns: Box::new(Self::from_return(&function.output)?),
            },
            syn::Type::Path(path) => {
                let Some(last) = path.path.segments.last() else { bail!("an empty path") };
                match &last.arguments {
                    syn::PathArguments::None => Self::Named(last.ident.to_string()),
                    _ => bail!("cannot bind the generic type {}", last.ident),
                }
            }
            syn::Type::Tuple(tuple) if tuple.elems.is_empty() => Self::Unit,
            other => bail!("cannot bind the type {other:?}"),
        })
    }

    pub fn from_return(output: &syn::ReturnType) -> Result<Self> {
        match output {
            syn::ReturnType::Default => Ok(Self::Unit),
            syn::ReturnType::Type(_, ty) => Self::from_syn(ty),
        }
    }
}

fn value(expression: &syn::Expr) -> Result<Value> {
    match expression {
        syn::Expr::Lit(syn::ExprLit { lit: syn::Lit::Float(float), .. }) => {
            Ok(Value::Float(float.base10_parse()?))
        }
        // bindgen writes a whole number as `1f64`.
        syn::Expr::Lit(syn::ExprLit { lit: syn::Lit::Int(int), .. })
            if int.suffix().starts_with('f') =>
        {
            Ok(Value::Float(int.base10_parse()?))
        }
        syn::Expr::Unary(syn::ExprUnary { op: syn::UnOp::Neg(_), expr, .. }) => {
            match value(expr)? {
                Value::Float(float) => Ok(Value::Float(-float)),
                _ => integer(expression).map(Value::Integer),
            }
        }
        syn::Expr::Struct(record) => record
            .fields
            .iter()
            .map(|field| value(&field.expr))
            .collect::<Result<_>>()
            .map(Value::Fields),
        _ => integer(expression).map(Value::Integer),
    }
}

/// The integer in `7`, `-7`, `Newtype(7)` or `7 as Type`.
pub fn integer(expression: &syn::Expr) -> Result<i64> {
    match expression {
        syn::Expr::Lit(syn::ExprLit { lit: syn::Lit::Int(int), .. }) => {
            Ok(int.base10_parse::<u64>()?.cast_signed())
        }
        syn::Expr::Unary(syn::ExprUnary { op: syn::UnOp::Neg(_), expr, .. }) => {
            Ok(integer(expr)?.wrapping_neg())
        }
        syn::Expr::Cast(cast) => integer(&cast.expr),
        syn::Expr::Call(call) if call.args.len() == 1 => integer(&call.args[0]),
        _ => bail!("not an integer"),
    }
}
