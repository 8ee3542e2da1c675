//! How unlike the run a replay is.
//!
//! It compares the total times of groups of like requests. One request's time hangs on which batch
//! it just caught, and a fit to single times shuns that noise by taking batches to be cheap.

use super::replay::{self, Times};
use super::requests::Requests;
use crate::sim::Model;

/// In each phase, by the prompt's length.
const GROUPS: usize = 4;
/// Single times still settle what the groups leave open, as in a run with one load and one length.
const WEIGHT_OF_SINGLES: f64 = 0.02;

pub struct Misfit<'a> {
    requests: &'a Requests,
    /// For each request. `None` if it is not fitted to.
    groups: Vec<Option<usize>>,
}

impl<'a> Misfit<'a> {
    /// `lengths` are those of the fitted prompts, in order.
    pub fn new(requests: &'a Requests, lengths: &[u64]) -> Self {
        let groups = requests.all().map(|request| {
            let shorter = lengths.partition_point(|&length| length < request.prompt_tokens);
            request.is_fitted().then(|| request.phase * GROUPS + shorter * GROUPS / lengths.len())
        });
        Self { requests, groups: groups.collect() }
    }

    /// The waits for a first token and the decoding count alike.
    pub fn of(&self, model: &Model) -> f64 {
        let predicted = replay::times(model, self.requests);
        self.of_part(&predicted, |times| times.first_token_s.or(Some(times.end_s)))
            + self.of_part(&predicted, Times::decode_s)
    }

    fn of_part(&self, predicted: &[Times], part: fn(&Times) -> Option<f64>) -> f64 {
        let mut totals =
            vec![(0.0, 0.0); self.groups.iter().flatten().max().map_or(0, |last| last + 1)];
        let mut of_singles = 0.0;
        for ((request, times), group) in self.requests.all().zip(predicted).zip(&self.groups) {
            if let Some((group, (real, ours))) = group.zip(part(&request.times).zip(part(times))) {
                totals[group] = (totals[group].0 + real, totals[group].1 + ours);
                of_singles += deviance((real, ours));
            }
        }
        totals.retain(|&(real, _)| real > 0.0);
        let real_s: f64 = totals.iter().map(|&(real, _)| real).sum();
        (totals.into_iter().map(deviance).sum::<f64>() + of_singles * WEIGHT_OF_SINGLES)
            / real_s.max(1e-9)
    }
}

/// Poisson's, which is least where the sums agree. An error in logarithms would discount a
/// server's stalls, and flatter it.
fn deviance((real, predicted): (f64, f64)) -> f64 {
    predicted - real + real * (real / predicted).ln()
}
