//! Tells when a quick storm's verdict is settled, from what the clients have seen since its backlog.
//!
//! Late calls alone settle nothing, because a backlog makes them late on a server that will recover.
//! A collapse is certain only once the calm load, with its retries, is more than the server can do.

use std::collections::VecDeque;
use std::time::Duration;

use crate::config::{Class, Policy, RetryRule};
use crate::schedule::{Arrival, Schedule};
use crate::terms::FEWEST_JUDGED_CALLS;
use crate::units::Time;

/// The verdict is looked for this many times in each timeout.
const LOOKS: u32 = 16;
/// The load, as a share of capacity, must be beyond these for the backlog to be sure to shrink or to
/// grow.
const LIGHT_LOAD: f64 = 0.95;
const OVERLOAD: f64 = 1.1;

/// Every look is a further chance for a lucky stretch, so it takes more calls than a single verdict.
const FEWEST_CALLS: usize = 2 * FEWEST_JUDGED_CALLS;

pub struct Settling {
    capacity_per_s: f64,
    last_phase: usize,
    deadlines: Vec<Option<Duration>>,
    /// The longest deadline, or the clients' timeout if that is longer.
    timeout: Duration,
    /// The last phase's first call arrived at this time.
    began: Option<Time>,
    pub next_look: Option<Time>,
    /// The last phase's calls that have a deadline, in the order of arrival.
    calls: VecDeque<Call>,
    /// Each list holds the moments, within the last timeout, at which such a thing happened.
    arrivals: VecDeque<Time>,
    completions: VecDeque<Time>,
    attempts: VecDeque<Time>,
    executions: VecDeque<Time>,
    executions_of_last_phase: VecDeque<Time>,
}

struct Call {
    number: u64,
    planned: Time,
    due: Time,
    has_ended: bool,
    completed_after: Option<Duration>,
}

pub struct Settled {
    pub has_recovered: bool,
    /// The verdict rests on the calls that were planned from the first time to the second.
    pub by_calls: [Time; 2],
}

impl Settling {
    /// Returns `None` unless the schedule is that of a quick storm.
    pub fn of(schedule: &Schedule, policy: &Policy, classes: &[Class]) -> Option<Self> {
        let capacity_per_s = schedule.quick_at_capacity?;
        let deadlines: Vec<_> = classes.iter().map(|class| class.deadline).collect();
        let patience = policy.patience(classes).filter(|&time| time < RetryRule::DEFAULT_TIMEOUT);
        Some(Self {
            capacity_per_s,
            last_phase: schedule.phases.len() - 1,
            timeout: deadlines.iter().copied().chain([patience]).flatten().max()?,
            deadlines,
            began: None,
            next_look: None,
            calls: VecDeque::new(),
            arrivals: VecDeque::new(),
            completions: VecDeque::new(),
            attempts: VecDeque::new(),
            executions: VecDeque::new(),
            executions_of_last_phase: VecDeque::new(),
        })
    }

    pub fn arrived(&mut self, Arrival { call: number, phase, class, planned, .. }: Arrival) {
        if phase != self.last_phase {
            return;
        }
        if self.began.is_none() {
            (self.began, self.next_look) = (Some(planned), Some(planned + self.timeout / 2));
        }
        self.arrivals.push_back(planned);
        if let Some(due) = self.deadlines[class].map(|deadline| planned + deadline) {
            self.calls.push_back(Call {
                number,
                planned,
                due,
                has_ended: false,
                completed_after: None,
            });
        }
    }

    pub fn attempted(&mut self, now: Time) {
        self.attempts.push_back(now);
    }

    pub fn executed(&mut self, now: Time, arrival: Arrival) {
        self.executions.push_back(now);
        self.executions_of_last_phase.extend((arrival.phase == self.last_phase).then_some(now));
    }

    pub fn ended(&mut self, at: Time, arrival: Arrival, is_completed: bool) {
        self.completions.extend(is_completed.then_some(at));
        if let Ok(place) = self.calls.binary_search_by_key(&arrival.call, |call| call.number) {
            let call = &mut self.calls[place];
            call.has_ended = true;
            call.completed_after = is_completed.then(|| at.saturating_sub(call.planned));
        }
    }

    /// `oldest_open` is when the oldest call that is still open was planned.
    pub fn look(&mut self, now: Time, oldest_open: Option<Time>) -> Option<Settled> {
        self.next_look = Some(now + (self.timeout / LOOKS).max(Duration::from_millis(1)));
        let is_decided = |call: &&Call| call.has_ended || call.due < now;
        let decided = self.calls.iter().take_while(is_decided).count();
        let newest = self.calls.get(decided.checked_sub(1)?)?.planned;
        let older = self.calls.partition_point(|call| call.planned + self.timeout / 2 < newest);
        let first = older.min(decided.checked_sub(FEWEST_CALLS)?);
        self.calls.drain(..first);
        let judged = &self.calls.make_contiguous()[..decided - first];
        let by_calls = [judged[0].planned, newest];
        let timely_pct = judged.iter().filter(|call| call.is_timely()).count() * 100 / judged.len();
        let (earlier, later) = judged.split_at(judged.len() / 2);
        let grows_slower = mean_time(later) > mean_time(earlier) + self.timeout / 20;

        let (timeout, age) = (self.timeout, now.saturating_sub(self.began?));
        let rate = |moments: &mut VecDeque<Time>, span: Duration| {
            moments.drain(..moments.partition_point(|&at| at + timeout <= now));
            moments.iter().filter(|&&at| at + span > now).count() as f64 / span.as_secs_f64()
        };
        // A gateway sends fewer executions than attempts while it refuses or joins them, and more
        // while its own queue empties.
        let load =
            rate(&mut self.attempts, timeout / 2).min(rate(&mut self.executions, timeout / 2));
        let has_recovered = timely_pct >= 95
            && !grows_slower
            && load < self.capacity_per_s * LIGHT_LOAD
            && oldest_open.is_none_or(|planned| planned >= by_calls[0]);
        let is_overloaded =
            rate(&mut self.executions_of_last_phase, timeout) > self.capacity_per_s * OVERLOAD;
        let falls_behind =
            rate(&mut self.completions, timeout) < rate(&mut self.arrivals, timeout) / 2.0;
        let has_collapsed = timely_pct < 25 && is_overloaded && falls_behind && age >= timeout * 2;
        (has_recovered || has_collapsed).then_some(Settled { has_recovered, by_calls })
    }
}

impl Call {
    fn is_timely(&self) -> bool {
        self.completed_after.is_some_and(|took| self.planned + took <= self.due)
    }
}

fn mean_time(calls: &[Call]) -> Duration {
    let times = || calls.iter().filter_map(|call| call.completed_after);
    times().sum::<Duration>() / times().count().max(1) as u32
}
