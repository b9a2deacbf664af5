//! Giving a resource back after its last use, without waiting for it.

use std::sync::Arc;

use super::resource::{Backing, Holder, Ledger};
use crate::device::{Device, Fence, chores, obstacle};
use crate::process;
use crate::stream::Turn;

/// Parks the release if it cannot be ordered now: during a capture of its home stream, inside a
/// callback, or after a failed call. So at worst it leaks.
#[inline]
pub(super) fn release(device: &Device, mut ledger: Ledger, backing: Backing) {
    if process::forked() {
        return std::mem::forget((ledger, backing));
    }
    let mut first = Vec::new();
    match (&backing, ledger.home()) {
        (Backing::Nothing, _) | (Backing::Pooled { .. }, None) => return,
        (&Backing::Pooled { address, bytes, free }, Some(home)) => {
            let readers = ledger.readers().iter().filter(|reader| reader.stream != home.stream);
            match last_uses(readers) {
                // A reader may be held by a wait, which the home stream may be about to satisfy.
                Some(readers) if !readers.is_empty() && !obstacle::is_clear() => {
                    ledger.forget_other_readers();
                    first = readers;
                }
                Some(readers)
                    if free_after(home, &readers, |turn| {
                        free(device, &home.stream, turn, address, bytes)
                    }) =>
                {
                    return;
                }
                _ => {}
            }
        }
        (Backing::Owned { .. }, _) => {
            if let Some(fences) = last_uses(ledger.holders()) {
                return chores::after(fences, move || drop(backing));
            }
        }
    }
    let device = device.clone();
    chores::later(first, move || release(&device, ledger, backing));
}

#[inline]
fn free_after(home: &Holder, readers: &[Arc<Fence>], free: impl FnOnce(&mut Turn<'_>)) -> bool {
    let Ok(_current) = home.stream.context().enter("drop") else { return false };
    let Some(mut turn) = home.stream.prompt_turn().filter(|turn| !turn.is_captured()) else {
        return false;
    };
    readers.iter().try_for_each(|reader| turn.wait(reader)).map(|()| free(&mut turn)).is_ok()
}

/// Fences behind the uses that may still run, or `None` if they cannot be had at once.
#[inline]
fn last_uses<'a>(holders: impl Iterator<Item = &'a Holder>) -> Option<Vec<Arc<Fence>>> {
    let mut fences = Vec::new();
    for holder in holders {
        let _current = holder.stream.context().enter("drop").ok()?;
        fences.extend(match &holder.mark {
            Some(mark) => (!mark.is_over()).then(|| mark.clone()),
            None => holder.stream.prompt_turn()?.busy_tail().ok()?,
        });
    }
    Some(fences)
}
