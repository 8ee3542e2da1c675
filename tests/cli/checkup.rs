//! `checkup`, against `serve` and against scripted servers that fail.

use rustix::process::Signal;
use serde_json::Value;

use crate::gateway::Gateway;
use crate::harness::{Running, Sandbox, Setup, assert_says, dead_address, number};

/// It finishes about 25 calls of 8 tokens a second, and works off the requests of clients that left.
const SERVER: &str = "kind = 'llamacpp'\nslots = 2\nstep = '10ms'\nabandoned_queued = 'kept'";

fn start(sandbox: &Sandbox, server: &str, flags: &str) -> (Gateway, Running) {
    sandbox.write("server.toml", server);
    let server = Gateway::start_as(sandbox, "serve", "--simulate server.toml --drain 0s");
    let running = sandbox.spawn(&format!("checkup {} --max-tokens 8 --out c {flags}", server.url));
    (server, running)
}

fn partial(sandbox: &Sandbox, why: &str) -> Value {
    let found = sandbox.json("c/checkup.json");
    assert_says(found["verdict"].as_str().unwrap(), &["ended before it had an answer", why]);
    assert_says(&sandbox.read("c/report.html"), &["A call alone takes"]);
    assert!(found["complete"] == false && found["speed"]["e2e_ms"].is_number(), "{found:#}");
    assert!(found["tipping_point"]["height"].is_null() && found["cure"].is_null());
    found
}

#[test]
fn a_checkup_finds_what_a_long_search_finds_and_its_files_and_commands_work() {
    let sandbox = Sandbox::new();
    let (server, running) =
        start(&sandbox, SERVER, "--client stacked --budget 150s -H 'Key: s3cret'");
    let ran = running.wait();
    ran.complains(&["takes at most 3 minutes", "Ctrl-C", "answered within 2 minutes"]);
    ran.prints(&[
        "Simulated: with these clients",
        "export it as KEY before each run",
        "users who pause",
        "It also came back from a stall of",
    ]);
    let found = sandbox.json("c/checkup.json");
    assert!(found["complete"] == true && number(&found["elapsed_s"]) < 150.0, "{found:#}");
    let often = if found["cure"]["never_failed"] == true { "" } else { " usually" };
    ran.prints(&[&format!("It{often} comes back from a surge of")]);
    assert!(!(sandbox.everything_in("c") + &ran.stdout + &ran.stderr).contains("s3cret"));

    // The true server, and not the fitted one, must bear the answer out.
    sandbox.shell("sed -i.old /header_env/d c/workload.toml");
    let truth = "c/workload.toml --simulate server.toml";
    let map =
        sandbox.expect(0, &format!("find tipping-point {truth} --seeds 3 --format json")).json();
    let (map, point) = (&map["tipping_point"], &found["tipping_point"]);
    for (ours, true_value) in [
        (&found["capacity_per_s"], &map["capacity_per_s"]),
        (&point["height"], &map["height"]["half_recover"]),
    ] {
        assert!((number(ours) / number(true_value) - 1.0).abs() < 0.15, "{ours} for {true_value}");
    }
    // A stall must leave more work than one timeout of 120 s, at 60% of capacity.
    assert!((100.0..300.0).contains(&number(&point["outage_s"])), "{point:#}");
    let command = found["confirm_command"].as_str().unwrap().strip_prefix("stormgauge ").unwrap();
    sandbox.expect(0, &format!("{command} --simulate server.toml --out both"));
    let recovered = |arm: &str| {
        sandbox.json(&format!("both/{arm}/summary.json"))["recovery"]["recovered"].take()
    };
    assert_eq!([recovered("clients"), recovered("policy")], [false, true]);

    // The checkup gives the slowest of its runs, at full length.
    let after_s = number(&sandbox.json("both/policy/summary.json")["recovery"]["after_s"]);
    let full_s = after_s / number(&point["time_scale"]);
    let promised_s = number(&found["cure"]["recovered_after_s"]);
    assert!((full_s - promised_s).abs() < 60.0, "{full_s} for {promised_s}");

    if let Some(quick) = found["quick_command"].as_str() {
        let quick = quick.strip_prefix("stormgauge ").unwrap();
        let summary = sandbox.summary_of(&format!("{quick} --simulate server.toml --out run"));
        assert_eq!(summary["recovery"]["recovered"], true);
    }

    // A standing of "confirmed" needs both arms on the server itself.
    let checks = found["checks"].as_array().unwrap();
    let expected = match checks.len() {
        // A busy machine may fail to send a storm on time.
        _ if checks.iter().any(|check| check["agrees"].is_null()) => ("undecided", 3),
        2 if checks.iter().all(|check| check["quick"] == false) => ("confirmed", 0),
        _ => ("predicted", 0),
    };
    assert_eq!((found["standing"].as_str().unwrap(), ran.code.unwrap()), expected);
    let users = &found["users"];
    assert!(number(&users["calls_per_s"]) <= number(&found["capacity_per_s"]), "{users}");
    let gateway =
        ran.stdout.lines().find_map(|line| line.trim().strip_prefix("stormgauge gateway "));
    assert!(gateway.unwrap().contains(&server.url));
    Gateway::start(&sandbox, gateway.unwrap());
    crate::manual::follow_the_readme_and_the_guides(&sandbox.path("c"));
}

#[test]
fn ctrl_c_and_a_server_that_dies_keep_what_was_measured() {
    for is_killed in [false, true] {
        let sandbox = Sandbox::new();
        let (server, running) = start(&sandbox, SERVER, "--budget 100s");
        running.wait_until("the fit's run begins", || {
            sandbox.read("c/calm/calls.jsonl").contains('\n')
        });
        let (code, why) = if is_killed { (5, "the server died") } else { (130, "interrupted") };
        if is_killed {
            server.running.signal(Signal::KILL)
        } else {
            running.signal(Signal::INT)
        }
        running.expect(code).complains(&[why]).prints(&["It finishes at most"]);
        assert_eq!(partial(&sandbox, why)["standing"], "measured");
        assert_eq!(sandbox.json("c/calm/summary.json")["complete"], false);
    }
}

#[test]
fn a_budget_that_is_too_short_is_kept_and_a_longer_one_is_named() {
    let slow = "kind = 'llamacpp'\nslots = 1\nstep = '150ms'";
    for (budget, why, cure) in
        [("20s", "is too short for a server", "--budget 2m"), ("4s", "ran out", "--budget")]
    {
        let sandbox = Sandbox::new();
        let (_server, running) = start(&sandbox, slow, &format!("--budget {budget}"));
        running.expect(3).complains(&[why, cure]);
        partial(&sandbox, why);
    }
}

#[test]
fn a_server_that_cannot_be_used_and_a_bad_flag_get_their_cure_and_leave_no_folder() {
    let models = |status: &'static str, body: &'static str| {
        Setup::routes(move |_, reply| {
            reply.whole(status, body);
            true
        })
        .answering()
    };
    let locked = models("401 Unauthorized", r#"{"error": "bad key"}"#);
    let several = models("200 OK", r#"{"data": [{"id": "big"}, {"id": "small"}]}"#);
    let dead = format!("http://{}", dead_address());
    for (arguments, code, words) in [
        (dead.clone(), 5, dead.as_str()),
        (format!("{} --api-key-env KEY", locked.url), 5, "401"),
        (several.url.clone(), 2, "--model"),
        (format!("{dead} --client litelm"), 2, "litellm"),
        (format!("{dead} --client one-owner --client nginx"), 2, "outermost first"),
        (format!("{dead} --load 100%"), 2, "--load"),
        (format!("{dead} --budget soon"), 2, "--budget"),
        (format!("{dead} --prompts none.jsonl"), 2, "none.jsonl"),
    ] {
        let sandbox = Sandbox::new().env("KEY", "wrong");
        sandbox.expect(code, &format!("checkup {arguments} --out c")).complains(&[words, "help:"]);
        assert!(!sandbox.path("c").exists(), "{arguments}");
    }
}

#[test]
fn a_deadline_that_no_call_can_meet_is_named_and_no_load_is_called_safe() {
    let sandbox = Sandbox::new();
    let (_server, running) =
        start(&sandbox, SERVER, "--client backoff --deadline 50ms --budget 200s");
    running.expect(1).prints(&["even a call alone takes", "it stays down even from 1 times"]);
    assert_eq!(
        sandbox.json("c/checkup.json")["tipping_point"]["height_search"]["fails_at_least"],
        true
    );
}
