//! Says what run would decide a gate that is inconclusive: its size, its time and its command.

use serde::Serialize;

use super::ruling::{Ruling, more_repeats};
use crate::analysis::{Finding, Measured};
use crate::compare;
use crate::console::{path_word, shell_word};
use crate::units::{count, counted};

/// The estimate comes from a few noisy pairs, so a budget is this many times as long.
const SPARE_BUDGET: f64 = 1.5;
/// This covers the pins and the measurement of capacity.
const SET_UP_MINUTES: u64 = 2;

#[derive(Serialize)]
pub struct NextRun {
    /// Each side needs about this many more calls. It is null if the repeats are too short to tell.
    pub more_calls: Option<u64>,
    /// The whole new run would send load for about this long.
    pub minutes: Option<u64>,
    pub command: String,
    #[serde(skip)]
    pub words: String,
}

impl NextRun {
    pub fn of(result: Finding, rulings: &[Ruling], sides: [&Measured; 2]) -> Option<Self> {
        let [baseline, candidate] = sides.map(|side| side.run);
        let undecided: Vec<_> =
            rulings.iter().filter(|one| one.result == Finding::Inconclusive).collect();
        let is_curable =
            undecided.iter().all(|one| one.more_repeats.is_some() || one.has_short_repeats);
        let can_be_run = |side: &&Measured| {
            side.run.header.has_own_load() && side.run.header.simulation.is_none()
        };
        if result != Finding::Inconclusive || !is_curable || !sides.iter().all(can_be_run) {
            return None;
        }
        let more = more_repeats(&undecided);
        let repeats = candidate.workload.repeats.warm.max(1);
        let more_calls = more.map(|more| more * sides[1].summary.warm.calls / repeats);
        let pair_s = sides.iter().map(|side| side.warm_s).sum::<f64>() / repeats as f64;
        let minutes =
            more.map(|more| ((repeats + more) as f64 * pair_s / 60.0).ceil().max(1.0) as u64);

        let [before, after] = [baseline, candidate].map(|run| path_word(&run.folder));
        let own = rulings.iter().filter(|one| !one.implied);
        let limits: String =
            own.map(|one| format!(" --limit {}", shell_word(&one.limit))).collect();
        let is_one_after_the_other = !compare::can_take_turns(baseline, candidate);
        let command = match (more, minutes) {
            (Some(more), _) if is_one_after_the_other => format!(
                "# On the baseline's server:\n\
                 stormgauge run {before} --warm {} --out longer/baseline\n\
                 # Then on the candidate's:\n\
                 stormgauge run {after} --like longer/baseline --out longer/candidate\n\
                 stormgauge gate longer/candidate --baseline longer/baseline{limits}",
                repeats + more
            ),
            (None, _) if is_one_after_the_other => return None,
            (_, minutes) => {
                let budget = minutes
                    .map(|minutes| (minutes as f64 * SPARE_BUDGET).ceil() as u64 + SET_UP_MINUTES);
                let budget =
                    budget.map_or(String::new(), |minutes| format!(" --budget {minutes}m"));
                format!("stormgauge run {before} {after} --until-decided{budget}{limits}")
            }
        };
        let words = match more_calls.zip(minutes) {
            Some((calls, minutes)) => format!(
                "About {} more calls on each side would decide it, in a new run of about {}.",
                count(calls),
                counted(minutes, "minute")
            ),
            None => {
                "Make a new run with longer repeats, which goes on until the limits are decided."
                    .to_owned()
            }
        };
        Some(Self { more_calls, minutes, command, words })
    }
}
