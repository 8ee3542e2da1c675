//! The HTML page of a search: its answer as tables and a chart.

use maud::{Markup, html};

use super::chart::{Place, Scale, dots, framed, line, plot, round};
use super::parts::{self, block};
use crate::analysis::{Distribution, Latency};
use crate::find::capacity::Curve;
use crate::find::depth::{Depth, Depths};
use crate::find::policy::{Proposal, SLOWNESS};
use crate::find::tipping::{Column, Edge, Map, Outages};
use crate::find::{Answer, Chance, Found, Step, StormOutcomes, percent};
use crate::render::found::{changes, details, next_step, other_surges};
use crate::render::mark;
use crate::units::{figure, time_ms};

pub fn found(found: &Found) -> String {
    let is_simulated = found.simulation.is_some();
    let (subject, drawing) = match &found.answer {
        Answer::Capacity(curve) => ("capacity", latency_curve(curve, is_simulated)),
        Answer::TippingPoint(map) => {
            ("tipping point", html! { (recovery_curve(map)) (tipping_map(map)) })
        }
        Answer::Depth(depths) => ("depth", depth_curves(depths, is_simulated)),
        Answer::Outage(outages) => ("longest outage", outage_curve(outages)),
        Answer::Proposal(proposal) => ("policy", trade_off(proposal)),
    };
    let title = format!("{subject} of {}", found.workload);
    let cautions: Vec<_> = found.warnings.iter().map(|warning| warning.message.clone()).collect();
    // The facts and the main table come before the charts.
    let mut first = details(found);
    let rest = first.split_off(2);
    let body = html! {
        header {
            p.quiet {
                b { "stormgauge" } " · " (title)
                @if is_simulated { " " mark { "Searched on a simulated server" } }
            }
            (parts::verdict(&found.verdict))
        }
        @if let Some(step) = next_step(found) { (parts::next_step(&step)) }
        (parts::cautions(&cautions))
        @for part in &first { (block(part)) }
        (drawing)
        @for part in &rest { (block(part)) }
        @if let Answer::TippingPoint(map) = &found.answer { (parts::folded("Other surges", &block(&other_surges(map)))) }
    };
    parts::page(&format!("{title}{}", mark(is_simulated)), &body)
}

fn latency_curve(curve: &Curve, is_simulated: bool) -> Markup {
    let real = || curve.checks.iter().map(|check| &check.measured);
    let all = || curve.steps.iter().chain(real());
    let across = Scale::linear(all().filter_map(|step| step.completed_per_s).fold(0.0, f64::max));
    let chart = |title: &str, times: fn(&Step) -> Option<Distribution>| {
        all().find_map(times)?;
        let both = all().filter_map(times).flat_map(|times| [times.p50, times.p95]);
        let up = Scale::log(both.filter_map(Latency::ms));
        let place = |step: &Step, pick: fn(Distribution) -> Latency| {
            let height = pick(times(step)?).ms().map_or(f64::INFINITY, |ms| up.height(ms));
            Some((across.height(step.completed_per_s?), height))
        };
        let p95 = |step: &Step| place(step, |times| times.p95);
        let finite = |step: &Step| p95(step).filter(|(_, height)| height.is_finite());
        let steps = || curve.steps.iter();
        let lines = vec![
            line("c7 dashed", steps().filter_map(|step| place(step, |times| times.p50))),
            line("c7", steps().filter_map(p95)),
            dots("good dot", steps().filter(|step| step.passes()).filter_map(finite)),
            dots("bad dot", steps().filter(|step| !step.passes()).filter_map(finite)),
            dots("c0 dot", real().filter_map(p95)),
        ];
        let description = format!("{title} against throughput");
        let chart = plot(description, lines, across.ticks(figure), up.ticks(time_ms));
        Some(html! { div { p.arm { (title) } (chart) p.axis { "calls completed a second" } } })
    };
    let mut keys =
        vec![("c7", "p95"), ("c7 dashed", "p50"), ("good dot", "passes"), ("bad dot", "does not")];
    keys.extend(real().next().map(|_| ("c0 dot", "real p95")));
    let title =
        format!("Latency against throughput, log scale; × is unanswered{}", mark(is_simulated));
    let ttft = chart("TTFT", |step| step.ttft_all_ms).unwrap_or_default();
    let e2e = chart("End to end", |step| step.e2e_all_ms).unwrap_or_default();
    framed(&title, &keys, &html! { div.arms { (ttft) (e2e) } })
}

fn depth_curves(depths: &Depths, is_simulated: bool) -> Markup {
    let across = Scale::linear(depths.steps.last().map_or(1.0, |longest| longest.length as f64));
    let chart = |title: &str, pick: fn(&Depth) -> Option<f64>, show: fn(f64) -> String| {
        let up = Scale::linear(depths.steps.iter().filter_map(pick).reduce(f64::max)?);
        let place =
            |depth: &Depth| Some((across.height(depth.length as f64), up.height(pick(depth)?)));
        let with = |passes| {
            depths.steps.iter().filter(move |depth| depth.step.passes() == passes).filter_map(place)
        };
        let lines = vec![
            line("c7", depths.steps.iter().filter_map(place)),
            dots("good dot", with(true)),
            dots("bad dot", with(false)),
        ];
        let chart = plot(
            format!("{title} against the length of the prompt"),
            lines,
            across.ticks(figure),
            up.ticks(show),
        );
        Some(html! { div { p.arm { (title) } (chart) p.axis { "tokens in the prompt" } } })
    };
    let charts = [
        chart("Prefill, tokens a second", |depth| depth.prefill_tokens_per_s, figure),
        chart("Decode, tokens a second", |depth| depth.decode_tokens_per_s, figure),
        chart("Median TTFT", |depth| depth.step.ttft_all_ms?.p50.ms(), time_ms),
        chart("Peak GPU memory, MiB", |depth| depth.peak_gpu_memory_mib, figure),
    ];
    let charts: Vec<_> = charts.into_iter().flatten().collect();
    let title = format!("Speed and memory against the length of the prompt{}", mark(is_simulated));
    let content =
        html! { @for pair in charts.chunks(2) { div.arms { @for chart in pair { (chart) } } } };
    framed(&title, &[("good dot", "passes"), ("bad dot", "does not")], &content)
}

fn recovery_curve(map: &Map) -> Markup {
    let tried: Vec<_> =
        map.by_height().iter().map(|one| (one.surge.height, one.recovery_chance)).collect();
    let title = format!(
        "The chance of recovery from a surge of {} s (simulated)",
        figure(map.surge.length_s)
    );
    chance_curve(
        &title,
        &tried,
        "a height that was tried",
        "x",
        "height of the surge, in multiples of capacity",
    )
}

fn outage_curve(outages: &Outages) -> Markup {
    let tried: Vec<_> =
        outages.tried.iter().map(|one| (one.length_s, one.recovery_chance)).collect();
    let noun = outages.kind.noun();
    let title = format!("The chance of recovery from the {noun} (simulated)");
    chance_curve(&title, &tried, "a length that was tried", " s", &format!("length of the {noun}"))
}

/// Draws the chance of recovery against the values that were `tried`, which must be in order.
fn chance_curve(
    title: &str,
    tried: &[(f64, Option<Chance>)],
    dot: &str,
    unit: &str,
    axis: &str,
) -> Markup {
    let across = Scale::linear(tried.last().map_or(1.0, |&(value, _)| value));
    let places = |pick: fn(Chance) -> f64| {
        let place = |&(value, chance): &(f64, Option<Chance>)| {
            Some((across.height(value), pick(chance?) / 100.0))
        };
        tried.iter().filter_map(place).collect::<Vec<_>>()
    };
    let (low, high) = (places(|chance| chance.low_pct), places(|chance| chance.high_pct));
    let lines = vec![
        line("unsure area", low.into_iter().chain(high.into_iter().rev())),
        dots("c7 dot", places(|chance| chance.pct)),
    ];
    let keys = [("c7 dot", dot), ("unsure area", "95% confidence interval")];
    let values = across.ticks(figure).into_iter().map(|(at, value)| (at, value + unit)).collect();
    let shares = Scale::linear(100.0).ticks(|share| format!("{share}%"));
    let chart = plot(title.to_owned(), lines, values, shares);
    framed(title, &keys, &html! { (chart) p.axis { (axis) } })
}

fn tipping_map(map: &Map) -> Markup {
    let [lowest, highest] = map.heights;
    let edges = map.map.iter().map(|column| column.height.none_recover.unwrap_or(highest));
    let marked = map.checks.iter().map(|tried| tried.height).chain([map.surge.height]);
    let up = Scale::linear(edges.chain(marked).fold(lowest, f64::max));
    // The lengths double from column to column, so even spacing gives a log scale.
    let gap = 1.0 / (map.map.len() + 1) as f64;
    let columns = || (1..).map(|at| f64::from(at) * gap).zip(&map.map);
    // A safe height holds for shorter surges, and a hopeless one for longer surges. So the borders
    // are steps: a slope between two columns would claim surges that were not recovered from.
    let steps = |reach: f64, height: &dyn Fn(Edge) -> f64| -> Vec<Place> {
        let step = |(x, column): (f64, &Column)| {
            let y = up.height(height(column.height)).min(1.0);
            [(x.min(x + reach), y), (x.max(x + reach), y)]
        };
        columns().flat_map(step).collect()
    };
    let all = steps(-gap, &|edge| edge.all_recover.unwrap_or(0.0));
    let all = [&all[..], &[(1.0 - gap, 0.0), (1.0, 0.0)]].concat();
    let none = steps(gap, &|edge| edge.none_recover.unwrap_or(f64::INFINITY));
    let none = [&[(0.0, 1.0), (gap, 1.0)], &none[..]].concat();
    let half = steps(-gap, &|edge| edge.half_recover.unwrap_or(0.0));
    let between = |class, low: &[Place], high: &[Place]| {
        line(class, low.iter().chain(high.iter().rev()).copied())
    };
    let tried = |recovers| {
        let own =
            map.checks.iter().filter(move |one| one.check.measured.recovers() == Some(recovers));
        own.map(|one| (0.5, up.height(one.height)))
    };
    let lines = vec![
        between("good area", &[(0.0, 0.0), (1.0, 0.0)], &all),
        between("unsure area", &all, &none),
        between("bad area", &none, &[(0.0, 1.0), (1.0, 1.0)]),
        line("c7", half),
        dots("c0 big", [(0.5, up.height(map.surge.height))]),
        dots("good dot", tried(true)),
        dots("bad dot", tried(false)),
    ];
    let mut keys = vec![
        ("good area", "all runs recover"),
        ("unsure area", "some, or not tried"),
        ("bad area", "none"),
        ("c7", "most recover below this"),
        ("c0 dot", "the workload"),
    ];
    keys.extend(tried(true).next().map(|_| ("good dot", "real: recovered")));
    keys.extend(tried(false).next().map(|_| ("bad dot", "real: did not")));
    let lengths = columns().map(|(x, column)| (x, round(format!("{} s", figure(column.length_s)))));
    let heights = up.ticks(figure).into_iter().map(|(at, height)| (at, height + "x")).collect();
    let title = "The surge's height, in multiples of capacity, against its length (simulated)";
    let chart = plot(title.to_owned(), lines, lengths.collect(), heights);
    framed(title, &keys, &html! { (chart) p.axis { "length of the surge, log scale" } })
}

fn trade_off(proposal: &Proposal) -> Markup {
    let place = |outcomes: &StormOutcomes| {
        Some((percent(outcomes.delivered)? / 100.0, percent(outcomes.timely_after)? / 100.0))
    };
    let tried = |recovered| {
        let own =
            proposal.tried.iter().filter(move |one| (one.outcomes.recovered > 0) == recovered);
        own.filter_map(|one| place(&one.outcomes))
    };
    let one = |wanted: &[String]| {
        proposal.tried.iter().find(|one| one.changes == wanted).and_then(|one| place(&one.outcomes))
    };
    let lines = vec![
        dots("good dot faint", tried(true)),
        dots("bad dot faint", tried(false)),
        dots("c7 big", one(&[])),
        dots("c0 big", one(&proposal.timely.changes)),
        dots("c3 dot", one(&proposal.delivered.changes)),
    ];
    let [timely, delivered] = [("on time", &proposal.timely), ("answered", &proposal.delivered)]
        .map(|(aim, choice)| format!("most {aim}: {}", changes(&choice.changes)));
    let keys = [
        ("good dot faint", "recovers"),
        ("bad dot faint", "does not"),
        ("c7 dot", "your policy"),
        ("c0 dot", &timely),
        ("c3 dot", &delivered),
    ];
    let shares = || Scale::linear(100.0).ticks(|share| format!("{share}%"));
    let title = format!(
        "Calls after the {} that are timely, for each policy that was tried, on a server that takes {SLOWNESS} times as long (simulated)",
        proposal.trigger
    );
    let chart = plot(title.clone(), lines, shares(), shares());
    framed(
        &title,
        &keys,
        &html! { (chart) p.axis { "share of all calls that are answered in the end" } },
    )
}
