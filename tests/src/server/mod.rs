//! What a busy server relies on. The stand-in and GPU suites both run these same cases.

mod captures;

use crate::Case;

pub fn cases() -> Vec<Case> {
    captures::cases()
}
