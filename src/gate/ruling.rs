//! Judges one limit by its measured values.

use serde::Serialize;

use super::limit::{Bound, Limit};
use crate::analysis::{
    Change, FEWEST_PAIRS, Figure, Finding, Looks, Paired, Point, Unit, Value, Way,
};
use crate::config::MOST_REPEATS;
use crate::units::{count, counted};

#[derive(Serialize)]
pub struct Ruling {
    pub limit: String,
    /// The gate added this limit itself, beside the user's limits.
    pub implied: bool,
    pub result: Finding,
    pub unit: Unit,
    pub baseline: Option<Side>,
    pub candidate: Option<Side>,
    pub change: Option<Change>,
    /// The reasons say why the limit did not pass and what to do, or explain a surprising result.
    pub reasons: Vec<String>,
    /// Estimates how many more repeats would decide the limit, if nothing else prevents a result.
    pub more_repeats: Option<u64>,
    /// The repeats have too few calls for the limit's percentile.
    #[serde(skip)]
    pub has_short_repeats: bool,
}

#[derive(Serialize)]
pub struct Side {
    pub typical: Value,
    pub repeats: Vec<Value>,
}

impl Ruling {
    /// Says why the limit did not pass, with the values that missed it.
    pub fn why_unmet(&self) -> String {
        let is_missed = self.result == Finding::Fail;
        let has = |name, side: &Option<Side>| {
            let side = side.as_ref().filter(|_| is_missed && self.unit != Unit::Boolean)?;
            Some(format!("the {name} has {}", self.unit.show(side.typical.0)))
        };
        let measured = [has("run", &self.candidate), has("baseline", &self.baseline)];
        let reasons: Vec<_> = measured.into_iter().flatten().chain(self.reasons.clone()).collect();
        let result = if is_missed { "is missed" } else { "is undecided" };
        format!("the limit `{}` {result}: {}", self.limit, reasons.join("; "))
    }

    pub fn undecided(
        limit: &Limit,
        baseline: Option<&[Point]>,
        candidate: Option<&[Point]>,
    ) -> Self {
        let side = |points: &[Point]| Side {
            typical: Value(limit.measure.typical(points)),
            repeats: points.iter().map(|point| Value(point.value)).collect(),
        };
        Self {
            limit: limit.text.clone(),
            implied: limit.is_implied,
            result: Finding::Inconclusive,
            unit: limit.measure.figure.unit(),
            baseline: baseline.map(side),
            candidate: candidate.map(side),
            change: None,
            reasons: Vec::new(),
            more_repeats: None,
            has_short_repeats: false,
        }
    }

    pub fn of_death(words: &str) -> Self {
        Self {
            limit: "the server stays up".to_owned(),
            implied: true,
            result: Finding::Fail,
            unit: Unit::Boolean,
            baseline: None,
            candidate: Some(Side { typical: Value(0.0), repeats: Vec::new() }),
            change: None,
            reasons: vec![words.to_owned()],
            more_repeats: None,
            has_short_repeats: false,
        }
    }

    /// Judges a limit. If it is relative, `baseline` must have a point for each of `candidate`'s.
    pub fn of(
        limit: &Limit,
        baseline: Option<&[Point]>,
        candidate: &[Point],
        tau: f64,
        looks: Looks,
    ) -> Self {
        let mut ruling = Self::undecided(limit, baseline, Some(candidate));
        let paired = baseline.unwrap_or_default();
        match limit.bound {
            Bound::Absolute { value, inclusive } => {
                ruling.judge_each(limit, candidate, value, inclusive);
                if looks == Looks::Many && limit.measure.figure.is_per_repeat() {
                    ruling.allow_for_looks(limit, candidate, value);
                }
            }
            Bound::Ratio(tolerance) => {
                let ratios = Paired::ratios(paired, candidate, limit.way, tolerance);
                let ratios = ratios.with_tau(tau).with_looks(looks);
                ruling.judge_pairs(&ratios, paired.len());
                // The clamp serves the test alone. The size shown is the one that `compare` shows.
                let size = Paired::sizes(paired, candidate, limit.way);
                ruling.change =
                    size.map(|size| size.with_tau(tau).like(&ratios).change()).or(ruling.change);
                ruling.explain_interval(1.0 + tolerance);
            }
            Bound::Points(points) => {
                let differences = Paired::points(paired, candidate, limit.way, points);
                ruling.judge_pairs(&differences.with_looks(looks), paired.len());
                ruling.explain_interval(points);
            }
        }
        // A run that goes on until it is decided cuts a slice short once it counts as the worst that it can.
        let was_cut = |pair: usize, point: &Point| {
            let most = paired.get(pair).and_then(|before| limit.most_counted(before.value));
            looks == Looks::Many && most.is_some_and(|most| point.value > most)
        };
        let whole = candidate.iter().enumerate().filter(|&(pair, point)| !was_cut(pair, point));
        let sides =
            whole.map(|(_, point)| point).chain(paired.iter().filter(|_| limit.is_relative()));
        let (least, needed) =
            (sides.map(|point| point.base).min().unwrap_or(0), limit.measure.figure.fewest_calls());
        if least < needed {
            ruling.void(format!(
                "this percentile needs {} calls in each repeat, and one has only {}; send {} in each",
                count(needed),
                count(least),
                counted(needed - least, "more call")
            ));
            ruling.has_short_repeats = true;
        }
        ruling
    }

    pub fn pass(&mut self) {
        if self.result != Finding::Pass {
            (self.result, self.more_repeats) = (Finding::Pass, None);
            self.reasons.clear();
        }
    }

    fn explain_interval(&mut self, limit: f64) {
        let interval = self.change.and_then(|change| change.interval);
        if self.result != Finding::Inconclusive
            && interval.is_some_and(|[low, high]| low < limit && limit < high)
        {
            let words = "the interval includes the limit only because one repeat lies far from the \
                         limit and widens it, which does not change the result";
            self.reasons.push(words.to_owned());
        }
    }

    /// Makes the result inconclusive, for a reason that discredits a pass and a failure alike.
    pub fn void(&mut self, why: String) {
        if self.result != Finding::Inconclusive || self.more_repeats.is_some() {
            self.reasons.clear();
        }
        self.result = Finding::Inconclusive;
        self.doubt(why);
    }

    /// Turns a pass into inconclusive, because the figure may look too good. A failure stands.
    pub fn doubt(&mut self, why: String) {
        self.result = self.result.max(Finding::Inconclusive);
        self.more_repeats = None;
        self.reasons.push(why);
    }

    fn judge_each(&mut self, limit: &Limit, points: &[Point], bound: f64, inclusive: bool) {
        let meets = |point: &&Point| match limit.way {
            _ if point.value.is_infinite() => false,
            _ if point.value == bound => inclusive,
            Way::Down => point.value < bound,
            Way::Up => point.value > bound,
        };
        let (all, missed) = (points.len(), points.len() - points.iter().filter(meets).count());
        self.result = match missed {
            0 => Finding::Pass,
            _ if missed * 2 > all => Finding::Fail,
            _ => Finding::Inconclusive,
        };
        let words = format!("{missed} of {} missed it", counted(all as u64, "repeat"));
        match (self.result, limit.measure.figure) {
            (Finding::Fail, Figure::Recovered | Figure::RecoveryTime)
                if points[0].value == 0.0 || points[0].value.is_infinite() =>
            {
                self.reasons.push("the server did not recover".to_owned());
            }
            (Finding::Fail, figure) if figure.is_per_repeat() => self.reasons.push(words),
            (Finding::Inconclusive, _) => {
                self.reasons
                    .push(format!("{words}, which is too many to pass and too few to fail"));
            }
            _ => {}
        }
    }

    /// Sooner or later most repeats miss a limit that the figure lies on, so a run that is looked at
    /// again and again fails only if its interval lies beyond the limit too.
    fn allow_for_looks(&mut self, limit: &Limit, points: &[Point], bound: f64) {
        let bounds = vec![Point::exact(bound, u32::MAX.into()); points.len()];
        let paired = match limit.measure.figure {
            Figure::Share(_) => Paired::points(&bounds, points, limit.way, 0.0),
            _ => Paired::ratios(&bounds, points, limit.way, 0.0),
        };
        let (paired, fewest) = (paired.with_looks(Looks::Many), Looks::Many.fewest_pairs_to_pass());
        let (needed, why) = match self.result {
            Finding::Pass if points.len() < fewest => {
                (Some(fewest), format!("a pass needs {fewest} repeats"))
            }
            Finding::Fail if paired.finding() != Finding::Fail => (
                paired.pairs_needed(MOST_REPEATS as usize),
                "the repeats vary too much to fail it yet".to_owned(),
            ),
            _ => return,
        };
        (self.result, self.more_repeats) =
            (Finding::Inconclusive, needed.map(|needed| (needed - points.len()) as u64));
        self.reasons.push(why);
    }

    fn judge_pairs(&mut self, paired: &Paired, pairs: usize) {
        (self.result, self.change) = (paired.finding(), Some(paired.change()));
        if self.result != Finding::Inconclusive {
            return;
        }
        if paired.has_total_loss() && pairs >= FEWEST_PAIRS {
            let words = "in one repeat the run answered too few calls to have this figure, so it cannot pass";
            return self.reasons.push(words.to_owned());
        }
        if let Some(first) = paired.pairs_that_bar_a_pass().filter(|_| paired.mean() < 0.0) {
            let words = format!(
                "the first {first} repeats missed the limit and later ones did not, so the machine or the server changed during the run"
            );
            return self.reasons.push(words);
        }
        let needed = paired.pairs_needed(MOST_REPEATS as usize);
        self.more_repeats = needed.map(|needed| (needed - pairs) as u64);
        let cause = match pairs {
            ..FEWEST_PAIRS => {
                format!("fewer than {FEWEST_PAIRS} repeats cannot show how noisy the machine is")
            }
            _ if paired.mean() < 0.0 && pairs < paired.fewest_pairs_to_pass() => {
                format!("a pass needs {} repeats on each side", paired.fewest_pairs_to_pass())
            }
            _ => {
                "the 90% interval includes the limit, so the true change could be on either side of it"
                    .to_owned()
            }
        };
        self.reasons.push(match needed.zip(self.more_repeats) {
            Some((needed, more)) => format!("{cause}; it would take about {}, which makes {needed} on each side of a new run", counted(more, "more repeat")),
            None => format!("{cause}, and even {MOST_REPEATS} repeats would hardly settle it: lower the load, or widen the limit"),
        });
    }
}

/// Returns the further repeats that would decide all of these, if more repeats would decide each.
pub fn more_repeats(undecided: &[&Ruling]) -> Option<u64> {
    let each = undecided.iter().map(|ruling| ruling.more_repeats);
    each.collect::<Option<Vec<_>>>()?.into_iter().max()
}
