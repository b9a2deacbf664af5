//! What a compilation gives.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use super::origin::{Origin, Origins, Part, unmangled_kernels};
use crate::base::error::{Error, ErrorKind, Result};

/// A cubin or PTX, with the compiler's log.
///
/// `as_ref` gives the bytes, to load as a module. To save them in a file, prefer [`Self::to_bytes`].
#[derive(Clone)]
#[doc(alias = "nvrtcGetCUBIN", alias = "nvrtcGetPTX")]
pub struct Compiled {
    pub(super) image: Arc<[u8]>,
    pub(super) architecture: String,
    pub(super) log: String,
    pub(super) names: BTreeMap<String, String>,
    /// What the cache did, for `Debug`.
    pub(super) cache: Option<String>,
    /// Where headers were sought, until a `Part` takes the list.
    pub(super) header_paths: Vec<PathBuf>,
    /// Keeps it known to `Module::load`.
    _origin: Option<Arc<Origin>>,
}

impl Compiled {
    pub(super) fn new(
        image: Arc<[u8]>,
        architecture: String,
        log: String,
        names: BTreeMap<String, String>,
    ) -> Self {
        Self {
            image,
            architecture,
            log,
            names,
            cache: None,
            header_paths: Vec::new(),
            _origin: None,
        }
    }

    pub(super) fn made_from(self, parts: Vec<Part>) -> Self {
        Self { _origin: Some(Origin::new(&self.image, parts)), ..self }
    }

    /// The mangled name of an expression that was given, spelled the same way, to
    /// [`Program::name_expression`](super::Program::name_expression).
    ///
    /// # Errors
    ///
    /// [`ErrorKind::NotFound`] for any other expression.
    #[doc(alias = "nvrtcGetLoweredName")]
    pub fn lowered_name(&self, expression: &str) -> Result<&str> {
        let name = self.names.get(expression).ok_or_else(|| {
            let message = format!(
                "{expression:?} is not among the name expressions {:?}; \
                 add it with `Program::name_expression` before compiling",
                self.names.keys()
            );
            Error::new(ErrorKind::NotFound, "Compiled::lowered_name", message)
        })?;
        Ok(name)
    }

    /// The image, followed by the signatures of its `extern "C"` kernels. A
    /// [typed kernel](crate::Module::typed_kernel) from these bytes is fully checked in any process,
    /// with no compiler.
    ///
    /// Learning the signatures parses the source again, unless a lookup or the cache has them.
    pub fn to_bytes(&self) -> Vec<u8> {
        let origins = Origins::of(&self.image);
        let mut answers = Vec::new();
        for kernel in unmangled_kernels(&self.image).unwrap_or_default() {
            let answer = origins.probe_symbol(&kernel);
            answers.push((kernel, answer));
        }
        let mut bytes = self.image.to_vec();
        cuda_sys::signatures::append(&mut bytes, answers);
        bytes
    }

    /// The compiler's warnings and remarks. Usually empty.
    #[doc(alias = "nvrtcGetProgramLog")]
    pub fn log(&self) -> &str {
        &self.log
    }
}

/// The cubin, or the text of the PTX with no trailing NUL.
impl AsRef<[u8]> for Compiled {
    fn as_ref(&self) -> &[u8] {
        &self.image
    }
}

impl fmt::Debug for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compiled")
            .field("architecture", &self.architecture)
            .field("len", &self.image.len())
            .field("names", &self.names)
            .field("log", &self.log)
            .field("cache", &self.cache)
            .finish()
    }
}

static_assertions::assert_impl_all!(Compiled: Send, Sync);
