//! Lines of `calls.jsonl` and `executions.jsonl`.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::policy::Outcome;
use crate::schedule::Repeat;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallRecord {
    #[serde(flatten)]
    pub repeat: Repeat,
    pub call: u64,
    pub phase: String,
    pub request_id: String,
    /// Its place among the file's prompts, from 0.
    pub prompt: usize,
    pub prompt_sha256: String,
    pub least_prompt_tokens: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub messages: Option<Vec<Value>>,
    pub planned_us: u64,
    pub ended_us: u64,
    pub outcome: Outcome,
    pub attempts: Vec<AttemptRecord>,
    /// A copy of the last attempt's execution, so that a call's line stands on its own.
    pub last_execution: Option<Observed>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttemptRecord {
    pub execution: u64,
    pub due_us: u64,
    pub sent_us: u64,
    pub ended_us: u64,
    pub outcome: Outcome,
    pub status: Option<u16>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExecutionRecord {
    #[serde(flatten)]
    pub repeat: Repeat,
    /// Counts from 0 in each repeat.
    pub execution: u64,
    pub call: u64,
    pub attempt: u32,
    pub phase: String,
    pub outcome: Outcome,
    #[serde(flatten)]
    pub observed: Observed,
}

/// What one request to the server showed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Observed {
    pub sent_us: u64,
    pub ended_us: u64,
    pub status: Option<u16>,
    pub streamed: bool,
    /// The first chunk with text, reasoning or a tool call. Never headers, roles or comments.
    pub first_token_us: Option<u64>,
    /// The first chunk with text or a tool call.
    pub first_answer_us: Option<u64>,
    pub last_token_us: Option<u64>,
    /// Chunks with output. They are not tokens: servers merge tokens, and leave out special ones.
    pub chunks: u64,
    pub saw_reasoning: bool,
    pub finish_reason: Option<String>,
    pub prompt_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
    /// Reasoning included.
    pub output_tokens: Option<u64>,
    pub reasoning_tokens: Option<u64>,
    pub server_prefill_us: Option<u64>,
    pub server_decode_us: Option<u64>,
    /// Ollama's wait for a loaded model.
    pub server_load_us: Option<u64>,
    pub answer_sha256: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub answer: Option<String>,
    pub error: Option<String>,
}
