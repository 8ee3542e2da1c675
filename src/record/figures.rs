//! A call's figures, from its timestamps: where each clock starts and stops.

use serde::Serialize;

use super::{CallRecord, Observed};
use crate::policy::Outcome;

/// No server decodes one stream faster. Chunks that come closer were buffered and read together.
const FASTEST_TOKEN_US: u64 = 200;

/// Of a completed call. These parts add up to `e2e_us` exactly: client wait, send lag, retries,
/// queue wait, prefill, unsplit and decode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Figures {
    /// Planned arrival to the end of the answer.
    pub e2e_us: u64,
    /// Planned arrival to the first token of the attempt that completed.
    pub ttft_us: Option<u64>,
    /// The same, to the first token that is not reasoning.
    pub first_answer_us: Option<u64>,
    /// Waiting in the client for the concurrency cap.
    pub client_wait_us: u64,
    pub send_lag_us: u64,
    /// Earlier attempts and their backoff.
    pub retry_us: u64,
    /// Derived. It includes transport, templating and tokenising.
    pub queue_wait_us: Option<u64>,
    /// By the server's own clock.
    pub prefill_us: Option<u64>,
    /// Time in the server that cannot be told apart, for lack of its timings.
    pub unsplit_us: u64,
    /// First token to the end of the answer.
    pub decode_us: Option<u64>,
    pub tpot_us: Option<u64>,
}

impl CallRecord {
    /// How late the generator was with the first attempt.
    pub fn send_lag_us(&self) -> Option<u64> {
        self.attempts.first().map(|first| first.sent_us.saturating_sub(first.due_us))
    }

    /// The execution that answered, if the call completed.
    pub fn answer(&self) -> Option<&Observed> {
        self.last_execution.as_ref().filter(|_| self.outcome == Outcome::Completed)
    }

    pub fn figures(&self) -> Option<Figures> {
        let (answer, first) = (self.answer()?, self.attempts.first()?);
        let since_planned = |at: u64| at.saturating_sub(self.planned_us);
        let in_server = self.ended_us.saturating_sub(answer.sent_us);
        let to_first_token = answer.first_token_us.map(|at| at.saturating_sub(answer.sent_us));
        let server_decode_start =
            answer.server_decode_us.map(|decode| in_server.saturating_sub(decode));
        // Decoding began no later than the first token came, and no later than the server's own
        // decode time allows. The second is the earlier where a parser held text back.
        let decode_start =
            to_first_token.into_iter().chain(server_decode_start).min().map(|at| at.min(in_server));
        let prefill_us =
            answer.server_prefill_us.zip(decode_start).map(|(prefill, start)| prefill.min(start));
        Some(Figures {
            e2e_us: since_planned(self.ended_us),
            ttft_us: answer.first_token_us.map(since_planned),
            first_answer_us: answer.first_answer_us.map(since_planned),
            client_wait_us: since_planned(first.due_us),
            send_lag_us: self.send_lag_us()?,
            retry_us: answer.sent_us.saturating_sub(first.sent_us),
            queue_wait_us: decode_start.zip(prefill_us).map(|(start, prefill)| start - prefill),
            prefill_us,
            unsplit_us: if prefill_us.is_some() { 0 } else { decode_start.unwrap_or(in_server) },
            decode_us: decode_start.map(|start| in_server - start),
            tpot_us: answer.time_per_token_us(),
        })
    }
}

impl Observed {
    /// Reasoning tokens that the server counted but did not send.
    pub fn hidden_tokens(&self) -> u64 {
        self.reasoning_tokens.filter(|_| !self.saw_reasoning).unwrap_or(0)
    }

    pub fn time_per_token_us(&self) -> Option<u64> {
        let (span, tokens) = if self.streamed {
            let visible = self.output_tokens?.saturating_sub(self.hidden_tokens());
            // The end token is counted but has no text, so it comes after the last chunk.
            let ends_unseen = self.finish_reason.as_deref() == Some("stop")
                && visible.checked_sub(1) == Some(self.chunks);
            (
                self.last_token_us?.checked_sub(self.first_token_us?)?,
                visible - u64::from(ends_unseen),
            )
        } else {
            (self.server_decode_us?, self.output_tokens?)
        };
        span.checked_div(tokens.checked_sub(1)?).filter(|&each| each >= FASTEST_TOKEN_US)
    }
}
