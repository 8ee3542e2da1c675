//! Tests the triggers by which `retest` decides that a run is out of date.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustix::process::Signal;

use crate::harness::{Mock, ONCE, Sandbox, Setup, capture, captured_routes};
use crate::pins::upgradable;

/// Runs `retest`, and returns the names of the first run's triggers that are in `state`.
fn triggers(sandbox: &Sandbox, code: i32, flags: &str, state: &str) -> String {
    let review = sandbox.expect(code, &format!("retest run --format json {flags}")).json();
    let all = review["runs"][0]["triggers"].as_array().unwrap();
    let names =
        all.iter().filter(|one| one["state"] == state).map(|one| one["name"].as_str().unwrap());
    names.collect::<Vec<_>>().join(" ")
}

fn fired(sandbox: &Sandbox, flags: &str) -> String {
    triggers(sandbox, 1, flags, "fired")
}

#[test]
fn a_changed_server_fires_and_gets_no_load() {
    let (sandbox, switch) = (Sandbox::new(), Arc::default());
    let server = upgradable(&switch).answering();
    sandbox.expect(0, &format!("run --url {} --burst 2 {ONCE}", server.url));
    let (url, asked) = (format!("--url {}", server.url), server.requests().len());
    assert_eq!(triggers(&sandbox, 0, "", "holds"), "age");
    sandbox.expect(0, "retest run").prints(&["Not checked", "give --url", "give --policy"]);
    assert_eq!(server.requests().len(), asked, "with no --url, no server is contacted");

    assert!(triggers(&sandbox, 0, &url, "holds").contains("tokenizer template runtime"));
    switch.store(true, Ordering::SeqCst);
    assert_eq!(fired(&sandbox, &url), "runtime");
    let ran = sandbox.expect(1, &format!("retest run {url}"));
    ran.prints(&["runtime.build was b1-3c585b3, and is b2-0000000"]);
    assert_eq!(server.attempts().len(), 2);

    let other = Setup::routes(|request, reply| {
        if request.path() != "/v1/models" {
            return captured_routes("llamacpp", request, reply);
        }
        let models = capture("llamacpp/models");
        let (_, body) = models.split_once("\n\n").or(models.split_once("\r\n\r\n")).unwrap();
        let mut models: serde_json::Value = serde_json::from_str(body).unwrap();
        models["data"][0]["id"] = "another".into();
        reply.json(models);
        true
    })
    .answering();
    assert_eq!(fired(&sandbox, &format!("--url {}", other.url)), "model");
}

#[test]
fn each_part_of_a_pin_fires_its_own_trigger() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    let fields = [
        ("model.quantisation", "model"),
        ("model.architecture", "model_family"),
        ("tokenizer.fingerprint", "tokenizer"),
        ("template.text", "template"),
        ("runtime.build", "runtime"),
        ("hardware.gpu", "gpu"),
        ("hardware.driver", "driver"),
    ];
    let declare = |changed: &str| {
        // "204 tokens" matches the tokenizer fingerprint that is measured on the mock. The mock
        // reports none of the other fields, so any value works for them.
        let value = |field| if field == changed { "other" } else { "204 tokens" };
        let line = |&(field, _): &(_, _)| format!("declared.{field} = '{}'\n", value(field));
        let lines: String = fields.iter().map(line).collect();
        sandbox.workload(&server.url, &format!("{lines}phase = [{{ burst = 1 }}]"));
    };
    declare("");
    sandbox.expect(0, &format!("run w.toml {ONCE}"));
    sandbox.expect(0, "retest run --workload w.toml");
    for (field, trigger) in fields {
        declare(field);
        assert_eq!(fired(&sandbox, "--workload w.toml"), trigger);
    }
}

#[test]
fn more_demand_or_another_policy_fires() {
    let sandbox = Sandbox::new();
    let workload = |words: u32, burst: u32, policy: &str| {
        let phases =
            format!("phase = [{{ burst = {burst}, duration = '1m' }}, {{ rate = 2, calls = 9 }}]");
        let top = format!("server.url = 'http://127.0.0.1:1'\npolicy = '{policy}'");
        sandbox.write("w.toml", format!("{top}\nprompts.synthetic.words = {words}\n{phases}"));
    };
    workload(100, 20, "backoff");
    let tested = sandbox.summary_of("run w.toml --simulate vllm --out run")["tested"].take();
    assert_eq!(tested["concurrent_calls"], 20);
    let context = tested["context_tokens"].as_u64().unwrap();

    let same = format!("--users 20 --context {context} --rate 2 --policy backoff --traffic run");
    assert_eq!(triggers(&sandbox, 0, &same, "holds"), "context concurrency rate policy age");
    sandbox.expect(0, "retest run --workload w.toml");
    assert_eq!(fired(&sandbox, "--users 21"), "concurrency");
    assert_eq!(fired(&sandbox, &format!("--context {}", context + 1)), "context");
    assert_eq!(fired(&sandbox, "--rate 2.5"), "rate");
    assert_eq!(fired(&sandbox, "--policy immediate"), "policy");

    workload(400, 30, "stacked");
    assert_eq!(fired(&sandbox, "--workload w.toml"), "context concurrency policy");
    sandbox.expect(0, "run w.toml --simulate vllm --out today");
    assert_eq!(fired(&sandbox, "--traffic today"), "context concurrency");
}

#[test]
fn an_archive_lists_every_run_and_which_are_too_old() {
    let sandbox = Sandbox::new();
    for out in ["reports/new", "reports/2020/old"] {
        sandbox.expect(0, &format!("run --simulate vllm --burst 1 --out {out}"));
    }
    sandbox.expect(0, "retest").prints(&["due for 0 of 2 runs"]);
    let mut old = sandbox.json("reports/2020/old/run.json");
    old["started_at"] = "2020-01-01T00:00:00Z".into();
    sandbox.write("reports/2020/old/run.json", old.to_string());
    let ran = sandbox.expect(1, "retest reports");
    ran.prints(&[
        "due for 1 of 2 runs",
        "reports/2020/old (simulated) 2020-01-01 2020-03-31 no yes",
    ]);

    sandbox.expect(0, "retest reports --max-age 30000d");
    sandbox.write("reports/broken/run.json", "{");
    sandbox.expect(2, "retest --max-age 30000d").prints(&["Unreadable", "reports/broken"]);
}

#[test]
fn what_was_planned_but_never_served_does_not_count_as_tested() {
    let server = Mock::start(|request, reply| match request.last_message().len() {
        1000.. => reply.whole("400 Too Long", ""),
        _ => reply.answer(),
    });
    let sandbox = Sandbox::new();
    sandbox.write(
        "p.jsonl",
        format!("{{\"prompt\": \"Hi\"}}\n{{\"prompt\": \"{}\"}}", "word ".repeat(900)),
    );
    let phases = "phase = [{ rate = 20, calls = 4 }, { rate = 900, duration = '1h' }]";
    let top = format!("server = {{ url = '{}', command = ['false'] }}", server.url);
    sandbox.write("today.toml", format!("extend = 'w.toml'\n{top}\nretest.max_age = '1ms'"));
    sandbox.write(
        "w.toml",
        format!("server.url = '{}'\nprompts.file = 'p.jsonl'\n{phases}", server.url),
    );
    let running = sandbox.spawn(&format!("run w.toml {ONCE}"));
    running.wait_until("the second phase has begun", || server.attempts().len() > 4);
    running.signal(Signal::INT);
    running.expect(130);

    sandbox.expect(0, "retest run --rate 20").prints(&["the run is incomplete"]);
    assert_eq!(fired(&sandbox, "--rate 21"), "rate");
    assert_eq!(fired(&sandbox, "--traffic run"), "context rate");
    assert_eq!(
        fired(&sandbox, &format!("--workload today.toml --url {}", server.url)),
        "context rate age"
    );
}

#[test]
fn calls_that_waited_for_the_clients_own_cap_never_met_the_server_together() {
    let sandbox = Sandbox::new();
    sandbox.expect(0, "run --simulate vllm --rate 50 --calls 40 --concurrency 2 --out run");
    sandbox.expect(0, "retest run --users 2 --rate 1").prints(&["rate: the run does not tell"]);
    assert_eq!(fired(&sandbox, "--users 3"), "concurrency");
}
