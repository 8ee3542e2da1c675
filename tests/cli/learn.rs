//! `learn`, on small clients whose rules are known. `real::presets` has the real clients.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::gateway::Gateway;
use crate::harness::{Sandbox, assert_says, wait_until};

/// This client takes its rules as JSON. With `total_s`, a timer ends the whole call.
const CLIENT: &str = r#"
import json, os, sys, threading, time, urllib.error, urllib.request
rules = json.loads(sys.argv[1])
def attempt(result):
    body = json.dumps({"model": "m", "stream": True, "messages": []}).encode()
    try:
        url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
        with urllib.request.urlopen(url, body, rules.get("idle_s")) as reply:
            result.append("done" if b"[DONE]" in reply.read() else "failed")
    except urllib.error.HTTPError as error:
        result.append("failed" if error.code in rules["statuses"] else "done")
    except Exception:
        result.append("failed")
if "total_s" in rules:
    threading.Timer(rules["total_s"], os._exit, [1]).start()
for pause in [0, *rules["pauses"]]:
    time.sleep(pause)
    result = []
    thread = threading.Thread(target=attempt, args=[result], daemon=True)
    thread.start()
    thread.join(rules.get("abandon_s"))
    if result == ["done"]:
        break
os._exit(0)
"#;

fn client(sandbox: &Sandbox, rules: Value) -> String {
    sandbox.write("client.py", CLIENT);
    format!("python3 client.py '{rules}'")
}

fn learn(sandbox: &Sandbox, exit: i32, flags: &str, rules: Value) -> Value {
    let command = client(sandbox, rules);
    sandbox.expect(exit, &format!("learn --out app.toml --format json {flags} -- {command}")).json()
}

/// Returns the layers as a run would read them from the file.
fn written_layers(sandbox: &Sandbox) -> Vec<Value> {
    sandbox.workload("http://127.0.0.1:1", "phase = [{ burst = 1 }]");
    let mut plan = sandbox.expect(0, "check w.toml --policy app.toml --json").json();
    serde_json::from_value(plan["policy"]["retry"].take()).unwrap()
}

#[test]
fn attempts_failures_and_the_kind_of_timeout_are_found_and_written_as_one_layer() {
    let sandbox = Sandbox::new();
    let learned = learn(
        &sandbox,
        0,
        "",
        json!({ "pauses": [0.3, 0.6, 1.2], "statuses": [429, 502, 503], "idle_s": 2 }),
    );
    assert_says(
        learned["verdict"].as_str().unwrap(),
        &["One call can become 4 requests", "hangs up after"],
    );
    let [layer] = &written_layers(&sandbox)[..] else { panic!("{}", sandbox.read("app.toml")) };
    assert_eq!(layer, &learned["layer"]);
    assert_eq!(layer["retry_on"], json!(["timeout", "connection", "broken_stream", 429, 502, 503]));
    let rules = [
        "attempts",
        "timeout",
        "header_timeout",
        "on_timeout",
        "streams",
        "retry_after",
        "should_retry_header",
    ];
    assert_eq!(
        json!(rules.map(|key| &layer[key])),
        json!([4, "never", null, "cancel", "always", false, false])
    );
    assert!(layer["idle_timeout"].is_string() && layer["backoff"]["base"].is_string());
    assert_says(
        &sandbox.read("app.toml"),
        &[r#"timeout = "never" # not seen: the client was still waiting after"#],
    );
}

#[test]
fn a_client_that_leaves_its_attempts_open_abandons_them() {
    let sandbox = Sandbox::new();
    let learned =
        learn(&sandbox, 0, "", json!({ "pauses": [0.5], "statuses": [], "abandon_s": 2 }));
    let layer = &learned["layer"];
    assert_eq!(
        json!([layer["attempts"], layer["on_timeout"], layer["idle_timeout"]]),
        json!([2, "abandon", null])
    );
    assert_ne!(layer["timeout"], "never");
}

#[test]
fn a_limit_on_the_whole_call_is_told_from_one_on_each_attempt() {
    let sandbox = Sandbox::new();
    let layer = &learn(
        &sandbox,
        0,
        "",
        json!({ "pauses": [0.1], "statuses": [503], "total_s": 4 }),
    )["layer"];
    assert!(layer["total_timeout"].is_string() && layer["timeout"] == "never", "{layer}");
}

#[test]
fn a_loop_around_a_loop_is_one_layer_unless_it_is_to_be_split() {
    let sandbox = Sandbox::new();
    let rules = json!({ "pauses": [0.3, 2, 0.3, 2, 0.3], "statuses": [500, 503], "abandon_s": 1 });
    for (flags, attempts) in [("", vec![6]), ("--split", vec![3, 2])] {
        let learned = learn(&sandbox, 0, flags, rules.clone());
        assert_says(
            learned["verdict"].as_str().unwrap(),
            &["6 requests, as a loop of 3 attempts stands around another of 2"],
        );
        assert_eq!(
            written_layers(&sandbox).iter().map(|layer| &layer["attempts"]).collect::<Vec<_>>(),
            Vec::from_iter(&attempts)
        );
    }
}

#[test]
fn what_outlasts_the_budget_is_marked_and_the_result_is_inconclusive() {
    let sandbox = Sandbox::new();
    let learned = learn(
        &sandbox,
        3,
        "--budget 15s",
        json!({ "pauses": [0.1, 600], "statuses": [503], "idle_s": 600 }),
    );
    assert_says(
        learned["verdict"].as_str().unwrap(),
        &["2 requests or more", "no timeout was seen"],
    );
    assert_says(
        &sandbox.read("app.toml"),
        &["attempts = 2 # not seen:", r#"idle_timeout = "never" # not seen:"#],
    );
    assert_eq!(written_layers(&sandbox).len(), 1);
}

#[test]
fn a_command_that_hangs_fails_or_makes_no_single_call_is_named_and_nothing_is_written() {
    let sandbox = Sandbox::new().env("MY_API_KEY", "sk-very-secret-value");
    let call = r#"curl -s -d {\"prompt\":\"a\"} $0/completions"#;
    let cases = [
        ("no-such-program".to_owned(), 2, "cannot start `no-such-program`"),
        ("true".to_owned(), 5, "ended without making a call"),
        (
            "sh -c 'echo bad key $MY_API_KEY; exit 7'".to_owned(),
            5,
            "failed before it made a call (exit status: 7) | bad key",
        ),
        ("sleep 300".to_owned(), 5, "made no call in"),
        (format!("sh -c '{call}; sleep 300' {{url}}"), 5, "got its answer, but had not ended"),
        (format!("sh -c '{call}; {call}' {{url}}"), 5, "made 2 calls although none failed"),
        ("curl -s -d {} {url}/embeddings".to_owned(), 5, "cannot be answered (/v1/embeddings"),
    ];
    for (command, exit, words) in cases {
        let ran = sandbox.expect(exit, &format!("learn --out app.toml --budget 4s -- {command}"));
        assert!(!ran.complains(&[words, "help:"]).stderr.contains("very-secret"));
    }
    assert!(!sandbox.path("app.toml").exists());
}

#[test]
fn ctrl_c_ends_the_command_too() {
    let sandbox = Sandbox::new();
    let running = sandbox.spawn("learn --out app.toml -- sh -c 'echo $$ >pid; exec sleep 300'");
    running.wait_until("the command runs", || sandbox.read("pid").ends_with('\n'));
    running.signal(Signal::INT);
    running.expect(130);
    let stat = format!("/proc/{}/stat", sandbox.read("pid").trim());
    wait_until("the command is gone", || {
        std::fs::read_to_string(&stat).ok().is_none_or(|stat| stat.contains(") Z"))
    });
}

#[test]
fn a_recording_gives_the_layer_of_the_client_that_is_named() {
    let sandbox = Sandbox::new();
    sandbox.write("faults.toml", "fault = [{ kind = 'errors', at = '0s', duration = '1h' }]");
    let server = Gateway::start_as(&sandbox, "serve", "--faults faults.toml --record seen");
    let command = client(&sandbox, json!({ "pauses": [0.2, 0.4], "statuses": [500] }));
    sandbox.shell(&format!("OPENAI_BASE_URL={}/v1 {command}", server.url));
    server.ask("once", &["user-agent: other"]).finish();
    server.stop();
    sandbox.expect(2, "learn --out app.toml --from seen").complains(&[
        "several clients",
        "Python-urllib",
        "--client",
    ]);
    sandbox
        .expect(3, "learn --out app.toml --from seen --client nobody")
        .complains(&["shows no retry"]);
    sandbox
        .expect(0, "learn --out app.toml --from seen --client other")
        .prints(&["stays one request"]);
    sandbox
        .expect(0, "learn --out app.toml --from seen --client Python")
        .prints(&["can become 3 requests"]);
    let layer = written_layers(&sandbox).remove(0);
    assert!(layer["retry_on"] == json!([500]) && layer["backoff"]["base"].is_string(), "{layer}");
    assert_says(
        &sandbox.read("app.toml"),
        &["# not seen: only the failures that occurred are listed"],
    );
    sandbox.expect(0, "run --simulate vllm --burst 1 --out run");
    sandbox.expect(2, "learn --out app.toml --from run").complains(&["no recording"]);
}
