//! The part of a checkup that loads the real server: speed, capacity, the fit, and a test of the fit.

use std::time::Duration;

use super::{Alone, CAPACITY_CALLS, Examiner, ONE_WARM_REPEAT, OverloadTest, SERVER_FILE, Speed};
use crate::analysis::Stats;
use crate::error::{Error, Exit, Result};
use crate::fit::{FEWEST_REQUESTS, Fit, Sizes};
use crate::input::written;
use crate::plan::STORM_HEIGHT;
use crate::record::Capacity;
use crate::runner::trial;
use crate::sim::ServerProfile;
use crate::terms::{Warning, WarningCode};
use crate::units::{about, figure};

/// These are shares of the whole budget. The last two are limits, which a quick server stays far below.
const SPEED_SHARE: f64 = 0.008;
const CALIBRATION_SHARE: f64 = 0.03;
const CAPACITY_LIMIT_SHARE: f64 = 0.22;
const PROBE_LIMIT_SHARE: f64 = 0.1;
/// One of the probe's answers takes this share of the probe's limit.
const PROBE_ANSWER_SHARE: f64 = 0.25;
const FEWEST_PROBE_TOKENS: u64 = 64;
/// These are the most that the two runs take of the time that is left at their start.
const CALM_SHARE: f64 = 0.55;
const OVERLOAD_SHARE: f64 = 0.5;
/// Each run wants this many calls, and at least this share of the budget to show a speed that wanders.
const CALM_CALLS: f64 = 300.0;
const OVERLOAD_CALLS: f64 = 100.0;
const LEAST_RUN_SHARE: f64 = 0.04;
/// An overload queues this many rounds of calls at most, because a quick server would get thousands.
const MOST_QUEUED_ROUNDS: u64 = 4;
const MOST_QUEUED_CALLS: u64 = 200;
/// A prediction of the overload that is off by more than this factor earns a warning.
const TOLERATED_SLOWNESS: f64 = 1.3;

impl Examiner<'_> {
    pub(super) async fn measure_speed(&mut self) -> Result<()> {
        self.begin("timing one call at a time, cold and warm");
        let duration = written(self.request.budget.mul_f64(SPEED_SHARE));
        let text = self.workload_text(&format!(
            "repeats = {{ cold = 1, warm = 1 }}\n\
             phase = [{{ name = 'alone', concurrency = 1, duration = '{duration}' }}]"
        ));
        let (_, summary) = self.run("speed", &text, None, None).await?;
        let warm = Alone::of(&summary.warm).ok_or_else(|| no_answers(&summary.warm))?;
        let cold = summary.cold.as_ref().and_then(|cold| cold.ttft_ms.or(cold.e2e_ms)?.max.ms());
        // A router's model is loaded before the cold calls, but a user would have waited for it.
        let loading_ms =
            summary.cold_start.as_ref().and_then(|cold| cold.startup_ms).unwrap_or(0.0);
        let cold_method = summary.cold_start.map(|cold| cold.method);
        self.found.speed =
            Some(Speed { warm, cold_ms: cold.map(|ms| ms + loading_ms), cold_method });
        Ok(())
    }

    pub(super) async fn measure_capacity(&mut self) -> Result<Capacity> {
        self.begin("measuring the capacity");
        let budget = self.request.budget;
        let calibration = written(budget.mul_f64(CALIBRATION_SHARE));
        let keys =
            format!("calibration = '{calibration}'\nphase = [{{ concurrency = 1, calls = 1 }}]");
        let mut job = self.job("capacity", &self.workload_text(&keys))?;
        job.preparation.time_limit = Some(budget.mul_f64(CAPACITY_LIMIT_SHARE));
        job.preparation.capacity_calls = CAPACITY_CALLS;
        let capacity = self.interrupt.or(trial::capacity(job, None, false, self.interrupt)).await?;
        if capacity.cut_short {
            let words = "more calls at once might still have raised the capacity when its time ran out, so \
                         it may be too low; give a longer --budget";
            self.warn([Warning::new(WarningCode::CapacityCutShort, words)]);
        }
        self.found.capacity_per_s = Some(capacity.calls_per_s);
        self.found.capacity_calls = Some(capacity.calls);
        self.preparation.capacity = Some(capacity);
        let limit = budget.mul_f64(PROBE_LIMIT_SHARE);
        let speed = self.found.speed.as_ref().and_then(|speed| speed.warm.output_tokens_per_s);
        self.preparation.time_limit = Some(limit);
        self.preparation.probe_tokens = speed.map(|speed| {
            ((speed * limit.as_secs_f64() * PROBE_ANSWER_SHARE) as u64).max(FEWEST_PROBE_TOKENS)
        });
        Ok(capacity)
    }

    /// Runs the server from one call at a time to an overload, and fits the simulation to that.
    pub(super) async fn fit(&mut self, capacity: Capacity) -> Result<Fit> {
        let (rate, workers) = (capacity.calls_per_s, capacity.concurrency);
        let probe = self.request.budget.mul_f64(PROBE_LIMIT_SHARE * (1.0 + PROBE_ANSWER_SHARE));
        let most = self.left().saturating_sub(probe).mul_f64(CALM_SHARE);
        let seconds = self.run_seconds(most, CALM_CALLS, capacity);
        let calls = |share: f64| (seconds * share * rate) as u64;
        if calls(1.0) < FEWEST_REQUESTS as u64 {
            return Err(self.too_slow(rate));
        }
        self.begin("running from a light load to a short overload, to fit the simulation");
        let alone = written(Duration::from_secs_f64(seconds * 0.12));
        let mut phases =
            vec![format!("{{ name = 'alone', concurrency = 1, duration = '{alone}' }}")];
        // A slow server has no time to stand idle, so it gets all its further calls in one overload.
        let queued = match calls(0.3) >= workers * 2 {
            true => {
                phases.push(format!(
                    "{{ name = 'busy', load = '70%', calls = {} }}",
                    calls(0.3 * 0.7)
                ));
                phases.push(format!(
                    "{{ name = 'full', concurrency = {workers}, calls = {} }}",
                    calls(0.33)
                ));
                calls(0.25)
            }
            false => calls(0.88).max(FEWEST_REQUESTS as u64),
        };
        let queued = queued.min(most_queued(capacity));
        phases.push(format!("{{ name = 'overload', load = '400%', calls = {queued} }}"));
        let keys =
            format!("seed = 7\nprobe = true\n{ONE_WARM_REPEAT}\nphase = [{}]", phases.join(", "));
        let (run, summary) = self.run("calm", &self.workload_text(&keys), None, None).await?;
        let alone = summary.phases.first().and_then(|(_, stats)| Alone::of(stats));
        if let Some((speed, alone)) = self.found.speed.as_mut().zip(alone)
            && alone.calls > speed.warm.calls
        {
            speed.warm = alone;
        }
        let fit = Fit::of(&run, Sizes { slots: None, kv_tokens: None, batch_tokens: None }, None)?;
        (self.request.savers.fit)(&fit, &self.request.out.join(SERVER_FILE))?;
        self.warn(fit.warnings.clone());
        Ok(fit)
    }

    /// Sends a short overload to the real server and to the simulated one. The fit's range is widened
    /// to hold the difference, so that the range of the surge and the test of the cure hold it too.
    pub(super) async fn test_fit(
        &mut self,
        mut fit: Fit,
        capacity: Capacity,
    ) -> Result<ServerProfile> {
        self.begin("testing the fit on an overload that it has not seen");
        let seconds =
            self.run_seconds(self.left().mul_f64(OVERLOAD_SHARE), OVERLOAD_CALLS, capacity);
        let calls = (seconds * capacity.calls_per_s) as u64;
        let surge = (calls * 4 / 5).clamp(2, most_queued(capacity));
        let text = self.workload_text(&format!(
            "seed = 8\n{ONE_WARM_REPEAT}\nphase = [\
             {{ name = 'surge', load = '{}%', calls = {surge} }}, \
             {{ name = 'after', load = '60%', calls = {} }}]",
            (STORM_HEIGHT * 100.0).round(),
            surge.div_ceil(5)
        ));
        let (_, real) = self.run("overload", &text, None, None).await?;
        let (_, simulated) = self.run("overload-simulated", &text, None, Some(&fit.server)).await?;
        let [measured, predicted] = [&real, &simulated].map(|run| run.warm.e2e_all_ms?.p95.ms());
        let Some((measured_ms, predicted_ms)) = measured.zip(predicted) else {
            let words = "over 5% of the calls of a short overload got no answer, so the fit could not \
                         be tested; the simulation does not know why they failed";
            self.warn([Warning::new(WarningCode::FitUntested, words)]);
            return Ok(fit.server);
        };
        let test = OverloadTest { calls: real.warm.calls, predicted_ms, measured_ms };
        self.found.overload_test = Some(test);
        if test.slowness().ln().abs() > TOLERATED_SLOWNESS.ln() {
            let (speed, bias) =
                if test.slowness() > 1.0 { ("slower", "hopeful") } else { ("faster", "cautious") };
            let words = format!(
                "in an overload the server was {speed} than its simulation, and took {} times as long; \
                 the predictions may be too {bias}, so confirm them before you act on them",
                figure(test.slowness())
            );
            self.found.warnings.retain(|warning| warning.code != WarningCode::PoorFit);
            self.warn([Warning::new(WarningCode::PoorFit, words)]);
        }
        if let Some([least, most]) =
            fit.server.fitted.as_mut().and_then(|fitted| fitted.slowness.as_mut())
        {
            let hundredths = test.slowness().clamp(0.1, 10.0) * 100.0;
            (*least, *most) =
                (least.min(hundredths.floor() / 100.0), most.max(hundredths.ceil() / 100.0));
        }
        (self.request.savers.fit)(&fit, &self.request.out.join(SERVER_FILE))?;
        Ok(fit.server)
    }

    /// Returns the length of a run that wants so many `calls`, and may take at `most` so long.
    fn run_seconds(&self, most: Duration, calls: f64, capacity: Capacity) -> f64 {
        let calls = calls.max((capacity.concurrency * MOST_QUEUED_ROUNDS * 2) as f64);
        let least = self.request.budget.as_secs_f64() * LEAST_RUN_SHARE;
        (calls / capacity.calls_per_s).max(least).min(most.as_secs_f64())
    }

    fn too_slow(&self, rate: f64) -> Error {
        // The steps before the fit take up to half of any budget.
        let needed_s = FEWEST_REQUESTS as f64 * 1.25 / rate / CALM_SHARE;
        let needed_s =
            (needed_s * 2.0).max((needed_s + self.request.began.elapsed().as_secs_f64()) * 1.2);
        let words = format!(
            "a budget of {} is too short for a server that finishes {} calls a second",
            about(self.request.budget),
            figure(rate)
        );
        Error::new(Exit::Inconclusive, words).help(format!(
            "give --budget {}m, or shorter answers with --max-tokens",
            (needed_s / 60.0).ceil()
        ))
    }
}

fn most_queued(capacity: Capacity) -> u64 {
    (capacity.concurrency * MOST_QUEUED_ROUNDS).max(MOST_QUEUED_CALLS)
}

fn no_answers(warm: &Stats) -> Error {
    let cause = warm.errors.first().map(|error| format!(": {}", error.message)).unwrap_or_default();
    Error::failed(format!("the server completed none of {} calls{cause}", warm.calls))
        .help("mend what the server complains of")
}
