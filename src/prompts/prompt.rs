//! One conversation to send, in the OpenAI chat shape.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::digest;
use crate::quality::Expect;

pub struct Prompt {
    /// At least one; each is an object with a role.
    pub messages: Vec<Value>,
    /// `tools` and `tool_choice`, where given.
    pub tools: Map<String, Value>,
    pub sha256: String,
    /// A count that no tokenizer should go under. A server that does has cut the prompt.
    pub least_tokens: u64,
    /// For what must be decided before the server has counted.
    pub estimated_tokens: u64,
    /// It is no part of the load, and so not of `sha256`.
    pub expect: Option<Arc<Expect>>,
}

impl Prompt {
    pub fn new(messages: Vec<Value>, tools: Map<String, Value>) -> Self {
        let mut canonical = json!([messages, tools]);
        canonical.sort_all_objects();
        let least_tokens =
            messages.iter().map(|message| least_tokens(&Self::text_of(message))).sum();
        let in_tools = if tools.is_empty() { 0 } else { json!(tools).to_string().len() as u64 / 4 };
        let estimated_tokens = Self::estimate(&messages) + in_tools;
        let sha256 = digest::of(canonical.to_string());
        Self { messages, tools, sha256, least_tokens, estimated_tokens, expect: None }
    }

    /// A token for every four bytes, and four more for each message's markup.
    pub fn estimate(messages: &[Value]) -> u64 {
        messages.iter().map(|message| Self::text_of(message).len().div_ceil(4) as u64 + 4).sum()
    }

    pub fn from_user(text: &str) -> Self {
        Self::new(vec![json!({ "role": "user", "content": text })], Map::new())
    }

    /// A message's content, whether it is a string or a list of parts.
    pub fn text_of(message: &Value) -> String {
        match &message["content"] {
            Value::String(text) => text.clone(),
            Value::Array(parts) => {
                parts.iter().filter_map(|part| part["text"].as_str()).collect::<Vec<_>>().join("\n")
            }
            _ => String::new(),
        }
    }
}

fn least_tokens(text: &str) -> u64 {
    let words = text.split_whitespace().count();
    // Scripts that are written without spaces take a token for every few characters.
    let unspaced = text.chars().filter(|symbol| *symbol >= '\u{2e80}').count() / 3;
    (words.max(unspaced) * 3 / 4) as u64
}
