//! Load that is sent for its effect and not recorded: warming up, and finding the capacity.
//!
//! None of it leaves a measured prompt in the server's cache.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::calibration::{Calibrated, Calibration, Step};
use super::pass::{Pass, PassEvent};
use super::target::{Caching, Target};
use crate::config::{Class, Length, Policy, RetryRule, Reuse, TaskShape};
use crate::console;
use crate::error::{Error, Result};
use crate::os::{Interrupt, unique_id};
use crate::record::{CallSize, Capacity, Reference};
use crate::schedule::{PlannedPhase, Schedule, calls_per_task};
use crate::terms::{CacheState, Outcome, Repeat};
use crate::units::{self, counted, figure};

/// A step that takes long says this often that it is still going.
const PROGRESS_GAP: Duration = Duration::from_secs(10);

/// One call at a time is timed for this fraction of `calibration`.
const LONE_SHARE: u32 = 8;

pub struct Unmeasured<'a> {
    target: &'a Target,
    interrupt: &'a Interrupt,
    caching: Caching,
    passes: u64,
}

impl<'a> Unmeasured<'a> {
    pub fn new(target: &'a Target, interrupt: &'a Interrupt) -> Self {
        Self { target, interrupt, caching: Caching::Fresh, passes: 0 }
    }

    /// Sends a few calls, so that one-time work such as loading and compiling is not measured.
    pub async fn warm_up(&mut self) -> Result<()> {
        let workers = self.slots().unwrap_or(1).min(4);
        self.step(workers, Length::Calls(workers)).await.map(drop)
    }

    /// Measures capacity in the state of the prompt cache that most of the load will meet.
    pub async fn measure_capacity(&mut self) -> Result<Capacity> {
        let job = &self.target.job;
        // Cached prompts may need a second measurement, which shares the time limit.
        let times = if job.workload.prompts.reuse == Reuse::Cached { 2 } else { 1 };
        let limit = self.target.server().map_or(Duration::MAX, |_| job.calibration_limit() / times);
        let on_misses = self.saturate(limit).await?;
        let (schedule, prompts) = (job.schedule(Some(on_misses))?, job.prompts.count() as u64);
        let calls: u64 = schedule.phases.iter().filter_map(PlannedPhase::calls).sum();
        if job.workload.prompts.reuse == Reuse::Fresh
            || calls * (schedule.repeats.len() as u64) < 2 * prompts
        {
            return Ok(on_misses);
        }
        console::progress(
            "Most calls will repeat a prompt, so capacity is measured again on cache hits",
        );
        self.caching = Caching::Apart(unique_id());
        self.step(on_misses.concurrency, Length::Calls(prompts)).await?;
        Ok(Capacity { on_cache_hits: true, ..self.saturate(limit).await? })
    }

    /// Measures the rate of completed calls under a closed loop that saturates the server.
    async fn saturate(&mut self, limit: Duration) -> Result<Capacity> {
        let is_real = self.target.server().is_some();
        if is_real {
            console::progress(format_args!(
                "Measuring capacity, for at most about {}",
                units::time(limit)
            ));
        }
        let job = &self.target.job;
        let turns = job.prompts.parts.iter().map(|part| part.turns.div_ceil(part.size as u64));
        let budget = job.workload.calibration;
        let calibration = Calibration {
            budget,
            limit: limit - budget / LONE_SHARE,
            slots: self.slots(),
            trusts_slots: !is_real,
            turns: turns.max().unwrap_or(1),
            least_calls: job.preparation.capacity_calls,
        };
        let closed_loop = async |workers, length| {
            let step = self.step(workers, Length::Duration(length)).await?;
            if is_real {
                console::progress(format_args!(
                    "  {workers} at a time: {} calls/s",
                    figure(step.rate())
                ));
            }
            Ok(step)
        };
        let Calibrated { step: last, enough_workers, is_cut_short } =
            calibration.run(closed_loop).await?;
        self.require_answers(&last)?;
        // This only serves to notice drift, which is not worth much of a tight limit.
        let is_too_slow =
            job.preparation.time_limit.is_some() && last.mean_call_s() > limit.as_secs_f64() / 4.0;
        let lone = match is_too_slow {
            true => Step::of(1),
            false => self.step(1, Length::Duration(budget / LONE_SHARE)).await?,
        };
        console::progress_once(format!(
            "{} is {} calls/s ({} in {}, {} at a time)",
            if is_real { "Capacity" } else { "Simulated capacity" },
            figure(last.capacity()),
            counted(last.completed(), "call"),
            units::time(last.elapsed),
            last.workers
        ));
        Ok(Capacity {
            calls_per_s: last.capacity(),
            concurrency: last.workers,
            calls: last.completed(),
            failed: last.failed(),
            refused: Some(last.refused),
            on_cache_hits: false,
            enough_concurrency: Some(enough_workers),
            cut_short: is_cut_short,
            reference: lone.has_answers().then(|| Reference {
                lone_call_s: lone.mean_call_s(),
                lone_call: CallSize::mean(lone.sizes.iter().copied()),
                full_load_call: CallSize::mean(last.sizes.iter().copied()),
            }),
        })
    }

    /// Returns the slots of all replicas together. Those of several models do not add up.
    fn slots(&self) -> Option<u64> {
        let workload = &self.target.job.workload;
        let replicas =
            Some(workload.pool_size()).filter(|&all| all == workload.destinations().len())?;
        Some(self.target.pin.count("runtime.slots")?.saturating_mul(replicas as u64))
    }

    fn require_answers(&self, step: &Step) -> Result<()> {
        if step.has_answers() {
            return Ok(());
        }
        let (failed, cause) = (step.lost(), step.last_error.as_deref().unwrap_or_default());
        Err(Error::failed(format!(
            "capacity cannot be measured: {failed} of {} calls failed ({cause})",
            failed + step.completed()
        ))
        .at(self.target.job.workload.origin("phase"))
        .help("mend what the server complains of, or give each phase a `rate` in place of `load`"))
    }

    async fn step(&mut self, workers: u64, length: Length) -> Result<Step> {
        let (target, workload) = (self.target, &self.target.job.workload);
        // Each step gets a new seed, so its order of prompts differs from other steps and from
        // measured repeats.
        self.passes += 1;
        let repeat = Repeat { state: CacheState::Warm, repeat: 0 };
        let classes: Vec<_> = workload.classes.iter().map(unpaced).collect();
        let mean = calls_per_task(classes.iter().map(|class| (class.share, class.task_shape)));
        let phases = vec![PlannedPhase::closed(workers, length, mean)];
        let seed = workload.seed.wrapping_add(self.passes);
        let schedule =
            Schedule::of(seed, &classes, &target.job.prompts.sizes(), phases, vec![repeat]);
        // A model can take as long to load on its first call as a server takes to start.
        let patience = workload.server.startup_timeout;
        let layers = vec![RetryRule { timeout: Some(patience), ..RetryRule::default() }];
        let pass = Pass {
            target,
            classes: &classes,
            freshness: target.freshness(&self.caching),
            schedule: &schedule,
            repeat,
            policy: &Policy { layers, ..Policy::default() },
            drain: patience,
            id: format!("unmeasured-{}", unique_id()),
            clock: Instant::now(),
            is_measured: false,
            cutoff: None,
        };
        let start = pass.now();
        let (mut step, completed) = (Step::of(workers), Cell::new(0));
        let count = |pass_event| {
            if let PassEvent::Call(call, _) = pass_event {
                let since_start = |at_us| Duration::from_micros(at_us).saturating_sub(start);
                step.add(call.outcome, since_start(call.planned_us), since_start(call.ended_us));
                step.sizes.extend(call.answer().map(|answer| answer.size()));
                completed.set(step.completed());
                if call.outcome != Outcome::Completed {
                    let error = call.last_execution.and_then(|last| last.error);
                    step.last_error = error.or(Some(call.outcome.words().to_owned()));
                }
            }
            Ok(())
        };
        let report_progress = async {
            let limit = format!(
                ". A call is given up after {} (server.startup_timeout)",
                units::time(patience)
            );
            let mut remark = limit.as_str();
            loop {
                tokio::time::sleep(PROGRESS_GAP).await;
                let (calls, none) = (counted(completed.get(), "call"), completed.get() == 0);
                let remark = if none { std::mem::take(&mut remark) } else { "" };
                console::progress(format_args!(
                    "  {calls} completed so far, {workers} at a time{remark}"
                ));
            }
        };
        tokio::select! {
            biased;
            ended = pass.run(start, self.interrupt, None, count) => ended?,
            never = report_progress, if target.server().is_some() => never,
        }
        Ok(step)
    }
}

/// Returns the class without think time, fan-out or retries, so that each worker always has one
/// call in flight.
fn unpaced(class: &Class) -> Class {
    let task_shape = match class.task_shape {
        TaskShape::Conversation { turns, mean_turns, .. } => {
            TaskShape::Conversation { think_time: Default::default(), turns, mean_turns }
        }
        TaskShape::OneCall | TaskShape::FanOut { .. } => TaskShape::OneCall,
    };
    Class { layers: Vec::new(), task_shape, ..class.clone() }
}
