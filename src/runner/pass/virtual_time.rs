//! Runs the core against the simulated server. The clock jumps to whatever is due next.

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use super::action_executor::{ActionExecutor, Upstream};
use super::answers::Past;
use super::{Pass, PassEvent};
use crate::api::Freshness;
use crate::api::stream::ReplyObserver;
use crate::error::Result;
use crate::os::Interrupt;
use crate::policy::Event;
use crate::prompts::Traffic;
use crate::record::{FaultMethod, FaultRecord};
use crate::runner::simulated::Simulated;
use crate::schedule::Arrival;
use crate::secrets::Secrets;
use crate::sim::{self, Part, PromptTokens, ServerProfile, SimRequest, SimServer};
use crate::units::Time;

const SAMPLE_GAP: Duration = Duration::from_secs(1);

struct SimulatedUpstream<'a> {
    pass: &'a Pass<'a>,
    profile: &'a ServerProfile,
    server: SimServer,
    traffic: &'a Traffic<'a>,
    /// Each open execution has its observer, and its ticket from the server.
    observers: HashMap<u64, (ReplyObserver, u64)>,
}

pub fn run(
    pass: &Pass,
    simulated: &Simulated,
    interrupt: &Interrupt,
    mut sink: impl FnMut(PassEvent) -> Result<()>,
) -> Result<()> {
    let (traffic, start, profile) = (pass.traffic(), simulated.now.get(), &simulated.profile);
    let mut engine = pass.engine(&traffic, start);
    let mut executor = ActionExecutor::new(pass, Secrets::default());
    let mut timetable = pass.fault_timetable(start);
    timetable.faults.extend(profile.faults.iter().filter(|_| pass.is_measured));
    let timetable = timetable.with_load_time(profile.load_time);
    let is_watched = pass.policy.byte_grain(pass.classes).is_some();
    let server =
        SimServer::new(profile, simulated.caches.take(), Some(timetable.clone()), is_watched);
    let mut upstream =
        SimulatedUpstream { pass, profile, server, traffic: &traffic, observers: HashMap::new() };
    let (mut now, mut next_sample, gpus) = (start, start, simulated.gpus());
    let mut events = VecDeque::new();
    let mut verdict = Ok(());

    while let Some(wake) = engine.next_wake() {
        verdict = verdict.and(interrupt.check());
        upstream.deliver(now, &mut events);
        if let Some(event) = verdict.is_err().then_some(Event::Stop).or_else(|| events.pop_front())
        {
            verdict = verdict.and(executor.step(&mut engine, now, event, &mut upstream, &mut sink));
            continue;
        }
        let batch_end = upstream.server.next_wake();
        now = now.max(wake.min(next_sample).min(batch_end.unwrap_or(wake)));
        if now >= wake {
            events.push_back(Event::Wake);
        } else if batch_end == Some(now) {
            upstream.server.wake(now, wake.min(next_sample));
        } else {
            next_sample += SAMPLE_GAP;
            for reading in upstream.server.readings() {
                events.push_back(Event::Read(reading.gauges(&gpus)));
                verdict = verdict.and(sink(PassEvent::Sample { at: now, reading }));
            }
        }
    }
    for (number, kind, span) in timetable.begun_by(now) {
        let record = FaultRecord::new(number, kind, FaultMethod::Simulated, span);
        verdict = verdict.and(sink(PassEvent::Fault(record)));
    }
    let (work, caches) = upstream.server.finish();
    simulated.now.set(now);
    simulated.caches.set(caches);
    verdict.and(sink(PassEvent::Work(work)))
}

impl SimulatedUpstream<'_> {
    fn deliver(&mut self, now: Time, events: &mut VecDeque<Event>) {
        while let Some((execution, reply)) = self.server.replies.pop_front() {
            if let Some((observer, _)) = self.observers.get(&execution) {
                sim::deliver(reply, observer, now, |event| events.push_back(event));
            }
        }
    }

    /// Returns the tokens of the prompt and of the answer, as the server would count them. Every
    /// attempt of a call gets the same counts.
    fn tokens(&self, arrival: Arrival) -> (u64, u64) {
        let (estimate, max_tokens) = self.traffic.tokens(arrival);
        let chance = |user| {
            self.pass.schedule.dice(self.pass.repeat).another(user).roll(arrival.call).unit()
        };
        let prompt = match self.counting(arrival) {
            // The earlier turns of a conversation have been counted already.
            Some(counting) if arrival.turn <= Some(1) => counting.of_prompt(estimate, chance(4)),
            Some(counting) => {
                arrival.carried_tokens + counting.of_part(estimate - arrival.carried_tokens)
            }
            None => estimate,
        };
        let may_stop = !self.pass.target.job.workload.sampling.ignore_eos;
        let short = self.profile.short_answers.as_ref().filter(|_| may_stop);
        (prompt, short.and_then(|short| short.draw(chance(5))).unwrap_or(u64::MAX).min(max_tokens))
    }

    /// Splits the prompt into what it shares with other calls, and the part that is its own.
    fn parts(&self, arrival: Arrival, prompt_tokens: u64) -> Vec<Part> {
        let (mark, has_shared) = match self.pass.freshness_of(arrival) {
            Freshness::AsIs => (String::new(), true),
            Freshness::Apart { mark, shared_messages } => (mark, shared_messages > 0),
            Freshness::Fresh { shared_messages: 0 }
                if self.profile.kind.simulated().fresh_turns_cache_off =>
            {
                return Vec::new();
            }
            // A retry has its call's salt or tag, so it finds what an earlier attempt left.
            Freshness::Fresh { shared_messages } => {
                (self.pass.request_id(arrival.call), shared_messages > 0)
            }
        };
        let prompts = &self.pass.target.job.prompts;
        let set = if arrival.is_replayed { &prompts.traced } else { &prompts.parts[arrival.class] };
        let tokens =
            self.counting(arrival).map_or(set.shared_tokens, |by| by.of_part(set.shared_tokens));
        let opening = (has_shared && tokens > 0).then(|| Part { key: key(set.first), tokens });
        let blocks = prompts.prompts[arrival.prompt].whole_blocks(prompt_tokens);
        let blocks = blocks.map(|(id, tokens)| Part { key: key((&mark, "block", id)), tokens });
        let own = match self.traffic.content(arrival) {
            // A conversation only grows, so all its turns have the same part.
            _ if arrival.turn.is_some() => key((&mark, "task", arrival.task)),
            content => key((&mark, content.unwrap_or(arrival.prompt as u64))),
        };
        opening
            .into_iter()
            .chain(blocks)
            .chain([Part { key: own, tokens: prompt_tokens }])
            .collect()
    }

    /// Returns `None` for a synthetic prompt, whose count of tokens is exact already.
    fn counting(&self, arrival: Arrival) -> Option<PromptTokens> {
        self.profile.prompt_tokens.filter(|_| !self.traffic.prompts[arrival.prompt].is_made_up())
    }
}

impl Upstream for SimulatedUpstream<'_> {
    fn send(
        &mut self,
        now: Time,
        execution: u64,
        _: usize,
        arrival: Arrival,
        _: Past,
        observer: ReplyObserver,
    ) {
        let (prompt_tokens, max_tokens) = self.tokens(arrival);
        let request = SimRequest {
            execution,
            prompt_tokens,
            max_tokens,
            streams: self.pass.classes[arrival.class].streams,
            cached_tokens: 0,
            parts: self.parts(arrival, prompt_tokens),
        };
        self.observers.insert(execution, (observer, self.server.send(now, request)));
    }

    fn close(&mut self, now: Time, execution: u64, observer: &ReplyObserver) {
        if let Some((_, ticket)) = self.observers.remove(&execution)
            && !observer.has_ended()
        {
            sim::count_tokens(self.server.hang_up(ticket), observer, now);
        }
    }
}

/// Keys are only compared, so they need not be the same from run to run.
fn key(of: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    of.hash(&mut hasher);
    hasher.finish()
}
