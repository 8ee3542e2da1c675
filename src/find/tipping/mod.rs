//! Searches for the height and length of surge beyond which service no longer recovers.

mod outages;
mod surges;

use std::time::Duration;

use serde::Serialize;

pub use outages::{Outages, TriedOutage};
pub use surges::{Edge, Series, Surge, TriedSurge};

use super::search_context::Entry;
use super::simulator::{Case, Simulator};
use super::storm_outcomes::runs_recovered;
use super::{Answer, Check, Found, SearchContext, Standing, StormOutcomes};
use crate::config::{Length, Load, Phase};
use crate::console;
use crate::error::{Error, Exit, Result};
use crate::input::scale_time;
use crate::units::{counted, figure};
use surges::{Surges, rounded};

/// The lowest surge is at least this many times the load that follows it.
const ABOVE_CALM: f64 = 1.03;
const HIGHEST: f64 = 10.0;
/// The ends of a fit's range are narrowed to this ratio.
const NEAR_IN_RANGE: f64 = 1.05;
/// `--confirm` tries these multiples of the predicted tipping point.
const MARGINS: [(&str, f64); 2] = [("below", 0.8), ("above", 1.25)];

/// This is the result of the search. Its heights are multiples of the simulated capacity.
#[derive(Serialize)]
pub struct Map {
    pub capacity_per_s: f64,
    pub seeds: u64,
    /// This is the surge that the workload defines.
    pub surge: Surge,
    /// This is the edge in height, at the length of the workload's surge.
    pub height: Edge,
    /// This is the edge in length, at the height of the workload's surge.
    pub length_s: Edge,
    /// Most runs recover up to about these heights on the slowest and on the fastest server that the
    /// fit allows. A height is `None` if not even the lowest was recovered from.
    pub height_range: Option<[Option<f64>; 2]>,
    pub map: Vec<Column>,
    /// These are the lowest and the highest height that were tried.
    pub heights: [f64; 2],
    /// These are all surges that were tried, by length and then by height.
    pub tried: Vec<TriedSurge>,
    pub checks: Vec<CheckedHeight>,
}

#[derive(Serialize)]
pub struct Column {
    pub length_s: f64,
    pub height: Edge,
}

#[derive(Serialize)]
pub struct CheckedHeight {
    pub height: f64,
    #[serde(flatten)]
    pub check: Check<StormOutcomes>,
}

struct Search<'a> {
    simulator: Simulator<'a>,
    /// The index of the heaviest phase.
    surge: usize,
    own: Surge,
    heights: [f64; 2],
    surges: Surges,
    height_range: Option<[Option<f64>; 2]>,
}

/// With `keeps_length`, only the height of the workload's surge is varied, which is five times as quick.
pub async fn find(
    mut context: SearchContext<'_>,
    seeds: Option<u64>,
    keeps_length: bool,
) -> Result<Found> {
    let simulator = Simulator::new(&mut context, seeds).await?;
    let Some(surge) = simulator.triggers.surge.filter(|_| simulator.triggers.last_fault.is_none())
    else {
        return outages::find(context, simulator).await;
    };
    let mut search = Search::new(simulator, surge)?;
    search.surges.keeps_length = keeps_length;
    let runs = counted(search.simulator.seeds, "simulated run");
    console::progress(format_args!("Searching, with {runs} of each surge"));
    while let next @ [_, ..] = &search.surges.next()[..] {
        search.play(next, false)?;
    }
    if let Some([fastest, slowest]) = search.simulator.profile.slowness_range() {
        search.height_range = Some([search.edge_at(slowest)?, search.edge_at(fastest)?]);
    }
    let name = search.simulator.policy.name.clone();
    let mut checks = Vec::new();
    if context.confirms {
        let words = search.map().words(&name);
        console::progress(format_args!("Predicted: {words}.\nTrying that on the real server"));
        checks = search.confirm(&mut context).await?;
    }
    // The map is made last, because confirming plays further surges.
    let map = Map { checks, ..search.map() };
    let words = map.words(&name);
    let standing = Standing::after(map.checks.iter().map(|tried| &tried.check));
    let (workload, policy) = (search.simulator.workload(), &search.simulator.policy);
    Ok(context.found(workload, policy, standing, Exit::Done, &words, Answer::TippingPoint(map)))
}

/// Leaves out the side of the tipping point on which nothing was found. `most` is the largest value
/// that was tried.
fn margins_around(tipping_point: Option<f64>, most: f64) -> &'static [(&'static str, f64)] {
    match tipping_point {
        None => &MARGINS[1..],
        Some(value) if value == most => &MARGINS[..1],
        Some(_) => &MARGINS,
    }
}

impl<'a> Search<'a> {
    fn new(simulator: Simulator<'a>, surge: usize) -> Result<Self> {
        let (workload, plans) = (simulator.workload(), &simulator.schedule.phases);
        let (phase, plan) = (&workload.phases[surge], &plans[surge]);
        let is_plain = phase.load.has_rate() && phase.trace.is_none();
        let Some((peak, length)) = plan.peak_rate().zip(plan.length()).filter(|_| is_plain) else {
            let words = format!("the surge, phase {}, has no height to raise", phase.name);
            return Err(Error::input(words)
                .at(workload.origin("phase"))
                .help("give it a `load` or a `rate`, and no burst or trace"));
        };
        let capacity = simulator.capacity.calls_per_s;
        let own = Surge { height: peak / capacity, length_s: length.as_secs_f64() };
        let calm = plans.last().and_then(|last| last.peak_rate()).unwrap_or(0.0) / capacity;
        let lowest = (calm * ABOVE_CALM).max(1.0);
        let heights = [lowest, HIGHEST.max(own.height.max(lowest) * 2.0)];
        Ok(Self {
            simulator,
            surge,
            own,
            heights,
            surges: Surges::new(own, heights),
            height_range: None,
        })
    }

    /// Bisects for the height that most runs recover from, if the server takes `slowness` times as long.
    fn edge_at(&self, slowness: f64) -> Result<Option<f64>> {
        let (simulator, [mut low, mut high], mut recovered) = (&self.simulator, self.heights, None);
        while high > low * NEAR_IN_RANGE {
            let height = rounded((low * high).sqrt());
            let phase = self.phase(Surge { height, ..self.own });
            let case = |seed| simulator.case(&simulator.policy, seed);
            let changed = |seed| Case {
                phase: Some((self.surge, &phase)),
                slowness,
                drains: false,
                ..case(seed)
            };
            let cases = (1..=simulator.seeds).map(changed).collect();
            match simulator.outcomes(&[cases])?[0].recovers() {
                Some(true) => (low, recovered) = (height, Some(height)),
                _ => high = height,
            }
        }
        Ok(recovered)
    }

    /// Plays every seed on each of the surges, and keeps the results.
    fn play(&mut self, surges: &[Surge], drains: bool) -> Result<Vec<StormOutcomes>> {
        let simulator = &self.simulator;
        let phases: Vec<_> = surges.iter().map(|&surge| self.phase(surge)).collect();
        let cases = |phase| {
            let case = |seed| simulator.case(&simulator.policy, seed);
            let with_surge = |seed| Case { phase: Some((self.surge, phase)), drains, ..case(seed) };
            (1..=simulator.seeds).map(with_surge).collect()
        };
        let outcomes = simulator.outcomes(&phases.iter().map(cases).collect::<Vec<_>>())?;
        surges
            .iter()
            .zip(&outcomes)
            .for_each(|(&surge, outcomes)| self.surges.add(surge, outcomes));
        Ok(outcomes)
    }

    fn map(&self) -> Map {
        let column = |(times, height)| Column { length_s: times * self.own.length_s, height };
        let map: Vec<_> =
            self.surges.map_lengths().iter().copied().zip(self.surges.map()).map(column).collect();
        let heights = || self.surges.tried.iter().map(|one| one.surge.height);
        Map {
            capacity_per_s: self.simulator.capacity.calls_per_s,
            seeds: self.simulator.seeds,
            surge: self.own,
            height: map[map.len() / 2].height,
            length_s: self.surges.length_edge(),
            height_range: self.height_range,
            map,
            heights: [heights().fold(f64::INFINITY, f64::min), heights().fold(0.0, f64::max)],
            tried: self.surges.tried.clone(),
            checks: Vec::new(),
        }
    }

    /// Builds the phase for `surge`. Its load keeps the workload's unit, so that a share still
    /// refers to whatever capacity is measured.
    fn phase(&self, surge: Surge) -> Phase {
        let mut phase = self.simulator.workload().phases[self.surge].clone();
        let raised = |load: f64| (load * surge.height / self.own.height * 1e4).round() / 1e4;
        if let Load::Rate(load) | Load::Share(load) = &mut phase.load {
            *load = raised(*load);
        }
        phase.ramp_to = phase.ramp_to.map(raised);
        phase.length = Length::Duration(scale_time(Duration::from_secs(1), surge.length_s));
        phase
    }

    async fn confirm(&mut self, context: &mut SearchContext<'_>) -> Result<Vec<CheckedHeight>> {
        let Map { height: Edge { half_recover, .. }, heights: [lowest, highest], .. } = self.map();
        let margins = margins_around(half_recover, highest);
        let surge = |&(_, margin): &(&str, f64)| Surge {
            height: rounded(margin * half_recover.unwrap_or(lowest)),
            ..self.own
        };
        let surges: Vec<_> = margins.iter().map(surge).collect();
        let predictions = self.play(&surges, true)?;
        let simulator = &self.simulator;
        let entry = |(&(name, _), &surge): (&(&str, f64), &Surge)| {
            let job = context.job(|workload| workload.phases[self.surge] = self.phase(surge))?;
            Ok(Entry { name: name.to_owned(), job, policy: simulator.policy.clone() })
        };
        let entries = margins.iter().zip(&surges).map(entry).collect::<Result<_>>()?;
        let runs = context.run(entries, None).await?;
        let mut checks = Vec::new();
        for ((surge, predicted), (run, _)) in surges.into_iter().zip(predictions).zip(runs) {
            let check = predicted.check(&run, simulator.triggers)?;
            checks.push(CheckedHeight { height: surge.height, check });
        }
        Ok(checks)
    }
}

impl Map {
    /// Returns the surges that last as long as the workload's.
    pub fn by_height(&self) -> Vec<&TriedSurge> {
        Series::Heights { length_s: self.surge.length_s }.among(&self.tried)
    }

    /// Returns the surges that are as high as the workload's.
    pub fn by_length(&self) -> Vec<&TriedSurge> {
        Series::Lengths { height: self.surge.height }.among(&self.tried)
    }

    fn words(&self, policy: &str) -> String {
        let named = |Surge { height, length_s }: Surge| {
            format!("{} times capacity for {} s", figure(height), figure(length_s))
        };
        let own = self.tried.iter().find(|one| one.surge == self.surge);
        let own = own.map(|own| runs_recovered(own.recovered, own.repeats)).unwrap_or_default();
        let opening = format!(
            "under the policy \"{policy}\", the server recovered from the workload's surge of {} in \
             {own}",
            named(self.surge)
        );
        let by_height = self.by_height();
        let highest = by_height.last().map_or(0.0, |one| one.surge.height);
        let safe = match self.height.all_recover {
            Some(height) => format!(
                "Every run recovered at each tried height up to {} times capacity{}",
                figure(height),
                if height == highest { ", and no higher surge was tried" } else { "" }
            ),
            None => {
                let no_longer =
                    self.tried.iter().filter(|one| one.surge.length_s <= self.surge.length_s);
                let missed = no_longer.filter(|one| !one.all_recover());
                let lowest = missed.min_by(|a, b| a.surge.height.total_cmp(&b.surge.height));
                let example = lowest.map(|one| {
                    let (surge, missed) = (named(one.surge), one.repeats - one.recovered);
                    format!(
                        ": even after {surge}, {missed} of {} did not recover",
                        counted(one.repeats, "run")
                    )
                });
                format!("No height of surge was found safe{}", example.unwrap_or_default())
            }
        };
        let hopeless = self.height.none_recover.map(|height| {
            format!(
                "No run recovered at any tried height from {} times capacity up",
                figure(height)
            )
        });
        let is_uneven = by_height.windows(2).any(|pair| pair[1].recovered > pair[0].recovered);
        let chance = is_uneven.then(|| {
            "More runs recovered from some higher surges than from lower ones, so chance plays a part"
                .to_owned()
        });
        let range = self.height_range.map(|heights| {
            let [slowest, fastest] = heights.map(|height| match height {
                Some(height) => format!("up to about {} times capacity", figure(height)),
                None => "from no surge".to_owned(),
            });
            format!(
                "Within the fit's range, most runs recover {slowest} on the slowest server, and \
                 {fastest} on the fastest"
            )
        });
        let sentences = [opening, safe].into_iter().chain(hopeless).chain(chance).chain(range);
        sentences.collect::<Vec<_>>().join(". ")
    }
}
