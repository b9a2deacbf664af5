//! The format of a cache entry.
//!
//! It is [`FORMAT`], a checksum of the key and the rest, and then the fields. A field is its length
//! in 8 little-endian bytes and its contents, and a list is a field made of fields.

use super::inputs::{Input, Inputs, Place, Seen};
use super::{Digest, digest};
use crate::nvrtc::Compiled;

/// The first bytes. Raise the number whenever the fields or their meaning change.
pub(super) const FORMAT: &[u8] = b"cuda-rt cache 2\n";

pub(super) struct Entry {
    pub(super) inputs: Inputs,
    pub(super) compiled: Compiled,
}

impl Entry {
    pub(super) fn encode(&self, key: &Digest) -> Vec<u8> {
        let Compiled { image, architecture, log, names, .. } = &self.compiled;
        let inputs: Vec<_> = self.inputs.list.iter().map(encode_input).collect();
        let names = names.iter().flat_map(|(from, to)| [from.as_bytes(), to.as_bytes()]);
        let body = join([
            &join(inputs.iter().map(Vec::as_slice))[..],
            optional(&self.inputs.fixed_roots),
            image,
            architecture.as_bytes(),
            log.as_bytes(),
            &join(names),
        ]);
        [FORMAT, &digest((key, &body[..])), &body].concat()
    }

    /// `None` unless `bytes` are a whole entry of this format, for this key.
    pub(super) fn decode(key: &Digest, bytes: &[u8]) -> Option<Self> {
        let (checksum, body) = bytes.strip_prefix(FORMAT)?.split_first_chunk()?;
        if digest((key, body)) != *checksum {
            return None;
        }
        let [inputs, fixed_roots, image, architecture, log, names] =
            split(body)?.try_into().ok()?;
        let inputs = Inputs {
            list: split(inputs)?.into_iter().map(decode_input).collect::<Option<_>>()?,
            fixed_roots: fixed_roots.try_into().ok(),
        };
        let name = |&[from, to]: &[&[u8]; 2]| Some((string(from)?, string(to)?));
        let names = split(names)?.as_chunks().0.iter().map(name).collect::<Option<_>>()?;
        let compiled = Compiled::new(image.into(), string(architecture)?, string(log)?, names);
        Some(Self { inputs, compiled })
    }
}

/// An input is its root's index or nothing, its path, a word for what was seen, and that word's values.
fn encode_input(Input { place, seen }: &Input) -> Vec<u8> {
    let root = place.root.map(|index| index.to_string()).unwrap_or_default();
    let place = join([root.as_bytes(), place.path.as_bytes()]);
    let seen = match seen {
        Seen::NoFile => join([&b"no file"[..]]),
        Seen::File { contents, stamp } => join([&b"file"[..], contents, optional(stamp)]),
        Seen::NoFolder => join([&b"no folder"[..]]),
        Seen::Folder { same_as } => join([&b"folder"[..], same_as.to_string().as_bytes()]),
    };
    [place, seen].concat()
}

fn decode_input(bytes: &[u8]) -> Option<Input> {
    let fields = split(bytes)?;
    let ([root, path], seen) = fields.split_first_chunk()?;
    let seen = match *seen {
        [b"no file"] => Seen::NoFile,
        [b"file", contents, stamp] => {
            Seen::File { contents: contents.try_into().ok()?, stamp: stamp.try_into().ok() }
        }
        [b"no folder"] => Seen::NoFolder,
        [b"folder", same_as] => Seen::Folder { same_as: string(same_as)?.parse().ok()? },
        _ => return None,
    };
    Some(Input { place: Place { root: string(root)?.parse().ok(), path: string(path)? }, seen })
}

/// An empty field stands for `None`.
fn optional(digest: &Option<Digest>) -> &[u8] {
    digest.as_ref().map_or(&[], |digest| digest)
}

fn string(bytes: &[u8]) -> Option<String> {
    Some(str::from_utf8(bytes).ok()?.to_owned())
}

fn join<'a>(fields: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for field in fields {
        bytes.extend((field.len() as u64).to_le_bytes());
        bytes.extend_from_slice(field);
    }
    bytes
}

fn split(mut bytes: &[u8]) -> Option<Vec<&[u8]>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let (len, rest) = bytes.split_first_chunk()?;
        let (field, rest) = rest.split_at_checked(u64::from_le_bytes(*len) as usize)?;
        fields.push(field);
        bytes = rest;
    }
    Some(fields)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Version 1 had as many fields, and the same checksum. Read as version 2, this entry of a
    /// program with no headers would decode.
    #[test]
    fn a_whole_entry_of_version_1_is_not_read() {
        let key = [7; 32];
        let body = join([&[][..], &[0; 32], b"the code", b"sm_90", b"", b""]);
        let entry = |format: &[u8]| [format, &digest((&key, &body[..])), &body].concat();
        assert!(Entry::decode(&key, &entry(FORMAT)).is_some());
        assert!(Entry::decode(&key, &entry(b"cuda-rt cache 1\n")).is_none());
    }
}
