//! For each library of `cuda-sys`, one computation and its symbols.

mod algebra;
#[cfg(target_os = "linux")]
mod graphics;
mod signal;
pub mod spine;
mod system;
#[cfg(target_os = "linux")]
mod tools;

use cuda_sys::Library::*;
use cuda_tests::libraries::{INTEROP, SEPARATE, check_symbols, on_loopback};
use cuda_tests::{Case, case};

use crate::checks::using;

pub fn cases() -> Vec<Case> {
    use self::algebra::*;
    use self::signal::*;
    use self::system::*;
    #[cfg(target_os = "linux")]
    use self::{graphics::*, tools::*};

    let computations = [
        (Cublas, case!(cublas_multiplies_floats_and_halves)),
        (CublasLt, case!(cublaslt_multiplies_with_its_heuristics_choice)),
        (Cusolver, case!(cusolver_solves_a_system)),
        (Cusparse, case!(cusparse_multiplies_a_vector)),
        (Cufft, case!(cufft_finds_a_waves_frequency)),
        (Curand, case!(curand_agrees_with_its_host_generator)),
        (
            Cudnn,
            case!(cudnn_convolves)
                .env("CUDNN_LOGLEVEL_DBG", "1")
                .env("CUDNN_LOGDEST_DBG", "stderr"),
        ),
        (Nccl, on_loopback(case!(nccl_scales_and_reduces))),
        (NvJitLink, case!(nvjitlink_links_a_kernel_that_runs)),
        (Nvml, case!(nvml_describes_the_drivers_device)),
        #[cfg(target_os = "linux")]
        (NvFatbin, case!(nvfatbin_wraps_a_kernel_that_runs)),
        #[cfg(target_os = "linux")]
        (
            Cufile,
            case!(cufile_reads_a_file_into_device_memory_and_writes_it_back)
                .needs_hardware(has_cufile_folder)
                .env("CUFILE_LOGFILE_PATH", "/dev/null"),
        ),
        #[cfg(target_os = "linux")]
        (
            Cufile,
            case!(cufile_opens_and_registers_a_buffer).env("CUFILE_LOGFILE_PATH", "/dev/null"),
        ),
        #[cfg(target_os = "linux")]
        (Cupti, case!(cupti_records_a_memset)),
        #[cfg(target_os = "linux")]
        (Runtime, case!(cuda_fills_an_opengl_buffer).needs_hardware(has_egl)),
        #[cfg(target_os = "linux")]
        (Runtime, case!(cuda_connects_to_both_ends_of_an_egl_stream).needs_hardware(has_egl)),
    ];
    let symbols = SEPARATE.iter().chain(INTEROP).map(|&(library, module, _)| {
        let name = "every_symbol_resolves_or_is_another_versions";
        (
            library,
            Case::in_module(module_path!(), name, move || check_symbols(library)).variant(module),
        )
    });
    // These leave their handles until the process ends, which the sanitizer would call a leak.
    let libraries = computations.into_iter().chain(symbols);
    let libraries = libraries.map(|(library, case)| using(library, case.plants_faults()));
    libraries.chain(spine::cases()).collect()
}
