//! What a client's request asks for, and what tells it from other requests.

use std::borrow::Cow;
use std::net::IpAddr;

use axum::http::HeaderMap;
use axum::http::request::Parts;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use crate::prompts::Prompt;
use crate::secrets::{self, Secrets};

/// Routes whose answers the stream decoder knows.
const DECODED: [&str; 8] = [
    "/v1/chat/completions",
    "/v1/completions",
    "/chat/completions",
    "/completions",
    "/completion",
    "/infill",
    "/api/chat",
    "/api/generate",
];
/// Work for the model too, but of its answers only the first byte and the end are known.
const OPAQUE: [&str; 7] = [
    "/v1/responses",
    "/v1/messages",
    "/v1/embeddings",
    "/v1/rerank",
    "/embeddings",
    "/api/embed",
    "/api/embeddings",
];
const IDS: [&str; 2] = ["idempotency-key", "x-request-id"];
/// A header with one of these in its name may say who is asking.
const OF_CREDENTIALS: [&str; 12] = [
    "auth",
    "key",
    "token",
    "secret",
    "password",
    "cookie",
    "session",
    "user",
    "tenant",
    "organization",
    "project",
    "cert",
];

pub type Key = [u8; 32];

pub struct Asked {
    pub route: &'static str,
    pub is_opaque: bool,
    /// Of the route, the credentials and the body: requests that share it may share an answer.
    pub content: Key,
    /// What the client calls its call.
    pub id: Option<String>,
    pub streams: bool,
    pub prompt_tokens: u64,
    pub max_tokens: Option<u64>,
}

/// Borrowed, as a tree of a large body would take many times its size.
#[derive(Default, Deserialize)]
struct Fields<'a> {
    #[serde(borrow, alias = "input")]
    prompt: Option<&'a RawValue>,
    #[serde(borrow)]
    messages: Option<Vec<Message<'a>>>,
    #[serde(borrow)]
    tools: Option<&'a RawValue>,
    stream: Option<bool>,
    max_tokens: Option<f64>,
    max_completion_tokens: Option<f64>,
    max_output_tokens: Option<f64>,
    n_predict: Option<f64>,
    options: Option<Options>,
}

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(borrow, alias = "text")]
    content: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Options {
    num_predict: Option<f64>,
}

/// The route's plain name, if a POST to it is work for the model.
pub fn inference_route(path: &str) -> Option<&'static str> {
    // The servers take these spellings too, so they must not be a way round the policy.
    let path = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
    let steps = || path.split('/').filter(|step| !step.is_empty());
    DECODED.into_iter().chain(OPAQUE).find(|route| route.split('/').skip(1).eq(steps()))
}

impl Asked {
    /// A body that cannot be read still goes to the server, which can say best what is wrong.
    pub fn read(route: &'static str, head: &Parts, body: &[u8]) -> Self {
        let fields = serde_json::from_slice::<Fields>(body).ok();
        let prompt_tokens = fields.as_ref().map_or(body.len() as u64 / 4, Fields::prompt_tokens);
        let fields = fields.unwrap_or_default();
        let limits = [
            fields.max_completion_tokens,
            fields.max_tokens,
            fields.max_output_tokens,
            fields.n_predict,
            fields.options.and_then(|options| options.num_predict),
        ];
        let id = IDS.iter().find_map(|&name| head.headers.get(name).filter(|id| !id.is_empty()));
        Self {
            route,
            is_opaque: OPAQUE.contains(&route),
            content: content_key(route, head, body),
            id: id.map(|id| id.as_bytes().escape_ascii().to_string()),
            streams: fields.stream.unwrap_or(matches!(route, "/api/chat" | "/api/generate")),
            prompt_tokens,
            max_tokens: limits
                .into_iter()
                .flatten()
                .find(|&most| most >= 1.0)
                .map(|most| most.min(1e9) as u64),
        }
    }

    /// The same on all attempts of a call. An id that comes with another body is another call.
    pub fn call_key(&self) -> Key {
        let with_id = |id| Sha256::new_with_prefix(self.content).chain_update(id).finalize().into();
        self.id.as_ref().map_or(self.content, with_id)
    }
}

impl Fields<'_> {
    /// As a run estimates it. Images are left out.
    fn prompt_tokens(&self) -> u64 {
        let contents = self.messages.iter().flatten().map(|message| message.content);
        let texts = contents.chain(self.prompt.map(Some)).map(|raw| raw.map_or(0, text_length));
        let tools = self.tools.map_or(0, |tools| tools.get().len() / 4);
        (texts.map(|bytes| bytes.div_ceil(4) + 4).sum::<usize>() + tools) as u64
    }
}

fn text_length(raw: &RawValue) -> usize {
    let of_text =
        |raw: &RawValue| serde_json::from_str::<Cow<str>>(raw.get()).map(|text| text.len());
    of_text(raw).unwrap_or_else(|_| match serde_json::from_str::<Vec<Message>>(raw.get()) {
        Ok(parts) => {
            let texts = parts.iter().filter_map(|part| part.content);
            texts.map(|text| of_text(text).unwrap_or(text.get().len())).sum()
        }
        Err(_) => raw.get().len(),
    })
}

fn credentials(headers: &HeaderMap) -> Vec<(&str, &[u8])> {
    let all = headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes()));
    let mut found: Vec<_> = all
        .filter(|(name, _)| {
            !IDS.contains(name) && OF_CREDENTIALS.iter().any(|word| name.contains(word))
        })
        .collect();
    found.sort_by_key(|&(name, _)| name);
    found
}

fn content_key(route: &str, head: &Parts, body: &[u8]) -> Key {
    let query = head.uri.query().unwrap_or_default();
    let headers =
        credentials(&head.headers).into_iter().flat_map(|(name, value)| [name.as_bytes(), value]);
    let parts = [route.as_bytes(), query.as_bytes(), body].into_iter().chain(headers);
    // With their lengths, so that no part can pass for the end of another.
    let add = |hasher: Sha256, part: &[u8]| {
        hasher.chain_update(part.len().to_le_bytes()).chain_update(part)
    };
    parts.fold(Sha256::new(), add).finalize().into()
}

/// What this request holds that no record may, should the server echo it.
pub fn secrets_of(head: &Parts) -> Secrets {
    let mut found = Secrets::default();
    for (_, value) in
        credentials(&head.headers).into_iter().filter(|&(name, _)| name != "user-agent")
    {
        let value = String::from_utf8_lossy(value);
        found.add(&value);
        value
            .split(';')
            .filter_map(|pair| pair.split_once('='))
            .take(64)
            .for_each(|pair| found.add(pair.1));
    }
    if let Ok(url) = format!("http://gateway/?{}", head.uri.query().unwrap_or_default()).parse() {
        secrets::in_url(&url).into_iter().take(64).for_each(|value| found.add(value));
    }
    found
}

/// What a report calls the sender. It is the sender's own word, and decides nothing.
pub fn client_name(head: &Parts, peer: IpAddr) -> String {
    let header =
        |name| head.headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    header("x-stormgauge-client").map(Cow::into_owned).unwrap_or_else(|| {
        let first_hop =
            header("x-forwarded-for").and_then(|hops| hops.split(',').next()?.trim().parse().ok());
        let agent = header("user-agent").unwrap_or("a client".into());
        format!("{agent} at {}", first_hop.unwrap_or(peer))
    })
}

/// The prompt as a run stores one.
pub fn messages_of(body: &[u8]) -> Option<Vec<Value>> {
    let mut body: Value = serde_json::from_slice(body).ok()?;
    match body.get_mut("messages").map(Value::take) {
        Some(Value::Array(messages)) => Some(messages),
        _ => Some(Prompt::from_user(body["prompt"].as_str()?).messages),
    }
}

#[cfg(test)]
mod tests {
    use axum::http::Request;
    use serde_json::json;

    use super::*;

    fn asked(target: &str, headers: &[(&str, &str)], body: &str) -> Asked {
        let request = headers
            .iter()
            .fold(Request::post(target), |all, &(name, value)| all.header(name, value));
        let (head, ()) = request.body(()).unwrap().into_parts();
        Asked::read(inference_route(head.uri.path()).unwrap(), &head, body.as_bytes())
    }

    #[test]
    fn another_credential_query_route_or_body_is_another_call_even_under_one_id() {
        let key =
            |target, header, body| asked(target, &[("x-request-id", "1"), header], body).call_key();
        let (chat, own) = ("/v1/chat/completions", ("authorization", "a"));
        let others = [
            key(chat, ("authorization", "b"), "{}"),
            key(chat, ("x-api-key", "a"), "{}"),
            key("/v1/chat/completions?key=b", own, "{}"),
            key("/v1/completions", own, "{}"),
            key(chat, own, "{ }"),
        ];
        assert!(!others.contains(&key(chat, own, "{}")));
        let attempt =
            |count| asked(chat, &[own, ("x-stainless-retry-count", count)], "{}").call_key();
        assert_eq!(attempt("0"), attempt("1"));
        for name in ["cookie", "x-forwarded-user", "openai-project"] {
            assert_ne!(key(chat, (name, "a"), "{}"), key(chat, (name, "b"), "{}"));
        }
    }

    #[test]
    fn a_prompt_is_estimated_as_a_run_estimates_it() {
        let image = json!({ "type": "image_url", "image_url": { "url": "A".repeat(9000) } });
        let messages = [
            json!({ "role": "system", "content": "Sé \"breve\"" }),
            json!({ "role": "user", "content": [{ "type": "text", "text": "What is this?" }, image] }),
            json!({ "role": "assistant", "content": null }),
        ];
        let body = json!({ "messages": messages, "options": { "num_predict": 7 } }).to_string();
        let asked = asked("/api/chat", &[], &body);
        assert_eq!(
            (asked.prompt_tokens, asked.max_tokens, asked.streams),
            (Prompt::estimate(&messages), Some(7), true)
        );
    }

    #[test]
    fn other_spellings_of_a_route_are_no_way_round_the_policy() {
        for path in ["/v1/chat/completions/", "//v1/chat//completions", "/v1/%63hat/completions"] {
            assert_eq!(inference_route(path), Some("/v1/chat/completions"));
        }
        assert_eq!(inference_route("/v1/models"), None);
    }
}
