//! The figures of one group of calls: cold, warm, a repeat or a phase.

use std::borrow::Cow;
use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::distribution::{Curve, Distribution, Times};
use super::quality::{Answers, Quality, QualityTally};
use super::samples::{Sampled, ServerMeans};
use super::storm::Storm;
use super::tokens::{TokenRates, Tokens};
use crate::record::{AttemptRecord, CallRecord, Figures};
use crate::terms::Outcome;
use crate::units::seconds;

/// Error messages that quote numbers all differ, so past this many they count as "other errors".
const MOST_ERROR_KINDS: usize = 50;
pub const NO_OUTPUT: &str = "embeddings and rerank give one whole reply, with no output tokens";

#[derive(Debug, Serialize, JsonSchema)]
pub struct Stats {
    pub calls: u64,
    pub completed: u64,
    /// Only these can be timely.
    pub with_deadline: u64,
    pub timely: Option<u64>,
    #[serde(flatten)]
    pub storm: Storm,
    /// Executions for each call.
    pub amplification: Option<f64>,
    /// Token counts are of completed calls, and unknown if any of them lacks one.
    pub output_tokens: Option<u64>,
    pub prompt_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
    #[serde(flatten)]
    pub rates: TokenRates,
    /// What `completed_per_hour` divides by.
    pub span_s: f64,
    pub completed_per_hour: Option<f64>,
    pub timely_per_hour: Option<f64>,
    /// Of calls that arrive at a set rate: as planned, and as their first attempts went out.
    pub offered_per_s: Option<f64>,
    pub sent_per_s: Option<f64>,
    pub outcomes: BTreeMap<Outcome, u64>,
    /// The commonest first.
    pub errors: Vec<ErrorCount>,
    /// Null where no answer was checked, which is not the same as all passing.
    pub quality: Option<Quality>,
    /// Answers that passed their checks.
    pub correct_per_hour: Option<f64>,
    pub answers: Option<Answers>,
    pub ttft_ms: Option<Distribution>,
    pub first_answer_ms: Option<Distribution>,
    pub client_wait_ms: Option<Distribution>,
    pub retry_ms: Option<Distribution>,
    pub gateway_wait_ms: Option<Distribution>,
    pub queue_wait_ms: Option<Distribution>,
    pub prefill_ms: Option<Distribution>,
    pub decode_ms: Option<Distribution>,
    pub tpot_ms: Option<Distribution>,
    /// The gaps between an answer's chunks of output.
    pub itl_ms: Option<Distribution>,
    /// Each answer's longest such gap.
    pub longest_gap_ms: Option<Distribution>,
    pub e2e_ms: Option<Distribution>,
    pub send_lag_ms: Option<Distribution>,
    pub ttft_all_ms: Option<Distribution>,
    pub e2e_all_ms: Option<Distribution>,
    pub breakdown_ms: Option<Breakdown>,
    pub server_means: Option<ServerMeans>,
    pub peak_server_queue: Option<f64>,
    pub peak_kv_use_pct: Option<f64>,
    pub peak_gpu_memory_mib: Option<f64>,
    /// What the GPUs used meanwhile. Null for a class, a model or a replica.
    pub energy_j: Option<f64>,
    /// Says why the figures of output are null, if these calls' API generates no tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub no_output_why: Option<&'static str>,
    /// Holds the percentile curves of TTFT and of end-to-end time, with unanswered calls included.
    #[serde(skip)]
    pub curves: [Curve; 2],
    #[serde(skip)]
    pub gaps: Gaps,
}

/// Counts the calls that say less than a whole answer does, and so could flatter a figure.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gaps {
    /// These calls completed with nothing but white space or reasoning.
    pub blank: u64,
    /// The gateway refused every attempt of these calls, so the server never saw them.
    pub never_sent: u64,
    /// The gateway refused the attempt that decided these calls.
    pub shed: u64,
    /// These sums also count the answers that came with no count of their tokens.
    pub tokens: Tokens,
    /// The per-hour figures divide by a time that lost calls, of any class, may have shortened.
    pub span_may_be_cut_short: bool,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct ErrorCount {
    pub message: String,
    pub calls: u64,
}

/// Means over the completed calls, which add up to the mean of `e2e_ms`.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Breakdown {
    pub client_wait: f64,
    pub send_lag: f64,
    pub retry: f64,
    pub gateway_wait: f64,
    pub queue_wait: Option<f64>,
    pub prefill: Option<f64>,
    pub unsplit: f64,
    pub decode: Option<f64>,
}

#[derive(Default)]
pub struct Tally {
    gaps: Gaps,
    outcomes: BTreeMap<Outcome, u64>,
    with_deadline: u64,
    timely: u64,
    pub storm: Storm,

    errors: BTreeMap<String, u64>,
    ttft: Times,
    /// Holds the TTFT of each call that the user interrupted in the midst of its answer.
    interrupted_ttft_us: Vec<u64>,
    first_answer: Times,
    client_wait: Times,
    retry: Times,
    gateway_wait: Times,
    queue_wait: Times,
    prefill: Times,
    decode: Times,
    tpot: Times,
    itl: Times,
    longest_gap: Times,
    prompt_pace: Times,
    e2e: Times,
    send_lag: Times,
    /// The sums are in the order of `Breakdown`'s fields.
    part_sums_us: [f64; 8],
    pub spans: Spans,
    pub sampled: Sampled,
    pub quality: QualityTally,
}

#[derive(Clone, Copy, Default)]
pub struct Spans {
    /// Completed, timely and correct calls are each counted over one of these times.
    pub measured_us: [f64; 3],
    /// Those times end with the last call, and some call was lost that might have ended later.
    pub may_be_cut_short: bool,
    /// Only a group that had the servers to itself bears their price.
    pub price_per_hour: Option<f64>,
    pub paced_calls: u64,
    pub paced_us: u64,
    pub sending_us: u64,
}

impl Stats {
    /// Counts the calls that got an answer which is not blank.
    pub fn answered(&self) -> u64 {
        self.completed - self.gaps.blank
    }
}

impl Tally {
    /// Counts a call, and keeps its times.
    pub fn add(&mut self, call: &CallRecord, figures: Option<&Figures>, is_timely: Option<bool>) {
        self.count(call, is_timely);
        self.time(call, figures);
    }

    pub fn count(&mut self, call: &CallRecord, is_timely: Option<bool>) {
        *self.outcomes.entry(call.outcome).or_default() += 1;
        self.with_deadline += u64::from(is_timely.is_some());
        self.timely += u64::from(is_timely == Some(true));
        call.attempts.iter().for_each(|attempt| self.storm.add_attempt(attempt));
        let Some(answer) = call.answer() else {
            let is_shed = |attempt: &AttemptRecord| attempt.shed.is_some();
            let is_decided_so = call.deciding_attempt().is_some_and(is_shed);
            self.gaps.shed += u64::from(is_decided_so);
            self.gaps.never_sent += u64::from(is_decided_so && call.attempts.iter().all(is_shed));
            return;
        };
        self.gaps.blank += u64::from(call.is_blank());
        self.gaps.tokens.add(answer);
    }

    /// Notes that the user's interruption, and not the server, left a call unanswered.
    pub fn add_interrupted(&mut self, call: &CallRecord) {
        match call.last_execution.as_ref().and_then(|last| last.first_token_us) {
            Some(at) => self.interrupted_ttft_us.push(at.saturating_sub(call.planned_us)),
            None => self.ttft.add_interrupted(call.age_us()),
        }
        self.e2e.add_interrupted(call.age_us());
    }

    pub fn time(&mut self, call: &CallRecord, figures: Option<&Figures>) {
        self.send_lag.add(call.send_lag_us());
        let Some(figures) = figures else { return self.add_error(call) };
        self.ttft.add(figures.ttft_us);
        self.first_answer.add(figures.first_answer_us);
        self.client_wait.add(Some(figures.client_wait_us));
        self.retry.add(Some(figures.retry_us));
        self.gateway_wait.add(Some(figures.gateway_wait_us));
        self.queue_wait.add(figures.queue_wait_us);
        self.prefill.add(figures.prefill_us);
        self.decode.add(figures.decode_us);
        self.tpot.add(figures.tpot_us);
        call.answer().into_iter().for_each(|answer| self.itl.add_all(&answer.gaps_us));
        self.longest_gap.add(figures.longest_gap_us);
        self.prompt_pace.add(figures.prompt_pace_us);
        self.e2e.add(Some(figures.e2e_us));
        let parts = [
            figures.client_wait_us,
            figures.send_lag_us,
            figures.retry_us,
            figures.gateway_wait_us,
            figures.queue_wait_us.unwrap_or(0),
            figures.prefill_us.unwrap_or(0),
            figures.unsplit_us,
            figures.decode_us.unwrap_or(0),
        ];
        self.part_sums_us.iter_mut().zip(parts).for_each(|(sum, part)| *sum += part as f64);
    }

    fn add_error(&mut self, call: &CallRecord) {
        let Some(message) = call.error() else { return };
        let has_room = self.errors.len() < MOST_ERROR_KINDS || self.errors.contains_key(message);
        let kind = if has_room { message } else { "other errors" };
        *self.errors.entry(kind.to_owned()).or_default() += 1;
    }

    pub fn stats(&self, has_deadline: bool, streamed: bool) -> Stats {
        let count_of = |outcome| self.outcomes.get(&outcome).copied().unwrap_or(0);
        let outcomes = BTreeMap::from(Outcome::ALL.map(|outcome| (outcome, count_of(outcome))));
        let (calls, completed) = (outcomes.values().sum::<u64>(), outcomes[&Outcome::Completed]);
        let timely = has_deadline.then_some(self.timely);
        let per_second =
            |count: u64, span_us| (span_us > 0).then(|| count as f64 / seconds(span_us));
        let per_hour = |count: u64, span_us: f64| {
            (span_us > 0.0).then(|| count as f64 * 3600.0 / (span_us / 1e6))
        };
        let [completed_us, timely_us, correct_us] = self.spans.measured_us;
        let mut ttft_all = Cow::Borrowed(&self.ttft);
        self.interrupted_ttft_us.iter().for_each(|&micros| ttft_all.to_mut().add(Some(micros)));
        let is_timed = self.send_lag.count() > 0;
        let without_ttft = calls - ttft_all.count();
        let error = |(message, calls)| ErrorCount { message, calls };
        let mut errors: Vec<_> = self.errors.clone().into_iter().map(error).collect();
        errors.sort_by_key(|error| std::cmp::Reverse(error.calls));
        let has_ttft = streamed && self.ttft.count() == completed;
        let quality = self.quality.checked();
        let (tokens, median) = (self.gaps.tokens, |times: &Times| times.distribution()?.p50.ms());
        let paces_ms = [&self.tpot, &self.prompt_pace].map(median);
        let executions = self.storm.executions.filter(|_| calls > 0);
        Stats {
            calls,
            completed,
            with_deadline: self.with_deadline,
            timely,
            storm: self.storm.clone(),
            amplification: executions.map(|all| all as f64 / calls as f64),
            output_tokens: tokens.output_total(),
            prompt_tokens: tokens.prompt.total(),
            cached_tokens: tokens.cached.total(),
            rates: tokens.rates(completed_us / 1e6, paces_ms, self.spans.price_per_hour),
            span_s: completed_us / 1e6,
            completed_per_hour: per_hour(completed, completed_us),
            timely_per_hour: timely.and_then(|timely| per_hour(timely, timely_us)),
            offered_per_s: per_second(self.spans.paced_calls, self.spans.paced_us),
            sent_per_s: per_second(self.spans.paced_calls, self.spans.sending_us),
            outcomes,
            errors,
            correct_per_hour: quality
                .as_ref()
                .and_then(|quality| per_hour(quality.passed, correct_us)),
            quality,
            answers: self.quality.answers(),
            ttft_ms: self.ttft.distribution(),
            first_answer_ms: self.first_answer.distribution(),
            client_wait_ms: self.client_wait.distribution(),
            retry_ms: self.retry.distribution(),
            gateway_wait_ms: self.gateway_wait.distribution(),
            queue_wait_ms: self.queue_wait.distribution(),
            prefill_ms: self.prefill.distribution(),
            decode_ms: self.decode.distribution(),
            tpot_ms: self.tpot.distribution(),
            itl_ms: self.itl.distribution(),
            longest_gap_ms: self.longest_gap.distribution(),
            e2e_ms: self.e2e.distribution(),
            send_lag_ms: self.send_lag.distribution(),
            ttft_all_ms: ttft_all.with_unanswered(without_ttft).filter(|_| has_ttft),
            e2e_all_ms: self.e2e.with_unanswered(calls - completed),
            breakdown_ms: (completed > 0).then(|| self.breakdown(completed)),
            server_means: self.sampled.server_means(),
            peak_server_queue: self.sampled.peak_queue,
            peak_kv_use_pct: self.sampled.peak_kv_use_pct,
            peak_gpu_memory_mib: self.sampled.peak_gpu_memory_mib,
            energy_j: self.sampled.joules.total(),
            no_output_why: tokens.are_all_tokenless().then_some(NO_OUTPUT),
            curves: [
                if has_ttft && is_timed { ttft_all.curve(without_ttft) } else { Curve::new() },
                if is_timed { self.e2e.curve(calls - completed) } else { Curve::new() },
            ],
            gaps: Gaps { span_may_be_cut_short: self.spans.may_be_cut_short, ..self.gaps },
        }
    }

    fn breakdown(&self, completed: u64) -> Breakdown {
        let [client_wait, send_lag, retry, gateway_wait, queue_wait, prefill, unsplit, decode] =
            self.part_sums_us.map(|sum| (sum / completed as f64).round() / 1e3);
        let if_known = |times: &Times, mean| (times.count() > 0).then_some(mean);
        Breakdown {
            client_wait,
            send_lag,
            retry,
            gateway_wait,
            queue_wait: if_known(&self.queue_wait, queue_wait),
            prefill: if_known(&self.prefill, prefill),
            unsplit,
            decode: if_known(&self.decode, decode),
        }
    }
}

impl Spans {
    pub fn add(&mut self, other: Self) {
        for (sum, span) in self.measured_us.iter_mut().zip(other.measured_us) {
            *sum += span;
        }
        self.may_be_cut_short |= other.may_be_cut_short;
        self.price_per_hour = other.price_per_hour;
        self.paced_calls += other.paced_calls;
        self.paced_us = self.paced_us.saturating_add(other.paced_us);
        self.sending_us = self.sending_us.saturating_add(other.sending_us);
    }
}
