//! Letting foreign code queue work on our stream and buffers.
//!
//! No lock is held while the foreign code runs, so it may call us, or nest loans as an NCCL group
//! does. Instead the uses are declared twice: before, to order the foreign work, and after, in case
//! a replay on another thread has taken a buffer over meanwhile.

use std::fmt;

use bytemuck::Pod;
use cuda_sys::driver::{CUdeviceptr, CUstream};

use crate::error::Result;
use crate::memory::{View, ViewMut, check_reach};
use crate::ordering::{self, Use};
use crate::stream::Stream;

const CALL: &str = "Stream::lend";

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
        write!(f, "Loan({:?} at {:#x})", self.uses.1, self.address)
    }
}

/// Declares the uses again when dropped, also during a panic.
struct Returned<'a>(&'a Stream, &'a [Loan<'a>]);

impl Drop for Returned<'_> {
    fn drop(&mut self) {
        let Self(stream, loans) = *self;
        let ordered = ordering::order(stream, CALL, loans.iter().map(|loan| loan.uses)).map(drop);
        if ordered.is_err_and(|error| !error.is_fatal()) {
            // A free could overtake the foreign work.
            loans.iter().for_each(|loan| std::mem::forget(loan.uses.0.clone()));
        }
    }
}

impl Stream {
    /// Calls `work` with the raw stream and the address of each loan, and with the device's context
    /// current. What it queues there is ordered, kept alive and captured like a launch of ours.
    ///
    /// The foreign work must be on that stream, or joined to it, when `work` returns.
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
        let (addresses, loans) = (loans.addresses(), loans.as_ref());
        let _current = self.queue().context().enter(CALL)?;
        loans.iter().try_for_each(|loan| check_reach(CALL, self.device(), &loan.uses.0.device))?;
        let mut turn = ordering::order(self, CALL, loans.iter().map(|loan| loan.uses))?;
        turn.occupy(CALL, 1)?;
        let _borrow = turn.into_borrow();
        let _returned = Returned(self, loans);
        Ok(work(self.as_raw(), addresses))
    }
}
