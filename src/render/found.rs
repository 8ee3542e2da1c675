//! The result of a search as blocks. Its charts are in `html/found.rs`.

use super::page::{Block, Facts, Grid, NextStep, cell, p50, p95};
use crate::analysis::Finding;
use crate::find::capacity::Curve;
use crate::find::depth::{Depth, Depths};
use crate::find::policy::{Aim, Proposal};
use crate::find::tipping::{Column, Map, Outages, TriedOutage, TriedSurge};
use crate::find::{Answer, Chance, Check, Found, Setting, Standing, Step, StormOutcomes};
use crate::units::{count, counted, figure, share};

const OUTCOMES: [&str; 7] = [
    "",
    "recovered",
    "collapsed",
    "chance of\nrecovery",
    "timely\nafterwards",
    "timely\nin all",
    "answered\nin all",
];
const SURGES: [&str; 6] = [
    "",
    "recovered",
    "collapsed",
    "undecided",
    "share that\nrecovered",
    "chance of recovery,\n95% confidence",
];
const STEPS: [&str; 10] = [
    "",
    "calls",
    "completed",
    "completed\na second",
    "tokens\na second",
    "users",
    "p50\nTTFT",
    "p95\nTTFT",
    "p95\nend to end",
    "result",
];
const CHECKS: &str = "Predicted beside measured";

pub fn blocks(found: &Found) -> Vec<Block> {
    let answer = [Block::Verdict(found.verdict.clone())];
    answer.into_iter().chain(next_step(found).map(Block::Next)).chain(details(found)).collect()
}

pub(super) fn next_step(found: &Found) -> Option<NextStep> {
    let words = match (found.standing, &found.answer) {
        (Standing::Measured, _) => return None,
        (_, Answer::Proposal(proposal)) if proposal.file.is_none() => return None,
        (Standing::Predicted, Answer::Depth(_)) => {
            "To measure this, search on the real server: add `--url`, and leave out `--simulate`."
        }
        (Standing::Predicted, _) => {
            "To try this prediction on the real server, run the same search with `--confirm`, and \
             `--url` if the workload does not have the server's address."
        }
        (Standing::Refuted, _) => {
            "Go by the measured rows, and not the prediction. Fit the simulated server to a new run \
             with `stormgauge fit` before you search again."
        }
        (Standing::Undecided, _) => {
            "Treat this as a prediction only. The reports of the real runs, in this search's \
             folder, say why they gave no verdict."
        }
        (Standing::Confirmed, Answer::Proposal(_)) => "Apply the settings below.",
        (Standing::Confirmed, Answer::TippingPoint(_) | Answer::Outage(_)) => {
            "If your traffic can get this far, run the same command as `stormgauge find policy`, to \
             look for a policy that recovers."
        }
        (Standing::Confirmed, Answer::Capacity(_) | Answer::Depth(_)) => return None,
    };
    Some(NextStep::new(words, None))
}

pub(super) fn details(found: &Found) -> Vec<Block> {
    let mut facts = set_up(found);
    let tables = match &found.answer {
        Answer::Capacity(curve) => capacity(curve, found.simulation.is_some(), &mut facts),
        Answer::Depth(depths) => depth(depths, found.simulation.is_some(), &mut facts),
        Answer::TippingPoint(map) => tipping_point(map, &mut facts),
        Answer::Outage(outages) => outage(outages, &mut facts),
        Answer::Proposal(proposal) => policy(proposal, found, &mut facts),
    };
    [Block::Facts(facts)].into_iter().chain(tables).collect()
}

fn set_up(found: &Found) -> Facts {
    let server = found.simulation.as_ref().map(|profile| {
        let fit = profile.fitted.as_ref().map_or("no real server".to_owned(), |fitted| {
            let simulated = if fitted.simulated { "simulated " } else { "" };
            format!("{simulated}run {}, with a median error of {}%", fitted.run, fitted.error)
        });
        let slots = counted(profile.slots, "slot");
        format!("simulated {} with {slots}, fitted to {fit}", profile.kind.title())
    });
    let scale = (found.time_scale != 1.0).then(|| format!(", at time scale {}", found.time_scale));
    let load = format!("{} under {}{}", found.workload, found.policy, scale.unwrap_or_default());
    [("Workload", load)].into_iter().chain(server.map(|words| ("Server", words))).collect()
}

fn capacity(curve: &Curve, is_simulated: bool, facts: &mut Facts) -> Vec<Block> {
    facts.extend((!curve.limits.is_empty()).then(|| ("Limits", curve.limits.join("; "))));
    if let Some(most) = curve.saturation_per_s {
        facts.push((
            "Saturation",
            format!("{} calls/s, with the server kept fully busy", figure(most)),
        ));
    }
    let row = |label: String, step: &Step| {
        vec![
            label,
            count(step.calls),
            share(step.completed, step.calls),
            cell(step.completed_per_s, figure),
            cell(step.output_tokens_per_s, figure),
            cell(step.users, count),
            p50(step.ttft_all_ms),
            p95(step.ttft_all_ms),
            p95(step.e2e_all_ms),
            result(step),
        ]
    };
    let title = format!("Each load that was tried{}", super::mark(is_simulated));
    let steps =
        curve.steps.iter().map(|step| row(format!("{} ({})", step.words(), step.run), step));
    let checks = curve.checks.iter().flat_map(|check| beside(&check.predicted.words(), check, row));
    vec![
        Block::Table(Grid::new(title, &STEPS, steps.collect())),
        Block::Table(Grid::new(CHECKS, &STEPS, checks.collect())),
    ]
}

fn result(step: &Step) -> String {
    let word = match step.result {
        _ if step.saturated => "saturated",
        Finding::Pass => "pass",
        Finding::Inconclusive => "undecided",
        Finding::Fail => "fail",
    };
    word.to_owned()
}

fn depth(depths: &Depths, is_simulated: bool, facts: &mut Facts) -> Vec<Block> {
    facts.extend((!depths.limits.is_empty()).then(|| ("Limits", depths.limits.join("; "))));
    facts.extend(
        depths.context_length.map(|tokens| ("Context", format!("{} tokens", count(tokens)))),
    );
    let head = [
        "prompt\ntokens",
        "calls",
        "prefill\ntokens/s",
        "decode\ntokens/s",
        "p50\nTTFT",
        "p50\nend to end",
        "GPU\nMiB",
        "KV\ncache",
        "result",
    ];
    let row = |depth: &Depth| {
        vec![
            count(depth.length),
            count(depth.step.calls),
            cell(depth.prefill_tokens_per_s, figure),
            cell(depth.decode_tokens_per_s, figure),
            p50(depth.step.ttft_all_ms),
            p50(depth.step.e2e_all_ms),
            cell(depth.peak_gpu_memory_mib, figure),
            cell(depth.peak_kv_use_pct, |used| format!("{}%", figure(used))),
            // A length that the server refuses is no sign of too much load.
            result(&Step { saturated: false, ..depth.step.clone() }),
        ]
    };
    let title = format!(
        "Speed against the length of the prompt, with {} in flight{}",
        counted(depths.concurrency, "call"),
        super::mark(is_simulated)
    );
    vec![Block::Table(Grid::new(title, &head, depths.steps.iter().map(row).collect()))]
}

fn tipping_point(map: &Map, facts: &mut Facts) -> Vec<Block> {
    let capacity = format!("{} calls/s (simulated), which is 1x", figure(map.capacity_per_s));
    let (height, length) = (times(map.surge.height), seconds(map.surge.length_s));
    let runs = format!("{} of each surge, each with other random arrivals", count(map.seeds));
    facts.extend([
        ("Capacity", capacity),
        ("Surge", format!("{height} for {length}")),
        ("Runs", runs),
    ]);
    let bounds = |Column { length_s, height }: &Column| {
        let bounds = [height.all_recover, height.half_recover, height.none_recover];
        let bounds = bounds.map(|bound| bound.map_or("not found".to_owned(), times));
        [seconds(*length_s)].into_iter().chain(bounds).collect()
    };
    let title = "How high a surge of each length may be, in multiples of capacity (simulated)";
    let head =
        ["length", "all runs\nrecover up to", "most runs\nrecover up to", "no run\nrecovers from"];
    let checks =
        map.checks.iter().flat_map(|tried| beside(&times(tried.height), &tried.check, outcomes));
    let by_height = format!("Surges of {length}, by height (simulated)");
    let by_length = format!("Surges of {height}, by length (simulated)");
    vec![
        surges(by_height, map.by_height(), |one| times(one.surge.height)),
        surges(by_length, map.by_length(), |one| seconds(one.surge.length_s)),
        Block::Table(Grid::new(title, &head, map.map.iter().map(bounds).collect())),
        Block::Table(Grid::new(CHECKS, &OUTCOMES, checks.collect())),
    ]
}

/// Lists the surges that are in neither table of `details`. They are too many for a terminal.
pub(super) fn other_surges(map: &Map) -> Block {
    let is_other = |one: &&TriedSurge| {
        one.surge.height != map.surge.height && one.surge.length_s != map.surge.length_s
    };
    let title = "The other surges that were tried (simulated)".to_owned();
    surges(title, map.tried.iter().filter(is_other).collect(), |one| {
        format!("{} for {}", times(one.surge.height), seconds(one.surge.length_s))
    })
}

fn surges(title: String, tried: Vec<&TriedSurge>, label: fn(&TriedSurge) -> String) -> Block {
    let row = |one: &TriedSurge| {
        recoveries(label(one), [one.repeats, one.recovered, one.collapsed], one.recovery_chance)
    };
    Block::Table(Grid::new(title, &SURGES, tried.into_iter().map(row).collect()))
}

fn recoveries(
    label: String,
    [repeats, recovered, collapsed]: [u64; 3],
    chance: Option<Chance>,
) -> Vec<String> {
    vec![
        label,
        format!("{recovered} of {repeats}"),
        count(collapsed),
        count(repeats - recovered - collapsed),
        share(recovered, repeats),
        cell(chance, |chance| chance.to_string()),
    ]
}

fn outage(outages: &Outages, facts: &mut Facts) -> Vec<Block> {
    let noun = outages.kind.noun();
    facts.extend([
        ("Capacity", format!("{} calls/s (simulated)", figure(outages.capacity_per_s))),
        ("Fault", format!("the workload's {noun} lasts {}", seconds(outages.own_length_s))),
        (
            "Runs",
            format!("{} of each length, each with other random arrivals", count(outages.seeds)),
        ),
    ]);
    let row = |one: &TriedOutage| {
        recoveries(
            seconds(one.length_s),
            [one.repeats, one.recovered, one.collapsed],
            one.recovery_chance,
        )
    };
    let checks =
        outages.checks.iter().flat_map(|one| beside(&seconds(one.length_s), &one.check, outcomes));
    let title = format!("Recovery by the length of the {noun} (simulated)");
    vec![
        Block::Table(Grid::new(title, &SURGES, outages.tried.iter().map(row).collect())),
        Block::Table(Grid::new(CHECKS, &OUTCOMES, checks.collect())),
    ]
}

fn times(height: f64) -> String {
    format!("{}x", figure(height))
}

fn seconds(length_s: f64) -> String {
    format!("{} s", figure(length_s))
}

fn policy(proposal: &Proposal, found: &Found, facts: &mut Facts) -> Vec<Block> {
    let (own, is_scaled) = (&found.policy, found.time_scale != 1.0);
    facts.push(("Capacity", format!("{} calls/s (simulated)", figure(proposal.capacity_per_s))));
    facts.extend(is_scaled.then(|| {
        ("Times", "the changes and settings are at full length, before the time scale".to_owned())
    }));
    let mut rows = vec![outcomes(format!("{own}, unchanged"), &proposal.original)];
    let aims = [
        (Aim::Timely, "Most on time", "for calls on time"),
        (Aim::Delivered, "Most answered", "for calls answered"),
    ];
    for (aim, label, name) in aims {
        let choice = proposal.of(aim);
        let written =
            proposal.file.filter(|_| aim == proposal.aim).map(|file| format!(" (in {file})"));
        facts.push((label, changes(&choice.changes) + &written.unwrap_or_default()));
        rows.push(outcomes(format!("best {name}"), &choice.outcomes));
    }
    let title = format!(
        "Your policy, and the best of the {} that were tried (simulated)",
        proposal.tried.len()
    );
    let ends = proposal.range.iter().flatten().zip(["slowest", "fastest"]);
    rows.extend(ends.map(|(end, name)| outcomes(format!("proposed, server at its {name}"), end)));
    let checks = proposal.checks.iter().flat_map(|check| beside(&check.name, check, outcomes));
    let tables =
        [Grid::new(title, &OUTCOMES, rows), Grid::new(CHECKS, &OUTCOMES, checks.collect())];
    tables.into_iter().map(Block::Table).chain(settings(&proposal.settings)).collect()
}

pub(super) fn settings(all: &[Setting]) -> impl Iterator<Item = Block> {
    all.iter().flat_map(|setting| {
        let text = textwrap::indent(&setting.text, "  ");
        let layer = setting.layer.as_ref().map(|name| format!(" (layer {name})"));
        let heading = format!("For {}{}:", setting.tool, layer.unwrap_or_default());
        [Block::Heading(heading), Block::Drawing(text)]
    })
}

pub(super) fn changes(all: &[String]) -> String {
    if all.is_empty() { "no change".to_owned() } else { all.join("; ") }
}

fn outcomes(label: String, outcomes: &StormOutcomes) -> Vec<String> {
    let repeats = [outcomes.recovered, outcomes.collapsed]
        .map(|some| format!("{some} of {}", outcomes.repeats));
    let chance = cell(outcomes.chance(), |chance| chance.to_string());
    let shares = [outcomes.timely_after, outcomes.timely, outcomes.delivered];
    let shares = shares.map(|[part, whole]| share(part, whole));
    [label].into_iter().chain(repeats).chain([chance]).chain(shares).collect()
}

fn beside<T>(
    name: &str,
    check: &Check<T>,
    row: impl Fn(String, &T) -> Vec<String>,
) -> [Vec<String>; 2] {
    let verdict = check.agrees.map_or("undecided", |does| if does { "agrees" } else { "differs" });
    [
        row(format!("{name}, predicted"), &check.predicted),
        row(format!("  measured: {verdict}"), &check.measured),
    ]
}
