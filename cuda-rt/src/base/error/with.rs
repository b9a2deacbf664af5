//! An error that gives a value back.

use std::fmt;

use super::Error;

/// The [`Error`] of a call that took a value of yours, with that value. `?` keeps only the error.
pub struct ErrorWith<V> {
    error: Error,
    value: Option<V>,
}

impl<V> ErrorWith<V> {
    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The value, unless the device may still be using it.
    pub fn into_value(self) -> Option<V> {
        self.value
    }
}

impl Error {
    pub(crate) fn giving_back<V>(self, value: Option<V>) -> ErrorWith<V> {
        ErrorWith { error: self, value }
    }
}

impl<V> From<ErrorWith<V>> for Error {
    fn from(failed: ErrorWith<V>) -> Self {
        failed.error
    }
}

impl<V> fmt::Debug for ErrorWith<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<V> fmt::Display for ErrorWith<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<V> std::error::Error for ErrorWith<V> {}
