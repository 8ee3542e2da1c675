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
    Failed { status: u16, words: &'static str, streamed_tokens: u64 },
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
