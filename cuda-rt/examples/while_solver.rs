//! Jacobi iteration that runs to convergence inside a `while` node, with no help from the host.
//!
//! It solves `4 x[i] - x[i-1] - x[i+1] = b[i]`, and checks the answer by elimination on the CPU.

use cuda_rt::{Device, LaunchConfig, Module, Stream, nvrtc};

const SOURCE: &str = r#"
extern "C" __global__ void relax(double *next, const double *x, const double *b, size_t n,
                                 unsigned *moved, unsigned *rounds) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i >= n) return;
    next[i] = (b[i] + (i > 0 ? x[i - 1] : 0) + (i + 1 < n ? x[i + 1] : 0)) / 4;
    if (fabs(next[i] - x[i]) > 1e-12) atomicOr(moved, 1);
    if (i == 0) ++*rounds;
}"#;

const N: usize = 100_000;

fn solve_on_the_cpu(b: &[f64]) -> Vec<f64> {
    let (mut x, mut pivots) = (b.to_vec(), vec![4.0; N]);
    for i in 1..N {
        pivots[i] -= 1.0 / pivots[i - 1];
        x[i] += x[i - 1] / pivots[i - 1];
    }
    for i in (0..N).rev() {
        x[i] = (x[i] + x.get(i + 1).unwrap_or(&0.0)) / pivots[i];
    }
    x
}

fn main() -> cuda_rt::Result<()> {
    let device = Device::new(0)?;
    let stream = Stream::new(&device)?;
    let cubin = nvrtc::Program::new(SOURCE).compile(&device)?;
    let relax = Module::load(&device, cubin)?.kernel("relax")?;

    let mut b = stream.alloc::<f64>(N)?;
    let (solver, (x, rounds)) = stream.capture(|stream| {
        let (mut x, mut rounds) = (stream.zeros::<f64>(N)?, stream.zeros::<u32>(1)?);
        stream.run_while(&mut stream.upload(&[1])?, |stream, mut moved| {
            let mut next = stream.alloc::<f64>(N)?;
            stream.fill(&mut moved, 0)?;
            let args = (&mut next, &x, &b, N, moved, &mut rounds);
            // SAFETY: the arguments have the kernel's types, and it stays below `N`.
            unsafe { stream.launch(&relax, LaunchConfig::for_elements(N), args) }?;
            stream.copy(&mut x, &next)
        })?;
        Ok((x, rounds))
    })?;

    // One graph solves each problem, in as many rounds as it takes.
    for frequency in [0.001, 1.0] {
        let values: Vec<_> = (0..N).map(|i| (i as f64 * frequency).sin()).collect();
        stream.upload_into(&mut b, &values)?;
        stream.replay(&solver)?;
        let (found, expected) = (stream.download(&x)?, solve_on_the_cpu(&values));
        assert!(
            found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-10)
        );
        println!("converged to the CPU's answer in {} rounds", stream.download(&rounds)?[0]);
    }
    Ok(())
}
