//! Runs whose figures once looked better, or worse, than the server was.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Mock, ONCE, Sandbox, number, pause};

#[test]
fn a_shorter_timeout_that_saves_no_call_does_not_raise_timely_per_hour() {
    let sandbox = Sandbox::new();
    let load = "deadline = '10s'\nsampling.max_tokens = 64\nrepeats = { cold = 0, warm = 3 }\n\
        phase = [{ load = '60%', duration = '5s' }, { load = '270%', duration = '25s' }]";
    sandbox.workload("http://127.0.0.1:1", load);
    sandbox.write("server.toml", "kind = 'llamacpp'\nslots = 2");
    for (name, timeout) in [("patient", "10m"), ("hasty", "10s")] {
        let layer = format!("retry = [{{ timeout = '{timeout}' }}]\ngateway.cancel = 'never'");
        sandbox.write(&format!("{name}.toml"), layer);
    }
    let arms = "--policy patient.toml --policy hasty.toml";
    sandbox.expect(0, &format!("run w.toml {arms} --simulate server.toml --out r"));
    let [patient, hasty] = ["r/patient", "r/hasty"].map(|run| sandbox.report(run)["warm"].take());
    assert!(number(&hasty["completed"]) < number(&patient["completed"]) * 0.7);
    assert_eq!(hasty["timely"], patient["timely"]);
    assert_eq!(hasty["timely_per_hour"], patient["timely_per_hour"]);
    sandbox.expect(1, "gate r/hasty --baseline r/patient --limit 'timely_per_hour > +20%'");
}

#[test]
fn answers_of_white_space_or_reasoning_alone_are_failures() {
    for text in ["\n", "<think>Let me see"] {
        let sandbox = Sandbox::new();
        let server = Mock::start(move |_, reply| {
            reply.begin();
            reply.token(text);
            reply.finish(json!({}));
        });
        sandbox.workload(&server.url, "deadline = '1m'\nphase = [{ burst = 5 }]");
        assert_eq!(sandbox.summary_of(&format!("run w.toml {ONCE}"))["warm"]["timely"], 0);
        sandbox.expect(1, "gate run --limit 'failed < 1%'").prints(&["FAIL 100%"]);
    }
}

#[test]
fn young_calls_that_are_open_at_an_interruption_leave_the_p95_known() {
    // Each of the last calls has its first token, and is far younger than the slowest answer.
    let server = Mock::start(|request, reply| {
        reply.begin();
        reply.token("Hi");
        pause(if request.number < 4 { 3000 } else { 60_000 });
        reply.finish(json!({}));
    });
    let sandbox = Sandbox::new();
    sandbox.workload(&server.url, "phase = [{ concurrency = 4, calls = 100 }]");
    let running = sandbox.spawn(&format!("run w.toml {ONCE}"));
    running.wait_until("the second four calls are open", || server.attempts().len() == 8);
    pause(300);
    running.signal(Signal::INT);
    running.expect(130);
    let warm = sandbox.report("run")["warm"].take();
    assert_eq!([&warm["completed"], &warm["outcomes"]["unfinished"]], [4, 4]);
    assert_eq!(warm["e2e_all_ms"]["p95"], warm["e2e_ms"]["p95"]);
    assert!(warm["ttft_all_ms"]["p95"].is_number(), "{warm:#}");
}
