//! Drives the core: connects the requests that wait to the executions that answer them.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use axum::http::{Response, StatusCode};
use tokio::sync::oneshot;
use tokio::task::AbortHandle;

use super::calls::{Attempt, Calls};
use super::recording::Arrived;
use super::reply_buffer::{Playback, ReplyBuffer};
use super::request_summary::RequestSummary;
use super::upstream_execution::{AdmittedRequest, UpstreamExecution};
use super::{ALLOWANCE_BYTES, Proxy, Settings, http, lock};
use crate::api::{ObserverSettings, ReplyObserver};
use crate::error::Result;
use crate::policy::{Demand, Event, Gateway, Out, Request, Router};
use crate::schedule::Schedule;
use crate::terms::{Ending, Hint, Outcome, Served};
use crate::units::Time;

/// A call is remembered for at least this long, which exceeds the default backoff of common clients
/// and job queues.
const LEAST_RETRY_WINDOW: Duration = Duration::from_secs(300);

/// The core hears of a stream's bytes at least this often, and ten times within its own timeout.
/// That is how it tells a busy upstream from a frozen one.
const COARSEST_GRAIN: Duration = Duration::from_secs(1);

pub struct GatewayDriver {
    pub core: Gateway<Arc<AdmittedRequest>>,
    calls: Calls,
    listeners: HashMap<u64, Listener>,
    requests: u64,
    executions: HashMap<u64, (Arc<UpstreamExecution>, AbortHandle)>,
    /// The hasher has a random key, so that a client cannot craft a request whose 64-bit hash
    /// matches another's.
    hasher: RandomState,
    observer_settings: ObserverSettings,
    /// The time until which the timer task sleeps.
    armed: Option<Time>,
}

struct Listener {
    work: Arc<AdmittedRequest>,
    attempt: Attempt,
    /// The sender is taken when the reply begins.
    reply: Option<oneshot::Sender<Reply>>,
    arrived: Time,
}

pub enum Reply {
    Played(Response<Playback>),
    Failed { status: StatusCode, words: String, hint: Hint },
}

impl Proxy {
    /// Locks the driver and runs `act`. Timers that are due run first, and the core's output is
    /// carried out afterwards. Every change to the core must go through here.
    pub(super) fn with_driver<T>(
        self: &Arc<Self>,
        act: impl FnOnce(&mut GatewayDriver, &Arc<Self>, Time) -> T,
    ) -> T {
        let driver = &mut *lock(&self.driver);
        let now = self.now();
        driver.calls.expire(now);
        driver.relay(self, now);
        while driver.core.next_wake().is_some_and(|due| due <= now) {
            driver.core.wake(now);
            driver.relay(self, now);
        }
        let result = act(driver, self, now);
        driver.relay(self, now);
        while self.replays.left() < ALLOWANCE_BYTES / 4 && driver.core.drop_oldest_answer(now) {
            driver.relay(self, now);
        }
        if driver.next_wake().is_some_and(|due| driver.armed.is_none_or(|armed| due < armed)) {
            self.rearm.notify_one();
        }
        result
    }

    pub(super) fn tell(self: &Arc<Self>, events: impl IntoIterator<Item = Event>) {
        for event in events {
            self.with_driver(|driver, _, now| driver.core.hear(now, event));
        }
    }

    pub(super) fn has_choice(&self) -> bool {
        self.settings.upstreams.len() > 1
    }
}

pub async fn run_timers(proxy: Arc<Proxy>) {
    loop {
        let due = proxy.with_driver(|driver, _, _| {
            driver.armed = driver.next_wake();
            driver.armed
        });
        let rearmed = proxy.rearm.notified();
        match due {
            Some(due) => drop(tokio::time::timeout_at((proxy.clock + due).into(), rearmed).await),
            None => rearmed.await,
        }
    }
}

impl GatewayDriver {
    pub fn new(settings: &Settings) -> Result<Self> {
        let Settings { policy, workload, .. } = settings;
        let router = match settings.serving {
            Some(_) => Router::all_serving(1),
            None => {
                Router::new(settings.routing, settings.upstreams.iter().map(|one| one.is_spare))
            }
        };
        let schedule = Schedule::new(workload, None, &vec![1; workload.classes.len()])?;
        let (rule, dice) = (policy.gateway.as_ref(), schedule.dice(schedule.repeats[0]));
        let keep_answer = rule.map(|rule| rule.keep_answer).unwrap_or_default();
        let of_timeout = rule.and_then(|rule| rule.retry.timeout).map(|timeout| timeout / 10);
        let grains = [policy.byte_grain(&[]), of_timeout, Some(COARSEST_GRAIN)];
        Ok(Self {
            core: Gateway::new(rule, policy.is_owned_by_gateway(), router, dice),
            calls: Calls::new(keep_answer.max(LEAST_RETRY_WINDOW)),
            listeners: HashMap::new(),
            requests: 0,
            executions: HashMap::new(),
            hasher: RandomState::new(),
            observer_settings: ObserverSettings {
                keep_text: workload.store_text,
                keep_replay: false,
                byte_grain: grains.into_iter().flatten().min(),
            },
            armed: None,
        })
    }

    /// Returns the request's number, for `hang_up`. The work's `call` is filled in here.
    pub fn request(
        &mut self,
        proxy: &Proxy,
        now: Time,
        mut work: AdmittedRequest,
        arrived: Option<Arrived>,
        reply: oneshot::Sender<Reply>,
    ) -> u64 {
        let RequestSummary { id, content, streams, api, prompt_tokens, max_tokens, .. } =
            &work.summary;
        let text_bytes = arrived.as_ref().map_or(0, |arrived| arrived.text_bytes);
        let attempt = self.calls.arrive(now, work.summary.call_key(), id.is_some(), text_bytes);
        let class = &proxy.settings.workload.classes[work.class];
        let usual_limit = if api.generates_tokens() { class.max_tokens } else { 0 };
        let demand = Demand {
            priority: class.priority,
            prompt_tokens: *prompt_tokens,
            max_tokens: max_tokens.unwrap_or(usual_limit),
        };
        // A reply that is not decoded counts as a stream, because each byte is passed on at once
        // and cannot be taken back for a retry.
        let (content, streams) =
            (Some(self.hasher.hash_one(content)), *streams || !api.is_decoded());
        work.call = attempt.call;
        let work = Arc::new(work);
        proxy.metrics.arrived(class, attempt.number);
        if let Some((recording, arrived)) = proxy.recording.as_ref().zip(arrived) {
            recording.attempt_began(now, &work, attempt, arrived);
        }
        self.requests += 1;
        let listener = Listener { work: work.clone(), attempt, reply: Some(reply), arrived: now };
        self.listeners.insert(self.requests, listener);
        // Without an id, an identical request that comes after the deadline may well be a new call.
        // It gets a new deadline, or it would be refused as too late for as long as it kept coming.
        let deadline = class.deadline.map(|deadline| match attempt.call_began + deadline {
            due if due <= now && work.summary.id.is_none() => now + deadline,
            due => due,
        });
        let request = Request {
            identity: attempt.call,
            content,
            class: work.class,
            prefix: Some(work.summary.prefix),
            demand,
            deadline,
            streams,
            payload: work,
        };
        self.core.request(now, self.requests, request);
        self.requests
    }

    /// Takes note that a client has left. It does nothing if the request has been answered.
    pub fn hang_up(&mut self, proxy: &Proxy, now: Time, request: u64) {
        // A client does not say why it leaves, but the usual reason is its timeout.
        let was_cut_off =
            proxy.serving.as_ref().is_some_and(|serving| serving.is_disconnected(now));
        let outcome = if was_cut_off { Outcome::Error } else { Outcome::TimedOut };
        if self.listeners.contains_key(&request) {
            let served = self.core.hang_up(now, request, now, outcome);
            self.end_attempt(proxy, now, request, outcome, served);
        }
    }

    /// Ends all work, and returns the most calls that were ever open at once.
    pub fn stop(&mut self, proxy: &Arc<Proxy>, now: Time) -> u64 {
        for request in self.listeners.keys().copied().collect::<Vec<_>>() {
            self.end_attempt(proxy, now, request, Outcome::Unfinished, self.core.served(request));
        }
        self.core.stop(now, now);
        self.calls.expire(Time::MAX);
        self.calls.peak_open
    }

    fn next_wake(&self) -> Option<Time> {
        self.core.next_wake().into_iter().chain(self.calls.next_wake()).min()
    }

    fn relay(&mut self, proxy: &Arc<Proxy>, now: Time) {
        loop {
            if let Some(out) = self.core.out.pop_front() {
                self.follow(proxy, now, out);
            } else if let Some(call) = self.calls.forgotten.pop() {
                self.core.forget_call(now, call);
                proxy.recording.iter().for_each(|recording| recording.call_ended(call));
            } else {
                return;
            }
        }
    }

    fn follow(&mut self, proxy: &Arc<Proxy>, now: Time, out: Out<Arc<AdmittedRequest>>) {
        match out {
            Out::Execute { execution, replica, payload: work, is_retry } => {
                let wants_replay = proxy.settings.policy.replays_answers();
                let (buffer, is_kept) =
                    ReplyBuffer::new(wants_replay, &proxy.replays, &proxy.unread);
                if !is_kept {
                    self.core.hear(now, Event::Overflowed { execution });
                }
                let RequestSummary { api, streams, .. } = work.summary;
                let observer =
                    ReplyObserver::new(execution, api, now, streams, self.observer_settings);
                let sent = Arc::new(UpstreamExecution {
                    execution,
                    work,
                    is_retry,
                    observer,
                    buffer,
                    replica: Default::default(),
                });
                let task = tokio::spawn(sent.clone().run(proxy.clone(), replica));
                self.executions.insert(execution, (sent, task.abort_handle()));
            }
            Out::Close { execution, at, outcome } => {
                let Some((sent, task)) = self.executions.get(&execution) else { return };
                if !sent.observer.has_ended() {
                    task.abort();
                    sent.buffer.end(false);
                }
                if outcome == Outcome::Completed {
                    lock(&sent.work.request).take();
                }
                if lock(&sent.replica).is_some() {
                    proxy.metrics.execution_ended(outcome);
                    if let Some(recording) = &proxy.recording {
                        recording.execution_ended(sent, at, outcome);
                    }
                }
            }
            Out::Forget { execution } => drop(self.executions.remove(&execution)),
            Out::Progress { request, .. } => {
                // A kept answer has no listeners, and its `Answer` follows at once.
                let Some(sent) = self.sent(self.core.served(request)) else { return };
                self.begin_reply(proxy, now, request, || played(&sent));
            }
            Out::Answer { request, at, ending, served } => {
                let sent = self.sent(served);
                // The stand-alone gateway reserves `timed_out` for a client that hangs up.
                let outcome = match ending {
                    Ending::TimedOut => Outcome::BrokenStream,
                    _ => ending.outcome(),
                };
                let make_reply = || final_reply(sent.as_deref(), ending, served, now);
                self.begin_reply(proxy, now, request, make_reply);
                self.end_attempt(proxy, at, request, outcome, served);
            }
        }
    }

    fn sent(&self, served: Served) -> Option<Arc<UpstreamExecution>> {
        self.executions.get(&served.execution?).map(|(sent, _)| sent.clone())
    }

    fn begin_reply(
        &mut self,
        proxy: &Proxy,
        now: Time,
        request: u64,
        make: impl FnOnce() -> Option<Reply>,
    ) {
        let Some(listener) = self.listeners.get_mut(&request) else { return };
        let Some(sender) = listener.reply.take() else { return };
        // If the sender is dropped without a reply, the client is told that the gateway is out of
        // memory.
        let Some(reply) = make() else { return };
        if matches!(&reply, Reply::Played(response) if response.status().is_success()) {
            proxy.metrics.reply_began(now.saturating_sub(listener.arrived));
        }
        let _ = sender.send(reply);
    }

    fn end_attempt(
        &mut self,
        proxy: &Proxy,
        at: Time,
        request: u64,
        outcome: Outcome,
        served: Served,
    ) {
        let Some(Listener { work, attempt, arrived, .. }) = self.listeners.remove(&request) else {
            return;
        };
        proxy.metrics.attempt_ended(&proxy.settings.workload.classes[work.class], outcome, served);
        if let Some(recording) = &proxy.recording {
            let (at, sent) = (at.max(arrived), self.sent(served));
            recording.attempt_ended(&work, attempt, at, outcome, served, sent.as_deref());
        }
        self.calls.leave(at, attempt.call, outcome.is_answer());
    }
}

fn played(sent: &UpstreamExecution) -> Option<Reply> {
    sent.buffer.listen().map(Reply::Played)
}

/// Builds the reply for a client that has received nothing yet. An upstream's own error is passed
/// on unchanged.
fn final_reply(
    sent: Option<&UpstreamExecution>,
    ending: Ending,
    served: Served,
    now: Time,
) -> Option<Reply> {
    let Ending::Status { code, hint } = ending.as_status() else { return played(sent?) };
    let status = StatusCode::from_u16(code).unwrap_or(StatusCode::BAD_GATEWAY);
    let sent = sent.filter(|_| served.shed.is_none());
    if let Some(sent) = sent.filter(|sent| sent.buffer.status() == Some(status)) {
        let mut response = sent.buffer.listen()?;
        http::add_hint(response.headers_mut(), Hint { retry_after: None, ..hint });
        return Some(Reply::Played(response));
    }
    let complaint = sent.and_then(|sent| sent.observer.observed(now, &sent.work.secrets).error);
    let words = match served.shed {
        Some(why) => format!("refused, as {}", why.words()),
        None => complaint.unwrap_or("the upstream did not answer in time".to_owned()),
    };
    Some(Reply::Failed { status, words, hint })
}
