//! Counts how the repeats of a storm ended. Simulated and real repeats are judged alike.

use std::collections::BTreeMap;
use std::iter::Sum;

use serde::{Serialize, Serializer};
use serde_json::json;

use super::{Chance, Check};
use crate::analysis::{Aftermath, Milestones, Recovery};
use crate::config::Workload;
use crate::error::Result;
use crate::record::{CallRecord, Run, RunEvent};
use crate::schedule::Triggers;
use crate::terms::FEWEST_JUDGED_CALLS;
use crate::units::counted;

/// These are totals over one or more repeats. Each share is stored as `[part, whole]`.
#[derive(Clone, Copy, Default)]
pub struct StormOutcomes {
    pub repeats: u64,
    pub recovered: u64,
    pub collapsed: u64,
    /// These repeats were cut short, or had too few calls to judge.
    pub unjudged: u64,
    /// The slowest of the repeats that recovered did so this long after the last trigger.
    pub recovered_after_s: Option<f64>,
    /// This share counts only the calls that arrived after the last trigger.
    pub timely_after: [u64; 2],
    pub timely: [u64; 2],
    pub delivered: [u64; 2],
}

/// Counts the outcomes of the calls of one repeat.
pub struct OutcomeCounter<'a> {
    workload: &'a Workload,
    triggers: Triggers,
    after_surge: Vec<(u64, bool)>,
    outcomes: StormOutcomes,
}

impl<'a> OutcomeCounter<'a> {
    pub fn new(workload: &'a Workload, triggers: Triggers) -> Self {
        Self { workload, triggers, after_surge: Vec::new(), outcomes: StormOutcomes::default() }
    }

    pub fn see(&mut self, call: &CallRecord) {
        let (workload, place) = (self.workload, &call.place);
        let count = |[part, whole]: &mut [u64; 2], is_so: bool| {
            (*part, *whole) = (*part + u64::from(is_so), *whole + 1);
        };
        count(&mut self.outcomes.delivered, call.answer().is_some());
        let class = workload.classes.iter().find(|class| class.name == place.class);
        let Some(is_timely) = class.and_then(|class| call.is_timely(class)) else { return };
        count(&mut self.outcomes.timely, is_timely);
        let phase = workload.phases.iter().position(|phase| phase.name == place.phase);
        if phase.is_some_and(|phase| self.triggers.is_after_surge(phase)) {
            self.after_surge.push((call.planned_us, is_timely));
        }
    }

    pub fn judge(mut self, milestones: &Milestones) -> StormOutcomes {
        self.after_surge.retain(|&(planned_us, _)| Some(planned_us) >= milestones.faults_end_us);
        let timely = self.after_surge.iter().filter(|&&(_, is_timely)| is_timely).count();
        self.outcomes.timely_after = [timely as u64, self.after_surge.len() as u64];
        let unjudged = StormOutcomes { repeats: 1, unjudged: 1, ..self.outcomes };
        let is_whole = milestones.phase_ends_us.len() == self.workload.phases.len();
        let aftermath = Aftermath::new(milestones, self.triggers.surge, self.after_surge);
        let is_judged = |one: &Aftermath| is_whole && one.judged_calls().1 >= FEWEST_JUDGED_CALLS;
        let Some(aftermath) = aftermath.filter(is_judged) else { return unjudged };
        let Recovery { recovered: did, after_s, .. } = Recovery::judge(vec![aftermath]);
        let [recovered, collapsed] = [true, false].map(|verdict| u64::from(did == Some(verdict)));
        StormOutcomes {
            repeats: 1,
            recovered,
            collapsed,
            recovered_after_s: after_s,
            ..self.outcomes
        }
    }
}

impl StormOutcomes {
    fn of_run(run: &Run, triggers: Triggers) -> Result<Self> {
        let start = |&repeat| {
            (repeat, (OutcomeCounter::new(&run.workload, triggers), Milestones::default()))
        };
        let mut repeats: BTreeMap<_, _> = run.schedule.repeats.iter().map(start).collect();
        let mut spoilt = Vec::new();
        run.events(|event| {
            let mut change = |repeat, change: &dyn Fn(&mut Milestones)| {
                repeats.entry(repeat).and_modify(|(_, milestones)| change(milestones));
            };
            match event {
                RunEvent::PhaseEnded { repeat, at_us, .. } => {
                    change(repeat, &|all| all.phase_ends_us.push(at_us))
                }
                RunEvent::Settled { repeat, by_calls_us } => {
                    change(repeat, &|all| all.settled_by_us = Some(by_calls_us))
                }
                RunEvent::Fault { repeat, record } if record.failure.is_none() => {
                    change(repeat, &|all| all.add_fault(&record, &run.schedule))
                }
                RunEvent::Fault { repeat, .. }
                | RunEvent::RepeatEnded { repeat, whole: false, .. } => spoilt.push(repeat),
                _ => {}
            }
            Ok(())
        })?;
        for repeat in spoilt {
            repeats.entry(repeat).and_modify(|(_, milestones)| milestones.phase_ends_us.clear());
        }
        run.calls(|call| {
            repeats.entry(call.place.repeat).and_modify(|(counter, _)| counter.see(&call));
            Ok(())
        })?;
        Ok(repeats.into_values().map(|(counter, milestones)| counter.judge(&milestones)).sum())
    }

    /// Tells whether most repeats recovered. Returns `None` if the unjudged ones could decide it.
    pub fn recovers(&self) -> Option<bool> {
        let is_most = |repeats: u64| repeats * 2 > self.repeats;
        let does = is_most(self.recovered);
        (does == is_most(self.recovered + self.unjudged)).then_some(does)
    }

    pub fn chance(&self) -> Option<Chance> {
        Chance::of(self.recovered, self.repeats - self.unjudged)
    }

    /// Sets this prediction beside a real run.
    pub(super) fn check(self, run: &Run, triggers: Triggers) -> Result<Check<Self>> {
        let measured = Self::of_run(run, triggers)?;
        let agrees = self.recovers().zip(measured.recovers()).map(|(ours, real)| ours == real);
        Ok(Check { name: run.name(), predicted: self, measured, agrees })
    }
}

/// Completes a sentence that ends in "recovered in".
pub fn runs_recovered(recovered: u64, runs: u64) -> String {
    let chance = Chance::of(recovered, runs)
        .map(|chance| format!(", which puts its chance of recovery at {chance}"));
    format!("{recovered} of {}{}", counted(runs, "simulated run"), chance.unwrap_or_default())
}

/// Returns `None` if there were no calls.
pub fn percent([part, whole]: [u64; 2]) -> Option<f64> {
    (whole > 0).then(|| part as f64 * 100.0 / whole as f64)
}

impl Sum for StormOutcomes {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        let add = |a: [u64; 2], b: [u64; 2]| [a[0] + b[0], a[1] + b[1]];
        all.fold(Self::default(), |sum, one| Self {
            repeats: sum.repeats + one.repeats,
            recovered: sum.recovered + one.recovered,
            collapsed: sum.collapsed + one.collapsed,
            unjudged: sum.unjudged + one.unjudged,
            recovered_after_s: sum
                .recovered_after_s
                .into_iter()
                .chain(one.recovered_after_s)
                .reduce(f64::max),
            timely_after: add(sum.timely_after, one.timely_after),
            timely: add(sum.timely, one.timely),
            delivered: add(sum.delivered, one.delivered),
        })
    }
}

impl Serialize for StormOutcomes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let fields = json!({
            "repeats": self.repeats,
            "recovered": self.recovered,
            "collapsed": self.collapsed,
            "recovery_chance": self.chance(),
            "timely_after_pct": percent(self.timely_after),
            "timely_pct": percent(self.timely),
            "delivered_pct": percent(self.delivered),
        });
        fields.serialize(serializer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_together_recover_as_late_as_the_last_that_did() {
        let repeat = |recovered_after_s| StormOutcomes { recovered_after_s, ..Default::default() };
        let all: StormOutcomes =
            [Some(3.0), None, Some(8.0), Some(0.0)].map(repeat).into_iter().sum();
        assert_eq!(all.recovered_after_s, Some(8.0));
    }
}
