use cuda_rt::{Device, LaunchConfig, Module, Stream, nvrtc};

const SOURCE: &str = r#"
extern "C" __global__ void saxpy(float *y, const float *x, float a, size_t n) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}"#;

fn main() -> cuda_rt::Result<()> {
    let device = Device::new(0)?;
    let stream = Stream::new(&device)?;
    let cubin = nvrtc::Program::new(SOURCE).compile(&device)?;
    let saxpy = Module::load(&device, &cubin)?.kernel("saxpy")?;

    let n = 1_000_000;
    let x = stream.upload(&vec![1.5f32; n])?;
    let mut y = stream.upload(&vec![1.0f32; n])?;
    // SAFETY: the arguments have the kernel's types, and it stays below `n`.
    unsafe { stream.launch(&saxpy, LaunchConfig::for_elements(n), (&mut y, &x, 2.0f32, n)) }?;

    assert!(stream.download(&y)?.iter().all(|&y| y == 4.0));
    println!("saxpy is right on {}", device.name());
    Ok(())
}
