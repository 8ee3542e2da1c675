//! Tries a checkup's answer on the real server, as far as the rest of the budget allows.

use std::fs;

use super::{CAPACITY_CALLS, CLIENTS_FILE, Examiner, RealStorm, WORKLOAD_FILE};
use crate::analysis::Summary;
use crate::config::Policy;
use crate::console::{self, path_word};
use crate::error::{Exit, Result};
use crate::find::{Check, POLICY_FILE};
use crate::plan::{SizedStorm, Trigger};
use crate::record::Capacity;
use crate::runner::trial;
use crate::sim::ServerProfile;
use crate::terms::{AbandonedQueued, Warning, WarningCode};

/// A storm is started only if this many times its predicted length is left.
const TIME_MARGIN: f64 = 1.25;
/// `run` takes about this many times its `calibration` to find the capacity.
const CALIBRATIONS: f64 = 2.0;
/// The wait for the server's backlog takes this share of what is left, so that it can end with a warning.
const DRAIN_SHARE: f64 = 0.8;

/// One policy in the storm, and what the searches expect of it.
struct Arm {
    name: &'static str,
    file: &'static str,
    recovers: bool,
}

impl Arm {
    /// A death is no recovery, but neither is it the collapse that was predicted.
    fn agrees_with(&self, recovered: Option<bool>, has_died: bool) -> Option<bool> {
        recovered.map(|did| did == self.recovers).filter(|&agrees| !(agrees && has_died))
    }
}

impl Examiner<'_> {
    pub(super) async fn confirm(
        &mut self,
        profile: &ServerProfile,
        capacity: Capacity,
        storm: SizedStorm,
        trigger: Trigger,
    ) -> Result<()> {
        let recovers = self.found.clients_recover.unwrap_or(true);
        let cure = self.found.cure.as_ref().map(|_| Arm {
            name: "cure",
            file: POLICY_FILE,
            recovers: true,
        });
        // The cure goes first, because a collapse leaves work behind.
        let arms: Vec<_> = cure
            .into_iter()
            .chain([Arm { name: "clients", file: CLIENTS_FILE, recovers }])
            .collect();
        let out = &self.request.out;
        let word = |file: &str| path_word(&out.join(file));
        let policies = arms.iter().rev().map(|arm| format!(" --policy {}", word(arm.file)));
        self.found.confirm_command =
            Some(format!("stormgauge run {}{}", word(WORKLOAD_FILE), policies.collect::<String>()));
        self.found.complete = true;

        self.begin("trying the answer on the real server, if there is time");
        let full = self.storm_text(storm, trigger);
        let full_s = self.lengths_s(&full, &arms, profile, capacity).await?;
        let calibration_s = self.calibration_s(CAPACITY_CALLS) * CALIBRATIONS;
        self.found.confirm_s = Some(full_s.iter().sum::<f64>() + calibration_s);
        let (mut text, mut lengths_s, mut is_quick) = (full, full_s, false);
        if !self.has_time_for(&lengths_s) && matches!(trigger, Trigger::Surge(_)) {
            text.insert_str(0, "quick = true\n");
            lengths_s = self.lengths_s(&text, &arms, profile, capacity).await?;
            is_quick = true;
        }
        for (arm, length_s) in arms.iter().zip(lengths_s) {
            if self.has_time_for(&[length_s]) {
                self.check(arm, &text, is_quick).await?;
                continue;
            }
            console::progress(format_args!(
                "The real storm with the {} is skipped: it may take {:.0} s, and {} s of the budget are left",
                arm.name,
                length_s * TIME_MARGIN,
                self.left().as_secs()
            ));
            if is_quick && arm.file == POLICY_FILE {
                let [workload, cure] = [WORKLOAD_FILE, POLICY_FILE].map(word);
                self.found.quick_command =
                    Some(format!("stormgauge run {workload} --policy {cure} --quick"));
                self.found.quick_s = Some(length_s + calibration_s);
            }
        }
        Ok(())
    }

    fn has_time_for(&self, lengths_s: &[f64]) -> bool {
        lengths_s.iter().sum::<f64>() * TIME_MARGIN < self.left().as_secs_f64()
    }

    /// Predicts how long each arm keeps the server busy. A server that keeps abandoned requests must
    /// work them all off, and the checkup must not leave that to the server's real users.
    async fn lengths_s(
        &mut self,
        text: &str,
        arms: &[Arm],
        profile: &ServerProfile,
        capacity: Capacity,
    ) -> Result<Vec<f64>> {
        let mut lengths_s = Vec::new();
        for arm in arms {
            let policy = Policy::load(&self.request.out.join(arm.file))?;
            let (run, summary) = self.run("estimate", text, Some(&policy), Some(profile)).await?;
            let _ = fs::remove_dir_all(run.folder);
            let kept = summary
                .warm
                .storm
                .executions
                .filter(|_| profile.abandoned_queued == AbandonedQueued::Kept);
            lengths_s
                .push(summary.warm.span_s.max(kept.unwrap_or(0) as f64 / capacity.calls_per_s));
        }
        Ok(lengths_s)
    }

    async fn check(&mut self, arm: &Arm, text: &str, quick: bool) -> Result<()> {
        let name = format!("real-{}", arm.name);
        let policy = Policy::load(&self.request.out.join(arm.file))?;
        let ran = self.run(&name, text, Some(&policy), None).await;
        let measured = match &ran {
            Ok((_, summary)) => verdict_of(summary),
            Err(error) if error.exit == Exit::Failed && self.has_died => Some(false),
            Err(_) => {
                self.warn_of_backlog();
                return ran.map(drop);
            }
        };
        let agrees = arm.agrees_with(measured, self.has_died);
        let check = Check { name: name.clone(), predicted: Some(arm.recovers), measured, agrees };
        self.found.add_check(RealStorm { with_cure: arm.file == POLICY_FILE, quick, check });
        ran?;

        let mut job = self.job(&name, text)?;
        job.workload.drain = self.left().mul_f64(DRAIN_SHARE);
        let drained = self.interrupt.or(trial::let_drain(job, false)).await;
        if !matches!(drained, Ok(None)) {
            self.warn_of_backlog();
        }
        drained.map(drop)
    }

    fn warn_of_backlog(&mut self) {
        let words = "the server may still be working off the requests that the storm abandoned; if it is \
                     slow, wait for that or restart it";
        self.warn([Warning::new(WarningCode::NotDrained, words)]);
    }
}

/// Says whether the server recovered. As in a search, a run with too many late calls did not.
fn verdict_of(summary: &Summary) -> Option<bool> {
    // A storm that this machine could not send as planned says nothing of the server.
    let lags = [WarningCode::GeneratorLag, WarningCode::GeneratorBound];
    let is_sound = lags.into_iter().all(|code| summary.warning(code).is_none());
    let recovery = summary.recovery.as_ref().filter(|_| is_sound)?;
    recovery.recovered.or(recovery.fell_short.then_some(false))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_that_dies_refutes_a_recovery_and_confirms_no_collapse() {
        let agrees = |recovers, has_died| {
            Arm { name: "clients", file: CLIENTS_FILE, recovers }.agrees_with(Some(false), has_died)
        };
        assert_eq!([agrees(true, true), agrees(false, true)], [Some(false), None]);
        assert_eq!([agrees(true, false), agrees(false, false)], [Some(false), Some(true)]);
    }
}
