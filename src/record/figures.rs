//! Computes a call's figures from its timestamps, and so defines where each time starts and stops.

use serde::Serialize;

use super::{AttemptRecord, CallRecord, CallSize, Observed};
use crate::config::Class;
use crate::terms::Outcome;
use crate::units::micros;

/// No server decodes one stream faster than this. Closer chunks were buffered and read together.
pub const FASTEST_TOKEN_US: u64 = 200;
/// Fewer tokens than this may arrive together by chance, or from one step of speculative decoding.
const LEAST_BUFFERED_TOKENS: u64 = 4;
/// A server's parser may split a token, such as one that ends the reasoning, into two chunks.
const SPARE_CHUNKS: u64 = 2;

/// The times of a completed call. These parts add up to `e2e_us` exactly: client wait, send lag,
/// retries, gateway wait, queue wait, prefill, unsplit and decode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Figures {
    /// End-to-end time runs from the planned arrival to the end of the answer.
    pub e2e_us: u64,
    /// TTFT runs from the planned arrival to the first token of the attempt that completed.
    pub ttft_us: Option<u64>,
    /// This runs from the planned arrival to the first token that is not reasoning.
    pub first_answer_us: Option<u64>,
    /// Client wait covers the wait for the concurrency cap, and start-up jitter.
    pub client_wait_us: u64,
    pub send_lag_us: u64,
    /// Retry time covers earlier attempts, their backoff, and a finished answer's wait for a retry.
    pub retry_us: u64,
    /// Gateway wait covers the gateway's queue and its own retries.
    pub gateway_wait_us: u64,
    /// Queue wait is derived, so it includes transport, templating and tokenising.
    pub queue_wait_us: Option<u64>,
    /// Prefill time comes from the server's own clock.
    pub prefill_us: Option<u64>,
    /// This time in the server cannot be split into stages, because the server reports no timings.
    pub unsplit_us: u64,
    /// Decode time runs from the first token to the end of the answer.
    pub decode_us: Option<u64>,
    pub tpot_us: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub longest_gap_us: Option<u64>,
    /// This is the TTFT for each thousand tokens of the prompt.
    #[serde(skip)]
    pub prompt_pace_us: Option<u64>,
    /// This is the prefill time for each thousand tokens that were computed. Where the server gives no
    /// such time, it includes the wait in the server's queue.
    #[serde(skip)]
    pub prefill_pace_us: Option<u64>,
}

impl CallRecord {
    /// Returns how late the generator sent the first attempt.
    pub fn send_lag_us(&self) -> Option<u64> {
        self.attempts.first().map(|first| first.sent_us.saturating_sub(first.due_us))
    }

    /// Returns the time from the call's planned arrival to its end, whatever its outcome.
    pub fn age_us(&self) -> u64 {
        self.ended_us.saturating_sub(self.planned_us)
    }

    /// Returns whether the call completed with nothing but white space or reasoning.
    pub fn is_blank(&self) -> bool {
        self.outcome == Outcome::Completed && self.quality.as_ref().is_some_and(|one| one.empty)
    }

    /// Returns whether the call got an answer that is not blank within its deadline, or `None` if
    /// its class has none.
    pub fn is_timely(&self, class: &Class) -> Option<bool> {
        let is_answered = self.answer().is_some() && !self.is_blank();
        class.deadline.map(|deadline| is_answered && self.age_us() <= micros(deadline))
    }

    /// Returns the execution that answered the call, if the call completed.
    pub fn answer(&self) -> Option<&Observed> {
        self.last_execution.as_ref().filter(|_| self.outcome == Outcome::Completed)
    }

    pub fn deciding_attempt(&self) -> Option<&AttemptRecord> {
        self.attempts.get(self.decided_by?)
    }

    pub fn figures(&self) -> Option<Figures> {
        let (answer, first, last) =
            (self.answer()?, self.attempts.first()?, self.deciding_attempt()?);
        let since_planned = |at: u64| at.saturating_sub(self.planned_us);
        // An attempt that attaches to running work cannot get a token before it was sent.
        let heard = |at: u64| since_planned(at.max(last.sent_us));
        // Intervals are clipped to this call, because a shared execution may have begun before it.
        let between =
            |from: u64, to: u64| to.min(self.ended_us).saturating_sub(from.max(first.sent_us));
        let (sent, ended) = (answer.sent_us, answer.ended_us);
        let taken_on = last.gateway_us.unwrap_or(sent).min(sent);
        let (prefill_start, decode_start) = answer.stage_starts_us();
        let prefill = prefill_start.zip(decode_start);
        let unsplit_end = decode_start.unwrap_or(ended);
        let ttft_us = answer.first_token_us.map(heard);
        Some(Figures {
            e2e_us: since_planned(self.ended_us),
            ttft_us,
            first_answer_us: answer.first_answer_us.map(heard),
            client_wait_us: since_planned(first.due_us),
            send_lag_us: self.send_lag_us()?,
            retry_us: between(first.sent_us, taken_on) + between(ended, self.ended_us),
            gateway_wait_us: between(taken_on, sent),
            queue_wait_us: prefill_start.map(|start| between(sent, start)),
            prefill_us: prefill.map(|(from, to)| between(from, to)),
            unsplit_us: if prefill.is_some() { 0 } else { between(sent, unsplit_end) },
            decode_us: decode_start.map(|start| between(start, ended)),
            tpot_us: answer.time_per_token_us(),
            longest_gap_us: answer.gaps_us.iter().max().map(|&gap| gap.into()),
            prefill_pace_us: decode_start.zip(answer.prompt_tokens).and_then(|(end, tokens)| {
                let computed = tokens.saturating_sub(answer.cached_tokens.unwrap_or(0)).max(1);
                end.saturating_sub(prefill_start.unwrap_or(sent))
                    .checked_mul(1000)
                    .map(|all| all / computed)
            }),
            prompt_pace_us: ttft_us
                .zip(answer.prompt_tokens)
                .and_then(|(ttft_us, tokens)| ttft_us.saturating_mul(1000).checked_div(tokens)),
        })
    }
}

impl Observed {
    /// Tells whether a chunk at `at_us` came too soon after the last to have been made since.
    pub fn comes_with_last_chunk(&self, at_us: u64) -> bool {
        self.last_token_us.is_none_or(|last| at_us.saturating_sub(last) < FASTEST_TOKEN_US)
    }

    /// Returns when prefill began, and when decoding began.
    fn stage_starts_us(&self) -> (Option<u64>, Option<u64>) {
        let within = |at: u64| at.min(self.ended_us).max(self.sent_us);
        // Decoding began no later than the first token, and no later than the server's own decode
        // time implies. The second is earlier if a parser in the server held text back.
        let by_server = self.server_decode_us.map(|decode| self.ended_us.saturating_sub(decode));
        let decode = self.first_token_us.into_iter().chain(by_server).min().map(within);
        let prefill =
            decode.zip(self.server_prefill_us).map(|(end, took)| within(end.saturating_sub(took)));
        (prefill, decode)
    }

    pub fn size(&self) -> CallSize {
        let computed =
            self.prompt_tokens.unwrap_or(0).saturating_sub(self.cached_tokens.unwrap_or(0));
        let [prompt_tokens, output_tokens] =
            [computed, self.output_tokens.unwrap_or(0)].map(|tokens| tokens.max(1) as f64);
        CallSize { prompt_tokens, output_tokens }
    }

    /// Returns what an execution's record keeps. The text and the gaps are in the call's record.
    pub fn of_execution(self) -> Self {
        Self { answer: None, gaps_us: Vec::new(), ..self }
    }

    pub fn queue_wait_us(&self) -> Option<u64> {
        Some(self.stage_starts_us().0? - self.sent_us)
    }

    /// Returns the number of reasoning tokens that the server counted but did not send.
    pub fn hidden_tokens(&self) -> u64 {
        self.reasoning_tokens.filter(|_| !self.saw_reasoning).unwrap_or(0)
    }

    /// Tells whether the first tokens were held back and arrived together, so that the first of
    /// them was made well before it arrived.
    pub fn was_buffered(&self) -> bool {
        let waited = self.first_token_us.unwrap_or(0).saturating_sub(self.sent_us);
        let were_held = |tokens| waited / FASTEST_TOKEN_US >= tokens;
        self.first_burst_tokens.is_some_and(|n| n >= LEAST_BUFFERED_TOKENS && were_held(n))
    }

    /// Tells whether more chunks came than the model made tokens, so that some were not its own.
    pub fn has_extra_chunks(&self) -> bool {
        // Some servers leave the reasoning out of the output tokens.
        let spare = self.reasoning_tokens.unwrap_or(0).saturating_add(SPARE_CHUNKS);
        let is_exceeded = |tokens: u64| tokens > 0 && self.chunks > tokens.saturating_add(spare);
        // A tool call's name and arguments come in chunks that a parser made.
        self.output_tokens.is_some_and(is_exceeded)
            && self.finish_reason.as_deref() != Some("tool_calls")
    }

    pub fn time_per_token_us(&self) -> Option<u64> {
        let (span, later_tokens) = if self.streamed {
            let tokens = self.output_tokens.filter(|_| !self.has_extra_chunks())?;
            let visible = tokens.saturating_sub(self.hidden_tokens());
            // The end token is counted but has no text, so it comes after the last chunk.
            let ends_unseen = self.finish_reason.as_deref() == Some("stop")
                && visible.checked_sub(1) == Some(self.chunks);
            let span = self.last_token_us?.checked_sub(self.first_token_us?)?;
            let first = self.first_burst_tokens.unwrap_or(1);
            (span, (visible - u64::from(ends_unseen)).checked_sub(first)?)
        } else {
            (self.server_decode_us?, self.output_tokens?.checked_sub(1)?)
        };
        span.checked_div(later_tokens).filter(|&each| each >= FASTEST_TOKEN_US)
    }
}
