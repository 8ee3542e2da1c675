//! A history as blocks.

use std::path::Path;

use super::advice::compare_command;
use super::page::{Block, Facts, Grid, NONE, NextStep, cell, under};
use crate::analysis::Figure;
use crate::console::excerpt;
use crate::history::{Entry, FIGURES, History, MarkCode, Shift};
use crate::units::counted;

/// A terminal gets this many of each series' latest runs, and this many of its figures.
const SHOWN_RUNS: usize = 30;
const SHOWN_FIGURES: usize = 3;
const SHOWN_DIFFERENCES: usize = 10;

pub fn blocks(history: &History) -> Vec<Block> {
    let mut blocks = vec![Block::Verdict(history.verdict.clone())];
    blocks.extend(next_step(history).map(Block::Next));
    for series in history.series() {
        blocks.extend([
            Block::Heading(format!("Runs of {series}")),
            Block::Facts(shifts(history, &series)),
            Block::Table(table(history, &series, [SHOWN_RUNS, SHOWN_FIGURES])),
            Block::Facts(marks(history, &series)),
        ]);
    }
    blocks.push(Block::Facts(unreadable(history)));
    blocks
}

/// Points to the two runs around the latest shift, if there is one.
pub fn next_step(history: &History) -> Option<NextStep> {
    let latest = history.changes.last()?;
    let earlier = history.used(&latest.series).filter(|&(place, _)| place < latest.place);
    let (_, before) = earlier.filter(|(_, entry)| entry.run == latest.previous_run).last()?;
    let [before, after] = [before, &history.runs[latest.place]];
    // A history sets runs of different lengths side by side, and `compare` does not.
    let is_alike = before.stored.workload.repeats == after.stored.workload.repeats;
    let command = compare_command(Path::new(&before.folder), Path::new(&after.folder));
    let words = "Look at what changed between the two runs on either side of the latest shift.";
    Some(NextStep::new(words, command.filter(|_| is_alike)))
}

pub fn runs_of<'a>(history: &'a History, series: &str) -> Vec<(usize, &'a Entry)> {
    history.runs.iter().enumerate().filter(|(_, entry)| entry.series == series).collect()
}

/// Lists the figures that the series knows: first those that shifted, then those that vary.
pub fn figures_of(history: &History, series: &str) -> Vec<(&'static str, &'static str)> {
    let runs = runs_of(history, series);
    let values = |name| runs.iter().filter_map(move |(_, entry)| Some(entry.figures.get(name)?.0));
    let mut known: Vec<_> =
        FIGURES.into_iter().filter(|&(name, _)| values(name).next().is_some()).collect();
    known.sort_by_key(|&(name, _)| {
        let has_shifted =
            history.changes.iter().any(|shift| shift.series == series && shift.figure == name);
        (!has_shifted, values(name).all(|value| Some(value) == values(name).next()))
    });
    known
}

pub fn show(name: &str, value: f64) -> String {
    Figure::named(name).map_or(NONE.to_owned(), |figure| figure.unit().show(value))
}

fn short(commit: &str) -> String {
    let (hash, state) = commit.split_at(commit.find('-').unwrap_or(commit.len()));
    hash.chars().take(7).chain(state.chars().take(6)).collect()
}

pub fn table(history: &History, series: &str, [most_runs, most_figures]: [usize; 2]) -> Grid {
    let (runs, mut figures) = (runs_of(history, series), figures_of(history, series));
    figures.truncate(most_figures);
    let row = |&(place, entry): &(usize, &Entry)| {
        let has_shift = history.changes.iter().any(|shift| shift.place == place);
        let marks = entry.marks.iter().map(|mark| mark.code.word());
        let marks: Vec<_> =
            has_shift.then(|| "SHIFT".to_owned()).into_iter().chain(marks).collect();
        let values = figures
            .iter()
            .map(|(name, _)| cell(entry.figures.get(name), |value| show(name, value.0)));
        [
            excerpt(&entry.run, 32),
            entry.started_at.format("%Y-%m-%d").to_string(),
            cell(entry.commit.as_deref(), short),
        ]
        .into_iter()
        .chain(values)
        .chain([cell((!marks.is_empty()).then_some(marks), |marks| marks.join(", "))])
        .collect()
    };
    let labels = figures.iter().map(|(_, label)| label.replacen(' ', "\n", 1));
    let head: Vec<_> = ["", "date", "commit"]
        .map(str::to_owned)
        .into_iter()
        .chain(labels)
        .chain(["marks".to_owned()])
        .collect();
    let hidden = runs.len().saturating_sub(most_runs);
    let which = if hidden > 0 {
        format!("the latest {most_runs} of {} runs", runs.len())
    } else {
        "each run".to_owned()
    };
    let rest =
        if most_figures < FIGURES.len() { "; --format html and csv have every figure" } else { "" };
    let title = format!(
        "The typical warm repeat of {which}{}{rest}",
        super::mark(runs.iter().any(|(_, entry)| entry.simulated))
    );
    Grid::new(title, &head, runs[hidden..].iter().map(row).collect())
}

pub fn shifts(history: &History, series: &str) -> Facts {
    let own: Vec<_> = history.changes.iter().filter(|shift| shift.series == series).collect();
    let at_one_run = |shifts: &[&Shift]| {
        let Shift { place, previous_run, commits, differences, .. } = shifts[0];
        let figures = shifts.iter().map(|shift| ("", shift.words()));
        let commits = commits.as_ref().map(|commits| {
            let [before, after] =
                commits.each_ref().map(|commit| commit.as_deref().map_or("none".to_owned(), short));
            format!("commit: {before} -> {after}")
        });
        let settings = differences.iter().take(SHOWN_DIFFERENCES).map(|one| {
            format!(
                "{}: {} -> {}",
                one.name,
                excerpt(&one.baseline, 60),
                excerpt(&one.candidate, 60)
            )
        });
        let more = differences.len().saturating_sub(SHOWN_DIFFERENCES) as u64;
        let more = (more > 0)
            .then(|| format!("and {}, which `compare` lists", counted(more, "more setting")));
        let mut changed: Vec<_> = commits.into_iter().chain(settings).chain(more).collect();
        if changed.is_empty() {
            changed.push(format!("nothing on record differs from {previous_run}: look at the machine, and at the runs just before and after"));
        }
        let heading = ("Shift", format!("at {}:", history.runs[*place].folder));
        [heading].into_iter().chain(figures).chain(under("Changed", changed)).collect::<Facts>()
    };
    own.chunk_by(|a, b| a.place == b.place).flat_map(at_one_run).collect()
}

/// Says for each kind of mark how many runs have it, whether they count, and why the latest has it.
pub fn marks(history: &History, series: &str) -> Facts {
    let runs = runs_of(history, series);
    let of_code = |code: MarkCode| {
        let marked = runs.iter().filter_map(|(_, entry)| {
            Some((entry, entry.marks.iter().find(|mark| mark.code == code)?))
        });
        let marked: Vec<_> = marked.collect();
        let (entry, mark) = marked.last()?;
        let runs = counted(marked.len() as u64, &format!("{} run", code.word()));
        Some(match marked.iter().any(|(entry, _)| entry.used) {
            true => ("Used", format!("{runs}; give --signers to use only runs that you trust")),
            false => {
                ("Left out", format!("{runs}. The latest is {}: {}", entry.folder, mark.message))
            }
        })
    };
    MarkCode::ALL.into_iter().filter_map(of_code).collect()
}

pub fn unreadable(history: &History) -> Facts {
    history.unreadable.iter().map(|why| ("Unreadable", why.clone())).collect()
}
