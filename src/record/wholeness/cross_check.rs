//! Finds lost records in a folder that does not say how many it holds, from those that are left.
//!
//! Only stormgauge 0.1.0 wrote such folders, so each rule here states what that release always did.

use std::io::Read;

use serde_json::Value;

use super::census::{Census, RepeatCensus};
use super::numbers::Numbers;
use super::{MISSING, differs};
use crate::record::lines::open_plain;
use crate::record::{CALLS, EVENTS, EXECUTIONS, PASSAGES, RELAYED, SAMPLES, STRAGGLERS, VERDICTS};
use crate::record::{Run, RunEnd, SUMMARY};
use crate::terms::Repeat;
use crate::units::counted;

/// The judge was asked about every answer, unless it had failed this often.
const MOST_FAILED_VERDICTS: u64 = 10;
const SIMULATED_SAMPLE_GAP_US: u64 = 1_000_000;
const LARGEST_SUMMARY: u64 = 64 << 20;

pub fn fault(run: &Run, census: &Census) -> Option<String> {
    let unseen = RepeatCensus::default();
    let of_repeat = |&repeat| {
        let own = census.repeats.get(&repeat).unwrap_or(&unseen);
        events(run, census, repeat, own)
            .or_else(|| {
                differs(&format!("{CALLS}, for {repeat},"), "call", own.calls, own.end?.calls)
            })
            .or_else(|| samples(run, census, repeat, own))
            .or_else(|| (own.is_joined && own.relayed == 0).then(|| lacks(RELAYED, repeat)))
    };
    let requests = if run.header.recorded { recorded_requests } else { sent_requests };
    let first = run.schedule.repeats.iter().find_map(of_repeat);
    first
        .or_else(|| requests(run, census))
        .or_else(|| verdicts(run, census))
        .or_else(|| against_summary(run, census))
}

fn lacks(file: &str, what: impl std::fmt::Display) -> String {
    format!("{MISSING} ({file} lacks {what})")
}

fn fewer(file: &str, thing: &str, found: u64, least: u64) -> Option<String> {
    differs(file, thing, found, least).filter(|_| found < least)
}

fn events(run: &Run, census: &Census, repeat: Repeat, own: &RepeatCensus) -> Option<String> {
    let is_lacking = match own.end {
        None => census.end == Some(RunEnd::Finished),
        Some(end) => {
            own.start_us.is_none()
                || (end.whole && own.ended_phases.len() < run.schedule.phases.len())
        }
    };
    is_lacking.then(|| lacks(EVENTS, format_args!("a start or an end in {repeat}")))
}

/// A simulation took a sample every second. A real run scraped the server before each repeat, or
/// recorded why it could not.
fn samples(run: &Run, census: &Census, repeat: Repeat, own: &RepeatCensus) -> Option<String> {
    let end = own.end.filter(|end| end.whole)?;
    if run.header.simulation.is_none() {
        let is_lacking = own.server_samples == 0 && !census.unavailable.contains("server_metrics");
        return is_lacking.then(|| lacks(SAMPLES, repeat));
    }
    let least = end.at_us.saturating_sub(own.start_us?).div_ceil(SIMULATED_SAMPLE_GAP_US);
    let words = fewer(&format!("{SAMPLES}, for {repeat},"), "GPU sample", own.gpu_samples, least);
    words.filter(|_| run.header.merged_from.is_empty())
}

/// Each execution began with an attempt or with a gateway's retry. With no gateway, each attempt
/// became an execution too.
fn sent_requests(run: &Run, census: &Census) -> Option<String> {
    if let Some(words) = lost_executions(census, &census.named_executions) {
        return Some(words);
    }
    let unexplained = census.first_executions.saturating_sub(census.unattached_attempts);
    if unexplained > 0 {
        let what = counted(unexplained, "execution");
        return Some(lacks(STRAGGLERS, format_args!("the attempts behind {what}")));
    }
    let words = fewer(EXECUTIONS, "record", census.first_executions, census.attempts);
    words.filter(|_| run.policy.gateway.is_none())
}

fn lost_executions(census: &Census, wanted: &Numbers) -> Option<String> {
    let lost = wanted.missing_from(&census.executions);
    let what = counted(lost, "execution");
    (lost > 0).then(|| lacks(EXECUTIONS, format_args!("{what} that attempts refer to")))
}

/// A recording logged each request as it came in, and again as it went on to the server. An
/// execution that reached no server was not recorded.
fn recorded_requests(_: &Run, census: &Census) -> Option<String> {
    let unrecorded = census.received.saturating_sub(census.attempts);
    let what = counted(unrecorded, "attempt");
    (unrecorded > 0)
        .then(|| lacks(STRAGGLERS, format_args!("{what} that {PASSAGES} has")))
        .or_else(|| fewer(PASSAGES, "received request", census.received, census.attempts))
        .or_else(|| {
            fewer(PASSAGES, "forwarded request", census.forwarded, census.files[EXECUTIONS].records)
        })
        .or_else(|| lost_executions(census, &census.answering_executions))
}

fn verdicts(run: &Run, census: &Census) -> Option<String> {
    let judged_all = run.workload.quality.judge.is_some()
        && census.end == Some(RunEnd::Finished)
        && census.failed_verdicts < MOST_FAILED_VERDICTS;
    fewer(VERDICTS, "record", census.files[VERDICTS].records, census.answers_for_the_judge)
        .filter(|_| judged_all)
}

/// Some records are referred to by no other, such as a straggler that the gateway refused. The
/// summary that was saved with the run counted them. It can only make a folder incomplete, so an
/// edited summary flatters nothing.
fn against_summary(run: &Run, census: &Census) -> Option<String> {
    let mut text = Vec::new();
    open_plain(&run.folder.join(SUMMARY))
        .ok()?
        .take(LARGEST_SUMMARY)
        .read_to_end(&mut text)
        .ok()?;
    let summary: Value = serde_json::from_slice(&text).ok()?;
    let at = |pointer: &str| summary.pointer(pointer).and_then(Value::as_u64).unwrap_or(0);
    let total = |name| at(&format!("/cold/{name}")).saturating_add(at(&format!("/warm/{name}")));
    let gpu_samples = census.repeats.values().map(|repeat| repeat.gpu_samples).sum();
    let is_behind_proxy = run.workload.server.via.is_some();
    let (executions_file, executions) = match is_behind_proxy {
        true => (RELAYED, census.forwarded.saturating_sub(census.undelivered)),
        false => (EXECUTIONS, census.files[EXECUTIONS].records),
    };
    let counts = [
        (STRAGGLERS, "attempt", census.attempts, total("attempts")),
        (executions_file, "execution", executions, total("executions")),
        (SAMPLES, "GPU sample", gpu_samples, at("/gpu/samples")),
    ];
    if let Some((file, thing, found, then)) = counts.into_iter().find(|one| one.2 < one.3) {
        let lost = counted(then - found, thing);
        return Some(lacks(file, format_args!("{lost} that {SUMMARY} counted")));
    }
    // The summary did not count the server's samples, but it has their peaks.
    let peaks = [
        ("peak_server_queue", census.peak_server_queue),
        ("peak_kv_use_pct", census.peak_kv_use_pct),
    ];
    let (name, _) = peaks.into_iter().find(|&(name, found)| {
        ["cold", "warm"].iter().any(|state| summary[state][name].as_f64() > Some(found))
    })?;
    Some(lacks(SAMPLES, format_args!("the sample with the {name} of {SUMMARY}")))
}
