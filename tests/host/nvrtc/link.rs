//! Linking with the real nvJitLink of each major version.

use cuda_rt::ErrorKind;
use cuda_rt::nvrtc::{Compiled, Linker, Program};
use cuda_tests::{Case, Outcome, cache, cases, saved_forms};

use super::{assert_error, nvcc, nvcc_path};
use crate::libraries::fetched;

const CALLER: &str = r#"
    __device__ int twice(int);
    template <class T> __global__ void apply(T *x) { *x = twice(*x); }"#;
const CALLEE: &str = "__device__ int twice(int x) { return 2 * x; }";

pub fn cases() -> Vec<Case> {
    let on = |(major, minor)| {
        let nvrtc = cache().join(format!("cuda/{major}.{minor}/lib/libnvrtc.so.{major}"));
        let linker = fetched(major, &format!("libnvJitLink.so.{major}"));
        let cases = cases![
            programs_cubins_and_ptx_link_in_any_mix.silent(),
            link_time_optimisation_inlines_a_call,
            an_undefined_or_repeated_symbol_is_named,
            what_both_programs_include_is_no_repeat.silent(),
            the_device_runtime_is_found_for_a_kernel_that_launches_kernels,
            bad_inputs_are_refused,
        ];
        cases.into_iter().map(move |case| {
            let case = case.variant(format_args!("cuda_{major}"));
            let case = case.env("CUDA_SYS_NVRTC", &nvrtc).needs_file(&nvrtc);
            case.env("CUDA_SYS_NVJITLINK", &linker).needs_file(&linker)
        })
    };
    let newest = fetched(13, "libnvJitLink.so.13");
    let others = cases![
        a_missing_library_is_an_error.env("CUDA_SYS_NVJITLINK", "no-such-file"),
        nvccs_binaries_link_only_when_they_are_trusted
            .env("CUDA_SYS_NVJITLINK", &newest)
            .needs_file(&newest)
            .needs_file(nvcc_path()),
    ];
    [(12, 9), (13, 0)].into_iter().flat_map(on).chain(others).collect()
}

fn caller() -> Program {
    Program::new(CALLER).name_expression("apply<int>")
}

fn holds(linked: &Compiled, text: &str) -> bool {
    linked.as_ref().windows(text.len()).any(|bytes| bytes == text.as_bytes())
}

fn programs_cubins_and_ptx_link_in_any_mix() -> Outcome {
    let (start, callee) =
        (Linker::new().program(caller()), Program::new(CALLEE).option("-rdc=true"));
    let mut linkers =
        vec![start.clone().program(callee.clone()), start.clone().image(callee.compile("sm_90")?)];
    let ptx = callee.compile("compute_80")?;
    for (_form, bytes) in saved_forms(str::from_utf8(ptx.as_ref())?) {
        linkers.push(start.clone().image(bytes));
    }
    for linker in linkers {
        let linked = linker.link("sm_90")?;
        assert!(linked.as_ref().starts_with(b"\x7fELF") && holds(&linked, ".text._Z5twicei"));
        assert!(holds(&linked, linked.lowered_name("apply<int>")?));
    }
    Ok(())
}

fn link_time_optimisation_inlines_a_call() -> Outcome {
    let linker = Linker::new().program(caller().option("-dlto"));
    let linked = linker.program(Program::new(CALLEE).option("-dlto")).link("sm_90")?;
    assert!(holds(&linked, linked.lowered_name("apply<int>")?));
    assert!(!holds(&linked, ".text._Z5twicei"));
    Ok(())
}

fn an_undefined_or_repeated_symbol_is_named() -> Outcome {
    let twice = Linker::new().program(Program::new(CALLEE)).program(Program::new(CALLEE));
    let optimised = Linker::new().program(caller().option("-dlto"));
    let ptx = Program::new(CALLEE).option("-rdc=true").compile("compute_80")?;
    let in_ptx_too = Linker::new().image(ptx).program(Program::new(CALLEE));
    let in_lto_too = Linker::new().program(Program::new(CALLEE).option("-dlto"));
    let in_lto_too = in_lto_too.program(caller()).program(Program::new(CALLEE));
    for linker in [Linker::new().program(caller()), optimised, twice, in_ptx_too, in_lto_too] {
        let error = linker.link("sm_90").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Compile, "{error}");
        assert!(error.to_string().contains("_Z5twicei"), "{error}");
    }
    let error = Linker::new().program(caller()).link("sm_90").unwrap_err();
    assert!(error.to_string().contains("in 'program 0'"), "{error}");
    Ok(())
}

fn what_both_programs_include_is_no_repeat() -> Outcome {
    let shared = r#"
        #include <cuda_fp16.h>
        template <class T> __noinline__ __device__ T same(T x) { printf("same"); return x; }
        static __device__ int own;
        extern __shared__ float tile[];"#;
    let [first, second] = ["first", "second"].map(|name| {
        let kernel =
            format!("__global__ void {name}(__half *x) {{ *x = same(*x); own += tile[0]; }}");
        Program::new(&[shared, &kernel].concat()).option("-rdc=true")
    });
    let start = Linker::new().program(first);
    for linker in [start.clone().image(second.compile("compute_80")?), start.program(second)] {
        let linked = linker.link("sm_90")?;
        assert!(holds(&linked, "first") && holds(&linked, "second"));
    }
    Ok(())
}

fn the_device_runtime_is_found_for_a_kernel_that_launches_kernels() -> Outcome {
    let source = r#"
        __global__ void child() {}
        extern "C" __global__ void parent() { child<<<1, 1>>>(); }"#;
    for option in ["-rdc=true", "-dlto"] {
        let linked = Linker::new().program(Program::new(source).option(option)).link("sm_90")?;
        assert!(holds(&linked, ".text.parent") && holds(&linked, "_Z5childv"));
    }
    Ok(())
}

fn bad_inputs_are_refused() -> Outcome {
    let good = Linker::new().program(Program::new(CALLEE));
    let cubin = Program::new(CALLEE).option("-rdc=true").compile("sm_120")?;
    let mut changed = Vec::from(cubin.as_ref());
    // This byte of the ELF header is padding, which no check reads.
    changed[15] ^= 1;
    let whole = Program::new(CALLEE).compile("sm_90")?;
    let library = std::fs::read(cache().join("cuda/13.0/lib/libcudadevrt.a"))?;
    for (linker, target, kind, words) in [
        (Linker::new().image(whole), "sm_90", ErrorKind::InvalidImage, "-rdc=true"),
        (good.clone().image(changed), "sm_120", ErrorKind::InvalidInput, "trusted_image"),
        (good.clone().image(&library[..300_000]), "sm_90", ErrorKind::InvalidImage, "truncated"),
        (Linker::new().image(&cubin), "sm_250", ErrorKind::InvalidInput, "the target"),
        (Linker::new(), "sm_90", ErrorKind::InvalidInput, "nothing to link"),
        (good.clone(), "compute_90", ErrorKind::InvalidInput, "makes a cubin"),
        (good.clone().option("-arch=sm_80"), "sm_90", ErrorKind::InvalidInput, "-arch=sm_80"),
        (good.clone().option("-nonsense"), "sm_90", ErrorKind::InvalidInput, "-nonsense"),
        (good.clone().option("-a\0"), "sm_90", ErrorKind::InvalidInput, "NUL"),
        (good.clone().image(CALLEE), "sm_90", ErrorKind::InvalidImage, "image 0"),
        (good.image(&cubin.as_ref()[..200]), "sm_90", ErrorKind::InvalidImage, "truncated"),
        (Linker::new().image(&cubin), "sm_90", ErrorKind::InvalidInput, "image 0"),
        (Linker::new().image(&cubin), "sm_1", ErrorKind::InvalidInput, "sm_1"),
    ] {
        let error = linker.link(target).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    }
    Ok(())
}

fn a_missing_library_is_an_error() -> Outcome {
    let linker = Linker::new().image(".version 8.0\n.target sm_80\n");
    let error = linker.link("sm_90").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::LibraryNotFound, "{error}");
    Ok(())
}

fn nvccs_binaries_link_only_when_they_are_trusted() -> Outcome {
    let kernel = "__device__ int twice(int); __global__ void apply(int *x) { *x = twice(*x); }";
    let start = Linker::new().image(nvcc(kernel, &["-ptx", "-rdc=true", "-arch=sm_90"])?);
    for options in [
        &["-cubin", "-rdc=true", "-arch=sm_90"],
        &["-fatbin", "-rdc=true", "-arch=sm_90"],
        &["-fatbin", "-rdc=true", "-gencode=arch=compute_90,code=lto_90"],
        &["-ltoir", "-dlto", "-arch=sm_90"],
        &["-lib", "-rdc=true", "-arch=sm_90"],
    ] {
        let mut bytes = nvcc(CALLEE, options)?;
        // SAFETY: nvcc has just written the bytes.
        let linked = unsafe { start.clone().trusted_image(&bytes) }.link("sm_90")?;
        assert!(holds(&linked, ".text._Z5twicei"), "{options:?}");

        assert_error(
            start.clone().image(&bytes).link("sm_90"),
            ErrorKind::InvalidInput,
            "trusted_image",
        );
        // In LTO-IR, this damage makes nvJitLink end the process.
        bytes[12] ^= 0xff;
        assert!(start.clone().image(&bytes).link("sm_90").is_err(), "{options:?}");
    }
    Ok(())
}
