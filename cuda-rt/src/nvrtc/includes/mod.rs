//! Following a program's `#include`s as NVRTC will, to decide what it must be handed in memory.
//!
//! NVRTC looks for a header among those in memory, then, if the name is quoted, beside the file
//! that includes it, and then in the `-I` folders. The standard headers belong after the user's
//! folders, but in memory they would win over everything. So one is handed over only where nothing
//! of the user's is found in its place.
//!
//! A file is handed over too if NVRTC would misread it, as with a byte-order mark, or if it includes
//! a file by the name of a standard header that is in memory. Such a file goes by its full path, and
//! so the files that include it are rewritten, and handed over in turn.

mod files;
mod indirect;
mod macros;
mod scan;
mod walk;

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

pub(super) use files::{Files, Probe};
use walk::{Provider, Walk};

use super::job::{Extras, Job};
use super::standard;

/// What `nvrtcCreateProgram` is given.
pub(super) struct Sources {
    pub(super) main: Vec<u8>,
    /// Names and texts.
    pub(super) headers: Vec<(String, Vec<u8>)>,
}

/// Gathers the sources of `job`, and notes in `files` what they depend on.
///
/// What cannot be read is left to NVRTC, which knows whether the `#include` is in force.
pub(super) fn gather(job: &Job, extras: &Extras, files: &mut Files) -> Sources {
    hand_over(&walk(job, extras, files))
}

/// The headers of the toolkit that the user's own files include, and that may lead to `file`.
pub(super) fn routes_to(file: &Path, job: &Job, extras: &Extras) -> BTreeSet<String> {
    let mut files = Files::default();
    let walk = walk(job, extras, &mut files);
    let is_the_file = |&index: &usize| Path::new(&walk.nodes[index].name) == file;
    let start = (0..walk.nodes.len()).filter(is_the_file).collect();
    let leads_there = with_includers(&walk, start);
    let mut routes = BTreeSet::new();
    for node in walk.nodes.iter().filter(|node| node.provider.is_users()) {
        for link in &node.links {
            if leads_there[link.target] && !walk.nodes[link.target].provider.is_users() {
                routes.insert(link.name.header.text.clone());
            }
        }
    }
    routes
}

fn walk<'a>(job: &'a Job, extras: &'a Extras, files: &'a mut Files) -> Walk<'a> {
    let mut walk = Walk::new(job, &extras.toolkit, files);
    for name in &extras.implicit {
        walk.add_pre_include(name, None);
    }
    for name in &extras.demanded {
        walk.add_standard(name);
    }
    walk.run();
    walk
}

/// For each node, whether it is a file among `pending`, or one that includes such a file through
/// other files.
fn with_includers(walk: &Walk, mut pending: Vec<usize>) -> Vec<bool> {
    let mut includers = vec![Vec::new(); walk.nodes.len()];
    for (index, node) in walk.nodes.iter().enumerate() {
        for link in &node.links {
            includers[link.target].push(index);
        }
    }
    let mut is_reached = vec![false; walk.nodes.len()];
    while let Some(index) = pending.pop() {
        if walk.nodes[index].provider.is_file() && !is_reached[index] {
            is_reached[index] = true;
            pending.extend(&includers[index]);
        }
    }
    is_reached
}

/// Decides which headers go to NVRTC in memory, and rewrites the `#include`s that lead to them.
fn hand_over(walk: &Walk) -> Sources {
    let nodes = &walk.nodes;
    // Whether a header in memory would win over the file that the link means.
    let is_shadowed = |link: &walk::Link| {
        nodes[link.target].provider.is_file() && walk.in_memory.contains_key(&link.name.header.text)
    };
    let must_be_handed =
        |&index: &usize| nodes[index].is_misread || nodes[index].links.iter().any(is_shadowed);
    let is_handed = with_includers(walk, (0..nodes.len()).filter(must_be_handed).collect());

    let rewritten = |node: &walk::Node| {
        let mut text = Vec::new();
        let mut done = 0;
        if node.provider == Provider::Standard && walk.has_libcudacxx {
            text.extend(standard::BESIDE_LIBCUDACXX.as_bytes());
        }
        for link in node.links.iter().filter(|link| is_handed[link.target] || is_shadowed(link)) {
            text.extend(&node.text[done..link.name.range.start]);
            text.extend(format!("\"{}\"", nodes[link.target].name).as_bytes());
            done = link.name.range.end;
        }
        text.extend(&node.text[done..]);
        text
    };
    let mut headers = Vec::new();
    for (name, target) in aliases(walk, &is_handed) {
        headers.push((name.into(), format!("#include \"{}\"", nodes[target].name).into()));
    }
    for (index, node) in nodes.iter().enumerate().skip(1) {
        if is_handed[index] || !node.provider.is_file() {
            headers.push((node.name.clone(), rewritten(node)));
        }
    }
    Sources { main: rewritten(&nodes[0]), headers }
}

/// A name that comes from a macro or an `-include` option cannot be rewritten. If its file is handed
/// over, the name gets a header of its own that leads to the full path. These are the names, each
/// with its file's node.
fn aliases<'a>(walk: &'a Walk, is_handed: &[bool]) -> Vec<(&'a str, usize)> {
    let computed = walk.computed.iter().map(|(name, target)| (name.as_str(), *target));
    let mut aliases: HashMap<_, _> = computed.clone().collect();
    // An alias wins everywhere, so a name that means different files in different places gets none.
    let links = walk.nodes.iter().flat_map(|node| &node.links);
    let plain = links.map(|link| (link.name.header.text.as_str(), link.target));
    for (name, target) in plain.chain(computed) {
        if aliases.get(name).is_some_and(|&other| other != target) {
            aliases.remove(name);
        }
    }
    aliases.extend(walk.pre_includes.iter().copied());
    aliases.retain(|name, target| is_handed[*target] && *name != walk.nodes[*target].name);
    let mut aliases = Vec::from_iter(aliases);
    aliases.sort_unstable();
    aliases
}
