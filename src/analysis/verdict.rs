//! The answer, in one sentence.

use super::Summary;
use super::distribution::Latency;
use super::evidence::Evidence;
use crate::record::RunEnd;
use crate::units::{count, figure, seconds, share};
use crate::workload::written;

pub fn of(summary: &Summary, evidence: &Evidence) -> String {
    let figures = figures(summary, evidence);
    let recovery = summary
        .recovery
        .as_ref()
        .and_then(|recovery| Some((recovery.recovered?, recovery.after_s)));
    let sentence = match (death(evidence), recovery) {
        (Some(death), _) => format!("{death}; {figures}"),
        _ if !summary.complete => format!("incomplete, as {}: {figures}", why_incomplete(evidence)),
        (_, Some((true, Some(after)))) if after > 0.0 => {
            format!("recovered {} s after the surge: {figures}", figure(after))
        }
        (_, Some((true, _))) => format!("recovered at once after the surge: {figures}"),
        (_, Some((false, _))) => format!("did not recover from the surge: {figures}"),
        (_, None) => figures,
    };
    let mut letters = sentence.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).chain(['.']).collect()
}

fn figures(summary: &Summary, evidence: &Evidence) -> String {
    let (state, stats) = summary.headline();
    if stats.calls == 0 {
        return "no call was recorded".to_owned();
    }
    let calls =
        format!("{} {state} call{}", count(stats.calls), if stats.calls == 1 { "" } else { "s" });
    let answered = match stats.timely.zip(evidence.run.workload.deadline) {
        Some((timely, deadline)) => format!(
            "{} of {calls} met the {} deadline",
            share(timely, stats.calls),
            written(deadline)
        ),
        None => format!("{} of {calls} completed", share(stats.completed, stats.calls)),
    };
    // Among all calls, so that failing the slow ones cannot improve it.
    let tail = stats
        .ttft_all_ms
        .map(|all| ("TTFT", all.p95))
        .or(stats.e2e_all_ms.map(|all| ("end to end", all.p95)));
    match tail {
        Some((name, p95 @ Latency::Ms(_))) => format!("{answered}, with p95 {name} {p95}"),
        _ if stats.timely.is_some() => format!(
            "{answered}, and {} got no answer",
            share(stats.calls - stats.completed, stats.calls)
        ),
        _ => answered,
    }
}

pub fn death(evidence: &Evidence) -> Option<String> {
    let (repeat, at_us, sign) = evidence.death.as_ref()?;
    let timeline = evidence.timelines.get(repeat)?;
    let phase = &evidence.run.schedule.phases[timeline.phase_at(*at_us)].name;
    let after = figure(seconds(at_us.saturating_sub(timeline.start_us)));
    let how = match &evidence.end {
        (RunEnd::ServerDied, Some(detail)) => detail.clone(),
        (RunEnd::Finished, _) => "it came back later".to_owned(),
        _ => sign.clone(),
    };
    Some(format!(
        "the server died under the load, {after} s into {repeat}, in phase {phase}: {how}"
    ))
}

pub fn why_incomplete(evidence: &Evidence) -> String {
    match &evidence.end {
        (RunEnd::Interrupted, _) => "the run was interrupted".to_owned(),
        (RunEnd::ServerDied, _) => "the server died".to_owned(),
        (RunEnd::Failed, detail) => {
            format!("the run failed ({})", detail.as_deref().unwrap_or_default())
        }
        (RunEnd::CutOff, _) => "the run was killed or is still going".to_owned(),
        (RunEnd::Finished, _) => "records are missing from the folder".to_owned(),
    }
}
