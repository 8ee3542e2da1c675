//! The order of a run, and the state that it carries from repeat to repeat.

mod until_decided;

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};

use super::answer_checker::AnswerChecker;
use super::destinations::{Connected, each_server};
use super::metrics_endpoint::MetricsEndpoint;
use super::pass::{Cutoff, Pass};
use super::repeat::{Measured, Rejections, RepeatResult};
use super::sharding::{self, RUN_UP, Timetable};
use super::target::{Caching, Site, Target};
use super::unmeasured::Unmeasured;
use super::{Ending, Finished, Host, preflight, probe, range, reset};
use crate::analysis::storm_size::Enlargement;
use crate::error::{Error, Exit, Result};
use crate::os::{Interrupt, git, unique_id};
use crate::plan::{Arm, Plan, UntilDecided, is_steady};
use crate::record::{self, Capacity, Claim, ColdMethod, Header, Machine, PromptsInfo, RunEnd};
use crate::record::{RunEvent, Writer};
use crate::schedule::Schedule;
use crate::terms::{CacheState, Handling, Repeat, Warning, WarningCode};
use crate::{console, files, units};

const LEAST_DRAIN: Duration = Duration::from_secs(10);

pub struct Session<'a> {
    host: Host,
    interrupt: &'a Interrupt,
    clock: Instant,
    targets: Vec<Target>,
    rejections: Vec<Rejections>,
    arms: Vec<RunningArm>,
    /// The target whose server did the latest inference. Any other needs a warm-up first.
    warm_target: Option<usize>,
    allow_drift: bool,
    drift_at_end: Option<String>,
    /// The warning for the next repeat, if the server did not drain after the last one.
    not_drained: Option<Warning>,
    timetable: Option<Timetable>,
    endpoint: Option<MetricsEndpoint>,
}

struct RunningArm {
    arm: Arm,
    header: Header,
    schedule: Schedule,
    writer: Writer,
    checker: Option<AnswerChecker>,
    repeats_done: usize,
    /// This may cut the arm's next repeat short.
    cutoff: Option<Cutoff>,
}

impl RunningArm {
    fn pass<'a>(
        &'a self,
        targets: &'a [Target],
        repeat: Repeat,
        caching: &Caching,
        clock: Instant,
    ) -> Pass<'a> {
        let target = &targets[self.arm.job];
        Pass {
            target,
            classes: &target.job.workload.classes,
            freshness: target.freshness(caching),
            schedule: &self.schedule,
            repeat,
            policy: &self.arm.policy,
            drain: target.job.workload.drain,
            id: format!("{}-{}", self.header.id, repeat.to_string().replace(' ', "")),
            clock,
            is_measured: true,
            cutoff: self.cutoff.clone(),
        }
    }
}

impl<'a> Session<'a> {
    /// Checks every pin before any load, and then settles the capacities. `claims` is in reverse
    /// order of the arms.
    pub async fn prepare(
        plan: Plan,
        until_decided: Option<&UntilDecided>,
        claims: &mut Vec<Claim>,
        interrupt: &'a Interrupt,
    ) -> Result<Self> {
        let (clock, started_at) = (Instant::now(), Utc::now());
        let (mut host, shard) = (Host::default(), plan.shard());
        let endpoint = plan.metrics.map(MetricsEndpoint::open).transpose()?;
        let mut targets = Vec::new();
        for job in plan.jobs {
            targets.push(match &plan.simulation {
                Some(model) => Target::simulated(job, model.clone())?,
                None => Target::open(&mut host, job, plan.allow_drift).await?,
            });
        }
        // A generic server is pinned by inference, so it is warm already.
        let is_warm = |&index: &usize| {
            targets[index].pin.is_generic() || targets[index].job.preparation.is_warm
        };
        let warm_target = targets.len().checked_sub(1).filter(is_warm);
        let server = targets.last().and_then(Target::server).map(|server| &server.endpoint);
        let timetable = match plan.sharding {
            Some(sharding) => Some(Timetable::new(sharding, server, clock, started_at).await),
            None => None,
        };
        let mut session = Self {
            host,
            interrupt,
            clock,
            rejections: targets.iter().map(|_| Rejections::default()).collect(),
            targets,
            arms: Vec::new(),
            warm_target,
            allow_drift: plan.allow_drift,
            drift_at_end: None,
            not_drained: None,
            timetable,
            endpoint,
        };

        let capacities = session.capacities().await?;
        let probed = session.probe().await?;
        until_decided.into_iter().for_each(|asked| session.cut_into_slices(asked, capacities[0]));
        let targets = session.targets.iter().zip(&capacities);
        let schedules = targets.map(|(target, &capacity)| target.job.schedule(capacity));
        let schedules = schedules.collect::<Result<Vec<_>>>()?;
        let is_real = plan.simulation.is_none();
        let mut said = BTreeSet::new();
        let enlargement = |arm: &Arm| {
            let workload = &session.targets[arm.job].job.workload;
            Enlargement::of(workload, &schedules[arm.job], &arm.policy, capacities[arm.job])
        };
        let largest = plan.arms.iter().filter_map(enlargement).max_by_key(|one| one.length);
        let command = plan.command.as_deref().filter(|_| is_real);
        let instead =
            command.zip(largest.as_ref()).and_then(|(words, by)| preflight::enlarged(words, by));
        if let Some(largest) = largest.filter(|_| is_real) {
            console::progress(largest.warning().for_terminal() + &instead.unwrap_or_default());
        }
        for (arm, claim) in plan.arms.into_iter().zip(claims.drain(..).rev()) {
            let mut schedule = schedules[arm.job].clone();
            schedule.shard = shard;
            let (target, capacity) = (&session.targets[arm.job], capacities[arm.job]);
            let header = Header {
                sequential: until_decided.is_some(),
                ..session.header(&arm, &schedule, capacity, claim.folder(), started_at).await
            };
            if let Some(endpoint) = &session.endpoint {
                endpoint.metrics.add_arm(&folder_name(&arm), header.simulated);
            }
            let writer = claim.start(&header)?;
            probed[arm.job]
                .into_iter()
                .for_each(|found| writer.recorder.event(RunEvent::Probed(found)));
            for warning in preflight::of(target, &arm.policy, &schedule, capacity) {
                // The warning is also printed now, while the user can still stop the run and save
                // the wait.
                // A checkup's later runs are not the user's to correct, and it sums up their warnings itself.
                let is_said =
                    warning.code == WarningCode::StormTooSmall || target.job.preparation.is_warm;
                if is_real && !is_said && said.insert(warning.message.clone()) {
                    console::progress(warning.for_terminal());
                }
                writer.recorder.event(RunEvent::Warning(warning));
            }
            let checker =
                target.server().map(|_| AnswerChecker::start(&target.job, &writer.recorder));
            session.arms.push(RunningArm {
                arm,
                header,
                schedule,
                writer,
                checker,
                repeats_done: 0,
                cutoff: None,
            });
        }
        Ok(session)
    }

    /// Returns each target's capacity. Workloads with the same prompts share one measurement, or a
    /// slower server would be given less load and look just as good.
    async fn capacities(&mut self) -> Result<Vec<Option<Capacity>>> {
        let mut capacities: Vec<Option<Capacity>> = Vec::new();
        for index in 0..self.targets.len() {
            let job = &self.targets[index].job;
            let mut earlier = self.targets.iter().zip(&capacities);
            let shared = earlier.find_map(|(other, &found)| {
                found.filter(|_| other.job.prompts.sha256 == job.prompts.sha256)
            });
            capacities.push(match (&job.like, shared) {
                (Some(like), _) => like.capacity,
                _ if job.preparation.capacity.is_some() => job.preparation.capacity,
                _ if !job.workload.needs_capacity() => None,
                (None, Some(_)) => shared,
                (None, None) => {
                    self.make_warm(index).await?;
                    let mut unmeasured = Unmeasured::new(&self.targets[index], self.interrupt);
                    Some(unmeasured.measure_capacity().await?)
                }
            });
        }
        Ok(capacities)
    }

    /// Probes the server of each target that asks for it, and lets it finish the probe's requests.
    async fn probe(&mut self) -> Result<Vec<Option<Handling>>> {
        let mut found = vec![None; self.targets.len()];
        for (index, handling) in found.iter_mut().enumerate() {
            if self.targets[index].job.workload.probe {
                self.make_warm(index).await?;
                let target = &self.targets[index];
                *handling = Some(probe::run(target).await);
                self.not_drained = reset::wait_until_idle(target, target.job.workload.drain).await;
            }
        }
        Ok(found)
    }

    async fn header(
        &self,
        arm: &Arm,
        schedule: &Schedule,
        capacity: Option<Capacity>,
        folder: &Path,
        started_at: DateTime<Utc>,
    ) -> Header {
        let Target { job, site, pin, .. } = &self.targets[arm.job];
        let (simulation, gpus) = match site {
            Site::Real(all) => {
                (None, self.host.surroundings(&all[0].server).await.1.map(|gpus| gpus.devices))
            }
            Site::Simulated(simulated) => (
                Some(serde_json::json!(simulated.profile)),
                Ok(simulated.gpus(job.workload.urls().len())),
            ),
        };
        let schedule_sha256 = schedule.sha256(&job.prompts.sha256);
        let sharding = self.timetable.as_ref().map(|timetable| timetable.sharding);
        let common_id =
            sharding.and_then(|own| sharding::common_id(&own, &arm.name, &schedule_sha256));
        let directory = files::route(folder, Path::new(".")).unwrap_or_default();
        Header {
            format: record::FORMAT,
            stormgauge: env!("CARGO_PKG_VERSION").to_owned(),
            id: common_id.unwrap_or_else(unique_id),
            started_at,
            simulated: simulation.is_some()
                || self.targets[arm.job].connected().iter().any(|one| one.pin.is_of_serve()),
            simulation,
            recorded: false,
            imported: None,
            time_scale: job.workload.time_scale,
            directory: directory.to_string_lossy().as_ref().into(),
            workload_name: job.name.clone(),
            workload: job.workload.resolved(),
            policy_name: arm.policy.name.clone(),
            policy: arm.policy.resolved(),
            prompts: PromptsInfo {
                count: job.prompts.count(),
                sha256: job.prompts.sha256.clone(),
                per_class: job.prompts.sizes(),
                shared_messages: job.shared_messages().max().unwrap_or(0),
            },
            checks_sha256: job.checks_sha256.clone(),
            pin: pin.clone(),
            capacity,
            schedule_sha256,
            like: job.like.as_ref().map(|like| like.id.clone()),
            sequential: false,
            commit: git::commit_of(&job.workload.origin("phase").base).await,
            machine: Machine::this(gpus.unwrap_or_default()),
            sharding,
            merged_from: Vec::new(),
        }
    }

    pub async fn run_repeats(&mut self) -> Ending {
        let mut repeats: Vec<Repeat> =
            self.arms.iter().flat_map(|arm| arm.schedule.repeats.clone()).collect();
        repeats.sort();
        repeats.dedup();
        let mut order: Vec<usize> = (0..self.arms.len()).collect();
        for repeat in repeats {
            for &index in &order {
                if !self.arms[index].schedule.repeats.contains(&repeat) {
                    continue;
                }
                if let Some(cause) = self.take_turn(index, repeat).await? {
                    return Ok((RunEnd::ServerDied, Some(cause)));
                }
            }
            self.rejections.iter().try_for_each(Rejections::require_some_work)?;
            // The order alternates (AB, BA, AB), so that a machine that drifts over time favours no
            // arm.
            order.reverse();
        }
        (0..self.arms.len()).try_for_each(|index| self.predict_range(index))?;
        Ok((RunEnd::Finished, None))
    }

    /// Runs one arm's repeat. Returns the cause of the server's death, if it died.
    async fn take_turn(&mut self, index: usize, repeat: Repeat) -> Result<Option<String>> {
        let result = self.run_repeat(index, repeat).await?;
        if let Some(sign) = result.dead {
            return Ok(self.cause_of_death(index).or(Some(sign)));
        }
        let interrupt = self.interrupt;
        interrupt.or(self.tidy_up(index, &result)).await?;
        self.arms[index].schedule.lead_in = result.lead_in;
        Ok(None)
    }

    fn predict_range(&self, index: usize) -> Result<()> {
        let running @ RunningArm { arm, schedule, writer, .. } = &self.arms[index];
        let Site::Simulated(simulated) = &self.targets[arm.job].site else { return Ok(()) };
        let warm = schedule.repeats.iter().filter(|repeat| repeat.state == CacheState::Warm);
        let pass = |&repeat| running.pass(&self.targets, repeat, &Caching::AsAsked, self.clock);
        let passes: Vec<_> = warm.map(pass).collect();
        let range = range::predict(&passes, &simulated.profile, self.interrupt)?;
        range.into_iter().for_each(|range| writer.recorder.event(RunEvent::PredictedRange(range)));
        Ok(())
    }

    async fn run_repeat(&mut self, index: usize, repeat: Repeat) -> Result<RepeatResult> {
        let (interrupt, job) = (self.interrupt, self.arms[index].arm.job);
        // Arms send the same prompts, so without a mark the second arm would hit the first one's
        // cache entries.
        let mut caching = match self.arms.len() {
            1 => Caching::AsAsked,
            _ => Caching::Apart(self.arms[index].header.id.clone()),
        };
        if let Some(warning) = self.not_drained.take() {
            self.arms[index].writer.recorder.event(RunEvent::Warning(warning));
        }
        if repeat.state == CacheState::Cold {
            let (target, is_sharded) = (&self.targets[job], self.timetable.is_some());
            let recorder = &self.arms[index].writer.recorder;
            let making_cold = reset::make_cold(&mut self.host, target, recorder, is_sharded);
            if interrupt.or(making_cold).await? == ColdMethod::CacheBypassed {
                caching = Caching::Bypassed;
            }
            self.warm_target = Some(job);
        } else {
            interrupt.or(self.make_warm(job)).await?;
        }

        let start = interrupt.or(self.wait_for_other_shards(index)).await?;
        let running @ RunningArm { arm, writer, checker, .. } = &self.arms[index];
        let pass = running.pass(&self.targets, repeat, &caching, self.clock);
        let label = format!("{} {repeat}", arm.name).trim_start().to_owned();
        let (recorder, checker) = (&writer.recorder, checker.as_ref());
        let metrics = self.endpoint.as_ref().map(|endpoint| (&*endpoint.metrics, folder_name(arm)));
        let measured = Measured {
            pass,
            label,
            host: &self.host,
            recorder,
            checker,
            interrupt,
            start,
            metrics,
            carries_backlog: running.header.sequential
                && is_steady(&self.targets[job].job.workload),
        };
        measured.run(&mut self.rejections[arm.job]).await
    }

    /// Waits until just before the repeat's common start, and returns that start.
    async fn wait_for_other_shards(&mut self, index: usize) -> Result<Option<Instant>> {
        let Some(timetable) = &mut self.timetable else { return Ok(None) };
        let RunningArm { arm, schedule, .. } = &self.arms[index];
        let start = timetable.book(&self.targets[arm.job].job, schedule);
        let shard = schedule.shard;
        if let Some(wait) = start.checked_duration_since(Instant::now()) {
            console::progress(format_args!("{shard} starts in {}", units::time(wait)));
            tokio::time::sleep(wait.saturating_sub(RUN_UP)).await;
        } else {
            console::warning(format_args!("{shard} starts {} late", units::time(start.elapsed())));
        }
        Ok(Some(start))
    }

    async fn start_servers(&mut self, job: usize) -> Result<()> {
        for Connected { settings, server, .. } in each_server(self.targets[job].connected()) {
            self.host.switch_to(settings, &server.endpoint).await?;
        }
        Ok(())
    }

    async fn make_warm(&mut self, job: usize) -> Result<()> {
        if self.warm_target.replace(job) != Some(job) {
            self.start_servers(job).await?;
            Unmeasured::new(&self.targets[job], self.interrupt).warm_up().await?;
        }
        Ok(())
    }

    /// Drains the server if another repeat follows, and checks the pin after an arm's last repeat.
    async fn tidy_up(&mut self, index: usize, result: &RepeatResult) -> Result<()> {
        self.arms[index].repeats_done += 1;
        let is_done = |arm: &RunningArm| {
            !arm.header.sequential && arm.repeats_done == arm.schedule.repeats.len()
        };
        let running = &self.arms[index];
        let target = &self.targets[running.arm.job];
        if result.abandoned && !self.arms.iter().all(is_done) {
            // The wait is a multiple of the time that the backlog took to build up. A server that
            // we started gets only a little longer than a restart would take.
            let startup = self.host.startup_time(&target.job.workload);
            let patience = startup.map_or((result.took * 10).max(LEAST_DRAIN), |startup| {
                startup + Duration::from_secs(2)
            });
            self.not_drained = reset::drain(target, patience).await;
            if startup.is_some() && self.not_drained.is_some() {
                let ours = each_server(target.connected())
                    .filter(|one| one.settings.server.is_started_by_us());
                for Connected { settings, server, .. } in ours {
                    self.host.restart(settings, &server.endpoint).await?;
                }
                (self.warm_target, self.not_drained) = (None, None);
            }
        }
        if is_done(running) {
            self.recheck_pin(index).await;
        }
        Ok(())
    }

    async fn recheck_pin(&mut self, index: usize) {
        let RunningArm { arm, writer, .. } = &self.arms[index];
        let drift = self.targets[arm.job].recheck(&mut self.host, &writer.recorder).await;
        self.drift_at_end = self.drift_at_end.take().or(drift);
    }

    fn cause_of_death(&self, index: usize) -> Option<String> {
        let all = self.targets[self.arms[index].arm.job].connected();
        let processes = all.iter().filter_map(|one| self.host.process(&one.settings));
        let process = processes.min_by_key(|process| process.exit().is_none())?;
        let output = process.last_output();
        if !output.is_empty() {
            console::progress(format_args!("The server's last output:{output}"));
        }
        process.exit()
    }

    /// Runs the judge and closes the run folders. The judge comes last, so that its processes and
    /// calls do not disturb the load.
    pub async fn close(mut self, mut ending: Ending) -> Finished {
        for RunningArm { arm, checker, writer, .. } in &mut self.arms {
            let Some(judge_queue) = checker.take().and_then(AnswerChecker::finish) else {
                continue;
            };
            let judging = judge_queue.judge(&self.targets[arm.job].job, &writer.recorder);
            // A budget is for the load. If it cut the judge off, a decided run would become incomplete.
            let judged = self.interrupt.without_budget().or(judging).await;
            ending = ending.and_then(|end| judged.map(|()| end));
        }
        let (how, detail) = match &ending {
            Ok(end) => end.clone(),
            Err(error) if error.exit == Exit::Interrupted => (RunEnd::Interrupted, None),
            Err(error) if error.exit == Exit::Inconclusive => {
                (RunEnd::Interrupted, Some(error.message.clone()))
            }
            Err(error) => (RunEnd::Failed, Some(console::excerpt(&error.message, 400))),
        };
        let mut verdict = ending.map(drop);
        let mut folders = Vec::new();
        for RunningArm { writer, .. } in self.arms {
            writer.recorder.event(RunEvent::RunEnded { how, detail: detail.clone() });
            folders.push(writer.recorder.folder().to_owned());
            verdict = verdict.and(writer.finish());
        }
        if let Some(words) = self.drift_at_end.filter(|_| !self.allow_drift) {
            let cure = "the figures mix two set-ups: run again on a server that is left alone";
            verdict = verdict.and(Err(Error::new(Exit::Drift, words).help(cure)));
        }
        Finished { folders, verdict }
    }
}

/// Metrics name an arm as `report` names its run: by its folder.
fn folder_name(arm: &Arm) -> String {
    arm.folder.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
