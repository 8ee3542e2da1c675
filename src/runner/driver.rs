//! Runs the core against a real server, in real time.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::Interrupt;
use crate::error::{Error, Result};
use crate::policy::{Action, AttemptId, Engine, Event, Outcome, RetryRule};
use crate::prompts::Prompt;
use crate::record::{AttemptRecord, CallRecord, ExecutionRecord, Observed};
use crate::schedule::{Arrival, Repeat, Schedule};
use crate::server::{Exchange, ExchangeEnd, Requests, Server};
use crate::units::{Time, micros};

/// One pass over a schedule's phases: a measured repeat, a calibration step or a warm-up.
pub struct Pass<'a> {
    pub server: &'a Arc<Server>,
    pub requests: Requests,
    pub prompts: &'a [Prompt],
    pub schedule: &'a Schedule,
    pub repeat: Repeat,
    pub rule: &'a RetryRule,
    pub drain: Duration,
    /// Opens each request id, so it must be unlike that of any other pass in any run.
    pub id: String,
    pub clock: Instant,
    pub keep_text: bool,
}

pub enum Happening {
    Call(Box<CallRecord>),
    Execution(Box<ExecutionRecord>),
    PhaseEnded {
        phase: usize,
        at: Time,
    },
    /// The number of calls that are open, after each step.
    Open(usize),
}

impl Pass<'_> {
    /// An error, from `sink` too, stops the pass. Its open calls still reach `sink`, unfinished.
    pub async fn run(
        &self,
        start: Time,
        interrupt: &Interrupt,
        mut sink: impl FnMut(Happening) -> Result<()>,
    ) -> Result<()> {
        let mut engine = Engine::new(self.schedule, self.repeat, self.rule, start, self.drain);
        // Bounded by the open calls: each has at most one end on its way.
        let (ends, mut ended) = unbounded_channel();
        let mut ledger = Ledger { pass: self, ends, calls: HashMap::new(), executions: 0 };
        let mut interrupted = std::pin::pin!(interrupt.raised());
        let mut verdict = Ok(());
        // Once the pass must stop: how many answers had come by then, and still count.
        let mut answers_left = None;

        while let Some(wake) = engine.next_wake() {
            if verdict.is_err() {
                answers_left.get_or_insert(ended.len());
            }
            let next = match &mut answers_left {
                Some(0) => Ok(Event::Stop),
                Some(left) => {
                    *left -= 1;
                    ended.try_recv().map_or(Ok(Event::Stop), event_for)
                }
                // Answers go before timers, so that one which came in time is never timed out.
                None => tokio::select! {
                    biased;
                    error = &mut interrupted => Err(error),
                    Some(end) = ended.recv() => event_for(end),
                    () = sleep_until(self.clock + wake) => Ok(Event::Wake),
                },
            };
            let event = match next {
                Ok(event) => event,
                Err(error) => {
                    verdict = verdict.and(Err(error));
                    continue;
                }
            };
            let actions = engine.step(self.clock.elapsed(), event);
            let happenings: Vec<_> =
                actions.into_iter().filter_map(|action| ledger.carry_out(action)).collect();
            for happening in happenings.into_iter().chain([Happening::Open(engine.open_calls())]) {
                verdict = verdict.and(sink(happening));
            }
        }
        verdict
    }
}

/// tokio rounds a deadline up to its next tick, even one that has passed.
async fn sleep_until(deadline: Instant) {
    if deadline > Instant::now() {
        tokio::time::sleep_until(deadline.into()).await;
    }
}

fn event_for((attempt, end): (AttemptId, ExchangeEnd)) -> Result<Event> {
    match end {
        ExchangeEnd::Answered { at, ending } => Ok(Event::Answered { attempt, at, ending }),
        ExchangeEnd::OurFault(words) => {
            Err(Error::failed(format!("this machine could not open another connection: {words}"))
                .help("raise `ulimit -n`, or cap the calls in flight with `concurrency`"))
        }
    }
}

/// Carries out the core's actions, and keeps each open call's attempts until it can be recorded.
struct Ledger<'a> {
    pass: &'a Pass<'a>,
    ends: UnboundedSender<(AttemptId, ExchangeEnd)>,
    calls: HashMap<u64, OpenCall>,
    executions: u64,
}

#[derive(Default)]
struct OpenCall {
    attempts: Vec<AttemptRecord>,
    last_execution: Option<Observed>,
    in_flight: Option<InFlight>,
}

struct InFlight {
    exchange: Exchange,
    execution: u64,
    phase: usize,
    due: Time,
}

impl Ledger<'_> {
    fn carry_out(&mut self, action: Action) -> Option<Happening> {
        match action {
            Action::Send { attempt, arrival, due } => {
                self.send(attempt, arrival, due);
                None
            }
            Action::Close { attempt, at, outcome } => self.close(attempt, at, outcome),
            Action::CallEnded { arrival, at, outcome } => Some(self.end_call(arrival, at, outcome)),
            Action::PhaseEnded { phase, at } => Some(Happening::PhaseEnded { phase, at }),
        }
    }

    fn request_id(&self, call: u64) -> String {
        format!("{}-{call}", self.pass.id)
    }

    fn send(&mut self, attempt: AttemptId, arrival: Arrival, due: Time) {
        let (pass, ends) = (self.pass, self.ends.clone());
        let exchange = Exchange::start(
            pass.server,
            &pass.requests,
            (&pass.prompts[arrival.prompt], &self.request_id(attempt.call)),
            (pass.clock, pass.keep_text),
            move |end| drop(ends.send((attempt, end))),
        );
        let in_flight =
            InFlight { exchange, execution: self.executions, phase: arrival.phase, due };
        self.calls.entry(attempt.call).or_default().in_flight = Some(in_flight);
        self.executions += 1;
    }

    fn close(&mut self, attempt: AttemptId, at: Time, outcome: Outcome) -> Option<Happening> {
        let call = self.calls.get_mut(&attempt.call)?;
        let InFlight { exchange, execution, phase, due } = call.in_flight.take()?;
        let observed = exchange.close(at);
        let Observed { sent_us, ended_us, status, .. } = observed;
        call.attempts.push(AttemptRecord {
            execution,
            due_us: micros(due),
            sent_us,
            ended_us,
            outcome,
            status,
        });
        call.last_execution = Some(observed.clone());
        Some(Happening::Execution(Box::new(ExecutionRecord {
            repeat: self.pass.repeat,
            execution,
            call: attempt.call,
            attempt: attempt.number,
            phase: self.pass.schedule.phases[phase].name.clone(),
            outcome,
            // The call's line has the text.
            observed: Observed { answer: None, ..observed },
        })))
    }

    fn end_call(&mut self, arrival: Arrival, at: Time, outcome: Outcome) -> Happening {
        let OpenCall { attempts, last_execution, .. } =
            self.calls.remove(&arrival.call).unwrap_or_default();
        let prompt = &self.pass.prompts[arrival.prompt];
        Happening::Call(Box::new(CallRecord {
            repeat: self.pass.repeat,
            call: arrival.call,
            phase: self.pass.schedule.phases[arrival.phase].name.clone(),
            request_id: self.request_id(arrival.call),
            prompt: arrival.prompt,
            prompt_sha256: prompt.sha256.clone(),
            least_prompt_tokens: prompt.least_tokens,
            messages: self.pass.keep_text.then(|| prompt.messages.clone()),
            planned_us: micros(arrival.planned),
            ended_us: micros(at),
            outcome,
            attempts,
            last_execution,
        }))
    }
}
