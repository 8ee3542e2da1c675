//! Embeddings: a vector for each text of a batch.

use serde_json::{Value, json};

use super::Protocol;
use super::stream::{Results, read_chat_payload};
use crate::record::Observed;
use crate::units::counted;

pub const PROTOCOL: Protocol = Protocol {
    routes: &["/v1/embeddings", "/embeddings", "/embedding", "/api/embed", "/api/embeddings"],
    prompt_fields: &["input", "prompt", "content", "messages"],
    limit_fields: &[],
    standard_limit: None,
    write_prompt: |prompt, body| {
        let (text, further) = prompt.text_and_documents();
        body["input"] = match further.is_empty() {
            true => text.into(),
            false => [text].into_iter().chain(further).collect(),
        };
    },
    own_sampling: Some(|_| json!({})),
    passes_cache_switch: true,
    read_payload: None,
    read_outline: Some(read_outline),
};

/// Reads OpenAI's `data`, Ollama's `embeddings`, or the bare list of llama.cpp's own route.
fn read_outline(json: &Value, observed: &mut Observed) -> Option<Results> {
    // The counts, and Ollama's wait for its model, have the same names as in chat.
    let mut counts = Observed::default();
    read_chat_payload(json, &mut counts);
    (observed.prompt_tokens, observed.server_load_us) =
        (counts.prompt_tokens, counts.server_load_us);
    observed.cached_tokens = counts.cached_tokens;

    let items = [&json["data"], &json["embeddings"], json].into_iter().find_map(Value::as_array)?;
    let vectors = || items.iter().map(|item| item.get("embedding").unwrap_or(item));
    let count = items.len() as u64;
    let size = vectors().next().and_then(|first| first[0].as_u64());
    let size = size.map(|size| format!(" of {}", counted(size, "dimension")));
    Some(Results {
        count,
        text: format!("{}{}", counted(count, "vector"), size.unwrap_or_default()),
        flaw: vectors()
            .any(|vector| {
                vector[0].as_u64().or(vector.as_str().map(|text| text.len() as u64)).unwrap_or(0)
                    == 0
            })
            .then_some("a vector is empty, or holds something other than numbers"),
    })
}
