//! Tests the capacity of a flaky server, and the end of a run whose server has frozen.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Condvar, Mutex};

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Mock, ONCE, Sandbox, Setup};
use crate::harness::{assert_says, free_port, number, pause, warning};

#[test]
fn stray_refusals_are_counted_and_do_not_shrink_the_capacity() {
    // Sixteen slots of 400 ms serve 40 calls/s. The tenth request comes in the second step.
    let (calls, free, freed) = (AtomicU64::new(1), Mutex::new(16), Condvar::new());
    let server = Setup::routes(move |request, reply| {
        if request.id().is_empty() {
            return false;
        }
        if calls.fetch_add(1, Ordering::SeqCst).is_multiple_of(10) {
            reply.whole("503 Busy", "");
            return true;
        }
        *freed.wait_while(free.lock().unwrap(), |free| *free == 0).unwrap() -= 1;
        pause(400);
        *free.lock().unwrap() += 1;
        freed.notify_one();
        false
    });
    let (sandbox, server) = (Sandbox::new(), server.answering());
    sandbox.workload(&server.url, "calibration = '3s'\nphase = [{ load = '50%', calls = 4 }]");
    let summary = sandbox.summary_of(&format!("run w.toml {ONCE}"));
    let capacity = &summary["capacity"];
    assert!((28.0..=40.0).contains(&number(&capacity["calls_per_s"])), "{capacity}");
    assert!(number(&capacity["refused"]) >= 10.0 && capacity["failed"] == 0, "{capacity}");
    assert_says(warning(&summary, "capacity_errors"), &["refused while capacity was measured"]);
}

#[test]
fn a_frozen_server_ends_the_run_as_a_death_and_the_wait_is_announced() {
    // A gateway stands for the server, because it is a process that can be stopped.
    let (sandbox, behind, port) = (Sandbox::new(), Mock::answering(), free_port());
    let server =
        sandbox.spawn(&format!("gateway --upstream {} --listen 127.0.0.1:{port}", behind.url));
    server.wait_until("the gateway serves", || server.stderr_so_far().contains("is serving"));
    let load = "drain = '1s'\nphase = [{ rate = 10, duration = '3s' }]";
    sandbox.workload(&format!("http://127.0.0.1:{port}"), load);
    let running = sandbox.spawn("run w.toml --cold 0 --warm 2 --out run");
    running.wait_until("the load has begun", || !behind.attempts().is_empty());
    server.signal(Signal::STOP);

    let ran = running.expect(0);
    ran.complains(&["Waiting up to 10"]).prints(&["The server died", "it is frozen"]);
    let summary = sandbox.report("run");
    assert_eq!((&summary["ended"], &summary["complete"]), (&json!("server_died"), &json!(false)));
    assert_eq!(summary["repeats"].as_array().unwrap().len(), 1);
}

#[test]
fn a_server_whose_health_route_alone_is_slow_is_not_frozen() {
    let (has_had_load, has_hung) = (AtomicBool::new(false), AtomicBool::new(false));
    let server = Setup::routes(move |request, reply| {
        let hangs = has_had_load.fetch_or(request.is_measured(), Ordering::SeqCst)
            && request.path() == "/health"
            && !has_hung.swap(true, Ordering::SeqCst);
        hangs.then(|| reply.hang()).is_some()
    })
    .answering();
    let summary = Sandbox::new().summary_of(&format!("run -u {} --burst 1 {ONCE}", server.url));
    assert_eq!(summary["complete"], true);
}
