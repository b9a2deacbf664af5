//! The operations that ranks take part in.

use std::fmt;

use bytemuck::Pod;
use cuda_sys::nccl::{ncclDataType_t, ncclRedOp_t};

use crate::memory::{Region, View, ViewMut};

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
    pub(super) fn raw(self) -> ncclRedOp_t {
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
pub(super) enum OpKind {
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
    pub(super) kind: OpKind,
    pub(super) data_type: ncclDataType_t,
    /// Of one element, in bytes.
    pub(super) size: usize,
    /// The output, or the only buffer if there is no `input`.
    pub(super) data: Region<'a>,
    pub(super) input: Option<Region<'a>>,
}

impl<'a> Op<'a> {
    fn new<T: Element>(kind: OpKind, data: View<'a, T>, input: Option<View<'a, T>>) -> Self {
        let input = input.map(View::region);
        Self { kind, data_type: T::RAW, size: size_of::<T>(), data: data.region(), input }
    }

    /// Every rank's `out` gets the reduction of all `input`s.
    #[doc(alias = "ncclAllReduce")]
    pub fn all_reduce<T: Element>(
        out: impl Into<ViewMut<'a, T>>,
        input: impl Into<View<'a, T>>,
        how: Reduce,
    ) -> Self {
        Self::new(OpKind::AllReduce(how), out.into().into(), Some(input.into()))
    }

    /// Every rank's `data` is replaced by the reduction of all.
    pub fn all_reduce_in_place<T: Element>(data: impl Into<ViewMut<'a, T>>, how: Reduce) -> Self {
        Self::new::<T>(OpKind::AllReduce(how), data.into().into(), None)
    }

    /// The `out` of `root` gets the reduction of all `input`s. On other ranks it is ignored.
    #[doc(alias = "ncclReduce")]
    pub fn reduce<T: Element>(
        out: impl Into<ViewMut<'a, T>>,
        input: impl Into<View<'a, T>>,
        how: Reduce,
        root: usize,
    ) -> Self {
        Self::new(OpKind::Reduce { how, root }, out.into().into(), Some(input.into()))
    }

    /// The `data` of `root` is replaced by the reduction of all.
    pub fn reduce_in_place<T: Element>(
        data: impl Into<ViewMut<'a, T>>,
        how: Reduce,
        root: usize,
    ) -> Self {
        Self::new::<T>(OpKind::Reduce { how, root }, data.into().into(), None)
    }

    /// Every rank's `out` gets the `input` of `root`. On other ranks that is ignored.
    #[doc(alias = "ncclBroadcast")]
    pub fn broadcast<T: Element>(
        out: impl Into<ViewMut<'a, T>>,
        input: impl Into<View<'a, T>>,
        root: usize,
    ) -> Self {
        Self::new(OpKind::Broadcast { root }, out.into().into(), Some(input.into()))
    }

    /// Every rank's `data` is replaced by that of `root`.
    pub fn broadcast_in_place<T: Element>(data: impl Into<ViewMut<'a, T>>, root: usize) -> Self {
        Self::new::<T>(OpKind::Broadcast { root }, data.into().into(), None)
    }

    /// Each part of every rank's `out` gets that rank's `input`.
    #[doc(alias = "ncclAllGather")]
    pub fn all_gather<T: Element>(
        out: impl Into<ViewMut<'a, T>>,
        input: impl Into<View<'a, T>>,
    ) -> Self {
        Self::new(OpKind::AllGather, out.into().into(), Some(input.into()))
    }

    /// Each rank has filled its own part of `data`, and gets the other ranks'.
    pub fn all_gather_in_place<T: Element>(data: impl Into<ViewMut<'a, T>>) -> Self {
        Self::new::<T>(OpKind::AllGather, data.into().into(), None)
    }

    /// Each rank's `out` gets its own part of the reduction of all `input`s.
    #[doc(alias = "ncclReduceScatter")]
    pub fn reduce_scatter<T: Element>(
        out: impl Into<ViewMut<'a, T>>,
        input: impl Into<View<'a, T>>,
        how: Reduce,
    ) -> Self {
        Self::new(OpKind::ReduceScatter(how), out.into().into(), Some(input.into()))
    }

    /// Each rank's own part of `data` is replaced by that part of the reduction of all.
    pub fn reduce_scatter_in_place<T: Element>(
        data: impl Into<ViewMut<'a, T>>,
        how: Reduce,
    ) -> Self {
        Self::new::<T>(OpKind::ReduceScatter(how), data.into().into(), None)
    }

    /// Sends `data` to a rank, and may wait on the device until that receives it.
    #[doc(alias = "ncclSend")]
    pub fn send<T: Element>(data: impl Into<View<'a, T>>, to: usize) -> Self {
        Self::new(OpKind::Send { to }, data.into(), None)
    }

    /// Fills `out` with what a rank sends.
    #[doc(alias = "ncclRecv")]
    pub fn receive<T: Element>(out: impl Into<ViewMut<'a, T>>, from: usize) -> Self {
        Self::new::<T>(OpKind::Receive { from }, out.into().into(), None)
    }
}

impl fmt::Debug for Op<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Op({:?} of {:?})", self.kind, self.data_type)
    }
}
