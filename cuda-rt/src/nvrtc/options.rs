//! What NVRTC's options say about finding headers, and about the output.

use std::path::PathBuf;

/// Where the user has NVRTC look for headers.
#[derive(Clone, Hash)]
pub(super) struct Search {
    /// From `-I`.
    pub(super) folders: Vec<PathBuf>,
    /// From `-include`.
    pub(super) pre_includes: Vec<String>,
    /// From `-D`: `NAME` or `NAME=BODY`.
    pub(super) definitions: Vec<String>,
    /// Whether `#include "name"` looks beside the including file.
    pub(super) looks_beside: bool,
}

impl Search {
    pub(super) fn new(options: &[String]) -> Self {
        let mut search = Self {
            folders: Vec::new(),
            pre_includes: Vec::new(),
            definitions: Vec::new(),
            looks_beside: true,
        };
        let mut options = options.iter().map(|option| option.trim());
        while let Some(option) = options.next() {
            let (name, value) = match option.split_at_checked(2) {
                Some((name @ ("-I" | "-D"), rest)) => {
                    (name, rest.strip_prefix('=').unwrap_or(rest).trim_start())
                }
                _ => option.split_once(['=', ' ']).unwrap_or((option, "")),
            };
            // The value may follow as a word of its own.
            let mut value = || if value.is_empty() { options.next() } else { Some(value) };
            match name {
                "-I" | "--include-path" => search.folders.extend(value().map(PathBuf::from)),
                "-D" | "--define-macro" => search.definitions.extend(value().map(String::from)),
                "-include" | "--pre-include" => {
                    search.pre_includes.extend(value().map(String::from))
                }
                "-no-source-include" | "--no-source-include" => search.looks_beside = false,
                _ => {}
            }
        }
        search
    }
}

/// An option with no dashes and no value: the `std` of `--std=c++20`. Empty for a value that
/// follows its option as a word of its own.
pub(super) fn name(option: &str) -> &str {
    let option = option.trim_start().strip_prefix('-').unwrap_or_default();
    option.trim_start_matches('-').split(['=', ' ']).next().unwrap_or_default()
}

pub(super) fn asks_for_relocatable(options: &[String]) -> bool {
    let names = ["rdc", "relocatable-device-code", "dc", "device-c"];
    options.iter().any(|option| names.contains(&name(option)))
}

#[cfg(feature = "link")]
pub(super) fn asks_for_lto(options: &[String]) -> bool {
    options.iter().any(|option| matches!(name(option), "dlto" | "dlink-time-opt"))
}
