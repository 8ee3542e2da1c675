//! Tests how each call's outcome is classified and reported.

use serde_json::{Value, json};

use crate::harness::{Mock, ONCE, Sandbox, assert_says, number, pause, warning};

#[test]
fn failures_count_against_throughput_and_stand_beside_every_percentile() {
    let server = Mock::start(|attempt, reply| {
        if attempt.number % 10 != 3 {
            return reply.answer();
        }
        reply.begin();
        reply.token("a");
        reply.event(json!({ "error": { "message": "boom" } }));
        reply.finish(json!({}));
    });
    // This is 100 calls in a minute, sped up 20 times. The last phase leaves a second for the final
    // answer.
    let sandbox = Sandbox::new();
    let phases = "phase = [{ rate = 50, calls = 99 }, { burst = 1, duration = '1020ms' }]";
    sandbox.workload(&server.url, phases);
    let ran = sandbox.expect(0, &format!("run w.toml {ONCE}"));
    ran.prints(&["90% of 100 warm calls completed.", "10% of warm calls", "10 x", "boom"]);
    ran.prints(&["Percentiles of the completed calls: 90% of warm calls"]);
    let warm = sandbox.json("run/summary.json")["warm"].take();
    assert!((number(&warm["completed_per_hour"]) / 20.0 - 5400.0).abs() < 0.1, "{warm}");
    assert_eq!(
        [&warm["outcomes"]["error"], &warm["ttft_ms"]["count"], &warm["output_tokens"]],
        [10, 90, 9000]
    );
    assert_eq!(warm["ttft_all_ms"]["p95"], "unanswered");
    assert!(warm["ttft_all_ms"]["p90"].is_number() && warm["timely"].is_null());
}

#[test]
fn a_server_that_refuses_everything_gives_no_percentiles_and_a_bad_exit() {
    let server = Mock::start(|_, reply| reply.whole("429 Busy", json!({ "error": "slow down" })));
    let sandbox = Sandbox::new();
    let ran = sandbox.expect(5, &format!("run --url {} --burst 5 {ONCE}", server.url));
    ran.complains(&["turned away every call", "slow down"]);
    let warm = sandbox.json("run/summary.json")["warm"].take();
    assert_eq!(
        (&warm["outcomes"]["refused"], &warm["completed_per_hour"]),
        (&json!(5), &json!(0.0))
    );
    assert_eq!([&warm["ttft_ms"], &warm["e2e_ms"], &warm["queue_wait_ms"]], [&Value::Null; 3]);
}

#[test]
fn every_kind_of_end_has_its_outcome_and_they_add_up_to_the_calls() {
    let server = Mock::start(|attempt, reply| match attempt.number {
        0 => reply.answer(),
        1 => reply.whole("503 Busy", ""),
        2 => reply.whole("500 Oops", ""),
        3 => reply.keeps_alive = false,
        4 => {
            reply.begin();
            reply.token("a");
            reply.end();
        }
        5 => {
            reply.begin();
            reply.token("a");
        }
        6 => {
            reply.begin();
            reply.finish(json!({}));
        }
        _ => reply.hang(),
    });
    let run = format!("run --url {} --burst 10 --drain 2s {ONCE}", server.url);
    let summary = Sandbox::new().summary_of(&run);
    let expected = json!({
        "completed": 1, "refused": 1, "error": 2, "broken_stream": 2, "empty": 1, "unfinished": 3,
        "timed_out": 0,
    });
    assert_eq!((&summary["warm"]["outcomes"], &summary["warm"]["calls"]), (&expected, &json!(10)));
    assert_says(
        warning(&summary, "unfinished"),
        &["3 calls still open, after waits of 2.00 s to 2.00 s"],
    );
    assert_eq!(server.attempts().len(), 10, "no hidden retries");
}

#[test]
fn a_retried_call_is_timed_from_its_planned_arrival_under_one_request_id() {
    let server = Mock::start(|attempt, reply| match attempt.number {
        0 => reply.whole("503 Busy\r\nretry-after: 1", ""),
        1 => reply.whole("503 Busy", ""),
        _ => reply.answer(),
    });
    let sandbox = Sandbox::new();
    sandbox.write("p.toml", "[[retry]]\nattempts = 5\nbackoff.base = '100ms'");
    let flags = "--burst 1 --policy p.toml --deadline 1s";
    let warm =
        sandbox.summary_of(&format!("run --url {} {flags} {ONCE}", server.url))["warm"].take();
    let counts = ["calls", "completed", "timely", "attempts", "executions"].map(|name| &warm[name]);
    assert_eq!(counts, [1, 1, 0, 3, 3]);
    assert!(
        number(&warm["ttft_ms"]["max"]) >= 1200.0 && number(&warm["retry_ms"]["max"]) >= 1200.0
    );

    let (attempts, call) = (server.attempts(), sandbox.lines("run/calls.jsonl").remove(0));
    assert!(
        attempts.len() == 3 && attempts.iter().all(|attempt| call["request_id"] == attempt.id())
    );
    let wait = |retry: usize| {
        number(&call["attempts"][retry]["due_us"])
            - number(&call["attempts"][retry - 1]["ended_us"])
    };
    assert_eq!([wait(1), wait(2)], [1e6, 200e3]);
}

#[test]
fn silence_or_endless_pings_time_out_and_the_run_ends() {
    let server = Mock::start(|attempt, reply| {
        if attempt.number > 0 {
            reply.begin();
        }
        while attempt.number == 2 && reply.chunk(": ping\n\n") {
            pause(10);
        }
        reply.hang();
    });
    let sandbox = Sandbox::new();
    sandbox.write("p.toml", "retry = [{ timeout = '500ms' }]");
    let summary =
        sandbox.summary_of(&format!("run -u {} --calls 3 --policy p.toml {ONCE}", server.url));
    assert_eq!(
        (&summary["warm"]["outcomes"]["timed_out"], &summary["complete"]),
        (&json!(3), &json!(true))
    );
}

#[test]
fn work_that_differs_from_what_was_asked_is_called_out() {
    let run = |flags: &str, last: Value| {
        let (sandbox, server) =
            (Sandbox::new(), Mock::start(move |_, reply| reply.answer_with(last.clone())));
        sandbox.write("long.jsonl", json!({ "prompt": "word ".repeat(8000) }).to_string());
        let ran = sandbox.expect(0, &format!("run --url {} --burst 1 {flags} {ONCE}", server.url));
        (sandbox.json("run/summary.json"), ran)
    };
    let usage = |prompt, output| json!({ "usage": { "prompt_tokens": prompt, "completion_tokens": output } });

    let (summary, _) = run("--prompts long.jsonl", usage(2050, 200));
    assert_says(warning(&summary, "prompt_truncated"), &["truncated", "2,050"]);
    let (summary, _) = run("--prompts long.jsonl", usage(8010, 200));
    assert_eq!(
        [warning(&summary, "prompt_truncated"), warning(&summary, "short_output")],
        ["", ""]
    );

    let (_, ran) = run("--max-tokens 512", usage(500, 40));
    ran.prints(&["40.0 out, of at most 512"]).complains(&["short_output", "ignore_eos"]);

    let (summary, ran) = run("", json!({}));
    assert_eq!(summary["warm"]["output_tokens"], Value::Null);
    ran.prints(&["unknown out"]).complains(&["no_usage"]);

    let mut hidden = usage(500, 100);
    hidden["usage"]["completion_tokens_details"] = json!({ "reasoning_tokens": 80 });
    let (summary, _) = run("", hidden);
    assert_eq!(summary["warm"]["output_tokens"], 100);
    assert_says(warning(&summary, "hidden_reasoning"), &["never streamed"]);
}

#[test]
fn recovery_is_judged_on_the_end_of_the_last_phase() {
    for (fails_until, recovered, opening) in
        [(250, true, "The server recovered "), (9999, false, "The server did not recover")]
    {
        let server =
            Mock::start(move |attempt, reply| match (10..fails_until).contains(&attempt.number) {
                true => reply.whole("503 Busy", ""),
                false => reply.answer(),
            });
        let sandbox = Sandbox::new();
        let phases = "phase = [{ burst = 150, duration = '1s' }, { rate = 100, calls = 300, arrivals = 'even' }]";
        sandbox.workload(&server.url, &format!("deadline = '30s'\n{phases}"));
        assert!(sandbox.expect(0, &format!("run w.toml {ONCE}")).stdout.starts_with(opening));
        let recovery = sandbox.json("run/summary.json")["recovery"].take();
        assert_eq!(recovery["recovered"], recovered);
        assert_eq!(recovery["after_s"].as_f64().map(f64::round), recovered.then_some(1.0));
    }
}

#[test]
fn the_table_fits_100_columns_and_outside_text_cannot_steer_the_terminal() {
    let words = format!("\u{1b}[2J\u{9b}\u{202e}\nRecovered {}", "wide".repeat(90));
    let server = Mock::start(move |attempt, reply| match attempt.number % 3 {
        0 => reply.whole("500 Oops", json!({ "error": words })),
        _ => reply.answer_with(json!({ "timings": { "prompt_ms": 0.1 } })),
    });
    let sandbox = Sandbox::new();
    let phases = format!("phase = [{{ name = '{}', burst = 9 }}, {{ burst = 3 }}]", "n".repeat(40));
    sandbox.workload(&server.url, &format!("deadline = '1s'\n{phases}"));
    sandbox.write("p.toml", "reason = \"\\u001b[31mred\"");
    let ran = sandbox.expect(0, "run w.toml --policy p.toml --out run");
    let json = sandbox.expect(0, "report run --format json").stdout;
    assert!(ran.stdout.lines().all(|line| line.chars().count() <= 100), "{}", ran.stdout);
    assert!(!ran.stdout.contains("\nRecovered"));
    for text in [&ran.stdout, &ran.stderr, &json] {
        assert!(!text.contains(['\u{1b}', '\u{9b}', '\u{202e}']));
    }
    assert_eq!(sandbox.expect(0, "report run").stdout, ran.stdout);
    assert_eq!(sandbox.report("run"), sandbox.json("run/summary.json"));
}
