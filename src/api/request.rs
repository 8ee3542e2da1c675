//! Builds the requests of one API in one server's dialect.

use serde_json::{Value, json};

use super::merge;
use crate::config::Sampling;
use crate::digest;
use crate::terms::{Api, Prompt};

const NEWER_LIMIT: &str = "max_completion_tokens";

/// How one server's requests differ from the standard ones.
pub struct Dialect {
    pub sampling_fields: fn(&Sampling) -> Value,
    pub set_max_tokens: fn(&mut Value, u64),
    /// Sets the field that keeps a request out of the prompt cache. It is given the request's id.
    pub cache_switch: Option<fn(&mut Value, &str)>,
    /// Returns the server's own route for an API, where that is better than the standard one.
    pub native_route: fn(Api) -> Option<&'static str>,
    /// Rewrites a finished body for the native route.
    pub make_native: fn(Api, &mut Value),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Freshness {
    /// The prompt goes out unchanged, and may hit the cache.
    AsIs,
    /// Nothing after the first `shared_messages` can come from the cache.
    Fresh { shared_messages: usize },
    /// The prompt may hit the cache, but only on entries from requests with the same mark.
    Apart { shared_messages: usize, mark: String },
}

impl Dialect {
    fn cache_switch_for(&self, api: Api) -> Option<fn(&mut Value, &str)> {
        self.cache_switch.filter(|_| api.protocol().passes_cache_switch)
    }
}

impl Freshness {
    /// Whether a tag lengthens the prompt, because the server has no switch that does the same.
    pub fn tags(&self, api: Api, dialect: &Dialect) -> bool {
        let can_switch =
            dialect.cache_switch_for(api).is_some() && *self == Self::Fresh { shared_messages: 0 };
        *self != Self::AsIs && !can_switch
    }
}

pub struct Requests {
    pub route: &'static str,
    api: Api,
    dialect: &'static Dialect,
    common: Value,
}

impl Requests {
    pub fn new(api: Api, dialect: &'static Dialect, model: &str, sampling: &Sampling) -> Self {
        let protocol = api.protocol();
        let mut common = protocol.own_sampling.unwrap_or(dialect.sampling_fields)(sampling);
        leave_out(&mut common, sampling);
        if let Some(limit) = protocol.own_sampling.and(protocol.standard_limit) {
            common[limit] = sampling.max_tokens.into();
        }
        let stream = api.generates_tokens().then_some(sampling.stream);
        merge(&mut common, json!({ "model": model, "stream": stream }));
        merge(&mut common, sampling.extra.clone().into());
        let route = (dialect.native_route)(api).unwrap_or(api.protocol().routes[0]);
        Self { route, api, dialect, common }
    }

    /// Returns a body that may hit the cache, with the sampling's own limit on tokens.
    pub fn body(&self, prompt: &Prompt) -> Value {
        self.with_prompt(self.common.clone(), prompt.clone())
    }

    /// Builds a call's body. The same `request_id` gives the same body, so all attempts are
    /// identical.
    pub fn call_body(
        &self,
        mut prompt: Prompt,
        request_id: &str,
        freshness: &Freshness,
        max_tokens: u64,
    ) -> Value {
        let mut body = self.common.clone();
        let protocol = self.api.protocol();
        match (protocol.own_sampling, body.get_mut(NEWER_LIMIT)) {
            (Some(_), _) => protocol
                .standard_limit
                .into_iter()
                .for_each(|limit| body[limit] = max_tokens.into()),
            (None, Some(limit)) => *limit = max_tokens.into(),
            (None, None) => (self.dialect.set_max_tokens)(&mut body, max_tokens),
        }
        // The texts of a batch are computed apart, so each needs the tag.
        let tagged = if self.api == Api::Embeddings { usize::MAX } else { 1 };
        let mut tag_from = |first: usize, identity: &str| {
            prompt.messages.iter_mut().skip(first).take(tagged).for_each(|one| tag(one, identity))
        };
        match (freshness, self.dialect.cache_switch_for(self.api)) {
            (Freshness::AsIs, _) => {}
            (Freshness::Fresh { shared_messages: 0 }, Some(switch)) => {
                switch(&mut body, request_id)
            }
            (Freshness::Fresh { shared_messages }, _) => tag_from(*shared_messages, request_id),
            (Freshness::Apart { shared_messages, mark }, _) => tag_from(*shared_messages, mark),
        }
        self.with_prompt(body, prompt)
    }

    fn with_prompt(&self, mut body: Value, prompt: Prompt) -> Value {
        (self.api.protocol().write_prompt)(prompt, &mut body);
        (self.dialect.make_native)(self.api, &mut body);
        body
    }
}

/// Removes the omitted fields, also from a table such as Ollama's `options`.
fn leave_out(fields: &mut Value, sampling: &Sampling) {
    let Value::Object(fields) = fields else { return };
    if let Some(limit) = fields.get("max_tokens").filter(|_| sampling.omits("max_tokens")) {
        fields.insert(NEWER_LIMIT.to_owned(), limit.clone());
    }
    fields.retain(|name, _| !sampling.omits(name));
    fields.values_mut().for_each(|table| leave_out(table, sampling));
}

/// Puts a tag that is derived from `identity` at the start of a message. The tag has nine digits,
/// because tokenizers split any nine digits into the same number of tokens.
fn tag(message: &mut Value, identity: &str) {
    let tag = format!("[{:09}] ", digest::as_number(identity) % 1_000_000_000);
    match &mut message["content"] {
        Value::String(text) => text.insert_str(0, &tag),
        Value::Array(parts) => parts.insert(0, json!({ "type": "text", "text": tag })),
        other => *other = tag.into(),
    }
}
