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
mod scan;
mod walk;

pub(super) use files::{Files, Probe};
use walk::{Origin, Walk};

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
    let mut walk = Walk::new(job, &extras.toolkit, files);
    for name in &extras.demanded {
        walk.add_standard(name);
    }
    walk.run();
    let sources = hand_over(&walk);
    if job.is_cached {
        walk.add_thrust_systems();
    }
    sources
}

fn hand_over(walk: &Walk) -> Sources {
    let nodes = &walk.nodes;
    let is_shadowed = |link: &walk::Link| {
        nodes[link.target].origin.is_file() && walk.in_memory.contains_key(&link.name.text)
    };
    let mut includers = vec![Vec::new(); nodes.len()];
    let mut pending = Vec::new();
    for (index, node) in nodes.iter().enumerate() {
        node.links.iter().for_each(|link| includers[link.target].push(index));
        if node.is_misread || node.links.iter().any(is_shadowed) {
            pending.push(index);
        }
    }
    let mut is_handed = vec![false; nodes.len()];
    while let Some(index) = pending.pop() {
        if nodes[index].origin.is_file() && !std::mem::replace(&mut is_handed[index], true) {
            pending.extend(&includers[index]);
        }
    }

    let rewritten = |node: &walk::Node| {
        let (mut text, mut done) = (Vec::new(), 0);
        if node.origin == Origin::Standard && walk.has_libcudacxx {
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
    let headers = nodes.iter().zip(&is_handed).skip(1);
    let headers = headers.filter(|&(node, &is_handed)| is_handed || !node.origin.is_file());
    let headers = headers.map(|(node, _)| (node.name.clone(), rewritten(node)));
    // An option cannot be rewritten, so its name gets a header that leads to the full path.
    let aliases = walk
        .pre_includes
        .iter()
        .filter(|&&(name, target)| is_handed[target] && name != nodes[target].name);
    let aliases = aliases.map(|&(name, target)| {
        (name.into(), format!("#include \"{}\"", nodes[target].name).into())
    });
    Sources { main: rewritten(&nodes[0]), headers: aliases.chain(headers).collect() }
}
