//! The bodies of conditional nodes, and the buffers that may outlive one.
//!
//! The host runs a body's closure once, and the device runs its work any number of times. So after
//! `x = f(x)` the host has the new buffer even if the body is skipped, and a loop's later rounds read
//! the old one. We cannot see the user's variables. So no new buffer may outlive a loop's body, and one
//! may outlive a branch only if nothing suggests that it took another's place.

use cuda_sys::driver::{CUgraph, CUgraphNode};

use crate::base::error::{Error, Result};
use crate::base::process::Raw;
use crate::memory::temporaries::CaptureMemory;
use crate::stream::capture::{Handles, Mark, Session, with};

/// How often the device may run a body.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BodyKind {
    /// Once or not at all.
    Branch,
    Loop,
}

/// A conditional node whose body is being captured. Unless it is ended, the capture fails.
pub(super) struct Body {
    outer: CUgraph,
    outer_scope: u64,
    node: CUgraphNode,
    start: Mark,
}

/// Stops capturing into the current graph, and goes on in the body of a node.
///
/// # Safety
/// `add_node` is given a graph and the nodes to follow. It returns a conditional node there, which is
/// new or the only one of those nodes, and one of its bodies.
pub(super) unsafe fn begin_body(
    call: &'static str,
    add_node: impl FnOnce(CUgraph, &[CUgraphNode]) -> Result<(CUgraphNode, CUgraph)>,
) -> Result<Body> {
    with(call, |session| {
        session.unfinished_bodies += 1;
        let (outer, after) = session.streams.join(call)?;
        session.stop(call)?;
        let (node, body) = add_node(outer, &after)?;
        session.streams.start(call, Some((body, &[])))?;
        session.bodies.push(Raw::new(body));
        let is_new_node = after != [node];
        if is_new_node && !session.uses.in_body() {
            session.extras.get::<CaptureMemory>().buffers.begin_conditional(after);
        }
        session.open_bodies.push(Handles::default());
        let start = session.uses.mark();
        Ok(Body { outer, outer_scope: session.uses.switch_scope(None), node, start })
    })
}

impl Body {
    /// Goes on capturing after the node.
    pub(super) fn end(self, call: &'static str, kind: BodyKind) -> Result<()> {
        with(call, |session| {
            self.check_survivors(session, call, kind)?;
            // This fails if any segment has, so the session still owns the outer graph afterwards.
            session.stop(call)?;
            session.streams.start(call, Some((self.outer, &[self.node])))?;
            session.uses.switch_scope(Some(self.outer_scope));
            session.unfinished_bodies -= 1;
            Ok(())
        })
    }

    fn check_survivors(
        &self,
        session: &mut Session,
        call: &'static str,
        kind: BodyKind,
    ) -> Result<()> {
        let handles = session.open_bodies.pop().unwrap_or_default();
        let survivors =
            session.extras.get::<CaptureMemory>().buffers.outliving_body(session.uses.scope());
        if survivors.is_empty() {
            return Ok(());
        }
        let older_sizes = session.uses.sizes_of_older_buffers_used(self.start);
        for survivor in survivors {
            let harm = if kind == BodyKind::Loop {
                "later rounds would not see it, as they do after `x = f(x)` outside a capture"
            } else if handles.has_dropped_older || older_sizes.contains(&survivor.bytes) {
                "it may take another's place, as in `x = f(x)`, even when the body is skipped"
            } else if survivor.has_reused_bytes {
                "a temporary of this conditional would overwrite it"
            } else {
                continue;
            };
            let why = format!(
                "a buffer of {} bytes was allocated in the body and outlives it, but {harm}; \
                 allocate the buffer before the conditional or with `Stream::eagerly`, and copy \
                 into it",
                survivor.bytes
            );
            return Err(Error::capture(call, why));
        }
        Ok(())
    }
}
