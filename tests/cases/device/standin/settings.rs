//! What opening a device sets up, counted in the driver.

use cuda_rt::{Device, Stream};
use cuda_tests::{Case, Outcome, cases};

use crate::driver;

pub fn cases() -> Vec<Case> {
    cases![no_spare_stream_is_made_before_the_first_gate]
}

fn no_spare_stream_is_made_before_the_first_gate() -> Outcome {
    let device = Device::new(0)?;
    assert_eq!(driver::calls("cuStreamCreate"), 1, "only the internal stream should be made");
    let stream = Stream::new(&device)?;
    stream.replay(&stream.capture(|stream| stream.zeros::<u8>(1).map(drop))?.0)?;
    assert_eq!(stream.download(&stream.upload(&[7])?)?, [7]);
    assert_eq!(driver::calls("cuStreamCreate"), 2);
    stream.gate()?.open();
    assert!(driver::live().streams >= 2 + 16);
    Ok(())
}
