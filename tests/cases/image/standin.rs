//! Real compilers' images, whole and damaged: which of them reach the driver.

use cuda_rt::nvrtc::{Program, Target};
use cuda_rt::{Device, ErrorKind, Module};
use cuda_tests::{Case, Outcome, case, cases, saved_forms, with_each_nvrtc};

use crate::driver;
use crate::rig::{assert_mentions, failure};

/// Has sections with contents, and larger ones without.
const SOURCE: &str = r#"
    __device__ float large[1 << 20];
    __device__ int small[4] = {1, 2, 3, 4};
    extern "C" __global__ void crash(float* out, int n) {
        __shared__ float tile[8192];
        tile[threadIdx.x] = large[n] + small[n & 3];
        __syncthreads();
        *out = tile[n];
    }"#;

pub fn cases() -> Vec<Case> {
    let mut cases = with_each_nvrtc(cases![
        every_truncation_of_a_real_cubin_is_refused,
        corruption_is_refused_where_it_points_outside_the_cubin,
        ptx_loads_in_every_saved_form,
        a_device_gets_a_cubin_for_its_architecture,
        a_module_lists_its_kernels_and_offers_them_when_a_lookup_fails,
    ]);
    cases.push(case!(unreadable_foreign_and_oversized_files_are_refused));
    cases.push(case!(checking_an_image_takes_memory_in_proportion_to_it));
    #[cfg(target_os = "linux")]
    cases.push(case!(memory_is_shared_where_the_driver_claims_rdma_and_then_refuses_it));
    cases.push(case!(tile_ir_is_told_which_driver_it_needs));
    cases
}

/// Between them, the two NVRTCs give both versions of the cubin ABI.
fn cubins() -> cuda_rt::Result<Vec<Vec<u8>>> {
    let compile = |(target, option)| {
        Ok(Program::new(SOURCE).option(option).compile(target)?.as_ref().to_vec())
    };
    let builds =
        [("sm_75", "-lineinfo"), ("sm_90", "-rdc=true"), ("sm_100", "-rdc=true"), ("sm_120", "-G")];
    builds.into_iter().map(compile).collect()
}

/// Whether the driver was given the image. If not, it must have been refused as invalid.
fn reaches_the_driver(device: &Device, image: &[u8]) -> bool {
    // The stand-in runs only PTX.
    driver::expect_objections();
    let before = driver::calls("cuModuleLoad");
    let error = Module::load(device, image).err();
    let reached = driver::calls("cuModuleLoad") > before;
    assert!(reached || error.is_some_and(|error| error.kind() == ErrorKind::InvalidImage));
    reached
}

fn every_truncation_of_a_real_cubin_is_refused() -> Outcome {
    let device = Device::new(0)?;
    for cubin in cubins()? {
        assert!(reaches_the_driver(&device, &cubin));
        // CuPy leaves off the last byte.
        assert!(reaches_the_driver(&device, &cubin[..cubin.len() - 1]));
        for len in 0..cubin.len() - 1 {
            let error = Module::load(&device, &cubin[..len]).unwrap_err();
            assert_eq!((error.kind(), error.code()), (ErrorKind::InvalidImage, None), "{len}");
        }
    }
    Ok(())
}

/// The file ranges that an ELF's headers claim for segments, code, data, symbols and strings.
fn claims(elf: &[u8]) -> Option<Vec<(u64, u64)>> {
    let read = |at: u64, width: usize| {
        let bytes = elf.get(usize::try_from(at).ok()?..)?.get(..width)?;
        Some(bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    };
    let mut claims = Vec::new();
    for index in 0..read(60, 2)? {
        let at = read(40, 8)?.checked_add(index * read(58, 2)?)?;
        read(at.checked_add(56)?, 8)?;
        if (1..=4).contains(&read(at + 4, 4)?) {
            claims.push((read(at + 24, 8)?, read(at + 32, 8)?));
        }
    }
    for index in 0..read(56, 2)? {
        let at = read(32, 8)?.checked_add(index * read(54, 2)?)?;
        read(at.checked_add(48)?, 8)?;
        claims.push((read(at + 8, 8)?, read(at + 32, 8)?));
    }
    Some(claims)
}

fn corruption_is_refused_where_it_points_outside_the_cubin() -> Outcome {
    let device = Device::new(0)?;
    let mut seed = 1_u64;
    let mut below = |bound: usize| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (seed >> 33) as usize % bound
    };
    for cubin in cubins()? {
        let tables = usize::try_from(u64::from_le_bytes(cubin[40..48].try_into()?))?;
        let (mut escaping, mut passed) = (0, 0);
        for round in 0..1500 {
            let mut damaged = cubin.clone();
            let range = [0..64, tables..cubin.len(), 0..cubin.len()][round % 3].clone();
            for _ in 0..=below(3) {
                damaged[range.start + below(range.len())] = below(256) as u8;
            }
            let inside = |&(at, len): &(u64, u64)| at.saturating_add(len) <= cubin.len() as u64;
            let escapes = !claims(&damaged).is_some_and(|claims| claims.iter().all(inside));
            let reached = reaches_the_driver(&device, &damaged);
            assert!(!(escapes && reached), "round {round}");
            escaping += usize::from(escapes);
            passed += usize::from(reached);
        }
        assert!(escaping > 100 && passed > 100, "{escaping} escaped and {passed} passed");
    }
    Ok(())
}

fn ptx_loads_in_every_saved_form() -> Outcome {
    let device = Device::new(0)?;
    let compiled = Program::new(SOURCE).option("-G").compile("compute_80")?;
    // The stand-in is a CUDA 12 driver.
    let ptx = &str::from_utf8(compiled.as_ref())?.replace(".version 9.", ".version 8.");
    let folder = tempfile::tempdir()?;
    for (form, bytes) in saved_forms(ptx) {
        let path = folder.path().join(format!("noyau é {form}.ptx"));
        std::fs::write(&path, &bytes)?;
        Module::load(&device, &bytes)?.kernel("crash")?;
        Module::load_file(&device, &path)?.kernel("crash")?;
    }
    let cut = ptx.find("ret;").ok_or("the kernel should return")?;
    assert!(!reaches_the_driver(&device, &ptx.as_bytes()[..cut]));
    Ok(())
}

fn a_device_gets_a_cubin_for_its_architecture() -> Outcome {
    let device = Device::new(0)?;
    let (major, minor) = device.compute_capability();
    let program = Program::new(SOURCE);
    let named = program.compile(format!("sm_{major}{minor}").as_str())?;
    assert_eq!(program.compile(&device)?.as_ref(), named.as_ref());
    let specific = program.compile(format!("sm_{major}{minor}a").as_str())?;
    assert_eq!(program.compile(Target::arch_specific(&device))?.as_ref(), specific.as_ref());
    assert_ne!(specific.as_ref(), named.as_ref());
    Ok(())
}

fn a_module_lists_its_kernels_and_offers_them_when_a_lookup_fails() -> Outcome {
    let source = r#"
        __device__ __noinline__ int helper(int* x) { return *x; }
        namespace math { __global__ void sum(const float*, int* x) { *x = helper(x); } }
        template <class T> __global__ void scale(T*) {}
        extern "C" __global__ void blur_f32() {}"#;
    let compiled = Program::new(source)
        .name_expression("scale<double>")
        .name_expression("scale<int>")
        .compile("compute_80")?;
    let ptx = str::from_utf8(compiled.as_ref())?.replace(".version 9.", ".version 8.");
    let module = Module::load(&Device::new(0)?, ptx)?;
    assert_eq!(
        module.kernel_names()?,
        ["_Z5scaleIdEvPT_", "_Z5scaleIiEvPT_", "_ZN4math3sumEPKfPi", "blur_f32"]
    );
    for (name, words) in [
        // The stand-in has no code for these two, so its error shows which symbol was looked up.
        ("sum", "looking for the kernel `_ZN4math3sumEPKfPi`"),
        ("scale<int>", "looking for the kernel `_Z5scaleIiEvPT_`"),
        ("scale", "several kernels have that name: `_Z5scaleIdEvPT_` (scale<double>(double*))"),
        ("scale<float>", "the module has `_Z5scale"),
        ("blur_f16", "the module has `blur_f32`, "),
    ] {
        assert_mentions(&failure(ErrorKind::NotFound, module.kernel(name)), &[words]);
    }
    // A name that the module lacks loads nothing, so a gate is not in its way.
    let stream = cuda_rt::Stream::new(module.device())?;
    let _gate = stream.gate()?;
    failure(ErrorKind::NotFound, module.kernel("blur_f16"));
    Ok(())
}

fn checking_an_image_takes_memory_in_proportion_to_it() -> Outcome {
    const LEN: usize = 16 << 20;
    let peak = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        kib.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
    };
    let (device, before) = (Device::new(0)?, peak());
    for piece in ["(", ".entry a "] {
        let ptx = [".version 8.0\n.target sm_80\n", &piece.repeat(LEN / piece.len()), "{"].concat();
        assert_mentions(&failure(ErrorKind::InvalidImage, Module::load(&device, ptx)), &["line 3"]);
    }
    assert!(peak() - before < 4 * LEN, "{} bytes for an image of {LEN}", peak() - before);
    Ok(())
}

fn tile_ir_is_told_which_driver_it_needs() -> Outcome {
    let empty = b"\x7fTileIR\0\x0d\x01\0\0\0";
    let error = failure(ErrorKind::InvalidImage, Module::load(&Device::new(0)?, empty));
    assert_mentions(&error, &["Tile IR", "CUDA 13.1"]);
    Ok(())
}

fn unreadable_foreign_and_oversized_files_are_refused() -> Outcome {
    let device = Device::new(0)?;
    let folder = tempfile::tempdir()?;
    let (missing, huge) = (folder.path().join("missing.ptx"), folder.path().join("huge.cubin"));
    std::fs::File::create(&huge)?.set_len((1 << 30) + 1)?;
    for (path, kind, words) in [
        (missing, ErrorKind::Io, "missing.ptx"),
        (huge, ErrorKind::InvalidImage, "limit of 1024 MiB"),
        ("/bin/sh".into(), ErrorKind::InvalidImage, "not a cubin"),
    ] {
        let error = Module::load_file(&device, path).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    }
    assert_eq!(driver::calls("cuModuleLoad"), 0);
    Ok(())
}

/// Some drivers do so under WSL.
#[cfg(target_os = "linux")]
fn memory_is_shared_where_the_driver_claims_rdma_and_then_refuses_it() -> Outcome {
    let stream = cuda_rt::Stream::new(&Device::new(0)?)?;
    driver::fail("cuMemSetAccess", 1, cuda_sys::driver::CUresult::CUDA_ERROR_UNKNOWN);
    let (buffer, _handle) = cuda_rt::ipc::buffer::<u32>(stream.device(), 3)?;
    assert_eq!(driver::stop_failing().as_deref(), Some("cuMemSetAccess"));
    assert_eq!(stream.download(&buffer)?, [0; 3]);
    Ok(())
}
