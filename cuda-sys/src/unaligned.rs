//! A field of a packed struct.

use std::fmt;

/// A field that a packed C struct puts at an address where Rust would not put a `T`.
///
/// Read and write it as `.0`. The compiler refuses to take a reference to that.
#[repr(C, packed)]
#[derive(Clone, Copy)]
pub struct Unaligned<T: Copy>(pub T);

impl<T: Copy + fmt::Debug> fmt::Debug for Unaligned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = self.0;
        value.fmt(f)
    }
}

impl<T: Copy + PartialEq> PartialEq for Unaligned<T> {
    fn eq(&self, other: &Self) -> bool {
        let (left, right) = (self.0, other.0);
        left == right
    }
}
