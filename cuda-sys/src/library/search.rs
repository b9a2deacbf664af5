//! Walks the search order, and keeps the first library that can be used.

use std::collections::HashSet;
use std::ops::ControlFlow::{self, Break, Continue};
use std::path::{Path, PathBuf};

use super::places::{Machine, Place};
use super::{Library, LoadError, Loaded, SkipReason, Skipped, Version, os, probe};

const ALREADY_LOADED: &str = "already loaded";
const SYSTEM_LOADER: &str = "system loader";

pub(super) fn find(library: Library, machine: &Machine) -> Result<Loaded, LoadError> {
    // This also lets libcudart, which opens the driver by bare name, get the one that we chose.
    let driver = match library {
        Library::Runtime | Library::Nvrtc => Library::Driver.load().ok().and_then(Loaded::version),
        Library::Driver | Library::OpenCl => None,
    };
    let mut search = Search { library, machine, driver, seen: HashSet::new(), tried: Vec::new() };
    let chosen = machine.value(library.variable());
    let outcome = match &chosen {
        Some(file) => search.overridden(file),
        None => search.everywhere(),
    };
    let mut tried = search.tried;
    match outcome {
        Break(loaded) => {
            tried.retain(|it| it.reason != SkipReason::NotFound && it.path != loaded.path);
            Ok(Loaded { skipped: tried, ..loaded })
        }
        Continue(()) => Err(LoadError { library, overridden: chosen.is_some(), tried }),
    }
}

/// A step of the search either ends it with a library, or notes why not and goes on.
type Step = ControlFlow<Loaded>;

struct Search<'a> {
    library: Library,
    machine: &'a Machine,
    /// The version that a candidate's major must not exceed.
    driver: Option<Version>,
    /// The real paths of the files judged so far, as most have several names.
    seen: HashSet<PathBuf>,
    tried: Vec<Skipped>,
}

impl Search<'_> {
    fn overridden(&mut self, file: &Path) -> Step {
        self.driver = None;
        let variable = self.library.variable();
        if file.file_name() == Some(file.as_os_str()) {
            return self.name(file, variable);
        }
        self.file(&std::path::absolute(file).unwrap_or_else(|_| file.to_owned()), variable)
    }

    fn everywhere(&mut self) -> Step {
        let machine = self.machine;
        self.already_loaded()?;
        // Sharing state with the rest of the process matters more than a better copy on disk.
        self.settle_for_too_new()?;
        self.places(machine.named_toolkits())?;
        if machine.windows {
            self.system_loader()?;
            self.places(machine.loader_path())?;
        } else {
            self.places(machine.loader_path())?;
            self.system_loader()?;
        }
        self.places(machine.usual_places())?;
        self.settle_for_too_new()
    }

    fn already_loaded(&mut self) -> Step {
        for name in self.library.names(self.machine.windows) {
            match os::already_loaded(name) {
                Some(handle) => self.opened_by_name(handle, name.as_ref(), ALREADY_LOADED)?,
                None => self.skip(name.as_ref(), ALREADY_LOADED, SkipReason::NotFound)?,
            }
        }
        Continue(())
    }

    fn system_loader(&mut self) -> Step {
        for name in self.library.names(self.machine.windows) {
            // The loader would stop at a file in its path that has just been refused.
            let path = self.machine.loader_path();
            let shadowed = path.iter().any(|it| it.root.join(name).exists());
            if self.machine.windows || !shadowed {
                self.name(name.as_ref(), SYSTEM_LOADER)?;
            }
        }
        Continue(())
    }

    /// Takes the first candidate whose only fault was the driver's age. It can still compile, or
    /// explain errors, and its device calls report the mismatch themselves.
    fn settle_for_too_new(&mut self) -> Step {
        let mut too_new = self.tried.clone();
        too_new.retain(|it| matches!(it.reason, SkipReason::NewerThanDriver(_)));
        let driver = self.driver.take();
        for Skipped { path, found_by, .. } in too_new {
            self.open(&path, found_by)?;
        }
        self.driver = driver;
        Continue(())
    }

    fn places(&mut self, places: Vec<Place>) -> Step {
        for place in places {
            if let Some(fault) = place.fault {
                self.skip(&place.root, place.found_by, SkipReason::Unusable(fault.into()))?;
                continue;
            }
            let folders = self.machine.library_dirs(&place);
            let files =
                folders.iter().flat_map(|it| self.library.files_in(it, self.machine.windows));
            let files: Vec<_> = files.collect();
            if files.is_empty() {
                self.skip(&place.root, place.found_by, SkipReason::NotFound)?;
            }
            for file in files {
                self.file(&file, place.found_by)?;
            }
        }
        Continue(())
    }

    fn file(&mut self, path: &Path, found_by: &'static str) -> Step {
        let fault = match path.canonicalize() {
            Err(_) if path.is_symlink() => "it is a link to a file that does not exist".into(),
            Err(error) => error.to_string(),
            Ok(real) if real.is_dir() => "it is a folder, not a file".into(),
            Ok(real) if !real.is_file() => "it is not a regular file".into(),
            Ok(real) if self.seen.contains(&real) => return Continue(()),
            Ok(real) => {
                self.seen.insert(real);
                return self.open(path, found_by);
            }
        };
        self.skip(path, found_by, SkipReason::Unusable(fault))
    }

    fn open(&mut self, path: &Path, found_by: &'static str) -> Step {
        match os::open(path) {
            Ok(handle) => self.judge(handle, path, found_by),
            Err(reason) => self.skip(path, found_by, reason),
        }
    }

    /// Asks the system loader for a bare name.
    fn name(&mut self, name: &Path, found_by: &'static str) -> Step {
        if let Some(fault) = self.machine.loader_trap(name) {
            return self.skip(name, found_by, SkipReason::Unusable(fault));
        }
        match os::open(name) {
            Ok(handle) => self.opened_by_name(handle, name, found_by),
            Err(reason) => self.skip(name, found_by, reason),
        }
    }

    fn opened_by_name(&mut self, handle: os::Handle, name: &Path, found_by: &'static str) -> Step {
        let path = probe::landmark(self.library, &handle).ok().and_then(os::file_of);
        let real = path.as_ref().and_then(|path| path.canonicalize().ok());
        if real.is_some_and(|real| !self.seen.insert(real)) {
            return Continue(());
        }
        self.judge(handle, path.as_deref().unwrap_or(name), found_by)
    }

    /// A refused library is closed again, so that nobody else who asks for its name gets it.
    fn judge(&mut self, handle: os::Handle, path: &Path, found_by: &'static str) -> Step {
        match self.version(&handle, path) {
            Ok(version) => Break(Loaded {
                handle,
                path: path.to_owned(),
                version,
                found_by,
                skipped: Vec::new(),
            }),
            Err(reason) => self.skip(path, found_by, reason),
        }
    }

    fn version(&self, handle: &os::Handle, path: &Path) -> Result<Option<Version>, SkipReason> {
        let Some(version) = probe::version(self.library, handle)? else {
            return Ok(None);
        };
        if self.driver.is_some_and(|driver| version.major > driver.major) {
            return Err(SkipReason::NewerThanDriver(version));
        }
        if self.library == Library::Nvrtc {
            probe::load_builtins(handle, path, version)?;
        }
        Ok(Some(version))
    }

    fn skip(&mut self, path: &Path, found_by: &'static str, reason: SkipReason) -> Step {
        let skipped = Skipped { path: path.to_owned(), found_by, reason };
        if !self.tried.contains(&skipped) {
            self.tried.push(skipped);
        }
        Continue(())
    }
}
