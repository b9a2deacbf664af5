//! Runs bindgen on one header, and turns its output into an [`Api`].

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::{Context, Result};
use bindgen::callbacks::{ParseCallbacks, Token};

use super::tidy;
use crate::api::parse::{add_item, integer};
use crate::api::{Api, Definition, Layout};
use crate::headers::{Header, freestanding_flags};

/// The tokens of each macro that takes no arguments.
pub type Macros = BTreeMap<String, Vec<String>>;

/// `is_newest` says that this header's layouts are the ones that will be written.
pub fn read(header: &Header, is_newest: bool) -> Result<Api> {
    let read =
        |target| read_for(header, target).with_context(|| header.path().display().to_string());
    let mut api = read("x86_64-unknown-linux-gnu")?;
    // `long` is the only type in these headers whose size depends on the target.
    let is_long = |name: &String| name == "c_long" || name == "c_ulong";
    if is_newest && api.types.values().any(|ty| ty.mentions().iter().any(is_long)) {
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
        match item {
            syn::Item::Const(asserts) if asserts.ident == "_" => {
                add_layout(&mut api, &asserts.expr)?
            }
            _ => add_item(&mut api, item, header.version)?,
        }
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
