//! All the arguments of a launch.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::ptr::null_mut;

use smallvec::{SmallVec, smallvec};

use super::{Argument, AsArgument, for_each_tuple};
use crate::memory::{KeptLoan, Loan};

/// A list that is built at run time needs no heap up to this length.
const INLINE: usize = 32;

type Short<T> = SmallVec<[T; INLINE]>;

/// The arguments of a launch: a tuple of up to 24 [`Arg`](AsArgument)s, a reference to an [`ArgList`] or to a
/// slice, array or `Vec` of `&dyn Arg`, or [`Reaching`] of any of those.
pub trait Args: sealed::Args {}

impl<T: sealed::Args> Args for T {}

pub(super) mod sealed {
    use super::*;

    pub trait Args {
        /// Calls `f` with the arguments, and with room for a pointer to each one that the kernel
        /// gets. The arguments beyond that room come from [`Reaching`], and only declare a loan.
        fn with<R>(&self, f: impl FnOnce(&[Argument<'_>], &mut [*mut c_void]) -> R) -> R;
    }
}

macro_rules! tuple {
    ($($argument:ident $_parameter:ident)*) => {
        impl<$($argument: AsArgument),*> sealed::Args for ($($argument,)*) {
            #[inline]
            #[allow(non_snake_case)]
            fn with<R>(&self, f: impl FnOnce(&[Argument<'_>], &mut [*mut c_void]) -> R) -> R {
                let ($($argument,)*) = self;
                let arguments = [$($argument.as_argument()),*];
                f(&arguments, &mut arguments.map(|_| null_mut()))
            }
        }
    };
}

for_each_tuple!(tuple);

/// [`sealed::Args::with`], for a list whose length is known only at run time.
fn with_list<'a, R>(
    arguments: impl Iterator<Item = Argument<'a>>,
    f: impl FnOnce(&[Argument<'_>], &mut [*mut c_void]) -> R,
) -> R {
    let arguments: Short<_> = arguments.collect();
    let mut pointers: Short<_> = smallvec![null_mut(); arguments.len()];
    f(&arguments, &mut pointers)
}

impl sealed::Args for &[&dyn AsArgument] {
    fn with<R>(&self, f: impl FnOnce(&[Argument<'_>], &mut [*mut c_void]) -> R) -> R {
        with_list(self.iter().map(|arg| (**arg).as_argument()), f)
    }
}

impl<const N: usize> sealed::Args for &[&dyn AsArgument; N] {
    fn with<R>(&self, f: impl FnOnce(&[Argument<'_>], &mut [*mut c_void]) -> R) -> R {
        self.as_slice().with(f)
    }
}

impl sealed::Args for &Vec<&dyn AsArgument> {
    fn with<R>(&self, f: impl FnOnce(&[Argument<'_>], &mut [*mut c_void]) -> R) -> R {
        self.as_slice().with(f)
    }
}

/// Arguments that are gathered at run time. It copies values and holds views, so both may be
/// temporaries. Up to 32 arguments of 512 bytes in all need no heap allocation.
///
/// ```no_run
/// # use cuda_rt::{args::ArgList, *};
/// # fn demo(stream: &Stream, sum: &Kernel, parts: &[DeviceBuffer<f32>], total: &mut DeviceBuffer<f32>) -> Result<()> {
/// let n = total.len();
/// let mut args = ArgList::new();
/// args.push(total).push(n);
/// for part in parts {
///     args.push(part.slice(..n)?);
/// }
/// // SAFETY: `sum` was generated for this many parts, and stays below `n`.
/// unsafe { stream.launch(sum, LaunchConfig::for_elements(n), &args) }
/// # }
/// ```
#[derive(Default)]
pub struct ArgList<'a> {
    entries: Short<Entry>,
    /// Each value starts a word, which is aligned for any type that a kernel takes by value.
    words: Short<u128>,
    _borrows: PhantomData<&'a ()>,
}

/// An [`Argument`] whose value has been copied into [`ArgList::words`].
struct Entry {
    first_word: usize,
    size: usize,
    loan: Option<KeptLoan>,
    is_signal: bool,
}

impl<'a> ArgList<'a> {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the next argument.
    pub fn push(&mut self, arg: impl AsArgument + 'a) -> &mut Self {
        self.push_argument(arg.as_argument());
        self
    }

    fn push_argument(&mut self, argument: Argument<'_>) {
        let Argument { size, loan, is_signal, .. } = argument;
        // SAFETY: an argument borrows its value, or holds its address, and neither has padding.
        let bytes = unsafe { std::slice::from_raw_parts(argument.location().cast::<u8>(), size) };
        let first_word = self.words.len();
        self.words.resize(first_word + size.div_ceil(size_of::<u128>()), 0);
        bytemuck::cast_slice_mut(&mut self.words[first_word..])[..size].copy_from_slice(bytes);
        self.entries.push(Entry { first_word, size, loan: loan.map(Loan::keep), is_signal });
    }
}

impl sealed::Args for &ArgList<'_> {
    fn with<R>(&self, f: impl FnOnce(&[Argument<'_>], &mut [*mut c_void]) -> R) -> R {
        let arguments = self.entries.iter().map(|entry| Argument {
            value: self.words[entry.first_word..].as_ptr().cast(),
            size: entry.size,
            loan: entry.loan.as_ref().map(KeptLoan::as_loan),
            is_signal: entry.is_signal,
        });
        with_list(arguments, f)
    }
}

impl fmt::Debug for ArgList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ArgList").field("len", &self.entries.len()).finish_non_exhaustive()
    }
}

/// Arguments, and the buffers that the kernel finds through addresses in a
/// struct or a table. Those are ordered, kept alive and captured as the arguments are.
///
/// ```no_run
/// # use cuda_rt::{args::Reaching, *};
/// # fn demo(stream: &Stream, gather: &Kernel, pages: &[DeviceBuffer<f32>], out: &mut DeviceBuffer<f32>) -> Result<()> {
/// let table = stream.upload(&Vec::from_iter(pages.iter().map(DeviceBuffer::as_raw)))?;
/// let loans = Vec::from_iter(pages.iter().map(Loan::read));
/// let config = LaunchConfig::new(pages.len(), 256);
/// // SAFETY: `gather(float *out, const float *const *pages)` stays within the pages and `out`.
/// unsafe { stream.launch(gather, config, Reaching((out, &table), &loans)) }
/// # }
/// ```
#[derive(Debug)]
pub struct Reaching<'a, A>(pub A, pub &'a [Loan<'a>]);

/// Calls `f` with `arguments`, followed by an argument of no bytes for each of `loans`.
pub(super) fn with_loans<R>(
    arguments: &[Argument<'_>],
    loans: &[Loan<'_>],
    f: impl FnOnce(&[Argument<'_>]) -> R,
) -> R {
    let reached = loans.iter().map(|&loan| Argument { size: 0, ..Argument::lending(loan) });
    let all: Short<_> = arguments.iter().copied().chain(reached).collect();
    f(&all)
}

impl<A: Args> sealed::Args for Reaching<'_, A> {
    fn with<R>(&self, f: impl FnOnce(&[Argument<'_>], &mut [*mut c_void]) -> R) -> R {
        let Self(args, loans) = self;
        args.with(|arguments, pointers| with_loans(arguments, loans, |all| f(all, pointers)))
    }
}

static_assertions::assert_impl_all!(ArgList<'static>: Send, Sync);
