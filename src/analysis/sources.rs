//! Says where each figure comes from, or why it is unknown.

use std::collections::BTreeMap;

use super::Summary;
use super::evidence::Evidence;
use super::stats::NO_OUTPUT;

const MEASURED: &str = "measured";
const SERVER: &str = "server";
const DERIVED: &str = "derived";
/// These figures of answers have a meaning for embeddings and rerank too.
const OF_ANY_API: [&str; 4] = ["e2e_ms", "prompt_tokens", "cached_tokens", "cost"];

pub fn of(summary: &Summary, evidence: &Evidence) -> BTreeMap<&'static str, String> {
    let (_, stats) = summary.headline();
    let kind = evidence.run.header.pin.server_kind().unwrap_or_default();
    let [untimed, uncached] = kind
        .reporting_flags()
        .map(|flag| flag.map(|flag| format!("start {} with {flag}", kind.title())));
    let untimed = untimed.unwrap_or("the server does not report its prefill time".to_owned());
    let uncached = uncached.unwrap_or("the server does not report it".to_owned());
    let uncounted = "the server did not count the tokens of every answer";

    let unstreamed = "the answers were not streamed";
    let no_rate = match stats.output_tokens {
        Some(_) => "no answer had two tokens that arrived at different times",
        None => uncounted,
    };
    let decode = if stats.ttft_ms.is_some() { MEASURED } else { SERVER };

    let no_gaps = match stats.ttft_ms {
        None => unstreamed,
        Some(_) if evidence.run.header.simulation.is_some() => {
            "a simulation times every token only if a limit names `itl` or `longest_gap`"
        }
        Some(_) => "no answer had two chunks, or an older release made the run",
    };
    let (rates, price) = (&stats.rates, evidence.run.workload.price_per_hour);
    let has_cost =
        rates.cost_per_million_output_tokens.or(rates.cost_per_million_prompt_tokens).is_some();
    let no_cost = price.map_or("the workload has no `price_per_hour`", |_| uncounted);
    let no_prompt_rate = if stats.ttft_ms.is_some() { uncounted } else { unstreamed };
    let of_answers = [
        ("itl_ms", stats.itl_ms.is_some(), MEASURED, no_gaps),
        (
            "reasoning_tokens",
            rates.reasoning_tokens.is_some(),
            SERVER,
            "the server does not count them apart from the output",
        ),
        (
            "prompt_tokens_per_s_per_user",
            rates.prompt_tokens_per_s_per_user.is_some(),
            DERIVED,
            no_prompt_rate,
        ),
        ("cost", has_cost, DERIVED, no_cost),
        ("e2e_ms", stats.e2e_ms.is_some(), MEASURED, ""),
        ("ttft_ms", stats.ttft_ms.is_some(), MEASURED, unstreamed),
        ("queue_wait_ms", stats.queue_wait_ms.is_some(), DERIVED, &untimed),
        ("prefill_ms", stats.prefill_ms.is_some(), SERVER, &untimed),
        ("decode_ms", stats.decode_ms.is_some(), decode, unstreamed),
        ("tpot_ms", stats.tpot_ms.is_some(), DERIVED, no_rate),
        ("output_tokens", stats.output_tokens.is_some(), SERVER, uncounted),
        ("prompt_tokens", stats.prompt_tokens.is_some(), SERVER, uncounted),
        ("cached_tokens", stats.cached_tokens.is_some(), SERVER, &uncached),
    ]
    .map(|(figure, is_known, source, why)| match stats.completed {
        0 => (figure, false, source, "no call completed"),
        _ if stats.no_output_why.is_some() && !OF_ANY_API.contains(&figure) => {
            (figure, false, source, NO_OUTPUT)
        }
        _ => (figure, is_known, source, why),
    });

    let why = |figure: &str| evidence.unavailable.get(figure).map(String::as_str);
    let no_metric = why("server_metrics").unwrap_or("the server's /metrics does not report it");
    let no_gpu = |figure| why(figure).or(why("gpu")).unwrap_or("no sample was taken");
    let gpu = summary.gpu.as_ref().map(|gpu| &gpu.total);
    let of_gpu = |figure, value: Option<f64>| (figure, value.is_some(), MEASURED, no_gpu(figure));
    let unread = match (summary.simulated, stats.completed) {
        (true, _) => "simulated answers have no words",
        (_, 0) => "no call completed",
        _ => "the answers were not examined",
    };
    let unchecked = match evidence.run.header.checks_sha256 {
        _ if stats.answers.is_none() && (summary.simulated || stats.no_output_why.is_none()) => {
            unread
        }
        Some(_) => "no prompt that was answered has an `expect`",
        None => "no prompt has an `expect`, and there is no judge",
    };
    let uncounted = match evidence.run.workload.server.recording {
        Some(_) => "the recording saw no request of some repeat",
        None => {
            "the load went through a proxy, which may have retried; set server.recording to count the requests behind it"
        }
    };
    let proxied = "the load went through a proxy; see the report of a recording behind it";
    let others = [
        ("executions", stats.storm.executions.is_some(), MEASURED, uncounted),
        ("wasted", stats.storm.wasted.is_some(), MEASURED, proxied),
        ("answers", stats.answers.is_some(), MEASURED, stats.no_output_why.unwrap_or(unread)),
        ("quality", stats.quality.is_some(), MEASURED, unchecked),
        ("send_lag_ms", stats.send_lag_ms.is_some(), MEASURED, "no call was sent"),
        ("timely", stats.timely.is_some(), MEASURED, "the workload has no deadline"),
        ("server_means", stats.server_means.is_some(), SERVER, no_metric),
        ("server_queue", stats.peak_server_queue.is_some(), SERVER, no_metric),
        ("kv_use", stats.peak_kv_use_pct.is_some(), SERVER, no_metric),
        ("gpu", gpu.is_some(), MEASURED, no_gpu("gpu")),
        of_gpu("gpu_memory", gpu.and_then(|gpu| gpu.peak_memory_mib)),
        of_gpu("gpu_server_memory", gpu.and_then(|gpu| gpu.peak_server_memory_mib)),
        of_gpu("gpu_utilisation", gpu.and_then(|gpu| gpu.mean_utilisation_pct)),
        of_gpu("gpu_power", gpu.and_then(|gpu| gpu.mean_power_w)),
        (
            "gpu_energy",
            stats.energy_j.is_some(),
            MEASURED,
            if summary.simulated { "a simulated GPU uses none" } else { no_gpu("gpu_energy") },
        ),
        (
            "swaps",
            summary.swaps.is_some(),
            MEASURED,
            why("swaps").unwrap_or("no server was asked for several models"),
        ),
    ];
    let describe = |(figure, is_known, source, why): (&'static str, bool, &str, &str)| {
        let source = if summary.simulated { "simulated" } else { source };
        let (source, why) = match summary.imported {
            Some(_) if figure == "timely" => ("imported", "no --deadline was given to `import`"),
            Some(_) if why != "no call completed" => {
                ("imported", "the imported results do not have it")
            }
            _ => (source, why),
        };
        (figure, if is_known { source.to_owned() } else { format!("unknown: {why}") })
    };
    of_answers.into_iter().chain(others).map(describe).collect()
}
