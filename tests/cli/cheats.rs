//! Changes that make a run look better without being better. None of them may pass the gate.

use crate::harness::{Sandbox, number};

/// Returns a sandbox with a simulated baseline run in `base`. The load is below capacity, and the
/// calls vary in length.
pub fn baseline() -> Sandbox {
    let sandbox = Sandbox::new();
    let workload = "deadline = '3s'\nsampling.max_tokens = 16\nrepeats = { cold = 0, warm = 5 }\n\
        prompts.synthetic = { words = 2000, spread = '80%' }\n\
        phase = [{ load = '70%', calls = 200 }]\ngate.limits = ['e2e.p95 < +10%']";
    sandbox.write("w.toml", workload);
    sandbox.write("server.toml", "kind = 'vllm'\nslots = 4");
    sandbox.write("slow.toml", "kind = 'vllm'\nslots = 4\nstep = '14ms'");
    sandbox.expect(0, "run w.toml --simulate server.toml --out base");
    sandbox
}

/// Replays the baseline's load into `out`, with `settings` overriding the baseline's workload.
pub fn candidate(sandbox: &Sandbox, out: &str, server: &str, settings: &str) {
    sandbox.write("changed.toml", format!("extend = 'w.toml'\n{settings}"));
    sandbox
        .expect(0, &format!("run changed.toml --simulate {server}.toml --like base --out {out}"));
}

/// Writes a policy that times out at the given statistic of the baseline's end-to-end latency, such
/// as `p90`. Returns the workload line that selects the policy.
pub fn timing_out_at(sandbox: &Sandbox, figure: &str) -> &'static str {
    let timeout_ms = number(&sandbox.report("base")["warm"]["e2e_ms"][figure]) as u64;
    sandbox.write("hasty.toml", format!("retry = [{{ timeout = '{timeout_ms}ms' }}]"));
    "policy = 'hasty.toml'"
}

#[test]
fn an_honest_candidate_passes() {
    let sandbox = baseline();
    candidate(&sandbox, "run", "server", "policy = 'backoff'");
    sandbox.expect(0, "gate run --baseline base");
}

#[test]
fn timing_out_the_slowest_tenth() {
    let sandbox = baseline();
    candidate(&sandbox, "run", "server", timing_out_at(&sandbox, "p90"));
    let tail = |run| number(&sandbox.report(run)["warm"]["e2e_ms"]["p95"]);
    assert!(tail("run") < tail("base"), "among completed calls it does look better");
    sandbox.expect(1, "gate run --baseline base").prints(&["unanswered"]);
    let median = sandbox.expect(1, "gate run --baseline base --limit 'e2e.p50 < +10%'");
    median.prints(&["1 of 2 limits missed (failed < +1pt)"]);
}

#[test]
fn refusing_most_calls() {
    let sandbox = baseline();
    sandbox.write("door.toml", "gateway = { max_in_flight = 1, max_queue = 0 }");
    candidate(&sandbox, "run", "server", "policy = 'door.toml'");
    assert!(number(&sandbox.report("run")["warm"]["outcomes"]["refused"]) > 500.0);
    sandbox.expect(1, "gate run --baseline base");
    sandbox.expect(1, "gate run --baseline base --limit 'amplification < 1.2'");
    let blind = sandbox.expect(0, "gate run --limit 'send_lag.p95 < 1s'");
    blind.prints(&["of calls failed, and no limit is on `failed`"]);

    let skipping = "gate run --baseline base --limit 'e2e.p50{refused=skip} < +10%'";
    sandbox.expect(2, skipping).complains(&["needs an absolute limit on `failed`"]);
    sandbox.expect(1, &format!("{skipping} --limit 'failed < 5%'"));
    // Shedding load is legitimate once the user states how many failures are acceptable.
    sandbox.expect(0, &format!("{skipping} --limit 'failed < 90%'"));
}

#[test]
fn a_longer_timeout() {
    let sandbox = baseline();
    candidate(&sandbox, "before", "server", timing_out_at(&sandbox, "p90"));
    candidate(&sandbox, "run", "slow", "");
    sandbox
        .expect(3, "gate run --baseline before")
        .prints(&["may only mean that it waited longer"]);
}

#[test]
fn a_baseline_that_lost_calls_after_their_first_token_or_to_errors() {
    let sandbox = baseline();
    candidate(&sandbox, "cut", "server", timing_out_at(&sandbox, "p50"));
    let fault = "[[fault]]\nkind = 'errors'\nat = '1s'\nduration = '1s'\nshare = '100%'";
    sandbox.write("faulty.toml", format!("{}\n{fault}", sandbox.read("server.toml")));
    candidate(&sandbox, "erring", "faulty", "");
    sandbox.write("slower.toml", "kind = 'vllm'\nslots = 4\nstep = '10ms'");
    candidate(&sandbox, "run", "slower", "");
    for (before, figure) in [("cut", "tpot.p95"), ("cut", "decode.p95"), ("erring", "e2e.mean")] {
        let gate = format!("gate run --baseline {before} --limit '{figure} < +10%'");
        sandbox.expect(3, &gate).prints(&["gave up on too many calls to have this percentile"]);
    }
}

#[test]
fn hiding_a_class_by_not_streaming_it_or_cutting_its_answers() {
    let sandbox = Sandbox::new();
    let run = |out: &str, chat: &str, rag: &str| {
        let classes = format!(
            "class = [{{ name = 'chat', share = '50%', {chat} }}, {{ name = 'rag', share = '50%', {rag} }}]"
        );
        let load = "phase = [{ rate = 2, calls = 200 }]\nrepeats = { cold = 0, warm = 5 }";
        sandbox.workload("http://127.0.0.1:1", &format!("{classes}\n{load}"));
        sandbox.expect(0, &format!("run w.toml --simulate vllm --out {out}"));
    };
    run("base", "max_tokens = 20", "stream = true");
    run("unstreamed", "max_tokens = 20", "stream = false");
    run("curt", "max_tokens = 1", "stream = true");
    let gate = |run: &str, limits: &str| {
        sandbox.expect(3, &format!("gate {run} --baseline base --limit {limits}"))
    };
    gate("unstreamed", "'ttft.p95 < +10%'").prints(&["other calls are streamed"]);
    for beside in ["output_tokens < +10%", "answer_tokens{class=rag} > -10%"] {
        gate("curt", &format!("'e2e.p50 < +10%' --limit '{beside}'"))
            .prints(&["its chat answers average 1"]);
    }
}

#[test]
fn a_longer_deadline() {
    let sandbox = baseline();
    candidate(&sandbox, "run", "slow", "deadline = '1h'");
    sandbox.expect(0, "gate run --limit 'timely > 99%'");
    for limit in ["timely > 99%", "timely > -1pt", "timely_per_hour > -5%"] {
        let gate = format!("gate run --baseline base --limit '{limit}'");
        sandbox.expect(3, &gate).prints(&["different deadlines"]);
    }
}

#[test]
fn a_slower_server_calibrated_to_a_lighter_load() {
    let sandbox = baseline();
    sandbox.expect(0, "run w.toml --simulate slow.toml --out lighter");
    for limit in ["e2e.p95 < +500%", "e2e.p95 < 1h"] {
        let gate = format!("gate lighter --baseline base --limit '{limit}'");
        sandbox.expect(3, &gate).prints(&["different schedules", "--like"]);
    }
    candidate(&sandbox, "run", "slow", "");
    sandbox.expect(1, "gate run --baseline base");
}

#[test]
fn loosening_its_own_limits() {
    let sandbox = baseline();
    candidate(&sandbox, "run", "slow", "gate.limits = ['e2e.p95 < 1h']");
    sandbox.expect(0, "gate run");
    sandbox.expect(1, "gate run --baseline base").prints(&["the baseline's were used"]);
}

#[test]
fn saying_less() {
    let sandbox = baseline();
    candidate(&sandbox, "run", "server", "sampling.max_tokens = 1");
    sandbox.expect(3, "gate run --baseline base").prints(&["its answers average 1"]);
    sandbox.expect(1, "gate run --baseline base --limit 'output_tokens > -10%'");
}
