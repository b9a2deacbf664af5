//! One test, and the conditions that it runs under.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::Outcome;

/// Makes a [`Case`] of a function `fn() -> Outcome`, named after it and its module.
#[macro_export]
macro_rules! case {
    ($function:ident) => {
        $crate::Case::in_module(module_path!(), stringify!($function), $function)
    };
}

/// Lists functions `fn() -> Outcome` as cases. Each may be followed by calls of [`Case`]'s methods.
///
/// ```text
/// cases![adds, traps.plants_faults().env("CUDA_MODULE_LOADING", "EAGER")]
/// ```
#[macro_export]
macro_rules! cases {
    ($($function:ident $(.$method:ident($($argument:expr),* $(,)?))*),* $(,)?) => {
        vec![$($crate::case!($function) $(.$method($($argument),*))*),*]
    };
}

/// Says what is missing, if anything is.
pub(crate) type Prerequisite = Arc<dyn Fn() -> Result<(), String> + Send + Sync>;

/// A test that runs in a process of its own.
///
/// That process builds the list of cases again to find its own, so building one must be cheap.
#[derive(Clone)]
#[must_use]
pub struct Case {
    pub(crate) name: String,
    pub(crate) body: Arc<dyn Fn() -> Outcome + Send + Sync>,
    /// A value of `None` removes the variable.
    pub(crate) env: Vec<(OsString, Option<OsString>)>,
    pub(crate) limit: Option<Duration>,
    pub(crate) software: Vec<Prerequisite>,
    pub(crate) hardware: Vec<Prerequisite>,
    pub(crate) preparations: Vec<Prerequisite>,
    pub(crate) unsanitized: Option<&'static str>,
    /// Why the checked mode leaves it out.
    pub(crate) unchecked: Option<&'static str>,
    pub(crate) alone: bool,
    pub(crate) silent: bool,
}

impl Case {
    /// A case with a name that is unique in its suite, such as `memory::fills_are_exact`.
    pub fn new(
        name: impl Into<String>,
        body: impl Fn() -> Outcome + Send + Sync + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            body: Arc::new(body),
            env: Vec::new(),
            limit: None,
            software: Vec::new(),
            hardware: Vec::new(),
            preparations: Vec::new(),
            unsanitized: None,
            unchecked: None,
            alone: false,
            silent: false,
        }
    }

    /// A case called `name` in `module`, which is a `module_path!()`.
    pub fn in_module(
        module: &str,
        name: &str,
        body: impl Fn() -> Outcome + Send + Sync + 'static,
    ) -> Self {
        match module.split_once("::") {
            Some((_suite, topic)) => Self::new(format!("{topic}::{name}"), body),
            None => Self::new(name, body),
        }
    }

    /// Extends the name, to tell apart several runs of one function.
    pub fn variant(mut self, label: impl fmt::Display) -> Self {
        self.name = format!("{}::{label}", self.name);
        self
    }

    /// Sets a variable in the case's process.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.as_ref().into(), Some(value.as_ref().into())));
        self
    }

    /// Removes a variable from the case's process.
    pub fn env_remove(mut self, name: impl AsRef<OsStr>) -> Self {
        self.env.push((name.as_ref().into(), None));
        self
    }

    /// Lets the allocator cache memory also on the stand-in driver and under the sanitizer, which
    /// otherwise see each allocation and free.
    pub fn cached(self) -> Self {
        self.env_remove(crate::child::RETAINED_LIMIT)
    }

    /// Whether the case sets or removes this variable.
    pub fn sets(&self, name: &str) -> bool {
        self.env.iter().any(|(set, _)| set == name)
    }

    /// Replaces the suite's time limit.
    pub fn limit(mut self, limit: Duration) -> Self {
        self.limit = Some(limit);
        self
    }

    /// Runs only if `check` passes; its error says what is missing.
    ///
    /// With `CUDA_TESTS_REQUIRE=1` the case fails instead of being reported as not run.
    pub fn needs(mut self, check: impl Fn() -> Result<(), String> + Send + Sync + 'static) -> Self {
        self.software.push(Arc::new(check));
        self
    }

    /// [Needs](Self::needs) a file or folder.
    pub fn needs_file(self, path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        self.needs(move || match path.exists() {
            true => Ok(()),
            false => Err(format!("needs {}", path.display())),
        })
    }

    /// [Needs](Self::needs) a program on the `PATH`.
    pub fn needs_program(self, program: &str) -> Self {
        let file = format!("{program}{}", std::env::consts::EXE_SUFFIX);
        self.needs(move || {
            let path = std::env::var_os("PATH").unwrap_or_default();
            match std::env::split_paths(&path).any(|folder| folder.join(&file).is_file()) {
                true => Ok(()),
                false => Err(format!("needs {file} on the PATH")),
            }
        })
    }

    /// Runs only if `check` passes, whatever `CUDA_TESTS_REQUIRE` says. For what cannot be
    /// installed, such as a second GPU.
    pub fn needs_hardware(
        mut self,
        check: impl Fn() -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        self.hardware.push(Arc::new(check));
        self
    }

    /// Runs `step` in the suite's own process just before the case, which fails if it does.
    pub fn prepare(
        mut self,
        step: impl Fn() -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        self.preparations.push(Arc::new(step));
        self
    }

    /// Runs `step` in the case's process, ahead of the case itself.
    pub fn first(mut self, step: impl Fn() + Send + Sync + 'static) -> Self {
        let body = self.body;
        self.body = Arc::new(move || {
            step();
            body()
        });
        self
    }

    /// Faults, leaks or provokes API errors on purpose, so the sanitizer leaves it out.
    pub fn plants_faults(mut self) -> Self {
        self.unsanitized = Some("plants a fault or a leak");
        self
    }

    /// Depends on which calls wait for the device, which the sanitizer changes, so it leaves this out.
    pub fn unsanitized(mut self) -> Self {
        self.unsanitized = Some("depends on which calls wait");
        self
    }

    /// Needs a launch to return while its kernel runs, or counts the driver's calls. The checked mode
    /// changes both, so it leaves this out.
    pub fn watches_the_queue(mut self) -> Self {
        self.unchecked = Some("depends on which calls wait");
        self
    }

    /// Depends on where buffers lie, or how much memory they take. The checked mode pads them, so it
    /// leaves this out.
    pub fn counts_memory(mut self) -> Self {
        self.unchecked = Some("depends on how much memory is used");
        self
    }

    /// Expects a fault or an injected failure in a certain call. The checked mode meets it sooner, so
    /// it leaves this out.
    pub fn places_faults(mut self) -> Self {
        self.unchecked = Some("plants a fault");
        self
    }

    /// Measures device memory or CPU use, so no other case runs meanwhile and the sanitizer leaves
    /// it out.
    pub fn alone(mut self) -> Self {
        self.alone = true;
        self.unsanitized = Some("measures the machine");
        self
    }

    /// Waits for the GPU thousands of times. Beside other processes each wait can take a time slice,
    /// so no other case runs meanwhile.
    pub fn waits_often(mut self) -> Self {
        self.alone = true;
        self
    }

    /// Fails if the process prints anything, up to and including its exit.
    pub fn silent(mut self) -> Self {
        self.silent = true;
        self
    }
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Case").field("name", &self.name).finish_non_exhaustive()
    }
}
