//! Folder listings by pattern, with versions in numeric order.

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};

/// As [`matching`], but with no match gives the pattern itself, so that an error can list it.
pub(super) fn expand(base: &Path, pattern: &str) -> Vec<PathBuf> {
    let found = matching(base, pattern);
    if found.is_empty() { vec![base.join(pattern)] } else { found }
}

/// The paths below `base` that match a pattern with at most one `*` a component, newest first.
pub(crate) fn matching(base: &Path, pattern: &str) -> Vec<PathBuf> {
    pattern.split('/').fold(vec![base.to_owned()], |folders, part| {
        folders.iter().flat_map(|folder| children(folder, part)).collect()
    })
}

fn children(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let Some((start, end)) = pattern.split_once('*') else {
        let path = folder.join(pattern);
        return Vec::from_iter(path.exists().then_some(path));
    };
    let entries = fs::read_dir(folder).into_iter().flatten().map_while(Result::ok);
    let order = |name: &str| {
        let numbers = name.split(|c: char| !c.is_ascii_digit()).filter_map(|it| it.parse().ok());
        (Reverse(numbers.collect::<Vec<u32>>()), name.to_owned())
    };
    let mut names: Vec<String> = Vec::new();
    for name in entries.filter_map(|entry| entry.file_name().into_string().ok()) {
        if name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)) {
            names.insert(names.partition_point(|other| order(other) < order(&name)), name);
        }
    }
    names.iter().map(|name| folder.join(name)).collect()
}
