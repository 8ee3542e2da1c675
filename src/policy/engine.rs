//! The core: takes every call of one repeat from its arrival to exactly one outcome.
//!
//! It has no clock, socket or thread. A driver tells it the time and what happened, and carries
//! out the actions that it returns, so the same code runs in real and in virtual time.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::time::Duration;

pub use crate::prompts::Traffic;

use super::gateway::{self, Gateway, Request};
use super::retry::{self, Stacks, Task};
use super::settling::{Settled, Settling};
use super::{Demand, Event, Router};
use crate::config::Policy;
use crate::schedule::{Arrival, Fed, Feed, NextTurn, Schedule};
use crate::terms::{Ending, Outcome, Repeat, Served};
use crate::units::Time;

/// What the core asks its driver to do or record. Attempts and executions are each numbered from 0
/// in a repeat.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// An attempt has begun. It should leave the client at `due`, and any later delay is the
    /// generator's. A straggler comes from an abandoned layer, after its call has ended.
    Attempt {
        attempt: u64,
        arrival: Arrival,
        due: Time,
        retried_by: Option<String>,
        is_straggler: bool,
        attached: bool,
    },
    /// An attempt has ended. `served` says which execution, if any, it listened to.
    AttemptEnded { attempt: u64, call: u64, at: Time, outcome: Outcome, served: Served },
    /// Send a request to the server.
    Execute { execution: u64, replica: usize, arrival: Arrival, is_retry: bool },
    /// The connection was refused, so send the same execution to another replica.
    Reroute { execution: u64, replica: usize },
    /// An execution has ended. Hang up if its request is still open.
    ExecutionEnded { execution: u64, at: Time, outcome: Outcome },
    /// No attempt will be served from this execution any more, so its state can be dropped.
    Forget { execution: u64 },
    /// A call has its outcome. `attempt` is the one that the call was last waiting on.
    /// `status` is the HTTP status that failed the call, and the proxy layer that made it up, if any.
    CallEnded {
        arrival: Arrival,
        at: Time,
        outcome: Outcome,
        attempt: Option<u64>,
        status: Option<(u16, Option<String>)>,
    },
    /// A phase of the schedule has ended.
    PhaseEnded { phase: usize, at: Time },
    /// A quick storm stops here. Its verdict rests on the calls that were planned in this span.
    Settled { by_calls: [Time; 2] },
}

pub struct Engine<'a> {
    traffic: &'a Traffic<'a>,
    feed: Feed,
    /// The calls that wait for room under their phase's concurrency cap.
    waiting: VecDeque<Arrival>,
    started: BTreeMap<u64, Arrival>,
    /// The call of each open attempt.
    attempts: BTreeMap<u64, u64>,
    clients: Stacks<Arrival>,
    gateway: Gateway<Arrival>,
    /// The server's count of prompt and answer tokens for the answer that the current step handles.
    answered_tokens: Option<u64>,
    /// Only a quick storm has this, until its verdict is settled.
    settling: Option<Settling>,
    stopped: bool,
    actions: Vec<Action>,
}

impl<'a> Engine<'a> {
    pub fn new(
        schedule: &Schedule,
        repeat: Repeat,
        policy: &Policy,
        traffic: &'a Traffic<'a>,
        replicas: usize,
        start: Time,
        drain: Duration,
    ) -> Self {
        let (rules, stacks) = policy.stacks(traffic.classes);
        let dice = schedule.dice(repeat);
        let (owns_retries, router) = (policy.is_owned_by_gateway(), Router::all_serving(replicas));
        Self {
            traffic,
            feed: Feed::new(schedule.clone(), repeat, start, drain),
            waiting: VecDeque::new(),
            started: BTreeMap::new(),
            attempts: BTreeMap::new(),
            clients: Stacks::new(rules, stacks, dice),
            gateway: Gateway::new(policy.gateway.as_ref(), owns_retries, router, dice),
            answered_tokens: None,
            settling: Settling::of(schedule, policy, traffic.classes),
            stopped: false,
            actions: Vec::new(),
        }
    }

    pub fn step(&mut self, now: Time, event: Event) -> Vec<Action> {
        // Timers that fell due before the event run first, so a late answer is a timeout. Later
        // timers must wait, because other answers from before `now` may still be on their way.
        let at = match event {
            Event::Wake => now,
            Event::Progress { at, .. } | Event::Answered { at, .. } => at,
            Event::Overflowed { .. } | Event::Read(_) | Event::Probed { .. } | Event::Stop => {
                Time::ZERO
            }
        };
        self.catch_up(now, at);
        match event {
            _ if self.stopped => {}
            Event::Stop => self.give_up(now, now),
            Event::Answered { execution, ending: Ending::ConnectionFailed, report, .. }
                if report.was_never_sent
                    && let Some(replica) = self.another_replica(now, execution) =>
            {
                self.actions.push(Action::Reroute { execution, replica })
            }
            Event::Answered { report, .. } => {
                self.answered_tokens = report.tokens;
                self.gateway.hear(now, event);
            }
            _ => self.gateway.hear(now, event),
        }
        self.relay(now);
        self.answered_tokens = None;
        self.catch_up(now, at);
        mem::take(&mut self.actions)
    }

    /// Returns when to send `Wake`, or `None` once the repeat is over.
    pub fn next_wake(&mut self) -> Option<Time> {
        let is_busy = !self.clients.is_idle() || self.gateway.is_busy();
        if self.stopped || (self.feed.is_exhausted() && !is_busy) {
            return None;
        }
        let drain_end = self.feed.is_exhausted().then(|| self.feed.drain_end());
        let wakes =
            [self.clients.next_wake(), self.gateway.next_wake(), self.feed.next_due(), drain_end];
        wakes.into_iter().flatten().chain(self.next_look()).min()
    }

    /// Returns the next planned arrival, so that a driver can build its request before it is due.
    pub fn next_arrival(&mut self) -> Option<Arrival> {
        self.feed.peek()
    }

    pub fn calls_let_out(&self) -> usize {
        self.started.len()
    }

    pub fn open_calls(&self) -> usize {
        self.waiting.len() + self.started.len()
    }

    fn another_replica(&mut self, now: Time, execution: u64) -> Option<usize> {
        let has_choice = self.gateway.router().replica_count() > 1;
        (has_choice && self.gateway.undelivered(execution, true))
            .then(|| self.gateway.route(now, execution))?
    }

    fn next_look(&self) -> Option<Time> {
        self.settling.as_ref()?.next_look.filter(|_| !self.feed.is_exhausted())
    }

    /// Ends a quick storm if its verdict is settled. After a collapse, open calls are not waited for.
    fn look_for_verdict(&mut self, now: Time, at: Time) {
        let oldest = self.started.values().next().map(|arrival| arrival.planned);
        let settled = self.settling.as_mut().and_then(|settling| settling.look(at, oldest));
        let Some(Settled { has_recovered, by_calls }) = settled else { return };
        self.settling = None;
        self.actions.push(Action::Settled { by_calls });
        self.end_arrivals_at(at);
        if !has_recovered {
            self.give_up(now, at);
        }
    }

    fn end_arrivals_at(&mut self, at: Time) {
        if let Some(Fed::PhaseEnded { phase, at }) = self.feed.end_early(at) {
            self.actions.push(Action::PhaseEnded { phase, at });
        }
    }

    /// Lets no more calls arrive. The open ones go on.
    pub fn end_arrivals(&mut self, now: Time) -> Vec<Action> {
        self.end_arrivals_at(now);
        mem::take(&mut self.actions)
    }

    /// Handles, in order, everything that is due by `until`.
    fn catch_up(&mut self, now: Time, until: Time) {
        while let Some(due) = self.next_wake().filter(|&due| due <= until) {
            // The clients go first, so that a retry that comes just as a grace period ends still
            // attaches.
            if self.clients.next_wake() == Some(due) {
                self.clients.wake(now);
            } else if self.gateway.next_wake() == Some(due) {
                self.gateway.wake(now);
            } else if self.next_look() == Some(due) {
                self.look_for_verdict(now, due);
            } else {
                match self.feed.pop(due) {
                    Some(Fed::Call(arrival)) => self.arrive(now, arrival),
                    Some(Fed::PhaseEnded { phase, at }) => {
                        self.actions.push(Action::PhaseEnded { phase, at })
                    }
                    Some(Fed::Stuck) => self.give_up_calls(due),
                    None => self.give_up(now, due),
                }
            }
            self.relay(now);
        }
    }

    fn has_room_for(&self, arrival: &Arrival) -> bool {
        arrival.cap.is_none_or(|cap| (self.started.len() as u64) < cap)
    }

    fn arrive(&mut self, now: Time, arrival: Arrival) {
        self.settling.iter_mut().for_each(|settling| settling.arrived(arrival));
        let overtakes = arrival.cap.is_some() && !self.waiting.is_empty();
        match self.has_room_for(&arrival) && !overtakes {
            true => self.start(now, arrival.planned, arrival),
            false => self.waiting.push_back(arrival),
        }
    }

    fn start(&mut self, now: Time, at: Time, arrival: Arrival) {
        self.started.insert(arrival.call, arrival);
        let streams = self.traffic.classes[arrival.class].streams;
        let task = Task { id: arrival.call, stack: arrival.class, streams, payload: arrival };
        self.clients.start(now, at, task);
    }

    /// Passes messages between the clients and the gateway until neither has any.
    fn relay(&mut self, now: Time) {
        loop {
            if let Some(out) = self.gateway.out.pop_front() {
                self.follow_gateway(now, out);
            } else if let Some(out) = self.clients.out.pop_front() {
                self.follow_clients(now, out);
            } else {
                return;
            }
        }
    }

    fn follow_clients(&mut self, now: Time, out: retry::Out<Arrival>) {
        match out {
            retry::Out::Send { request: attempt, task, due, retried_by } => {
                let arrival = task.payload;
                let retried_by = retried_by.map(|rule| self.clients.rules()[rule].name.clone());
                self.attempts.insert(attempt, arrival.call);
                self.settling.iter_mut().for_each(|settling| settling.attempted(now));
                let is_straggler = !self.started.contains_key(&arrival.call);
                self.gateway.request(now, attempt, self.request_for(arrival));
                let attached = self.gateway.served(attempt).attached;
                let action =
                    Action::Attempt { attempt, arrival, due, retried_by, is_straggler, attached };
                self.actions.push(action);
            }
            retry::Out::HangUp { request, at, outcome } => {
                let served = self.gateway.hang_up(now, request, at, outcome);
                self.end_attempt(request, at, outcome, served);
            }
            retry::Out::Done { task, at, ending, request, status_from } => {
                let layer = status_from.map(|rule| self.clients.rules()[rule].name.clone());
                let status = match ending {
                    Ending::Status { code, .. } => Some((code, layer)),
                    _ => None,
                };
                self.end_call(task.payload, at, ending.outcome(), request, status);
                while let Some(&next) = self.waiting.front().filter(|next| self.has_room_for(next))
                {
                    self.waiting.pop_front();
                    self.start(now, at.max(next.planned), next);
                }
            }
        }
    }

    fn follow_gateway(&mut self, now: Time, out: gateway::Out<Arrival>) {
        match out {
            gateway::Out::Execute { execution, replica, payload: arrival, is_retry } => {
                // With every replica down, the first one gives the failure that the client meets.
                let replica = replica.unwrap_or_default();
                self.settling.iter_mut().for_each(|settling| settling.executed(now, arrival));
                self.actions.push(Action::Execute { execution, replica, arrival, is_retry });
            }
            gateway::Out::Close { execution, at, outcome } => {
                self.actions.push(Action::ExecutionEnded { execution, at, outcome });
            }
            gateway::Out::Forget { execution } => self.actions.push(Action::Forget { execution }),
            gateway::Out::Progress { request, at, progress } => {
                self.clients.progress(request, at, progress)
            }
            gateway::Out::Answer { request, at, ending, served } => {
                self.end_attempt(request, at, ending.outcome(), served);
                self.clients.answered(now, request, at, ending);
            }
        }
    }

    fn request_for(&self, arrival: Arrival) -> Request<Arrival> {
        let class = &self.traffic.classes[arrival.class];
        let (prompt_tokens, max_tokens) = self.traffic.tokens(arrival);
        Request {
            identity: arrival.call,
            content: self.traffic.content(arrival),
            class: arrival.class,
            prefix: class.url.is_none().then(|| self.traffic.prefix(arrival)),
            demand: Demand { priority: class.priority, prompt_tokens, max_tokens },
            deadline: class.deadline.map(|deadline| arrival.planned + deadline),
            streams: class.streams,
            payload: arrival,
        }
    }

    fn end_attempt(&mut self, attempt: u64, at: Time, outcome: Outcome, served: Served) {
        if let Some(call) = self.attempts.remove(&attempt) {
            self.actions.push(Action::AttemptEnded { attempt, call, at, outcome, served });
        }
    }

    fn end_call(
        &mut self,
        arrival: Arrival,
        at: Time,
        outcome: Outcome,
        attempt: Option<u64>,
        status: Option<(u16, Option<String>)>,
    ) {
        self.started.remove(&arrival.call);
        let (prompt_tokens, max_tokens) = self.traffic.tokens(arrival);
        let carried_tokens =
            self.answered_tokens.unwrap_or(prompt_tokens.saturating_add(max_tokens));
        let next = self.traffic.prompts[arrival.prompt].next_turn();
        let next = next.map(|prompt| NextTurn { prompt, carried_tokens });
        let is_completed = outcome == Outcome::Completed;
        self.settling.iter_mut().for_each(|settling| settling.ended(at, arrival, is_completed));
        self.feed.call_ended(arrival, at, is_completed, next);
        self.actions.push(Action::CallEnded { arrival, at, outcome, attempt, status });
    }

    fn give_up_calls(&mut self, at: Time) {
        let started = mem::take(&mut self.started).into_values();
        for arrival in started.chain(mem::take(&mut self.waiting)) {
            let attempt = self.clients.cancel(arrival.call, at, Outcome::Unfinished);
            if let Some(attempt) = attempt {
                self.end_attempt(attempt, at, Outcome::Unfinished, self.gateway.served(attempt));
            }
            self.end_call(arrival, at, Outcome::Unfinished, attempt, None);
        }
    }

    fn give_up(&mut self, now: Time, at: Time) {
        self.stopped = true;
        self.give_up_calls(at);
        while let Some((&attempt, _)) = self.attempts.first_key_value() {
            self.end_attempt(attempt, at, Outcome::Unfinished, self.gateway.served(attempt));
        }
        // The gateway stops all at once. Handling the hang-ups one by one would free slots and
        // start more work.
        self.clients.out.clear();
        self.gateway.stop(now, at);
    }
}
