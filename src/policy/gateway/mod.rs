//! The gateway between the clients and the server: coalescing, admission, cancellation and retries.
//!
//! A *job* is one piece of work for the server. Requests listen to it, and executions carry it out.
//! With no `[gateway]`, each request is one job of one execution, and nothing is held back.

mod breaker;
mod bucket;
mod coalescing;
mod executions;
mod limits;
mod messages;
mod queue;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::Duration;

pub use messages::{Demand, Out, Request};

use super::retry::{Stacks, Task};
use super::{Event, Router};
use crate::config::{Cancel, GatewayRule, Order};
use crate::terms::{Dice, Ending, Gauges, Hint, Outcome, Priority, Served, Shed};
use crate::units::Time;
use breaker::Breaker;
use executions::Execution;
use limits::{Limits, Room, ServiceTime};
use queue::Queue;

pub struct Gateway<T> {
    rule: GatewayRule,
    /// Whether a reply is held back until its first token. That is so whenever there is a
    /// `[gateway]`.
    holds_headers: bool,
    /// Whether the clients are told not to retry a failure.
    owns_retries: bool,
    dice: Dice,
    jobs: HashMap<u64, Job<T>>,
    jobs_made: u64,
    /// The job that each open request listens to, and whether it attached.
    listeners: HashMap<u64, (u64, bool)>,
    by_identity: HashMap<u64, u64>,
    by_content: HashMap<u64, u64>,
    timers: BTreeSet<(Time, u64)>,
    bucket_wake: Option<Time>,
    queue: Queue,
    limits: Limits,
    breaker: Breaker,
    router: Router,
    service: ServiceTime,
    class_service: HashMap<usize, ServiceTime>,
    retries: Stacks<()>,
    executions: HashMap<u64, Execution>,
    /// When each execution that has no token yet was sent.
    tokenless: BTreeMap<u64, Time>,
    pub out: VecDeque<Out<T>>,
}

struct Job<T> {
    request: Request<T>,
    arrived: Time,
    stage: Stage,
    listeners: BTreeSet<u64>,
    /// The identities that lead to this job.
    calls: Vec<u64>,
    /// The job's latest execution.
    execution: Option<u64>,
    /// The replica of the job's last execution, which a retry avoids.
    failed_at: Option<usize>,
    has_token: bool,
    /// The tokens that were taken from the bucket for an execution that has not ended.
    reserved: u64,
    cancel_at: Option<Time>,
    timer: Option<Time>,
}

#[derive(Clone, Copy)]
enum Stage {
    /// The job is queued. `until` says when and why it will be shed.
    Waiting { until: Option<(Time, Shed)> },
    /// The job holds a slot.
    Running { since: Time },
    /// The job's answer is complete, and is kept for a retry to fetch.
    Kept { until: Time },
}

impl<T: Clone> Gateway<T> {
    pub fn new(rule: Option<&GatewayRule>, owns_retries: bool, router: Router, dice: Dice) -> Self {
        let holds_headers = rule.is_some();
        let mut rule = rule.cloned().unwrap_or_default();
        rule.retry.timeout = rule.retry.timeout.filter(|_| holds_headers);
        Self {
            retries: Stacks::new(vec![rule.retry.clone()], vec![vec![0]], dice.another(1)),
            router: router.by(rule.route),
            rule,
            holds_headers,
            owns_retries,
            dice: dice.another(2),
            jobs: HashMap::new(),
            jobs_made: 0,
            listeners: HashMap::new(),
            by_identity: HashMap::new(),
            by_content: HashMap::new(),
            timers: BTreeSet::new(),
            bucket_wake: None,
            queue: Queue::default(),
            limits: Limits::default(),
            breaker: Breaker::default(),
            service: ServiceTime::default(),
            class_service: HashMap::new(),
            executions: HashMap::new(),
            tokenless: BTreeMap::new(),
            out: VecDeque::new(),
        }
    }

    /// Whether any work waits or runs. Kept answers are not work.
    pub fn is_busy(&self) -> bool {
        self.open_jobs() > 0
    }

    /// Returns the number of running jobs and the number of queued jobs.
    pub fn load(&self) -> (u64, u64) {
        (self.limits.running(), self.queue.depth(Priority::BestEffort))
    }

    fn open_jobs(&self) -> u64 {
        let (running, waiting) = self.load();
        running + waiting
    }

    pub fn router(&self) -> &Router {
        &self.router
    }

    /// Handles an event about the server. For `Wake` and `Stop`, the driver calls `wake` and
    /// `stop`.
    pub fn hear(&mut self, now: Time, event: Event) {
        match event {
            Event::Progress { execution, at, progress } => {
                self.progress(now, execution, at, progress)
            }
            Event::Overflowed { execution } => self.overflowed(execution),
            Event::Answered { execution, at, ending, report } => {
                self.answered(now, execution, at, ending, report)
            }
            Event::Read(gauges) => self.read(now, gauges),
            Event::Probed { replica, health } => {
                self.router.probed(now, replica, health, self.open_jobs())
            }
            Event::Wake | Event::Stop => {}
        }
    }

    pub fn next_wake(&self) -> Option<Time> {
        let own = self.timers.first().map(|&(at, _)| at);
        [own, self.bucket_wake, self.retries.next_wake()].into_iter().flatten().min()
    }

    pub fn request(&mut self, now: Time, id: u64, request: Request<T>) {
        if let Some(job) = self.job_to_join(&request, now) {
            return self.attach(now, id, job, request.identity);
        }
        let (job, priority, tokens) =
            (self.jobs_made, request.demand.priority, request.demand.prompt_tokens);
        self.jobs_made += 1;
        self.watch(now);
        self.by_identity.extend(self.rule.coalesce.then_some((request.identity, job)));
        self.by_content.extend(self.rule.coalesce_identical.and(request.content).zip(Some(job)));
        self.listeners.insert(id, (job, false));
        let until = self.longest_wait(&request, now);
        let new = Job {
            calls: vec![request.identity],
            request,
            arrived: now,
            stage: Stage::Waiting { until },
            listeners: BTreeSet::from([id]),
            execution: None,
            failed_at: None,
            has_token: false,
            reserved: 0,
            cancel_at: None,
            timer: None,
        };
        self.jobs.insert(job, new);
        if let Some(Err(open_for)) =
            self.rule.breaker.map(|rule| self.breaker.admit(&rule, job, priority, now))
        {
            return self.shed(job, now, Shed::BreakerOpen, open_for);
        }
        self.queue.push(job, priority, tokens);
        self.dispatch(now, now);
        if !matches!(self.jobs.get(&job).map(|job| job.stage), Some(Stage::Waiting { .. })) {
            return;
        }
        // A job that could never fit in the queue must not push the others out before it goes.
        let is_too_large = self.rule.max_queue_tokens.is_some_and(|most| tokens > most)
            && !self.rule.backpressure.contains(&priority);
        let late = until.filter(|&(until, _)| now + self.expected_wait(priority, now) > until);
        match late.map(|(_, why)| why).or(is_too_large.then_some(Shed::QueueFull)) {
            Some(why) => self.shed(job, now, why, Duration::ZERO),
            None => self.rearm(job),
        }
        while let Some(surplus) = self.queue.surplus(&self.rule) {
            self.shed(surplus, now, Shed::QueueFull, Duration::ZERO);
        }
        // A job that was shed may have blocked smaller jobs behind it.
        self.dispatch(now, now);
    }

    pub fn hang_up(&mut self, now: Time, request: u64, at: Time, outcome: Outcome) -> Served {
        let served = self.served(request);
        let Some((id, _)) = self.listeners.remove(&request) else { return served };
        let Some(job) = self.jobs.get_mut(&id) else { return served };
        job.listeners.remove(&request);
        if job.listeners.is_empty() {
            // A job under backpressure has not been accepted yet, so it is cancelled with no grace
            // period.
            let is_held = matches!(job.stage, Stage::Waiting { .. })
                && self.rule.backpressure.contains(&job.request.demand.priority);
            match if is_held { Cancel::After(Duration::ZERO) } else { self.rule.cancel } {
                Cancel::After(Duration::ZERO) => self.cancel(now, id, at, outcome),
                Cancel::After(grace) => job.cancel_at = Some(at + grace),
                Cancel::Never => {}
            }
            self.rearm(id);
            self.dispatch(now, at);
        }
        served
    }

    pub fn read(&mut self, now: Time, gauges: Gauges) {
        self.limits.read(&self.rule, gauges, now);
        self.rule.breaker.iter().for_each(|rule| self.breaker.read(rule, gauges, now));
        self.watch(now);
        self.dispatch(now, now);
    }

    /// Handles the earliest timer.
    pub fn wake(&mut self, now: Time) {
        let Some(at) = self.next_wake() else { return };
        if self.retries.next_wake() == Some(at) {
            self.retries.wake(now);
            self.follow_retries(now);
        } else if let Some(&(_, id)) = self.timers.first().filter(|&&(due, _)| due == at) {
            match self.jobs[&id].stage {
                Stage::Waiting { until: Some((until, why)) } if until == at => {
                    self.shed(id, at, why, Duration::ZERO);
                }
                _ => self.cancel(now, id, at, Outcome::TimedOut),
            }
        }
        self.dispatch(now, at);
    }

    /// Ends all work. Open requests get no answer.
    pub fn stop(&mut self, now: Time, at: Time) {
        let mut jobs: Vec<u64> = self.jobs.keys().copied().collect();
        jobs.sort_unstable();
        jobs.into_iter().for_each(|job| self.cancel(now, job, at, Outcome::Unfinished));
        self.bucket_wake = None;
    }

    pub fn served(&self, request: u64) -> Served {
        let listening = self.listeners.get(&request);
        let job = listening.and_then(|&(job, attached)| Some((self.jobs.get(&job)?, attached)));
        job.map_or_else(Served::default, |(job, attached)| job.served(attached, None))
    }

    /// Returns when a new job would be shed from the queue, and why.
    fn longest_wait(&self, request: &Request<T>, at: Time) -> Option<(Time, Shed)> {
        let is_held = self.rule.backpressure.contains(&request.demand.priority);
        let limit = self.rule.max_queue_wait.filter(|_| !is_held);
        let waited_out = limit.map(|most| (at + most, Shed::WaitTooLong));
        let service = self.class_service.get(&request.class).map(|service| service.ample());
        let late = request.deadline.filter(|_| self.rule.drop_late).map(|deadline| {
            (deadline.saturating_sub(service.unwrap_or_default()).max(at), Shed::TooLate)
        });
        waited_out.into_iter().chain(late).min()
    }

    /// Estimates the wait of the job that was just queued. Returns zero under newest-first, where
    /// later arrivals decide the wait.
    fn expected_wait(&self, priority: Priority, at: Time) -> Duration {
        let ahead = if self.rule.order == Order::Fifo { self.queue.depth(priority) - 1 } else { 0 };
        self.service.mean.mul_f64(ahead as f64 / self.limits.slots(&self.rule, at) as f64)
    }

    fn dispatch(&mut self, now: Time, at: Time) {
        self.bucket_wake = None;
        while let Some(id) = self.queue.next(self.rule.order)
            && let Some(job) = self.jobs.get_mut(&id)
        {
            let (demand, streams) = (job.request.demand, job.request.streams);
            match self.limits.room_for(&self.rule, demand, at) {
                Room::Now => {}
                Room::At(filled) => return self.bucket_wake = Some(filled),
                Room::None => return,
            }
            self.queue.remove(id, demand.priority);
            self.limits.occupy(demand, at);
            if let Some(rate) = self.rule.token_rate {
                job.reserved = self.limits.bucket.reserve(rate, demand, at);
            }
            job.stage = Stage::Running { since: at };
            self.rearm(id);
            self.retries.start(now, at, Task { id, stack: 0, streams, payload: () });
            self.follow_retries(now);
        }
    }

    fn watch(&mut self, at: Time) {
        let Some(rule) = &self.rule.breaker else { return };
        let oldest = self.tokenless.values().next().map(|&sent| at.saturating_sub(sent));
        let waiting = self.tokenless.len() as u64 + self.queue.depth(Priority::BestEffort);
        self.breaker.watch(rule, at, waiting, oldest.unwrap_or_default());
    }

    /// Refuses a job with a 503. The retry hint is jittered here, because clients add no jitter to
    /// it and would all come back together.
    fn shed(&mut self, job: u64, at: Time, why: Shed, not_before: Duration) {
        let wait = not_before + self.rule.retry_hint.mul_f64(1.0 + self.dice.roll(job).unit());
        let hint = Hint { retry_after: Some(wait), should_retry: None };
        self.answer(job, at, Ending::Status { code: 503, hint }, Some(why));
        self.remove(job, at);
    }

    fn answer(&mut self, id: u64, at: Time, mut ending: Ending, shed: Option<Shed>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if self.holds_headers && !job.has_token {
            ending = ending.as_status();
        }
        if let (true, Ending::Status { hint, .. }) = (self.owns_retries, &mut ending) {
            hint.should_retry = Some(false);
        }
        for request in std::mem::take(&mut job.listeners) {
            let attached = self.listeners.remove(&request).is_some_and(|(_, attached)| attached);
            let served = job.served(attached, shed);
            self.out.push_back(Out::Answer { request, at, ending, served });
        }
    }

    /// Answers a running job once the gateway has finished retrying it.
    fn finish(&mut self, id: u64, at: Time, ending: Ending) {
        self.answer(id, at, ending, None);
        if let Some(rule) = &self.rule.breaker {
            self.breaker.job_settled(rule, id, at, ending == Ending::Completed);
        }
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if let (Ending::Completed, Stage::Running { since }) = (ending, job.stage) {
            self.service.add(at.saturating_sub(since));
            self.class_service.entry(job.request.class).or_default().add(at.saturating_sub(since));
            // The answer is kept even if it was delivered, because the listener may be an abandoned
            // attempt.
            if job.calls.iter().any(|identity| self.by_identity.get(identity) == Some(&id)) {
                self.limits.release(job.request.demand);
                (job.stage, job.cancel_at) =
                    (Stage::Kept { until: at + self.rule.keep_answer }, None);
                return self.rearm(id);
            }
        }
        self.remove(id, at);
    }

    fn cancel(&mut self, now: Time, job: u64, at: Time, outcome: Outcome) {
        self.retries.cancel(job, at, outcome);
        self.follow_retries(now);
        self.remove(job, at);
    }

    fn remove(&mut self, id: u64, at: Time) {
        self.close_to_joiners(id);
        let Some(job) = self.jobs.remove(&id) else { return };
        let demand = job.request.demand;
        match job.stage {
            Stage::Waiting { .. } => self.queue.remove(id, demand.priority),
            Stage::Running { .. } => self.limits.release(demand),
            Stage::Kept { .. } => {}
        }
        if let Some(rate) = self.rule.token_rate {
            self.limits.bucket.refund(rate, job.reserved);
        }
        if let (Some(rule), Stage::Running { .. }) = (&self.rule.breaker, job.stage) {
            self.breaker.job_settled(rule, id, at, false);
        }
        self.out.extend(job.execution.map(|execution| Out::Forget { execution }));
        if let Some(timer) = job.timer {
            self.timers.remove(&(timer, id));
        }
    }

    /// Makes `timers` match the job's stage.
    fn rearm(&mut self, id: u64) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let own = match job.stage {
            Stage::Waiting { until } => until.map(|(until, _)| until),
            Stage::Running { .. } => None,
            Stage::Kept { until } => Some(until),
        };
        let due = own.into_iter().chain(job.cancel_at).min();
        if let Some(at) = std::mem::replace(&mut job.timer, due) {
            self.timers.remove(&(at, id));
        }
        self.timers.extend(due.map(|at| (at, id)));
    }
}

impl<T> Job<T> {
    fn served(&self, attached: bool, shed: Option<Shed>) -> Served {
        Served { execution: self.execution, attached, since: self.arrived, shed }
    }
}
