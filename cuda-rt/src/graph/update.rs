//! Replacing all of a graph's work.

use super::clusters::clusters_of;
use super::executable::Route;
use super::replay::ReplayCount;
use super::{Captured, Graph, OwnError};
use crate::base::error::{Error, Result};
use crate::stream::Stream;

/// How [`Graph::update`] went about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GraphUpdate {
    /// The shape was the same, so only parameters changed. This is the fast way.
    InPlace,
    /// The shape or a cluster size differed, so the graph was instantiated anew.
    Reinstantiated,
}

impl Graph {
    /// Replaces the graph's work by capturing again, as [`Stream::capture`] does.
    ///
    /// Replays that are already queued run the old work. On an error the graph is unchanged.
    ///
    /// # Errors
    /// Those of [`Stream::capture`], and [`InvalidInput`](crate::ErrorKind::InvalidInput) for a
    /// stream of another device.
    #[doc(alias = "cuGraphExecUpdate", alias = "cudaGraphExecUpdate")]
    pub fn update<R>(
        &mut self,
        stream: &Stream,
        work: impl FnOnce(&Stream) -> Result<R>,
    ) -> Result<(GraphUpdate, R)> {
        const CALL: &str = "Graph::update";
        self.check_stream(CALL, stream)?;
        let (mut captured, value) = Captured::run(stream, CALL, self.captured.pool.as_ref(), work)?;
        let count = ReplayCount::of(&captured)?;
        let clusters = clusters_of(&captured)?;
        let old_clusters = match self.clusters.take() {
            Some(known) => known,
            None => clusters_of(&self.captured)?,
        };
        let is_in_place =
            clusters == old_clusters && self.executable.update(&mut captured, CALL)?;
        if !is_in_place {
            *self = Self::new(captured, CALL)?;
            return Ok((GraphUpdate::Reinstantiated, value));
        }
        self.executable.route = Route::SourceNow;
        self.captured = captured;
        self.clusters = Some(clusters);
        self.count = count;
        *self.has_run.get_mut() = false;
        self.note_changed_uses();
        Ok((GraphUpdate::InPlace, value))
    }

    /// Like [`Graph::update`], for a closure that fails with an error type of your own.
    ///
    /// # Errors
    /// Those of `work` as they are, and the others of [`Graph::update`] converted.
    pub fn try_update<R, E: From<Error>>(
        &mut self,
        stream: &Stream,
        work: impl FnOnce(&Stream) -> Result<R, E>,
    ) -> Result<(GraphUpdate, R), E> {
        let mut own = OwnError::new();
        let outcome = self.update(stream, |stream| own.keep(work(stream)));
        own.restore(outcome)
    }
}
