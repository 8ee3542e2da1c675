//! Runs the core against the simulated server. The clock jumps to whatever is due next.

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use super::action_executor::{ActionExecutor, Upstream};
use super::answers::Past;
use super::{Pass, PassEvent};
use crate::api::Freshness;
use crate::api::stream::ReplyObserver;
use crate::config::Destination;
use crate::error::Result;
use crate::os::Interrupt;
use crate::policy::{Event, FaultTimetable, Health, PROBE_GAP};
use crate::prompts::Traffic;
use crate::record::{FaultMethod, FaultRecord, GpuInfo, GpuReading, Reading};
use crate::runner::simulated::Simulated;
use crate::schedule::Arrival;
use crate::secrets::Secrets;
use crate::sim::{self, Part, PromptTokens, ServerProfile, SimRequest, SimServer};
use crate::terms::{Gauges, Work};
use crate::units::Time;

const SAMPLE_GAP: Duration = Duration::from_secs(1);

struct SimulatedUpstream<'a> {
    pass: &'a Pass<'a>,
    profile: &'a ServerProfile,
    /// There is one for each of the workload's URLs, and all have the same profile.
    servers: Vec<SimServer>,
    traffic: &'a Traffic<'a>,
    open: HashMap<u64, Open>,
}

struct Open {
    observer: ReplyObserver,
    place: usize,
    ticket: u64,
    generates_tokens: bool,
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
    let is_watched = pass.policy.byte_grain(pass.classes).is_some() || pass.needs_gaps();
    let workload = &pass.target.job.workload;
    let faults: Vec<_> =
        (0..workload.urls().len()).map(|place| pass.faults_at(&timetable, place)).collect();
    let mut caches = simulated.caches.take().into_iter();
    let server = |own: &FaultTimetable| {
        SimServer::new(profile, caches.next().unwrap_or_default(), Some(own.clone()), is_watched)
    };
    let servers = faults.iter().map(server).collect();
    let mut upstream =
        SimulatedUpstream { pass, profile, servers, traffic: &traffic, open: HashMap::new() };
    let (mut now, mut next_sample, gpus) = (start, start, simulated.gpus(faults.len()));
    let replicas = workload.routed_servers();
    let mut next_check = if replicas > 1 { start + PROBE_GAP } else { Time::MAX };
    let numbered = |place| Some(place).filter(|_| faults.len() > 1);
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
        let wakes = upstream
            .servers
            .iter()
            .enumerate()
            .filter_map(|(place, one)| Some((one.next_wake()?, place)));
        let (batch_end, place) = wakes.min().unwrap_or((Time::MAX, 0));
        now = now.max(wake.min(next_sample).min(next_check).min(batch_end));
        if now >= wake {
            events.push_back(Event::Wake);
        } else if now >= batch_end {
            // Another server's reply could make a client send to this one at any moment.
            let quiet_until = if faults.len() > 1 { now } else { wake.min(next_sample) };
            upstream.servers[place].wake(now, quiet_until);
        } else if now >= next_check {
            next_check += PROBE_GAP;
            let health = |replica: usize| faults[replica].health(now).unwrap_or(Health::Warmed);
            events.extend(
                (0..replicas).map(|replica| Event::Probed { replica, health: health(replica) }),
            );
        } else {
            next_sample += SAMPLE_GAP;
            let readings = upstream.readings();
            events.extend(fullest(&readings, &gpus).into_iter().map(Event::Read));
            for (place, reading) in readings {
                verdict = verdict.and(sink(PassEvent::Sample {
                    at: now,
                    replica: place.and_then(numbered),
                    reading,
                }));
            }
        }
    }
    for (number, kind, span) in timetable.begun_by(now) {
        let record = FaultRecord::new(number, kind, FaultMethod::Simulated, span);
        verdict = verdict.and(sink(PassEvent::Fault(record)));
    }
    let (mut work, mut caches) = (Work::default(), Vec::new());
    let has_models = workload.destinations().len() > faults.len();
    for (place, mut server) in upstream.servers.into_iter().enumerate() {
        let loads = server.take_model_loads(now);
        if has_models {
            verdict = verdict.and(sink(PassEvent::ModelLoads { replica: numbered(place), loads }));
        }
        let (own, cache) = server.finish();
        work.add(own);
        caches.push(cache);
    }
    simulated.now.set(now);
    simulated.caches.set(caches);
    verdict.and(sink(PassEvent::Work(work)))
}

/// Returns the gauges of the fullest server, and then those of the fullest GPU.
fn fullest(readings: &[(Option<usize>, Reading)], gpus: &[GpuInfo]) -> Vec<Gauges> {
    let (of_servers, of_gpus): (Vec<_>, Vec<_>) =
        readings.iter().partition(|(place, _)| place.is_some());
    let most = |readings: Vec<&(_, Reading)>| {
        let gauges = readings.into_iter().map(|(_, reading)| reading.gauges(gpus));
        gauges.reduce(|a, b| if b.kv_use_pct > a.kv_use_pct { b } else { a })
    };
    [of_servers, of_gpus].into_iter().filter_map(most).collect()
}

impl SimulatedUpstream<'_> {
    fn deliver(&mut self, now: Time, events: &mut VecDeque<Event>) {
        for (execution, reply) in
            self.servers.iter_mut().flat_map(|server| server.replies.drain(..))
        {
            if let Some(Open { observer, generates_tokens, .. }) = self.open.get(&execution) {
                sim::deliver(reply, observer, *generates_tokens, now, |event| {
                    events.push_back(event)
                });
            }
        }
    }

    /// Returns each server's own reading with its place, and then one reading of all their GPUs.
    fn readings(&self) -> Vec<(Option<usize>, Reading)> {
        let (mut readings, mut gpus) = (Vec::new(), Vec::new());
        for (place, server) in self.servers.iter().enumerate() {
            for reading in server.readings() {
                match reading {
                    Reading::Gpus(own) => gpus.extend(
                        own.into_iter().map(|gpu| GpuReading { index: place as u32, ..gpu }),
                    ),
                    own => readings.push((Some(place), own)),
                }
            }
        }
        readings.push((None, Reading::Gpus(gpus)));
        readings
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
        destination: &Destination,
        arrival: Arrival,
        _: Past,
        observer: ReplyObserver,
    ) {
        let (class, place) = (&self.pass.classes[arrival.class], destination.place);
        let (generates_tokens, (prompt_tokens, max_tokens)) =
            (class.api.generates_tokens(), self.tokens(arrival));
        let request = SimRequest {
            execution,
            prompt_tokens,
            // Embeddings and rerank cost a prefill, which here ends with one token.
            max_tokens: if generates_tokens { max_tokens } else { 1 },
            streams: class.streams,
            cached_tokens: 0,
            parts: if generates_tokens { self.parts(arrival, prompt_tokens) } else { Vec::new() },
        };
        let model = self.pass.target.recorded(destination).1;
        let ticket = self.servers[place].send_to(now, request, model);
        self.open.insert(execution, Open { observer, place, ticket, generates_tokens });
    }

    fn close(&mut self, now: Time, execution: u64, observer: &ReplyObserver) {
        if let Some(Open { place, ticket, generates_tokens, .. }) = self.open.remove(&execution)
            && !observer.has_ended()
        {
            let streamed = self.servers[place].hang_up(now, ticket);
            if generates_tokens {
                sim::count_tokens(streamed, observer, now);
            }
        }
    }
}

/// Keys are only compared, so they need not be the same from run to run.
fn key(of: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    of.hash(&mut hasher);
    hasher.finish()
}
