//! Reads the generated files back into an [`Api`] for each public module.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, bail};
use syn::parse::ParseStream;
use syn::{Ident, LitInt, Token};

use crate::api::parse::{add_item, function, renaming};
use crate::api::{Api, Definition, Field, Layout, Record, Type};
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
            for kind in ["aliases", "constants", "enums", "functions", "records", "layouts"] {
                let path = format!("{}/{kind}.rs", module.folder());
                if let Some(text) = files.get(&path) {
                    add_file(&mut api, text, kind == "functions").context(path)?;
                }
            }
            if module.major.is_some() {
                api = api.with(&modules[&Module::RUNTIME]);
            }
            modules.insert(module, api);
        }
        Ok(Self(modules))
    }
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
        for (since, signature) in call.mac.parse_body_with(functions)? {
            api.functions.insert(signature.ident.to_string(), function(&signature, since)?);
        }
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

fn functions(input: ParseStream<'_>) -> syn::Result<Vec<(Version, syn::Signature)>> {
    input.parse::<Token![in]>()?;
    input.parse::<Ident>()?;
    input.parse::<Token![,]>()?;
    input.parse::<syn::Expr>()?;
    input.parse::<Token![;]>()?;
    let mut functions = Vec::new();
    while !input.is_empty() {
        let item: syn::ForeignItemFn = input.parse()?;
        let since = item.attrs.iter().find(|attribute| attribute.path().is_ident("since"));
        let since = since.ok_or_else(|| input.error("a function has no `since`"))?;
        let since = since.parse_args_with(|input: ParseStream<'_>| {
            let major = input.parse::<LitInt>()?.base10_parse()?;
            input.parse::<Token![,]>()?;
            Ok(Version::new(major, input.parse::<LitInt>()?.base10_parse()?))
        })?;
        functions.push((since, item.sig));
    }
    Ok(functions)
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
