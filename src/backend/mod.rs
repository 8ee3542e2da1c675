//! What differs between model servers, in a file for each.

mod address;
mod compatible;
mod detect;
pub mod gguf;
mod hash_cache;
mod hub;
mod llamacpp;
mod loaded;
mod ollama;
mod openai;
mod refused_fields;
mod router;
mod sglang;
mod vllm;
pub mod weights;

use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use reqwest::header::{CONNECTION, HeaderMap, HeaderValue, SERVER};
use serde_json::{Value, json};

pub use detect::{Unready, wait_until_ready};
pub use loaded::LoadedModel;

use crate::api::{Dialect, Requests, merge};
use crate::config::{Sampling, Workload};
use crate::http::timed::Outgoing;
use crate::http::{CLASS_HEADER, Endpoint, SIDE_TIMEOUT};
use crate::pin::{Found, Pin};
use crate::record::ColdMethod;
use crate::terms::{Api, ServerKind};

pub const NOT_RESTARTED: &str = "a restart needs server.command";

pub struct Server {
    pub endpoint: Endpoint,
    pub kind: ServerKind,
    /// The model's name, which is sent exactly as the user, or else the server, spells it.
    pub model: String,
    /// The model's entry in `/v1/models`.
    listing: Value,
    /// Whether the server is llama.cpp's router, which runs a server of its own for each model.
    pub is_router: bool,
    /// The server counts as a plain OpenAI one, but has some routes of its own.
    product: Option<compatible::Product>,
}

/// Everything that differs between servers. No field has a default, so a new server must set them
/// all.
pub struct Backend {
    /// The server is recognised by the `owned_by` of its models, or else by the text at `/`.
    owned_by: Option<&'static str>,
    banner: Option<&'static str>,
    /// The value of its `Server` header, by which a gateway recognises it.
    server_header: Option<&'static str>,
    /// A route that needs the key, for a server that lists its models without one.
    guarded_route: Option<&'static str>,
    /// Whether the model name that the user gave refers to a listed model.
    is_same_model: fn(wanted: &str, listed: &str) -> bool,
    pub dialect: Dialect,
    /// Returns a sentence for each sampling value that the server will not, or may not, apply.
    pub ignored_sampling: fn(&Sampling) -> Vec<String>,
    /// Whether a connection must not be used for a second request.
    closes_connections: bool,
    /// Whether a 503 from `/health` means that the server will not come back.
    health_tells_of_death: bool,
    pub metrics: Metrics,
    /// The pause after each scrape of `/metrics`.
    pub scrape_gap: Duration,
    /// Asks the server for everything that a pin holds.
    pub describe: for<'a> fn(&'a Server, &'a Workload) -> LocalBoxFuture<'a, Found>,
    /// Makes the server as cold as it can be without a restart, or says why that failed.
    pub make_cold: for<'a> fn(&'a Server) -> LocalBoxFuture<'a, Result<ColdMethod, String>>,
    /// Empties the prompt cache while requests run, or says why that cannot be done.
    pub lose_cache: for<'a> fn(&'a Server, &'a Pin) -> LocalBoxFuture<'a, Result<(), String>>,
}

/// The names that a server's `/metrics` gives its gauges.
pub enum Metrics {
    Named(MetricNames),
    /// The server may use the names of any other.
    Unknown,
    /// The server has no such route.
    Absent,
}

pub struct MetricNames {
    pub waiting: &'static str,
    pub running: &'static str,
    /// The names that different releases give the KV cache's use. Its values run from 0 to 1.
    pub kv_use: &'static [&'static str],
    /// The histograms of each request's seconds in the queue, in prefill and in decode.
    pub stages: Option<[&'static str; 3]>,
}

impl ServerKind {
    pub fn backend(self) -> &'static Backend {
        match self {
            Self::Vllm => &vllm::BACKEND,
            Self::LlamaCpp => &llamacpp::BACKEND,
            Self::Ollama => &ollama::BACKEND,
            Self::Sglang => &sglang::BACKEND,
            Self::OpenAi => &openai::BACKEND,
        }
    }
}

/// Lists the names of every known server's metrics.
pub fn metric_names() -> impl Iterator<Item = &'static MetricNames> {
    let named = |backend: &'static Backend| {
        if let Metrics::Named(names) = &backend.metrics { Some(names) } else { None }
    };
    all().filter_map(named).chain([&compatible::TGI_METRICS])
}

pub fn all() -> impl Iterator<Item = &'static Backend> {
    ServerKind::ALL.into_iter().map(ServerKind::backend)
}

/// Whether the server that sent these headers must not get a second request on one connection.
pub fn closes_connections(reply: &HeaderMap) -> bool {
    let name = reply.get(SERVER).and_then(|name| name.to_str().ok());
    name.is_some() && all().any(|one| one.closes_connections && one.server_header == name)
}

impl Server {
    /// Tells whether the server holds several models, and loads each when it is first asked for.
    pub fn loads_on_demand(&self) -> bool {
        self.kind.loads_on_demand()
            || self.is_router
            || self.product.is_some_and(compatible::Product::loads_on_demand)
    }

    /// Returns a side route for a GET request. On a router, it must name the model.
    pub fn route_for_model(&self, route: &str) -> String {
        if !self.is_router {
            return route.to_owned();
        }
        let model: String = url::form_urlencoded::byte_serialize(self.model.as_bytes()).collect();
        format!("{route}?model={model}")
    }

    /// Builds probe requests, which ask for one token without streaming and keep the load's other
    /// settings.
    pub fn probes(&self, api: Api, sampling: &Sampling) -> Requests {
        let sampling = Sampling { max_tokens: 1, stream: false, ..sampling.clone() };
        Requests::new(api, &self.kind.backend().dialect, &self.model, &sampling)
    }

    pub fn outgoing(&self, requests: &Requests, class: Option<&str>) -> Outgoing {
        let mut headers = HeaderMap::new();
        if let Some(class) = class.and_then(|class| HeaderValue::try_from(class.as_bytes()).ok()) {
            headers.insert(CLASS_HEADER, class);
        }
        if self.kind.backend().closes_connections {
            headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
        self.endpoint.outgoing(requests.route, headers)
    }

    /// Returns the evidence that the server is dead, if there is any. A slow answer is not
    /// evidence.
    pub async fn sign_of_death(&self) -> Option<String> {
        self.sign_of_death_within(SIDE_TIMEOUT).await
    }

    pub async fn sign_of_death_within(&self, limit: Duration) -> Option<String> {
        match self.endpoint.get_within("/health", limit).await {
            Err(failure) if failure.refused => Some("it refuses connections".to_owned()),
            Ok(reply) if self.kind.backend().health_tells_of_death && reply.status == 503 => {
                Some("its /health says that the engine is dead".to_owned())
            }
            _ => None,
        }
    }
}

/// Returns the sampling values that every server takes under the same name, merged with `own`.
fn shared_sampling(sampling: &Sampling, own: Value) -> Value {
    let mut fields = Value::Null;
    let shared = json!({
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "seed": sampling.seed,
        "stop": Some(&sampling.stop).filter(|stop| !stop.is_empty()),
    });
    merge(&mut fields, shared);
    merge(&mut fields, own);
    fields
}

/// Returns the sampling fields of the OpenAI API, merged with the server's `own`.
fn chat_fields(sampling: &Sampling, own: Value) -> Value {
    let usage = sampling.stream.then(|| json!({ "include_usage": true }));
    let standard = json!({ "max_tokens": sampling.max_tokens, "stream_options": usage });
    let mut fields = shared_sampling(sampling, standard);
    merge(&mut fields, own);
    fields
}

const fn standard_dialect(
    sampling_fields: fn(&Sampling) -> Value,
    cache_switch: Option<fn(&mut Value, &str)>,
) -> Dialect {
    let set_max_tokens = |body: &mut Value, tokens: u64| body["max_tokens"] = tokens.into();
    Dialect {
        sampling_fields,
        set_max_tokens,
        cache_switch,
        native_route: |_| None,
        make_native: |_, _| {},
    }
}
