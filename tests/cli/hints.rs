//! A command that a line of progress suggests must work as printed, whatever the files are called.

use rustix::process::Signal;

use crate::gateway::Gateway;
use crate::harness::{Mock, REPOSITORY, Ran, Sandbox};

/// A hint holds this address where stormgauge cannot know the user's.
const EXAMPLE_ADDRESS: &str = "http://127.0.0.1:8080";

#[track_caller]
fn hint(ran: &Ran) -> String {
    let printed = format!("{}{}", ran.stdout, ran.stderr);
    let found = printed.lines().find_map(|line| line.strip_prefix("Next: stormgauge "));
    found.unwrap_or_else(|| panic!("no hint in {printed}")).to_owned()
}

/// Runs a command that would take minutes, until it says `words`.
#[track_caller]
fn begins(sandbox: &Sandbox, command: &str, words: &str) -> Ran {
    let running = sandbox.spawn(command);
    running.wait_until(words, || running.stderr_so_far().contains(words));
    running.signal(Signal::INT);
    running.expect(130)
}

#[test]
fn demo_and_learn_lead_to_a_checkup() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    let learn =
        r#"learn --out 'my app.toml' -- curl -s -m 1 -d '{"prompt":"a"}' {url}/completions"#;
    for (first, clients) in [("demo", "called by openai-python"), (learn, "called by my app")] {
        let command = hint(&sandbox.expect(0, first)).replace(EXAMPLE_ADDRESS, &server.url);
        begins(&sandbox, &command, "Now timing").prints(&[clients]);
    }
}

#[test]
fn init_leads_to_a_storm() {
    let sandbox = Sandbox::new();
    sandbox.write("server.toml", "kind = 'llamacpp'\nslots = 2\nstep = '1ms'");
    let server = Gateway::start_as(&sandbox, "serve", "--simulate server.toml");
    let command = hint(&sandbox.expect(0, &format!("init {} --dir=-storms", server.url)));
    begins(&sandbox, &command, "stacked warm 1").complains(&["Plan: 0 cold and 1 warm"]);
}

#[test]
fn an_import_leads_to_a_fit_and_that_to_a_tipping_point() {
    let sandbox = Sandbox::new();
    let import = format!("import '{REPOSITORY}/tests/imported/vllm-bench.json' --out 'my run'");
    let fitted = sandbox.expect(0, &hint(&sandbox.expect(0, &import)));
    sandbox.expect(0, &hint(&fitted)).prints(&["Predicted"]);
}

#[test]
fn a_run_of_two_policies_leads_to_their_comparison() {
    let flags = "--burst 4 --policy no-retry --policy backoff --out \"Bob's run\"";
    let sandbox = Sandbox::new();
    let ran = sandbox.expect(0, &format!("run --simulate vllm {flags}"));
    sandbox.expect(0, &hint(&ran)).prints(&["backoff", "no-retry"]);
}

#[test]
fn a_comparison_with_a_gain_and_a_loss_leads_to_the_gate() {
    let sandbox = Sandbox::new();
    let goals = "deadline = '5s'\ngate.limits = ['completed >= 99%']";
    sandbox.workload(
        "localhost:1",
        &format!("{goals}\nphase = [{{ load = '200%', duration = '20s' }}]"),
    );
    sandbox.write("refuse.toml", "gateway = { max_in_flight = 4, max_queue = 0 }");
    let policies = "--policy no-retry --policy refuse.toml";
    let ran =
        sandbox.expect(0, &format!("run w.toml --simulate llamacpp {policies} --out \"Bob's\""));
    let compared = sandbox.expect(0, &hint(&ran)).stdout;
    let gate = compared.lines().find_map(|line| line.trim().strip_prefix("stormgauge gate "));
    let gate = gate.unwrap_or_else(|| panic!("no hint in {compared}"));
    sandbox.expect(1, &format!("gate {gate}")).prints(&["1 of 1 limit missed"]);
}
