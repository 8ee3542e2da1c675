//! Warnings about a run's figures. Each says what was seen, the likely cause, and what to try.

use super::evidence::Evidence;
use super::oddities::Truncation;
use super::storm::VIA;
use super::{Stats, Summary, TOLERATED_DELAY_MS, generator, load, verdict};
use crate::config::Reuse;
use crate::record::ColdMethod;
use crate::terms::{Warning, WarningCode};
use crate::units::{count, counted, figure, millis, share, time_ms};

type Check = fn(&Summary, &Evidence) -> Option<String>;

const CHECKS: &[(WarningCode, Check)] = &[
    (WarningCode::ServerDied, |_, evidence| verdict::death(evidence)),
    (WarningCode::Incomplete, verdict::incomplete),
    (WarningCode::FaultMissed, |_, evidence| evidence.missed_fault()),
    (WarningCode::GeneratorLag, generator_lag),
    (WarningCode::GeneratorBound, |summary, _| generator::bottleneck(summary)),
    (WarningCode::GeneratorLimits, |summary, _| generator::crowding(summary)),
    (WarningCode::LateReads, |summary, _| generator::late_reads(summary)),
    (WarningCode::LoadOffPlan, load_off_plan),
    (WarningCode::HiddenRetries, hidden_retries),
    (WarningCode::JoinedByTime, joined_by_time),
    (WarningCode::PolicyIdle, policy_idle),
    (WarningCode::PolicySignal, policy_signal),
    (WarningCode::Unfinished, unfinished),
    (WarningCode::PromptCache, prompt_cache),
    (WarningCode::PromptTruncated, prompt_truncated),
    (WarningCode::ShortOutput, short_output),
    (WarningCode::Unjudged, unjudged),
    (WarningCode::JudgePassedNone, judge_passed_none),
    (WarningCode::BrokenAnswers, broken_answers),
    (WarningCode::HiddenReasoning, hidden_reasoning),
    (WarningCode::BufferedStream, buffered_stream),
    (WarningCode::ProxyOutput, proxy_output),
    (WarningCode::UnknownOutput, unknown_output),
    (WarningCode::NoUsage, no_usage),
    (WarningCode::FewCalls, few_calls),
    (WarningCode::BelowCapacity, load::below_capacity),
];

/// Recordings and imports skip these warnings, which concern settings that their clients did not use.
const NOT_OF_RECORDINGS: [WarningCode; 3] =
    [WarningCode::PromptCache, WarningCode::ShortOutput, WarningCode::PolicyIdle];

pub fn of(summary: &Summary, evidence: &Evidence) -> Vec<Warning> {
    let found = CHECKS
        .iter()
        .filter(|(code, _)| evidence.run.header.has_own_load() || !NOT_OF_RECORDINGS.contains(code))
        .filter_map(|(code, check)| Some(Warning::new(code.clone(), check(summary, evidence)?)));
    found.chain(evidence.warnings.iter().cloned()).collect()
}

/// Warns if calls were sent late, either relative to the measured latency or by over 100 ms.
fn generator_lag(summary: &Summary, _: &Evidence) -> Option<String> {
    let lagging = |&(state, stats): &(&str, &Stats)| {
        let lag = stats.send_lag_ms?;
        let (p99, max) = (lag.p99.ms()?, lag.max.ms()?);
        let typical =
            stats.ttft_ms.or(stats.e2e_ms).and_then(|times| times.p50.ms()).unwrap_or(0.0);
        let rates = stats.sent_per_s.zip(stats.offered_per_s).map(|(sent, offered)| {
            format!(", and sent {} calls/s of the {} planned", figure(sent), figure(offered))
        });
        (p99 > (typical / 10.0).max(TOLERATED_DELAY_MS) || max > 100.0).then(|| {
            format!(
                "the load generator sent {state} calls late (p99 {}, at worst {}){}; the delay is part \
                 of their latency, so give stormgauge a core of its own",
                lag.p99,
                lag.max,
                rates.unwrap_or_default()
            )
        })
    };
    summary.states().iter().rev().find_map(lagging)
}

fn load_off_plan(_: &Summary, evidence: &Evidence) -> Option<String> {
    let phases = Some(evidence.off_plan()).filter(|phases| !phases.is_empty())?.join("; ");
    Some(format!(
        "{phases}; make each phase much longer than one conversation, and start many conversations \
         in it. A failed turn also lowers the load, as it ends its conversation"
    ))
}

fn hidden_retries(summary: &Summary, evidence: &Evidence) -> Option<String> {
    evidence.run.workload.server.via.as_ref()?;
    let (state, stats) = summary.headline();
    Some(format!(
        "the proxy is a retry layer of its own: it added {} to the {} that the clients made for {}",
        counted(*stats.storm.retries.get(VIA)?, "request"),
        count(stats.storm.attempts),
        counted(stats.calls, &format!("{state} call"))
    ))
}

fn joined_by_time(_: &Summary, evidence: &Evidence) -> Option<String> {
    evidence.joined.values().any(Option::is_some).then(|| {
        "the proxy does not pass X-Request-Id on, so every request that the recording saw during \
         a repeat is counted, including those of other clients"
            .to_owned()
    })
}

fn unknown_source<'a>(summary: &'a Summary, figure: &str) -> Option<&'a String> {
    summary.sources.get(figure).filter(|source| source.starts_with("unknown"))
}

fn policy_idle(summary: &Summary, evidence: &Evidence) -> Option<String> {
    let unknown = |gauge: &&str| unknown_source(summary, gauge);
    let needed = evidence.run.policy.needed_gauges();
    let any_of =
        needed.iter().find(|any_of| any_of.iter().all(|gauge| unknown(gauge).is_some()))?;
    let (gauges, why) = (any_of.join(" or "), unknown(&any_of[0])?);
    Some(format!("a part of the gateway never acted: it depends on {gauges}, which is {why}"))
}

fn policy_signal(summary: &Summary, evidence: &Evidence) -> Option<String> {
    let why = unknown_source(summary, "queue_wait_ms")?;
    let steers = evidence.run.policy.gateway.as_ref()?.steers_by_queue_wait();
    steers.then(|| format!("the gateway's adaptive limit (aimd) went by the time to the first output, because queue wait is {why}"))
}

fn unfinished(_: &Summary, evidence: &Evidence) -> Option<String> {
    let (youngest, oldest) = evidence.oddities.unfinished_ages_us?;
    Some(format!(
        "the run ended with {} still open, after waits of {} to {}; they count as unanswered",
        counted(evidence.oddities.unfinished, "call"),
        time_ms(millis(youngest)),
        time_ms(millis(oldest))
    ))
}

fn prompt_cache(summary: &Summary, evidence: &Evidence) -> Option<String> {
    let (_, stats) = summary.headline();
    let hits = stats.cached_tokens.zip(stats.prompt_tokens);
    let seen = hits.map(|(cached, all)| {
        format!("{} of prompt tokens came from the server's cache", share(cached, all))
    });
    if evidence.run.workload.prompts.reuse == Reuse::Fresh {
        let expected = evidence.run.header.prompts.shared_messages > 0
            || evidence.run.workload.shares_prefixes();
        let mostly_cached = hits.is_some_and(|(cached, all)| cached > all / 2);
        return seen.filter(|_| mostly_cached && !expected).map(|seen| {
            format!(
                "{seen} although reuse is \"fresh\"; a long template or shared tools can do that"
            )
        });
    }
    let calls: u64 = summary.states().iter().map(|(_, stats)| stats.calls).sum();
    let prompts = evidence.oddities.prompts_used.len() as u64;
    let cause = match calls > prompts {
        true => format!("{} served {}", counted(prompts, "prompt"), counted(calls, "call")),
        false => "an earlier run may have sent the same prompts".to_owned(),
    };
    let seen =
        seen.unwrap_or("the server's prefix cache may have spared it the prefill".to_owned());
    let was_bypassed =
        summary.cold_start.as_ref().is_some_and(|cold| cold.method == ColdMethod::CacheBypassed);
    let mut caveats = String::new();
    if was_bypassed {
        caveats +=
            "; the cold repeat bypassed the cache, so the first warm one may have found it empty";
    }
    if summary.capacity.is_some_and(|capacity| capacity.on_cache_hits) {
        caveats += "; capacity was measured on cached prompts, so a prompt's first use loads the \
                    server more than planned";
    }
    Some(format!(
        "{cause}, and {seen}{caveats}; set reuse = \"fresh\" to give each call a unique prefix"
    ))
}

fn prompt_truncated(_: &Summary, evidence: &Evidence) -> Option<String> {
    let (sent, kept, sign) = evidence.oddities.worst_truncation?;
    let (sent, kept) = (count(sent), count(kept));
    let example = match sign {
        Truncation::UnderLeast => format!("of at least {sent} tokens it counted {kept}"),
        Truncation::FillsContext => format!("one fills its whole context of {kept} tokens"),
        Truncation::UnderEstimate => {
            format!(
                "of about {sent} tokens, which is more than its context holds, it counted {kept}"
            )
        }
    };
    Some(format!(
        "the server seems to have truncated the prompts of {}: {example}; raise its context length \
         (Ollama: num_ctx)",
        counted(evidence.oddities.truncated, "call")
    ))
}

fn short_output(summary: &Summary, evidence: &Evidence) -> Option<String> {
    let ((_, stats), sampling) = (summary.headline(), &evidence.run.workload.sampling);
    let mean = stats.output_tokens.filter(|_| stats.completed > 0)? as f64
        / stats.gaps.tokens.generated() as f64;
    let least_allowed = evidence.oddities.max_tokens?.0;
    let cause = match sampling.ignore_eos {
        true if evidence.oddities.shorter_than_asked > 0 => "the server did not keep to ignore_eos",
        false if mean < least_allowed as f64 / 4.0 => {
            "ignore_eos = true forces the length, except on Ollama"
        }
        _ => return None,
    };
    let (mean, allowed) = (figure(mean), count(least_allowed));
    Some(format!("answers averaged {mean} tokens of the {allowed} allowed; {cause}"))
}

fn unjudged(summary: &Summary, evidence: &Evidence) -> Option<String> {
    let states = summary.states();
    let answers =
        states.iter().flat_map(|(_, stats)| &stats.quality).map(|quality| quality.unjudged).sum();
    let why =
        evidence.rulings.first_error.as_deref().unwrap_or("it was not asked, as the run stopped");
    (answers > 0).then(|| {
        format!(
            "the judge gave no verdict on {}: {why}; it must exit 0 for a pass and 1 for a fail",
            counted(answers, "answer")
        )
    })
}

fn judge_passed_none(summary: &Summary, _: &Evidence) -> Option<String> {
    let quality = summary.headline().1.quality.as_ref()?;
    (quality.passed == 0 && quality.missed.contains_key("judge")).then(|| {
        "the judge passed no answer; a script that crashes often exits 1 too, so try it by hand"
            .into()
    })
}

fn broken_answers(summary: &Summary, _: &Evidence) -> Option<String> {
    let answers = summary.headline().1.answers?;
    ((answers.empty + answers.looping) * 20 > answers.count).then(|| {
        format!(
            "{} of the answers are empty and {} end in a loop; check the chat template, the \
             sampling and max_tokens, which reasoning can use up",
            share(answers.empty, answers.count),
            share(answers.looping, answers.count)
        )
    })
}

fn hidden_reasoning(_: &Summary, evidence: &Evidence) -> Option<String> {
    let calls = evidence.oddities.with_hidden_reasoning;
    (calls > 0).then(|| {
        format!(
            "the reasoning tokens of {} were counted but never streamed; their time is part of TTFT, \
             and the time per token covers the streamed tokens only",
            counted(calls, "call")
        )
    })
}

/// Warns if enough answers were buffered to move the 95th percentile.
fn buffered_stream(summary: &Summary, evidence: &Evidence) -> Option<String> {
    let oddities = &evidence.oddities;
    (oddities.buffered * 20 > oddities.streamed && !summary.simulated).then(|| {
        format!(
            "in {} of the streamed answers the first tokens arrived together, up to {} at once, so \
             TTFT is later than the first token was made, and the time per token covers only the \
             tokens after them; turn off buffering in the server and any proxy in front of it \
             (nginx: proxy_buffering off)",
            share(oddities.buffered, oddities.streamed),
            count(oddities.most_buffered_tokens)
        )
    })
}

fn proxy_output(_: &Summary, evidence: &Evidence) -> Option<String> {
    let calls = evidence.oddities.with_extra_chunks;
    (calls > 0).then(|| {
        format!(
            "{} got more chunks of output than the server counted tokens, so a proxy may be \
             streaming text of its own, such as a loading message; their TTFT may be that text's, \
             and their time per token is left out. Turn that text off, or test the server directly",
            counted(calls, "call")
        )
    })
}

fn unknown_output(_: &Summary, evidence: &Evidence) -> Option<String> {
    Some(format!(
        "the replies to {} held something that stormgauge cannot read, such as {}; if it is output, \
         then their times to the first token, their outcomes and the checks of their answers may be \
         wrong",
        counted(evidence.oddities.with_unknown_output, "call"),
        evidence.oddities.first_unknown_output.as_ref()?
    ))
}

fn no_usage(summary: &Summary, _: &Evidence) -> Option<String> {
    let (_, stats) = summary.headline();
    stats.no_output_why.map_or(stats.output_tokens, |_| stats.prompt_tokens).is_none().then(|| {
        "the server did not report usage for every answer, so token counts are unknown; \
         stormgauge does not guess them from the number of chunks"
            .to_owned()
    })
}

fn few_calls(summary: &Summary, _: &Evidence) -> Option<String> {
    let (state, stats) = summary.headline();
    (1..100).contains(&stats.calls).then(|| {
        format!(
            "the run has only {}, so its p95 rests on fewer than 5 of them and will vary from run to run; send 100 or more",
            counted(stats.calls, &format!("{state} call"))
        )
    })
}
