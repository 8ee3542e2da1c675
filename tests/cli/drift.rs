//! Tests `speed_drift`, on simulated servers that are replayed at another speed, and on a scripted one.

use std::sync::Mutex;

use crate::harness::{ONCE, Sandbox, Setup, assert_says, pause, warning};

const STORM: &str = "deadline = '8s'\ndrain = '60s'\nsampling.max_tokens = 1\nrepeats = { cold = 0, warm = 1 }\n\
    phase = [{ name = 'surge', load = '270%', duration = '8s' }, { name = 'after', load = '50%', duration = '72s' }]";

fn sandbox_with_servers(workload: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.workload("localhost:1", workload);
    for (name, step) in [("fast", 75), ("steady", 100), ("slow", 150)] {
        let server =
            format!("kind = 'llamacpp'\nslots = 1\nstep = '{step}ms'\nprefill_tokens_per_s = 1e12");
        sandbox.write(&format!("{name}.toml"), server);
    }
    sandbox
}

#[test]
fn a_storm_that_drift_made_milder_says_its_real_load_and_passes_no_gate() {
    let sandbox = sandbox_with_servers(STORM);
    sandbox.expect(0, "run w.toml --simulate steady.toml --out steady");
    assert_eq!(warning(&sandbox.report("steady"), "speed_drift"), "");
    sandbox.expect(0, "gate steady --limit recovered --limit 'failed < 1%'");

    // The surge still overloads this server, at 203% of its capacity.
    sandbox.expect(0, "run --like steady --simulate fast.toml --out fast");
    let summary = sandbox.report("fast");
    assert_says(warning(&summary, "speed_drift"), &["phase surge", "at least 1.3", "and not 270%"]);
    assert!(summary["recovery"]["recovered"].is_null());
    for limit in ["recovered", "'failed < 1%'"] {
        sandbox.expect(3, &format!("gate fast --limit {limit}"));
    }
    // A server that is known to be another one has earned its speed.
    sandbox.expect(0, "gate fast --baseline steady --limit recovered --format json");
}

#[test]
fn a_steady_load_on_a_slower_server_is_said_to_be_heavier() {
    let load = "sampling.max_tokens = 1\nrepeats = { cold = 0, warm = 1 }\nphase = [{ load = '40%', duration = '60s' }]";
    let sandbox = sandbox_with_servers(load);
    sandbox.expect(0, "run w.toml --simulate steady.toml --out steady");
    sandbox.expect(0, "run --like steady --simulate slow.toml --out slow");
    assert_says(
        warning(&sandbox.report("slow"), "speed_drift"),
        &["at most 0.", "or more, and not 40%"],
    );
}

/// The server takes 60 ms for a call until it has had `slow_calls`, and 20 ms from then on.
fn speeding_up(slow_calls: usize) -> crate::harness::Mock {
    let one_at_a_time = Mutex::new(());
    Setup::plain().start(move |request, reply| {
        let _slot = one_at_a_time.lock().unwrap();
        pause(if request.number < slow_calls { 60 } else { 20 });
        reply.answer();
    })
}

#[test]
fn a_change_of_speed_within_a_repeat_or_between_arms_is_noticed_with_no_calibration() {
    let (sandbox, server) = (Sandbox::new(), speeding_up(40));
    let summary =
        sandbox.summary_of(&format!("run -u {} --concurrency 1 --calls 120 {ONCE}", server.url));
    assert_says(warning(&summary, "speed_drift"), &["times as fast in the", "quarter of warm 1"]);

    let server = speeding_up(30);
    let arms = "--policy no-retry --policy backoff --cold 0 --warm 1 --out arms";
    sandbox.expect(0, &format!("run -u {} --concurrency 1 --calls 30 {arms}", server.url));
    let compared = sandbox.expect(0, "compare arms/no-retry arms/backoff --format json").json();
    assert_says(
        &compared["candidates"][0]["callouts"].to_string(),
        &["speed_drift", "no effect of the policy"],
    );
}

#[test]
fn the_plan_counts_the_time_to_measure_capacity() {
    let sandbox = sandbox_with_servers(STORM);
    sandbox.expect(0, "check w.toml").prints(&["20s to 2m to measure capacity"]);
    assert_eq!(sandbox.expect(0, "check w.toml --json").json()["calibration_limit_s"], 120.0);
}
