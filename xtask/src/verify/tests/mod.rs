//! Feeds `verify` wrong bindings, and requires it to object.

mod libraries;
mod newer;
mod planted;

use super::*;
use crate::api::Definition;
use crate::fetch::toolkit_folder;
use crate::headers::Version;
use crate::libraries::DRIVER;
use crate::module::Module;
use crate::support::not_run;

/// One edit to a generated file: its path, the text to find, and what to put there.
type Edit<'a> = (&'a str, &'a str, &'a str);

fn edited(edits: &[Edit<'_>]) -> Bindings {
    edited_in("driver", edits)
}

/// The bindings of one module, with those that it imports from.
fn edited_in(module: &str, edits: &[Edit<'_>]) -> Bindings {
    let mut files = bindings::committed_files().unwrap();
    let is_imported = |path: &str| module != "driver" && path.starts_with("runtime");
    files.retain(|path, _| {
        path.starts_with("driver/") || path.starts_with(&format!("{module}/")) || is_imported(path)
    });
    for (path, right, wrong) in edits {
        let text = files.get_mut(&format!("{module}/{path}")).unwrap();
        assert!(text.contains(right), "{path} no longer has `{right}`");
        *text = text.replacen(right, wrong, 1);
    }
    Bindings::parse(&files).unwrap()
}

fn examine<'a>(
    bindings: &Bindings,
    header: &'a Header,
    compiler: &'a Compiler,
    is_newest: bool,
) -> Examined<'a> {
    findings::examine(bindings, header, &Source::new(header).unwrap(), compiler, is_newest).unwrap()
}

fn cuda_h(version: Version) -> Option<Header> {
    let include = toolkit_folder(version).join("include");
    let header =
        Header { library: DRIVER, version, include, siblings: Vec::new(), role: Role::Source };
    if !header.path().exists() {
        not_run("the headers, from `cargo xtask fetch`");
        return None;
    }
    Some(header)
}

/// What `verify` finds in the edited driver bindings, against one `cuda.h`, for the host or Windows.
fn problems(edits: &[Edit<'_>], on_windows: bool, is_whole: bool) -> Option<Vec<String>> {
    let header = cuda_h(Version::new(12, 9))?;
    let mut compiler = Compiler::host().unwrap();
    if on_windows && !compiler.is_for_windows() {
        let Some(clang) = compiler.others().unwrap().into_iter().find(Compiler::is_for_windows)
        else {
            not_run("clang");
            return None;
        };
        compiler = clang;
    }
    let bindings = edited(edits);
    let examined = [examine(&bindings, &header, &compiler, false)];
    let mut findings = Findings::of(&bindings, &examined);
    if is_whole {
        findings.add_whole(&bindings, &examined);
    }
    Some(findings.problems.into_keys().collect())
}

#[track_caller]
fn objects(edits: &[Edit<'_>], expected: &[&str]) {
    if let Some(problems) = problems(edits, false, false) {
        assert_eq!(problems, expected);
    }
}

#[test]
fn the_committed_bindings_pass() {
    objects(&[], &[]);
}

#[test]
fn objects_to_a_field_of_another_type_with_the_same_size() {
    objects(
        &[("records.rs", "pub hitRatio: f32", "pub hitRatio: c_int")],
        &[
            "CUaccessPolicyWindow_st.hitRatio: the type is `float hitRatio` in C, but `c_int` in Rust",
        ],
    );
}

#[test]
fn objects_to_a_wrong_offset_size_and_alignment() {
    let union = "CUstreamBatchMemOpParams_union, size 48, align 8";
    objects(
        &[
            ("layouts.rs", "hitRatio: 16", "hitRatio: 20"),
            ("layouts.rs", union, &union.replace("48, align 8", "56, align 4")),
        ],
        &[
            "CUaccessPolicyWindow_st.hitRatio: the offset is 16 in C, but 20 in Rust",
            "CUstreamBatchMemOpParams_union: the alignment is 8 in C, but 4 in Rust",
            "CUstreamBatchMemOpParams_union: the size is 48 in C, but 56 in Rust",
        ],
    );
}

#[test]
fn objects_to_wrong_constants() {
    objects(
        &[
            ("enums.rs", "CUDA_ERROR_NOT_READY = 600", "CUDA_ERROR_NOT_READY = 601"),
            ("constants.rs", "CU_STREAM_LEGACY: CUstream = 1", "CU_STREAM_LEGACY: CUstream = 2"),
        ],
        &[
            "CUDA_ERROR_NOT_READY: the value is 600 in C, but 601 in Rust",
            "CU_STREAM_LEGACY: the value is 1 in C, but 2 in Rust",
        ],
    );
}

#[test]
fn objects_to_a_wrong_signature() {
    objects(
        &[("functions.rs", "fn cuInit(Flags: c_uint)", "fn cuInit(Flags: usize)")],
        &["cuInit: the signature is `CUresult cuInit ( unsigned int Flags )` in C, but \
           `fn(usize) -> CUresult` in Rust"],
    );
}

#[test]
fn objects_to_a_name_for_the_wrong_symbol() {
    objects(
        &[("functions.rs", "cuMemAlloc_v2 as cuMemAlloc;", "cuMemAllocHost_v2 as cuMemAlloc;")],
        &["cuMemAlloc: the symbol is `cuMemAlloc_v2` in C, but `cuMemAllocHost_v2` in Rust"],
    );
}

#[test]
fn a_name_may_be_moved_only_by_a_header_that_came_after_its_release() {
    let Some((old, new)) = cuda_h(Version::new(12, 9)).zip(cuda_h(Version::new(13, 0))) else {
        return;
    };
    let bindings = edited(&[(
        "functions.rs",
        "pub use",
        "pub use super::cuCtxCreate_v2 as cuCtxCreate; pub use",
    )]);
    let compiler = Compiler::host().unwrap();
    let objects = |version| {
        let headers = [old.clone(), Header { version, ..new.clone() }];
        let examine = |header| examine(&bindings, header, &compiler, false);
        let findings = Findings::of(&bindings, &headers.each_ref().map(examine));
        findings.problems.keys().any(|problem| problem.starts_with("cuCtxCreate:"))
    };
    assert!(objects(Version::new(13, 0)));
    assert!(!objects(Version::new(13, 99)));
}

#[test]
fn objects_to_missing_items() {
    objects(
        &[
            ("functions.rs", "fn cuInit(", "fn cuInitialise("),
            ("constants.rs", "CU_DEVICE_CPU", "CU_DEVICE_HOST"),
            ("enums.rs", "CU_LIMIT_STACK_SIZE", "CU_LIMIT_STACK"),
            ("records.rs", "pub hitRatio: f32,", ""),
        ],
        &[
            "CU_DEVICE_CPU: in C, but not in the bindings",
            "CU_LIMIT_STACK_SIZE: in C, but not in the bindings",
            "CUaccessPolicyWindow_st.hitRatio: in C, but not in the bindings",
            "cuInit: in C, but not in the bindings",
        ],
    );
}

#[test]
fn objects_to_a_wrong_first_version() {
    objects(
        &[
            ("functions.rs", "(12, 0)]\n    fn cuInit(", "(13, 0)]\n    fn cuInit("),
            (
                "functions.rs",
                "(13, 0)]\n    fn cuCtxGetDevice_v2(",
                "(12, 9)]\n    fn cuCtxGetDevice_v2(",
            ),
        ],
        &[
            "cuCtxGetDevice_v2: not in C yet, but marked as since 12.9",
            "cuInit: in C already, but marked as since 13.0",
        ],
    );
}

#[test]
fn objects_to_an_invented_item_a_lost_name_and_a_known_difference_that_no_header_has() {
    let edits = [
        (
            "constants.rs",
            "pub const CUDA_VERSION: u32 = ",
            "pub const CU_NEW: u32 = 1; pub const CUDA_VERSION: u32 = 9",
        ),
        ("functions.rs", "pub use super::cuMemAlloc_v2 as cuMemAlloc;", ""),
    ];
    let Some(problems) = problems(&edits, false, true) else { return };
    for start in ["CU_NEW: in the bindings, but", "cuMemAlloc: a name for", "CUDA_VERSION: 913"] {
        assert!(problems.iter().any(|problem| problem.starts_with(start)), "{start}");
    }
}

#[test]
fn objects_to_a_type_that_is_right_only_on_linux() {
    let edits = [("aliases.rs", "cuuint64_t = u64", "cuuint64_t = c_ulong")];
    let Some(on_windows) = problems(&edits, true, false) else { return };
    assert!(
        on_windows.iter().any(|problem| problem.starts_with("cuuint64_t: the type")),
        "{on_windows:?}"
    );
    if cfg!(target_os = "linux") {
        objects(&edits, &[]);
    }
}

#[test]
fn rustc_objects_where_it_sees_something_else() {
    let mut bindings =
        edited(&[("functions.rs", "fn cuInit(Flags: c_uint)", "fn cuInit(Flags: usize)")]);
    let driver = bindings.0.get_mut(&Module::DRIVER).unwrap();
    driver.types.retain(|name, _| name == "CUipcMemHandle_st");
    driver.functions.retain(|name, _| name == "cuInit");
    (driver.constants, driver.renames) = Default::default();
    let Some(Definition::Record(handle)) = driver.types.values_mut().next() else { panic!() };
    handle.layout.size = 63;

    let complaint = rustc::confirm(&bindings).unwrap_err().to_string();
    assert!(complaint.contains("size_of::<CUipcMemHandle_st>()) as i64 == 63"), "{complaint}");
    assert!(complaint.contains("cuInit"), "{complaint}");
}
