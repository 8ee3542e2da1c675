//! Tests `history`, and the gate that takes its baseline from one.

use serde_json::{Value, json};

use crate::harness::{Sandbox, number};

const COMMIT: &str =
    "git add -A; git -c user.name=ci -c user.email=ci@localhost commit -q --no-gpg-sign -m change";

fn with_workload() -> Sandbox {
    let sandbox = Sandbox::new();
    let settings = "sampling.max_tokens = 2\nrepeats.cold = 0\nphase = [{ rate = 1, arrivals = 'even', calls = 10 }]";
    sandbox.workload("http://simulated.invalid", settings);
    sandbox
}

/// Makes a run on a server whose steps take this long.
fn run(sandbox: &Sandbox, out: &str, step_ms: u64, flags: &str) {
    sandbox.write(
        "s.toml",
        format!("kind = 'vllm'\nstep = '{step_ms}ms'\nprefill_tokens_per_s = 1e9"),
    );
    sandbox.expect(0, &format!("run w.toml --simulate s.toml --out {out} {flags}"));
}

fn marks(history: &Value) -> Vec<String> {
    let of_run = |run: &Value| {
        let codes =
            run["marks"].as_array().unwrap().iter().map(|mark| mark["code"].as_str().unwrap());
        let used = if run["used"] == true { "used" } else { "left out" };
        [run["run"].as_str().unwrap(), used].into_iter().chain(codes).collect::<Vec<_>>().join(" ")
    };
    history["runs"].as_array().unwrap().iter().map(of_run).collect()
}

#[test]
fn a_lasting_shift_is_placed_with_what_changed_there_and_one_slow_run_is_none() {
    let sandbox = with_workload();
    sandbox.write(".gitignore", "all\ns.toml\n*.log\nstd*");
    sandbox.write("p.toml", "retry = [{ attempts = 2 }]");
    sandbox.shell(&format!("git init -q; {COMMIT}"));
    // The names sort the other way round than the times.
    for (name, step_ms) in
        (10..22).rev().zip([100, 101, 99, 300, 100, 101, 99, 100, 130, 131, 129, 130])
    {
        if name == 13 {
            sandbox.write("p.toml", "retry = [{ attempts = 3 }]");
            sandbox.shell(COMMIT);
        }
        run(
            &sandbox,
            &format!("all/r{name}"),
            step_ms,
            if name == 15 { "--policy p.toml --warm 2" } else { "--policy p.toml" },
        );
    }
    let history = sandbox.expect(0, "history all --format json").json();
    assert!(
        marks(&history)
            .iter()
            .zip((10..22).rev())
            .all(|(marks, name)| *marks == format!("r{name} used unsigned"))
    );
    let changes = history["changes"].as_array().unwrap();
    assert!(changes.iter().all(|change| change["run"] == "r13"), "{changes:#?}");
    let ttft = changes.iter().find(|change| change["figure"] == "ttft.p95").unwrap();
    assert!(
        (number(&ttft["change_pct"]) - 30.0).abs() < 1.0 && ttft["direction"] == "worse",
        "{ttft}"
    );
    let commits = sandbox.shell("git rev-parse HEAD^ HEAD");
    assert_eq!(ttft["commits"], json!(commits.lines().collect::<Vec<_>>()));
    sandbox.expect(0, "history all").prints(&[
        "The latest began with all/r13",
        "stormgauge compare all/r14 all/r13",
        "attempts: 2 -> 3",
        "simulation.step: 100ms -> 130ms",
        "12 unsigned runs",
    ]);
    let csv = sandbox.expect(0, "history all --format csv").stdout;
    assert!(
        csv.lines().count() == 13 && csv.lines().nth(9).unwrap().contains(",unsigned,ttft.p95 ")
    );
    let page = sandbox.expect(0, "history all --format html").stdout;
    assert!(page.contains("p95 TTFT, run by run") && !page.contains("<script"));

    // The baseline is of the stretch since the shift, and its noise is that of those runs.
    let gate = |step_ms, code| {
        run(&sandbox, &format!("new{step_ms}"), step_ms, "");
        let limits = "--limit 'ttft.p50 < +10%' --limit 'failed < 1%'";
        sandbox
            .expect(code, &format!("gate new{step_ms} --history all {limits} --format json"))
            .json()
    };
    let passed = gate(133, 0);
    assert_eq!(passed["baseline"], "all/r10");
    assert!(
        passed["notes"][0]
            .as_str()
            .unwrap()
            .contains("the 4 runs from r13 to r10; the noise between them is 0.70%")
    );
    gate(143, 3);
    gate(160, 1);
}

#[test]
fn runs_that_cannot_be_trusted_or_compared_are_marked_and_left_out() {
    let sandbox = with_workload();
    for name in ["signed", "altered", "forged", "foreign", "unsigned", "cut"] {
        run(&sandbox, &format!("all/{name}"), 100, "");
    }
    run(&sandbox, "all/reseeded", 100, "--seed 5");
    sandbox.shell("for key in key other; do ssh-keygen -q -t ed25519 -N '' -f $key; done");
    sandbox.expect(0, "sign all/signed all/altered all/forged --key key");
    sandbox.expect(0, "sign all/foreign --key other");
    sandbox.shell(
        "cd all; echo >>altered/report.html; sed -i 1d cut/calls.jsonl; cp -R signed twin
        echo >>forged/report.html; (cd forged; sha256sum $(cut -c67- SHA256SUMS) >../sums); mv sums forged/SHA256SUMS
        mkdir broken; echo '{' >broken/run.json",
    );
    let history = sandbox.expect(0, "history all --format json").json();
    let expected = [
        "signed used",
        "twin left out duplicate",
        "altered left out altered",
        "forged left out altered",
        "foreign used",
        "unsigned used unsigned",
        "cut left out unsigned incomplete",
        "reseeded left out unsigned incomparable",
    ];
    assert_eq!(marks(&history), expected);
    assert!(history["unreadable"][0].as_str().unwrap().contains("broken/run.json"));
    sandbox
        .expect(0, "history all")
        .prints(&["there are only 3; 6 other runs had to be left out", "different schedules"]);
    let trusted = marks(&sandbox.expect(0, "history all --signers key.pub --format json").json());
    assert_eq!(trusted[4..6], ["foreign left out untrusted", "unsigned left out unsigned"]);

    run(&sandbox, "new", 100, "");
    sandbox.expect(0, "gate new --history all --limit 'failed < 1%'");
    sandbox
        .expect(3, "gate new --history all --signers key.pub --limit 'failed < 1%'")
        .complains(&["has 1 usable earlier run"]);
    sandbox.expect(2, "history nowhere").complains(&["nowhere holds no run"]);
}

#[test]
fn policies_that_ran_side_by_side_each_have_a_series() {
    let sandbox = with_workload();
    run(&sandbox, "all", 100, "--policy no-retry --policy backoff");
    sandbox
        .expect(0, "history all")
        .prints(&["Runs of w under backoff", "Runs of w under no-retry"]);
}

#[test]
fn one_bad_run_with_a_loose_limit_sets_neither_the_baseline_nor_the_limits() {
    let sandbox = with_workload();
    let own = sandbox.read("w.toml");
    let limit = |points| {
        sandbox.write(
            "w.toml",
            format!("{own}\ndeadline = '1s'\ngate.limits = ['timely > -{points}pt']"),
        )
    };
    limit(2);
    // These have another load, and are the most.
    (0..6).for_each(|old| run(&sandbox, &format!("all/other{old}"), 100, "--seed 5"));
    (0..4).for_each(|good| run(&sandbox, &format!("all/good{good}"), 100, ""));
    limit(100);
    run(&sandbox, "all/bad", 900, "");
    run(&sandbox, "tonight", 900, "");
    let gate = sandbox.expect(1, "gate tonight --history all --format json").json();
    assert_eq!([&gate["baseline"], &gate["limits"][0]["limit"]], ["all/good3", "timely > -2pt"]);
}
