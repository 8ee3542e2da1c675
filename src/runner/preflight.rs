//! Finds the warnings that can be given about an arm before its load is sent.

use super::target::Target;
use crate::analysis::recovery_doubts;
use crate::analysis::storm_size::Enlargement;
use crate::config::{Policy, Reuse};
use crate::console::shell_word;
use crate::plan::shortfalls;
use crate::record::Capacity;
use crate::schedule::Schedule;
use crate::terms::{Warning, WarningCode};
use crate::units::{count, time};

/// Above this share of failures, the measured capacity is in doubt.
const TOLERATED_FAILURES: f64 = 0.02;

pub fn of(
    target: &Target,
    policy: &Policy,
    schedule: &Schedule,
    capacity: Option<Capacity>,
) -> Vec<Warning> {
    let workload = &target.job.workload;
    let mut warnings = target.warnings.clone();
    warnings.extend(recovery_doubts(workload, schedule, policy, capacity));
    warnings.extend(shortfalls(&target.job, capacity.map(|capacity| capacity.calls_per_s)));
    warnings.extend(capacity.and_then(capacity_errors));
    // A capacity that was measured before this run has had its own warning.
    if target.job.preparation.capacity.is_none()
        && capacity.is_some_and(|capacity| capacity.cut_short)
    {
        let words = format!(
            "the search for capacity reached its limit of {} while more calls in flight might still \
             have gained, so the capacity may be too low and the load too light; raise `calibration`",
            time(target.job.calibration_limit())
        );
        warnings.push(Warning::new(WarningCode::CapacityCutShort, words));
    }
    if workload.quick {
        let words = "this quick storm starts with its backlog and stops early, so only its verdict on \
                     recovery counts; that can differ from the full storm's in up to 1 case in 20";
        warnings.push(Warning::new(WarningCode::QuickStorm, words));
    }
    let joins_identical =
        policy.gateway.as_ref().is_some_and(|rule| rule.coalesce_identical.is_some());
    if joins_identical && workload.prompts.reuse == Reuse::Fresh {
        let words = "coalesce_identical finds nothing to join, as reuse = \"fresh\" makes every call unique";
        warnings.push(Warning::new(WarningCode::PolicyIdle, words));
    }
    let watches = policy.gateway.as_ref().is_some_and(|rule| rule.watches_first_tokens());
    if watches && workload.classes.iter().any(|class| !class.streams) {
        let words = "the gateway watches first tokens, but an answer that is not streamed shows none until its \
                     end; its limits must allow for whole answers";
        warnings.push(Warning::new(WarningCode::PolicySignal, words));
    }
    warnings
}

fn capacity_errors(Capacity { calls, failed, refused, .. }: Capacity) -> Option<Warning> {
    let refused = refused.unwrap_or(0);
    let all = calls + failed + refused;
    let [of_all, some_failed, some_refused] = [all, failed, refused].map(count);
    let what = match (refused, failed) {
        (0, _) if failed as f64 <= all as f64 * TOLERATED_FAILURES => return None,
        (0, _) => format!("{some_failed} of {of_all} calls failed"),
        (_, 0) => format!("{some_refused} of {of_all} calls were refused"),
        _ => format!("{some_refused} of {of_all} calls were refused and {some_failed} failed"),
    };
    let words = format!(
        "{what} while capacity was measured. Further calls took their place, but the capacity is \
         less sure than a sound server's; mend the cause, or give each phase a `rate`"
    );
    Some(Warning::new(WarningCode::CapacityErrors, words))
}

/// Returns the lines that give the user's `command` with the flags that enlarge its storm.
pub fn enlarged(command: &[String], by: &Enlargement) -> Option<String> {
    let flags = [
        by.time_scale.map(|scale| ("--time-scale", scale.to_string())),
        by.last_phase.map(|length| ("--last-phase", format!("{}s", length.as_secs()))),
    ];
    let flags: Vec<_> = flags.into_iter().flatten().collect();
    // The folder of --out is left out too, because this run has already taken it.
    let is_replaced = |word: &str| word == "--out" || flags.iter().any(|&(flag, _)| flag == word);
    let (mut kept, mut words) = (Vec::new(), command.iter());
    while let Some(word) = words.next() {
        match word.split_once('=') {
            _ if is_replaced(word) => drop(words.next()),
            Some((flag, _)) if is_replaced(flag) => {}
            _ => kept.push(shell_word(word)),
        }
    }
    kept.extend(flags.iter().map(|(flag, value)| format!("{flag} {value}")));
    let what = if command.is_empty() { "your command with these flags" } else { "this" };
    (!flags.is_empty())
        .then(|| format!("\n  For that, press Ctrl-C and run {what}:\n  {}", kept.join(" ")))
}
