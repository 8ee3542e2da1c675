//! Takes a gate's baseline, and the noise between runs, from a history.

use std::path::Path;

use super::{History, shifts};
use crate::analysis::Measured;
use crate::compare;
use crate::error::{Error, Exit, Result};
use crate::gate::{Bound, Limit};
use crate::record::Run;
use crate::units::{counted, figure};

/// Older runs add little to the estimate of the noise.
const MOST_RUNS: usize = 20;

/// The earlier runs of the same load since the latest shift, oldest first.
pub struct Baseline(Vec<Run>);

impl Baseline {
    pub fn find(history: &History, candidate: &Run, folder: &Path) -> Result<Self> {
        let own = &candidate.header;
        let series =
            [format!("{} under {}", own.workload_name, own.policy_name), own.workload_name.clone()];
        let known = history.series();
        let series = series.iter().find(|&name| known.contains(name)).unwrap_or(&series[1]);
        let earlier: Vec<_> =
            history.used(series).filter(|(_, entry)| entry.started_at < own.started_at).collect();
        // A shift that the candidate or later runs brought about must not hide what came before it.
        let is_lasting = |&place: &usize| {
            earlier.iter().filter(|(own, _)| *own >= place).count() >= shifts::LASTING
        };
        let places =
            history.changes.iter().filter(|shift| shift.series == *series).map(|shift| shift.place);
        let since = places.filter(is_lasting).max().unwrap_or(0);
        let mut runs = Vec::new();
        for (_, entry) in earlier.iter().rev().take_while(|(place, _)| *place >= since) {
            let run = Run::open(&entry.stored.folder)?;
            runs.extend(compare::mismatches(&run, candidate).is_empty().then_some(run));
            if runs.len() == MOST_RUNS {
                break;
            }
        }
        runs.reverse();
        if runs.len() < shifts::LASTING {
            let words = format!(
                "{} has {} of `{series}` with this run's load, and it takes {} to show the noise between runs",
                folder.display(),
                counted(runs.len() as u64, "usable earlier run"),
                shifts::LASTING
            );
            return Err(Error::new(Exit::Inconclusive, words).help(
                "`stormgauge history` says why a run is left out. Make each new run with --like, so that all have one load",
            ));
        }
        Ok(Self(runs))
    }

    pub fn latest(&self) -> &Run {
        &self.0[self.0.len() - 1]
    }

    /// Returns the most typical of the runs, and a note on it. Each limit on a ratio gets the noise of
    /// its own figure: that between runs, and the chosen run's own distance from their mean.
    pub fn choose(mut self, limits: &mut [Limit]) -> Result<(Run, String)> {
        let measures: Vec<_> = limits.iter().map(|limit| limit.measure).collect();
        let measured = self
            .0
            .iter()
            .map(|run| Measured::take(run, &measures, None))
            .collect::<Result<Vec<_>>>()?;
        let deviations = |limit: &Limit| {
            let log = |run: &Measured| {
                Some(limit.measure.typical(run.seen(limit.measure)?).ln())
                    .filter(|log| log.is_finite())
            };
            let logs = measured
                .iter()
                .map(log)
                .collect::<Option<Vec<_>>>()
                .filter(|_| matches!(limit.bound, Bound::Ratio(_)))?;
            let mean = logs.iter().sum::<f64>() / logs.len() as f64;
            Some(logs.iter().map(|log| log - mean).collect::<Vec<_>>())
        };
        let deviations: Vec<_> = limits.iter().map(deviations).collect();
        let distance =
            |run: usize| deviations.iter().flatten().map(|all| all[run].powi(2)).sum::<f64>();
        let runs = measured.len();
        let chosen =
            (0..runs).rev().min_by(|&a, &b| distance(a).total_cmp(&distance(b))).unwrap_or(0);
        let mut noises = Vec::new();
        for (limit, all) in limits.iter_mut().zip(&deviations) {
            let Some(all) = all else { continue };
            let variance = all.iter().map(|one| one * one).sum::<f64>() / (runs - 1) as f64;
            let tau = (variance * (1.0 + 1.0 / runs as f64) + all[chosen].powi(2)).sqrt();
            limit.tau = Some(tau);
            noises.push(format!("{}% for `{}`", figure(tau * 100.0), limit.text));
        }
        let noises = (!noises.is_empty())
            .then(|| format!("; the noise between them is {}", noises.join(", and ")));
        let note = format!(
            "the baseline is the most typical of the {runs} runs from {} to {}{}",
            self.0[0].name(),
            self.latest().name(),
            noises.unwrap_or_default()
        );
        drop(measured);
        Ok((self.0.swap_remove(chosen), note))
    }
}
