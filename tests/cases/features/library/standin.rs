//! When the libraries' objects are made and destroyed, and how XORWOW's fills are ordered.

use cuda_rt::ErrorKind::{Capture, InvalidInput, WouldDeadlock};
use cuda_rt::curand::{Algorithm, Generator};
use cuda_rt::cusparse::Sparse;
use cuda_rt::{Device, Stream};
use cuda_tests::{Case, Outcome, cases};

use crate::driver::{self, OnStandIn};
use crate::rig::{failure, rig};

pub fn cases() -> Vec<Case> {
    let mut cases: Vec<Case> = cases![
        handles_go_with_their_device,
        xorwow_fills_any_view_in_order,
        xorwow_waits_for_the_device_only_after_a_seed,
    ];
    cases.extend(super::both::cases().into_iter().map(|(_, case)| case));
    cases.into_iter().map(Case::with_libraries).collect()
}

fn handles_go_with_their_device() -> Outcome {
    {
        let device = Device::new(0)?;
        let elsewhere = Stream::new(&Device::new(1)?)?;
        for _ in 0..3 {
            let sparse = Sparse::new(&device)?;
            failure(InvalidInput, sparse.lend(&elsewhere, [], |_, []| ()));
        }
        assert_eq!(driver::calls("cusparseCreate"), 1);
    }
    assert_eq!(driver::live(), driver::Live::default());
    Ok(())
}

/// The stand-in fills with the seed plus the count of numbers so far.
fn xorwow_fills_any_view_in_order() -> Outcome {
    {
        let (device, [a, b, _], _) = rig()?;
        let mut generator = Generator::with_algorithm(&device, Algorithm::Xorwow, 100)?;
        let mut floats = a.zeros::<u32>(8)?;
        let mut doubles = b.zeros::<u32>(8)?;
        generator.normal::<f32>(&a, floats.slice_mut(..3)?.cast()?, 0.0, 1.0)?;
        generator.normal::<f64>(&b, doubles.slice_mut(2..6)?.cast()?, 0.0, 1.0)?;
        generator.bits(&a, floats.slice_mut(4..7)?)?;
        generator.bits(&a, floats.slice_mut(..0)?)?;
        generator.uniform::<f64>(&b, doubles.slice_mut(6..)?.cast()?)?;
        drop(generator);
        assert_eq!(a.download(&floats)?, [100, 100, 100, 0, 106, 106, 106, 0]);
        assert_eq!(a.download(&doubles)?, [0, 0, 104, 104, 104, 104, 109, 109]);
    }
    assert_eq!(driver::live(), driver::Live::default());
    Ok(())
}

fn xorwow_waits_for_the_device_only_after_a_seed() -> Outcome {
    let (device, [stream, ..], _) = rig()?;
    let mut generator = Generator::with_algorithm(&device, Algorithm::Xorwow, 100)?;
    let mut out = stream.zeros::<u32>(2)?;
    let gate = stream.gate()?;
    generator.bits(&stream, &mut out)?;
    generator.set_seed(200)?;
    failure(WouldDeadlock, generator.bits(&stream, &mut out));
    gate.open();
    assert_eq!(stream.download(&out)?, [100; 2]);

    for expected in [200, 202] {
        stream.capture(|stream| {
            failure(Capture, generator.bits(stream, &mut out));
            failure(Capture, generator.lend(stream, [], |_, []| ()));
            failure(Capture, Generator::with_algorithm(&device, Algorithm::Xorwow, 1));
            stream.fill(&mut out, 0)
        })?;
        generator.bits(&stream, &mut out)?;
        assert_eq!(stream.download(&out)?, [expected; 2]);
    }
    Ok(())
}
