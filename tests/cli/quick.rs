//! Tests the quick form of a storm, on the simulated server.

use serde_json::Value;

use crate::harness::{Sandbox, assert_says, number, shipped, warning};

fn length_s(sandbox: &Sandbox, folder: &str) -> f64 {
    let events = sandbox.lines(&format!("{folder}/events.jsonl"));
    let at = |name: &str| number(&events.iter().find(|one| one["event"] == name).unwrap()["at_us"]);
    (at("repeat_ended") - at("repeat_started")) / 1e6
}

#[test]
fn a_quick_storm_gives_the_full_storms_verdicts_in_a_third_of_its_time() {
    let arms = [("no-retry", true), ("retry", false), ("cancel", false), ("admission", true)];
    let (sandbox, storm) = (Sandbox::new(), shipped("storm-full.toml"));
    let policies = arms.map(|(arm, _)| format!("--policy storm-{arm}")).join(" ");
    sandbox.expect(0, &format!("run {storm} --quick --simulate vllm {policies} --out run"));
    let mut total_s = 0.0;
    for (arm, recovers) in arms {
        let folder = format!("run/storm-{arm}");
        let summary = sandbox.report(&folder);
        assert_eq!(
            [&summary["recovery"]["recovered"], &summary["complete"]],
            [recovers, true],
            "{arm}"
        );
        assert_eq!(summary["phases"]["before"]["calls"], 0);
        let verdict = summary["verdict"].as_str().unwrap();
        assert!(verdict.contains("this was a quick storm") && !verdict.contains('%'), "{verdict}");
        assert_says(warning(&summary, "quick_storm"), &["1 case in 20"]);
        total_s += length_s(&sandbox, &folder);
    }
    // The full storm's phases alone take 1,247 s.
    assert!(total_s < 4.0 * 1247.0 / 3.0, "{total_s}");

    // A storm that was cut off has lost the event that ends it.
    sandbox.shell("cp -r run/storm-admission cut; sed -i.old '$d' cut/events.jsonl");
    sandbox.expect(0, "report cut").prints(&["ended before it had a verdict"]);

    let pair = "run/storm-admission --baseline run/storm-retry";
    sandbox.expect(0, &format!("gate {pair} --limit recovered"));
    sandbox.expect(1, "gate run/storm-retry --limit recovered");
    let other = sandbox.expect(3, &format!("gate {pair} --limit 'timely_per_hour > -5%'"));
    other.prints(&["only `recovered` can be judged"]);
    let compared =
        sandbox.expect(0, "compare run/storm-retry run/storm-admission --format json").json();
    let rows = compared["candidates"][0]["figures"].as_array().unwrap();
    let judged: Vec<&Value> = rows.iter().filter(|row| !row["direction"].is_null()).collect();
    assert!(judged.len() == 1 && judged[0]["figure"] == "recovered", "{judged:?}");
}

#[test]
fn late_calls_behind_a_backlog_that_shrinks_are_no_collapse() {
    let sandbox = Sandbox::new();
    let phases = "{ load = '500%', duration = '10s' }, { load = '50%', duration = '200s' }";
    let settings = "quick = true\ndeadline = '10s'\nsampling.max_tokens = 1";
    sandbox.workload("localhost:1", &format!("{settings}\nphase = [{phases}]"));
    sandbox.write("s.toml", "kind = 'llamacpp'\nslots = 1\nstep = '50ms'");
    sandbox.write("p.toml", "gateway.cancel = 'never'\nretry = [{ timeout = '10s' }]");
    let summary = sandbox
        .summary_of("run w.toml --simulate s.toml --policy p.toml --cold 0 --warm 1 --out run");
    assert_eq!(summary["recovery"]["recovered"], true);
    assert!(number(&summary["recovery"]["after_s"]) > 50.0 && length_s(&sandbox, "run") < 120.0);
}

#[test]
fn a_load_with_no_backlog_or_no_deadline_is_refused_with_its_reason() {
    let sandbox = Sandbox::new();
    let cases = [
        (
            "deadline = '1s'",
            "{ load = '90%', duration = '9s' }, { load = '9%', duration = '9s' }",
            "leaves no backlog",
        ),
        ("deadline = '1s'", "{ load = '200%', duration = '9s' }", "needs a surge"),
        ("", "{ burst = 99 }, { rate = 1, duration = '9s' }", "judged by the deadline"),
    ];
    for (deadline, phases, why) in cases {
        sandbox.workload("localhost:1", &format!("{deadline}\nphase = [{phases}]"));
        sandbox
            .expect(2, "run w.toml --quick --simulate ollama --out run")
            .complains(&[why, "--quick"]);
    }
}
