//! Has two arms take turns in short slices, until the gate has decided or the budget is spent.

use std::sync::mpsc::sync_channel;
use std::time::{Duration, Instant};

use super::{RunningArm, Session};
use crate::analysis::{FEWEST_PAIRS, Finding, Measured};
use crate::config::{Length, MOST_REPEATS};
use crate::error::{Error, Result};
use crate::gate::Gate;
use crate::plan::{UntilDecided, is_steady};
use crate::record::{Capacity, Record, Run, RunEnd};
use crate::runner::Ending;
use crate::runner::pass::Cutoff;
use crate::terms::{CacheState, Repeat};
use crate::units::{counted, time};
use crate::{compare, console};

/// A pair is begun only if the budget has this many times as long left as the last one took.
const TIME_IN_HAND: f64 = 1.3;
const FLUSH_PATIENCE: Duration = Duration::from_secs(60);

impl Session<'_> {
    pub(super) fn cut_into_slices(&mut self, asked: &UntilDecided, capacity: Option<Capacity>) {
        let workloads = || self.targets.iter().map(|target| &target.job.workload);
        // Starting the second command has ended the first, if the two cannot run together.
        let starts = || {
            workloads()
                .filter(|own| own.server.is_started_by_us())
                .map(|own| self.host.startup_time(own))
        };
        let restart = starts().flatten().max().filter(|_| starts().any(|start| start.is_none()));
        let baseline = &self.targets[0].job.workload;
        let length = workloads()
            .all(is_steady)
            .then(|| asked.slice_of(baseline, capacity, restart.unwrap_or_default()));
        for workload in self.targets.iter_mut().map(|target| &mut target.job.workload) {
            (workload.repeats.cold, workload.repeats.warm) = (0, MOST_REPEATS);
            workload.phases[0].length = length.unwrap_or(workload.phases[0].length);
        }
        let size = match length {
            Some(Length::Calls(calls)) => format!("slices of {}", counted(calls, "call")),
            _ => "whole repeats, as the load is not steady".to_owned(),
        };
        let restarts =
            restart.map(|restart| format!(", with a restart of {} between them", time(restart)));
        console::progress(format_args!(
            "The two sides take turns in {size}{}, for up to {} in all",
            restarts.unwrap_or_default(),
            time(asked.budget)
        ));
    }

    pub async fn run_until_decided(&mut self, asked: &UntilDecided) -> Ending {
        // The baseline goes first for as long as every pair has been far beyond a limit, so that the
        // candidate's slice can be cut short. Drift is then small beside the change.
        let (mut order, mut is_far_worse) = ([0, 1], is_steady(&self.targets[0].job.workload));
        for pairs in 1..=MOST_REPEATS {
            let began = Instant::now();
            self.plan_slices(pairs)?;
            for index in order {
                let repeat = Repeat { state: CacheState::Warm, repeat: pairs };
                if index == 1 {
                    self.arms[1].cutoff = if is_far_worse { self.cutoff(asked)? } else { None };
                }
                if let Some(cause) = self.take_turn(index, repeat).await? {
                    return Ok((RunEnd::ServerDied, Some(cause)));
                }
            }
            self.rejections.iter().try_for_each(super::Rejections::require_some_work)?;

            let [baseline, candidate] = [self.arms[0].so_far()?, self.arms[1].so_far()?];
            let gate = Gate::judge(&candidate, Some(&baseline), &asked.limits, None)?;
            is_far_worse &= gate.is_far_worse(&asked.limits);
            order = if is_far_worse { [0, 1] } else { [order[1], order[0]] };
            console::progress(format_args!(
                "Pair {pairs}, after {}: {}",
                time(asked.began.elapsed()),
                gate.progress()
            ));
            let is_decided = gate.result != Finding::Inconclusive && pairs >= FEWEST_PAIRS as u64;
            let is_hopeless = !compare::mismatches(&baseline, &candidate).is_empty();
            let is_late =
                Instant::now() + began.elapsed().mul_f64(TIME_IN_HAND) > asked.budget_end();
            if is_decided || is_hopeless || is_late {
                break;
            }
        }
        // The arm whose server is running comes first.
        order.sort_by_key(|&index| self.warm_target != Some(self.arms[index].arm.job));
        for index in order {
            let interrupt = self.interrupt;
            interrupt.or(self.start_servers(self.arms[index].arm.job)).await?;
            self.recheck_pin(index).await;
        }
        Ok((RunEnd::Finished, None))
    }

    fn cutoff(&self, asked: &UntilDecided) -> Result<Option<Cutoff>> {
        let (baseline, measures) =
            (self.arms[0].so_far()?, asked.limits.iter().map(|limit| limit.measure));
        Ok(Cutoff::against(
            &Measured::take(&baseline, &Vec::from_iter(measures), None)?,
            &asked.limits,
        ))
    }

    /// Writes into each `run.json` that the run has this many repeats. The folders are then those of an
    /// ordinary run whenever it stops.
    fn plan_slices(&mut self, slices: u64) -> Result<()> {
        for RunningArm { arm, header, schedule, .. } in &mut self.arms {
            let job = &mut self.targets[arm.job].job;
            job.workload.repeats.warm = slices;
            schedule.repeats = job.schedule(header.capacity)?.repeats;
            (header.workload, header.schedule_sha256) =
                (job.workload.resolved(), schedule.sha256(&job.prompts.sha256));
            header.write(&arm.folder)?;
        }
        Ok(())
    }
}

impl RunningArm {
    /// Opens the arm's folder, once all its records so far are there.
    fn so_far(&self) -> Result<Run> {
        let (done, flushed) = sync_channel(1);
        match &self.checker {
            Some(checker) => checker.submit(Record::Flush(done), None),
            None => self.writer.recorder.record(Record::Flush(done)),
        }
        let is_flushed = flushed.recv_timeout(FLUSH_PATIENCE).is_ok();
        self.writer.recorder.health()?;
        if !is_flushed {
            let words = format!(
                "the records did not reach {} in {}",
                self.arm.folder.display(),
                time(FLUSH_PATIENCE)
            );
            return Err(Error::failed(words).help("give --out a folder on a faster disk"));
        }
        Ok(Run { is_paused: true, ..Run::open(&self.arm.folder)? })
    }
}
