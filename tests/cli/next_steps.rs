//! A report's cause must be true of its run, and the command of its next step must work as printed.

use crate::harness::{Mock, ONCE, Sandbox, assert_says, pause, shipped};

const SURGE: &str = "deadline = '120s'\nsampling.max_tokens = 100\nprompts.builtin = true\n\
    repeats = { cold = 0, warm = 1 }";

/// Returns the commands that a report prints under its next step.
fn commands(report: &str) -> Vec<&str> {
    let step = report.split_once("\nNext ").unwrap().1.split("\n\n").next().unwrap();
    let indent = step.len() - step.trim_start().len() + "Next ".len();
    let deeper = " ".repeat(indent + 2);
    step.lines().filter_map(|line| line.strip_prefix(&deeper)).collect()
}

#[track_caller]
fn follow(sandbox: &Sandbox, commands: &[&str]) -> String {
    assert!(!commands.is_empty());
    sandbox.shell(&format!(
        "binary=$0\nstormgauge() {{ \"$binary\" \"$@\"; }}\n{}",
        commands.join("\n")
    ))
}

fn simulate(loads: [u32; 3], flags: &str) -> String {
    let sandbox = Sandbox::new();
    let [before, surge, after] = loads;
    let phases = format!(
        "phase = [{{ load = '{before}%', duration = '60s' }}, {{ load = '{surge}%', duration = '107s' }}, \
         {{ load = '{after}%', duration = '18m' }}]"
    );
    sandbox.write("w.toml", format!("{SURGE}\n{phases}"));
    sandbox.write("s.toml", "kind = 'llamacpp'\nslots = 2");
    sandbox.expect(0, &format!("run w.toml --simulate s.toml {flags} --out run")).stdout
}

#[test]
fn retries_are_blamed_only_for_a_collapse_that_they_caused() {
    let cases = [
        (
            [60, 600, 60],
            "--policy stacked",
            "Retries kept the server overloaded",
            "--policy one-owner",
        ),
        ([60, 270, 130], "--policy stacked", "The last phase alone sends", "Add capacity"),
        (
            [60, 270, 60],
            "--policy stacked --deadline 10ms",
            "Even before the surge, 0%",
            "lengthen the deadline",
        ),
        ([60, 900, 90], "--policy storm-no-retry", "Near the end of the run", "--policy one-owner"),
    ];
    for (place, (loads, flags, cause, next)) in cases.into_iter().enumerate() {
        let report = simulate(loads, flags);
        let (top, _) = report.split_once("What became of the calls").unwrap();
        assert_says(top, &["the server did not recover", &format!("Cause {cause}"), next]);
        assert_eq!(top.contains("Retries kept"), place == 0, "{top}");
        assert_eq!(
            commands(&report),
            [""; 0],
            "a folder does not hold its simulated server's file"
        );
    }
}

#[test]
fn a_simulated_recovery_is_to_be_measured_and_an_undecided_one_is_in_the_verdict() {
    let report = simulate([60, 270, 60], "--policy one-owner");
    assert_says(&report, &["the server recovered", "Next This result is simulated"]);
    let prose =
        ["refuses calls that would miss their deadline", "while the first token takes over 20s"];
    assert_says(&report, &prose);
    assert!(!report.contains("aimd") && !report.contains("drop_late"), "{report}");

    let mixed = Sandbox::new()
        .expect(0, &format!("report {}", shipped("../tests/stored/format-1-signed/before")));
    mixed.prints(&["It is undecided whether the server recovered", "21 of 21, 3 of 22, 16 of 16"]);
}

#[test]
fn the_cure_for_a_collapse_can_be_tried_as_printed_from_the_terminal_and_from_the_page() {
    let server = Mock::start(|request, reply| {
        if request.is_measured() {
            pause(400);
        }
        reply.answer();
    });
    let sandbox = Sandbox::new();
    let phases = "phase = [{ rate = 200, duration = '100s' }, { rate = 100, duration = '25m' }]";
    let settings = format!("server.url = '{}'\ntime_scale = 0.002\n{SURGE}\n{phases}", server.url);
    sandbox.write("w.toml", settings);
    sandbox.write("p.toml", "retry = [{ attempts = 2, timeout = '120s' }]");
    sandbox.expect(0, "run w.toml --policy p.toml --out 'my run'");
    let report = sandbox.expect(0, "report 'my run'").stdout;
    assert_says(&report, &["did not recover", "Cause Retries added to the load"]);
    assert_says(&follow(&sandbox, &commands(&report)), &["Compared with my run"]);

    let page = sandbox.expect(0, "report 'my run' --format html").stdout;
    let printed = page.split_once("<pre>").unwrap().1.split_once("</pre>").unwrap().0;
    sandbox.shell("mkdir moved; mv 'my run' moved/kept");
    let files = sandbox.shell("ls moved/kept");
    assert_says(&follow(&sandbox, &["cd moved/kept", printed]), &["Compared with kept"]);
    assert_eq!(sandbox.shell("ls moved/kept"), files, "a signature covers every file of a run");
}

#[test]
fn a_surge_with_no_deadline_can_be_run_again_with_one_unless_its_secrets_are_gone() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    sandbox.workload(&server.url, "phase = [{ rate = 200, calls = 3 }, { rate = 20, calls = 2 }]");
    let report = sandbox.expect(0, &format!("run w.toml {ONCE}")).stdout;
    assert_says(&follow(&sandbox, &commands(&report)), &["met the 30s deadline"]);

    let report =
        sandbox.expect(0, "run w.toml --header 'x-api-key: hunter2000' --out keyed").stdout;
    assert_says(&report, &["--deadline"]);
    assert_eq!(commands(&report), [""; 0]);
}

#[test]
fn a_calm_run_claims_no_recovery_and_names_its_server_only_if_the_address_is_enough() {
    let (sandbox, server) = (Sandbox::new().env("KEY", "hunter2000"), Mock::answering());
    let run =
        |flags: &str| sandbox.expect(0, &format!("run -u {} --calls 3 {flags}", server.url)).stdout;
    let report = run("--out open");
    assert_says(&report, &["does not show whether the server recovers"]);
    assert_eq!(commands(&report), [format!("stormgauge checkup {}", server.url)]);
    assert_eq!(commands(&run("--api-key-env KEY --out keyed")), [""; 0]);
}

#[test]
fn two_servers_end_in_a_table_of_speed_and_quality_and_can_be_compared_with_more_repeats() {
    let sandbox = Sandbox::new();
    sandbox.write("p.jsonl", r#"{"prompt": "Capital of Peru?", "expect": {"contains": "Lima"}}"#);
    let servers = [("right", "Lima"), ("wrong", "Cusco")].map(|(name, answer)| {
        let server = Mock::start(move |_, reply| reply.say(answer));
        let load = "prompts.file = 'p.jsonl'\nphase = [{ concurrency = 1, calls = 4 }]";
        sandbox.write(&format!("{name}.toml"), format!("server.url = '{}'\n{load}", server.url));
        server
    });
    let ran = sandbox.expect(0, &format!("run right.toml wrong.toml {ONCE}"));
    assert!(!ran.stdout.contains("\nNext"), "the arms share one next step");
    let (_, table) = ran.stdout.split_once("== side by side ==").unwrap();
    assert_says(table, &["Speed and quality", "TTFT", "tokens/s", "passed"]);
    let last_cells: Vec<_> =
        table.lines().rev().take(2).map(|row| row.rsplit(' ').next().unwrap()).collect();
    assert_eq!(last_cells, ["0%", "100%"]);
    assert!(!table.contains("storm"), "{table}");

    let comparison = sandbox.expect(0, "compare run/right run/wrong").stdout;
    follow(&sandbox, &commands(&comparison));
    assert_eq!(servers[1].attempts().len(), 4 + 5 * 4);
    sandbox.shell("\"$0\" compare reports/*/right reports/*/wrong");
}

#[test]
fn a_failed_gate_says_what_it_measured_and_leads_to_the_comparison() {
    let sandbox = crate::cheats::baseline();
    crate::cheats::candidate(&sandbox, "run", "slow", "");
    let gate = sandbox.expect(1, "gate run --baseline base").stdout;
    assert_says(&gate, &["Cause The limit `e2e.p95 < +10%` is missed: the run has"]);
    assert_says(&follow(&sandbox, &commands(&gate)), &["run is worse", "Next Keep base"]);

    let alone = sandbox.expect(1, "gate run --limit 'e2e.p95 < 1ms'").stdout;
    assert_says(&follow(&sandbox, &commands(&alone)), &["Where the time"]);
}
