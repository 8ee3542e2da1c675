//! How the kinds of simulated server differ, and the defaults of each kind's file.

use crate::terms::{AbandonedQueued, AbandonedRunning, HeadersSent, ServerKind};

/// The kind that goes on with work that its client gave up, and so suffers most from a storm.
pub const KEEPS_ABANDONED_WORK: ServerKind = ServerKind::LlamaCpp;
/// The kind whose requests wait for room in the KV cache.
pub const POOLS_KV_CACHE: ServerKind = ServerKind::Vllm;
/// A token of Llama 3.1 8B takes 128 KiB of cache.
pub const TOKENS_IN_A_MIB: u64 = 8;

#[derive(Clone, Copy)]
pub struct Behaviour {
    pub slots: u64,
    pub batch_tokens: u64,
    pub block_tokens: u64,
    pub ram_cache_tokens: u64,
    pub headers: HeadersSent,
    pub abandoned_queued: AbandonedQueued,
    pub abandoned_running: AbandonedRunning,
    /// The KV cache is one pool that is reserved at the start. Requests share the blocks of a common
    /// prefix, a prompt starts only if it fits, and an overflow preempts a request. Otherwise each
    /// slot has its own copy of its prompt, and an overflow fails every running request.
    pub pools_kv_cache: bool,
    /// A fresh call turns the prompt cache off, so not even its own retry finds anything there.
    pub fresh_turns_cache_off: bool,
    pub has_metrics: bool,
    /// The load of a model is given up if the request that asked for it hangs up.
    pub aborts_loads: bool,
    /// The real server takes `slots` after this flag or variable.
    pub slots_setting: Option<&'static str>,
    /// The real server takes `max_requests` after this flag. The error says that it has none.
    pub max_requests_setting: Result<&'static str, &'static str>,
}

impl ServerKind {
    pub fn simulated(self) -> Behaviour {
        let plain = Behaviour {
            slots: 8,
            batch_tokens: 2048,
            block_tokens: 1,
            // llama-server keeps 8 GiB of prompts by default, and Ollama runs it from 0.30 on.
            ram_cache_tokens: 8192 * TOKENS_IN_A_MIB,
            headers: HeadersSent::WithFirstToken,
            abandoned_queued: AbandonedQueued::Kept,
            abandoned_running: AbandonedRunning::StoppedAtNextWrite,
            pools_kv_cache: false,
            fresh_turns_cache_off: false,
            has_metrics: true,
            aborts_loads: false,
            slots_setting: None,
            max_requests_setting: Err("cannot limit its queue"),
        };
        match self {
            Self::Vllm => Behaviour {
                slots: 256,
                batch_tokens: 8192,
                block_tokens: 16,
                ram_cache_tokens: 0,
                headers: HeadersSent::OnArrival,
                abandoned_queued: AbandonedQueued::Dropped,
                abandoned_running: AbandonedRunning::Stopped,
                pools_kv_cache: true,
                slots_setting: Some("--max-num-seqs "),
                max_requests_setting: Ok("--max-num-queued-reqs "),
                ..plain
            },
            Self::LlamaCpp => Behaviour {
                fresh_turns_cache_off: true,
                slots_setting: Some("--parallel "),
                ..plain
            },
            Self::Sglang | Self::OpenAi => plain,
            Self::Ollama => Behaviour {
                slots: 1,
                batch_tokens: 512,
                abandoned_queued: AbandonedQueued::Dropped,
                abandoned_running: AbandonedRunning::StoppedAfterPrefill,
                has_metrics: false,
                aborts_loads: true,
                slots_setting: Some("OLLAMA_NUM_PARALLEL="),
                max_requests_setting: Err(
                    "cannot limit its queue: OLLAMA_MAX_QUEUE has no effect once the model is loaded",
                ),
                ..plain
            },
        }
    }
}
