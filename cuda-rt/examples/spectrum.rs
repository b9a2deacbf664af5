//! Finds a wave's frequency, with cuFFT.

use cuda_rt::cufft::RealFft;
use cuda_rt::{Device, Stream};

fn main() -> cuda_rt::Result<()> {
    let (device, rate) = (Device::new(0)?, 8000);
    let (stream, fft) = (Stream::new(&device)?, RealFft::new(&device, &[rate], 1)?);
    let sample = |at| (std::f32::consts::TAU * 440.0 * at as f32 / rate as f32).sin();
    let one_second = stream.upload(&Vec::from_iter((0..rate).map(sample)))?;
    let mut spectrum = stream.alloc(fft.spectrum_len())?;
    fft.forward(&stream, &mut spectrum, &one_second)?;

    let hertz = stream.download(&spectrum)?.iter().position(|bin| bin.norm_sqr() > 1e6);
    assert_eq!(hertz, Some(440));
    println!("the peak is at {hertz:?} Hz");
    Ok(())
}
