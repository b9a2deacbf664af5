//! Linked and typed kernels, run on the device.

use std::thread;

use cuda_rt::args::{ByValue, OrNull, Reaching};
use cuda_rt::nvrtc::{Linker, Program};
use cuda_rt::{
    Device, DeviceBuffer, ErrorKind, HostSignal, LaunchConfig, Loan, Module, Result, Signal, Stream,
};
use cuda_tests::{Case, Outcome, cases};

const CALLER: &str = r#"
    __device__ int step(int);
    extern "C" __global__ void apply(int *x) { *x = step(*x); }"#;
pub const CALLEE: &str = "__device__ int step(int x) { return x + 7; }";

pub fn cases() -> Vec<Case> {
    cases![
        linked_code_runs_from_threads_behind_gates_and_in_graphs,
        a_kernel_launches_a_kernel.unsanitized(),
        a_template_gets_options_tables_structs_and_signals,
    ]
}

/// Launches `apply(int *x)`, which adds 7, from several threads: behind a gate, and then in a graph.
pub fn assert_adds_seven(module: &Module) -> Outcome {
    let apply = module.typed_kernel::<fn(*mut i32)>("apply")?;
    assert!(apply.unchecked().is_empty(), "{apply:?}");
    let launch = |stream: &Stream, x: &mut DeviceBuffer<i32>| {
        // SAFETY: it uses one element.
        unsafe { apply.launch(stream, LaunchConfig::new(1, 1), (x,)) }
    };
    let first = Stream::new(module.device())?;
    launch(&first, &mut first.zeros(1)?)?;
    first.synchronize()?;
    let serve = |start: i32| {
        let stream = Stream::new(module.device())?;
        let (mut x, gate) = (stream.upload(&[start])?, stream.gate()?);
        launch(&stream, &mut x)?;
        gate.open();
        stream.replay(&stream.capture(|stream| launch(stream, &mut x))?.0)?;
        stream.download(&x)
    };
    let results = thread::scope(|scope| {
        let threads = [0, 100, 200].map(|start| scope.spawn(move || serve(start)));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Result<Vec<_>>>()
    })?;
    assert_eq!(results.concat(), [14, 114, 214]);
    Ok(())
}

fn linked_code_runs_from_threads_behind_gates_and_in_graphs() -> Outcome {
    let device = Device::new(0)?;
    let (caller, callee) = (Program::new(CALLER), Program::new(CALLEE).option("-rdc=true"));
    let start = Linker::new().program(caller.clone());
    for linker in [
        start.clone().image(callee.compile(&device)?),
        start.image(callee.compile("compute_75")?),
        Linker::new().program(caller.option("-dlto")).program(callee.option("-dlto")),
    ] {
        assert_adds_seven(&Module::load(&device, linker.link(&device)?)?)?;
    }
    Ok(())
}

fn a_kernel_launches_a_kernel() -> Outcome {
    let source = r#"
        __global__ void child(int *x) { *x += 7; }
        extern "C" __global__ void apply(int *x) { child<<<1, 1>>>(x); }"#;
    let device = Device::new(0)?;
    let linked = Linker::new().program(Program::new(source)).link(&device)?;
    assert_adds_seven(&Module::load(&device, linked)?)
}

fn a_template_gets_options_tables_structs_and_signals() -> Outcome {
    let source = r#"
        template <class T>
        __global__ void gather(T *out, const T *const *pages, const T *bias, float2 line, volatile unsigned *done) {
            for (int at = 0; at < 2; at++) out[at] = *pages[at] * line.x + line.y + (bias ? *bias : 0);
            *done += 1;
        }"#;
    let device = Device::new(0)?;
    let compiled = Program::new(source).name_expression("gather<float>").compile(&device)?;
    let (module, name) =
        (Module::load(&device, &compiled)?, compiled.lowered_name("gather<float>")?);
    type Gather<T> = fn(*mut T, *const u64, *const T, ByValue<[f32; 2]>, Signal<u32>);
    assert_eq!(
        module.typed_kernel::<Gather<i32>>(name).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    let gather = module.typed_kernel::<Gather<f32>>(name)?;
    assert!(gather.unchecked().is_empty(), "{gather:?}");

    let (stream, done) = (Stream::new(&device)?, HostSignal::new(&device, 0u32)?);
    let pages = [stream.upload(&[1f32])?, stream.upload(&[2f32])?];
    let table = stream.upload(&pages.each_ref().map(DeviceBuffer::as_raw))?;
    let (loans, mut out) = (pages.each_ref().map(Loan::read), stream.zeros::<f32>(2)?);
    let (one, line) = (LaunchConfig::new(1, 1), [10f32, 5.0]);
    for (bias, expected) in [(None, [15.0, 25.0]), (Some(&pages[1]), [17.0, 27.0])] {
        // SAFETY: the table has two pages, which are declared, and `out` two elements.
        unsafe {
            gather.launch(&stream, one, Reaching((&mut out, &table, bias, line, &done), &loans))
        }?;
        assert_eq!(stream.download(&out)?, expected);
        stream.fill(&mut out, 0.0)?;
        let args = (&mut out, &table, OrNull(bias), line, &done);
        // SAFETY: as above.
        unsafe { stream.launch(gather.untyped(), one, Reaching(args, &loans)) }?;
        assert_eq!(stream.download(&out)?, expected);
    }
    assert_eq!(done.load(), 4);
    Ok(())
}
