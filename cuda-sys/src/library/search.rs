//! Walks the search order, and keeps the first library that can be used.

use std::ops::ControlFlow::{self, Break, Continue};
use std::path::{Path, PathBuf};

use super::places::{Machine, Place, distinct};
use super::probe::Identity;
use super::table::Origin;
use super::{Library, LoadError, Loaded, SkipReason, Skipped, Version, companions, gpu, os, probe};

const ALREADY_LOADED: &str = "already loaded";
const SYSTEM_LOADER: &str = "system loader";

pub(super) fn find(library: Library, machine: &Machine) -> Result<Loaded, LoadError> {
    let row = library.row();
    // This also lets the library, which opens the driver by bare name, get the one that we chose.
    let driver = match row.origin {
        Origin::Toolkit(_) | Origin::Wheel(_) => {
            Library::Driver.load().ok().and_then(Loaded::version)
        }
        Origin::DisplayDriver | Origin::OpenCl => None,
    };
    // The first file to be loaded under a name is the one that is linked.
    for linked in row.links.iter().filter(|it| machine.value(it.row().variable).is_some()) {
        _ = linked.load();
    }
    let mut search = Search { library, machine, driver, seen: Vec::new(), tried: Vec::new() };
    let chosen = machine.value(row.variable);
    let outcome = match &chosen {
        Some(file) => search.overridden(file),
        None => search.everywhere(),
    };
    let mut tried = search.tried;
    match outcome {
        Break(loaded) => {
            tried.retain(|it| it.reason != SkipReason::NotFound && it.path != loaded.path);
            row.opens.iter().for_each(|opened| _ = opened.load());
            Ok(Loaded { skipped: tried, ..loaded })
        }
        Continue(()) => Err(LoadError { library, overridden: chosen.is_some(), tried }),
    }
}

/// Each file of a library in the folders of the search, under the first of its names.
pub(super) fn files(library: Library, machine: &Machine) -> Vec<PathBuf> {
    let places = machine.places().into_iter().filter(|place| place.fault.is_none());
    distinct(places.flat_map(|place| files_at(library, machine, &place)).collect())
}

fn files_at(library: Library, machine: &Machine, place: &Place) -> Vec<PathBuf> {
    let folders = machine.library_dirs(place);
    folders.iter().flat_map(|folder| library.files_in(folder, machine.windows)).collect()
}

/// A step of the search either ends it with a library, or notes why not and goes on.
type Step = ControlFlow<Loaded>;

struct Search<'a> {
    library: Library,
    machine: &'a Machine,
    /// The version that a candidate's major must not exceed. With none, the GPUs are not asked either.
    driver: Option<Version>,
    /// The real paths of the files judged so far, as most have several names.
    seen: Vec<PathBuf>,
    tried: Vec<Skipped>,
}

impl Search<'_> {
    fn overridden(&mut self, file: &Path) -> Step {
        self.driver = None;
        let variable = self.library.row().variable;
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
        // A toolkit's copy of the driver is for forward compatibility, which its owner turns on
        // through the system loader.
        let is_left_to_system = self.library.row().origin == Origin::DisplayDriver;
        self.places(if is_left_to_system { machine.wsl() } else { machine.named_toolkits() })?;
        if machine.windows {
            self.system_loader()?;
            self.places(machine.loader_path())?;
        } else {
            self.places(machine.loader_path())?;
            self.system_loader()?;
        }
        if is_left_to_system {
            self.places(machine.named_toolkits())?;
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

    /// Takes the first candidate whose only fault was the driver's or a GPU's age. It can still compile, or
    /// explain errors, and its device calls report the mismatch themselves.
    fn settle_for_too_new(&mut self) -> Step {
        let mut too_new = self.tried.clone();
        too_new.retain(|it| {
            matches!(it.reason, SkipReason::NewerThanDriver(_) | SkipReason::NewerThanGpu(_))
        });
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
            let files = files_at(self.library, self.machine, &place);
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
                self.seen.push(real);
                return self.open(path, found_by);
            }
        };
        self.skip(path, found_by, SkipReason::Unusable(fault))
    }

    fn open(&mut self, path: &Path, found_by: &'static str) -> Step {
        match self.open_with_links(path) {
            Ok(handle) => self.judge(handle, path, found_by),
            Err(reason) => self.skip(path, found_by, reason),
        }
    }

    /// Opens a file with the libraries that it is linked to: those installed with it, else those
    /// that it finds by itself, else those that their own searches find.
    fn open_with_links(&self, path: &Path) -> Result<os::Handle, SkipReason> {
        let links = self.library.row().links;
        let _beside =
            path.is_absolute().then(|| companions::linked(self.library, path, self.machine));
        os::open(path).or_else(|reason| {
            if reason == SkipReason::NotFound || links.is_empty() {
                return Err(reason);
            }
            links.iter().for_each(|linked| _ = linked.load());
            os::open(path)
        })
    }

    /// Asks the system loader for a bare name.
    fn name(&mut self, name: &Path, found_by: &'static str) -> Step {
        if let Some(fault) = self.machine.loader_trap(name) {
            return self.skip(name, found_by, SkipReason::Unusable(fault));
        }
        match self.open_with_links(name) {
            Ok(handle) => self.opened_by_name(handle, name, found_by),
            Err(reason) => self.skip(name, found_by, reason),
        }
    }

    fn opened_by_name(&mut self, handle: os::Handle, name: &Path, found_by: &'static str) -> Step {
        let path = probe::landmark(self.library, &handle).ok().and_then(os::file_of);
        let real = path.as_ref().and_then(|path| path.canonicalize().ok());
        if real.as_ref().is_some_and(|real| self.seen.contains(real)) {
            return Continue(());
        }
        self.seen.extend(real);
        self.judge(handle, path.as_deref().unwrap_or(name), found_by)
    }

    /// A refused library is closed again, so that nobody else who asks for its name gets it.
    fn judge(&mut self, handle: os::Handle, path: &Path, found_by: &'static str) -> Step {
        match self.identify(&handle, path) {
            Ok(identity) => Break(Loaded {
                handle,
                path: path.to_owned(),
                identity,
                found_by,
                skipped: Vec::new(),
            }),
            Err(reason) => self.skip(path, found_by, reason),
        }
    }

    fn identify(&self, handle: &os::Handle, path: &Path) -> Result<Identity, SkipReason> {
        let identity = probe::identify(self.library, handle, path)?;
        if let Some((cuda, driver)) = identity.cuda.zip(self.driver) {
            if cuda.major > driver.major {
                return Err(SkipReason::NewerThanDriver(cuda));
            }
            if cuda.major == 13 && self.has_cuda_12_besides(path) {
                gpu::dropped_by_cuda_13()
                    .map_or(Ok(()), |gpu| Err(SkipReason::NewerThanGpu(gpu)))?;
            }
        }
        companions::load_parts(self.library, handle, path, identity.version)?;
        Ok(identity)
    }

    /// Whether another file may serve an older GPU. The runtime holds no kernels, so serves any.
    fn has_cuda_12_besides(&self, path: &Path) -> bool {
        let (library, machine) = (self.library, self.machine);
        let is_other = |file: &PathBuf| file.canonicalize().ok() != path.canonicalize().ok();
        let mut others = files(library, machine).into_iter().filter(is_other);
        library != Library::Runtime
            && others.any(|file| library.may_be_of_cuda_12(&file, machine.windows))
    }

    fn skip(&mut self, path: &Path, found_by: &'static str, reason: SkipReason) -> Step {
        let skipped = Skipped { path: path.to_owned(), found_by, reason };
        if !self.tried.contains(&skipped) {
            self.tried.push(skipped);
        }
        Continue(())
    }
}
