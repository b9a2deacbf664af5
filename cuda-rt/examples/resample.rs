//! Rotates and enlarges an RGBA image through a texture, whose unit does the bilinear filtering and
//! the border, and checks each pixel against the CPU.

use cuda_rt::texture::{Addressing, Filter, Sampler, Shape, Texture};
use cuda_rt::{Device, LaunchConfig, Module, Stream, nvrtc};

const SOURCE: &str = r#"
extern "C" __global__ void resample(uchar4 *out, cudaTextureObject_t image, float4 turn) {
    float x = threadIdx.x + 0.5f, y = blockIdx.x + 0.5f;
    float4 v = tex2D<float4>(image, turn.x * x - turn.y * y + turn.z, turn.y * x + turn.x * y + turn.w);
    out[blockIdx.x * blockDim.x + threadIdx.x] =
        make_uchar4(rintf(v.x * 255), rintf(v.y * 255), rintf(v.z * 255), rintf(v.w * 255));
}"#;

type Pixel = [u8; 4];

const WIDTH: usize = 640;
const HEIGHT: usize = 480;
const OUT_SIZE: usize = 1000;

/// The blend of the four pixels round a point. Outside the image they are transparent black.
fn sample_on_the_cpu(image: &[Pixel], x: f32, y: f32) -> [f32; 4] {
    let neighbours = |at: f32| {
        let (first, weight) = ((at - 0.5).floor() as isize, (at - 0.5).rem_euclid(1.0));
        [(first as usize, 1.0 - weight), ((first + 1) as usize, weight)]
    };
    let mut sum = [0.0; 4];
    for (row, down) in neighbours(y).into_iter().filter(|&(row, _)| row < HEIGHT) {
        for (column, along) in neighbours(x).into_iter().filter(|&(column, _)| column < WIDTH) {
            for (sum, channel) in sum.iter_mut().zip(image[row * WIDTH + column]) {
                *sum += f32::from(channel) * along * down;
            }
        }
    }
    sum
}

fn main() -> cuda_rt::Result<()> {
    let device = Device::new(0)?;
    let stream = Stream::new(&device)?;
    let module = Module::load(&device, nvrtc::Program::new(SOURCE).compile(&device)?)?;
    let resample = module.kernel("resample")?;

    let pixel =
        |x: usize, y: usize| [(x * 255 / WIDTH) as u8, (x ^ y) as u8, (x * y / 64) as u8, 255];
    let image = Vec::from_iter((0..WIDTH * HEIGHT).map(|at| pixel(at % WIDTH, at / WIDTH)));
    let array = stream.upload_array(Shape::D2 { width: WIDTH, height: HEIGHT }, &image)?;
    let sampler =
        Sampler::new().normalized_values().filter(Filter::Linear).addressing(Addressing::Border);
    let texture = Texture::new(&array, sampler)?;

    let turn @ [cos, sin, left, top] = [0.8 * 0.5f32.cos(), 0.8 * 0.5f32.sin(), 160.0, -300.0];
    let mut out = stream.alloc::<Pixel>(OUT_SIZE * OUT_SIZE)?;
    // SAFETY: the arguments have the kernel's types, and there is a thread for each pixel.
    unsafe {
        stream.launch(&resample, LaunchConfig::new(OUT_SIZE, OUT_SIZE), (&mut out, &texture, turn))
    }?;

    let mut worst = 0.0f32;
    for (at, found) in stream.download(&out)?.into_iter().enumerate() {
        let (x, y) = ((at % OUT_SIZE) as f32 + 0.5, (at / OUT_SIZE) as f32 + 0.5);
        let expected = sample_on_the_cpu(&image, cos * x - sin * y + left, sin * x + cos * y + top);
        let errors = found
            .into_iter()
            .zip(expected)
            .map(|(found, expected)| (f32::from(found) - expected).abs());
        worst = errors.fold(worst, f32::max);
    }
    // The device's weights come in steps of 1/256, and the result is rounded.
    assert!(worst < 2.0, "a channel is off by {worst}");
    println!(
        "resampled {WIDTH}x{HEIGHT} to {OUT_SIZE}x{OUT_SIZE}, within {worst:.2} of the CPU's 0 to 255"
    );
    Ok(())
}
