//! Tests the gateway alone, in virtual time, against replicas that are a function. Times are in ms.

mod pool;
mod token_limits;

use std::path::Path;

use super::*;
use crate::config::Policy;
use crate::input::Node;
use crate::policy::{Report, RoutingRule};
use crate::schedule::tests::{WARM, schedule};
use crate::terms::Progress;

fn ms(ms: u64) -> Time {
    Time::from_millis(ms)
}

fn status(code: u16) -> Ending {
    Ending::Status { code, hint: Hint::default() }
}

/// What a replica does with an execution, timed from its start.
#[derive(Clone, Default)]
struct Script {
    /// When output comes.
    output: Vec<u64>,
    end: Option<(u64, Ending)>,
    report: Report,
}

impl Script {
    fn ends(after: u64, ending: Ending) -> Self {
        let output = if ending == Ending::Completed { vec![after] } else { Vec::new() };
        Self { output, end: Some((after, ending)), ..Self::default() }
    }
}

/// An execution, as its replica sees it.
#[derive(Clone, Copy)]
struct Sent {
    request: u64,
    replica: usize,
    at: u64,
}

struct Bench<S> {
    gateway: Gateway<u64>,
    server: S,
    events: BTreeMap<(Time, u64, usize), Event>,
    now: Time,
    requests: u64,
    sent: Vec<Sent>,
}

impl<S: FnMut(Sent) -> Script> Bench<S> {
    /// `rules` is the `[gateway]` table. All replicas serve at first.
    fn new(rules: &str, replicas: usize, server: S) -> Self {
        let node = Node::from_toml(&format!("[gateway]\n{rules}"), Path::new("p.toml")).unwrap();
        let policy = Policy::read("p".into(), &node).unwrap();
        let rule = RoutingRule { slow_start: ms(30_000), ..RoutingRule::default() };
        let mut router = Router::new(rule, std::iter::repeat_n(false, replicas));
        for replica in 0..replicas {
            router.probed(Time::ZERO, replica, crate::policy::Health::Warmed, 0);
        }
        let dice = schedule("phase = [{ burst = 1 }]", 1).dice(WARM);
        let gateway = Gateway::new(policy.gateway.as_ref(), false, router, dice);
        let (events, sent) = Default::default();
        Self { gateway, server, events, now: Time::ZERO, requests: 0, sent }
    }

    /// Sends a request at this time. Requests are numbered from 0.
    fn ask(&mut self, at: u64, prompt_tokens: u64, max_tokens: u64) {
        self.run_until(at);
        let (id, demand) =
            (self.requests, Demand { priority: Priority::Normal, prompt_tokens, max_tokens });
        self.requests += 1;
        let request = Request {
            identity: id,
            content: None,
            class: 0,
            prefix: Some(0),
            demand,
            deadline: None,
            streams: true,
            payload: id,
        };
        self.gateway.request(self.now, id, request);
        self.run_until(at);
    }

    fn hang_up(&mut self, at: u64, request: u64) {
        self.run_until(at);
        self.gateway.hang_up(self.now, request, self.now, Outcome::TimedOut);
    }

    fn run_until(&mut self, until: u64) {
        loop {
            while let Some(out) = self.gateway.out.pop_front() {
                if let Out::Execute { execution, replica: Some(replica), payload, .. } = out {
                    let at = self.now.as_millis() as u64;
                    self.execute(execution, Sent { request: payload, replica, at });
                }
            }
            let event_at = self.events.first_key_value().map(|(key, _)| key.0);
            let next = event_at.into_iter().chain(self.gateway.next_wake()).min();
            let Some(next) = next.filter(|&next| next <= ms(until)) else {
                return self.now = ms(until);
            };
            self.now = next;
            match event_at == Some(next) {
                true => self.gateway.hear(next, self.events.pop_first().unwrap().1),
                false => self.gateway.wake(next),
            }
        }
    }

    fn execute(&mut self, execution: u64, sent: Sent) {
        self.sent.push(sent);
        let Script { output, end, report } = (self.server)(sent);
        for (order, after) in output.into_iter().enumerate() {
            let progress = if order == 0 { Progress::FirstToken } else { Progress::Bytes };
            let at = self.now + ms(after);
            self.events.insert((at, execution, order), Event::Progress { execution, at, progress });
        }
        if let Some((after, ending)) = end {
            let at = self.now + ms(after);
            let event = Event::Answered { execution, at, ending, report };
            self.events.insert((at, execution, usize::MAX), event);
        }
    }
}
