//! A route whose API is not known, such as scoring or speech. Only the gateway meets one.

use super::Protocol;

pub const PROTOCOL: Protocol = Protocol {
    routes: &[],
    prompt_fields: &[],
    limit_fields: &[
        "max_completion_tokens",
        "max_tokens",
        "max_output_tokens",
        "max_new_tokens",
        "n_predict",
    ],
    standard_limit: None,
    write_prompt: |_, _| {},
    own_sampling: None,
    passes_cache_switch: true,
    read_outline: None,
    read_payload: None,
};
