//! What every release of a library says of each name: when it came and went, whether it is
//! deprecated, and where it is documented. bindgen tells none of that, so the preprocessor is asked.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use anyhow::{Context as _, Result};

use super::comments::{self, Context};
use crate::api::{Api, Function};
use crate::compiler::Compiler;
use crate::headers::{Header, Role};
use crate::inventory::Inventory;
use crate::libraries;
use crate::module::Module;
use crate::source::Source;

/// One header, as the preprocessor and its comments show it.
pub struct Release<'a> {
    header: &'a Header,
    inventory: Inventory,
    /// By the symbol of each function.
    contexts: BTreeMap<String, Context>,
    deprecated_constants: BTreeSet<String>,
}

impl<'a> Release<'a> {
    pub fn read(header: &'a Header) -> Result<Self> {
        let inventory = Compiler::preprocessor()?.inventory(&Source::new(header)?);
        let inventory = inventory.with_context(|| header.path().display().to_string())?;
        let mut contexts = BTreeMap::new();
        let mut deprecated_constants = BTreeSet::new();
        if header.role != Role::Between {
            deprecated_constants = comments::deprecated_constants(header)?;
            for (name, context) in comments::read(header)? {
                let body = inventory.macros.get(&name).map_or(&[][..], Vec::as_slice);
                let symbol = body.iter().find(|word| inventory.functions.contains_key(*word));
                contexts.entry(symbol.cloned().unwrap_or(name)).or_insert(context);
            }
        }
        Ok(Self { header, inventory, contexts, deprecated_constants })
    }

    fn offers(&self, function: &str) -> bool {
        !self.inventory.offers(function).is_empty()
    }
}

/// The releases that one module serves, oldest first.
pub struct History<'a> {
    module: Module,
    releases: Vec<&'a Release<'a>>,
}

impl<'a> History<'a> {
    pub fn of(module: Module, releases: &'a [Release<'a>]) -> Self {
        let is_served = |release: &&Release<'_>| {
            let Header { library, version, .. } = release.header;
            *library == module.library && module.major.is_none_or(|major| major == version.major)
        };
        Self { module, releases: releases.iter().filter(is_served).collect() }
    }

    /// Gives each function its first version, and a separate library's their last.
    pub fn date(&self, api: &mut Api) {
        if self.module.library == libraries::OPENCL {
            return;
        }
        let newest = self.releases.last().map(|release| release.header.version);
        for (name, function) in &mut api.functions {
            let releases = self.releases.iter().filter(|release| release.offers(name));
            let versions: Vec<_> = releases.map(|release| release.header.version).collect();
            function.since = versions.first().copied().unwrap_or(function.since);
            if self.module.library.is_separate() {
                function.until = versions.last().copied().filter(|last| Some(*last) != newest);
            }
        }
    }

    /// The versions that lack a function, though one before them and one after them have it.
    pub fn gaps(&self, name: &str, function: &Function) -> Vec<String> {
        let last = self.releases.iter().rposition(|release| release.offers(name)).unwrap_or(0);
        let is_gap = |release: &&&Release<'_>| {
            release.header.role == Role::Between
                && release.header.version > function.since
                && !release.offers(name)
        };
        self.releases[..last]
            .iter()
            .filter(is_gap)
            .map(|it| it.header.version.to_string())
            .collect()
    }

    /// The newest release that the bindings were made from and that has `name`.
    fn last_with(&self, name: &str) -> Option<&Release<'a>> {
        let sources = || self.releases.iter().copied().filter(|it| it.header.role != Role::Between);
        // A later header may have a function's name only as a macro for a newer symbol.
        let declaring = sources().rfind(|release| release.inventory.words.contains(name));
        declaring.or_else(|| sources().rfind(|release| release.inventory.macros.contains_key(name)))
    }

    /// If the last header that has `name` deprecates it, the words of that header's message.
    pub fn deprecation(&self, name: &str) -> Option<Vec<&str>> {
        let release = self.last_with(name)?;
        if let Some(message) = release.inventory.deprecated.get(name) {
            return Some(message.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').collect());
        }
        let is_deprecated = if release.offers(name) {
            release.contexts.get(name)?.is_deprecated
        } else {
            release.deprecated_constants.contains(name)
        };
        is_deprecated.then(Vec::new)
    }

    /// The address of a function in its maker's manual.
    pub fn link(&self, symbol: &str) -> String {
        let context = self.last_with(symbol).and_then(|release| release.contexts.get(symbol));
        let Context { header, group, .. } = context.cloned().unwrap_or_default();
        let group = group.map(|group| format!("group__{}.html", group.replace('_', "__")));
        let name = split_revision(symbol).0;
        let mut link = (self.module.library.manual)
            .replace("{name}", name)
            .replace("{group}", group.as_deref().unwrap_or("index.html"))
            .replace("{header}", &header.replace('_', "-"));
        if self.module.major == Some(12) {
            link = link.replacen("/cuda/", "/cuda/archive/12.9.1/", 1);
        }
        // The manuals' own anchors are hashes that change. A browser finds this text on the page.
        format!("{link}#:~:text={name}")
    }

    /// A section for the module's docs, with every public name of the headers that `api` lacks.
    pub fn not_bound(&self, api: &Api) -> String {
        let variants: BTreeSet<_> = api.variants().map(|(name, ..)| name).collect();
        let is_bound = |name: &str| {
            api.functions.contains_key(name)
                || api.renames.contains_key(name)
                || api.types.contains_key(name)
                || api.constants.contains_key(name)
                || variants.contains(name)
        };
        let mut kinds: BTreeMap<&str, BTreeSet<&String>> = BTreeMap::new();
        for Release { inventory, .. } in &self.releases {
            let macros = inventory.macros.iter().filter(|(_, body)| !body.is_empty());
            let names: [(_, Vec<_>); 7] = [
                ("Functions", inventory.functions.keys().collect()),
                ("Inline functions", inventory.inline_functions.keys().collect()),
                ("Types", inventory.typedefs.keys().chain(inventory.tags.keys()).collect()),
                ("Enum constants", inventory.enums.values().flatten().collect()),
                ("Bit-fields", inventory.bit_fields.iter().collect()),
                ("Macros with arguments", inventory.macros_with_arguments.iter().collect()),
                ("Other macros", macros.map(|(name, _)| name).collect()),
            ];
            for (kind, mut names) in names {
                names.retain(|name| !name.starts_with('_') && !is_bound(name));
                kinds.entry(kind).or_default().extend(names);
            }
        }
        kinds.retain(|_, names| !names.is_empty());

        let mut text = "\n# Not bound\n\n".to_owned();
        text.push_str(if kinds.is_empty() {
            "Every public name in these headers is bound.\n"
        } else {
            "These are the only public names in these headers that have no item here.\n\
             [`Loaded::symbol`](crate::Loaded::symbol) finds a function that the library exports.\n"
        });
        for (kind, names) in kinds {
            let names: Vec<_> = names.iter().map(|name| format!("`{name}`")).collect();
            let _ = write!(text, "\n**{kind}:**\n{}\n", names.join(",\n"));
        }
        text
    }
}

/// A symbol's plain name, revision and what follows: `("cublasSgemm", 2, "_64")` for
/// `cublasSgemm_v2_64`. A symbol with no revision is the first.
pub fn split_revision(symbol: &str) -> (&str, u32, &str) {
    let revised = symbol.rsplit_once("_v").and_then(|(name, rest)| {
        let (number, suffix) = rest.split_at(rest.find('_').unwrap_or(rest.len()));
        Some((name, number.parse().ok()?, suffix))
    });
    revised.unwrap_or((symbol, 1, ""))
}
