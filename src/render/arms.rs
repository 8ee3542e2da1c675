//! The arms of one run, side by side.

use super::layout::text;
use super::page::{Block, Grid};
use crate::analysis::{Stats, Summary};
use crate::units::{figure, share};

pub fn side_by_side(arms: &[(String, Summary)]) -> String {
    let verdicts: Vec<_> =
        arms.iter().map(|(name, summary)| format!("{name} {}", outcome(summary))).collect();
    let is_simulated = arms.iter().any(|(_, summary)| summary.simulated);
    let sentence =
        format!("{}: {}.", if is_simulated { "Simulated" } else { "In all" }, verdicts.join("; "));
    let head = [
        "",
        "completed\nin all",
        "timely\nin all",
        "completed\nin surge",
        "completed\nafter",
        "timely\nafter",
        "executions\na call",
        "of them\nwasted",
    ];
    let mut rows = Vec::new();
    for (name, summary) in arms {
        let surge = summary.recovery.as_ref().and_then(|recovery| {
            summary.phases.iter().position(|(name, _)| Some(name) == recovery.surge.as_ref())
        });
        let phases: Vec<&Stats> = summary.phases.iter().map(|(_, stats)| stats).collect();
        let (during, after) =
            surge.map_or((&[][..], &[][..]), |at| (&phases[at..=at], &phases[at + 1..]));
        let of = |groups: &[&Stats], part_and_whole: fn(&Stats) -> [u64; 2]| {
            let sum = |index: usize| groups.iter().map(|stats| part_and_whole(stats)[index]).sum();
            share(sum(0), sum(1))
        };
        let completed = |stats: &Stats| [stats.completed, stats.calls];
        let timely = |stats: &Stats| [stats.timely.unwrap_or(0), stats.with_deadline];
        let warm = &summary.warm;
        let after_faults = summary.recovery.as_ref().filter(|_| !summary.faults.is_empty());
        let after_faults = after_faults.map(|one| share(one.timely_after[0], one.timely_after[1]));
        rows.push(vec![
            name.clone(),
            of(&[warm], completed),
            of(&[warm], timely),
            of(during, completed),
            of(after, completed),
            after_faults.unwrap_or_else(|| of(after, timely)),
            warm.amplification.map_or("-".to_owned(), figure),
            warm.storm.wasted_share().unwrap_or("-".to_owned()),
        ]);
    }
    text(&[Block::Verdict(sentence), Block::Table(Grid::new("", &head, rows))])
}

fn outcome(summary: &Summary) -> String {
    let warm = &summary.warm;
    match (summary.recovery.as_ref().and_then(|recovery| recovery.words()), warm.timely) {
        _ if !summary.complete => "is incomplete".to_owned(),
        (Some(words), _) => words,
        (None, Some(timely)) => format!("met {} of deadlines", share(timely, warm.with_deadline)),
        (None, None) => format!("completed {} of calls", share(warm.completed, warm.calls)),
    }
}
