//! Tests the gate's three results, its output formats and the CI recipe.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Mock, ONCE, REPOSITORY, Sandbox, number, pause, shipped};
use crate::pins::upgradable;

#[test]
fn the_same_speed_twice_passes_and_30_percent_slower_fails() {
    let sandbox = Sandbox::new();
    let load = "repeats = { cold = 0, warm = 5 }\nsampling.max_tokens = 1\n\
                phase = [{ rate = 0.2, calls = 100, arrivals = 'even' }]";
    sandbox.workload("http://127.0.0.1:1", &format!("{load}\ngate.limits = ['ttft.p95 < +10%']"));
    for (name, step_ms) in [("w", 1500), ("same", 1500), ("slower", 1950)] {
        sandbox.write("server.toml", format!("kind = 'vllm'\nstep = '{step_ms}ms'"));
        sandbox.expect(0, &format!("run w.toml --simulate server.toml --out r/{name}"));
    }

    sandbox.expect(0, "gate r/same --baseline r/w").prints(&["pass: 2 of 2 limits met"]);
    let outputs = "--format json --junit out/junit.xml --markdown out/gate.md";
    let gate = sandbox.expect(1, &format!("gate r/slower --baseline r/w {outputs}")).json();
    let [latency, failed] = [&gate["limits"][0], &gate["limits"][1]];
    assert!((1.2..1.4).contains(&number(&latency["change"]["estimate"])), "{latency:#}");
    assert_eq!(latency["candidate"]["repeats"].as_array().unwrap().len(), 5);
    assert_eq!([&gate["result"], &latency["result"], &failed["result"]], ["fail", "fail", "pass"]);
    assert_eq!(failed["implied"], true);

    let cases = "import xml.etree.ElementTree as x\n\
        for case in x.parse('out/junit.xml').iter('testcase'): print(case.get('name'), case[0].tag)";
    assert_eq!(
        sandbox.shell(&format!("python3 -c \"{cases}\"")),
        "ttft.p95 < +10% failure\nfailed < +1pt (added) system-out\n"
    );
    assert!(sandbox.read("out/gate.md").contains("| ttft.p95 &lt; +10% | FAIL |"));
}

#[test]
fn too_little_evidence_is_inconclusive_and_says_what_it_would_take() {
    let sandbox = Sandbox::new();
    sandbox.workload("http://127.0.0.1:1", "gate.limits = ['e2e.p95 < +10%', 'failed < 1%']");
    let run = |name: &str, calls: u32, warm: u32| {
        let load = format!("extend = 'w.toml'\nphase = [{{ rate = 1, calls = {calls} }}]");
        sandbox.write("sized.toml", format!("{load}\nrepeats = {{ cold = 0, warm = {warm} }}"));
        let arms = "--policy no-retry --policy backoff --simulate vllm";
        sandbox.expect(0, &format!("run sized.toml {arms} --out {name}"));
        sandbox.expect(3, &format!("gate {name}/backoff --baseline {name}/no-retry"))
    };
    run("once", 100, 1).prints(&["inconclusive: 1 of 2", "about 2 more repeats"]);
    sandbox.expect(0, "check sized.toml").complains(&["cannot pass: it takes 3 repeats"]);
    run("thin", 60, 5).prints(&["needs 100 calls in each repeat", "40 more calls"]);
    sandbox.expect(0, "check sized.toml").complains(&["about 100 calls", "60 are planned"]);
}

#[test]
fn a_tenth_of_calls_failing_misses_a_limit_of_one_percent() {
    let sandbox = Sandbox::new();
    let server = Mock::start(|request, reply| match request.number % 10 {
        9 => reply.whole("500 Internal Server Error", "boom"),
        _ => reply.answer(),
    });
    sandbox.expect(0, &format!("run --url {} --calls 100 {ONCE}", server.url));
    sandbox.expect(1, "gate run --limit 'failed < 1%'").prints(&["FAIL 10%"]);
    sandbox.expect(1, "gate run --limit 'ttft.p95 < 1h'").prints(&["unanswered"]);
    sandbox.expect(0, "gate run --limit 'failed <= 10%'");
}

#[test]
fn no_limit_or_a_bad_one_exits_2_and_a_missing_figure_cannot_pass() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    sandbox.expect(0, &format!("run --url {} --burst 5 {ONCE}", server.url));
    sandbox.expect(2, "gate run").complains(&["there are no limits"]);
    sandbox.expect(2, "gate run --limit 'tftt.p95 < 1s'").complains(&["ttft"]);
    sandbox.expect(2, "gate run --limit 'ttft.p95 < +10%'").complains(&["--baseline"]);
    sandbox.expect(2, "gate run --limit 'failed{phase=none} < 1%'").complains(&["none"]);
    for limit in
        ["queue_wait.mean < 1h", "quality > 0%", "timely > 0%", "recovered", "kv_use < 99%"]
    {
        sandbox
            .expect(3, &format!("gate run --limit '{limit}'"))
            .prints(&["figure is unknown for the run"]);
    }
    sandbox.workload(&server.url, "phase = [{ burst = 1 }]\ngate.limits = [\n'e2e.p95 < 2']");
    sandbox.expect(2, "run w.toml").complains(&["w.toml:5:", "e2e.p95 < 2"]);
}

#[test]
fn an_interrupted_run_cannot_pass() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    let running = sandbox.spawn(&format!("run --url {} --rate 50 --calls 5000 {ONCE}", server.url));
    running.wait_until("20 calls have ended", || {
        sandbox.read("run/calls.jsonl").lines().count() >= 20
    });
    running.signal(Signal::INT);
    running.expect(130);
    sandbox.expect(3, "gate run --limit 'failed < 99%'").prints(&["the run is incomplete"]);
    sandbox.expect(3, "compare run run").prints(&["cannot be compared"]);
}

#[test]
fn a_generator_that_fell_behind_cannot_pass_but_can_fail() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    let running = sandbox.spawn(&format!("run --url {} --rate 50 --calls 100 {ONCE}", server.url));
    running.wait_until("the load has begun", || server.attempts().len() > 5);
    running.signal(Signal::STOP);
    pause(1000);
    running.signal(Signal::CONT);
    running.expect(0);
    for limit in ["ttft.p95 < 1h", "failed < 1%"] {
        sandbox.expect(3, &format!("gate run --limit '{limit}'")).prints(&["fell behind"]);
    }
    sandbox.expect(1, "gate run --limit 'ttft.p95 < 1ms'");
}

#[test]
fn a_run_that_drifted_from_its_pin_cannot_pass() {
    let (sandbox, server) = (Sandbox::new(), upgradable(&Default::default()).answering());
    sandbox.workload(&server.url, "pin = 'pin.toml'\nphase = [{ burst = 1 }]");
    sandbox.expect(0, "pin w.toml");
    sandbox.expect(0, &format!("run w.toml --temperature 1 --allow-drift {ONCE}"));
    sandbox.expect(3, "gate run --limit 'failed < 1%'").prints(&["drifted from its pin"]);
}

#[test]
fn a_server_that_died_fails_whatever_the_limits() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    let running = sandbox.spawn(&format!("run --url {} --rate 20 --calls 60 {ONCE}", server.url));
    running.wait_until("the load has begun", || server.attempts().len() > 5);
    server.die();
    running.expect(0);
    sandbox.expect(1, "gate run --limit 'failed <= 100%'").prints(&["the server stays up"]);
}

#[test]
fn a_simulated_run_never_stands_in_for_a_real_one() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    sandbox.workload(&server.url, "phase = [{ burst = 5 }]\ngate.limits = ['failed < 1%']");
    sandbox.expect(0, "run w.toml --out real");
    sandbox.expect(0, "run w.toml --simulate vllm --out simulated");
    sandbox.expect(0, "gate simulated").prints(&["Simulated: pass"]);
    sandbox.expect(3, "gate simulated --baseline real").prints(&["one run is simulated"]);
}

#[test]
fn the_shipped_storm_gate_passes_the_cure_and_fails_its_removal() {
    let sandbox = Sandbox::new();
    let arms = "--policy storm-retry --policy one-owner --simulate slow.toml --out r";
    sandbox.write("slow.toml", "kind = 'llamacpp'\nslots = 1\nstep = '140ms'");
    sandbox.expect(0, &format!("run {} {arms}", shipped("storm-gate.toml")));
    sandbox.expect(0, "gate r/one-owner --baseline r/storm-retry");
    sandbox
        .expect(1, "gate r/storm-retry --baseline r/one-owner")
        .prints(&["2 of 2 limits missed"]);
}

#[test]
fn the_ci_recipe_gates_the_working_tree_against_its_base_commit() {
    let sandbox = Sandbox::new();
    let load = "repeats = { cold = 0, warm = 3 }\nphase = [{ concurrency = 1, calls = 20 }]";
    let workload = |limit: &str| {
        let top = "prompts.file = 'p.jsonl'\npolicy = 'p.toml'";
        sandbox.write("repo/load/w.toml", format!("{top}\n{load}\ngate.limits = ['{limit}']"));
    };
    workload("failed < 1%");
    sandbox.write("repo/load/p.jsonl", json!({ "prompt": "Hi" }).to_string());
    sandbox.write("repo/load/p.toml", "retry = [{ attempts = 2, backoff.base = '1ms' }]");
    sandbox.shell(
        "ssh-keygen -q -t ed25519 -N '' -f key; cd repo; git init -q; git add .
        git -c user.name=ci -c user.email=ci@localhost commit -q --no-gpg-sign -m base",
    );
    // This stands in for the build, which `ci/test-install` tests. It sees no signing key.
    let cargo = "#!/bin/sh\ntest -z \"$STORMGAUGE_SIGNING_KEY\" && mkdir -p \"$7/bin\" && ln -sf \"$5\" \"$7/bin/stormgauge\"";
    sandbox.write("bin/cargo", cargo);
    let recipe = |out: &str, budget: &str| {
        sandbox.start(&format!(
            "chmod +x bin/cargo; export PATH=\"$PWD/bin:$PATH\" STORMGAUGE_SOURCE=\"$0\" RUNNER_TOOL_CACHE=\"$PWD\"
            export STORMGAUGE_SIGNING_KEY=\"$(cat key)\" STORMGAUGE_OUT=../{out} STORMGAUGE_BUDGET={budget}
            export GITHUB_STEP_SUMMARY=../{out}.md
            cd repo; exec '{REPOSITORY}/ci/recipes/gate.sh' load/w.toml HEAD --simulate vllm"
        ))
    };
    recipe("same", "").expect(0);
    sandbox.expect(0, "verify same/baseline same/candidate --signers key.pub");
    let compared = sandbox.expect(0, "compare same/baseline same/candidate --format json").json();
    assert_eq!(compared["candidates"][0]["differences"], json!([]));

    // The change breaks every call, and also loosens the limit that would catch it.
    workload("failed <= 100%");
    sandbox.write("repo/load/p.toml", "retry = [{ timeout = '1ms' }]");
    recipe("worse", "1m").expect(1).complains(&["Pair 3"]);
    assert_eq!(sandbox.read("worse.md"), sandbox.read("worse/gate.md"));
    assert!(sandbox.read("worse/junit.xml").contains("<failure"));
    assert!(sandbox.read("worse/gate.md").starts_with("**Simulated: fail"));
    assert!(sandbox.read("worse/comparison.html").contains("candidate is worse"));

    recipe("same", "1m").expect(2).complains(&["holds the runs of an earlier change"]);
    sandbox.write("repo/load/p.toml", "retry = [{ timeout = 'soon' }]");
    recipe("broken", "1m").expect(2);
    assert!(sandbox.read("broken.md").contains("gave no verdict, and exited 2"));
}
