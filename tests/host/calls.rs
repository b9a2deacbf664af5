//! What a raw call returns when its library, its symbol or its major is not there.

use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute;
use std::ptr::null_mut;

use cuda_sys::driver::{self, CUresult};
use cuda_sys::nvrtc::{self, nvrtcResult};
use cuda_sys::runtime::{self, cudaChannelFormatKind, cudaError_t, v12, v13};
use cuda_sys::{Library, Unavailable, Version, opencl};
use cuda_tests::{Case, Outcome, cache, cases};

pub fn cases() -> Vec<Case> {
    let with = |variable, file: &str, cases: Vec<Case>| {
        let file = cache().join("cuda").join(file);
        cases.into_iter().map(move |case| case.env(variable, &file).needs_file(&file))
    };
    let without_libraries =
        cases![with_no_library_each_api_returns_its_code].into_iter().map(|case| {
            let variables =
                ["CUDA_SYS_DRIVER", "CUDA_SYS_RUNTIME", "CUDA_SYS_NVRTC", "CUDA_SYS_OPENCL"];
            variables
                .into_iter()
                .fold(case.silent(), |case, name| case.env(name, "/no/such/library"))
        });
    without_libraries
        .chain(with(
            "CUDA_SYS_RUNTIME",
            "12.9/lib/libcudart.so.12",
            cases![runtime_12_has_all_of_v12_and_none_of_v13],
        ))
        .chain(with(
            "CUDA_SYS_RUNTIME",
            "13.0/lib/libcudart.so.13",
            cases![runtime_13_refuses_v12_and_later_symbols],
        ))
        .chain(with(
            "CUDA_SYS_NVRTC",
            "13.0/lib/libnvrtc.so.13",
            cases![a_removed_symbol_is_told_from_a_later_one, any_exported_symbol_can_be_looked_up],
        ))
        .collect()
}

fn with_no_library_each_api_returns_its_code() -> Outcome {
    let (mut output, mut status) = (7, 0);
    // SAFETY: no library is loaded, so nothing reads the arguments. `status` is a live integer.
    unsafe {
        assert_eq!(
            driver::cuDriverGetVersion(&mut output),
            CUresult::CUDA_ERROR_SHARED_OBJECT_INIT_FAILED
        );
        assert_eq!(
            v13::cudaGetDeviceCount(&mut output),
            cudaError_t::cudaErrorSharedObjectInitFailed
        );
        assert_eq!(
            nvrtc::nvrtcGetNumSupportedArchs(&mut output),
            nvrtcResult::NVRTC_ERROR_INTERNAL_ERROR
        );
        assert_eq!(opencl::clFlush(null_mut()), opencl::CL_PLATFORM_NOT_FOUND_KHR);
        assert!(opencl::clCreateUserEvent(null_mut(), null_mut()).is_null());
        assert!(opencl::clCreateUserEvent(null_mut(), &mut status).is_null());
        let text = CStr::from_ptr(runtime::cudaGetErrorString(cudaError_t::cudaSuccess));
        assert!(text.to_str()?.contains("not available"));
        let format = runtime::cudaCreateChannelDesc(
            8,
            0,
            0,
            0,
            cudaChannelFormatKind::cudaChannelFormatKindSigned,
        );
        assert_eq!(format.f, cudaChannelFormatKind::cudaChannelFormatKindNone);
    }
    assert_eq!((output, status), (7, opencl::CL_PLATFORM_NOT_FOUND_KHR));
    assert!(matches!(Library::Driver.check("cuInit"), Err(Unavailable::Library(_))));
    Ok(())
}

/// The functions of one generated module, read from its source.
fn functions(source: &str) -> impl Iterator<Item = &str> {
    source.lines().filter_map(|line| Some(line.strip_prefix("    fn ")?.split_once('(')?.0))
}

fn runtime_12_has_all_of_v12_and_none_of_v13() -> Outcome {
    let shared = functions(include_str!("../../cuda-sys/src/generated/runtime/functions.rs"));
    let own = functions(include_str!("../../cuda-sys/src/generated/runtime12/functions.rs"));
    let found = shared.chain(own).map(|name| Library::Runtime.check(name));
    assert_eq!(found.collect::<Result<Vec<()>, _>>()?.len(), 319);

    // libcudart 12 exports this name too, for a struct of another size.
    // SAFETY: the call is refused, so nothing reads the arguments.
    let code = unsafe { v13::cudaGetDeviceProperties(null_mut(), 0) };
    assert_eq!(code, cudaError_t::cudaErrorSharedObjectSymbolNotFound);
    let why = Library::Runtime.check("cudaGetDeviceProperties").unwrap_err();
    assert!(matches!(why, Unavailable::OtherMajor { needs: 13, .. }), "{why}");
    Ok(())
}

fn runtime_13_refuses_v12_and_later_symbols() -> Outcome {
    let mut version = 0;
    // SAFETY: `version` is a live integer, and the calls with null arguments are refused.
    unsafe {
        // The second call finds its address in place.
        for _ in 0..2 {
            assert_eq!(runtime::cudaRuntimeGetVersion(&mut version), cudaError_t::cudaSuccess);
        }
        let refused = cudaError_t::cudaErrorSharedObjectSymbolNotFound;
        assert_eq!(v12::cudaPointerGetAttributes(null_mut(), null_mut()), refused);
        assert_eq!(v13::cudaExecutionCtxDestroy(null_mut()), refused);
    }
    assert_eq!(version, 13000);
    Library::Runtime.check("cudaPointerGetAttributes")?;
    let why = Library::Runtime.check("cudaThreadExit").unwrap_err();
    assert!(matches!(why, Unavailable::OtherMajor { needs: 12, .. }), "{why}");
    let why = Library::Runtime.check("cudaExecutionCtxDestroy").unwrap_err();
    assert!(
        matches!(why, Unavailable::Symbol { needs, .. } if needs == Version::new(13, 1)),
        "{why}"
    );
    Ok(())
}

fn a_removed_symbol_is_told_from_a_later_one() -> Outcome {
    let later = Library::Nvrtc.check("nvrtcGetTileIR").unwrap_err().to_string();
    assert!(later.contains("nvrtcGetTileIR needs CUDA 13.2") && later.contains("13.0"), "{later}");
    let removed = Library::Nvrtc.check("nvrtcGetNVVM").unwrap_err().to_string();
    assert!(removed.contains("does not export nvrtcGetNVVM, which CUDA 12.0 has"), "{removed}");
    Ok(())
}

fn any_exported_symbol_can_be_looked_up() -> Outcome {
    type GetVersion = unsafe extern "C" fn(*mut c_int, *mut c_int) -> nvrtcResult;
    let library = Library::Nvrtc.load()?;
    assert_eq!(library.symbol(c"nvrtcNoSuchFunction"), None);
    let address = library.symbol(c"nvrtcVersion").ok_or("no symbol")?;
    let (mut major, mut minor) = (0, 7);
    // SAFETY: this is the signature in `nvrtc.h`, and the pointers are to live integers.
    unsafe { transmute::<*mut c_void, GetVersion>(address.as_ptr())(&mut major, &mut minor) }
        .result()?;
    assert_eq!((major, minor), (13, 0));
    Ok(())
}
