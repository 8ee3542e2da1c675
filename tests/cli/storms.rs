//! Tests the storm experiment on the simulated server, and how simulated runs are labelled.

use serde_json::{Value, json};

use crate::harness::{Mock, Sandbox, assert_says, number, shipped, warning};

#[test]
fn all_eight_arms_give_the_preprints_verdicts_on_the_simulated_llamacpp() {
    eight_arms_on("llamacpp");
}

#[test]
fn all_eight_arms_give_the_preprints_verdicts_on_the_simulated_vllm() {
    let cancelled = eight_arms_on("vllm");
    // The preprint has 79 to 85% of the computed prompt tokens aborted.
    let work = &cancelled["simulated_work"];
    assert!(number(&work["aborted_prompt_tokens"]) > 0.75 * number(&work["prompt_tokens"]));
}

#[test]
fn answers_so_short_that_cancelling_cures_the_storm_are_warned_of() {
    let (sandbox, storm) = (Sandbox::new(), shipped("storm-full.toml"));
    let run = |policy| {
        let flags =
            format!("--simulate vllm --max-tokens 16 --policy storm-{policy} --out {policy}");
        sandbox.expect(0, &format!("run {storm} {flags}"));
        sandbox.report(policy)
    };
    let cancelled = run("cancel");
    assert_eq!(cancelled["recovery"]["recovered"], true);
    assert_says(warning(&cancelled, "short_storm_answers"), &["at most 16 tokens", "hides"]);
    assert_eq!(warning(&run("no-retry"), "short_storm_answers"), "");
}

/// Returns the summary of the arm that retries and cancels.
fn eight_arms_on(server: &str) -> Value {
    let arms = [
        ("no-retry", true),
        ("retry", false),
        ("cancel", false),
        ("budget", true),
        ("coalesce", true),
        ("coalesce-cancel", false),
        ("admission", true),
    ];
    let sandbox = Sandbox::new();
    let policies = arms.map(|(arm, _)| format!("--policy storm-{arm}")).join(" ");
    sandbox.expect(
        0,
        &format!("run {} --simulate {server} {policies} --out run", shipped("storm-full.toml")),
    );
    let arm = |name: &str| sandbox.json(&format!("run/storm-{name}/summary.json"));
    for (name, recovers) in arms {
        assert_eq!(arm(name)["recovery"]["recovered"], recovers, "{name}");
        for code in ["storm_too_small", "short_storm_answers", "speed_drift"] {
            assert_eq!(warning(&arm(name), code), "");
        }
    }
    let coalesced = arm("coalesce")["warm"].take();
    assert!(
        coalesced["completed"] == coalesced["calls"]
            && number(&coalesced["timely"]) < number(&coalesced["calls"])
    );
    assert_eq!([&coalesced["amplification"], &coalesced["wasted"]["executions"]], [1.0, 0.0]);

    let full = sandbox.read(shipped("storm-full.toml").trim_matches('\''));
    sandbox.write("mild.toml", full.replace("270%", "150%"));
    sandbox
        .expect(0, &format!("run mild.toml --simulate {server} --policy storm-retry --out mild"));
    assert_eq!(sandbox.report("mild")["recovery"]["recovered"], true);
    arm("cancel")
}

#[test]
fn the_demo_needs_nothing_leaves_nothing_and_says_that_it_is_simulated() {
    let sandbox = Sandbox::new().env("TMPDIR", ".");
    let ran = sandbox.expect(0, "demo");
    ran.prints(&[
        "Simulated: stacked did not recover from the surge; one-owner recovered",
        "by sdk",
    ]);
    assert!(ran.stdout.lines().all(|line| line.chars().count() <= 100));
    assert_eq!(std::fs::read_dir(sandbox.path("")).unwrap().count(), 0);
}

const SMALL: &str = "deadline = '120s'\ndrain = '30m'\ntime_scale = 0.05\nsampling.max_tokens = 100\nrepeats.warm = 2\n\
    phase = [{ name = 'surge', load = '270%', duration = '107s' }, { name = 'after', load = '60%', duration = '5m' }]";

#[test]
fn a_simulation_is_marked_everywhere_contacts_nobody_and_repeats_exactly() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    sandbox.workload(&server.url, &format!("pin = 'absent.toml'\n{SMALL}"));
    let run = |out| {
        sandbox.expect(0, &format!("run w.toml --simulate llamacpp --policy stacked --out {out}"))
    };
    let (table, summary) = (run("a").stdout, sandbox.report("a"));
    assert_eq!((run("b").stdout, sandbox.report("b")), (table.clone(), summary.clone()));
    assert!(server.requests().is_empty());

    assert_eq!([&summary["simulated"], &sandbox.json("a/run.json")["simulated"]], [true, true]);
    assert!(
        table.split("\n\n").take(6).all(|section| section.to_lowercase().contains("simulated")),
        "{table}"
    );
    assert!(table.lines().all(|line| line.chars().count() <= 100));
    let mut sources =
        summary["sources"].as_object().unwrap().values().map(|source| source.as_str().unwrap());
    assert!(sources.all(|source| source == "simulated" || source.starts_with("unknown")));
    sandbox.expect(2, "run --like a").complains(&["that run is simulated"]);
}

#[test]
fn the_timeline_and_the_layers_add_up_to_the_totals() {
    let sandbox = Sandbox::new();
    sandbox.workload("localhost:1", SMALL);
    let layers = "retry = [{ name = 'scheduler', attempts = 2, timeout = '1m', on_timeout = 'abandon' }, \
                  { name = 'app', attempts = 3 }, { name = 'sdk', attempts = 2, timeout = '40s' }]";
    sandbox.write("p.toml", layers);
    let summary = sandbox.summary_of("run w.toml --simulate llamacpp --policy p.toml --out run");
    let (warm, steps) = (&summary["warm"], summary["timeline"]["steps"].as_array().unwrap());
    let total = |name: &str| steps.iter().filter_map(|step| step[name].as_f64()).sum::<f64>();
    for name in ["calls", "completed", "timely", "attempts", "executions"] {
        assert_eq!(total(name), number(&warm[name]), "{name}");
    }
    let wasted = number(&warm["wasted"]["executions"]);
    assert_eq!(
        [
            steps.iter().map(|step| number(&step["wasted"]["executions"])).sum(),
            number(&warm["executions"]) - number(&warm["completed"])
        ],
        [wasted; 2]
    );
    let retries: f64 =
        ["scheduler", "app", "sdk"].iter().map(|layer| number(&warm["retries"][layer])).sum();
    assert_eq!(retries, number(&warm["attempts"]) - number(&warm["calls"]));
    assert!(
        !sandbox.read("run/stragglers.jsonl").is_empty(),
        "abandoned layers outlive their calls"
    );
}

#[test]
fn a_time_scale_shortens_workload_and_policy_alike_also_in_a_replay() {
    let sandbox = Sandbox::new();
    sandbox.workload("localhost:1", SMALL);
    let times = |flags: &str, out: &str| {
        sandbox.expect(0, &format!("run {flags} --simulate llamacpp --out {out}"));
        let header = sandbox.json(&format!("{out}/run.json"));
        json!([header["workload"]["deadline"], header["policy"]["retry"][0]["timeout"]])
    };
    assert_eq!(
        times("w.toml --policy storm-retry --time-scale 0.01", "a"),
        json!(["1.2s", "1.2s"])
    );
    for (flags, out) in
        [("", "b"), ("--policy storm-budget", "c"), ("w.toml --policy storm-budget", "d")]
    {
        assert_eq!(times(&format!("{flags} --like a"), out), json!(["1.2s", "1.2s"]), "{flags}");
    }
    let warnings = sandbox.report("a")["warnings"].to_string();
    assert_says(
        &warnings,
        &["calls in one timeout, and 80 are needed", "under 9 timeouts", "236 are needed"],
    );
}

#[test]
fn only_a_server_that_kept_up_is_said_to_have_and_a_run_that_ends_in_its_surge_has_no_recovery() {
    let sandbox = Sandbox::new();
    let run = |phases: &str, out: &str| -> Value {
        let settings =
            "deadline = '2s'\nsampling.max_tokens = 10\nrepeats = { cold = 0, warm = 1 }";
        sandbox.workload("localhost:1", &format!("{settings}\nphase = [{phases}]"));
        sandbox.expect(0, &format!("run w.toml --simulate ollama --out {out}"));
        sandbox.report(out)
    };
    let kept_up = |load: &str| {
        let summary =
            run(&format!("{{ load = '{load}', duration = '30s', arrivals = 'even' }}"), load);
        !warning(&summary, "below_capacity").is_empty()
    };
    assert_eq!([kept_up("90%"), kept_up("105%")], [true, false]);
    assert_eq!(
        run("{ burst = 1 }, { rate = 2, calls = 4 }, { rate = 50, calls = 300 }", "late")["recovery"],
        Value::Null
    );
}

#[test]
fn calls_with_no_deadline_cannot_make_up_for_those_that_miss_theirs() {
    let sandbox = Sandbox::new();
    let classes = "class = [{ name = 'chat', share = '4%', deadline = '1ms' }, { name = 'batch', share = '96%' }]";
    sandbox.workload(
        "localhost:1",
        &format!("{classes}\nphase = [{{ burst = 200 }}, {{ rate = 100, duration = '80s' }}]"),
    );
    let summary =
        sandbox.summary_of("run w.toml --simulate vllm --max-tokens 2 --cold 0 --warm 1 --out run");
    assert_eq!(summary["warm"]["with_deadline"], summary["classes"]["chat"]["calls"]);
    assert_eq!(
        (&summary["warm"]["timely"], &summary["recovery"]["recovered"]),
        (&json!(0), &json!(false))
    );
}
