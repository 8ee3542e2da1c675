//! The labelled lines above and below the report's tables.

use super::page::Facts;
use crate::analysis::{Energy, FaultSummary, Generator, GpuFigures, Stats, Summary, Swaps};
use crate::config::{FaultKind, Load, Phase, Reuse};
use crate::console::excerpt;
use crate::record::{ColdMethod, FaultMethod, Outlook, Run};
use crate::secrets::masked_url;
use crate::terms::Outcome;
use crate::units::{count, counted, figure, share, time_ms};

const SHOWN_ERRORS: usize = 3;

fn joined(parts: impl IntoIterator<Item = Option<String>>, between: &str) -> String {
    parts.into_iter().flatten().collect::<Vec<_>>().join(between)
}

pub fn set_up(run: &Run, summary: &Summary) -> Facts {
    let (pin, header) = (&run.header.pin, &run.header);
    let faults = summary.faults.iter().map(|seen| ("Fault", fault(run, seen)));
    if header.recorded {
        let server = if header.simulated {
            "a simulated server".to_owned()
        } else {
            masked_url(&run.workload.server.url)
        };
        let source = format!("real clients' calls to {server}");
        let enforced = super::policy::gateway(&run.policy);
        return [("Recorded", source)].into_iter().chain(enforced).chain(faults).collect();
    }
    if let Some(imported) = &header.imported {
        let names = joined(imported.files.iter().map(|file| Some(excerpt(&file.name, 60))), ", ");
        let server = pin.server_kind().map(|kind| ("Server", kind.title().to_owned()));
        let model = pin.text("model.name").map(|name| ("Model", name));
        let source = ("Imported", format!("from {}: {names}", imported.from));
        return [source].into_iter().chain(server).chain(model).collect();
    }
    let kind = pin.server_kind().unwrap_or_default().title().to_owned();
    let server = [
        Some(joined([Some(kind), pin.text("runtime.build")], " ")),
        header.simulation.is_none().then(|| masked_url(&run.workload.server.url)),
        (run.workload.pool_size() > 1)
            .then(|| format!("one of {} replicas", run.workload.pool_size())),
        run.workload.server.via.as_ref().map(|via| format!("via {}", masked_url(via))),
        pin.text("runtime.slots").map(|slots| format!("slots {slots}")),
        pin.text("runtime.context_length").map(|length| format!("context {length}")),
    ];
    let weights =
        pin.text("model.weights").map_or("weights unknown".to_owned(), |hash| excerpt(&hash, 19));
    let model = [pin.text("model.name"), pin.text("model.quantisation"), Some(weights)];
    let reuse = match (run.workload.prompts.reuse, header.prompts.shared_messages) {
        (Reuse::Cached, _) => "sent unchanged, so the prompt cache may hit",
        (Reuse::Fresh, 0) => "each made unique so that the prompt cache cannot hit",
        (Reuse::Fresh, _) => "each made unique after the shared system message",
    };
    let load = [
        Some(format!("{}, {reuse}", counted(header.prompts.count as u64, "prompt"))),
        summary.capacity.map(|most| format!("capacity {} calls/s", figure(most.calls_per_s))),
        (header.time_scale != 1.0).then(|| format!("all times scaled by {}", header.time_scale)),
        header.like.as_ref().map(|id| format!("replaying run {id}")),
        (!header.merged_from.is_empty())
            .then(|| format!("merged from {}", counted(header.merged_from.len() as u64, "shard"))),
    ];
    let mut facts = vec![
        ("Server", joined(server, ", ")),
        ("Model", joined(model, ", ")),
        ("Load", joined(load, "; ")),
    ];
    facts.retain(|&(label, _)| label != "Model" || !summary.simulated);
    facts.extend(pin.others().map(|(label, other)| {
        let weights = other.text("model.weights").map(|hash| excerpt(&hash, 19));
        let parts = [
            other.server_kind().map(|kind| kind.title().to_owned()),
            other.text("model.quantisation"),
            weights,
        ];
        ("Also", format!("{}: {}", excerpt(label, 60), joined(parts, ", ")))
    }));
    facts.extend(super::policy(&run.policy, &run.workload));
    facts.extend(bursts(run, summary));
    facts.extend(faults);
    if let Some(cold) = &summary.cold_start {
        let done = match cold.method {
            ColdMethod::Restart => "the server was restarted",
            ColdMethod::Unload => "the model was unloaded",
            ColdMethod::CacheEmptied => "the prompt cache was emptied, but the model stayed loaded",
            ColdMethod::CacheBypassed => {
                "the prompt cache was bypassed, but the model stayed loaded"
            }
        };
        let load = match (cold.load_ms, &cold.why) {
            (Some(ms), _) => Some(format!("load time {}", time_ms(ms))),
            (None, None) => Some("load time unknown, as the first call got no answer".to_owned()),
            (None, Some(_)) => None,
        };
        facts.push(("Cold", joined([Some(done.to_owned()), load, cold.why.clone()], "; ")));
    }
    facts
}

/// Describes a fault as it was planned, and says how it was caused.
fn fault(run: &Run, seen: &FaultSummary) -> String {
    let lasted = time_ms(seen.lasted_s * 1e3);
    let Some(planned) = run.workload.faults.get(seen.number) else {
        let at = time_ms(seen.at_s * 1e3);
        return format!("{} at {at} for {lasted}", seen.kind);
    };
    let how = match (seen.method, seen.kind) {
        (FaultMethod::Simulated, FaultKind::Restart) => format!("with the model's load, the simulated server was out for {lasted}"),
        (FaultMethod::Simulated, _) => return planned.to_string(),
        (FaultMethod::Process, FaultKind::Restart) => format!("the server was ended and started again, and was ready after at most {lasted}"),
        (FaultMethod::Process, FaultKind::Stall) => "the server's own processes were stopped".to_owned(),
        (FaultMethod::Process, _) => "the server's own processes were stopped for a part of every 20 ms".to_owned(),
        (FaultMethod::Route, _) => "the server was asked to empty its prompt cache".to_owned(),
        (FaultMethod::Connections, FaultKind::Stall | FaultKind::Slow) => "requests and output were held on their way, so the \
            server's own queue did not build as it would; a `server.command` that runs the server itself fixes that".to_owned(),
        (FaultMethod::Connections, _) => "this was done to the connections, while the server ran on".to_owned(),
    };
    format!("{planned}; {how}")
}

/// Reports how spread out each burst was. A burst is planned for one moment, so the largest send
/// lag is its real spread.
fn bursts(run: &Run, summary: &Summary) -> Facts {
    let phases = run.workload.phases.iter().zip(&summary.phases);
    let spread = |(phase, (name, stats)): (&Phase, &(String, Stats))| {
        let is_at_once = matches!(phase.load, Load::Burst(_)) && phase.concurrency.is_none();
        let lag = stats.send_lag_ms.filter(|_| is_at_once && !summary.simulated)?;
        let words = format!(
            "the calls of phase {name} were all sent within {}, and half within {}",
            lag.max, lag.p50
        );
        Some(("Burst", words))
    };
    phases.filter_map(spread).collect()
}

fn generator(own: &Generator, stats: &Stats) -> String {
    let parts = [
        stats.send_lag_ms.map(|lag| format!("p99 send lag {}", lag.p99)),
        own.loop_delay_ms.map(|delay| format!("p99 event-loop delay {}", delay.p99)),
        Some(format!("{}% of a core", figure(own.cpu_pct))),
        Some(format!("up to {}", counted(own.peak_connections, "connection"))),
    ];
    joined(parts, ", ")
}

/// Describes a simulated run at one end of its fit's range.
fn outlook(outlook: Outlook) -> String {
    let share = |pct: Option<f64>, what| pct.map(|pct| format!("{}% {what}", figure(pct)));
    let parts = [
        outlook.recovered.map(|did| if did { "recovered" } else { "did not recover" }.to_owned()),
        share(outlook.timely_pct, "timely"),
        share(outlook.completed_pct, "completed"),
        outlook.ttft_p95_ms.map(|ms| format!("p95 TTFT {}", time_ms(ms))),
        outlook.e2e_p95_ms.map(|ms| format!("p95 end to end {}", time_ms(ms))),
    ];
    format!("if the server takes {} times as long: {}", outlook.slowness, joined(parts, ", "))
}

pub fn findings(summary: &Summary) -> Facts {
    let (_, stats) = summary.headline();
    let unknown = |figure: &str| summary.sources.get(figure).cloned().unwrap_or_default();
    let mut facts = Facts::new();
    for (state, stats) in summary.states() {
        facts.extend(failures(state, stats));
    }
    facts.extend(summary.predicted_range.iter().flat_map(|range| {
        [("Fastest", outlook(range.fastest)), ("Slowest", outlook(range.slowest))]
    }));
    facts.extend(storm(stats));
    if summary.models.len() > 1
        && (summary.swaps.is_some() || summary.replicas.len() < summary.models.len())
    {
        facts.push(("Swaps", summary.swaps.as_ref().map_or_else(|| unknown("swaps"), swaps)));
    }
    facts.extend(stats.storm.executions.is_none().then(|| ("Executions", unknown("executions"))));
    facts.extend(quality(summary));
    if let Some(work) = summary.simulated_work.filter(|work| work.aborted_prompt_tokens > 0) {
        let aborted = share(work.aborted_prompt_tokens, work.prompt_tokens);
        let words = format!(
            "{aborted} of the prompt tokens that the simulated server read were for requests whose client hung up"
        );
        facts.push(("Waste", words));
    }
    if stats.completed > 0 {
        facts.push(("Tokens", tokens(stats, summary.max_tokens)));
        let source = match stats.queue_wait_ms {
            Some(_) => {
                "worked out as the time to the first token, minus the server's prefill time".into()
            }
            None => format!(
                "the queue wait and prefill time of single calls are {}",
                unknown("queue_wait_ms")
            ),
        };
        facts.extend(stats.no_output_why.is_none().then_some(("Queue wait", source)));
    }
    let queue = stats
        .peak_server_queue
        .map(|peak| format!("up to {} waited in the server", counted(peak as u64, "request")));
    let queue = queue.unwrap_or_else(|| unknown("server_queue"));
    let kv_use =
        stats.peak_kv_use_pct.map(|peak| format!("the KV cache was up to {}% full", figure(peak)));
    facts.push(("Queue depth", joined([Some(queue), kv_use], "; ")));
    match &summary.gpu {
        None => facts.push(("GPU", unknown("gpu"))),
        Some(gpu) => facts.extend(gpu.devices.iter().map(|device| {
            let figures = gpu_figures(&device.figures, summary);
            ("GPU", format!("{} {}: {figures}", device.info.index, device.info.name))
        })),
    }
    facts.extend(
        summary.gpu.as_ref().and_then(|gpu| energy(gpu.energy)).map(|words| ("Energy", words)),
    );
    facts.extend(summary.generator.as_ref().map(|own| ("Generator", generator(own, stats))));
    if !summary.warnings.is_empty() {
        let mut codes: Vec<_> =
            summary.warnings.iter().map(|warning| warning.code.to_string()).collect();
        codes.dedup();
        facts.push(("Warnings", codes.join(", ")));
    }
    facts
}

pub fn quality(summary: &Summary) -> Facts {
    let (_, stats) = summary.headline();
    let words = match &stats.quality {
        Some(quality) if quality.missed.is_empty() => None,
        Some(quality) => {
            let missed = quality.missed.iter();
            let missed = missed
                .map(|(check, &answers)| format!("{} failed the check `{check}`", count(answers)));
            let failed = counted(quality.checked - quality.passed, "answer");
            Some(format!("{failed} did not pass: {}", joined(missed.map(Some), ", ")))
        }
        None => stats.answers.and(summary.sources.get("quality").cloned()),
    };
    words.map(|words| ("Quality", words)).into_iter().collect()
}

pub fn storm(stats: &Stats) -> Facts {
    let (storm, wasted) = (&stats.storm, stats.storm.wasted.unwrap_or_default());
    let mut layers: Vec<_> = storm.retries.iter().collect();
    layers.sort_by_key(|&(_, &retries)| std::cmp::Reverse(retries));
    let layers = layers.iter().map(|&(layer, &retries)| format!("{} by {layer}", count(retries)));
    let layers = joined(layers.map(Some), ", ");
    let amplification = stats.amplification.map(|each| {
        format!(". The server got {} requests (executions) for each call", figure(each))
    });
    let attached = (storm.attached > 0).then(|| {
        format!(
            "joined {} to requests that were already running or done",
            counted(storm.attached, "attempt")
        )
    });
    let shed = storm.shed.iter().map(|(why, &attempts)| {
        Some(format!("refused {} because {}", counted(attempts, "attempt"), why.words()))
    });
    let gateway = joined([attached].into_iter().chain(shed), "; ");
    let facts = [
        (!layers.is_empty())
            .then(|| ("Retries", format!("{layers}{}", amplification.unwrap_or_default()))),
        (!gateway.is_empty()).then(|| ("Admission", format!("the gateway {gateway}"))),
        (wasted.executions > 0).then(|| ("Waste", waste(stats))),
    ];
    facts.into_iter().flatten().collect()
}

fn waste(Stats { storm, .. }: &Stats) -> String {
    let wasted = storm.wasted.unwrap_or_default();
    let tokens = |tokens: u64, kind| (tokens > 0).then(|| counted(tokens, kind));
    let output = tokens(wasted.output_tokens, "output token").map(|all| format!("at least {all}"));
    let seen = joined([tokens(wasted.prompt_tokens, "prompt token"), output], " and ");
    let sentences = [
        Some(format!(
            "nobody got the answer to {} of the server's requests ({})",
            count(wasted.executions),
            storm.wasted_share().unwrap_or_default()
        )),
        (!seen.is_empty()).then(|| format!("They cost {seen}")),
        tokens(wasted.unseen_prompt_tokens, "prompt token").map(|unseen| {
            format!(
                "Those that ended before their first token held about {unseen}, which the server \
                 may or may not have read"
            )
        }),
    ];
    joined(sentences, ". ")
}

fn failures(state: &str, stats: &Stats) -> Facts {
    let failed = stats.outcomes.iter().filter(|&(&outcome, _)| outcome != Outcome::Completed);
    let counts = failed.map(|(outcome, &calls)| {
        (calls > 0).then(|| format!("{} {}", count(calls), outcome.words()))
    });
    let counts = joined(counts, ", ");
    let failed_share = share(stats.calls - stats.completed, stats.calls);
    let total = ("Failures", format!("{failed_share} of {state} calls: {counts}"));
    let errors = stats.errors.iter().take(SHOWN_ERRORS);
    let errors = errors
        .map(|error| ("", format!("{} x {}", count(error.calls), excerpt(&error.message, 160))));
    [total].into_iter().filter(|_| !counts.is_empty()).chain(errors).collect()
}

fn tokens(stats: &Stats, max_tokens: Option<u64>) -> String {
    let mean = |tokens: Option<u64>, calls: u64| {
        tokens.map_or("unknown".to_owned(), |all| figure(all as f64 / calls as f64))
    };
    let cached =
        stats.cached_tokens.zip(stats.prompt_tokens).map(|(cached, all)| share(cached, all));
    let answers = stats.gaps.tokens.generated();
    let output = [
        Some(format!("{} out", mean(stats.output_tokens, answers))),
        stats
            .rates
            .reasoning_tokens
            .filter(|&all| all > 0)
            .map(|all| format!("{} of them reasoning", mean(Some(all), answers))),
        max_tokens.map(|most| format!("of at most {}", count(most))),
    ];
    format!(
        "the mean call had {} in ({} cached) and {}",
        mean(stats.prompt_tokens, stats.completed),
        cached.as_deref().unwrap_or("an unknown share"),
        stats.no_output_why.map_or(joined(output, ", "), |why| format!("none out, as {why}"))
    )
}

fn swaps(swaps: &Swaps) -> String {
    if swaps.count == 0 {
        return "no model evicted another".to_owned();
    }
    let unfinished = (swaps.unfinished > 0)
        .then(|| format!("; {} of them did not finish", count(swaps.unfinished)));
    format!(
        "a model was loaded in place of another {}, which took {}{}",
        counted(swaps.count, "time"),
        time_ms(swaps.loading_s * 1e3),
        unfinished.unwrap_or_default()
    )
}

fn energy(energy: Energy) -> Option<String> {
    let parts = [
        Some(format!("{} J in all repeats", figure(energy.energy_j?))),
        energy.joules_per_output_token.map(|each| format!("{} J per output token", figure(each))),
        energy
            .wasted_energy_j
            .filter(|&joules| joules > 0.0)
            .map(|joules| format!("an estimated {} J wasted", figure(joules))),
    ];
    Some(joined(parts, ", "))
}

fn gpu_figures(gpu: &GpuFigures, summary: &Summary) -> String {
    let why = summary.sources.get("gpu_memory").map_or("unknown", String::as_str);
    let memory = match gpu.peak_memory_mib {
        Some(mib) => format!("peak memory {} MiB", figure(mib)),
        None => format!("memory {why}"),
    };
    let parts = [
        Some(memory),
        gpu.peak_server_memory_mib.map(|mib| format!("the server's {} MiB", figure(mib))),
        gpu.mean_utilisation_pct.map(|percent| format!("{percent:.0}% busy")),
        gpu.mean_power_w.map(|watts| format!("{watts:.0} W")),
    ];
    joined(parts, ", ")
}
