//! Letting foreign code queue work on our stream and buffers.
//!
//! No lock is held while the foreign code runs, so it may call us, or nest loans as an NCCL group
//! does. Instead the uses are declared twice: before, to order the foreign work, and after, to give
//! it a stamp. We cannot check what the foreign code does: work on another stream, or on memory that
//! was not lent, is not ordered.

use std::cell::RefCell;
use std::fmt;

use bytemuck::Pod;
use cuda_sys::driver::{CUdeviceptr, CUstream};
use smallvec::SmallVec;

use crate::base::error::Result;
use crate::base::source_line::SourceLine;
use crate::memory::{Loan, View, ViewMut};
use crate::stream::capture::{self, ClosureLoan, Nested, Paused};
use crate::stream::{Effect, Operation, Stream, Unlocked, submit, submit_unlocked};
use crate::track::blocker::{Blocker, Kind};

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

/// Lends buffers one by one, within [`Stream::lend_each`].
pub struct Lender<'a> {
    lent: LentStream<'a>,
    loans: RefCell<SmallVec<[Loan<'a>; 16]>>,
}

const LEND_EACH: &str = "Stream::lend_each";

impl<'a> Lender<'a> {
    /// The stream to queue the foreign work on.
    pub fn stream(&self) -> CUstream {
        self.lent.stream.queue().raw()
    }

    /// The device address of a buffer, for work that only reads it.
    ///
    /// # Errors
    /// Those of [queued work](crate::Error#errors-of-queued-work).
    #[track_caller]
    pub fn read<T: Pod>(&self, view: impl Into<View<'a, T>>) -> Result<*const T> {
        let _line = SourceLine::enter();
        self.add(Loan::read(view)).map(|address| address as _)
    }

    /// The device address of a buffer, for work that may write it.
    ///
    /// # Errors
    /// Those of [queued work](crate::Error#errors-of-queued-work).
    #[track_caller]
    pub fn write<T: Pod>(&self, view: impl Into<ViewMut<'a, T>>) -> Result<*mut T> {
        let _line = SourceLine::enter();
        self.add(Loan::write(view)).map(|address| address as _)
    }

    fn add(&self, loan: Loan<'a>) -> Result<CUdeviceptr> {
        let operation = Operation { effect: Effect::Updates, ..Operation::marker(LEND_EACH) };
        submit(self.lent.stream, operation, loan.all_uses(), |_| Ok(()))?;
        self.loans.borrow_mut().push(loan);
        Ok(loan.address)
    }
}

impl Drop for Lender<'_> {
    fn drop(&mut self) {
        self.lent.take_back(self.loans.get_mut());
    }
}

impl fmt::Debug for Lender<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lender")
            .field("stream", self.lent.stream)
            .field("loans", &self.loans)
            .finish()
    }
}

/// Describes what a closure of the user's queues.
#[inline]
#[track_caller]
fn foreign_work(call: &'static str) -> Operation {
    Operation { may_overlap: true, keeps_place: true, ..Operation::new(call) }
}

/// Declares the uses again, after the foreign work of `operation`.
pub(super) fn declare_again(
    stream: &Stream,
    operation: &Operation,
    loans: &[Loan<'_>],
) -> Result<()> {
    let marker = Operation {
        follows_directly: true,
        may_wait: operation.may_wait,
        effect: operation.effect,
        is_queued: true,
        ..Operation::marker(operation.call)
    };
    submit(stream, marker, loans.iter().flat_map(Loan::all_uses), |_| Ok(()))
}

/// A stream that is lent to a closure. Meanwhile it neither joins a capture nor leaves one.
struct LentStream<'a> {
    stream: &'a Stream,
    operation: Operation,
    is_captured: bool,
    _in_capture: Option<ClosureLoan>,
    _block: Unlocked<'a>,
    _nested: Nested,
}

impl<'a> LentStream<'a> {
    fn new(stream: &'a Stream, operation: Operation, loans: &[Loan<'_>]) -> Result<Self> {
        let block = submit_unlocked(stream, operation, loans.iter().flat_map(Loan::all_uses))?;
        let is_captured = capture::is_active();
        let mut in_capture = None;
        if is_captured && operation.keeps_place {
            in_capture = Some(ClosureLoan::begin(stream, operation.call)?);
        }
        Ok(Self {
            stream,
            operation,
            is_captured,
            _in_capture: in_capture,
            _block: block.for_loan(),
            _nested: Nested::enter(),
        })
    }

    fn take_back(&self, loans: &[Loan<'_>]) {
        // The closure may have begun a capture on another stream.
        let _paused = (!self.is_captured && capture::is_active()).then(Paused::new);
        let Err(error) = declare_again(self.stream, &self.operation, loans) else { return };
        if self.is_captured {
            // The graph may lack an edge. None of the work has been queued, so the memory is not at risk.
            capture::spoil(self.operation.call);
        } else if !error.is_fatal() {
            // The foreign work has no stamp, so a free could overtake it. Leak the memory instead.
            for used in loans.iter().flat_map(Loan::all_uses) {
                std::mem::forget(used.keep_mapped());
            }
        }
    }
}

/// Takes its loans back when dropped, also during a panic.
struct TakeBack<'a> {
    lent: LentStream<'a>,
    loans: &'a [Loan<'a>],
}

impl Drop for TakeBack<'_> {
    fn drop(&mut self) {
        self.lent.take_back(self.loans);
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
    /// # let stream = Stream::new(&Device::new(0)?)?;
    /// let from = stream.upload(&[1u8, 2, 3])?;
    /// let mut to = stream.zeros::<u8>(3)?;
    /// let code = stream.lend([Loan::write(&mut to), Loan::read(&from)], |stream, [to, from]| {
    ///     // SAFETY: both buffers have 3 bytes.
    ///     unsafe { cuda_rt::sys::driver::cuMemcpyDtoDAsync_v2(to, from, 3, stream) }
    /// })?;
    /// code.result()?;
    /// assert_eq!(stream.download(&to)?, [1, 2, 3]);
    /// # Ok::<(), cuda_rt::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [queued work](crate::Error#errors-of-queued-work). `work` is not called then.
    #[track_caller]
    pub fn lend<'a, L: Loans<'a>, R>(
        &self,
        loans: L,
        work: impl FnOnce(CUstream, L::Addresses) -> R,
    ) -> Result<R> {
        let _line = SourceLine::enter();
        self.lend_as(foreign_work("Stream::lend"), loans, work)
    }

    /// Like [`Stream::lend`], for work that may wait on the device for the host, another stream or
    /// another process, as an NCCL collective does.
    ///
    /// Until that work has ended, this crate makes no call that would wait for the whole device
    /// behind it. So no drop blocks, and the peer can still be served.
    ///
    /// # Errors
    /// As for [`Stream::lend`].
    #[track_caller]
    pub fn lend_waiting<'a, L: Loans<'a>, R>(
        &self,
        loans: L,
        work: impl FnOnce(CUstream, L::Addresses) -> R,
    ) -> Result<R> {
        const CALL: &str = "Stream::lend_waiting";
        let _line = SourceLine::enter();
        // The submissions' own blockers leave a gap while `work` runs.
        let _blocker = if capture::is_active() {
            None
        } else {
            Some(Blocker::raise(self.device().context(), CALL, Kind::Wait)?)
        };
        let operation = Operation { may_wait: true, ..foreign_work(CALL) };
        self.lend_as(operation, loans, work)
    }

    /// Like [`Stream::lend`], for a C function with many pointers: each buffer is lent in its place
    /// among the arguments. For work that may wait, call it within [`Stream::lend_waiting`].
    ///
    /// ```no_run
    /// # // Not run: it needs a C function.
    /// # use cuda_rt::{sys::driver::CUstream, *};
    /// # unsafe extern "C" { fn attend(out: *mut f32, q: *const f32, k: *const f32, n: usize, stream: CUstream) -> i32; }
    /// # fn demo(stream: &Stream, [q, k]: [&DeviceBuffer<f32>; 2], out: &mut DeviceBuffer<f32>) -> Result<()> {
    /// let n = out.len().min(q.len()).min(k.len());
    /// let status = stream.lend_each(|lend| {
    ///     // SAFETY: each buffer has `n` elements.
    ///     Ok(unsafe { attend(lend.write(out)?, lend.read(q)?, lend.read(k)?, n, lend.stream()) })
    /// })?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// Those of `work`, and of [queued work](crate::Error#errors-of-queued-work).
    #[track_caller]
    pub fn lend_each<'a, R>(&'a self, work: impl FnOnce(&Lender<'a>) -> Result<R>) -> Result<R> {
        let _line = SourceLine::enter();
        let lent = LentStream::new(self, foreign_work(LEND_EACH), &[])?;
        work(&Lender { lent, loans: RefCell::default() })
    }

    /// [`Stream::lend`], for foreign work that `operation` describes.
    pub(crate) fn lend_as<'a, L: Loans<'a>, R>(
        &self,
        operation: Operation,
        loans: L,
        work: impl FnOnce(CUstream, L::Addresses) -> R,
    ) -> Result<R> {
        let addresses = loans.addresses();
        let loans = loans.as_ref();
        let _take_back = TakeBack { lent: LentStream::new(self, operation, loans)?, loans };
        Ok(work(self.queue().raw(), addresses))
    }
}
