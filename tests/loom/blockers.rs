//! No permit is given while work within its scope may wait, from the raise to the device's passing it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use loom::sync::atomic::{AtomicU64, AtomicUsize};
use loom::thread;

use crate::track::blocker::table::{Kind, Scope, Table, WaitEnd};

/// One stream of device 0, which the device has run up to `reached`.
#[derive(Clone)]
struct End {
    stamp: u64,
    reached: Arc<AtomicU64>,
}

impl WaitEnd for End {
    fn stream_id(&self) -> u64 {
        1
    }

    fn ordinal(&self) -> usize {
        0
    }

    fn stamp(&self) -> u64 {
        self.stamp
    }

    fn is_known_reached(&self) -> bool {
        self.reached.load(SeqCst) >= self.stamp
    }

    fn is_reached(&self) -> bool {
        self.is_known_reached()
    }
}

#[test]
fn a_blocker_and_a_permit_exclude_each_other() {
    loom::model(|| {
        let table = Arc::new(Table::<End>::new());
        let inside = Arc::new(AtomicUsize::new(0));
        let visit = |inside: &AtomicUsize| {
            assert_eq!(inside.fetch_add(1, SeqCst), 0, "both are inside");
            inside.fetch_sub(1, SeqCst);
        };
        let gate = thread::spawn({
            let table = table.clone();
            let inside = inside.clone();
            move || {
                let serial = table.try_raise(0, Kind::Gate, 1)?;
                visit(&inside);
                table.lower(serial);
                Some(())
            }
        });
        let has_permit = table.try_permit(Scope::Device(0));
        if has_permit {
            visit(&inside);
            table.end_permit(Scope::Device(0));
        }
        assert!(gate.join().unwrap().is_some() || has_permit, "neither got in");
        assert!(table.is_clear(Scope::Frees));
    });
}

#[test]
fn a_new_wait_is_not_forgotten_with_the_passed_one_before_it() {
    loom::model(|| {
        let table = Arc::new(Table::new());
        let reached = Arc::new(AtomicU64::new(1));
        table.add_queued(End { stamp: 1, reached: reached.clone() });
        let second = End { stamp: 2, reached: reached.clone() };
        let waiter = thread::spawn({
            let table = table.clone();
            move || {
                let serial = table.try_raise(0, Kind::Wait, 1)?;
                table.add_queued(second);
                table.lower(serial);
                Some(())
            }
        });
        let has_permit = table.try_permit(Scope::Frees);
        let is_waiting = waiter.join().unwrap().is_some();
        assert_ne!(has_permit, is_waiting);
        assert_eq!(table.is_clear(Scope::Device(0)), !is_waiting);
        assert!(table.is_clear(Scope::Device(1)));
        reached.store(2, SeqCst);
        assert!(table.is_clear(Scope::Frees));
    });
}
