//! Finding cuBLAS and its like, with what they need, and of a major that the driver can run.

use std::fs;
use std::ptr::null_mut;

use cuda_sys::Library::{Cublas, CublasLt, Cudnn, Curand, Cusolver, Cusparse, Nccl, NvJitLink};
use cuda_sys::cublas::{cublasCreate, cublasStatus_t};
use cuda_sys::{SkipReason, Version};
use cuda_tests::{Case, Outcome, cases};

use super::scene::{Scene, play};
use crate::libraries::fetched;

pub fn cases() -> Vec<Case> {
    cases![
        an_older_driver_gets_the_real_libraries_of_its_major.needs_file(fetched(12, "")),
        linked_libraries_come_from_the_wheels_beside_it,
        a_linked_library_that_is_elsewhere_is_searched_for,
        a_linked_librarys_override_is_obeyed,
        a_missing_symbol_is_told_in_the_librarys_own_versions,
        an_unsupported_version_is_refused_by_name,
        cudnn_and_nccl_are_chosen_by_the_cuda_that_they_were_built_for,
        cudnn_without_one_of_its_parts_is_refused,
    ]
}

/// C for a library that can only tell its version.
fn property(prefix: &str, version: &str) -> String {
    let parts = version.replace('.', ", ");
    format!(
        "int {prefix}GetProperty(int which, int *v) {{ *v = (int[]){{{parts}}}[which]; return 0; }}"
    )
}

fn with_driver_12(scene: &mut Scene) -> Outcome {
    scene.driver("driver/libcuda.so.1", 12040).and(scene.set("LD_LIBRARY_PATH", "@/driver"))
}

/// cuBLASLt in one folder, and a cuBLAS that has no run path to it in another.
fn cublas(scene: &Scene, folder: &str, lt_folder: &str) -> Outcome {
    let lt = format!("{lt_folder}/libcublasLt.so.12");
    scene.compile(&lt, &property("cublasLt", "12.4.5"))?;
    scene.link(&format!("{folder}/libcublas.so.12"), &property("cublas", "12.4.5"), &[&lt])
}

fn cudnn(scene: &Scene, folder: &str, cuda: u32, parts: &[&str]) -> Outcome {
    let front = "#include <stdlib.h>
        void cudnnGetProperty(void) { abort(); }
        void cudnnGraphVersionCheck(void) { abort(); }";
    scene.compile(&format!("{folder}/libcudnn.so.9"), front)?;
    let version = property("cudnn", "9.14.0");
    let code = format!("{version} long cudnnGetCudartVersion(void) {{ return {cuda}; }}");
    parts
        .iter()
        .try_for_each(|part| scene.compile(&format!("{folder}/libcudnn_{part}.so.9"), &code))
}

fn an_older_driver_gets_the_real_libraries_of_its_major() -> Outcome {
    play(
        |scene| {
            for (major, wheel, name) in [
                (13, "cu13", "libcurand.so.10"),
                (13, "cu13", "libnvJitLink.so.13"),
                (12, "curand", "libcurand.so.10"),
                (12, "nvjitlink", "libnvJitLink.so.12"),
            ] {
                scene.put(&format!("site/nvidia/{wheel}/lib/{name}"), &fetched(major, name))?;
            }
            with_driver_12(scene).and(scene.set("PYTHONPATH", "@/site"))
        },
        |_| {
            assert_eq!(Curand.load()?.version(), Some(Version::new(10, 3)));
            for library in [Curand.load()?, NvJitLink.load()?] {
                assert_eq!(library.cuda_major(), Some(12));
                let too_new = SkipReason::NewerThanDriver(Version::new(13, 0));
                assert_eq!(library.skipped()[0].reason(), &too_new);
            }
            assert!(!fs::read_to_string("/proc/self/maps")?.contains("/cu13/"));
            Ok(())
        },
    )
}

fn linked_libraries_come_from_the_wheels_beside_it() -> Outcome {
    const SPARSE: &str = "site/nvidia/cusparse/lib/libcusparse.so.12";
    const SOLVER: &str = "site/nvidia/cusolver/lib/libcusolver.so.11";
    play(
        |scene| {
            cublas(scene, "site/nvidia/cublas/lib", "site/nvidia/cublas/lib")?;
            scene.compile(SPARSE, &property("cusparse", "12.3.1"))?;
            let links = [SPARSE, "site/nvidia/cublas/lib/libcublas.so.12"];
            scene.link(SOLVER, &property("cusolver", "11.6.1"), &links)?;
            // The search for cuSPARSE alone would take this one.
            scene.compile("cuda/lib64/libcusparse.so.12", &property("cusparse", "12.0.0"))?;
            scene.set("CUDA_HOME", "@/cuda").and(scene.set("PYTHONPATH", "@/site"))
        },
        |root| {
            assert_eq!(Cusolver.load()?.path(), root.join(SOLVER));
            assert_eq!(Cusparse.load()?.path(), root.join(SPARSE));
            Ok(())
        },
    )
}

fn a_linked_library_that_is_elsewhere_is_searched_for() -> Outcome {
    play(
        |scene| {
            cublas(scene, "cuda/lib64", "conda/lib")?;
            scene.set("CUDA_HOME", "@/cuda").and(scene.set("CONDA_PREFIX", "@/conda"))
        },
        |_| {
            assert_eq!(Cublas.load()?.found_by(), "CUDA_HOME");
            assert_eq!(CublasLt.load()?.found_by(), "CONDA_PREFIX");
            Ok(())
        },
    )
}

fn a_linked_librarys_override_is_obeyed() -> Outcome {
    play(
        |scene| {
            cublas(scene, "cuda/lib64", "cuda/lib64")?;
            scene.compile("mine/libcublasLt.so.12", &property("cublasLt", "12.4.5"))?;
            scene.set("CUDA_SYS_CUBLASLT", "@/mine/libcublasLt.so.12")?;
            scene.set("CUDA_HOME", "@/cuda")
        },
        |_| {
            Cublas.load()?;
            let maps = fs::read_to_string("/proc/self/maps")?;
            assert!(maps.contains("mine/libcublasLt") && !maps.contains("lib64/libcublasLt"));
            Ok(())
        },
    )
}

fn a_missing_symbol_is_told_in_the_librarys_own_versions() -> Outcome {
    play(
        |scene| cublas(scene, "cuda/lib", "cuda/lib").and(scene.set("CUDA_HOME", "@/cuda")),
        |_| {
            // SAFETY: the library lacks the function, so nothing reads the argument.
            let status = unsafe { cublasCreate(null_mut()) };
            assert_eq!(status, cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED);
            let why = Cublas.check("cublasSetEmulationStrategy").unwrap_err().to_string();
            assert!(why.contains("needs cuBLAS 12.9") && why.contains("version 12.4"), "{why}");
            Ok(())
        },
    )
}

fn an_unsupported_version_is_refused_by_name() -> Outcome {
    play(
        |scene| {
            // CUDA 11.8's has the same name as CUDA 12's, and the same first two numbers.
            scene.compile("a/libcurand.so.10", &property("curand", "10.3.0"))?;
            scene.compile("b/libcurand.so.11", &property("curand", "11.0.0"))?;
            scene.set("LD_LIBRARY_PATH", "@/a:@/b")
        },
        |_| {
            let text = Curand.load().unwrap_err().to_string();
            for part in ["is cuRAND 10.3.0, and only 10.3.1 to 10.x", "11.0.0", "nvidia-curand"] {
                assert!(text.contains(part), "no {part:?} in {text}");
            }
            Ok(())
        },
    )
}

fn cudnn_and_nccl_are_chosen_by_the_cuda_that_they_were_built_for() -> Outcome {
    play(
        |scene| {
            for major in [12, 13] {
                let wheels = format!("site{major}/nvidia");
                cudnn(
                    scene,
                    &format!("{wheels}/cudnn/lib"),
                    major * 1000,
                    &["graph", "ops", "cnn", "adv"],
                )?;
                let nccl = format!(
                    "const char banner[] = \"NCCL version 2.28.9+cuda{major}.0\";
                    int ncclGetVersion(int *v) {{ *v = 22809; return 0; }}"
                );
                scene.compile(&format!("{wheels}/nccl/lib/libnccl.so.2"), &nccl)?;
            }
            with_driver_12(scene).and(scene.set("PYTHONPATH", "@/site13:@/site12"))
        },
        |_| {
            for (library, version) in [(Cudnn, Version::new(9, 14)), (Nccl, Version::new(2, 28))] {
                let loaded = library.load()?;
                assert_eq!((loaded.version(), loaded.cuda_major()), (Some(version), Some(12)));
            }
            let maps = fs::read_to_string("/proc/self/maps")?;
            assert!(maps.contains("libcudnn_cnn") && !maps.contains("site13"), "{maps}");
            Ok(())
        },
    )
}

fn cudnn_without_one_of_its_parts_is_refused() -> Outcome {
    play(
        |scene| {
            cudnn(scene, "a/lib", 13000, &[])?;
            cudnn(scene, "b/lib", 13000, &["graph", "ops", "adv"])?;
            scene.set("CUDA_HOME", "@/a:@/b")
        },
        |_| {
            let text = Cudnn.load().unwrap_err().to_string();
            for part in ["no libcudnn_graph.so.9", "no libcudnn_cnn.so.9", "nvidia-cudnn-cu13"] {
                assert!(text.contains(part), "no {part:?} in {text}");
            }
            Ok(())
        },
    )
}
