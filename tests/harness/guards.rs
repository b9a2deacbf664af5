//! Copies through guards, each ending its guards in another way, for the soak and the random sequences.

use cuda_rt::{Loan, Result, Stream, View};

use crate::raw::foreign_copy;

/// What becomes of the guards of a copy.
#[derive(Clone, Copy, Debug)]
pub enum Ending {
    /// They are dropped in the order in which they were made.
    Dropped,
    Forgotten,
    /// The copy passes through a temporary, whose guard has gone by then.
    AddressKept,
}

pub const ENDINGS: [Ending; 3] = [Ending::Dropped, Ending::Forgotten, Ending::AddressKept];

/// Copies `from` to `to`, which has the same length, by foreign work.
pub fn lent_copy(stream: &Stream, to: View<u32>, from: View<u32>, ending: Ending) -> Result<()> {
    let len = from.len();
    let to = stream.loan(Loan::write_shared(to))?;
    let from = stream.loan(Loan::read(from))?;
    if matches!(ending, Ending::AddressKept) {
        let mut temporary = stream.alloc::<u32>(len)?;
        let address = stream.loan(Loan::write(&mut temporary))?.address();
        foreign_copy(stream, address, from.address(), len)?;
        return foreign_copy(stream, to.address(), address, len);
    }
    foreign_copy(stream, to.address(), from.address(), len)?;
    if matches!(ending, Ending::Forgotten) {
        std::mem::forget([to, from]);
    } else {
        drop(to);
        drop(from);
    }
    Ok(())
}

/// Has another thread begin a capture, queue `work` in it, forget the guard and exit.
pub fn forget_a_capture(stream: &Stream, work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    let forget = || {
        std::mem::forget(stream.begin_capture()?);
        work()
    };
    // Only a join waits for the thread's destructors.
    std::thread::scope(|scope| scope.spawn(forget).join()).expect("the thread should not panic")
}
