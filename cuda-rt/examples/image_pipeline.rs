//! Streams batches of RGB images through grayscale, blur and Sobel kernels, on one stream and then
//! on three, and checks every batch against the CPU. Run it with `--release`.

use cuda_rt::{
    Device, DeviceBuffer, Error, Kernel, LaunchConfig, Module, PinnedBuffer, Result, Stream, nvrtc,
};
use std::{collections::VecDeque, thread, time::Instant};

const SIDE: usize = 1024;
const IMAGES: usize = 4; // In a batch.
const PIXELS: usize = IMAGES * SIDE * SIDE;
const RADIUS: isize = 6;
const BATCHES: usize = 12;
const IN_FLIGHT: usize = 4;
const ROUNDS: usize = 5;

const SOURCE: &str = r#"
typedef unsigned char u8;
#define X int(blockIdx.x * blockDim.x + threadIdx.x)
#define Y int(blockIdx.y * blockDim.y + threadIdx.y)

// The index of this thread's pixel, or of a neighbour. Each image's border repeats outwards.
__device__ int at(int dx, int dy) {
    int x = min(max(X + dx, 0), SIDE - 1), y = min(max(Y + dy, 0), SIDE - 1);
    return (blockIdx.z * SIDE + y) * SIDE + x;
}
extern "C" __global__ void gray(u8 *to, const u8 *rgb) {
    const u8 *p = rgb + 3 * at(0, 0);
    to[at(0, 0)] = (77 * p[0] + 150 * p[1] + 29 * p[2]) >> 8;
}
extern "C" __global__ void blur(u8 *to, const u8 *from) {
    int sum = 0;
    for (int dy = -RADIUS; dy <= RADIUS; dy++)
        for (int dx = -RADIUS; dx <= RADIUS; dx++) sum += from[at(dx, dy)];
    to[at(0, 0)] = sum / ((2 * RADIUS + 1) * (2 * RADIUS + 1));
}
extern "C" __global__ void sobel(unsigned short *to, const u8 *from) {
    int gx = 0, gy = 0;
    for (int d = -1; d <= 1; d++) {
        gx += (2 - abs(d)) * (from[at(1, d)] - from[at(-1, d)]);
        gy += (2 - abs(d)) * (from[at(d, 1)] - from[at(d, -1)]);
    }
    to[at(0, 0)] = abs(gx) + abs(gy);
}"#;

/// A batch's pinned input and output.
type Batch = (PinnedBuffer<u8>, PinnedBuffer<u16>);

struct Pipeline {
    kernels: [Kernel; 3],
    /// The device's input and output for each batch in flight.
    slots: Vec<(DeviceBuffer<u8>, DeviceBuffer<u16>)>,
    /// Only the compute stream uses these two, so all batches share them.
    grayed: DeviceBuffer<u8>,
    blurred: DeviceBuffer<u8>,
}

impl Pipeline {
    fn new(stream: &Stream) -> Result<Self> {
        let module = Module::load(stream.device(), &program().compile(stream.device())?)?;
        let slot = |_| Ok((stream.alloc(3 * PIXELS)?, stream.alloc(PIXELS)?));
        Ok(Self {
            kernels: [module.kernel("gray")?, module.kernel("blur")?, module.kernel("sobel")?],
            slots: (0..IN_FLIGHT).map(slot).collect::<Result<_>>()?,
            grayed: stream.alloc(PIXELS)?,
            blurred: stream.alloc(PIXELS)?,
        })
    }

    /// Fills each batch's output, and gives the batches back in order.
    async fn run(&mut self, streams: [&Stream; 3], batches: Vec<Batch>) -> Result<Vec<Batch>> {
        let [up, compute, down] = streams;
        let [gray, blur, sobel] = &self.kernels;
        let config = LaunchConfig::new((SIDE / 32, SIDE / 8, IMAGES), (32, 8));
        let (mut pending, mut done) = (VecDeque::new(), Vec::new());
        for (index, (input, output)) in batches.into_iter().enumerate() {
            let (rgb, edges) = &mut self.slots[index % IN_FLIGHT];
            let upload = up.upload_async(&mut *rgb, input)?;
            // SAFETY: the arguments have the kernels' types. `at` stays below `PIXELS` on this
            // grid, and each buffer has that many pixels. Each kernel writes only its first.
            unsafe {
                compute.launch(gray, config, (&mut self.grayed, &*rgb))?;
                compute.launch(blur, config, (&mut self.blurred, &self.grayed))?;
                compute.launch(sobel, config, (&mut *edges, &self.blurred))?;
            }
            let download = down.download_async(output, &*edges)?;

            pending.push_back(async { Ok::<_, Error>((upload.await?, download.await?)) });
            if pending.len() == IN_FLIGHT {
                done.push(pending.pop_front().expect("it is not empty").await?);
            }
        }
        for batch in pending {
            done.push(batch.await?);
        }
        Ok(done)
    }
}

fn program() -> nvrtc::Program {
    nvrtc::Program::new(SOURCE)
        .option(format!("-DSIDE={SIDE}"))
        .option(format!("-DRADIUS={RADIUS}"))
}

/// Noisy tiles, different in every image, and the edges that the CPU finds in them.
fn synthesize(batch: usize) -> (Vec<u8>, Vec<u16>) {
    let hash = |n: usize| ((n as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 57) as u8;
    let byte = |i: usize| hash(i) + hash(i / 96 % 32 + i / (96 * SIDE) * 37);
    let rgb: Vec<u8> = (batch * 3 * PIXELS..(batch + 1) * 3 * PIXELS).map(byte).collect();
    let edges = rgb.chunks(3 * SIDE * SIDE).flat_map(reference).collect();
    (rgb, edges)
}

/// The three kernels on the CPU, for one image. The blur is done as rows and then columns.
fn reference(rgb: &[u8]) -> Vec<u16> {
    fn image<T>(pixel: impl Fn(usize) -> T) -> Vec<T> {
        (0..SIDE * SIDE).map(pixel).collect()
    }
    let step = |from: usize, by: isize| from.saturating_add_signed(by).min(SIDE - 1);
    let at = |i: usize, dx, dy| step(i / SIDE, dy) * SIDE + step(i % SIDE, dx);
    let channel = |i: usize| i32::from(rgb[i]);
    let gray =
        image(|i| (77 * channel(3 * i) + 150 * channel(3 * i + 1) + 29 * channel(3 * i + 2)) >> 8);
    let rows = image(|i| (-RADIUS..RADIUS + 1).map(|d| gray[at(i, d, 0)]).sum::<i32>());
    let area = (2 * RADIUS as i32 + 1).pow(2);
    let blurred = image(|i| (-RADIUS..RADIUS + 1).map(|d| rows[at(i, 0, d)]).sum::<i32>() / area);
    image(|i| {
        let p = |dx, dy| blurred[at(i, dx, dy)];
        let gx = p(1, -1) + 2 * p(1, 0) + p(1, 1) - p(-1, -1) - 2 * p(-1, 0) - p(-1, 1);
        let gy = p(-1, 1) + 2 * p(0, 1) + p(1, 1) - p(-1, -1) - 2 * p(0, -1) - p(1, -1);
        (gx.abs() + gy.abs()) as u16
    })
}

fn main() -> Result<()> {
    let device = Device::new(0)?;
    let [a, b, c] = [Stream::new(&device)?, Stream::new(&device)?, Stream::new(&device)?];
    let mut pipeline = Pipeline::new(&a)?;
    let runtime = tokio::runtime::Builder::new_current_thread().build().map_err(Error::caller)?;

    let workers: Vec<_> = (0..BATCHES).map(|n| thread::spawn(move || synthesize(n))).collect();
    let (mut batches, mut expected) = (Vec::new(), Vec::new());
    for worker in workers {
        let (rgb, edges) = worker.join().expect("the reference does not panic");
        batches.push((
            PinnedBuffer::from_slice(&device, &rgb)?,
            PinnedBuffer::zeros(&device, PIXELS)?,
        ));
        expected.push(edges);
    }

    println!("{BATCHES} batches of {IMAGES} {SIDE}x{SIDE} images on {}", device.name());
    for (name, streams) in [("one stream", [&a, &a, &a]), ("three streams", [&a, &b, &c])] {
        let mut best = f64::INFINITY;
        // Every round reuses the same pinned buffers.
        for _ in 0..ROUNDS {
            let start = Instant::now();
            batches = runtime.block_on(pipeline.run(streams, batches))?;
            best = best.min(start.elapsed().as_secs_f64());
            for (index, ((_, output), expected)) in batches.iter_mut().zip(&expected).enumerate() {
                if output[..] != expected[..] {
                    return Err(Error::caller(format!("batch {index} is wrong on {name}")));
                }
                output.fill(u16::MAX); // No edge is this strong, so a missed download shows.
            }
        }
        println!("{name:>13}: {:.2} ms, the best of {ROUNDS}; every batch is right", best * 1e3);
    }
    Ok(())
}
