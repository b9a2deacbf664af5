//! Estimates π from random points, with cuRAND.

use cuda_rt::curand::Generator;
use cuda_rt::{Device, Stream};

fn main() -> cuda_rt::Result<()> {
    let device = Device::new(0)?;
    let (stream, mut generator) = (Stream::new(&device)?, Generator::new(&device, 42)?);
    let points = 1_000_000;
    let mut coordinates = stream.alloc::<f32>(2 * points)?;
    generator.uniform(&stream, &mut coordinates)?;

    let coordinates = stream.download(&coordinates)?;
    let inside = coordinates.chunks(2).filter(|point| point[0].hypot(point[1]) < 1.0).count();
    let pi = 4.0 * inside as f64 / points as f64;
    assert!((pi - std::f64::consts::PI).abs() < 0.01);
    println!("π is about {pi}");
    Ok(())
}
