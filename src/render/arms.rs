//! The arms of one run, side by side.

use super::layout::text;
use super::page::{Block, Grid};
use super::{mark, tables};
use crate::analysis::{Stats, Summary};
use crate::units::{figure, share};

pub fn side_by_side(arms: &[(String, Summary)]) -> String {
    let verdicts: Vec<_> = arms.iter().map(|(name, summary)| outcome(name, summary)).collect();
    let is_simulated = arms.iter().any(|(_, summary)| summary.simulated);
    let sentence =
        format!("{}: {}.", if is_simulated { "Simulated" } else { "Result" }, verdicts.join("; "));
    let is_storm = arms.iter().any(|(_, summary)| summary.is_storm());
    let speeds: Vec<_> = arms.iter().map(|(name, summary)| (name.clone(), &summary.warm)).collect();
    let storm = is_storm.then(|| storm(arms, is_simulated));
    let tables = storm.into_iter().chain([tables::speed(&speeds, is_simulated)]);
    text(&[Block::Verdict(sentence)].into_iter().chain(tables).collect::<Vec<_>>())
}

fn storm(arms: &[(String, Summary)], is_simulated: bool) -> Block {
    let head = [
        "",
        "completed\nin all",
        "timely\nin all",
        "completed\nin surge",
        "completed\nafter",
        "timely\nafter",
        "requests\nper call",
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
    let title = format!("The storm; a timely call met the deadline{}", mark(is_simulated));
    Block::Table(Grid::new(title, &head, rows))
}

fn outcome(name: &str, summary: &Summary) -> String {
    let warm = &summary.warm;
    let served = match warm.timely {
        Some(timely) => {
            format!("met the deadline for {} of calls", share(timely, warm.with_deadline))
        }
        None => format!("answered {} of calls", share(warm.answered(), warm.calls)),
    };
    let words = match &summary.recovery {
        _ if !summary.complete => "is incomplete".to_owned(),
        Some(recovery) => {
            recovery.words().unwrap_or(format!("{served}, and its recovery is undecided"))
        }
        None => {
            let p95 = warm.e2e_all_ms.map(|all| all.p95).filter(|p95| p95.ms().is_some());
            served + &p95.map(|p95| format!(", with p95 end to end {p95}")).unwrap_or_default()
        }
    };
    let quality = warm.quality.as_ref().filter(|quality| quality.checked > 0);
    let passed = quality.map(|all| {
        format!(", and {} of its checked answers passed", share(all.passed, all.checked))
    });
    format!("{name} {words}{}", passed.unwrap_or_default())
}
