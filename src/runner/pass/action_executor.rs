//! Carries out the core's actions, and keeps what is open until it can be recorded.

use std::collections::HashMap;

use super::answers::{Answers, Past};
use super::{Cutoff, Pass, PassEvent};
use crate::api::stream::{ObserverSettings, ReplyObserver};
use crate::config::{Class, Destination};
use crate::error::Result;
use crate::policy::{Action, Engine, Event};
use crate::quality::Answer;
use crate::record::Straggler;
use crate::record::{AttemptRecord, CallContext, CallRecord, ExecutionRecord, Observed, Place};
use crate::schedule::Arrival;
use crate::secrets::Secrets;
use crate::terms::{Api, Outcome, Served};
use crate::units::{Time, micros};

/// A server, real or simulated. It feeds each execution's reply into its observer.
pub trait Upstream {
    fn send(
        &mut self,
        now: Time,
        execution: u64,
        destination: &Destination,
        arrival: Arrival,
        past: Past,
        observer: ReplyObserver,
    );
    /// Hangs up, if the answer is still coming.
    fn close(&mut self, now: Time, execution: u64, observer: &ReplyObserver);
}

pub struct ActionExecutor<'a> {
    pass: &'a Pass<'a>,
    secrets: Secrets,
    settings: ObserverSettings,
    /// The attempts of each open call, in the order that they began.
    calls: HashMap<u64, Vec<Attempt>>,
    stragglers: HashMap<u64, Straggler>,
    executions: HashMap<u64, Execution>,
    /// Where each open call was last sent, for a call that no attempt of its own decides.
    latest_replicas: HashMap<u64, usize>,
    answers: Answers,
    cutoff: Option<Cutoff>,
}

struct Attempt {
    id: u64,
    record: AttemptRecord,
    seen: Option<Observed>,
    answer: Option<Answer>,
    replica: Option<usize>,
}

struct Execution {
    observer: ReplyObserver,
    destination: Destination,
    arrival: Arrival,
    is_retry: bool,
    made: Time,
}

impl<'a> ActionExecutor<'a> {
    pub fn new(pass: &'a Pass<'a>, secrets: Secrets) -> Self {
        let settings = ObserverSettings {
            keep_text: pass.is_measured && pass.target.job.workload.store_text,
            keep_replay: pass.policy.replays_answers(),
            byte_grain: pass.policy.byte_grain(pass.classes),
        };
        Self {
            pass,
            secrets,
            settings,
            calls: HashMap::new(),
            stragglers: HashMap::new(),
            executions: HashMap::new(),
            latest_replicas: HashMap::new(),
            answers: Answers::default(),
            cutoff: pass.cutoff.clone(),
        }
    }

    /// Every action is carried out, and every event is passed on, even if `sink` fails on one.
    pub fn step(
        &mut self,
        engine: &mut Engine,
        now: Time,
        event: Event,
        upstream: &mut impl Upstream,
        sink: impl FnMut(PassEvent) -> Result<()>,
    ) -> Result<()> {
        let actions = engine.step(now, event).into_iter();
        let mut pass_events: Vec<_> =
            actions.filter_map(|action| self.carry_out(now, action, upstream)).collect();
        let mut calls = pass_events.iter().filter_map(|event| match event {
            PassEvent::Call(call, _) if !event.is_carried() => Some(call),
            _ => None,
        });
        if self.cutoff.take_if(|cutoff| calls.any(|call| cutoff.add(call))).is_some() {
            let actions = engine.end_arrivals(now).into_iter();
            pass_events.extend(actions.filter_map(|action| self.carry_out(now, action, upstream)));
        }
        pass_events
            .push(PassEvent::Open { all: engine.open_calls(), let_out: engine.calls_let_out() });
        pass_events.into_iter().map(sink).reduce(Result::and).unwrap_or(Ok(()))
    }

    fn carry_out(
        &mut self,
        now: Time,
        action: Action,
        upstream: &mut impl Upstream,
    ) -> Option<PassEvent> {
        match action {
            Action::Attempt { attempt: id, arrival, due, retried_by, is_straggler, attached } => {
                let record = AttemptRecord {
                    attached,
                    ..AttemptRecord::begun(micros(due), micros(now), retried_by)
                };
                match is_straggler {
                    true => drop(self.stragglers.insert(
                        id,
                        Straggler {
                            place: self.place(arrival),
                            attempt: record,
                            replica: None,
                            model: self.model_of(arrival),
                        },
                    )),
                    false => self.calls.entry(arrival.call).or_default().push(Attempt {
                        id,
                        record,
                        seen: None,
                        answer: None,
                        replica: None,
                    }),
                }
            }
            Action::AttemptEnded { attempt: id, call, at, outcome, served } => {
                served.execution.into_iter().for_each(|execution| self.withhold_texts(execution));
                let has_gateway = self.pass.policy.gateway.is_some();
                let execution =
                    served.execution.and_then(|execution| self.executions.get(&execution));
                let end = |record: &mut AttemptRecord| {
                    end_attempt(record, at, outcome, served, has_gateway, execution, &self.secrets)
                };
                let replica =
                    execution.and_then(|one| self.pass.target.recorded(&one.destination).0);
                if let Some(mut straggler) = self.stragglers.remove(&id) {
                    straggler.replica = replica;
                    end(&mut straggler.attempt);
                    return Some(PassEvent::Straggler(straggler.into()));
                }
                let attempt =
                    self.calls.get_mut(&call)?.iter_mut().rev().find(|attempt| attempt.id == id)?;
                attempt.seen = end(&mut attempt.record);
                attempt.replica = replica;
                let is_answered = outcome.is_answer();
                attempt.answer = execution.filter(|_| is_answered).map(|one| one.observer.answer());
            }
            Action::Execute { execution, replica, arrival, is_retry } => {
                self.send(now, execution, replica, (arrival, is_retry), upstream)
            }
            Action::Reroute { execution, replica } => {
                let Execution { observer, arrival, is_retry, .. } =
                    self.executions.remove(&execution)?;
                upstream.close(now, execution, &observer);
                self.send(now, execution, replica, (arrival, is_retry), upstream);
            }
            Action::ExecutionEnded { execution, at, outcome } => {
                self.withhold_texts(execution);
                let Execution { observer, destination, arrival, is_retry, .. } =
                    self.executions.get(&execution)?;
                let (replica, model) = self.pass.target.recorded(destination);
                upstream.close(now, execution, observer);
                return Some(PassEvent::Execution(Box::new(ExecutionRecord {
                    place: self.place(*arrival),
                    execution,
                    max_tokens: self.pass.target.job.prompts.prompts[arrival.prompt].max_tokens(),
                    replica,
                    model,
                    gateway_retry: *is_retry,
                    estimated_prompt_tokens: self.pass.target.job.prompts.prompts[arrival.prompt]
                        .tokens_after(arrival.carried_tokens),
                    outcome,
                    observed: observer.observed(at, &self.secrets).of_execution(),
                })));
            }
            Action::Forget { execution } => drop(self.executions.remove(&execution)),
            Action::CallEnded { arrival, at, outcome, attempt, status } => {
                return Some(self.end_call(arrival, at, outcome, attempt, status));
            }
            Action::PhaseEnded { phase, at } => return Some(PassEvent::PhaseEnded { phase, at }),
            Action::Settled { by_calls } => return Some(PassEvent::Settled { by_calls }),
        }
        None
    }

    fn send(
        &mut self,
        now: Time,
        execution: u64,
        replica: usize,
        (arrival, is_retry): (Arrival, bool),
        upstream: &mut impl Upstream,
    ) {
        let (pass, Class { api, streams, .. }) = (self.pass, &self.pass.classes[arrival.class]);
        let is_simulated = pass.target.server().is_none();
        // A simulated server writes every answer of tokens in the shape of chat.
        let shape = if is_simulated && api.generates_tokens() { Api::Chat } else { *api };
        let observer = ReplyObserver::new(execution, shape, now, *streams, self.settings);
        if is_simulated && !pass.needs_gaps() {
            observer.skip_gaps();
        } else if !is_simulated && !api.generates_tokens() {
            observer.expect_results(pass.target.job.prompts.results(arrival.prompt, *api));
        }
        let destination = pass.destination(arrival, replica);
        if let Some(replica) = pass.target.recorded(&destination).0
            && self.calls.contains_key(&arrival.call)
        {
            self.latest_replicas.insert(arrival.call, replica);
        }
        upstream.send(
            now,
            execution,
            &destination,
            arrival,
            self.answers.before(arrival),
            observer.clone(),
        );
        self.executions
            .insert(execution, Execution { observer, destination, arrival, is_retry, made: now });
    }

    /// Keeps the prompt out of an error message that quotes it. A simulated server quotes nothing.
    fn withhold_texts(&self, execution: u64) {
        let Some(Execution { observer, arrival, .. }) = self.executions.get(&execution) else {
            return;
        };
        let prompt = |_| self.pass.prompt(*arrival, self.answers.before(*arrival)).canonical();
        observer.withhold_texts(&self.secrets, || {
            self.pass.target.server().map(prompt).unwrap_or_default()
        });
    }

    fn model_of(&self, arrival: Arrival) -> Option<String> {
        self.pass.target.recorded(&self.pass.destination(arrival, 0)).1
    }

    fn place(&self, arrival: Arrival) -> Place {
        Place {
            repeat: self.pass.repeat,
            call: arrival.call,
            phase: self.pass.schedule.phases[arrival.phase].name.clone(),
            class: self.pass.classes[arrival.class].name.clone(),
        }
    }

    fn end_call(
        &mut self,
        arrival: Arrival,
        at: Time,
        outcome: Outcome,
        last: Option<u64>,
        status: Option<(u16, Option<String>)>,
    ) -> PassEvent {
        let mut attempts = self.calls.remove(&arrival.call).unwrap_or_default();
        for Attempt { record, .. } in attempts.iter_mut().filter(|attempt| attempt.record.abandoned)
        {
            record.ended_us = micros(at).max(record.sent_us);
        }
        let decided_by = attempts.iter().position(|attempt| Some(attempt.id) == last);
        let prompt = &self.pass.target.job.prompts.prompts[arrival.prompt];
        let deciding = decided_by.filter(|&index| attempts[index].record.outcome == outcome);
        let answer = deciding.and_then(|index| attempts[index].answer.take());
        let (job, content) = (&self.pass.target.job, prompt.content());
        let is_judged = job.judge.is_some() && self.pass.target.server().is_some();
        let (keeps_text, is_later_turn) =
            (self.settings.keep_text || is_judged, arrival.turn > Some(1));
        let sent = (keeps_text || is_later_turn)
            .then(|| self.pass.prompt(arrival, self.answers.before(arrival)));
        let (prompt_sha256, least_prompt_tokens) = match sent.as_ref().filter(|_| is_later_turn) {
            Some(sent) => (sent.sha256(), sent.least_tokens()),
            None => (content.sha256.clone(), content.least_tokens),
        };
        let goes_on = outcome == Outcome::Completed && prompt.next_turn().is_some();
        let is_settled = outcome == Outcome::Completed && attempts.len() == 1;
        self.answers.turn_ended(arrival, answer.as_ref().filter(|_| goes_on), is_settled);
        let error = status.and_then(|(code, layer)| {
            layer_error(code, layer, decided_by.map(|index| &attempts[index]))
        });
        let latest_replica = self.latest_replicas.remove(&arrival.call);
        let replica = decided_by.and_then(|index| attempts[index].replica).or(latest_replica);
        let call = CallRecord {
            place: self.place(arrival),
            request_id: self.pass.request_id(arrival.call),
            prompt: arrival.prompt,
            prompt_sha256,
            least_prompt_tokens,
            messages: sent.filter(|_| keeps_text).map(|sent| sent.into_owned().messages.into()),
            planned_us: micros(arrival.planned),
            ended_us: micros(at),
            outcome,
            last_execution: decided_by.and_then(|index| attempts[index].seen.take()),
            decided_by,
            attempts: attempts.into_iter().map(|attempt| attempt.record).collect(),
            quality: None,
            context: CallContext {
                turn: arrival.turn,
                replica,
                model: self.model_of(arrival),
                task: arrival.task,
                max_tokens: prompt.max_tokens(),
                estimated_prompt_tokens: self
                    .pass
                    .target
                    .server()
                    .map(|_| prompt.tokens_after(arrival.carried_tokens)),
                marked: content.marked && arrival.is_replayed,
                error,
                caller: None,
            },
        };
        PassEvent::Call(call.into(), answer)
    }
}

/// Describes a status that came from a proxy layer or the gateway, and not from the server.
fn layer_error(code: u16, layer: Option<String>, last: Option<&Attempt>) -> Option<String> {
    if last.and_then(|last| last.seen.as_ref()).is_some_and(|seen| seen.error.is_some()) {
        return None;
    }
    let why = match last.and_then(|last| last.record.shed) {
        Some(shed) if code == 503 => shed.words(),
        _ if code == 504 => "no answer came in time",
        _ => "its request failed",
    };
    Some(format!("HTTP {code} from {}, as {why}", layer.as_deref().unwrap_or("the gateway")))
}

/// Completes an attempt's record, and returns what it saw of its execution.
fn end_attempt(
    record: &mut AttemptRecord,
    at: Time,
    outcome: Outcome,
    served: Served,
    has_gateway: bool,
    execution: Option<&Execution>,
    secrets: &Secrets,
) -> Option<Observed> {
    let seen = execution.map(|Execution { observer, .. }| {
        match served.attached && outcome == Outcome::Completed {
            true => observer.replayed(at, secrets),
            false => observer.observed(at, secrets),
        }
    });
    // If the gateway did not hold the attempt, any delay until it left counts as the generator's.
    let went_straight =
        !served.attached && execution.is_some_and(|one| one.made == served.since && !one.is_retry);
    let left_us = seen.as_ref().filter(|_| went_straight).map(|seen| seen.sent_us);
    record.sent_us = left_us.unwrap_or(record.sent_us);
    record.gateway_us = has_gateway.then(|| left_us.unwrap_or(micros(served.since)));
    record.ended_us = micros(at).max(record.sent_us);
    record.settle(outcome, served, seen.as_ref());
    seen
}
