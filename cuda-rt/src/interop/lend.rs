//! Letting foreign code queue work on our stream and buffers.
//!
//! No lock is held while the foreign code runs, so it may call us, or nest loans as an NCCL group
//! does. Instead the uses are declared twice: before, to order the foreign work, and after, to give
//! it a stamp.

use std::fmt;

use bytemuck::Pod;
use cuda_sys::driver::{CUdeviceptr, CUstream};

use crate::capture;
use crate::cleanup::blocker::{Kind, SyncBlocker};
use crate::error::Result;
use crate::memory::{View, ViewMut};
use crate::stream::Stream;
use crate::submit::{Operation, submit, submit_unlocked};
use crate::track::Use;

/// A buffer that [`Stream::lend`] lends, and what for.
pub struct Loan<'a> {
    address: CUdeviceptr,
    uses: Use<'a>,
}

impl<'a> Loan<'a> {
    /// For work that only reads it.
    pub fn read<T: Pod>(view: impl Into<View<'a, T>>) -> Self {
        let region = view.into().region();
        Self { address: region.address, uses: region.read() }
    }

    /// For work that may write it.
    pub fn write<T: Pod>(view: impl Into<ViewMut<'a, T>>) -> Self {
        let region = view.into().region();
        Self { address: region.address, uses: region.write() }
    }
}

/// What [`Stream::lend`] takes: an array of [`Loan`]s, which gives an array of addresses, or a
/// `Vec` of them, which gives a `Vec`.
pub trait Loans<'a>: AsRef<[Loan<'a>]> + sealed::Sealed {
    /// The address of each loan.
    type Addresses;

    #[doc(hidden)]
    fn addresses(&self) -> Self::Addresses;
}

mod sealed {
    pub trait Sealed {}

    impl<const N: usize> Sealed for [super::Loan<'_>; N] {}
    impl Sealed for Vec<super::Loan<'_>> {}
}

impl<'a, const N: usize> Loans<'a> for [Loan<'a>; N] {
    type Addresses = [CUdeviceptr; N];

    fn addresses(&self) -> Self::Addresses {
        self.each_ref().map(|loan| loan.address)
    }
}

impl<'a> Loans<'a> for Vec<Loan<'a>> {
    type Addresses = Vec<CUdeviceptr>;

    fn addresses(&self) -> Self::Addresses {
        self.iter().map(|loan| loan.address).collect()
    }
}

impl fmt::Debug for Loan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Loan({:?} at {:#x})", self.uses.access, self.address)
    }
}

/// Declares the uses again when dropped, also during a panic.
struct Returned<'a> {
    stream: &'a Stream,
    operation: Operation,
    loans: &'a [Loan<'a>],
}

impl Drop for Returned<'_> {
    fn drop(&mut self) {
        let uses = self.loans.iter().map(|loan| loan.uses);
        if submit(self.stream, self.operation, uses.clone(), |_| Ok(()))
            .is_err_and(|error| !error.is_fatal())
        {
            // A free could overtake the foreign work.
            uses.for_each(|each| std::mem::forget(each.keep()));
        }
    }
}

impl Stream {
    /// Calls `work` with the raw stream and the address of each loan, and with the device's context
    /// current. What it queues there is ordered, kept alive and captured like a launch of ours.
    ///
    /// The foreign work must be on that stream, or joined to it, when `work` returns. If it may
    /// wait for the host or a peer, use [`Stream::lend_waiting`].
    ///
    /// ```no_run
    /// # use cuda_rt::*;
    /// # fn demo(stream: &Stream, from: &DeviceBuffer<u8>, to: &mut DeviceBuffer<u8>) -> Result<()> {
    /// let bytes = from.len().min(to.len());
    /// let code = stream.lend([Loan::write(to), Loan::read(from)], |stream, [to, from]| {
    ///     // SAFETY: both buffers have that many bytes.
    ///     unsafe { cuda_rt::sys::driver::cuMemcpyDtoDAsync_v2(to, from, bytes, stream) }
    /// })?;
    /// # Ok(()) }
    /// ```
    pub fn lend<'a, L: Loans<'a>, R>(
        &self,
        loans: L,
        work: impl FnOnce(CUstream, L::Addresses) -> R,
    ) -> Result<R> {
        self.lend_as(Operation::new("Stream::lend"), loans, work)
    }

    /// Like [`Stream::lend`], for work that may wait on the device for the host, another stream or
    /// another process, as an NCCL collective does.
    ///
    /// Until that work has ended, this crate makes no call that would wait for the whole device
    /// behind it. So no drop blocks, and the peer can still be served.
    pub fn lend_waiting<'a, L: Loans<'a>, R>(
        &self,
        loans: L,
        work: impl FnOnce(CUstream, L::Addresses) -> R,
    ) -> Result<R> {
        const CALL: &str = "Stream::lend_waiting";
        // The submissions' own blockers leave a gap while `work` runs.
        let raise = || SyncBlocker::raise(self.device().ordinal(), CALL, Kind::Wait);
        let _blocker = (!capture::is_active()).then(raise).transpose()?;
        self.lend_as(Operation { may_wait: true, ..Operation::new(CALL) }, loans, work)
    }

    fn lend_as<'a, L: Loans<'a>, R>(
        &self,
        operation: Operation,
        loans: L,
        work: impl FnOnce(CUstream, L::Addresses) -> R,
    ) -> Result<R> {
        let (addresses, loans) = (loans.addresses(), loans.as_ref());
        let _lent =
            submit_unlocked(self, operation, loans.iter().map(|loan| loan.uses))?.for_loan();
        let marker = Operation {
            follows_directly: true,
            may_wait: operation.may_wait,
            ..Operation::marker(operation.call)
        };
        let _returned = Returned { stream: self, operation: marker, loans };
        Ok(work(self.queue().raw(), addresses))
    }
}
