//! Cuts a workload into the short repeats of a run that goes on until its limits are decided.

use std::time::{Duration, Instant};

use crate::analysis::Figure;
use crate::config::{Length, Load, MOST_REPEATS, TaskShape, Workload};
use crate::error::{Error, Result};
use crate::gate::Limit;
use crate::record::Capacity;
use crate::schedule::PlannedPhase;
use crate::terms::MOST_CALLS;

const FEWEST_CALLS: f64 = 50.0;
/// A slice has this many calls for each that is in flight, so that few of them lie at its edges.
const ROUNDS: f64 = 5.0;
/// Where the sides cannot run together, a slice lasts this many times as long as a restart.
const RESTARTS: f64 = 4.0;
/// Calls fall to a class by chance, so a slice has this many times as many as the class needs.
const SPARE_FOR_CHANCE: f64 = 1.5;

/// What `run --until-decided` asks for.
pub struct UntilDecided {
    pub began: Instant,
    pub budget: Duration,
    pub limits: Vec<Limit>,
    /// The user's own number of calls in a slice.
    pub slice: Option<u64>,
}

/// Says whether the load is the same throughout, so that it can be cut anywhere.
pub fn is_steady(workload: &Workload) -> bool {
    let [phase] = &workload.phases[..] else { return false };
    matches!(phase.load, Load::Rate(_) | Load::Share(_) | Load::Closed)
        && phase.ramp_to.is_none()
        && phase.trace.is_none()
        && workload.faults.is_empty()
        && workload.server.recording.is_none()
        && workload.classes.iter().all(|class| class.task_shape == TaskShape::OneCall)
}

impl UntilDecided {
    pub fn budget_end(&self) -> Instant {
        self.began + self.budget
    }

    pub fn refuse_unfit_limits(&self, has_judge: bool) -> Result<()> {
        let refuse = |limit: &Limit, why: &str| {
            Err(Error::input(format!("`{}` needs {why}", limit.text)).at("--until-decided").help(
                "name the other limits with --limit, and judge this one with `run` and `gate`",
            ))
        };
        if let Some(limit) =
            self.limits.iter().find(|limit| has_judge && limit.measure.figure.needs_checks())
        {
            return refuse(limit, "the judge, which runs only after all the load");
        }
        let cold = self.limits.iter().find(|limit| limit.needs_cold_repeat());
        cold.map_or(Ok(()), |limit| refuse(limit, "a cold repeat, and every slice is warm"))
    }

    /// Returns the length of a slice of a steady workload. `restart` is the time that it takes to
    /// change from one side's server to the other's.
    pub fn slice_of(
        &self,
        workload: &Workload,
        capacity: Option<Capacity>,
        restart: Duration,
    ) -> Length {
        let phase = &workload.phases[0];
        let planned = PlannedPhase::new(phase, capacity.map(|capacity| capacity.calls_per_s));
        let rate = planned.and_then(|planned| planned.rate());
        let in_flight = match (phase.load, capacity) {
            (Load::Share(percent), Some(capacity)) => {
                capacity.enough_in_flight() as f64 * percent / 100.0
            }
            (Load::Closed, _) => phase.concurrency.unwrap_or(1) as f64,
            _ => 0.0,
        };
        // The most pairs that a run can have must be enough to fill the budget.
        let seconds = (self.budget.as_secs_f64() / (2 * MOST_REPEATS) as f64)
            .max(RESTARTS * restart.as_secs_f64());
        // A closed loop's rate is not known yet, so each worker is taken to make a call a second.
        let usual = (seconds * rate.unwrap_or(in_flight)).max(ROUNDS * in_flight).max(FEWEST_CALLS);
        let fewest = self.limits.iter().map(|limit| fewest_calls(limit, workload)).max();
        Length::Calls(self.slice.unwrap_or(usual as u64).max(fewest.unwrap_or(1)).min(MOST_CALLS))
    }
}

/// Returns the calls that a slice needs, for the limit's percentile to have enough of its own.
fn fewest_calls(limit: &Limit, workload: &Workload) -> u64 {
    let (measure, classes) = (limit.measure, || workload.classes.iter().enumerate());
    let counted = classes().filter(|&(index, class)| {
        measure.slice.class.is_none_or(|own| own == index)
            && !matches!(measure.figure, Figure::Time(clock, _) if !clock.applies_to(class))
    });
    let [part, whole] = [
        counted.map(|(_, class)| class.share).sum::<f64>(),
        classes().map(|(_, class)| class.share).sum(),
    ];
    let times = if part > 0.0 && part < whole { SPARE_FOR_CHANCE * whole / part } else { 1.0 };
    (measure.figure.fewest_calls().max(10) as f64 * times).ceil() as u64
}
