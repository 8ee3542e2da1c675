//! Tests what a comparison says of why a latency moved, and of which prompts changed their answers.

use serde_json::{Value, json};

use crate::harness::{Mock, Sandbox, number};

const SERVER: &str = "kind = 'vllm'\nslots = 1\nstep = '10ms'\nprefill_tokens_per_s = 1000\ndecode_tokens_per_s = 100";

fn compared(sandbox: &Sandbox, runs: &str) -> Value {
    sandbox.expect(0, &format!("compare {runs} --format json")).json()["candidates"][0].take()
}

#[test]
fn each_cause_of_a_longer_latency_is_named_first_when_it_is_the_cause() {
    let sandbox = Sandbox::new();
    let load =
        "sampling.ignore_eos = true\nphase = [{ rate = 0.2, arrivals = 'even', calls = 20 }]";
    sandbox.workload("http://simulated.invalid", load);
    sandbox.write("wait.toml", "retry = [{ startup_jitter = '2s' }]");
    sandbox.write("retry.toml", "retry = [{ attempts = 9, backoff.base = '1s' }]");
    let run = |out: &str, server: &str, flags: &str| {
        sandbox.write("s.toml", server);
        sandbox.expect(
            0,
            &format!("run w.toml --simulate s.toml --isl 200 --cold 0 --out {out} {flags}"),
        );
    };
    run("base", SERVER, "--osl 11");
    let failing = format!(
        "{SERVER}\nfault = [{{ kind = 'errors', share = '50%', at = '0s', duration = '1h' }}]"
    );
    let cases = [
        ("prefill_cost", SERVER.replace("= 1000", "= 500"), "--osl 11", Some(200.0)),
        (
            "decode_cost",
            SERVER.replace("decode_tokens_per_s = 100", "decode_tokens_per_s = 50"),
            "--osl 11",
            Some(100.0),
        ),
        ("answer_length", SERVER.to_owned(), "--osl 21", Some(200.0)),
        ("queueing", SERVER.to_owned(), "--osl 11 --policy wait.toml", None),
        ("retries", failing, "--osl 11 --policy retry.toml", None),
    ];
    for (cause, server, flags, known_ms) in cases {
        run(cause, &server, flags);
        let causes = compared(&sandbox, &format!("base {cause}"))["causes"].take();
        let (first, all_ms) = (&causes["parts"][0], number(&causes["change_ms"]));
        assert!(
            first["cause"] == cause && (number(&first["change_ms"]) / all_ms - 1.0).abs() < 0.02,
            "{causes:#}"
        );
        assert!(known_ms.is_none_or(|ms| (all_ms / ms - 1.0).abs() < 0.02), "{causes:#}");
    }
    let gate = "gate prefill_cost --baseline base --limit";
    sandbox.expect(1, &format!("{gate} 'prefill_cost < +50%'"));
    sandbox.expect(0, &format!("{gate} 'decode_cost < +5%' --limit 'failed < 1%'"));
    sandbox
        .expect(1, &format!("{gate} 'ttft.p50 < +50%'"))
        .prints(&["mean TTFT", "from the cost of prefill (+95% per token)"]);
}

#[test]
fn a_queue_magnifies_the_latency_but_not_the_cost() {
    let sandbox = Sandbox::new();
    sandbox.workload(
        "http://simulated.invalid",
        "sampling.ignore_eos = true\nphase = [{ rate = 2.1, calls = 300 }]",
    );
    for (out, speed) in [("old", "= 1000"), ("new", "= 833")] {
        sandbox.write("s.toml", SERVER.replace("= 1000", speed));
        sandbox.expect(
            0,
            &format!("run w.toml --simulate s.toml --isl 200 --osl 11 --cold 0 --out {out}"),
        );
    }
    let changed = compared(&sandbox, "old new");
    let ratio = |figure: &str| {
        number(
            &changed["figures"]
                .as_array()
                .unwrap()
                .iter()
                .find(|row| row["figure"] == figure)
                .unwrap()["change"]["estimate"],
        )
    };
    assert!((ratio("prefill_cost") - 1.19).abs() < 0.01 && ratio("ttft.p95") > 1.4);
    assert_eq!(changed["causes"]["parts"][0]["cause"], "queueing");
    assert!(
        changed["causes"]["words"].as_str().unwrap().contains("prefill changed by +19% per token")
    );
}

#[test]
fn the_prompts_that_turned_wrong_are_listed_and_judged_as_pairs() {
    // Half of the prompts are wrong on both sides, which hides a loss of 6 in 200 from unpaired shares.
    let knowing = |first: u64, last: u64| {
        Mock::start(move |request, reply| {
            let number: u64 =
                request.last_message().rsplit(' ').next().unwrap().parse().unwrap_or(0);
            reply.say(if (first..last).contains(&number) { "yes" } else { "<b>no</b>" })
        })
    };
    let sandbox = Sandbox::new();
    let prompt = |number| {
        json!({ "prompt": format!("Question {number}"), "expect": { "equals": "yes" } }).to_string()
    };
    sandbox.write("p.jsonl", (0..200).map(prompt).collect::<Vec<_>>().join("\n"));
    for (out, server, flag) in [
        ("old", knowing(0, 100), "--store-text"),
        ("new", knowing(6, 100), "--store-text"),
        ("mixed", knowing(6, 105), ""),
    ] {
        sandbox.expect(0, &format!("run -u {} --prompts p.jsonl --calls 200 --concurrency 4 --cold 0 --warm 1 --out {out} {flag}", server.url));
    }
    let worse = compared(&sandbox, "old new")["prompts"].take();
    assert_eq!(
        [&worse["right_to_wrong"], &worse["wrong_to_right"], &worse["direction"]],
        [&json!(6), &json!(0), &json!("worse")]
    );
    assert!((number(&worse["chance"]) - 1.0 / 64.0).abs() < 1e-9);
    let last = &worse["now_wrong"][5];
    assert_eq!(
        [&last["text"], &last["baseline_answer"], &last["candidate_answer"]],
        ["Question 5", "yes", "<b>no</b>"]
    );
    sandbox.expect(0, "compare old new").prints(&[
        "new is worse: the share of answers that passed went from 50",
        "6 went from right to wrong",
    ]);
    let page = sandbox.expect(0, "compare old new --format html").stdout;
    assert!(page.contains("&lt;b&gt;no") && !page.contains("<b>no</b>"));

    let mixed = compared(&sandbox, "old mixed")["prompts"].take();
    assert_eq!(
        [&mixed["wrong_to_right"], &mixed["direction"], &mixed["now_right"][0]["candidate_answer"]],
        [&json!(5), &Value::Null, &Value::Null]
    );
    assert!(!sandbox.everything_in("mixed").contains("Question 5"));
}
