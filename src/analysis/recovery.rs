//! Decides whether and when the server recovered after the last trigger: a surge or a fault.

use schemars::JsonSchema;
use serde::Serialize;

use crate::record::FaultRecord;
use crate::schedule::Schedule;
use crate::terms::FEWEST_JUDGED_CALLS;
use crate::units::{figure, seconds};

/// The server has recovered once no later window of this many calls has more than 5% late.
const WINDOW: usize = 60;

#[derive(Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Recovery {
    /// The heaviest phase. Null if there is none, and only faults are recovered from.
    pub surge: Option<String>,
    /// The last trigger in a word or two, such as "surge" or "restart".
    pub trigger: &'static str,
    /// The replica that the last trigger struck, if it struck only one.
    #[serde(skip)]
    pub replica: Option<u64>,
    /// The longest that `down`, `restart` and `stall` faults put a server out in one repeat.
    pub downtime_s: Option<f64>,
    /// The timely calls and all calls among those that arrived after the last trigger.
    #[serde(skip)]
    pub timely_after: [u64; 2],
    pub recovered: Option<bool>,
    /// The slowest repeat's.
    pub after_s: Option<f64>,
    /// Why `recovered` is null.
    pub why: Option<String>,
    /// It is undecided because too many calls were late, and not for a lack of calls.
    #[serde(skip)]
    pub fell_short: bool,
}

/// The times in one repeat that its verdict depends on.
#[derive(Default)]
pub struct Milestones {
    /// A repeat that was cut short has fewer of these than phases.
    pub phase_ends_us: Vec<u64>,
    /// When the last of the workload's faults ended.
    pub faults_end_us: Option<u64>,
    /// Only a quick storm has this.
    pub settled_by_us: Option<[u64; 2]>,
}

impl Milestones {
    /// A simulated server's own faults, which follow the workload's, are no triggers.
    pub fn add_fault(&mut self, record: &FaultRecord, schedule: &Schedule) {
        if record.number < schedule.faults.len() {
            self.faults_end_us = self.faults_end_us.max(Some(record.until_us));
        }
    }
}

/// The part of one warm repeat that follows its last trigger.
pub struct Aftermath {
    trigger_end_us: u64,
    /// The verdict rests on the calls that were planned from this time on.
    judged_from_us: u64,
    /// The last fault reaches into the last phase, so only the time after it counts.
    follows_fault: bool,
    /// Holds each call's planned time, and whether it met its deadline, in order.
    calls: Vec<(u64, bool)>,
}

impl Recovery {
    /// Describes the outcome, or returns `None` if it is undecided.
    pub fn words(&self) -> Option<String> {
        let down = self.downtime_s.map(|seconds| format!(" (out for {} s)", figure(seconds)));
        let whose = self.replica.map(|replica| format!(" of replica {replica}"));
        let trigger = format!(
            "the {}{}{}",
            self.trigger,
            whose.unwrap_or_default(),
            down.unwrap_or_default()
        );
        Some(match (self.recovered?, self.after_s) {
            (false, _) => format!("did not recover from {trigger}"),
            (true, Some(after)) if after > 0.0 => {
                format!("recovered {} s after {trigger}", figure(after))
            }
            (true, _) => format!("recovered at once after {trigger}"),
        })
    }

    pub fn undecided(why: impl Into<String>) -> Self {
        Self { why: Some(why.into()), ..Self::default() }
    }

    pub fn judge(repeats: Vec<Aftermath>) -> Self {
        let last_quarters: Vec<_> = repeats.iter().map(Aftermath::judged_calls).collect();
        let follows_fault = repeats.iter().any(|repeat| repeat.follows_fault);
        let (stretch, cure) = match follows_fault {
            true => ("the time after the last fault", "lengthen the last phase"),
            false => ("the last phase", "lengthen that phase"),
        };
        let calls: usize = last_quarters.iter().map(|&(_, calls)| calls).sum();
        if calls < FEWEST_JUDGED_CALLS {
            return Self::undecided(format!(
                "a verdict needs {FEWEST_JUDGED_CALLS} calls in the last quarter of {stretch}, and there were only {calls}; {cure}"
            ));
        }
        if last_quarters.iter().all(|&(timely, calls)| calls > 0 && timely * 100 >= calls * 95) {
            let after_s = repeats.iter().map(Aftermath::settled_after_us).max().map(seconds);
            return Self { recovered: Some(true), after_s, ..Self::default() };
        }
        if last_quarters.iter().all(|&(timely, calls)| timely * 2 < calls) {
            return Self { recovered: Some(false), ..Self::default() };
        }
        let shares: Vec<_> =
            last_quarters.iter().map(|(timely, calls)| format!("{timely} of {calls}")).collect();
        let why = format!(
            "the calls that met the deadline in the last quarter of {stretch} were {}{}. A recovery \
             needs 95% in every repeat, and a collapse under half in every repeat",
            shares.join(", "),
            if shares.len() > 1 { ", repeat by repeat" } else { "" }
        );
        let fell_short = last_quarters.iter().any(|&(timely, calls)| timely * 100 < calls * 95);
        Self { fell_short, ..Self::undecided(why) }
    }
}

impl Aftermath {
    /// `calls` are those after the surge, if there is one. A quick storm is judged by the calls that
    /// it `settled_by`, and any other by the last quarter of what is left of the last phase after
    /// the faults. Returns `None` if no phase followed the surge.
    pub fn new(
        Milestones { phase_ends_us, faults_end_us, settled_by_us }: &Milestones,
        surge: Option<usize>,
        mut calls: Vec<(u64, bool)>,
    ) -> Option<Self> {
        let (&end, earlier_ends) = phase_ends_us.split_last()?;
        let surge_end_us = match surge {
            Some(surge) => *earlier_ends.get(surge)?,
            None => 0,
        };
        let phase_start = earlier_ends.last().copied().unwrap_or(0);
        let faults_end_us = faults_end_us.unwrap_or(0);
        let length = end.saturating_sub(phase_start.max(faults_end_us));
        let [from, until] = settled_by_us.unwrap_or([end - length / 4, end]);
        // Turns planned after the last phase meet an otherwise idle server, so they do not count.
        calls.retain(|&(planned, _)| (faults_end_us..=until).contains(&planned));
        calls.sort_unstable();
        let (trigger_end_us, follows_fault) =
            (surge_end_us.max(faults_end_us), faults_end_us > phase_start);
        Some(Self { trigger_end_us, judged_from_us: from, follows_fault, calls })
    }

    /// Counts the timely calls and all calls since the last trigger.
    pub fn timely(&self) -> [u64; 2] {
        [self.calls.iter().filter(|&&(_, timely)| timely).count() as u64, self.calls.len() as u64]
    }

    /// Counts the timely calls and all calls among those that the verdict rests on.
    pub fn judged_calls(&self) -> (usize, usize) {
        let earlier = self.calls.partition_point(|&(planned, _)| planned < self.judged_from_us);
        let calls = &self.calls[earlier..];
        (calls.iter().filter(|&&(_, timely)| timely).count(), calls.len())
    }

    fn settled_after_us(&self) -> u64 {
        let size = WINDOW.min(self.calls.len()).max(1);
        let late = |calls: &[(u64, bool)]| calls.iter().filter(|&&(_, timely)| !timely).count();
        let Some(first) = self.calls.windows(size).rposition(|calls| late(calls) * 100 > size * 5)
        else {
            return 0;
        };
        let last_late = first
            + self.calls[first..first + size].iter().rposition(|&(_, timely)| !timely).unwrap_or(0);
        let (settled, _) = self.calls[(last_late + 1).min(self.calls.len() - 1)];
        settled.saturating_sub(self.trigger_end_us)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Builds a repeat with one call a second, in a last phase that follows the surge at 100 s.
    fn repeat(calls: u64, is_timely: impl Fn(u64) -> bool) -> Aftermath {
        let at = |second| (100 + second) * 1_000_000;
        let calls_seen = (0..calls).rev().map(|second| (at(second), is_timely(second))).collect();
        Aftermath::new(
            &Milestones { phase_ends_us: vec![at(0), at(calls)], ..Milestones::default() },
            Some(0),
            calls_seen,
        )
        .unwrap()
    }

    #[test]
    fn recovery_is_dated_by_the_slowest_repeat_and_not_by_a_stray_late_call() {
        let verdict =
            Recovery::judge(vec![repeat(400, |s| s >= 21 && s != 390), repeat(400, |s| s >= 7)]);
        assert_eq!(
            (verdict.recovered, verdict.after_s, verdict.why),
            (Some(true), Some(21.0), None)
        );
        assert_eq!(Recovery::judge(vec![repeat(400, |_| true)]).after_s, Some(0.0));
    }

    #[test]
    fn timely_turns_after_the_last_phase_are_no_recovery() {
        let calls = repeat(4000, |s| s > 400).calls;
        let storm = Aftermath::new(
            &Milestones { phase_ends_us: vec![100_000_000, 500_000_000], ..Milestones::default() },
            Some(0),
            calls,
        )
        .unwrap();
        assert_eq!(Recovery::judge(vec![storm]).recovered, Some(false));
    }

    #[test]
    fn a_relapse_restarts_the_clock() {
        let verdict = Recovery::judge(vec![repeat(400, |s| s >= 10 && !(200..220).contains(&s))]);
        assert_eq!(verdict.after_s, Some(220.0));
    }

    #[test]
    fn the_verdict_needs_every_repeat_and_enough_calls() {
        let verdict = |repeats| Recovery::judge(repeats).recovered;
        assert_eq!(verdict(vec![repeat(400, |s| s >= 305)]), Some(true));
        assert_eq!(verdict(vec![repeat(400, |s| s >= 306)]), None);
        assert_eq!(verdict(vec![repeat(400, |s| s >= 350)]), None);
        assert_eq!(verdict(vec![repeat(400, |s| s >= 351), repeat(400, |_| false)]), Some(false));
        assert_eq!(verdict(vec![repeat(400, |_| true), repeat(400, |_| false)]), None);
        assert_eq!(verdict(vec![repeat(236, |_| true)]), Some(true));
        assert_eq!(verdict(vec![repeat(232, |_| true)]), None);
    }
}
