//! How wide an interval must be, given how often it is looked at.
//!
//! A run that stops as soon as its interval clears the limit has had a chance to be wrong at every
//! pair. So its look at n pairs uses the one-sided level 5.5%/n in place of 5%. The tests show that
//! all looks up to the most repeats then add up to about 5% each way.

use std::sync::LazyLock;

use statrs::distribution::{ContinuousCDF, Normal, StudentsT};

use super::FEWEST_PAIRS;
use crate::config::MOST_REPEATS;
use crate::record::Run;

const LEVEL: f64 = 0.05;
const SHARED_LEVEL: f64 = 0.055;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Looks {
    /// The number of repeats was fixed beforehand.
    One,
    /// The run was judged after every pair, and could have stopped at any.
    Many,
}

/// Holds Student's t and the normal quantile for each number of pairs from `FEWEST_PAIRS` on.
type Quantiles = Vec<(f64, f64)>;

fn quantiles(level: fn(f64) -> f64) -> Quantiles {
    let at = |pairs: u64| {
        let (pairs, below) = (pairs as f64, 1.0 - level(pairs as f64));
        let student = StudentsT::new(0.0, 1.0, pairs - 1.0).ok()?;
        Some((student.inverse_cdf(below), Normal::standard().inverse_cdf(below)))
    };
    (FEWEST_PAIRS as u64..=MOST_REPEATS).filter_map(at).collect()
}

static OF_ONE: LazyLock<Quantiles> = LazyLock::new(|| quantiles(|_| LEVEL));
static OF_MANY: LazyLock<Quantiles> = LazyLock::new(|| quantiles(|pairs| SHARED_LEVEL / pairs));

impl Looks {
    pub fn at<'a>(runs: impl IntoIterator<Item = &'a Run>) -> Self {
        if runs.into_iter().any(|run| run.header.sequential) { Self::Many } else { Self::One }
    }

    /// Returns the multipliers for a standard error that was estimated from the pairs, and for one
    /// that follows from counts of calls.
    pub(super) fn multipliers(self, pairs: usize) -> Option<(f64, f64)> {
        let all: &Quantiles = if self == Self::One { &OF_ONE } else { &OF_MANY };
        let &(t, z) = all.get(pairs.checked_sub(FEWEST_PAIRS)?).or(all.last())?;
        Some((t, if self == Self::One { t } else { z }))
    }

    /// Pairs that all meet the limit can pass however they vary. Just at the limit, six do so by
    /// chance once in 64 runs.
    pub fn fewest_pairs_to_pass(self) -> usize {
        if self == Self::One { FEWEST_PAIRS } else { 6 }
    }

    /// A pass takes the pairs to vary by at least this share of the change that is allowed. Slices
    /// that follow each other are alike, so a few of them can look steadier than the machine is.
    pub(super) fn least_noise(self) -> f64 {
        if self == Self::One { 0.0 } else { 0.7 }
    }
}
