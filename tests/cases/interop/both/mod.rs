mod beside_captures;
mod default_streams;
mod in_foreign_captures;
mod loan_guards;

use std::time::Instant;

use cuda_rt::{Result, Stream};
use cuda_tests::rig::PATIENCE;

pub fn cases() -> Vec<cuda_tests::Case> {
    [
        beside_captures::cases(),
        default_streams::cases(),
        in_foreign_captures::cases(),
        loan_guards::cases(),
    ]
    .concat()
}

/// The bytes in use, as soon as they are no more than `expected`. The driver lets go of what a destroyed
/// graph has kept on a thread of its own.
fn used_once_graphs_are_gone(stream: &Stream, expected: usize) -> Result<usize> {
    let start = Instant::now();
    loop {
        stream.synchronize()?;
        let used = stream.device().pool().usage()?.used;
        if used <= expected || start.elapsed() > PATIENCE {
            return Ok(used);
        }
    }
}
