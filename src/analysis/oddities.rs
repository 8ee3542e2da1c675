//! Counts the calls that were unusual, such as those whose prompt the server truncated.

use std::collections::BTreeSet;

use crate::record::{CallRecord, Run};
use crate::terms::{Outcome, ServerKind};

/// The estimate of four bytes a token is seldom further than this above a tokenizer's count.
const LEAST_SHARE_OF_ESTIMATE: f64 = 0.85;

/// How a truncated prompt showed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Truncation {
    UnderEstimate,
    FillsContext,
    UnderLeast,
}

/// Counts over all calls, cold and warm, from which the warnings are made.
#[derive(Default)]
pub struct Oddities {
    pub prompts_used: BTreeSet<usize>,
    pub truncated: u64,
    /// For the longest truncated prompt, holds its tokens by our count and by the server's.
    pub worst_truncation: Option<(u64, u64, Truncation)>,
    pub shorter_than_asked: u64,
    /// Holds the smallest and the largest `max_tokens` of any call.
    pub max_tokens: Option<(u64, u64)>,
    pub with_hidden_reasoning: u64,
    pub streamed: u64,
    pub buffered: u64,
    pub most_buffered_tokens: u64,
    pub with_extra_chunks: u64,
    pub with_unknown_output: u64,
    pub first_unknown_output: Option<String>,
    pub unfinished: u64,
    /// Holds the ages of the youngest and the oldest unfinished call.
    pub unfinished_ages_us: Option<(u64, u64)>,
}

impl Oddities {
    /// `max_tokens` is `None` if the call's API generates no tokens.
    pub fn add(&mut self, call: &CallRecord, run: &Run, max_tokens: Option<u64>) {
        self.prompts_used.insert(call.prompt);
        if let Some(own) = max_tokens {
            let (least, most) = self.max_tokens.unwrap_or((own, own));
            self.max_tokens = Some((least.min(own), most.max(own)));
        }
        if call.outcome == Outcome::Unfinished {
            let age = call.age_us();
            let (youngest, oldest) = self.unfinished_ages_us.unwrap_or((age, age));
            self.unfinished_ages_us = Some((youngest.min(age), oldest.max(age)));
            self.unfinished += 1;
        }
        if let Some(what) =
            call.last_execution.as_ref().and_then(|last| last.unknown_output.as_ref())
        {
            self.with_unknown_output += 1;
            self.first_unknown_output.get_or_insert_with(|| what.clone());
        }
        let Some(answer) = call.answer() else { return };
        self.streamed += u64::from(answer.streamed);
        self.with_extra_chunks += u64::from(answer.has_extra_chunks());
        if let Some(tokens) = answer.first_burst_tokens.filter(|_| answer.was_buffered()) {
            self.buffered += 1;
            self.most_buffered_tokens = self.most_buffered_tokens.max(tokens);
        }
        self.with_hidden_reasoning += u64::from(answer.hidden_tokens() > 0);
        self.shorter_than_asked +=
            u64::from(answer.output_tokens.is_some_and(|tokens| Some(tokens) < max_tokens));
        if let Some(found) = answer.prompt_tokens.and_then(|counted| truncation(call, run, counted))
        {
            self.truncated += 1;
            self.worst_truncation = self.worst_truncation.max(Some(found));
        }
    }
}

/// Ollama shortens a chat by dropping its oldest messages, so the count can be anything below the
/// context length. That shows where the prompt is too long for the context, and the count too low.
fn truncation(call: &CallRecord, run: &Run, counted: u64) -> Option<(u64, u64, Truncation)> {
    let (pin, least) = (&run.header.pin, call.least_prompt_tokens);
    if counted < least {
        return Some((least, counted, Truncation::UnderLeast));
    }
    // The pin's context length is that of the first model, and holds for each text of a batch.
    let is_one_prompt = call.answer()?.results.is_none_or(|results| results == 1);
    let is_pinned = call.context.model.is_none() || call.context.model == pin.text("model.name");
    let context =
        pin.value("runtime.context_length").filter(|_| is_one_prompt && is_pinned)?.as_u64()?;
    if counted == context {
        return Some((least, counted, Truncation::FillsContext));
    }
    // The lower bound is three quarters of the words, and a word is nearly always a token or more.
    let words = least.saturating_mul(4) / 3;
    let estimate = call.context.estimated_prompt_tokens.unwrap_or(0).max(words);
    let is_low = counted < words || (counted as f64) < estimate as f64 * LEAST_SHARE_OF_ESTIMATE;
    let is_shortened = estimate > context && counted < context && is_low;
    let may_shorten = pin.server_kind().is_some_and(ServerKind::shortens_chats);
    (is_shortened && may_shorten).then_some((estimate, counted, Truncation::UnderEstimate))
}
