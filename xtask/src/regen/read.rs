//! Runs bindgen on one header, and turns its output into an [`Api`].

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::{Context, Result};
use bindgen::callbacks::{ParseCallbacks, Token};

use super::{tidy, values};
use crate::api::parse::{add_item, integer};
use crate::api::{Api, Definition, Layout};
use crate::headers::{Header, Version, freestanding_flags};
use crate::source::Source;

/// The tokens of each macro that takes no arguments.
pub type Macros = BTreeMap<String, Vec<String>>;

/// `is_newest` says that this header's layouts are the ones that will be written.
pub fn read(header: &Header, is_newest: bool) -> Result<Api> {
    let read =
        |target| read_for(header, target).with_context(|| header.path().display().to_string());
    let mut api = read("x86_64-unknown-linux-gnu")?;
    // `long` is the only type in these headers whose size depends on the target.
    let is_long = |name: &String| name == "c_long" || name == "c_ulong";
    if is_newest
        && header.library.on_windows
        && api.types.values().any(|ty| ty.mentions().iter().any(is_long))
    {
        tidy::note_windows_layouts(&mut api, read("x86_64-pc-windows-msvc")?);
    }
    Ok(api)
}

fn read_for(header: &Header, target: &str) -> Result<Api> {
    let (source, library) = (Source::new(header)?, header.library);
    let builder = |more: &str| -> Result<_> {
        Ok(bindgen::builder()
            .header(source.write(more)?.to_string_lossy())
            .clang_args(&source.flags)
            .clang_args(freestanding_flags(target))
            .clang_args(["-w", "-ferror-limit=0"])
            .detect_include_paths(false)
            .formatter(bindgen::Formatter::None)
            .generate_comments(false)
            .derive_debug(false)
            .disable_nested_struct_naming()
            .default_enum_style(bindgen::EnumVariation::NewType {
                is_bitfield: false,
                is_global: false,
            }))
    };
    let macros = MacroCollector::default();
    let mut declarations = builder("")?.parse_callbacks(Box::new(macros.clone()));
    if library.is_separate() {
        let folder =
            source.own.to_string_lossy().replace(|c: char| !c.is_ascii_alphanumeric(), ".");
        declarations = declarations.allowlist_file(format!("{folder}.*"));
    }
    let mut api = parse(declarations, header.version)?;
    let mut macros = macros.0.take();
    if library.is_separate() {
        values::keep_own(&mut macros, &source.own)?;
    }
    tidy::tidy(&mut api, &macros, library)?;
    if library.is_separate() {
        values::add(&mut api, &macros, source.text.lines().count(), |more| {
            parse(builder(more)?.allowlist_var(format!("{}.*", values::PREFIX)), header.version)
        })?;
    }
    Ok(api)
}

fn parse(builder: bindgen::Builder, version: Version) -> Result<Api> {
    let bindings = builder.generate()?;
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
            _ => add_item(&mut api, item, version)?,
        }
    }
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
