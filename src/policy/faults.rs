//! The timetable of one repeat's faults. Simulated and real servers both go by it.

use std::time::Duration;

use super::routing::Health;
use crate::config::{Fault, FaultKind};
use crate::terms::Dice;
use crate::units::Time;

/// A cache loss with a duration empties the cache this often.
const CACHE_LOSS_GAP: Duration = Duration::from_secs(1);

pub const REFUSED_BY_FAULT: &str = "a planned fault refused the connection";
pub const BROKEN_BY_FAULT: &str = "a planned fault broke the connection";
pub const FAILED_BY_FAULT: &str = "a planned fault failed this request";

#[derive(Clone)]
pub struct FaultTimetable {
    pub faults: Vec<Fault>,
    /// Each fault's `at` counts from this time.
    pub start: Time,
    pub dice: Dice,
}

/// What a fault does to a request that is sent while it lasts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strike {
    Refusal,
    Status { code: u16, retry_after: Option<Duration> },
    Cut,
}

impl FaultTimetable {
    /// Lengthens each restart by the time that a simulated server takes to load its model.
    pub fn with_load_time(mut self, load_time: Duration) -> Self {
        let restarts = self.faults.iter_mut().filter(|fault| fault.kind == FaultKind::Restart);
        restarts.for_each(|fault| fault.duration += load_time);
        self
    }

    pub fn of_replica(&self, replica: usize) -> Self {
        let faults = self.faults.iter().filter(|fault| fault.strikes(replica)).copied().collect();
        Self { faults, ..*self }
    }

    /// Returns what a health check would find at `now`, if a fault decides that.
    pub fn health(&self, now: Time) -> Option<Health> {
        let is_stalled = self.pace(now) == 0.0;
        self.is_disconnected(now).then_some(Health::Down).or(is_stalled.then_some(Health::Silent))
    }

    pub fn span(&self, fault: &Fault) -> [Time; 2] {
        [self.start + fault.at, self.start + fault.end()]
    }

    pub fn strike(&self, now: Time, execution: u64) -> Option<Strike> {
        let is_chosen = |fault: &Fault| self.dice.roll(execution).unit() * 100.0 < fault.share;
        self.active(now).find_map(|fault| match fault.kind {
            FaultKind::Down | FaultKind::Restart => Some(Strike::Refusal),
            FaultKind::Errors if is_chosen(fault) => {
                Some(Strike::Status { code: fault.error_status(), retry_after: fault.retry_after })
            }
            FaultKind::Cut if is_chosen(fault) => Some(Strike::Cut),
            _ => None,
        })
    }

    /// Returns the first stretch with no connections that has not ended by `now`.
    pub fn next_disconnection(&self, now: Time) -> Option<[Time; 2]> {
        let disconnects =
            |fault: &&Fault| matches!(fault.kind, FaultKind::Down | FaultKind::Restart);
        let spans = self.faults.iter().filter(disconnects).map(|fault| self.span(fault));
        spans.filter(|&[_, end]| end > now).min()
    }

    pub fn is_disconnected(&self, now: Time) -> bool {
        self.next_disconnection(now).is_some_and(|[from, _]| from <= now)
    }

    /// Returns the place, the kind and the span so far of each fault that began before `now`.
    pub fn begun_by(&self, now: Time) -> Vec<(usize, FaultKind, [Time; 2])> {
        let so_far = |(number, fault): (usize, &Fault)| {
            (number, fault.kind, self.span(fault).map(|at| at.min(now)))
        };
        self.faults.iter().enumerate().map(so_far).filter(|&(.., [from, _])| from < now).collect()
    }

    /// Returns the share of its usual speed, from 0 to 1, at which the server works at `now`.
    pub fn pace(&self, now: Time) -> f64 {
        self.active(now).map(Fault::pace).product()
    }

    /// Returns the next time after `now` at which a fault starts or ends.
    pub fn next_change(&self, now: Time) -> Option<Time> {
        self.faults.iter().flat_map(|fault| self.span(fault)).filter(|&at| at > now).min()
    }

    /// Returns when work that starts at `from`, and usually takes `work`, ends. For example, no work
    /// at all ends when the current stall does.
    pub fn end_of_work(&self, mut from: Time, mut work: Duration) -> Time {
        while let Some(change) = self.next_change(from) {
            let pace = self.pace(from);
            let possible = (change - from).mul_f64(pace);
            if pace > 0.0 && work <= possible {
                // Records hold no finer times than microseconds.
                return from + Duration::from_micros(work.div_f64(pace).as_micros() as u64);
            }
            (from, work) = (change, work.saturating_sub(possible));
        }
        from + work
    }

    /// Yields the times at which a cache loss empties the cache.
    pub fn cache_losses(&self, fault: &Fault) -> impl Iterator<Item = Time> + use<> {
        let [from, until] = self.span(fault);
        let next = move |&at: &Time| (at < until).then(|| until.min(at + CACHE_LOSS_GAP));
        std::iter::successors((fault.kind == FaultKind::CacheLoss).then_some(from), next)
    }

    fn active(&self, now: Time) -> impl Iterator<Item = &Fault> {
        let holds = move |&[from, until]: &[Time; 2]| (from..until).contains(&now);
        self.faults.iter().filter(move |fault| holds(&self.span(fault)))
    }
}

/// Returns how many tokens of an answer get through before a cut.
pub fn tokens_before_cut(max_tokens: u64) -> u64 {
    max_tokens.div_ceil(2)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::input::Node;

    fn timetable(faults: &str) -> FaultTimetable {
        let node = Node::from_toml(&format!("fault = [{faults}]"), "test".as_ref()).unwrap();
        let faults = node.section("fault").list(Fault::read).unwrap();
        FaultTimetable { faults, start: secs(100), dice: Dice { seed: 1, stream: 1 } }
    }

    fn secs(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    #[test]
    fn work_waits_out_a_stall_and_is_stretched_only_for_its_part_in_a_slow_spell() {
        let faults = timetable(
            "{ kind = 'stall', at = '10s', duration = '5s' }, \
             { kind = 'slow', at = '20s', duration = '8s', speed = '25%' }",
        );
        let cases = [
            (100, 10, 110),
            (109, 2, 116),
            (112, 0, 115),
            (119, 2, 124),
            (124, 3, 130),
            (100, 30, 141),
        ];
        for (from, work, end) in cases {
            assert_eq!(faults.end_of_work(secs(from), secs(work)), secs(end), "{from} {work}");
        }
    }

    #[test]
    fn a_share_is_chosen_by_the_seed_and_only_while_the_fault_lasts() {
        let faults = timetable("{ kind = 'cut', at = '1s', duration = '2s', share = '30%' }");
        let struck = |at| (0..2000).filter(|&one| faults.strike(secs(at), one).is_some()).count();
        assert_eq!((struck(100), struck(103)), (0, 0));
        assert!((540..660).contains(&struck(101)), "{}", struck(101));
    }

    #[test]
    fn a_cache_loss_with_a_duration_empties_the_cache_every_second_and_at_its_end() {
        let faults = timetable("{ kind = 'cache_loss', at = '1s', duration = '1500ms' }");
        let times: Vec<_> =
            faults.cache_losses(&faults.faults[0]).map(|at| at.as_millis()).collect();
        assert_eq!(times, [101_000, 102_000, 102_500]);
    }
}
