//! How a function finds its symbol, and what it returns when there is none.
//!
//! Each function has one slot for its address, which is null until the first call fills it. Only
//! success is kept, so a failing call asks the loaded library again.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::generated::TABLES;
use crate::runtime::{cudaChannelFormatDesc, cudaChannelFormatKind};
use crate::{Library, Unavailable, Version};

pub(crate) type Address = AtomicPtr<c_void>;

/// The functions of one generated module.
pub(crate) struct Table {
    pub(crate) library: Library,
    /// The only major version in which these names have these signatures, if there is just one.
    pub(crate) major: Option<u32>,
    /// Each symbol with a closing NUL, and the major and minor version that brought it. Sorted.
    pub(crate) symbols: &'static [(&'static str, u8, u8)],
    pub(crate) addresses: &'static [Address],
}

/// The address of a table's function, or null. Naming `addresses` apart from its table lets the
/// compiler reduce this to one load.
#[inline(always)]
pub(crate) fn address(addresses: &[Address], table: &Table, index: usize) -> *mut c_void {
    let known = addresses[index].load(Ordering::Acquire);
    if known.is_null() { table.resolve(index) } else { known }
}

impl Table {
    #[cold]
    fn resolve(&self, index: usize) -> *mut c_void {
        self.find(index).unwrap_or(ptr::null_mut())
    }

    fn find(&self, index: usize) -> Result<*mut c_void, Unavailable> {
        let (symbol, major, minor) = self.symbols[index];
        let (library, function) = (self.library, symbol.trim_end_matches('\0'));
        let loaded = library.load().map_err(Unavailable::Library)?;
        if let (Some(needs), Some(found)) = (self.major, loaded.version())
            && needs != found.major
        {
            return Err(Unavailable::OtherMajor { function, needs, found });
        }
        let address = CStr::from_bytes_with_nul(symbol.as_bytes())
            .ok()
            .and_then(|symbol| loaded.symbol(symbol))
            .ok_or(Unavailable::Symbol {
                library,
                function,
                needs: Version::new(major.into(), minor.into()),
                found: loaded.version(),
            })?;
        self.addresses[index].store(address.as_ptr(), Ordering::Release);
        Ok(address.as_ptr())
    }

    /// What a function returns in place of calling a symbol that is not there.
    #[cold]
    pub(crate) fn refuse<R: Refusal>(&self, index: usize) -> R {
        R::because(self.find(index).err())
    }
}

impl Library {
    /// Whether this build has the library's functions: always for the driver, the runtime and NVRTC,
    /// and for any other if its feature is on.
    pub fn is_enabled(self) -> bool {
        TABLES.iter().any(|table| table.library == self)
    }

    /// Says whether a function can be called, and if not, why. Loads the library.
    ///
    /// `function` is the exact symbol, such as `cuMemAlloc_v2`. A name that both majors of the
    /// runtime declare is there if the loaded major has it.
    ///
    /// ```
    /// use cuda_sys::Library;
    ///
    /// if let Err(why) = Library::Driver.check("cuFuncGetParamInfo") {
    ///     println!("kernel arguments cannot be checked: {why}");
    /// }
    /// ```
    pub fn check(self, function: &str) -> Result<(), Unavailable> {
        let mut failure = None;
        for table in TABLES.iter().filter(|table| table.library == self) {
            let order = |(symbol, ..): &(&str, u8, u8)| symbol.trim_end_matches('\0').cmp(function);
            let Ok(index) = table.symbols.binary_search_by(order) else {
                continue;
            };
            match table.find(index) {
                Ok(_) => return Ok(()),
                Err(why @ Unavailable::OtherMajor { .. }) => failure = Some(why),
                Err(why) => return Err(why),
            }
        }
        Err(failure.unwrap_or_else(|| Unavailable::UnknownFunction {
            library: self,
            function: function.to_owned(),
        }))
    }
}

/// A return type that can say that the call was never made. The crate's docs list the values.
pub(crate) trait Refusal {
    fn because(why: Option<Unavailable>) -> Self;
}

refuse_with_default!(());
refuse_with_default!(bool);
refuse_with_default!(u32);
refuse_with_default!(u64);
refuse_with_default!(usize);
refuse_with_default!(f32);
refuse_with_default!(f64);

/// A signed count says "failed" with -1. Zero would mean the end of the file from `cuFileRead`.
impl Refusal for isize {
    fn because(_: Option<Unavailable>) -> Self {
        -1
    }
}

impl Refusal for i64 {
    fn because(_: Option<Unavailable>) -> Self {
        -1
    }
}

/// OpenCL's status is a plain `int`.
impl Refusal for i32 {
    fn because(why: Option<Unavailable>) -> Self {
        match why {
            #[cfg(feature = "opencl")]
            Some(Unavailable::Library(error)) if error.library() == Library::OpenCl => {
                crate::opencl::CL_PLATFORM_NOT_FOUND_KHR
            }
            #[cfg(feature = "opencl")]
            Some(Unavailable::Symbol { library: Library::OpenCl, .. }) => {
                crate::opencl::CL_INVALID_OPERATION
            }
            _ => -1,
        }
    }
}

impl<T> Refusal for *mut T {
    fn because(_: Option<Unavailable>) -> Self {
        ptr::null_mut()
    }
}

/// C code prints an error's name or text without looking, so this is never null.
impl Refusal for *const c_char {
    fn because(_: Option<Unavailable>) -> Self {
        c"the library that describes this error is not available".as_ptr()
    }
}

impl Refusal for cudaChannelFormatDesc {
    fn because(_: Option<Unavailable>) -> Self {
        Self { f: cudaChannelFormatKind::cudaChannelFormatKindNone, ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_symbol_is_known_to_check() {
        for table in TABLES {
            for (symbol, ..) in table.symbols {
                let outcome = table.library.check(symbol.strip_suffix('\0').unwrap());
                assert!(!matches!(outcome, Err(Unavailable::UnknownFunction { .. })), "{symbol}");
            }
        }
    }

    #[test]
    fn a_name_that_is_not_a_symbol_of_that_library_is_unknown() {
        for name in ["", "cuMemAlloc", "cuInit\0", "cudaMalloc"] {
            let why = Library::Driver.check(name).unwrap_err();
            assert!(matches!(why, Unavailable::UnknownFunction { .. }), "{name:?}: {why}");
        }
    }
}
