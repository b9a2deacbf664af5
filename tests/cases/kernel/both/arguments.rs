//! The ways to pass arguments and to lend buffers. The stand-in and GPU suites both run these.

use cuda_rt::args::{ArgFor, ArgList, Argument, AsArgument, OrNull, Reaching};
use cuda_rt::{Device, DeviceBuffer, Error, ErrorKind, LaunchConfig, Loan, Result, Stream};
use cuda_sys::driver::CUresult;

use cuda_tests::rig::busy;
use cuda_tests::sequence::{Kernels, Mix};
use cuda_tests::{Case, Outcome, cases, raw};

const LEN: usize = 64;

pub fn cases() -> Vec<Case> {
    let mut cases = cases![
        a_list_keeps_temporaries_and_is_checked_like_a_tuple,
        a_list_keeps_a_buffer_that_its_argument_owned,
        own_types_and_options_are_arguments,
        a_captures_closure_fails_with_its_own_error,
    ];
    let held = cases![
        reached_buffers_are_ordered_eagerly_and_in_a_graph,
        buffers_lent_one_by_one_are_ordered_eagerly_and_in_a_graph,
    ];
    cases.extend(held.into_iter().map(Case::unsanitized));
    cases
}

fn rig() -> Result<([Stream; 2], Kernels)> {
    let device = Device::new(0)?;
    let (streams, kernels) =
        ([Stream::new(&device)?, Stream::new(&device)?], Kernels::load(&device)?);
    kernels.dawdle(&streams[0], 1)?;
    streams[0].synchronize().map(|()| (streams, kernels))
}

fn config() -> LaunchConfig {
    LaunchConfig::for_elements(LEN)
}

fn a_list_keeps_temporaries_and_is_checked_like_a_tuple() -> Outcome {
    let ([a, b], kernels) = rig()?;
    let mix = kernels.module.kernel("mix")?;
    let halves = Vec::from_iter((0..2 * LEN).map(|at| (at / LEN + 1) as u32));
    let (inputs, mut out) = (a.upload(&halves)?, a.alloc::<u32>(LEN)?);
    let mut list = ArgList::new();
    list.push(&mut out);
    for half in 0..2 {
        list.push(inputs.slice(half * LEN..)?);
    }
    list.push(10u32);
    // SAFETY: it is refused.
    let error = unsafe { b.launch(&mix, config(), &list) }.unwrap_err();
    assert!(error.to_string().contains("takes 5 arguments"), "{error}");
    list.push(LEN as u32);
    // SAFETY: the arguments have the kernel's types, and it stays below `LEN`.
    unsafe { b.launch(&mix, config(), &list) }?;
    drop(list);
    assert_eq!(a.download(&out)?, [15; LEN]);
    Ok(())
}

struct Tensor(DeviceBuffer<u32>);

impl AsArgument for &mut Tensor {
    fn as_argument(&self) -> Argument<'_> {
        Argument::write(&self.0)
    }
}

impl AsArgument for Tensor {
    fn as_argument(&self) -> Argument<'_> {
        Argument::read(&self.0)
    }
}

fn a_list_keeps_a_buffer_that_its_argument_owned() -> Outcome {
    let ([a, _], kernels) = rig()?;
    let mut out = a.alloc::<u32>(LEN)?;
    let mut list = ArgList::new();
    list.push(&mut out);
    list.push(Tensor(a.upload(&[1; LEN])?));
    list.push(OrNull(Some(Tensor(a.upload(&[2; LEN])?))));
    list.push(0u32).push(LEN as u32);
    // These would take the tensors' memory, had that been freed.
    let _others = [a.upload(&[9u32; LEN])?, a.upload(&[9; LEN])?];
    // SAFETY: the arguments have the kernel's types, and it stays below `LEN`.
    unsafe { a.launch(&kernels.module.kernel("mix")?, config(), &list) }?;
    // The list's borrow of `out` has ended, though the list has not been dropped.
    assert_eq!(a.download(&out)?, [5; LEN]);
    Ok(())
}

impl ArgFor<*const u32> for &Tensor {
    fn as_argument_for(&self) -> Argument<'_> {
        Argument::read(&self.0)
    }
}

fn own_types_and_options_are_arguments() -> Outcome {
    let ([a, b], kernels) = rig()?;
    let (mix, len) = (kernels.module.typed_kernel::<Mix>("mix")?, LEN as u32);
    let (ones, mut tensor, mut out) = (a.upload(&[1; LEN])?, Tensor(a.alloc(LEN)?), a.alloc(LEN)?);
    kernels.dawdle(&a, 2_000_000)?;
    // SAFETY: the arguments have the kernel's types, and it stays below `LEN`.
    unsafe {
        a.launch(mix.untyped(), config(), (&mut tensor, OrNull(Some(&ones)), &ones, 0u32, len))?;
        mix.launch(&b, config(), (Some(&mut out), &tensor, Some(ones.view()), 0, len))?;
    }
    assert_eq!(a.download(&out)?, [13; LEN]);
    Ok(())
}

/// `copy(stream, to, from)` must follow a held write of `from`, and be followed by the next.
fn assert_ordered(
    [a, b]: &[Stream; 2],
    copy: impl Fn(&Stream, &mut DeviceBuffer<u32>, &DeviceBuffer<u32>) -> Result<()>,
) -> Outcome {
    let (mut from, mut to) = (a.zeros::<u32>(LEN)?, a.zeros::<u32>(LEN)?);
    let (graph, ()) = b.capture(|b| copy(b, &mut to, &from))?;
    for (value, is_replayed) in [(1, false), (2, true)] {
        let earlier_work = busy(a)?;
        a.fill(&mut from, value)?;
        if is_replayed { b.replay(&graph) } else { copy(b, &mut to, &from) }?;
        a.fill(&mut from, 9)?;
        std::thread::sleep(std::time::Duration::from_millis(50));
        drop(earlier_work);
        assert_eq!(a.download(&to)?, [value; LEN]);
    }
    Ok(())
}

fn reached_buffers_are_ordered_eagerly_and_in_a_graph() -> Outcome {
    let (streams, kernels) = rig()?;
    let (mix, zeros) = (kernels.module.kernel("mix")?, streams[0].zeros::<u32>(LEN)?);
    assert_ordered(&streams, |stream, to, from| {
        let args = (to.as_raw(), &zeros, from.as_raw(), 0u32, LEN as u32);
        let (write, read) = ([Loan::write(to)], [Loan::read(from)]);
        // SAFETY: both addresses are declared, and the kernel stays below `LEN`.
        unsafe { stream.launch(&mix, config(), Reaching(Reaching(args, &write), &read)) }
    })
}

fn buffers_lent_one_by_one_are_ordered_eagerly_and_in_a_graph() -> Outcome {
    assert_ordered(&rig()?.0, |stream, to, from| {
        let code = stream.lend_each(|lend| {
            let (to, from) = (lend.write(to)?, lend.read(from)?);
            Ok(raw!(cuMemcpyDtoDAsync_v2(to as _, from as _, LEN * 4, lend.stream())))
        })?;
        assert_eq!(code, CUresult::CUDA_SUCCESS);
        Ok(())
    })
}

#[derive(Debug, PartialEq)]
enum Own {
    Shape(usize),
    Cuda(ErrorKind),
}

impl From<Error> for Own {
    fn from(error: Error) -> Self {
        Self::Cuda(error.kind())
    }
}

fn a_captures_closure_fails_with_its_own_error() -> Outcome {
    let ([a, _], _) = rig()?;
    let mut buffer = a.zeros::<u32>(1)?;
    let mut fill = |a: &Stream, value, shape: Option<usize>| {
        a.fill(&mut buffer, value)?;
        shape.map_or(Ok(value), |shape| Err(Own::Shape(shape)))
    };
    assert_eq!(a.try_capture(|a| fill(a, 1, Some(3))).unwrap_err(), Own::Shape(3));
    let nested = a.try_capture(|a| a.try_capture(|a| fill(a, 1, None)));
    assert_eq!(nested.unwrap_err(), Own::Cuda(ErrorKind::Capture));
    let (mut graph, value) = a.try_capture(|a| fill(a, 2, None)).unwrap();
    assert_eq!(graph.try_update(&a, |a| fill(a, 3, Some(4))).unwrap_err(), Own::Shape(4));
    a.replay(&graph)?;
    assert_eq!(a.download(&buffer)?, [value]);
    Ok(())
}
