//! The report's three tables.

use super::layout::{grid, wrapped};
use crate::analysis::{Distribution, PER_REQUEST_FLAG, Stats, Summary};
use crate::units::{count, figure, share, time_ms};

const NONE: &str = "-";

fn cell<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or(NONE.to_owned(), show)
}

fn head(titles: &[&str]) -> Vec<String> {
    titles.iter().map(|&title| title.to_owned()).collect()
}

/// Cold, warm, and under warm its phases and its classes where there are several.
fn groups(summary: &Summary) -> Vec<(String, &Stats)> {
    let states = summary.states().into_iter().map(|(state, stats)| (state.to_owned(), stats));
    let phases =
        summary.phases.iter().filter(|(_, stats)| summary.phases.len() > 1 && stats.calls > 0);
    let classes = summary.classes.iter().filter(|(_, stats)| stats.calls > 0);
    states.chain(phases.chain(classes).map(|(name, stats)| (format!("  {name}"), stats))).collect()
}

fn titled(summary: &Summary, title: &str, rows: Vec<Vec<String>>, head_rows: usize) -> String {
    if rows.len() == head_rows {
        return String::new();
    }
    format!("{}\n{}", wrapped(&format!("{title}{}", summary.mark()), "", ""), grid(rows, head_rows))
}

pub fn calls(summary: &Summary, has_gateway: bool) -> String {
    let mut rows = vec![
        head(&["", "", "", "execu-", "", "", "completed", "timely", "p95", "p95"]),
        head(&[
            "",
            "calls",
            "attempts",
            "tions",
            "completed",
            "timely",
            "per hour",
            "per hour",
            "TTFT",
            "end to end",
        ]),
    ];
    let repeats = summary.repeats.iter().filter(|_| summary.repeats.len() > 1);
    let repeats = (1..).zip(repeats).map(|(number, stats)| (format!("warm {number}"), stats));
    for (label, stats) in groups(summary).into_iter().chain(repeats) {
        let p95 = |all: Option<Distribution>| cell(all, |all| all.p95.to_string());
        rows.push(vec![
            label,
            count(stats.calls),
            count(stats.storm.attempts),
            cell(has_gateway.then_some(stats.storm.executions), count),
            share(stats.completed, stats.calls),
            cell(stats.timely, |timely| share(timely, stats.with_deadline)),
            cell(stats.completed_per_hour, figure),
            cell(stats.timely_per_hour, figure),
            p95(stats.ttft_all_ms),
            p95(stats.e2e_all_ms),
        ]);
    }
    titled(summary, "Calls, timed from their planned arrival; unanswered calls rank last", rows, 2)
}

pub fn time_spent(summary: &Summary) -> String {
    let (_, headline) = summary.headline();
    let unsplit = if headline.decode_ms.is_some() { "queue+prefill" } else { "in the server" };
    let mut rows = vec![head(&[
        "",
        "in client",
        "retries",
        "gateway",
        "queue",
        "prefill",
        unsplit,
        "decode",
        "end to end",
    ])];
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
    let per_call = titled(summary, "Where the time went: means of the completed calls", rows, 1);
    match server_means(summary).filter(|_| headline.prefill_ms.is_none()) {
        Some(means) => format!("{per_call}\n\n{means}").trim_start_matches('\n').to_owned(),
        None => per_call,
    }
}

fn server_means(summary: &Summary) -> Option<String> {
    let mut rows = vec![head(&["", "requests", "mean queue", "mean prefill", "mean decode"])];
    for (label, stats) in groups(summary) {
        let Some(means) = &stats.server_means else { continue };
        let times = [means.queue_wait_ms, means.prefill_ms, means.decode_ms].map(time_ms);
        rows.push([label, count(means.requests as u64)].into_iter().chain(times).collect());
    }
    let title = format!(
        "Means from vLLM's /metrics, of all requests that finished during each phase; its queue \
         clock misses up to one engine step. For figures per call, start vLLM with {PER_REQUEST_FLAG}"
    );
    Some(titled(summary, &title, rows, 1)).filter(|table| !table.is_empty())
}

pub fn percentiles(summary: &Summary) -> String {
    type Pick = fn(&Stats) -> Option<Distribution>;
    fn if_any(times: Option<Distribution>) -> Option<Distribution> {
        times.filter(|times| times.max.ms() > Some(0.0))
    }
    let figures: [(&str, Pick); 11] = [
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
        ("end to end", |stats| stats.e2e_ms),
        ("send lag", |stats| stats.send_lag_ms),
    ];
    let mut states = summary.states();
    states.retain(|(_, stats)| stats.completed > 0);
    let titles = states
        .iter()
        .flat_map(|(state, _)| [format!("{state} p50"), "p90".into(), "p95".into(), "p99".into()]);
    let mut rows = vec![[String::new()].into_iter().chain(titles).collect::<Vec<_>>()];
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
    titled(
        summary,
        &format!("Percentiles of the completed calls: {} calls", shares.join(" and ")),
        rows,
        1,
    )
}
