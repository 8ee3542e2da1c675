//! The simulated server as its clients see it: it refuses requests or hands them to its engines.

use std::collections::VecDeque;

use super::engine::Engine;
use super::reply::{Replies, SimReply};
use super::sequence::Sequence;
use super::{Cache, ServerProfile, SimRequest};
use crate::policy::FaultTimetable;
use crate::record::{GpuReading, Reading, ServerReading};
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
    faults: Option<FaultTimetable>,
    /// These requests are on their way to an engine, each with the time when it gets there.
    delayed: VecDeque<(Time, Sequence)>,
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
        Self {
            engines: caches.into_iter().map(engine).collect(),
            faults: faults.filter(|timetable| !timetable.faults.is_empty()),
            delayed: VecDeque::new(),
            tickets: 0,
            replies: Replies::new(),
        }
    }

    pub fn next_wake(&self) -> Option<Time> {
        let arrival = self.delayed.front().map(|&(at, _)| at);
        self.engines.iter().filter_map(|engine| engine.batch_end).chain(arrival).min()
    }

    /// Returns the request's ticket, for `hang_up`.
    pub fn send(&mut self, now: Time, mut request: SimRequest) -> u64 {
        self.tickets += 1;
        let (profile, execution) = (&self.engines[0].scheduler.profile, request.execution);
        let is_full = |most| {
            let [waiting, running] = self.requests();
            (waiting + running) as u64 >= most
        };
        let refusal = if self.faults.as_ref().is_some_and(|faults| faults.fails(now, execution)) {
            Some((500, "a simulated fault"))
        } else if request.prompt_tokens + request.max_tokens > profile.kv_tokens {
            Some((400, "the request is larger than the simulated KV cache"))
        } else {
            profile
                .max_requests
                .is_some_and(is_full)
                .then_some((503, "the simulated queue is full"))
        };
        if let Some((status, words)) = refusal {
            self.replies
                .push_back((execution, SimReply::Failed { status, words, streamed_tokens: 0 }));
            return self.tickets;
        }
        if request.streams && profile.headers == HeadersSent::OnArrival {
            self.replies.push_back((execution, SimReply::Headers));
        }
        if !profile.prefix_cache {
            request.parts.clear();
        }
        self.delayed.push_back((now + profile.delay, Sequence::new(request, self.tickets)));
        self.hand_over(now);
        self.tickets
    }

    /// Returns the tokens that the client had been streamed.
    pub fn hang_up(&mut self, ticket: u64) -> u64 {
        if let Ok(place) = self.delayed.binary_search_by_key(&ticket, |(_, one)| one.ticket) {
            self.delayed.remove(place);
        }
        self.engines.iter_mut().find_map(|engine| engine.hang_up(ticket)).unwrap_or(0)
    }

    /// Does what is due at `now`. The caller promises to send nothing, hang up on nothing and read
    /// no gauge before `quiet_until`, unless it gets a reply.
    pub fn wake(&mut self, now: Time, quiet_until: Time) {
        self.hand_over(now);
        let stall_end = self.faults.as_ref().and_then(|faults| faults.stall_end(now));
        // A stall or another engine's reply could come at any moment.
        let quiet_until = match self.faults.is_none() && self.engines.len() == 1 {
            true => self.delayed.front().map_or(quiet_until, |&(at, _)| at.min(quiet_until)),
            false => now,
        };
        for engine in self.engines.iter_mut().filter(|engine| engine.batch_end == Some(now)) {
            engine.end_batch(now, &mut self.replies);
            match stall_end {
                Some(_) => engine.batch_end = stall_end,
                None => engine.start_batch(now, quiet_until, &mut self.replies),
            }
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
        let (mut all, mut caches) = (Work::default(), Vec::new());
        for (work, cache) in self.engines.into_iter().map(Engine::finish) {
            all.prompt_tokens += work.prompt_tokens;
            all.aborted_prompt_tokens += work.aborted_prompt_tokens;
            caches.push(cache);
        }
        (all, caches)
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
        while let Some((_, sequence)) = self.delayed.pop_front_if(|(at, _)| *at <= now)
            && let Some(engine) = self.engines.iter_mut().min_by_key(load)
        {
            engine.enqueue(now, sequence);
        }
    }
}
