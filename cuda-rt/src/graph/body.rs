//! The bodies of conditional nodes, and the buffers that may outlive one.
//!
//! The host runs a body's closure once, and the device runs its work any number of times. So after
//! `x = f(x)` the host has the new buffer even if the body is skipped, and a loop's later rounds read
//! the old one. We cannot see the user's variables. So no new buffer may outlive a loop's body, and one
//! may outlive a branch only if nothing suggests that it took another's place.

use cuda_sys::driver::{CUgraph, CUgraphNode};

use crate::base::error::{Error, Result};
use crate::memory::temporaries::CaptureMemory;
use crate::stream::capture::{self, Frontier, OpenBody, Session};

/// How often the device may run a body.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BodyKind {
    /// Once or not at all.
    Branch,
    Loop,
}

/// Stops capturing into the current graph, and goes on in the body of a conditional node.
///
/// # Safety
/// As for [`Session::begin_body`].
pub(super) unsafe fn begin_body(
    call: &'static str,
    add_node: impl FnOnce(&Frontier) -> Result<(CUgraphNode, CUgraph)>,
) -> Result<OpenBody> {
    capture::with(call, |session| {
        // SAFETY: the caller's promise.
        let mut body = unsafe { session.begin_body(call, add_node) }?;
        if let Some(start) = body.outermost_start.take() {
            session.extras.get::<CaptureMemory>().buffers.begin_conditional(start);
        }
        Ok(body)
    })
}

/// Goes on capturing after the body's node, unless a buffer outlives the body that must not.
pub(super) fn end_body(call: &'static str, body: OpenBody, kind: BodyKind) -> Result<()> {
    capture::with(call, |session| {
        check_survivors(call, session, &body, kind)?;
        session.end_body(call, body)
    })
}

fn check_survivors(
    call: &'static str,
    session: &mut Session,
    body: &OpenBody,
    kind: BodyKind,
) -> Result<()> {
    let scope = session.uses.scope();
    let survivors = session.extras.get::<CaptureMemory>().buffers.outliving_body(scope);
    if survivors.is_empty() {
        return Ok(());
    }
    let older_sizes = session.uses.sizes_of_older_buffers_used(body.start);
    let has_dropped_older = session.body_has_dropped_older_buffer();
    for survivor in survivors {
        let harm = if kind == BodyKind::Loop {
            "later rounds would not see it, as they do after `x = f(x)` outside a capture"
        } else if has_dropped_older || older_sizes.contains(&survivor.bytes) {
            "it may take another's place, as in `x = f(x)`, even when the body is skipped"
        } else if survivor.has_reused_bytes {
            "a temporary of this conditional would overwrite it"
        } else {
            continue;
        };
        let why = format!(
            "a buffer of {} bytes was allocated in the body and outlives it, but {harm}; \
             allocate the buffer before the conditional or with `Stream::eagerly`, and copy into it",
            survivor.bytes
        );
        return Err(Error::capture(call, why));
    }
    Ok(())
}
