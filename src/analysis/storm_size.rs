//! Says whether a planned storm is large enough for a verdict on recovery, and what would make it so.

use std::time::Duration;

use crate::config::{Cancel, Policy, RetryRule, Workload};
use crate::input::written;
use crate::record::Capacity;
use crate::schedule::{PlannedPhase, Schedule, Triggers};
use crate::terms::{FEWEST_JUDGED_CALLS, Warning, WarningCode};
use crate::units::{about, counted, figure, round_up};

/// In a queueing model of a retry storm, fewer calls in one timeout, or a last phase of fewer
/// timeouts, often gave the wrong verdict by chance.
pub const FEWEST_CALLS_IN_A_TIMEOUT: f64 = 80.0;
pub const FEWEST_TIMEOUTS: u32 = 9;
/// The verdict rests on a quarter of the calls after the last trigger.
pub const FEWEST_CALLS_AFTER: f64 = 4.0 * FEWEST_JUDGED_CALLS as f64;
/// A storm is made this much larger than it must be, because the next run measures capacity anew.
pub const SIZE_MARGIN: f64 = 1.25;
/// On the simulated vLLM, cancelling cured the full-length storm only with shorter answers than this.
const SHORT_ANSWER_TOKENS: u64 = 64;

/// The settings that would make a storm large enough.
pub struct Enlargement {
    reasons: Vec<String>,
    pub time_scale: Option<f64>,
    /// The last phase's duration as a file gives it, before the time scale.
    pub last_phase: Option<Duration>,
    /// All repeats of one arm would then take this long.
    pub length: Duration,
}

/// Warns of each way in which a plan's verdict on recovery could not be trusted.
pub fn doubts(
    workload: &Workload,
    schedule: &Schedule,
    policy: &Policy,
    capacity: Option<Capacity>,
) -> Vec<Warning> {
    let too_small = Enlargement::of(workload, schedule, policy, capacity);
    let is_judged = workload.has_deadline() && Triggers::of(schedule).is_some();
    let timeout = own_timeout(workload, policy).filter(|_| is_judged);
    let too_short = timeout.and_then(|_| short_answers(workload, policy));
    too_small.map(|enlargement| enlargement.warning()).into_iter().chain(too_short).collect()
}

fn own_timeout(workload: &Workload, policy: &Policy) -> Option<Duration> {
    policy.patience(&workload.classes).filter(|&timeout| timeout < RetryRule::DEFAULT_TIMEOUT)
}

impl Enlargement {
    /// Returns `None` if the storm is large enough, or if there is no storm.
    pub fn of(
        workload: &Workload,
        schedule: &Schedule,
        policy: &Policy,
        capacity: Option<Capacity>,
    ) -> Option<Self> {
        Triggers::of(schedule).filter(|_| workload.has_deadline())?;
        let last = schedule.phases.last()?;
        let whole = last.length().unwrap_or_default();
        let end: Duration = schedule.phases.iter().filter_map(PlannedPhase::length).sum();
        let after_faults = schedule.faults.last().map(|fault| end.saturating_sub(fault.end()));
        let length = after_faults.map_or(whole, |after| whole.min(after));
        let (stretch, part) = match length < whole {
            true => ("the time after the last fault", length.div_duration_f64(whole)),
            false => ("the last phase", 1.0),
        };
        let with_deadline = workload.classes.iter().filter(|class| class.deadline.is_some());
        let judged: f64 = with_deadline.map(|class| class.share / 100.0).sum();
        let in_last_phase = (last.calls().unwrap_or(0) * workload.repeats.warm) as f64 * judged;
        let (calls, timeout) = ((in_last_phase * part).round(), own_timeout(workload, policy));

        let in_a_timeout =
            timeout.zip(capacity).map(|(timeout, rate)| timeout.as_secs_f64() * rate.calls_per_s);
        let in_a_timeout = in_a_timeout.filter(|&calls| calls < FEWEST_CALLS_IN_A_TIMEOUT);
        let enough_timeouts = timeout.unwrap_or_default() * FEWEST_TIMEOUTS;
        let reasons = [
            in_a_timeout.map(|calls| {
                format!(
                    "the server finishes {} calls in one timeout, and {FEWEST_CALLS_IN_A_TIMEOUT} are needed",
                    figure(calls)
                )
            }),
            (calls < FEWEST_CALLS_AFTER).then(|| {
                format!("{stretch} has {calls} calls over all warm repeats, and {FEWEST_CALLS_AFTER} are needed")
            }),
            (length < enough_timeouts.mul_f64(0.999))
                .then(|| format!("{stretch} is under {FEWEST_TIMEOUTS} timeouts long")),
        ];
        let reasons: Vec<_> = reasons.into_iter().flatten().collect();

        let time_scale = in_a_timeout.map(|calls| {
            round_up(workload.time_scale * SIZE_MARGIN * FEWEST_CALLS_IN_A_TIMEOUT / calls)
        });
        let growth = time_scale.map_or(1.0, |scale| scale / workload.time_scale);
        // The calls come at the same rate however long the phase is.
        let for_calls =
            whole.as_secs_f64() * FEWEST_CALLS_AFTER / (in_last_phase * growth).max(1.0);
        let lack_s = match length.as_secs_f64() {
            length_s if length_s < for_calls => for_calls * SIZE_MARGIN - length_s,
            _ => 0.0,
        };
        let lack_s = lack_s.max(enough_timeouts.saturating_sub(length).as_secs_f64());
        let last_phase = (lack_s > length.as_secs_f64() * 0.001)
            .then(|| round_up((whole.as_secs_f64() + lack_s) / workload.time_scale).ceil());
        let added_s = last_phase.map_or(0.0, |own| own * workload.time_scale - whole.as_secs_f64());
        let repeats = (workload.repeats.cold + workload.repeats.warm) as f64;
        let seconds = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        (!reasons.is_empty()).then(|| Self {
            reasons,
            time_scale,
            last_phase: last_phase.map(seconds),
            length: seconds((end.as_secs_f64() + added_s) * growth * repeats),
        })
    }

    pub fn warning(&self) -> Warning {
        let changes = [
            self.time_scale.map(|scale| format!("time_scale = {scale}")),
            self.last_phase.map(|length| format!("a last phase of {}", written(length))),
        ];
        let changes: Vec<_> = changes.into_iter().flatten().collect();
        let remedy = match changes.is_empty() {
            true => "Give the last phase a duration and a rate".to_owned(),
            false => format!(
                "It needs {}, and then takes {} for each policy",
                changes.join(" and "),
                about(self.length)
            ),
        };
        let words = format!(
            "this storm is too small for its verdict on recovery to be trusted: {}. {remedy}",
            self.reasons.join("; ")
        );
        Warning::new(WarningCode::StormTooSmall, words)
    }
}

/// A call that is cancelled while it decodes has wasted its whole prefill, and that waste can keep a
/// storm alive. A short answer ends before its client gives up.
fn short_answers(workload: &Workload, policy: &Policy) -> Option<Warning> {
    let cancels = policy.gateway.as_ref().is_none_or(|rule| rule.cancel != Cancel::Never);
    let sets_lengths = workload.traces().next().is_some()
        || workload.classes.iter().any(|class| class.prompts.sets_output_lengths());
    let tokens = workload.classes.iter().map(|class| class.max_tokens).max()?;
    let words = format!(
        "the answers have at most {}, which hides the work that is wasted on cancelled calls, so a \
         server may recover here and collapse under real answers; unless yours are as short, use \
         max_tokens = 256 and ignore_eos = true",
        counted(tokens, "token")
    );
    let retries = policy.most_executions(&workload.classes) > 1;
    (cancels && retries && !sets_lengths && tokens < SHORT_ANSWER_TOKENS)
        .then(|| Warning::new(WarningCode::ShortStormAnswers, words))
}
