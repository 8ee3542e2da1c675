//! The load that reaches the server is the load that was planned.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::Barrier;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Mock, ONCE, Request, Sandbox, assert_says, number, pause, warning};

/// Starts a server that answers only once `calls` calls are open at the same time.
fn holding(calls: usize) -> Mock {
    let all_here = Barrier::new(calls);
    Mock::start(move |_, reply| {
        all_here.wait();
        reply.answer();
    })
}

fn ten_prompts(sandbox: &Sandbox) {
    let lines = (0..10).map(|number| format!("{}\n", json!({ "prompt": format!("q{number}") })));
    sandbox.write("p.jsonl", lines.collect::<String>());
}

#[test]
fn a_concurrency_of_300_is_300_at_once() {
    let server = holding(300);
    let flags = format!("--max-concurrency 300 --num-prompts 300 --drain 60s {ONCE}");
    let summary = Sandbox::new().summary_of(&format!("run --url {} {flags}", server.url));
    assert_eq!(summary["warm"]["completed"], 300);
}

#[test]
fn a_low_open_file_limit_is_raised_or_refused_and_never_blamed_on_the_server() {
    let (mut sandbox, server) = (Sandbox::new(), holding(500));
    let run = format!("run --url {} --concurrency 500 --calls 500 --drain 60s {ONCE}", server.url);
    sandbox.prelude = "ulimit -n 256";
    sandbox.expect(5, &run).complains(&["256 open files", "ulimit -Hn"]);
    assert!(server.requests().is_empty());

    sandbox.prelude = "ulimit -Sn 256";
    assert_eq!(sandbox.summary_of(&run)["warm"]["completed"], 500);

    let server = Mock::start(|_, reply| reply.hang());
    sandbox.prelude = "ulimit -n 100";
    let open_loop = format!("run --url {} --rate 200 --calls 300 --cold 0 --out open", server.url);
    sandbox.expect(5, &open_loop).complains(&["this machine could not open another connection"]);
    assert_eq!(sandbox.report("open")["warm"]["outcomes"]["error"], 0);
}

#[test]
fn a_calls_parts_add_up_and_the_clients_wait_is_not_the_servers_queue() {
    let server = Mock::start(|_, reply| {
        reply.begin();
        pause(300);
        reply.token("a");
        pause(200);
        reply.token("b");
        reply.finish(json!({ "timings": { "prompt_ms": 100, "predicted_n": 2 } }));
    });
    let sandbox = Sandbox::new();
    let flags = "--request-rate 10 --num-prompts 3 --max-concurrency 1 --arrivals even";
    let summary = sandbox.summary_of(&format!("run --url {} {flags} {ONCE}", server.url));
    let calls = sandbox.lines("run/calls.jsonl");
    for (call, least_wait_ms) in calls.iter().zip([0.0, 400.0, 800.0]) {
        let us = |name: &str| number(&call["figures"][format!("{name}_us")]);
        let parts =
            ["client_wait", "send_lag", "retry", "gateway_wait", "queue_wait", "prefill", "decode"];
        assert_eq!(parts.map(us).iter().sum::<f64>(), us("e2e"));
        assert!(us("client_wait") >= least_wait_ms * 1e3 && us("queue_wait") >= 200e3, "{call}");
        assert_eq!((us("prefill"), us("ttft") + us("decode")), (100e3, us("e2e")));
    }
    assert_eq!(calls[0]["figures"]["client_wait_us"], 0);
    assert_eq!(summary["sources"]["queue_wait_ms"], "derived");
}

#[test]
fn a_generator_that_falls_behind_says_so_and_its_delay_counts() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    let flags = "--rate 50 --duration 2s --arrivals even";
    let running = sandbox.spawn(&format!("run --url {} {flags} {ONCE}", server.url));
    running.wait_until("the load has begun", || server.attempts().len() > 5);
    running.signal(Signal::STOP);
    pause(2200);
    running.signal(Signal::CONT);
    running.expect(0);

    let summary = sandbox.json("run/summary.json");
    let warm = &summary["warm"];
    assert_eq!(warm["completed"], 100, "late calls are sent, not skipped");
    assert!(number(&warm["send_lag_ms"]["p95"]) > 200.0 && number(&warm["ttft_ms"]["p95"]) > 200.0);
    assert!(number(&warm["sent_per_s"]) < number(&warm["offered_per_s"]));
    assert_says(warning(&summary, "generator_lag"), &["late", "of the 50.0 planned"]);
}

#[test]
fn time_spent_loading_prompts_is_not_taken_from_the_load() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    assert!(Command::new("mkfifo").arg(sandbox.path("p.jsonl")).status().unwrap().success());
    let flags = "--dataset-path p.jsonl --rate 10 --duration 2s --arrivals even";
    let running = sandbox.spawn(&format!("run --url {} {flags} {ONCE}", server.url));
    pause(1500);
    ten_prompts(&sandbox);
    running.expect(0);
    let attempts = server.attempts();
    assert_eq!(attempts.len(), 20);
    assert!((attempts[19].at - attempts[0].at).as_millis() > 1400);
}

#[test]
fn fresh_calls_differ_from_their_first_words_by_run_arm_and_call_but_not_by_attempt() {
    let server = Mock::start(|attempt, reply| match attempt.number % 2 {
        0 => reply.whole("500 Oops", ""),
        _ => reply.answer(),
    });
    let sandbox = Sandbox::new();
    ten_prompts(&sandbox);
    sandbox.write("a.toml", "retry = [{ attempts = 2 }]");
    sandbox.write("b.toml", "retry = [{ attempts = 2 }]");
    let flags = "--prompts p.jsonl --calls 5 --warm 1 --policy a.toml --policy b.toml";
    for _ in 0..2 {
        sandbox.expect(0, &format!("run --url {} {flags}", server.url));
    }
    let attempts = server.attempts();
    assert!(
        attempts.chunks(2).all(|two| (two[0].id(), &two[0].body) == (two[1].id(), &two[1].body))
    );
    let tags: BTreeSet<_> = attempts.iter().map(|attempt| &attempt.last_message()[..12]).collect();
    let ids: BTreeSet<_> = attempts.iter().map(Request::id).collect();
    assert_eq!((attempts.len(), tags.len(), ids.len()), (80, 40, 40));
    assert!(attempts.iter().all(|attempt| attempt.last_message().len() == 14));
}

#[test]
fn a_system_message_that_all_prompts_share_stays_cacheable() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    let system = json!({ "role": "system", "content": "Be brief." });
    let line = |text| json!({ "messages": [system, { "role": "user", "content": text }] });
    sandbox.write("p.jsonl", format!("{}\n{}", line("a"), line("b")));
    sandbox.expect(0, &format!("run --url {} --prompts p.jsonl --calls 2 {ONCE}", server.url));
    for attempt in server.attempts() {
        assert!(attempt.body["messages"][0] == system && attempt.last_message().starts_with('['));
    }
}

#[test]
fn cached_prompts_go_out_unchanged_with_a_warning_and_nothing_primes_them() {
    let usage = json!({ "prompt_tokens": 100, "prompt_tokens_details": { "cached_tokens": 90 } });
    let server = Mock::start(move |_, reply| reply.answer_with(json!({ "usage": usage })));
    let sandbox = Sandbox::new();
    ten_prompts(&sandbox);
    let phases = "phase = [{ load = '1%', calls = 1 }, { concurrency = 4, calls = 99 }]";
    sandbox.workload(&server.url, &format!("calibration = '200ms'\n{phases}"));
    let summary =
        sandbox.summary_of(&format!("run w.toml --prompts p.jsonl --reuse cached {ONCE}"));

    let advice = ["10 prompts served 100 calls", "90% of prompt tokens", "reuse = \"fresh\""];
    assert_says(warning(&summary, "prompt_cache"), &advice);
    assert_eq!(summary["warm"]["cached_tokens"], 9000);
    let (measured, others): (Vec<_>, Vec<_>) = server
        .requests()
        .into_iter()
        .filter(|one| one.body != Value::Null)
        .partition(Request::is_measured);
    assert!(measured.iter().all(|call| call.last_message().starts_with('q')));
    assert!(others.len() > 10 && others.iter().all(|other| !other.last_message().starts_with('q')));
}

#[test]
fn an_infinite_rate_is_a_burst_as_in_vllms_benchmark() {
    let (sandbox, server) = (Sandbox::new(), holding(7));
    sandbox.expect(0, &format!("run -u {} --request-rate inf --num-prompts 7 {ONCE}", server.url));
    assert_eq!(sandbox.json("run/run.json")["workload"]["phase"][0]["burst"], 7);
}
