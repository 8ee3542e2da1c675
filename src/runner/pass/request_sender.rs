//! Turns the core's executions into requests, the next one ahead of its time, and sends them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Pass;
use super::action_executor::Upstream;
use super::answers::Past;
use super::exchange::Exchange;
use super::io_threads::IoThreads;
use crate::api::Requests;
use crate::api::stream::ReplyObserver;
use crate::backend::Server;
use crate::config::{Class, Fault};
use crate::http::timed::Outgoing;
use crate::inject::FaultyExchange;
use crate::policy::FaultTimetable;
use crate::prompts::Traffic;
use crate::record::FaultMethod;
use crate::runner::fault_method;
use crate::schedule::Arrival;
use crate::units::Time;

/// A burst is sent in batches of this size, so that each request leaves when its record says it did.
const SEND_BATCH: usize = 16;

pub struct RequestSender<'a> {
    pass: &'a Pass<'a>,
    replicas: &'a [Arc<Server>],
    traffic: &'a Traffic<'a>,
    /// Holds, for each replica and then each class, what all its requests have in common.
    templates: Vec<Vec<(Requests, Outgoing)>>,
    threads: IoThreads<'a>,
    /// Those of the faults that strike the connections, if there are any.
    faults: Option<Arc<FaultTimetable>>,
    waiting: BTreeMap<u64, Unsent>,
    /// The next request, which is built for the first replica.
    prepared: Option<(Arrival, Vec<u8>)>,
}

struct Unsent {
    replica: usize,
    arrival: Arrival,
    past: (usize, Vec<String>),
    observer: ReplyObserver,
}

impl<'a> RequestSender<'a> {
    pub fn new(
        pass: &'a Pass<'a>,
        replicas: &'a [Arc<Server>],
        traffic: &'a Traffic<'a>,
        start: Time,
        threads: IoThreads<'a>,
    ) -> Self {
        let workload = &pass.target.job.workload;
        let template = |server: &Server, class: &Class| {
            let sampling = class.sampling(&workload.sampling);
            let model = class.model.as_ref().unwrap_or(&server.model);
            let requests =
                Requests::new(class.api, &server.kind.backend().dialect, model, &sampling);
            let outgoing = server.outgoing(&requests, class.name.as_deref());
            (requests, outgoing)
        };
        let of_replica = |server: &Arc<Server>| {
            pass.classes.iter().map(|class| template(server, class)).collect()
        };
        let (templates, waiting) = (replicas.iter().map(of_replica).collect(), BTreeMap::new());
        let mut timetable = pass.fault_timetable(start);
        let method = |fault: &Fault| fault_method::method(fault.kind, pass.target.owns_process);
        timetable.faults.retain(|fault| method(fault) == FaultMethod::Connections);
        let faults = (!timetable.faults.is_empty()).then(|| Arc::new(timetable));
        Self { pass, replicas, traffic, templates, threads, faults, waiting, prepared: None }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn send_some(&mut self) {
        for _ in 0..SEND_BATCH {
            let Some((execution, Unsent { replica, arrival, past, observer })) =
                self.waiting.pop_first()
            else {
                break;
            };
            let request =
                match self.prepared.take_if(|(prepared, _)| *prepared == arrival && replica == 0) {
                    Some((_, request)) => request,
                    None => self.request(replica, arrival, (past.0, &past.1)),
                };
            let (server, closes) =
                (self.replicas[replica].clone(), self.templates[replica][arrival.class].1.closes);
            let (clock, monitor) = (self.pass.clock, self.threads.monitor.cloned());
            let connect_timeout =
                self.pass.policy.connect_timeout(&self.pass.classes[arrival.class]);
            let Class { api, streams, .. } = self.pass.classes[arrival.class];
            let faulty = self.faults.clone().map(|timetable| {
                let route = self.templates[replica][arrival.class].0.route.to_owned();
                let (_, max_tokens) = self.traffic.tokens(arrival);
                Box::new(FaultyExchange {
                    timetable,
                    clock,
                    execution,
                    route,
                    api,
                    streams,
                    max_tokens,
                })
            });
            let exchange = Exchange {
                server,
                request,
                closes,
                connect_timeout,
                observer,
                clock,
                monitor,
                faulty,
            };
            self.threads.start(execution, replica, exchange);
        }
    }

    /// Builds a request before it is due. It must open its task, because later turns need answers.
    pub fn prepare(&mut self, arrival: Arrival) {
        if self.prepared.as_ref().is_none_or(|(prepared, _)| *prepared != arrival) {
            self.prepared = Some((arrival, self.request(0, arrival, (arrival.prompt, &[]))));
        }
    }

    fn request(&self, replica: usize, arrival: Arrival, past: Past) -> Vec<u8> {
        let ((requests, outgoing), pass) = (&self.templates[replica][arrival.class], self.pass);
        let (id, (_, max_tokens)) = (pass.request_id(arrival.call), self.traffic.tokens(arrival));
        let prompt = pass.prompt(arrival, past).into_owned();
        let body = requests.call_body(prompt, &id, &pass.freshness_of(arrival), max_tokens);
        outgoing.request(&id, &serde_json::to_vec(&body).unwrap_or_default())
    }
}

impl Upstream for RequestSender<'_> {
    fn send(
        &mut self,
        _: Time,
        execution: u64,
        replica: usize,
        arrival: Arrival,
        past: Past,
        observer: ReplyObserver,
    ) {
        self.waiting.insert(
            execution,
            Unsent { replica, arrival, past: (past.0, past.1.to_vec()), observer },
        );
    }

    fn close(&mut self, now: Time, execution: u64, observer: &ReplyObserver) {
        match self.waiting.remove(&execution) {
            // The request never left, so all of its time counts as the generator's.
            Some(_) => observer.sent(now),
            None => self.threads.end(execution, !observer.has_ended()),
        }
    }
}
