//! Stream memory operations, and the general way by which one or a batch of them is queued.

use std::fmt;
use std::sync::Arc;

use cuda_sys::driver::{
    CUstreamAtomicReductionDataType as DataType, CUstreamAtomicReductionOpType as OpType,
    CUstreamBatchMemOpParams as Params, CUstreamBatchMemOpType as Type,
    CUstreamMemoryBarrier_flags as BarrierFlags, CUstreamWaitValue_flags as WaitFlags,
};

use super::{Signal, SignalWord, Until};
use crate::base::error::{Error, ErrorKind, Result, driver};
use crate::base::source_line::SourceLine;
use crate::device::{Device, DeviceAttribute, Local, Resource, Use};
use crate::driver::settings::SETTINGS;
use crate::stream::{Operation, Stream, capture, submit};
use crate::track::{Access, StreamGuard};

/// The driver refuses a longer batch.
const MOST_PER_CALL: usize = 255;
/// A batch counts as one more operation of its stream (see `track::room`) for each so many of its own.
const PER_OPERATION: usize = 16;

/// What an operation needs: a bit for each of [`CAPABILITIES`], and the three after them.
pub(super) type Needs = u8;
const WIDE: Needs = 1;
const NOR: Needs = 2;
const FLUSH: Needs = 4;
const REDUCTION: Needs = 8;
/// The operation holds its stream.
pub(super) const WAITS: Needs = 16;
/// The operation changes a `HostSignal`, from which the host may learn that earlier work has ended.
pub(super) const TELLS_HOST: Needs = 32;
/// The operation waits for a `HostSignal`.
const WAITS_FOR_HOST: Needs = 64;

const CAPABILITIES: [(Needs, DeviceAttribute, &str); 4] = [
    (
        WIDE,
        DeviceAttribute::CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS,
        "64-bit operations (CAN_USE_64_BIT_STREAM_MEM_OPS)",
    ),
    (
        NOR,
        DeviceAttribute::CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_WAIT_VALUE_NOR,
        "NOR waits (CAN_USE_STREAM_WAIT_VALUE_NOR)",
    ),
    (
        FLUSH,
        DeviceAttribute::CU_DEVICE_ATTRIBUTE_CAN_FLUSH_REMOTE_WRITES,
        "flushing remote writes (CAN_FLUSH_REMOTE_WRITES)",
    ),
    (
        REDUCTION,
        DeviceAttribute::CU_DEVICE_ATTRIBUTE_ATOMIC_REDUCTION_SUPPORTED,
        "atomic reduction (ATOMIC_REDUCTION_SUPPORTED, from CUDA 13.1)",
    ),
];

/// The capabilities that a device lacks.
struct MissingMemOps(Needs);

impl Local for MissingMemOps {
    fn new(device: &Device) -> Result<Self> {
        let mut missing = 0;
        for (need, attribute, _) in CAPABILITIES {
            if device.capability(attribute)? == 0 {
                missing |= need;
            }
        }
        Ok(Self(missing))
    }
}

/// Who must see the writes before a [`MemOp::barrier`] ahead of those after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BarrierScope {
    /// This device.
    Device,
    /// The host and other devices too.
    System,
}

/// How [`MemOp::reduce`] combines a value with a signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Wrapping addition.
    Add,
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
}

/// One stream memory operation, for [`Stream::mem_op`] or a [`MemOpBatch`](crate::MemOpBatch).
#[derive(Clone, Copy)]
#[must_use = "give it to a stream or a batch"]
pub struct MemOp<'a> {
    pub(super) params: Params,
    pub(super) signal: Option<&'a Arc<Resource>>,
    pub(super) needs: Needs,
}

impl<'a> MemOp<'a> {
    fn new(operation: Type, needs: Needs) -> Self {
        let mut params = Params::default();
        params.operation = operation;
        Self { params, signal: None, needs }
    }

    /// An operation on `signal`, of the type for its width.
    fn on<W: SignalWord>(signal: &'a Signal<W>, [narrow, wide]: [Type; 2], needs: Needs) -> Self {
        let mut op = if W::WIDE { Self::new(wide, needs | WIDE) } else { Self::new(narrow, needs) };
        if signal.is_on_host {
            op.needs |= if needs & WAITS == 0 { TELLS_HOST } else { WAITS_FOR_HOST };
        }
        op.signal = Some(&signal.resource);
        op
    }

    /// Holds the stream until the condition holds. CUDA's scheduler cannot see this dependency, so
    /// queue the write first where you can.
    #[doc(alias = "cuStreamWaitValue32", alias = "cuStreamWaitValue64")]
    pub fn wait<W: SignalWord>(signal: &'a Signal<W>, until: Until<W>) -> Self {
        Self::wait_with(signal, until, 0, 0)
    }

    /// Like [`MemOp::wait`], and then later work sees all remote writes that came before the one
    /// that ended the wait.
    #[doc(alias = "CU_STREAM_WAIT_VALUE_FLUSH")]
    pub fn wait_and_flush<W: SignalWord>(signal: &'a Signal<W>, until: Until<W>) -> Self {
        Self::wait_with(signal, until, WaitFlags::CU_STREAM_WAIT_VALUE_FLUSH.0 as _, FLUSH)
    }

    fn wait_with<W: SignalWord>(
        signal: &'a Signal<W>,
        until: Until<W>,
        flags: u32,
        needs: Needs,
    ) -> Self {
        let (test, value) = match until {
            Until::AtLeast(value) => (WaitFlags::CU_STREAM_WAIT_VALUE_GEQ, value),
            Until::Equal(value) => (WaitFlags::CU_STREAM_WAIT_VALUE_EQ, value),
            Until::And(mask) => (WaitFlags::CU_STREAM_WAIT_VALUE_AND, mask),
            Until::Nor(mask) => (WaitFlags::CU_STREAM_WAIT_VALUE_NOR, mask),
        };
        let needs = if matches!(until, Until::Nor(_)) { needs | NOR } else { needs };
        let types = [Type::CU_STREAM_MEM_OP_WAIT_VALUE_32, Type::CU_STREAM_MEM_OP_WAIT_VALUE_64];
        let mut op = Self::on(signal, types, needs | WAITS);
        op.params.waitValue.address = signal.address;
        // Every CUDA host is little-endian, so this sets the 32-bit value too.
        // SAFETY: the union is zeroed, and any bytes are a valid `waitValue`.
        unsafe { op.params.waitValue.value64 = value.into() };
        op.params.waitValue.flags = flags | u32::try_from(i64::from(test.0)).unwrap_or(0);
        op
    }

    /// Sets the signal. Whoever sees the value also sees the stream's earlier writes.
    #[doc(alias = "cuStreamWriteValue32", alias = "cuStreamWriteValue64")]
    pub fn write<W: SignalWord>(signal: &'a Signal<W>, value: W) -> Self {
        let types = [Type::CU_STREAM_MEM_OP_WRITE_VALUE_32, Type::CU_STREAM_MEM_OP_WRITE_VALUE_64];
        let mut op = Self::on(signal, types, 0);
        op.params.writeValue.address = signal.address;
        // SAFETY: the union is zeroed, and any bytes are a valid `writeValue`.
        unsafe { op.params.writeValue.value64 = value.into() };
        op
    }

    /// Combines `value` with the signal, atomically. It needs CUDA 13.1.
    #[doc(alias = "CU_STREAM_MEM_OP_ATOMIC_REDUCTION")]
    pub fn reduce<W: SignalWord>(signal: &'a Signal<W>, reduction: Reduction, value: W) -> Self {
        let mut op = Self::on(signal, [Type::CU_STREAM_MEM_OP_ATOMIC_REDUCTION; 2], REDUCTION);
        op.params.atomicReduction.reductionOp = match reduction {
            Reduction::Add => OpType::CU_STREAM_ATOMIC_REDUCTION_OP_ADD,
            Reduction::And => OpType::CU_STREAM_ATOMIC_REDUCTION_OP_AND,
            Reduction::Or => OpType::CU_STREAM_ATOMIC_REDUCTION_OP_OR,
        };
        op.params.atomicReduction.dataType = if W::WIDE {
            DataType::CU_STREAM_ATOMIC_REDUCTION_UNSIGNED_64
        } else {
            DataType::CU_STREAM_ATOMIC_REDUCTION_UNSIGNED_32
        };
        op.params.atomicReduction.address = signal.address;
        op.params.atomicReduction.value = value.into();
        op
    }

    /// Makes the remote writes that have arrived, such as a network card's, visible to later work.
    #[doc(alias = "CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES")]
    pub fn flush_remote_writes() -> Self {
        Self::new(Type::CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES, FLUSH)
    }

    /// A memory barrier.
    #[doc(alias = "CU_STREAM_MEM_OP_BARRIER")]
    pub fn barrier(scope: BarrierScope) -> Self {
        let mut op = Self::new(Type::CU_STREAM_MEM_OP_BARRIER, 0);
        let flags = match scope {
            BarrierScope::Device => BarrierFlags::CU_STREAM_MEMORY_BARRIER_TYPE_GPU,
            BarrierScope::System => BarrierFlags::CU_STREAM_MEMORY_BARRIER_TYPE_SYS,
        };
        op.params.memoryBarrier.flags = flags.0 as _;
        op
    }

    /// Queues this with no checks.
    ///
    /// # Safety
    /// `guard` is that of a submission which uses the operation's signal.
    pub(super) unsafe fn queue(mut self, guard: &StreamGuard<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { enqueue(guard, std::slice::from_mut(&mut self.params)) }
    }
}

impl Stream {
    /// Queues one operation.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported), naming what the device lacks for it, or for a wait
    /// under `CUDA_LAUNCH_BLOCKING=1` or `CUDA_DEVICE_MAX_CONNECTIONS=1`.
    /// [`Capture`](ErrorKind::Capture) in the body of a conditional node. Also those of [queued
    /// work](crate::Error#errors-of-queued-work).
    #[track_caller]
    pub fn mem_op(&self, mut op: MemOp<'_>) -> Result<()> {
        let _line = SourceLine::enter();
        let signals = op.signal.map_or(&[][..], std::slice::from_ref);
        let params = std::slice::from_mut(&mut op.params);
        // SAFETY: the operation names no signal but its own.
        unsafe { self.queue_mem_ops("Stream::mem_op", params, signals, op.needs, None) }
    }

    /// # Safety
    /// Every word that `params` name belongs to one of `signals`.
    pub(super) unsafe fn queue_mem_ops(
        &self,
        call: &'static str,
        params: &mut [Params],
        signals: &[Arc<Resource>],
        needs: Needs,
        version: Option<u64>,
    ) -> Result<()> {
        if params.is_empty() {
            return Ok(());
        }
        if capture::in_conditional() {
            let why = "a conditional body cannot hold memory operations; queue them outside it, or pass the signal to a kernel";
            return Err(Error::capture(call, why));
        }
        let device = self.device();
        if needs & WAITS != 0 {
            SETTINGS.check_signal_wait(call)?;
        }
        let lacking = needs & device.local::<MissingMemOps>()?.0;
        if let Some((.., what)) = CAPABILITIES.iter().find(|(need, ..)| lacking & need != 0) {
            let why = format!("{} does not support {what}", device.name());
            return Err(Error::new(ErrorKind::Unsupported, call, why));
        }
        let operation = Operation {
            count: count_operations(params),
            // A driver that batches its work must send a write on at once, since a peer may wait for it.
            may_wait: needs & WAITS != 0 || device.holds_work_back(),
            waits_for_host_signal: needs & WAITS_FOR_HOST != 0,
            // Signals are only read, so a search for overlaps would be wasted.
            may_overlap: true,
            keeps_place: true,
            graph: version,
            wants_checkpoint: needs & TELLS_HOST != 0,
            ..Operation::new(call)
        };
        let uses = signals.iter().map(|signal| Use::whole(signal, Access::Read));
        // SAFETY: the submission uses each signal.
        submit(self, operation, uses, |guard| unsafe { enqueue(guard, params) })
    }
}

/// How many operations of its stream a batch counts as.
pub(super) fn count_operations(params: &[Params]) -> usize {
    1 + params.len() / PER_OPERATION
}

/// # Safety
/// The guard's work uses each signal that `params` name, which so lives until the stream has passed them.
pub(super) unsafe fn enqueue(guard: &StreamGuard<'_>, params: &mut [Params]) -> Result<()> {
    for part in params.chunks_mut(MOST_PER_CALL) {
        // SAFETY: the caller's promise.
        unsafe {
            driver!(cuStreamBatchMemOp_v2(guard.raw(), part.len() as _, part.as_mut_ptr(), 0))
        }?;
    }
    Ok(())
}

impl fmt::Debug for MemOp<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: every member starts with the operation.
        f.debug_tuple("MemOp").field(unsafe { &self.params.operation }).finish()
    }
}
