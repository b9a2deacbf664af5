//! Working out what NCCL touches on this rank for an operation, and queueing the operation.

use cuda_sys::driver::CUstream;
use cuda_sys::nccl::{self as sys, ncclComm_t, ncclDataType_t, ncclResult_t};

use super::op::{Op, OpKind};
use crate::base::error::{Error, Result};
use crate::device::Use;
use crate::memory::Region;
use crate::stream::overlap::Operand;

/// The buffer that an operation reads, or the one that it writes.
#[derive(Clone, Copy)]
struct Side<'a> {
    region: Region<'a>,
    /// The buffer holds this many times NCCL's `count` elements.
    parts: usize,
}

/// An [`Op`] whose buffers hold what NCCL will touch on this rank.
pub(super) struct Checked<'a> {
    kind: OpKind,
    data_type: ncclDataType_t,
    /// NCCL's argument of that name: the elements in one part.
    count: usize,
    /// Where this rank's part starts in the larger buffer, in bytes. 0 if the two are of one size.
    own_offset: usize,
    input: Option<Region<'a>>,
    out: Option<Region<'a>>,
}

/// All that we assume to decide which kernel and connections an operation needs.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Variant {
    kind: OpKind,
    data_type: ncclDataType_t,
    log_count: Option<u32>,
}

impl<'a> Checked<'a> {
    /// Works out what `rank` of `ranks` reads and writes.
    pub(super) fn new(call: &'static str, op: &Op<'a>, rank: usize, ranks: usize) -> Result<Self> {
        let Op { kind, data_type, size, data, input } = *op;
        let refuse =
            |why| Err(Error::invalid(call, format!("{kind:?} among {ranks} ranks: {why}")));
        if let OpKind::Reduce { root: other, .. }
        | OpKind::Broadcast { root: other }
        | OpKind::Send { to: other }
        | OpKind::Receive { from: other } = kind
            && other >= ranks
        {
            return refuse(format!("there is no rank {other}"));
        }
        let is_in_parts = matches!(kind, OpKind::AllGather | OpKind::ReduceScatter(_));
        if is_in_parts && input.is_none() && !data.bytes.is_multiple_of(size * ranks) {
            return refuse(format!("{} elements make no equal parts", data.bytes / size));
        }

        let own_part = || data.part(data.bytes / ranks * rank, data.bytes / ranks);
        let one_part = |region| Some(Side { region, parts: 1 });
        let all_parts = |region| Some(Side { region, parts: ranks });
        let (read, written) = match kind {
            OpKind::Reduce { root, .. } if root != rank => (one_part(input.unwrap_or(data)), None),
            OpKind::Broadcast { root } if root != rank => (None, one_part(data)),
            OpKind::Send { .. } => (one_part(data), None),
            OpKind::Receive { .. } => (None, one_part(data)),
            OpKind::AllGather => (one_part(input.unwrap_or_else(own_part)), all_parts(data)),
            OpKind::ReduceScatter(_) => match input {
                Some(input) => (all_parts(input), one_part(data)),
                None => (all_parts(data), one_part(own_part())),
            },
            _ => (one_part(input.unwrap_or(data)), one_part(data)),
        };
        if let Some((read, written)) = read.zip(written) {
            let inputs = read.region.bytes / size;
            let outputs = written.region.bytes / size;
            if inputs as u128 * written.parts as u128 != outputs as u128 * read.parts as u128 {
                let why = format!("an input of {inputs} elements gives no output of {outputs}");
                return refuse(why);
            }
        }
        let count = read.or(written).map_or(0, |side| side.region.bytes / size / side.parts);
        Ok(Self {
            kind,
            data_type,
            count,
            own_offset: if is_in_parts { count * size * rank } else { 0 },
            input: read.map(|side| side.region),
            out: written.map(|side| side.region),
        })
    }

    pub(super) fn variant(&self) -> Variant {
        Variant {
            kind: self.kind,
            data_type: self.data_type,
            log_count: self.count.checked_ilog2(),
        }
    }

    pub(super) fn uses(&self) -> impl Iterator<Item = Use<'a>> {
        self.input.map(Region::read).into_iter().chain(self.out.map(Region::write))
    }

    /// What NCCL reads and writes. In its in-place forms, the smaller buffer is this rank's part of the
    /// larger, and those bytes are listed once.
    pub(super) fn operands(&self) -> Vec<Operand> {
        let reads = |region| Operand::input("an input", region);
        let writes = |region| Operand::output("an output", region);
        let (Some(input), Some(out)) = (self.input, self.out) else {
            return self.input.map(reads).into_iter().chain(self.out.map(writes)).collect();
        };
        let is_gather = self.kind == OpKind::AllGather;
        let (whole, part) = if is_gather { (out, input) } else { (input, out) };
        if part.address != whole.address + self.own_offset as u64 {
            return vec![reads(input), writes(out)];
        }
        let part_end = self.own_offset + part.bytes;
        let before = whole.part(0, self.own_offset);
        let after = whole.part(part_end, whole.bytes - part_end);
        if is_gather {
            vec![writes(before), reads(part), writes(after)]
        } else {
            vec![reads(before), writes(part), reads(after)]
        }
    }

    /// # Safety
    /// No other thread uses the communicator, and the uses are ordered on the stream.
    unsafe fn queue(&self, comm: ncclComm_t, stream: CUstream) -> ncclResult_t {
        let Self { kind, data_type, count, input, out, .. } = *self;
        // NCCL ignores the side that a rank does not have.
        let from = input.or(out).map_or(0, |region| region.address) as *const _;
        let to = out.or(input).map_or(0, |region| region.address) as *mut _;
        // SAFETY: the caller's promise, and `Checked::new` has compared the count with the buffers.
        unsafe {
            match kind {
                OpKind::AllReduce(how) => {
                    sys::ncclAllReduce(from, to, count, data_type, how.raw(), comm, stream)
                }
                OpKind::Reduce { how, root } => {
                    sys::ncclReduce(from, to, count, data_type, how.raw(), root as _, comm, stream)
                }
                OpKind::Broadcast { root } => {
                    sys::ncclBroadcast(from, to, count, data_type, root as _, comm, stream)
                }
                OpKind::AllGather => sys::ncclAllGather(from, to, count, data_type, comm, stream),
                OpKind::ReduceScatter(how) => {
                    sys::ncclReduceScatter(from, to, count, data_type, how.raw(), comm, stream)
                }
                OpKind::Send { to } => sys::ncclSend(from, count, data_type, to as _, comm, stream),
                OpKind::Receive { from } => {
                    sys::ncclRecv(to, count, data_type, from as _, comm, stream)
                }
            }
        }
    }
}

/// Queues `ops` as one group, and gives the status of the first that fails, or else of the group.
///
/// # Safety
/// No other thread uses the communicator, and the uses of all `ops` are ordered on the stream.
pub(super) unsafe fn queue_group(
    ops: &[Checked<'_>],
    comm: ncclComm_t,
    stream: CUstream,
) -> ncclResult_t {
    let is_failure = |status: &ncclResult_t| {
        ![ncclResult_t::ncclSuccess, ncclResult_t::ncclInProgress].contains(status)
    };
    // SAFETY: the caller's promise. The group is ended even after a failure.
    unsafe {
        let _ = sys::ncclGroupStart();
        let failure = ops.iter().map(|op| op.queue(comm, stream)).find(is_failure);
        let ended = sys::ncclGroupEnd();
        failure.unwrap_or(ended)
    }
}

/// What a rank sends to itself is one copy, which its receive must have room for.
pub(super) fn check_own_sends(call: &'static str, ops: &[Checked<'_>], rank: usize) -> Result<()> {
    let bytes = |region: Option<Region<'_>>| region.map(|region| region.bytes);
    let sends = ops.iter().filter(|op| matches!(op.kind, OpKind::Send { to } if to == rank));
    let receives =
        ops.iter().filter(|op| matches!(op.kind, OpKind::Receive { from } if from == rank));
    if sends.map(|op| bytes(op.input)).eq(receives.map(|op| bytes(op.out))) {
        return Ok(());
    }
    let why =
        format!("each send of rank {rank} to itself needs a receive of its size in the group");
    Err(Error::invalid(call, why))
}
