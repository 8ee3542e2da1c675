//! Every output format: text for a terminal, Markdown, HTML, JSON, CSV, JUnit XML, Prometheus text
//! and OTLP.

mod advice;
mod arms;
pub mod checkup;
pub mod comparison;
pub mod csv;
mod facts;
pub mod fit;
pub mod found;
pub mod gate;
pub mod history;
pub mod html;
mod layout;
pub mod learned;
mod markdown;
pub mod otlp;
mod page;
mod policy;
pub mod prometheus;
pub mod retest;
mod tables;
mod timeline;
mod traffic;

use serde::Serialize;

pub use arms::side_by_side;
pub use layout::{labelled, text};
pub use policy::policy;

use crate::analysis::Summary;
use crate::console::{excerpt, inert};
use crate::pin::{Field, Pin};
use crate::record::Run;
use crate::terms::Warning;
use advice::Folder;
use page::{Block, NextStep};

pub fn report(run: &Run, summary: &Summary) -> Vec<Block> {
    report_with(run, summary, Some(advice::after_run(run, summary, Folder::AsGiven)))
}

/// Leaves out the next step, which for one of several arms is to compare them.
pub fn report_of_arm(run: &Run, summary: &Summary) -> Vec<Block> {
    report_with(run, summary, None)
}

fn report_with(run: &Run, summary: &Summary, next: Option<NextStep>) -> Vec<Block> {
    let answer =
        [Block::Verdict(summary.verdict.clone()), Block::Facts(advice::cause(run, summary))];
    let [main_table, other_table] = tables::by_relevance(run, summary);
    let details = [
        traffic::clients(summary),
        main_table,
        Block::Drawing(timeline::draw(summary)),
        other_table,
        traffic::parts(summary),
        tables::tokens(summary),
        tables::time_spent(summary),
        tables::server_means(summary),
        tables::percentiles(summary),
        tables::quality(summary),
        Block::Facts(facts::findings(summary)),
        Block::Facts(facts::set_up(run, summary)),
    ];
    answer.into_iter().chain(next.map(Block::Next)).chain(details).collect()
}

/// Lists the warnings inside the report, for formats that are read without standard error.
pub fn warnings(summary: &Summary) -> Block {
    let fact = |warning: &Warning| ("Warning", format!("{}: {}", warning.code, warning.message));
    Block::Facts(summary.warnings.iter().map(fact).collect())
}

/// Renders a short report: the verdict, its cause, the policy, the retries and the timeline.
pub fn brief(run: &Run, summary: &Summary) -> String {
    let policy = policy(&run.policy, &run.workload);
    let facts = [advice::cause(run, summary), policy, facts::storm(&summary.warm)].concat();
    text(&[
        Block::Verdict(summary.verdict.clone()),
        Block::Facts(facts),
        Block::Drawing(timeline::draw(summary)),
    ])
}

pub fn markdown(blocks: &[Block]) -> String {
    inert(&markdown::page(blocks))
}

pub fn json(result: &impl Serialize) -> String {
    inert(&serde_json::to_string_pretty(result).expect("every key of a result is text")) + "\n"
}

/// Returns the suffix of every title, so that no part of a simulated report can be quoted as real.
fn mark(is_simulated: bool) -> &'static str {
    if is_simulated { " (simulated)" } else { "" }
}

pub fn pin(pin: &Pin) -> String {
    let line = |(name, field): (String, &Field)| match field.source_name() {
        Some(source) => (name, format!("{} ({source})", excerpt(&field.to_string(), 55))),
        None => (name, field.to_string()),
    };
    labelled(&pin.fields().map(line).collect::<Vec<_>>())
}
