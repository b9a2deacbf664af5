//! What NCCL must be like for safe code to use it: new enough, and with no graph registration.

use cuda_sys::nccl as sys;

use super::status;
use crate::base::error::{Error, ErrorKind, Result};

/// NCCL numbers 2.27.3 as 22703.
const OLDEST_VERSION: i32 = 22_700;

/// Loads NCCL, and refuses a version that would crash.
///
/// Before 2.27 the job of a non-blocking call lives in the calling thread's thread-locals, and so a
/// second communicator or thread corrupts it. The blocking mode is no way out, since a call that waits
/// for a lost peer cannot be aborted there.
pub(super) fn check_version(call: &'static str) -> Result<()> {
    let mut version = 0;
    // SAFETY: `version` is writable.
    status::call("ncclGetVersion", || unsafe { sys::ncclGetVersion(&mut version) })?;
    if version >= OLDEST_VERSION {
        return Ok(());
    }
    let major = version / 10_000;
    let minor = version / 100 % 100;
    let patch = version % 100;
    let mut why = format!("NCCL {major}.{minor}.{patch}");
    if let Ok(library) = cuda_sys::Library::Nccl.load() {
        why += &format!(" ({})", library.path().display());
    }
    why += " crashes when it is used with several communicators or threads; install 2.27 or later, \
            such as with `pip install -U nvidia-nccl-cu12` or `-cu13`, or name one in CUDA_SYS_NCCL";
    Err(Error::new(ErrorKind::Unsupported, call, why))
}

/// Sets `NCCL_GRAPH_REGISTER=0` when the program starts, unless the user has set that variable.
///
/// By default NCCL registers the buffers of a captured operation, and peers then write straight into
/// them, as many bytes as their own call names. We cannot check a peer's lengths, so safe code could
/// overrun a buffer. NCCL also leaves undefined what happens if only some ranks' buffers can be
/// registered, and before 2.28.3 it maps only the first piece of a buffer that has several. Unregistered,
/// data passes through NCCL's own buffers, and each rank touches only what its own call names.
///
/// NCCL has no other switch for this. The variable is set before `main`, because changing the
/// environment later would race with other threads that read it.
#[cfg(target_os = "linux")]
#[used]
#[unsafe(link_section = ".init_array")]
static TURN_GRAPH_REGISTRATION_OFF: extern "C" fn() = {
    extern "C" fn at_start() {
        const VARIABLE: &str = "NCCL_GRAPH_REGISTER";
        if std::env::var_os(VARIABLE).is_none() {
            // SAFETY: a program has one thread while its initialisers run. Loading a shared library
            // later is `unsafe`, and whoever does that answers for its initialisers.
            unsafe { std::env::set_var(VARIABLE, "0") };
        }
    }
    at_start
};
