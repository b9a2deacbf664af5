//! Runs bindgen on one header, and turns its output into an [`Api`].

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use bindgen::callbacks::{ParseCallbacks, Token};

use super::tidy;
use crate::api::{Api, Constant, Definition, Enum, Field, Function, Layout, Record, Type, integer};
use crate::headers::{Header, Version, freestanding_flags};

/// The tokens of each macro that takes no arguments.
pub type Macros = BTreeMap<String, Vec<String>>;

pub fn read(header: &Header) -> Result<Api> {
    let read =
        |target| read_for(header, target).with_context(|| header.path().display().to_string());
    let mut api = read("x86_64-unknown-linux-gnu")?;
    // `long` is the only type in these headers whose size depends on the target.
    let is_long = |name: &String| name == "c_long" || name == "c_ulong";
    if api.types.values().any(|ty| ty.mentions().iter().any(is_long)) {
        tidy::note_windows_layouts(&mut api, read("x86_64-pc-windows-msvc")?);
    }
    Ok(api)
}

fn read_for(header: &Header, target: &str) -> Result<Api> {
    let macros = MacroCollector::default();
    let bindings = bindgen::builder()
        .header(header.path().to_string_lossy())
        .clang_args(header.flags())
        .clang_args(freestanding_flags(target))
        .detect_include_paths(false)
        .formatter(bindgen::Formatter::None)
        .generate_comments(false)
        .derive_debug(false)
        .disable_nested_struct_naming()
        .default_enum_style(bindgen::EnumVariation::NewType {
            is_bitfield: false,
            is_global: false,
        })
        .parse_callbacks(Box::new(macros.clone()))
        .generate()?;

    let mut api = Api::default();
    let items = syn::parse_file(&bindings.to_string())?.items;
    // A type's constants and layout asserts may come before the type.
    let (details, declarations): (Vec<_>, Vec<_>) =
        items.iter().partition(|item| matches!(item, syn::Item::Impl(_) | syn::Item::Const(_)));
    for item in declarations.into_iter().chain(details) {
        add_item(&mut api, item, header.version)?;
    }
    tidy::tidy(&mut api, &macros.0.borrow(), header.library)?;
    Ok(api)
}

#[derive(Clone, Debug, Default)]
struct MacroCollector(Rc<RefCell<Macros>>);

impl ParseCallbacks for MacroCollector {
    fn modify_macro(&self, name: &str, tokens: &mut Vec<Token>) {
        let body = tokens.iter().skip(1).map(|token| String::from_utf8_lossy(&token.raw).into());
        self.0.borrow_mut().insert(name.to_owned(), body.collect());
    }
}

/// Adds one item of Rust source to `api`. Items that declare nothing of C's are passed over.
pub fn add_item(api: &mut Api, item: &syn::Item, since: Version) -> Result<()> {
    let mut define = |name: &syn::Ident, definition| api.types.insert(name.to_string(), definition);
    match item {
        syn::Item::Type(alias) => {
            define(&alias.ident, Definition::Alias(Type::from_syn(&alias.ty)?));
        }
        syn::Item::Use(item) => {
            if let syn::UseTree::Path(path) = &item.tree
                && let syn::UseTree::Rename(rename) = &*path.tree
            {
                define(&rename.rename, Definition::Alias(Type::Named(rename.ident.to_string())));
            }
        }
        syn::Item::Struct(item) => {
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
        syn::Item::Impl(block) => {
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
        syn::Item::Const(constant) if constant.ident == "_" => add_layout(api, &constant.expr)?,
        syn::Item::Const(constant) => {
            if let Ok(value) = integer(&constant.expr) {
                let ty = Type::from_syn(&constant.ty)?;
                api.constants.insert(constant.ident.to_string(), Constant { ty, value });
            }
        }
        syn::Item::ForeignMod(block) => {
            for item in &block.items {
                if let syn::ForeignItem::Fn(item) = item {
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
            } else if !meta.path.is_ident("C") {
                return Err(meta.error("cannot bind a packed type"));
            }
            Ok(())
        })?;
    }
    for field in fields {
        let name = field.ident.as_ref().context("a field with no name")?.to_string();
        record.fields.push(Field { name, ty: Type::from_syn(&field.ty)? });
    }
    Ok(Definition::Record(record))
}

/// Reads bindgen's asserts, each of the form `["Size of T"][size_of::<T>() - 48]`.
fn add_layout(api: &mut Api, block: &syn::Expr) -> Result<()> {
    let syn::Expr::Block(block) = block else {
        return Ok(());
    };
    let mut layout = Layout::default();
    let mut name = String::new();
    for statement in &block.block.stmts {
        if let syn::Stmt::Expr(syn::Expr::Index(index), _) = statement
            && let (syn::Expr::Array(array), syn::Expr::Binary(difference)) =
                (&*index.expr, &*index.index)
            && let Some(syn::Expr::Lit(syn::ExprLit { lit: syn::Lit::Str(label), .. })) =
                array.elems.first()
        {
            let (label, number) = (label.value(), usize::try_from(integer(&difference.right)?)?);
            if let Some(record) = label.strip_prefix("Size of ") {
                (name, layout.size) = (record.to_owned(), number);
            } else if let Some((_, field)) = label.split_once("::") {
                layout.offsets.insert(field.to_owned(), number);
            } else {
                layout.align = number;
            }
        }
    }
    if let Some(Definition::Record(record)) = api.types.get_mut(&name) {
        record.layout = layout;
    }
    Ok(())
}
