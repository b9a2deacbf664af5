//! What cuda-sys's types do, with no library loaded.

use std::any::TypeId;
use std::collections::HashSet;
use std::error::Error as _;
use std::fs;
use std::path::Path;

use cuda_rt::{Error, ErrorCode, ErrorKind};
use cuda_sys::driver::{self, CUevent_flags, CUresult, CUuuid};
use cuda_sys::{cublas, cublaslt, cudnn, cufft, cusolver, cusparse, nccl, runtime};
use cuda_tests::{Case, Outcome, cases};

pub fn cases() -> Vec<Case> {
    cases![
        an_enum_prints_its_name_or_its_number,
        flags_combine,
        members_of_anonymous_unions_have_their_c_names,
        the_reference_links_dates_and_lists_what_is_not_bound,
        plain_structs_compare,
        one_type_in_c_is_one_type_here,
        a_status_becomes_an_error_of_its_kind,
    ]
}

fn an_enum_prints_its_name_or_its_number() -> Outcome {
    assert_eq!(format!("{:?}", CUresult::CUDA_ERROR_NOT_READY), "CUDA_ERROR_NOT_READY");
    assert_eq!(format!("{:?}", CUresult(54321)), "54321");
    assert_eq!(format!("{:?}", cublas::cublasGemmAlgo_t(-1)), "CUBLAS_GEMM_DFALT");
    assert_eq!(format!("{:?}", cublas::cublasGemmAlgo_t(-7)), "-7");
    assert_eq!(format!("{:?}", nccl::ncclDataType_t::ncclHalf), "ncclFloat16");
    Ok(())
}

fn flags_combine() -> Outcome {
    let mut flags = CUevent_flags::CU_EVENT_BLOCKING_SYNC | CUevent_flags::CU_EVENT_DISABLE_TIMING;
    flags |= CUevent_flags::CU_EVENT_INTERPROCESS;
    assert_eq!(u32::from(flags), 7);
    assert_eq!(u64::from(driver::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD), 2);
    assert_eq!((flags & CUevent_flags::CU_EVENT_DISABLE_TIMING).0, 2);
    Ok(())
}

fn members_of_anonymous_unions_have_their_c_names() -> Outcome {
    const EMPTY: driver::CUstreamBatchMemOpParams = driver::CUstreamBatchMemOpParams::ZEROED;
    let mut op = EMPTY;
    // SAFETY: all 48 bytes are initialised, and every member is made of integers.
    unsafe {
        op.waitValue.value64 = 5 << 32 | 7;
        assert_eq!(op.writeValue.value, 7);
        assert_eq!(op.pad, [0, 0, 5 << 32 | 7, 0, 0, 0]);
    }
    let mut node = driver::CUgraphNodeParams::ZEROED;
    node.conditional.size = 2;
    // SAFETY: every byte is initialised.
    assert_eq!(unsafe { node.conditional.size }, 2);
    Ok(())
}

fn the_reference_links_dates_and_lists_what_is_not_bound() -> Outcome {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../cuda-sys/src/generated");
    let read = |file: &str| fs::read_to_string(folder.join(file));
    let declaration = |module: &str, name: &str| -> Result<String, Box<dyn std::error::Error>> {
        let source = read(&format!("{module}/functions.rs"))?;
        let found = source.split("\n\n").find(|text| text.contains(&format!("fn {name}(")));
        Ok(found.ok_or(name)?.to_owned())
    };
    let link =
        "(https://docs.nvidia.com/cuda/cuda-driver-api/group__CUDA__MEM.html#:~:text=cuMemAlloc)";
    assert!(declaration("driver", "cuMemAlloc_v2")?.contains(link));
    assert!(declaration("driver", "cuCtxCreate_v2")?.contains("[`cuCtxCreate_v4`] replaces it"));
    assert!(declaration("nvjitlink", "nvJitLinkCreate")?.contains("Since CUDA 12.3."));
    // This release is between two that the bindings are made from.
    assert!(declaration("nccl", "ncclCommSplit")?.contains("Since NCCL 2.18."));
    assert!(read("cufile/not_bound.md")?.contains("`IS_CUFILE_ERR`"));
    assert!(
        read("driver/records.rs")?.contains("pub struct CUipcMemHandle_st {\n    pub reserved:")
    );
    Ok(())
}

fn plain_structs_compare() -> Outcome {
    let uuids = [CUuuid { bytes: [1; 16] }, CUuuid::default(), runtime::cudaUUID_t::default()];
    assert_eq!(HashSet::from(uuids).len(), 2);
    assert_ne!(nccl::ncclUniqueId { internal: [1; 128] }, nccl::ncclUniqueId::default());
    assert_ne!(driver::CUipcMemHandle { reserved: [1; 64] }, driver::CUipcMemHandle::default());
    assert_ne!(runtime::cuComplex { x: 0.0, y: 1.0 }, cufft::cufftComplex::default());
    Ok(())
}

fn one_type_in_c_is_one_type_here() -> Outcome {
    macro_rules! same {
        ($first:ty $(, $other:ty)+) => {
            $(assert_eq!(TypeId::of::<$first>(), TypeId::of::<$other>(), stringify!($other));)+
        };
    }
    same!(driver::CUstream, runtime::cudaStream_t, cublas::cudaStream_t, nccl::cudaStream_t);
    same!(driver::CUevent, runtime::cudaEvent_t, *mut runtime::v12::CUevent_st);
    same!(driver::CUgraph, runtime::v13::cudaGraph_t, cudnn::cudaGraph_t);
    same!(driver::CUgraphExec, runtime::cudaGraphExec_t);
    same!(driver::CUmemoryPool, runtime::cudaMemPool_t);
    same!(runtime::cudaDataType, cublaslt::cudaDataType_t, cusparse::cudaDataType);
    same!(cublas::cublasFillMode_t, cusolver::cublasFillMode_t);
    same!(cublas::__half, cusparse::__half);
    Ok(())
}

fn a_status_becomes_an_error_of_its_kind() -> Outcome {
    CUresult::CUDA_SUCCESS.result()?;
    let fault = Error::from(CUresult::CUDA_ERROR_ILLEGAL_ADDRESS.result().unwrap_err());
    assert_eq!(fault.code(), Some(ErrorCode::Driver(CUresult(700))));
    assert!(fault.is_fatal());

    for (outcome, kind) in [
        (cublas::cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED.result(), ErrorKind::OutOfMemory),
        (cudnn::cudnnStatus_t::CUDNN_STATUS_BAD_PARAM.result(), ErrorKind::InvalidInput),
        (nccl::ncclResult_t::ncclInvalidArgument.result(), ErrorKind::InvalidInput),
        (cufft::cufftResult::CUFFT_NOT_SUPPORTED.result(), ErrorKind::Unsupported),
        // No load has failed, so this is the library's own answer.
        (cufft::cufftResult::CUFFT_SETUP_FAILED.result(), ErrorKind::Other),
    ] {
        let status = outcome.unwrap_err();
        assert!(status.source().is_none());
        let error = Error::from(status);
        assert_eq!((error.kind(), error.code()), (kind, Some(ErrorCode::Library(status))));
    }
    let unknown = cudnn::cudnnStatus_t(54321).result().unwrap_err();
    assert_eq!(unknown.to_string(), "cuDNN error 54321");
    Ok(())
}
