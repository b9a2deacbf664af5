//! Which part of a free block its owner may still be using.
//!
//! A freed block joins the idle memory beside it, so that its stream can have all of that at once. If
//! the stream is then held, the idle part must not be lost to the others.

use super::{Block, BlockId, Heap, LastUse};

/// The smallest range that has some addresses. It is empty unless `start < end`.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Hull {
    start: u64,
    end: u64,
}

impl Hull {
    /// What is in use of a block that is freed with `last_use`.
    #[inline]
    pub(super) fn of(block: &Block, last_use: LastUse) -> Self {
        if last_use.stamp == 0 {
            return Self::default();
        }
        Self { start: block.address, end: block.end() }
    }

    #[inline]
    fn within(block: &Block) -> Self {
        Self {
            start: block.in_use.start.max(block.address),
            end: block.in_use.end.min(block.end()),
        }
    }

    #[inline]
    fn is_empty(self) -> bool {
        self.start >= self.end
    }

    /// Adds what is in use of a free block.
    #[inline]
    pub(super) fn add(&mut self, block: &Block) {
        let other = Self::within(block);
        if self.is_empty() {
            *self = other;
        } else if !other.is_empty() {
            self.start = self.start.min(other.start);
            self.end = self.end.max(other.end);
        }
    }
}

impl Heap {
    /// Lets every stream have the parts of owned blocks that no last use touches.
    pub(crate) fn disown_idle_parts(&mut self) {
        let owned = self.owned.keys().flat_map(|&owner| self.free_blocks(owner));
        for id in Vec::from_iter(owned) {
            self.disown_idle_parts_of(id);
        }
    }

    fn disown_idle_parts_of(&mut self, mut id: BlockId) {
        let block = self.blocks[id];
        let in_use = Hull::within(&block);
        let last_use = self.unlist(id);
        if in_use.is_empty() {
            self.free(id, LastUse::NONE);
            return;
        }
        if in_use.end < block.end() {
            let idle = self.split(id, (in_use.end - block.address) as usize);
            self.free(idle, LastUse::NONE);
        }
        if in_use.start > block.address {
            let idle = id;
            id = self.split(idle, (in_use.start - block.address) as usize);
            self.free(idle, LastUse::NONE);
        }
        self.list(id, last_use);
    }
}
