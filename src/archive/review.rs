//! The result of `retest`, for one run or many.

use chrono::{DateTime, Utc};
use serde::Serialize;

use super::has_signature;
use super::retest::{Present, Trigger, TriggerState, triggers};
use crate::analysis::{Summary, sentence};
use crate::error::Result;
use crate::record::{self, Run};
use crate::terms::WarningCode;
use crate::units::counted;

#[derive(Serialize)]
pub struct Review {
    pub format: u64,
    pub due: bool,
    /// The verdict sums up the review in one sentence.
    pub verdict: String,
    pub runs: Vec<Reviewed>,
    /// Holds the error for each folder that could not be opened.
    pub unreadable: Vec<String>,
}

#[derive(Serialize)]
pub struct Reviewed {
    pub run: String,
    pub started_at: DateTime<Utc>,
    pub retest_by: DateTime<Utc>,
    pub model: String,
    pub policy: String,
    pub verdict: String,
    pub complete: bool,
    pub simulated: bool,
    /// This says only that a signature file exists. `verify` checks whether it is valid.
    pub has_signature: bool,
    /// If the folder no longer fits the hashes that were signed, this says how.
    pub changed_since_signing: Option<String>,
    pub due: bool,
    pub triggers: Vec<Trigger>,
}

impl Review {
    pub fn new(mut runs: Vec<Reviewed>, unreadable: Vec<String>) -> Self {
        runs.sort_by_key(|run| run.started_at);
        let due = runs.iter().filter(|run| run.due).count();
        let mut words = match &runs[..] {
            [only] if only.due => {
                let fired = only.names(|trigger| trigger.state == TriggerState::Fired);
                format!(
                    "a retest is due, because these conditions of the run no longer hold: {fired}"
                )
            }
            [only] => {
                let holding = only.triggers.iter().filter(|one| one.state == TriggerState::Holds);
                let (checked, all) = (holding.count(), only.triggers.len());
                match all - checked {
                    0 => format!("no retest is due: all {all} conditions of the run still hold"),
                    unchecked => format!(
                        "no retest is due, as far as is known: of the run's {all} conditions, {checked} \
                         {} and {unchecked} could not be checked",
                        if checked == 1 { "still holds" } else { "still hold" }
                    ),
                }
            }
            _ => format!(
                "a retest is due for {due} of {}, as far as could be checked",
                counted(runs.len() as u64, "run")
            ),
        };
        let mut mention = |what: &str, is_so: fn(&Reviewed) -> bool| match runs
            .iter()
            .filter(|run| is_so(run))
            .count()
        {
            0 => {}
            _ if runs.len() == 1 => words += &format!("; the run is {what}"),
            some => {
                words +=
                    &format!("; {some} of them {} {what}", if some == 1 { "is" } else { "are" })
            }
        };
        mention("incomplete", |run| !run.complete);
        mention("changed since signing", |run| run.changed_since_signing.is_some());
        if !unreadable.is_empty() {
            words += &format!("; {} could not be read", counted(unreadable.len() as u64, "folder"));
        }
        let is_simulated = !runs.is_empty() && runs.iter().all(|run| run.simulated);
        let verdict = sentence(&words, is_simulated);
        Self { format: record::FORMAT, due: due > 0, verdict, runs, unreadable }
    }
}

impl Reviewed {
    pub fn of(run: &Run, summary: &Summary, now: &Present) -> Result<Self> {
        let triggers = triggers(run, summary, now)?;
        Ok(Self {
            run: run.folder.display().to_string(),
            started_at: run.header.started_at,
            retest_by: now.retest_by(run),
            model: run.header.pin.text("model.name").unwrap_or_default(),
            policy: run.policy.name.clone(),
            verdict: summary.verdict.clone(),
            complete: summary.complete,
            simulated: summary.simulated,
            has_signature: has_signature(&run.folder),
            changed_since_signing: summary
                .warning(WarningCode::ChangedSinceSigning)
                .map(|warning| warning.message.clone()),
            due: triggers.iter().any(|trigger| trigger.state == TriggerState::Fired),
            triggers,
        })
    }

    pub fn names(&self, is_wanted: fn(&Trigger) -> bool) -> String {
        let wanted = self.triggers.iter().filter(|trigger| is_wanted(trigger));
        wanted.map(|trigger| trigger.name).collect::<Vec<_>>().join(", ")
    }
}
