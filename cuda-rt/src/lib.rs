//! Safe CUDA: devices, streams, memory, kernels, signals and graphs.
//!
//! It needs only the display driver, which it finds at run time, and builds with no toolkit.
//! [`nvrtc`] needs libnvrtc too. Only launching a kernel, adopting or importing a foreign handle and
//! resetting a device are `unsafe`.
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
//! | synchronise through memory | [`Signal`], [`MemOp`], [`Gate`] |
//! | replay work cheaply | [`Graph`], [`GraphPool`] |
//! | sample images, or make bulk copies | `texture`, `tensor_map` (features `texture`, `tensor-map`) |
//! | keep multiprocessors free for urgent work | `partition` (feature `partition`) |
//! | work beside other libraries | [`Stream::lend`], and each type's `from_raw` |
//! | call the runtime under its C names | [`runtime`] |
//! | see what a machine has, and lacks | [`Report`] |
#![warn(missing_docs, clippy::missing_errors_doc)]
#![cfg_attr(docsrs, feature(doc_cfg))]

// docs/architecture.md says how these fit together.
mod error;
mod process;
mod sync;
mod wait;

mod image;
mod limits;
mod status;
mod text;

mod capture;
mod cleanup;
mod device;
mod overlap;
mod stream;
mod submit;
mod taint;
mod track;

mod copy;
mod event;
mod graph;
mod identity;
mod interop;
mod kernel;
#[cfg(any(feature = "cublas", feature = "cufft", feature = "curand", feature = "nccl"))]
mod library;
mod memory;
mod signal;

#[cfg(feature = "cublas")]
pub mod cublas;
#[cfg(feature = "cufft")]
pub mod cufft;
#[cfg(feature = "curand")]
pub mod curand;
#[cfg(feature = "host")]
pub mod host;
#[cfg(all(feature = "ipc", target_os = "linux"))]
pub mod ipc;
#[cfg(feature = "nccl")]
pub mod nccl;
pub mod nvrtc;
#[cfg(feature = "opencl")]
pub mod opencl;
#[cfg(feature = "partition")]
pub mod partition;
pub mod runtime;
#[cfg(feature = "scatter")]
pub mod scatter;
#[cfg(feature = "tensor-map")]
pub mod tensor_map;
#[cfg(feature = "texture")]
pub mod texture;
#[cfg(feature = "vmm")]
pub mod vmm;

mod report;

/// The crate whose `Pod` and `NoUninit` are the bounds on elements and kernel arguments.
pub use bytemuck;
/// The raw bindings, in the version that this crate's `as_raw` and `from_raw` calls use.
pub use cuda_sys as sys;
/// The crate whose `f16` and `bf16` the libraries take.
#[cfg(feature = "half")]
pub use half;

pub use copy::{Rows, Staging, Transfer};
pub use device::{Device, DeviceAttribute, MemoryInfo, PeerAttribute};
pub use error::{Error, ErrorCode, ErrorKind, ErrorWith, Result};
pub use event::Event;
pub use graph::{Graph, GraphPool, GraphUpdate, NodeCounts};
#[cfg(feature = "dlpack")]
pub use interop::dlpack;
pub use interop::{Lender, Loan, Loans};
pub use kernel::{
    Arg, Args, Dims, Kernel, KernelAttribute, LaunchConfig, Module, TypedKernel, args,
};
pub use limits::{CacheConfig, Limit};
pub use memory::{
    DeviceBuffer, ManagedBuffer, Mapping, MemoryPool, PinnedBuffer, PoolUsage, SharedBuffer, View,
    ViewMut,
};
pub use report::{Problem, Report};
#[doc(no_inline)]
pub use runtime::*;
pub use signal::{
    BarrierScope, Gate, HostSignal, MemOp, MemOpBatch, Reduction, SendGate, Signal, SignalWord,
    Span, Until,
};
pub use status::ExecutionStatus;
pub use stream::Stream;
pub use wait::Completion;
