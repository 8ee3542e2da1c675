//! A run that ends early keeps its records, and reports why it ended.

use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{
    Mock, ONCE, Running, Sandbox, assert_says, dead_address, pause, wait_until, warning,
};

/// Starts a closed loop of 100 calls, and returns once the 21st call is hanging.
fn stuck_after_20() -> (Sandbox, Mock, Running) {
    let server = Mock::start(
        |attempt, reply| if attempt.number < 20 { reply.answer() } else { reply.hang() },
    );
    let sandbox = Sandbox::new();
    let running = sandbox.spawn(&format!("run --url {} --calls 100 {ONCE}", server.url));
    running.wait_until("the 21st call is open", || server.attempts().len() == 21);
    (sandbox, server, running)
}

#[test]
fn ctrl_c_or_sigterm_keeps_every_finished_call_in_a_report_marked_incomplete() {
    for signal in [Signal::INT, Signal::TERM] {
        let (sandbox, _server, running) = stuck_after_20();
        running.signal(signal);
        running.expect(130).prints(&["Incomplete, as the run was interrupted"]);
        let summary = sandbox.report("run");
        assert_eq!(summary, sandbox.json("run/summary.json"));
        assert_eq!(
            (&summary["complete"], &summary["ended"]),
            (&json!(false), &json!("interrupted"))
        );
        assert_eq!(
            [&summary["warm"]["completed"], &summary["warm"]["outcomes"]["unfinished"]],
            [20, 1]
        );
    }
}

#[test]
fn kill_9_keeps_the_finished_calls_and_a_torn_line_does_no_harm() {
    let (sandbox, _server, running) = stuck_after_20();
    running.wait_until("20 calls are on disk", || {
        sandbox.read("run/calls.jsonl").matches('\n').count() == 20
    });
    running.signal(Signal::KILL);
    assert_eq!(running.wait().code, None);
    sandbox.write("run/calls.jsonl", sandbox.read("run/calls.jsonl") + r#"{"state":"wa"#);
    let summary = sandbox.report("run");
    assert_eq!((&summary["complete"], &summary["warm"]["completed"]), (&json!(false), &json!(20)));
    assert_says(warning(&summary, "incomplete"), &["killed", "tend to be the slow ones"]);
    assert!(sandbox.expect(0, "report run").stdout.starts_with("Incomplete"));
}

#[test]
fn a_folder_that_lost_or_garbled_records_does_not_pass_for_whole() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    assert_eq!(
        sandbox.summary_of(&format!("run -u {} --calls 3 {ONCE}", server.url))["complete"],
        true
    );
    let calls = sandbox.read("run/calls.jsonl");
    sandbox.write("run/calls.jsonl", calls.split_once('\n').unwrap().1);
    assert_says(warning(&sandbox.report("run"), "incomplete"), &["records are missing"]);
    sandbox.write("run/calls.jsonl", calls.replacen('\n', "\nnonsense\n", 1));
    sandbox.expect(2, "report run").complains(&["run/calls.jsonl:2: this record is damaged"]);
}

#[test]
fn a_server_that_dies_under_the_load_is_reported_as_just_that() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    let phases = "phase = [{ name = 'calm', burst = 3, duration = '1s' }, { name = 'surge', rate = 20, duration = '2s' }]";
    sandbox.workload(&server.url, phases);
    let running = sandbox.spawn("run w.toml --cold 0 --out run");
    running.wait_until("the surge has begun", || server.attempts().len() > 5);
    server.die();
    let ran = running.expect(0);
    assert!(ran.stdout.starts_with("The server died under the load"), "{}", ran.stdout);
    ran.prints(&["into warm 1, in phase surge: it refuses connections"]);
    let summary = sandbox.report("run");
    assert_eq!((&summary["ended"], &summary["complete"]), (&json!("server_died"), &json!(false)));
    assert_eq!((&summary["warm"]["calls"], &summary["repeats"][1]), (&json!(43), &Value::Null));
}

/// Returns whether the process is running. A zombie counts as ended.
pub fn is_alive(pid: &str) -> bool {
    let state = Command::new("ps").args(["-o", "stat=", "-p", pid.trim()]).output().unwrap().stdout;
    state.trim_ascii().first().is_some_and(|&letter| letter != b'Z')
}

#[test]
fn a_started_server_and_its_workers_end_with_the_run_even_if_they_ignore_sigterm() {
    for (signals, exit) in [(&[Signal::INT, Signal::INT][..], Some(130)), (&[Signal::KILL], None)] {
        let sandbox = Sandbox::new();
        sandbox.write("serve.sh", "trap '' TERM\nsleep 600 &\necho $$ $! >pids\nwait");
        let url = format!("http://{}", dead_address());
        sandbox.workload(&url, "server.command = ['sh', 'serve.sh']\nphase = [{ burst = 1 }]");
        let running = sandbox.spawn("run w.toml");
        running.wait_until("the server has started", || sandbox.read("pids").ends_with('\n'));
        let pids = sandbox.read("pids");
        for &signal in signals {
            pause(200);
            running.signal(signal);
        }
        assert_eq!(running.wait().code, exit);
        assert!(pids.split(' ').all(is_alive), "stormgauge left at once, without waiting for them");
        wait_until("the server has ended", || !pids.split(' ').any(is_alive));
    }
}
