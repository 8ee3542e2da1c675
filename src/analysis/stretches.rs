//! Pools the steps of a time series where calls are few, so that a chart shows a trend and not dots.

use super::distribution::{Latency, Times};
use super::series::{Series, Step};

/// A stretch has about this many calls. A run with few calls in all gets the lower number.
const CALLS_IN_A_STRETCH: [u64; 2] = [4, 12];
/// The number of calls in a stretch is chosen to leave at least this many stretches, if it can.
const FEWEST_STRETCHES: u64 = 16;

/// Neighbouring steps of one phase, which a fault covers either all or none of.
#[derive(Clone, Copy)]
pub struct Stretch<'a> {
    pub steps: &'a [Step],
    /// The stretch's length, summed over the repeats.
    seconds: f64,
}

impl Series {
    /// Returns a stretch for each step.
    pub fn each_step(&self) -> Vec<Stretch<'_>> {
        self.during_phases().chunks(1).map(|steps| self.stretch(steps)).collect()
    }

    /// Divides each phase into stretches of nearly equal length that have enough calls for a share.
    pub fn pooled(&self) -> Vec<Stretch<'_>> {
        let calls = |steps: &[Step]| steps.iter().map(|step| step.calls).sum::<u64>();
        let [fewest, most] = CALLS_IN_A_STRETCH;
        let wanted = (calls(self.during_phases()) / FEWEST_STRETCHES).clamp(fewest, most);
        let alike = self.during_phases().chunk_by(|a, b| a.phase == b.phase && a.fault == b.fault);
        let divided = alike.flat_map(|steps| {
            let parts = ((calls(steps) / wanted) as usize).clamp(1, steps.len());
            let start = move |part: usize| part * steps.len() / parts;
            (0..parts).map(move |part| &steps[start(part)..start(part + 1)])
        });
        divided.map(|steps| self.stretch(steps)).collect()
    }

    pub fn stretch<'a>(&self, steps: &'a [Step]) -> Stretch<'a> {
        let repeats: usize = steps.iter().map(|step| step.repeats).sum();
        Stretch { steps, seconds: repeats as f64 * self.step_s }
    }
}

impl Stretch<'_> {
    fn sum(self, count: impl Fn(&Step) -> u64) -> u64 {
        self.steps.iter().map(count).sum()
    }

    /// Returns the rate in one repeat, or `None` if the count is unknown.
    pub fn per_second(self, count: fn(&Step) -> Option<u64>) -> Option<f64> {
        Some(self.steps.iter().map(count).sum::<Option<u64>>()? as f64 / self.seconds)
    }

    pub fn peak(self, value: fn(&Step) -> Option<f64>) -> Option<f64> {
        self.steps.iter().filter_map(value).reduce(f64::max)
    }

    pub fn completed_pct(self) -> Option<f64> {
        percent(self.sum(|step| step.completed), self.sum(|step| step.calls))
    }

    pub fn timely_pct(self) -> Option<f64> {
        percent(self.sum(|step| step.timely.unwrap_or(0)), self.sum(|step| step.with_deadline))
    }

    pub fn ttft_p95(self) -> Option<Latency> {
        self.p95(|step| &step.ttft, self.sum(|step| step.unanswered_streams))
    }

    pub fn e2e_p95(self) -> Option<Latency> {
        self.p95(|step| &step.e2e, self.sum(|step| step.calls - step.completed))
    }

    fn p95(self, times: fn(&Step) -> &Times, unanswered: u64) -> Option<Latency> {
        let mut all = Times::default();
        self.steps.iter().for_each(|step| all.absorb(times(step)));
        all.with_unanswered(unanswered).map(|all| all.p95)
    }
}

fn percent(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 * 100.0 / whole as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000;

    /// Builds five minutes of calls at even gaps. Those of the first minute take 1 s, and the others 9 s.
    fn series(gap_us: u64) -> Series {
        let mut series = Series::new(300 * SECOND, &[("a", 60 * SECOND), ("b", 300 * SECOND)]);
        for at_us in (0..300 * SECOND).step_by(gap_us as usize) {
            let step = series.at(at_us);
            (step.calls, step.completed) = (step.calls + 1, step.completed + 1);
            step.e2e.add(Some(if at_us < 60 * SECOND { SECOND } else { 9 * SECOND }));
        }
        series.finished(&[300 * SECOND])
    }

    #[test]
    fn a_repeat_that_ended_early_does_not_lower_the_rates_after_its_end() {
        let (mut series, lengths_us) =
            (Series::new(60 * SECOND, &[("a", 60 * SECOND)]), [60 * SECOND, 20 * SECOND]);
        for length_us in lengths_us {
            (0..length_us).step_by(SECOND as usize).for_each(|at_us| series.at(at_us).calls += 1);
            series.add_wait(0, length_us);
        }
        for stretch in series.finished(&lengths_us).each_step() {
            assert_eq!(stretch.per_second(|step| Some(step.calls)), Some(1.0));
            assert_eq!(stretch.steps[0].waiting_calls, Some(1.0));
        }
    }

    #[test]
    fn few_calls_are_pooled_within_their_phase_and_none_is_lost() {
        let series = series(10 * SECOND);
        let pooled = series.pooled();
        let p95s: Vec<_> = pooled.iter().map(|one| one.e2e_p95().unwrap().to_string()).collect();
        assert_eq!(p95s, [&["1.00 s"][..], &["9.00 s"; 6]].concat());
        for stretch in pooled {
            assert_eq!(stretch.per_second(|step| Some(step.calls)), Some(0.1));
        }
    }

    #[test]
    fn many_calls_keep_every_step_and_its_percentile() {
        let series = series(1000);
        let pooled = series.pooled();
        assert_eq!(pooled.len(), 60);
        assert_eq!(pooled[59].e2e_p95(), Some(Latency::Ms(9000.0)));
    }
}
