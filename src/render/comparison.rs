//! A comparison as blocks.

use super::advice::{self, after_comparison};
use super::page::{Block, Facts, Grid, NONE, cell, under};
use crate::analysis::{Measured, Unit, Value, sentence};
use crate::compare::{
    Candidate, Changed, Comparison, Difference, DifferenceKind, Direction, PromptChanges, Row,
};
use crate::units::{count, counted, figure};

/// These figures come first if the load has a surge or a fault.
const OF_A_STORM: [&str; 10] = [
    "recovered",
    "timely",
    "failed",
    "timely_per_hour",
    "amplification",
    "wasted",
    "ttft.p95",
    "e2e.p50",
    "e2e.p95",
    "quality",
];
/// These come first under any other load.
const OF_SPEED_AND_QUALITY: [&str; 14] = [
    "timely",
    "failed",
    "completed_per_hour",
    "output_tokens_per_s",
    "output_tokens_per_s_per_user",
    "ttft.p50",
    "ttft.p95",
    "e2e.p50",
    "e2e.p95",
    "quality",
    "answer_tokens",
    "gpu_memory",
    "joules_per_output_token",
    "cost_per_million_output_tokens",
];
/// The top of a comparison names this many differences, if their values are no longer than this.
const MOST_NAMED: usize = 5;
const LONGEST_NAMED_VALUE: usize = 40;
pub const SHOWN_PROMPTS: usize = 10;
pub const NO_TEXT: &str =
    "prompts are numbered from 0. Run both with --store-text to see their text and answers here";
const WIDENED: &str =
    "* This interval includes zero only because some repeats gained far more than others.";

pub fn blocks(comparison: &Comparison) -> Vec<Block> {
    let mut blocks = vec![Block::Verdict(comparison.verdict.clone())];
    let pair = |candidate: &Candidate| format!("{} -> {}", comparison.baseline, candidate.name);
    let has_several = comparison.candidates.len() > 1;
    for (candidate, side) in comparison.sides() {
        blocks.extend(has_several.then(|| Block::Heading(pair(candidate))));
        blocks.extend([
            Block::Facts(causes(comparison, candidate, side)),
            Block::Next(after_comparison(comparison, candidate, side.run)),
            Block::Facts(callouts(candidate)),
            Block::Table(main_figures(comparison, candidate, side)),
            Block::Facts(prompts(candidate)),
        ]);
    }
    blocks.extend(overview(comparison).map(Block::Table));
    for (candidate, side) in comparison.sides() {
        blocks.extend([
            Block::Table(other_figures(comparison, candidate, side)),
            Block::Heading(format!("What differs: {}", pair(candidate))),
            Block::Facts(differences(candidate)),
        ]);
    }
    blocks
}

fn change_of(one: &Difference) -> String {
    format!("{}: {} -> {}", one.name, one.baseline, one.candidate)
}

/// Names the differences that a person can take in at a glance, and counts the others.
fn main_differences(comparison: &Comparison, candidate: &Candidate, side: &Measured) -> String {
    let all = &candidate.differences;
    let is_policy = |one: &&Difference| one.kind == DifferenceKind::Policy;
    let [before, after] = [&comparison.arms[0].1, side].map(|side| &side.run.policy.name);
    let of_policy = all.iter().filter(is_policy).count();
    let is_another_policy = before != after && of_policy > 1;
    let is_brief = |one: &&Difference| {
        let is_hash = ["prompts.content", "quality.checks", "tokenizer.fingerprint"]
            .iter()
            .any(|name| one.name.ends_with(name));
        let is_short =
            |value: &String| value.len() <= LONGEST_NAMED_VALUE && !value.starts_with("sha256:");
        !is_hash && is_short(&one.baseline) && is_short(&one.candidate)
    };
    let others = all.iter().filter(|one| !(is_another_policy && is_policy(one)));
    let named: Vec<_> = others.clone().filter(is_brief).take(MOST_NAMED).map(change_of).collect();
    let unnamed = (others.count() - named.len()) as u64;
    let policy = is_another_policy.then(|| format!("policy: {before} -> {after}"));
    let mut parts: Vec<_> = policy.into_iter().chain(named).collect();
    match (unnamed, parts.is_empty()) {
        (0, true) => parts.push("nothing that the runs recorded".to_owned()),
        (0, false) => {}
        (_, true) => parts.push(format!("{}, listed at the end", counted(unnamed, "setting"))),
        (_, false) => parts.push(format!("and {} more, listed at the end", count(unnamed))),
    }
    parts.join("; ")
}

pub fn differences(candidate: &Candidate) -> Facts {
    let kinds = [
        (DifferenceKind::Policy, "Policy"),
        (DifferenceKind::Pin, "Pin"),
        (DifferenceKind::Workload, "Workload"),
        (DifferenceKind::Machine, "Machine"),
        (DifferenceKind::Simulation, "Simulation"),
    ];
    let of_kind = |(kind, label): (DifferenceKind, &'static str)| -> Facts {
        let found = candidate.differences.iter().filter(|one| one.kind == kind);
        let mut lines: Facts = found.map(|one| ("", change_of(one))).collect();
        if kind == DifferenceKind::Pin && !candidate.unknown.is_empty() {
            let same = if lines.is_empty() { "the same where known; " } else { "" };
            lines.push(("", format!("{same}neither run knows {}", candidate.unknown.join(", "))));
        }
        match lines.first_mut() {
            Some(first) => first.0 = label,
            None if kind == DifferenceKind::Simulation => {}
            None => lines.push((label, "the same".to_owned())),
        }
        lines
    };
    kinds.into_iter().flat_map(of_kind).collect()
}

/// Says what was changed, why a run did not recover, and why the latency moved.
pub fn causes(comparison: &Comparison, candidate: &Candidate, side: &Measured) -> Facts {
    let sides = [(&comparison.baseline, &comparison.arms[0].1), (&candidate.name, side)];
    let collapses = sides.into_iter().filter_map(|(name, Measured { run, summary, .. })| {
        let (_, cause) = advice::cause(run, summary).pop()?;
        let has_collapsed = summary.recovery.as_ref()?.recovered == Some(false);
        has_collapsed.then(|| format!("The run {name} did not recover. {cause}"))
    });
    let latency = candidate.causes.iter().map(|causes| sentence(&causes.words, false));
    let changed = ("Differs", main_differences(comparison, candidate, side));
    collapses.chain(latency).map(|words| ("Cause", words)).chain([changed]).collect()
}

pub fn prompt_counts(changes: &PromptChanges) -> String {
    let (lost, gained) = (changes.right_to_wrong, changes.wrong_to_right);
    let chance = match changes.chance * 100.0 {
        ..0.1 => "under 0.1".to_owned(),
        percent => figure(percent),
    };
    let judged = match changes.direction {
        _ if lost + gained == 0 => String::new(),
        Some(Direction::Worse) => {
            format!(". That is clearly worse: luck would give such a split {chance}% of the time")
        }
        Some(Direction::Better) => {
            format!(". That is clearly better: luck would give such a split {chance}% of the time")
        }
        None => ". That is no clear change".to_owned(),
    };
    format!(
        "of {}, {} went from right to wrong and {} from wrong to right{judged}",
        counted(changes.compared, "prompt"),
        count(lost),
        count(gained)
    )
}

fn prompts(candidate: &Candidate) -> Facts {
    let Some(changes) = &candidate.prompts else { return Facts::new() };
    let (lost, gained) = (changes.right_to_wrong, changes.wrong_to_right);
    let line = |one: &Changed| {
        let [before, after] =
            [one.baseline, one.candidate].map(|own| format!("{} of {}", own.passed, own.checked));
        let texts = [
            ("Prompt: ", &one.text),
            ("Before: ", &one.baseline_answer),
            ("Now: ", &one.candidate_answer),
        ];
        let texts = texts
            .into_iter()
            .filter_map(|(lead, text)| Some(format!(". {lead}\"{}\"", text.as_ref()?)));
        format!(
            "prompt {} was answered right {before} times, and now {after}{}",
            one.prompt,
            texts.collect::<String>()
        )
    };
    let mut facts = vec![("Prompts", prompt_counts(changes))];
    for (label, listed, all) in
        [("Now wrong", &changes.now_wrong, lost), ("Now right", &changes.now_right, gained)]
    {
        let more = (all > SHOWN_PROMPTS as u64).then(|| {
            format!("and {} more, which --format json lists", count(all - SHOWN_PROMPTS as u64))
        });
        let lines = listed.iter().take(SHOWN_PROMPTS).map(line).chain(more);
        facts.extend(under(label, lines));
    }
    let first = changes.now_wrong.iter().chain(&changes.now_right).next();
    facts.extend(first.filter(|one| one.text.is_none()).map(|_| ("", NO_TEXT.to_owned())));
    facts
}

fn callouts(candidate: &Candidate) -> Facts {
    candidate.callouts.iter().map(|callout| ("Caution", callout.message.clone())).collect()
}

pub fn value(row: &Row, value: Option<Value>) -> String {
    value.map_or("unknown".to_owned(), |value| row.unit.show(value.0))
}

pub fn direction(row: &Row) -> &'static str {
    match row.direction {
        Some(Direction::Better) => "better",
        Some(Direction::Worse) => "worse",
        None => NONE,
    }
}

/// A figure that is worse, or may be, is never left to the second table.
fn is_main(row: &Row, side: &Measured) -> bool {
    let (name, is_storm) = (row.figure.as_str(), side.summary.is_storm());
    let suits_load = match is_storm {
        true => {
            OF_A_STORM.contains(&name)
                || name.starts_with("timely{")
                || name.starts_with("completed{")
        }
        false => OF_SPEED_AND_QUALITY.contains(&name),
    };
    suits_load || row.may_be_worse || row.direction == Some(Direction::Worse)
}

pub fn main_figures(comparison: &Comparison, candidate: &Candidate, side: &Measured) -> Grid {
    let subject = if side.summary.is_storm() { "The storm" } else { "Speed and quality" };
    let title = format!("{subject}, in the typical warm repeat");
    figures(comparison, candidate, &title, |row| is_main(row, side))
}

pub fn other_figures(comparison: &Comparison, candidate: &Candidate, side: &Measured) -> Grid {
    let title = "Other figures of the typical warm repeat";
    figures(comparison, candidate, title, |row| !is_main(row, side))
}

fn figures(
    comparison: &Comparison,
    candidate: &Candidate,
    title: &str,
    is_shown: impl Fn(&&Row) -> bool,
) -> Grid {
    let shown = || candidate.figures.iter().filter(&is_shown);
    let row = |row: &Row| {
        let interval = row.change.and_then(|change| change.interval_words());
        vec![
            row.label.clone(),
            value(row, row.baseline),
            value(row, row.candidate),
            cell(row.change, |change| change.words()),
            cell(interval, |words| words + if has_widened_interval(row) { "*" } else { "" }),
            direction(row).to_owned(),
        ]
    };
    let title = format!("{title}{}", super::mark(comparison.simulated));
    let head = ["", &comparison.baseline, &candidate.name, "change", "90% interval", "clearly"];
    let mut grid = Grid::new(title, &head, shown().map(row).collect());
    grid.notes.extend(shown().any(has_widened_interval).then_some(WIDENED));
    grid
}

/// Says whether a gain is clear although its interval includes no change at all.
fn has_widened_interval(row: &Row) -> bool {
    let Some(change) = row.change.filter(|_| row.direction == Some(Direction::Better)) else {
        return false;
    };
    let unchanged = if row.unit == Unit::Percent { 0.0 } else { 1.0 };
    change.interval.is_some_and(|[low, high]| low < unchanged && unchanged < high)
}

/// Builds one table of all runs. Returns `None` unless there are several candidates.
pub fn overview(comparison: &Comparison) -> Option<Grid> {
    let [first, _, ..] = &comparison.candidates[..] else { return None };
    let row = |row: &Row| {
        let others = comparison.candidates.iter().map(|one| one.row(&row.figure));
        let others = others.map(|other| cell(other, |row| value(row, row.candidate)));
        [row.label.clone(), value(row, row.baseline)].into_iter().chain(others).collect()
    };
    let head: Vec<_> =
        [""].into_iter().chain(comparison.arms.iter().map(|(name, _)| name.as_str())).collect();
    let title = format!("All runs side by side{}", super::mark(comparison.simulated));
    let main = first.figures.iter().filter(|row| is_main(row, &comparison.arms[1].1));
    Some(Grid::new(title, &head, main.map(row).collect()))
}
