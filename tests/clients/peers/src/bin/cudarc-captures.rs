//! We own the stream and the buffers, and cudarc works on them, captures the stream and replays.
//!
//! The same chain of matrix products is captured twice: with cudarc's temporaries and cuBLAS handle, and
//! with ours. Our graph may take at most 1.5 times the memory of cudarc's.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use cuda_rt::cublas::Blas;
use cuda_rt::sys::driver::{
    CUgraphMem_attribute, cuDeviceGetGraphMemAttribute, cuDeviceGraphMemTrim,
};
use cuda_rt::{Device, DeviceBuffer, Loan, Stream};
use cudarc::cublas::CudaBlas;
use cudarc::cublas::result::{CublasError, sgemm};
use cudarc::cublas::sys::{cublasHandle_t, cublasOperation_t::CUBLAS_OP_N};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DevicePtrMut};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// The state is column-major, and takes 80 MiB.
const ROWS: usize = 64;
const COLUMNS: usize = 320 << 10;
const LEN: usize = ROWS * COLUMNS;
/// Each product moves every column up by one row.
const PRODUCTS: usize = 21;
const REPLAYS: usize = 4;

/// `to = weights * from`.
///
/// # Safety
/// `weights` has `ROWS * ROWS` floats and the others `LEN`, all ordered on the handle's stream.
unsafe fn multiply(
    handle: cublasHandle_t,
    [to, weights, from]: [u64; 3],
) -> Result<(), CublasError> {
    let [m, n] = [ROWS, COLUMNS].map(|len| len as i32);
    let plain = CUBLAS_OP_N;
    // SAFETY: the caller's promise.
    unsafe {
        sgemm(handle, plain, plain, m, n, m, &1.0, weights as _, m, from as _, m, &0.0, to as _, m)
    }
}

/// What so many products make of the first state.
fn after(products: usize) -> Vec<f32> {
    (0..LEN).map(|at| ((at + products) % ROWS + at / ROWS % 100) as f32).collect()
}

struct Model {
    stream: Stream,
    /// cudarc's handle on `stream`.
    theirs: Arc<CudaStream>,
    our_blas: Blas,
    their_blas: CudaBlas,
    weights: DeviceBuffer<f32>,
    state: DeviceBuffer<f32>,
}

impl Model {
    fn step_with_cudarc(&mut self) -> Outcome {
        let theirs = &self.theirs;
        let weights = self.stream.loan(Loan::read(&self.weights))?;
        let lent = self.stream.loan(Loan::write(&mut self.state))?;
        // SAFETY: the memory is lent on this stream, and the slice is never dropped.
        let mut state =
            ManuallyDrop::new(unsafe { theirs.upgrade_device_ptr(lent.address(), LEN) });
        let mut current: CudaSlice<f32> = theirs.clone_dtod(&*state)?;
        for _ in 0..PRODUCTS {
            // SAFETY: the product writes all of it.
            let mut next = unsafe { theirs.alloc::<f32>(LEN) }?;
            let addresses =
                [next.device_ptr_mut(theirs).0, weights.address(), current.device_ptr(theirs).0];
            // SAFETY: the buffers have those sizes, and all are used on the handle's stream.
            unsafe { multiply(*self.their_blas.handle(), addresses) }?;
            current = next;
        }
        Ok(theirs.memcpy_dtod(&current, &mut *state)?)
    }

    fn step_with_us(&mut self) -> Outcome {
        let stream = &self.stream;
        let mut current = stream.alloc(LEN)?;
        stream.copy(&mut current, &self.state)?;
        for _ in 0..PRODUCTS {
            let mut next = stream.alloc::<f32>(LEN)?;
            let loans = [Loan::write(&mut next), Loan::read(&self.weights), Loan::read(&current)];
            // SAFETY: the buffers have those sizes, and are lent on the handle's stream.
            let work = |handle: *mut _, addresses| unsafe { multiply(handle as _, addresses) };
            self.our_blas.lend(stream, loans, work)??;
            current = next;
        }
        Ok(stream.copy(&mut self.state, &current)?)
    }

    /// Runs `step` eagerly, has cudarc capture and replay it, and returns the memory that the graph took.
    fn measure(&mut self, name: &str, step: fn(&mut Self) -> Outcome) -> Outcome<usize> {
        self.stream.upload_into(&mut self.state, &after(0))?;
        step(self)?;
        assert!(self.stream.download(&self.state)? == after(PRODUCTS), "{name}: wrong eagerly");
        let pool_before = self.pool_bytes()?;

        self.theirs.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        step(self)?;
        // With no flag, a temporary that the graph does not free would fail the second replay.
        let graph = self.theirs.end_capture(CUgraphInstantiate_flags(0))?.ok_or("no graph")?;
        for replay in 1..=REPLAYS {
            let loans = [Loan::write(&mut self.state), Loan::read(&self.weights)];
            let launched = self.stream.lend(loans, |_, _| graph.launch())?;
            launched.map_err(|error| format!("{name}: replay {replay}: {error:?}"))?;
        }
        let expected = after((1 + REPLAYS) * PRODUCTS);
        assert!(self.stream.download(&self.state)? == expected, "{name}: wrong after the replays");
        let taken = graph_bytes()? + self.pool_bytes()?.saturating_sub(pool_before);
        println!("cudarc's graph of {name} replays rightly, in {} MiB", taken >> 20);

        drop(graph);
        self.stream.device().synchronize()?;
        // SAFETY: the call takes no pointer.
        unsafe { cuDeviceGraphMemTrim(0) }.result()?;
        Ok(taken)
    }

    /// The bytes that our pool cannot give back.
    fn pool_bytes(&self) -> Outcome<usize> {
        let pool = self.stream.device().pool();
        pool.trim()?;
        Ok(pool.usage()?.reserved)
    }
}

/// The bytes that the driver has for graphs' memory nodes.
fn graph_bytes() -> Outcome<usize> {
    let attribute = CUgraphMem_attribute::CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT;
    let mut bytes = 0u64;
    // SAFETY: this attribute has 64 bits.
    unsafe { cuDeviceGetGraphMemAttribute(0, attribute, (&raw mut bytes).cast()) }.result()?;
    Ok(bytes as usize)
}

fn main() -> Outcome {
    let device = Device::new(0)?;
    let stream = Stream::new(&device)?;
    let context = CudaContext::new(0)?;
    // SAFETY: cudarc works on one stream, which needs no events and outlives cudarc's work on it.
    let theirs = unsafe {
        context.disable_event_tracking();
        context.wrap_borrowed_stream(stream.as_raw().cast())
    };
    let is_one = |at: usize| at / ROWS == (at + 1) % ROWS;
    let weights = Vec::from_iter((0..ROWS * ROWS).map(|at| f32::from(is_one(at))));
    let mut model = Model {
        stream: stream.clone(),
        our_blas: Blas::new(&device)?,
        their_blas: CudaBlas::new(theirs.clone())?,
        theirs,
        weights: stream.upload(&weights)?,
        state: stream.alloc(LEN)?,
    };

    let with_cudarc = model.measure("its own work", Model::step_with_cudarc)?;
    let with_us = model.measure("our work", Model::step_with_us)?;
    let two_temporaries = 2 * LEN * size_of::<f32>();
    assert!(with_cudarc.min(with_us) >= two_temporaries, "the measure misses the graphs' memory");
    assert!(2 * with_us <= 3 * with_cudarc, "our work takes more than 1.5 times cudarc's memory");
    Ok(context.check_err()?)
}
