//! Wrong bindings of the separate libraries.

use super::*;
use crate::fetch::headers::folder;
use crate::libraries::LIBRARIES;

/// What `verify` finds in one library's edited bindings, against its newest header.
#[track_caller]
fn objects(module: &str, edits: &[Edit<'_>], expected: &[&str]) {
    let library = LIBRARIES.iter().find(|library| library.module == module).unwrap();
    let wheel = library.wheels.last().unwrap();
    if !folder(wheel).exists() {
        return not_run("the headers, from `cargo xtask fetch`");
    }
    let header = headers::in_wheel(library, wheel, &[Version::new(13, 5)]).unwrap();
    let (bindings, compiler) = (edited_in(module, edits), Compiler::host().unwrap());
    let examined = [examine(&bindings, &header, &compiler, true)];
    let problems: Vec<_> = Findings::of(&bindings, &examined).problems.into_keys().collect();
    assert_eq!(problems.len(), expected.len(), "{problems:#?}");
    for (problem, start) in problems.iter().zip(expected) {
        assert!(problem.starts_with(start), "{problem}");
    }
}

#[test]
fn objects_to_a_wrong_initializer_float_and_constant_type() {
    objects(
        "nccl",
        &[
            ("constants.rs", "forceAlgSelection: 1,", "forceAlgSelection: 0,"),
            ("constants.rs", "NCCL_UNDEF_FLOAT: f32 = -1.0", "NCCL_UNDEF_FLOAT: f32 = -1.5"),
            ("constants.rs", "NCCL_WIN_DEFAULT: c_int", "NCCL_WIN_DEFAULT: c_uint"),
        ],
        &[
            "NCCL_COLLCONFIG_INITIALIZER.9: the value is `1` in C, but `0` in Rust",
            "NCCL_UNDEF_FLOAT: the value is `-1.0f` in C, but `-1.5` in Rust",
            "NCCL_WIN_DEFAULT: the type",
        ],
    );
}

#[test]
fn objects_to_the_wrong_one_of_two_imported_types() {
    let edit = ("functions.rs", "stream: cudaStream_t", "stream: cudaEvent_t");
    objects("nccl", &[edit], &["ncclAllGather: the signature"]);
}

#[test]
fn objects_to_a_missing_function_that_only_c_plus_plus_sees() {
    let edit = ("functions.rs", "fn cublasHgemm(", "fn cublasHalfGemm(");
    objects("cublas", &[edit], &["cublasHalfGemm: not in C, but", "cublasHgemm: in C, but not"]);
}

#[test]
fn objects_to_a_wrong_last_version() {
    let edit = ("functions.rs", "    fn curandGenerate(", "    #[until(10, 3)] fn curandGenerate(");
    objects("curand", &[edit], &["curandGenerate: still in C, but marked as until 10.3"]);
}
