//! The core: takes every call of one repeat from its arrival to exactly one outcome.
//!
//! It has no clock, socket or thread. A driver tells it the time and what happened, and carries
//! out the actions that it returns, so the same code runs in real and in virtual time.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::time::Duration;

use super::layer::Layer;
use super::{Ending, Outcome, RetryRule};
use crate::schedule::{Arrival, Fed, Feed, Repeat, Schedule};
use crate::units::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AttemptId {
    pub call: u64,
    /// Counts from 1.
    pub number: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// The time that `next_wake` named has come.
    Wake,
    /// The server's side of an attempt ended at `at`, which may be a little before `now`.
    Answered { attempt: AttemptId, at: Time, ending: Ending },
    /// Give up all open calls and start no more.
    Stop,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// `due` is when it should go out. Any delay after that is the generator's.
    Send {
        attempt: AttemptId,
        arrival: Arrival,
        due: Time,
    },
    /// The attempt is over. If its request is still open, hang up.
    Close {
        attempt: AttemptId,
        at: Time,
        outcome: Outcome,
    },
    CallEnded {
        arrival: Arrival,
        at: Time,
        outcome: Outcome,
    },
    PhaseEnded {
        phase: usize,
        at: Time,
    },
}

struct Call {
    arrival: Arrival,
    layer: Layer,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    WaitingForCap,
    Trying { deadline: Time },
    BackingOff { until: Time },
}

pub struct Engine {
    schedule: Schedule,
    repeat: Repeat,
    rule: RetryRule,
    feed: Feed,
    calls: BTreeMap<u64, Call>,
    /// The deadline or the end of backoff of every call that is not waiting.
    timers: BTreeSet<(Time, u64)>,
    waiting: VecDeque<Arrival>,
    stopped: bool,
    actions: Vec<Action>,
}

impl Engine {
    pub fn new(
        schedule: &Schedule,
        repeat: Repeat,
        rule: &RetryRule,
        start: Time,
        drain: Duration,
    ) -> Self {
        Self {
            feed: Feed::new(schedule.clone(), repeat, start, drain),
            schedule: schedule.clone(),
            repeat,
            rule: rule.clone(),
            calls: BTreeMap::new(),
            timers: BTreeSet::new(),
            waiting: VecDeque::new(),
            stopped: false,
            actions: Vec::new(),
        }
    }

    pub fn step(&mut self, now: Time, event: Event) -> Vec<Action> {
        match event {
            Event::Wake => self.catch_up(now, now),
            Event::Answered { attempt, at, ending } => {
                // Whatever fell due before the answer goes first: a late answer is a timeout.
                // Nothing later does, as other answers from before `now` may be on their way.
                self.catch_up(now, at);
                if self.open_attempt(attempt.call) == Some(attempt) {
                    self.end_attempt(now, attempt, at, ending);
                    self.catch_up(now, at);
                }
            }
            Event::Stop => self.give_up(now),
        }
        mem::take(&mut self.actions)
    }

    /// When to send `Wake`. `None` once the repeat is over.
    pub fn next_wake(&mut self) -> Option<Time> {
        if self.stopped {
            return None;
        }
        let timer = self.timers.first().map(|&(at, _)| at);
        [timer, self.feed.next_due(), self.drain_end()].into_iter().flatten().min()
    }

    pub fn open_calls(&self) -> usize {
        self.calls.len()
    }

    fn drain_end(&self) -> Option<Time> {
        (self.feed.is_exhausted() && !self.calls.is_empty()).then(|| self.feed.drain_end())
    }

    /// Handles, in order, everything that is due by `until`.
    fn catch_up(&mut self, now: Time, until: Time) {
        while let Some(due) = self.next_wake().filter(|&due| due <= until) {
            if let Some(&(_, call)) = self.timers.first().filter(|&&(at, _)| at == due) {
                match self.open_attempt(call) {
                    Some(attempt) => self.end_attempt(now, attempt, due, Ending::TimedOut),
                    None => self.send(now, call, due),
                }
                continue;
            }
            match self.feed.pop(due) {
                Some(Fed::Call(arrival)) => self.arrive(now, arrival),
                Some(Fed::PhaseEnded { phase, at }) => {
                    self.actions.push(Action::PhaseEnded { phase, at });
                }
                None => self.give_up(due),
            }
        }
    }

    fn open_attempt(&self, call: u64) -> Option<AttemptId> {
        let open =
            self.calls.get(&call).filter(|open| matches!(open.stage, Stage::Trying { .. }))?;
        Some(AttemptId { call, number: open.layer.attempts() })
    }

    fn has_room_for(&self, arrival: &Arrival) -> bool {
        arrival.cap.is_none_or(|cap| (self.timers.len() as u64) < cap)
    }

    fn arrive(&mut self, now: Time, arrival: Arrival) {
        let call = Call { arrival, layer: Layer::default(), stage: Stage::WaitingForCap };
        self.calls.insert(arrival.call, call);
        let overtakes = arrival.cap.is_some() && !self.waiting.is_empty();
        if self.has_room_for(&arrival) && !overtakes {
            self.send(now, arrival.call, arrival.planned);
        } else {
            self.waiting.push_back(arrival);
        }
    }

    fn send(&mut self, now: Time, id: u64, due: Time) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        let deadline = call.layer.attempt(&self.rule, now);
        let attempt = AttemptId { call: id, number: call.layer.attempts() };
        self.actions.push(Action::Send { attempt, arrival: call.arrival, due });
        self.enter(id, Stage::Trying { deadline });
    }

    fn end_attempt(&mut self, now: Time, attempt: AttemptId, at: Time, ending: Ending) {
        let (id, outcome) = (attempt.call, ending.outcome());
        let Some(call) = self.calls.get_mut(&id) else { return };
        self.actions.push(Action::Close { attempt, at, outcome });
        match call.layer.retry_wait(&self.rule, ending, || self.schedule.jitter(self.repeat, id)) {
            Some(wait) => self.enter(id, Stage::BackingOff { until: at + wait }),
            None => {
                self.end_call(id, at, outcome);
                while let Some(next) = self.waiting.front().filter(|next| self.has_room_for(next)) {
                    let (call, due) = (next.call, at.max(next.planned));
                    self.waiting.pop_front();
                    self.send(now, call, due);
                }
            }
        }
    }

    fn end_call(&mut self, id: u64, at: Time, outcome: Outcome) {
        self.enter(id, Stage::WaitingForCap);
        let Some(Call { arrival, .. }) = self.calls.remove(&id) else { return };
        self.feed.call_ended(arrival.planned, at, outcome == Outcome::Completed);
        self.actions.push(Action::CallEnded { arrival, at, outcome });
    }

    fn give_up(&mut self, at: Time) {
        self.stopped = true;
        self.waiting.clear();
        while let Some(&id) = self.calls.keys().next() {
            if let Some(attempt) = self.open_attempt(id) {
                self.actions.push(Action::Close { attempt, at, outcome: Outcome::Unfinished });
            }
            self.end_call(id, at, Outcome::Unfinished);
        }
    }

    /// The only place that changes a stage, so that `timers` always matches.
    fn enter(&mut self, id: u64, stage: Stage) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        if let Some(at) = mem::replace(&mut call.stage, stage).timer() {
            self.timers.remove(&(at, id));
        }
        self.timers.extend(stage.timer().map(|at| (at, id)));
    }
}

impl Stage {
    fn timer(self) -> Option<Time> {
        match self {
            Self::WaitingForCap => None,
            Self::Trying { deadline: at } | Self::BackingOff { until: at } => Some(at),
        }
    }
}
