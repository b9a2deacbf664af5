//! cudarc owns the stream and the buffers, and we launch, capture and replay on them: on its default
//! stream, and on its per-thread one.

use std::sync::Arc;
use std::thread;

use cuda_rt::nvrtc::Program;
use cuda_rt::{Device, DeviceBuffer, ErrorKind, Kernel, LaunchConfig, Loan, Module, Stream};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, result};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const LEN: usize = 1000;

/// Slow on purpose, so that work which should have waited for it overtakes it.
const SOURCE: &str = r#"
    extern "C" __global__ void advance(unsigned* to, const unsigned* from, size_t n) {
        for (long long start = clock64(); clock64() - start < 10000000;) {}
        size_t i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < n) to[i] = from[i] * 3 + i;
    }"#;

/// What so many launches make of ones.
fn after(launches: usize) -> Vec<u32> {
    let element = |i| (0..launches).fold(1u32, |x, _| x.wrapping_mul(3).wrapping_add(i));
    (0..LEN as u32).map(element).collect()
}

/// One of cudarc's slices, and our buffer over the same memory.
struct Shared {
    theirs: Arc<CudaSlice<u32>>,
    ours: DeviceBuffer<u32>,
}

/// One of cudarc's streams, and our handle on it.
struct Both {
    theirs: Arc<CudaStream>,
    ours: Stream,
    kernel: Kernel,
}

impl Both {
    fn adopt(device: &Device, theirs: Arc<CudaStream>, kernel: &Kernel) -> Outcome<Self> {
        // SAFETY: the owner keeps the stream alive, and cudarc does not capture it.
        let ours = unsafe { Stream::from_raw(device, theirs.cu_stream().cast(), theirs.clone()) }?;
        Ok(Self { theirs, ours, kernel: kernel.clone() })
    }

    fn ones(&self) -> Outcome<Shared> {
        let theirs = Arc::new(self.theirs.clone_htod(&after(0))?);
        let address = theirs.device_ptr(&self.theirs).0;
        // SAFETY: the owner keeps the memory, the upload is on this stream, and cudarc's later uses
        // are inside loans.
        let ours = unsafe { DeviceBuffer::from_raw(&self.ours, address, LEN, theirs.clone()) }?;
        Ok(Shared { theirs, ours })
    }

    /// Our kernel writes a temporary of ours, and cudarc copies that back on the stream that we name.
    fn step(&self, state: &mut Shared) -> Outcome {
        let mut next = self.ours.alloc::<u32>(LEN)?;
        let config = LaunchConfig::for_elements(LEN);
        // SAFETY: these are the kernel's parameters, and both buffers have `LEN` elements.
        unsafe { self.ours.launch(&self.kernel, config, (&mut next, &state.ours, LEN)) }?;
        let to = self.ours.loan(Loan::write(&mut state.ours))?;
        let from = self.ours.loan(Loan::read(&next))?;
        let stream = self.ours.as_raw().cast();
        // SAFETY: both buffers are lent on that stream, and have that many bytes.
        unsafe { result::memcpy_dtod_async(to.address(), from.address(), 4 * LEN, stream) }?;
        Ok(())
    }

    fn read_with_cudarc(&self, state: &Shared) -> Outcome<Vec<u32>> {
        let _loan = self.ours.loan(Loan::read(&state.ours))?;
        let values = self.theirs.clone_dtoh(&*state.theirs)?;
        self.theirs.synchronize()?;
        Ok(values)
    }
}

fn launch_capture_and_replay(name: &str, both: &Both) -> Outcome {
    let mut state = both.ones()?;
    both.step(&mut state)?;
    assert!(both.read_with_cudarc(&state)? == after(1), "{name}: the launch is wrong");

    let capture = both.ours.begin_capture()?;
    both.step(&mut state)?;
    both.step(&mut state)?;
    let graph = capture.finish()?;
    assert!(both.read_with_cudarc(&state)? == after(1), "{name}: the capture ran its work");
    for launches in [3, 5, 7] {
        both.ours.replay(&graph)?;
        assert!(both.read_with_cudarc(&state)? == after(launches), "{name}: a replay is wrong");
    }

    both.ours.replay(&graph)?;
    let other = Stream::new(both.ours.device())?;
    let download = || other.download(&state.ours);
    let seen = thread::scope(|scope| scope.spawn(download).join()).expect("no panic")?;
    assert!(seen == after(9), "{name}: another thread did not wait for the replay");

    let slice = Arc::downgrade(&state.theirs);
    drop((graph, state, other));
    both.ours.device().synchronize()?;
    both.ours.device().synchronize()?;
    assert_eq!(slice.strong_count(), 0, "{name}: cudarc's slice was not given back");
    println!("launched, captured and replayed on cudarc's {name} stream");
    Ok(())
}

/// cudarc's own calls on the per-thread stream go into our graph, and other threads cannot add to it.
fn per_thread_rules(both: &Both) -> Outcome {
    let mut slice = both.theirs.clone_htod(&after(0))?;
    let capture = both.ours.begin_capture()?;
    both.theirs.memset_zeros(&mut slice)?;
    let graph = capture.finish()?;
    assert!(both.theirs.clone_dtoh(&slice)? == after(0), "cudarc's call was not captured");
    both.ours.replay(&graph)?;
    assert!(both.theirs.clone_dtoh(&slice)? == [0; LEN], "cudarc's call was not replayed");

    let replay = || both.ours.replay(&graph);
    let elsewhere = thread::scope(|scope| scope.spawn(replay).join()).expect("no panic");
    assert_eq!(elsewhere.map_err(|error| error.kind()), Err(ErrorKind::InvalidInput));
    println!("the per-thread stream is refused on another thread");
    Ok(())
}

/// CUDA cannot capture cudarc's own calls on the NULL stream. They must not run in place of that.
fn default_rules(both: &Both) -> Outcome {
    let mut slice = both.theirs.clone_htod(&after(0))?;
    let capture = both.ours.begin_capture()?;
    let call = both.theirs.memset_zeros(&mut slice);
    let graph = capture.finish();
    // cudarc keeps the errors of its events for its next call.
    let _ = both.theirs.context().check_err();
    assert!(
        call.is_err(),
        "cudarc's call on the NULL stream missed the graph unnoticed: {graph:?}"
    );
    assert!(both.theirs.clone_dtoh(&slice)? == after(0), "cudarc's refused call ran");
    both.ours.synchronize()?;
    println!("cudarc's own call on the NULL stream is refused while we capture it");
    Ok(())
}

fn main() -> Outcome {
    let context = CudaContext::new(0)?;
    let device = Device::new(0)?;
    let module = Module::load(&device, Program::new(SOURCE).compile(&device)?)?;
    let kernel = module.kernel("advance")?;

    let default = Both::adopt(&device, context.default_stream(), &kernel)?;
    let per_thread = Both::adopt(&device, context.per_thread_stream(), &kernel)?;
    launch_capture_and_replay("default", &default)?;
    launch_capture_and_replay("per-thread", &per_thread)?;
    per_thread_rules(&per_thread)?;
    default_rules(&default)?;
    Ok(context.check_err()?)
}
