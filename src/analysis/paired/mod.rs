//! A paired t-interval over repeats that had the same load on both sides.

mod looks;
#[cfg(test)]
mod sequential_tests;
#[cfg(test)]
mod tests;

use serde::Serialize;

pub use looks::Looks;

use super::{Point, Way};

/// Fewer pairs than this cannot show how noisy the machine is.
pub const FEWEST_PAIRS: usize = 3;
/// No pair counts as more than this many times what its limit allows, nor as less by that factor.
pub const MOST_EXCESS: f64 = 2.0;
/// A log ratio is cut to this where it need only be finite.
const VAST: f64 = 20.0;
/// A pair that lies this near the limit lies on it.
const ROUNDING: f64 = 1e-9;

/// These name an end of the interval by what it decides. Each is also the sign of that end.
const TO_PASS: f64 = 1.0;
const TO_FAIL: f64 = -1.0;

/// The variants run from best to worst, so the worst of several findings is their maximum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Finding {
    Pass,
    Inconclusive,
    Fail,
}

/// How the candidate differs from the baseline, as a ratio or in percentage points.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Change {
    pub kind: Scale,
    pub estimate: f64,
    /// This is a 90% confidence interval, so each end is a one-sided test at 5%.
    pub interval: Option<[f64; 2]>,
    /// Some pair's ratio was infinite or zero, so `estimate` does not give the true size.
    pub clamped: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Scale {
    Ratio,
    Points,
}

pub struct Paired {
    scale: Scale,
    /// This is the log of the allowed ratio, or the allowed difference in points.
    allowed: f64,
    /// The sign is 1 where more is worse, and -1 where less is worse.
    sign: f64,
    /// Holds the amount by which each pair is worse than allowed.
    excesses: Vec<f64>,
    clamped: bool,
    /// In some repeat the candidate has the worst possible value, such as an infinite time.
    has_total_loss: bool,
    /// Holds the numerator and denominator of each side's share, summed over all repeats.
    counts: Vec<[f64; 2]>,
    /// Holds the denominator of the candidate's share in each repeat.
    bases: Vec<f64>,
    /// This extra standard deviation of the mean log ratio allows for drift between runs whose
    /// repeats were not interleaved.
    tau: f64,
    looks: Looks,
}

impl Paired {
    /// Compares by ratio. `tolerance` is signed: 0.1 allows 10% more, and -0.05 allows 5% less.
    pub fn ratios(baseline: &[Point], candidate: &[Point], good: Way, tolerance: f64) -> Self {
        Self::ratios_within(MOST_EXCESS.ln(), [baseline, candidate], good, tolerance)
    }

    /// Compares by ratio with no change allowed, and with no clamp but on endless ratios.
    pub fn wide_ratios(baseline: &[Point], candidate: &[Point], good: Way) -> Self {
        Self::ratios_within(VAST, [baseline, candidate], good, 0.0)
    }

    fn ratios_within(clamp: f64, sides: [&[Point]; 2], good: Way, tolerance: f64) -> Self {
        let [baseline, candidate] = sides;
        let mut paired = Self::new(Scale::Ratio, tolerance.ln_1p(), good);
        let worst = if good == Way::Down { f64::INFINITY } else { 0.0 };
        for (before, after) in baseline.iter().zip(candidate).map(|(a, b)| (a.value, b.value)) {
            let log_ratio = if before == after { 0.0 } else { (after / before).ln() };
            let excess = paired.sign * (log_ratio - paired.allowed);
            let both_lost = before == worst && after == worst;
            paired.excesses.push(if both_lost { 0.0 } else { excess.clamp(-clamp, clamp) });
            paired.clamped |= both_lost || excess.abs() > clamp;
            paired.has_total_loss |= after == worst;
        }
        paired
    }

    /// Compares shares that are given in percent. `allowed` is signed, and in percentage points.
    pub fn points(baseline: &[Point], candidate: &[Point], good: Way, allowed: f64) -> Self {
        let mut paired = Self::new(Scale::Points, allowed, good);
        let pairs = baseline.iter().zip(candidate);
        paired.excesses = pairs.map(|(a, b)| paired.sign * (b.value - a.value - allowed)).collect();
        let counts = |side: &[Point]| {
            let part = side.iter().map(|point| point.value / 100.0 * point.base as f64).sum();
            [part, side.iter().map(|point| point.base as f64).sum()]
        };
        paired.counts = vec![counts(baseline), counts(candidate)];
        paired.bases = candidate.iter().map(|point| point.base as f64).collect();
        paired
    }

    fn new(scale: Scale, allowed: f64, good: Way) -> Self {
        Self {
            scale,
            allowed,
            sign: if good == Way::Down { 1.0 } else { -1.0 },
            excesses: Vec::new(),
            clamped: false,
            has_total_loss: false,
            counts: Vec::new(),
            bases: Vec::new(),
            tau: 0.0,
            looks: Looks::One,
        }
    }

    /// Compares by ratio with no clamp, to estimate the size of a change. Returns `None` unless
    /// every value is positive and finite.
    pub fn sizes(baseline: &[Point], candidate: &[Point], good: Way) -> Option<Self> {
        let paired = Self::new(Scale::Ratio, 0.0, good);
        let logs =
            baseline.iter().zip(candidate).map(|(a, b)| paired.sign * (b.value / a.value).ln());
        let excesses = logs.map(|log| log.is_finite().then_some(log)).collect::<Option<_>>()?;
        Some(Self { excesses, ..paired })
    }

    pub fn with_tau(self, tau: f64) -> Self {
        Self { tau, ..self }
    }

    pub fn with_looks(self, looks: Looks) -> Self {
        Self { looks, ..self }
    }

    /// Makes an interval that is as wide as `test`'s would be with no clamp.
    pub fn like(self, test: &Self) -> Self {
        if test.looks == Looks::One {
            return self;
        }
        let shift = test.sign * (self.allowed - test.allowed);
        let excesses = self.excesses.iter().map(|excess| excess + shift).collect();
        Self { excesses, allowed: test.allowed, looks: test.looks, ..self }
    }

    pub fn fewest_pairs_to_pass(&self) -> usize {
        self.looks.fewest_pairs_to_pass()
    }

    pub fn has_total_loss(&self) -> bool {
        self.has_total_loss
    }

    pub fn finding(&self) -> Finding {
        match self.half_width(self.excesses.len(), TO_FAIL) {
            Some(half) if self.mean() - half > 0.0 => Finding::Fail,
            _ if self.is_better_by(0.0) && self.pairs_that_bar_a_pass().is_none() => Finding::Pass,
            _ => Finding::Inconclusive,
        }
    }

    /// Returns how many of the first pairs would have ended the run with a failure, had the worst of
    /// them been less bad. Without this bar, making one pair worse could keep a run going that would
    /// have failed, and so let it pass later.
    pub fn pairs_that_bar_a_pass(&self) -> Option<usize> {
        let first = |pairs: usize| {
            let share = pairs as f64 / self.excesses.len() as f64;
            Self {
                excesses: self.excesses[..pairs].to_vec(),
                counts: self.counts.iter().map(|side| side.map(|count| count * share)).collect(),
                bases: self.bases.iter().take(pairs).copied().collect(),
                ..*self
            }
        };
        let mut earlier = (FEWEST_PAIRS..self.excesses.len()).filter(|_| self.looks == Looks::Many);
        earlier.find(|&pairs| first(pairs).is_worse_by(0.0))
    }

    /// Returns whether the interval lies on the good side and the mean is at least `margin` beyond
    /// the limit, or whether that would be so had the best pairs been less good.
    ///
    /// One very good pair widens a t-interval more than it moves it. Without the second clause,
    /// making that pair worse would turn an undecided result into a pass.
    pub fn is_better_by(&self, margin: f64) -> bool {
        let has_enough = self.excesses.len() >= self.looks.fewest_pairs_to_pass();
        !self.has_total_loss && has_enough && self.clears(TO_PASS, margin)
    }

    /// This is the mirror image of `is_better_by`, so making a pair worse never undoes it.
    pub fn is_worse_by(&self, margin: f64) -> bool {
        self.clears(TO_FAIL, margin)
    }

    /// Tests whether the excesses lie below zero, for `TO_PASS`, or above it, for `TO_FAIL`.
    fn clears(&self, side: f64, margin: f64) -> bool {
        let pairs = self.excesses.len();
        // Raising the lowest values to a common floor gives the least spread for each mean.
        let overshoot = |floor: f64| {
            let moved = |excess: f64| side * (side * excess).max(floor);
            let mean = side * self.mean_of(moved);
            mean + self
                .half_width_of(pairs, side, moved)
                .map_or(f64::INFINITY, |half| half.max(margin))
        };
        let values = || self.excesses.iter().map(|excess| side * excess);
        let mut low = values().fold(f64::INFINITY, f64::min);
        let mut high = values().fold(f64::NEG_INFINITY, f64::max);
        if pairs < FEWEST_PAIRS || side * self.mean() + margin >= 0.0 {
            return false;
        }
        // The overshoot falls and then rises with the floor, so a ternary search finds its least.
        let mut least = overshoot(low).min(overshoot(high));
        while least >= -ROUNDING && high - low > 1e-7 {
            let thirds = [(2.0 * low + high) / 3.0, (low + 2.0 * high) / 3.0];
            let [first, second] = thirds.map(overshoot);
            least = least.min(first).min(second);
            (low, high) = if first < second { (low, thirds[1]) } else { (thirds[0], high) };
        }
        least < -ROUNDING
    }

    pub fn change(&self) -> Change {
        let centre = self.allowed + self.sign * self.mean();
        let shown = |value: f64| match self.scale {
            Scale::Ratio => value.exp(),
            Scale::Points => value.clamp(-100.0, 100.0),
        };
        // Where more is worse, the upper end decides a pass.
        let [below, above] =
            [-self.sign, self.sign].map(|end| self.half_width(self.excesses.len(), end));
        Change {
            kind: self.scale,
            estimate: shown(centre),
            interval: below
                .zip(above)
                .map(|(below, above)| [shown(centre - below), shown(centre + above)]),
            clamped: self.clamped,
        }
    }

    /// Estimates how many pairs in all would decide the test, if further pairs resembled these.
    pub fn pairs_needed(&self, most: usize) -> Option<usize> {
        let (end, fewest) = match self.mean() < 0.0 {
            true => (TO_PASS, self.looks.fewest_pairs_to_pass()),
            false => (TO_FAIL, FEWEST_PAIRS),
        };
        let settles = |&pairs: &usize| {
            self.half_width(pairs, end).is_some_and(|half| half < self.mean().abs())
        };
        (fewest.max(self.excesses.len() + 1)..=most).find(settles)
    }

    /// Returns how much worse than allowed the pairs are on average.
    pub fn mean(&self) -> f64 {
        self.mean_of(|excess| excess)
    }

    fn mean_of(&self, moved: impl Fn(f64) -> f64) -> f64 {
        self.excesses.iter().map(|&excess| moved(excess)).sum::<f64>() / self.excesses.len() as f64
    }

    /// Returns how far one `end` of the interval would lie from the mean, with this many pairs.
    fn half_width(&self, pairs: usize, end: f64) -> Option<f64> {
        self.half_width_of(pairs, end, |excess| excess)
    }

    /// Returns the same, had each excess been `moved`.
    fn half_width_of(
        &self,
        pairs: usize,
        end: f64,
        moved: impl Fn(f64) -> f64 + Copy,
    ) -> Option<f64> {
        let (t, of_counts) = self.looks.multipliers(pairs)?;
        let (mean, seen, pairs) = (self.mean_of(moved), self.excesses.len() as f64, pairs as f64);
        let squares: f64 = self.excesses.iter().map(|&one| (moved(one) - mean).powi(2)).sum();
        let moves = self.excesses.iter().zip(&self.bases);
        let gained: f64 = moves.map(|(&one, base)| self.sign * (moved(one) - one) * base).sum();
        // Shares can agree in every repeat by chance, so their binomial variance is a floor.
        let by_counts =
            self.counts.iter().zip([0.0, gained / 100.0]).map(|(&[part, whole], more)| {
                let [part, whole] =
                    [(part + more).clamp(0.0, whole), whole].map(|n| n * pairs / seen);
                let share = (part + 1.0) / (whole + 2.0);
                1e4 * share * (1.0 - share) / whole
            });
        let least_noise = match self.scale == Scale::Ratio && end == TO_PASS {
            true => self.looks.least_noise() * self.allowed,
            false => 0.0,
        };
        let variance = (squares / (seen - 1.0).max(1.0)).max(least_noise.powi(2)) / pairs;
        Some(
            (t * (variance + self.tau.powi(2)).sqrt())
                .max(of_counts * by_counts.sum::<f64>().sqrt()),
        )
    }
}

impl Change {
    /// Returns the change in percent for a ratio, and otherwise in points.
    pub fn size(self) -> f64 {
        self.signed(self.estimate)
    }

    fn signed(self, value: f64) -> f64 {
        if self.kind == Scale::Ratio { (value - 1.0) * 100.0 } else { value }
    }

    pub fn words(self) -> String {
        let size = self.show(self.estimate);
        if self.is_all_clamped() { format!("beyond {size}") } else { size }
    }

    pub fn interval_words(self) -> Option<String> {
        let [low, high] = self.interval.filter(|_| !self.is_all_clamped())?;
        Some(format!("{} to {}", self.show(low), self.show(high)))
    }

    /// Returns whether clamping made all pairs equal. The interval then has no width, which would
    /// look like great precision.
    fn is_all_clamped(self) -> bool {
        self.clamped && self.interval.is_some_and(|[low, high]| high - low < 1e-9)
    }

    fn show(self, value: f64) -> String {
        let (size, unit) =
            (self.signed(value), if self.kind == Scale::Ratio { "%" } else { " pt" });
        match size.abs() {
            tiny if tiny < 0.05 => format!("0{unit}"),
            large if large >= 99.95 => format!("{size:+.0}{unit}"),
            _ => format!("{size:+.1}{unit}"),
        }
    }
}
