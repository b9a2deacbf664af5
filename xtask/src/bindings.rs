//! Reads the generated files back into an [`Api`] for each public module.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, bail};
use syn::parse::ParseStream;
use syn::{Ident, LitInt, Token};

use crate::api::parse::{add_item, function, integer, renaming};
use crate::api::{Api, Definition, Enum, Field, Function, Import, Layout, Record, Type};
use crate::headers::Version;
use crate::module::Module;
use crate::support::{files_under, generated};

/// The text of each generated file, by its path inside `generated/`.
pub type Files = BTreeMap<String, String>;

pub fn committed_files() -> Result<Files> {
    let folder = generated();
    let mut files = Files::new();
    if folder.exists() {
        for path in files_under(&folder)? {
            let name = path.strip_prefix(&folder)?.to_string_lossy().replace('\\', "/");
            files.insert(name, fs::read_to_string(path)?);
        }
    }
    Ok(files)
}

/// What a user finds in each module: `v12` and `v13` include what they share.
#[derive(Clone, Debug)]
pub struct Bindings(pub BTreeMap<Module, Api>);

impl Bindings {
    pub fn parse(files: &Files) -> Result<Self> {
        let mut modules = BTreeMap::new();
        for module in Module::all() {
            let mut api = Api::default();
            // Records come before the layouts that describe them.
            for kind in
                ["imports", "aliases", "constants", "enums", "functions", "records", "layouts"]
            {
                let path = format!("{}/{kind}.rs", module.folder());
                let Some(text) = files.get(&path) else { continue };
                let added = match kind {
                    "imports" => add_imports(&mut api, text, &modules),
                    _ => add_file(&mut api, text, kind == "functions"),
                };
                added.context(path)?;
            }
            if module.major.is_some() {
                api = api.with(&modules[&Module::RUNTIME]);
            }
            modules.insert(module, api);
        }
        Ok(Self(modules))
    }
}

/// Reads lines such as `pub use crate::generated::driver::CUstream_st;`.
fn add_imports(api: &mut Api, text: &str, modules: &BTreeMap<Module, Api>) -> Result<()> {
    for path in text.lines().filter_map(|line| line.strip_prefix("pub use crate::")) {
        let (import, name, definition) = match path.split([':', ';']).collect::<Vec<_>>()[..] {
            ["opaque", "", name, ""] => (Import::Opaque, name, &Definition::Opaque),
            ["generated", "", folder, "", name, ""] => {
                let owner = modules.iter().find(|(module, _)| module.folder() == folder);
                let found = owner.and_then(|(module, api)| Some((*module, api.types.get(name)?)));
                let (module, definition) = found.with_context(|| format!("there is no {path}"))?;
                (Import::From(module), name, definition)
            }
            _ => bail!("cannot read the import {path}"),
        };
        api.types.insert(name.to_owned(), definition.clone());
        api.imports.insert(name.to_owned(), import);
    }
    Ok(())
}

fn add_file(api: &mut Api, text: &str, has_functions: bool) -> Result<()> {
    for item in syn::parse_file(text)?.items {
        match &item {
            syn::Item::Macro(call) => add_macro(api, call)?,
            syn::Item::Use(item) if has_functions => {
                let rename = renaming(&item.tree);
                api.renames.extend(rename.map(|(name, to)| (name.to_string(), to.to_string())));
            }
            _ => add_item(api, &item, Version::default())?,
        }
    }
    Ok(())
}

fn add_macro(api: &mut Api, call: &syn::ItemMacro) -> Result<()> {
    if call.mac.path.is_ident("functions") {
        for item in call.mac.parse_body_with(functions)? {
            let name = item.sig.ident.to_string();
            let since =
                version(&item, "since")?.with_context(|| format!("{name} has no `since`"))?;
            let until = version(&item, "until")?;
            api.functions.insert(name, Function { until, ..function(&item.sig, since)? });
        }
    } else if call.mac.path.is_ident("c_enum") || call.mac.path.is_ident("status") {
        let (name, integer_type, variants) = call.mac.parse_body_with(c_enum)?;
        let variant = |it: &syn::Variant| {
            let (_, value) = it.discriminant.as_ref().context("a constant has no value")?;
            Ok((it.ident.to_string(), integer(value)?))
        };
        let variants = variants.iter().map(variant).collect::<Result<_>>()?;
        let definition = Enum { signed: integer_type == "c_int", variants };
        api.types.insert(name.to_string(), Definition::Enum(definition));
    } else if call.mac.path.is_ident("layout") {
        let (name, layout) = call.mac.parse_body_with(layout)?;
        let condition = call.attrs.first().and_then(|cfg| cfg.parse_args::<Ident>().ok());
        if condition.is_some_and(|condition| condition == "windows") {
            record(api, &name)?.windows_layout = Some(layout);
        } else {
            record(api, &name)?.layout = layout;
        }
    } else if call.mac.path.is_ident("overlay") {
        let words = syn::punctuated::Punctuated::<syn::Type, Token![,]>::parse_terminated;
        let words = call.mac.parse_body_with(words)?;
        let words: Vec<_> = words.iter().map(Type::from_syn).collect::<Result<_>>()?;
        let [name, plain, member, _, ty] = &words[..] else { bail!("overlay! takes five words") };
        let member = Field { name: member.to_string(), ty: ty.clone() };
        record(api, &name.to_string())?.overlays.push((member, plain.to_string()));
    }
    Ok(())
}

fn record<'a>(api: &'a mut Api, name: &str) -> Result<&'a mut Record> {
    match api.types.get_mut(name) {
        Some(Definition::Record(record)) => Ok(record),
        _ => bail!("{name} is not a struct or union"),
    }
}

fn functions(input: ParseStream<'_>) -> syn::Result<Vec<syn::ForeignItemFn>> {
    input.parse::<Token![in]>()?;
    input.parse::<Ident>()?;
    input.parse::<Token![,]>()?;
    input.parse::<syn::Expr>()?;
    input.parse::<Token![;]>()?;
    let mut functions = Vec::new();
    while !input.is_empty() {
        functions.push(input.parse()?);
    }
    Ok(functions)
}

/// The version in an attribute such as `#[since(12, 4)]`.
fn version(function: &syn::ForeignItemFn, name: &str) -> syn::Result<Option<Version>> {
    let attribute = function.attrs.iter().find(|attribute| attribute.path().is_ident(name));
    let parse = |input: ParseStream<'_>| {
        let major = input.parse::<LitInt>()?.base10_parse()?;
        input.parse::<Token![,]>()?;
        Ok(Version::new(major, input.parse::<LitInt>()?.base10_parse()?))
    };
    attribute.map(|attribute| attribute.parse_args_with(parse)).transpose()
}

/// Reads `Name(c_uint) { CONSTANT = 0, .. }`, and passes over what a status adds to that.
fn c_enum(input: ParseStream<'_>) -> syn::Result<(Ident, Ident, Vec<syn::Variant>)> {
    input.call(syn::Attribute::parse_outer)?;
    let name = input.parse()?;
    let (integer_type, constants);
    syn::parenthesized!(integer_type in input);
    syn::braced!(constants in input);
    let constants = constants.parse_terminated(syn::parse::Parse::parse, Token![,])?;
    input.parse_terminated(<syn::FieldValue as syn::parse::Parse>::parse, Token![,])?;
    Ok((name, integer_type.parse()?, constants.into_iter().collect()))
}

/// Reads `Name, size 8, align 4 { field: 0, .. }`.
fn layout(input: ParseStream<'_>) -> syn::Result<(String, Layout)> {
    let name = input.parse::<Ident>()?.to_string();
    let number = || {
        input.parse::<Token![,]>()?;
        input.parse::<Ident>()?;
        input.parse::<LitInt>()?.base10_parse()
    };
    let mut layout = Layout { size: number()?, align: number()?, ..Layout::default() };
    let fields;
    syn::braced!(fields in input);
    while !fields.is_empty() {
        let field = fields.parse::<Ident>()?.to_string();
        fields.parse::<Token![:]>()?;
        layout.offsets.insert(field, fields.parse::<LitInt>()?.base10_parse()?);
        fields.parse::<Token![,]>()?;
    }
    Ok((name, layout))
}
