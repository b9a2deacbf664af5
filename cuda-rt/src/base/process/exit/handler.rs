//! Our exit handler under glibc, and keeping it ahead of the libraries'.
//!
//! Handlers run newest first, and a library may register one in any call, as cuBLAS does in some products
//! of a new size. So ours is registered once more when the exit has begun:
//!
//! | The process ends because | Our handler is registered by |
//! |---|---|
//! | `main` returns | the destructor of a thread-local, since `exit` drops those before it runs any handler |
//! | any thread calls `exit` | our wrapper of `exit` |
//!
//! Limit: where this crate is in a shared library, the wrapper sees only that library's calls of `exit`.
//! For the others there is the thread-local, and the registration after each first call of a function.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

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

/// Runs the program's own exit handlers, flushes C's streams, and ends the process.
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

struct RegisterOnDrop;

impl Drop for RegisterOnDrop {
    fn drop(&mut self) {
        register();
    }
}

/// The loader calls this on the main thread, which may never call us otherwise.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = {
    extern "C" fn at_start() {
        thread_local!(static ON_MAIN_THREAD: RegisterOnDrop = const { RegisterOnDrop });
        ON_MAIN_THREAD.with(|_| ());
    }
    at_start
};

// Makes `exit` a second name of the wrapper. The name is weak, so that the program may have its own
// `exit`, or a second copy of this crate. LTO joins such copies in one file, hence the `.ifndef`.
std::arch::global_asm!(".ifndef exit", ".weak exit", ".set exit, {}", ".endif", sym wrap_exit);

extern "C" fn wrap_exit(status: c_int) -> ! {
    // If no object after this one has `exit`, the C library was loaded before it.
    let real_exit = find_exit(libc::RTLD_NEXT).or_else(|| find_exit(libc::RTLD_DEFAULT));
    // This comes last, since the search waits for a thread that is loading a library.
    register();
    // SAFETY: neither function takes a pointer.
    unsafe { real_exit.unwrap_or(libc::_exit)(status) }
}

fn find_exit(scope: *mut c_void) -> Option<unsafe extern "C" fn(c_int) -> !> {
    // SAFETY: the name is a C string.
    let address = unsafe { libc::dlsym(scope, c"exit".as_ptr()) };
    // SAFETY: the address is null, or that of a function with the signature of `exit`.
    unsafe { std::mem::transmute(address) }
}
