//! Chat completions: messages that the server puts through its chat template.

use super::stream::read_chat_payload;
use super::{Protocol, merge};

pub const PROTOCOL: Protocol = Protocol {
    routes: &["/v1/chat/completions", "/chat/completions", "/api/chat"],
    prompt_fields: &["messages", "tools"],
    limit_fields: &["max_completion_tokens", "max_tokens", "n_predict"],
    standard_limit: Some("max_tokens"),
    write_prompt: |prompt, body| {
        body["messages"] = prompt.messages.into();
        merge(body, prompt.tools.into());
    },
    own_sampling: None,
    passes_cache_switch: true,
    read_outline: None,
    read_payload: Some(read_chat_payload),
};
