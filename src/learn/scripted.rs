//! A server on a free loopback port that treats one run of a client by a script, and notes when each
//! attempt came and went. Its good answers are those of the simulated server.

use std::io;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::body::{Body, to_bytes};
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER};
use axum::http::{Method, Request, Response, StatusCode};
use chrono::Utc;
use futures_util::stream;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::Attempt;
use crate::api::RequestSize;
use crate::config::RetryRule;
use crate::proxy::{streams_unasked, work_at};
use crate::sim::{self, AnswerWriter, Inference, ServerProfile, SideReply, Usage};
use crate::terms::error_json;

const LARGEST_BODY: usize = 32 << 20;
const MOST_CONNECTIONS: usize = 256;
/// A slow answer sends something this often, which no idle timeout notices.
const TRICKLE_GAP: Duration = Duration::from_millis(100);
pub const PRELUDE: Duration = Duration::from_secs(1);
/// A reply is broken this long after its last bytes, so that a proxy has passed them on.
const BREAK_DELAY: Duration = Duration::from_millis(100);
/// The model SDKs count their own retries in this header.
const RETRY_COUNT: &str = "x-stainless-retry-count";

/// What the server does with one attempt.
#[derive(Clone, Copy, PartialEq)]
pub enum Treatment {
    Answer,
    Fail(Failure),
    /// The connection is closed with no reply.
    Close,
    Silence,
    SilenceAfterHeaders,
    /// The answer goes on slowly for `PRELUDE`, and then falls silent.
    SilenceAfterTokens,
    /// The answer goes on slowly, and never ends.
    Trickle,
    BreakAfterHeaders,
    /// A stream has an error event in place of its first token.
    ErrorAfterHeaders,
    BreakAfterToken,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Failure {
    pub status: u16,
    pub retry_after_s: Option<u64>,
    /// The reply has `x-should-retry: false`.
    pub forbids_retry: bool,
    pub delay: Duration,
}

#[derive(Clone, Copy)]
pub struct Script {
    pub first: Treatment,
    pub later: Treatment,
}

/// Dropping it closes the port and every connection.
pub struct ScriptedServer {
    pub port: u16,
    shared: Arc<Shared>,
    _task: JoinSet<()>,
}

struct Shared {
    script: Script,
    profile: ServerProfile,
    clock: Instant,
    attempts: Mutex<Vec<Attempt>>,
    /// The first route that was asked for inference which the server cannot give, and why.
    refused: Mutex<Option<String>>,
}

/// Notes the attempt's end when it is dropped: with the reply's last byte, or with the connection.
struct OpenAttempt {
    shared: Arc<Shared>,
    number: usize,
}

impl Failure {
    pub fn of(status: u16) -> Self {
        Self { status, ..Self::default() }
    }
}

impl Script {
    pub fn always(treatment: Treatment) -> Self {
        Self { first: treatment, later: treatment }
    }

    pub fn once(first: Treatment) -> Self {
        Self { first, later: Treatment::Answer }
    }
}

impl ScriptedServer {
    pub async fn start(script: Script, profile: ServerProfile, clock: Instant) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let (attempts, refused) = Default::default();
        let shared = Arc::new(Shared { script, profile, clock, attempts, refused });
        let (port, mut _task) = (listener.local_addr()?.port(), JoinSet::new());
        _task.spawn(accept(listener, shared.clone()));
        Ok(Self { port, shared, _task })
    }

    pub fn attempts(&self) -> MutexGuard<'_, Vec<Attempt>> {
        lock(&self.shared.attempts)
    }

    pub fn refusal(&self) -> Option<String> {
        lock(&self.shared.refused).clone()
    }
}

async fn accept(listener: TcpListener, shared: Arc<Shared>) {
    let mut connections = JoinSet::new();
    while let Ok((socket, _)) = listener.accept().await {
        let _ = socket.set_nodelay(true);
        let shared = shared.clone();
        let service =
            service_fn(move |request: Request<_>| reply(shared.clone(), request.map(Body::new)));
        // A client may quietly send again on a connection that it reused, so none is kept.
        let mut builder = http1::Builder::new();
        builder.keep_alive(false).timer(TokioTimer::new());
        let connection = builder.serve_connection(TokioIo::new(socket), service);
        connections.spawn(async { drop(connection.await) });
        while connections.try_join_next().is_some() {}
        if connections.len() >= MOST_CONNECTIONS {
            connections.join_next().await;
        }
    }
}

/// An error closes the connection.
async fn reply(shared: Arc<Shared>, request: Request<Body>) -> io::Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let body = to_bytes(body, LARGEST_BODY).await.map_err(io::Error::other)?;
    let path = head.uri.path();
    let Some((api, route)) = work_at(&head.method, path) else {
        return Ok(match sim::side_route(&shared.profile, head.method == Method::POST, path) {
            Some(SideReply::Json(json)) => whole(200, json.to_string()),
            Some(SideReply::Text(text)) => whole(200, text.to_owned()),
            _ => whole(
                404,
                error_json(path, 404, "invalid_request_error", "there is no such route")
                    .to_string(),
            ),
        });
    };
    let streams = RequestSize::read(api, &body).stream.unwrap_or(streams_unasked(api, &route));
    let writer = match Inference::read(&shared.profile, 0, (api, &route), streams, &body) {
        Ok(inference) => inference.writer,
        Err((status, words)) => {
            lock(&shared.refused).get_or_insert(format!("{route}: {words}"));
            return Ok(whole(
                status,
                error_json(&route, status, "invalid_request_error", words).to_string(),
            ));
        }
    };
    let sdk_retries =
        head.headers.get(RETRY_COUNT).and_then(|count| count.to_str().ok()?.parse().ok());
    let number = {
        let mut attempts = lock(&shared.attempts);
        if attempts.len() > RetryRule::MOST_ATTEMPTS as usize {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        attempts.push(Attempt {
            arrived: shared.clock.elapsed(),
            ended: None,
            sdk_retries,
            streams,
        });
        attempts.len() - 1
    };
    let treatment = if number == 0 { shared.script.first } else { shared.script.later };
    treat(treatment, writer, OpenAttempt { shared, number }).await
}

async fn treat(
    treatment: Treatment,
    mut writer: AnswerWriter,
    open: OpenAttempt,
) -> io::Result<Response<Body>> {
    let (content_type, began) = (writer.content_type(), Instant::now());
    let body = match treatment {
        Treatment::Close => return Err(io::ErrorKind::ConnectionAborted.into()),
        Treatment::Silence => return std::future::pending().await,
        Treatment::Fail(Failure { status, retry_after_s, forbids_retry, delay }) => {
            sleep(delay).await;
            let mut response = whole(status, writer.failure(status, "a scripted failure", false));
            response
                .headers_mut()
                .extend(retry_after_s.map(|seconds| (RETRY_AFTER, seconds.into())));
            if forbids_retry {
                response
                    .headers_mut()
                    .insert("x-should-retry", "false".try_into().map_err(io::Error::other)?);
            }
            return Ok(response);
        }
        Treatment::ErrorAfterHeaders => Body::from(writer.failure(500, "a scripted failure", true)),
        Treatment::Answer => {
            let (streamed, [prefill, decode]) = (writer.streams(), [Duration::ZERO; 2]);
            let usage = Usage {
                streamed,
                prompt_tokens: 1,
                cached_tokens: 0,
                output_tokens: 1,
                prefill,
                decode,
            };
            let token = if streamed { writer.token(Utc::now()) } else { String::new() };
            Body::from(token + &writer.ending(Utc::now(), usage, Duration::ZERO))
        }
        _ => Body::from_stream(stream::try_unfold(
            (writer, open, true),
            move |(mut writer, open, is_first)| async move {
                match (treatment, is_first) {
                    (Treatment::SilenceAfterHeaders, _) => std::future::pending().await,
                    (Treatment::SilenceAfterTokens, _) if began.elapsed() >= PRELUDE => {
                        std::future::pending().await
                    }
                    (Treatment::BreakAfterHeaders, _) | (Treatment::BreakAfterToken, false) => {
                        sleep(BREAK_DELAY).await;
                        return Err(io::Error::from(io::ErrorKind::ConnectionAborted));
                    }
                    (_, false) => sleep(TRICKLE_GAP).await,
                    (_, true) => {}
                }
                // JSON may begin with any amount of white space.
                let piece =
                    if writer.streams() { writer.token(Utc::now()) } else { " ".to_owned() };
                Ok(Some((piece, (writer, open, false))))
            },
        )),
    };
    Response::builder().header(CONTENT_TYPE, content_type).body(body).map_err(io::Error::other)
}

fn whole(status: u16, json: String) -> Response<Body> {
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    axum::response::IntoResponse::into_response((
        status,
        [(CONTENT_TYPE, "application/json")],
        json,
    ))
}

impl Drop for OpenAttempt {
    fn drop(&mut self) {
        lock(&self.shared.attempts)[self.number].ended = Some(self.shared.clock.elapsed());
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
