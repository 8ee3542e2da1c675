//! One request on the simulated server, and how far it has come.

use super::Part;
use crate::units::Time;

#[derive(Clone)]
pub struct SimRequest {
    pub execution: u64,
    pub prompt_tokens: u64,
    pub max_tokens: u64,
    pub streams: bool,
    /// When a real run is replayed, these are the tokens that the real server found in its cache.
    /// They take no room, as they are mostly a prefix that all requests share.
    pub cached_tokens: u64,
    /// The rest of the prompt, as the cache knows it. With no parts, nothing of it is cached.
    pub parts: Vec<Part>,
}

/// A request that the server has taken on.
pub struct Sequence {
    pub request: SimRequest,
    /// The server numbers its requests in the order of arrival.
    pub ticket: u64,
    pub is_abandoned: bool,
    /// The tokens that it has in the KV cache, and those of its prompt that the running batch adds.
    pub held: u64,
    pub in_batch: u64,
    /// The prefix cache accounts for the room of this many of those tokens.
    pub shared: u64,
    pub cached: u64,
    pub computed: u64,
    pub output: u64,
    pub started: Option<Time>,
    pub first_token: Option<Time>,
}

impl Sequence {
    pub fn new(mut request: SimRequest, ticket: u64) -> Self {
        request.prompt_tokens = request.prompt_tokens.max(1);
        request.cached_tokens = request.cached_tokens.min(request.prompt_tokens - 1);
        Self {
            request,
            ticket,
            is_abandoned: false,
            held: 0,
            in_batch: 0,
            shared: 0,
            cached: 0,
            computed: 0,
            output: 0,
            started: None,
            first_token: None,
        }
    }

    /// Ends a batch of prefill, and says whether a token came of it.
    pub fn end_prefill_batch(&mut self, now: Time) -> bool {
        self.computed += self.in_batch;
        self.held += std::mem::take(&mut self.in_batch);
        if self.missing() > 0 {
            return false;
        }
        self.output += 1;
        self.first_token.get_or_insert(now);
        true
    }

    /// Counts the tokens to compute before the next one comes out.
    pub fn missing(&self) -> u64 {
        self.request.prompt_tokens + self.output - self.held
    }

    pub fn is_complete(&self) -> bool {
        self.output >= self.request.max_tokens
    }

    pub fn streamed_tokens(&self) -> u64 {
        if self.request.streams { self.output } else { 0 }
    }
}
