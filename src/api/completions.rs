//! Plain completions: text that goes to the model with no chat template.

use super::Protocol;
use super::stream::read_chat_payload;

pub const PROTOCOL: Protocol = Protocol {
    routes: &["/v1/completions", "/completions", "/completion", "/infill", "/api/generate"],
    prompt_fields: &["prompt", "system", "suffix", "input_prefix", "input_suffix", "input_extra"],
    limit_fields: &["max_completion_tokens", "max_tokens", "n_predict"],
    standard_limit: Some("max_tokens"),
    write_prompt: |prompt, body| body["prompt"] = prompt.text().into(),
    own_sampling: None,
    passes_cache_switch: true,
    read_outline: None,
    read_payload: Some(read_chat_payload),
};
