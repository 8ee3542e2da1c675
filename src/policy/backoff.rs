//! How long to wait before a retry.

use std::time::Duration;

use serde::Serialize;

/// The four jitters, where v = min(cap, base * 2^retries).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Jitter {
    /// v
    None,
    /// Uniform from 0 to v.
    Full,
    /// Uniform from v / 2 to v.
    Equal,
    /// Uniform from base to three times the previous wait, then capped.
    Decorrelated,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Backoff {
    pub base: Duration,
    pub cap: Duration,
    pub jitter: Jitter,
}

impl Backoff {
    /// The wait after `retries` earlier retries. `chance` is uniform between 0 and 1.
    pub fn wait(&self, retries: u32, previous: Option<Duration>, chance: f64) -> Duration {
        let doubled = self.base.saturating_mul(2u32.saturating_pow(retries)).min(self.cap);
        let between =
            |low: Duration, high: Duration| low + high.saturating_sub(low).mul_f64(chance);
        match self.jitter {
            Jitter::None => doubled,
            Jitter::Full => between(Duration::ZERO, doubled),
            Jitter::Equal => between(doubled / 2, doubled),
            Jitter::Decorrelated => {
                between(self.base, previous.unwrap_or(self.base) * 3).min(self.cap)
            }
        }
    }
}
