//! Plays a workload's storm on the simulated server many times, on every core.

use std::time::Duration;

use super::storm_outcomes::OutcomeCounter;
use super::{SearchContext, StormOutcomes};
use crate::analysis::recovery_doubts;
use crate::config::{Fault, Phase, Policy, Workload};
use crate::console;
use crate::error::{Error, Exit, Result};
use crate::os::Interrupt;
use crate::parallel::in_parallel;
use crate::plan::Job;
use crate::record::Capacity;
use crate::runner::trial::{Bench, Trial};
use crate::schedule::{PlannedPhase, Schedule, Triggers};
use crate::sim::ServerProfile;
use crate::terms::{CacheState, FEWEST_JUDGED_CALLS, MOST_CALLS, Repeat};
use crate::units::count;

/// A seed is a repeat's number. The policy search uses twice as many seeds as it reports.
pub const MOST_SEEDS: u64 = 50;
/// With more calls than this in a repeat, chance matters little and a trial takes long.
const MANY_CALLS: u64 = 10_000;
/// With at most this many, chance matters much and a trial is quick.
const FEW_CALLS: u64 = 1000;
/// A seed whose arrivals leave too few calls to judge is replaced, at most this many times.
const SPARE_SEEDS: u64 = 3;

pub struct Simulator<'a> {
    bench: Bench,
    pub profile: ServerProfile,
    interrupt: &'a Interrupt,
    pub capacity: Capacity,
    pub schedule: Schedule,
    pub triggers: Triggers,
    pub seeds: u64,
    /// This is the user's own policy, with the workload's time scale applied.
    pub policy: Policy,
}

/// A case is one repeat of the storm, with whatever differs from the workload.
#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub policy: &'a Policy,
    /// Seeds count from 1.
    pub seed: u64,
    /// This phase replaces the one at that index.
    pub phase: Option<(usize, &'a Phase)>,
    pub faults: Option<&'a [Fault]>,
    /// The server takes this many times as long, while the load stays the same.
    pub slowness: f64,
    /// If set, the trial waits for late answers. They cannot change the verdict on recovery.
    pub drains: bool,
}

impl<'a> Simulator<'a> {
    pub async fn new(context: &mut SearchContext<'a>, seeds: Option<u64>) -> Result<Self> {
        let profile = context.profile.clone().ok_or_else(|| {
            Error::input("this search runs on a simulated server, and none is given").help(
                "make one with `stormgauge fit`, and give it with --simulate; --confirm then tries \
                 the answer on the real server",
            )
        })?;
        // In virtual time the full storm is quick enough.
        let job = context.job(|workload| (workload.store_text, workload.quick) = (false, false))?;
        if !job.workload.has_deadline() {
            return Err(Error::input("recovery is judged by the deadline, and there is none")
                .at(job.workload.origin("deadline"))
                .help(r#"add one, such as deadline = "120s""#));
        }
        let policy = job.policy_under(context.policy.as_ref())?;
        context.warn_about_fit(&job);
        let bench = Bench::new(job, profile.clone())?;
        let capacity = bench.capacity(context.interrupt).await?;
        let (workload, mut schedule) =
            (&bench.job().workload, bench.job().schedule(Some(capacity))?);
        schedule.repeats = (1..=MOST_SEEDS * 2).map(repeat).collect();
        let triggers = Triggers::of(&schedule).ok_or_else(|| {
            Error::input("there is no surge to recover from, and no fault under a steady load")
                .at(workload.origin("phase"))
                .help("put a lighter phase after a heavier one, with no closed loop, as `stormgauge print workload storm` shows; or add a [[fault]]")
        })?;
        let mut one_repeat = context.workload()?;
        one_repeat.repeats.warm = 1;
        context.warnings.extend(recovery_doubts(&one_repeat, &schedule, &policy, Some(capacity)));
        let many = schedule.calls().filter(|&calls| calls > MANY_CALLS);
        if let Some(calls) = many.filter(|_| seeds.is_none()) {
            console::warning(format_args!(
                "each trial has {} calls, so this search will take minutes; a smaller --time-scale \
                 shortens it",
                count(calls)
            ));
        }
        let seeds = seeds.unwrap_or(match schedule.calls() {
            Some(..=FEW_CALLS) => 21,
            _ if many.is_some() => 3,
            _ => 7,
        });
        let interrupt = context.interrupt;
        Ok(Self { bench, profile, interrupt, capacity, schedule, triggers, seeds, policy })
    }

    pub fn job(&self) -> &Job {
        self.bench.job()
    }

    pub fn workload(&self) -> &Workload {
        &self.job().workload
    }

    /// Returns the workload's unchanged storm under `policy`.
    pub fn case<'b>(&self, policy: &'b Policy, seed: u64) -> Case<'b> {
        Case { policy, seed, phase: None, faults: None, slowness: 1.0, drains: true }
    }

    fn outcome(&self, case: Case) -> Result<StormOutcomes> {
        for spare in 0..=SPARE_SEEDS {
            let outcome = self.play(Case { seed: case.seed + spare * MOST_SEEDS * 2, ..case })?;
            if outcome.unjudged == 0 {
                return Ok(outcome);
            }
        }
        let words = format!(
            "recovery cannot be judged: it takes {FEWEST_JUDGED_CALLS} calls in the last quarter of the \
             last phase of each repeat"
        );
        Err(Error::new(Exit::Inconclusive, words)
            .at(self.workload().origin("phase"))
            .help("lengthen that phase, or raise time_scale"))
    }

    fn play(&self, case: Case) -> Result<StormOutcomes> {
        let (workload, mut schedule) = (self.workload(), self.schedule.clone());
        let capacity = Some(self.capacity.calls_per_s);
        if let Some((index, phase)) = case.phase
            && let Some(planned) = PlannedPhase::new(phase, capacity)
        {
            schedule.phases[index] = planned;
        }
        if let Some(faults) = case.faults {
            schedule.faults = faults.to_vec();
        }
        if schedule.calls() > Some(MOST_CALLS) {
            let words = format!("a trial would make over {} calls", count(MOST_CALLS));
            return Err(Error::input(words)
                .at(workload.origin("phase"))
                .help("shorten the storm with --time-scale"));
        }
        let longest_deadline = workload.deadlines().into_iter().flatten().max();
        let in_time = longest_deadline.unwrap_or_default() + Duration::from_millis(1);
        let trial = Trial {
            model: self.profile.slowed(case.slowness),
            schedule: &schedule,
            repeat: repeat(case.seed),
            policy: case.policy,
            drain: if case.drains { workload.drain } else { workload.drain.min(in_time) },
        };
        let mut counter = OutcomeCounter::new(workload, self.triggers);
        let milestones = self.bench.play(trial, self.interrupt, |call| counter.see(call))?;
        Ok(counter.judge(&milestones))
    }

    /// Runs all cases in parallel, and returns the sum of the outcomes of each group.
    pub fn outcomes(&self, groups: &[Vec<Case>]) -> Result<Vec<StormOutcomes>> {
        let mut all = in_parallel(&groups.concat(), |&case| self.outcome(case))?.into_iter();
        Ok(groups.iter().map(|group| all.by_ref().take(group.len()).sum()).collect())
    }
}

fn repeat(seed: u64) -> Repeat {
    Repeat { state: CacheState::Warm, repeat: seed }
}
