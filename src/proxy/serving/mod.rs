//! `serve`: the gateway with no policy, in front of a simulated server or a real one with faults.

mod piece_reply;
mod simulated;

use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::sleep_until;

use super::Proxy;
use super::request_summary::RequestSummary;
use super::upstream::RelayedRequest;
use crate::config::{Fault, FaultKind};
use crate::http::TransportFailure;
use crate::inject::{FaultyExchange, Inlet, Piece};
use crate::policy::FaultTimetable;
use crate::record::{FaultMethod, FaultRecord};
use crate::sim::ServerProfile;
use crate::terms::Dice;
use crate::units::Time;
use piece_reply::{AbortOnDrop, PieceReply};
use simulated::SimulatedUpstream;

/// A cut answer with no limit of its own is taken to have this one.
const USUAL_MAX_TOKENS: u64 = 32;

pub struct ServingSettings {
    /// With `None`, requests go to the real upstream.
    pub profile: Option<ServerProfile>,
    pub faults: Vec<Fault>,
}

pub struct Serving {
    clock: Instant,
    faults: Vec<Fault>,
    load_time: Duration,
    /// It is set by the first request for inference.
    timetable: watch::Sender<Option<Arc<FaultTimetable>>>,
    simulated: Option<Arc<SimulatedUpstream>>,
}

impl Serving {
    pub fn new(ServingSettings { profile, faults }: &ServingSettings, clock: Instant) -> Self {
        let own = profile.iter().flat_map(|profile| &profile.faults);
        Self {
            clock,
            faults: faults.iter().chain(own).copied().collect(),
            load_time: profile.as_ref().map(|profile| profile.load_time).unwrap_or_default(),
            timetable: watch::Sender::new(None),
            simulated: profile.clone().map(|profile| SimulatedUpstream::new(profile, clock).into()),
        }
    }

    /// Runs the simulated server, if there is one. It never returns.
    pub async fn run(proxy: Arc<Proxy>) {
        if let Some(simulated) =
            proxy.serving.as_ref().and_then(|serving| serving.simulated.as_ref())
        {
            simulated.run().await;
        }
    }

    /// Answers a request. `work` is the number and the summary of one that asks for inference.
    pub async fn send(
        &self,
        proxy: &Arc<Proxy>,
        request: RelayedRequest,
        work: Option<(u64, &RequestSummary)>,
    ) -> Result<reqwest::Response, TransportFailure> {
        let Some((execution, summary)) = work else {
            // A stalled server answers no route at all.
            let stall_end =
                self.timetable().map(|all| all.end_of_work(proxy.now(), Duration::ZERO));
            if let Some(end) = stall_end.filter(|&end| end > proxy.now()) {
                sleep_until((self.clock + end).into()).await;
            }
            return match &self.simulated {
                Some(simulated) => simulated.side_route(&request).into_response().await,
                None => proxy.settings.upstreams[0].send(request).await,
            };
        };
        let timetable = self.start_timetable();
        match &self.simulated {
            Some(simulated) => {
                simulated.send(execution, summary, &request.body).into_response().await
            }
            None => {
                self.pass_on(proxy, &timetable, execution, summary, request).into_response().await
            }
        }
    }

    /// Completes when connections are next to be broken, with the time until which they are refused.
    pub async fn disconnection(&self) -> Instant {
        let (now, mut timetable) = (self.clock.elapsed(), self.timetable.subscribe());
        let started = timetable.wait_for(Option::is_some).await.ok().and_then(|set| set.clone());
        let Some([from, until]) = started.and_then(|all| all.next_disconnection(now)) else {
            return pending().await;
        };
        sleep_until((self.clock + from).into()).await;
        self.clock + until
    }

    pub fn is_disconnected(&self, now: Time) -> bool {
        self.timetable().is_some_and(|all| all.is_disconnected(now))
    }

    /// Returns the faults that have begun by `now`.
    pub fn fault_records(&self, now: Time) -> Vec<FaultRecord> {
        let method = if self.simulated.is_some() {
            FaultMethod::Simulated
        } else {
            FaultMethod::Connections
        };
        let spans = self.timetable().map(|all| all.begun_by(now)).unwrap_or_default();
        spans
            .into_iter()
            .map(|(number, kind, span)| FaultRecord::new(number, kind, method, span))
            .collect()
    }

    fn timetable(&self) -> Option<Arc<FaultTimetable>> {
        self.timetable.borrow().clone()
    }

    fn start_timetable(&self) -> Arc<FaultTimetable> {
        if let Some(started) = self.timetable() {
            return started;
        }
        // The dice are fixed, so that the same requests in the same order meet the same faults.
        let (faults, dice) = (self.faults.clone(), Dice { seed: 0, stream: 0 });
        let own = FaultTimetable { faults, start: self.clock.elapsed(), dice };
        let mut started = Arc::new(own.with_load_time(self.load_time));
        self.timetable.send_modify(|timetable| match timetable {
            // Another thread's request came first.
            Some(earlier) => started = earlier.clone(),
            None => {
                self.simulated.iter().for_each(|simulated| simulated.follow(&started));
                *timetable = Some(started.clone());
            }
        });
        started
    }

    fn pass_on(
        &self,
        proxy: &Arc<Proxy>,
        timetable: &FaultTimetable,
        execution: u64,
        summary: &RequestSummary,
        request: RelayedRequest,
    ) -> PieceReply {
        let mut timetable = timetable.clone();
        // The listener breaks the client's own connection, where this would only end in a 502.
        timetable.faults.retain(|fault| fault.kind != FaultKind::Down);
        let exchange = FaultyExchange {
            timetable: timetable.into(),
            clock: self.clock,
            execution,
            route: summary.route.clone(),
            api: summary.api,
            streams: summary.streams,
            max_tokens: summary.max_tokens.unwrap_or(USUAL_MAX_TOKENS),
        };
        let (proxy, (pieces, reply)) = (proxy.clone(), PieceReply::channel());
        let fetch = move |inlet: Inlet| async move {
            let upstream = &proxy.settings.upstreams[0];
            let read = async {
                let mut response = upstream.send(request).await?;
                let mut piece =
                    Some(Piece::Head(response.status().as_u16(), response.headers().clone()));
                while piece.is_some_and(|piece| inlet.push(piece, proxy.now())) {
                    let chunk =
                        response.chunk().await.map_err(|error| upstream.endpoint.failure(error))?;
                    piece = chunk.map(Piece::Body);
                }
                Ok(())
            };
            let failure = read.await.err();
            inlet.push(Piece::End(failure), proxy.now());
        };
        let task = tokio::spawn(exchange.run(fetch, move |piece, _| pieces.send(piece).is_err()));
        reply.guarded_by(AbortOnDrop(task.abort_handle()))
    }
}
