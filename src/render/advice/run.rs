//! The next step after one run. A fault of the run itself comes before any advice on the server.

use std::time::Duration;

use super::PREDICTION;
use super::cause::Collapse;
use super::command::{Folder, checkup, replay_under, run_again};
use crate::analysis::{FEWEST_PAIRS, Generator, Recovery, Summary};
use crate::config::Policy;
use crate::record::{Run, RunEnd};
use crate::render::page::NextStep;
use crate::terms::{Outcome, WarningCode};

const CURE: &str = "one-owner";
const NO_RECOVERY: &str = "Do not count on a recovery. ";
const CHECKUP_DEFAULTS: &str =
    "It sends load, with its own prompts and client unless you add `--prompts` and `--client`.";

struct Adviser<'a> {
    run: &'a Run,
    summary: &'a Summary,
    folder: Folder,
}

pub fn after_run(run: &Run, summary: &Summary, folder: Folder) -> NextStep {
    let adviser = Adviser { run, summary, folder };
    let of_recovery = || Some(adviser.after_storm(summary.recovery.as_ref()?));
    adviser.after_flawed_run().or_else(of_recovery).unwrap_or_else(|| adviser.after_plain_load())
}

impl Adviser<'_> {
    fn warns(&self, code: WarningCode) -> bool {
        self.summary.warning(code).is_some()
    }

    fn on_folder(&self, words: &str, command: Option<String>) -> NextStep {
        let is_inside = self.folder == Folder::Current && command.is_some();
        let place = if is_inside { " From this report's folder:" } else { "" };
        NextStep::new(format!("{words}{place}"), command)
    }

    fn again(&self, words: &str, flags: &str) -> NextStep {
        self.on_folder(words, run_again(self.run, self.folder, flags))
    }

    /// `finds` says what `checkup` would add to this run.
    fn checkup(&self, words: &str, finds: &str) -> NextStep {
        let words = format!("{words} `stormgauge checkup` {finds}. {CHECKUP_DEFAULTS}");
        NextStep::new(words, checkup(self.run, self.summary))
    }

    fn after_flawed_run(&self) -> Option<NextStep> {
        use WarningCode::*;
        let header = &self.run.header;
        let words = |words: &str| NextStep::new(words, None);
        Some(if self.warns(ServerDied) {
            words("Look in the server's log for why it died, and fix that before you test again.")
        } else if self.warns(ChangedSinceSigning) {
            words("Restore the folder from a copy, as it has changed since it was signed.")
        } else if header.part().is_some() {
            words(
                "Give `stormgauge merge` the folders of all shards, to get the whole run's report.",
            )
        } else if !self.summary.complete && !header.has_own_load() {
            words("Draw no conclusion from these figures, as some calls are missing from them.")
        } else if !self.summary.complete {
            match self.summary.ended {
                RunEnd::Interrupted => self.again("Run it again, and let it finish.", ""),
                _ => words("Fix what left the run incomplete, and run it again."),
            }
        } else if self.summary.generator.as_ref().is_some_and(Generator::is_saturated) {
            let words = "The load generator ran out of CPU, so these figures are not the server's \
                         alone. Give stormgauge more cores, and run it again.";
            self.again(words, "")
        } else if self.warns(BrokenAnswers) {
            words(
                "Too many answers are empty or end in a loop for the speed to mean much. Check the \
                 chat template and max_tokens, and run it again.",
            )
        } else {
            return None;
        })
    }

    fn after_storm(&self, recovery: &Recovery) -> NextStep {
        let trigger = recovery.trigger;
        match recovery.recovered {
            Some(false) => match Collapse::of(self.run, self.summary) {
                Collapse::LateFromTheStart => NextStep::new(
                    "Lower the load or lengthen the deadline until the calls before the surge are \
                     on time. Only then can a run show a recovery.",
                    None,
                ),
                Collapse::TooManyCalls => NextStep::new(
                    "Add capacity, or lower the load of the last phase. No retry policy can make \
                     room for these calls.",
                    None,
                ),
                Collapse::Retries | Collapse::Unexplained => self.try_cure(""),
            },
            _ if self.warns(WarningCode::StormTooSmall) => {
                let opening = if recovery.fell_short { NO_RECOVERY } else { "" };
                let words = "This run is too small for a reliable verdict. Make it larger, as its \
                             warning says.";
                NextStep::new(format!("{opening}{words}"), None)
            }
            None if recovery.fell_short => self.try_cure(NO_RECOVERY),
            None => NextStep::new("Fix what left the recovery undecided, and run it again.", None),
            Some(true) if self.summary.simulated => NextStep::new(PREDICTION, None),
            Some(true) if self.run.workload.quick => NextStep::new(
                "A quick storm can be wrong. Run the workload in full before you rely on it.",
                None,
            ),
            Some(true) if self.summary.repeats.len() < FEWEST_PAIRS => self.again(
                &format!("A recovery can be luck. Confirm it with {FEWEST_PAIRS} repeats."),
                &format!(" --warm {FEWEST_PAIRS}"),
            ),
            Some(true) => self.checkup(
                &format!("This run says nothing of a longer or harsher {trigger}."),
                "looks for the surge and the outage that tip the server over",
            ),
        }
    }

    fn try_cure(&self, opening: &str) -> NextStep {
        if !suits_cure(self.run) {
            let words =
                format!("{opening}Look for a retry policy under which the server recovers.");
            return match self.run.header.simulation {
                Some(_) => {
                    NextStep::new(format!("{words} `stormgauge find policy` does that."), None)
                }
                None => self.checkup(&words, "does that"),
            };
        }
        let words = format!(
            "{opening}Try the same load with `--policy {CURE}`, under which only a gateway retries, \
             and calls that would be late are refused."
        );
        // A replay is held to the workload's pin file, and would stop at the same difference.
        let command = replay_under(CURE, self.run, self.folder);
        self.on_folder(&words, command.filter(|_| !self.warns(WarningCode::PinDrift)))
    }

    fn after_plain_load(&self) -> NextStep {
        let (summary, header) = (self.summary, &self.run.header);
        let (_, stats) = summary.headline();
        let is_notable = |calls: u64| calls * 100 > stats.calls;
        let errors = stats.outcomes.get(&Outcome::Error).copied().unwrap_or(0);
        let late = stats.timely.map_or(0, |timely| stats.with_deadline - timely);
        let has_trigger = summary.surge.is_some() || !summary.faults.is_empty();
        let words = |words: &str| NextStep::new(words, None);
        if header.recorded {
            match stats.storm.retries.is_empty() {
                true => words(
                    "No client retried, which does not show that none would. `stormgauge learn` \
                     makes calls fail, to find out how a client retries.",
                ),
                false => words(
                    "Check whether these retries can overload the server. `stormgauge learn` writes \
                     a client's retries as a policy file, for `stormgauge checkup --client`.",
                ),
            }
        } else if header.imported.is_some() {
            words(
                "To see what a change did, import the results from after it too, and give both \
                 folders to `stormgauge compare`.",
            )
        } else if header.sequential {
            words("This is one side of a pair. `stormgauge gate` judges it against the other.")
        } else if is_notable(errors) && summary.faults.is_empty() {
            self.again("Fix the cause of the errors, and run it again.", "")
        } else if has_trigger && !self.run.workload.has_deadline() {
            self.again(
                "Recovery is judged by a deadline, and this run has none. Run it again with \
                 `--deadline` set to the longest time that your users accept, such as 30s.",
                " --deadline 30s",
            )
        } else if summary.simulated {
            words(PREDICTION)
        } else if is_notable(late.max(stats.calls - stats.answered())) {
            self.checkup(
                "Over 1% of the calls were late or got no answer.",
                "measures how much load the server can take",
            )
        } else {
            self.checkup(
                "This run does not show whether the server recovers from a surge or an outage.",
                "tests that",
            )
        }
    }
}

/// The built-in cure has fixed times, so it is worth a try only under deadlines that they suit.
fn suits_cure(run: &Run) -> bool {
    let Ok(cure) = Policy::builtin(CURE).and_then(|cure| cure.for_workload(&run.workload)) else {
        return false;
    };
    let first_token_target = cure.gateway.as_ref().and_then(|gateway| Some(gateway.aimd?.target));
    let timeout = cure.patience(&run.workload.classes);
    let suits =
        |deadline: Duration| first_token_target <= Some(deadline / 2) && Some(deadline) <= timeout;
    let has_it = run.policy.gateway.as_ref().is_some_and(|gateway| gateway.drop_late);
    !has_it && run.workload.deadlines().into_iter().flatten().all(suits)
}
