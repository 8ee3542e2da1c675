//! A time series of the warm repeats, which are overlaid from their starts.

use schemars::JsonSchema;
use serde::Serialize;

use super::distribution::{Latency, Times};
use super::faults::FaultSummary;
use super::storm::Storm;
use crate::config::FaultKind;
use crate::units::seconds;

/// The phases are divided into this many steps, so arms with one schedule get the same steps.
const STEPS: u64 = 60;
/// The series grows to at most this many steps, and anything later counts in the last one.
const MOST_STEPS: u64 = 10 * STEPS;

#[derive(Debug, Serialize, JsonSchema)]
pub struct Series {
    pub step_s: f64,
    pub steps: Vec<Step>,
    #[serde(skip)]
    step_us: u64,
}

/// Calls count where they were planned, attempts and executions where they were sent.
#[derive(Debug, Default, Serialize, JsonSchema)]
pub struct Step {
    pub at_s: f64,
    /// `None` once the last phase has ended.
    pub phase: Option<String>,
    /// The fault that was under way for any part of the step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<FaultKind>,
    pub calls: u64,
    pub completed: u64,
    pub with_deadline: u64,
    pub timely: Option<u64>,
    #[serde(flatten)]
    pub storm: Storm,
    pub peak_server_queue: Option<f64>,
    /// The mean number of calls that have arrived and have no first token yet, in one repeat.
    /// Null once the last phase has ended.
    pub waiting_calls: Option<f64>,
    /// Of the streamed calls that arrived in the step; unanswered ones rank last.
    pub ttft_p95_ms: Option<Latency>,
    pub peak_gpu_memory_mib: Option<f64>,
    /// So many repeats reached this step. One that was interrupted, or a quick storm, ends early.
    #[serde(skip)]
    pub repeats: usize,
    #[serde(skip)]
    pub e2e_sum_us: f64,
    #[serde(skip)]
    pub ttft: Times,
    #[serde(skip)]
    pub e2e: Times,
    #[serde(skip)]
    pub unanswered_streams: u64,
}

impl Series {
    /// Creates an empty series. `phases` holds each phase's name and its end, from the repeat's
    /// start.
    pub fn new(length_us: u64, phases: &[(&str, u64)]) -> Self {
        let step_us = length_us.div_ceil(STEPS).max(1000);
        let mut series = Self { step_s: seconds(step_us), steps: Vec::new(), step_us };
        series.at(length_us.saturating_sub(1));
        for (index, step) in (0..).zip(&mut series.steps) {
            let middle = (step_us * index).saturating_add(step_us / 2);
            let phase = phases.iter().find(|&&(_, end)| middle < end).or(phases.last());
            step.phase = phase.map(|&(name, _)| name.to_owned());
        }
        series
    }

    pub fn at(&mut self, offset_us: u64) -> &mut Step {
        let index = (offset_us / self.step_us).min(MOST_STEPS - 1);
        let at_s = |index: u64| seconds(index.saturating_mul(self.step_us));
        let new = |index| Step { at_s: at_s(index), ..Step::default() };
        self.steps.extend((self.steps.len() as u64..=index).map(new));
        &mut self.steps[index as usize]
    }

    /// Returns the step at an offset, without extending the series to reach it.
    pub fn reached(&mut self, offset_us: u64) -> Option<&mut Step> {
        self.steps.get_mut((offset_us / self.step_us) as usize)
    }

    /// Adds a call that waited between the two offsets to `waiting_calls` of the steps it spans.
    pub fn add_wait(&mut self, from_us: u64, to_us: u64) {
        let during = self.during_phases().len();
        let step_us = self.step_us;
        let steps = (0u64..).zip(&mut self.steps[..during]).skip((from_us / step_us) as usize);
        for (index, step) in steps.take_while(|&(index, _)| index.saturating_mul(step_us) < to_us) {
            let end = to_us.min((index + 1).saturating_mul(step_us));
            *step.waiting_calls.get_or_insert(0.0) +=
                end.saturating_sub(from_us.max(index * step_us)) as f64 / step_us as f64;
        }
    }

    pub fn mark(&mut self, fault: &FaultSummary) {
        let (step_s, end_s) = (self.step_s, fault.at_s + fault.lasted_s);
        // A fault of no length still marks the step that it falls in.
        let meets = |step: &&mut Step| {
            step.at_s + step_s > fault.at_s && (step.at_s < end_s || step.at_s <= fault.at_s)
        };
        self.steps.iter_mut().filter(meets).for_each(|step| step.fault = Some(fault.kind));
    }

    /// `lengths_us` holds the length of each repeat.
    pub fn finished(mut self, lengths_us: &[u64]) -> Self {
        for step in &mut self.steps {
            let reached = lengths_us.iter().filter(|&&length_us| seconds(length_us) > step.at_s);
            step.repeats = reached.count().max(1);
            let waiting = step.waiting_calls.unwrap_or(0.0) / step.repeats as f64;
            step.waiting_calls = step.phase.is_some().then_some((waiting * 1e3).round() / 1e3);
            step.ttft_p95_ms =
                step.ttft.with_unanswered(step.unanswered_streams).map(|all| all.p95);
        }
        self
    }

    pub fn during_phases(&self) -> &[Step] {
        &self.steps[..self.steps.partition_point(|step| step.phase.is_some())]
    }

    /// Returns whether the last quarter's calls took much longer than the first quarter's, which
    /// means that a backlog is growing.
    pub fn is_falling_behind(&self) -> bool {
        let steps = self.during_phases();
        let quarter = steps.len() / 4;
        mean_e2e_us(&steps[steps.len() - quarter..]) > 1.5 * mean_e2e_us(&steps[..quarter])
    }

    /// Returns whether the calls of some tenth of the run took three times as long as those of its
    /// fastest quarter, which means that a backlog built up, even if it cleared later.
    pub fn had_backlog(&self) -> bool {
        let steps = self.during_phases();
        let means = |parts: usize| steps.windows((steps.len() / parts).max(1)).map(mean_e2e_us);
        let fastest = means(4).fold(f64::INFINITY, f64::min);
        means(10).any(|mean| mean > 3.0 * fastest)
    }
}

/// Returns NaN if no call completed, so that every comparison with it is false.
fn mean_e2e_us(steps: &[Step]) -> f64 {
    let completed: u64 = steps.iter().map(|step| step.completed).sum();
    steps.iter().map(|step| step.e2e_sum_us).sum::<f64>() / completed as f64
}
