//! Exiting while other threads are in the real NVRTC, or in the loader.

use std::ffi::{CString, c_int};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use cuda_rt::Error;
use cuda_rt::nvrtc::Program;
use cuda_tests::exit::{exit_from_another_thread, keep_busy};
use cuda_tests::{Case, Outcome, again, cases, role, with_each_nvrtc};

pub fn cases() -> Vec<Case> {
    let mut all = with_each_nvrtc(cases![
        main_returns_while_threads_compile.silent(),
        a_thread_exits_while_others_compile.silent(),
        a_call_that_never_returns_keeps_the_status_and_the_programs_handlers,
        a_later_handler_can_join_a_thread_that_compiles.silent(),
        calls_stop_before_the_newest_handler_when_main_returns.silent(),
        calls_stop_before_the_newest_handler_when_another_thread_exits.silent(),
    ]);
    all.extend(cases![handlers_run_while_a_thread_loads_a_library]);
    all
}

fn compile() -> cuda_rt::Result<()> {
    Program::new("__global__ void fill(int *out) { *out = 1; }").compile("sm_80").map(drop)
}

fn main_returns_while_threads_compile() -> Outcome {
    keep_busy(2, || Ok(compile))
}

fn a_thread_exits_while_others_compile() -> Outcome {
    keep_busy(2, || Ok(compile))?;
    exit_from_another_thread()
}

fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a function of this program.
    assert_eq!(unsafe { libc::atexit(handler) }, 0);
}

fn a_call_that_never_returns_keeps_the_status_and_the_programs_handlers() -> Outcome {
    const STATUS: c_int = 7;
    /// NVRTC takes many minutes to unroll this.
    const ENDLESS: &str = "
        template <int N, int M> __device__ __forceinline__ float mix(float x) {
            if constexpr (N == 0) return x * M + 1;
            else return mix<N - 1, 2 * M>(x) * mix<N - 1, 2 * M + 1>(x);
        }
        __global__ void kernel(float *x) { *x = mix<18, 1>(*x); }";
    extern "C" fn say_goodbye() {
        // SAFETY: the text is a C string. It stays in C's buffer, since the output is a pipe.
        unsafe { libc::puts(c"goodbye".as_ptr()) };
    }

    if role().is_some() {
        at_exit(say_goodbye);
        compile()?;
        thread::spawn(|| Program::new(ENDLESS).compile("sm_80").unwrap());
        thread::sleep(Duration::from_millis(200));
        std::process::exit(STATUS);
    }
    let output = again("exiting")?.output()?;
    assert_eq!(output.status.code(), Some(STATUS), "{output:?}");
    assert_eq!(output.stdout, b"goodbye\n");
    assert!(output.stderr.is_empty(), "{output:?}");
    Ok(())
}

fn a_later_handler_can_join_a_thread_that_compiles() -> Outcome {
    static WORKER: Mutex<Option<JoinHandle<Error>>> = Mutex::new(None);
    extern "C" fn join_worker() {
        let error = WORKER.lock().unwrap().take().unwrap().join().unwrap();
        assert!(error.to_string().contains("the process is exiting"), "{error}");
    }

    at_exit(join_worker);
    let (sender, receiver) = mpsc::channel();
    let worker = thread::spawn(move || {
        loop {
            match compile() {
                Ok(()) => _ = sender.send(()),
                Err(error) => return error,
            }
        }
    });
    *WORKER.lock().unwrap() = Some(worker);
    Ok(receiver.recv()?)
}

/// Registers a handler after all our calls, as a library does in the middle of a later one.
fn register_the_newest_handler() -> Outcome {
    extern "C" fn tear_down() {
        let compiled = thread::spawn(compile).join().unwrap();
        let error = compiled.expect_err("a call got into a library that is being torn down");
        assert!(error.to_string().contains("the process is exiting"), "{error}");
    }

    compile()?;
    at_exit(tear_down);
    Ok(())
}

fn calls_stop_before_the_newest_handler_when_main_returns() -> Outcome {
    register_the_newest_handler()
}

fn calls_stop_before_the_newest_handler_when_another_thread_exits() -> Outcome {
    register_the_newest_handler()?;
    exit_from_another_thread()
}

fn handlers_run_while_a_thread_loads_a_library() -> Outcome {
    /// The rest of the exit would wait for the loader.
    extern "C" fn pass() {
        // SAFETY: takes no pointer.
        unsafe { libc::_exit(0) }
    }

    // The loader keeps its lock while it waits for the first bytes of this pipe.
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("libendless.so");
    let c_path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path is a C string.
    assert_eq!(unsafe { libc::mkfifo(c_path.as_ptr(), 0o600) }, 0);
    // SAFETY: as above, and no code is ever loaded.
    thread::spawn(move || _ = unsafe { libc::dlopen(c_path.as_ptr(), libc::RTLD_NOW) });
    let _writer = File::options().write(true).open(&path)?;
    folder.close()?;

    at_exit(pass);
    std::process::exit(1)
}
