//! Which streams use a resource, and what a new use must wait for. No FFI here.
//!
//! Invariant: every unfinished use is ordered before the tail of a holder (the home or a reader),
//! and before that holder's mark if it has one. Every reader is ordered after the last write.

/// How work uses a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    Read,
    Write,
}

/// A stream `S` with unfinished uses. With a mark `M`, they all come before that.
#[derive(Clone, Debug)]
pub(crate) struct Holder<S, M> {
    pub(crate) stream: S,
    pub(crate) mark: Option<M>,
}

#[derive(Debug)]
pub(crate) struct Ledger<S, M> {
    /// The last writer.
    home: Option<Holder<S, M>>,
    readers: Vec<Holder<S, M>>,
}

impl<S, M> Default for Ledger<S, M> {
    fn default() -> Self {
        Self { home: None, readers: Vec::new() }
    }
}

impl<S: Clone + PartialEq, M: Clone> Ledger<S, M> {
    pub(crate) fn at_home(stream: S) -> Self {
        Self { home: Some(Holder { stream, mark: None }), readers: Vec::new() }
    }

    pub(crate) fn home(&self) -> Option<&Holder<S, M>> {
        self.home.as_ref()
    }

    pub(crate) fn readers(&self) -> &[Holder<S, M>] {
        &self.readers
    }

    pub(crate) fn holders(&self) -> impl Iterator<Item = &Holder<S, M>> {
        self.home.iter().chain(&self.readers)
    }

    /// Prepares a use on `stream`, calling `wait` for each holder that it must follow. If a wait
    /// fails, the ledger is unchanged.
    pub(crate) fn acquire<E>(
        &mut self,
        stream: &S,
        access: Access,
        wait: impl FnMut(&Holder<S, M>) -> Result<(), E>,
    ) -> Result<(), E> {
        let elsewhere = |holder: &&Holder<S, M>| holder.stream != *stream;
        let holder = || Holder { stream: stream.clone(), mark: None };
        if access == Access::Write {
            self.holders().filter(elsewhere).try_for_each(wait)?;
            self.readers.clear();
            self.home = Some(holder());
        } else if let Some(reader) = self.readers.iter_mut().find(|reader| reader.stream == *stream)
        {
            reader.mark = None;
        } else if !self
            .home
            .as_ref()
            .is_some_and(|home| home.stream == *stream && home.mark.is_none())
        {
            self.home.iter().filter(elsewhere).try_for_each(wait)?;
            self.readers.push(holder());
        }
        Ok(())
    }

    /// Notes that all uses on `stream` so far come before `mark`.
    pub(crate) fn mark(&mut self, stream: &S, mark: &M) {
        for holder in self.home.iter_mut().chain(&mut self.readers) {
            if holder.stream == *stream && holder.mark.is_none() {
                holder.mark = Some(mark.clone());
            }
        }
    }

    /// Drops the readers on other streams than home. The caller waits for them.
    pub(crate) fn forget_other_readers(&mut self) {
        let home = self.home.as_ref().map(|home| &home.stream);
        self.readers.retain(|reader| Some(&reader.stream) == home);
    }

    /// Drops the readers whose streams have finished for good.
    pub(crate) fn forget_readers(&mut self, spent: impl Fn(&S) -> bool) {
        self.readers.retain(|reader| !spent(&reader.stream));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STREAMS: usize = 3;

    /// The set of uses that the tail of a stream, or a mark, follows.
    type Follows = u32;

    #[derive(Clone, Copy, Debug)]
    enum Step {
        Use(usize, Access),
        Mark(usize),
    }

    /// Returns how many waits the steps needed.
    fn check(steps: &[Step]) -> usize {
        let mut ledger = Ledger::<usize, Follows>::default();
        let mut tails: [Follows; STREAMS] = [0; STREAMS];
        let (mut all, mut writes, mut waits) = (0, 0, 0);
        for (at, &step) in steps.iter().enumerate() {
            match step {
                Step::Mark(stream) => ledger.mark(&stream, &tails[stream]),
                Step::Use(stream, access) => {
                    let wait = |holder: &Holder<usize, Follows>| {
                        tails[stream] |= holder.mark.unwrap_or(tails[holder.stream]);
                        waits += 1;
                        Ok::<(), ()>(())
                    };
                    ledger.acquire(&stream, access, wait).unwrap();
                    let conflicts = if access == Access::Write { all } else { writes };
                    assert_eq!(tails[stream] & conflicts, conflicts, "a race in {steps:?}");
                    tails[stream] |= 1 << at;
                    all |= 1 << at;
                    writes |= Follows::from(access == Access::Write) << at;
                }
            }
            let covered = ledger
                .holders()
                .fold(0, |set, holder| set | holder.mark.unwrap_or(tails[holder.stream]));
            assert_eq!(covered & all, all, "a free could overtake a use in {steps:?}");
        }
        waits
    }

    #[test]
    fn every_sequence_of_six_steps_on_three_streams_is_ordered() {
        let choices: Vec<_> = (0..STREAMS)
            .flat_map(|s| [Step::Use(s, Access::Read), Step::Use(s, Access::Write), Step::Mark(s)])
            .collect();
        for number in 0..choices.len().pow(6) {
            check(
                &[0, 1, 2, 3, 4, 5]
                    .map(|digit| choices[number / choices.len().pow(digit) % choices.len()]),
            );
        }
    }

    #[test]
    fn only_the_first_read_on_another_stream_waits() {
        let [write, read, other] = [(0, Access::Write), (0, Access::Read), (1, Access::Read)]
            .map(|(s, a)| Step::Use(s, a));
        assert_eq!(check(&[write, read, write, read]), 0);
        assert_eq!(check(&[write, other, other, read, other]), 1);
    }

    #[test]
    fn a_failed_wait_changes_nothing() {
        let mut ledger = Ledger::<usize, ()>::at_home(0);
        for access in [Access::Read, Access::Write] {
            assert_eq!(ledger.acquire(&1, access, |_| Err("failed")), Err("failed"));
            assert_eq!(ledger.holders().map(|holder| holder.stream).collect::<Vec<_>>(), [0]);
        }
    }
}
