//! Runs the simulated server on the wall clock, for real clients.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::http::Method;
use chrono::Utc;
use tokio::sync::Notify;
use tokio::sync::mpsc::UnboundedSender;

use super::piece_reply::{PieceReply, headers, whole};
use crate::http::{TransportFailure, add_retry_after};
use crate::inject::Piece;
use crate::os::Alarm;
use crate::policy::{BROKEN_BY_FAULT, FaultTimetable};
use crate::proxy::lock;
use crate::proxy::request_summary::RequestSummary;
use crate::proxy::upstream::RelayedRequest;
use crate::sim::{
    self, AnswerWriter, Inference, Metrics, ServerProfile, SideReply, SimReply, SimServer,
};
use crate::terms::error_json;
use crate::units::Time;

const JSON: &str = "application/json";

pub struct SimulatedUpstream {
    profile: ServerProfile,
    clock: Instant,
    state: Mutex<State>,
    /// Tells the timer that something may now be due sooner.
    rearm: Notify,
}

struct State {
    server: SimServer,
    timetable: Option<FaultTimetable>,
    listeners: HashMap<u64, Listener>,
    metrics: Metrics,
}

struct Listener {
    ticket: u64,
    arrived: Time,
    writer: AnswerWriter,
    pieces: UnboundedSender<Piece>,
    has_begun: bool,
}

struct HangUpGuard {
    upstream: Arc<SimulatedUpstream>,
    execution: u64,
}

impl SimulatedUpstream {
    pub fn new(profile: ServerProfile, clock: Instant) -> Self {
        let state = State {
            server: SimServer::new(&profile, Vec::new(), None, true),
            timetable: None,
            listeners: HashMap::new(),
            metrics: Metrics::new(profile.kind),
        };
        Self { profile, clock, state: state.into(), rearm: Notify::new() }
    }

    pub async fn run(&self) {
        let mut alarm = Alarm::new();
        loop {
            let due = self.at_present(|state, _| state.server.next_wake());
            tokio::select! {
                () = self.rearm.notified() => {}
                () = alarm.at(self.clock + due.unwrap_or_default()), if due.is_some() => {}
            }
            // A server that cannot keep up with its own speed must still let requests in.
            tokio::task::yield_now().await;
        }
    }

    pub fn follow(&self, timetable: &FaultTimetable) {
        self.at_present(|state, _| {
            state.server.follow(timetable.clone());
            state.timetable = Some(timetable.clone());
        });
        self.rearm.notify_one();
    }

    pub fn send(
        self: &Arc<Self>,
        execution: u64,
        summary: &RequestSummary,
        body: &[u8],
    ) -> PieceReply {
        let place = (summary.api, summary.route.as_str());
        let Inference { request, writer } =
            match Inference::read(&self.profile, execution, place, summary.streams, body) {
                Ok(inference) => inference,
                Err((status, words)) => return refusal(&summary.route, status, words),
            };
        let (pieces, reply) = PieceReply::channel();
        self.at_present(|state, arrived| {
            let ticket = state.server.send_to(arrived, request, Some(writer.model().to_owned()));
            state
                .listeners
                .insert(execution, Listener { ticket, arrived, writer, pieces, has_begun: false });
            state.deliver(arrived);
        });
        self.rearm.notify_one();
        reply.guarded_by(HangUpGuard { upstream: self.clone(), execution })
    }

    pub fn side_route(&self, request: &RelayedRequest) -> PieceReply {
        let path = request.target.split('?').next().unwrap_or_default();
        let (content_type, body) =
            match sim::side_route(&self.profile, request.method == Method::POST, path) {
                None => return refusal(path, 404, "the simulated server has no such route"),
                Some(SideReply::Json(json)) => (JSON, json.to_string()),
                Some(SideReply::Text(text)) => ("text/plain", text.to_owned()),
                Some(SideReply::Metrics) => (
                    "text/plain; version=0.0.4",
                    self.at_present(|state, _| state.metrics.scrape(&state.server)),
                ),
                Some(SideReply::EmptiedCache(json)) => {
                    self.at_present(|state, _| state.server.empty_cache());
                    (JSON, json.to_string())
                }
            };
        PieceReply::of(whole(200, headers(content_type), body))
    }

    /// Brings the server up to the present, and then runs `act`. Each batch ends at its own time
    /// however late it is handled, so timers that wake late do not slow the server down.
    fn at_present<T>(&self, act: impl FnOnce(&mut State, Time) -> T) -> T {
        let state = &mut *lock(&self.state);
        let now = self.clock.elapsed();
        while let Some(due) = state.server.next_wake().filter(|&due| due <= now) {
            state.server.wake(due, due);
            state.deliver(due);
        }
        act(state, now)
    }
}

fn refusal(route: &str, status: u16, words: &str) -> PieceReply {
    let body = error_json(route, status, "invalid_request_error", words);
    PieceReply::of(whole(status, headers(JSON), body.to_string()))
}

impl State {
    fn deliver(&mut self, now: Time) {
        let is_disconnected = self.timetable.as_ref().is_some_and(|all| all.is_disconnected(now));
        while let Some((execution, reply)) = self.server.replies.pop_front() {
            let Some(listener) = self.listeners.get_mut(&execution) else { continue };
            let (writer, has_begun) = (&mut listener.writer, listener.has_begun);
            let pieces = match reply {
                SimReply::Headers => {
                    listener.has_begun = true;
                    vec![Piece::Head(200, headers(writer.content_type()))]
                }
                SimReply::Token => vec![Piece::Body(writer.token(Utc::now()).into())],
                SimReply::Done(usage) => {
                    let waited =
                        (now - listener.arrived).saturating_sub(usage.prefill + usage.decode);
                    self.metrics.count_answer(usage, waited);
                    vec![
                        Piece::Body(writer.ending(Utc::now(), usage, waited).into()),
                        Piece::End(None),
                    ]
                }
                SimReply::Failed { status, words, .. } if has_begun => {
                    vec![Piece::Body(writer.failure(status, words, true).into()), Piece::End(None)]
                }
                SimReply::Failed { status, words, retry_after, .. } => {
                    let mut headers = headers(JSON);
                    retry_after.into_iter().for_each(|wait| add_retry_after(&mut headers, wait));
                    whole(status, headers, writer.failure(status, words, false)).into()
                }
                // The client's own connection is about to be broken, where this would end in a 502.
                SimReply::Refused | SimReply::Broken { .. } if is_disconnected => Vec::new(),
                SimReply::Refused | SimReply::Broken { .. } => {
                    vec![Piece::End(Some(TransportFailure::saying(BROKEN_BY_FAULT)))]
                }
            };
            pieces.into_iter().for_each(|piece| drop(listener.pieces.send(piece)));
        }
    }
}

impl Drop for HangUpGuard {
    fn drop(&mut self) {
        self.upstream.at_present(|state, now| {
            // The server ignores the ticket of a request that has ended.
            state
                .listeners
                .remove(&self.execution)
                .map(|listener| state.server.hang_up(now, listener.ticket))
        });
        // The next request may no longer have to wait for its model.
        self.upstream.rearm.notify_one();
    }
}
