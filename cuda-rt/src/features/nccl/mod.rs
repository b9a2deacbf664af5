//! Collectives between GPUs and machines, with NCCL.
//!
//! ```no_run
#![doc = include_str!("../../../examples/all_reduce.rs")]
//! ```
//!
//! Each rank is a process or a thread with a GPU of its own. It needs NCCL 2.27 or later.
//!
//! All ranks make the same calls in the same order, with the same types and lengths. Nothing can check
//! that. Ranks that disagree get wrong data or a time-out, but none touches memory beyond its own
//! buffers. For that, this feature sets `NCCL_GRAPH_REGISTER=0` when the program starts. If you set that
//! variable to 1 yourself, captured operations may be faster, and you answer for the ranks' lengths.
//!
//! # When a peer is lost
//! A communicator *fails* when NCCL reports an error, or when the device has been in one collective for
//! longer than the time limit. This rank's own work before the collective does not count. Within a
//! further 2 s all its unfinished collectives are aborted, and leave wrong data. Another communicator
//! that has queued work on that data fails too, so that its peers do not get the data.
//!
//! These then fail on every thread, usually with [`PeerLost`](crate::ErrorKind::PeerLost):
//!
//! | What | Until |
//! |---|---|
//! | The communicator's calls, and replays of its graphs | For ever |
//! | Any read of what those collectives wrote, or of what was computed from that: a download, a mapping, or new work. A kernel or a replay counts as reading all that it writes | A fill, an upload, a copy or a collective has overwritten the bytes |
//! | An event or a span that follows such work on its stream, and its future | For ever |
//! | A wait for such a stream or for the device, and a new event on such a stream | The communicator is dropped, and either this thread has had the error or the program has gone on to new work there |
//!
//! All other buffers and streams go on working. To recover, drop the communicator and the graphs that ran
//! on the lost data, and overwrite or drop the spoiled buffers.

mod beacon;
mod checked;
mod communicator;
mod handle;
mod id;
mod op;
mod setup;
mod status;
mod watchdog;

pub use communicator::Communicator;
pub use id::UniqueId;
pub use op::{Element, Op, Reduce};
