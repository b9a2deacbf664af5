//! The format of a cache entry.
//!
//! It is [`FORMAT`], a checksum of the key and the rest, and then the fields. A field is its length
//! in 8 little-endian bytes and its contents, and a list is a field made of fields.

use super::{Digest, digest};
use crate::nvrtc::Compiled;
use crate::nvrtc::includes::Probe;

/// The first bytes. Raise the number whenever the fields or their meaning change.
pub(super) const FORMAT: &[u8] = b"cuda-rt cache 1\n";

/// Each probe's letter in an entry.
const PROBES: [(Probe, &[u8]); 3] =
    [(Probe::Stamp, b"s"), (Probe::Contents, b"c"), (Probe::RealPath, b"r")];

pub(super) struct Entry {
    /// What the compilation asked of the file system.
    pub(super) questions: Vec<(Probe, String)>,
    /// A digest of the answers, in order.
    pub(super) answers: Digest,
    pub(super) compiled: Compiled,
}

impl Entry {
    pub(super) fn encode(&self, key: &Digest) -> Vec<u8> {
        let Compiled { image, architecture, log, names, .. } = &self.compiled;
        let letter = |probe| PROBES.iter().find(|it| it.0 == probe).map_or(&[][..], |it| it.1);
        let questions =
            self.questions.iter().flat_map(|(probe, path)| [letter(*probe), path.as_bytes()]);
        let names = names.iter().flat_map(|(from, to)| [from.as_bytes(), to.as_bytes()]);
        let body = join([
            &join(questions),
            &self.answers[..],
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
        let [questions, answers, image, architecture, log, names] = split(body)?.try_into().ok()?;
        let string = |bytes: &[u8]| Some(str::from_utf8(bytes).ok()?.to_owned());
        let question = |&[letter, path]: &[&[u8]; 2]| {
            Some((PROBES.iter().find(|it| it.1 == letter)?.0, string(path)?))
        };
        let name = |&[from, to]: &[&[u8]; 2]| Some((string(from)?, string(to)?));
        Some(Self {
            questions: split(questions)?
                .as_chunks()
                .0
                .iter()
                .map(question)
                .collect::<Option<_>>()?,
            answers: answers.try_into().ok()?,
            compiled: Compiled::new(
                image.into(),
                string(architecture)?,
                string(log)?,
                split(names)?.as_chunks().0.iter().map(name).collect::<Option<_>>()?,
            ),
        })
    }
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
        let field;
        (field, bytes) = rest.split_at_checked(u64::from_le_bytes(*len) as usize)?;
        fields.push(field);
    }
    Some(fields)
}
