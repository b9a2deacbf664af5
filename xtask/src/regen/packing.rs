//! Makes Rust put each field where C does, in packed records too.
//!
//! `repr(packed)` cannot say "packed, and aligned to 8", which most of CUPTI's records are. So every
//! record is `repr(C)`, and only a field that C puts out of line is wrapped in `Unaligned`.

use crate::api::{Api, Definition, Record};

pub fn complete_layouts(api: &mut Api) {
    let before = api.clone();
    for definition in api.types.values_mut() {
        if let Definition::Record(record) = definition {
            record.fields.retain(|field| !field.name.starts_with("__bindgen_padding"));
            place_unnamed_members(&before, record);
            align(&before, record);
        }
    }
}

/// libclang gives no offset for an anonymous member or for the bytes of bit-fields. It is the first
/// aligned one that is free, unless that would run into the next field or past the end.
fn place_unnamed_members(api: &Api, record: &mut Record) {
    let mut end: usize = 0;
    for (index, field) in record.fields.iter().enumerate() {
        let size = api.size_of(&field.ty);
        let next =
            record.fields[index + 1..].iter().find_map(|it| record.layout.offsets.get(&it.name));
        let limit = next.copied().unwrap_or(record.layout.size);
        let aligned = end.next_multiple_of(api.align_of(&field.ty));
        let guess = if record.is_union {
            0
        } else if aligned + size <= limit {
            aligned
        } else {
            end
        };
        end = *record.layout.offsets.entry(field.name.clone()).or_insert(guess) + size;
    }
}

fn align(api: &Api, record: &mut Record) {
    let mut natural = 1;
    for field in &record.fields {
        let align = api.align_of(&field.ty);
        if align > record.layout.align || !record.layout.offsets[&field.name].is_multiple_of(align)
        {
            record.unaligned.insert(field.name.clone());
        } else {
            natural = natural.max(align);
        }
    }
    if natural < record.layout.align {
        record.forced_align = Some(record.layout.align);
    }
}
