//! Host memory that device work uses directly, and hints for managed memory.
//!
//! | To | Use |
//! |---|---|
//! | copy parts of pinned memory, in a graph too, or let a kernel read and write it | [`HostBuffer`] |
//! | do so with a `Vec` or a mapping that you own | [`HostBuffer::register`] |
//! | read such memory in stream order, at each replay too | [`Stream::read_in_callback`] |
//! | read a file that is mapped read-only | [`ReadOnlyBuffer`] |
//! | move managed memory before it is needed | [`Stream::prefetch`], [`ManagedBuffer::advise`] |
//!
//! [`Stream::read_in_callback`]: crate::Stream::read_in_callback
//! [`Stream::prefetch`]: crate::Stream::prefetch
//! [`ManagedBuffer::advise`]: crate::ManagedBuffer::advise

mod buffer;
mod callback;
mod hints;
mod read_only;
mod registration;

pub use buffer::HostBuffer;
pub use hints::{Advice, Location};
pub use read_only::ReadOnlyBuffer;
#[cfg(all(feature = "ipc", target_os = "linux"))]
pub(crate) use registration::{HostAccess, register};
