//! What arrives when: a pure function of the seed, the phases and the capacity.

mod deck;
mod feed;
mod offsets;
mod random;
#[cfg(test)]
pub mod tests;

use std::fmt::{self, Display};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub use feed::{Arrival, Fed, Feed};
pub use offsets::Spacing;
pub use random::{Dice, Purpose, Random};

use crate::digest;
use crate::error::{Error, Result};
use crate::units::{count, micros};
use crate::workload::{Arrivals, Length, Load, Phase, Workload};
use deck::{Dealer, Stock};
use offsets::Offsets;

/// In one repeat.
pub const MOST_CALLS: u64 = 10_000_000;

/// One pass over all phases. Cold and warm repeats are each numbered from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Repeat {
    pub state: State,
    pub repeat: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Cold,
    Warm,
}

impl Repeat {
    fn stream(self) -> u64 {
        self.repeat * 2 + u64::from(self.state == State::Cold)
    }
}

impl Display for Repeat {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", if self.state == State::Cold { "cold" } else { "warm" }, self.repeat)
    }
}

/// A phase with its share of capacity turned into a rate.
#[derive(Clone, Debug)]
pub struct PlannedPhase {
    pub name: String,
    pub pace: Pace,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    Open { calls: u64, length: Duration, spacing: Spacing, cap: Option<u64> },
    Closed { workers: u64, length: Length },
}

impl PlannedPhase {
    /// `None` for a share of capacity, while capacity is unknown.
    pub fn new(phase: &Phase, capacity: Option<f64>) -> Option<Self> {
        let cap = phase.concurrency;
        let at_rate = |rate: f64| {
            let (calls, length) = match phase.length {
                Length::Calls(calls) => (calls, Duration::from_secs_f64(calls as f64 / rate)),
                // Less a little, or 0.1 x 30 would count as a shade over 3 and make 4 calls.
                Length::Duration(length) => {
                    ((rate * length.as_secs_f64() - 1e-9).ceil().max(1.0) as u64, length)
                }
            };
            let even = phase.arrivals == Arrivals::Even;
            let spacing = if even { Spacing::Even(rate) } else { Spacing::Poisson(rate) };
            Pace::Open { calls, length, spacing, cap }
        };
        let pace = match (phase.load, phase.length) {
            (Load::Rate(rate), _) => at_rate(rate),
            (Load::Share(percent), _) => at_rate((capacity? * percent / 100.0).max(1e-6)),
            (Load::Burst(calls), Length::Duration(length)) => {
                Pace::Open { calls, length, spacing: Spacing::AtOnce, cap }
            }
            (Load::Burst(calls), Length::Calls(_)) => {
                Pace::Open { calls, length: Duration::ZERO, spacing: Spacing::AtOnce, cap }
            }
            (Load::Closed, length) => Pace::Closed { workers: cap.unwrap_or(1), length },
        };
        Some(Self { name: phase.name.clone(), pace })
    }

    /// `None` where that depends on the server, or on a capacity that is unknown.
    pub fn calls_of(phase: &Phase, capacity: Option<f64>) -> Option<u64> {
        match phase.length {
            Length::Calls(calls) => Some(calls),
            Length::Duration(_) => Self::new(phase, capacity)?.calls(),
        }
    }

    pub fn calls(&self) -> Option<u64> {
        match self.pace {
            Pace::Open { calls, .. } | Pace::Closed { length: Length::Calls(calls), .. } => {
                Some(calls)
            }
            Pace::Closed { .. } => None,
        }
    }

    pub fn length(&self) -> Option<Duration> {
        match self.pace {
            Pace::Open { length, .. } | Pace::Closed { length: Length::Duration(length), .. } => {
                Some(length)
            }
            Pace::Closed { .. } => None,
        }
    }

    /// Calls a second, where they arrive at a set rate whatever the server does.
    pub fn rate(&self) -> Option<f64> {
        match self.pace {
            Pace::Open { spacing: Spacing::Even(rate) | Spacing::Poisson(rate), .. } => Some(rate),
            _ => None,
        }
    }

    pub fn is_paced(&self) -> bool {
        self.rate().is_some()
    }
}

#[derive(Clone)]
pub struct Schedule {
    pub seed: u64,
    pub phases: Vec<PlannedPhase>,
    /// In the order that they run.
    pub repeats: Vec<Repeat>,
    stocks: Vec<Stock>,
}

impl Schedule {
    /// `prompts` says how many each class has.
    pub fn new(workload: &Workload, capacity: Option<f64>, prompts: &[usize]) -> Result<Self> {
        let planned = workload.phases.iter().map(|phase| PlannedPhase::new(phase, capacity));
        let phases: Vec<_> = planned
            .collect::<Option<_>>()
            .ok_or_else(|| Error::input("a phase needs the server's capacity, which is unknown"))?;
        let calls = phases.iter().filter_map(PlannedPhase::calls).fold(0, u64::saturating_add);
        if calls > MOST_CALLS {
            return Err(Error::input(format!("one repeat would make {} calls", count(calls)))
                .at(workload.origin("phase"))
                .help(format!("lower the load or the length, to at most {}", count(MOST_CALLS))));
        }
        let numbered = |state, times| (1..=times).map(move |repeat| Repeat { state, repeat });
        let repeats = numbered(State::Cold, workload.repeats.cold)
            .chain(numbered(State::Warm, workload.repeats.warm))
            .collect();
        Ok(Self::of(workload, prompts, phases, repeats))
    }

    pub fn of(
        workload: &Workload,
        prompts: &[usize],
        phases: Vec<PlannedPhase>,
        repeats: Vec<Repeat>,
    ) -> Self {
        let total: f64 = workload.classes.iter().map(|class| class.share).sum();
        let stocks = workload.classes.iter().zip(prompts);
        let stocks =
            stocks.map(|(class, &prompts)| Stock { share: class.share / total, prompts }).collect();
        Self { seed: workload.seed, phases, repeats, stocks }
    }

    fn prompts(&self) -> usize {
        self.stocks.iter().map(|stock| stock.prompts).sum()
    }

    /// In one repeat, where that does not depend on the server's speed.
    pub fn calls(&self) -> Option<u64> {
        self.phases.iter().map(PlannedPhase::calls).sum()
    }

    /// Covers every planned arrival and its prompt, so equal hashes mean equal load.
    pub fn sha256(&self, prompts_sha256: &str) -> String {
        let mut hasher = Sha256::new_with_prefix(prompts_sha256);
        let mut add =
            |words: &[u64]| words.iter().for_each(|word| hasher.update(word.to_le_bytes()));
        for &repeat in &self.repeats {
            let mut deck = self.deck(repeat);
            for (index, phase) in self.phases.iter().enumerate() {
                let (closed, limit) = match phase.pace {
                    Pace::Open { cap, .. } => (0, cap.unwrap_or(0)),
                    Pace::Closed { workers, .. } => (1, workers),
                };
                let (calls, length) = (phase.calls(), phase.length().map(micros));
                add(&[repeat.stream(), closed, limit, calls.unwrap_or(0), length.unwrap_or(0)]);
                self.offsets(repeat, index).for_each(|offset| add(&[micros(offset)]));
                (0..calls.unwrap_or(self.prompts() as u64))
                    .for_each(|_| add(&[deck.deal().1 as u64]));
            }
        }
        digest::finish(hasher)
    }

    pub fn dice(&self, repeat: Repeat) -> Dice {
        Dice { seed: self.seed, stream: repeat.stream() }
    }

    /// Empty for a closed loop.
    fn offsets(&self, repeat: Repeat, phase: usize) -> Offsets {
        let random = Random::new(self.seed, Purpose::Arrivals, [repeat.stream(), phase as u64]);
        match self.phases[phase].pace {
            Pace::Open { calls, length, spacing, .. } => {
                Offsets::new(spacing, calls, length, random)
            }
            Pace::Closed { .. } => Offsets::new(Spacing::AtOnce, 0, Duration::ZERO, random),
        }
    }

    /// Each repeat takes up the deck where the one before it is planned to stop.
    fn deck(&self, repeat: Repeat) -> Dealer {
        let even_share = || self.prompts().div_ceil(self.repeats.len().max(1)) as u64;
        let earlier = self.repeats.iter().filter(|&&other| other < repeat).count() as u64;
        Dealer::new(
            self.seed,
            repeat.stream(),
            &self.stocks,
            earlier * self.calls().unwrap_or_else(even_share),
        )
    }
}
