//! The operations that ranks take part in, and their checks.

use std::fmt;

use bytemuck::Pod;
use cuda_sys::driver::CUstream;
use cuda_sys::nccl::{self as sys, ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclResult_t};

use crate::base::error::{Error, Result};
use crate::device::Use;
use crate::memory::{Region, View, ViewMut};
use crate::stream::overlap::Operand;

/// What NCCL can reduce: `i8`, `u8`, `i32`, `u32`, `i64`, `u64`, `f32`, `f64`, and with the feature
/// `half`, `f16` and `bf16`. To move any other type, [cast](View::cast) it to bytes.
pub trait Element: Pod + sealed::Sealed {}

mod sealed {
    pub trait Sealed {
        const RAW: super::ncclDataType_t;
    }
}

macro_rules! elements {
    ($($type:ty: $raw:ident),*) => {$(
        impl sealed::Sealed for $type {
            const RAW: ncclDataType_t = ncclDataType_t::$raw;
        }
        impl Element for $type {}
    )*};
}
elements!(i8: ncclInt8, i32: ncclInt32, i64: ncclInt64, f32: ncclFloat32, f64: ncclFloat64);
elements!(u8: ncclUint8, u32: ncclUint32, u64: ncclUint64);
#[cfg(feature = "half")]
elements!(half::f16: ncclFloat16, half::bf16: ncclBfloat16);

/// How the ranks' elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ncclRedOp_t")]
pub enum Reduce {
    /// Their sum.
    Sum,
    /// Their product.
    Product,
    /// The least.
    Min,
    /// The greatest.
    Max,
    /// Their sum, divided by the number of ranks.
    Mean,
}

impl Reduce {
    fn raw(self) -> ncclRedOp_t {
        match self {
            Self::Sum => ncclRedOp_t::ncclSum,
            Self::Product => ncclRedOp_t::ncclProd,
            Self::Min => ncclRedOp_t::ncclMin,
            Self::Max => ncclRedOp_t::ncclMax,
            Self::Mean => ncclRedOp_t::ncclAvg,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    AllReduce(Reduce),
    Reduce { how: Reduce, root: usize },
    Broadcast { root: usize },
    AllGather,
    ReduceScatter(Reduce),
    Send { to: usize },
    Receive { from: usize },
}

/// One rank's part in a collective, a send or a receive, for [`Communicator::run`].
///
/// A *part* is one rank's equal share of a buffer, in the order of the ranks.
///
/// [`Communicator::run`]: super::Communicator::run
#[must_use = "pass it to `Communicator::run`"]
pub struct Op<'a> {
    kind: Kind,
    data_type: ncclDataType_t,
    /// Of one element, in bytes.
    size: usize,
    /// The only buffer, if there is no `input`.
    data: Region<'a>,
    input: Option<Region<'a>>,
}

impl<'a> Op<'a> {
    fn new<T: Element>(kind: Kind, data: View<'a, T>, input: Option<View<'a, T>>) -> Self {
        let (data, input) = (data.region(), input.map(View::region));
        Self { kind, data_type: T::RAW, size: size_of::<T>(), data, input }
    }

    /// Every rank's `out` gets the reduction of all `input`s.
    #[doc(alias = "ncclAllReduce")]
    pub fn all_reduce<T: Element>(
        out: impl Into<ViewMut<'a, T>>,
        input: impl Into<View<'a, T>>,
        how: Reduce,
    ) -> Self {
        Self::new(Kind::AllReduce(how), out.into().into(), Some(input.into()))
    }

    /// Every rank's `data` is replaced by the reduction of all.
    pub fn all_reduce_in_place<T: Element>(data: impl Into<ViewMut<'a, T>>, how: Reduce) -> Self {
        Self::new::<T>(Kind::AllReduce(how), data.into().into(), None)
    }

    /// The `out` of `root` gets the reduction of all `input`s. On other ranks it is ignored.
    #[doc(alias = "ncclReduce")]
    pub fn reduce<T: Element>(
        out: impl Into<ViewMut<'a, T>>,
        input: impl Into<View<'a, T>>,
        how: Reduce,
        root: usize,
    ) -> Self {
        Self::new(Kind::Reduce { how, root }, out.into().into(), Some(input.into()))
    }

    /// The `data` of `root` is replaced by the reduction of all.
    pub fn reduce_in_place<T: Element>(
        data: impl Into<ViewMut<'a, T>>,
        how: Reduce,
        root: usize,
    ) -> Self {
        Self::new::<T>(Kind::Reduce { how, root }, data.into().into(), None)
    }

    /// Every rank's `out` gets the `input` of `root`. On other ranks that is ignored.
    #[doc(alias = "ncclBroadcast")]
    pub fn broadcast<T: Element>(
        out: impl Into<ViewMut<'a, T>>,
        input: impl Into<View<'a, T>>,
        root: usize,
    ) -> Self {
        Self::new(Kind::Broadcast { root }, out.into().into(), Some(input.into()))
    }

    /// Every rank's `data` is replaced by that of `root`.
    pub fn broadcast_in_place<T: Element>(data: impl Into<ViewMut<'a, T>>, root: usize) -> Self {
        Self::new::<T>(Kind::Broadcast { root }, data.into().into(), None)
    }

    /// Each part of every rank's `out` gets that rank's `input`.
    #[doc(alias = "ncclAllGather")]
    pub fn all_gather<T: Element>(
        out: impl Into<ViewMut<'a, T>>,
        input: impl Into<View<'a, T>>,
    ) -> Self {
        Self::new(Kind::AllGather, out.into().into(), Some(input.into()))
    }

    /// Each rank has filled its own part of `data`, and gets the other ranks'.
    pub fn all_gather_in_place<T: Element>(data: impl Into<ViewMut<'a, T>>) -> Self {
        Self::new::<T>(Kind::AllGather, data.into().into(), None)
    }

    /// Each rank's `out` gets its own part of the reduction of all `input`s.
    #[doc(alias = "ncclReduceScatter")]
    pub fn reduce_scatter<T: Element>(
        out: impl Into<ViewMut<'a, T>>,
        input: impl Into<View<'a, T>>,
        how: Reduce,
    ) -> Self {
        Self::new(Kind::ReduceScatter(how), out.into().into(), Some(input.into()))
    }

    /// Each rank's own part of `data` is replaced by that part of the reduction of all.
    pub fn reduce_scatter_in_place<T: Element>(
        data: impl Into<ViewMut<'a, T>>,
        how: Reduce,
    ) -> Self {
        Self::new::<T>(Kind::ReduceScatter(how), data.into().into(), None)
    }

    /// Sends `data` to a rank, and may wait on the device until that receives it.
    #[doc(alias = "ncclSend")]
    pub fn send<T: Element>(data: impl Into<View<'a, T>>, to: usize) -> Self {
        Self::new(Kind::Send { to }, data.into(), None)
    }

    /// Fills `out` with what a rank sends.
    #[doc(alias = "ncclRecv")]
    pub fn receive<T: Element>(out: impl Into<ViewMut<'a, T>>, from: usize) -> Self {
        Self::new::<T>(Kind::Receive { from }, out.into().into(), None)
    }

    /// Works out what `rank` of `ranks` reads and writes.
    pub(super) fn check(
        &self,
        call: &'static str,
        rank: usize,
        ranks: usize,
    ) -> Result<Checked<'a>> {
        let Self { kind, data_type, size, data, input } = *self;
        let refuse =
            |why| Err(Error::invalid(call, format!("{kind:?} among {ranks} ranks: {why}")));
        if let Kind::Reduce { root: other, .. }
        | Kind::Broadcast { root: other }
        | Kind::Send { to: other }
        | Kind::Receive { from: other } = kind
            && other >= ranks
        {
            return refuse(format!("there is no rank {other}"));
        }
        let is_in_parts = matches!(kind, Kind::AllGather | Kind::ReduceScatter(_));
        if is_in_parts && input.is_none() && !data.bytes.is_multiple_of(size * ranks) {
            return refuse(format!("{} elements make no equal parts", data.bytes / size));
        }
        let own_part = || data.part(data.bytes / ranks * rank, data.bytes / ranks);
        // Each side is (buffer, n): the buffer holds n times NCCL's `count` elements.
        let (read, written) = match kind {
            Kind::Reduce { root, .. } if root != rank => (Some((input.unwrap_or(data), 1)), None),
            Kind::Broadcast { root } if root != rank => (None, Some((data, 1))),
            Kind::Send { .. } => (Some((data, 1)), None),
            Kind::Receive { .. } => (None, Some((data, 1))),
            Kind::AllGather => (Some((input.unwrap_or_else(own_part), 1)), Some((data, ranks))),
            Kind::ReduceScatter(_) => match input {
                Some(input) => (Some((input, ranks)), Some((data, 1))),
                None => (Some((data, ranks)), Some((own_part(), 1))),
            },
            _ => (Some((input.unwrap_or(data), 1)), Some((data, 1))),
        };
        if let Some(((input, inputs), (out, outs))) = read.zip(written)
            && input.bytes as u128 * outs as u128 != out.bytes as u128 * inputs as u128
        {
            let (input, out) = (input.bytes / size, out.bytes / size);
            return refuse(format!("an input of {input} elements gives no output of {out}"));
        }
        let count = read.or(written).map_or(0, |(region, times)| region.bytes / size / times);
        let [input, out] = [read, written].map(|side| side.map(|(region, _)| region));
        let own_offset = if is_in_parts { count * size * rank } else { 0 };
        Ok(Checked { kind, data_type, count, own_offset, input, out })
    }
}

impl fmt::Debug for Op<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Op({:?} of {:?})", self.kind, self.data_type)
    }
}

/// An [`Op`] whose buffers hold what NCCL will touch on this rank.
pub(super) struct Checked<'a> {
    kind: Kind,
    data_type: ncclDataType_t,
    count: usize,
    /// Where this rank's part starts in the larger buffer, in bytes. 0 if the two are of one size.
    own_offset: usize,
    input: Option<Region<'a>>,
    out: Option<Region<'a>>,
}

/// All that is taken to decide which kernel and connections an operation needs.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Variant {
    kind: Kind,
    data_type: ncclDataType_t,
    log_count: Option<u32>,
}

impl<'a> Checked<'a> {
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
        let is_gather = self.kind == Kind::AllGather;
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
    pub(super) unsafe fn queue(&self, comm: ncclComm_t, stream: CUstream) -> ncclResult_t {
        let Self { kind, data_type, count, input, out, .. } = *self;
        // NCCL ignores the side that a rank does not have.
        let [from, to] = [input.or(out), out.or(input)].map(|it| it.map_or(0, |it| it.address));
        let (from, to) = (from as *const _, to as *mut _);
        // SAFETY: the caller's promise, and `Op::check` has compared the count with the buffers.
        unsafe {
            match kind {
                Kind::AllReduce(how) => {
                    sys::ncclAllReduce(from, to, count, data_type, how.raw(), comm, stream)
                }
                Kind::Reduce { how, root } => {
                    sys::ncclReduce(from, to, count, data_type, how.raw(), root as _, comm, stream)
                }
                Kind::Broadcast { root } => {
                    sys::ncclBroadcast(from, to, count, data_type, root as _, comm, stream)
                }
                Kind::AllGather => sys::ncclAllGather(from, to, count, data_type, comm, stream),
                Kind::ReduceScatter(how) => {
                    sys::ncclReduceScatter(from, to, count, data_type, how.raw(), comm, stream)
                }
                Kind::Send { to } => sys::ncclSend(from, count, data_type, to as _, comm, stream),
                Kind::Receive { from } => {
                    sys::ncclRecv(to, count, data_type, from as _, comm, stream)
                }
            }
        }
    }
}

/// What a rank sends to itself is one copy, which its receive must have room for.
pub(super) fn check_own_sends(call: &'static str, ops: &[Checked<'_>], rank: usize) -> Result<()> {
    let bytes = |region: Option<Region<'_>>| region.map(|region| region.bytes);
    let sends = ops.iter().filter(|op| matches!(op.kind, Kind::Send { to } if to == rank));
    let receives =
        ops.iter().filter(|op| matches!(op.kind, Kind::Receive { from } if from == rank));
    if sends.map(|op| bytes(op.input)).eq(receives.map(|op| bytes(op.out))) {
        return Ok(());
    }
    let why =
        format!("each send of rank {rank} to itself needs a receive of its size in the group");
    Err(Error::invalid(call, why))
}
