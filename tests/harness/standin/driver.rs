//! Builds the stand-in driver in `driver/`, and steers it from a case.

use std::ffi::{CStr, CString, c_char, c_int};
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex, OnceLock};

use cuda_sys::driver::{CUdevice_attribute, CUresult};
use cuda_sys::nccl::ncclResult_t;
use cuda_tests::Case;

const VARIABLE: &str = "CUDA_SYS_DRIVER";

/// Puts a case on the stand-in.
pub trait OnStandIn {
    /// On a stand-in that does not export these symbols.
    fn without(self, symbols: &'static [&'static str]) -> Case;

    /// With the stand-in for NCCL, which is in the same library.
    fn with_nccl(self) -> Case;

    /// With the stand-ins for cuDNN, cuRAND, cuSOLVER and cuSPARSE, which are in the same library.
    fn with_libraries(self) -> Case;
}

impl OnStandIn for Case {
    fn without(self, symbols: &'static [&'static str]) -> Case {
        let library = library_without(symbols);
        self.needs_hardware(|| match cfg!(target_os = "linux") {
            true => Ok(()),
            false => Err("the stand-in driver needs Linux".into()),
        })
        .needs_program("cc")
        .needs_file(headers().join("cuda.h"))
        .env(VARIABLE, &library)
        .env("CUDA_TESTS_STAND_IN", "1")
        .prepare(move || link(&library, symbols))
    }

    fn with_nccl(self) -> Case {
        self.without(&[]).env("CUDA_SYS_NCCL", library_without(&[]))
    }

    fn with_libraries(self) -> Case {
        let mut case = self.without(&[]).prepare(link_parts_of_cudnn);
        for library in ["CUDNN", "CURAND", "CUSOLVER", "CUSPARSE"] {
            case = case.env(format!("CUDA_SYS_{library}"), library_without(&[]));
        }
        case
    }
}

/// The loader takes only a cuDNN that has its parts beside it.
fn link_parts_of_cudnn() -> Result<(), String> {
    #[cfg(unix)]
    for part in ["graph", "ops", "cnn", "adv"] {
        let name = folder().join(format!("libcudnn_{part}.so.9"));
        if let Err(error) = std::os::unix::fs::symlink("libcuda-.so", name)
            && error.kind() != std::io::ErrorKind::AlreadyExists
        {
            return Err(error.to_string());
        }
    }
    Ok(())
}

/// Puts each case that has not chosen a driver on the whole stand-in.
pub fn by_default(cases: Vec<Case>) -> Vec<Case> {
    let place = |case: Case| if case.sets(VARIABLE) { case } else { case.without(&[]) };
    cases.into_iter().map(place).collect()
}

fn headers() -> PathBuf {
    cuda_tests::cache().join("cuda/12.9/include")
}

fn folder() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("standin")
}

fn library_without(symbols: &[&str]) -> PathBuf {
    folder().join(format!("libcuda-{}.so", symbols.join("-")))
}

fn compiler() -> cc::Build {
    let mut build = cc::Build::new();
    let target = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
    build.target(&target).host(&target).opt_level(1).debug(true).pic(true).std("gnu11");
    build.cargo_metadata(false).cargo_warnings(false).emit_rerun_if_env_changed(false);
    build.flags(["-Wno-missing-field-initializers", "-Wno-unused-parameter"]).include(headers());
    build
}

/// Compiles the sources once in a run, and links each variant once.
fn link(library: &Path, hidden: &[&str]) -> Result<(), String> {
    static OBJECTS: OnceLock<Result<Vec<PathBuf>, String>> = OnceLock::new();
    static LINKED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

    let objects = OBJECTS.get_or_init(|| compile().map_err(|error| error.to_string())).clone()?;
    let mut linked = LINKED.lock().unwrap();
    if !linked.iter().any(|done| done == library) {
        link_objects(library, &objects, hidden).map_err(|error| error.to_string())?;
        linked.push(library.into());
    }
    Ok(())
}

fn compile() -> Result<Vec<PathBuf>, Box<dyn std::error::Error>> {
    let mut build = compiler();
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("harness/standin/driver"))?
    {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "c") {
            build.file(path);
        }
    }
    fs::create_dir_all(folder())?;
    Ok(build.out_dir(folder()).try_compile_intermediates()?)
}

fn link_objects(library: &Path, objects: &[PathBuf], hidden: &[&str]) -> cuda_tests::Outcome {
    let mut exports = String::from("{ global: cu*; nccl*; standin_*; local: *;");
    hidden.iter().try_for_each(|symbol| write!(exports, " {symbol};"))?;
    let script = library.with_extension("map");
    fs::write(&script, exports + " };")?;

    let mut command = compiler().try_get_compiler()?.to_command();
    command.args(["-shared", "-pthread", "-Xlinker", "--version-script", "-Xlinker"]).arg(script);
    let output = command.args(objects).arg("-o").arg(library).output()?;
    match output.status.success() {
        true => Ok(()),
        false => Err(String::from_utf8_lossy(&output.stderr).into()),
    }
}

static LIBRARY: LazyLock<libloading::Library> = LazyLock::new(|| {
    let path = std::env::var_os(VARIABLE).expect("the case should be on the stand-in");
    // SAFETY: the library is ours, and its one initialiser only registers fork handlers.
    unsafe { libloading::Library::new(&path) }.unwrap()
});

/// Calls a function of `driver/control.c`.
macro_rules! control {
    ($name:ident($($argument:expr => $type:ty),*) $(-> $output:ty)?) => {{
        // SAFETY: each use gives the signature in `control.c`, and any pointer is a C string.
        let function = unsafe {
            LIBRARY.get::<extern "C" fn($($type),*) $(-> $output)?>(stringify!($name)).unwrap()
        };
        function($($argument),*)
    }};
}

fn text(pointer: *const c_char) -> Option<String> {
    // SAFETY: the stand-in returns null, or a C string in static memory.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into())
}

/// When queued work runs.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum Pace {
    /// When something waits for it, or else a moment later. This is the default.
    Running,
    /// Only when something waits for it or asks about it.
    OnDemand,
    /// Only in [`run`].
    Held,
}

pub fn pace(pace: Pace) {
    control!(standin_pace(pace => Pace));
}

/// Runs all work that can run. The host does not learn of it, so races stay visible.
pub fn run() {
    control!(standin_run());
}

/// How many queued operations that touch memory have not run.
pub fn pending() -> u64 {
    control!(standin_pending() -> u64)
}

/// Sets the version that the driver reports, such as 12020.
pub fn version(version: c_int) {
    control!(standin_version(version => c_int));
}

pub fn attribute(which: CUdevice_attribute, value: c_int) {
    control!(standin_attribute(which => CUdevice_attribute, value => c_int));
}

/// Takes pools and virtual memory from the devices.
pub fn only_plain_memory() {
    attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 0);
    attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 0);
}

/// Makes copies of pageable memory as asynchronous as those of pinned memory.
pub fn late_pageable_copies() {
    control!(standin_late_pageable_copies());
}

/// Has each host function run before the call that queues it returns, as if the caller were preempted.
pub fn early_host_functions() {
    control!(standin_early_host_functions());
}

/// Blocks every call of the driver until a communicator is aborted, as a free may that waits for its collective.
pub fn stall_calls_until_an_abort() {
    control!(standin_stall_calls(true => bool));
}

/// Honours the next `after` waits for events, and then ignores `count` of them.
pub fn ignore_waits(after: u64, count: u64) {
    control!(standin_ignore_waits(after => u64, count => u64));
}

/// Whether the peers of the newest communicator take part in its collectives.
pub fn nccl_peers(are_there: bool) {
    control!(standin_nccl_peers(are_there.into() => c_int));
}

/// Has the newest communicator meet an error in the background.
pub fn nccl_error(error: ncclResult_t, text: &CStr) {
    control!(standin_nccl_error(error => ncclResult_t, text.as_ptr() => *const c_char));
}

/// Kills a device's primary context.
pub fn fault(device: c_int, code: CUresult) {
    control!(standin_fault(device => c_int, code => CUresult));
}

/// Fails the `nth` call from now of a function, counting from 1. An empty name stands for every
/// function but those that clean up.
pub fn fail(function: &str, nth: u64, code: CUresult) {
    fail_repeatedly(function, nth, 1, code);
}

/// Like [`fail`], for so many calls in a row of any of the `functions` that the text names.
pub fn fail_repeatedly(functions: &str, nth: u64, repeats: u64, code: CUresult) {
    let names = CString::new(functions).unwrap();
    control!(standin_fail(names.as_ptr() => *const c_char, nth => u64, repeats => u64, code => CUresult));
}

/// Cancels [`fail`], and names the function that failed, if one did.
pub fn stop_failing() -> Option<String> {
    text(control!(standin_stop_failing() -> *const c_char))
}

/// The calls so far of all functions with this in their name.
pub fn calls(part_of_name: &str) -> u64 {
    let part = CString::new(part_of_name).unwrap();
    control!(standin_calls(part.as_ptr() => *const c_char) -> u64)
}

/// The calls so far that waited for a whole device.
pub fn device_waits() -> u64 {
    control!(standin_device_waits() -> u64)
}

/// How many of each thing have been created and not destroyed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Live {
    pub contexts: i64,
    pub streams: i64,
    pub events: i64,
    pub pools: i64,
    pub allocations: i64,
    pub pinned: i64,
    pub modules: i64,
    pub graphs: i64,
    pub executables: i64,
}

pub fn live() -> Live {
    let [contexts, streams, events, pools, allocations, pinned, modules, graphs, executables] =
        std::array::from_fn(|kind| control!(standin_live(kind as c_int => c_int) -> i64));
    Live { contexts, streams, events, pools, allocations, pinned, modules, graphs, executables }
}

/// From now on misuse does not end the process. Forgets any earlier [`objection`].
pub fn expect_objections() {
    control!(standin_expect_objections());
}

/// The first misuse since [`expect_objections`].
pub fn objection() -> Option<String> {
    text(control!(standin_objection() -> *const c_char))
}
