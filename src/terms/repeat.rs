//! One pass over the phases of a workload.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

/// One repeat may have at most this many calls.
pub const MOST_CALLS: u64 = 10_000_000;
/// A verdict on recovery needs this many calls. If all are timely, the timely share is at least 95%
/// with 95% confidence.
pub const FEWEST_JUDGED_CALLS: usize = 59;

/// A repeat is one pass over all phases. Cold and warm repeats are each numbered from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Repeat {
    pub state: CacheState,
    pub repeat: u64,
}

impl Repeat {
    pub fn stream(self) -> u64 {
        self.repeat * 2 + u64::from(self.state == CacheState::Cold)
    }
}

impl Display for Repeat {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.state == CacheState::Cold { "cold" } else { "warm" };
        write!(out, "{state} {}", self.repeat)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CacheState {
    Cold,
    Warm,
}
