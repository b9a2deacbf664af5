//! Safe CUDA: devices, streams, memory, kernels, signals and graphs.
//!
//! It needs only the display driver, which it finds at run time, and builds with no toolkit.
//! [`nvrtc`] needs libnvrtc too. A call is `unsafe` only where it trusts your device code, or a foreign
//! handle or binary, and to reset a device.
//!
//! ```no_run
#![doc = include_str!("../examples/quickstart.rs")]
//! ```
//!
//! | To | See |
//! |---|---|
//! | open a GPU | [`Device`] |
//! | queue work, and wait for it | [`Stream`], [`Event`], [`Span`] |
//! | hold data | [`DeviceBuffer`], [`View`], [`SharedBuffer`], [`PinnedBuffer`], [`ManagedBuffer`] |
//! | use host memory directly, copy many pieces, grow a buffer, or share one between processes | `host`, `scatter`, `vmm`, `ipc` (features of those names) |
//! | run kernels | [`nvrtc`], [`Module`], [`TypedKernel`], [`Stream::launch`], [`args`] |
//! | compute a formula for each element | `map` (feature `map`) |
//! | sum, scan or sort with no kernel of your own | `algorithms` (feature `algorithms`) |
//! | synchronise through memory | [`Signal`], [`MemOp`], [`Gate`] |
//! | replay work cheaply | [`Graph`], [`Capture`], [`GraphPool`] |
//! | sample images, or make bulk copies | `texture`, `tensor_map` (features `texture`, `tensor-map`) |
//! | share memory and semaphores with Vulkan or Direct3D | `external` (feature `external`) |
//! | keep multiprocessors free for urgent work | `partition` (feature `partition`) |
//! | work beside other libraries | [`Stream::lend`], [`Stream::loan`], and each type's `from_raw` |
//! | call NVIDIA's libraries | `cublas`, `cudnn`, `cufft`, `curand`, `cusolver`, `cusparse`, `nccl` (features of those names) |
//! | call the runtime under its C names | [`runtime`] |
//! | see what ran, what waited, and who holds the memory | [`Trace`], [`Device::memory_holders`] |
//! | see what a machine has, and lacks | [`Report`] |
#![warn(missing_docs, clippy::missing_errors_doc)]
// The core has items that only a feature uses. A build with all features finds those that none does.
#![cfg_attr(
    not(all(
        feature = "algorithms",
        feature = "cublas",
        feature = "cudnn",
        feature = "cufft",
        feature = "curand",
        feature = "cusolver",
        feature = "cusparse",
        feature = "dlpack",
        feature = "external",
        feature = "host",
        feature = "ipc",
        feature = "nccl",
        feature = "partition",
        feature = "scatter",
        feature = "tensor-map",
        feature = "texture",
        feature = "vmm",
        feature = "link",
        target_os = "linux"
    )),
    allow(dead_code, unused_imports)
)]
#![cfg_attr(docsrs, feature(doc_cfg))]

// The layers, from the lowest up. Each imports only from those before it, and a test holds that.
// docs/architecture.md says how they fit together.
mod base;

mod driver;

mod trace;

mod track;

mod device;

mod stream;

mod memory;

mod copy;

mod signal;

mod image;

pub mod nvrtc;

mod kernel;

mod graph;

mod interop;

pub mod runtime;

mod report;

mod features;

/// The crate whose `Pod` and `NoUninit` are the bounds on elements and kernel arguments.
pub use bytemuck;
/// The raw bindings, in the version that this crate's `as_raw` and `from_raw` calls use.
pub use cuda_sys as sys;
/// The crate whose `f16` and `bf16` the libraries take.
#[cfg(feature = "half")]
pub use half;

pub use base::error::{Error, ErrorCode, ErrorKind, ErrorWith, Result};
pub use base::limits::{CacheConfig, Limit};
pub use base::status::ExecutionStatus;
pub use base::wait::Completion;
pub use copy::{DataFile, Rows, Staging, Transfer};
pub use device::{Device, DeviceAttribute, MemoryHolder, MemoryInfo, PeerAttribute};
pub use features::*;
pub use graph::{Capture, Graph, GraphPool, GraphUpdate, NodeCounts};
pub use interop::{Lender, LoanGuard, Loans};
pub use kernel::{
    Arg, Args, Dims, Kernel, KernelAttribute, LaunchConfig, Module, TypedKernel, args,
};
pub use memory::{
    DeviceBuffer, Footprint, Loan, ManagedBuffer, Mapping, MemoryPool, PinnedBuffer, PoolUsage,
    SharedBuffer, View, ViewMut,
};
pub use report::{Problem, Report};
#[doc(no_inline)]
pub use runtime::*;
pub use signal::{
    BarrierScope, Gate, HostSignal, MemOp, MemOpBatch, Reduction, SendGate, Signal, SignalWord,
    Span, Until,
};
pub use stream::{Event, Stream};
pub use trace::Trace;
