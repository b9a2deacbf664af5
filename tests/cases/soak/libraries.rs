//! Requests for cuBLAS, cuFFT, cuRAND and NCCL, whose handles all clients share.

use std::sync::Mutex;
use std::time::Duration;

use cuda_rt::cublas::{Blas, Layout, Matrix, MatrixMut, Precision, Product};
use cuda_rt::cufft::RealFft;
use cuda_rt::curand::Generator;
use cuda_rt::nccl::{Communicator, Op, Reduce, UniqueId};
use cuda_rt::{Device, DeviceBuffer, Result, Stream};
use cuda_sys::Library::{Cublas, Cufft, Curand, Nccl};
use fastrand::Rng;

const SIDE: usize = 16;
const POINTS: usize = SIDE * SIDE;

pub(super) struct Libraries {
    blas: Blas,
    fft: RealFft<f32>,
    generator: Mutex<Generator>,
    /// It has one rank.
    world: Communicator,
}

impl Libraries {
    /// `None` on the stand-in driver, or if one of the four is not installed.
    pub(super) fn new(device: &Device) -> Result<Option<Self>> {
        if cuda_tests::is_on_stand_in()
            || [Cublas, Cufft, Curand, Nccl].iter().any(|it| it.load().is_err())
        {
            println!("the libraries are left out");
            return Ok(None);
        }
        Ok(Some(Self {
            blas: Blas::new(device)?,
            fft: RealFft::new(device, &[SIDE; 2], 1)?,
            generator: Mutex::new(Generator::new(device, 1)?),
            world: Communicator::new(device, UniqueId::new()?, 0, 1, Duration::from_secs(60))?,
        }))
    }

    /// Passes new random numbers through each library, eagerly or in a graph.
    pub(super) fn serve(&self, rng: &mut Rng, [a, b]: [&Stream; 2]) -> Result<()> {
        let (mut noise, rows) = (a.alloc::<f32>(POINTS)?, 1 << rng.u8(..5));
        self.generator.lock().expect("no panic").uniform(b, &mut noise)?;
        let sums = |a: &Stream| self.column_sums([a, b], &noise, rows);
        let sums = match rng.bool() {
            true => a.capture(sums).and_then(|(graph, sums)| b.replay(&graph).map(|()| sums)),
            false => sums(a),
        }?;
        let (sums, noise) = (a.download(&sums)?, b.download(&noise)?);
        assert!(noise.iter().all(|&it| it > 0.0 && it <= 1.0) && noise[0..4] != noise[4..8]);
        for (at, sum) in sums.iter().enumerate() {
            let expected: f32 = noise.iter().skip(at % SIDE).step_by(SIDE).sum();
            assert!(
                (sum - expected).abs() < 1e-3,
                "element {at} is {sum}, and should be {expected}"
            );
        }
        Ok(())
    }

    /// So many rows that each hold the sums of the columns of `input`, by a long way round.
    fn column_sums(
        &self,
        [a, b]: [&Stream; 2],
        input: &DeviceBuffer<f32>,
        rows: usize,
    ) -> Result<DeviceBuffer<f32>> {
        let (mut spectrum, mut signal) = (a.alloc(self.fft.spectrum_len())?, b.alloc(POINTS)?);
        self.fft.forward(a, &mut spectrum, input)?;
        self.fft.inverse(b, &mut signal, &mut spectrum)?;
        self.blas.scale(a, &mut signal, 1.0 / POINTS as f32)?;
        let (mut ones, wide) = (a.alloc(rows * SIDE)?, Layout::row_major(rows, SIDE));
        a.fill(&mut ones, 1.0_f32)?;
        let (mut part, mut sums) = (b.alloc(ones.len())?, a.alloc(ones.len())?);
        let square = Matrix::new(&signal, Layout::row_major(SIDE, SIDE))?;
        let (out, ones) = (MatrixMut::new(&mut part, wide)?, Matrix::new(&ones, wide)?);
        self.blas.matmul(b, out, ones, square, Product::new(Precision::F32))?;
        self.world.run(a, [Op::all_reduce(&mut sums, &part, Reduce::Sum)])?;
        Ok(sums)
    }
}
