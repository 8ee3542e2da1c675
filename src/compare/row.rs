//! One figure of a comparison: how it changed, and whether that is clear.

use serde::Serialize;

use super::Line;
use crate::analysis::{
    Change, FEWEST_PAIRS, Figure, Finding, Looks, Measure, Paired, Point, Reading,
};
use crate::analysis::{Unit, Value};

/// A statistically clear change gets no direction if it is smaller than these thresholds.
const NOTABLE_PERCENT: f64 = 2.0;
const NOTABLE_POINTS: f64 = 0.5;
/// Runs that did not take turns can differ by this much in speed, and so in timely calls, through
/// drift alone.
const DRIFT_PERCENT: f64 = 10.0;
const DRIFT_POINTS: f64 = 5.0;
/// With too few repeats for an interval, a share may be worse if it moved by this many points.
const LARGE_POINTS: f64 = 5.0;

#[derive(Serialize)]
pub struct Row {
    pub figure: String,
    #[serde(skip)]
    pub label: String,
    pub unit: Unit,
    pub baseline: Option<Value>,
    pub candidate: Option<Value>,
    pub change: Option<Change>,
    /// The direction is null if the repeats cannot tell a change from noise, if lost or shorter
    /// answers could explain a gain, or if neither way is better.
    pub direction: Option<Direction>,
    /// The values as they were seen are clearly better, whatever explains that.
    #[serde(skip)]
    pub seems_better: bool,
    /// The candidate's worst case is clearly worse than the baseline's.
    #[serde(skip)]
    pub may_be_worse: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    Better,
    Worse,
}

/// Decides whether a figure clearly changed.
struct Test {
    measure: Measure,
    are_apart: bool,
    looks: Looks,
}

impl Row {
    /// Builds a row, or returns `None` if neither side has the figure. `pairing` says whether the runs
    /// were made apart and how they stopped. It is `None` if their repeats cannot be paired.
    pub(super) fn of(
        Line { figure, label, measure }: Line,
        baseline: Option<&Reading>,
        candidate: &Reading,
        pairing: Option<(bool, Looks)>,
    ) -> Option<Self> {
        let before = baseline.and_then(|reading| reading.seen.as_deref().ok());
        let (seen, worst) = (candidate.seen.as_deref().ok(), candidate.worst.as_deref().ok());
        before.or(seen)?;
        let typical = |points: Option<&[Point]>| Some(Value(measure.typical(points?)));
        let mut row = Self {
            figure,
            label,
            unit: measure.figure.unit(),
            baseline: typical(before),
            candidate: typical(seen),
            change: None,
            direction: None,
            seems_better: false,
            may_be_worse: false,
        };
        let Some((before, (are_apart, looks))) = before.zip(pairing) else { return Some(row) };
        let test = Test { measure, are_apart, looks };
        row.change = seen.and_then(|seen| test.change(before, seen));
        if measure.figure.good_way().is_none() {
            return Some(row);
        }
        row.seems_better = seen.is_some_and(|seen| test.is_better(before, seen));
        if worst.is_some_and(|worst| test.is_better(before, worst)) {
            row.direction = Some(Direction::Better);
            row.candidate = row.candidate.or(typical(worst));
        } else if seen.is_some_and(|seen| test.is_worse(before, seen)) {
            row.direction = Some(Direction::Worse);
        }
        row.may_be_worse = match (baseline.and_then(|it| it.worst.as_deref().ok()), worst) {
            (Some(before), Some(worst)) => test.may_be_worse(before, worst),
            // Losing calls took away a figure that the candidate would otherwise have.
            (Some(_), None) => {
                measure.figure.is_per_repeat() && (seen.is_some() || measure.figure.needs_checks())
            }
            (None, _) => false,
        };
        Some(row)
    }
}

impl Test {
    fn change(&self, before: &[Point], after: &[Point]) -> Option<Change> {
        let change = self.sizes(before, after)?.change();
        Some(Change {
            interval: change.interval.filter(|_| !self.is_thin(before, after)),
            ..change
        })
    }

    fn is_better(&self, before: &[Point], after: &[Point]) -> bool {
        match self.measure.figure {
            Figure::Recovered => after[0].value > before[0].value,
            _ => {
                !self.is_thin(before, after)
                    && self.paired(before, after).is_better_by(self.notable())
            }
        }
    }

    fn is_worse(&self, before: &[Point], after: &[Point]) -> bool {
        let clamped =
            || Paired::ratios(before, after, self.measure.wanted, 0.0).with_looks(self.looks);
        let is_clear = || {
            before.len() >= FEWEST_PAIRS
                && self.sizes(before, after).unwrap_or_else(clamped).finding() == Finding::Fail
        };
        self.may_be_worse(before, after) && (self.measure.figure == Figure::Recovered || is_clear())
    }

    fn may_be_worse(&self, before: &[Point], after: &[Point]) -> bool {
        match self.measure.figure {
            Figure::Recovered => after[0].value < before[0].value,
            Figure::Share(_) if before.len() < FEWEST_PAIRS => {
                self.paired(before, after).mean() >= LARGE_POINTS
            }
            _ => {
                !self.is_thin(before, after)
                    && self.paired(before, after).is_worse_by(self.notable())
            }
        }
    }

    fn paired(&self, before: &[Point], after: &[Point]) -> Paired {
        match self.measure.figure {
            Figure::Share(_) => Paired::points(before, after, self.measure.wanted, 0.0),
            _ => Paired::wide_ratios(before, after, self.measure.wanted),
        }
        .with_looks(self.looks)
    }

    /// Returns `None` if the change has no size, as one to or from an endless time has not.
    fn sizes(&self, before: &[Point], after: &[Point]) -> Option<Paired> {
        match self.measure.figure {
            Figure::Recovered => None,
            Figure::Share(_) => Some(self.paired(before, after)),
            _ => Paired::sizes(before, after, self.measure.wanted)
                .map(|sizes| sizes.with_looks(self.looks)),
        }
    }

    /// Returns the smallest change that counts, in points or as a log ratio.
    fn notable(&self) -> f64 {
        let figure = self.measure.figure;
        match figure {
            Figure::Share(_) if self.are_apart && figure.needs_deadline() => DRIFT_POINTS,
            Figure::Share(_) => NOTABLE_POINTS,
            _ if self.are_apart => (DRIFT_PERCENT / 100.0).ln_1p(),
            _ => (NOTABLE_PERCENT / 100.0).ln_1p(),
        }
    }

    fn is_thin(&self, before: &[Point], after: &[Point]) -> bool {
        before.iter().chain(after).any(|point| point.base < self.measure.figure.fewest_calls())
    }
}
