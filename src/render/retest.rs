//! The retest triggers of one run, or of a whole archive, as blocks.

use std::collections::BTreeMap;

use super::page::{Block, Facts, Grid, NextStep};
use crate::archive::retest::TriggerState;
use crate::archive::review::{Review, Reviewed};

pub fn blocks(review: &Review) -> Vec<Block> {
    let mut blocks = vec![Block::Verdict(review.verdict.clone())];
    blocks.extend(next_step(review).map(Block::Next));
    if let ([only], []) = (&review.runs[..], &review.unreadable[..]) {
        blocks.push(Block::Facts(every_trigger(only)));
        return blocks;
    }
    let row = |run: &Reviewed| {
        let simulated = super::mark(run.simulated);
        let incomplete = if run.complete { "" } else { " (incomplete)" };
        let [signature, due] =
            [run.has_signature, run.due].map(|is| if is { "yes" } else { "no" }.to_owned());
        let signature = run.changed_since_signing.as_ref().map_or(signature, |_| "broken".into());
        let dates = [run.started_at, run.retest_by].map(|time| time.date_naive().to_string());
        [[format!("{}{simulated}{incomplete}", run.run)].as_slice(), &dates, &[signature, due]]
            .concat()
    };
    let head = ["", "run on", "good until", "has a\nsignature", "retest\ndue"];
    blocks.push(Block::Table(Grid::new("", &head, review.runs.iter().map(row).collect())));
    for run in &review.runs {
        let about = [
            ("Tested", format!("{} under {}", run.model, run.policy)),
            ("Result", run.verdict.clone()),
        ];
        let unchecked = run.names(|trigger| !trigger.unchecked.is_empty());
        let unchecked = (!unchecked.is_empty())
            .then(|| ("Not checked", format!("{unchecked} (wholly or in part)")));
        blocks.push(Block::Heading(run.run.clone()));
        blocks.push(Block::Facts(
            about.into_iter().chain(changed(run)).chain(fired(run)).chain(unchecked).collect(),
        ));
    }
    let unreadable = review.unreadable.iter().map(|why| ("Unreadable", why.clone()));
    blocks.push(Block::Facts(unreadable.collect()));
    blocks
}

fn next_step(review: &Review) -> Option<NextStep> {
    let reasons = review.runs.iter().flat_map(|run| &run.triggers).flat_map(|one| &one.unchecked);
    let words = match review.due {
        true => "Do not rely on an outdated result. Run its workload again on today's server.",
        false if reasons.into_iter().any(|why| why.contains("give --")) => {
            "To check more, describe today's set-up with --url, --workload, --policy or --traffic."
        }
        false => return None,
    };
    Some(NextStep::new(words, None))
}

fn changed(run: &Reviewed) -> Option<(&'static str, String)> {
    run.changed_since_signing.clone().map(|words| ("Changed", words))
}

fn fired(run: &Reviewed) -> Facts {
    let changes = run.triggers.iter().flat_map(|trigger| {
        trigger.fired.iter().map(move |words| ("Outdated", format!("{}: {words}", trigger.name)))
    });
    changes.collect()
}

fn every_trigger(run: &Reviewed) -> Facts {
    let holding = run.triggers.iter().filter(|trigger| trigger.state == TriggerState::Holds);
    let holding = holding.map(|trigger| ("Holds", format!("{}: {}", trigger.name, trigger.tested)));
    let mut by_reason: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for trigger in &run.triggers {
        let part = if trigger.state == TriggerState::Unchecked { "" } else { " in part" };
        for why in &trigger.unchecked {
            by_reason.entry(why).or_default().push(format!("{}{part}", trigger.name));
        }
    }
    let unchecked = by_reason
        .into_iter()
        .map(|(why, names)| ("Not checked", format!("{}: {why}", names.join(", "))));
    let incomplete = (!run.complete).then(|| ("Result", run.verdict.clone()));
    let doubts = incomplete.into_iter().chain(changed(run));
    doubts.chain(fired(run)).chain(holding).chain(unchecked).collect()
}
