//! Searches for the policy that best serves an aim, and shows the best for the other aim too.

use std::path::Path;

use serde::Serialize;

use super::candidates::{self, Candidate};
use super::deploy::{FILE, Setting, Stack};
use super::search_context::Entry;
use super::simulator::{Case, Simulator};
use super::storm_outcomes::runs_recovered;
use super::{Answer, Check, Found, SearchContext, Standing, StormOutcomes, percent};
use crate::config::{Policy, toml_text};
use crate::error::{Exit, Result};
use crate::units::{counted, share};
use crate::{console, files};

/// Candidates are tried on a server that takes this many times as long, because a policy that only
/// just holds in simulation would fail on a real server.
pub const SLOWNESS: f64 = 1.2;
const FINALISTS: usize = 3;
/// Scores within this many percentage points tie, and the policy with fewer changes wins.
const NEAR_IN_AIM: f64 = 0.5;
const NEAR_OTHERWISE: f64 = 1.0;

#[derive(Clone, Copy, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Aim {
    /// Calls that arrive after the surge or the last fault meet the deadline
    Timely,
    /// Every call is answered in the end, however late
    Delivered,
}

#[derive(Serialize)]
pub struct Proposal {
    pub aim: Aim,
    /// What the server is to recover from, such as "surge" or "restart".
    pub trigger: &'static str,
    pub capacity_per_s: f64,
    /// `original`, `timely` and `delivered` come from other seeds than the finalists were picked on.
    pub original: StormOutcomes,
    pub timely: Choice,
    pub delivered: Choice,
    /// The proposed policy's outcomes on the slowest and on the fastest server that the fit allows.
    pub range: Option<[StormOutcomes; 2]>,
    /// Each of these candidates was tried with one seed, on the slower server.
    pub tried: Vec<Choice>,
    /// The proposed policy is saved in this file. It is `None` if no policy recovers.
    pub file: Option<&'static str>,
    pub settings: Vec<Setting>,
    pub checks: Vec<Check<StormOutcomes>>,
}

#[derive(Clone, Serialize)]
pub struct Choice {
    pub changes: Vec<String>,
    #[serde(flatten)]
    pub outcomes: StormOutcomes,
    /// A winner had these outcomes among the finalists, half of them on the slower server.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selection: Option<StormOutcomes>,
}

/// With `as_settings`, a change is tried only if the user's programs have a setting for it.
pub async fn find(
    mut context: SearchContext<'_>,
    aim: Aim,
    seeds: Option<u64>,
    as_settings: bool,
) -> Result<Found> {
    let simulator = Simulator::new(&mut context, seeds).await?;
    let own = context.policy.clone().or(simulator.job().policy.clone()).unwrap_or_default();
    let (workload, capacity) = (simulator.workload(), simulator.capacity);
    let (path, workload_path) = (context.out.join(FILE), context.workload_path.clone());
    let settings = |policy: &Policy| {
        let files = (path.as_path(), workload_path.as_deref());
        Stack { policy, original: &own, workload, server: &simulator.profile, capacity, files }
            .settings()
    };
    let mut candidates = candidates::all(&own, workload, capacity.enough_in_flight());
    if as_settings {
        let gaps =
            |policy| settings(policy).iter().map(|setting| setting.gaps.len()).sum::<usize>();
        let own_gaps = gaps(&own);
        candidates =
            candidates.iter().filter(|one| gaps(&one.written) <= own_gaps).cloned().collect();
    }
    console::progress(format_args!("Trying {} policies", candidates.len()));
    let (mut proposal, best) = search(&simulator, &candidates, aim)?;
    let words = proposal.words(&own.name, own.gateway.is_none() && best.written.gateway.is_some());
    let predicted = proposal.of(aim).outcomes;
    let recovers = predicted.recovers() == Some(true);
    if recovers {
        let reason = format!(
            "Proposed for workload {}, and predicted on a simulated server: {words}",
            context.name
        );
        save(&best.written, &path, reason.clone())?;
        proposal.file = Some(FILE);
        proposal.settings = settings(&best.written);
        if context.confirms {
            console::progress(format_args!("Predicted: {words}.\nTrying that on the real server"));
            proposal.checks =
                confirm(&mut context, &simulator, [proposal.original, predicted]).await?;
            let [before, after] = [0, 1].map(|arm| proposal.checks[arm].measured);
            let measured = format!(
                "{reason}. On the real server it recovered in {} of {}, and {} in {}",
                after.recovered,
                counted(after.repeats, "repeat"),
                own.name,
                before.recovered
            );
            if proposal.checks.iter().all(|check| check.agrees.is_some()) {
                save(&best.written, &path, measured)?;
            }
        }
    }
    let standing = Standing::after(&proposal.checks);
    let exit = if recovers { Exit::Done } else { Exit::No };
    let answer = Answer::Proposal(Box::new(proposal));
    Ok(context.found(simulator.workload(), &own, standing, exit, &words, answer))
}

fn search<'a>(
    simulator: &Simulator,
    candidates: &'a [Candidate],
    aim: Aim,
) -> Result<(Proposal, &'a Candidate)> {
    let seeds = simulator.seeds;
    let slower = |policy, seed| Case { slowness: SLOWNESS, ..simulator.case(policy, seed) };
    let screening: Vec<_> = candidates.iter().map(|one| vec![slower(&one.policy, 1)]).collect();
    let screened: Vec<_> = candidates.iter().zip(simulator.outcomes(&screening)?).collect();

    // The user's own policy comes first. One unlucky seed must not rule it out.
    let mut finalists: Vec<&Candidate> = candidates.iter().take(1).collect();
    for aim in [Aim::Timely, Aim::Delivered] {
        let mut left = screened.clone();
        for _ in 0..FINALISTS.min(left.len()) {
            let (next, _) = left.remove(aim.best(&left));
            if finalists.iter().all(|known| known.changes != next.changes) {
                finalists.push(next);
            }
        }
    }
    let at_both_speeds = |one: &&'a Candidate| {
        let case = |seed| match seed % 2 {
            0 => slower(&one.policy, seed),
            _ => simulator.case(&one.policy, seed),
        };
        (1..=seeds).map(case).collect()
    };
    let finals = simulator.outcomes(&finalists.iter().map(at_both_speeds).collect::<Vec<_>>())?;
    let finals: Vec<_> = finalists.into_iter().zip(finals).collect();
    let winners = [Aim::Timely, Aim::Delivered].map(|aim| aim.best(&finals));

    // A winner owes some of its score to luck, so what is reported comes from other seeds.
    let last = [0, winners[0], winners[1]].map(|place| finals[place]);
    let afresh = |(one, _): (&'a Candidate, _)| -> Vec<_> {
        (seeds + 1..=seeds * 2).map(|seed| simulator.case(&one.policy, seed)).collect()
    };
    let fresh = simulator.outcomes(&last.map(afresh))?;
    let fresh: Vec<_> = last.iter().map(|&(one, _)| one).zip(fresh).collect();
    let [timely, delivered] = [Aim::Timely.upheld(1, &fresh), Aim::Delivered.upheld(2, &fresh)];
    let choice = |(one, outcomes): (&Candidate, _), selection| Choice {
        changes: one.changes.clone(),
        outcomes,
        selection,
    };
    let proposed = fresh[if aim == Aim::Timely { timely } else { delivered }].0;
    let at_speed = |slowness| {
        let cases = afresh((proposed, StormOutcomes::default()));
        cases.into_iter().map(|case| Case { slowness, ..case }).collect()
    };
    let ends =
        simulator.profile.slowness_range().map(|range| simulator.outcomes(&range.map(at_speed)));
    let proposal = Proposal {
        aim,
        trigger: simulator.triggers.noun(),
        range: ends.transpose()?.map(|ends| [ends[1], ends[0]]),
        capacity_per_s: simulator.capacity.calls_per_s,
        original: fresh[0].1,
        timely: choice(fresh[timely], Some(last[timely].1)),
        delivered: choice(fresh[delivered], Some(last[delivered].1)),
        tried: screened.into_iter().map(|one| choice(one, None)).collect(),
        file: None,
        settings: Vec::new(),
        checks: Vec::new(),
    };
    Ok((proposal, proposed))
}

fn save(policy: &Policy, path: &Path, reason: String) -> Result<()> {
    let explained = Policy { reason: Some(reason), ..policy.clone() };
    files::replace(path, &toml_text::policy_file(&explained))
}

/// Runs the original and the proposed policy on the real server. The proposal is read back from its
/// file, so that the test covers exactly what the user gets.
async fn confirm(
    context: &mut SearchContext<'_>,
    simulator: &Simulator<'_>,
    predictions: [StormOutcomes; 2],
) -> Result<Vec<Check<StormOutcomes>>> {
    let proposed = Policy::load(&context.out.join(FILE))?.for_workload(simulator.workload())?;
    let entry = |(name, policy): (&str, Policy)| {
        Ok(Entry { name: name.to_owned(), job: context.job(|_| {})?, policy })
    };
    let arms = [("original", simulator.policy.clone()), ("proposed", proposed)];
    let entries = arms.into_iter().map(entry).collect::<Result<_>>()?;
    let runs = context.run(entries, None).await?;
    predictions
        .iter()
        .zip(runs)
        .map(|(one, (run, _))| one.check(&run, simulator.triggers))
        .collect()
}

impl Aim {
    /// Returns the index of the best candidate. It ranks by recoveries, then by the aim, then by
    /// all timely calls, and then by the fewest changes.
    fn best(self, field: &[(&Candidate, StormOutcomes)]) -> usize {
        let mut left: Vec<usize> = (0..field.len()).collect();
        let mut keep_best = |score: &dyn Fn(&StormOutcomes) -> f64, near: fn(f64) -> f64| {
            let best = left.iter().map(|&one| score(&field[one].1)).fold(0.0, f64::max);
            left.retain(|&one| score(&field[one].1) >= best - near(best));
        };
        let points = |share| percent(share).unwrap_or(0.0);
        keep_best(&|outcomes| outcomes.recovered as f64, |_| 0.0);
        // The tolerance shrinks near 100%, so that nearly all calls never ties with all.
        keep_best(&|outcomes| points(self.share(outcomes)), |best| NEAR_IN_AIM.min(100.0 - best));
        keep_best(&|outcomes| points(outcomes.timely), |_| NEAR_OTHERWISE);
        left.into_iter().min_by_key(|&one| field[one].0.changes.len()).unwrap_or(0)
    }

    /// Keeps the winner, unless another in the field recovered more often or serves the aim better.
    fn upheld(self, winner: usize, field: &[(&Candidate, StormOutcomes)]) -> usize {
        let best = self.best(field);
        let [ours, theirs] = [winner, best].map(|one| &field[one].1);
        let points = |outcomes| percent(self.share(outcomes)).unwrap_or(0.0);
        let is_beaten =
            theirs.recovered > ours.recovered || points(theirs) > points(ours) + NEAR_IN_AIM;
        if is_beaten { best } else { winner }
    }

    fn share(self, outcomes: &StormOutcomes) -> [u64; 2] {
        match self {
            Self::Timely => outcomes.timely_after,
            Self::Delivered => outcomes.delivered,
        }
    }
}

impl Proposal {
    pub fn of(&self, aim: Aim) -> &Choice {
        match aim {
            Aim::Timely => &self.timely,
            Aim::Delivered => &self.delivered,
        }
    }

    fn words(&self, own: &str, adds_gateway: bool) -> String {
        let trigger = self.trigger;
        let Choice { changes, outcomes, selection } = self.of(self.aim);
        let (runs, tried) =
            (runs_recovered(outcomes.recovered, outcomes.repeats), self.tried.len());
        if outcomes.recovers() != Some(true) {
            return format!(
                "the search found that none of the {tried} policies that it tried recovers reliably. \
                 With the best, the server recovered in {runs}. Lower the load, or add capacity"
            );
        }
        let [timely, delivered] =
            [outcomes.timely_after, outcomes.delivered].map(|[part, whole]| share(part, whole));
        let figures = format!(
            "In those runs, {timely} of the calls after the {trigger} met the deadline, and \
             {delivered} of all calls were answered"
        );
        let mut sentences = match &changes[..] {
            [] => vec![
                format!("keep the policy \"{own}\" as it is; the search found no better one"),
                format!("The server recovered from the {trigger} in {runs}"),
                figures,
            ],
            _ => vec![
                format!("change the policy \"{own}\" to have {}", changes.join(" and ")),
                format!("The server then recovered from the {trigger} in {runs}"),
                figures,
                format!(
                    "Without the change it recovered in {} of {}, and {} of the calls after the \
                     {trigger} met the deadline",
                    self.original.recovered,
                    counted(self.original.repeats, "run"),
                    share(self.original.timely_after[0], self.original.timely_after[1])
                ),
            ],
        };
        sentences.extend(self.range.map(|[slowest, fastest]| {
            let [least, most] = [slowest, fastest].map(|end| share(end.timely_after[0], end.timely_after[1]));
            format!(
                "Within the fit's range, it recovered in {} to {} of {}, and {least} to {most} of the \
                 calls after the {trigger} met the deadline",
                slowest.recovered,
                fastest.recovered,
                counted(slowest.repeats, "run")
            )
        }));
        let gateway = "The change needs `stormgauge gateway` in front of the server";
        sentences.extend(adds_gateway.then(|| gateway.to_owned()));
        let missed = selection.filter(|earlier| earlier.recovered < earlier.repeats);
        sentences.extend(missed.map(|StormOutcomes { repeats, recovered, .. }| {
            format!(
                "This policy also failed to recover in {} of {} that the search made earlier, \
                 half of them on a slower server",
                repeats - recovered,
                counted(repeats, "run")
            )
        }));
        sentences.join(". ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_winner_that_the_reported_runs_contradict_is_not_proposed() {
        let candidate = |changes: &[&str]| Candidate {
            written: Policy::default(),
            policy: Policy::default(),
            changes: changes.iter().map(|&change| change.to_owned()).collect(),
        };
        let (own, changed) = (candidate(&[]), candidate(&["no retries"]));
        let upheld = |results: [(u64, u64); 2]| {
            let [first, second] = results.map(|(recovered, timely)| StormOutcomes {
                repeats: 7,
                recovered,
                timely_after: [timely, 1000],
                ..StormOutcomes::default()
            });
            Aim::Timely.upheld(1, &[(&own, first), (&changed, second)])
        };
        assert_eq!(upheld([(7, 900), (6, 990)]), 0);
        assert_eq!(upheld([(7, 990), (7, 900)]), 0);
        assert_eq!(upheld([(7, 902), (7, 900)]), 1);
        assert_eq!(upheld([(6, 990), (7, 900)]), 1);
    }
}
