//! Sums a checkup up in a few sentences and an exit code.

use std::time::Duration;

use super::{Checkup, Limit, RealStorm, SimulatedStorm};
use crate::analysis::sentence;
use crate::error::{Error, Exit};
use crate::find::Standing;
use crate::units::{exactly, lasting, time_ms, times};

impl Checkup {
    pub(super) fn add_check(&mut self, storm: RealStorm) {
        self.checks.push(storm);
        let arms = 1 + usize::from(self.cure.is_some());
        self.standing = match Standing::after(self.checks.iter().map(|storm| &storm.check)) {
            // Neither one arm of two nor a quick test confirms the answer.
            Standing::Confirmed if self.checks.len() < arms || self.has_quick_check() => {
                Standing::Predicted
            }
            standing => standing,
        };
    }

    fn has_quick_check(&self) -> bool {
        self.checks.iter().any(|storm| storm.quick)
    }

    pub(super) fn conclude(&mut self, error: Option<&Error>, elapsed: Duration) {
        self.elapsed_s = elapsed.as_secs_f64();
        let stop = error.map(|error| match error.exit {
            Exit::Interrupted => "it was interrupted",
            _ => &error.message,
        });
        let refuting = self.checks.iter().find(|storm| storm.check.agrees == Some(false));
        let mut sentences = match (stop, refuting) {
            (Some(why), _) if !self.complete => vec![
                format!("the checkup ended before it had an answer, because {why}"),
                "What it had found by then is below".to_owned(),
            ],
            (_, Some(storm)) => vec![
                format!("the server did not do as was predicted: {}", self.outcome(storm)),
                "So do not rely on the predictions below".to_owned(),
            ],
            _ if let Some(words) = self.missed_alone() => vec![words],
            _ => [self.danger(), self.remedy()]
                .into_iter()
                .chain(self.assumption())
                .chain([self.trust()])
                .collect(),
        };
        let late_stop = stop.filter(|_| self.complete);
        sentences.extend(late_stop.map(|why| format!("The checkup ended early, because {why}")));
        self.verdict = sentence(&sentences.join(". "), self.simulated);
    }

    /// Returns the exit code of a checkup that has an answer.
    pub fn exit(&self) -> Exit {
        let has_no_cure = self.clients_recover == Some(false) && self.cure.is_none();
        let is_hopeless = has_no_cure || self.missed_alone().is_some();
        self.standing.exit(if is_hopeless { Exit::No } else { Exit::Done })
    }

    /// Names the trigger in `workload.toml`.
    pub fn trigger(&self) -> String {
        trigger_words(self.storm_height, self.storm_outage_s)
    }

    pub fn outcome(&self, storm: &RealStorm) -> String {
        let whose = if storm.with_cure { "the change" } else { "your clients" };
        let outcome = match storm.check.measured {
            Some(true) => "it came back",
            Some(false) => "it did not come back",
            None => "there was no verdict",
        };
        let form = if storm.quick { ", in a quick test" } else { "" };
        format!("with {whose}, {outcome} after {}{form}", self.trigger())
    }

    /// Says so if the deadline cannot be met at any load, which makes the storms beside the point.
    fn missed_alone(&self) -> Option<String> {
        let (point, alone_ms) = (&self.tipping_point, self.speed.as_ref()?.warm.e2e_ms);
        let deadline_ms = point.shorter_deadline_s.or(point.deadline_s)? * 1e3;
        let [alone, deadline] = [alone_ms, deadline_ms].map(time_ms);
        (deadline_ms < alone_ms).then(|| {
            format!(
                "even a call alone takes {alone}, and so misses the deadline of {deadline}. Allow a \
                 longer deadline, ask for shorter answers, or use a faster server"
            )
        })
    }

    fn danger(&self) -> String {
        let point = &self.tipping_point;
        let over = |search: Option<Limit>| match search.is_some_and(|limit| limit.fails_at_least) {
            true => "even the mildest that was tried,",
            false => "over",
        };
        let surge = point.height.zip(point.surge_s).map(|(height, length_s)| {
            let length = exactly(length_s);
            format!(
                "a surge of {} {} times its capacity for {length}",
                over(point.height_search),
                times(height)
            )
        });
        let stall = point.outage_s.map(|length_s| {
            format!("a stall of {} {}", over(point.outage_search), lasting(length_s))
        });
        let judged = point.shorter_deadline_s.and(point.deadline_s).map(|deadline_s| {
            format!(" and a deadline of {}, which is longer than yours", exactly(deadline_s))
        });
        let clients = format!("with these clients{}", judged.unwrap_or_default());
        let triggers: Vec<_> = surge.into_iter().chain(stall).collect();
        let searches = [point.height_search, point.outage_search];
        let some_failed = searches.into_iter().flatten().any(|limit| limit.range.is_some());
        match (triggers.is_empty(), some_failed) {
            (true, false) => {
                format!("{clients}, the server comes back from each surge and stall that was tried")
            }
            (true, true) => format!(
                "{clients}, the server comes back from each surge and stall that was tried in most runs, but not in all"
            ),
            (false, _) => format!(
                "{clients}, the server usually does not come back after {}",
                triggers.join(", or after ")
            ),
        }
    }

    fn remedy(&self) -> String {
        match (&self.cure, self.clients_recover) {
            (Some(cure), _) => {
                let gateway = match cure.adds_gateway {
                    true => {
                        ". The gateway is `stormgauge gateway`, a proxy that you put in front of the server"
                    }
                    false => "",
                };
                let fails_if_slow =
                    cure.recovered_if_slowest.is_some_and(|runs| runs * 2 <= cure.repeats);
                let (often, unless) = match (cure.never_failed, fails_if_slow) {
                    (true, _) => ("", ""),
                    (false, false) => (" usually", ""),
                    (false, true) => (
                        " usually",
                        ". That change is not enough if the server is as slow as it was at its worst",
                    ),
                };
                let other = cure.other_trigger.and_then(|other| {
                    let outcome = match other.recovered {
                        Some(true) => return None,
                        Some(false) => "it still does not come back",
                        None => "it is not clear whether it comes back",
                    };
                    Some(format!(". With that change, {outcome} from {}", other.trigger()))
                });
                let other = other.unwrap_or_default();
                format!(
                    "It{often} comes back from {} with this change: {}{gateway}{unless}{other}",
                    self.trigger(),
                    cure.changes.join(" and ")
                )
            }
            (None, Some(false)) if !self.fixed_layers.is_empty() => format!(
                "No retry policy that was tried brings it back, but the retries of {} were left as they \
                 are. Turn those off, lower the load or add capacity",
                self.fixed_layers.join(" and ")
            ),
            (None, Some(false)) => {
                "No retry policy that was tried brings it back, so lower the load, add \
                                    capacity or allow a longer deadline"
                    .to_owned()
            }
            (None, Some(true)) => format!(
                "Chance plays a large part: most runs did come back from {}, and no other policy did better",
                self.trigger()
            ),
            (None, None) => {
                "If your own code or a proxy retries too, name it with --client and check again"
                    .to_owned()
            }
        }
    }

    /// A cure is sized to the deadline, so one that the user did not choose can make it useless.
    fn assumption(&self) -> Option<String> {
        let point = &self.tipping_point;
        let deadline_s =
            point.deadline_s.filter(|_| point.is_default_deadline && self.cure.is_some())?;
        Some(format!(
            "That is for users who will wait {}; if yours will not, give --deadline",
            exactly(deadline_s)
        ))
    }

    fn trust(&self) -> String {
        let tried = match (self.standing, &self.checks[..]) {
            (_, []) => return "This is a prediction, and is not yet confirmed".to_owned(),
            (Standing::Undecided, _) => {
                return "This is a prediction, and a storm on the server itself gave no verdict"
                    .to_owned();
            }
            (_, [only]) if only.with_cure => " with the change",
            (_, [_]) => " with your clients",
            _ => " with and without the change",
        };
        let form = if self.has_quick_check() { "In a quick test, the" } else { "The" };
        format!(
            "{form} server itself did as predicted after {}{tried}, and the rest is predicted",
            self.trigger()
        )
    }
}

impl SimulatedStorm {
    pub fn trigger(self) -> String {
        trigger_words(self.height, self.outage_s)
    }
}

fn trigger_words(height: Option<f64>, outage_s: Option<f64>) -> String {
    match height {
        Some(height) => format!("a surge of {height} times capacity"),
        None => format!("a stall of {}", lasting(outage_s.unwrap_or_default())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkup::{Alone, Cure, Speed};
    use crate::find::Check;

    fn with_a_cure() -> Checkup {
        let mut found = Checkup::new(String::new(), String::new(), String::new(), 60.0);
        (found.complete, found.standing) = (true, Standing::Predicted);
        (found.storm_height, found.clients_recover) = (Some(3.2), Some(false));
        let point = &mut found.tipping_point;
        (point.height, point.surge_s, point.outage_s) = (Some(2.29), Some(120.0), Some(169.6));
        found.cure = Some(Cure {
            changes: vec!["no retries".to_owned()],
            never_failed: true,
            ..Cure::default()
        });
        found
    }

    /// `measured` holds the real storms, with the cure and then without it.
    fn after(
        mut found: Checkup,
        measured: &[Option<bool>],
        error: Option<Error>,
    ) -> (String, Exit) {
        for (&measured, with_cure) in measured.iter().zip([true, false]) {
            let agrees = measured.map(|recovered| recovered == with_cure);
            let check = Check { name: String::new(), predicted: Some(with_cure), measured, agrees };
            found.add_check(RealStorm { with_cure, quick: false, check });
        }
        found.conclude(error.as_ref(), Duration::ZERO);
        let is_confirmed = measured == [Some(true), Some(false)];
        assert_eq!(found.standing == Standing::Confirmed, is_confirmed);
        (found.verdict.clone(), found.exit())
    }

    #[test]
    fn the_verdict_claims_only_what_the_real_storms_showed() {
        for (measured, words, exit) in [
            (
                &[][..],
                "over 2.2 times its capacity for 2 minutes, or after a stall of over 169 seconds",
                Exit::Done,
            ),
            (
                &[],
                "It comes back from a surge of 3.2 times capacity with this change: no retries. This is a prediction",
                Exit::Done,
            ),
            (
                &[Some(true)],
                "3.2 times capacity with the change, and the rest is predicted",
                Exit::Done,
            ),
            (
                &[Some(true), Some(false)],
                "with and without the change, and the rest is predicted",
                Exit::Done,
            ),
            (&[None], "gave no verdict", Exit::Inconclusive),
            (
                &[Some(false)],
                "The server did not do as was predicted: with the change, it did not",
                Exit::No,
            ),
            (
                &[None, Some(true)],
                "The server did not do as was predicted: with your clients, it came",
                Exit::No,
            ),
        ] {
            let (verdict, code) = after(with_a_cure(), measured, None);
            assert!(verdict.contains(words) && code == exit, "{verdict}");
        }
    }

    #[test]
    fn a_quick_test_confirms_nothing() {
        let mut found = with_a_cure();
        for with_cure in [true, false] {
            let (predicted, measured) = (Some(with_cure), Some(with_cure));
            let check = Check { name: String::new(), predicted, measured, agrees: Some(true) };
            found.add_check(RealStorm { with_cure, quick: true, check });
        }
        let (verdict, _) = after(found, &[], None);
        assert!(verdict.contains("In a quick test, the server itself did"), "{verdict}");
    }

    #[test]
    fn a_cure_that_has_failed_is_not_promised() {
        for (if_slowest, is_doubted) in [(9, false), (5, true)] {
            let mut found = with_a_cure();
            let cure = found.cure.as_mut().unwrap();
            (cure.never_failed, cure.repeats, cure.recovered_if_slowest) =
                (false, 11, Some(if_slowest));
            let (verdict, _) = after(found, &[], None);
            assert!(verdict.contains("It usually comes back"), "{verdict}");
            assert_eq!(verdict.contains("is not enough if the server is as slow"), is_doubted);
        }
    }

    #[test]
    fn the_verdict_names_an_assumed_deadline_and_a_trigger_that_the_cure_fails_under() {
        let mut found = with_a_cure();
        let point = &mut found.tipping_point;
        (point.is_default_deadline, point.deadline_s) = (true, Some(600.0));
        let other = SimulatedStorm {
            height: None,
            outage_s: Some(300.0),
            repeats: 3,
            recovered: Some(false),
            recovered_after_s: None,
        };
        found.cure.as_mut().unwrap().other_trigger = Some(other);
        let (verdict, _) = after(found, &[], None);
        assert!(
            verdict.contains("still does not come back from a stall of 300 seconds"),
            "{verdict}"
        );
        assert!(verdict.contains("for users who will wait 10 minutes"), "{verdict}");
    }

    #[test]
    fn a_deadline_that_was_lengthened_is_named_and_the_users_own_still_counts() {
        for (e2e_ms, words, exit) in [
            (1500.0, "and a deadline of 57 seconds, which is longer than yours", Exit::Done),
            (
                2500.0,
                "Even a call alone takes 2.50 s, and so misses the deadline of 2.00 s",
                Exit::No,
            ),
        ] {
            let mut found = with_a_cure();
            let warm = Alone { calls: 9, ttft_ms: None, e2e_ms, output_tokens_per_s: None };
            found.speed = Some(Speed { warm, cold_ms: None, cold_method: None });
            let point = &mut found.tipping_point;
            (point.shorter_deadline_s, point.deadline_s) = (Some(2.0), Some(57.0));
            let (verdict, code) = after(found, &[], None);
            assert!(verdict.contains(words) && code == exit, "{verdict}");
        }
    }

    #[test]
    fn an_early_end_is_told_even_after_the_answer() {
        let (verdict, _) =
            after(with_a_cure(), &[Some(false)], Some(Error::failed("the server died")));
        assert!(
            verdict.ends_with("The checkup ended early, because the server died."),
            "{verdict}"
        );
    }

    #[test]
    fn no_cure_is_a_no_only_if_the_clients_need_one() {
        for (clients_recover, exit) in [(false, Exit::No), (true, Exit::Done)] {
            let found =
                Checkup { cure: None, clients_recover: Some(clients_recover), ..with_a_cure() };
            assert_eq!(after(found, &[], None).1, exit);
        }
        let fixed_layers = vec!["litellm".to_owned()];
        let (verdict, _) = after(Checkup { cure: None, fixed_layers, ..with_a_cure() }, &[], None);
        assert!(verdict.contains("the retries of litellm were left as they are"), "{verdict}");
    }
}
