//! The requests that another tool sent under one load, and what load that was.

use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::terms::Outcome;

/// Times in milliseconds or nanoseconds, taken for seconds, soon exceed this.
pub const LONGEST_S: f64 = 7.0 * 24.0 * 3600.0;
/// A load is a closed loop if this share of its requests was sent just as another ended.
const MOSTLY: f64 = 0.8;
/// Two files are repeats of one load if their rates lie within this ratio.
const SAME_RATE: f64 = 1.25;

#[derive(Default)]
pub struct Stage {
    pub requests: Vec<Request>,
    /// The calls a second that the tool was asked for, if it says so.
    pub rate: Option<f64>,
}

/// All times are seconds on one clock.
pub struct Request {
    pub input_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
    pub sent_s: f64,
    pub first_token_s: Option<f64>,
    pub end_s: Option<f64>,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Load {
    Rate(f64),
    Closed(u64),
    Burst(u64),
}

impl Request {
    pub fn checked(self) -> Result<Self> {
        let times = [Some(self.sent_s), self.first_token_s, self.end_s];
        if !times.iter().flatten().is_sorted() {
            return Err(Error::input(
                "a request's times are not in the order sent, first token, end",
            )
            .help("give all three as moments on one clock, and not as durations"));
        } else if times.iter().flatten().any(|time| time - self.sent_s > LONGEST_S) {
            return Err(
                Error::input("a request takes over 7 days").help("give its times in seconds")
            );
        }
        // A tool that counts nothing for a finished request has had an empty answer.
        let is_empty = self.outcome == Outcome::Completed && self.output_tokens == Some(0);
        Ok(Self { outcome: if is_empty { Outcome::Empty } else { self.outcome }, ..self })
    }
}

impl Stage {
    /// Sorts the requests by when they were sent, and counts all times from the first.
    pub fn start_at_zero(&mut self) {
        self.requests.sort_by(|a, b| a.sent_s.total_cmp(&b.sent_s));
        let start_s = self.requests.first().map_or(0.0, |first| first.sent_s);
        for Request { sent_s, first_token_s, end_s, .. } in &mut self.requests {
            [sent_s]
                .into_iter()
                .chain(first_token_s)
                .chain(end_s)
                .for_each(|time| *time -= start_s);
        }
    }

    /// Returns the last moment on record. A request with no end is taken to be open until then.
    pub fn end_s(&self) -> f64 {
        let latest = |one: &Request| one.end_s.or(one.first_token_s).unwrap_or(one.sent_s);
        self.requests.iter().map(latest).fold(0.0, f64::max)
    }

    /// Returns the moment at which the next request would have been sent.
    pub fn sending_s(&self) -> f64 {
        let calls = self.requests.len() as f64;
        self.requests.last().map_or(0.0, |last| last.sent_s * calls / (calls - 1.0).max(1.0))
    }

    /// For each request, returns how many were open once it was sent, and how long before that the
    /// last one had ended.
    fn arrivals(&self) -> Vec<(u64, f64)> {
        let mut ends: Vec<_> = self.requests.iter().filter_map(|one| one.end_s).collect();
        ends.sort_by(f64::total_cmp);
        let arrival = |(sent, request): (u64, &Request)| {
            let ended = ends.partition_point(|&end| end <= request.sent_s);
            let since_s =
                ended.checked_sub(1).map_or(f64::INFINITY, |last| request.sent_s - ends[last]);
            (sent.saturating_sub(ended as u64).max(1), since_s)
        };
        (1..).zip(&self.requests).map(arrival).collect()
    }

    pub fn peak_open(&self) -> u64 {
        self.arrivals().iter().map(|&(open, _)| open).max().unwrap_or(0)
    }

    pub fn load(&self) -> Load {
        let (arrivals, calls, peak) = (self.arrivals(), self.requests.len(), self.peak_open());
        let times_s = || self.requests.iter().filter_map(|one| Some(one.end_s? - one.sent_s));
        let mean_s = times_s().sum::<f64>() / times_s().count().max(1) as f64;
        // A closed loop's later requests follow an end at once, and soon bring it back to its peak.
        let later = &arrivals[peak as usize..];
        let follow = later.iter().filter(|&&(_, since_s)| since_s < mean_s / 10.0).count();
        let refills = |round: &&[(u64, f64)]| round.iter().any(|&(open, _)| open * 10 >= peak * 9);
        let rounds = || later.chunks(peak.div_ceil(4).max(4).min(peak * 2) as usize);
        let is_mostly = |part: usize, whole: usize| part as f64 >= whole as f64 * MOSTLY;
        let is_closed = later.len() as u64 >= peak
            && is_mostly(follow, later.len())
            && is_mostly(rounds().filter(refills).count(), rounds().count());
        let rate = calls as f64 / self.sending_s();
        match self.rate {
            // A cap on the requests in flight can keep a tool from reaching the rate it was asked for.
            Some(asked) if rate * SAME_RATE >= asked => Load::Rate(asked.clamp(1e-4, 1e6)),
            _ if is_closed => Load::Closed(peak),
            _ if self.sending_s() <= mean_s / 20.0 || rate > 1e6 => Load::Burst(calls as u64),
            _ => Load::Rate(((rate * 1e4).round() / 1e4).max(1e-4)),
        }
    }

    /// Describes the load as a workload's phase.
    pub fn phase(&self, name: &str) -> Value {
        let calls = self.requests.len();
        match self.load() {
            Load::Rate(rate) => json!({ "name": name, "rate": rate, "calls": calls }),
            Load::Closed(workers) => {
                json!({ "name": name, "concurrency": workers, "calls": calls })
            }
            Load::Burst(calls) => json!({ "name": name, "burst": calls }),
        }
    }

    pub fn has_load_of(&self, other: &Self) -> bool {
        match (self.load(), other.load()) {
            (Load::Rate(a), Load::Rate(b)) => a.max(b) <= a.min(b) * SAME_RATE,
            (own, theirs) => own == theirs,
        }
    }
}
