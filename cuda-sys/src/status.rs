//! A failed status of any library, as a Rust error.

use std::error::Error;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::panic::Location;

use crate::Library;

/// A status other than success. Every status type's `result()` gives it.
///
/// If the call failed because its library could not be loaded, [`source`](Error::source) is the
/// [`LoadError`](crate::LoadError). `?` turns it into a `cuda_rt::Error`.
/// `unwrap` and a failed `main` print its [`location`](Self::location) too.
///
/// ```
/// use cuda_sys::driver::CUresult;
///
/// let error = CUresult::CUDA_ERROR_OUT_OF_MEMORY.result().unwrap_err();
/// assert_eq!(error.to_string(), "CUDA_ERROR_OUT_OF_MEMORY (2)");
/// ```
///
/// Dropping a status unread is a warning:
///
/// ```compile_fail
/// #![deny(unused_must_use)]
/// unsafe { cuda_sys::driver::cuInit(0) };
/// ```
#[derive(Clone, Copy)]
pub struct StatusError {
    pub(crate) library: Library,
    pub(crate) value: i64,
    pub(crate) name: Option<&'static str>,
    /// Whether this is also the status that a call returns when there is no library.
    pub(crate) may_be_missing: bool,
    pub(crate) location: &'static Location<'static>,
}

impl StatusError {
    /// The library that the status's type belongs to. cuBLASLt uses that of cuBLAS.
    pub fn library(&self) -> Library {
        self.library
    }

    /// The status as a number.
    pub fn value(&self) -> i64 {
        self.value
    }

    /// The status's C name, if these bindings know it.
    pub fn name(&self) -> Option<&'static str> {
        self.name
    }

    /// The place in your source that called `result()`. Errors from different places can be equal.
    pub fn location(&self) -> &'static Location<'static> {
        self.location
    }
}

impl PartialEq for StatusError {
    fn eq(&self, other: &Self) -> bool {
        self.library == other.library && self.value == other.value
    }
}

impl Eq for StatusError {}

impl Hash for StatusError {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.library.hash(state);
        self.value.hash(state);
    }
}

impl fmt::Display for StatusError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name {
            Some(name) => write!(f, "{name} ({})", self.value),
            None => write!(f, "{} error {}", self.library, self.value),
        }
    }
}

/// Readable, and with its source, because this is what `unwrap` and a failed `main` print.
impl fmt::Debug for StatusError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} at {}:{}", self.location.file(), self.location.line())?;
        self.source().map_or(Ok(()), |source| write!(f, ": {source}"))
    }
}

impl Error for StatusError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        let shared = (self.library == Library::Cublas).then_some(Library::CublasLt);
        let mut failures = [self.library].into_iter().chain(shared).filter_map(Library::failure);
        Some(failures.next().filter(|_| self.may_be_missing)?)
    }
}
