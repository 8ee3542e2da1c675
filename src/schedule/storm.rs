//! Finds what starts a schedule's storm, and makes the quick form of a storm.

use std::time::Duration;

use super::{Pace, PlannedPhase, Schedule, Spacing};
use crate::config::{Fault, Replay, Workload};
use crate::error::{Error, Result};
use crate::input::written;
use crate::units::micros;

/// What the server is to recover from: a surge, faults, or both.
#[derive(Clone, Copy)]
pub struct Triggers {
    /// The index of the heaviest phase, if a lighter one follows it.
    pub surge: Option<usize>,
    pub last_fault: Option<Fault>,
    /// The last fault is planned to end after the surge.
    ends_in_fault: bool,
}

impl Triggers {
    /// Returns `None` if the schedule cannot show a recovery.
    pub fn of(Schedule { phases, faults, .. }: &Schedule) -> Option<Self> {
        let (surge, last_fault) = (surge(phases), faults.last().copied());
        let lengths = |surge: usize| phases[..=surge].iter().filter_map(PlannedPhase::length);
        let surge_end: Option<Duration> = surge.map(|surge| lengths(surge).sum());
        let ends_in_fault = last_fault.map(|fault| fault.end()) > surge_end;
        let is_judged = surge.is_some() || (last_fault.is_some() && phases.last()?.is_paced());
        is_judged.then_some(Self { surge, last_fault, ends_in_fault })
    }

    /// Names the last trigger, as in "recovered after the restart".
    pub fn noun(&self) -> &'static str {
        self.last_fault.filter(|_| self.ends_in_fault).map_or("surge", |fault| fault.kind.noun())
    }

    /// Returns the replica that the last trigger strikes, if it strikes only one.
    pub fn replica(&self) -> Option<u64> {
        self.last_fault.filter(|_| self.ends_in_fault)?.replica
    }

    pub fn is_after_surge(&self, phase: usize) -> bool {
        self.surge.is_none_or(|surge| phase > surge)
    }
}

/// Refuses a fault that would outlast the phases. Where their length depends on the server, as a
/// burst's does, the report says so if a fault came too late.
pub fn refuse_late_faults(phases: &[PlannedPhase], workload: &Workload) -> Result<()> {
    let length: Option<Duration> = phases.iter().map(PlannedPhase::length).sum();
    let ends_in_burst = phases.last().and_then(PlannedPhase::length) == Some(Duration::ZERO);
    let Some(length) = length.filter(|_| !ends_in_burst) else { return Ok(()) };
    // `time_scale` rounds each time to the millisecond.
    let rounding = Duration::from_millis(phases.len() as u64);
    let is_late = |fault: &&Fault| fault.at >= length || fault.end() > length + rounding;
    let Some(late) = workload.faults.iter().find(is_late) else { return Ok(()) };
    let length = written(Duration::from_millis(micros(length) / 1000));
    let scale = if workload.time_scale == 1.0 { "" } else { " (both after time_scale)" };
    Err(Error::input(format!(
        "the fault `{late}` goes beyond the phases, which end at {length}{scale}"
    ))
    .at(workload.origin("fault"))
    .help("`at` counts from the start of each repeat; move the fault, or lengthen the last phase"))
}

/// Returns the heaviest phase, provided that the run ends in a lighter one. A closed loop eases off
/// when the server slows, so it cannot show a recovery.
pub fn surge(phases: &[PlannedPhase]) -> Option<usize> {
    let rates: Vec<_> = phases.iter().map(PlannedPhase::weight).collect::<Option<_>>()?;
    let (heaviest, _) = (rates.iter().enumerate())
        .max_by(|(_, a), (_, b)| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)))?;
    (heaviest + 1 < rates.len()).then_some(heaviest)
}

/// Replaces the surge, and the phases before it, by one burst of the calls that they would leave
/// waiting.
pub fn start_with_backlog(
    phases: &mut [PlannedPhase],
    capacity_per_s: f64,
    workload: &Workload,
) -> Result<()> {
    let refuse = |words: String| {
        Error::input(words)
            .at(workload.origin("quick"))
            .help("run this workload in full, without `quick`")
    };
    let last = surge(phases).ok_or_else(|| {
        refuse("a quick storm needs a surge, and a lighter phase after it".into())
    })?;
    let height = phases[last].rate().map_or(f64::INFINITY, |rate| rate / capacity_per_s);
    let mut backlog = 0.0_f64;
    for phase in &mut phases[..=last] {
        let served = capacity_per_s * phase.length().unwrap_or_default().as_secs_f64();
        backlog = (backlog + phase.calls().unwrap_or(0) as f64 - served).max(0.0);
        let cap = if let Pace::Open { cap, .. } = phase.pace { cap } else { None };
        phase.pace = Pace::Open { tasks: 0, length: Duration::ZERO, spacing: Spacing::AtOnce, cap };
        (phase.ramp, phase.replay, phase.is_timed) = (1.0, Replay::default(), false);
    }
    // A surge's calls have aged by its end, so more of them time out than of a burst of its backlog.
    // With half of those further calls, a burst gave the full storm's verdict most often.
    let longest = workload.deadlines().into_iter().flatten().max().unwrap_or_default();
    let late = (backlog - capacity_per_s * longest.as_secs_f64()).max(0.0);
    backlog += (late / (height - 1.0).max(0.1) / 2.0).min(late);
    let phase = &mut phases[last];
    if let Pace::Open { tasks, .. } = &mut phase.pace {
        *tasks = (backlog / phase.calls_per_task).round() as u64;
    }
    if surge(phases) != Some(last) {
        let name = &phases[last].name;
        return Err(refuse(format!(
            "phase {name} leaves no backlog for a quick storm to start with"
        )));
    }
    Ok(())
}
