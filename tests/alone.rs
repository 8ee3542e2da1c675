//! Storms that run in real time. Other tests would compete for the cores and change the verdicts.
//! Cargo runs one test binary at a time, so keep this binary to a single test.

#[allow(dead_code, unused_imports, reason = "most of it serves only the tests in cli/")]
#[path = "cli/harness/mod.rs"]
mod harness;

use std::sync::Mutex;
use std::time::{Duration, Instant};

use harness::{Mock, ONCE, Sandbox, shipped};

/// Starts a server that handles one request at a time in 10 ms, and never notices a disconnect.
fn one_slot() -> Mock {
    let free_at = Mutex::new(Instant::now());
    Mock::start(move |_, reply| {
        let done = {
            let mut free_at = free_at.lock().unwrap();
            *free_at = Instant::now().max(*free_at) + Duration::from_millis(10);
            *free_at
        };
        std::thread::sleep(done.saturating_duration_since(Instant::now()));
        reply.answer();
    })
}

#[test]
fn a_policy_gives_the_same_verdict_inside_a_run_and_deployed() {
    let phases = "deadline = '120s'\ndrain = '10s'\ntime_scale = 0.02\nphase = [\n\
        { rate = 270, duration = '130s' }, { rate = 60, duration = '900s' }]";
    for (name, recovers) in [("storm-retry", false), ("storm-coalesce", true), ("one-owner", true)]
    {
        let (sandbox, servers) = (Sandbox::new(), [one_slot(), one_slot()]);
        let policy = shipped(&format!("policies/{name}.toml"));
        sandbox.workload(&servers[0].url, phases);
        let inside =
            sandbox.spawn(&format!("run w.toml --policy {policy} --cold 0 --warm 1 --out inside"));

        let flags = format!("--policy {policy} --workload w.toml --time-scale 0.02");
        let gateway = sandbox
            .spawn(&format!("gateway --listen 0 --upstream {} {flags} >address", servers[1].url));
        gateway.wait_until("the gateway listens", || sandbox.read("address").ends_with('\n'));
        let via = sandbox.read("address").trim().replace("Listening on ", "");
        // The run keeps only the policy's client layers. The stand-alone gateway applies the rest.
        sandbox.shell(&format!("sed -e '/^owner/d' -e '/^.gateway.$/,$d' {policy} >clients.toml"));
        sandbox.write(
            "via.toml",
            format!("extend = 'w.toml'\nserver = {{ url = '{}', via = '{via}' }}", servers[1].url),
        );
        let deployed = sandbox.summary_of(&format!("run via.toml --policy clients.toml {ONCE}"));
        inside.expect(0);
        let verdicts = [&sandbox.report("inside"), &deployed]
            .map(|summary| summary["recovery"]["recovered"].clone());
        assert_eq!(verdicts, [recovers; 2], "{name}");
    }
}
