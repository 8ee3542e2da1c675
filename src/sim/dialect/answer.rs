//! Writes one answer of made-up words, as the API that it was asked through spells it.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde_json::{Value, json};

use crate::api::merge;
use crate::prompts::random_words;
use crate::sim::Usage;
use crate::terms::{Api, Random, ServerKind, error_json};

/// Every answer opens with this word, so that nobody takes it for a model's.
const FIRST_WORD: &str = "Simulated:";
const DIMENSIONS: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Style {
    Chat,
    Completion,
    OllamaChat,
    OllamaGenerate,
    Messages,
    Responses,
    Embeddings,
    OllamaEmbed,
    Rerank,
}

pub struct AnswerWriter {
    pub(super) style: Style,
    pub(super) kind: ServerKind,
    pub(super) number: u64,
    pub(super) model: String,
    pub(super) streams: bool,
    pub(super) streams_usage: bool,
    pub(super) reaches_limit: bool,
    /// Counts the texts to embed, or the documents to rank.
    pub(super) texts: usize,
    /// The answer so far.
    pub(super) text: String,
    pub(super) words: Random,
}

impl Style {
    pub fn of(api: Api, route: &str) -> Option<Self> {
        Some(match (api, route) {
            (_, "/api/chat") => Self::OllamaChat,
            (_, "/api/generate") => Self::OllamaGenerate,
            (_, "/api/embed") => Self::OllamaEmbed,
            (Api::Embeddings, _)
                if !route.starts_with("/api/") && route.ends_with("/embeddings") =>
            {
                Self::Embeddings
            }
            (Api::Rerank, _) => Self::Rerank,
            (Api::Chat, _) => Self::Chat,
            (Api::Completions, _) if route.ends_with("/completions") => Self::Completion,
            (Api::Messages, _) => Self::Messages,
            (Api::Responses, _) => Self::Responses,
            _ => return None,
        })
    }

    fn is_ollamas(self) -> bool {
        matches!(self, Self::OllamaChat | Self::OllamaGenerate | Self::OllamaEmbed)
    }
}

impl AnswerWriter {
    pub fn model(&self) -> &str {
        &self.model
    }

    pub fn streams(&self) -> bool {
        self.streams
    }

    pub fn content_type(&self) -> &'static str {
        match (self.streams, self.style.is_ollamas()) {
            (false, _) => "application/json",
            (true, true) => "application/x-ndjson",
            (true, false) => "text/event-stream",
        }
    }

    /// Returns the next token of a stream. The first brings the events that open the stream.
    pub fn token(&mut self, now: DateTime<Utc>) -> String {
        let (is_first, word) = (self.text.is_empty(), self.next_word());
        let place = json!({ "item_id": self.id("msg_"), "output_index": 0, "content_index": 0 });
        let (opening, token) = match self.style {
            Style::Chat | Style::Completion => {
                let mut choice = self.choice(&word, None);
                if is_first && self.style == Style::Chat {
                    choice["delta"]["role"] = "assistant".into();
                }
                (Vec::new(), self.openai(now, json!([choice])))
            }
            Style::OllamaChat | Style::OllamaGenerate => {
                (Vec::new(), self.ollama(now, &word, false))
            }
            Style::Messages => (
                vec![
                    json!({ "type": "message_start", "message": self.message(None) }),
                    json!({ "type": "content_block_start", "index": 0, "content_block": { "type": "text", "text": "" } }),
                ],
                json!({ "type": "content_block_delta", "index": 0, "delta": { "type": "text_delta", "text": word } }),
            ),
            Style::Responses => (
                vec![
                    json!({ "type": "response.created", "response": self.response(now, None) }),
                    json!({ "type": "response.output_item.added", "output_index": 0, "item": self.output_item(false) }),
                    with(
                        json!({ "type": "response.content_part.added", "part": output_text("") }),
                        place.clone(),
                    ),
                ],
                with(json!({ "type": "response.output_text.delta", "delta": word }), place),
            ),
            Style::Embeddings | Style::OllamaEmbed | Style::Rerank => return String::new(),
        };
        opening.iter().filter(|_| is_first).chain([&token]).map(|event| self.frame(event)).collect()
    }

    /// Returns the end of a stream, or else the whole answer. `waited` is the time in the queue.
    pub fn ending(&mut self, now: DateTime<Utc>, usage: Usage, waited: Duration) -> String {
        if !self.streams {
            (0..usage.output_tokens).for_each(|_| drop(self.next_word()));
        }
        let reason = if self.reaches_limit { "length" } else { "stop" };
        let text = &if self.streams { String::new() } else { self.text.clone() };
        let events = match self.style {
            Style::Chat | Style::Completion => {
                let last = self.openai(now, json!([self.choice(text, Some(reason))]));
                let counts = self.openai_counts(usage, waited);
                match (self.streams, self.streams_usage) {
                    (false, _) => vec![with(last, counts)],
                    (true, true) => vec![last, with(self.openai(now, json!([])), counts)],
                    (true, false) => vec![last],
                }
            }
            Style::OllamaChat | Style::OllamaGenerate => {
                let ns = |time: Duration| time.as_nanos() as u64;
                let counts = json!({
                    "done_reason": reason,
                    "total_duration": ns(waited + usage.prefill + usage.decode),
                    "prompt_eval_count": usage.prompt_tokens,
                    "prompt_eval_duration": ns(usage.prefill),
                    "eval_count": usage.output_tokens,
                    "eval_duration": ns(usage.decode),
                });
                vec![with(self.ollama(now, text, true), counts)]
            }
            Style::Messages if self.streams => {
                let whole = self.message(Some(usage));
                let delta = json!({ "stop_reason": whole["stop_reason"], "stop_sequence": null });
                vec![
                    json!({ "type": "content_block_stop", "index": 0 }),
                    json!({ "type": "message_delta", "delta": delta, "usage": whole["usage"] }),
                    json!({ "type": "message_stop" }),
                ]
            }
            Style::Messages => vec![self.message(Some(usage))],
            Style::Responses if self.streams => vec![
                json!({ "type": "response.output_item.done", "output_index": 0, "item": self.output_item(true) }),
                json!({ "type": format!("response.{}", self.last_status()), "response": self.response(now, Some(usage)) }),
            ],
            Style::Responses => vec![self.response(now, Some(usage))],
            Style::Embeddings | Style::OllamaEmbed | Style::Rerank => {
                vec![self.results(usage, waited)]
            }
        };
        let says_done = self.streams && matches!(self.style, Style::Chat | Style::Completion);
        let done = says_done.then(|| "data: [DONE]\n\n".to_owned());
        events.iter().map(|event| self.frame(event)).chain(done).collect()
    }

    /// Returns an error as a whole body or, if the reply `has_begun`, as an event of its stream.
    pub fn failure(&self, status: u16, words: &str, has_begun: bool) -> String {
        let route = if self.style.is_ollamas() { "/api/" } else { "/v1/" };
        let mut error = error_json(route, status, "server_error", words);
        if self.style == Style::Messages {
            error["type"] = "error".into();
        }
        if has_begun { self.frame(&error) } else { error.to_string() }
    }

    /// Returns made-up vectors or scores.
    fn results(&mut self, Usage { prompt_tokens, prefill, .. }: Usage, waited: Duration) -> Value {
        let mut numbers = |count| -> Vec<_> {
            (0..count).map(|_| (self.words.unit() * 1e4).round() / 1e4).collect()
        };
        let items = (0..self.texts).map(|index| match self.style {
            Style::Rerank => json!({ "index": index, "relevance_score": numbers(1)[0] }),
            Style::OllamaEmbed => json!(numbers(DIMENSIONS)),
            _ => json!({ "object": "embedding", "index": index, "embedding": numbers(DIMENSIONS) }),
        });
        let items: Value = items.collect();
        let usage = json!({ "prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens });
        match self.style {
            Style::Rerank => json!({ "model": self.model, "results": items, "usage": usage }),
            Style::OllamaEmbed => json!({
                "model": self.model,
                "embeddings": items,
                "total_duration": (waited + prefill).as_nanos() as u64,
                "prompt_eval_count": prompt_tokens,
            }),
            _ => json!({ "object": "list", "model": self.model, "data": items, "usage": usage }),
        }
    }

    fn frame(&self, event: &Value) -> String {
        match event["type"].as_str() {
            _ if !self.streams => event.to_string(),
            _ if self.style.is_ollamas() => format!("{event}\n"),
            Some(name) => format!("event: {name}\ndata: {event}\n\n"),
            None => format!("data: {event}\n\n"),
        }
    }

    fn next_word(&mut self) -> String {
        let word = match self.text.is_empty() {
            true => FIRST_WORD.to_owned(),
            false => random_words(1, &mut self.words).flat_map(|word| [" ", word]).collect(),
        };
        self.text += &word;
        word
    }

    fn id(&self, prefix: &str) -> String {
        format!("{prefix}simulated{}", self.number)
    }

    fn openai(&self, now: DateTime<Utc>, choices: Value) -> Value {
        let (prefix, object) = match (self.style, self.streams) {
            (Style::Chat, true) => ("chatcmpl-", "chat.completion.chunk"),
            (Style::Chat, false) => ("chatcmpl-", "chat.completion"),
            _ => ("cmpl-", "text_completion"),
        };
        json!({ "id": self.id(prefix), "object": object, "created": now.timestamp(), "model": self.model, "choices": choices })
    }

    fn choice(&self, text: &str, finish_reason: Option<&str>) -> Value {
        let (key, content) = match (self.style, self.streams) {
            (Style::Chat, true) => ("delta", json!({ "content": text })),
            (Style::Chat, false) => ("message", json!({ "role": "assistant", "content": text })),
            _ => ("text", text.into()),
        };
        json!({ "index": 0, key: content, "logprobs": null, "finish_reason": finish_reason })
    }

    /// Returns the usage, and the timings that this kind of server adds to it.
    fn openai_counts(&self, usage: Usage, waited: Duration) -> Value {
        let Usage { prompt_tokens, cached_tokens, output_tokens, prefill, decode, .. } = usage;
        let ms = |time: Duration| time.as_secs_f64() * 1e3;
        let counts = json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "prompt_tokens_details": { "cached_tokens": cached_tokens },
        });
        match self.kind {
            ServerKind::Vllm => json!({ "usage": counts, "metrics": {
                "time_to_first_token_ms": ms(prefill), "generation_time_ms": ms(decode), "queue_time_ms": ms(waited),
            } }),
            ServerKind::LlamaCpp => json!({ "usage": counts, "timings": usage.timings() }),
            ServerKind::Ollama | ServerKind::Sglang | ServerKind::OpenAi => {
                json!({ "usage": counts })
            }
        }
    }

    fn ollama(&self, now: DateTime<Utc>, text: &str, is_done: bool) -> Value {
        let (key, content) = match self.style {
            Style::OllamaChat => ("message", json!({ "role": "assistant", "content": text })),
            _ => ("response", text.into()),
        };
        json!({ "model": self.model, "created_at": now, key: content, "done": is_done })
    }

    /// Returns Anthropic's message: empty, or whole once its `usage` is known.
    fn message(&self, usage: Option<Usage>) -> Value {
        let [input, cached, output] = token_counts(usage);
        json!({
            "id": self.id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": Vec::from_iter(usage.map(|_| json!({ "type": "text", "text": self.text }))),
            "stop_reason": usage.map(|_| if self.reaches_limit { "max_tokens" } else { "end_turn" }),
            "stop_sequence": null,
            "usage": { "input_tokens": input - cached, "cache_read_input_tokens": cached, "output_tokens": output },
        })
    }

    /// Returns OpenAI's response: empty, or whole once its `usage` is known.
    fn response(&self, now: DateTime<Utc>, usage: Option<Usage>) -> Value {
        let [input, cached, output] = token_counts(usage);
        json!({
            "id": self.id("resp_"),
            "object": "response",
            "created_at": now.timestamp(),
            "model": self.model,
            "status": if usage.is_some() { self.last_status() } else { "in_progress" },
            "incomplete_details": usage.filter(|_| self.reaches_limit).map(|_| json!({ "reason": "max_output_tokens" })),
            "output": Vec::from_iter(usage.map(|_| self.output_item(true))),
            "usage": usage.map(|_| json!({
                "input_tokens": input,
                "input_tokens_details": { "cached_tokens": cached },
                "output_tokens": output,
                "output_tokens_details": { "reasoning_tokens": 0 },
                "total_tokens": input + output,
            })),
        })
    }

    fn last_status(&self) -> &'static str {
        if self.reaches_limit { "incomplete" } else { "completed" }
    }

    fn output_item(&self, is_whole: bool) -> Value {
        json!({
            "id": self.id("msg_"),
            "type": "message",
            "role": "assistant",
            "status": if is_whole { self.last_status() } else { "in_progress" },
            "content": Vec::from_iter(is_whole.then(|| output_text(&self.text))),
        })
    }
}

fn token_counts(usage: Option<Usage>) -> [u64; 3] {
    usage.map_or([0; 3], |usage| [usage.prompt_tokens, usage.cached_tokens, usage.output_tokens])
}

fn output_text(text: &str) -> Value {
    json!({ "type": "output_text", "text": text, "annotations": [] })
}

fn with(mut object: Value, fields: Value) -> Value {
    merge(&mut object, fields);
    object
}
