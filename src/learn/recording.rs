//! Makes a layer from a gateway's recording, which shows only the failures that happened to occur.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Attempt, Learned, waits};
use crate::config::{HintRule, OnTimeout, Streams, Trigger};
use crate::console::excerpt;
use crate::error::{Error, Exit, Result};
use crate::record::{AttemptRecord, CallRecord, Run};
use crate::terms::Outcome;
use crate::units::{counted, seconds};

/// Only this many of the calls with a failed attempt are looked at.
const MOST_CALLS: usize = 10_000;
const MOST_CLIENTS: usize = 20;

/// `client` is a part of the name that the recording's report gives the client.
pub fn from_recording(name: &str, run: &Run, client: Option<&str>) -> Result<Learned> {
    if !run.header.recorded {
        return Err(Error::input("this run is no recording, and its policy is known already")
            .at(run.folder.display())
            .help("record real clients with `stormgauge gateway --record DIR` or `stormgauge serve --record DIR`"));
    }
    let (client, calls) = failing_calls(run, client)?;
    let source = format!(
        "{} of {client} that had a failure, in a recording",
        counted(calls.len() as u64, "call")
    );
    let mut learned = Learned::new(name, source);
    let earlier_attempts = || calls.iter().flat_map(|call| call.windows(2).map(|pair| &pair[0]));
    let mut retried: Vec<_> = earlier_attempts().filter_map(trigger).collect();
    retried.sort_by_key(|one| serde_json::json!(one).to_string());
    retried.dedup();

    // A call that is cut off by the recording's end has too few attempts, and identical calls with no
    // id can merge into one with too many. So the most common count among those that gave up holds.
    let gave_up = |call: &&Vec<AttemptRecord>| {
        call.last()
            .and_then(trigger)
            .is_some_and(|last| retried.is_empty() || retried.contains(&last))
    };
    let mut counts = BTreeMap::<usize, u64>::new();
    calls.iter().filter(gave_up).for_each(|call| *counts.entry(call.len()).or_default() += 1);
    let usual = counts
        .iter()
        .max_by_key(|&(&attempts, &calls)| (calls, attempts))
        .map(|(&attempts, _)| attempts);
    let answered =
        calls.iter().filter(|call| call.last().is_some_and(|last| last.outcome.is_answer()));
    let most_answered = answered.map(Vec::len).max().unwrap_or(0);
    let attempts =
        usual.unwrap_or_else(|| calls.iter().map(Vec::len).max().unwrap_or(1)).max(most_answered);
    learned.attempts_are_exact = usual == Some(attempts);
    if !learned.attempts_are_exact {
        learned.note_unseen("attempts", "no call was seen to use them all, so there may be more");
    }

    let seen: Vec<Vec<Attempt>> =
        calls.iter().map(|call| call.iter().take(attempts).map(attempt).collect()).collect();
    // After these statuses the client may have followed a Retry-After, which is not recorded.
    let pauses = |counts: fn(&AttemptRecord) -> bool| -> Vec<_> {
        let of_call = calls.iter().zip(&seen).flat_map(|(call, seen)| {
            waits::of_call(seen).filter(move |&(retries, _)| counts(&call[retries as usize]))
        });
        of_call.collect()
    };
    let mut own_pauses = pauses(|before| !matches!(before.status, Some(429 | 503)));
    if own_pauses.is_empty() && attempts > 1 {
        own_pauses = pauses(|_| true);
        learned.note_unseen(
            "backoff",
            "every pause followed a 429 or a 503, and may have been a Retry-After",
        );
    }
    let longest = seen.iter().max_by_key(|call| call.len()).map_or(&[][..], Vec::as_slice);
    let loops = learned.set_retries(longest, &own_pauses);

    let hung_up = calls.iter().flatten().filter(|one| one.outcome == Outcome::TimedOut);
    let lasted = hung_up.map(|one| seconds(one.ended_us.saturating_sub(one.sent_us))).collect();
    learned.layer.timeout = waits::median(lasted).map(waits::rounded);
    learned.note_unseen("timeout", match learned.layer.timeout {
        Some(_) => "this is the median time to a hang-up, which may come from an idle_timeout or a header_timeout",
        None => "the client never hung up",
    });
    if seen.iter().flat_map(|call| call.windows(2)).any(|pair| pair[0].is_left_open_for(&pair[1])) {
        learned.layer.on_timeout = OnTimeout::Abandon;
    }
    (learned.layer.retry_on, learned.layer.retry_after) =
        (retried.clone(), Some(HintRule::default()));
    learned.note_unseen("retry_on", "only the failures that occurred are listed");
    for key in ["streams", "retry_after", "should_retry_header"] {
        learned.note_unseen(key, "a recording does not show it");
    }
    loops.into_iter().for_each(|loops| {
        learned.split(loops, [(); 2].map(|()| (retried.clone(), Streams::Always)))
    });
    Ok(learned)
}

/// Returns the one client that is meant, and the attempts of its calls in which one failed.
fn failing_calls(run: &Run, wanted: Option<&str>) -> Result<(String, Vec<Vec<AttemptRecord>>)> {
    let (mut by_client, mut kept) = (BTreeMap::<String, Vec<Vec<AttemptRecord>>>::new(), 0);
    run.calls(|CallRecord { context, attempts, .. }| {
        let client = context.caller.map(|caller| caller.client).unwrap_or_default();
        let is_wanted = wanted.is_none_or(|part| client.contains(part));
        let has_room = kept < MOST_CALLS
            && (by_client.len() < MOST_CLIENTS || by_client.contains_key(&client));
        if is_wanted && has_room && attempts.iter().any(|one| trigger(one).is_some()) {
            by_client.entry(client).or_default().push(attempts);
            kept += 1;
        }
        Ok(())
    })?;
    if let Some(exact) = wanted.and_then(|name| by_client.remove_entry(name)) {
        return Ok(exact);
    }
    if by_client.len() > 1 {
        let names: Vec<_> =
            by_client.keys().map(|name| format!("\"{}\"", excerpt(name, 80))).collect();
        return Err(Error::input(format!(
            "several clients had failures in this recording: {}",
            names.join(", ")
        ))
        .at(run.folder.display())
        .help("choose one with --client, by its name or a part of it"));
    }
    by_client.pop_first().ok_or_else(|| {
        let whose = if wanted.is_some() { "a client of that name" } else { "any client" };
        Error::new(Exit::Inconclusive, format!("no attempt of {whose} failed in this recording, so it shows no retry"))
            .at(run.folder.display())
            .help("record through `stormgauge serve --faults FILE`, or give `learn` a command that makes one call")
    })
}

/// Returns the failure as the client saw it. The gateway passes a lost connection on as a 502.
fn trigger(attempt: &AttemptRecord) -> Option<Trigger> {
    match (attempt.outcome, attempt.status) {
        (Outcome::Completed | Outcome::Empty | Outcome::Unfinished, _) => None,
        (Outcome::TimedOut, _) => Some(Trigger::Timeout),
        (_, Some(code @ 400..=599)) => Some(Trigger::Status(code)),
        (_, Some(_)) => Some(Trigger::BrokenStream),
        (_, None) => Some(Trigger::Status(502)),
    }
}

fn attempt(record: &AttemptRecord) -> Attempt {
    let [arrived, ended] = [record.sent_us, record.ended_us].map(Duration::from_micros);
    Attempt { arrived, ended: Some(ended), sdk_retries: None, streams: false }
}
