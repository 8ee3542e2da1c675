//! A comparison as blocks.

use super::page::{Block, Facts, Grid, NONE, cell};
use crate::analysis::Value;
use crate::compare::{Candidate, Changed, Comparison, DifferenceKind, Direction, Row};
use crate::units::{count, counted, figure};

pub fn blocks(comparison: &Comparison) -> Vec<Block> {
    let mut blocks = vec![Block::Verdict(comparison.verdict.clone())];
    for candidate in &comparison.candidates {
        blocks.extend([
            Block::Heading(format!("What differs: {} -> {}", comparison.baseline, candidate.name)),
            Block::Facts(differences(candidate)),
            Block::Table(figures(comparison, candidate)),
            Block::Facts(causes(candidate)),
            Block::Facts(prompts(candidate)),
            Block::Facts(callouts(candidate)),
        ]);
    }
    blocks.extend(overview(comparison).map(Block::Table));
    blocks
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
        let mut lines: Facts = found
            .map(|one| ("", format!("{}: {} -> {}", one.name, one.baseline, one.candidate)))
            .collect();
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

pub fn causes(candidate: &Candidate) -> Facts {
    candidate.causes.iter().map(|causes| ("Cause", causes.words.clone())).collect()
}

pub fn prompts(candidate: &Candidate) -> Facts {
    const SHOWN: usize = 10;
    let Some(changes) = &candidate.prompts else { return Facts::new() };
    let (lost, gained) = (changes.right_to_wrong, changes.wrong_to_right);
    let chance = match changes.chance * 100.0 {
        ..0.1 => "under 0.1".to_owned(),
        percent => figure(percent),
    };
    let judged = match changes.direction {
        _ if lost + gained == 0 => String::new(),
        Some(Direction::Worse) => {
            format!(". That is clearly worse: chance alone does it {chance}% of the time")
        }
        Some(Direction::Better) => {
            format!(". That is clearly better: chance alone does it {chance}% of the time")
        }
        None => ". That is no clear change".to_owned(),
    };
    let counts = format!(
        "of {}, {} went from right to wrong and {} from wrong to right{judged}",
        counted(changes.compared, "prompt"),
        count(lost),
        count(gained)
    );
    let line = |one: &Changed| {
        let [before, after] =
            [one.baseline, one.candidate].map(|own| format!("{} of {}", own.passed, own.checked));
        let texts = [
            ("", &one.text),
            ("It was answered ", &one.baseline_answer),
            ("It is now answered ", &one.candidate_answer),
        ];
        let texts = texts
            .into_iter()
            .filter_map(|(lead, text)| Some(format!(". {lead}\"{}\"", text.as_ref()?)));
        format!(
            "prompt {} passed {before}, and now {after}{}",
            one.prompt,
            texts.collect::<String>()
        )
    };
    let mut facts = vec![("Prompts", counts)];
    for (label, listed, all) in
        [("Now wrong", &changes.now_wrong, lost), ("Now right", &changes.now_right, gained)]
    {
        let more = (all > SHOWN as u64)
            .then(|| format!("and {} more, which --format json lists", count(all - SHOWN as u64)));
        let lines = listed.iter().take(SHOWN).map(line).chain(more);
        facts.extend([label].into_iter().chain(std::iter::repeat("")).zip(lines));
    }
    let first = changes.now_wrong.iter().chain(&changes.now_right).next();
    facts.extend(
        first.filter(|one| one.text.is_none()).map(|_| {
            ("", "run with --store-text to see the prompts and the answers here".to_owned())
        }),
    );
    facts
}

pub fn callouts(candidate: &Candidate) -> Facts {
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

pub fn figures(comparison: &Comparison, candidate: &Candidate) -> Grid {
    let row = |row: &Row| {
        vec![
            row.label.clone(),
            value(row, row.baseline),
            value(row, row.candidate),
            cell(row.change, |change| change.words()),
            cell(row.change.and_then(|change| change.interval_words()), |words| words),
            direction(row).to_owned(),
        ]
    };
    let title = format!(
        "The typical warm repeat (`report` pools the repeats instead); percentiles rank unanswered \
         calls last{}",
        super::mark(comparison.simulated)
    );
    let head = ["", &comparison.baseline, &candidate.name, "change", "90% interval", "clearly"];
    Grid::new(title, &head, candidate.figures.iter().map(row).collect())
}

/// Builds one table of all arms. Returns `None` unless there are several candidates.
pub fn overview(comparison: &Comparison) -> Option<Grid> {
    let [first, _, ..] = &comparison.candidates[..] else { return None };
    let row = |row: &Row| {
        let others = comparison.candidates.iter().map(|one| one.row(&row.figure));
        let others = others.map(|other| cell(other, |row| value(row, row.candidate)));
        [row.label.clone(), value(row, row.baseline)].into_iter().chain(others).collect()
    };
    let head: Vec<_> =
        [""].into_iter().chain(comparison.arms.iter().map(|(name, _)| name.as_str())).collect();
    let title = format!("All arms{}", super::mark(comparison.simulated));
    Some(Grid::new(title, &head, first.figures.iter().map(row).collect()))
}
