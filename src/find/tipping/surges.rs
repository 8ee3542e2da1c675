//! Chooses the surges to try, and derives the bounds that all tried surges agree with.
//!
//! Where few calls fit in a timeout, a high surge can be recovered from and a lower one not. So no
//! result is inferred from another, and every seed is played on every surge that is tried.

use serde::Serialize;

use crate::find::{Chance, StormOutcomes};
use crate::units::significant;

/// The map covers these multiples of the length of the workload's surge.
const MAP_LENGTHS: [f64; 5] = [0.25, 0.5, 1.0, 2.0, 4.0];
/// These multiples are tried at the height of the workload's surge.
const LENGTHS: [f64; 8] = [0.0625, 0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0];
/// The heights rise from the lowest to the highest in this many steps of one ratio.
const HEIGHT_STEPS: i32 = 10;
/// An edge is narrowed until the values on its two sides are within these ratios.
const NEAR_IN_HEIGHT: f64 = 1.03;
const NEAR_IN_LENGTH: f64 = 1.05;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Surge {
    pub height: f64,
    pub length_s: f64,
}

#[derive(Clone, Copy, Serialize)]
pub struct TriedSurge {
    #[serde(flatten)]
    pub surge: Surge,
    pub repeats: u64,
    pub recovered: u64,
    pub collapsed: u64,
    pub recovery_chance: Option<Chance>,
}

/// Each bound is a value that was tried. It is `None` if the tried surges support none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Edge {
    /// Every seed recovered from this surge, and from each tried one that is no higher or longer.
    pub all_recover: Option<f64>,
    /// The same holds for over half of the seeds.
    pub half_recover: Option<f64>,
    /// No seed recovered from this surge, or from any tried one that is no lower or shorter.
    pub none_recover: Option<f64>,
}

/// A series holds the surges that differ in one measure only.
#[derive(Clone, Copy)]
pub enum Series {
    Heights { length_s: f64 },
    Lengths { height: f64 },
}

pub struct Surges {
    own: Surge,
    heights: Vec<f64>,
    /// Only surges of the workload's own length are tried.
    pub keeps_length: bool,
    /// These are sorted by length, and then by height.
    pub tried: Vec<TriedSurge>,
}

impl Surge {
    fn is_within(self, other: Self) -> bool {
        self.height <= other.height && self.length_s <= other.length_s
    }
}

impl TriedSurge {
    pub fn all_recover(&self) -> bool {
        self.recovered == self.repeats
    }

    pub fn most_recover(&self) -> bool {
        self.recovered * 2 > self.repeats
    }
}

impl Series {
    fn surge(self, value: f64) -> Surge {
        match self {
            Self::Heights { length_s } => Surge { height: value, length_s },
            Self::Lengths { height } => Surge { height, length_s: value },
        }
    }

    pub fn value(self, surge: Surge) -> f64 {
        match self {
            Self::Heights { .. } => surge.height,
            Self::Lengths { .. } => surge.length_s,
        }
    }

    /// Selects this series from surges that are sorted as `Surges::tried` is.
    pub fn among(self, tried: &[TriedSurge]) -> Vec<&TriedSurge> {
        tried.iter().filter(|one| self.surge(self.value(one.surge)) == one.surge).collect()
    }
}

impl Surges {
    pub fn new(own: Surge, [lowest, highest]: [f64; 2]) -> Self {
        let share = |step| f64::from(step) / f64::from(HEIGHT_STEPS);
        let height = |step| rounded(lowest * (highest / lowest).powf(share(step)));
        let mut heights: Vec<_> = (0..=HEIGHT_STEPS).map(height).collect();
        heights.retain(|&height| height != rounded(own.height));
        heights.push(own.height);
        heights.sort_by(f64::total_cmp);
        Self { own, heights, keeps_length: false, tried: Vec::new() }
    }

    pub fn add(&mut self, surge: Surge, outcomes: &StormOutcomes) {
        let StormOutcomes { repeats, recovered, collapsed, .. } = *outcomes;
        let recovery_chance = outcomes.chance();
        self.tried.retain(|one| one.surge != surge);
        self.tried.push(TriedSurge { surge, repeats, recovered, collapsed, recovery_chance });
        self.tried.sort_by(|a, b| order(&a.surge, &b.surge));
    }

    /// Returns the surges to try next, or none once the search is over.
    pub fn next(&self) -> Vec<Surge> {
        let lengths = LENGTHS.map(|times| times * self.own.length_s);
        let mut next = self.next_length(if self.keeps_length { &[] } else { &lengths });
        for times in self.map_lengths() {
            let series = Series::Heights { length_s: times * self.own.length_s };
            next.extend(self.next_in(series, &self.heights, NEAR_IN_HEIGHT));
        }
        next.sort_by(order);
        next.dedup();
        next
    }

    /// Returns the multiples of the workload's length at which heights are tried.
    pub fn map_lengths(&self) -> &'static [f64] {
        if self.keeps_length { &[1.0] } else { &MAP_LENGTHS }
    }

    /// Returns the surges to try next, if only their length varies, over the given `lengths`.
    pub fn next_length(&self, lengths: &[f64]) -> Vec<Surge> {
        let mut next =
            self.next_in(Series::Lengths { height: self.own.height }, lengths, NEAR_IN_LENGTH);
        next.extend(self.find(self.own).is_none().then_some(self.own));
        next.sort_by(order);
        next.dedup();
        next
    }

    /// Goes up `values` until no seed recovers from two in a row, and then narrows each edge.
    fn next_in(&self, series: Series, values: &[f64], near: f64) -> Vec<Surge> {
        let mut hopeless = 0;
        for &value in values {
            match self.find(series.surge(value)) {
                _ if hopeless == 2 => break,
                Some(tried) => hopeless = if tried.recovered == 0 { hopeless + 1 } else { 0 },
                None => return vec![series.surge(value)],
            }
        }
        let tried = series.among(&self.tried);
        let firsts_beyond = [
            tried.iter().position(|one| !one.all_recover()),
            tried.iter().position(|one| !one.most_recover()),
            tried.iter().rposition(|one| one.recovered > 0).map(|last| last + 1),
        ];
        let between = |beyond: usize| {
            let sides = [tried.get(beyond.checked_sub(1)?)?, tried.get(beyond)?];
            let [low, high] = sides.map(|one| series.value(one.surge));
            (high > low * near).then(|| series.surge(rounded((low * high).sqrt())))
        };
        firsts_beyond.into_iter().flatten().filter_map(between).collect()
    }

    fn find(&self, surge: Surge) -> Option<&TriedSurge> {
        self.tried.iter().find(|one| one.surge == surge)
    }

    /// Returns the edge in height for each of `map_lengths`. Each length has heights of its own, so
    /// a bound is also held to its neighbour's, or a longer surge could look safer by a rounding.
    pub fn map(&self) -> Vec<Edge> {
        let series = self
            .map_lengths()
            .iter()
            .map(|times| Series::Heights { length_s: times * self.own.length_s });
        let mut edges = vec![Edge::default(); series.len()];
        let (mut all, mut half, mut none) = (Some(f64::INFINITY), Some(f64::INFINITY), Some(0.0));
        for (edge, series) in edges.iter_mut().zip(series.clone()) {
            all = all.and_then(|most| self.holds_up_to(series, most, TriedSurge::all_recover));
            half = half.and_then(|most| self.holds_up_to(series, most, TriedSurge::most_recover));
            (edge.all_recover, edge.half_recover) = (all, half);
        }
        for (edge, series) in edges.iter_mut().zip(series).rev() {
            none = none.and_then(|least| self.fails_from(series, least));
            edge.none_recover = none;
        }
        edges
    }

    /// Returns the edge in length, at the height of the workload's surge.
    pub fn length_edge(&self) -> Edge {
        let series = Series::Lengths { height: self.own.height };
        Edge {
            all_recover: self.holds_up_to(series, f64::INFINITY, TriedSurge::all_recover),
            half_recover: self.holds_up_to(series, f64::INFINITY, TriedSurge::most_recover),
            none_recover: self.fails_from(series, 0.0),
        }
    }

    fn holds_up_to(
        &self,
        series: Series,
        most: f64,
        holds: fn(&TriedSurge) -> bool,
    ) -> Option<f64> {
        let is_bound = |&value: &f64| {
            let mut milder =
                self.tried.iter().filter(|one| one.surge.is_within(series.surge(value)));
            value <= most && milder.all(holds)
        };
        self.values(series).into_iter().rfind(is_bound)
    }

    fn fails_from(&self, series: Series, least: f64) -> Option<f64> {
        let is_bound = |&value: &f64| {
            let mut harsher =
                self.tried.iter().filter(|one| series.surge(value).is_within(one.surge));
            value >= least && harsher.all(|one| one.recovered == 0)
        };
        self.values(series).into_iter().find(is_bound)
    }

    fn values(&self, series: Series) -> Vec<f64> {
        series.among(&self.tried).iter().map(|one| series.value(one.surge)).collect()
    }
}

fn order(a: &Surge, b: &Surge) -> std::cmp::Ordering {
    a.length_s.total_cmp(&b.length_s).then(a.height.total_cmp(&b.height))
}

/// Rounds to three digits, so that the value that is tried is the one that is printed.
pub fn rounded(value: f64) -> f64 {
    significant(value, 3)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::terms::{Purpose, Random};

    const OWN: Surge = Surge { height: 2.7, length_s: 120.0 };
    const SEEDS: u64 = 7;

    fn search(mut recovered: impl FnMut(Surge) -> u64) -> Surges {
        let mut surges = Surges::new(OWN, [1.0, 10.0]);
        while let next @ [_, ..] = &surges.next()[..] {
            for &surge in next {
                assert!(surges.find(surge).is_none() && surges.tried.len() < 200);
                let recovered = recovered(surge);
                surges
                    .add(surge, &StormOutcomes { repeats: SEEDS, recovered, ..Default::default() });
            }
        }
        surges
    }

    #[test]
    fn a_sharp_edge_is_bracketed_closely_in_height_and_in_length() {
        let backlog_s = 130.0;
        let surges =
            search(|one| SEEDS * u64::from((one.height - 1.0) * one.length_s <= backlog_s));
        let heights = MAP_LENGTHS.map(|times| 1.0 + backlog_s / (times * OWN.length_s));
        let of_heights = surges.map().into_iter().zip(heights).map(|(edge, at)| (edge, at, 1.03));
        for (edge, at, near) in of_heights.chain([(surges.length_edge(), backlog_s / 1.7, 1.05)]) {
            let [all, none] = [edge.all_recover, edge.none_recover].map(Option::unwrap);
            assert!(all <= at && at < none && none <= all * near, "{edge:?} for {at}");
            assert_eq!(edge.half_recover, Some(all));
        }
    }

    #[test]
    fn recovery_from_a_high_surge_does_not_hide_a_failure_at_a_low_one() {
        let surges = search(|one| SEEDS - u64::from(one == OWN));
        let bounds: Vec<_> = surges.map().iter().map(|edge| edge.all_recover.unwrap()).collect();
        assert!(bounds[..2] == [10.0; 2] && bounds[2..].iter().all(|&bound| bound < OWN.height));
        assert!(surges.map().iter().all(|edge| edge.none_recover.is_none()));
    }

    #[test]
    fn no_bound_is_contradicted_by_a_tried_surge_however_noisy_the_results() {
        for seed in 0..200 {
            let mut random = Random::new(seed, Purpose::Tasks, [0, 0]);
            let (edge_s, noise) = (20.0 + 900.0 * random.unit(), random.unit());
            let surges = search(|one| {
                let chance = 1.5 - (one.height - 1.0) * one.length_s / edge_s;
                let chance = chance + noise * (random.unit() * 2.0 - 1.0);
                (chance.clamp(0.0, 1.0) * SEEDS as f64) as u64
            });
            let map = surges.map();
            let series = MAP_LENGTHS.map(|times| Series::Heights { length_s: times * 120.0 });
            let lengths = (Series::Lengths { height: OWN.height }, surges.length_edge());
            for (series, edge) in series.into_iter().zip(map.clone()).chain([lengths]) {
                let [all, half, none] = [edge.all_recover, edge.half_recover, edge.none_recover]
                    .map(|bound| {
                        bound.map(|value| surges.find(series.surge(value)).unwrap().surge)
                    });
                for TriedSurge { surge, recovered, .. } in &surges.tried {
                    assert!(*recovered == 7 || !all.is_some_and(|all| surge.is_within(all)));
                    assert!(*recovered >= 4 || !half.is_some_and(|half| surge.is_within(half)));
                    assert!(*recovered == 0 || !none.is_some_and(|none| none.is_within(*surge)));
                }
            }
            for pair in map.windows(2) {
                let [short, long] = [pair[0], pair[1]];
                assert!(long.all_recover <= short.all_recover);
                assert!(long.half_recover <= short.half_recover);
                assert!(long.none_recover.unwrap_or(99.0) <= short.none_recover.unwrap_or(99.0));
            }
        }
    }
}
