//! Notices that the server's speed changed: since its capacity was measured, or during a repeat.
//!
//! Only what the clients saw is used, so work that they hung up on is invisible. After a repeat's
//! first hang-up the server can therefore be shown to be faster, but not to be slower.

mod overload;
mod pace;
mod throughput;

use std::collections::{BTreeMap, HashSet};

pub use overload::Overload;
pub use pace::Pace;

use super::spans::RepeatSpans;
use crate::config::Reuse;
use crate::record::{CallSize, ExecutionRecord, Run};
use crate::terms::{CacheState, Outcome, Repeat};

/// A run's later repeats are left out once this many executions have been kept.
const MOST_EXECUTIONS: usize = 300_000;
/// Times below this say more about the load generator and the network than about the server.
const SHORTEST_S: f64 = 0.01;

/// Keeps the warm executions of a run in which calls of one size all cost the same.
pub struct Executions {
    repeats: BTreeMap<Repeat, Vec<Execution>>,
    kept: usize,
    left_out: HashSet<Repeat>,
    /// A call's later executions may hit the cache, whether or not the server says so.
    calls_seen: HashSet<(Repeat, u64)>,
}

#[derive(Clone, Copy)]
struct Execution {
    sent_us: u64,
    first_token_us: Option<u64>,
    ended_us: u64,
    size: CallSize,
    class: usize,
    is_retry: bool,
    /// The server may have done work for a call that is not answered, and may still be doing it.
    is_answered: bool,
}

#[derive(Default)]
pub struct Drift {
    pub findings: Vec<String>,
    /// Says how the server was faster than its capacity in the surge or after it, if it was.
    pub eased_storm: Option<String>,
    pub pace: Pace,
}

impl Executions {
    pub fn wanted(run: &Run) -> Option<Self> {
        let (workload, header) = (&run.workload, &run.header);
        let costs_vary = workload.prompts.reuse == Reuse::Cached
            || workload.shares_prefixes()
            || workload.has_several_destinations()
            || workload.traces().next().is_some();
        let is_whole_load = workload.server.via.is_none() && header.part().is_none();
        (is_whole_load && !costs_vary && header.has_own_load()).then(|| Self {
            repeats: BTreeMap::new(),
            kept: 0,
            left_out: HashSet::new(),
            calls_seen: HashSet::new(),
        })
    }

    /// A fault changes the speed on purpose, so nothing counts from `first_fault_us` on.
    pub fn add(&mut self, execution: &ExecutionRecord, class: usize, first_fault_us: Option<u64>) {
        let until_us = first_fault_us.unwrap_or(u64::MAX);
        let (repeat, seen) = (execution.place.repeat, &execution.observed);
        if repeat.state == CacheState::Cold
            || execution.outcome == Outcome::Refused
            || seen.sent_us >= until_us
        {
            return;
        } else if self.kept >= MOST_EXECUTIONS {
            self.left_out.insert(repeat);
            return;
        }
        let mut size = seen.size();
        let is_retry = !self.calls_seen.insert((repeat, execution.place.call));
        if is_retry && seen.cached_tokens.is_none() {
            size.prompt_tokens = 1.0;
        }
        self.kept += 1;
        self.repeats.entry(repeat).or_default().push(Execution {
            sent_us: seen.sent_us,
            first_token_us: seen.first_token_us,
            ended_us: seen.ended_us.clamp(seen.sent_us, until_us),
            size,
            class,
            is_retry,
            is_answered: execution.outcome.is_answer() && seen.ended_us <= until_us,
        });
    }

    pub fn drift(
        self,
        run: &Run,
        timelines: &BTreeMap<Repeat, RepeatSpans>,
        surge: Option<usize>,
    ) -> Drift {
        let (mut drift, mut changes, mut within) = (Drift::default(), Vec::new(), None);
        for (repeat, executions) in self.repeats.iter().filter(|one| !self.left_out.contains(one.0))
        {
            let Some(timeline) = timelines.get(repeat) else { continue };
            let open = OpenCounts::of(executions);
            let unanswered = executions.iter().filter(|one| !one.is_answered);
            let all_seen_until_us = unanswered.map(|one| one.ended_us).min().unwrap_or(u64::MAX);
            let seen = Seen { repeat: *repeat, executions, open, all_seen_until_us };
            changes.extend(throughput::changes(run, timeline, &seen));
            let quarters = pace::quarters(&seen);
            within = within.or_else(|| pace::change_within(*repeat, &quarters));
            quarters.iter().for_each(|quarter| drift.pace.absorb(quarter));
        }
        changes.sort_by(|a, b| b.speed.ln().abs().total_cmp(&a.speed.ln().abs()));
        let eases = |change: &&throughput::Change| {
            change.speed > 1.0 && surge.is_some_and(|surge| change.phase >= surge)
        };
        let eased = changes.iter().filter(eases).min_by_key(|change| change.phase);
        drift.eased_storm = eased.map(|change| change.words.clone());
        let worst = eased.or(changes.first()).map(|change| change.words.clone());
        drift.findings = worst.into_iter().chain(within).collect();
        drift
    }
}

/// The executions of one repeat.
struct Seen<'a> {
    repeat: Repeat,
    executions: &'a [Execution],
    open: OpenCounts,
    /// Until this time, the server did no work that the clients did not see.
    all_seen_until_us: u64,
}

/// Each step is a moment, the executions that were open from then on, and the execution-seconds
/// that had passed until then.
struct OpenCounts(Vec<(u64, u64, f64)>);

impl OpenCounts {
    fn of(executions: &[Execution]) -> Self {
        let edges = executions.iter().flat_map(|one| [(one.sent_us, 1), (one.ended_us, -1)]);
        let mut edges: Vec<(u64, i64)> = edges.collect();
        edges.sort_unstable();
        let (mut last_us, mut open, mut area) = (0, 0_i64, 0.0);
        let step = |(at_us, change): (u64, i64)| {
            area += open as f64 * (at_us - last_us) as f64 / 1e6;
            (last_us, open) = (at_us, open + change);
            (at_us, open.max(0) as u64, area)
        };
        Self(edges.into_iter().map(step).collect())
    }

    /// Returns the last step that is not after `at_us`.
    fn at(&self, at_us: u64) -> (u64, u64, f64) {
        let later = self.0.partition_point(|step| step.0 <= at_us);
        later.checked_sub(1).map_or((0, 0, 0.0), |last| self.0[last])
    }

    /// Yields each count of open executions between two moments, with the seconds that it lasted.
    fn between(&self, from_us: u64, to_us: u64) -> impl Iterator<Item = (f64, f64)> {
        let first = self.0.partition_point(|step| step.0 <= from_us).saturating_sub(1);
        let pairs = self.0[first..].windows(2).take_while(move |pair| pair[0].0 < to_us);
        pairs.map(move |pair| {
            let lasted_us = pair[1].0.min(to_us).saturating_sub(pair[0].0.max(from_us));
            (pair[0].1 as f64, lasted_us as f64 / 1e6)
        })
    }
}
