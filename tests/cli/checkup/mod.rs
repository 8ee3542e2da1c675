//! `checkup`, against `serve` and against scripted servers that fail.

mod alone;

use rustix::process::Signal;
use serde_json::Value;

use crate::gateway::Gateway;
use crate::harness::{Running, Sandbox, Setup, assert_says, dead_address};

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
    for (step, budget, why, cure) in [
        ("150ms", "20s", "is too short for a server", "--budget 2m"),
        ("300ms", "8s", "ran out", "--budget"),
    ] {
        let slow = format!("kind = 'llamacpp'\nslots = 1\nstep = '{step}'");
        let sandbox = Sandbox::new();
        let (_server, running) = start(&sandbox, &slow, &format!("--budget {budget}"));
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
