//! The gate's answer as blocks, and as JUnit XML.

use std::path::Path;

use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use super::advice::{compare_command, report_command};
use super::page::{Block, Facts, Grid, NextStep, cell, under};
use crate::analysis::{Change, Finding, Value, sentence};
use crate::console::inert;
use crate::error::{Error, Result};
use crate::gate::{Gate, Ruling, Side};

const CLAMPED: &str = "one side had no answer or a zero in some repeat, so the change shows a direction and not a size";

pub fn blocks(gate: &Gate) -> Vec<Block> {
    let row = |ruling: &Ruling| {
        let typical =
            |side: &Option<_>| cell(side.as_ref(), |side: &Side| ruling.unit.show(side.typical.0));
        vec![
            name(ruling),
            word(ruling.result).to_owned(),
            typical(&ruling.baseline),
            typical(&ruling.candidate),
            cell(change(ruling), |change| change.words() + if change.clamped { "*" } else { "" }),
            cell(change(ruling).and_then(Change::interval_words), |words| words),
        ]
    };
    let title = format!("The typical repeat of {}", subject(gate));
    let interval = if gate.sequential { "90% interval,\nfor early stops" } else { "90% interval" };
    let head = ["", "result", "baseline", "run", "change", interval];
    let details = gate.limits.iter().flat_map(|ruling| {
        // The reasons of the other limits are among the causes.
        let reasons = ruling.reasons.iter().filter(|_| ruling.result == Finding::Pass).cloned();
        let lines: Vec<_> = reasons.chain(values(ruling)).collect();
        under("Limit", (!lines.is_empty()).then(|| name(ruling)).into_iter().chain(lines))
    });
    let notes = gate.notes.iter().map(|note| ("Note", note.clone()));
    let answer = [Block::Verdict(gate.verdict.clone()), Block::Facts(causes(gate))];
    let evidence = [
        Block::Table(Grid::new(title, &head, gate.limits.iter().map(row).collect())),
        Block::Facts(notes.chain(details).collect()),
    ];
    answer.into_iter().chain(next_step(gate).map(Block::Next)).chain(evidence).collect()
}

/// Says for each limit that did not pass what was measured, and why that is no pass.
fn causes(gate: &Gate) -> Facts {
    let cause = |ruling: &Ruling| {
        let label = if ruling.result == gate.result { "Cause" } else { "Also" };
        (label, sentence(&ruling.why_unmet(), false))
    };
    let unmet = gate.limits.iter().filter(|ruling| ruling.result != Finding::Pass).map(cause);
    let latency = gate.causes.iter().map(|causes| ("Cause", sentence(&causes.words, false)));
    unmet.chain(latency).collect()
}

fn next_step(gate: &Gate) -> Option<NextStep> {
    let run = Path::new(&gate.run);
    Some(match (gate.result, &gate.next_run, &gate.baseline) {
        (Finding::Pass, ..) => return None,
        (_, Some(next), _) => NextStep::new(&next.words, Some(next.command.clone())),
        (Finding::Inconclusive, None, _) => NextStep::new(
            "This is not a pass. Deal with each cause above, and gate a new run.",
            None,
        ),
        (Finding::Fail, None, Some(baseline)) => NextStep::new(
            "See what differs from the baseline, and which other figures moved.",
            compare_command(Path::new(baseline), run),
        ),
        (Finding::Fail, None, None) => {
            NextStep::new("See where the run's time and calls went.", report_command(run))
        }
    })
}

fn subject(gate: &Gate) -> String {
    let against = gate.baseline.as_ref().map(|baseline| format!(", against {baseline}"));
    format!("{}{}{}", gate.run, against.unwrap_or_default(), super::mark(gate.simulated))
}

fn name(ruling: &Ruling) -> String {
    format!("{}{}", ruling.limit, if ruling.implied { " (added)" } else { "" })
}

/// Returns the change to show. There is none if both sides went unanswered in every repeat.
fn change(ruling: &Ruling) -> Option<Change> {
    let is_lost = |side: &Option<Side>| {
        side.iter().flat_map(|side| &side.repeats).all(|value| value.0.is_infinite())
    };
    ruling.change.filter(|_| !(is_lost(&ruling.baseline) && is_lost(&ruling.candidate)))
}

fn word(finding: Finding) -> &'static str {
    match finding {
        Finding::Pass => "pass",
        Finding::Inconclusive => "inconclusive",
        Finding::Fail => "FAIL",
    }
}

/// Lists a ruling's reasons and the values behind it, so that a reader can check it by hand.
fn details(ruling: &Ruling) -> Vec<String> {
    [ruling.reasons.clone(), values(ruling)].concat()
}

fn values(ruling: &Ruling) -> Vec<String> {
    let show = |values: &[Value]| {
        values.iter().map(|value| ruling.unit.show(value.0)).collect::<Vec<_>>().join("; ")
    };
    let sides = [("baseline", &ruling.baseline), ("run", &ruling.candidate)].into_iter();
    let sides = sides.filter_map(|(name, side)| Some((name, &side.as_ref()?.repeats)));
    let values = sides
        .filter(|(_, repeats)| repeats.len() > 1)
        .map(|(name, repeats)| format!("{name} by repeat: {}", show(repeats)));
    let clamped = change(ruling).filter(|change| change.clamped).map(|_| format!("* {CLAMPED}"));
    values.chain(clamped).collect()
}

/// Writes JUnit XML. A missed limit is a failure and an undecided one is an error, so that neither
/// shows as green.
pub fn junit(gate: &Gate) -> Result<String> {
    let mut suite = TestSuite::new(inert(&format!("stormgauge gate {}", subject(gate))));
    for ruling in &gate.limits {
        let mut status = match ruling.result {
            Finding::Pass => TestCaseStatus::success(),
            Finding::Fail => TestCaseStatus::non_success(NonSuccessKind::Failure),
            Finding::Inconclusive => TestCaseStatus::non_success(NonSuccessKind::Error),
        };
        let found = ruling.candidate.as_ref().map(|side| ruling.unit.show(side.typical.0));
        let size = change(ruling).map(|change| format!("a change of {}", change.words()));
        let interval = change(ruling).and_then(Change::interval_words);
        let interval = interval.map(|words| format!("90% interval {words}"));
        let parts = [found, size, interval, ruling.reasons.first().cloned()];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        let (message, details) = (inert(&parts.join(", ")), inert(&details(ruling).join("\n")));
        status.set_type(word(ruling.result).to_lowercase());
        status.set_message(&message).set_description(&details);
        let mut case = TestCase::new(inert(&name(ruling)), status);
        case.set_classname("stormgauge.gate").set_system_out(format!("{message}\n{details}"));
        suite.add_test_case(case);
    }
    suite.set_system_out(inert(&format!("{}\n{}", gate.verdict, gate.notes.join("\n"))));
    let mut report = Report::new("stormgauge");
    let xml = report.add_test_suite(suite).to_string();
    xml.map_err(|cause| Error::failed(format!("cannot write JUnit XML: {cause}")))
}
