//! Tells when a candidate's slice is so slow that its other calls could not change what it counts as.
//!
//! The gate counts no pair as more than twice what a limit allows. Once more calls than a percentile
//! leaves out are beyond that time, the pair counts as that much however the slice goes on.

use crate::analysis::{Among, Figure, Measured, Slice};
use crate::gate::Limit;
use crate::record::CallRecord;
use crate::units::millis;

/// A slice is cut only if at least this many calls have ended, and nine in ten of them were that slow.
/// The other figures then still rest on some calls, and a brief stall cuts nothing.
const FEWEST_CALLS: u64 = 20;

#[derive(Clone)]
pub struct Cutoff {
    limits: Vec<Beyond>,
    ended: u64,
}

#[derive(Clone)]
struct Beyond {
    time: Figure,
    most_ms: f64,
    /// The percentile leaves out this many of a whole slice's calls.
    left_out: u64,
    calls: u64,
}

impl Cutoff {
    /// `baseline` has just had the same slice. Returns `None` if no limit suits.
    pub fn against(baseline: &Measured, limits: &[Limit]) -> Option<Self> {
        let classes = &baseline.run.workload.classes;
        let beyond = |limit: &Limit| {
            let time @ Figure::Time(clock, statistic) = limit.measure.figure else { return None };
            let is_of_all = (limit.measure.slice, limit.measure.among) == (Slice::WARM, Among::All)
                && matches!(time.name(), "ttft" | "e2e")
                && classes.iter().all(|class| clock.applies_to(class));
            let point = baseline.seen(limit.measure).filter(|_| is_of_all)?.last()?;
            let left_out = point.base - statistic.rank(point.base)?;
            Some(Beyond { time, most_ms: limit.most_counted(point.value)?, left_out, calls: 0 })
        };
        // A percentile that is not settled would be left with too few calls to be judged.
        let needs_more = |limit: &&Limit| limit.measure.figure.fewest_calls() > FEWEST_CALLS;
        let (high, low): (Vec<_>, Vec<_>) = limits.iter().partition(needs_more);
        let high = high.into_iter().map(beyond).collect::<Option<Vec<_>>>()?;
        let limits =
            if high.is_empty() { low.into_iter().filter_map(beyond).collect() } else { high };
        (!limits.is_empty()).then_some(Self { limits, ended: 0 })
    }

    /// Takes a call that has ended, and returns whether the slice can stop.
    pub fn add(&mut self, call: &CallRecord) -> bool {
        self.ended += 1;
        for Beyond { time, most_ms, calls, .. } in &mut self.limits {
            let Figure::Time(clock, _) = time else { continue };
            let took_us = call.figures().as_ref().and_then(clock.pick);
            *calls += u64::from(took_us.is_none_or(|micros| millis(micros) > *most_ms));
        }
        let is_settled =
            |one: &Beyond| one.calls > one.left_out && one.calls * 10 >= self.ended * 9;
        self.ended >= FEWEST_CALLS && self.limits.iter().all(is_settled)
    }
}
