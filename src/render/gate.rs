//! The gate's answer as blocks, and as JUnit XML.

use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use super::page::{Block, Facts, Grid, cell};
use crate::analysis::{Change, Finding, Value};
use crate::console::inert;
use crate::error::{Error, Result};
use crate::gate::{Gate, Ruling, Side};

const CLAMPED: &str =
    "a pair's ratio was endless or zero, so the change is no estimate of its size";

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
    let interval = if gate.sequential { "90% interval,\nover all looks" } else { "90% interval" };
    let head = ["", "result", "baseline", "run", "change", interval];
    let details = gate.limits.iter().flat_map(|ruling| {
        let lines = details(ruling);
        let heading = (!lines.is_empty()).then(|| ("Limit", name(ruling)));
        heading.into_iter().chain(lines.into_iter().map(|line| ("", line)))
    });
    let notes = gate.notes.iter().map(|note| ("Note", note.clone()));
    let causes = gate.causes.iter().map(|causes| ("Cause", causes.words.clone()));
    let next = gate.next_run.as_ref();
    let next_words = next.map(|next| ("Next", next.words.clone()));
    vec![
        Block::Verdict(gate.verdict.clone()),
        Block::Table(Grid::new(title, &head, gate.limits.iter().map(row).collect())),
        Block::Facts(causes.chain(details).chain(notes).chain(next_words).collect::<Facts>()),
        Block::Drawing(next.map(|next| next.command.clone()).unwrap_or_default()),
    ]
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
    let show = |values: &[Value]| {
        values.iter().map(|value| ruling.unit.show(value.0)).collect::<Vec<_>>().join("; ")
    };
    let sides = [("baseline", &ruling.baseline), ("run", &ruling.candidate)].into_iter();
    let sides = sides.filter_map(|(name, side)| Some((name, &side.as_ref()?.repeats)));
    let values = sides
        .filter(|(_, repeats)| repeats.len() > 1)
        .map(|(name, repeats)| format!("{name} by repeat: {}", show(repeats)));
    let clamped = change(ruling).filter(|change| change.clamped).map(|_| format!("* {CLAMPED}"));
    ruling.reasons.iter().cloned().chain(values).chain(clamped).collect()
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
