//! The report's tables.

use super::mark;
use super::page::{Block, Grid, cell, p50, p95};
use crate::analysis::{Answers, Distribution, Stats, Summary};
use crate::console::excerpt;
use crate::record::Run;
use crate::terms::PER_REQUEST_FLAG;
use crate::units::{count, figure, share, time_ms};

/// Lists the rows of a table: cold, warm, and the warm phases, classes, models and replicas if there
/// are several.
fn groups(summary: &Summary) -> Vec<(String, &Stats)> {
    let states = summary.states().into_iter().map(|(state, stats)| (state.to_owned(), stats));
    let phases =
        summary.phases.iter().filter(|(_, stats)| summary.phases.len() > 1 && stats.calls > 0);
    let is_a_part = |stats: &Stats| (1..summary.warm.calls).contains(&stats.calls);
    let classes = summary.classes.iter().filter(|(_, stats)| is_a_part(stats));
    // A model that one class alone calls would repeat that class's row.
    let counts = |stats: &Stats| (stats.calls, stats.storm.attempts, stats.prompt_tokens);
    let is_a_class =
        |model: &Stats| summary.classes.iter().any(|(_, class)| counts(class) == counts(model));
    let models = summary
        .models
        .iter()
        .filter(|_| !summary.models.iter().all(|(_, model)| is_a_class(model)));
    let named = phases.chain(classes).chain(models).map(|(name, stats)| (excerpt(name, 40), stats));
    let replicas = summary.replicas.iter().map(|(url, stats)| (replica_label(url, summary), stats));
    states.chain(named.chain(replicas).map(|(name, stats)| (format!("  {name}"), stats))).collect()
}

/// Names a replica by its port alone if all are on one host, so that a table stays narrow.
fn replica_label(url: &str, summary: &Summary) -> String {
    let bare =
        |url| str::trim_end_matches(url, '/').split_once("://").map_or(url, |(_, rest)| rest);
    let host = |url| bare(url).rsplit_once(':').map(|(host, _)| host);
    match host(url).filter(|own| summary.replicas.iter().all(|(other, _)| host(other) == Some(own)))
    {
        Some(own) => format!("port {}", excerpt(&bare(url)[own.len() + 1..], 40)),
        None => excerpt(bare(url), 40),
    }
}

pub fn titled(
    summary: &Summary,
    title: &str,
    head: &[impl AsRef<str>],
    rows: Vec<Vec<String>>,
) -> Block {
    Block::Table(Grid::new(format!("{title}{}", mark(summary.simulated)), head, rows))
}

/// Returns the table of calls and that of speed, with the one that answers the run's question first.
pub fn by_relevance(run: &Run, summary: &Summary) -> [Block; 2] {
    let (calls, speed) = (calls(run, summary), speed(&groups(summary), summary.simulated));
    if summary.is_storm() || run.header.recorded { [calls, speed] } else { [speed, calls] }
}

/// Shows speed and quality for the parts of one run, or for several runs.
pub fn speed(groups: &[(String, &Stats)], is_simulated: bool) -> Block {
    let head = [
        "",
        "got an\nanswer",
        "p50\nTTFT",
        "p95\nTTFT",
        "p50 end\nto end",
        "p95 end\nto end",
        "output\ntokens/s",
        "tokens/s\nper user",
        "answers\npassed",
    ];
    let row = |(label, stats): &(String, &Stats)| {
        vec![
            label.clone(),
            share(stats.answered(), stats.calls),
            p50(stats.ttft_all_ms),
            p95(stats.ttft_all_ms),
            p50(stats.e2e_all_ms),
            p95(stats.e2e_all_ms),
            cell(stats.rates.output_tokens_per_s, figure),
            cell(stats.rates.output_tokens_per_s_per_user, figure),
            cell(stats.quality.as_ref(), |quality| share(quality.passed, quality.checked)),
        ]
    };
    let is_checked = groups.iter().any(|(_, stats)| stats.quality.is_some());
    let subject = if is_checked { "Speed and quality" } else { "Speed" };
    let title = format!("{subject}{}", mark(is_simulated));
    Block::Table(Grid::new(title, &head, groups.iter().map(row).collect()))
}

fn calls(run: &Run, summary: &Summary) -> Block {
    let differ_from_attempts = run.policy.gateway.is_some()
        || run.workload.server.via.is_some()
        || !summary.replicas.is_empty();
    let head = [
        "",
        "calls",
        "attempts",
        "execu-\ntions",
        "completed",
        "timely",
        "completed\nper hour",
        "timely\nper hour",
        "p95\nTTFT",
        "p95\nend to end",
    ];
    let mut rows = Vec::new();
    let repeats = summary.repeats.iter().filter(|_| summary.repeats.len() > 1);
    let repeats = (1..).zip(repeats).map(|(number, stats)| (format!("warm {number}"), stats));
    for (label, stats) in groups(summary).into_iter().chain(repeats) {
        rows.push(vec![
            label,
            count(stats.calls),
            count(stats.storm.attempts),
            cell(stats.storm.executions.filter(|_| differ_from_attempts), count),
            share(stats.completed, stats.calls),
            cell(stats.timely, |timely| share(timely, stats.with_deadline)),
            cell(stats.completed_per_hour, figure),
            cell(stats.timely_per_hour, figure),
            p95(stats.ttft_all_ms),
            p95(stats.e2e_all_ms),
        ]);
    }
    let timely = summary.headline().1.timely.map(|_| "; a timely call met the deadline");
    let title = format!("What became of the calls{}", timely.unwrap_or_default());
    titled(summary, &title, &head, rows)
}

pub fn tokens(summary: &Summary) -> Block {
    let head = [
        "",
        "output",
        "output for\neach user",
        "prompt",
        "prompt for\neach user",
        "cost of 1M\noutput",
        "cost of 1M\nprompt",
    ];
    let row = |(label, stats): (String, &Stats)| {
        let rates = &stats.rates;
        let figures = [
            rates.output_tokens_per_s,
            rates.output_tokens_per_s_per_user,
            rates.prompt_tokens_per_s,
            rates.prompt_tokens_per_s_per_user,
            rates.cost_per_million_output_tokens,
            rates.cost_per_million_prompt_tokens,
        ];
        let is_known = stats.completed > 0 && figures.iter().any(Option::is_some);
        is_known.then(|| [label].into_iter().chain(figures.map(|one| cell(one, figure))).collect())
    };
    let rows = groups(summary).into_iter().filter_map(row).collect();
    titled(
        summary,
        "Tokens a second in the completed calls, in all and for the median user",
        &head,
        rows,
    )
}

pub fn time_spent(summary: &Summary) -> Block {
    let (_, headline) = summary.headline();
    let unsplit = if headline.decode_ms.is_some() { "queue+prefill" } else { "in the server" };
    let head = [
        "",
        "in client",
        "retries",
        "gateway",
        "queue",
        "prefill",
        unsplit,
        "decode",
        "end to end",
    ];
    let mut rows = Vec::new();
    for (label, stats) in groups(summary) {
        let Some(parts) = &stats.breakdown_ms else { continue };
        rows.push(vec![
            label,
            time_ms(parts.client_wait + parts.send_lag),
            time_ms(parts.retry),
            cell(Some(parts.gateway_wait).filter(|&ms| ms > 0.0), time_ms),
            cell(parts.queue_wait, time_ms),
            cell(parts.prefill, time_ms),
            cell(Some(parts.unsplit).filter(|&ms| ms > 0.0), time_ms),
            cell(parts.decode, time_ms),
            cell(stats.e2e_ms, |times| times.mean.to_string()),
        ]);
    }
    titled(summary, "Where the time of the mean completed call went", &head, rows)
}

/// Shows the server's own mean times, but only if the calls have no prefill times of their own.
pub fn server_means(summary: &Summary) -> Block {
    let head = ["", "requests", "mean queue", "mean prefill", "mean decode"];
    let mut rows = Vec::new();
    let lacks_timings = summary.headline().1.prefill_ms.is_none();
    for (label, stats) in groups(summary).into_iter().filter(|_| lacks_timings) {
        let Some(means) = &stats.server_means else { continue };
        let times = [means.queue_wait_ms, means.prefill_ms, means.decode_ms].map(time_ms);
        rows.push([label, count(means.requests as u64)].into_iter().chain(times).collect());
    }
    let title = format!(
        "Means from vLLM's /metrics, of all requests that finished during each phase. Its queue \
         time can be too short by one engine step. For figures per call, start vLLM with {PER_REQUEST_FLAG}"
    );
    titled(summary, &title, &head, rows)
}

pub fn quality(summary: &Summary) -> Block {
    let head =
        ["", "answers", "checked", "passed", "correct\nper hour", "empty", "cut off", "looping"];
    let row = |(label, stats): (String, &Stats)| {
        let (answers, quality) = (stats.answers, stats.quality.as_ref());
        let checks = [
            cell(answers, |answers| count(answers.count)),
            cell(quality, |quality| count(quality.checked)),
            cell(quality, |quality| share(quality.passed, quality.checked)),
            cell(stats.correct_per_hour, figure),
        ];
        let parts: [fn(Answers) -> u64; 3] =
            [|all| all.empty, |all| all.cut_off, |all| all.looping];
        let faults = parts.map(|part| cell(answers, |all| share(part(all), all.count)));
        (answers.is_some() || quality.is_some())
            .then(|| [label].into_iter().chain(checks).chain(faults).collect())
    };
    let rows = groups(summary).into_iter().filter_map(row).collect();
    titled(summary, "The answers given under load", &head, rows)
}

pub fn percentiles(summary: &Summary) -> Block {
    type Pick = fn(&Stats) -> Option<Distribution>;
    fn if_any(times: Option<Distribution>) -> Option<Distribution> {
        times.filter(|times| times.max.ms() > Some(0.0))
    }
    let figures: [(&str, Pick); 13] = [
        ("client wait", |stats| if_any(stats.client_wait_ms)),
        ("retries", |stats| if_any(stats.retry_ms)),
        ("gateway wait", |stats| if_any(stats.gateway_wait_ms)),
        ("queue wait", |stats| stats.queue_wait_ms),
        ("prefill", |stats| stats.prefill_ms),
        ("TTFT", |stats| stats.ttft_ms),
        ("first answer", |stats| {
            stats.first_answer_ms.filter(|&times| Some(times) != stats.ttft_ms)
        }),
        ("decode", |stats| stats.decode_ms),
        ("per token", |stats| stats.tpot_ms),
        ("between chunks", |stats| stats.itl_ms),
        ("longest gap", |stats| stats.longest_gap_ms),
        ("end to end", |stats| stats.e2e_ms),
        ("send lag", |stats| stats.send_lag_ms),
    ];
    let mut states = summary.states();
    states.retain(|(_, stats)| stats.completed > 0);
    let titles = states
        .iter()
        .flat_map(|(state, _)| [format!("{state} p50"), "p90".into(), "p95".into(), "p99".into()]);
    let head: Vec<_> = [String::new()].into_iter().chain(titles).collect();
    let mut rows = Vec::new();
    for (name, pick) in figures {
        if states.iter().any(|(_, stats)| pick(stats).is_some()) {
            let cells = states.iter().flat_map(|(_, stats)| {
                let points = pick(stats).map(|times| [times.p50, times.p90, times.p95, times.p99]);
                (0..4).map(move |index| cell(points, |points| points[index].to_string()))
            });
            rows.push([name.to_owned()].into_iter().chain(cells).collect());
        }
    }
    let shares: Vec<_> = states
        .iter()
        .map(|(state, stats)| format!("{} of {state}", share(stats.completed, stats.calls)))
        .collect();
    let title = format!("Percentiles of the completed calls: {} calls", shares.join(" and "));
    titled(summary, &title, &head, rows)
}
