//! Tables for what only some runs have: recorded clients, turns, tasks and marked calls.

use super::page::{Block, NONE, cell, p50, p95};
use super::tables::titled;
use crate::analysis::{Client, Part, Summary};
use crate::console::excerpt;
use crate::units::{count, figure, share};

pub fn clients(summary: &Summary) -> Block {
    let head = [
        "",
        "calls",
        "retried",
        "attempts\na call",
        "at\nmost",
        "after a\nhang-up",
        "after a\nfailure",
        "other",
        "hangs up\nafter",
        "retries\nafter",
    ];

    let row = |client: &Client| {
        let retries = &client.retries;
        vec![
            excerpt(&client.name, 40),
            count(client.calls),
            share(client.retried_calls, client.calls),
            cell((client.calls > 0).then(|| client.attempts as f64 / client.calls as f64), figure),
            count(client.most_attempts),
            count(retries.after_hang_up),
            count(retries.after_failure),
            count(retries.while_open + retries.after_answer),
            p50(client.hung_up_after_ms),
            p50(client.retry_pause_ms),
        ]
    };
    let rows = summary.clients.iter().map(row).collect();
    titled(summary, "Clients and their retries; times are medians", &head, rows)
}

pub fn parts(summary: &Summary) -> Block {
    let head = [
        "",
        "count",
        "completed",
        "timely",
        "tokens\nin",
        "cached",
        "p50\nTTFT",
        "p95\nTTFT",
        "p95\nend to end",
    ];

    let row = |label: String, part: &Part| {
        let tokens = part.prompt_tokens.filter(|_| part.completed > 0);
        vec![
            label,
            count(part.calls),
            share(part.completed, part.calls),
            cell(part.timely, |timely| share(timely, part.with_deadline)),
            cell(tokens, |all| figure(all as f64 / part.completed as f64)),
            cell(part.cached_tokens.zip(tokens), |(cached, all)| share(cached, all)),
            p50(part.ttft_all_ms),
            p95(part.ttft_all_ms),
            p95(part.e2e_all_ms),
        ]
    };
    let turns = summary.turns.iter().map(|turn| row(format!("turn {}", turn.turn), &turn.part));
    let marked = summary.marked.iter().map(|part| row("retried when recorded".to_owned(), part));
    let tasks = summary.tasks.iter().map(|tasks| {
        let known =
            ["whole tasks".to_owned(), count(tasks.count), share(tasks.completed, tasks.count)];
        let blanks = std::iter::repeat_n(NONE.to_owned(), 5);
        known.into_iter().chain(blanks).chain([p95(tasks.e2e_all_ms)]).collect()
    });
    let rows = turns.chain(marked).chain(tasks).collect();
    titled(summary, "Warm calls by kind", &head, rows)
}
