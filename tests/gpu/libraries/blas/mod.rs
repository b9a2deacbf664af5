//! `cuda_rt::cublas`.

mod ordering;
mod overlap;
mod partitioned;
mod random;
mod results;

use cuda_rt::cublas::Blas;
use cuda_rt::{Result, Stream};
use cuda_tests::Case;

pub fn cases() -> Vec<Case> {
    [results::cases(), random::cases(), overlap::cases(), ordering::cases(), partitioned::cases()]
        .concat()
}

fn open() -> Result<(Blas, Stream)> {
    let stream = super::stream()?;
    Ok((Blas::new(stream.device())?, stream))
}
