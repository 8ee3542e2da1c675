//! Collects the model's output from a reply's payloads, and times it.

use sha2::{Digest, Sha256};

use super::Payload;
use crate::digest;
use crate::quality::Answer;
use crate::record::Observed;

/// llama-swap streams a banner as reasoning while it loads a model. It stands between two rules.
const BANNER_RULE: &str = "━━━━━";
const BANNER_TITLE: &str = "llama-swap loading model";
/// A longer chunk is unlikely to be a single token.
const LONGEST_TOKEN: usize = 12;
/// An answer keeps this many of its gaps. The last stands for the longest of all further ones.
const MOST_GAPS: usize = 1 << 16;

#[derive(Default)]
pub struct Output {
    pub answer: Answer,
    pub exists: bool,
    /// Counts the bytes of text, reasoning and tool calls.
    pub bytes: u64,
    /// A simulated server that sends only some of its tokens has no true gaps.
    pub skips_gaps: bool,
    hash: Sha256,
    is_named: bool,
    burst: Burst,
    banner: Banner,
}

/// One payload's output, in the form that the fast path can give without allocating.
#[derive(Clone, Copy, Default)]
pub struct Delta<'a> {
    pub text: &'a str,
    pub reasoning_bytes: usize,
    /// These are the bytes of tool calls, and of output in a shape that is not known.
    pub other_bytes: usize,
    pub is_named: bool,
}

/// The chunks that arrived together with the first one.
#[derive(Default)]
struct Burst {
    is_over: bool,
    chunks: u64,
    bytes: u64,
    is_one_word: bool,
    /// This is the server's running count of output tokens, if it sends one.
    counted: Option<u64>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Banner {
    #[default]
    NotSeen,
    Open {
        is_named: bool,
    },
    Closed,
}

impl Output {
    pub fn add_payload(&mut self, payload: &Payload, observed: &mut Observed, at_us: u64) {
        let is_left_out =
            if self.exists { payload.repeats_answer } else { self.is_banner(payload) };
        if is_left_out {
            return;
        }
        observed.unknown_output = observed.unknown_output.take().or(payload.unknown.clone());
        let calls = || payload.tool_calls.iter();
        let in_calls: usize = calls().map(|call| 1 + call.name.len() + call.arguments.len()).sum();
        let delta = Delta {
            text: &payload.text,
            reasoning_bytes: payload.reasoning.len(),
            other_bytes: in_calls + usize::from(payload.has_unknown_output),
            // A server may name only its last chunk.
            is_named: payload.is_named && !payload.finishes,
        };
        self.add(delta, observed, at_us);
        for call in calls() {
            self.hash.update(call.name);
            self.hash.update(&*call.arguments);
            self.answer.add_tool_call(call.index, call.name, &call.arguments);
        }
    }

    /// This runs for every token.
    pub fn add(&mut self, delta: Delta, observed: &mut Observed, at_us: u64) {
        let Delta { text, reasoning_bytes, other_bytes, is_named } = delta;
        let bytes = text.len() + reasoning_bytes + other_bytes;
        if bytes == 0 {
            return;
        }
        if is_named && !self.is_named {
            self.forget_times(observed);
        }
        (self.exists, self.bytes) = (true, self.bytes + bytes as u64);
        self.hash.update(text);
        let start_before = self.answer.start();
        self.answer.add_text(text);
        observed.saw_reasoning |= reasoning_bytes > 0 || self.answer.has_reasoning();
        if !observed.streamed {
            return;
        }
        if !self.burst.is_over {
            self.burst.add(text, bytes, observed, at_us);
        }
        observed.chunks += 1;
        observed.first_token_us.get_or_insert(at_us);
        if let Some(last_us) = observed.last_token_us.replace(at_us).filter(|_| !self.skips_gaps) {
            add_gap(&mut observed.gaps_us, at_us.saturating_sub(last_us));
        }
        // A tag may show only now that the text so far was reasoning.
        let start = self.answer.start();
        if start != start_before && self.answer.tool_calls.is_empty() {
            observed.first_answer_us = None;
        }
        if other_bytes > 0 || (start.is_some() && !text.is_empty()) {
            observed.first_answer_us.get_or_insert(at_us);
        }
    }

    /// Adds the bytes of a reply that is not decoded.
    pub fn add_bytes(&mut self, bytes: &[u8]) {
        self.hash.update(bytes);
    }

    pub fn sha256(&self) -> Option<String> {
        self.exists.then(|| digest::finish(self.hash.clone()))
    }

    /// Returns how many tokens arrived with the first, if several did. Without a running count from
    /// the server, each chunk is one token if the total agrees. Otherwise the tokens are shared out
    /// by the length of the text.
    pub fn first_burst_tokens(&self, observed: &Observed) -> Option<u64> {
        let (burst, hidden) = (&self.burst, observed.hidden_tokens());
        let all = observed.output_tokens.unwrap_or(0);
        let (visible, later_chunks) = (all.saturating_sub(hidden), observed.chunks - burst.chunks);
        let tokens = match burst.counted.filter(|count| (1..all).contains(count)) {
            Some(counted) => counted.saturating_sub(hidden),
            None if burst.chunks == 0 || burst.is_one_word => 1,
            None if later_chunks == 0 => visible,
            None if visible <= observed.chunks + 1 => burst.chunks,
            None => {
                let by_length = visible as f64 * burst.bytes as f64 / self.bytes as f64;
                (by_length.round() as u64).min(visible - later_chunks)
            }
        };
        Some(tokens.max(burst.chunks)).filter(|&tokens| tokens > 1)
    }

    /// A server names the answer or the model in every chunk or in none. So the output before the
    /// first chunk that is named came from a proxy, and says nothing of the model's speed.
    fn forget_times(&mut self, observed: &mut Observed) {
        (self.is_named, self.bytes, self.burst) = (true, 0, Burst::default());
        (observed.first_token_us, observed.last_token_us) = (None, None);
        observed.gaps_us.clear();
        (observed.first_answer_us, observed.chunks, observed.saw_reasoning) = (None, 0, false);
    }

    fn is_banner(&mut self, payload: &Payload) -> bool {
        let (line, is_named) = (payload.reasoning.trim(), payload.is_named);
        if payload.reasoning.is_empty() || !payload.text.is_empty() {
            return false;
        }
        let closes = line.ends_with(BANNER_RULE);
        self.banner = match self.banner {
            Banner::NotSeen if line.starts_with(BANNER_RULE) || line.starts_with(BANNER_TITLE) => {
                let is_whole = closes && line.contains(BANNER_TITLE);
                if is_whole { Banner::Closed } else { Banner::Open { is_named } }
            }
            open if open == (Banner::Open { is_named }) && closes => Banner::Closed,
            open if open == (Banner::Open { is_named }) => open,
            Banner::Closed if line.is_empty() => Banner::Closed,
            _ => return false,
        };
        true
    }
}

fn add_gap(gaps_us: &mut Vec<u32>, gap_us: u64) {
    let gap_us = u32::try_from(gap_us).unwrap_or(u32::MAX);
    match gaps_us.get_mut(MOST_GAPS - 1) {
        Some(last) => *last = gap_us.max(*last),
        None => gaps_us.push(gap_us),
    }
}

impl Burst {
    fn add(&mut self, text: &str, bytes: usize, observed: &Observed, at_us: u64) {
        self.is_over = !observed.comes_with_last_chunk(at_us);
        if !self.is_over {
            let is_word = bytes <= LONGEST_TOKEN && !text.trim().contains(char::is_whitespace);
            self.is_one_word = self.chunks == 0 && is_word;
            (self.chunks, self.bytes) = (self.chunks + 1, self.bytes + bytes as u64);
            self.counted = observed.output_tokens;
        }
    }
}
