//! Captures that go wrong, and what a graph keeps alive. The stand-in objects to any call that
//! would break a capture.

use std::panic::{AssertUnwindSafe, catch_unwind};

use cuda_rt::vmm::GrowableBuffer;
use cuda_rt::{
    Device, DeviceAttribute, ErrorKind, GraphPool, GraphUpdate, LaunchConfig, Loan, ManagedBuffer,
    PinnedBuffer, Stream,
};
use cuda_sys::driver::CUresult;
use cuda_tests::sequence::Kernels;
use cuda_tests::{Case, Outcome, cases};

use super::both::parallel::{a_programmatic_launch_keeps_its_place, in_parallel};
use super::both::set_launch::{KINDS, Kind, LAUNCHES, eager_result, set_all, stirring};
use crate::driver::{self, Live, Pace};
use crate::rig::{every_handle, failure, rig};

pub fn cases() -> Vec<Case> {
    cases![
        a_graph_outlives_its_buffers_module_and_stream,
        a_graph_holds_only_the_nodes_asked_for,
        a_capture_that_fails_in_a_loan_leaks_nothing,
        a_result_keeps_its_name_when_it_leaves_a_pool,
        blocking_calls_are_refused_and_the_capture_survives,
        drops_on_any_thread_leave_a_capture_intact,
        drops_on_any_thread_leave_a_capture_intact
            .variant("no_pools")
            .first(driver::only_plain_memory),
        another_thread_reads_a_buffer_whose_stream_is_being_captured,
        a_capture_that_ends_by_error_or_panic_leaves_its_streams_working,
        queued_replays_keep_the_buffers_that_an_update_lets_go.counts_memory(),
        changing_every_launch_applies_the_source_once,
        a_graph_whose_changes_the_driver_refuses_does_not_run,
        a_driver_that_never_updates_in_place_gets_each_change_at_once,
        a_change_that_fails_is_not_brought_in_later,
        a_programmatic_launch_keeps_its_place,
        parallel_launches_that_hide_a_buffer_race,
        a_parallel_capture_fails_if_its_edges_cannot_be_set,
        a_launch_that_fails_after_its_node_is_made_does_not_run_twice,
        capturing_and_dropping_keeps_nothing.counts_memory(),
        graphs_leave_addresses_where_those_are_scarce,
        a_buffer_grows_into_memory_that_the_system_gives_up,
    ]
}

fn a_graph_outlives_its_buffers_module_and_stream() -> Outcome {
    driver::pace(Pace::OnDemand);
    let (graph, output) = {
        let (_device, [a, b, _], kernels) = rig()?;
        let input = a.upload(&[1, 2])?;
        a.capture(|a| {
            let (constants, mut output) = (b.upload(&[10, 20])?, a.alloc(2)?);
            kernels
                .mix(a, output.view_mut(), [input.view(), constants.view()], 100)
                .map(|()| output)
        })?
    };
    graph.device().synchronize()?;
    let stream = Stream::new(graph.device())?;
    stream.replay(&graph)?;
    drop(graph);
    assert_eq!(stream.download(&output)?, [113, 126]);
    drop((stream, output));
    assert_eq!(driver::live(), Live::default());
    Ok(())
}

fn a_graph_holds_only_the_nodes_asked_for() -> Outcome {
    let (_device, [a, b, c], kernels) = rig()?;
    let input = c.zeros::<u32>(2)?;
    let (graph, ()) = a.capture(|a| {
        let mut temporary = a.zeros::<u32>(2)?;
        b.copy(&mut temporary, &input)?;
        b.hand_over(&temporary)?;
        kernels.stir(a, temporary.view_mut(), 1)
    })?;
    let counts = graph.node_counts()?;
    assert_eq!([counts.total, counts.fills, counts.copies, counts.kernels], [3, 1, 1, 1]);
    Ok(())
}

fn blocking_calls_are_refused_and_the_capture_survives() -> Outcome {
    let (device, [a, b, _], _) = rig()?;
    let mut buffer = a.zeros::<u32>(1)?;
    let (graph, ()) = a.capture(|a| {
        a.fill(&mut buffer, 4)?;
        let here = [
            a.synchronize(),
            b.synchronize(),
            a.is_idle().map(drop),
            a.download(&buffer).map(drop),
            a.download_async(PinnedBuffer::zeros(&device, 1)?, &buffer)
                .map(drop)
                .map_err(Into::into),
            a.record()?.wait(),
            a.gate().map(drop),
            a.callback(|| {}),
            b.capture(|_| Ok(())).map(drop),
            device.synchronize(),
        ];
        let elsewhere = || {
            [
                a.synchronize(),
                a.zeros::<u8>(1).map(drop),
                a.record().map(drop),
                device.synchronize(),
            ]
        };
        let elsewhere = std::thread::scope(|scope| scope.spawn(elsewhere).join().unwrap());
        here.into_iter()
            .chain(elsewhere)
            .for_each(|result| _ = failure(ErrorKind::Capture, result));
        device.pool().trim()
    })?;
    a.replay(&graph)?;
    assert_eq!(a.download(&buffer)?, [4]);
    Ok(())
}

fn drops_on_any_thread_leave_a_capture_intact() -> Outcome {
    driver::pace(Pace::OnDemand);
    let stream = Stream::new(&Device::new(0)?)?;
    let (here, elsewhere) = (every_handle(&stream)?, every_handle(&stream)?);
    let (graph, buffer) = stream.capture(|stream| {
        let buffer = stream.upload(&[4])?;
        drop(here);
        std::thread::spawn(move || drop(elsewhere)).join().unwrap();
        Ok(buffer)
    })?;
    assert_eq!(graph.node_counts()?.total, 1);
    stream.replay(&graph)?;
    assert_eq!(stream.download(&buffer)?, [4]);
    drop((graph, buffer, stream));
    assert_eq!(driver::live(), Live::default());
    Ok(())
}

fn another_thread_reads_a_buffer_whose_stream_is_being_captured() -> Outcome {
    let (_device, [a, b, _], _) = rig()?;
    driver::pace(Pace::OnDemand);
    let buffer = a.upload(&[8])?;
    let (graph, read) = a.capture(|_| {
        std::thread::scope(|scope| scope.spawn(|| b.download(&buffer)).join().unwrap())
    })?;
    assert_eq!((read, graph.node_counts()?.total), (vec![8], 0));
    Ok(())
}

fn a_capture_that_ends_by_error_or_panic_leaves_its_streams_working() -> Outcome {
    let (device, [a, b, c], kernels) = rig()?;
    let mut buffer = a.upload(&[1_u32])?;
    let mut start = |a: &Stream| {
        let temporary = a.zeros(1)?;
        b.copy(&mut buffer, &temporary)
    };
    failure(
        ErrorKind::InvalidInput,
        a.capture(|a| start(a).and_then(|()| a.alloc::<u32>(usize::MAX))),
    );
    let panic = AssertUnwindSafe(|| a.capture::<()>(|a| start(a).map(|()| panic!("planted"))));
    assert!(catch_unwind(panic).is_err());

    kernels.stir(&b, buffer.view_mut(), 2)?;
    assert_eq!(a.download(&buffer)?, [7]);
    drop((device, a, b, c, kernels, buffer));
    assert_eq!(driver::live(), Live::default());
    Ok(())
}

fn queued_replays_keep_the_buffers_that_an_update_lets_go() -> Outcome {
    let (_device, [a, b, _], kernels) = rig()?;
    driver::pace(Pace::OnDemand);
    let (mut first, mut second, mut third) =
        (a.upload(&[1])?, a.upload(&[2])?, a.upload(&[3_u32])?);
    let (mut graph, ()) = a.capture(|a| kernels.stir(a, first.view_mut(), 0))?;
    drop(first);
    b.replay(&graph)?;
    assert_eq!(
        graph.update(&a, |a| kernels.stir(a, second.view_mut(), 0))?.0,
        GraphUpdate::InPlace
    );
    b.replay(&graph)?;
    // SAFETY: `stir` stays below the length, which is 1.
    unsafe { graph.set_launch(0, LaunchConfig::new(1, 1), (&mut third, 1_u32, 1_u32)) }?;
    b.replay(&graph)?;
    assert_eq!([a.download(&second)?, a.download(&third)?], [[10], [16]]);
    a.synchronize()?;
    assert_eq!(driver::live().allocations, 2);
    Ok(())
}

const UPDATE: &str = "cuGraphExecUpdate_v2";
const REFUSAL: CUresult = CUresult::CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE;

fn changing_every_launch_applies_the_source_once() -> Outcome {
    let (_device, [a, _, _], kernels) = rig()?;
    for kind in KINDS {
        let mut data = a.zeros(1)?;
        let mut graph = stirring(kind, &a, &kernels, &mut data)?;
        let updates_before = driver::calls(UPDATE);
        let instantiations = driver::calls("cuGraphInstantiate");
        let updates = || driver::calls(UPDATE) - updates_before;

        // Only the very first change is applied at once.
        set_all(&mut graph, &mut data, 1)?;
        assert_eq!(updates(), 1);
        a.replay(&graph)?;
        a.replay(&graph)?;
        assert_eq!(updates(), 2);

        set_all(&mut graph, &mut data, 2)?;
        a.upload_graph(&graph)?;
        assert_eq!(updates(), 3);
        set_all(&mut graph, &mut data, 3)?;
        assert!(!graph.as_raw().is_null());
        assert_eq!(updates(), 4);
        a.replay(&graph)?;
        assert_eq!(updates(), 4);
        assert_eq!(driver::calls("cuGraphInstantiate"), instantiations);
        assert_eq!(a.download(&data)?, eager_result(&a, &kernels, &[1, 1, 3])?);
    }
    Ok(())
}

fn a_graph_whose_changes_the_driver_refuses_does_not_run() -> Outcome {
    let (_device, [a, _, _], kernels) = rig()?;
    let mut graph = stirring(Kind::Updated, &a, &kernels, &mut a.zeros(1)?)?;
    let mut data = a.zeros(1)?;
    set_all(&mut graph, &mut data, 1)?;
    driver::fail_repeatedly(UPDATE, 1, 3, REFUSAL);
    failure(ErrorKind::InvalidInput, a.replay(&graph));
    failure(ErrorKind::InvalidInput, a.upload_graph(&graph));
    assert!(graph.as_raw().is_null());
    assert_eq!(driver::calls("cuGraphLaunch"), 0);
    a.replay(&graph)?;
    assert_eq!(a.download(&data)?, eager_result(&a, &kernels, &[1])?);
    Ok(())
}

fn a_driver_that_never_updates_in_place_gets_each_change_at_once() -> Outcome {
    let (_device, [a, _, _], kernels) = rig()?;
    let mut data = a.zeros(1)?;
    let mut graph = stirring(Kind::Conditional, &a, &kernels, &mut data)?;
    driver::fail_repeatedly(UPDATE, 1, 2 * LAUNCHES as u64, REFUSAL);
    set_all(&mut graph, &mut data, 1)?;
    // A replay behind a gate could not make the graph anew.
    let gate = a.gate()?;
    a.replay(&graph)?;
    gate.open();
    assert_eq!(a.download(&data)?, eager_result(&a, &kernels, &[1])?);
    Ok(())
}

fn a_change_that_fails_is_not_brought_in_later() -> Outcome {
    let (_device, [a, _, _], kernels) = rig()?;
    let config = LaunchConfig::new(1, 1);
    let (mut data, mut other) = (a.zeros(1)?, a.zeros::<u32>(1)?);
    for kind in KINDS {
        a.fill(&mut data, 0)?;
        let mut graph = stirring(kind, &a, &kernels, &mut data)?;
        // The graph has to be made anew, which is refused behind a gate.
        driver::fail(UPDATE, 1, REFUSAL);
        let gate = a.gate()?;
        // SAFETY: `stir` stays below the length, which is 1, and the graph has one branch.
        let refused = unsafe { graph.set_launch(0, config, (&mut other, 5_u32, 1_u32)) };
        failure(ErrorKind::WouldDeadlock, refused);
        gate.open();
        // SAFETY: as above.
        unsafe { graph.set_launch(1, config, (&mut data, 0_u32, 1_u32)) }?;
        a.replay(&graph)?;
        assert_eq!(a.download(&other)?, [0], "{kind:?}");
        assert_eq!(a.download(&data)?, eager_result(&a, &kernels, &[0])?, "{kind:?}");
    }

    // A replay in another graph's capture copies the source.
    let (mut graph, ()) = a.capture(|a| kernels.stir(a, data.view_mut(), 0))?;
    driver::fail("cuGraphExecKernelNodeSetParams_v2", 1, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    // SAFETY: as above.
    let refused = unsafe { graph.set_launch(0, config, (&mut other, 5_u32, 1_u32)) };
    failure(ErrorKind::OutOfMemory, refused);
    let (outer, ()) = a.capture(|a| a.replay(&graph))?;
    a.replay(&outer)?;
    assert_eq!(a.download(&other)?, [0]);
    Ok(())
}

fn capturing_and_dropping_keeps_nothing() -> Outcome {
    let stream = Stream::new(&Device::new(0)?)?;
    let kernels = Kernels::built_in(stream.device())?;
    let cycles = |count| {
        for _ in 0..count {
            let (graph, ()) = stream
                .capture(|stream| kernels.stir(stream, stream.upload(&[1])?.view_mut(), 1))?;
            stream.replay(&graph)?;
        }
        stream.device().synchronize()?;
        stream.device().synchronize().map(|()| driver::live())
    };
    let (warm, after) = (cycles(50)?, cycles(500)?);
    assert_eq!([after.allocations, after.graphs, after.executables], [0, 0, 0]);
    assert_eq!(after.streams, warm.streams);
    assert!(
        after.events <= warm.events + 100 && after.pinned <= warm.pinned + 64,
        "{warm:?}, then {after:?}"
    );
    Ok(())
}

/// The stand-in's integrated device has 12 GiB of addresses for 1 GiB of memory.
fn graphs_leave_addresses_where_those_are_scarce() -> Outcome {
    driver::attribute(DeviceAttribute::CU_DEVICE_ATTRIBUTE_INTEGRATED, 1);
    let (device, [a, _, _], _) = rig()?;
    let mut graphs = Vec::new();
    for value in 0..12u8 {
        graphs.push(a.capture(|a| {
            let mut result = a.alloc::<u8>(2 << 20)?;
            a.fill(&mut result, value).map(|()| result)
        })?);
    }
    GrowableBuffer::<u8>::with_capacity(&device, 1 << 30)?;
    for (value, (graph, result)) in (0..).zip(&graphs) {
        a.replay(graph)?;
        assert_eq!(a.download(result.slice(..1)?)?, [value]);
    }
    Ok(())
}

/// The stand-in's integrated device reports an eighth of what can be had as free.
fn a_buffer_grows_into_memory_that_the_system_gives_up() -> Outcome {
    const LEN: usize = 260 << 20;
    driver::attribute(DeviceAttribute::CU_DEVICE_ATTRIBUTE_INTEGRATED, 1);
    let device = Device::new(0)?;
    assert!(device.memory()?.free < 130 << 20);
    let mut buffer = GrowableBuffer::<u8>::with_capacity(&device, 2 << 30)?;
    failure(ErrorKind::OutOfMemory, buffer.resize(2 << 30));
    assert_eq!(driver::calls("cuMemCreate"), 0);
    assert_eq!(ManagedBuffer::<u8>::zeros(&device, 130 << 20)?.len(), 130 << 20);
    buffer.resize(LEN)?;
    assert_eq!(buffer.mapped_bytes(), LEN);
    Ok(())
}

/// This shows that the stand-in judges a parallel capture by its edges.
fn parallel_launches_that_hide_a_buffer_race() -> Outcome {
    let (_device, [stream, ..], kernels) = rig()?;
    let mut data = stream.zeros::<u32>(1)?;
    let stir = kernels.module.kernel("stir")?;
    let capture = stream.begin_capture()?;
    in_parallel(&stream)?;
    kernels.stir(&stream, data.view_mut(), 1)?;
    // SAFETY: the graph never runs.
    unsafe { stream.launch(&stir, LaunchConfig::new(1, 1), (data.as_raw(), 1_u32, 1_u32)) }?;
    driver::expect_objections();
    drop(capture.finish());
    let objection = driver::objection().expect("the stand-in should object");
    assert!(objection.starts_with("race"), "{objection}");
    Ok(())
}

fn a_parallel_capture_fails_if_its_edges_cannot_be_set() -> Outcome {
    let (_device, [stream, ..], kernels) = rig()?;
    let mut data = stream.zeros::<u32>(1)?;
    // The first call comes before the launch, and the second after it.
    for nth in [1, 2] {
        let capture = stream.begin_capture()?;
        in_parallel(&stream)?;
        driver::fail("cuStreamUpdateCaptureDependencies", nth, CUresult::CUDA_ERROR_INVALID_VALUE);
        let _ = kernels.stir(&stream, data.view_mut(), 1);
        assert!(driver::stop_failing().is_some());
        assert_eq!(capture.finish().unwrap_err().kind(), ErrorKind::Capture);
    }
    assert_eq!(stream.download(&data)?, [0]);
    Ok(())
}

fn a_capture_that_fails_in_a_loan_leaks_nothing() -> Outcome {
    let (device, streams, kernels) = rig()?;
    let mut data = streams[0].upload(&[1_u32, 2])?;
    let captured = streams[0].capture(|stream| {
        stream.lend([Loan::write(data.slice_mut(1..)?)], |_, _| {
            // The loan ends with an event, since it is for a part of the buffer.
            driver::fail("cuEventRecord", 1, CUresult::CUDA_ERROR_INVALID_VALUE);
        })
    });
    assert!(driver::stop_failing().is_some());
    let error = captured.err();
    assert_eq!(streams[1].download(&data)?, [1, 2]);
    drop((data, device, streams, kernels));
    assert_eq!(driver::live(), Live::default());
    assert_eq!(error.map(|error| error.kind()), Some(ErrorKind::Capture));
    Ok(())
}

fn a_result_keeps_its_name_when_it_leaves_a_pool() -> Outcome {
    let (device, [a, _, _], _) = rig()?;
    let (_graph, result) = GraphPool::new(&device).capture(&a, |a| {
        let result = a.zeros::<u32>(4)?;
        result.set_name("logits");
        Ok(result)
    })?;
    assert_eq!(result.name().as_deref(), Some("logits"));
    Ok(())
}

fn a_launch_that_fails_after_its_node_is_made_does_not_run_twice() -> Outcome {
    let (_device, [a, _, _], kernels) = rig()?;
    let mut data = a.upload(&[1])?;
    let (mut graph, ()) = a.capture(|a| kernels.stir(a, data.view_mut(), 1))?;
    let updated = graph.update(&a, |a| {
        driver::fail("cuStreamGetCaptureInfo_v3", 1, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        kernels.stir(a, data.view_mut(), 2)
    });
    failure(ErrorKind::Capture, updated);
    a.replay(&graph)?;
    assert_eq!(a.download(&data)?, [6]);
    Ok(())
}
