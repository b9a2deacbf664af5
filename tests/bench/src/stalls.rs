//! Calls that must not wait for unrelated work. They are rows of the group `history`.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use cuda_rt::cublas::{Blas, Layout, Matrix, MatrixMut, Precision, Product};
use cuda_rt::cufft::Fft;
use cuda_rt::curand::Generator;
use cuda_rt::half::bf16;
use cuda_rt::host::HostBuffer;
use cuda_rt::texture::{Array, Shape};
use cuda_rt::{HostSignal, ManagedBuffer, MemOp, Module, Stream, Until, nvrtc};

use crate::libraries::{Library, Ours};
use crate::measure::{Contender, compare, time};

pub fn run(ours: &Ours) {
    let device = &ours.device;
    let compiled = nvrtc::Program::new(crate::SOURCE).compile(device).unwrap();
    let load = || Module::load(device, &compiled).unwrap();
    let calls = vec![new_shape(ours), misspelt_name(ours, &load)];
    compare("beside a standing signal wait", 9, None, calls);

    let stream = ours.stream();
    let condition = stream.zeros::<u32>(1).unwrap();
    let conditional_graph = || {
        let body = |stream: &Stream| {
            ours.spin(stream, Duration::ZERO);
            Ok(())
        };
        stream.capture(|stream| stream.run_if(&condition, body)).unwrap()
    };
    let square = Shape::D2 { width: 64, height: 64 };
    let drops = vec![
        drop_of(ours, "a managed buffer", || ManagedBuffer::<u8>::zeros(device, 1).unwrap()),
        drop_of(ours, "Fft", || Fft::<f32>::new(device, &[100_003], 1).unwrap()),
        drop_of(ours, "Generator", || Generator::new(device, 1).unwrap()),
        drop_of(ours, "Array", move || Array::<f32>::new(device, square).unwrap()),
        drop_of(ours, "300 MiB pinned", || HostBuffer::<u8>::zeros(device, 300 << 20).unwrap()),
        drop_of(ours, "Module", load),
        drop_of(ours, "a conditional graph", conditional_graph),
    ];
    compare("drop beside a kernel of 400 ms", 3, None, drops);
}

/// Each round has a number of rows that is new, and lies between two that have run.
fn new_shape(ours: &Ours) -> Contender<'_> {
    const WIDTH: usize = 1024;
    let blas = Blas::new(&ours.device).unwrap();
    let stream = ours.stream();
    let waiting = ours.stream();
    let input = stream.zeros::<bf16>(WIDTH * WIDTH).unwrap();
    let mut out = stream.zeros::<bf16>(WIDTH * WIDTH).unwrap();
    let mut multiply = move |rows| {
        let layout = Layout::row_major(rows, WIDTH);
        let out = MatrixMut::new(&mut out, layout).unwrap();
        let x = Matrix::new(&input, layout).unwrap();
        let w = Matrix::new(&input, Layout::row_major(WIDTH, WIDTH).transposed()).unwrap();
        blas.matmul(&stream, out, x, w, Product::new(Precision::F32)).unwrap();
    };
    let mut rows = 100;
    multiply(rows);
    let round = move || {
        rows += 2;
        multiply(rows);
        ours.device.synchronize().unwrap();
        time_beside_signal_wait(&waiting, || multiply(rows - 1))
    };
    ("a new product shape", Box::new(round))
}

fn misspelt_name<'a>(ours: &Ours, load: &'a dyn Fn() -> Module) -> Contender<'a> {
    let waiting = ours.stream();
    let round = move || {
        let module = load();
        time_beside_signal_wait(&waiting, || assert!(module.kernel("axpi").is_err()))
    };
    ("a misspelt kernel name", Box::new(round))
}

/// If `work` blocks behind the wait, the wait is ended after 5 s.
fn time_beside_signal_wait(waiting: &Stream, work: impl FnMut()) -> f64 {
    let signal = &HostSignal::new(waiting.device(), 0_u32).unwrap();
    waiting.mem_op(MemOp::wait(signal, Until::Equal(1))).unwrap();
    let (has_returned, on_return) = mpsc::channel();
    let seconds = std::thread::scope(|scope| {
        scope.spawn(move || {
            let _ = on_return.recv_timeout(Duration::from_secs(5));
            signal.store(1);
        });
        let seconds = time(1, work);
        let _ = has_returned.send(());
        seconds
    });
    waiting.synchronize().unwrap();
    seconds
}

/// The driver waits for the whole device to free what `make` gives.
fn drop_of<'a, T>(ours: &'a Ours, name: &'static str, make: impl Fn() -> T + 'a) -> Contender<'a> {
    let busy = ours.stream();
    let round = move || {
        let unused = make();
        ours.device.synchronize().unwrap();
        ours.spin(&busy, Duration::from_millis(400));
        let start = Instant::now();
        drop(unused);
        let seconds = start.elapsed().as_secs_f64();
        ours.device.synchronize().unwrap();
        seconds
    };
    (name, Box::new(round))
}
