//! Our exit handler under glibc, and keeping it ahead of the libraries'.
//!
//! Handlers run newest first, and a library may register one in any call, as cuBLAS does when a matrix
//! product needs new kernels. So ours is registered once more when the exit has begun:
//!
//! | The exit begins | Our handler is registered by |
//! |---|---|
//! | on the thread that loaded this crate, usually the main one | a thread-local, since `exit` drops those before it runs any handler |
//! | with `std::process::exit`, on any thread | our wrapper of `exit` |
//!
//! Limit: another thread's exit misses the wrapper if it begins inside glibc, or in another executable or
//! shared library than this crate's. Our handler is then only as new as [`CallGuard`](super::CallGuard) has
//! made it.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use libc::{RTLD_LAZY, RTLD_NEXT, RTLD_NOLOAD};

// `libc` lacks these three.
unsafe extern "C" {
    /// Identifies the executable or shared object that this crate is linked into.
    static __dso_handle: *mut c_void;

    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    fn __cxa_finalize(object: *mut c_void);
}

/// Makes our handler the first to run, until another is registered.
#[cold]
pub(super) fn register() {
    // SAFETY: the handler may run at any time, on any thread.
    unsafe { libc::atexit(handler) };
}

extern "C" fn handler() {
    if !super::stop_other_threads() {
        // SAFETY: the argument is not used. A handler that is registered now is the next to run,
        // and only this kind is told the exit status.
        unsafe { on_exit(exit_without_the_libraries, null_mut()) };
    }
}

/// Runs the exit handlers of this executable or shared object, flushes C's streams, and ends the process.
extern "C" fn exit_without_the_libraries(status: c_int, _: *mut c_void) {
    // SAFETY: `exit` would take these steps too. A null handle would stand for all objects.
    unsafe {
        if !__dso_handle.is_null() {
            __cxa_finalize(__dso_handle);
        }
        libc::fflush(null_mut());
        libc::_exit(status);
    }
}

/// Registers our handler when its thread's thread-locals are dropped.
struct RegisterOnDrop;

impl Drop for RegisterOnDrop {
    fn drop(&mut self) {
        register();
    }
}

/// The loader calls this on the thread that loads this crate, which may never call us otherwise.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = {
    extern "C" fn at_start() {
        thread_local!(static ON_THIS_THREAD: RegisterOnDrop = const { RegisterOnDrop });
        ON_THIS_THREAD.with(|_| ());
        // At the exit, the search would wait for any thread that is loading a library.
        REAL_EXIT.get_or_init(find_real_exit);
    }
    at_start
};

type Exit = unsafe extern "C" fn(c_int) -> !;

static REAL_EXIT: OnceLock<Exit> = OnceLock::new();

// Makes `exit` a second name of the wrapper. The name is weak, so that the program may have its own
// `exit`, or a second copy of this crate. LTO joins such copies in one file, hence the `.ifndef`.
std::arch::global_asm!(".ifndef exit", ".weak exit", ".set exit, {}", ".endif", sym wrap_exit);

/// Registers our handler, and then exits.
extern "C" fn wrap_exit(status: c_int) -> ! {
    let real_exit = REAL_EXIT.get_or_init(find_real_exit);
    register();
    // SAFETY: it is an `exit` other than this one, and the caller has asked for that.
    unsafe { real_exit(status) }
}

/// The next `exit` in the loader's order of search, which is glibc's or a tool's wrapper of it.
fn find_real_exit() -> Exit {
    let find = |scope| {
        // SAFETY: the scope is `RTLD_NEXT` or a library's handle, and the name is a C string.
        let address = unsafe { libc::dlsym(scope, c"exit".as_ptr()) };
        // SAFETY: the address is null, or that of a function with the signature of `exit`.
        unsafe { std::mem::transmute::<*mut c_void, Option<Exit>>(address) }
    };
    // In a shared library, glibc can come earlier in that order.
    let find_in_glibc = || {
        // SAFETY: the name is a C string, and this loads nothing.
        let glibc = unsafe { libc::dlopen(c"libc.so.6".as_ptr(), RTLD_LAZY | RTLD_NOLOAD) };
        if glibc.is_null() { None } else { find(glibc) }
    };
    find(RTLD_NEXT).or_else(find_in_glibc).unwrap_or(libc::_exit)
}
