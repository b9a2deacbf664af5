//! What the real libraries can do with no GPU, and the absence of each library.

use std::error::Error as _;
use std::ffi::CStr;
use std::path::PathBuf;
use std::ptr::null_mut;

use cuda_rt::{ErrorKind, Report};
use cuda_sys::curand::*;
use cuda_sys::{Library, LoadError, Unavailable, Version};
use cuda_sys::{cublas, cublaslt, cudnn, cufft, cusolver, cusparse, nccl, nvjitlink, nvml};
use cuda_sys::{cufile::*, cupti::*, nvfatbin};
use cuda_tests::libraries::{CALLEE, CALLER, SEPARATE, check_symbols, fatbin, link};
use cuda_tests::{Case, Outcome, cache, call, cases, create};

pub fn cases() -> Vec<Case> {
    let absent = cases![
        with_no_library_each_call_returns_its_code,
        with_no_library_a_call_with_no_status_returns_a_fixed_value,
        the_doctor_lists_a_missing_library_but_not_as_a_problem,
    ];
    let absent = absent.into_iter().map(|case| {
        let variables = SEPARATE.iter().map(|it| format!("CUDA_SYS_{}", it.1.to_uppercase()));
        variables.fold(case.silent(), |case, name| case.env(name, "/no/such/library"))
    });
    let real = [12, 13].into_iter().flat_map(|major| {
        let cases = cases![
            curand_gives_the_sobol_sequence,
            a_refused_argument_is_invalid_input,
            nvjitlink_links_a_call_or_names_what_is_missing,
            every_symbol_resolves_or_is_another_versions,
            nvfatbin_wraps_a_cubin,
            a_raw_error_has_its_line_and_the_librarys_text,
            cupti_names_a_callback_and_refuses_an_unknown_one,
            cufile_keeps_a_setting_and_returns_a_struct.env("CUFILE_LOGFILE_PATH", "/dev/null"),
        ];
        let runtime =
            if major == 12 { "12.9/lib/libcudart.so.12" } else { "13.0/lib/libcudart.so.13" };
        let files = [
            ("CUDA_SYS_CURAND", fetched(major, "libcurand.so.10")),
            ("CUDA_SYS_NVJITLINK", fetched(major, &format!("libnvJitLink.so.{major}"))),
            ("CUDA_SYS_NVFATBIN", fetched(major, &format!("libnvfatbin.so.{major}"))),
            ("CUDA_SYS_CUFILE", fetched(major, "libcufile.so.0")),
            ("CUDA_SYS_CUPTI", fetched(major, &format!("libcupti.so.{major}"))),
            ("CUDA_SYS_RUNTIME", cache().join("cuda").join(runtime)),
        ];
        cases.into_iter().map(move |case| {
            let case = case.variant(format_args!("cuda_{major}"));
            files
                .iter()
                .fold(case, |case, (variable, file)| case.env(variable, file).needs_file(file))
        })
    });
    absent.chain(real).collect()
}

/// A library of a CUDA major, such as cuRAND.
pub fn fetched(major: u32, name: &str) -> PathBuf {
    cache().join(format!("libraries/{major}/lib/{name}"))
}

fn with_no_library_each_call_returns_its_code() -> Outcome {
    // SAFETY: no library is loaded, so nothing reads the arguments.
    let outcomes = unsafe {
        [
            (cublas::cublasCreate(null_mut()).result(), "CUBLAS_STATUS_NOT_INITIALIZED"),
            (cublaslt::cublasLtCreate(null_mut()).result(), "CUBLAS_STATUS_NOT_INITIALIZED"),
            (nccl::ncclGetVersion(null_mut()).result(), "ncclSystemError"),
            (curandGetVersion(null_mut()).result(), "CURAND_STATUS_INITIALIZATION_FAILED"),
            (cufft::cufftCreate(null_mut()).result(), "CUFFT_SETUP_FAILED"),
            (cusolver::cusolverDnCreate(null_mut()).result(), "CUSOLVER_STATUS_NOT_INITIALIZED"),
            (cusparse::cusparseCreate(null_mut()).result(), "CUSPARSE_STATUS_NOT_INITIALIZED"),
            (cudnn::cudnnCreate(null_mut()).result(), "CUDNN_STATUS_NOT_INITIALIZED"),
            (nvjitlink::nvJitLinkDestroy(null_mut()).result(), "NVJITLINK_ERROR_INTERNAL"),
            (nvml::nvmlInit().result(), "NVML_ERROR_LIBRARY_NOT_FOUND"),
            (nvfatbin::nvFatbinDestroy(null_mut()).result(), "NVFATBIN_ERROR_INTERNAL"),
            (cuFileDriverOpen().result(), "CU_FILE_DRIVER_NOT_INITIALIZED"),
            (cuptiGetVersion(null_mut()).result(), "CUPTI_ERROR_NOT_INITIALIZED"),
        ]
    };
    assert_eq!(outcomes.len(), SEPARATE.len());
    for (outcome, name) in outcomes {
        let status = outcome.unwrap_err();
        assert_eq!(status.name(), Some(name));
        assert!(status.source().is_some_and(|it| it.is::<LoadError>()), "{status:?}");
        let error = cuda_rt::Error::from(status);
        assert_eq!(error.kind(), ErrorKind::LibraryNotFound);
        assert!(error.to_string().contains("/no/such/library"), "{error}");
    }
    assert!(matches!(Library::Cudnn.check("cudnnCreate"), Err(Unavailable::Library(_))));
    Ok(())
}

fn with_no_library_a_call_with_no_status_returns_a_fixed_value() -> Outcome {
    // SAFETY: no library is loaded, so nothing reads the arguments.
    unsafe {
        assert_eq!(cudnn::cudnnGetVersion(), 0);
        assert_eq!(cusparse::cusparseGetMatType(null_mut()).0, 0);
        // Zero would mean the end of the file.
        assert_eq!(cuFileRead(null_mut(), null_mut(), 1, 0, 0), -1);
        cublas::cublasXerbla(null_mut(), 0);
        let text = CStr::from_ptr(nccl::ncclGetErrorString(nccl::ncclResult_t::ncclSuccess));
        assert!(text.to_str()?.contains("not available"));
    }
    Ok(())
}

fn the_doctor_lists_a_missing_library_but_not_as_a_problem() -> Outcome {
    let report = Report::collect_all();
    for (library, ..) in SEPARATE {
        assert!(report.to_string().contains(&format!("\n{library:<14}none\n")), "{report}");
        let name = format!(" {library} ");
        assert!(report.problems().iter().all(|it| !it.what.contains(&name)), "{report}");
    }
    Ok(())
}

fn curand_gives_the_sobol_sequence() -> Outcome {
    let generator = create!(curandCreateGeneratorHost(curandRngType_t::CURAND_RNG_QUASI_SOBOL32));
    let mut points = [1_u32; 1024];
    call!(curandGenerate(generator, points.as_mut_ptr(), points.len()));
    call!(curandDestroyGenerator(generator));
    // Its first dimension is the Gray code, read from the other end.
    assert_eq!(points, std::array::from_fn(|i| ((i ^ i >> 1) as u32).reverse_bits()));
    Ok(())
}

fn a_raw_error_has_its_line_and_the_librarys_text() -> Outcome {
    let statuses = [
        cuda_sys::runtime::cudaError_t::cudaErrorInvalidValue.result(),
        nvfatbin::nvFatbinResult::NVFATBIN_ERROR_NULL_POINTER.result(),
        CUptiResult::CUPTI_ERROR_INVALID_PARAMETER.result(),
    ];
    for (status, line) in statuses.into_iter().zip(line!() - 4..) {
        let status = status.unwrap_err();
        let place = format!(" at {}:{line}", file!());
        assert!(format!("{status:?}").ends_with(&place), "{status:?}");
        assert_eq!(cuda_rt::Error::from(status).log(), None, "an error loads no library");

        status.library().load()?;
        let error = cuda_rt::Error::from(status);
        assert!(error.to_string().starts_with(&format!("raw call{place}: {status}")), "{error}");
        // CUPTI may only repeat the name.
        assert!(error.log().is_some() || status.library() == Library::Cupti, "{error}");
    }
    let first = CUptiResult::CUPTI_ERROR_UNKNOWN.result();
    assert_eq!(first, CUptiResult::CUPTI_ERROR_UNKNOWN.result(), "the place does not count");
    Ok(())
}

fn a_refused_argument_is_invalid_input() -> Outcome {
    let generator = create!(curandCreateGeneratorHost(curandRngType_t::CURAND_RNG_QUASI_SOBOL32));
    // SAFETY: the generator is live.
    let set =
        |count| Ok(unsafe { curandSetQuasiRandomGeneratorDimensions(generator, count) }.result()?);
    set(2)?;
    let outcome: cuda_rt::Result<()> = set(0);
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().starts_with(&format!("raw call at {}:", file!())), "{error}");
    assert!(error.to_string().contains("CURAND_STATUS_OUT_OF_RANGE (104)"), "{error}");
    call!(curandDestroyGenerator(generator));
    Ok(())
}

fn nvjitlink_links_a_call_or_names_what_is_missing() -> Outcome {
    let cubin = link("sm_80", &[CALLER, CALLEE])?;
    assert!(cubin.starts_with(b"\x7fELF"));
    assert!(String::from_utf8_lossy(&cubin).contains(".text.store"));
    let error = link("sm_80", &[CALLER]).unwrap_err().to_string();
    assert!(error.contains("NVJITLINK_ERROR") && error.contains("triple"), "{error}");
    Ok(())
}

fn every_symbol_resolves_or_is_another_versions() -> Outcome {
    use Library::*;
    [Curand, NvJitLink, NvFatbin, Cufile, Cupti, Runtime].into_iter().try_for_each(check_symbols)
}

fn nvfatbin_wraps_a_cubin() -> Outcome {
    let cubin = link("sm_80", &[CALLER, CALLEE])?;
    let fatbin = fatbin("80", &cubin)?;
    assert!(fatbin.starts_with(&0xBA55_ED50_u32.to_le_bytes()));
    assert!(fatbin.windows(cubin.len()).any(|bytes| bytes == cubin));
    Ok(())
}

fn cupti_names_a_callback_and_refuses_an_unknown_one() -> Outcome {
    assert_eq!(Library::Cupti.load()?.version(), Library::Runtime.load()?.version());
    let domain = CUpti_CallbackDomain::CUPTI_CB_DOMAIN_DRIVER_API;
    let callback = CUpti_driver_api_trace_cbid::CUPTI_DRIVER_TRACE_CBID_cuMemAlloc_v2;
    let mut name = std::ptr::null();
    call!(cuptiGetCallbackName(domain, callback.0, &mut name));
    // SAFETY: CUPTI gave a static string, and `name` is a live pointer.
    unsafe {
        assert_eq!(CStr::from_ptr(name), c"cuMemAlloc_v2");
        let status = cuptiGetCallbackName(domain, 1 << 20, &mut name);
        assert_eq!(status, CUptiResult::CUPTI_ERROR_INVALID_PARAMETER);
    }
    Ok(())
}

fn cufile_keeps_a_setting_and_returns_a_struct() -> Outcome {
    let loaded = Library::Cufile.load()?;
    let major = Library::Runtime.load()?.cuda_major();
    assert_eq!(loaded.cuda_major(), major);
    assert_eq!(loaded.version(), Some(Version::new(1, if major == Some(12) { 14 } else { 15 })));

    let setting = CUFileSizeTConfigParameter_t::CUFILE_PARAM_EXECUTION_MAX_IO_THREADS;
    call!(cuFileSetParameterSizeT(setting, 3));
    let mut value = 0;
    call!(cuFileGetParameterSizeT(setting, &mut value));
    assert_eq!(value, 3);
    // SAFETY: cuFile checks this pointer.
    let status = unsafe { cuFileGetVersion(null_mut()) };
    assert_eq!(status.err, CUfileOpError::CU_FILE_INVALID_VALUE);
    assert_eq!(status.result().unwrap_err().library(), Library::Cufile);
    Ok(())
}
