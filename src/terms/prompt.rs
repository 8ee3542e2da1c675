//! One request's messages, in the OpenAI chat shape.

use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use crate::digest;

/// A message with this role is a further text to embed, or a document to rank.
pub const DOCUMENT: &str = "document";

#[derive(Clone, Default)]
pub struct Prompt {
    /// Each message is an object with a role.
    pub messages: Vec<Value>,
    /// This holds the request's `tools` and `tool_choice`, if it has them.
    pub tools: Map<String, Value>,
}

impl Prompt {
    pub fn new(messages: Vec<Value>, tools: Map<String, Value>) -> Self {
        Self { messages, tools }
    }

    pub fn from_user(text: &str) -> Self {
        Self::new(vec![message("user", text)], Map::new())
    }

    pub fn sha256(&self) -> String {
        digest::of(self.canonical())
    }

    /// Serialises the prompt with sorted keys, so that their order does not affect a hash.
    pub fn canonical(&self) -> Vec<u8> {
        let messages: Vec<_> = self.messages.iter().map(Sorted).collect();
        serde_json::to_vec(&(messages, sorted(&self.tools))).unwrap_or_default()
    }

    /// Returns a lower bound for any tokenizer. A server that counts fewer has cut the prompt.
    pub fn least_tokens(&self) -> u64 {
        self.messages.iter().map(|message| least_tokens(&Self::text_of(message))).sum()
    }

    /// Estimates the tokens, for decisions that are made before the server has counted them.
    pub fn estimated_tokens(&self) -> u64 {
        let in_tools = if self.tools.is_empty() { 0 } else { json!(self.tools).to_string().len() };
        Self::estimate(&self.messages) + in_tools as u64 / 4
    }

    /// Counts a token for every four bytes, and four more for each message's markup.
    pub fn estimate(messages: &[Value]) -> u64 {
        messages.iter().map(|message| Self::text_of(message).len().div_ceil(4) as u64 + 4).sum()
    }

    /// Joins the text of all messages, for an API that takes no roles.
    pub fn text(&self) -> String {
        self.messages.iter().map(Self::text_of).collect::<Vec<_>>().join("\n\n")
    }

    /// Returns the text of all messages but the documents, and then the text of each document.
    pub fn text_and_documents(&self) -> (String, Vec<String>) {
        let texts = |are_documents: bool| {
            let own =
                self.messages.iter().filter(move |one| (one["role"] == DOCUMENT) == are_documents);
            own.map(Self::text_of).collect::<Vec<_>>()
        };
        (texts(false).join("\n\n"), texts(true))
    }

    pub fn documents(&self) -> u64 {
        self.messages.iter().filter(|message| message["role"] == DOCUMENT).count() as u64
    }

    /// Puts images, given by their URLs, before the text of the user's first message.
    pub fn add_images(&mut self, urls: &[String]) {
        let first = self.messages.iter_mut().find(|message| message["role"] == "user");
        first.into_iter().for_each(|message| add_images(message, urls));
    }

    /// Returns a message's text, whether its content is a string or a list of parts.
    pub fn text_of(message: &Value) -> String {
        match &message["content"] {
            Value::String(text) => text.clone(),
            Value::Array(parts) => {
                parts.iter().filter_map(|part| part["text"].as_str()).collect::<Vec<_>>().join("\n")
            }
            _ => String::new(),
        }
    }

    /// Tells whether the prompt is only text, so that a plain completion can carry all of it.
    pub fn is_plain(&self) -> bool {
        let is_text = |message: &Value| {
            let mut parts = message["content"].as_array().into_iter().flatten();
            message["tool_calls"].is_null() && parts.all(|part| part["text"].is_string())
        };
        self.tools.is_empty() && self.messages.iter().all(is_text)
    }
}

pub fn message(role: &str, content: impl Into<Value>) -> Value {
    [("role", role.into()), ("content", content.into())].into_iter().collect()
}

pub fn image_part(url: &str) -> Value {
    json!({ "type": "image_url", "image_url": { "url": url } })
}

pub fn add_images(message: &mut Value, urls: &[String]) {
    if urls.is_empty() {
        return;
    }
    let own = match message["content"].take() {
        Value::Array(parts) => parts,
        text => vec![json!({ "type": "text", "text": text })],
    };
    message["content"] = urls.iter().map(|url| image_part(url)).chain(own).collect();
}

fn least_tokens(text: &str) -> u64 {
    let words = text.split_whitespace().count();
    // Scripts that are written without spaces take a token for every few characters.
    let unspaced = text.chars().filter(|symbol| *symbol >= '\u{2e80}').count() / 3;
    (words.max(unspaced) * 3 / 4) as u64
}

/// Serialises a value with every object's keys sorted, without copying it.
struct Sorted<'a>(&'a Value);

fn sorted(fields: &Map<String, Value>) -> std::collections::BTreeMap<&str, Sorted<'_>> {
    fields.iter().map(|(key, value)| (key.as_str(), Sorted(value))).collect()
}

impl Serialize for Sorted<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Object(fields) => sorted(fields).serialize(serializer),
            Value::Array(items) => serializer.collect_seq(items.iter().map(Sorted)),
            scalar => scalar.serialize(serializer),
        }
    }
}
