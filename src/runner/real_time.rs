//! Runs the core against a real server, on tokio.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::mpsc::{Receiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinHandle;

use super::Interrupt;
use super::answers::Past;
use super::ledger::{Ledger, Upstream};
use super::pass::{Happening, Pass};
use crate::error::Result;
use crate::policy::{Engine, Event, Gauges, Traffic};
use crate::schedule::Arrival;
use crate::server::{CLASS_HEADER, Exchange, Freshness, Requests, Server, Tap};
use crate::units::Time;

struct Connections<'a> {
    pass: &'a Pass<'a>,
    server: &'a Arc<Server>,
    traffic: &'a Traffic<'a>,
    /// For each class.
    requests: Vec<Requests>,
    tell: UnboundedSender<Result<Event>>,
    tasks: HashMap<u64, JoinHandle<()>>,
}

pub async fn run(
    pass: &Pass<'_>,
    server: &Arc<Server>,
    start: Time,
    (interrupt, mut gauges): (&Interrupt, Option<Receiver<Gauges>>),
    mut sink: impl FnMut(Happening) -> Result<()>,
) -> Result<()> {
    let traffic = pass.traffic();
    let mut engine =
        Engine::new((pass.schedule, pass.repeat), (pass.policy, &traffic), start, pass.drain);
    let mut ledger = Ledger::new(pass, server.endpoint.secrets.clone());
    // Bounded by the open executions: each tells of a few events, and of its bytes only by the grain.
    let (tell, mut told) = unbounded_channel();
    let workload = &pass.target.job.workload;
    let requests = pass.classes.iter().map(|class| {
        Requests::new(server, &class.sampling(&workload.sampling), Freshness::AsIs)
            .to(workload.prompts.endpoint)
    });
    let (requests, tasks) = (requests.collect(), HashMap::new());
    let mut connections = Connections { pass, server, traffic: &traffic, requests, tell, tasks };
    let mut interrupted = std::pin::pin!(interrupt.raised());
    let mut verdict = Ok(());
    // Once the pass must stop: how many events had come by then, and still count.
    let mut events_left = None;

    while let Some(wake) = engine.next_wake() {
        if verdict.is_err() {
            events_left.get_or_insert(told.len());
        }
        let next = match &mut events_left {
            Some(0) => Ok(Event::Stop),
            Some(left) => {
                *left -= 1;
                told.try_recv().unwrap_or(Ok(Event::Stop))
            }
            // Answers go before timers, so that one which came in time is never timed out.
            None => tokio::select! {
                biased;
                error = &mut interrupted => Err(error),
                Some(event) = told.recv() => event,
                Some(read) = async { gauges.as_mut()?.recv().await } => Ok(Event::Read(read)),
                () = sleep_until(pass.clock + wake) => Ok(Event::Wake),
            },
        };
        verdict = verdict.and(next.and_then(|event| {
            ledger.step(&mut engine, pass.clock.elapsed(), event, &mut connections, &mut sink)
        }));
    }
    verdict
}

/// tokio rounds a deadline up to its next tick, even one that has passed.
async fn sleep_until(deadline: Instant) {
    if deadline > Instant::now() {
        tokio::time::sleep_until(deadline.into()).await;
    }
}

impl Upstream for Connections<'_> {
    fn send(&mut self, _: Time, execution: u64, (arrival, past): (Arrival, Past), tap: Tap) {
        let (id, tell) = (self.pass.request_id(arrival.call), self.tell.clone());
        let (_, max_tokens) = self.traffic.tokens(arrival);
        let requests =
            self.requests[arrival.class].for_call(self.pass.freshness_of(arrival), max_tokens);
        let mut request =
            self.server.load_request(&requests, &self.pass.prompt(arrival, past), &id);
        if let Some(class) = &self.pass.classes[arrival.class].name {
            request = request.header(CLASS_HEADER, class.as_bytes());
        }
        let exchange = Exchange { server: self.server.clone(), tap, clock: self.pass.clock };
        let task = tokio::spawn(exchange.run(request, move |event| drop(tell.send(event))));
        self.tasks.insert(execution, task);
    }

    fn close(&mut self, _: Time, execution: u64, tap: &Tap) {
        if let Some(task) = self.tasks.remove(&execution).filter(|_| !tap.has_ended()) {
            task.abort();
        }
    }
}

impl Drop for Connections<'_> {
    fn drop(&mut self) {
        self.tasks.values().for_each(JoinHandle::abort);
    }
}
