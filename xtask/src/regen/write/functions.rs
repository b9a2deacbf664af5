//! Writes a module's functions, with their docs.

use std::collections::BTreeSet;
use std::fmt::{self, Write};

use super::Writer;
use crate::api::{Definition, Function};
use crate::libraries;
use crate::regen::history::split_revision;

impl Writer<'_> {
    pub(super) fn functions(&self, out: &mut String) -> fmt::Result {
        writeln!(
            out,
            "functions! {{\n    in {}, {:?};",
            self.module.library.variant, self.module.major
        )?;
        for (name, function) in &self.api.functions {
            writeln!(out)?;
            self.docs(out, name, function)?;
            self.declaration(out, name, function)?;
        }
        writeln!(out, "}}\n")?;
        self.refusals(out)?;
        for (name, symbol) in &self.api.renames {
            writeln!(out, "pub use super::{symbol} as {name};")?;
        }
        Ok(())
    }

    /// The last revision of a symbol, if that is another one: `f_v3` for `f` and for `f_v2`.
    pub(super) fn newer_symbol(&self, symbol: &str) -> Option<&str> {
        let (name, revision, suffix) = split_revision(symbol);
        let start = format!("{name}_v");
        let symbols = self.scope.functions.range(start.clone()..).map(|(other, _)| other.as_str());
        let newer = symbols.take_while(|other| other.starts_with(&start)).filter(|other| {
            let (other_name, other_revision, other_suffix) = split_revision(other);
            (other_name, other_suffix) == (name, suffix) && other_revision > revision
        });
        newer.max_by_key(|other| split_revision(other).1)
    }

    fn docs(&self, out: &mut String, name: &str, function: &Function) -> fmt::Result {
        let product = self.module.library.product;
        let since = function.since;
        match function.until {
            None => write!(out, "    /// Since {product} {since}.")?,
            Some(until) if until == since => write!(out, "    /// Only in {product} {since}.")?,
            Some(until) => write!(out, "    /// In {product} {since} to {until}.")?,
        }
        let gaps = self.history.gaps(name, function);
        if !gaps.is_empty() {
            write!(out, " Not in {}.", gaps.join(", "))?;
        }
        if let Some(newer) = self.newer_symbol(name) {
            write!(out, " From {}, [`{newer}`] replaces it.", self.scope.functions[newer].since)?;
        }
        let maker = if self.module.library == libraries::OPENCL { "Khronos" } else { "NVIDIA" };
        writeln!(out, " [{maker}'s documentation]({}).", self.history.link(name))
    }

    fn declaration(&self, out: &mut String, name: &str, function: &Function) -> fmt::Result {
        writeln!(out, "    #[since({}, {})]", function.since.major, function.since.minor)?;
        if let Some(until) = function.until {
            writeln!(out, "    #[until({}, {})]", until.major, until.minor)?;
        }
        if function.parameters.iter().any(|parameter| parameter.name == "errcode_ret") {
            writeln!(out, "    #[status(errcode_ret)]")?;
        }
        out.push_str(&self.deprecated_line("    ", name));
        let parameters: Vec<_> = (function.parameters.iter())
            .map(|parameter| format!("{}: {}", parameter.name, parameter.ty))
            .collect();
        let mut list = parameters.join(", ");
        if name.len() + list.len() > 75 {
            list = format!("\n        {}\n    ", parameters.join(",\n        "));
        }
        writeln!(out, "    fn {name}({list}) -> {};", function.returns)
    }

    /// Says what each of the module's own return types is when the call cannot be made.
    fn refusals(&self, out: &mut String) -> fmt::Result {
        let returns = self.api.functions.values().map(|function| &function.returns);
        let returned: BTreeSet<_> =
            returns.filter_map(|ty| self.scope.resolve(ty).name()).collect();
        for (name, definition) in self.api.own_types() {
            if !returned.contains(name.as_str()) || self.status(name).is_some() {
                continue;
            }
            match definition {
                Definition::Enum(_) => writeln!(out, "refuse_with_default!({name});\n")?,
                // `call.rs` has a value for the one struct that the runtime returns.
                Definition::Record(record) if self.module.library.is_separate() => {
                    match self.status_field(record) {
                        Some(field) => writeln!(out, "status_struct!({name}, {field});\n")?,
                        None => writeln!(out, "refuse_with_default!({name});\n")?,
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }
}
