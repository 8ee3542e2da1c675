//! Latency histograms and their percentiles.

use std::borrow::Cow;

use hdrhistogram::Histogram;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Serialize, Serializer};

use crate::units::{millis, time_ms};

/// The value of a percentile. When all calls are ranked, it can fall on an unanswered one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Latency {
    Ms(f64),
    Unanswered,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Distribution {
    pub count: u64,
    pub mean: Latency,
    pub p50: Latency,
    pub p90: Latency,
    pub p95: Latency,
    pub p99: Latency,
    pub max: Latency,
}

/// Each point holds a percentile, in percent, and its latency.
pub type Curve = Vec<(f64, Latency)>;

/// A histogram takes about 100 KB however little it holds, so this many times are kept in a list.
const MOST_LISTED: usize = 2048;

#[derive(Clone, Debug, Default)]
pub struct Times {
    listed: Vec<u64>,
    /// The histogram keeps three significant digits, and grows to fit so that no value is clipped.
    histogram: Option<Histogram<u64>>,
    /// Holds how long each call had waited when the user interrupted the run.
    interrupted_us: Vec<u64>,
    sum_us: u128,
    max_us: u64,
}

/// The times in order, followed by the calls that were not answered.
struct Ranking<'a> {
    times: &'a Times,
    sorted: Vec<u64>,
    /// Holds the number of answers that were faster than each interrupted call's wait, ascending.
    interrupted_after: Vec<u64>,
    count: u64,
}

impl Times {
    pub fn add(&mut self, micros: Option<u64>) {
        micros.into_iter().for_each(|micros| self.add_many(micros, 1));
    }

    pub fn add_many(&mut self, micros: u64, times: u64) {
        self.sum_us += u128::from(micros) * u128::from(times);
        self.max_us = self.max_us.max(micros);
        // The histogram can grow to half the range of a u64, far beyond any real duration.
        let micros = micros.min(u64::MAX >> 2);
        if self.histogram.is_none() && times <= (MOST_LISTED - self.listed.len()) as u64 {
            return self.listed.extend((0..times).map(|_| micros));
        }
        let histogram =
            self.histogram.get_or_insert_with(|| Histogram::new(3).expect("3 digits are valid"));
        let listed = std::mem::take(&mut self.listed).into_iter().map(|micros| (micros, 1));
        for (micros, times) in listed.chain([(micros, times)]) {
            histogram.record_n(micros, times).expect("the histogram grows");
        }
    }

    /// Adds the gaps of one answer. A run has as many of them as tokens, so this has a fast path.
    pub fn add_all(&mut self, times_us: &[u32]) {
        let Some(histogram) = &mut self.histogram else {
            return times_us.iter().for_each(|&micros| self.add_many(micros.into(), 1));
        };
        for micros in times_us.iter().copied().map(u64::from) {
            (self.sum_us, self.max_us) =
                (self.sum_us + u128::from(micros), self.max_us.max(micros));
            histogram.record(micros).expect("the histogram grows");
        }
    }

    /// Adds the times of `other`, as precisely as it has kept them.
    pub fn absorb(&mut self, other: &Self) {
        let (sum_us, max_us) = (self.sum_us + other.sum_us, self.max_us.max(other.max_us));
        other.listed.iter().for_each(|&micros| self.add_many(micros, 1));
        for bucket in other.histogram.iter().flat_map(Histogram::iter_recorded) {
            self.add_many(bucket.value_iterated_to(), bucket.count_at_value());
        }
        self.interrupted_us.extend(&other.interrupted_us);
        (self.sum_us, self.max_us) = (sum_us, max_us);
    }

    /// Returns the time of this rank, from 1. A rank beyond the recorded times is unanswered.
    pub fn at_rank(&self, rank: u64) -> Latency {
        Ranking::of(self, 0).at(rank)
    }

    /// Notes that one of the unanswered calls was still open, after `micros`, at an interruption.
    pub fn add_interrupted(&mut self, micros: u64) {
        self.interrupted_us.push(micros);
    }

    pub fn count(&self) -> u64 {
        self.histogram.as_ref().map_or(self.listed.len() as u64, Histogram::len)
    }

    pub fn distribution(&self) -> Option<Distribution> {
        self.with_unanswered(0)
    }

    /// Returns the distribution with `unanswered` more calls ranked after the slowest answer.
    pub fn with_unanswered(&self, unanswered: u64) -> Option<Distribution> {
        let ranking = Ranking::of(self, unanswered);
        let count = ranking.count;
        let at = |percent: u64| ranking.at((count * percent).div_ceil(100));
        (count > 0).then(|| Distribution {
            count,
            mean: match unanswered {
                0 => Latency::Ms((self.sum_us as f64 / count as f64).round() / 1e3),
                _ => Latency::Unanswered,
            },
            p50: at(50),
            p90: at(90),
            p95: at(95),
            p99: at(99),
            max: if unanswered == 0 { at(100) } else { Latency::Unanswered },
        })
    }

    /// Returns percentiles from the fastest call up to p99.9, in steps that get finer at the tail.
    pub fn curve(&self, unanswered: u64) -> Curve {
        let ranking = Ranking::of(self, unanswered);
        let count = ranking.count;
        let rank =
            |step: i32| (count as f64 * (1.0 - 10f64.powf(f64::from(-step) / 40.0))).ceil() as u64;
        // The rank of the last answered call is added, so that the curve shows where answers end.
        let mut ranks: Vec<_> = (0..=120).map(rank).chain([self.count()]).collect();
        let highest = rank(120);
        ranks.retain(|&one| (1..count).contains(&one) && one <= highest);
        ranks.sort_unstable();
        ranks.dedup();
        let point = |rank: u64| (rank as f64 * 100.0 / count as f64, ranking.at(rank));
        ranks.into_iter().map(point).collect()
    }

    /// Returns the `nth` longest time, or `None` if fewer times were recorded.
    pub fn nth_slowest_ms(&self, nth: u64) -> Option<f64> {
        Ranking::of(self, 0).at(self.count().checked_sub(nth)? + 1).ms()
    }
}

impl<'a> Ranking<'a> {
    fn of(times: &'a Times, unanswered: u64) -> Self {
        let mut sorted = times.listed.clone();
        sorted.sort_unstable();
        let faster = |&waited: &u64| match &times.histogram {
            Some(histogram) => histogram.count_between(0, waited.min(times.max_us)),
            None => sorted.partition_point(|&micros| micros <= waited) as u64,
        };
        let interrupted = times.interrupted_us.iter().take(unanswered as usize);
        let mut interrupted_after: Vec<_> = interrupted.map(faster).collect();
        interrupted_after.sort_unstable();
        Self { times, sorted, interrupted_after, count: times.count() + unanswered }
    }

    fn at(&self, rank: u64) -> Latency {
        let rank = self.among_answers(rank);
        let value = match &self.times.histogram {
            _ if rank > self.times.count() => return Latency::Unanswered,
            // The quantile lies between two ranks, so that float rounding cannot pick the wrong one.
            Some(all) => all.value_at_quantile((rank as f64 - 0.5) / all.len() as f64),
            None => to_three_digits(self.sorted[rank as usize - 1]),
        };
        Latency::Ms(millis(value.min(self.times.max_us)))
    }

    /// Turns a rank among all calls into one among the answers. An interrupted call would have
    /// fared like any call that waited longer, so those calls share its weight. This is the
    /// Kaplan-Meier estimate.
    fn among_answers(&self, rank: u64) -> u64 {
        let (mut passed, mut wanted, mut weight) = (0, rank as f64, 1.0);
        for (earlier, &faster) in (0..).zip(&self.interrupted_after) {
            let (mass, later) =
                ((faster - passed) as f64 * weight, self.count - faster - earlier - 1);
            if wanted <= mass + 1e-9 || later == 0 {
                break;
            }
            (passed, wanted) = (faster, wanted - mass);
            weight *= (later + 1) as f64 / later as f64;
        }
        passed + (wanted / weight - 1e-9).ceil().max(1.0) as u64
    }
}

/// Rounds up as the histogram does, so that a percentile does not depend on how it was stored.
fn to_three_digits(micros: u64) -> u64 {
    let dropped_bits = (u64::BITS - micros.leading_zeros()).saturating_sub(11);
    micros | ((1 << dropped_bits) - 1)
}

impl Latency {
    pub fn ms(self) -> Option<f64> {
        match self {
            Self::Ms(ms) => Some(ms),
            Self::Unanswered => None,
        }
    }
}

impl std::fmt::Display for Latency {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.ms().map_or("unanswered".to_owned(), time_ms))
    }
}

impl JsonSchema for Latency {
    fn schema_name() -> Cow<'static, str> {
        "Latency".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [{ "type": "number" }, { "const": "unanswered" }] })
    }
}

impl Serialize for Latency {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Ms(ms) => serializer.serialize_f64(*ms),
            Self::Unanswered => serializer.collect_str(self),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn times(values: impl IntoIterator<Item = u64>) -> Times {
        let mut times = Times::default();
        values.into_iter().for_each(|micros| times.add(Some(micros)));
        times
    }

    #[test]
    fn no_calls_give_no_percentiles_rather_than_zeros() {
        assert_eq!(Times::default().distribution(), None);
        assert_eq!(Times::default().with_unanswered(3).unwrap().p50, Latency::Unanswered);
    }

    #[test]
    fn percentiles_are_the_exact_ranks_at_every_count() {
        for count in 1..=400 {
            let found = times(1..=count).distribution().unwrap();
            let expected = [50, 90, 95, 99, 100]
                .map(|percent| Latency::Ms(millis((count * percent).div_ceil(100))));
            assert_eq!(
                [found.p50, found.p90, found.p95, found.p99, found.max],
                expected,
                "{count}"
            );
        }
    }

    #[test]
    fn a_long_time_is_kept_to_three_digits_and_never_understated() {
        let p50 =
            times([1, 5_000_000_123, 9_000_000_000]).distribution().unwrap().p50.ms().unwrap();
        assert!((5_000_000.123..5_005_000.0).contains(&p50), "{p50}");
    }

    #[test]
    fn a_list_and_a_histogram_give_the_same_percentiles() {
        let values = || (1..=200u64).map(|index| index.pow(4) + 7);
        let mut many = Times::default();
        values().for_each(|micros| many.add_many(micros, 100));
        let few = times(values());
        assert!(many.histogram.is_some() && few.histogram.is_none());
        let [few, many] = [few, many].map(|times| times.distribution().unwrap());
        assert_eq!(Distribution { count: few.count, ..many }, few);
    }

    #[test]
    fn an_interrupted_call_ranks_among_those_that_waited_longer() {
        let p95 = |waits: [u64; 4], failed: u64| {
            let mut times = times((1..=40).map(|index| index * 10));
            waits.into_iter().for_each(|micros| times.add_interrupted(micros));
            times.with_unanswered(4 + failed).unwrap().p95
        };
        assert_eq!(p95([1, 2, 3, 4], 0), Latency::Ms(0.39));
        assert_eq!(p95([391, 392, 393, 394], 0), Latency::Ms(0.4));
        assert_eq!(p95([1, 401, 402, 403], 0), Latency::Unanswered);
        assert_eq!(p95([1, 2, 3, 4], 3), Latency::Unanswered);
    }

    #[test]
    fn unanswered_calls_rank_last() {
        let all = times(1..=95).with_unanswered(5).unwrap();
        assert_eq!((all.count, all.p95, all.p99), (100, Latency::Ms(0.095), Latency::Unanswered));
        assert_eq!(times(1..=94).with_unanswered(6).unwrap().p95, Latency::Unanswered);
        assert_eq!((all.mean, all.max), (Latency::Unanswered, Latency::Unanswered));
    }
}
