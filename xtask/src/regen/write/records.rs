//! Writes a module's structs and unions, and the asserts of their layouts.

use std::fmt::{self, Write};

use super::Writer;
use crate::api::{Definition, Field, Layout, Record, Type};

impl Writer<'_> {
    fn each_record(&self) -> impl Iterator<Item = (&String, &Record)> {
        self.api.own_types().filter_map(|(name, definition)| match definition {
            Definition::Record(record) => Some((name, record)),
            _ => None,
        })
    }

    pub(super) fn layouts(&self, out: &mut String) -> fmt::Result {
        for (name, record) in self.each_record() {
            let mut assert = |attribute: &str, layout: &Layout| {
                writeln!(
                    out,
                    "{attribute}layout!({name}, size {}, align {} {{",
                    layout.size, layout.align
                )?;
                for field in &record.fields {
                    writeln!(out, "    {}: {},", field.name, layout.offsets[&field.name])?;
                }
                writeln!(out, "}});\n")
            };
            match &record.windows_layout {
                None => assert("", &record.layout)?,
                Some(windows) => {
                    assert("#[cfg(not(windows))]\n", &record.layout)?;
                    assert("#[cfg(windows)]\n", windows)?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn records(&self, out: &mut String) -> fmt::Result {
        for (name, definition) in self.api.own_types() {
            match definition {
                Definition::Record(record) => {
                    self.record(out, name, record)?;
                    self.anonymous_members(out, name, record)?;
                    writeln!(out)?;
                }
                Definition::Opaque => {
                    writeln!(out, "#[repr(C)]\n#[derive(Debug)]\npub struct {name} {{")?;
                    writeln!(out, "    _unused: [u8; 0],\n}}\n")?;
                }
                Definition::Alias(_) | Definition::Enum(_) => {}
            }
        }
        Ok(())
    }

    /// The first field, if it holds the library's status. That makes the struct a status too.
    pub(super) fn status_field<'a>(&self, record: &'a Record) -> Option<&'a str> {
        let first = record.fields.first()?;
        let (name, _) = self.scope.definition(&first.ty)?;
        self.status(name).map(|_| first.name.as_str())
    }

    fn is_returned(&self, name: &str) -> bool {
        let mut returns = self.api.functions.values().map(|function| &function.returns);
        returns.any(|ty| self.scope.resolve(ty).name() == Some(name))
    }

    fn record(&self, out: &mut String, name: &str, record: &Record) -> fmt::Result {
        out.push_str(&self.deprecated_line("", name));
        if self.status_field(record).is_some() && self.is_returned(name) {
            writeln!(
                out,
                "#[must_use = \"the call may have failed; `result()` makes this a `Result`\"]"
            )?;
        }
        match (record.forced_align, &record.windows_layout) {
            (Some(align), Some(windows)) if windows.align != align => {
                writeln!(out, "#[cfg_attr(not(windows), repr(C, align({align})))]")?;
                writeln!(out, "#[cfg_attr(windows, repr(C, align({})))]", windows.align)?;
            }
            (Some(align), _) => writeln!(out, "#[repr(C, align({align}))]")?,
            (None, _) => writeln!(out, "#[repr(C)]")?,
        }
        let (keyword, debug) = if record.is_union { ("union", "") } else { ("struct", ", Debug") };
        let comparisons = self.comparisons(name, record);
        writeln!(out, "#[derive(Clone, Copy{debug}{comparisons})]\npub {keyword} {name} {{")?;
        for field @ Field { name, ty } in &record.fields {
            if record.is_reserved(name) || field.is_anonymous() {
                writeln!(out, "    #[doc(hidden)]")?;
            }
            if record.unaligned.contains(name) {
                writeln!(out, "    pub {name}: crate::Unaligned<{ty}>,")?;
            } else {
                writeln!(out, "    pub {name}: {ty},")?;
            }
        }
        writeln!(out, "}}\nzeroed_default!({name});")?;
        if record.is_union {
            writeln!(out, "opaque_debug!({name});")?;
        }
        Ok(())
    }

    /// Makes the members of anonymous members reachable by their C names. A struct dereferences to
    /// its first, so those are plain fields. Any others have methods that give their addresses.
    fn anonymous_members(&self, out: &mut String, name: &str, record: &Record) -> fmt::Result {
        for (member, plain) in &record.overlays {
            writeln!(out, "overlay!({name}, {plain}, {0}, {0}_mut, {1});", member.name, member.ty)?;
        }
        let mut may_dereference = !record.is_union;
        for field in record.fields.iter().filter(|field| field.is_anonymous()) {
            if may_dereference && !record.unaligned.contains(&field.name) {
                writeln!(out, "anonymous!({name}, {}, {});", field.name, field.ty)?;
                may_dereference = false;
            } else {
                self.addresses(out, name, &field.ty, record.layout.offsets[&field.name])?;
            }
        }
        Ok(())
    }

    /// Gives `owner` a pair of methods for each member of `anonymous`, which lies at `start`.
    fn addresses(
        &self,
        out: &mut String,
        owner: &str,
        anonymous: &Type,
        start: usize,
    ) -> fmt::Result {
        let Some(record) = self.scope.record(anonymous) else { return Ok(()) };
        for field @ Field { name, ty } in &record.fields {
            let offset = start + record.layout.offsets[name];
            if field.is_anonymous() {
                self.addresses(out, owner, ty, offset)?;
            } else if !record.is_reserved(name) && !field.holds_bit_fields() {
                writeln!(out, "member!({owner}, {offset}, {name}, {name}_mut, {ty});")?;
            }
        }
        Ok(())
    }

    /// Whether `ty` is made only of numbers. A struct with a pointer, a union or reserved room can
    /// gain a member that cannot be compared.
    fn is_plain(&self, ty: &Type) -> bool {
        match (self.scope.resolve(ty), self.scope.record(ty)) {
            (_, Some(record @ Record { is_union, fields, overlays, .. })) => {
                let has_room = fields.iter().any(|field| record.is_reserved(&field.name));
                !is_union
                    && !has_room
                    && overlays.is_empty()
                    && fields.iter().all(|it| self.is_plain(&it.ty))
            }
            (Type::Array(element, _), _) => self.is_plain(element),
            (resolved, _) => resolved.name().is_some(),
        }
    }

    /// The traits by which a struct compares. One that is only bytes is an identifier, fit for a key.
    fn comparisons(&self, name: &str, record: &Record) -> &'static str {
        match &record.fields[..] {
            _ if !self.is_plain(&Type::named(name)) => "",
            [Field { ty: Type::Array(byte, _), .. }] if self.scope.size_of(byte) == 1 => {
                ", PartialEq, Eq, Hash"
            }
            _ => ", PartialEq",
        }
    }
}
