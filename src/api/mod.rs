//! The routes, requests and replies of each API, in a file for each. Nothing here does I/O.

mod chat;
mod completions;
mod embeddings;
mod messages;
mod other;
mod request;
mod request_size;
mod rerank;
mod responses;
pub mod stream;

use serde_json::{Map, Value, json};

pub use request::{Dialect, Freshness, Requests};
pub use request_size::RequestSize;
pub use stream::{ObserverSettings, ReplyObserver};

use crate::config::Sampling;
use crate::record::Observed;
use crate::terms::{Api, Prompt};
use stream::{ReadOutline, ReadPayload};

/// Everything that stormgauge knows about one API.
pub struct Protocol {
    /// The standard route comes first. Servers offer the same API under the others too.
    pub routes: &'static [&'static str],
    /// The fields of a request that the model reads.
    prompt_fields: &'static [&'static str],
    /// The fields that limit the answer's tokens, in order of precedence. The list is empty for an
    /// API that generates no tokens.
    limit_fields: &'static [&'static str],
    /// The limit field that every server knows.
    standard_limit: Option<&'static str>,
    write_prompt: fn(Prompt, &mut Value),
    /// Gives the sampling fields of an API that does not take the server's fields for chat.
    own_sampling: Option<fn(&Sampling) -> Value>,
    /// Whether the field that keeps a request out of the prompt cache reaches the server's engine.
    passes_cache_switch: bool,
    /// Reads one JSON payload of a reply, and copies its counts and timings. Without a reader, only
    /// the first byte and the end of a reply are observed.
    read_payload: Option<ReadPayload>,
    /// Reads the outline of a reply that is too large to parse whole.
    read_outline: Option<ReadOutline>,
}

impl Api {
    pub fn protocol(self) -> &'static Protocol {
        match self {
            Self::Chat => &chat::PROTOCOL,
            Self::Completions => &completions::PROTOCOL,
            Self::Embeddings => &embeddings::PROTOCOL,
            Self::Rerank => &rerank::PROTOCOL,
            Self::Responses => &responses::PROTOCOL,
            Self::Messages => &messages::PROTOCOL,
            Self::Other => &other::PROTOCOL,
        }
    }

    /// Returns the API behind a path, and the route's plain spelling.
    pub fn at(path: &str) -> Option<(Self, &'static str)> {
        // Servers also accept escapes and doubled slashes, which must not let a request bypass the
        // policy.
        let path = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
        let steps = || path.split('/').filter(|step| !step.is_empty());
        let routes = |api: Self| api.protocol().routes.iter().map(move |&route| (api, route));
        let mut known = Self::ALL.into_iter().flat_map(routes);
        known.find(|(_, route)| route.split('/').skip(1).eq(steps()))
    }

    /// Returns the server's count of the prompt's tokens in a whole, unstreamed reply.
    pub fn prompt_tokens_in(self, reply: &Value) -> Option<u64> {
        let (protocol, mut observed) = (self.protocol(), Observed::default());
        protocol.read_payload.into_iter().for_each(|read| _ = read(reply, &mut observed));
        protocol.read_outline.into_iter().for_each(|read| _ = read(reply, &mut observed));
        observed.prompt_tokens
    }

    /// Returns a sentence for each sampling value that this API has no field for.
    pub fn doubtful_sampling(self, sampling: &Sampling) -> Vec<String> {
        let own = self.protocol().own_sampling.filter(|_| self.generates_tokens());
        let names = own.into_iter().flat_map(|_| beyond_the_standard(sampling));
        let name = self.name();
        names
            .map(|(field, _)| {
                format!("the endpoint `{name}` has no `{field}`, so the server may ignore it")
            })
            .collect()
    }

    pub fn is_decoded(self) -> bool {
        self.protocol().read_payload.is_some()
    }

    /// Returns the route and the body of the smallest request that makes `model` do some work.
    pub fn probe(self, model: &str) -> (&'static str, Value) {
        let (protocol, mut body) = (self.protocol(), json!({ "model": model }));
        if let Some(limit) = protocol.standard_limit {
            body[limit] = 1.into();
        }
        (protocol.write_prompt)(Prompt::from_user("Hi"), &mut body);
        (protocol.routes[0], body)
    }
}

/// Returns the values that the user changed, of those which neither Responses nor Messages defines.
/// They are sent under their names in chat, as some servers take them so.
fn beyond_the_standard(sampling: &Sampling) -> impl Iterator<Item = (&'static str, Value)> {
    let fields = [
        ("min_p", sampling.min_p != 0.0, json!(sampling.min_p)),
        (
            "repetition_penalty",
            sampling.repetition_penalty != 1.0,
            json!(sampling.repetition_penalty),
        ),
        ("presence_penalty", sampling.presence_penalty != 0.0, json!(sampling.presence_penalty)),
        ("frequency_penalty", sampling.frequency_penalty != 0.0, json!(sampling.frequency_penalty)),
        ("seed", sampling.seed.is_some(), json!(sampling.seed)),
        ("ignore_eos", sampling.ignore_eos, json!(true)),
    ];
    let is_sent = |&(name, is_set, _): &(&str, bool, Value)| is_set && !sampling.omits(name);
    fields.into_iter().filter(is_sent).map(|(name, _, value)| (name, value))
}

/// Returns the sampling fields that Responses and Messages share, merged with the API's `own`.
fn agent_sampling(sampling: &Sampling, own: Value) -> Value {
    let mut fields: Value = beyond_the_standard(sampling).collect();
    let shared = json!({
        "temperature": sampling.temperature,
        // Anthropic's newer models refuse a request that has both this and a temperature.
        "top_p": Some(sampling.top_p).filter(|&share| share < 1.0),
        "top_k": Some(sampling.top_k).filter(|&tokens| tokens > 0),
    });
    merge(&mut fields, shared);
    merge(&mut fields, own);
    fields
}

/// Merges `fields` into `target`, object by object. A null field is skipped, as if it were unset.
pub fn merge(target: &mut Value, fields: Value) {
    let Value::Object(fields) = fields else { return *target = fields };
    if !target.is_object() {
        *target = Map::new().into();
    }
    for (name, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
        merge(&mut target[&name], value);
    }
}
