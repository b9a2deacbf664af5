//! The safe libraries of cuda-rt. And for each of cuda-sys's, one computation and its symbols.

mod algebra;
mod blas;
mod checks;
mod collectives;
mod exit;
#[cfg(target_os = "linux")]
mod graphics;
mod random;
mod signal;
mod system;
#[cfg(target_os = "linux")]
mod tools;
mod transforms;

use std::time::Duration;

use cuda_rt::{Device, Stream};
use cuda_sys::Library::{self, *};
use cuda_tests::libraries::{INTEROP, SEPARATE, check_symbols, on_loopback};
use cuda_tests::{Case, case};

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
    let raw = computations.into_iter().chain(symbols).map(|(on, case)| (on, case.plants_faults()));
    let safe = [
        (Cublas, blas::cases()),
        (Nccl, collectives::cases()),
        (Curand, random::cases()),
        (Cufft, transforms::cases()),
    ];
    let safe = safe.into_iter().flat_map(|(on, cases)| cases.into_iter().map(move |it| (on, it)));
    raw.chain(safe).chain(exit::cases()).map(|(library, case)| using(library, case)).collect()
}

fn using(library: Library, case: Case) -> Case {
    // A file that is there but is refused must fail the case, so nothing is loaded to decide this.
    let is_installed = move || match library.files().is_empty() {
        true => {
            library.load().map(drop).map_err(|error| format!("needs {library}. {}", error.advice()))
        }
        false => Ok(()),
    };
    let say_which = move || match library.load() {
        Ok(loaded) => println!("{library} {:?} in {:?}", loaded.version(), loaded.path()),
        Err(error) => panic!("{error}"),
    };
    case.needs(is_installed).first(say_which).limit(Duration::from_secs(90))
}

fn stream() -> cuda_rt::Result<Stream> {
    Stream::new(&Device::new(0)?)
}
