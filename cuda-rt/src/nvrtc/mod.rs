//! Compiling CUDA C++ while the program runs.
//!
//! This needs libnvrtc. It needs no GPU when the target is named.
//!
//! ```no_run
//! use cuda_rt::nvrtc::Program;
//!
//! let source = r#"
//!     #include "factor.h"
//!     template <class T> __global__ void scale(T* x) { x[threadIdx.x] *= FACTOR; }
//! "#;
//! let compiled = Program::new(source)
//!     .header("factor.h", "#define FACTOR 3")
//!     .option("--use_fast_math")
//!     .name_expression("scale<float>")
//!     .compile("sm_90")?;
//! assert_eq!(compiled.lowered_name("scale<float>")?, "_Z5scaleIfEvPT_");
//! # Ok::<(), cuda_rt::Error>(())
//! ```

mod bundled;
#[cfg(feature = "cache")]
mod cache;
mod compiled;
mod folder;
mod hints;
mod includes;
mod job;
#[cfg(feature = "link")]
mod link;
mod log;
mod options;
mod origin;
mod program;
mod raw;
mod splice;
mod standard;
mod target;

pub use compiled::Compiled;
#[cfg(feature = "link")]
pub use link::Linker;
pub(crate) use origin::Origins;
pub use program::Program;
pub use target::Target;

/// The name that our own refusals go by.
const COMPILE: &str = "Program::compile";

/// The most bytes that a source or a header may have.
const LIMIT: usize = 64 << 20;
