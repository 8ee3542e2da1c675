//! Compares the times of executions that were alike, which needs no calibration.
//!
//! Executions are alike if they have the same class and about the same size, and shared the server
//! with about as many others at their start, on average and at their end. A policy or a heavier load
//! changes those things, and not the time that such an execution takes.

use std::collections::BTreeMap;

use super::{SHORTEST_S, Seen};
use crate::terms::Repeat;
use crate::units::figure;

/// Sizes and counts that are alike lie within about this ratio.
const ALIKE: f64 = 1.2;
/// A change matters from this ratio on, and must be above the second by three standard errors.
const MATTERS: f64 = 1.2;
const SURELY: f64 = 1.1;
/// This is as much as 10 executions on each side give.
const LEAST_WEIGHT: f64 = 5.0;
/// The calls of one batch have nearly the same time, which says nothing of the next batch.
const LEAST_DEVIATION: f64 = 0.1;
const QUARTERS: [&str; 4] = ["first", "second", "third", "last"];

/// The times of executions, grouped by what makes them alike.
#[derive(Debug, Default)]
pub struct Pace(BTreeMap<[i64; 6], LogTimes>);

#[derive(Clone, Copy, Debug, Default)]
struct LogTimes {
    count: f64,
    /// Executions that share the server are slow or quick together, and count as one between them.
    independent: f64,
    sum: f64,
    squares: f64,
}

/// Splits the answers by when they were sent, as far as all the server's work was seen.
pub(super) fn quarters(seen: &Seen) -> [Pace; 4] {
    // A retry may hit the cache, and so make the wait of those behind it shorter.
    let retries = seen.executions.iter().filter(|one| one.is_retry);
    let until_us = retries.map(|one| one.sent_us).fold(seen.all_seen_until_us, u64::min);
    let answers = || seen.executions.iter().filter(|one| one.ended_us < until_us);
    let first_us = answers().map(|one| one.sent_us).min().unwrap_or(0);
    let span_us = answers().map(|one| one.sent_us - first_us).max().unwrap_or(0);
    let mut quarters: [Pace; 4] = Default::default();
    for one in answers().filter(|one| one.ended_us > one.sent_us) {
        let took_s = (one.ended_us - one.sent_us) as f64 / 1e6;
        let (_, open_at_first, area) = seen.open.at(one.sent_us);
        let (_, open_at_end, area_at_end) = seen.open.at(one.ended_us);
        let open = [open_at_first as f64, (area_at_end - area) / took_s, open_at_end as f64 + 1.0];
        let band = |value: f64| value.max(1.0).log(ALIKE).round() as i64;
        let ([a, b, c], size) = (open.map(band), one.size);
        let group = [one.class as i64, a, b, c, band(size.prompt_tokens), band(size.output_tokens)];
        let quarter = ((one.sent_us - first_us) as f64 * 4.0 / (span_us as f64 + 1.0)) as usize;
        let (log, independent) = (took_s.ln(), 1.0 / open[1].max(1.0));
        let own = LogTimes { count: 1.0, independent, sum: log, squares: log.powi(2) };
        quarters[quarter.min(3)].0.entry(group).or_default().add(own);
    }
    quarters
}

pub(super) fn change_within(repeat: Repeat, quarters: &[Pace; 4]) -> Option<String> {
    let pairs = (0..4).flat_map(|later| (0..later).map(move |earlier| (earlier, later)));
    let changes = pairs.filter_map(|(earlier, later)| {
        Some((quarters[later].speed_beside(&quarters[earlier])?, earlier, later))
    });
    let (speed, earlier, later) =
        changes.max_by(|a, b| a.0.ln().abs().total_cmp(&b.0.ln().abs()))?;
    Some(format!(
        "the server was {} times as fast in the {} quarter of {repeat} as in the {}, on calls of the \
         same size under the same load",
        figure(speed),
        QUARTERS[later],
        QUARTERS[earlier]
    ))
}

impl Pace {
    pub(super) fn absorb(&mut self, other: &Self) {
        other.0.iter().for_each(|(&group, &times)| self.0.entry(group).or_default().add(times));
    }

    /// Returns how many times as fast the server was here as in `other`, if it clearly differed.
    pub fn speed_beside(&self, other: &Self) -> Option<f64> {
        let [mut weight, mut difference, mut difference_s, mut spread, mut freedom] = [0.0; 5];
        let mut independent = 0.0;
        for (own, theirs) in
            self.0.iter().filter_map(|(group, own)| Some((own, other.0.get(group)?)))
        {
            let own_weight = own.count * theirs.count / (own.count + theirs.count);
            weight += own_weight;
            independent += 1.0 / (1.0 / own.independent + 1.0 / theirs.independent);
            difference += own_weight * (theirs.mean() - own.mean());
            difference_s += own_weight * (theirs.mean().exp() - own.mean().exp());
            spread += own.spread() + theirs.spread();
            freedom += own.count + theirs.count - 2.0;
        }
        let deviation = (spread / freedom).sqrt().max(LEAST_DEVIATION);
        let (change, error) = (difference / weight, deviation / f64::sqrt(independent));
        let is_clear = weight.min(freedom) >= LEAST_WEIGHT
            && change.abs() > MATTERS.ln().max(SURELY.ln() + 3.0 * error)
            && (difference_s / weight).abs() >= SHORTEST_S;
        is_clear.then(|| (change.exp() * 100.0).round() / 100.0)
    }
}

impl LogTimes {
    fn add(&mut self, other: Self) {
        self.count += other.count;
        self.independent += other.independent;
        self.sum += other.sum;
        self.squares += other.squares;
    }

    fn mean(&self) -> f64 {
        self.sum / self.count
    }

    fn spread(&self) -> f64 {
        (self.squares - self.sum * self.mean()).max(0.0)
    }
}
