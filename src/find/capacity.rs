//! Finds the highest steady load that meets the limits, by a search or by a sweep of given loads.

use std::time::Duration;

use serde::Serialize;

use super::search_context::Entry;
use super::{Answer, Check, Found, SearchContext, Standing, Step, limits};
use crate::analysis::{Finding, Summary};
use crate::config::{Length, Load, Phase, PromptSource, Reuse};
use crate::console;
use crate::error::{Error, Exit, Result};
use crate::input::Origin;
use crate::plan::Job;
use crate::runner::trial;
use crate::sim::ServerProfile;
use crate::terms::WarningCode;
use crate::units::{counted, figure, significant, time};

/// The first step offers this share of the saturation rate. At the full rate, the queue would grow
/// without end.
const FIRST_SHARE: f64 = 0.5;
const RISING_SHARES: [f64; 2] = [0.75, 0.95];
const FALLING_SHARES: [f64; 3] = [0.25, 0.125, 0.0625];
/// The search ends once a load that misses is at most this many times one that passes.
const NEAR_ENOUGH: f64 = 1.1;
/// A repeat needs this many calls, or a growing queue cannot be told from chance.
const FEWEST_CALLS: u64 = 60;

pub struct Settings {
    pub sweep: Option<Sweep>,
    /// These limits replace the workload's, unless there are none.
    pub limits: Vec<String>,
    /// Each repeat of a step lasts at least this long.
    pub duration: Duration,
    /// A user waits this long after an answer, before the next call.
    pub think_time: Option<Duration>,
}

pub enum Sweep {
    Rates(Vec<f64>),
    Concurrencies(Vec<u64>),
}

#[derive(Serialize)]
pub struct Curve {
    pub limits: Vec<String>,
    /// A closed loop completed this many calls a second. A sweep does not measure it.
    pub saturation_per_s: Option<f64>,
    /// `rate` or `concurrency` is the load of the last step before the first that did not pass.
    pub rate: Option<f64>,
    pub concurrency: Option<u64>,
    /// That load in users, if a think time was given.
    pub users: Option<u64>,
    pub think_time_s: Option<f64>,
    /// The load that passes on the slowest and on the fastest server that the fit allows.
    pub range: Option<[Option<f64>; 2]>,
    /// The steps are sorted by load, lightest first.
    pub steps: Vec<Step>,
    pub checks: Vec<Check<Step>>,
}

#[derive(Clone, Copy)]
enum Level {
    Rate(f64),
    Concurrency(u64),
}

struct Search<'a> {
    context: SearchContext<'a>,
    limits: Vec<(String, Origin)>,
    /// The limits' percentiles need this many calls in each repeat.
    fewest_calls: u64,
    duration: Duration,
    think_time: Option<Duration>,
    saturation_per_s: Option<f64>,
    /// The steps' folders have this name, and a number.
    step_name: &'static str,
    steps: Vec<Step>,
    /// The previous step may have left requests running on the real server.
    left_work: bool,
    has_died: bool,
}

pub async fn find(context: SearchContext<'_>, settings: Settings) -> Result<Found> {
    let mut search = Search::new(context, &settings)?;
    let job = search.job(Level::Concurrency(1))?;
    let policy = job.policy_under(search.context.policy.as_ref())?;
    search.context.warn_about_fit(&job);
    let Job { workload, .. } = job;
    let range = search.search_with_range(&settings.sweep).await?;
    let (best, missed) = search.edge();
    let checks = if search.context.confirms { search.confirm().await? } else { Vec::new() };
    let exit = match (&best, &missed) {
        (None, Some(step)) if step.result == Finding::Inconclusive => Exit::Inconclusive,
        (None, _) if search.steps.iter().any(Step::passes) => Exit::Inconclusive,
        (None, _) => Exit::No,
        (Some(_), _) => Exit::Done,
    };
    let mut words = search.words(best.as_ref(), missed.as_ref());
    if let Some((users, think_time)) =
        best.as_ref().and_then(|step| step.users).zip(settings.think_time)
    {
        words += &format!(
            ". The load that passes is {} who each think for {} between calls",
            counted(users, "user"),
            time(think_time)
        );
    }
    if let Some(loads) = range {
        let unit = if let Some(Sweep::Concurrencies(_)) = settings.sweep {
            "in flight"
        } else {
            "calls/s"
        };
        let [least, most] = loads.map(|load| load.map_or("none".to_owned(), figure));
        words +=
            &format!(". Within the fit's range, the load that passes is {least} to {most} {unit}");
    }
    let Search { context, limits, saturation_per_s, steps, .. } = search;
    let standing =
        if context.profile.is_some() { Standing::after(&checks) } else { Standing::Measured };
    let curve = Curve {
        limits: limits.into_iter().map(|(text, _)| text).collect(),
        saturation_per_s,
        rate: best.as_ref().and_then(|step| step.rate),
        users: best.as_ref().and_then(|step| step.users),
        think_time_s: settings.think_time.map(|time| time.as_secs_f64()),
        concurrency: best.and_then(|step| step.concurrency),
        range,
        steps,
        checks,
    };
    Ok(context.found(&workload, &policy, standing, exit, &words, Answer::Capacity(curve)))
}

impl<'a> Search<'a> {
    fn new(mut context: SearchContext<'a>, settings: &Settings) -> Result<Self> {
        let workload = context.workload()?;
        if workload.classes.iter().any(|class| matches!(class.prompts, PromptSource::Traces)) {
            return Err(Error::input("the only prompts are a trace's, which has its own rate")
                .at(workload.origin("phase"))
                .help("add [prompts] of the trace's lengths"));
        }
        if workload.prompts.reuse == Reuse::Cached {
            let words = "the prompts are sent fresh, as under reuse = \"cached\" each step would \
                         fill the cache for the next";
            context.warn(WarningCode::SentFresh, words);
        }
        let (limits, fewest_calls) =
            limits::steady(&mut context, &workload, &settings.limits, settings.sweep.is_some())?;
        Ok(Self {
            context,
            limits,
            fewest_calls,
            duration: settings.duration,
            think_time: settings.think_time,
            saturation_per_s: None,
            step_name: "step",
            steps: Vec::new(),
            left_work: false,
            has_died: false,
        })
    }

    /// Searches at the two ends of the fit's range, if there is one, and then on the server itself.
    async fn search_with_range(
        &mut self,
        sweep: &Option<Sweep>,
    ) -> Result<Option<[Option<f64>; 2]>> {
        let profile = self.context.profile.clone();
        let Some((profile, [fastest, slowest])) =
            profile.and_then(|profile| profile.slowness_range().map(|range| (profile, range)))
        else {
            return self.search(sweep).await.map(|()| None);
        };
        let (mut loads, warnings) = (Vec::new(), self.context.warnings.len());
        for (name, slowness) in [("slowest", slowest), ("fastest", fastest), ("step", 1.0)] {
            self.context.warnings.truncate(warnings);
            (self.step_name, self.context.profile) = (name, Some(profile.slowed(slowness)));
            self.steps.clear();
            self.search(sweep).await?;
            loads.push(self.edge().0.map(|best| best.load()));
        }
        self.context.profile = Some(profile);
        Ok(Some([loads[0], loads[1]]))
    }

    async fn search(&mut self, sweep: &Option<Sweep>) -> Result<()> {
        match sweep {
            None => self.narrow().await,
            Some(Sweep::Rates(all)) => self.sweep(all.iter().copied().map(Level::Rate)).await,
            Some(Sweep::Concurrencies(all)) => {
                self.sweep(all.iter().copied().map(Level::Concurrency)).await
            }
        }
    }

    async fn narrow(&mut self) -> Result<()> {
        let (job, context) = (self.job(Level::Concurrency(1))?, &self.context);
        let measuring =
            trial::capacity(job, context.profile.clone(), context.allow_drift, context.interrupt);
        let most = context.interrupt.or(measuring).await?.calls_per_s;
        self.saturation_per_s = Some(most);
        let passes = self.take(Level::rate(FIRST_SHARE * most)).await?.passes();
        for share in if passes { &RISING_SHARES[..] } else { &FALLING_SHARES } {
            if self.has_died || self.take(Level::rate(share * most)).await?.passes() != passes {
                break;
            }
        }
        while let (Some(best), Some(missed)) = self.edge()
            && missed.load() > best.load() * NEAR_ENOUGH
            && !self.has_died
        {
            self.take(Level::rate((best.load() * missed.load()).sqrt())).await?;
        }
        Ok(())
    }

    async fn sweep(&mut self, levels: impl Iterator<Item = Level>) -> Result<()> {
        for level in levels {
            if self.take(level).await?.saturated || self.has_died {
                break;
            }
        }
        Ok(())
    }

    /// Tries the answer on the real server, and the lightest load that is predicted to fail.
    async fn confirm(&mut self) -> Result<Vec<Check<Step>>> {
        let failing = self.steps.iter().find(|step| step.result == Finding::Fail).cloned();
        let mut checks = Vec::new();
        for predicted in self.edge().0.into_iter().chain(failing) {
            let level =
                predicted.concurrency.map_or(Level::Rate(predicted.load()), Level::Concurrency);
            let measured = self.run(level, format!("real-{}", predicted.run), None).await?;
            let agrees = (measured.result != Finding::Inconclusive)
                .then_some(measured.result == predicted.result);
            checks.push(Check { name: measured.run.clone(), predicted, measured, agrees });
            if self.has_died {
                break;
            }
        }
        Ok(checks)
    }

    async fn take(&mut self, level: Level) -> Result<Step> {
        let name = format!("{}-{}", self.step_name, self.steps.len() + 1);
        let step = self.run(level, name, self.context.profile.clone()).await?;
        self.steps.push(step.clone());
        self.steps.sort_by(|a, b| a.load().total_cmp(&b.load()));
        Ok(step)
    }

    async fn run(
        &mut self,
        level: Level,
        name: String,
        simulation: Option<ServerProfile>,
    ) -> Result<Step> {
        if std::mem::take(&mut self.left_work) {
            let draining = trial::let_drain(self.job(level)?, self.context.allow_drift);
            let warning = self.context.interrupt.or(draining).await?;
            self.context.warnings.extend(warning);
        }
        let job = self.job(level)?;
        let policy = job.policy_under(self.context.policy.as_ref())?;
        let (run, summary) =
            self.context.run(vec![Entry { name, job, policy }], simulation).await?.remove(0);
        self.has_died = !summary.complete;
        // A server that stormgauge starts is restarted for each step, so it keeps no work.
        self.left_work = run.header.simulation.is_none()
            && !run.workload.server.is_started_by_us()
            && may_leave_work(&summary);
        let step = Step::of(&run, &summary, self.think_time)?;
        let outcome = if step.passes() { "passes".to_owned() } else { step.reasons.join("; ") };
        console::progress(format_args!("{}, {}: {outcome}", step.run, step.words()));
        Ok(step)
    }

    /// Builds a job of one steady phase, with the first phase's name, arrivals and cap.
    fn job(&self, level: Level) -> Result<Job> {
        let lasting = |rate: f64, fewest: u64| {
            let calls = (rate * self.duration.as_secs_f64()).ceil() as u64;
            Length::Calls(calls.max(fewest).max(self.fewest_calls))
        };
        let served = self.steps.iter().filter_map(|step| step.completed_per_s).fold(0.0, f64::max);
        self.context.job(|workload| {
            workload.faults.clear();
            let first = workload.phases.swap_remove(0);
            let cap = first.concurrency.filter(|_| first.load != Load::Closed);
            let (load, length, concurrency) = match level {
                Level::Rate(rate) => (Load::Rate(rate), lasting(rate, FEWEST_CALLS), cap),
                Level::Concurrency(workers) if self.fewest_calls > 1 => {
                    (Load::Closed, lasting(served, workers * 4), Some(workers))
                }
                Level::Concurrency(workers) => {
                    (Load::Closed, Length::Duration(self.duration), Some(workers))
                }
            };
            workload.phases =
                vec![Phase { load, length, concurrency, ramp_to: None, trace: None, ..first }];
            (workload.prompts.reuse, workload.quick, workload.probe) = (Reuse::Fresh, false, false);
            workload.limits.clone_from(&self.limits);
        })
    }

    /// Returns the last step of those that pass from the lightest load up, and the step after it.
    fn edge(&self) -> (Option<Step>, Option<Step>) {
        let passed = self.steps.iter().take_while(|step| step.passes()).count();
        (self.steps[..passed].last().cloned(), self.steps.get(passed).cloned())
    }

    fn words(&self, best: Option<&Step>, missed: Option<&Step>) -> String {
        let meets = if self.limits.is_empty() { "is kept up with" } else { "meets the limits" };
        let served = |step: &Step| match step.completed_per_s.filter(|_| step.rate.is_none()) {
            Some(rate) => format!("{} ({} calls/s)", step.words(), figure(rate)),
            None => step.words(),
        };
        let passed = best.map(|step| format!("{} {meets}", served(step)));
        // A pass above a miss is no capacity, but the verdict must not deny it.
        let above = self.steps.iter().skip_while(|step| step.passes()).filter(|step| step.passes());
        let heavier = above.last().map(|step| {
            format!(". The heavier load of {} did pass, so the steps disagree; repeat the search with a longer --duration", step.words())
        });
        let is_hopeless = self.steps.iter().all(|step| step.result == Finding::Fail);
        let missed = missed.map(|step| {
            let outcome = if step.result == Finding::Fail { "fails" } else { "is undecided" };
            format!("{} {outcome} ({})", step.words(), step.reasons.join("; "))
        });
        let words = match (passed, missed, self.saturation_per_s) {
            (Some(passed), Some(missed), _) => format!("{passed}; {missed}"),
            (Some(passed), None, Some(most)) => {
                format!(
                    "{passed}, the most that was tried; the server saturates at {} calls/s",
                    figure(most)
                )
            }
            (Some(passed), None, None) => format!("{passed}, the most that was tried"),
            (None, missed, _) if is_hopeless => {
                format!("no load that was tried {meets}: even {}", missed.unwrap_or_default())
            }
            (None, missed, _) => format!(
                "the capacity is not known, because the lightest load that was tried did not pass: {}",
                missed.unwrap_or_default()
            ),
        };
        words + &heavier.unwrap_or_default()
    }
}

impl Level {
    /// Rounds the rate to three digits, so that the rate that is run is the one that is printed.
    fn rate(calls_per_s: f64) -> Self {
        Self::Rate(significant(calls_per_s, 3).max(0.0001))
    }
}

/// Tells whether abandoned requests may still be running. Unknown waste counts too, because a proxy
/// may have given up on requests of its own.
fn may_leave_work(summary: &Summary) -> bool {
    summary.warm.storm.wasted.is_none_or(|wasted| wasted.executions > 0)
}
