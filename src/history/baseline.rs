//! Takes a gate's baseline, and the noise between runs, from a history.

use std::collections::BTreeSet;
use std::path::Path;

use super::{Entry, History, shifts};
use crate::analysis::Measured;
use crate::archive::Signers;
use crate::compare;
use crate::error::{Error, Exit, Result};
use crate::gate::{Bound, Limit};
use crate::input::Origin;
use crate::record::Run;
use crate::units::{counted, figure};

/// Older runs add little to the estimate of the noise.
const MOST_RUNS: usize = 20;

/// The earlier runs of the same load since the latest shift, oldest first.
pub struct Baseline(Vec<Run>);

impl Baseline {
    pub fn find(folder: &Path, signers: Option<&Signers>, candidate: &Run) -> Result<Self> {
        let history =
            History::of_load(folder, signers, Some(&Entry::read(&candidate.folder, None)?))?;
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
                "{} has {} of `{series}` with this run's load, and {} are needed to measure the noise between runs",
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

    /// Returns every limit that one of the runs had. A limit that was tightened so holds at once, and
    /// one that was loosened does not.
    pub fn limits(&self) -> Vec<(String, Origin)> {
        let mut seen = BTreeSet::new();
        let all = self.0.iter().flat_map(|run| &run.workload.limits);
        all.filter(|(text, _)| seen.insert(text)).cloned().collect()
    }

    /// Returns the most typical of the runs, and a note on it. Each limit on a ratio gets the noise of
    /// its own figure: that between runs, and the chosen run's own distance from their median.
    pub fn choose(mut self, limits: &mut [Limit]) -> Result<(Run, String)> {
        let measures: Vec<_> = limits.iter().map(|limit| limit.measure).collect();
        let mut known = Vec::new();
        for (place, run) in self.0.iter().enumerate() {
            let measured = Measured::take(run, &measures, None)?;
            let level = |limit: &Limit| {
                let typical = || Some(limit.measure.typical(measured.seen(limit.measure)?));
                match limit.bound {
                    Bound::Absolute { .. } => Some(0.0),
                    Bound::Points(_) => Some(typical()? / 100.0),
                    Bound::Ratio(_) => {
                        Some(typical()?.max(f64::EPSILON).ln()).filter(|log| log.is_finite())
                    }
                }
            };
            known.extend(
                limits.iter().map(level).collect::<Option<Vec<_>>>().map(|levels| (place, levels)),
            );
        }
        let runs = known.len();
        if runs < shifts::LASTING {
            let words = format!(
                "only {runs} of the history's runs have every figure that the limits name, and {} are needed",
                shifts::LASTING
            );
            return Err(Error::new(Exit::Inconclusive, words).help(
                "`stormgauge gate --baseline` with one of the runs says which figure it lacks",
            ));
        }
        for limit in 0..limits.len() {
            let centre =
                shifts::median(&Vec::from_iter(known.iter().map(|(_, levels)| levels[limit])));
            known.iter_mut().for_each(|(_, levels)| levels[limit] -= centre);
        }
        let distance = |run: usize| known[run].1.iter().map(|off| off * off).sum::<f64>();
        let chosen =
            (0..runs).rev().min_by(|&a, &b| distance(a).total_cmp(&distance(b))).unwrap_or(0);
        let mut noises = Vec::new();
        for (index, limit) in limits
            .iter_mut()
            .enumerate()
            .filter(|(_, limit)| matches!(limit.bound, Bound::Ratio(_)))
        {
            let variance =
                known.iter().map(|(_, offs)| offs[index].powi(2)).sum::<f64>() / (runs - 1) as f64;
            let tau =
                (variance * (1.0 + 1.0 / runs as f64) + known[chosen].1[index].powi(2)).sqrt();
            limit.tau = Some(tau);
            noises.push(format!("{}% for `{}`", figure(tau * 100.0), limit.text));
        }
        let noises = (!noises.is_empty())
            .then(|| format!("; the noise between them is {}", noises.join(", and ")));
        let [first, last] = [0, runs - 1].map(|run| self.0[known[run].0].name());
        let note = format!(
            "the baseline is the most typical of the {runs} runs from {first} to {last}{}",
            noises.unwrap_or_default()
        );
        Ok((self.0.swap_remove(known[chosen].0), note))
    }
}
