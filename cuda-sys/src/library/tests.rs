//! The order of the search, on file systems laid out like other people's machines.
//!
//! Nothing is loaded here. The `host` suite does that, with real libraries.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use tempfile::TempDir;

use super::Library::{self, *};
use super::places::{self, Machine};

struct Fake {
    machine: Machine,
    _folder: TempDir,
}

impl Fake {
    /// An x86-64 Linux machine with these empty files, and no variables.
    fn with(files: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        let root = folder.path().canonicalize().unwrap();
        for file in files.iter().map(|file| root.join(file)) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "").unwrap();
        }
        let machine = Machine {
            windows: false,
            arch: "x86_64".into(),
            root,
            variables: Vec::new(),
            program: None,
        };
        Self { machine, _folder: folder }
    }

    /// Sets a variable, in which `@` stands for the top of the file system.
    fn set(mut self, name: &str, value: &str) -> Self {
        let value = value.replace('@', self.machine.root.to_str().unwrap());
        self.machine.variables.push((name.into(), value.into()));
        self
    }

    fn write(self, file: &str, text: &str) -> Self {
        fs::write(self.machine.root.join(file), text).unwrap();
        self
    }

    fn windows(mut self) -> Self {
        self.machine.windows = true;
        self.set("PROGRAMFILES", "@/Program Files")
    }

    fn arm(mut self) -> Self {
        self.machine.arch = "aarch64".into();
        self
    }

    fn candidates(&self, library: Library) -> Vec<String> {
        self.relative(super::search::files(library, &self.machine))
    }

    fn relative(&self, paths: impl IntoIterator<Item = PathBuf>) -> Vec<String> {
        let inside =
            |path: PathBuf| path.strip_prefix(&self.machine.root).unwrap().display().to_string();
        paths.into_iter().map(inside).collect()
    }
}

#[test]
fn linux_layouts_are_found_with_no_settings() {
    for (library, file) in [
        (Driver, "usr/lib/wsl/lib/libcuda.so.1.1"),
        (Driver, "run/opengl-driver/lib/libcuda.so.1"),
        (Driver, "usr/local/nvidia/lib64/libcuda.so.580.65.06"),
        (Driver, "usr/lib/x86_64-linux-gnu/libcuda.so.1"),
        (Driver, "usr/lib/x86_64-linux-gnu/nvidia/current/libcuda.so.1"),
        (Driver, "usr/lib64/libcuda.so.1"),
        (Runtime, "usr/local/cuda/lib64/libcudart.so.12"),
        (Runtime, "usr/local/cuda-13.0/targets/x86_64-linux/lib/libcudart.so.13.0.96"),
        (Runtime, "opt/cuda/lib64/libcudart.so"),
        (Runtime, "opt/nvidia/hpc_sdk/Linux_x86_64/25.9/cuda/lib64/libcudart.so.13"),
        (Nvrtc, "usr/local/lib/python3.11/dist-packages/nvidia/cu13/lib/libnvrtc.so.13"),
        (Nvrtc, "opt/conda/lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
        (Cublas, "usr/lib/python3/dist-packages/nvidia/cublas/lib/libcublas.so.12"),
        (CublasLt, "usr/local/cuda/lib64/libcublasLt.so.13.1.0.3"),
        (Cudnn, "opt/conda/lib/python3.12/site-packages/nvidia/cudnn/lib/libcudnn.so.9"),
        (Cufft, "opt/nvidia/hpc_sdk/Linux_x86_64/25.9/math_libs/lib64/libcufft.so.12"),
        (Nccl, "opt/nvidia/hpc_sdk/Linux_x86_64/25.9/comm_libs/nccl/lib/libnccl.so.2"),
        (Nvml, "usr/lib/wsl/lib/libnvidia-ml.so.1"),
    ] {
        assert_eq!(Fake::with(&[file]).candidates(library), [file]);
    }
}

#[test]
fn arm_layouts_are_found_and_other_targets_are_not() {
    for (library, file) in [
        (Driver, "usr/lib/aarch64-linux-gnu/tegra/libcuda.so.1.1"),
        (Driver, "usr/lib/aarch64-linux-gnu/nvidia/libcuda.so.1"),
        (Runtime, "usr/local/cuda/targets/aarch64-linux/lib/libcudart.so.12"),
        (Runtime, "usr/local/cuda/targets/sbsa-linux/lib/libcudart.so.13"),
    ] {
        let other = "usr/local/cuda/targets/x86_64-linux/lib/libcudart.so.13";
        assert_eq!(Fake::with(&[file, other]).arm().candidates(library), [file]);
    }
}

#[test]
fn windows_layouts_are_found() {
    for (library, file) in [
        (Runtime, "Program Files/NVIDIA GPU Computing Toolkit/CUDA/v12.4/bin/cudart64_12.dll"),
        (Runtime, "Program Files/NVIDIA GPU Computing Toolkit/CUDA/v13.0/bin/x64/cudart64_13.dll"),
        (Runtime, "conda/Library/bin/cudart64_12.dll"),
        (Runtime, "venv/Lib/site-packages/nvidia/cuda_runtime/bin/cudart64_12.dll"),
        (Nvrtc, "venv/Lib/site-packages/nvidia/cu13/bin/x86_64/nvrtc64_130_0.dll"),
        (Nvrtc, "venv/Lib/site-packages/torch/lib/nvrtc64_120_0.dll"),
        (Nvrtc, "tools/nvrtc64_120_0.dll"),
        (Driver, "tools/nvcuda.dll"),
        (Cublas, "venv/Lib/site-packages/nvidia/cublas/bin/cublas64_12.dll"),
        (Cudnn, "venv/Lib/site-packages/torch/lib/cudnn64_9.dll"),
        (NvJitLink, "conda/Library/bin/nvJitLink_130_0.dll"),
    ] {
        let fake = Fake::with(&[file, "tools/nvrtc64_120_0.alt.dll"]).windows();
        let fake = fake.set("CONDA_PREFIX", "@/conda").set("VIRTUAL_ENV", "@/venv");
        assert_eq!(fake.set("Path", "@/tools").candidates(library), [file]);
    }
}

#[test]
fn windows_on_arm_takes_its_own_folder() {
    let files = ["cuda/bin/arm64/cudart64_13.dll", "cuda/bin/x64/cudart64_13.dll"];
    for value in ["@/cuda", "@/cuda/bin/arm64"] {
        let fake = Fake::with(&files).windows().arm().set("CUDA_PATH", value);
        assert_eq!(fake.candidates(Runtime), files[..1]);
    }
}

#[test]
fn the_driver_is_asked_for_by_its_usual_name() {
    assert_eq!([Driver.names(true)[0], Driver.names(false)[0]], ["nvcuda.dll", "libcuda.so.1"]);
}

#[test]
fn wsl_comes_first_only_where_its_device_exists() {
    let files = ["usr/lib/wsl/lib/libcuda.so.1", "dev/dxg"];
    let wsl = |fake: Fake| fake.relative(fake.machine.wsl().into_iter().map(|place| place.root));
    assert_eq!(wsl(Fake::with(&files)), ["usr/lib/wsl"]);
    assert_eq!(wsl(Fake::with(&files[..1])), [""; 0]);
}

#[test]
fn no_library_needs_itself() {
    // Loading one would wait for ever on its own lock.
    fn visit(library: Library, path: &[Library]) {
        assert!(!path.contains(&library), "{path:?}");
        for &next in library.row().links.iter().chain(library.row().opens) {
            visit(next, &[path, &[library]].concat());
        }
    }
    Library::ALL.iter().for_each(|&library| visit(library, &[]));
}

#[test]
fn settings_come_before_environments_and_those_before_installers() {
    let files = [
        "home/lib64/libcudart.so.12",
        "path/lib/libcudart.so.12",
        "ld/libcudart.so.12",
        "venv/lib/python3.12/site-packages/nvidia/cu13/lib/libcudart.so.13",
        "conda/lib/libcudart.so.12",
        "nvcc/lib64/libcudart.so.12",
        "me/.local/lib/python3.9/site-packages/nvidia/cuda_runtime/lib/libcudart.so.12",
        "usr/local/cuda/lib64/libcudart.so.12",
        "usr/local/cuda-13.10/lib64/libcudart.so.13",
        "usr/local/cuda-13.2/lib64/libcudart.so.13",
        "usr/lib/x86_64-linux-gnu/libcudart.so.11.0",
        "odd/libcudart.so.12",
    ];
    let fake = Fake::with(&[&files[..], &["nvcc/bin/nvcc", "etc/ld.so.conf.d/cuda.conf"]].concat())
        .write("etc/ld.so.conf.d/cuda.conf", "# comment\n/odd\n")
        .set("CUDA_HOME", "@/home")
        .set("CUDA_PATH", "@/path")
        .set("LD_LIBRARY_PATH", "@/ld")
        .set("VIRTUAL_ENV", "@/venv")
        .set("CONDA_PREFIX", "@/conda")
        .set("PATH", "@/nvcc/bin")
        .set("HOME", "@/me");
    assert_eq!(fake.candidates(Runtime), files);
}

#[test]
fn a_toolkit_variable_is_understood_however_it_was_written() {
    let file = "my cuda/lib64/libcudart.so.12";
    for value in [
        "@/my cuda/",
        " @/my cuda\r\n",
        "\"@/my cuda\"",
        "'@/my cuda'",
        "~/my cuda",
        "@/my cuda/bin",
        "@/my cuda/bin/nvcc",
        "@/my cuda/include",
        "@/my cuda/lib64/stubs",
        "@/my cuda/targets/x86_64-linux",
        ":@/gone:@/my cuda:",
    ] {
        let fake = Fake::with(&[
            file,
            "my cuda/bin/nvcc",
            "my cuda/include/cuda.h",
            "my cuda/lib64/stubs/libcuda.so",
            "my cuda/targets/x86_64-linux/include/cuda.h",
        ]);
        let fake = fake.set("HOME", "@").set("CUDA_HOME", value);
        assert_eq!(fake.candidates(Runtime), [file], "{value:?}");
        assert_eq!(fake.candidates(Driver), [""; 0], "{value:?}");
    }
}

#[test]
fn a_variable_need_not_be_unicode() {
    let mut fake = Fake::with(&[]);
    let root = fake.machine.root.join(OsStr::from_bytes(b"cuda\xff"));
    fake.machine.variables.push(("CUDA_HOME".into(), root.clone().into()));
    assert_eq!(fake.machine.named_toolkits()[0].root, root);
}

#[test]
fn no_setting_leads_to_the_current_directory() {
    for name in [
        "CUDA_HOME",
        "LD_LIBRARY_PATH",
        "PATH",
        "CONDA_PREFIX",
        "VIRTUAL_ENV",
        "PYTHONPATH",
        "HOME",
    ] {
        for value in ["", " ", ".", ":", "src", "\"\""] {
            for place in Fake::with(&[]).set(name, value).machine.places() {
                assert!(place.root.is_absolute() || place.fault.is_some(), "{place:?}");
            }
        }
    }
}

#[test]
fn usual_names_lead_and_retired_files_are_left_out() {
    let files = [
        "usr/lib/libcuda.so.1",
        "usr/lib/libcuda.so",
        "usr/lib/libcuda.so.580.9",
        "usr/lib/libcuda.so.95.1",
    ];
    let fake = Fake::with(
        &[&files[..], &["usr/lib/libcuda.so.1.bak", "usr/lib/libcudart.so.12"]].concat(),
    );
    assert_eq!(fake.candidates(Driver), files);
}

#[test]
fn headers_beside_nvrtc_lead_and_another_major_comes_last() {
    let fake = Fake::with(&[
        "old/include/cuda.h",
        "old/include/cuda_runtime.h",
        "wheel/include/nvrtc.h",
        "wheel/lib/libnvrtc.so.13",
        "usr/include/stdio.h",
        "usr/local/cuda/include/cuda_runtime.h",
        "usr/local/cuda/include/cccl/nv/target",
    ]);
    let fake =
        fake.write("old/include/cuda.h", "#define CUDA_VERSION 12040\n").set("CUDA_HOME", "@/old");
    let nvrtc = fake.machine.root.join("wheel/lib/libnvrtc.so.13");
    assert_eq!(
        fake.relative(places::include_dirs(&fake.machine, Some(&nvrtc), Some(13))),
        ["wheel/include", "usr/local/cuda/include", "usr/local/cuda/include/cccl", "old/include"]
    );
}
