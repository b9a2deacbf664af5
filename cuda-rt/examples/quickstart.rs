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
    let module = Module::load(&device, &cubin)?;
    let saxpy = module.typed_kernel::<fn(*mut f32, *const f32, f32, usize)>("saxpy")?;

    let n = 1_000_000;
    let x = stream.upload(&vec![1.5f32; n])?;
    let mut y = stream.upload(&vec![1.0f32; n])?;
    // SAFETY: the kernel stays below `n`.
    unsafe { saxpy.launch(&stream, LaunchConfig::for_elements(n), (&mut y, &x, 2.0, n)) }?;

    assert!(stream.download(&y)?.iter().all(|&y| y == 4.0));
    println!("saxpy is right on {}", device.name());
    Ok(())
}
