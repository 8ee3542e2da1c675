//! One steady load, run and judged: a point on the curve of latency against throughput.

use std::time::Duration;

use serde::Serialize;

use crate::analysis::{Distribution, Finding, Summary};
use crate::error::Result;
use crate::gate::{Gate, Limit, Ruling};
use crate::record::Run;
use crate::units::{figure, share};

/// A wait that grows by this many seconds a second means 10% more load than the server can take.
const RUNAWAY_GROWTH: f64 = 0.1;
const LEAST_COMPLETED: f64 = 0.9;

#[derive(Clone, Serialize)]
pub struct Step {
    /// The step's run is in a folder of this name, inside the search's folder.
    pub run: String,
    /// Exactly one of `rate` and `concurrency` is set.
    pub rate: Option<f64>,
    pub concurrency: Option<u64>,
    pub calls: u64,
    pub completed: u64,
    pub completed_per_s: Option<f64>,
    pub output_tokens_per_s: Option<f64>,
    pub output_tokens_per_s_per_user: Option<f64>,
    /// So many users make this load, if each waits for its answer and then thinks for the think time.
    pub users: Option<u64>,
    /// Both distributions cover all calls, with the unanswered ones ranked last.
    pub ttft_all_ms: Option<Distribution>,
    pub e2e_all_ms: Option<Distribution>,
    /// The server did not keep up, whatever the limits say.
    pub saturated: bool,
    pub result: Finding,
    /// These are the reasons why the step did not pass.
    pub reasons: Vec<String>,
}

impl Step {
    pub(super) fn of(run: &Run, summary: &Summary, think_time: Option<Duration>) -> Result<Self> {
        let (warm, rate) = (&summary.warm, run.schedule.phases[0].rate());
        let mut limits = Limit::read_all(&run.workload.limits, &run.workload)?;
        limits.retain(|limit| !limit.is_implied);
        let rulings = Gate::judge(run, None, &limits, None)?.limits;
        let saturation = match rate {
            _ if (warm.completed as f64) < warm.calls as f64 * LEAST_COMPLETED => {
                Some(format!("only {} of the calls completed", share(warm.completed, warm.calls)))
            }
            Some(_) => wait_growth(run)?.filter(|&growth| growth > RUNAWAY_GROWTH).map(|growth| {
                format!("the queue kept growing, by {growth:.2} s of waiting a second")
            }),
            None => None,
        };
        let missed = rulings.iter().filter(|ruling| ruling.result != Finding::Pass);
        let reasons = missed.map(Ruling::why_unmet);
        let results = rulings.iter().map(|ruling| ruling.result);
        let completed_per_s = warm.completed_per_hour.map(|calls| calls / 3600.0);
        // This is Little's law. A short step can complete calls faster than it was offered them.
        let users = |think_time: Duration| {
            let calls_per_s = completed_per_s?.min(rate.unwrap_or(f64::MAX));
            let users = calls_per_s * (think_time.as_secs_f64() + warm.e2e_ms?.mean.ms()? / 1e3);
            // The workers of a closed loop are users who do not even think.
            let workers = run.workload.phases[0].concurrency.filter(|_| rate.is_none());
            Some((users as u64).max(workers.unwrap_or(0)))
        };
        Ok(Self {
            run: run.name(),
            rate,
            concurrency: run.workload.phases[0].concurrency.filter(|_| rate.is_none()),
            calls: warm.calls,
            completed: warm.completed,
            completed_per_s,
            output_tokens_per_s: warm.rates.output_tokens_per_s,
            output_tokens_per_s_per_user: warm.rates.output_tokens_per_s_per_user,
            users: think_time.and_then(users),
            ttft_all_ms: warm.ttft_all_ms,
            e2e_all_ms: warm.e2e_all_ms,
            saturated: saturation.is_some(),
            result: results
                .chain(saturation.as_ref().map(|_| Finding::Fail))
                .fold(Finding::Pass, Finding::max),
            reasons: saturation.into_iter().chain(reasons).collect(),
        })
    }

    pub fn passes(&self) -> bool {
        self.result == Finding::Pass
    }

    pub fn words(&self) -> String {
        match self.concurrency {
            Some(calls) => format!("a concurrency of {calls}"),
            None => format!("{} calls/s", figure(self.load())),
        }
    }

    /// Returns the step's rate or its concurrency.
    pub fn load(&self) -> f64 {
        self.rate.or(self.concurrency.map(|calls| calls as f64)).unwrap_or(0.0)
    }
}

/// Measures how fast the wait grows from the first third of a repeat's calls to the last third, in
/// the median repeat. Without this check, a short step could meet a generous limit at a rate that
/// the server cannot sustain.
fn wait_growth(run: &Run) -> Result<Option<f64>> {
    let mut repeats = std::collections::BTreeMap::<_, Vec<_>>::new();
    run.calls(|call| {
        // TTFT is used where it is known, because the length of an answer hides the wait.
        let wait_us = call.figures().and_then(|figures| figures.ttft_us).unwrap_or(call.age_us());
        repeats.entry(call.place.repeat).or_default().push([call.planned_us, wait_us]);
        Ok(())
    })?;
    let median = |mut values: Vec<f64>| {
        values.sort_by(f64::total_cmp);
        values.get(values.len() / 2).copied()
    };
    let growth = |mut calls: Vec<[u64; 2]>| {
        calls.sort_unstable();
        let thirds = [&calls[..calls.len() / 3], &calls[calls.len() - calls.len() / 3..]];
        let change = |part: usize| {
            let [first, last] =
                thirds.map(|third| median(third.iter().map(|call| call[part] as f64).collect()));
            Some(last? - first?)
        };
        Some(change(1)? / change(0).filter(|&apart| apart > 0.0)?)
    };
    Ok(median(repeats.into_values().filter_map(growth).collect()))
}
