//! Searches for the longest outage that service recovers from, by lengthening the workload's fault.

use std::time::Duration;

use serde::Serialize;

use super::surges::{Edge, Surge, Surges, rounded};
use crate::config::{Fault, FaultKind, Length, Phase, Workload};
use crate::console;
use crate::error::{Error, Exit, Result};
use crate::find::search_context::Entry;
use crate::find::simulator::{Case, Simulator};
use crate::find::storm_outcomes::runs_recovered;
use crate::find::{Answer, Chance, Check, Found, SearchContext, Standing, StormOutcomes};
use crate::input::scale_time;
use crate::units::{counted, figure};

/// These multiples of the workload's own fault are tried, before each edge is narrowed.
const LENGTHS: [f64; 9] = [0.0625, 0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0];

/// The result of the search. The length of a restart includes the model's load.
#[derive(Serialize)]
pub struct Outages {
    pub capacity_per_s: f64,
    pub seeds: u64,
    /// The kind of the fault whose length was varied.
    pub kind: FaultKind,
    pub own_length_s: f64,
    pub length_s: Edge,
    /// These are all lengths that were tried, shortest first.
    pub tried: Vec<TriedOutage>,
    pub checks: Vec<CheckedOutage>,
}

#[derive(Serialize)]
pub struct TriedOutage {
    pub length_s: f64,
    pub repeats: u64,
    pub recovered: u64,
    pub collapsed: u64,
    pub recovery_chance: Option<Chance>,
}

#[derive(Serialize)]
pub struct CheckedOutage {
    pub length_s: f64,
    #[serde(flatten)]
    pub check: Check<StormOutcomes>,
}

struct Search<'a> {
    simulator: Simulator<'a>,
    /// The place of the varied fault among the workload's.
    varied: usize,
    /// No such fault can be shorter than this, which is the load time of a restart.
    shortest_s: f64,
    own_length_s: f64,
    /// An outage is searched as a surge whose height never changes.
    tried: Surges,
}

pub async fn find(mut context: SearchContext<'_>, simulator: Simulator<'_>) -> Result<Found> {
    let mut search = Search::new(simulator)?;
    let runs = counted(search.simulator.seeds, "simulated run");
    console::progress(format_args!("Searching, with {runs} of each length"));
    let mut lengths =
        LENGTHS.map(|times| (times * search.own_length_s).max(search.shortest_s)).to_vec();
    lengths.dedup();
    while let next @ [_, ..] = &search.tried.next_length(&lengths)[..] {
        search.play(&Vec::from_iter(next.iter().map(|one| one.length_s)), false)?;
    }
    let (name, mut checks) = (search.simulator.policy.name.clone(), Vec::new());
    if context.confirms {
        let words = search.result().words(&name);
        console::progress(format_args!("Predicted: {words}.\nTrying that on the real server"));
        checks = search.confirm(&mut context).await?;
    }
    let outages = Outages { checks, ..search.result() };
    let (words, standing) =
        (outages.words(&name), Standing::after(outages.checks.iter().map(|one| &one.check)));
    let (workload, policy) = (search.simulator.workload(), &search.simulator.policy);
    Ok(context.found(workload, policy, standing, Exit::Done, &words, Answer::Outage(outages)))
}

fn of_length(length_s: f64) -> Surge {
    Surge { height: 1.0, length_s }
}

impl<'a> Search<'a> {
    fn new(simulator: Simulator<'a>) -> Result<Self> {
        let workload = simulator.workload();
        let refuse =
            |words: &str, cure: &str| Error::input(words).at(workload.origin("fault")).help(cure);
        let varied = workload.faults.iter().rposition(|fault| fault.kind != FaultKind::CacheLoss);
        let varied = varied.ok_or_else(|| {
            refuse(
                "a cache loss has no length to raise",
                "add a fault of another kind, or remove the faults to search for a surge",
            )
        })?;
        let is_steady = |last: &&Phase| {
            last.load.has_rate()
                && last.trace.is_none()
                && matches!(last.length, Length::Duration(_))
        };
        workload.phases.last().filter(is_steady).ok_or_else(|| {
            refuse(
                "the last phase cannot be lengthened to make room for a longer fault",
                "give that phase a `duration` and a `load` or `rate`, and no trace",
            )
        })?;
        let fault = workload.faults[varied];
        let load_time = (fault.kind == FaultKind::Restart).then_some(simulator.profile.load_time);
        let shortest_s = load_time.unwrap_or_default().as_secs_f64().max(0.001);
        let own_length_s =
            (fault.duration + load_time.unwrap_or_default()).as_secs_f64().max(shortest_s);
        let tried = Surges::new(of_length(own_length_s), [1.0; 2]);
        Ok(Self { simulator, varied, shortest_s, own_length_s, tried })
    }

    /// Returns the faults and the last phase for an outage of this length. What follows the outage
    /// moves with its end, so that the time to recover is never shorter than the workload's.
    fn changed(&self, length_s: f64) -> (Vec<Fault>, Phase) {
        let Workload { faults, phases, .. } = self.simulator.workload();
        let (mut faults, mut last) = (faults.clone(), phases[phases.len() - 1].clone());
        let moved = |time: Duration| {
            let seconds = (time.as_secs_f64() + length_s - self.own_length_s).max(0.0);
            scale_time(Duration::from_secs(1), seconds)
        };
        faults[self.varied].duration = moved(faults[self.varied].duration);
        faults[self.varied + 1..].iter_mut().for_each(|later| later.at = moved(later.at));
        if let Length::Duration(length) = &mut last.length {
            *length = moved(*length).max(*length);
        }
        (faults, last)
    }

    /// Plays every seed on each of the lengths, and keeps the results.
    fn play(&mut self, lengths_s: &[f64], drains: bool) -> Result<Vec<StormOutcomes>> {
        let simulator = &self.simulator;
        let last = simulator.schedule.phases.len() - 1;
        let changes: Vec<_> = lengths_s.iter().map(|&length_s| self.changed(length_s)).collect();
        let mut groups = Vec::new();
        for (faults, phase) in &changes {
            let case = |seed| simulator.case(&simulator.policy, seed);
            let changed = |seed| Case {
                phase: Some((last, phase)),
                faults: Some(faults),
                drains,
                ..case(seed)
            };
            groups.push((1..=simulator.seeds).map(changed).collect());
        }
        let outcomes = simulator.outcomes(&groups)?;
        for (&length_s, outcomes) in lengths_s.iter().zip(&outcomes) {
            self.tried.add(of_length(length_s), outcomes);
        }
        Ok(outcomes)
    }

    fn result(&self) -> Outages {
        let tried = self.tried.tried.iter().map(|one| TriedOutage {
            length_s: one.surge.length_s,
            repeats: one.repeats,
            recovered: one.recovered,
            collapsed: one.collapsed,
            recovery_chance: one.recovery_chance,
        });
        Outages {
            capacity_per_s: self.simulator.capacity.calls_per_s,
            seeds: self.simulator.seeds,
            kind: self.simulator.workload().faults[self.varied].kind,
            own_length_s: self.own_length_s,
            length_s: self.tried.length_edge(),
            tried: tried.collect(),
            checks: Vec::new(),
        }
    }

    async fn confirm(&mut self, context: &mut SearchContext<'_>) -> Result<Vec<CheckedOutage>> {
        let Outages { length_s: Edge { half_recover, .. }, tried, .. } = self.result();
        let [shortest, longest] =
            [tried.first(), tried.last()].map(|one| one.map_or(0.0, |one| one.length_s));
        let margins = super::margins_around(half_recover, longest);
        let length = |&(_, margin): &(&str, f64)| {
            rounded(margin * half_recover.unwrap_or(shortest)).max(self.shortest_s)
        };
        let lengths: Vec<_> = margins.iter().map(length).collect();
        let predictions = self.play(&lengths, true)?;
        let entry = |(&(name, _), &length_s): (&(&str, f64), &f64)| {
            let job = context.job(|workload| {
                let last = workload.phases.len() - 1;
                (workload.faults, workload.phases[last]) = self.changed(length_s);
            })?;
            Ok(Entry { name: name.to_owned(), job, policy: self.simulator.policy.clone() })
        };
        let entries = margins.iter().zip(&lengths).map(entry).collect::<Result<_>>()?;
        let runs = context.run(entries, None).await?;
        let check = |((length_s, predicted), (run, _)): ((f64, StormOutcomes), _)| {
            Ok(CheckedOutage { length_s, check: predicted.check(&run, self.simulator.triggers)? })
        };
        lengths.into_iter().zip(predictions).zip(runs).map(check).collect()
    }
}

impl Outages {
    fn words(&self, policy: &str) -> String {
        let (noun, seconds) = (self.kind.noun(), |length_s| format!("{} s", figure(length_s)));
        let own = self.tried.iter().find(|one| one.length_s == self.own_length_s);
        let own = own.map(|own| runs_recovered(own.recovered, own.repeats)).unwrap_or_default();
        let [shortest, longest] =
            [self.tried.first(), self.tried.last()].map(|one| one.map_or(0.0, |one| one.length_s));
        let safe = match self.length_s.all_recover {
            Some(length) => format!(
                "every run recovered from each tried {noun} of up to {}{}",
                seconds(length),
                if length == longest { ", and no longer one was tried" } else { "" }
            ),
            None => format!(
                "no {noun} was found safe: even after {}, some runs did not recover",
                seconds(shortest)
            ),
        };
        let hopeless = self
            .length_s
            .none_recover
            .map(|length| format!("No run recovered from any of {} or more", seconds(length)));
        let sentences = [
            Some(format!("under the policy \"{policy}\", {safe}")),
            hopeless,
            Some(format!(
                "The server recovered from the workload's own {noun} of {} in {own}",
                seconds(self.own_length_s)
            )),
        ];
        sentences.into_iter().flatten().collect::<Vec<_>>().join(". ")
    }
}
