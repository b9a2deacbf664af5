//! Every kind of image, loaded and launched.

use std::fs;
use std::process::Command;

use cuda_rt::nvrtc::Program;
use cuda_rt::{Device, ErrorKind, LaunchConfig, Module, Stream};
use cuda_tests::{Case, Outcome, cases, saved_forms};

const SQUARES: &str = "// größe
extern \"C\" __global__ void squares(unsigned* out) { out[threadIdx.x] = threadIdx.x * threadIdx.x; }
";

pub fn cases() -> Vec<Case> {
    cases![
        ptx_runs_in_every_saved_form,
        source_runs_in_every_saved_form,
        a_cubin_runs_from_any_alignment_and_from_a_file,
        fatbins_run_compressed_or_not
            .needs_program("nvcc")
            .limit(std::time::Duration::from_secs(90)),
        half_precision_comes_from_the_toolkits_header,
        templates_run_by_their_lowered_names,
        ptx_newer_than_the_driver_names_both_versions.plants_faults(),
        a_cubin_for_another_architecture_names_the_devices.plants_faults(),
    ]
}

fn start() -> cuda_rt::Result<(Device, Stream)> {
    let device = Device::new(0)?;
    let stream = Stream::new(&device)?;
    Ok((device, stream))
}

/// Runs a kernel that writes one word from each of four threads.
fn run(stream: &Stream, module: &Module, name: &str) -> cuda_rt::Result<Vec<u32>> {
    let mut out = stream.zeros::<u32>(4)?;
    // SAFETY: each kernel here takes only the output, and indexes it by thread.
    unsafe { stream.launch(&module.kernel(name)?, LaunchConfig::new(1, 4), (&mut out,)) }?;
    stream.download(&out)
}

#[track_caller]
fn assert_squares(stream: &Stream, module: cuda_rt::Result<Module>, what: &str) {
    let out = module.and_then(|module| run(stream, &module, "squares"));
    assert_eq!(out.map_err(|error| error.to_string()), Ok(vec![0, 1, 4, 9]), "{what}");
}

/// PTX that every supported driver takes, whatever the NVRTC's version.
fn ptx(version: &str) -> String {
    format!(
        "// größe\n.version {version}\n.target sm_75\n.address_size 64\n\
         .visible .entry squares(.param .u64 out)\n{{\n\
         .reg .u32 %i;\n.reg .u64 %at, %offset;\n\
         ld.param.u64 %at, [out];\nmov.u32 %i, %tid.x;\n\
         mul.wide.u32 %offset, %i, 4;\nadd.u64 %at, %at, %offset;\n\
         mul.lo.u32 %i, %i, %i;\nst.u32 [%at], %i;\nret;\n}}\n"
    )
}

fn ptx_runs_in_every_saved_form() -> Outcome {
    let ((device, stream), folder) = (start()?, tempfile::tempdir()?);
    for (form, bytes) in saved_forms(&ptx("8.0")) {
        let path = folder.path().join(format!("carré {form}.ptx"));
        fs::write(&path, &bytes)?;
        assert_squares(&stream, Module::load(&device, &bytes), form);
        assert_squares(&stream, Module::load_file(&device, &path), form);
    }
    Ok(())
}

fn source_runs_in_every_saved_form() -> Outcome {
    let ((device, stream), folder) = (start()?, tempfile::tempdir()?);
    for (form, bytes) in saved_forms(SQUARES) {
        let path = folder.path().join(format!("carré {form}.cu"));
        fs::write(&path, &bytes)?;
        let compiled = Program::from_file(&path)?.compile(&device)?;
        assert_squares(&stream, Module::load(&device, &compiled), form);
    }
    Ok(())
}

fn a_cubin_runs_from_any_alignment_and_from_a_file() -> Outcome {
    let ((device, stream), folder) = (start()?, tempfile::tempdir()?);
    let cubin = Program::new(SQUARES).compile(&device)?;
    assert!(cubin.as_ref().starts_with(b"\x7fELF"));
    for offset in 0..8 {
        let padded = [&vec![0; offset], cubin.as_ref()].concat();
        assert_squares(&stream, Module::load(&device, &padded[offset..]), "unaligned");
    }
    let path = folder.path().join("squares.cubin");
    fs::write(&path, &cubin)?;
    assert_squares(&stream, Module::load_file(&device, &path), "from a file");
    Ok(())
}

fn fatbins_run_compressed_or_not() -> Outcome {
    let ((device, stream), folder) = (start()?, tempfile::tempdir()?);
    let (source, path) = (folder.path().join("squares.cu"), folder.path().join("squares.fatbin"));
    fs::write(&source, SQUARES)?;
    let (major, minor) = device.compute_capability();
    for compression in ["-Xfatbin=-compress-all", "--no-compress"] {
        let mut nvcc = Command::new("nvcc");
        nvcc.args(["-fatbin", compression, "-gencode=arch=compute_75,code=[sm_75,compute_75]"]);
        nvcc.arg(format!("-gencode=arch=compute_{major}{minor},code=sm_{major}{minor}"));
        assert!(nvcc.arg(&source).arg("-o").arg(&path).status()?.success());
        assert_squares(&stream, Module::load_file(&device, &path), compression);

        let fatbin = fs::read(&path)?;
        for len in 0..fatbin.len() {
            let error = Module::load(&device, &fatbin[..len]).unwrap_err();
            assert_eq!((error.kind(), error.code()), (ErrorKind::InvalidImage, None), "{len}");
        }
    }
    Ok(())
}

fn half_precision_comes_from_the_toolkits_header() -> Outcome {
    let (device, stream) = start()?;
    let source = r#"
        #include <cuda_fp16.h>
        extern "C" __global__ void halves(unsigned* out) {
            out[threadIdx.x] = __half_as_ushort(__hadd(__uint2half_rn(threadIdx.x), __float2half(0.5f)));
        }"#;
    let module = Module::load(&device, Program::new(source).compile(&device)?)?;
    assert_eq!(run(&stream, &module, "halves")?, [0x3800, 0x3e00, 0x4100, 0x4300]);
    Ok(())
}

fn templates_run_by_their_lowered_names() -> Outcome {
    let (device, stream) = start()?;
    let source = "namespace math { __device__ unsigned base = 100; }
        template <int N> __global__ void times(unsigned* out) { out[threadIdx.x] = math::base + threadIdx.x * N; }";
    let compiled = Program::new(source)
        .name_expression("times<2>")
        .name_expression("times<5>")
        .name_expression("&math::base")
        .compile(&device)?;
    let module = Module::load(&device, &compiled)?;
    assert_eq!(run(&stream, &module, compiled.lowered_name("times<2>")?)?, [100, 102, 104, 106]);
    stream.fill(&mut module.global::<u32>(compiled.lowered_name("&math::base")?)?, 0)?;
    assert_eq!(run(&stream, &module, compiled.lowered_name("times<5>")?)?, [0, 5, 10, 15]);
    Ok(())
}

fn ptx_newer_than_the_driver_names_both_versions() -> Outcome {
    let (device, stream) = start()?;
    let driver = cuda_sys::Library::Driver.load()?.version().ok_or("the driver has no version")?;
    let error = Module::load(&device, ptx("19.9")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidImage);
    let message = error.to_string();
    assert!(message.contains("19.9") && message.contains(&format!("CUDA {driver}")), "{message}");
    assert!(error.log().is_some_and(|log| log.contains("19.9")), "{message}");
    assert_squares(&stream, Module::load(&device, ptx("8.0")), "afterwards");
    Ok(())
}

fn a_cubin_for_another_architecture_names_the_devices() -> Outcome {
    let device = Device::new(0)?;
    let (major, minor) = device.compute_capability();
    let cubin = Program::new(SQUARES).compile(if major == 8 { "sm_90" } else { "sm_80" })?;
    let error = Module::load(&device, &cubin).and_then(|module| module.kernel("squares"));
    let error = error.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidImage);
    assert!(error.to_string().contains(&format!("sm_{major}{minor}")), "{error}");
    Ok(())
}
