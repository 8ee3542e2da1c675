//! Causes faults between a client and a real server, by refusing requests and by holding or
//! breaking their replies. The server itself notices only the requests that are hung up on.

mod cutter;

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::sleep_until;

use crate::http::{TransportFailure, add_retry_after};
use crate::policy::{BROKEN_BY_FAULT, FAILED_BY_FAULT, FaultTimetable, REFUSED_BY_FAULT, Strike};
use crate::terms::{Allowance, Api, Lease, error_json};
use crate::units::Time;
use cutter::Cutter;

/// The most memory that the held part of one reply may take.
const MOST_HELD_BYTES: usize = 16 << 20;
const PIECE_BYTES: usize = 128;
const TOO_LARGE: &str = "the reply is over 16 MiB, which is too large to hold during a fault";

/// One request, as far as faults must know it.
pub struct FaultyExchange {
    pub timetable: Arc<FaultTimetable>,
    pub clock: Instant,
    pub execution: u64,
    pub route: String,
    pub api: Api,
    pub streams: bool,
    pub max_tokens: u64,
}

pub enum Piece {
    Head(u16, HeaderMap),
    Body(Bytes),
    /// The reply is over, cleanly or with a failure.
    End(Option<TransportFailure>),
}

type Arrival = (Piece, Time, Option<Lease>);

/// Takes the server's reply as fast as it comes, so that each piece keeps its own time.
pub struct Inlet {
    pieces: UnboundedSender<Arrival>,
    room: Allowance,
}

impl Inlet {
    /// Returns false if the reply has outgrown its room, and need not be read any further.
    pub fn push(&self, piece: Piece, at: Time) -> bool {
        let length = if let Piece::Body(bytes) = &piece { bytes.len() } else { 0 };
        let lease = self.room.lease(length + PIECE_BYTES);
        let has_room = lease.is_some();
        let piece = if has_room { piece } else { failure(TOO_LARGE) };
        self.pieces.send((piece, at, lease)).is_ok() && has_room
    }
}

impl FaultyExchange {
    /// Passes the reply to `take` as the faults leave it, until `take` returns true or the reply
    /// ends. `fetch` sends the request and pushes the reply into the inlet. It is dropped at the
    /// end, which hangs up.
    pub async fn run<F: Future<Output = ()>>(
        self,
        fetch: impl FnOnce(Inlet) -> F,
        mut take: impl FnMut(Piece, Time) -> bool,
    ) {
        let now = self.clock.elapsed();
        let cutter = match self.timetable.strike(now, self.execution) {
            Some(Strike::Refusal) => {
                take(failure(REFUSED_BY_FAULT), now);
                return;
            }
            Some(Strike::Status { code, retry_after }) => {
                self.error_reply(code, retry_after).into_iter().any(|one| take(one, now));
                return;
            }
            Some(Strike::Cut) => Some(Cutter::new(self.api, self.streams, self.max_tokens)),
            None => None,
        };
        let (pieces, arrivals) = unbounded_channel();
        let sent = self.timetable.end_of_work(now, Duration::ZERO);
        let fetching = async {
            self.wait_until(sent).await;
            fetch(Inlet { pieces, room: Allowance::new(MOST_HELD_BYTES) }).await;
            pending().await
        };
        let disconnection = async {
            let Some([from, _]) = self.timetable.next_disconnection(now) else {
                return pending().await;
            };
            self.wait_until(from).await;
            from
        };
        // The futures are dropped before the last piece is taken, because they borrow `take`.
        let broken_at = {
            let delivering = pin!(self.deliver(arrivals, sent, cutter, &mut take));
            tokio::select! {
                biased;
                at = disconnection => at,
                () = delivering => return,
                never = fetching => never,
            }
        };
        take(failure(BROKEN_BY_FAULT), broken_at.max(now));
    }

    /// Delivers each piece when a server that went by the timetable would have sent it.
    async fn deliver(
        &self,
        mut arrivals: UnboundedReceiver<Arrival>,
        sent: Time,
        mut cutter: Option<Cutter>,
        take: &mut impl FnMut(Piece, Time) -> bool,
    ) {
        while let Some((piece, arrived, _lease)) = arrivals.recv().await {
            let at = self.timetable.end_of_work(sent, arrived.saturating_sub(sent)).max(arrived);
            self.wait_until(at).await;
            let is_last = matches!(piece, Piece::End(_));
            let (piece, is_cut) = match (piece, &mut cutter) {
                (Piece::Body(bytes), Some(cutter)) => {
                    let kept = cutter.length_before_cut(&bytes);
                    (Piece::Body(bytes.slice(..kept.unwrap_or(bytes.len()))), kept.is_some())
                }
                // The server's own error is no answer, so it is passed on whole.
                (piece @ Piece::Head(300.., _), cutter) => {
                    *cutter = None;
                    (piece, false)
                }
                (piece, _) => (piece, false),
            };
            if take(piece, at) || is_last {
                return;
            } else if is_cut {
                take(failure(BROKEN_BY_FAULT), at);
                return;
            }
        }
    }

    async fn wait_until(&self, at: Time) {
        // tokio would round a time that has passed up to its next tick.
        if at > self.clock.elapsed() {
            sleep_until((self.clock + at).into()).await;
        }
    }

    fn error_reply(&self, code: u16, retry_after: Option<Duration>) -> [Piece; 3] {
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        retry_after.into_iter().for_each(|wait| add_retry_after(&mut headers, wait));
        let body = error_json(&self.route, code, "server_error", FAILED_BY_FAULT);
        [Piece::Head(code, headers), Piece::Body(body.to_string().into()), Piece::End(None)]
    }
}

fn failure(words: &str) -> Piece {
    Piece::End(Some(TransportFailure::saying(words)))
}
