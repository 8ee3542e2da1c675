//! Turns the core's executions into requests, the next one ahead of its time, and sends them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Pass;
use super::action_executor::Upstream;
use super::answers::Past;
use super::exchange::Exchange;
use super::io_threads::IoThreads;
use crate::api::stream::ReplyObserver;
use crate::api::{Freshness, Requests};
use crate::config::{Class, Destination, Fault};
use crate::digest;
use crate::http::timed::Outgoing;
use crate::inject::FaultyExchange;
use crate::policy::FaultTimetable;
use crate::prompts::{Traffic, made_up_images};
use crate::record::FaultMethod;
use crate::runner::destinations::Connected;
use crate::runner::fault_method;
use crate::schedule::Arrival;
use crate::units::Time;

/// A burst is sent in batches of this size, so that each request leaves when its record says it did.
const SEND_BATCH: usize = 16;

pub struct RequestSender<'a> {
    pass: &'a Pass<'a>,
    lanes: Vec<Lane<'a>>,
    traffic: &'a Traffic<'a>,
    threads: IoThreads<'a>,
    waiting: BTreeMap<u64, Unsent>,
    /// The next request, with its lane. It is built for the first replica.
    prepared: Option<(Arrival, usize, Vec<u8>)>,
}

/// All that the requests for one model on one server have in common.
struct Lane<'a> {
    connected: &'a Connected,
    /// There is one for each class.
    templates: Vec<(Requests, Outgoing)>,
    /// Those of the faults that strike its connections, if there are any.
    faults: Option<Arc<FaultTimetable>>,
}

struct Unsent {
    lane: usize,
    arrival: Arrival,
    past: (usize, Vec<String>),
    observer: ReplyObserver,
}

impl<'a> RequestSender<'a> {
    pub fn new(
        pass: &'a Pass<'a>,
        all: &'a [Connected],
        traffic: &'a Traffic<'a>,
        start: Time,
        threads: IoThreads<'a>,
    ) -> Self {
        let mut timetable = pass.fault_timetable(start);
        let method = |fault: &Fault| fault_method::method(fault.kind, pass.target.owns_process);
        timetable.faults.retain(|fault| method(fault) == FaultMethod::Connections);
        let lane = |connected @ Connected { server, destination, .. }: &'a Connected| {
            let template = |class: &Class| {
                let sampling = class.sampling(&pass.target.job.workload.sampling);
                let requests = Requests::new(
                    class.api,
                    &server.kind.backend().dialect,
                    &server.model,
                    &sampling,
                );
                let outgoing = server.outgoing(&requests, class.name.as_deref());
                (requests, outgoing)
            };
            let faults = Some(pass.faults_at(&timetable, destination.place))
                .filter(|own| !own.faults.is_empty());
            Lane {
                connected,
                templates: pass.classes.iter().map(template).collect(),
                faults: faults.map(Arc::new),
            }
        };
        let lanes = all.iter().map(lane).collect();
        Self { pass, lanes, traffic, threads, waiting: BTreeMap::new(), prepared: None }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn send_some(&mut self) {
        for _ in 0..SEND_BATCH {
            let Some((execution, Unsent { lane, arrival, past, observer })) =
                self.waiting.pop_first()
            else {
                break;
            };
            let request = match self.prepared.take_if(|(own, at, _)| (*own, *at) == (arrival, lane))
            {
                Some((.., request)) => request,
                None => self.request(lane, arrival, (past.0, &past.1)),
            };
            let Lane { connected, templates, faults } = &self.lanes[lane];
            let ((requests, outgoing), class) =
                (&templates[arrival.class], &self.pass.classes[arrival.class]);
            let faulty = faults.clone().map(|timetable| {
                Box::new(FaultyExchange {
                    timetable,
                    clock: self.pass.clock,
                    execution,
                    route: requests.route.to_owned(),
                    api: class.api,
                    streams: class.streams,
                    max_tokens: self.traffic.tokens(arrival).1,
                })
            });
            let exchange = Exchange {
                server: connected.server.clone(),
                request,
                closes: outgoing.closes,
                connect_timeout: self.pass.policy.connect_timeout(class),
                observer,
                clock: self.pass.clock,
                monitor: self.threads.monitor.cloned(),
                faulty,
            };
            self.threads.start(execution, connected.destination.place, exchange);
        }
    }

    /// Builds a request before it is due. It must open its task, because later turns need answers.
    pub fn prepare(&mut self, arrival: Arrival) {
        if self.prepared.as_ref().is_none_or(|(prepared, ..)| *prepared != arrival) {
            let lane = self.lane_of(&self.pass.destination(arrival, 0));
            self.prepared =
                Some((arrival, lane, self.request(lane, arrival, (arrival.prompt, &[]))));
        }
    }

    fn lane_of(&self, destination: &Destination) -> usize {
        let found = self.lanes.iter().position(|lane| lane.connected.destination == *destination);
        found.expect("the workload lists the destination of each of its prompts")
    }

    fn request(&self, lane: usize, arrival: Arrival, past: Past) -> Vec<u8> {
        let ((requests, outgoing), pass) = (&self.lanes[lane].templates[arrival.class], self.pass);
        let (id, (_, max_tokens)) = (pass.request_id(arrival.call), self.traffic.tokens(arrival));
        let (mut prompt, freshness) =
            (pass.prompt(arrival, past).into_owned(), pass.freshness_of(arrival));
        if let Some(images) = pass.classes[arrival.class].images {
            // The images are new whenever the prompt's text must miss the cache.
            let identity = match &freshness {
                Freshness::AsIs => past.0.to_string(),
                Freshness::Apart { mark, .. } => format!("{mark} {}", past.0),
                Freshness::Fresh { .. } => id.clone(),
            };
            prompt.add_images(&made_up_images(images, digest::as_number(&identity)));
        }
        let body = requests.call_body(prompt, &id, &freshness, max_tokens);
        outgoing.request(&id, &serde_json::to_vec(&body).unwrap_or_default())
    }
}

impl Upstream for RequestSender<'_> {
    fn send(
        &mut self,
        _: Time,
        execution: u64,
        destination: &Destination,
        arrival: Arrival,
        past: Past,
        observer: ReplyObserver,
    ) {
        let (lane, past) = (self.lane_of(destination), (past.0, past.1.to_vec()));
        self.waiting.insert(execution, Unsent { lane, arrival, past, observer });
    }

    fn close(&mut self, now: Time, execution: u64, observer: &ReplyObserver) {
        match self.waiting.remove(&execution) {
            // The request never left, so all of its time counts as the generator's.
            Some(_) => observer.sent(now),
            None => self.threads.end(execution, !observer.has_ended()),
        }
    }
}
