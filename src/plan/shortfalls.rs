//! Warns, before any load is sent, of limits that a workload could never pass.

use super::Job;
use crate::analysis::{FEWEST_PAIRS, Figure, Finding, Paired, Point, Slice, Way};
use crate::config::Workload;
use crate::gate::{Bound, Limit};
use crate::schedule::PlannedPhase;
use crate::terms::{CacheState, Warning, WarningCode};
use crate::units::{count, counted, figure};

/// Warns of the limits that cannot pass, grouped by cause. `capacity` is `None` until it is
/// measured.
pub fn shortfalls(job: &Job, capacity: Option<f64>) -> Vec<Warning> {
    let mut by_cause: Vec<(String, Vec<String>)> = Vec::new();
    // With only absolute limits there may be no baseline, and the gate then skips the implied ones.
    let has_baseline = !job.workload.quick
        && job.limits.iter().any(|limit| limit.is_relative() && !limit.is_implied);
    for limit in job.limits.iter().filter(|limit| has_baseline || !limit.is_implied) {
        let cause =
            missing_figure(limit, job).or_else(|| too_small(limit, &job.workload, capacity));
        let Some(cause) = cause else { continue };
        let implied = if limit.is_implied { " (added by the gate)" } else { "" };
        let name = format!("`{}`{implied}", limit.text);
        match by_cause.iter_mut().find(|(known, _)| *known == cause) {
            Some((_, names)) => names.push(name),
            None => by_cause.push((cause, vec![name])),
        }
    }
    let warning = |(cause, names): (String, Vec<String>)| {
        let noun = if names.len() == 1 { "limit" } else { "limits" };
        let words = format!("the {noun} {} cannot pass{cause}", names.join(", "));
        Warning::new(WarningCode::LimitOutOfReach, words)
    };
    by_cause.into_iter().map(warning).collect()
}

fn missing_figure(limit: &Limit, job: &Job) -> Option<String> {
    let (figure, slice, workload) = (limit.measure.figure, limit.measure.slice, &job.workload);
    let classes = || {
        (0..)
            .zip(&workload.classes)
            .filter(|&(index, _)| slice.class.is_none_or(|class| class == index))
    };
    let why = match figure {
        _ if let Some(why) = limit.beyond_quick_storm(workload) => why,
        _ if figure.needs_deadline() && classes().all(|(_, class)| class.deadline.is_none()) => {
            "there is no `deadline`"
        }
        _ if figure.needs_checks() && job.checks_sha256.is_none() => {
            "no prompt has an `expect`, and there is no judge"
        }
        _ if figure.needs_price() && workload.price_per_hour.is_none() => {
            "there is no `price_per_hour`"
        }
        _ if limit.needs_cold_repeat() && workload.repeats.cold == 0 => "there is no cold repeat",
        Figure::Time(clock, _)
            if clock.needs_stream() && classes().all(|(_, class)| !class.streams) =>
        {
            "the answers are not streamed"
        }
        Figure::Recovered | Figure::RecoveryTime
            if workload.phases.len() < 2 && workload.faults.is_empty() =>
        {
            "no lighter phase follows a surge, and there is no fault"
        }
        _ => return None,
    };
    Some(format!(": {why}"))
}

fn too_small(limit: &Limit, workload: &Workload, capacity: Option<f64>) -> Option<String> {
    let slice = limit.measure.slice;
    let repeats =
        if slice.state == CacheState::Cold { workload.repeats.cold } else { workload.repeats.warm };
    if limit.is_relative() && repeats < FEWEST_PAIRS as u64 {
        return Some(format!(
            ": it takes {FEWEST_PAIRS} repeats, better 5, and the workload has {repeats}"
        ));
    }
    let needed = match (limit.bound, limit.way) {
        // This is the fewest calls with which the limit passes when no call fails on either side.
        (Bound::Points(points), way) if (points > 0.0) == (way == Way::Down) && points != 0.0 => {
            let passes = |&calls: &u64| {
                let flawless =
                    vec![Point { value: 0.0, at_least: 0.0, base: calls }; repeats as usize];
                Paired::points(&flawless, &flawless, way, points).finding() == Finding::Pass
            };
            std::iter::successors(Some(1), |calls| Some(calls + 1 + calls / 50))
                .take(700)
                .find(passes)?
        }
        // Each answer has many gaps.
        _ if limit.measure.figure.name() == "itl" => return None,
        _ => limit.measure.figure.fewest_calls(),
    };
    let (size, repeats) = (counted(needed, "call"), counted(repeats, "repeat"));
    let lack = format!("it takes about {size} in each of its {repeats}");
    if let Some(calls) = planned_calls(workload, slice, capacity) {
        return (calls < needed as f64)
            .then(|| format!(": {lack}, and {} are planned", count(calls as u64)));
    }
    let [few, many] = [1e-6, 1e3].map(|capacity| planned_calls(workload, slice, Some(capacity)));
    let least_capacity = (needed as f64 - few?) / (many? - few?) * 1e3;
    (least_capacity > 0.0)
        .then(|| format!(" if capacity is under {} calls/s: {lack}", figure(least_capacity)))
}

/// Returns the slice's calls in one repeat, or `None` if their number depends on the server.
fn planned_calls(workload: &Workload, slice: Slice, capacity: Option<f64>) -> Option<f64> {
    let phases = (0..)
        .zip(&workload.phases)
        .filter(|&(index, _)| slice.phase.is_none_or(|phase| phase == index));
    let calls: Option<u64> = phases.map(|(_, phase)| PlannedPhase::calls_of(phase, capacity)).sum();
    Some(calls? as f64 * slice.class.map_or(1.0, |class| workload.classes[class].share / 100.0))
}
