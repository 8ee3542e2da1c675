//! Whether service came back after the heaviest phase, and when.

use serde::Serialize;

use crate::schedule::{Pace, PlannedPhase, Spacing};
use crate::units::seconds;

/// The fewest calls that, all timely, show a level of 95% with 95% confidence.
const FEWEST_CALLS: usize = 59;
/// The level holds for good once no run of this many calls has more than 5% late.
const WINDOW: usize = 60;

#[derive(Debug, PartialEq, Serialize)]
pub struct Recovery {
    pub recovered: Option<bool>,
    /// The slowest repeat's.
    pub after_s: Option<f64>,
    /// Why `recovered` is null.
    pub why: Option<String>,
}

/// One warm repeat, from the end of its heaviest phase.
pub struct Aftermath {
    pub surge_end_us: u64,
    pub last_phase_us: (u64, u64),
    /// When each call was planned, and whether it was timely.
    pub calls: Vec<(u64, bool)>,
}

/// The heaviest phase, provided that the run ends in a lighter one. A closed loop eases off when
/// the server slows, so it cannot show a recovery.
pub fn surge(phases: &[PlannedPhase]) -> Option<usize> {
    let rates = phases.iter().map(|phase| match phase.pace {
        Pace::Open { spacing: Spacing::AtOnce, .. } => Some(f64::INFINITY),
        Pace::Open { spacing: Spacing::Even(rate) | Spacing::Poisson(rate), .. } => Some(rate),
        Pace::Closed { .. } => None,
    });
    let rates: Vec<f64> = rates.collect::<Option<_>>()?;
    let (heaviest, _) = rates.iter().enumerate().max_by(|a, b| a.1.total_cmp(b.1))?;
    (heaviest + 1 < rates.len()).then_some(heaviest)
}

impl Recovery {
    pub fn undecided(why: impl Into<String>) -> Self {
        Self { recovered: None, after_s: None, why: Some(why.into()) }
    }

    pub fn judge(mut repeats: Vec<Aftermath>) -> Self {
        repeats.iter_mut().for_each(|repeat| repeat.calls.sort_unstable());
        let last_quarters: Vec<_> = repeats.iter().map(Aftermath::last_quarter).collect();
        let calls: usize = last_quarters.iter().map(|&(_, calls)| calls).sum();
        if calls < FEWEST_CALLS {
            return Self::undecided(format!(
                "it takes {FEWEST_CALLS} calls in the last quarter of the last phase, and there were {calls}; \
                 lengthen that phase"
            ));
        }
        if last_quarters.iter().all(|&(timely, calls)| calls > 0 && timely * 100 >= calls * 95) {
            let after_us = repeats.iter().map(Aftermath::settled_after_us).max();
            return Self { recovered: Some(true), after_s: after_us.map(seconds), why: None };
        }
        if last_quarters.iter().all(|&(timely, calls)| timely * 2 < calls) {
            return Self { recovered: Some(false), after_s: None, why: None };
        }
        let shares: Vec<_> =
            last_quarters.iter().map(|(timely, calls)| format!("{timely} of {calls}")).collect();
        Self::undecided(format!(
            "in the last quarter of the last phase {} calls were timely: not 95% in every repeat, \
             nor under half in every one",
            shares.join(", ")
        ))
    }
}

impl Aftermath {
    /// Timely calls, and all calls.
    fn last_quarter(&self) -> (usize, usize) {
        let (start, end) = self.last_phase_us;
        let from = end - end.saturating_sub(start) / 4;
        let calls = &self.calls[self.calls.partition_point(|&(planned, _)| planned < from)..];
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
        settled.saturating_sub(self.surge_end_us)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A call a second, in a last phase that starts when the surge ends at 100 s.
    fn repeat(calls: u64, is_timely: impl Fn(u64) -> bool) -> Aftermath {
        let at = |second| (100 + second) * 1_000_000;
        let calls_seen = (0..calls).rev().map(|second| (at(second), is_timely(second))).collect();
        Aftermath { surge_end_us: at(0), last_phase_us: (at(0), at(calls)), calls: calls_seen }
    }

    #[test]
    fn recovery_is_dated_by_the_slowest_repeat_and_not_by_a_stray_late_call() {
        let verdict =
            Recovery::judge(vec![repeat(400, |s| s >= 21 && s != 390), repeat(400, |s| s >= 7)]);
        assert_eq!(verdict, Recovery { recovered: Some(true), after_s: Some(21.0), why: None });
        assert_eq!(Recovery::judge(vec![repeat(400, |_| true)]).after_s, Some(0.0));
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
