//! Finding libcudart and NVRTC, and choosing among several.

use std::fs;

use cuda_sys::Library::{Nvrtc, Runtime};
use cuda_sys::{SkipReason, Version};
use cuda_tests::{Case, Outcome, cases};

use super::scene::{play, real};

const SITE: &str = "env/lib/python3.12/site-packages";
const V12: Version = Version::new(12, 9);
const V13: Version = Version::new(13, 0);

pub fn cases() -> Vec<Case> {
    cases![
        wheels_are_found_and_the_newest_is_preferred,
        an_older_driver_gets_the_wheels_that_it_can_run,
        a_runtime_too_new_for_the_driver_is_the_last_resort,
        an_environment_is_found_through_its_python,
        a_conda_environment_is_found,
        a_copy_already_in_the_process_wins,
        other_major_versions_are_refused_by_name,
        an_override_of_another_major_version_is_an_error,
        cuda_11_is_named_even_with_no_driver_to_tell_its_version,
        nvrtc_without_its_builtins_is_skipped,
    ]
}

fn wheels_are_found_and_the_newest_is_preferred() -> Outcome {
    play(
        |scene| {
            scene.wheels(SITE, "12.9")?;
            scene.wheels(SITE, "13.0")?;
            scene.set("VIRTUAL_ENV", "@/env")
        },
        |root| {
            let wheel = root.join(SITE).join("nvidia/cu13");
            assert_eq!(Runtime.load()?.path(), wheel.join("lib/libcudart.so.13"));
            assert_eq!(Nvrtc.load()?.version(), Some(V13));
            assert!(fs::read_to_string("/proc/self/maps")?.contains("libnvrtc-builtins.so.13.0"));
            assert_eq!(cuda_sys::include_dirs()[0], wheel.join("include"));
            Ok(())
        },
    )
}

fn an_older_driver_gets_the_wheels_that_it_can_run() -> Outcome {
    play(
        |scene| {
            scene.wheels(SITE, "12.9")?;
            scene.wheels(SITE, "13.0")?;
            scene.driver("driver/libcuda.so.1", 12020)?;
            scene.set("LD_LIBRARY_PATH", "@/driver")?;
            scene.set("VIRTUAL_ENV", "@/env")
        },
        |_| {
            for library in [Runtime.load()?, Nvrtc.load()?] {
                assert_eq!(library.version(), Some(V12));
                assert_eq!(library.skipped()[0].reason(), &SkipReason::NewerThanDriver(V13));
            }
            let folders = cuda_sys::include_dirs();
            for header in ["cuda_fp16.h", "crt/host_config.h"] {
                let first = folders.iter().find(|it| it.join(header).is_file());
                assert!(!first.ok_or(header)?.ends_with("cu13/include"), "{folders:?}");
            }
            Ok(())
        },
    )
}

fn a_runtime_too_new_for_the_driver_is_the_last_resort() -> Outcome {
    play(
        |scene| {
            scene.cudart("lib", "13.0")?;
            scene.driver("lib/libcuda.so.1", 11080)?;
            scene.cudart("later", "12.9")?;
            scene.set("LD_LIBRARY_PATH", "@/lib:@/later")
        },
        |_| {
            assert_eq!(Runtime.load()?.version(), Some(V13));
            Ok(())
        },
    )
}

fn an_environment_is_found_through_its_python() -> Outcome {
    play(
        |scene| {
            scene.wheels(SITE, "12.9")?;
            fs::write(scene.path("env/bin/python3")?, "")?;
            scene.set("PATH", "@/env/bin")
        },
        |root| {
            assert!(Runtime.load()?.path().starts_with(root));
            assert!(Nvrtc.load()?.path().starts_with(root));
            Ok(())
        },
    )
}

fn a_conda_environment_is_found() -> Outcome {
    const FILE: &str = "env/targets/x86_64-linux/lib/libcudart.so.12.9.79";
    play(
        |scene| {
            scene.put(FILE, &real("12.9", "libcudart.so.12"))?;
            scene.set("CONDA_PREFIX", "@/env")
        },
        |root| {
            assert_eq!(Runtime.load()?.path(), root.join(FILE));
            Ok(())
        },
    )
}

fn a_copy_already_in_the_process_wins() -> Outcome {
    play(
        |scene| {
            scene.cudart("framework", "12.9")?;
            scene.cudart("cuda/lib64", "13.0")?;
            scene.set("CUDA_HOME", "@/cuda")?;
            scene.set("LD_PRELOAD", "@/framework/libcudart.so.12")
        },
        |root| {
            assert_eq!(Runtime.load()?.path(), root.join("framework/libcudart.so.12"));
            assert_eq!(Runtime.load()?.found_by(), "already loaded");
            Ok(())
        },
    )
}

fn other_major_versions_are_refused_by_name() -> Outcome {
    play(
        |scene| {
            scene.fake("cuda/lib64/libcudart.so.11.0", "cudaRuntimeGetVersion", 11080)?;
            scene.fake("cuda/lib64/libcudart.so.14", "cudaRuntimeGetVersion", 14000)?;
            scene.cudart("lib", "12.9")?;
            scene.set("CUDA_HOME", "@/cuda")?;
            scene.set("LD_LIBRARY_PATH", "@/lib")
        },
        |_| {
            let runtime = Runtime.load()?;
            assert_eq!(runtime.version(), Some(V12));
            let reasons: Vec<_> = runtime.skipped().iter().map(|it| it.reason().clone()).collect();
            let refused = [Version::new(11, 8), Version::new(14, 0)];
            assert_eq!(reasons, refused.map(SkipReason::UnsupportedVersion));
            Ok(())
        },
    )
}

fn an_override_of_another_major_version_is_an_error() -> Outcome {
    play(
        |scene| {
            // The name of the file is not believed.
            scene.fake("libcudart.so.12", "cudaRuntimeGetVersion", 11080)?;
            scene.set("CUDA_SYS_RUNTIME", "@/libcudart.so.12")
        },
        |_| {
            let text = Runtime.load().unwrap_err().to_string();
            assert!(
                text.contains("libcudart.so.12 (CUDA_SYS_RUNTIME) is from CUDA 11.8"),
                "{text}"
            );
            Ok(())
        },
    )
}

fn cuda_11_is_named_even_with_no_driver_to_tell_its_version() -> Outcome {
    play(
        |scene| {
            scene.compile("old.so", "int cudaRuntimeGetVersion(int *v) { return 35; }")?;
            scene.set("CUDA_SYS_RUNTIME", "@/old.so")
        },
        |_| {
            let text = Runtime.load().unwrap_err().to_string();
            assert!(text.contains("is from CUDA 11 or older"), "{text}");
            Ok(())
        },
    )
}

fn nvrtc_without_its_builtins_is_skipped() -> Outcome {
    play(
        |scene| {
            scene.put("cuda/lib64/libnvrtc.so.13", &real("13.0", "libnvrtc.so.13"))?;
            scene.wheels("site", "12.9")?;
            scene.set("CUDA_HOME", "@/cuda")?;
            scene.set("PYTHONPATH", "@/site")
        },
        |_| {
            let nvrtc = Nvrtc.load()?;
            assert_eq!(nvrtc.version(), Some(V12));
            assert!(nvrtc.skipped()[0].to_string().contains("libnvrtc-builtins.so.13.0"));
            Ok(())
        },
    )
}
