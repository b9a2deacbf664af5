//! Reads environment variables as people leave them: blank, quoted, padded, or as lists.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::Machine;

impl Machine {
    fn raw(&self, variable: &str) -> Option<&OsStr> {
        let is_it =
            |name: &OsStr| name == variable || self.windows && name.eq_ignore_ascii_case(variable);
        let found = self.variables.iter().find(|(name, _)| is_it(name));
        found.map(|(_, value)| value.as_os_str())
    }

    /// The one path in a variable. A blank variable counts as unset.
    pub(crate) fn value(&self, variable: &str) -> Option<PathBuf> {
        self.tidy(self.raw(variable)?.as_ref())
    }

    /// The paths in a variable that may hold a list.
    pub(super) fn list(&self, variable: &str) -> Vec<PathBuf> {
        let entries = env::split_paths(self.raw(variable).unwrap_or_default());
        entries.filter_map(|entry| self.tidy(&entry)).collect()
    }

    /// The absolute paths in a variable that may hold a list.
    pub(super) fn folders(&self, variable: &str) -> impl Iterator<Item = PathBuf> + use<> {
        self.list(variable).into_iter().filter(|it| it.is_absolute())
    }

    /// Undoes what a shell would have, had the value passed through one.
    fn tidy(&self, path: &Path) -> Option<PathBuf> {
        let path = match path.to_str() {
            Some(text) => {
                text.trim_matches(|c: char| c.is_whitespace() || c == '"' || c == '\'').as_ref()
            }
            None => path,
        };
        match (path.strip_prefix("~"), self.raw("HOME")) {
            (Ok(rest), Some(home)) => Some(Path::new(home).join(rest)),
            _ => (!path.as_os_str().is_empty()).then(|| path.to_owned()),
        }
    }

    /// Why the system loader must not be asked for `name`, if it would take it from the current
    /// directory by accident. `LD_LIBRARY_PATH=/x:$LD_LIBRARY_PATH` often leaves an empty entry,
    /// which the loader reads as `.`.
    pub(crate) fn loader_trap(&self, name: &Path) -> Option<String> {
        let value = self.raw("LD_LIBRARY_PATH").filter(|it| !self.windows && !it.is_empty())?;
        let mut entries = value.as_encoded_bytes().split(|byte| b":;".contains(byte));
        (entries.any(<[u8]>::is_empty) && name.exists()).then(|| {
            "an empty entry in LD_LIBRARY_PATH would load it from the current directory".into()
        })
    }
}
