//! The gateway's routes. A request is answered directly, put through the policy, or relayed.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::{ACCEPT_ENCODING, CONNECTION, CONTENT_TYPE};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use bytes::Bytes;
use futures_util::stream;
use serde_json::json;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::gateway_driver::Reply;
use super::recording::Arrived;
use super::request_body::{self, LARGE_BODY, Refusal, no_room};
use super::request_summary::RequestSummary;
use super::upstream::RelayedRequest;
use super::upstream_execution::AdmittedRequest;
use super::{Lease, Proxy, http, lock, sender};
use crate::http::CLASS_HEADER;
use crate::secrets::Secrets;
use crate::terms::Hint;

const DEFAULT_CLASS: &str = "normal";
/// How long a relayed route, such as a model's download, may stay silent.
const RELAY_PATIENCE: Duration = Duration::from_secs(3600);

/// What is read from a request that is work for the model, before the driver is locked.
struct Work {
    summary: RequestSummary,
    secrets: Secrets,
    arrived: Option<Arrived>,
}

/// Tells the core when the client has gone, whether or not its reply had begun.
struct HangUpGuard {
    proxy: Arc<Proxy>,
    request: u64,
}

pub fn router(proxy: Arc<Proxy>) -> Router {
    let own = match proxy.serving {
        // `serve` passes for the server, so these routes are the server's too.
        Some(_) => Router::new(),
        None => Router::new().route("/health", get(health)).route("/metrics", get(metrics)),
    };
    own.fallback(any_other).with_state(proxy)
}

async fn health(State(proxy): State<Arc<Proxy>>) -> Response {
    let serving = lock(&proxy.driver).core.router().serving().count();
    let (code, status) = match serving {
        _ if proxy.is_draining.load(Ordering::Relaxed) => {
            (StatusCode::SERVICE_UNAVAILABLE, "draining")
        }
        0 => (StatusCode::SERVICE_UNAVAILABLE, "no upstream is ready"),
        _ => (StatusCode::OK, "ok"),
    };
    let body = json!({ "status": status, "serving": serving }).to_string();
    (code, [(CONTENT_TYPE, "application/json")], body).into_response()
}

async fn metrics(State(proxy): State<Arc<Proxy>>) -> Response {
    ([(CONTENT_TYPE, "text/plain; version=0.0.4")], proxy.metrics.scrape(&proxy)).into_response()
}

async fn any_other(
    State(proxy): State<Arc<Proxy>>,
    Extension(peer): Extension<IpAddr>,
    request: Request,
) -> Response {
    let (head, body) = request.into_parts();
    let answer = async {
        check_path(&head)?;
        let (body, lease) = request_body::read(&proxy, &head, body).await?;
        let headers = http::for_upstream(&head.headers, peer);
        let target = head.uri.path_and_query().map(ToString::to_string).unwrap_or_default();
        let request = RelayedRequest { method: head.method.clone(), target, headers, body };
        match examine(&proxy, &head, peer, &request.body).await? {
            Some(work) => govern(&proxy, &head, work, request, lease).await,
            None => relay(&proxy, request).await,
        }
    };
    answer.await.unwrap_or_else(|(status, words)| {
        proxy.metrics.turned_away(status);
        let mut response = http::error(head.uri.path(), status, &words);
        // The connection is closed, because the rest of the request's body may still be on its way.
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        let retry_after = (status == StatusCode::SERVICE_UNAVAILABLE).then(http::varied_wait);
        http::add_hint(response.headers_mut(), Hint { retry_after, should_retry: None });
        response
    })
}

fn check_path(head: &Parts) -> Result<(), Refusal> {
    let path = percent_encoding::percent_decode_str(head.uri.path()).decode_utf8_lossy();
    if !path.starts_with('/') || path.split(['/', '\\']).any(|step| matches!(step, "." | "..")) {
        let words = "the path must start with /, and have no . or .. in it";
        return Err((StatusCode::BAD_REQUEST, words.to_owned()));
    }
    Ok(())
}

fn class_of(proxy: &Proxy, head: &Parts) -> Result<usize, Refusal> {
    let names = || proxy.settings.workload.classes.iter().filter_map(|class| class.name.as_deref());
    let place = |wanted: &[u8]| names().position(|name| name.as_bytes() == wanted);
    let default = place(DEFAULT_CLASS.as_bytes()).unwrap_or_default();
    match head.headers.get(CLASS_HEADER).map(|name| place(name.as_bytes())) {
        // Without a `[gateway]` the class changes nothing, and a gateway that only observes must
        // not refuse a request for it.
        Some(None) if proxy.settings.policy.gateway.is_some() => {
            let known = names().collect::<Vec<_>>().join(", ");
            Err((StatusCode::BAD_REQUEST, format!("{CLASS_HEADER} must be one of {known}")))
        }
        found => Ok(found.flatten().unwrap_or(default)),
    }
}

/// Returns `None` unless the request is work for the model.
async fn examine(
    proxy: &Arc<Proxy>,
    head: &Parts,
    peer: IpAddr,
    body: &Bytes,
) -> Result<Option<Work>, Refusal> {
    if body.len() <= LARGE_BODY {
        return read_work(proxy, head, peer, body);
    }
    // Parsing a large body here would hold up the streams that share this thread.
    let turn = proxy.large_body_turn.clone().lock_owned().await;
    let (own_proxy, head, body) = (proxy.clone(), head.clone(), body.clone());
    let reading = spawn_blocking(move || {
        let _turn = turn;
        read_work(&own_proxy, &head, peer, &body)
    });
    reading.await.map_err(|_| no_room(proxy))?
}

fn read_work(
    proxy: &Proxy,
    head: &Parts,
    peer: IpAddr,
    body: &[u8],
) -> Result<Option<Work>, Refusal> {
    let Some(summary) = RequestSummary::read(head, body) else { return Ok(None) };
    let (secrets, recording) = (sender::secrets(head), proxy.recording.as_ref());
    let arrived =
        recording.map(|recording| recording.describe(head, peer, body, &secrets, &proxy.bodies));
    let arrived = arrived.transpose().map_err(|_| no_room(proxy))?;
    Ok(Some(Work { summary, secrets, arrived }))
}

async fn govern(
    proxy: &Arc<Proxy>,
    head: &Parts,
    Work { summary, secrets, arrived }: Work,
    mut request: RelayedRequest,
    lease: Lease,
) -> Result<Response, Refusal> {
    // The first token could not be detected in a compressed answer.
    request.headers.remove(ACCEPT_ENCODING);
    let class = class_of(proxy, head)?;
    let (answer, reply) = oneshot::channel();
    let request = Some((request, lease)).into();
    let work = AdmittedRequest { call: 0, class, summary, secrets, request };
    let request =
        proxy.with_driver(|driver, proxy, now| driver.request(proxy, now, work, arrived, answer));
    let guard = HangUpGuard { proxy: proxy.clone(), request };
    Ok(match reply.await.map_err(|_| no_room(proxy))? {
        Reply::Played(response) => response.map(|playback| playback.into_body(guard)),
        Reply::Failed { status, words, hint } => {
            let mut response = http::error(head.uri.path(), status, &words);
            http::add_hint(response.headers_mut(), hint);
            response
        }
    })
}

/// Relays a request to the first serving upstream. It takes no slot, and is not recorded.
async fn relay(proxy: &Arc<Proxy>, request: RelayedRequest) -> Result<Response, Refusal> {
    let replica = lock(&proxy.driver).core.router().serving().next().unwrap_or(0);
    let late = || (StatusCode::GATEWAY_TIMEOUT, "the upstream did not answer in time".to_owned());
    let sent = timeout(RELAY_PATIENCE, proxy.send(replica, request, None)).await;
    let reply =
        sent.map_err(|_| late())?.map_err(|failure| (StatusCode::BAD_GATEWAY, failure.words))?;
    let (status, headers) = (reply.status(), http::end_to_end(reply.headers()));
    let body = stream::try_unfold(reply, async |mut reply| {
        let chunk = timeout(RELAY_PATIENCE, reply.chunk()).await??;
        Ok::<_, axum::BoxError>(chunk.map(|chunk| (chunk, reply)))
    });
    let mut response = Response::new(Body::from_stream(body));
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    Ok(response)
}

impl Drop for HangUpGuard {
    fn drop(&mut self) {
        self.proxy.with_driver(|driver, proxy, now| driver.hang_up(proxy, now, self.request));
    }
}
