//! Plays one repeat of a schedule: says which phase it is and which calls have arrived.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::iter::Peekable;
use std::time::Duration;

use super::{Dealer, MOST_CALLS, Offsets, Pace, Repeat, Schedule};
use crate::units::Time;
use crate::workload::Length;

/// A closed loop's worker starts no sooner than this after its failed call began. Otherwise a
/// server that fails at once would be called as fast as the machine can spin.
const FAILED_CALL_SPACING: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Arrival {
    /// Counts from 0 in each repeat.
    pub call: u64,
    pub phase: usize,
    pub class: usize,
    pub prompt: usize,
    pub planned: Time,
    /// The call waits in the client while this many are in flight.
    pub cap: Option<u64>,
}

#[derive(Debug, PartialEq)]
pub enum Fed {
    Call(Arrival),
    /// The next phase, if there is one, starts at the same moment.
    PhaseEnded {
        phase: usize,
        at: Time,
    },
    /// No worker of a closed loop has come free within the drain time. Give up the open calls.
    Stuck,
}

#[derive(Clone, Copy)]
enum Next {
    Call,
    PhaseEnd,
    Stuck,
}

pub struct Feed {
    schedule: Schedule,
    repeat: Repeat,
    deck: Dealer,
    drain: Duration,
    phase: usize,
    phase_start: Time,
    calls_in_phase: u64,
    offsets: Peekable<Offsets>,
    calls: u64,
    last_arrival: Time,
    open_calls: u64,
    /// When each closed-loop worker whose call has ended is ready for the next.
    ready_workers: BinaryHeap<Reverse<Time>>,
    last_call_end: Time,
}

impl Feed {
    pub fn new(schedule: Schedule, repeat: Repeat, start: Time, drain: Duration) -> Self {
        Self {
            deck: schedule.deck(repeat),
            offsets: schedule.offsets(repeat, 0).peekable(),
            schedule,
            repeat,
            drain,
            phase: 0,
            phase_start: start,
            calls_in_phase: 0,
            calls: 0,
            last_arrival: start,
            open_calls: 0,
            ready_workers: BinaryHeap::new(),
            last_call_end: start,
        }
    }

    pub fn is_exhausted(&self) -> bool {
        self.phase == self.schedule.phases.len()
    }

    /// When open calls are given up, if no more arrive.
    pub fn drain_end(&self) -> Time {
        self.phase_start.max(self.last_arrival + self.drain)
    }

    /// When `pop` has something next.
    pub fn next_due(&mut self) -> Option<Time> {
        self.upcoming().map(|(at, _)| at)
    }

    pub fn pop(&mut self, now: Time) -> Option<Fed> {
        let (at, next) = self.upcoming().filter(|&(at, _)| at <= now)?;
        Some(match next {
            Next::Call => Fed::Call(self.arrive(at)),
            Next::PhaseEnd => self.end_phase(at),
            Next::Stuck => Fed::Stuck,
        })
    }

    pub fn call_ended(&mut self, planned: Time, at: Time, completed: bool) {
        self.open_calls -= 1;
        self.last_call_end = self.last_call_end.max(at);
        if let Some(Pace::Closed { workers, .. }) = self.pace()
            && self.open_calls < workers
        {
            let ready = if completed { at } else { at.max(planned + FAILED_CALL_SPACING) };
            self.ready_workers.push(Reverse(ready.max(self.phase_start)));
        }
    }

    fn pace(&self) -> Option<Pace> {
        self.schedule.phases.get(self.phase).map(|phase| phase.pace)
    }

    fn upcoming(&mut self) -> Option<(Time, Next)> {
        let start = self.phase_start;
        match self.pace()? {
            Pace::Open { length, .. } => Some(match self.offsets.peek() {
                Some(&offset) => (start + offset, Next::Call),
                None => (start + length, Next::PhaseEnd),
            }),
            Pace::Closed { workers, length: Length::Duration(length) } => {
                let end = start + length;
                let ready = self.worker_ready(workers).filter(|&at| at < end);
                Some(
                    ready
                        .filter(|_| self.calls < MOST_CALLS)
                        .map_or((end, Next::PhaseEnd), |at| (at, Next::Call)),
                )
            }
            Pace::Closed { workers, length: Length::Calls(calls) } => {
                if self.calls_in_phase < calls {
                    let ready = self.worker_ready(workers).map(|at| (at, Next::Call));
                    return ready.or(Some((self.drain_end(), Next::Stuck)));
                }
                Some((
                    if self.open_calls == 0 { self.last_call_end } else { self.drain_end() },
                    Next::PhaseEnd,
                ))
            }
        }
    }

    fn has_unused_worker(&self, workers: u64) -> bool {
        self.open_calls + (self.ready_workers.len() as u64) < workers
    }

    fn worker_ready(&self, workers: u64) -> Option<Time> {
        if self.has_unused_worker(workers) {
            return Some(self.phase_start);
        }
        self.ready_workers.peek().map(|&Reverse(at)| at)
    }

    fn arrive(&mut self, planned: Time) -> Arrival {
        let mut cap = None;
        match self.pace() {
            Some(Pace::Open { cap: limit, .. }) => {
                self.offsets.next();
                cap = limit;
            }
            Some(Pace::Closed { workers, .. }) if !self.has_unused_worker(workers) => {
                self.ready_workers.pop();
            }
            _ => {}
        }
        let call = self.calls;
        self.calls += 1;
        self.calls_in_phase += 1;
        self.open_calls += 1;
        self.last_arrival = self.last_arrival.max(planned);
        let (class, prompt) = self.deck.deal();
        Arrival { call, phase: self.phase, class, prompt, planned, cap }
    }

    fn end_phase(&mut self, at: Time) -> Fed {
        let phase = self.phase;
        self.phase += 1;
        self.phase_start = at;
        self.calls_in_phase = 0;
        self.ready_workers.clear();
        if !self.is_exhausted() {
            self.offsets = self.schedule.offsets(self.repeat, self.phase).peekable();
        }
        Fed::PhaseEnded { phase, at }
    }
}
