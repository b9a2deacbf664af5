//! Streams and events, on a GPU.

mod futures;
mod status;
mod streams;

use cuda_tests::Case;

pub fn cases() -> Vec<Case> {
    [futures::cases(), status::cases(), streams::cases()].concat()
}
