//! Sets the work that was done in each phase against what calibration says the server can do.
//!
//! Calibration measured one call at a time, and a full server. With `n` calls open, a server does no
//! more than either allows, and no less than if each further call slowed the others evenly.

use super::{Execution, SHORTEST_S, Seen};
use crate::analysis::spans::RepeatSpans;
use crate::record::{CallSize, Capacity, Reference, Run};
use crate::units::figure;

/// A surge of 270% on a server that is this much faster is near the point where storms begin.
const FASTER: f64 = 1.15;
const SLOWER: f64 = 1.0 / 1.2;
/// The time of a lone call rests on few calls, so it is trusted only to within this factor.
const LONE_DOUBT: f64 = 1.1;
const FEWEST_CALLS: usize = 20;

pub struct Change {
    pub phase: usize,
    /// The server was at least this many times as fast, or, below 1, at most.
    pub speed: f64,
    pub words: String,
}

pub(super) fn changes(run: &Run, timeline: &RepeatSpans, seen: &Seen) -> Vec<Change> {
    let Some(capacity @ Capacity { reference: Some(reference), .. }) = run.header.capacity else {
        return Vec::new();
    };
    let phases = &run.schedule.phases;
    let change = |phase: usize| {
        let (from_us, to_us) = timeline.bounds_us(phase);
        let to_us = if phase + 1 == phases.len() { timeline.latest_us } else { to_us };
        let window = Window { seen, capacity, reference, from_us };
        let faster = window.least_speed(to_us).filter(|&speed| speed > FASTER);
        let slower = || window.most_speed(to_us.min(seen.all_seen_until_us));
        let speed = faster.or_else(|| slower().filter(|&speed| speed < SLOWER))?;
        let (bound, beyond) = if speed > 1.0 { ("least", "less") } else { ("most", "more") };
        let load = phases[phase].rate().map(|rate| {
            let planned = rate / capacity.calls_per_s * 100.0;
            format!(
                ", so the load was {:.0}% of capacity or {beyond}, and not {planned:.0}%",
                planned / speed
            )
        });
        let words = format!(
            "in phase {} of {}, the server was at {bound} {} times as fast as when its capacity was \
             measured{}",
            phases[phase].name,
            seen.repeat,
            figure((speed * 100.0).round() / 100.0),
            load.unwrap_or_default()
        );
        Some(Change { phase, speed, words })
    };
    (0..phases.len()).filter(|_| reference.lone_call_s >= SHORTEST_S).filter_map(change).collect()
}

struct Window<'a> {
    seen: &'a Seen<'a>,
    capacity: Capacity,
    reference: Reference,
    from_us: u64,
}

impl Window<'_> {
    /// Counts only the answers that were made wholly within the window, and at their least cost.
    fn least_speed(&self, to_us: u64) -> Option<f64> {
        let is_within = |one: &Execution| one.began_us() >= self.from_us && one.ended_us <= to_us;
        let (calls, lone_s, full_per_s) = self.answers(is_within, f64::min)?;
        let most_per_s = |open: f64| (open / lone_s * LONE_DOUBT).min(full_per_s);
        Some(calls / self.expected(to_us, most_per_s)?)
    }

    /// Counts every answer that the server was making within the window, and at its greatest cost.
    fn most_speed(&self, to_us: u64) -> Option<f64> {
        let touches = |one: &Execution| one.began_us() < to_us && one.ended_us > self.from_us;
        let (calls, lone_s, full_per_s) = self.answers(touches, f64::max)?;
        let unanswered = self.seen.executions.iter().filter(|one| !one.is_answered && touches(one));
        let (workers, lone_s) = (self.capacity.concurrency as f64, lone_s * LONE_DOUBT);
        let for_each_more_s = (workers / full_per_s - lone_s).max(0.0) / (workers - 1.0).max(1.0);
        let least_per_s = |open: f64| match open >= workers {
            true => full_per_s,
            false => (open / (lone_s + (open - 1.0).max(0.0) * for_each_more_s)).min(full_per_s),
        };
        Some((calls + unanswered.count() as f64) / self.expected(to_us, least_per_s)?)
    }

    /// Returns the number of the picked answers, the time that such a call takes alone, and how many
    /// of them a full server does in a second. It is not known how a call's cost is divided between
    /// the request, its prompt and its answer, so `extreme` picks among those three.
    fn answers(
        &self,
        is_picked: impl Fn(&Execution) -> bool,
        extreme: fn(f64, f64) -> f64,
    ) -> Option<(f64, f64, f64)> {
        let picked = || self.seen.executions.iter().filter(|one| one.is_answered && is_picked(one));
        let calls = Some(picked().count()).filter(|&calls| calls >= FEWEST_CALLS)?;
        let size = CallSize::mean(picked().map(|one| one.size));
        let cost = |then: CallSize| {
            let (prompt, output) =
                (size.prompt_tokens / then.prompt_tokens, size.output_tokens / then.output_tokens);
            extreme(extreme(prompt, output), 1.0)
        };
        let Reference { lone_call_s, lone_call, full_load_call } = self.reference;
        Some((
            calls as f64,
            lone_call_s * cost(lone_call),
            self.capacity.calls_per_s / cost(full_load_call),
        ))
    }

    fn expected(&self, to_us: u64, per_s: impl Fn(f64) -> f64) -> Option<f64> {
        let counts = self.seen.open.between(self.from_us, to_us);
        Some(counts.map(|(open, seconds)| per_s(open) * seconds).sum()).filter(|&calls| calls > 0.0)
    }
}

impl Execution {
    /// The server was working on the answer by its first token. Without one, it may have been at once.
    fn began_us(&self) -> u64 {
        self.first_token_us.unwrap_or(self.sent_us)
    }
}
