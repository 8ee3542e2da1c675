//! The simulated server as its clients see it: it refuses requests or hands them to its engines.

use std::collections::VecDeque;
use std::time::Duration;

use super::engine::Engine;
use super::faults::{Faults, Incident};
use super::models::Models;
use super::reply::{Replies, SimReply};
use super::sequence::Sequence;
use super::{Cache, ServerProfile, SimRequest};
use crate::policy::{FAILED_BY_FAULT, FaultTimetable, Strike, tokens_before_cut};
use crate::record::{GpuReading, ModelLoad, Reading, ServerReading};
use crate::terms::{HeadersSent, Work};
use crate::units::Time;

/// A server that pools its KV cache reserves this share of the GPU at its start.
const RESERVED_SHARE: f64 = 0.9;
/// vLLM picks the engine with the fewest requests, and a waiting one counts this many times.
const WEIGHT_OF_WAITING: usize = 4;

pub struct SimServer {
    /// There is at least one.
    engines: Vec<Engine>,
    /// Unmeasured load, such as a warm-up, has no faults.
    faults: Option<Faults>,
    /// The work of the engines that a restart has ended.
    earlier_work: Work,
    /// These requests are on their way to an engine, each with the time when it gets there and its
    /// model.
    delayed: VecDeque<(Time, Sequence, String)>,
    models: Models,
    /// The first of those requests waits for its model.
    is_held_up: bool,
    tickets: u64,
    pub replies: Replies,
}

impl SimServer {
    /// `caches` are those that the engines ended the last pass with.
    pub fn new(
        profile: &ServerProfile,
        mut caches: Vec<Cache>,
        faults: Option<FaultTimetable>,
        sends_every_token: bool,
    ) -> Self {
        caches.resize_with(profile.engines as usize, Cache::default);
        let engine = |cache| Engine::new(profile.of_one_engine(), cache, sends_every_token);
        let mut server = Self {
            engines: caches.into_iter().map(engine).collect(),
            faults: None,
            earlier_work: Work::default(),
            delayed: VecDeque::new(),
            models: Models::new(profile.max_models, profile.load_time),
            is_held_up: false,
            tickets: 0,
            replies: Replies::new(),
        };
        faults.into_iter().for_each(|timetable| server.follow(timetable));
        server
    }

    /// Plays these faults from now on. Each restart must already include the model's load time.
    pub fn follow(&mut self, timetable: FaultTimetable) {
        self.faults = (!timetable.faults.is_empty()).then(|| Faults::new(timetable));
    }

    pub fn next_wake(&self) -> Option<Time> {
        let arrival = self.next_arrival();
        let incident = self.faults.as_ref().and_then(Faults::next_incident);
        self.engines
            .iter()
            .filter_map(|engine| engine.batch_end)
            .chain(arrival)
            .chain(incident)
            .min()
    }

    /// Returns the request's ticket, for `hang_up`.
    pub fn send(&mut self, now: Time, request: SimRequest) -> u64 {
        self.send_to(now, request, None)
    }

    /// Does what `send` does, for one of several models.
    pub fn send_to(&mut self, now: Time, mut request: SimRequest, model: Option<String>) -> u64 {
        self.tickets += 1;
        let (profile, execution) = (&self.engines[0].scheduler.profile, request.execution);
        let is_full = |most| {
            let [waiting, running] = self.requests();
            (waiting + running) as u64 >= most
        };
        let strike =
            self.faults.as_ref().and_then(|faults| faults.timetable.strike(now, execution));
        let failure = |status, words, retry_after| SimReply::Failed {
            status,
            words,
            streamed_tokens: 0,
            retry_after,
        };
        let refusal = match strike {
            Some(Strike::Refusal) => Some(SimReply::Refused),
            Some(Strike::Status { code, retry_after }) => {
                Some(failure(code, FAILED_BY_FAULT, retry_after))
            }
            _ if request.prompt_tokens + request.max_tokens > profile.kv_tokens => {
                Some(failure(400, "the request is larger than the simulated KV cache", None))
            }
            _ => profile
                .max_requests
                .is_some_and(is_full)
                .then(|| failure(503, "the simulated queue is full", None)),
        };
        let (sends_headers, arrival) =
            (request.streams && profile.headers == HeadersSent::OnArrival, now + profile.delay);
        if !profile.prefix_cache {
            request.parts.clear();
        }
        if let Some(refusal) = refusal {
            self.reply(now, execution, refusal);
            return self.tickets;
        } else if sends_headers {
            self.reply(now, execution, SimReply::Headers);
        }
        let is_cut = strike == Some(Strike::Cut);
        if is_cut && request.streams {
            request.max_tokens = tokens_before_cut(request.max_tokens);
        }
        self.faults.iter_mut().for_each(|faults| faults.opened(self.tickets, execution, is_cut));
        self.delayed.push_back((
            arrival,
            Sequence::new(request, self.tickets),
            model.unwrap_or_default(),
        ));
        self.hand_over(now);
        self.tickets
    }

    /// Returns the tokens that the client had been streamed.
    pub fn hang_up(&mut self, now: Time, ticket: u64) -> u64 {
        self.faults.iter_mut().for_each(|faults| faults.closed(ticket));
        if let Ok(place) = self.delayed.binary_search_by_key(&ticket, |(_, one, _)| one.ticket) {
            self.delayed.remove(place);
        }
        if self.engines[0].scheduler.profile.kind.simulated().aborts_loads {
            self.models.abort_load(now, ticket);
        }
        let streamed =
            self.engines.iter_mut().find_map(|engine| engine.hang_up(ticket)).unwrap_or(0);
        if self.is_held_up {
            self.hand_over(now);
        }
        streamed
    }

    pub fn take_model_loads(&mut self, now: Time) -> Vec<ModelLoad> {
        self.models.take_loads(now)
    }

    /// Returns when a request next reaches an engine, unless it waits for the running ones to end.
    fn next_arrival(&self) -> Option<Time> {
        let first = self.delayed.front().map(|&(at, ..)| at).filter(|_| !self.is_held_up);
        first.into_iter().chain(self.models.ready_at()).min()
    }

    /// Does what is due at `now`. The caller promises to send nothing, hang up on nothing and read
    /// no gauge before `quiet_until`, unless it gets a reply.
    pub fn wake(&mut self, now: Time, quiet_until: Time) {
        while let Some(incident) = self.faults.as_mut().and_then(|faults| faults.pop_incident(now))
        {
            self.undergo(now, incident);
        }
        self.hand_over(now);
        let timetable = self.faults.as_ref().map(|faults| &faults.timetable);
        let pace = timetable.map_or(1.0, |timetable| timetable.pace(now));
        let end_of =
            |work| timetable.map_or(now + work, |timetable| timetable.end_of_work(now, work));
        let news = [
            Some(quiet_until),
            self.next_arrival(),
            timetable.and_then(|timetable| timetable.next_change(now)),
            self.faults.as_ref().and_then(Faults::next_incident),
            // Another engine's reply could come at any moment, and a slow spell moves every batch.
            (self.engines.len() > 1 || pace < 1.0).then_some(now),
        ];
        let (quiet_until, earlier_replies) =
            (news.into_iter().flatten().min().unwrap_or(now), self.replies.len());
        for engine in self.engines.iter_mut().filter(|engine| engine.batch_end == Some(now)) {
            engine.end_batch(now, &mut self.replies);
            if pace == 0.0 {
                engine.batch_end = Some(end_of(Duration::ZERO));
            } else {
                engine.start_batch(now, quiet_until, &mut self.replies);
                engine.batch_end = engine.batch_end.map(|usual| end_of(usual - now));
            }
        }
        if let Some(faults) = &mut self.faults {
            let new = self.replies.range_mut(earlier_replies..);
            new.for_each(|(execution, reply)| faults.pass_on(*execution, reply));
        }
        if self.is_held_up {
            self.hand_over(now);
        }
    }

    pub fn readings(&self) -> Vec<Reading> {
        let profile = &self.engines[0].scheduler.profile;
        let (behaviour, [waiting, running]) = (profile.kind.simulated(), self.requests());
        let fullest = self.engines.iter().map(|engine| engine.scheduler.kv_used()).max();
        let kv_share = (fullest.unwrap_or(0) as f64 / profile.kv_tokens as f64).min(1.0);
        let memory_mib = Some(match behaviour.pools_kv_cache {
            true => profile.gpu_mib * RESERVED_SHARE,
            false => profile.weights_mib + (profile.gpu_mib - profile.weights_mib) * kv_share,
        });
        let gpu = GpuReading { memory_mib, ..GpuReading::default() };
        let metrics = ServerReading {
            waiting: Some(waiting as f64),
            running: Some(running as f64),
            kv_use_pct: behaviour.pools_kv_cache.then_some(kv_share * 100.0),
            totals: None,
        };
        let metrics = behaviour.has_metrics.then_some(Reading::Server(metrics));
        metrics.into_iter().chain([Reading::Gpus(vec![gpu])]).collect()
    }

    /// Returns the work that was done, and the caches for the next pass.
    pub fn finish(self) -> (Work, Vec<Cache>) {
        let (mut all, mut caches) = (self.earlier_work, Vec::new());
        for (work, cache) in self.engines.into_iter().map(Engine::finish) {
            all.add(work);
            caches.push(cache);
        }
        (all, caches)
    }

    fn undergo(&mut self, now: Time, incident: Incident) {
        let Some(faults) = &mut self.faults else { return };
        match incident {
            Incident::StallEnds => self.replies.append(&mut faults.held),
            Incident::CacheEmpties => self.empty_cache(),
            Incident::ConnectionsBreak | Incident::ProcessDies => {
                for (ticket, execution) in faults.take_open() {
                    let streamed_tokens = self.hang_up(now, ticket);
                    self.replies.push_back((execution, SimReply::Broken { streamed_tokens }));
                }
            }
        }
        if incident == Incident::ProcessDies {
            self.engines.iter_mut().for_each(|engine| self.earlier_work.add(engine.restart()));
        }
    }

    pub fn empty_cache(&mut self) {
        self.engines.iter_mut().for_each(|engine| engine.scheduler.cache.empty());
    }

    /// Sends a reply that needs no engine. A stalled server sends it when the stall ends.
    fn reply(&mut self, now: Time, execution: u64, reply: SimReply) {
        let stalled = self.faults.as_mut().filter(|faults| faults.timetable.pace(now) == 0.0);
        stalled.map_or(&mut self.replies, |faults| &mut faults.held).push_back((execution, reply));
    }

    /// Counts the waiting and the running requests.
    fn requests(&self) -> [usize; 2] {
        self.engines.iter().fold([self.delayed.len(), 0], |[waiting, running], engine| {
            [waiting + engine.scheduler.waiting.len(), running + engine.scheduler.running()]
        })
    }

    /// Gives each request whose delay is over to the engine that has least to do.
    fn hand_over(&mut self, now: Time) {
        let load = |engine: &&mut Engine| {
            engine.scheduler.waiting.len() * WEIGHT_OF_WAITING + engine.scheduler.running()
        };
        if self.models.end_load(now) {
            self.empty_cache();
        }
        self.is_held_up = false;
        while let Some((_, next, model)) = self.delayed.front().filter(|&&(at, ..)| at <= now) {
            let is_idle = self.engines.iter().all(|engine| engine.batch_end.is_none());
            self.is_held_up = !self.models.admit(now, model, next.ticket, is_idle);
            let Some((_, sequence, _)) = self.delayed.pop_front_if(|_| !self.is_held_up) else {
                break;
            };
            self.engines
                .iter_mut()
                .min_by_key(load)
                .expect("a server has an engine")
                .enqueue(now, sequence);
        }
    }
}
