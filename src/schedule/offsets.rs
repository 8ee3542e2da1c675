//! When the calls of an open-loop phase arrive, counted from the phase's start.

use std::time::Duration;

use super::random::Random;

/// Rates are in calls a second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Spacing {
    AtOnce,
    Even(f64),
    /// A Poisson process given its count, so that chance moves the gaps but not the load.
    Poisson(f64),
}

pub struct Offsets {
    spacing: Spacing,
    calls: u64,
    length: Duration,
    issued: u64,
    /// The share of the phase that lies after the latest arrival.
    rest: f64,
    random: Random,
}

impl Offsets {
    pub fn new(spacing: Spacing, calls: u64, length: Duration, random: Random) -> Self {
        Self { spacing, calls, length, issued: 0, rest: 1.0, random }
    }
}

impl Iterator for Offsets {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        let left = self.calls.checked_sub(self.issued).filter(|&left| left > 0)?;
        let seconds = match self.spacing {
            Spacing::AtOnce => 0.0,
            Spacing::Even(rate) => self.issued as f64 / rate,
            Spacing::Poisson(_) => {
                // The earliest of `left` uniform points in what remains of the phase.
                self.rest *= libm::pow(self.random.unit(), 1.0 / left as f64);
                (1.0 - self.rest) * self.length.as_secs_f64()
            }
        };
        self.issued += 1;
        Some(Duration::from_micros((seconds * 1e6).round() as u64))
    }
}
