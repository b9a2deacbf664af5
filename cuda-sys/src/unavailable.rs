//! Why a function cannot be called.

use std::fmt;

use crate::{Library, LoadError, Version};

/// Why a function cannot be called. [`Library::check`] gives it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Unavailable {
    /// The library could not be loaded.
    Library(&'static LoadError),
    /// The loaded library does not export the function.
    #[non_exhaustive]
    Symbol {
        /// The library that was asked.
        library: Library,
        /// The symbol that it lacks.
        function: &'static str,
        /// The first supported version that is known to have the symbol.
        needs: Version,
        /// The version that is loaded, if the library reports one.
        found: Option<Version>,
    },
    /// The function belongs to the major version of the runtime that is not loaded.
    #[non_exhaustive]
    OtherMajor {
        /// The function that was asked for.
        function: &'static str,
        /// The major version that it belongs to.
        needs: u32,
        /// The version that is loaded.
        found: Version,
    },
    /// These bindings have no symbol of that name in that library.
    #[non_exhaustive]
    UnknownFunction {
        /// The library that was asked.
        library: Library,
        /// The name that was given.
        function: String,
    },
}

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Library(error) => error.fmt(f),
            Self::Symbol { library, function, needs, found } => {
                let product = library.product();
                match found {
                    Some(found) if found < needs => write!(
                        f,
                        "{function} needs {product} {needs}, and the loaded {library} library is \
                         version {found}; install a newer one"
                    ),
                    Some(found) => write!(
                        f,
                        "the loaded {library} library, version {found}, does not export \
                         {function}, which {product} {needs} has; use a version that has it"
                    ),
                    None => write!(
                        f,
                        "{function} needs {product} {needs}, and the loaded {library} library \
                         does not export it; install a newer one"
                    ),
                }
            }
            Self::OtherMajor { function, needs, found } => write!(
                f,
                "{function} belongs to the CUDA {needs} runtime, and the loaded runtime is \
                 version {found}; call cuda_sys::runtime::v{}, or name a CUDA {needs} runtime in \
                 CUDA_SYS_RUNTIME",
                found.major
            ),
            Self::UnknownFunction { library, function } if !library.is_enabled() => write!(
                f,
                "{function:?} cannot be checked, as cuda-sys was built without its {library} feature"
            ),
            Self::UnknownFunction { library, function } => write!(
                f,
                "the {library} bindings have no symbol {function:?}; give the exact name, with \
                 any suffix such as _v2"
            ),
        }
    }
}

impl std::error::Error for Unavailable {}
