//! Tests the gate that runs until it is decided, and what an undecided gate advises.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::{Mock, Sandbox, number, pause};

const SIMULATED: &str = "http://simulated.invalid";
/// One call at a time takes about 100 ms, so the server can do about ten a second.
const SERVER: &str = "kind = 'vllm'\nslots = 1\nstep = '50ms'";

/// Writes `w.toml`, and a policy `slow.toml` whose calls wait up to this long before they start.
fn simulated(load: &str, delay: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("s.toml", SERVER);
    sandbox.write("old.toml", "reason = 'as it is'");
    sandbox.write("same.toml", "reason = 'no change'");
    sandbox.write("slow.toml", format!("retry = [{{ startup_jitter = '{delay}' }}]"));
    sandbox.workload(SIMULATED, &format!("sampling.max_tokens = 2\nphase = [{{ {load} }}]"));
    sandbox
}

fn against(policy: &str, limit: &str, out: &str) -> String {
    format!(
        "run w.toml --simulate s.toml --policy old.toml --policy {policy}.toml --until-decided --limit '{limit}' --out {out}"
    )
}

fn repeats(sandbox: &Sandbox, run: &str) -> usize {
    sandbox.report(run)["repeats"].as_array().unwrap().len()
}

#[test]
fn it_stops_once_it_is_decided_and_gate_says_the_same_of_its_folders() {
    let sandbox = simulated("rate = 5, duration = '1h'", "5s");
    let cases = [
        ("same", "ttft.p95 < +10%", 0, 6),
        ("slow", "ttft.p95 < +10%", 1, 3),
        ("same", "ttft.p95 < 1m", 0, 6),
        ("slow", "ttft.p95 < 1s", 1, 3),
    ];
    for (number, (policy, limit, code, pairs)) in cases.into_iter().enumerate() {
        let out = format!("r{number}");
        let ran = sandbox.expect(code, &against(policy, limit, &out));
        ran.complains(&["slices of 100 calls", &format!("Pair {pairs}, after")]);
        assert!(!sandbox.everything_in(&format!("{out}/old")).contains("limit_out_of_reach"));
        let sides = ["old", policy].map(|arm| format!("{out}/{arm}"));
        assert_eq!(sides.each_ref().map(|run| repeats(&sandbox, run)), [pairs; 2], "{limit}");
        let gate = sandbox.expect(code, &format!("gate {} --baseline {}", sides[1], sides[0]));
        assert_eq!(gate.stdout, ran.stdout);
        assert_eq!(sandbox.json(&format!("{}/summary.json", sides[1]))["complete"], true);
    }
    let starts = |arm: &str| {
        let events = sandbox.lines(&format!("r0/{arm}/events.jsonl"));
        events
            .iter()
            .filter(|one| one["event"] == "repeat_started")
            .map(|one| number(&one["at_us"]))
            .collect::<Vec<_>>()
    };
    let is_first: Vec<_> =
        starts("old").into_iter().zip(starts("same")).map(|(old, new)| old < new).collect();
    assert_eq!(is_first[..4], [true, false, true, false]);
    sandbox.expect(0, "run --like r0/old --simulate s.toml --out again");
    assert_eq!(repeats(&sandbox, "again"), 6);
    sandbox
        .expect(3, "gate again --baseline r0/old")
        .prints(&["only one run was made with --until-decided"]);
}

#[test]
fn a_queue_that_keeps_growing_grows_from_slice_to_slice_and_carried_calls_are_not_recorded() {
    let sandbox = simulated("rate = 12, duration = '1h', arrivals = 'even'", "1s");
    sandbox.expect(0, &against("same", "ttft.p95 < +10%", "r"));
    let sliced = sandbox.report("r/old");
    let calls = number(&sliced["warm"]["calls"]);
    assert_eq!([calls, number(&sliced["warm"]["executions"])], [600.0; 2]);
    sandbox.write("w.toml", sandbox.read("w.toml").replace("duration = '1h'", "calls = 600"));
    let whole = sandbox.summary_of("run w.toml --simulate s.toml --cold 0 --warm 1 --out run");
    let [sliced, whole] = [sliced, whole].map(|summary| number(&summary["warm"]["ttft_ms"]["p95"]));
    assert!(whole > 10_000.0 && (sliced / whole - 1.0).abs() < 0.05, "{sliced} and {whole}");
}

#[test]
fn a_slice_that_is_far_beyond_the_limit_is_cut_short_and_still_fails() {
    let sandbox = simulated("concurrency = 1, duration = '1h'", "1m");
    sandbox.expect(1, &against("slow", "ttft.p95 < +10%", "r"));
    let calls =
        ["old", "slow"].map(|arm| number(&sandbox.report(&format!("r/{arm}"))["warm"]["calls"]));
    assert!(calls[0] == 300.0 && (60.0..=66.0).contains(&calls[1]), "{calls:?}");
    sandbox.expect(1, "gate r/slow --baseline r/old");
    sandbox.expect(
        1,
        &format!("{} --limit 'e2e.p95 < 1h'", against("slow", "ttft.p95 < +10%", "whole")),
    );
    assert_eq!(sandbox.report("whole/slow")["warm"]["calls"], 300);
    // Twenty calls are too few for any other verdict on a p95.
    sandbox
        .expect(3, "gate r/slow --baseline r/old --limit 'ttft.p95 < +900000%'")
        .prints(&["needs 100 calls"]);
}

#[test]
fn a_load_that_is_not_steady_takes_turns_in_whole_repeats() {
    let sandbox = simulated("burst = 200", "1s");
    sandbox.expect(0, &against("same", "e2e.p50 < +10%", "r")).complains(&["whole repeats"]);
    assert_eq!(sandbox.report("r/same")["repeats"][0]["calls"], 200);
}

#[test]
fn two_servers_take_turns_and_the_slower_fails_with_its_cause() {
    let servers = [2, 20].map(|ms| {
        Mock::start(move |_, reply| {
            pause(ms);
            reply.answer()
        })
    });
    let sandbox = Sandbox::new();
    sandbox.workload(&servers[0].url, "phase = [{ concurrency = 1, duration = '1h' }]");
    sandbox.write("new.toml", format!("extend = 'w.toml'\nserver.url = '{}'", servers[1].url));
    let ran = sandbox.expect(
        1,
        "run w.toml new.toml --until-decided --slice 10 --limit 'e2e.p50 < +10%' --out r",
    );
    ran.prints(&["Fail: 1 of 2 limits missed", "Cause", "the cost of prefill"]);
}

#[test]
fn the_budget_ends_a_run_whose_candidate_hangs_and_keeps_what_was_measured() {
    let (sound, hung) = (Mock::answering(), Mock::start(|_, reply| reply.hang()));
    let (sandbox, began) = (Sandbox::new(), Instant::now());
    sandbox.workload(&sound.url, "phase = [{ concurrency = 1, duration = '1h' }]");
    sandbox.write("new.toml", format!("extend = 'w.toml'\nserver.url = '{}'", hung.url));
    let ran = sandbox.expect(
        3,
        "run w.toml new.toml --until-decided --budget 10s --limit 'e2e.p50 < +10%' --out r",
    );
    ran.prints(&["Inconclusive"]).complains(&["the budget ran out"]);
    assert!(began.elapsed() < Duration::from_secs(60));
    assert_eq!(sandbox.report("r/w")["warm"]["completed"], 50);
    sandbox.expect(3, "gate r/new --baseline r/w");
}

#[test]
fn what_cannot_be_decided_in_slices_is_refused_before_any_load() {
    let (server, sandbox) = (Mock::answering(), Sandbox::new());
    sandbox.workload(&server.url, "phase = [{ rate = 1, calls = 1 }]");
    sandbox.write("new.toml", "extend = 'w.toml'");
    sandbox.write("judged.toml", "extend = 'w.toml'\nquality.judge = ['true']");
    sandbox.write("other.toml", "extend = 'w.toml'\nseed = 9");
    let cases = [
        ("w.toml --limit 'failed < 1%'", 2, "has 1 arm"),
        ("w.toml judged.toml --limit 'quality > -2pt'", 2, "needs the judge"),
        ("w.toml new.toml", 2, "there are no limits"),
        ("w.toml new.toml --limit 'ttft.p50{state=cold} < 1s'", 2, "needs a cold repeat"),
        ("w.toml new.toml --limit 'failed < 1%' --budget soon", 2, "--budget"),
        ("w.toml other.toml --limit 'failed < 1%'", 3, "cannot be compared"),
    ];
    for (arguments, code, words) in cases {
        sandbox.expect(code, &format!("run --until-decided {arguments}")).complains(&[words]);
    }
    assert!(!server.got_load());
}

#[test]
fn an_inconclusive_gate_gives_the_calls_and_the_command_that_decide_it() {
    let (server, sandbox) = (Mock::serving_slowly(1, 5), Sandbox::new());
    sandbox.workload(&server.url, "phase = [{ concurrency = 1, calls = 20 }]");
    sandbox.write("it's slow.toml", "retry = [{ startup_jitter = '200ms' }]");
    sandbox.expect(
        0,
        "run w.toml --policy no-retry --policy \"it's slow.toml\" --cold 0 --warm 2 --out r",
    );
    let gate = |limit: &str| -> Value {
        let arguments = format!(
            "gate \"r/it's slow\" --baseline r/no-retry --limit '{limit}' --limit 'failed < 50%'"
        );
        sandbox.expect(3, &format!("{arguments} --format json")).json()["next_run"].take()
    };
    let (few, short) = (gate("e2e.p50 < +10%"), gate("e2e.p95 < +10%"));
    assert_eq!(
        [&few["more_calls"], &few["minutes"], &short["more_calls"]],
        [&json!(20), &json!(1), &Value::Null]
    );
    let command = few["command"].as_str().unwrap().strip_prefix("stormgauge ").unwrap();
    sandbox
        .expect(1, &format!("{command} --slice 10"))
        .prints(&["Fail: 1 of 2 limits missed (e2e.p50 < +10%)"]);
}

#[test]
fn runs_of_two_servers_on_one_address_are_not_run_again_against_each_other() {
    let (server, sandbox) = (Mock::answering(), Sandbox::new());
    sandbox.workload(&server.url, "phase = [{ concurrency = 1, calls = 20 }]");
    for (out, flag) in [("old", ""), ("new", "--osl 5")] {
        sandbox.expect(0, &format!("run w.toml --cold 0 --warm 2 --out {out} {flag}"));
    }
    let limits = "--limit 'e2e.p50 < +9000%' --limit 'failed < 50%'";
    let gate = sandbox.expect(3, &format!("gate new --baseline old {limits}"));
    gate.prints(&["stormgauge run old --warm 3", "Then on the candidate's"]);
    let commands = gate.stdout.lines().filter_map(|line| line.trim().strip_prefix("stormgauge "));
    let ran: Vec<_> = commands.map(|command| sandbox.expect(0, command)).collect();
    ran[2].prints(&["Pass"]);
    sandbox.write(
        "old/run.json",
        sandbox.read("old/run.json").replace("\"value\": \"tiny\"", "\"value\": \"earlier\""),
    );
    sandbox
        .expect(4, &format!("run old new --until-decided {limits}"))
        .complains(&["differ from old", "model.name"]);
}
