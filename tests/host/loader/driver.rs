//! Finding the driver: stubs, damaged files, overrides and the current directory.

use std::fs;

use cuda_sys::Library::Driver;
use cuda_sys::{SkipReason, Version};
use cuda_tests::{Case, Outcome, cases};

use super::scene::{play, real, stub};

pub fn cases() -> Vec<Case> {
    cases![
        no_driver_is_an_error_that_lists_each_place,
        a_fully_versioned_name_alone_is_enough,
        the_real_driver_wins_over_a_stub_before_it.needs_file(stub()),
        a_lone_stub_is_named_as_one.needs_file(stub()),
        unusable_files_are_noted_and_skipped,
        an_empty_loader_path_entry_does_not_load_from_the_current_directory,
        a_relative_override_is_taken_as_meant,
        a_blank_override_counts_as_unset,
        the_loader_path_wins_over_a_toolkits_driver,
        a_toolkits_driver_is_used_if_the_system_has_none,
        a_driver_that_sees_no_device_names_itself_and_the_other,
    ]
    .into_iter()
    .chain(wrong_overrides())
    .collect()
}

fn no_driver_is_an_error_that_lists_each_place() -> Outcome {
    play(
        |scene| scene.set("CUDA_HOME", "@/gone").and(scene.set("CUDA_PATH", "cuda")),
        |_| {
            let text = Driver.load().unwrap_err().to_string();
            for part in [
                "/gone (CUDA_HOME) cannot be used: it does not exist",
                "cuda (CUDA_PATH) cannot be used: it is not an absolute path",
                "system loader: libcuda.so.1",
                "/usr/lib/wsl",
                "/run/opengl-driver",
                "Install NVIDIA's display driver",
                "CUDA_SYS_DRIVER",
            ] {
                assert!(text.contains(part), "no {part:?} in {text}");
            }
            Ok(())
        },
    )
}

fn a_fully_versioned_name_alone_is_enough() -> Outcome {
    play(
        |scene| {
            scene.driver("lib/libcuda.so.580.65.06", 13000)?;
            scene.set("LD_LIBRARY_PATH", "@/lib")
        },
        |root| {
            let driver = Driver.load()?;
            assert_eq!(driver.path(), root.join("lib/libcuda.so.580.65.06"));
            assert_eq!(driver.version(), Some(Version::new(13, 0)));
            Ok(())
        },
    )
}

fn the_real_driver_wins_over_a_stub_before_it() -> Outcome {
    play(
        |scene| {
            scene.put("stubs/libcuda.so.1", &stub())?;
            scene.driver("real/libcuda.so.1", 12040)?;
            scene.set("LD_LIBRARY_PATH", "@/stubs:@/real")
        },
        |root| {
            let driver = Driver.load()?;
            assert_eq!(driver.path(), root.join("real/libcuda.so.1"));
            let [skipped] = driver.skipped() else { panic!("{driver:?}") };
            assert_eq!(skipped.reason(), &SkipReason::Stub);
            // Left open, the stub would answer when libcudart asks for `libcuda.so.1`.
            assert!(!fs::read_to_string("/proc/self/maps")?.contains("stubs/"));
            Ok(())
        },
    )
}

fn a_lone_stub_is_named_as_one() -> Outcome {
    play(
        |scene| {
            scene.put("stubs/libcuda.so", &stub())?;
            scene.set("LD_LIBRARY_PATH", "@/stubs")
        },
        |_| {
            let text = Driver.load().unwrap_err().to_string();
            let expected = "stubs/libcuda.so (LD_LIBRARY_PATH) is the toolkit's link-time stub";
            assert!(text.lines().next().unwrap().contains(expected), "{text}");
            Ok(())
        },
    )
}

fn unusable_files_are_noted_and_skipped() -> Outcome {
    play(
        |scene| {
            let library = fs::read(real("13.0", "libcudart.so.13"))?;
            fs::write(scene.path("a/libcuda.so.1")?, &library[..20_000])?;
            fs::write(scene.path("b/libcuda.so.1")?, "")?;
            fs::write(scene.path("c/libcuda.so.1")?, &library)?;
            scene.path("d/libcuda.so.1/inside")?;
            #[cfg(unix)]
            std::os::unix::fs::symlink("gone", scene.path("e/libcuda.so.1")?)?;
            scene.driver("conda/lib/libcuda.so.1", 13000)?;
            scene.set("LD_LIBRARY_PATH", "@/a:@/b:@/c:@/d:@/e")?;
            scene.set("CONDA_PREFIX", "@/conda")
        },
        |root| {
            let driver = Driver.load()?;
            assert_eq!(driver.path(), root.join("conda/lib/libcuda.so.1"));
            let reasons =
                ["truncated", "too short", "lacks cuDriverGetVersion", "a folder", "a link"];
            assert_eq!(driver.skipped().len(), reasons.len(), "{driver:#?}");
            for (skipped, reason) in driver.skipped().iter().zip(reasons) {
                assert!(skipped.to_string().contains(reason), "{skipped}");
            }
            Ok(())
        },
    )
}

fn an_empty_loader_path_entry_does_not_load_from_the_current_directory() -> Outcome {
    play(
        |scene| {
            scene.driver("libcuda.so.1", 13000)?;
            scene.set("LD_LIBRARY_PATH", "@/lib:")?;
            scene.set("CUDA_HOME", "")
        },
        |_| {
            let text = Driver.load().unwrap_err().to_string();
            assert!(text.contains("an empty entry in LD_LIBRARY_PATH"), "{text}");
            Ok(())
        },
    )
}

fn a_relative_override_is_taken_as_meant() -> Outcome {
    play(
        |scene| {
            scene.driver("mine.so", 12080)?;
            scene.set("CUDA_SYS_DRIVER", " \"./mine.so\" ")
        },
        |root| {
            assert_eq!(Driver.load()?.path(), root.join("mine.so"));
            assert_eq!(Driver.load()?.found_by(), "CUDA_SYS_DRIVER");
            Ok(())
        },
    )
}

fn a_blank_override_counts_as_unset() -> Outcome {
    play(
        |scene| {
            scene.driver("lib/libcuda.so.1", 13000)?;
            // The system loader alone follows a relative entry, which someone has to have meant.
            scene.set("LD_LIBRARY_PATH", "lib")?;
            scene.set("CUDA_SYS_DRIVER", " ")
        },
        |root| {
            assert_eq!(Driver.load()?.path(), root.join("lib/libcuda.so.1"));
            assert_eq!(Driver.load()?.found_by(), "system loader");
            Ok(())
        },
    )
}

fn the_loader_path_wins_over_a_toolkits_driver() -> Outcome {
    play(
        |scene| {
            scene.driver("cuda/lib64/libcuda.so.1", 12040)?;
            scene.driver("compat/libcuda.so.1", 13000)?;
            scene.set("CUDA_HOME", "@/cuda").and(scene.set("LD_LIBRARY_PATH", "@/compat"))
        },
        |root| {
            assert_eq!(Driver.load()?.path(), root.join("compat/libcuda.so.1"));
            Ok(())
        },
    )
}

fn a_toolkits_driver_is_used_if_the_system_has_none() -> Outcome {
    play(
        |scene| {
            scene.driver("cuda/lib64/libcuda.so.1", 12040).and(scene.set("CUDA_HOME", "@/cuda"))
        },
        |_| {
            assert_eq!(Driver.load()?.found_by(), "CUDA_HOME");
            Ok(())
        },
    )
}

fn a_driver_that_sees_no_device_names_itself_and_the_other() -> Outcome {
    const BLIND: &str = "int cuDriverGetVersion(int *v) { *v = 12040; return 0; }
        int cuInit(unsigned flags) { return 100; }";
    play(
        |scene| {
            scene.compile("blind/libcuda.so.1", BLIND)?;
            scene.driver("other/libcuda.so.1", 13000)?;
            scene.set("LD_LIBRARY_PATH", "@/blind:@/other")
        },
        |root| {
            let error = cuda_rt::Device::new(0).unwrap_err();
            assert_eq!(error.kind(), cuda_rt::ErrorKind::NoDevice);
            let root = root.display();
            let expected = format!(
                "is {root}/blind/libcuda.so.1; to try {root}/other/libcuda.so.1 instead, name it in CUDA_SYS_DRIVER"
            );
            for text in [error.to_string(), cuda_rt::Report::collect().to_string()] {
                assert!(text.contains(&expected), "{text}");
            }
            Ok(())
        },
    )
}

fn wrong_overrides() -> [Case; 4] {
    [
        ("missing", "@/gone.so", "No such file"),
        ("folder", "@/lib", "it is a folder"),
        ("other_library", "@/lib/libcudart.so.12", "is not the CUDA driver"),
        ("unknown_name", "libgone.so", "libgone.so"),
    ]
    .map(|(label, value, expected)| {
        let body = move || {
            play(
                |scene| {
                    scene.driver("lib/libcuda.so.1", 13000)?;
                    scene.cudart("lib", "12.9")?;
                    scene.set("LD_LIBRARY_PATH", "@/lib")?;
                    scene.set("CUDA_SYS_DRIVER", value)
                },
                |_| {
                    let error = Driver.load().unwrap_err();
                    assert_eq!(error.tried().len(), 1, "{error}");
                    assert!(error.to_string().contains(expected), "{error}");
                    assert!(error.advice().contains("unset it"), "{error}");
                    Ok(())
                },
            )
        };
        Case::in_module(module_path!(), "a_wrong_override_is_an_error", body).variant(label)
    })
}
