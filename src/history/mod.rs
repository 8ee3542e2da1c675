//! Follows each figure through an archive of runs, and finds where it shifted for good.

mod baseline;
mod entry;
mod shifts;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use serde::Serialize;

pub use baseline::Baseline;
pub use entry::{Entry, MarkCode};

use crate::analysis::{Figure, Unit, Way, sentence};
use crate::archive::{self, Signers};
use crate::compare::{self, Difference, Direction};
use crate::error::Result;
use crate::parallel::in_parallel;
use crate::record;
use crate::units::counted;

/// Holds each figure's name as limits spell it, and its label. The most telling come first.
pub const FIGURES: [(&str, &str); 14] = [
    ("recovered", "recovered"),
    ("ttft.p95", "p95 TTFT"),
    ("e2e.p95", "p95 end to end"),
    ("timely", "timely"),
    ("completed", "completed"),
    ("quality", "answers that passed"),
    ("completed_per_hour", "completed per hour"),
    ("ttft.p50", "p50 TTFT"),
    ("e2e.p50", "p50 end to end"),
    ("prefill_cost", "prefill time per 1,000 tokens"),
    ("decode_cost", "decode time per token"),
    ("answer_tokens", "tokens per answer"),
    ("amplification", "server requests per call"),
    ("gpu_memory", "peak GPU memory"),
];

#[derive(Serialize)]
pub struct History {
    pub format: u64,
    pub verdict: String,
    /// The runs are in order of time.
    pub runs: Vec<Entry>,
    pub changes: Vec<Shift>,
    /// Holds the error for each folder that could not be read.
    pub unreadable: Vec<String>,
}

#[derive(Serialize)]
pub struct Shift {
    pub series: String,
    pub figure: &'static str,
    /// These name the first run after the shift, and the one before it.
    pub run: String,
    pub previous_run: String,
    pub unit: Unit,
    /// These are the medians of the level stretches on either side.
    pub before: f64,
    pub after: f64,
    /// This is null if the figure was 0 before.
    pub change_pct: Option<f64>,
    pub direction: Option<Direction>,
    /// These are the commits of the two runs, if they differ.
    pub commits: Option<[Option<String>; 2]>,
    pub differences: Vec<Difference>,
    /// This is the first run's place in `History::runs`.
    #[serde(skip)]
    pub place: usize,
    #[serde(skip)]
    pub label: &'static str,
}

impl History {
    pub fn read(folder: &Path, signers: Option<&Signers>) -> Result<Self> {
        Self::of_load(folder, signers, None)
    }

    /// Only runs with the load of `wanted` are used, if it is given.
    fn of_load(folder: &Path, signers: Option<&Signers>, wanted: Option<&Entry>) -> Result<Self> {
        let (mut runs, mut unreadable) = (Vec::new(), Vec::new());
        for read in in_parallel(&archive::runs_in(folder)?, |run| Ok(Entry::read(run, signers)))? {
            match read {
                Ok(entry) => runs.push(entry),
                Err(error) => unreadable.push(error.to_string()),
            }
        }
        runs.sort_by_key(|entry| entry.started_at);
        part_arms(&mut runs);
        mark_duplicates(&mut runs);
        let mut history = Self {
            format: record::FORMAT,
            verdict: String::new(),
            runs,
            changes: Vec::new(),
            unreadable,
        };
        for series in history.series() {
            history.mark_incomparable(&series, wanted);
            let shifts = history.shifts_of(&series);
            history.changes.extend(shifts);
        }
        history.changes.sort_by_key(|shift| shift.place);
        history.verdict = sentence(
            &history.words(),
            !history.runs.is_empty() && history.runs.iter().all(|run| run.simulated),
        );
        Ok(history)
    }

    pub fn series(&self) -> BTreeSet<String> {
        self.runs.iter().map(|entry| entry.series.clone()).collect()
    }

    /// Yields the runs of a series that count, each with its place among all runs.
    pub fn used<'a>(&'a self, series: &'a str) -> impl Iterator<Item = (usize, &'a Entry)> {
        self.runs.iter().enumerate().filter(move |(_, entry)| entry.used && entry.series == series)
    }

    /// Returns a run with the latest load that has enough runs to show a shift, or else with the commonest.
    fn of_usual_load(&self, series: &str) -> Option<&Entry> {
        let mut loads: Vec<(usize, usize)> = Vec::new();
        for (place, entry) in self.used(series) {
            let is_same = |(_, latest): &&mut (usize, usize)| {
                compare::mismatches(&self.runs[*latest].stored, &entry.stored).is_empty()
            };
            match loads.iter_mut().rev().find(is_same) {
                Some(load) => *load = (load.0 + 1, place),
                None => loads.push((1, place)),
            }
        }
        let usual =
            loads.into_iter().map(|(runs, latest)| (runs.min(2 * shifts::LASTING), latest)).max();
        usual.map(|(_, latest)| &self.runs[latest])
    }

    fn mark_incomparable(&mut self, series: &str, wanted: Option<&Entry>) {
        let Some(usual) = wanted.or_else(|| self.of_usual_load(series)) else { return };
        let mismatch = |(place, entry): (usize, &Entry)| {
            let why = compare::mismatches(&usual.stored, &entry.stored).pop()?.words;
            Some((place, format!("compared with {}, {why}", usual.run)))
        };
        for (place, words) in self.used(series).filter_map(mismatch).collect::<Vec<_>>() {
            self.runs[place].mark(MarkCode::Incomparable, words);
        }
    }

    fn shifts_of(&self, series: &str) -> Vec<Shift> {
        let known = |name| {
            let value = |(place, entry): (usize, &Entry)| Some((place, entry.figures.get(name)?.0));
            self.used(series).filter_map(value).collect::<Vec<_>>()
        };
        let all = FIGURES
            .iter()
            .filter_map(|&(name, label)| Some((name, label, Figure::named(name)?, known(name))));
        let varying: Vec<_> =
            all.filter(|(.., values)| values.iter().any(|one| one.1 != values[0].1)).collect();
        let mut found = Vec::new();
        for (name, label, figure, values) in &varying {
            let level = |value: f64| match figure.unit() {
                Unit::Percent => value / 100.0,
                Unit::Boolean => value,
                _ => value.ln(),
            };
            // An unanswered time has no size. The shares of completed and timely calls show it.
            let (places, values): (Vec<_>, Vec<_>) =
                values.iter().copied().filter(|&(_, value)| level(value).is_finite()).unzip();
            let cuts =
                shifts::find(&Vec::from_iter(values.iter().copied().map(level)), varying.len());
            for around in [&[0], &cuts[..], &[values.len()]].concat().windows(3) {
                let [before, after] =
                    [0, 1].map(|side| shifts::median(&values[around[side]..around[side + 1]]));
                let [previous, first] =
                    [around[1] - 1, around[1]].map(|index| &self.runs[places[index]]);
                let direction = |good| {
                    if (good == Way::Up) == (after > before) {
                        Direction::Better
                    } else {
                        Direction::Worse
                    }
                };
                found.push(Shift {
                    series: series.to_owned(),
                    figure: name,
                    run: first.run.clone(),
                    previous_run: previous.run.clone(),
                    unit: figure.unit(),
                    before,
                    after,
                    change_pct: (before > 0.0).then(|| (after / before - 1.0) * 100.0),
                    direction: figure.good_way().map(direction),
                    commits: (previous.commit != first.commit)
                        .then(|| [previous, first].map(|entry| entry.commit.clone())),
                    differences: compare::differences(&previous.stored, &first.stored),
                    place: places[around[1]],
                    label,
                });
            }
        }
        found
    }

    fn words(&self) -> String {
        let used = self.runs.iter().filter(|entry| entry.used).count();
        let of_runs = counted(used as u64, "run");
        let places: BTreeSet<_> = self.changes.iter().map(|shift| shift.place).collect();
        let longest =
            self.series().iter().map(|series| self.used(series).count()).max().unwrap_or(0);
        let found = match places
            .last()
            .and_then(|&last| self.changes.iter().find(|shift| shift.place == last))
        {
            Some(latest) => format!(
                "found {} in {of_runs}. The latest began with {}, where {}",
                counted(places.len() as u64, "lasting shift"),
                self.runs[latest.place].folder,
                latest.words()
            ),
            None if longest < 2 * shifts::LASTING => {
                format!(
                    "it is too early to tell a lasting shift from noise. That needs {} runs of the same load, and there are only {longest}",
                    2 * shifts::LASTING
                )
            }
            None => format!("no lasting shift was found in {of_runs}"),
        };
        let left_out = (self.runs.len() - used + self.unreadable.len()) as u64;
        let left_out = (left_out > 0)
            .then(|| format!("; {} had to be left out", counted(left_out, "other run")));
        found + &left_out.unwrap_or_default()
    }
}

impl Shift {
    pub fn words(&self) -> String {
        let change =
            self.change_pct.filter(|_| !matches!(self.unit, Unit::Percent | Unit::Boolean));
        let change = change.map_or(String::new(), |percent| format!(" ({percent:+.1}%)"));
        format!(
            "{} went from {} to {}{change}",
            self.label,
            self.unit.show(self.before),
            self.unit.show(self.after)
        )
    }
}

/// Gives each policy a series of its own, where a workload was run under several at once. Otherwise
/// a new policy is a change within the workload's series.
fn part_arms(runs: &mut [Entry]) {
    let mut policies = BTreeMap::<_, BTreeSet<_>>::new();
    for entry in runs.iter() {
        policies
            .entry((entry.series.clone(), entry.started_at))
            .or_default()
            .insert(entry.policy.clone());
    }
    let with_arms: BTreeSet<_> = policies
        .into_iter()
        .filter(|(_, all)| all.len() > 1)
        .map(|((series, _), _)| series)
        .collect();
    for entry in runs.iter_mut().filter(|entry| with_arms.contains(&entry.series)) {
        entry.series = format!("{} under {}", entry.series, entry.policy);
    }
}

/// A copy of a run would pass for a second measurement, and make the noise look smaller.
fn mark_duplicates(runs: &mut [Entry]) {
    let mut seen = HashMap::<_, String>::new();
    for entry in runs.iter_mut().filter(|entry| entry.used) {
        let first = seen
            .entry((entry.stored.header.id.clone(), entry.started_at))
            .or_insert(entry.folder.clone());
        if *first != entry.folder {
            entry.mark(MarkCode::Duplicate, format!("it is a copy of {first}"));
        }
    }
}
