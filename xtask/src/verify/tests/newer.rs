//! `verify --toolkit` against a toolkit that is newer than the bindings.

use serde_json::Value;
use xshell::Shell;

use super::*;

/// The JSON report on a CUDA 13.99, which is the newest pinned toolkit with `cuda.h` edited.
fn report(edits: &[(&str, &str)]) -> Option<Value> {
    let mut text = std::fs::read_to_string(cuda_h(Version::new(13, 5))?.path()).unwrap();
    for (old, new) in [&[("CUDA_VERSION 13050", "CUDA_VERSION 13990")], edits].concat() {
        assert!(text.contains(old), "cuda.h no longer has `{old}`");
        text = text.replacen(old, new, 1);
    }
    let sh = Shell::new().unwrap();
    let folder = sh.create_temp_dir().unwrap();
    sh.write_file(folder.path().join("include/cuda.h"), text).unwrap();
    sh.write_file(folder.path().join("include/cuda_runtime.h"), "").unwrap();

    let headers = toolkit::headers(Some(folder.path())).unwrap();
    let (bindings, compilers) = (edited(&[]), [Compiler::host().unwrap()]);
    let examined = examine_all(&bindings, &headers, &compilers, false).unwrap();
    Some(json::report(&examined, &Findings::of(&bindings, &examined)))
}

fn items(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|remark| remark["item"].as_str().unwrap()).collect()
}

#[test]
fn additions_are_notes() {
    let Some(report) = report(&[
        ("CU_LIMIT_MAX\n", "CU_LIMIT_NEW, CU_LIMIT_MAX\n"),
        ("cuMemFree_v2", "cuMemFree_v3"),
        ("typedef struct CUctx_st", "int cuNew(void); typedef struct CUctx_st"),
    ]) else {
        return;
    };
    assert_eq!((&report["ok"], items(&report["differences"])), (&true.into(), vec![]));
    assert_eq!(
        items(&report["notes"]),
        ["CUDA_VERSION", "CU_LIMIT_MAX", "CU_LIMIT_NEW", "cuMemFree", "cuMemFree_v3", "cuNew"]
    );
    assert_eq!(report["checked"][0]["version"], "13.99");
}

#[test]
fn a_changed_layout_value_or_signature_is_a_difference() {
    let Some(report) = report(&[
        ("float hitRatio;", "int hitRatio;"),
        ("char bytes[16];", "char bytes[16]; int more;"),
        ("CU_DEVICE_CPU               ((CUdevice)-1)", "CU_DEVICE_CPU ((CUdevice)1)"),
        ("cuInit(unsigned int Flags)", "cuInit(size_t Flags)"),
    ]) else {
        return;
    };
    assert_eq!(report["ok"], false);
    let differences = items(&report["differences"]);
    for item in ["CUaccessPolicyWindow_st.hitRatio", "CUuuid_st", "CU_DEVICE_CPU", "cuInit"] {
        assert!(differences.contains(&item), "{item} is not in {differences:?}");
    }
}
