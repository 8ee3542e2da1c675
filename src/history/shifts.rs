//! Finds the places where a series of values moves to a new level and stays there.
//!
//! The noise is taken from the differences between neighbours, which a few shifts hardly affect. The
//! series is then cut into level stretches, and a cut is made only if it explains more than that noise
//! would by chance.

use statrs::distribution::{ContinuousCDF, StudentsT};

/// A level counts as lasting once this many runs have had it.
pub const LASTING: usize = 3;
/// A flat history reports a shift about this often, in any of its figures.
const FALSE_ALARMS: f64 = 0.04;
/// Values are logs, or shares of 1. So these are about 0.5% and 2%, or as many points.
const LEAST_NOISE: f64 = 0.005;
const LEAST_SHIFT: f64 = 0.02;
/// Half of all normal values lie within this many standard deviations of their mean.
const QUARTILE: f64 = 0.6745;

pub fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

/// Returns the index of the first value after each shift. `figures` counts the series that are
/// searched along with this one, as each adds to the false alarms.
pub fn find(values: &[f64], figures: usize) -> Vec<usize> {
    if values.len() < 2 * LASTING {
        return Vec::new();
    }
    let noise = noise_of(values);
    // Neighbouring places for a cut are much alike, so they count as fewer tests than they are.
    let tests = figures as f64 * (values.len() as f64).sqrt() * 2.5;
    let Ok(student) = StudentsT::new(0.0, 1.0, (values.len() - 1) as f64 * 2.0 / 3.0) else {
        return Vec::new();
    };
    let price = (student.inverse_cdf(1.0 - FALSE_ALARMS / 2.0 / tests) * noise).powi(2);
    let values = without_spikes(values, noise);
    let cuts = best_cuts(&values, price);
    let bounds = [&[0], &cuts[..], &[values.len()]].concat();
    let is_large = |around: &&[usize]| {
        (median(&values[around[1]..around[2]]) - median(&values[around[0]..around[1]])).abs()
            >= LEAST_SHIFT
    };
    bounds.windows(3).filter(is_large).map(|around| around[1]).collect()
}

fn noise_of(values: &[f64]) -> f64 {
    let steps: Vec<_> =
        values.windows(2).map(|pair| (pair[1] - pair[0]).abs() / 2f64.sqrt()).collect();
    let most = 3.5 * median(&steps) / QUARTILE;
    let squares: f64 = steps.iter().map(|step| step.min(most).powi(2)).sum();
    (squares / steps.len() as f64).sqrt().max(LEAST_NOISE)
}

/// Replaces each value that stands far from its neighbours, unless it does so in a lasting stretch.
fn without_spikes(values: &[f64], noise: f64) -> Vec<f64> {
    let width = 2 * LASTING - 1;
    let steadied = |(index, &value): (usize, &f64)| {
        let usual =
            median(&values[index.saturating_sub(LASTING - 1).min(values.len() - width)..][..width]);
        if (value - usual).abs() > 3.5 * noise { usual } else { value }
    };
    values.iter().enumerate().map(steadied).collect()
}

/// Returns the cuts that give the least sum of squares, where each cut costs `price`.
fn best_cuts(values: &[f64], price: f64) -> Vec<usize> {
    let mut sums = vec![0.0];
    values.iter().for_each(|value| sums.push(sums[sums.len() - 1] + value - values[0]));
    // Each entry holds the least cost of the values before it, and where their last stretch starts.
    // The sum of all squares is the same for any cuts, so it is left out.
    let mut best = vec![(f64::INFINITY, 0); values.len() + 1];
    best[0].0 = 0.0;
    for end in LASTING..=values.len() {
        let cost = |start: usize| {
            (
                best[start].0 + price - (sums[end] - sums[start]).powi(2) / (end - start) as f64,
                start,
            )
        };
        best[end] =
            (0..=end - LASTING).map(cost).min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or(best[end]);
    }
    let starts = std::iter::successors(Some(best[values.len()].1), |&start| Some(best[start].1));
    let mut cuts: Vec<_> = starts.take_while(|&start| start > 0).collect();
    cuts.reverse();
    cuts
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::terms::{Purpose, Random};

    const HISTORIES: u64 = 1000;
    const RUNS: usize = 50;

    fn noisy(random: &mut Random, level: impl Fn(usize) -> f64) -> Vec<f64> {
        let mut normal =
            || (-2.0 * random.unit().ln()).sqrt() * (std::f64::consts::TAU * random.unit()).cos();
        (0..RUNS).map(|run| level(run).ln() + 0.03 * normal()).collect()
    }

    fn share_of(is_so: impl Fn(&mut Random) -> bool) -> f64 {
        let found =
            (0..HISTORIES).filter(|&seed| is_so(&mut Random::new(seed, Purpose::Arrivals, [0, 0])));
        found.count() as f64 * 100.0 / HISTORIES as f64
    }

    #[test]
    fn a_lasting_shift_of_8_percent_is_placed_within_two_runs_and_a_flat_history_has_none() {
        for figures in [1, super::super::FIGURES.len()] {
            let placed = share_of(|random| {
                let first = random.between([5, 45]) as usize;
                let found =
                    find(&noisy(random, |run| if run < first { 1.0 } else { 1.08 }), figures);
                matches!(found[..], [only] if only.abs_diff(first) <= 2)
            });
            let alarms = share_of(|random| {
                (0..figures).any(|_| !find(&noisy(random, |_| 1.0), figures).is_empty())
            });
            println!(
                "with {figures} figures, {placed}% are placed and {alarms}% of flat histories have a shift"
            );
            assert!(placed >= 90.0 && alarms <= 5.0);
        }
    }

    #[test]
    fn a_regression_and_its_cure_are_two_shifts_and_two_bad_runs_are_none() {
        let mut random = Random::new(1, Purpose::Arrivals, [0, 0]);
        let mut shifts = |bad: std::ops::Range<usize>| {
            find(&noisy(&mut random, |run| if bad.contains(&run) { 1.5 } else { 1.0 }), 1)
        };
        assert_eq!(shifts(20..23), [20, 23]);
        assert_eq!(shifts(47..50), [47]);
        for brief in [0..1, 20..22, 48..50] {
            assert_eq!(shifts(brief), [0; 0]);
        }
        assert_eq!(find(&[0.0, 0.0, 0.0, 0.4, 0.4, 0.4], 14), [3]);
        assert_eq!(find(&[0.0, 0.0, 0.0, 0.0, 0.01, 0.01, 0.01, 0.01], 1), [0; 0]);
    }
}
