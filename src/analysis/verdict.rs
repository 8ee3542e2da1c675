//! Writes the one-sentence verdict of a run's summary.

use super::distribution::Latency;
use super::evidence::Evidence;
use super::{Client, Stats, Summary};
use crate::input::written;
use crate::record::{OPEN_CALLS, Outlook, PredictedRange, RunEnd};
use crate::units::{count, counted, figure, seconds, share, time_ms};

pub fn of(summary: &Summary, evidence: &Evidence) -> String {
    let mut figures = figures(summary, evidence);
    let recovery = summary.recovery.as_ref().map(|recovery| match recovery.words() {
        Some(words) => format!("the server {words}"),
        None => {
            format!("it is undecided whether the server recovered from the {}", recovery.trigger)
        }
    });
    if let Some(quality) = summary.headline().1.quality.as_ref().filter(|all| all.checked > 0) {
        let passed = share(quality.passed, quality.checked);
        figures += &format!("; {passed} of the checked answers passed");
    }
    if !summary.clients.is_empty() {
        figures = format!("{}; {figures}", retrying(&summary.clients));
    }
    let figures = unrecorded_requests(summary, evidence).unwrap_or(figures);
    let words = match (death(evidence), recovery) {
        (Some(death), _) if let Some(damage) = evidence.wholeness.damage() => {
            format!("incomplete, as {damage}: {death}; {figures}")
        }
        (Some(death), _) => format!("{death}; {figures}"),
        _ if !summary.complete => format!("incomplete, as {}: {figures}", why_incomplete(evidence)),
        (_, Some(recovery)) => format!("{recovery}: {figures}"),
        (_, None) => figures,
    };
    let range = summary.predicted_range.as_ref().map(range).unwrap_or_default();
    let source =
        summary.imported.as_ref().map(|imported| format!("imported from {}: ", imported.from));
    sentence(&format!("{}{words}{range}", source.unwrap_or_default()), summary.simulated)
}

/// Says how far the figure that matters most moves between the ends of a fit's range.
fn range(PredictedRange { fastest, slowest }: &PredictedRange) -> String {
    let fate = |outlook: &Outlook| match outlook.recovered {
        Some(true) => "recovers",
        Some(false) => "does not recover",
        None => "may or may not recover",
    };
    let p95 = |outlook: &Outlook| outlook.e2e_p95_ms.map_or("unanswered".to_owned(), time_ms);
    let words = match fastest.timely_pct.zip(slowest.timely_pct) {
        _ if fastest.recovered != slowest.recovered => {
            format!(
                "the server {} at its fastest, and {} at its slowest",
                fate(fastest),
                fate(slowest)
            )
        }
        Some((most, least)) if most - least >= 1.0 => {
            format!("{}% to {}% of the calls are timely", least.floor(), most.ceil())
        }
        _ if fastest.e2e_p95_ms.is_none() => return String::new(),
        _ => format!("p95 end to end is {} to {}", p95(fastest), p95(slowest)),
    };
    format!("; allowing for the error of the fit, {words}")
}

/// A recording that has not ended may lack calls that are open or have failed. Its shares would then
/// hide an outage, so the verdict gives counts in their place.
fn unrecorded_requests(summary: &Summary, evidence: &Evidence) -> Option<String> {
    let received = evidence.wholeness.received_requests;
    let unrecorded = received.saturating_sub(summary.warm.storm.attempts);
    (evidence.run.header.recorded && summary.ended == RunEnd::CutOff && unrecorded > 0).then(|| {
        format!(
            "{} completed, and the figures leave out {} of the {} received, which failed or were \
             still open",
            counted(summary.warm.completed, "call"),
            count(unrecorded),
            counted(received, "request")
        )
    })
}

/// Describes the clients' retries. `clients` must be sorted with the most retries first.
fn retrying(clients: &[Client]) -> String {
    let retries = |client: &Client| client.attempts.saturating_sub(client.calls);
    let all = counted(clients.len() as u64, "client");
    let first = &clients[0];
    let made =
        format!("made {} for {}", counted(first.attempts, "attempt"), counted(first.calls, "call"));
    match clients.iter().filter(|client| retries(client) > 0).count() {
        0 => format!("no retry was seen from {all}"),
        1 if clients.len() == 1 => format!("the client \"{}\" retried, and {made}", first.name),
        1 => format!("1 of {all} retried: \"{}\" {made}", first.name),
        some => format!("{some} of {all} retried; \"{}\" retried most, and {made}", first.name),
    }
}

/// Adds a capital and a full stop to `words`, and a prefix if they describe a simulation.
pub fn sentence(words: &str, is_simulated: bool) -> String {
    let words = format!("{}{words}", if is_simulated { "simulated: " } else { "" });
    let mut letters = words.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).chain(['.']).collect()
}

fn figures(summary: &Summary, evidence: &Evidence) -> String {
    let (state, stats) = summary.headline();
    if stats.calls == 0 {
        return "no call was recorded".to_owned();
    }
    let noun = if evidence.run.header.has_own_load() {
        format!("{state} call")
    } else {
        "call".to_owned()
    };
    let calls = |calls| counted(calls, &noun);
    let empty = stats.answers.map_or(0, |answers| answers.empty);
    if empty > 0 && stats.answered() == 0 {
        return format!("none of {} got an answer: {}", calls(stats.calls), emptiness(stats));
    }
    // A quick storm's calls are mostly its backlog, so their shares would make any cure look failed.
    if evidence.run.workload.quick && stats.completed > 0 {
        return match summary.complete {
            true => "this was a quick storm, so trust only whether it recovered, and none of the figures",
            false => "this quick storm ended before it had a verdict",
        }
        .to_owned();
    }
    let classes = &evidence.run.workload.classes;
    let shared = classes[0]
        .deadline
        .filter(|&first| classes.iter().all(|class| class.deadline == Some(first)));
    let deadline =
        shared.map_or("their class's".to_owned(), |deadline| format!("the {}", written(deadline)));
    let answered = match (stats.timely, stats.with_deadline) {
        (Some(timely), all) if all == stats.calls => {
            format!("{} of {} met {deadline} deadline", share(timely, all), calls(all))
        }
        (Some(timely), some) => {
            format!("{} of the {} with a deadline met it", share(timely, some), calls(some))
        }
        (None, _) => {
            let answered = share(stats.answered(), stats.calls);
            let how = if stats.gaps.blank > 0 { "got an answer" } else { "completed" };
            format!("{answered} of {} {how}", calls(stats.calls))
        }
    };
    // A blank answer has a first token too, so a p95 that rests on many of them would flatter.
    if stats.gaps.blank * 20 > stats.calls {
        return format!("{answered}, and {}", emptiness(stats));
    }
    // The p95 ranks all calls, so that failing the slow ones cannot improve it.
    let ttft = stats.ttft_all_ms.map(|all| ("TTFT", all.p95));
    match ttft.or(stats.e2e_all_ms.map(|all| ("end to end", all.p95))) {
        Some((name, p95 @ Latency::Ms(_))) => format!("{answered}, with p95 {name} {p95}"),
        _ if stats.timely.is_some() => format!(
            "{answered}, and {} of all calls got no answer",
            share(stats.calls - stats.completed, stats.calls)
        ),
        _ => answered,
    }
}

/// Says how many answers are empty, and why if the records show it.
fn emptiness(stats: &Stats) -> String {
    let answers = stats.answers.unwrap_or_default();
    // If more are cut off than have text, then some that are empty were cut off.
    let cause = match answers.cut_off > answers.count - answers.empty {
        true => ", as max_tokens ran out before any text (reasoning can use it up)",
        false => "",
    };
    format!("{} came back empty{cause}", count(answers.empty))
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
    if let Some(damage) = evidence.wholeness.damage() {
        return damage.to_owned();
    }
    match &evidence.end {
        (RunEnd::Interrupted, _) => "the run was interrupted".to_owned(),
        (RunEnd::ServerDied, _) => "the server died".to_owned(),
        (RunEnd::Failed, detail) => {
            format!("the run failed ({})", detail.as_deref().unwrap_or_default())
        }
        (RunEnd::CutOff, _) => "the run was killed or is still going".to_owned(),
        (RunEnd::Finished, _) => match evidence.run.header.part() {
            Some(shard) => format!("this is only {shard}, to be merged with the others"),
            None => "records are missing from the folder".to_owned(),
        },
    }
}

pub fn incomplete(summary: &Summary, evidence: &Evidence) -> Option<String> {
    if let Some(damage) = evidence.wholeness.damage() {
        return Some(format!("{damage}; restore the folder from a copy, or run again"));
    }
    let (whole, planned) = (evidence.whole_repeats(), evidence.run.schedule.repeats.len());
    let bias = match summary.ended {
        // A gateway records each call while it is still open.
        RunEnd::CutOff if evidence.run.folder.join(OPEN_CALLS).exists() => "",
        RunEnd::CutOff => {
            "; calls that were still open are missing, and they tend to be the slow ones"
        }
        _ => "",
    };
    let cause = why_incomplete(evidence);
    (!summary.complete)
        .then(|| format!("{cause}: {whole} of {planned} repeats ran to their end{bias}"))
}
