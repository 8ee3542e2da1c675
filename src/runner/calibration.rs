//! Finds how many calls a second a server completes when a closed loop saturates it.
//!
//! Only the rate of completed calls steers the search. A refusal may come from a full server or from
//! a flaky one, and to take it for a full one would give a flaky server less load than a sound one.

use std::cell::Cell;
use std::time::Duration;

use crate::error::Result;
use crate::record::CallSize;
use crate::terms::Outcome;

const MOST_WORKERS: u64 = 1024;
/// With up to this many slots, the search starts at twice as many workers.
const FEW_SLOTS: u64 = 32;
/// A server that batches nears its capacity slowly: about as much is still to gain as the last
/// doubling of the workers gained. So the search goes on while that is this much.
const WORTHWHILE_GAIN: f64 = 1.03;
/// This much is more than chance. It is asked of a step that lost calls or went past the known slots.
const CLEAR_GAIN: f64 = 1.1;
/// Chance can give a gain of this much over the square root of a step's calls.
const CHANCE_GAIN: f64 = 0.75;
/// In the final step each worker makes about this many calls, of which the first and last are left out.
const ROUNDS: f64 = 4.0;
/// The search for the number of workers may use this share of the time limit.
const SEARCH_SHARE: f64 = 0.6;
/// If over this share of calls is lost, there may be more workers than the server admits.
const CROWDED: f64 = 0.1;
/// A step with this share of another's rate is as good as that one.
const AS_GOOD: f64 = 0.95;
const MOST_FINAL_STEPS: usize = 3;

pub struct Calibration {
    /// About how long the final step takes.
    pub budget: Duration,
    /// No step starts that would end after this much time in all.
    pub limit: Duration,
    pub slots: Option<u64>,
    /// Only a simulated server's slots are sure. A real address may lead to several engines.
    pub trusts_slots: bool,
    /// The calls that one task makes, one after the other.
    pub turns: u64,
    /// The final step has this many calls if the limit allows, because answers differ in length.
    pub least_calls: u64,
}

pub struct Calibrated {
    /// The step that measures the capacity. The caller must check it with `has_answers`.
    pub step: Step,
    /// Doubling the workers beyond this many brought no clear gain.
    pub enough_workers: u64,
    pub is_cut_short: bool,
}

/// The calls of one closed loop.
#[derive(Default)]
pub struct Step {
    pub workers: u64,
    pub refused: u64,
    pub last_error: Option<String>,
    /// When each completed call began and ended, from the start of the step.
    completed: Vec<(Duration, Duration)>,
    pub sizes: Vec<CallSize>,
    /// How long each call took that was neither completed nor refused.
    failed: Vec<Duration>,
    /// The time to the last completion, so that a call that hangs does not lower the rate.
    pub elapsed: Duration,
}

impl Calibration {
    /// Runs closed loops, each of so many workers and for so long, until the server is saturated.
    pub async fn run(
        &self,
        mut closed_loop: impl AsyncFnMut(u64, Duration) -> Result<Step>,
    ) -> Result<Calibrated> {
        let spent = Cell::new(Duration::ZERO);
        let mut step = async |workers, length: Duration| {
            let step = closed_loop(workers, length).await?;
            spent.set(spent.get() + step.elapsed.max(length));
            Ok(step)
        };
        let found =
            self.search(async |workers| step(workers, self.budget / 4).await, &spent).await?;
        let (best, left) = (&found.step, || self.limit.saturating_sub(spent.get()));
        let Some(length) = self.final_length(best, best.workers, left()) else { return Ok(found) };
        let mut last = step(best.workers, length).await?;
        // Failures in a clump, or calls that hang, can leave the server idle for a part of the step.
        for again in 1..MOST_FINAL_STEPS {
            let workers = (best.workers << again).min(MOST_WORKERS);
            let is_sound = last.lost() == 0 || last.rate() >= best.rate() * AS_GOOD;
            let Some(length) = self.final_length(best, workers, left()).filter(|_| !is_sound)
            else {
                break;
            };
            let next = step(workers, length).await?;
            if next.has_answers() && next.rate() > last.rate() {
                last = next;
            }
        }
        Ok(Calibrated { step: last, ..found })
    }

    async fn search(
        &self,
        mut trial: impl AsyncFnMut(u64) -> Result<Step>,
        spent: &Cell<Duration>,
    ) -> Result<Calibrated> {
        let saturating = self.slots.filter(|&slots| slots <= FEW_SLOTS).map(|slots| slots * 2);
        let mut workers = saturating.unwrap_or(2);
        let mut best = trial(workers).await?;
        let is_settled = saturating.is_some() && self.trusts_slots;
        // To try again where every call has timed out would take as long again.
        let is_hopeless = best.completed() == 0 && best.elapsed > self.budget * 10;
        // A step that gains nothing but loses calls may have been unlucky, so it takes two of those.
        let (mut unlucky, mut enough_workers, mut is_cut_short) = (0, None, false);
        while !is_settled && !is_hopeless && workers < MOST_WORKERS && unlucky < 2 {
            workers = (workers * 2).min(MOST_WORKERS);
            let would_take = self.budget / 4 + self.round(&best, workers).unwrap_or_default();
            if (spent.get() + would_take).div_duration_f64(self.limit) > SEARCH_SHARE {
                is_cut_short = enough_workers.is_none() && Some(best.workers) != saturating;
                break;
            }
            let next = trial(workers).await?;
            let gains = |gain: f64| next.completed() > 0 && next.rate() >= best.rate() * gain;
            // A slow server's step has few calls, and a gain by chance would double its calibration.
            let by_chance =
                saturating.map_or(0.0, |_| CHANCE_GAIN / (best.completed().max(4) as f64).sqrt());
            let (is_clear, is_clean) = (gains(CLEAR_GAIN.max(1.0 + by_chance)), next.lost() == 0);
            // A small gain past the slots, or at the cost of lost calls, is not worth more workers.
            let takes_any_gain = is_clean && saturating.is_none();
            let is_worthwhile = is_clear || (takes_any_gain && gains(WORTHWHILE_GAIN));
            if is_clear || (takes_any_gain && next.rate() > best.rate()) {
                best = next;
            }
            enough_workers = enough_workers.or(Some(best.workers)).filter(|_| !is_clear);
            match (is_worthwhile, is_clean) {
                (true, _) => unlucky = 0,
                (false, true) => break,
                (false, false) => unlucky += 1,
            }
        }

        let admitted = best.most_completing();
        if best.lost_share() > CROWDED && (1..best.workers).contains(&admitted) {
            let fewer = trial(admitted).await?;
            if fewer.rate() >= best.rate() * AS_GOOD && fewer.lost_share() < best.lost_share() {
                best = fewer;
            }
        }
        let enough_workers = enough_workers.unwrap_or(u64::MAX).min(best.workers);
        Ok(Calibrated { step: best, enough_workers, is_cut_short })
    }

    /// Returns how long the workers take for one task each, at the trial's rate.
    fn round(&self, trial: &Step, workers: u64) -> Option<Duration> {
        Duration::try_from_secs_f64((workers * self.turns) as f64 / trial.rate()).ok()
    }

    /// Returns `None` if the time that is `left` is too short to improve on the trial.
    fn final_length(&self, trial: &Step, workers: u64, left: Duration) -> Option<Duration> {
        let round = self.round(trial, workers).filter(|_| trial.has_answers())?;
        // The calls that are open at the end of the step take one more round.
        let rounds = (ROUNDS - 0.5).max(self.least_calls as f64 / (workers * self.turns) as f64);
        let length = self.budget.max(round.mul_f64(rounds)).min(left.saturating_sub(round));
        (length > round.max(self.budget / 4)).then_some(length)
    }
}

impl Step {
    pub fn of(workers: u64) -> Self {
        Self { workers, ..Self::default() }
    }

    pub fn add(&mut self, outcome: Outcome, began: Duration, ended: Duration) {
        match outcome {
            Outcome::Completed => {
                self.elapsed =
                    if self.completed.is_empty() { ended } else { self.elapsed.max(ended) };
                self.completed.push((began, ended));
            }
            Outcome::Refused => self.refused += 1,
            _ => self.failed.push(ended.saturating_sub(began)),
        }
        if self.completed.is_empty() {
            self.elapsed = self.elapsed.max(ended);
        }
    }

    pub fn completed(&self) -> u64 {
        self.completed.len() as u64
    }

    pub fn failed(&self) -> u64 {
        self.failed.len() as u64
    }

    pub fn lost(&self) -> u64 {
        self.refused + self.failed()
    }

    /// Whether enough calls completed for their rate to say what the server can do.
    pub fn has_answers(&self) -> bool {
        self.completed() > 0 && self.completed() >= self.failed()
    }

    /// Returns the calls a second that the server works through. A call that fails after some work
    /// has taken the place of that part of a completed one, and counts as that part.
    pub fn capacity(&self) -> f64 {
        let mean = self.mean_call_s();
        let part = |took: &Duration| (took.as_secs_f64() / mean.max(1e-6)).min(1.0);
        self.rate() + self.per_second(self.failed.iter().map(part).sum::<f64>())
    }

    pub fn mean_call_s(&self) -> f64 {
        let took = self.completed.iter().map(|&(began, ended)| ended.saturating_sub(began));
        took.sum::<Duration>().as_secs_f64() / self.completed().max(1) as f64
    }

    pub fn rate(&self) -> f64 {
        self.steady_rate().unwrap_or(self.per_second(self.completed() as f64))
    }

    /// Leaves out the first round of calls, which meet an empty server, and the last, which leave it
    /// half empty. It counts whole rounds, because the calls of one batch end together.
    fn steady_rate(&self) -> Option<f64> {
        let mut ends: Vec<_> = self.completed.iter().map(|&(_, ended)| ended).collect();
        ends.sort_unstable();
        let round = self.workers as usize;
        let rounds = (ends.len() / round).checked_sub(2).filter(|_| self.lost() == 0)?;
        let span = ends[(rounds + 1) * round - 1] - ends[round - 1];
        (!span.is_zero()).then(|| (rounds * round) as f64 / span.as_secs_f64())
    }

    fn per_second(&self, calls: f64) -> f64 {
        calls / self.elapsed.as_secs_f64().max(1e-6)
    }

    fn lost_share(&self) -> f64 {
        self.lost() as f64 / (self.lost() + self.completed()).max(1) as f64
    }

    /// Returns the most calls that were open together and went on to complete.
    fn most_completing(&self) -> u64 {
        let edges = self.completed.iter().flat_map(|&(began, ended)| [(began, 1), (ended, -1)]);
        let mut edges: Vec<(Duration, i64)> = edges.collect();
        edges.sort_unstable();
        let open = edges.iter().scan(0, |open, (_, change)| {
            *open += change;
            Some(*open)
        });
        open.fold(0, i64::max).unsigned_abs()
    }
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;
    use std::collections::BinaryHeap;

    use futures_util::FutureExt;

    use super::*;

    const LIMIT: Duration = Duration::from_secs(120);
    const SERVICE: Duration = Duration::from_millis(200);

    /// What a server does with one request.
    enum Fate {
        Served,
        FailsAtOnce(Outcome),
        FailsAfterItsWork,
        Hangs,
    }

    /// Calibrates a server of 32 slots, and so of 160 calls/s, in virtual time. `fate` is given the
    /// request's number, the time and the requests that the server holds.
    fn calibrate(
        slots: Option<u64>,
        budget_s: u64,
        fate: impl Fn(u64, f64, usize) -> Fate,
    ) -> Step {
        let (mut number, mut clock) = (0, Duration::ZERO);
        let closed_loop = async |workers, length| {
            let mut step = Step::of(workers);
            let mut ready: BinaryHeap<_> = (0..workers).map(|_| Reverse(Duration::ZERO)).collect();
            let mut ends = Vec::<Duration>::new();
            while let Some(Reverse(now)) = ready.pop()
                && now < length
            {
                number += 1;
                ends.retain(|&end| end > now);
                let free_at = ends.len().checked_sub(32).map_or(now, |ahead| ends[ahead]);
                let (outcome, end) = match fate(number, (clock + now).as_secs_f64(), ends.len()) {
                    Fate::Served => (Outcome::Completed, free_at + SERVICE),
                    Fate::FailsAfterItsWork => (Outcome::Error, free_at + SERVICE),
                    Fate::FailsAtOnce(outcome) => (outcome, now),
                    Fate::Hangs => (Outcome::TimedOut, now + Duration::from_secs(600)),
                };
                if end == free_at + SERVICE {
                    ends.push(end);
                }
                step.add(outcome, now, end);
                ready.push(Reverse(end.max(now + Duration::from_millis(100))));
            }
            clock += step.elapsed;
            Ok(step)
        };
        let budget = Duration::from_secs(budget_s);
        let calibration = Calibration {
            budget,
            limit: LIMIT,
            slots,
            trusts_slots: false,
            turns: 1,
            least_calls: 0,
        };
        calibration.run(closed_loop).now_or_never().unwrap().unwrap().step
    }

    /// Calibrates a server on which a round of `n` calls takes `fixed_s + n * each_s`. Returns the
    /// time that it took too.
    fn calibrate_batching(fixed_s: f64, each_s: f64, least_calls: u64) -> (Calibrated, Duration) {
        let mut spent = Duration::ZERO;
        let closed_loop = async |workers, length| {
            let round = Duration::from_secs_f64(fixed_s + workers as f64 * each_s);
            let mut step = Step::of(workers);
            while let began = step.elapsed
                && began < length
            {
                (0..workers).for_each(|_| step.add(Outcome::Completed, began, began + round));
            }
            spent += step.elapsed;
            Ok(step)
        };
        let budget = Duration::from_secs(20);
        let calibration = Calibration {
            budget,
            limit: LIMIT,
            slots: None,
            trusts_slots: false,
            turns: 1,
            least_calls,
        };
        (calibration.run(closed_loop).now_or_never().unwrap().unwrap(), spent)
    }

    #[test]
    fn a_server_that_batches_is_read_within_3_percent() {
        let (found, _) = calibrate_batching(0.2, 0.02, 0);
        assert!((48.5..=50.0).contains(&found.step.capacity()), "{}", found.step.capacity());
        assert_eq!((found.enough_workers, found.is_cut_short), (128, false));
    }

    #[test]
    fn a_slow_server_is_measured_within_the_limit_and_is_said_to_be_cut_short() {
        let (found, spent) = calibrate_batching(10.0, 1.0, 0);
        assert!(spent <= LIMIT && found.is_cut_short && found.step.has_answers(), "{spent:?}");
    }

    #[test]
    fn the_final_step_has_the_calls_that_are_asked_for_as_far_as_the_limit_allows() {
        assert!(calibrate_batching(0.0, 1.0, 0).0.step.completed() < 30);
        assert!(calibrate_batching(0.0, 1.0, 80).0.step.completed() >= 80);
        let (found, spent) = calibrate_batching(0.0, 3.0, 80);
        assert!(spent <= LIMIT && found.step.completed() > 20, "{spent:?}");
    }

    #[track_caller]
    fn assert_near(step: &Step, truth: f64, case: impl std::fmt::Debug) {
        let found = step.capacity();
        assert!(step.has_answers() && (found / truth - 1.0).abs() < 0.1, "{case:?}: {found}");
    }

    #[test]
    fn stray_failures_of_any_kind_leave_the_capacity_as_it_is() {
        let strays: [fn() -> Fate; 3] = [
            || Fate::FailsAtOnce(Outcome::Refused),
            || Fate::FailsAtOnce(Outcome::Error),
            || Fate::FailsAfterItsWork,
        ];
        for (kind, stray) in strays.into_iter().enumerate() {
            for every in [3, 5, 10, 50, 100, u64::MAX] {
                for (slots, budget) in [(None, 2), (None, 20), (Some(32), 2), (Some(32), 20)] {
                    let fate = |n, _, _| if n % every == 0 { stray() } else { Fate::Served };
                    assert_near(
                        &calibrate(slots, budget, fate),
                        160.0,
                        (kind, every, slots, budget),
                    );
                }
            }
        }
    }

    #[test]
    fn a_rare_call_that_hangs_leaves_the_capacity_as_it_is() {
        for every in [100, 500] {
            let fate = |n, _, _| if n % every == 0 { Fate::Hangs } else { Fate::Served };
            assert_near(&calibrate(None, 20, fate), 160.0, every);
        }
    }

    #[test]
    fn a_brief_outage_at_any_moment_leaves_the_capacity_as_it_is() {
        for from in (0..60).map(|tenths| f64::from(tenths) / 10.0) {
            let is_down = |now| (from..from + 0.5).contains(&now);
            let refused = || Fate::FailsAtOnce(Outcome::Refused);
            let fate = |_, now, _| if is_down(now) { refused() } else { Fate::Served };
            assert_near(&calibrate(None, 2, fate), 160.0, from);
        }
    }

    #[test]
    fn a_server_that_turns_calls_away_above_a_cap_is_measured_at_that_cap() {
        for outcome in [Outcome::Refused, Outcome::Error] {
            for (cap, slots) in [(1, None), (5, None), (5, Some(32)), (24, None), (24, Some(32))] {
                let fate = |_, _, held| {
                    if held >= cap { Fate::FailsAtOnce(outcome) } else { Fate::Served }
                };
                let step = calibrate(slots, 4, fate);
                assert_near(&step, cap as f64 * 5.0, (outcome, cap, slots));
                assert_eq!((step.workers, step.lost()), (cap as u64, 0));
            }
        }
    }

    #[test]
    fn slots_that_are_reported_too_low_do_not_end_the_search() {
        assert_near(&calibrate(Some(4), 2, |_, _, _| Fate::Served), 160.0, ());
    }

    #[test]
    fn a_server_that_completes_nothing_has_no_capacity() {
        assert!(!calibrate(None, 2, |_, _, _| Fate::FailsAtOnce(Outcome::Refused)).has_answers());
    }
}
