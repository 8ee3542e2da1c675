//! Plays one repeat of a schedule: says which phase it is and which calls have arrived.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::iter::Peekable;
use std::time::Duration;

use super::{Dealer, FIRST_CARRIED_CALL, Offsets, Pace, Schedule};
use crate::config::{Length, TaskShape};
use crate::terms::{MOST_CALLS, Repeat};
use crate::units::Time;

/// A closed loop's worker waits until this long after its failed call began. Otherwise a server
/// that fails at once would be called as fast as the machine can spin.
const FAILED_CALL_SPACING: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Arrival {
    /// Calls are numbered from 0 in each repeat.
    pub call: u64,
    pub phase: usize,
    pub class: usize,
    pub prompt: usize,
    pub planned: Time,
    /// The call waits in the client while this many are in flight.
    pub cap: Option<u64>,
    /// The calls of one conversation or fan-out share this number.
    pub task: Option<u64>,
    /// The turns of a conversation are numbered from 1.
    pub turn: Option<u64>,
    /// The earlier turns and their answers add this many tokens to the prompt.
    pub carried_tokens: u64,
    /// The call is a row of a trace, and arrives at that row's time.
    pub is_replayed: bool,
}

pub struct NextTurn {
    pub prompt: usize,
    pub carried_tokens: u64,
}

#[derive(Debug, PartialEq)]
pub enum Fed {
    Call(Arrival),
    /// The next phase, if there is one, starts at the same moment.
    PhaseEnded {
        phase: usize,
        at: Time,
    },
    /// No worker of a closed loop came free within the drain time, so open calls must be given up.
    Stuck,
}

#[derive(Clone, Copy)]
enum Next {
    Task,
    FollowUp,
    PhaseEnd,
    Stuck,
}

pub struct Feed {
    schedule: Schedule,
    repeat: Repeat,
    dealer: Dealer,
    /// This holds the class and the prompts of the next task, once they have been drawn.
    dealt: Option<(usize, Vec<usize>)>,
    drain: Duration,
    phase: usize,
    phase_start: Time,
    tasks_in_phase: u64,
    offsets: Peekable<Offsets>,
    calls: u64,
    tasks: u64,
    /// The later calls of tasks wait here, keyed by time, task and position in the task.
    follow_ups: BTreeMap<(Time, u64, u64), Arrival>,
    /// This counts, for each fan-out, the calls that have not ended.
    fan_outs: HashMap<u64, usize>,
    /// This is the latest planned arrival, including follow-ups that are not due yet.
    last_arrival: Time,
    open_tasks: u64,
    /// This holds the time at which each idle closed-loop worker may start its next task.
    ready_workers: BinaryHeap<Reverse<Time>>,
    last_call_end: Time,
}

impl Feed {
    pub fn new(schedule: Schedule, repeat: Repeat, start: Time, drain: Duration) -> Self {
        let mut feed = Self {
            dealer: schedule.dealer(repeat),
            dealt: None,
            offsets: schedule.offsets(repeat, 0).peekable(),
            schedule,
            repeat,
            drain,
            phase: 0,
            phase_start: start,
            tasks_in_phase: 0,
            calls: 0,
            tasks: 0,
            follow_ups: BTreeMap::new(),
            fan_outs: HashMap::new(),
            last_arrival: start,
            open_tasks: 0,
            ready_workers: BinaryHeap::new(),
            last_call_end: start,
        };
        feed.start_with_lead_in();
        feed.pass_over_other_shards();
        feed
    }

    fn start_with_lead_in(&mut self) {
        let (lead_in, start) = (std::mem::take(&mut self.schedule.lead_in), self.phase_start);
        self.phase_start += lead_in.length;
        for (call, carried) in (FIRST_CARRIED_CALL..).zip(lead_in.calls) {
            let arrival = Arrival {
                call,
                phase: 0,
                class: carried.class,
                prompt: carried.prompt,
                planned: start + carried.after,
                cap: None,
                task: None,
                turn: None,
                carried_tokens: 0,
                is_replayed: false,
            };
            self.open_tasks += 1;
            self.follow_up(call, 0, arrival);
        }
    }

    pub fn is_exhausted(&self) -> bool {
        self.pace().is_none() && self.follow_ups.is_empty()
    }

    /// Returns the time at which open calls are given up, if no more arrive.
    pub fn drain_end(&self) -> Time {
        self.phase_start.max(self.last_arrival + self.drain)
    }

    /// Returns the time at which `pop` will next have something.
    pub fn next_due(&mut self) -> Option<Time> {
        self.upcoming().map(|(at, _)| at)
    }

    /// Returns the call that `pop` is likely to give next, if it starts a task of an open loop.
    pub fn peek(&mut self) -> Option<Arrival> {
        let is_paced = matches!(self.pace(), Some(Pace::Open { .. }));
        let (at, _) = self.upcoming().filter(|(_, next)| is_paced && matches!(next, Next::Task))?;
        Some(self.first_call(at))
    }

    pub fn pop(&mut self, now: Time) -> Option<Fed> {
        let (at, next) = self.upcoming().filter(|&(at, _)| at <= now)?;
        let fed = match next {
            Next::Task => Fed::Call(self.begin_task(at)),
            Next::FollowUp => {
                let (_, arrival) = self.follow_ups.pop_first()?;
                let placed = self.placed(arrival);
                // A carried call takes no number, so the others have the same on both sides.
                let is_carried = arrival.call >= FIRST_CARRIED_CALL;
                self.calls += u64::from(!is_carried);
                Fed::Call(if is_carried {
                    Arrival { call: arrival.call, ..placed }
                } else {
                    placed
                })
            }
            Next::PhaseEnd => self.end_phase(at),
            Next::Stuck => Fed::Stuck,
        };
        self.pass_over_other_shards();
        Some(fed)
    }

    /// Ends the last phase at once, so that no more calls arrive.
    pub fn end_early(&mut self, at: Time) -> Option<Fed> {
        self.follow_ups.clear();
        self.pace().map(|_| self.end_phase(at))
    }

    /// Records the end of a call. A conversation gets its next turn only if the call completed.
    pub fn call_ended(&mut self, call: Arrival, at: Time, completed: bool, next: Option<NextTurn>) {
        self.last_call_end = self.last_call_end.max(at);
        let is_over = self.pace().is_none() && self.schedule.ends_conversations();
        if let (Some(task), Some(turn)) = (call.task, call.turn)
            && let Some(NextTurn { prompt, carried_tokens }) =
                next.filter(|_| completed && !is_over)
        {
            let planned = at + self.schedule.think_time(self.repeat, call.class, task, turn);
            let arrival = Arrival { prompt, planned, turn: Some(turn + 1), carried_tokens, ..call };
            return self.follow_up(task, turn, arrival);
        }
        if let Some((task, left)) = call.task.and_then(|task| self.fan_outs.remove_entry(&task))
            && left > 1
        {
            self.fan_outs.insert(task, left - 1);
            return;
        }
        self.open_tasks -= 1;
        if let Some(Pace::Closed { workers, .. }) = self.pace()
            && self.open_tasks < workers
        {
            let ready = if completed { at } else { at.max(call.planned + FAILED_CALL_SPACING) };
            self.ready_workers.push(Reverse(ready.max(self.phase_start)));
        }
    }

    fn pace(&self) -> Option<Pace> {
        self.schedule.phases.get(self.phase).map(|phase| phase.pace)
    }

    fn upcoming(&mut self) -> Option<(Time, Next)> {
        let follow_up = self.follow_ups.keys().next().map(|&(at, ..)| (at, Next::FollowUp));
        follow_up.into_iter().chain(self.upcoming_in_phase()).min_by_key(|&(at, _)| at)
    }

    fn upcoming_in_phase(&mut self) -> Option<(Time, Next)> {
        let start = self.phase_start;
        match self.pace()? {
            Pace::Open { length, .. } => Some(match self.offsets.peek() {
                Some(&(offset, _)) => (start + offset, Next::Task),
                None => (start + length, Next::PhaseEnd),
            }),
            Pace::Closed { workers, length: Length::Duration(length) } => {
                let end = start + length;
                let ready = self.worker_ready(workers).filter(|&at| at < end);
                let ready = ready.filter(|_| self.calls < MOST_CALLS);
                Some(ready.map_or((end, Next::PhaseEnd), |at| (at, Next::Task)))
            }
            Pace::Closed { workers, length: Length::Calls(tasks) } => {
                if self.tasks_in_phase < tasks {
                    let ready = self.worker_ready(workers).map(|at| (at, Next::Task));
                    return ready.or(Some((self.drain_end(), Next::Stuck)));
                }
                let end = if self.open_tasks == 0 { self.last_call_end } else { self.drain_end() };
                Some((end, Next::PhaseEnd))
            }
        }
    }

    fn has_unused_worker(&self, workers: u64) -> bool {
        self.open_tasks + (self.ready_workers.len() as u64) < workers
    }

    fn worker_ready(&self, workers: u64) -> Option<Time> {
        if self.has_unused_worker(workers) {
            return Some(self.phase_start);
        }
        self.ready_workers.peek().map(|&Reverse(at)| at)
    }

    /// Skips other shards' calls. They are still drawn and numbered, so that all shards agree.
    fn pass_over_other_shards(&mut self) {
        let shard = self.schedule.shard;
        if shard.count == 1 {
            return;
        }
        loop {
            let next_task = self.follow_ups.keys().next().map(|&(_, task, _)| task);
            match self.upcoming() {
                Some((at, Next::Task)) if !shard.sends(self.tasks) => {
                    self.begin_task(at);
                    self.fan_outs.remove(&(self.tasks - 1));
                    self.open_tasks -= 1;
                }
                Some((_, Next::FollowUp)) if next_task.is_some_and(|task| !shard.sends(task)) => {
                    self.follow_ups.pop_first();
                    self.calls += 1;
                }
                _ => return,
            }
        }
    }

    /// Returns the first call of the next task. Asking again draws nothing new.
    fn first_call(&mut self, planned: Time) -> Arrival {
        let cue = self.offsets.peek().and_then(|&(_, cue)| cue);
        let (class, prompts) = self.dealt.get_or_insert_with(|| self.dealer.deal(cue));
        let (class, prompt) = (*class, prompts[0]);
        let task_shape =
            if cue.is_some() { TaskShape::OneCall } else { self.schedule.pools[class].task_shape };
        self.placed(Arrival {
            call: 0,
            phase: 0,
            class,
            prompt,
            planned,
            cap: None,
            task: (task_shape != TaskShape::OneCall).then_some(self.tasks),
            turn: task_shape.most_turns().map(|_| 1),
            carried_tokens: 0,
            is_replayed: cue.is_some(),
        })
    }

    /// Starts the next task, and returns its first call.
    fn begin_task(&mut self, planned: Time) -> Arrival {
        let first = self.first_call(planned);
        let (class, prompts) = self.dealt.take().unwrap_or_default();
        match self.pace() {
            Some(Pace::Open { .. }) => drop(self.offsets.next()),
            Some(Pace::Closed { workers, .. }) if !self.has_unused_worker(workers) => {
                self.ready_workers.pop();
            }
            _ => {}
        }
        self.calls += 1;
        self.tasks += 1;
        self.tasks_in_phase += 1;
        self.open_tasks += 1;
        self.last_arrival = self.last_arrival.max(planned);
        if let (Some(task), TaskShape::FanOut { gap, .. }) =
            (first.task, self.schedule.pools[class].task_shape)
        {
            self.fan_outs.insert(task, prompts.len());
            for (place, &prompt) in (0u32..).zip(&prompts).skip(1) {
                let planned = planned + gap * place;
                self.follow_up(task, place.into(), Arrival { prompt, planned, ..first });
            }
        }
        first
    }

    fn follow_up(&mut self, task: u64, place: u64, arrival: Arrival) {
        self.last_arrival = self.last_arrival.max(arrival.planned);
        self.follow_ups.insert((arrival.planned, task, place), arrival);
    }

    /// Gives an arrival the next call number, and the phase and cap that are current. A call
    /// belongs to the phase that it arrives in, even if its task began in an earlier one.
    fn placed(&self, arrival: Arrival) -> Arrival {
        let phase = self.phase.min(self.schedule.phases.len() - 1);
        let cap = match self.schedule.phases[phase].pace {
            Pace::Open { cap, .. } => cap,
            Pace::Closed { .. } => None,
        };
        // A shard cannot count the turns of other shards' conversations, so it numbers its own.
        let are_counted_apart = self.schedule.has_conversations();
        let call =
            if are_counted_apart { self.schedule.shard.spread(self.calls) } else { self.calls };
        Arrival { call, phase, cap, ..arrival }
    }

    fn end_phase(&mut self, at: Time) -> Fed {
        let phase = self.phase;
        self.phase += 1;
        self.phase_start = at;
        self.tasks_in_phase = 0;
        self.ready_workers.clear();
        if self.pace().is_some() {
            self.offsets = self.schedule.offsets(self.repeat, self.phase).peekable();
        } else if self.schedule.ends_conversations() {
            self.follow_ups.retain(|_, arrival| arrival.turn.is_none());
        }
        Fed::PhaseEnded { phase, at }
    }
}
