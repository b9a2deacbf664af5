//! When a future's work is likely to end, judged by the last waits on its stream.
//!
//! Waking a thread takes tens of microseconds. So a future polls without sleeping for a short
//! while: at its start, or just before its expected end if the stream's waits are regular, as the
//! steps of a decoding loop are.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use crate::base::time::SPIN;
use crate::base::time::futures::{LEAD, WORTH_A_FORECAST};

/// The usual wait, in microseconds. It leans to the shorter ones, since to be early costs little.
#[derive(Debug, Default)]
pub(crate) struct Forecast(AtomicU32);

impl Forecast {
    /// The [`Self::eager_ages`] of work that has no forecast.
    pub(super) const UNKNOWN: Range<Duration> = Duration::ZERO..SPIN;

    pub(super) fn learn(&self, waited: Duration) {
        let waited = waited.min(WORTH_A_FORECAST.end * 2).as_micros() as u32;
        let usual = self.0.load(Relaxed);
        let learnt = if waited <= usual { waited } else { usual + (waited - usual) / 4 };
        self.0.store(learnt, Relaxed);
    }

    /// The ages at which a future polls without sleeping.
    pub(super) fn eager_ages(&self) -> Range<Duration> {
        let usual = Duration::from_micros(self.0.load(Relaxed).into());
        if WORTH_A_FORECAST.contains(&usual) { usual - LEAD..usual + SPIN } else { Self::UNKNOWN }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(waits: impl IntoIterator<Item = u64>) -> Range<Duration> {
        let forecast = Forecast::default();
        for wait in waits {
            forecast.learn(Duration::from_micros(wait));
        }
        forecast.eager_ages()
    }

    #[test]
    fn regular_waits_are_polled_around_their_end() {
        let ages = after([500; 20]);
        assert!(ages.start > SPIN && ages.contains(&Duration::from_micros(500)), "{ages:?}");
    }

    #[test]
    fn one_short_wait_or_a_few_long_ones_end_the_forecast() {
        assert_eq!(after([500; 20].into_iter().chain([20])), Forecast::UNKNOWN);
        assert_eq!(after([500; 20].into_iter().chain([u64::MAX; 3])), Forecast::UNKNOWN);
    }
}
