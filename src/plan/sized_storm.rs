//! Writes the workload of a storm that is large enough for a verdict on one server, and no larger.

use std::time::Duration;

use crate::analysis::storm_size::{
    FEWEST_CALLS_AFTER, FEWEST_CALLS_IN_A_TIMEOUT, FEWEST_TIMEOUTS, SIZE_MARGIN,
};
use crate::input::written;
use crate::record::Capacity;
use crate::units::{about, round_up};

/// The usual surge is this many times the capacity.
pub const STORM_HEIGHT: f64 = 2.7;
pub const USUAL_LOAD_PCT: f64 = 60.0;
/// Clients that never give up have this deadline, unless the user gives one.
const USUAL_DEADLINE: Duration = Duration::from_secs(120);
/// A shortened deadline or timeout still holds this many calls in a row at full load. With fewer, the
/// test would lose calls that real clients would not.
const CALLS_IN_A_ROW: f64 = 6.0;
const LARGEST_TIME_SCALE: f64 = 100.0;
/// A search would take too long with more calls than this in one timeout.
const MOST_CALLS_IN_A_TIMEOUT: f64 = 2000.0;

/// All its times are at full length, before the time scale.
#[derive(Clone, Copy)]
pub struct SizedStorm {
    pub deadline: Duration,
    pub time_scale: f64,
    /// A surge lasts this long, which is the clients' timeout or else the deadline.
    pub surge: Duration,
    /// The server has this long to recover.
    pub after: Duration,
    /// The steady load, in percent of the capacity.
    pub load_pct: f64,
}

#[derive(Clone, Copy)]
pub enum Trigger {
    /// Its height is a multiple of the capacity.
    Surge(f64),
    Stall(Duration),
}

impl SizedStorm {
    /// Sizes a storm for the user's own clients. A time scale above 1 would make them more patient
    /// than they are, so a slow server's storm has few calls in a timeout, as its real one would.
    pub fn for_own_clients(
        capacity: Capacity,
        timeout: Option<Duration>,
        deadline: Option<Duration>,
        load_pct: f64,
    ) -> Self {
        Self::new(capacity, timeout, deadline, load_pct, 1.0)
    }

    /// Sizes a storm for a policy whose times are only examples, and may be lengthened too.
    pub fn for_any_clients(capacity: Capacity, timeout: Option<Duration>, load_pct: f64) -> Self {
        Self::new(capacity, timeout, None, load_pct, LARGEST_TIME_SCALE)
    }

    fn new(
        capacity: Capacity,
        timeout: Option<Duration>,
        deadline: Option<Duration>,
        load_pct: f64,
        largest_scale: f64,
    ) -> Self {
        let rate = capacity.calls_per_s;
        let shortest_s = CALLS_IN_A_ROW * capacity.enough_in_flight() as f64 / rate;
        let seconds = |seconds: f64| Duration::from_secs(round_up(seconds).ceil() as u64);
        let deadline = deadline.or(timeout).unwrap_or(USUAL_DEADLINE.max(seconds(shortest_s)));
        let surge = timeout.unwrap_or(deadline).max(deadline);
        let [timeout_s, deadline_s] =
            [timeout.unwrap_or(surge), deadline].map(|time| time.as_secs_f64());
        let for_timeout =
            (SIZE_MARGIN * FEWEST_CALLS_IN_A_TIMEOUT / rate).max(shortest_s) / timeout_s;
        let for_deadline =
            (shortest_s / deadline_s).min(MOST_CALLS_IN_A_TIMEOUT / rate / timeout_s);
        let time_scale = round_up(for_timeout.max(for_deadline)).clamp(0.0001, largest_scale);
        let deadline = match shortest_s / time_scale {
            least_s if time_scale < 1.0 && deadline_s < least_s => seconds(least_s).min(surge),
            _ => deadline,
        };
        let for_calls = SIZE_MARGIN * FEWEST_CALLS_AFTER / (rate * load_pct / 100.0) / time_scale;
        let after = (surge * FEWEST_TIMEOUTS).max(seconds(for_calls));
        Self { deadline, time_scale, surge, after, load_pct }
    }

    /// Returns how long the arrivals of one repeat take on the wall clock.
    pub fn length(&self, trigger: Trigger) -> Duration {
        let own = match trigger {
            Trigger::Surge(_) => self.surge,
            Trigger::Stall(length) => length,
        };
        (self.surge / 2 + own + self.after).mul_f64(self.time_scale)
    }

    /// Writes the workload. `keys` are further keys of its top level, and `tables` give its server,
    /// sampling and prompts.
    pub fn workload(&self, trigger: Trigger, keys: &str, tables: &str) -> String {
        let Self { time_scale, load_pct, .. } = self;
        let [deadline, drain, before, surge, after] =
            [self.deadline, self.surge * 2, self.surge / 2, self.surge, self.after].map(written);
        let phase = |name: &str, duration: &str, load_pct: f64| {
            format!(
                "\n[[phase]]\nname = \"{name}\"\nduration = \"{duration}\"\nload = \"{load_pct}%\"\n"
            )
        };
        let (noun, phases) = match trigger {
            Trigger::Surge(height) => (
                "surge",
                phase("before", &before, *load_pct)
                    + &phase("surge", &surge, (height * 100.0).round())
                    + &phase("after", &after, *load_pct),
            ),
            Trigger::Stall(length) => (
                "stall",
                phase("steady", &written(self.surge / 2 + length + self.after), *load_pct)
                    + &format!(
                        "\n[[fault]]\nkind = \"stall\"\nat = \"{before}\"\nduration = \"{}\"\n",
                        written(length)
                    ),
            ),
        };
        format!(
            "# A steady load, a {noun}, and the same load again: does the server come back?
# Each load is a share of the capacity, which a run measures first. Paths start at this file.

seed = 1
# A call is timely if it completes within the deadline.
deadline = \"{deadline}\"
drain = \"{drain}\"
# All times here and in the policy are multiplied by this, so that one repeat takes {}.
time_scale = {time_scale}
{keys}
{tables}{phases}",
            about(self.length(trigger))
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::storm_size::Enlargement;
    use crate::config::{Policy, Workload};
    use crate::input::Node;
    use crate::plan::Job;

    fn capacity(calls_per_s: f64, concurrency: u64) -> Capacity {
        Capacity { calls_per_s, concurrency, ..Capacity::default() }
    }

    #[test]
    fn a_sized_storm_earns_no_warning_and_stays_small_at_any_speed() {
        let policy = Policy::builtin("stacked").unwrap();
        for (rate, workers) in [(0.1, 8), (1.0, 2), (1.0, 8), (30.0, 32), (1000.0, 256)] {
            for trigger in [Trigger::Surge(STORM_HEIGHT), Trigger::Stall(USUAL_DEADLINE)] {
                let capacity = capacity(rate, workers);
                let storm = SizedStorm::for_any_clients(capacity, Some(USUAL_DEADLINE), 60.0);
                let text = storm.workload(
                    trigger,
                    "",
                    "[server]\nurl = 'http://h'\n[prompts]\nbuiltin = true",
                );
                let workload =
                    Workload::read(Node::from_toml(&text, "w".as_ref()).unwrap()).unwrap();
                let job = Job::load("w".to_owned(), workload).unwrap();
                let (schedule, policy) = (
                    job.schedule(Some(capacity)).unwrap(),
                    job.policy_under(Some(&policy)).unwrap(),
                );
                let lack = Enlargement::of(&job.workload, &schedule, &policy, Some(capacity));
                assert!(lack.is_none() && schedule.calls() < Some(15_000), "{rate}: {text}");
            }
        }
    }

    #[test]
    fn the_clients_timeout_is_never_lengthened_and_a_deadline_only_where_a_search_would_not_end() {
        let minutes = |minutes: u64| Some(Duration::from_secs(minutes * 60));
        let slow = SizedStorm::for_own_clients(capacity(0.1, 8), minutes(1), None, 60.0);
        assert_eq!((slow.time_scale, Some(slow.deadline)), (1.0, minutes(1)));
        let tight = Duration::from_secs(2);
        let [small, large] = [capacity(2.0, 2), capacity(1000.0, 256)]
            .map(|capacity| SizedStorm::for_own_clients(capacity, minutes(10), Some(tight), 60.0));
        assert!(small.deadline == tight && large.deadline > tight && large.time_scale < 0.01);
    }
}
