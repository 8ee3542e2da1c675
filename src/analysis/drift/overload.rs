//! Checks that a phase which was planned above capacity did overload the server.
//!
//! This coarse check needs only the calls, so it also covers cached prompts, proxies and older runs.

use std::collections::BTreeMap;

use crate::analysis::spans::RepeatSpans;
use crate::config::Load;
use crate::record::{CallRecord, Run};
use crate::terms::{CacheState, Repeat};
use crate::units::figure;

/// A lighter phase, or fewer calls above capacity, may be served in full by chance.
const LEAST_LOAD: f64 = 1.1;
const FEWEST_EXCESS_CALLS: f64 = 30.0;
/// The phase was served in full if under this share of the calls above capacity were left over.
const LEFT_OVER: f64 = 0.25;
/// A server that is this much faster than its capacity met a far lighter load than was planned.
const MUCH_FASTER: f64 = 1.5;

/// The warm calls of the heaviest phase whose load is a share of capacity.
pub struct Overload {
    phase: usize,
    calls: u64,
    /// Holds each answer's end-to-end time, and how long after the phase it ended.
    answers_us: Vec<(u64, u64)>,
}

impl Overload {
    pub fn planned(run: &Run) -> Option<Self> {
        let phases = run.workload.phases.iter().zip(&run.schedule.phases).enumerate();
        let shares = phases.filter(|(_, (phase, _))| matches!(phase.load, Load::Share(_)));
        let rates = shares.filter_map(|(index, (_, plan))| Some((index, plan.rate()?)));
        let (phase, rate) = rates.max_by(|a, b| a.1.total_cmp(&b.1))?;
        (rate >= run.header.capacity?.calls_per_s * LEAST_LOAD).then(|| Self {
            phase,
            calls: 0,
            answers_us: Vec::new(),
        })
    }

    pub fn add(&mut self, call: &CallRecord, phase: usize, phase_end_us: u64) {
        if phase == self.phase && call.place.repeat.state == CacheState::Warm {
            self.calls += 1;
            let times = (call.age_us(), call.ended_us.saturating_sub(phase_end_us));
            self.answers_us.extend(call.answer().map(|_| times));
        }
    }

    /// Returns the phase and a description, if the server did more in it than its capacity allows.
    pub fn drift(
        mut self,
        run: &Run,
        timelines: &BTreeMap<Repeat, RepeatSpans>,
    ) -> Option<(usize, String)> {
        let warm = timelines.iter().filter(|(repeat, _)| repeat.state == CacheState::Warm);
        let lengths = warm.map(|(_, timeline)| Some(timeline.arrivals(self.phase)?.1 as f64 / 1e6));
        let (length_s, capacity) =
            (lengths.sum::<Option<f64>>()?, run.header.capacity?.calls_per_s);
        // Even an idle server ends the last calls after the phase, by the time that an answer takes.
        self.answers_us.sort_unstable();
        let (quick_us, _) = *self.answers_us.get(self.answers_us.len() / 10)?;
        let served = self.answers_us.iter().filter(|&&(_, late_us)| late_us <= quick_us).count();
        let (calls, served, possible) = (self.calls as f64, served as f64, capacity * length_s);
        let excess = calls - possible;
        // Where many calls are lost, a policy may just have picked the cheap ones.
        let is_much_faster =
            served >= possible * MUCH_FASTER && self.answers_us.len() as f64 >= calls * 0.95;
        let has_drifted = calls - served < excess * LEFT_OVER || is_much_faster;
        (has_drifted && excess >= FEWEST_EXCESS_CALLS && possible > 0.0).then(|| {
            let words = format!(
                "the server answered {} calls/s in phase {}, although its capacity was measured as \
                 {}, so the load was lighter for it than planned; it was slower while capacity was \
                 measured, or that was another server's",
                figure(served / length_s),
                run.schedule.phases[self.phase].name,
                figure(capacity)
            );
            (self.phase, words)
        })
    }
}
