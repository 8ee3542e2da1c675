//! Tests the order of a run: calibration, cold and warm repeats, alternating arms, and replays.

use std::sync::Arc;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use serde_json::{Value, json};

use crate::harness::{Mock, ONCE, Sandbox, Setup, assert_says, number, pause, warning};

/// Starts a server with one slot, which each call with a request id holds for `service_ms`.
fn one_slot(service_ms: Arc<AtomicU64>) -> Mock {
    let slot = Mutex::new(());
    Setup::routes(move |request, _| {
        if !request.id().is_empty() {
            let _held = slot.lock().unwrap();
            pause(service_ms.load(Ordering::SeqCst));
        }
        false
    })
    .answering()
}

/// Returns each call's repeat, planned time from the start of that repeat, and prompt, sorted.
fn plan(sandbox: &Sandbox, run: &str) -> Vec<(String, u64, u64)> {
    let key = |line: &Value| format!("{} {}", line["state"], line["repeat"]);
    let events = sandbox.lines(&format!("{run}/events.jsonl"));
    let calls = sandbox.lines(&format!("{run}/calls.jsonl"));
    let planned = |call: &Value| {
        let start = events
            .iter()
            .find(|event| event["event"] == "repeat_started" && key(event) == key(call));
        let offset = number(&call["planned_us"]) - number(&start.unwrap()["at_us"]);
        (key(call), offset as u64, call["prompt"].as_u64().unwrap())
    };
    let mut plan: Vec<_> = calls.iter().map(planned).collect();
    plan.sort();
    plan
}

#[test]
fn arms_share_their_schedule_and_take_turns_and_cold_is_reported_apart() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    let flags = "--rate 50 --calls 4 --warm 2 --policy no-retry --policy backoff --out run";
    let ran = sandbox.expect(0, &format!("run --url {} {flags}", server.url));
    ran.complains(&["of load for each of 2 policies"]);
    assert_eq!(plan(&sandbox, "run/no-retry"), plan(&sandbox, "run/backoff"));

    let first = sandbox.json("run/no-retry/run.json")["id"].as_str().unwrap().to_owned();
    let turn = |id: &str| {
        format!(
            "{} {}",
            if id.starts_with(&first) { "A" } else { "B" },
            id.split('-').nth(1).unwrap()
        )
    };
    let mut turns: Vec<_> = server.attempts().iter().map(|attempt| turn(attempt.id())).collect();
    turns.dedup();
    assert_eq!(turns, ["A cold1", "B cold1", "B warm1", "A warm1", "A warm2", "B warm2"]);

    let summary = sandbox.json("run/backoff/summary.json");
    let groups =
        [&summary["cold"], &summary["warm"], &summary["repeats"][1], &summary["phases"]["load"]];
    assert_eq!(groups.map(|stats| &stats["calls"]), [4, 8, 4, 8]);
}

#[test]
fn a_share_of_capacity_is_measured_once_and_like_gives_a_slower_server_the_same_load() {
    let service_ms = Arc::new(AtomicU64::new(50));
    let (sandbox, server) = (Sandbox::new(), one_slot(service_ms.clone()));
    sandbox
        .workload(&server.url, "calibration = '2s'\nphase = [{ load = '50%', duration = '1s' }]");
    let summary = sandbox.summary_of(&format!("run w.toml {ONCE} --policy backoff"));
    let capacity = number(&summary["capacity"]["calls_per_s"]);
    assert!(capacity <= 20.0, "one call in 50 ms at best, but {capacity}");
    assert_eq!(number(&summary["warm"]["calls"]), (capacity / 2.0).ceil());

    service_ms.store(150, Ordering::SeqCst);
    let unmeasured = || server.requests().iter().filter(|one| one.id().starts_with("unm")).count();
    let before = unmeasured();
    sandbox.expect(2, "run w.toml --like run --seed 9").complains(&["--seed", "--like"]);
    for (workload, folder, policy) in [("w.toml", "with", "default"), ("", "alone", "backoff")] {
        sandbox.expect(0, &format!("run {workload} --like run --out {folder}"));
        let (header, earlier) =
            (sandbox.json(&format!("{folder}/run.json")), sandbox.json("run/run.json"));
        assert_eq!(plan(&sandbox, folder), plan(&sandbox, "run"));
        assert_eq!(
            [&header["schedule_sha256"], &header["like"]],
            [&earlier["schedule_sha256"], &earlier["id"]]
        );
        assert_eq!(header["policy_name"], policy);
    }
    assert_eq!(unmeasured(), before, "capacity is not measured again");

    sandbox.expect(0, "run --like run --max-tokens 1 --deadline 9s --out easier");
    assert_says(
        warning(&sandbox.report("easier"), "like_differs"),
        &["deadline, sampling.max_tokens"],
    );
    assert_eq!(warning(&sandbox.report("alone"), "like_differs"), "");

    sandbox.write("other.jsonl", json!({ "prompt": "a" }).to_string());
    sandbox
        .expect(2, "run --like run --prompts other.jsonl")
        .complains(&["not the prompts of run"]);
}

#[test]
fn a_repeat_waits_until_the_server_is_rid_of_abandoned_work() {
    let running = Arc::new(AtomicU64::new(0));
    let (gauge, overlaps) = (running.clone(), Arc::new(AtomicU64::new(0)));
    let seen = overlaps.clone();
    let server = Setup::routes(move |request, reply| {
        let scrapes = request.path() == "/metrics";
        if scrapes {
            let running = gauge.load(Ordering::SeqCst);
            reply.whole(
                "200 OK",
                format!("vllm:num_requests_waiting 0\nvllm:num_requests_running {running}"),
            );
        }
        scrapes
    })
    .start(move |_, _| {
        seen.fetch_add(running.fetch_add(1, Ordering::SeqCst), Ordering::SeqCst);
        pause(1500);
        running.fetch_sub(1, Ordering::SeqCst);
    });
    let sandbox = Sandbox::new();
    sandbox.write("p.toml", "retry = [{ timeout = '300ms' }]");
    sandbox.expect(0, &format!("run --url {} --burst 1 --warm 1 --policy p.toml", server.url));
    assert_eq!((server.attempts().len(), overlaps.load(Ordering::SeqCst)), (2, 0));
}

#[test]
fn a_server_that_still_refuses_is_not_idle_and_the_arm_that_follows_is_told() {
    let run = |status: &'static str| {
        let is_jammed = AtomicBool::new(false);
        let server = Setup::routes(move |request, reply| {
            let refuses = is_jammed.fetch_or(request.is_measured(), Ordering::SeqCst)
                && request.body.is_object();
            if refuses {
                reply.whole(status, "");
            }
            refuses
        })
        .start(|_, reply| reply.hang());
        let sandbox = Sandbox::new();
        sandbox.write("p.toml", "retry = [{ timeout = '200ms' }]");
        sandbox.expect(
            0,
            &format!("run -u {} --burst 1 --policy p.toml --policy no-retry {ONCE}", server.url),
        );
        assert_eq!(warning(&sandbox.report("run/p"), "not_drained"), "");
        assert_says(
            warning(&sandbox.report("run/no-retry"), "not_drained"),
            &["still busy", &status[..3]],
        );
    };
    std::thread::scope(|both| {
        both.spawn(|| run("503 Busy"));
        run("400 Bad Request");
    });
}

#[test]
fn the_probe_for_a_drained_server_uses_the_workloads_api() {
    let server = Setup::routes(|request, reply| {
        let is_unmeasured = request.path() == "/v1/completions" && !request.is_measured();
        is_unmeasured.then(|| reply.answer()).is_some()
    })
    .start(|request, reply| if request.number == 0 { reply.hang() } else { reply.answer() });
    let sandbox = Sandbox::new();
    sandbox.write("p.toml", "retry = [{ timeout = '200ms' }]");
    let arms = "--policy p.toml --policy no-retry";
    sandbox.expect(
        0,
        &format!("run -u {} --endpoint completions --burst 1 {arms} {ONCE}", server.url),
    );
    let after_load = server.requests().into_iter().skip_while(|request| !request.is_measured());
    let probe = after_load.skip(1).find(|request| request.body.is_object()).unwrap();
    assert_eq!((probe.path(), probe.is_measured()), ("/v1/completions", false));
}

#[test]
fn under_cached_no_arm_gets_the_hits_of_another_and_capacity_follows_the_loads_cache_state() {
    let sandbox = Sandbox::new();
    let run = |calls: u32, out: &str| {
        let prompts = "prompts = { reuse = 'cached', synthetic = { words = 3000, count = 100 } }";
        let phases = format!(
            "repeats = {{ cold = 0, warm = 1 }}\nphase = [{{ load = '5%', calls = {calls} }}]"
        );
        sandbox.write("w.toml", format!("calibration = '1s'\n{prompts}\n{phases}"));
        sandbox.expect(0, &format!("run w.toml --simulate vllm --max-tokens 1 --policy no-retry --policy backoff --out {out}"));
        ["no-retry", "backoff"].map(|arm| sandbox.report(&format!("{out}/{arm}")))
    };
    let [first, second] = run(100, "once");
    assert_eq!([&first["warm"]["cached_tokens"], &second["warm"]["cached_tokens"]], [0, 0]);
    let [again, _] = run(300, "thrice");
    assert_eq!(
        [&first["capacity"]["on_cache_hits"], &again["capacity"]["on_cache_hits"]],
        [false, true]
    );
    assert!(
        number(&again["capacity"]["calls_per_s"]) > 5.0 * number(&first["capacity"]["calls_per_s"])
    );
    assert_says(warning(&again, "prompt_cache"), &["capacity was measured on cached prompts"]);
}

#[test]
fn errors_while_capacity_is_measured_are_called_out() {
    let calls = AtomicU64::new(0);
    let server = Setup::routes(move |request, reply| {
        let fails = !request.id().is_empty() && calls.fetch_add(1, Ordering::SeqCst) % 4 == 3;
        if fails {
            reply.whole("500 Oops", "");
        }
        fails
    });
    let (sandbox, server) = (Sandbox::new(), server.answering());
    sandbox.workload(&server.url, "calibration = '1s'\nphase = [{ load = '50%', calls = 4 }]");
    let summary = sandbox.summary_of(&format!("run w.toml {ONCE}"));
    assert_says(warning(&summary, "capacity_errors"), &["failed while capacity was measured"]);
}

#[test]
fn a_probe_whose_connection_fails_is_no_sign_of_an_idle_server() {
    let (has_had_load, probes) = (AtomicBool::new(false), Arc::new(AtomicU64::new(0)));
    let seen = probes.clone();
    let server = Setup::routes(move |request, reply| {
        let is_probe = has_had_load.fetch_or(request.is_measured(), Ordering::SeqCst)
            && request.body["stream"] == false;
        let is_dropped = is_probe && seen.fetch_add(1, Ordering::SeqCst) < 2;
        reply.keeps_alive &= !is_dropped;
        is_dropped
    })
    .start(move |request, reply| match request.number {
        0 => reply.hang(),
        _ => reply.say(&format!("after {} probes", probes.load(Ordering::SeqCst))),
    });
    let sandbox = Sandbox::new();
    sandbox.write("p.toml", "retry = [{ timeout = '1s' }]");
    sandbox.workload(&server.url, "store_text = true\nphase = [{ burst = 1 }]");
    sandbox.expect(0, "run w.toml --policy p.toml --cold 0 --warm 2 --out run");
    assert_says(&sandbox.read("run/calls.jsonl"), &["after 3 probes"]);
}
