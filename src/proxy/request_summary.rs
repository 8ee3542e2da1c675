//! What a client's request asks for.

use axum::http::request::Parts;
use sha2::{Digest, Sha256};

use super::route_kind;
use super::sender::{self, Key};
use crate::api::RequestSize;
use crate::terms::Api;

const IDS: [&str; 2] = ["idempotency-key", "x-request-id"];

pub struct RequestSummary {
    pub route: String,
    pub api: Api,
    /// A hash of the route, the sender's headers and the body. Requests with the same hash may
    /// share an answer.
    pub content: Key,
    /// The id that the client gave its call, if any.
    pub id: Option<String>,
    /// Requests that open alike have the same key.
    pub prefix: u64,
    pub streams: bool,
    pub prompt_tokens: u64,
    pub max_tokens: Option<u64>,
}

impl RequestSummary {
    /// Returns `None` unless the request is work for the model.
    pub fn read(head: &Parts, body: &[u8]) -> Option<Self> {
        let (api, route) = route_kind::work_at(&head.method, head.uri.path())?;
        let RequestSize { stream, prompt_tokens, max_tokens, prefix } =
            RequestSize::read(api, body);
        let id = IDS.iter().find_map(|&name| head.headers.get(name).filter(|id| !id.is_empty()));
        let streams_unasked = route_kind::streams_unasked(api, &route);
        Some(Self {
            api,
            content: sender::content_key(&route, head, body),
            route,
            id: id.map(|id| id.as_bytes().escape_ascii().to_string()),
            prefix,
            streams: stream.unwrap_or(streams_unasked),
            prompt_tokens,
            max_tokens,
        })
    }

    /// Returns a key that all attempts of a call share. The same id with another body is another
    /// call.
    pub fn call_key(&self) -> Key {
        let with_id = |id| Sha256::new_with_prefix(self.content).chain_update(id).finalize().into();
        self.id.as_ref().map_or(self.content, with_id)
    }
}

#[cfg(test)]
mod tests {
    use axum::http::Request;
    use serde_json::json;

    use super::*;
    use crate::terms::Prompt;

    fn summary(target: &str, headers: &[(&str, &str)], body: &str) -> RequestSummary {
        let request = headers
            .iter()
            .fold(Request::post(target), |all, &(name, value)| all.header(name, value));
        let (head, ()) = request.body(()).unwrap().into_parts();
        RequestSummary::read(&head, body.as_bytes()).unwrap()
    }

    #[test]
    fn another_credential_query_route_or_body_is_another_call_even_under_one_id() {
        let key = |target, header, body| {
            summary(target, &[("x-request-id", "1"), header], body).call_key()
        };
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
            |count| summary(chat, &[own, ("x-stainless-retry-count", count)], "{}").call_key();
        assert_eq!(attempt("0"), attempt("1"));
        for name in ["cookie", "x-forwarded-email", "cf-access-jwt-assertion", "x-badge"] {
            assert_ne!(key(chat, (name, "a"), "{}"), key(chat, (name, "b"), "{}"));
        }
    }

    #[test]
    fn a_form_that_is_sent_again_with_a_new_boundary_is_the_same_call() {
        let key = |boundary: &str, audio: &str| {
            let kind = format!("multipart/form-data; boundary=\"{boundary}\"");
            let body = format!("--{boundary}\r\n\r\n{audio}\r\n--{boundary}--\r\n");
            summary("/v1/audio/transcriptions", &[("content-type", &kind)], &body).call_key()
        };
        assert_eq!(key("first", "RIFF"), key("second", "RIFF"));
        assert_ne!(key("first", "RIFF"), key("first", "OggS"));
    }

    #[test]
    fn a_prompt_is_estimated_as_a_run_estimates_it() {
        let image = json!({ "type": "image_url", "image_url": { "url": "A".repeat(9000) } });
        let messages = [
            json!({ "role": "system", "content": "Sé \"breve\"" }),
            json!({ "role": "user", "content": [{ "type": "text", "text": "What is this?" }, image] }),
            json!({ "role": "assistant", "content": null }),
        ];
        let body =
            json!({ "messages": messages, "max_tokens": "9", "options": { "num_predict": 7 } })
                .to_string();
        let summary = summary("/api/chat", &[], &body);
        assert_eq!(
            (summary.prompt_tokens, summary.max_tokens, summary.streams),
            (Prompt::estimate(&messages), Some(7), true)
        );
    }

    #[test]
    fn other_spellings_of_a_route_are_no_way_round_the_policy() {
        for path in ["/v1/chat/completions/", "//v1/chat//completions", "/v1/%63hat/completions"] {
            assert_eq!(Api::at(path), Some((Api::Chat, "/v1/chat/completions")));
        }
        assert_eq!(Api::at("/v1/models"), None);
    }
}
