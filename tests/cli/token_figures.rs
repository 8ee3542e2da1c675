//! Tests the figures of tokens, gaps and cost, and the searches that answer in users and in depth.

use serde_json::{Value, json};

use crate::harness::{Mock, ONCE, Sandbox, assert_says, number, pause};

/// Each step takes 10 ms, and a prompt token 1 ms more. Output tokens add nothing to speak of.
const SERVER: &str = "kind = 'vllm'\nstep = '10ms'\nprefill_tokens_per_s = 1000\ndecode_tokens_per_s = 1e9\nkv_tokens = 5000";

#[track_caller]
fn assert_near(value: &Value, truth: f64) {
    assert!((number(value) / truth - 1.0).abs() < 0.005, "{value} is not {truth}");
}

#[test]
fn tokens_a_second_and_their_cost_are_those_of_a_server_of_known_speed() {
    let sandbox = Sandbox::new();
    sandbox.write("s.toml", SERVER);
    let settings = "price_per_hour = 3.6\ngate.limits = ['itl.p99 < 11ms', 'longest_gap.max < 11ms']\nphase = [{ concurrency = 1, calls = 20 }]";
    sandbox.workload("http://simulated.invalid", settings);
    let warm = sandbox
        .summary_of(&format!("run w.toml --simulate s.toml --isl 490 --osl 51 {ONCE}"))["warm"]
        .take();
    // A call takes 500 ms to its first token, and 500 ms for the other 50.
    let truths = [
        ("output_tokens_per_s", 51.0),
        ("prompt_tokens_per_s", 490.0),
        ("output_tokens_per_s_per_user", 100.0),
        ("prompt_tokens_per_s_per_user", 980.0),
        ("cost_per_million_output_tokens", 1000.0 / 51.0),
    ];
    truths.into_iter().for_each(|(figure, truth)| assert_near(&warm[figure], truth));
    assert_near(&warm["itl_ms"]["p50"], 10.0);
    assert_eq!([&warm["itl_ms"]["count"], &warm["longest_gap_ms"]["count"]], [1000, 20]);
    sandbox.expect(0, "gate run");
    for (figure, truth) in truths {
        let sign = if figure.starts_with("cost") { ["<", ">"] } else { [">", "<"] };
        let good = if sign[0] == "<" { truth * 1.01 } else { truth * 0.99 };
        sandbox.expect(0, &format!("gate run --limit '{figure} {} {good}'", sign[0]));
        sandbox.expect(1, &format!("gate run --limit '{figure} {} {good}'", sign[1]));
    }
}

#[test]
fn one_stall_shows_in_the_longest_gap_and_not_in_the_median() {
    let server = Mock::start(|_, reply| {
        reply.begin();
        for token in 0..20 {
            pause(if token == 10 { 600 } else { 5 });
            reply.token("a ");
        }
        let details = json!({ "reasoning_tokens": 3 });
        reply.finish(json!({ "usage": { "prompt_tokens": 900, "completion_tokens": 23, "completion_tokens_details": details } }));
    });
    let sandbox = Sandbox::new();
    let summary = sandbox.summary_of(&format!("run -u {} --burst 2 {ONCE}", server.url));
    let warm = &summary["warm"];
    assert_eq!([&warm["itl_ms"]["count"], &warm["reasoning_tokens"]], [38, 6]);
    assert!(number(&warm["longest_gap_ms"]["p50"]) > 10.0 * number(&warm["itl_ms"]["p50"]));
    sandbox.expect(1, "gate run --limit 'longest_gap.max < 300ms'");
    assert_says(summary["sources"]["cost"].as_str().unwrap(), &["no `price_per_hour`"]);
}

#[test]
fn the_longest_prompt_is_found_by_the_limit_or_else_by_the_context() {
    let sandbox = Sandbox::new();
    sandbox.write("s.toml", SERVER);
    let find = |flags: &str, out: &str| {
        sandbox
            .expect(
                0,
                &format!("find depth --simulate s.toml --osl 20 --format json {flags} --out {out}"),
            )
            .json()["depth"]
            .take()
    };
    let found = find("--limit 'ttft.max < 1500ms'", "limited");
    assert!((1355.0..1490.0).contains(&number(&found["longest"])), "{found:#}");
    let step = &found["steps"][2];
    assert_eq!(step["length"], 1024);
    assert_near(&step["prefill_tokens_per_s"], 1024.0 / 1.034);
    assert_near(&step["decode_tokens_per_s"], 100.0);
    assert_says(&sandbox.read("limited/report.html"), &["Prefill, tokens a second", "<svg"]);
    assert!((4900.0..=4980.0).contains(&number(&find("", "whole")["longest"])));
    let swept = find("--isl 100,9000", "swept");
    assert_eq!([&swept["longest"], &swept["steps"][1]["result"]], [&json!(100), &json!("fail")]);
    sandbox.expect(1, "find depth --simulate s.toml --limit 'ttft.max < 1ms' --out none");
}

#[test]
fn capacity_is_told_in_users_from_flags_alone() {
    let sandbox = Sandbox::new();
    sandbox.write("s.toml", SERVER);
    let flags =
        "--simulate s.toml --isl 490 --osl 51 --think-time 29s --concurrency 1 --deadline 2s";
    let found = sandbox.expect(0, &format!("find capacity {flags} --format json")).json();
    // One call a second, of which each user makes one in 30 s.
    assert!((29.0..=30.0).contains(&number(&found["capacity"]["users"])));
    assert_says(found["verdict"].as_str().unwrap(), &["users who each think for 29"]);
}

#[test]
fn holding_chunks_back_does_not_pass_a_limit_on_the_median_gap() {
    let server = Mock::start(|_, reply| {
        reply.begin();
        let event =
            format!("data: {}\n\n", json!({ "choices": [{ "delta": { "content": "a " } }] }));
        for _ in 0..4 {
            pause(60);
            reply.chunk(&event.repeat(5));
        }
        reply.finish(json!({ "usage": { "prompt_tokens": 900, "completion_tokens": 20 } }));
    });
    let sandbox = Sandbox::new();
    let warm =
        sandbox.summary_of(&format!("run -u {} --calls 3 {ONCE}", server.url))["warm"].take();
    assert!(number(&warm["itl_ms"]["p50"]) < 5.0);
    sandbox.expect(3, "gate run --limit 'itl.p50 < 5ms'").prints(&["chunks arrived together"]);
}
