//! Compares the load that arrived with the load that was planned.

use super::Summary;
use super::evidence::Evidence;
use crate::units::{figure, seconds};

/// A phase is off plan if its actual and planned rates differ by more than this factor.
const OFF_PLAN: f64 = 1.25;

impl Evidence<'_> {
    /// Returns the phase's calls per second, over the repeats in which it ran to its end.
    fn arrived(&self, phase: usize) -> Option<f64> {
        let all = self.timelines.values().filter_map(|timeline| timeline.arrivals(phase));
        let (calls, span_us) = all.reduce(|a, b| (a.0 + b.0, a.1.saturating_add(b.1)))?;
        (span_us > 0).then(|| calls as f64 / seconds(span_us))
    }

    /// Returns the planned and the actual rate of a phase whose tasks make several calls. The two
    /// can differ, because a task's later calls fall into later phases or after the last.
    fn rates_of_tasks(&self, phase: usize) -> Option<(f64, f64)> {
        let plan =
            Some(&self.run.schedule.phases[phase]).filter(|plan| plan.calls_per_task != 1.0)?;
        plan.rate().zip(self.arrived(phase))
    }

    /// Describes each phase whose actual rate was off plan.
    pub fn off_plan(&self) -> Vec<String> {
        let words = |(phase, name): (usize, &String)| {
            let (planned, arrived) = self.rates_of_tasks(phase)?;
            ((arrived / planned).max(planned / arrived) > OFF_PLAN).then(|| {
                let [arrived, planned] = [arrived, planned].map(figure);
                format!("phase {name} got {arrived} calls/s, and not the {planned} planned")
            })
        };
        let names = self.run.workload.phases.iter().map(|phase| &phase.name);
        names.enumerate().filter_map(words).collect()
    }

    /// Returns whether the phase fell short of its planned rate, or was no heavier than the last.
    pub fn was_no_surge(&self, phase: usize) -> bool {
        let last = self.arrived(self.run.schedule.phases.len() - 1).unwrap_or(0.0);
        self.rates_of_tasks(phase)
            .is_some_and(|(planned, arrived)| arrived * OFF_PLAN < planned || arrived <= last)
    }

    /// Returns the highest rate that was tested. A phase counts only if it ran to its end and no
    /// concurrency cap held it back, and only for the share of its calls that arrived.
    pub fn tested_rate(&self) -> Option<f64> {
        let phases = self.run.schedule.phases.iter().enumerate();
        let sent = phases
            .filter(|&(phase, _)| !self.capped.contains(&phase) && self.arrived(phase).is_some());
        let rates = sent.filter_map(|(phase, plan)| {
            let came =
                self.rates_of_tasks(phase).map_or(1.0, |(planned, arrived)| arrived / planned);
            Some(plan.peak_rate()? * came.min(1.0))
        });
        rates.reduce(f64::max)
    }
}

pub fn below_capacity(summary: &Summary, evidence: &Evidence) -> Option<String> {
    let (_, stats) = summary.headline();
    let is_paced = evidence.run.schedule.phases.iter().all(|phase| phase.is_paced());
    let kept_up = stats.completed_per_hour? >= stats.offered_per_s? * 3600.0 * 0.9
        && !summary.timeline.is_falling_behind()
        && !summary.timeline.had_backlog()
        && stats.timely.is_none_or(|timely| timely * 100 >= stats.with_deadline * 95);
    (is_paced && kept_up && stats.answered() * 100 >= stats.calls * 99).then(|| {
        "the server kept up over the run as a whole, so calls per hour show the load that was sent, \
         and not the most that the server can do"
            .to_owned()
    })
}
