//! Judges a run by its limits. The result is pass, fail, or inconclusive with what would decide it.

mod limit;
mod next_run;
mod ruling;
#[cfg(test)]
mod tests;
mod validity;

use serde::Serialize;

pub use limit::{Bound, Limit};
pub use next_run::NextRun;
pub use ruling::{Ruling, Side};

use crate::analysis::{Figure, Finding, Looks, Measured, sentence};
use crate::compare::{self, Causes};
use crate::error::Result;
use crate::record::{self, Run};
use crate::units::counted;
use validity::Case;

#[derive(Serialize)]
pub struct Gate {
    pub format: u64,
    pub result: Finding,
    /// The verdict sums up the result in one sentence.
    pub verdict: String,
    pub simulated: bool,
    pub run: String,
    pub baseline: Option<String>,
    /// The runs could have stopped after any pair, and the intervals allow for that.
    pub sequential: bool,
    pub limits: Vec<Ruling>,
    /// Says why the latency moved, if a limit on it failed against a baseline.
    pub causes: Option<Causes>,
    /// Says what run would decide a gate that is inconclusive, if a longer one would.
    pub next_run: Option<NextRun>,
    /// Notes tell the reader of possible problems, and do not affect the result.
    pub notes: Vec<String>,
}

impl Gate {
    /// Judges `run` by `limits`, which must have been read for its workload. `tau` is the drift
    /// between separate runs.
    pub fn judge(
        run: &Run,
        baseline: Option<&Run>,
        limits: &[Limit],
        tau: Option<f64>,
    ) -> Result<Self> {
        let measures: Vec<_> =
            limits.iter().map(|limit| limit.measure).chain(Causes::measures()).collect();
        // If the runs do not match, a phase's index may mean another phase in the baseline, or
        // none.
        let is_matched = baseline.is_some_and(|it| compare::mismatches(it, run).is_empty());
        let shared = if is_matched { &measures[..] } else { &[] };
        let before = baseline.map(|it| Measured::take(it, shared, None)).transpose()?;
        let after = Measured::take(run, &measures, before.as_ref().filter(|_| is_matched))?;
        let case = Case::new(&after, before.as_ref(), limits, tau);
        let (result, rulings) = case.judge();
        let simulated = run.header.simulated || baseline.is_some_and(|run| run.header.simulated);
        let has_failed = |limit: &&Limit| {
            rulings.iter().any(|one| one.limit == limit.text && one.result == Finding::Fail)
        };
        let times = limits.iter().filter(has_failed).map(|limit| limit.measure.figure);
        let moved = times.filter(|figure| matches!(figure, Figure::Time(..)));
        let causes = before
            .as_ref()
            .filter(|_| is_matched)
            .and_then(|before| Causes::of(moved, before, &after));
        let next_run =
            before.as_ref().and_then(|before| NextRun::of(result, &rulings, [before, &after]));
        Ok(Self {
            sequential: Looks::at(baseline.into_iter().chain([run])) == Looks::Many,
            causes,
            next_run,
            format: record::FORMAT,
            result,
            verdict: sentence(&verdict(result, &rulings), simulated),
            simulated,
            run: run.folder.display().to_string(),
            baseline: baseline.map(|run| run.folder.display().to_string()),
            notes: case.notes(),
            limits: rulings,
        })
    }

    /// Says whether the latest pair counts as the worst that it can, under one of the `limits`.
    pub fn is_far_worse(&self, limits: &[Limit]) -> bool {
        let latest = |side: &Option<Side>| Some(side.as_ref()?.repeats.last()?.0);
        let is_beyond = |limit: &Limit| {
            let ruling = self.limits.iter().find(|ruling| ruling.limit == limit.text)?;
            Some(latest(&ruling.candidate)? > limit.most_counted(latest(&ruling.baseline)?)?)
        };
        limits.iter().any(|limit| is_beyond(limit) == Some(true))
    }

    /// Says in one line where each of the user's limits stands, and which others are not met yet.
    pub fn progress(&self) -> String {
        let stands = |ruling: &Ruling| {
            let interval = ruling.change.and_then(|change| change.interval_words());
            let is_answered =
                ruling.candidate.as_ref().is_some_and(|side| side.typical.0.is_finite());
            let change = ruling.change.filter(|_| is_answered).map(|change| {
                change.words() + &interval.map_or(String::new(), |words| format!(" ({words})"))
            });
            let value =
                change.or(ruling.candidate.as_ref().map(|side| ruling.unit.show(side.typical.0)));
            let result = match ruling.result {
                Finding::Pass => ", passes",
                Finding::Inconclusive => "",
                Finding::Fail => ", fails",
            };
            format!("`{}` is at {}{result}", ruling.limit, value.as_deref().unwrap_or("no figure"))
        };
        let are_own_met = self.limits.iter().all(|one| one.implied || one.result == Finding::Pass);
        let is_shown = |one: &&Ruling| {
            !one.implied
                || one.result == Finding::Fail
                || (are_own_met && one.result != Finding::Pass)
        };
        self.limits.iter().filter(is_shown).map(stands).collect::<Vec<_>>().join("; ")
    }
}

fn verdict(result: Finding, rulings: &[Ruling]) -> String {
    let deciding: Vec<_> = rulings.iter().filter(|ruling| ruling.result == result).collect();
    let names = deciding.iter().map(|ruling| ruling.limit.as_str()).collect::<Vec<_>>().join("; ");
    let all = counted(rulings.len() as u64, "limit");
    match result {
        Finding::Pass => format!("pass: {} of {all} met", deciding.len()),
        Finding::Fail => format!("fail: {} of {all} missed ({names})", deciding.len()),
        Finding::Inconclusive => {
            let more = ruling::more_repeats(&deciding);
            let cure = more.map(|more| {
                format!(", and deciding would take about {}", counted(more, "more repeat"))
            });
            let cure = cure.unwrap_or_default();
            format!("inconclusive: {} of {all} undecided ({names}){cure}", deciding.len())
        }
    }
}
