//! One checked computation with each of cuda-sys's ten libraries, and their symbols.

mod algebra;
mod signal;
mod system;

use std::time::Duration;

use cuda_rt::{Device, Stream};
use cuda_sys::Library::{self, *};
use cuda_tests::libraries::{SEPARATE, check_symbols};
use cuda_tests::{Case, case};

/// Keeps NCCL off every network but the loopback, and has it say why it fails.
const NCCL_SETTINGS: [(&str, &str); 7] = [
    ("NCCL_SOCKET_IFNAME", "=lo"),
    ("NCCL_SOCKET_FAMILY", "AF_INET"),
    ("NCCL_IB_DISABLE", "1"),
    ("NCCL_NET", "Socket"),
    ("NCCL_NET_PLUGIN", "none"),
    ("NCCL_RAS_ENABLE", "0"),
    ("NCCL_DEBUG", "WARN"),
];

pub fn cases() -> Vec<Case> {
    use self::algebra::*;
    use self::signal::*;
    use self::system::*;

    let nccl = case!(nccl_scales_and_reduces);
    let nccl = NCCL_SETTINGS.into_iter().fold(nccl, |case, (name, value)| case.env(name, value));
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
        (Nccl, nccl),
        (NvJitLink, case!(nvjitlink_links_a_kernel_that_runs)),
        (Nvml, case!(nvml_describes_the_drivers_device)),
    ];
    let symbols = SEPARATE.iter().map(|&(library, module, _)| {
        let name = "every_symbol_resolves_or_is_another_versions";
        (
            library,
            Case::in_module(module_path!(), name, move || check_symbols(library)).variant(module),
        )
    });
    computations.into_iter().chain(symbols).map(|(library, case)| using(library, case)).collect()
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
    // The libraries keep memory until the process ends, which the sanitizer would call a leak.
    case.needs(is_installed).first(say_which).limit(Duration::from_secs(90)).plants_faults()
}

fn stream() -> cuda_rt::Result<Stream> {
    Stream::new(&Device::new(0)?)
}
