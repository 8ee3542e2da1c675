//! Finds a schedule's surge, and makes the quick form of a storm.

use std::time::Duration;

use super::{Pace, PlannedPhase, Spacing};
use crate::config::{Replay, Workload};
use crate::error::{Error, Result};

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
