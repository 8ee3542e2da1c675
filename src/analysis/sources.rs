//! Says where each figure comes from, or why it is unknown.

use std::collections::BTreeMap;

use super::Summary;
use super::evidence::Evidence;

const MEASURED: &str = "measured";
const SERVER: &str = "server";
const DERIVED: &str = "derived";

pub fn of(summary: &Summary, evidence: &Evidence) -> BTreeMap<&'static str, String> {
    let (_, stats) = summary.headline();
    let kind = evidence.run.header.pin.server_kind().unwrap_or_default();
    let [untimed, uncached] = match kind.reporting_flags() {
        Some(flags) => flags.map(|flag| format!("start {} with {flag}", kind.title())),
        None => ["the server does not report its prefill time", "the server does not report it"]
            .map(str::to_owned),
    };
    let uncounted = "the server did not count the tokens of every answer";

    let unstreamed = "the answers were not streamed";
    let no_rate = match stats.output_tokens {
        Some(_) => "no answer had two tokens that came apart in time",
        None => uncounted,
    };
    let decode = if stats.ttft_ms.is_some() { MEASURED } else { SERVER };

    let of_answers = [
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
        _ if stats.answers.is_none() => unread,
        Some(_) => "no prompt that was answered has an `expect`",
        None => "no prompt has an `expect`, and there is no judge",
    };
    let uncounted = match evidence.run.workload.server.recording {
        Some(_) => "the recording saw no request of some repeat",
        None => "the load went through a proxy; have them counted behind it with server.recording",
    };
    let proxied = "the load went through a proxy; a recording behind it has them";
    let others = [
        ("executions", stats.storm.executions.is_some(), MEASURED, uncounted),
        ("wasted", stats.storm.wasted.is_some(), MEASURED, proxied),
        ("answers", stats.answers.is_some(), MEASURED, unread),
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
