//! How much work a client's request asks for, read from its body.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde::de::{DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::Protocol;
use crate::terms::Api;

/// The objects in which some APIs keep the limit on the answer's tokens.
const SETTINGS: [&str; 3] = ["options", "parameters", "sampling_params"];
/// A second of speech is some 30 tokens, and 32 kB as plain 16 kHz audio.
const UPLOAD_BYTES_PER_TOKEN: usize = 1000;
/// A field with one of these in its name holds no text for the model.
const NOT_TEXT: [&str; 6] = ["model", "image", "audio", "video", "file", "b64"];

/// A prompt that has no messages is routed by this much of its start.
const OPENING_BYTES: usize = 1024;

pub struct RequestSize {
    /// The request's `stream` field, if it has one.
    pub stream: Option<bool>,
    /// The prompt's size, estimated in the same way as in a run. Images are left out.
    pub prompt_tokens: u64,
    pub max_tokens: Option<u64>,
    /// This is a hash of the prompt's opening, which all turns of a conversation share.
    pub prefix: u64,
}

/// Borrows the named fields of an object, because a JSON tree of a large body would take many times
/// its size. Each field is then parsed separately, so one of a wrong type does not hide the others.
struct Pick<'a>(&'a [&'static str]);

type Raw<'a> = Option<&'a RawValue>;

/// A message, or a part of one.
#[derive(Deserialize)]
struct Message<'a> {
    #[serde(borrow, alias = "text")]
    content: Raw<'a>,
    /// The result of a tool call in the Responses API. As an alias of `content`, it would make a
    /// message that has both fields unreadable.
    #[serde(borrow)]
    output: Raw<'a>,
}

/// Adds up a figure over a list of messages, one at a time, because a list can have millions.
struct Sum<F>(F);

/// Counts the bytes of text anywhere in a JSON value. A number in a list is a token's id, and counts
/// as that token's four bytes.
#[derive(Clone, Copy)]
struct AnyText {
    is_in_list: bool,
}

fn read<'a, T: Deserialize<'a>>(raw: Raw<'a>) -> Option<T> {
    serde_json::from_str(raw?.get()).ok()
}

impl RequestSize {
    pub fn read(api: Api, body: &[u8]) -> Self {
        let Protocol { prompt_fields, limit_fields, .. } = *api.protocol();
        let wanted = [prompt_fields, limit_fields, &SETTINGS, &["stream"]].concat();
        let fields = pick(body, &wanted);
        let field = |name: &str| fields.as_ref()?.get(name).copied().flatten();
        let nested_limits = SETTINGS.iter().flat_map(|name| {
            let wanted = [&["num_predict"], limit_fields].concat();
            let settings = field(name).and_then(|raw| pick(raw.get().as_bytes(), &wanted));
            settings.into_iter().flatten().map(|(_, limit)| limit)
        });
        let limits = limit_fields.iter().map(|name| field(name)).chain(nested_limits);
        let prompt_tokens = match api {
            Api::Other => tokens_in_any(body),
            // The body still goes to the server, which can best say what is wrong with it.
            _ if fields.is_none() => body.len() / 4,
            _ => prompt_fields.iter().filter_map(|&name| Some(tokens_in(name, field(name)?))).sum(),
        };
        let max_tokens = limits.filter_map(read::<f64>).find(|&most| most >= 1.0);
        let mut opening = DefaultHasher::new();
        prompt_fields
            .iter()
            .filter_map(|&name| field(name))
            .for_each(|raw| opening_of(raw).hash(&mut opening));
        Self {
            stream: read(field("stream")),
            prefix: opening.finish(),
            prompt_tokens: prompt_tokens as u64,
            max_tokens: max_tokens.map(|most| most.min(1e9) as u64),
        }
    }
}

/// Returns a list of messages up to the end of the user's first, or else the start of the text.
fn opening_of(field: &RawValue) -> &[u8] {
    #[derive(Deserialize)]
    struct Speaker<'a> {
        role: Cow<'a, str>,
    }
    let text = field.get();
    let mut end = 1;
    // The list is read one message at a time, because it can have millions.
    while let Some(rest) = text.get(end..).filter(|_| text.starts_with('[')) {
        let mut messages = serde_json::Deserializer::from_str(rest).into_iter::<Speaker>();
        let Some(Ok(message)) = messages.next() else { break };
        end += messages.byte_offset();
        if message.role == "user" {
            return &text.as_bytes()[..end];
        }
        end += text[end..].find(',').map_or(1, |comma| comma + 1);
    }
    &text.as_bytes()[..text.len().min(OPENING_BYTES)]
}

fn pick<'a>(json: &'a [u8], names: &[&'static str]) -> Option<BTreeMap<String, Raw<'a>>> {
    serde_json::Deserializer::from_slice(json).deserialize_map(Pick(names)).ok()
}

impl<'de> Visitor<'de> for Pick<'_> {
    type Value = BTreeMap<String, Raw<'de>>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let mut picked = BTreeMap::new();
        while let Some((name, value)) = object.next_entry::<String, Raw>()? {
            picked.extend(self.0.contains(&name.as_str()).then_some((name, value)));
        }
        Ok(picked)
    }
}

fn tokens_in(field: &str, raw: &RawValue) -> usize {
    let of_text = |raw| text_length(raw, 2).div_ceil(4) + 4;
    match sum(Some(raw).filter(|_| field == "messages"), |message| of_text(message.content)) {
        Some(tokens) => tokens,
        None if field == "tools" => raw.get().len() / 4,
        None => of_text(Some(raw)),
    }
}

/// Returns the length of the text in `raw`, looking inside at most `depth` nested lists of messages
/// or parts.
fn text_length(raw: Raw, depth: u8) -> usize {
    let of_part = |part: Message| text_length(part.content.or(part.output), depth - 1);
    let of_parts = || sum(raw.filter(|_| depth > 0), of_part);
    let of_text = read(raw).map(|text: Cow<str>| text.len());
    of_text.or_else(of_parts).unwrap_or(raw.map_or(0, |raw| raw.get().len()))
}

/// Returns `None` unless `raw` is a list of messages.
fn sum<'a>(raw: Raw<'a>, figure: impl Fn(Message<'a>) -> usize) -> Option<usize> {
    serde_json::Deserializer::from_str(raw?.get()).deserialize_seq(Sum(figure)).ok()
}

impl<'de, F: Fn(Message<'de>) -> usize> Visitor<'de> for Sum<F> {
    type Value = usize;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<usize, A::Error> {
        let messages = std::iter::from_fn(|| list.next_element().transpose());
        messages.map(|message| message.map(&self.0)).sum()
    }
}

/// Estimates the tokens of a body whose API is not known: JSON, plain text, or an upload.
fn tokens_in_any(body: &[u8]) -> usize {
    let mut json = serde_json::Deserializer::from_slice(body);
    match (AnyText { is_in_list: false }).deserialize(&mut json).ok().filter(|_| json.end().is_ok())
    {
        Some(text_bytes) => text_bytes.div_ceil(4),
        // A multipart form starts with its boundary.
        None if body.starts_with(b"--") || str::from_utf8(body).is_err() => {
            body.len().div_ceil(UPLOAD_BYTES_PER_TOKEN)
        }
        None => body.len().div_ceil(4),
    }
}

impl<'de> DeserializeSeed<'de> for AnyText {
    type Value = usize;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<usize, D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for AnyText {
    type Value = usize;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("JSON")
    }

    fn visit_str<E>(self, text: &str) -> Result<usize, E> {
        Ok(if text.starts_with("data:") { 0 } else { text.len() })
    }

    fn visit_u64<E>(self, _: u64) -> Result<usize, E> {
        Ok(if self.is_in_list { 4 } else { 0 })
    }

    fn visit_i64<E>(self, _: i64) -> Result<usize, E> {
        Ok(0)
    }

    fn visit_f64<E>(self, _: f64) -> Result<usize, E> {
        Ok(0)
    }

    fn visit_bool<E>(self, _: bool) -> Result<usize, E> {
        Ok(0)
    }

    fn visit_unit<E>(self) -> Result<usize, E> {
        Ok(0)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<usize, A::Error> {
        std::iter::from_fn(|| list.next_element_seed(Self { is_in_list: true }).transpose()).sum()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<usize, A::Error> {
        let mut bytes = 0;
        while let Some(name) = object.next_key::<String>()? {
            bytes += match NOT_TEXT.iter().any(|word| name.contains(word)) {
                true => object.next_value().map(|IgnoredAny| 0)?,
                false => object.next_value_seed(Self { is_in_list: false })?,
            };
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn messages_of_a_strange_shape_count_by_their_length() {
        let text = "four".repeat(1000);
        for messages in [json!([{ "content": text, "text": "" }]), json!([text]), json!(text)] {
            let body = json!({ "messages": messages }).to_string();
            let tokens = RequestSize::read(Api::Chat, body.as_bytes()).prompt_tokens;
            assert!((1004..1020).contains(&tokens), "{tokens}");
        }
    }

    #[test]
    fn an_unknown_api_is_sized_by_its_text_its_token_ids_or_its_upload() {
        let size = |body: &[u8]| {
            let size = RequestSize::read(Api::Other, body);
            (size.prompt_tokens, size.max_tokens)
        };
        let (text, picture) = ("four".repeat(500), "A".repeat(90_000));
        for (body, expected) in [
            (json!({ "model": "m", "text_1": text, "text_2": [text], "top_n": 3 }), (1000, None)),
            (json!({ "inputs": text, "parameters": { "max_new_tokens": 7 } }), (500, Some(7))),
            (json!({ "ids": vec![9; 40], "sampling_params": { "max_tokens": 8 } }), (40, Some(8))),
            (
                json!([{ "text": text, "images": [picture], "url": format!("data:{picture}") }]),
                (500, None),
            ),
        ] {
            assert_eq!(size(body.to_string().as_bytes()), expected, "{body:.60}");
        }
        assert_eq!(size(text.as_bytes()), (500, None));
        assert_eq!(size(&[b"--form\r\n".as_slice(), &[0; 319_000]].concat()), (320, None));
        assert_eq!(size(&[0xff; 320_000]), (320, None));
    }

    #[test]
    fn every_limit_on_a_completion_is_read() {
        for field in ["max_completion_tokens", "max_tokens", "n_predict"] {
            let body = json!({ "prompt": "Hi", field: 7 }).to_string();
            assert_eq!(RequestSize::read(Api::Completions, body.as_bytes()).max_tokens, Some(7));
        }
    }

    #[test]
    fn text_counts_in_every_field_that_the_model_reads() {
        let text = "four".repeat(1000);
        let parts = json!([{ "type": "text", "text": text }]);
        for (api, body) in [
            (Api::Chat, json!({ "messages": [{ "content": text, "output": [] }] })),
            (Api::Rerank, json!({ "query": text })),
            (Api::Rerank, json!({ "documents": [text] })),
            (Api::Rerank, json!({ "documents": [{ "text": text }] })),
            (Api::Rerank, json!({ "texts": [text] })),
            (Api::Messages, json!({ "system": text })),
            (Api::Messages, json!({ "system": parts })),
            (Api::Messages, json!({ "messages": [{ "content": [{ "content": parts }] }] })),
            (Api::Responses, json!({ "instructions": text })),
            (Api::Responses, json!({ "input": [{ "role": "user", "content": parts }] })),
            (
                Api::Responses,
                json!({ "input": [{ "type": "function_call_output", "output": text }] }),
            ),
            (Api::Completions, json!({ "system": text })),
            (Api::Completions, json!({ "suffix": text })),
            (Api::Completions, json!({ "input_prefix": text })),
            (Api::Completions, json!({ "input_suffix": text })),
            (Api::Completions, json!({ "input_extra": [{ "filename": "a", "text": text }] })),
            (Api::Embeddings, json!({ "content": text })),
            (Api::Embeddings, json!({ "input": [text] })),
        ] {
            let tokens = RequestSize::read(api, body.to_string().as_bytes()).prompt_tokens;
            assert!((1004..=1005).contains(&tokens), "{tokens} tokens in {api:?} {body:.60}");
        }
    }
}
