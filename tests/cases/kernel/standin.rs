//! Typed kernels from a fatbin that `cuda_sys::Nvcc` built. `tests/clients/prebuilt-kernels` runs such
//! kernels on a GPU.
//!
//! The kernels have the names and parameter sizes of those that the stand-in has built in.

use std::error::Error;
use std::fs;

use cuda_rt::{Device, Module};
use cuda_sys::Nvcc;
use cuda_tests::nvcc::{as_build_script, enter_package};
use cuda_tests::{Case, Outcome, cases};

use super::both::typed::{Mix, assert_refused};

pub fn cases() -> Vec<Case> {
    let cases = cases![
        a_prebuilt_kernel_has_its_types_checked,
        a_prebuilt_kernel_with_no_one_signature_is_said_to_be_unchecked,
    ];
    cases.into_iter().map(as_build_script).collect()
}

fn build(architectures: &[&str], source: &str) -> Result<Module, Box<dyn Error>> {
    // SAFETY: the case has started no thread yet.
    let _package = unsafe { enter_package("package") }?;
    fs::write("kernels.cu", source)?;
    let fatbin = Nvcc::new(architectures.to_vec()).fatbin("kernels", "kernels.cu")?;
    Ok(Module::load_file(&Device::new(0)?, fatbin)?)
}

fn a_prebuilt_kernel_has_its_types_checked() -> Outcome {
    let source = r#"
        #define DEFINE(name, T) \
            extern "C" __global__ void name(T *__restrict__ out, const T *a, T *b, float k, unsigned n) {}
        DEFINE(mix, double)
        #define mix something_else
        struct Body { float x, y, z; };
        extern "C" __global__ void stir(Body *bodies, int mode, int n) {}
        namespace { extern "C" __global__ void crash() {} }
        namespace inner { extern "C" __global__ void dawdle(float cycles) {} }"#;
    let module = build(&["sm_90"], source)?;
    assert!(module.typed_kernel::<Mix>("mix")?.unchecked().is_empty());
    assert!(module.typed_kernel::<fn()>("crash")?.unchecked().is_empty());
    assert!(module.typed_kernel::<fn(f32)>("dawdle")?.unchecked().is_empty());
    assert_refused::<fn(i32)>(&module, "dawdle", &["(float)", "types differ"]);
    assert_refused::<fn(*mut f64, *const f64, *const f64, f32, u32)>(
        &module,
        "mix",
        &["may write"],
    );
    assert_refused::<fn(*mut f64, i32, i32)>(&module, "stir", &["Body*", "sizes differ"]);
    Ok(())
}

fn a_prebuilt_kernel_with_no_one_signature_is_said_to_be_unchecked() -> Outcome {
    let source = r#"
        #if __CUDA_ARCH__ >= 900
        extern "C" __global__ void stir(float *x, int k, int n) {}
        extern "C" __global__ void add(float *x, int k, int n) {}
        #else
        extern "C" __global__ void stir(int *x, int k, int n) {}
        #endif
        extern "C" __global__ void dawdle(float cycles) {}
        void dawdle(int, int);"#;
    let module = build(&["compute_80", "sm_90a"], source)?;
    type Floats = fn(*mut f32, i32, i32);
    assert!(module.typed_kernel::<Floats>("add")?.unchecked().is_empty());
    let stir = module.typed_kernel::<Floats>("stir")?;
    assert!(stir.unchecked().concat().contains("differs between architectures"), "{stir:?}");
    let dawdle = module.typed_kernel::<fn(f32)>("dawdle")?;
    assert!(dawdle.unchecked().concat().contains("could not name `::dawdle`"), "{dawdle:?}");
    Ok(())
}
