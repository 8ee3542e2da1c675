//! What the simulated server sends to the client of one execution.

use std::collections::VecDeque;
use std::time::Duration;

/// Each reply comes with the number of its execution.
pub type Replies = VecDeque<(u64, SimReply)>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SimReply {
    Headers,
    Token,
    Done(Usage),
    Failed {
        status: u16,
        words: &'static str,
        streamed_tokens: u64,
        retry_after: Option<Duration>,
    },
    /// No connection was made.
    Refused,
    /// The connection broke before the answer's end.
    Broken {
        streamed_tokens: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Usage {
    pub streamed: bool,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    pub prefill: Duration,
    pub decode: Duration,
}

impl Usage {
    /// Returns the counts and the times as llama.cpp reports them.
    pub fn timings(&self) -> serde_json::Value {
        serde_json::json!({
            "prompt_n": self.prompt_tokens - self.cached_tokens,
            "cache_n": self.cached_tokens,
            "predicted_n": self.output_tokens,
            "prompt_ms": self.prefill.as_secs_f64() * 1e3,
            "predicted_ms": self.decode.as_secs_f64() * 1e3,
        })
    }
}
