//! Measures how far a replay differs from the run.
//!
//! The measure compares the total times of groups of similar requests. One request's time depends
//! on which batch it just caught, and a fit to single times would avoid that noise by taking
//! batches to be cheap.

use std::collections::BTreeMap;

use super::replay;
use super::requests::{Requests, Times};
use crate::sim::ServerProfile;

/// The requests of each phase are split into this many groups by the prompt's length.
const GROUPS: usize = 4;
/// The totals cannot settle every speed, as in a run with one load and one length. A group's sorted
/// times therefore count too, and each request's own time counts least.
const WEIGHT_OF_RANKS: f64 = 0.3;
const WEIGHT_OF_SINGLES: f64 = 0.1;

pub struct Misfit<'a> {
    requests: &'a Requests,
    /// Each request has its group's number here, or `None` if the request is not fitted to.
    groups: Vec<Option<usize>>,
}

impl<'a> Misfit<'a> {
    pub fn new(requests: &'a Requests) -> Self {
        let mut lengths: Vec<_> = requests.fitted().map(|request| request.prompt_tokens).collect();
        lengths.sort_unstable();
        let groups = requests.all().map(|request| {
            let shorter = lengths.partition_point(|&length| length < request.prompt_tokens);
            request.is_fitted().then(|| request.phase * GROUPS + shorter * GROUPS / lengths.len())
        });
        Self { requests, groups: groups.collect() }
    }

    /// The wait for a first token and the time of decoding have equal weight.
    pub fn of(&self, model: &ServerProfile) -> f64 {
        let predicted = replay::times(model, self.requests, true);
        self.of_part(&predicted, |times| times.first_token_s.or(Some(times.end_s)))
            + self.of_part(&predicted, Times::decode_s)
    }

    /// A phase counts by its number of requests. By their times, an overload would drown the others.
    fn of_part(&self, predicted: &[Times], part: fn(&Times) -> Option<f64>) -> f64 {
        let mut groups = BTreeMap::<usize, (Vec<f64>, Vec<f64>)>::new();
        for ((request, times), group) in self.requests.all().zip(predicted).zip(&self.groups) {
            if let Some((group, pair)) = group.zip(part(&request.times).zip(part(times))) {
                groups.entry(group).or_default().extend([pair]);
            }
        }
        let mut phases = BTreeMap::<usize, PhaseSums>::new();
        for (group, (mut real, mut ours)) in groups {
            let of_pairs = |real: &[f64], ours: &[f64]| -> f64 {
                real.iter().zip(ours).map(|(&real, &ours)| deviance((real, ours))).sum()
            };
            let of_singles = of_pairs(&real, &ours);
            real.sort_by(f64::total_cmp);
            ours.sort_by(f64::total_cmp);
            let totals: (f64, f64) = (real.iter().sum(), ours.iter().sum());
            let phase = phases.entry(group / GROUPS).or_default();
            phase.misfit += deviance(totals)
                + of_pairs(&real, &ours) * WEIGHT_OF_RANKS
                + of_singles * WEIGHT_OF_SINGLES;
            phase.real_s += totals.0;
            phase.requests += real.len() as f64;
        }
        let weighted = phases.values().map(|phase| phase.misfit / phase.real_s * phase.requests);
        weighted.sum::<f64>() / phases.values().map(|phase| phase.requests).sum::<f64>().max(1.0)
    }
}

#[derive(Default)]
struct PhaseSums {
    misfit: f64,
    real_s: f64,
    requests: f64,
}

/// Returns the Poisson deviance, which is least where the sums agree. An error in logarithms would
/// discount a server's stalls, and make the server look faster than it is.
fn deviance((real, predicted): (f64, f64)) -> f64 {
    predicted - real + real * (real / predicted).ln()
}
