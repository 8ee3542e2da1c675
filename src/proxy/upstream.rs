//! A server behind the gateway. This file relays requests to it, and watches its health.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use axum::http::header::CONNECTION;
use axum::http::{HeaderMap, HeaderValue, Method};
use bytes::Bytes;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{Proxy, lock};
use crate::http::{Endpoint, SIDE_TIMEOUT, TransportFailure};
use crate::policy::{Event, Health, PROBE_GAP, ReplicaState};
use crate::terms::Api;
use crate::{backend, console};

/// Ollama unloads a model after five idle minutes.
const KEEP_WARM_GAP: Duration = Duration::from_secs(60);
/// A warm-up call may have to load the model.
const WARM_UP_PATIENCE: Duration = Duration::from_secs(600);

pub struct Upstream {
    /// The endpoint for clients' requests, which bring their own credentials.
    pub endpoint: Endpoint,
    /// The endpoint for the gateway's own requests, which use its API key.
    pub(super) probes: Endpoint,
    model: Option<String>,
    pub is_spare: bool,
    /// Whether connections to this server must not be reused. It is true until a reply shows which
    /// server this is.
    closes_connections: AtomicBool,
}

/// A client's request, as it is passed on.
#[derive(Clone)]
pub struct RelayedRequest {
    pub method: Method,
    /// The path, with its query.
    pub target: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Upstream {
    pub fn new(
        endpoint: Endpoint,
        probes: Endpoint,
        model: Option<String>,
        is_spare: bool,
    ) -> Self {
        Self { endpoint, probes, model, is_spare, closes_connections: true.into() }
    }

    pub(super) async fn send(
        &self,
        mut request: RelayedRequest,
    ) -> Result<reqwest::Response, TransportFailure> {
        if self.closes_connections.load(Ordering::Relaxed) {
            request.headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
        let relayed = self.endpoint.relay(request.method, &request.target);
        let sent = relayed.headers(request.headers).body(request.body).send().await;
        let response = sent.map_err(|error| self.endpoint.failure(error))?;
        self.closes_connections
            .store(backend::closes_connections(response.headers()), Ordering::Relaxed);
        Ok(response)
    }

    /// Returns why the upstream is down, if it is. A 404 does not count, because Ollama has no
    /// `/health`. Silence is for the core to judge, so a probe that times out is sent again.
    async fn fault(&self) -> Option<String> {
        loop {
            let sent = Instant::now();
            return match self.probes.get("/health").await {
                Ok(reply) => (reply.status >= 500)
                    .then(|| format!("/health answers {}", self.probes.complaint(&reply))),
                Err(_) if sent.elapsed() >= SIDE_TIMEOUT => continue,
                Err(failure) => failure.never_sent.then_some(failure.words),
            };
        }
    }

    async fn only_listed_model(&self) -> Result<String, String> {
        match self.probes.get_json("/v1/models").await?["data"].as_array().map(Vec::as_slice) {
            Some([only]) => Ok(only["id"].as_str().unwrap_or_default().to_owned()),
            _ => Err("it does not list just one model; name one with --model".to_owned()),
        }
    }

    async fn warm_up(&self) -> Result<(), String> {
        let model = match &self.model {
            Some(model) => model.clone(),
            None => self.only_listed_model().await?,
        };
        // An embedding or reranking server refuses chat, so each API is tried until one answers.
        let (mut first_complaint, mut can_generate) = (None, true);
        for api in Api::ALL {
            if api.generates_tokens() && !can_generate {
                continue;
            }
            let (route, body) = api.probe(&model);
            let reply = self.probes.post(route, &body, WARM_UP_PATIENCE).await;
            let reply = reply.map_err(|failure| failure.words)?;
            first_complaint.get_or_insert_with(|| self.probes.complaint(&reply));
            match reply.status {
                200 => return Ok(()),
                400 | 404 | 405 | 422 | 501 => {}
                // llama.cpp says 500 if it serves only embeddings, but so does a chat server that
                // is broken.
                500 => can_generate = false,
                _ => break,
            }
        }
        Err(first_complaint.unwrap_or_default())
    }
}

pub(super) fn watch_all(proxy: &Arc<Proxy>) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    // `serve` leaves it to its clients to find out how the server is.
    for replica in (0..proxy.settings.upstreams.len()).filter(|_| proxy.serving.is_none()) {
        tasks.spawn(watch(proxy.clone(), replica));
    }
    tasks
}

async fn watch(proxy: Arc<Proxy>, replica: usize) {
    let upstream = &proxy.settings.upstreams[replica];
    let (mut warmed_at, mut told) = (proxy.now(), String::new());
    let state_now = || lock(&proxy.driver).core.router().state(replica);
    let tell_user = |told: &mut String, news: String| {
        if news != *told {
            console::progress(format_args!("{} {news}", upstream.endpoint.shown));
            *told = news;
        }
    };
    loop {
        let mut probe = pin!(upstream.fault());
        let mut fault = loop {
            if let Ok(fault) = timeout(PROBE_GAP, probe.as_mut()).await {
                break fault;
            }
            proxy.tell([Event::Probed { replica, health: Health::Silent }]);
            match state_now() {
                ReplicaState::Down => {
                    tell_user(&mut told, "is not ready: /health does not answer".to_owned())
                }
                ReplicaState::Serving { .. } => tell_user(&mut told, "is serving".to_owned()),
                ReplicaState::Unprobed | ReplicaState::Warm => {}
            }
        };
        let state = state_now();
        if fault.is_none() && state == ReplicaState::Down && told == "is serving" {
            tell_user(&mut told, "is not ready: its calls fail".to_owned());
        }
        let is_cooling = state == ReplicaState::Warm && proxy.now() >= warmed_at + KEEP_WARM_GAP;
        // A single upstream is not warmed up, because no other could take its calls in the
        // meantime.
        if fault.is_none() && (!state.is_up() || is_cooling) && proxy.has_choice() {
            fault =
                upstream.warm_up().await.err().map(|why| format!("its warm-up call failed: {why}"));
            warmed_at = proxy.now();
        }
        let health = match fault {
            Some(_) => Health::Down,
            None if state.is_up() => Health::Up,
            None => Health::Warmed,
        };
        proxy.tell([Event::Probed { replica, health }]);
        tell_user(
            &mut told,
            match (fault, state_now()) {
                (Some(why), _) => format!("is not ready: {why}"),
                (None, ReplicaState::Unprobed | ReplicaState::Down) => "is not ready".to_owned(),
                (None, ReplicaState::Warm) => "is warm, and stands by".to_owned(),
                (None, ReplicaState::Serving { .. }) => "is serving".to_owned(),
            },
        );
        sleep(PROBE_GAP).await;
    }
}
