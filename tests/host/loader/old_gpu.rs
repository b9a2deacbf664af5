//! Choosing between CUDA 12 and 13 for a GPU that CUDA 13 has dropped.

use std::path::Path;

use cuda_sys::Library::{Nvrtc, Runtime};
use cuda_sys::{SkipReason, Version};
use cuda_tests::{Case, Outcome, cases};

use super::scene::{Scene, play};

pub fn cases() -> Vec<Case> {
    cases![volta_gets_nvrtc_12, turing_gets_nvrtc_13, with_no_choice_cuda_is_not_initialised]
}

/// A driver of CUDA 13.0 with one GPU of compute capability `7.minor`, and the toolkits' wheels.
fn arrange(scene: &mut Scene, minor: u32, toolkits: &[&str]) -> Outcome {
    let driver = format!(
        r#"#include <stdio.h>
        int cuDriverGetVersion(int *v) {{ *v = 13000; return 0; }}
        int cuInit(unsigned flags) {{ return fclose(fopen("initialised", "w")); }}
        int cuDeviceGetCount(int *n) {{ *n = 1; return 0; }}
        int cuDeviceGet(int *device, int ordinal) {{ *device = ordinal; return 0; }}
        int cuDeviceGetAttribute(int *v, int which, int device) {{
            *v = which == 75 ? 7 : {minor};
            return 0;
        }}"#
    );
    scene.compile("driver/libcuda.so.1", &driver)?;
    toolkits.iter().try_for_each(|toolkit| scene.wheels("site", toolkit))?;
    scene.set("LD_LIBRARY_PATH", "@/driver").and(scene.set("PYTHONPATH", "@/site"))
}

fn is_initialised(root: &Path) -> bool {
    root.join("initialised").exists()
}

fn volta_gets_nvrtc_12() -> Outcome {
    play(
        |scene| arrange(scene, 0, &["12.9", "13.0"]),
        |root| {
            assert_eq!((Runtime.load()?.cuda_major(), is_initialised(root)), (Some(13), false));
            let nvrtc = Nvrtc.load()?;
            assert_eq!((nvrtc.cuda_major(), is_initialised(root)), (Some(12), true));
            assert_eq!(nvrtc.skipped()[0].reason(), &SkipReason::NewerThanGpu(Version::new(7, 0)));
            Ok(())
        },
    )
}

fn turing_gets_nvrtc_13() -> Outcome {
    play(
        |scene| arrange(scene, 5, &["12.9", "13.0"]),
        |_| {
            assert_eq!(Nvrtc.load()?.cuda_major(), Some(13));
            Ok(())
        },
    )
}

fn with_no_choice_cuda_is_not_initialised() -> Outcome {
    play(
        |scene| arrange(scene, 0, &["13.0"]),
        |root| {
            assert_eq!((Nvrtc.load()?.cuda_major(), is_initialised(root)), (Some(13), false));
            Ok(())
        },
    )
}
