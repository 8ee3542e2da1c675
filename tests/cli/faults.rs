//! Faults in a workload: on the simulated server, on the connections, and on the server's process.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::gateway::Gateway;
use crate::harness::{Mock, ONCE, Sandbox, Setup, assert_says, free_port, number, shipped};
use crate::harness::{wait_until, warning};

/// It finishes about 12 of the drills' calls a second.
const DRILL_SERVER: &str = "kind = 'llamacpp'\nslots = 16\nstep = '4ms'\nload_time = '20s'";
/// An answer of ten tokens takes about 100 ms on it, whatever else it is doing.
const QUICK_SERVER: &str = "kind = 'llamacpp'\nslots = 64\nstep = '10ms'\nload_time = '500ms'";
/// Calls arrive 50 ms apart.
const STEADY: &str = "deadline = '400ms'\nsampling.max_tokens = 10\n\
    phase = [{ name = 'steady', rate = 20, duration = '3s', arrivals = 'even' }]";

fn steady(sandbox: &Sandbox, url: &str, fault: &str) {
    sandbox.write("server.toml", QUICK_SERVER);
    sandbox.workload(url, &format!("{STEADY}\nfault = [{{ at = '1s', {fault} }}]"));
}

/// Returns the calls, each with the milliseconds from its repeat's start to its planned arrival.
fn calls(sandbox: &Sandbox, run: &str) -> Vec<(u64, Value)> {
    let events = sandbox.lines(&format!("{run}/events.jsonl"));
    let start_us = &events.iter().find(|one| one["event"] == "repeat_started").unwrap()["at_us"];
    let offset = |call: &Value| ((number(&call["planned_us"]) - number(start_us)) / 1e3).round();
    let all = sandbox.lines(&format!("{run}/calls.jsonl"));
    all.into_iter().map(|call| (offset(&call) as u64, call)).collect()
}

fn took_ms(call: &Value) -> f64 {
    (number(&call["ended_us"]) - number(&call["planned_us"])) / 1e3
}

/// Runs the workload in virtual time and over HTTP, and checks each call of both runs.
fn on_both(fault: &str, check: impl Fn(u64, &Value)) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("server.toml", QUICK_SERVER);
    let server = Gateway::start_as(&sandbox, "serve", "--simulate server.toml");
    steady(&sandbox, &server.url, fault);
    for (run, flags) in [("virtual", "--simulate server.toml"), ("wire", "")] {
        sandbox.expect(0, &format!("run w.toml --cold 0 --warm 1 --out {run} {flags}"));
        let calls = calls(&sandbox, run);
        assert_eq!(calls.len(), 60);
        calls.iter().for_each(|(planned_ms, call)| check(*planned_ms, call));
        let summary = sandbox.report(run);
        assert_eq!(
            (summary["complete"].clone(), warning(&summary, "server_died")),
            (json!(true), "")
        );
    }
    sandbox
}

#[test]
fn down_breaks_open_answers_and_refuses_new_calls_until_it_ends() {
    let sandbox = on_both("kind = 'down', duration = '1s'", |planned_ms, call| {
        let error = call["last_execution"]["error"].as_str().unwrap_or_default();
        match planned_ms {
            950 => assert!(error.contains("a planned fault"), "{call}"),
            1000..=1700 => assert!(error.contains("a planned fault refused"), "{call}"),
            ..=500 | 2000.. => assert_eq!(call["outcome"], "completed", "{call}"),
            _ => {}
        }
    });
    let seen = json!([{ "number": 0, "kind": "down", "method": "connections", "at_s": 1.0, "lasted_s": 1.0 }]);
    let summary = sandbox.report("wire");
    assert_eq!((&summary["faults"], &summary["recovery"]["downtime_s"]), (&seen, &json!(1.0)));
    let steps = summary["timeline"]["steps"].as_array().unwrap();
    assert_eq!(steps.iter().filter(|step| step["fault"] == "down").count(), 20);
    sandbox
        .expect(0, "report wire")
        .prints(&["down at 1s for 1s; this was done to the connections", "fault █"]);
    assert!(
        sandbox
            .read("wire/report.html")
            .contains(r#"<rect class="fault" x="33.33%" width="33.33%""#)
    );
}

#[test]
fn a_stall_holds_requests_and_output_until_it_ends() {
    let sandbox = on_both("kind = 'stall', duration = '1s'", |planned_ms, call| {
        assert_eq!(call["outcome"], "completed");
        if (950..2000).contains(&planned_ms) {
            assert!(planned_ms as f64 + took_ms(call) > 2000.0, "{call}");
        }
    });
    sandbox
        .expect(0, "report wire")
        .prints(&["held on their way, so the server's own queue did not build"]);
}

#[test]
fn a_slow_spell_stretches_answers_by_its_speed() {
    on_both("kind = 'slow', duration = '2s', speed = '20%'", |planned_ms, call| {
        assert_eq!(call["outcome"], "completed");
        if (1000..2400).contains(&planned_ms) {
            assert!(took_ms(call) >= 500.0, "{call}");
        }
    });
}

#[test]
fn errors_and_cuts_strike_the_same_calls_on_a_real_and_a_simulated_server() {
    for (kind, outcome) in [("'errors', status = 429", "refused"), ("'cut'", "broken_stream")] {
        let sandbox = on_both(
            &format!("duration = '2s', share = '40%', kind = {kind}"),
            |planned_ms, call| {
                assert!(
                    call["outcome"] == "completed"
                        || (call["outcome"] == outcome && planned_ms >= 700),
                    "{call}"
                );
                if call["outcome"] == "broken_stream" {
                    let seen = &call["last_execution"];
                    assert!(seen["chunks"] == 5 || seen["output_tokens"] == 5, "{call}");
                }
            },
        );
        let [simulated, real] = ["virtual", "wire"].map(|run| {
            let failed =
                calls(&sandbox, run).into_iter().filter(|(_, call)| call["outcome"] == outcome);
            // A call that is sent late can fall on the other side of the fault's edge.
            let mut times: Vec<_> =
                failed.map(|(at, _)| at).filter(|at| (1000..2700).contains(at)).collect();
            times.sort_unstable();
            times
        });
        assert!((8..=20).contains(&simulated.len()), "{simulated:?}");
        assert_eq!(simulated, real);
    }
}

#[test]
fn a_faults_retry_after_is_obeyed_and_scaled_with_its_times() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    let fault = "{ kind = 'errors', at = '0s', duration = '4s', status = 503, retry_after = '6s' }";
    sandbox.workload(
        &server.url,
        &format!("time_scale = 0.1\nphase = [{{ burst = 1 }}]\nfault = [{fault}]"),
    );
    sandbox.write("p.toml", "retry = [{ attempts = 2 }]");
    for (run, flags) in [("virtual", "--simulate vllm"), ("wire", "")] {
        sandbox.expect(
            0,
            &format!("run w.toml --policy p.toml --cold 0 --warm 1 --out {run} {flags}"),
        );
        let attempts = calls(&sandbox, run).remove(0).1["attempts"].take();
        assert_eq!(
            (&attempts[0]["status"], &attempts[1]["outcome"]),
            (&json!(503), &json!("completed"))
        );
        assert_eq!(number(&attempts[1]["due_us"]) - number(&attempts[0]["ended_us"]), 600_000.0);
    }
    assert_eq!(server.attempts().len(), 1);
}

#[test]
fn a_cache_loss_and_a_restart_empty_the_prompt_cache() {
    for (kind, first_after_ms) in [("cache_loss", 1200), ("restart", 1600)] {
        let sandbox = Sandbox::new();
        sandbox.write("server.toml", QUICK_SERVER);
        sandbox.write("p.jsonl", json!({ "prompt": "word ".repeat(200) }).to_string());
        let phase = "{ rate = 2.5, duration = '3s', arrivals = 'even' }";
        let workload = format!(
            "prompts = {{ file = 'p.jsonl', reuse = 'cached' }}\nsampling.max_tokens = 2\nphase = [{phase}]"
        );
        sandbox.write("w.toml", format!("{workload}\nfault = [{{ kind = '{kind}', at = '1s' }}]"));
        sandbox.expect(0, &format!("run w.toml --simulate server.toml {ONCE}"));
        let missed = calls(&sandbox, "run")
            .into_iter()
            .filter(|(_, call)| call["last_execution"]["cached_tokens"] == 0);
        assert_eq!(missed.map(|(at, _)| at).collect::<Vec<_>>(), [0, first_after_ms], "{kind}");
    }
}

#[test]
fn a_real_cache_loss_asks_the_server_or_is_refused_with_the_cure() {
    let routes = |has_route: bool| {
        Setup::routes(move |request, reply| {
            match request.path() {
                "/v1/models" => {
                    reply.json(json!({ "data": [{ "id": "tiny", "owned_by": "vllm" }] }))
                }
                "/reset_prefix_cache" if has_route => reply.json(json!({ "success": true })),
                _ => return false,
            }
            true
        })
    };
    let (sandbox, server) = (Sandbox::new(), routes(false).answering());
    steady(&sandbox, &server.url, "kind = 'cache_loss'");
    sandbox
        .expect(2, &format!("run w.toml {ONCE}"))
        .complains(&["w.toml:6", "needs VLLM_SERVER_DEV_MODE=1"]);
    assert!(server.attempts().is_empty() && !sandbox.path("run").exists());

    let server = routes(true).answering();
    steady(&sandbox, &server.url, "kind = 'cache_loss'");
    assert_eq!(sandbox.summary_of(&format!("run w.toml {ONCE}"))["faults"][0]["method"], "route");
    let requests = server.requests();
    let during_load = requests.iter().skip_while(|request| !request.is_measured());
    assert_eq!(during_load.filter(|request| request.path() == "/reset_prefix_cache").count(), 1);
}

/// Writes a workload whose server is a `serve` of its own, which notes its process id in `pids`.
fn with_own_server(sandbox: &Sandbox, fault: &str) {
    let (port, binary) = (free_port(), env!("CARGO_BIN_EXE_stormgauge"));
    steady(sandbox, &format!("http://127.0.0.1:{port}"), fault);
    let start = format!(
        "echo $$ >>pids; exec {binary} serve --simulate server.toml --listen {port} --drain 0s"
    );
    sandbox.write(
        "w.toml",
        format!("{}server.command = ['sh', '-c', '{start}']", sandbox.read("w.toml")),
    );
}

/// Returns the state of the latest server's process, such as `T` for stopped, or `None` if it is gone.
fn server_state(sandbox: &Sandbox) -> Option<char> {
    let stat =
        fs::read_to_string(format!("/proc/{}/stat", sandbox.read("pids").lines().last()?)).ok()?;
    stat.rsplit_once(") ")?.1.chars().next().filter(|&state| state != 'Z')
}

#[test]
fn a_restart_starts_a_new_process_and_is_no_death() {
    let sandbox = Sandbox::new();
    with_own_server(&sandbox, "kind = 'restart', duration = '500ms'");
    let summary = sandbox.summary_of("run w.toml --cold 0 --warm 2 --out run");
    assert_eq!(sandbox.read("pids").lines().count(), 3);
    assert_eq!((&summary["ended"], warning(&summary, "server_died")), (&json!("finished"), ""));
    assert_eq!(summary["faults"][0]["method"], "process");
    assert!(number(&summary["recovery"]["downtime_s"]) > 0.5);
    assert!(number(&summary["warm"]["outcomes"]["error"]) >= 16.0, "{summary:#}");
    assert_eq!(server_state(&sandbox), None);
}

#[test]
fn a_server_that_does_not_come_back_from_its_restart_has_died() {
    let sandbox = Sandbox::new();
    with_own_server(&sandbox, "kind = 'restart'");
    sandbox.write(
        "w.toml",
        sandbox.read("w.toml").replace("echo $$", "test -e pids && exit 3; echo $$"),
    );
    let summary = sandbox.summary_of(&format!("run w.toml {ONCE}"));
    assert_eq!(
        (&summary["ended"], &summary["recovery"]["recovered"]),
        (&json!("server_died"), &Value::Null)
    );
    assert_says(
        warning(&summary, "fault_missed"),
        &["the restart did not happen as planned", "exit status: 3"],
    );
}

#[test]
fn a_stall_stops_the_process_and_no_ending_of_the_run_leaves_it_stopped() {
    for signal in [None, Some(Signal::INT), Some(Signal::KILL)] {
        let sandbox = Sandbox::new();
        with_own_server(&sandbox, "kind = 'stall', duration = '2s'");
        let running = sandbox.spawn(&format!("run w.toml {ONCE}"));
        running
            .wait_until("the stall begins", || running.stderr_so_far().contains("steady, stall"));
        assert_eq!(server_state(&sandbox), Some('T'));
        signal.into_iter().for_each(|signal| running.signal(signal));
        let ran = running.wait();
        wait_until("the server is gone", || server_state(&sandbox).is_none());
        if signal.is_none() {
            ran.prints(&["stall at 1s for 2s; the server's own processes were stopped"]);
        }
    }
}

#[test]
fn a_command_that_is_not_the_server_itself_gets_its_stall_on_the_connections() {
    let (sandbox, port) = (Sandbox::new(), free_port());
    steady(&sandbox, &format!("http://127.0.0.1:{port}"), "kind = 'stall', duration = '1s'");
    // Like `docker run`, this command only tells something else to start the server.
    sandbox.write(
        "w.toml",
        sandbox.read("w.toml") + "server.command = ['sh', '-c', 'touch asked; sleep 300']",
    );
    let running = sandbox.spawn(&format!("run w.toml {ONCE}"));
    running.wait_until("the command has asked", || sandbox.path("asked").exists());
    let _server = Setup::at(&format!("127.0.0.1:{port}")).answering();
    running.expect(0);
    assert_eq!(sandbox.report("run")["faults"][0]["method"], "connections");
}

#[test]
fn a_fault_that_cannot_be_caused_or_is_written_wrongly_is_refused_before_any_load() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    let cases: [(&str, &[&str]); 10] = [
        ("kind = 'restart'", &["needs `server.command`", r#"kind = "down""#]),
        ("kind = 'cache_loss'", &["cannot be caused on this server"]),
        ("kind = 'down', duration = '5s'", &["goes beyond the phases, which end at 3s"]),
        (
            "kind = 'down', duration = '1s' }, { kind = 'stall', at = '1.5s', duration = '1s'",
            &["two faults overlap", r#"at "2s" or later"#],
        ),
        ("kind = 'down'", &[r#"duration = "30s""#]),
        ("kind = 'slow', duration = '1s'", &[r#"speed = "50%""#]),
        ("kind = 'cut', duration = '1s', status = 503", &["`status` has no effect"]),
        ("kind = 'stall', duration = '1s', share = '5%'", &["strikes every request"]),
        ("kind = 'down', duration = '1s', replica = 1", &["only one server"]),
        ("kind = 'outage', duration = '1s'", &[r#"one of "down", "restart""#]),
    ];
    for (fault, words) in cases {
        steady(&sandbox, &server.url, fault);
        sandbox.expect(2, &format!("run w.toml {ONCE}")).complains(&["w.toml:6"]).complains(words);
    }
    steady(&sandbox, &server.url, "kind = 'down', duration = '1s'");
    for (flags, words) in [
        ("--shard 0/2", "only for its own calls"),
        ("--quick", "quick storm"),
        (&format!("--via {}", server.url), "`via` proxy"),
    ] {
        sandbox.expect(2, &format!("run w.toml {ONCE} {flags}")).complains(&[words]);
    }
    sandbox.write(
        "w.toml",
        sandbox.read("w.toml").replace("rate = 20", "load = '60%'").replace("'3s'", "'1.5s'"),
    );
    sandbox.expect(2, "check w.toml").complains(&["goes beyond the phases"]);
    assert!(server.attempts().is_empty());
}

#[test]
fn a_fault_that_the_load_never_reached_is_warned_of() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    for load in ["burst = 3", "concurrency = 2, calls = 6"] {
        sandbox.workload(
            &server.url,
            &format!(
                "phase = [{{ {load} }}]\nfault = [{{ kind = 'down', at = '1h', duration = '1s' }}]"
            ),
        );
        for flags in ["--simulate vllm", ""] {
            let summary = sandbox.summary_of(&format!("run w.toml {ONCE} {flags}"));
            assert_says(warning(&summary, "fault_missed"), &["the load had ended before its time"]);
            fs::remove_dir_all(sandbox.path("run")).unwrap();
        }
    }
}

#[test]
fn the_slow_spell_drill_shows_a_collapse_and_its_cure_to_gate_compare_and_retest() {
    let (sandbox, drill) = (Sandbox::new(), shipped("slow-spell-drill.toml"));
    sandbox.write("server.toml", DRILL_SERVER);
    let run = format!("run {drill} --simulate server.toml");
    let ran = sandbox.expect(0, &format!("{run} --policy stacked --policy one-owner --out r"));
    ran.prints(&["stacked did not recover from the slow spell; one-owner recovered"]);
    let recovery = sandbox.report("r/one-owner")["recovery"].take();
    assert_eq!([&recovery["surge"], &recovery["trigger"]], [&Value::Null, &json!("slow spell")]);
    assert_eq!(warning(&sandbox.report("r/one-owner"), "speed_drift"), "");
    sandbox.expect(1, "gate r/stacked --limit recovered");
    sandbox.expect(0, "gate r/one-owner --limit recovered");
    sandbox
        .expect(0, "compare r/stacked r/one-owner")
        .prints(&["it recovered where stacked did not"]);

    let milder = "fault = [{ kind = 'slow', at = '60s', duration = '60s', speed = '10%' }]";
    sandbox.write("mild.toml", format!("extend = {drill}\n{milder}"));
    sandbox
        .expect(0, "run mild.toml --simulate server.toml --policy stacked --out mild")
        .prints(&["Simulated: the server recovered"]);
    sandbox
        .expect(3, "gate mild --baseline r/stacked --limit 'timely > -1pt'")
        .prints(&["had different faults"]);
    sandbox
        .expect(1, &format!("retest mild --workload {drill}"))
        .prints(&["nothing as harsh was tried"]);
    sandbox.expect(0, "retest r/stacked --workload mild.toml");
    sandbox.expect(
        0,
        "run mild.toml --simulate server.toml --policy stacked --like r/stacked --out like",
    );
    assert_eq!(sandbox.report("like")["faults"], sandbox.report("r/stacked")["faults"]);
}

#[test]
fn the_restart_drill_counts_the_models_load_as_downtime() {
    let sandbox = Sandbox::new();
    sandbox.write("server.toml", DRILL_SERVER);
    let run = format!(
        "run {} --simulate server.toml --policy one-owner --out run",
        shipped("restart-drill.toml")
    );
    assert_says(
        sandbox.summary_of(&run)["verdict"].as_str().unwrap(),
        &["recovered", "after the restart (out for 27.5 s)"],
    );
}

#[test]
fn a_fault_after_the_surge_moves_the_verdict_and_one_to_the_very_end_leaves_none() {
    let sandbox = Sandbox::new();
    sandbox.write("server.toml", QUICK_SERVER);
    let phases = "deadline = '1s'\nsampling.max_tokens = 10\n\
        phase = [{ name = 'peak', rate = 40, duration = '5s' }, { rate = 20, duration = '100s' }]";
    // The errors fill most of the last phase's last quarter, which a surge alone is judged by.
    for (until, recovered) in [(90, json!(true)), (105, Value::Null)] {
        let fault =
            format!("fault = [{{ kind = 'errors', at = '60s', duration = '{}s' }}]", until - 60);
        sandbox.workload("http://127.0.0.1:1", &format!("{phases}\n{fault}"));
        sandbox.expect(
            0,
            &format!("run w.toml --simulate server.toml --cold 0 --warm 1 --out {until}"),
        );
        let recovery = sandbox.report(&until.to_string())["recovery"].take();
        assert_eq!(
            [&recovery["surge"], &recovery["recovered"]],
            [&json!("peak"), &recovered],
            "{recovery}"
        );
    }
}

#[test]
fn the_searches_find_the_longest_outage_and_a_policy_that_survives_the_drill() {
    let sandbox = Sandbox::new();
    sandbox.write("server.toml", DRILL_SERVER);
    let stall = |seconds: f64| {
        format!("fault = [{{ kind = 'stall', at = '60s', duration = '{}s' }}]", seconds.round())
    };
    let drill = format!("extend = {}", shipped("slow-spell-drill.toml"));
    sandbox.write("w.toml", format!("{drill}\n{}", stall(300.0)));
    let flags = "w.toml --simulate server.toml --policy stacked --seeds 2 --format json";
    let found = sandbox.expect(0, &format!("find tipping-point {flags} --out edge")).json();
    let [safe, hopeless] =
        ["all_recover", "none_recover"].map(|bound| number(&found["outage"]["length_s"][bound]));
    assert!(safe < hopeless && hopeless < 37.5, "{found:#}");
    assert_says(
        found["verdict"].as_str().unwrap(),
        &["every run recovered from each tried stall of up to"],
    );
    assert!(sandbox.read("edge/report.html").contains("The chance of recovery from the stall"));

    let proposal = sandbox.expect(0, &format!("find policy {flags} --out cure")).json();
    assert_says(
        proposal["verdict"].as_str().unwrap(),
        &["recovered from the stall in 2 of 2", "it recovered in 0 of 2"],
    );

    for (name, scaled_s, recovered) in
        [("safe", safe * 0.8, true), ("hopeless", hopeless * 1.25, false)]
    {
        sandbox.write("w.toml", format!("{drill}\n{}", stall(scaled_s * 8.0)));
        sandbox
            .expect(0, &format!("run w.toml --simulate server.toml --policy stacked --out {name}"));
        assert_eq!(sandbox.report(name)["recovery"]["recovered"], recovered, "{name}");
    }
}
