use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use super::*;
use crate::harness::{ONCE, shipped, warning};
use crate::stopping::is_alive;

const FLAGS: &str = "--alias smol -t 2 -np 2 -c 4096 --metrics";
const Q8: &str = "gguf/smol-q8_0.gguf";

pub fn command(port: u16, flags: &str) -> Command {
    let mut command = Command::new(installed("llamacpp/bin/llama-server"));
    command.args(["-m", &installed(Q8), "--port", &port.to_string()]);
    command.args(FLAGS.split(' ').chain(flags.split_whitespace()));
    command
}

pub fn start() -> Real {
    Real::start(|port| command(port, ""))
}

/// Writes a workload that starts the server itself. Each start adds its process id to `pids`.
fn started_by_the_run(sandbox: &Sandbox, model: &str, flags: &str, settings: &str) {
    let (port, program) = (free_port(), installed("llamacpp/bin/llama-server"));
    let serve = format!("exec '{program}' -m '{}' --port {port} {FLAGS} {flags}", installed(model));
    sandbox.write("serve.sh", format!("echo $$ >>pids\n{serve}"));
    let settings =
        format!("server.command = ['sh', 'serve.sh']\nsampling.max_tokens = 8\n{settings}");
    sandbox.workload(&format!("http://127.0.0.1:{port}"), &settings);
}

#[test]
fn queue_wait_is_the_known_wait() {
    let (sandbox, summary) = assert_queue_wait_is_the_known_wait(&start(), 2, "--ignore-eos");
    assert_eq!(summary["cold_start"]["method"], "cache_bypassed");
    assert_eq!(summary["warm"]["peak_server_queue"], 4.0);
    assert_pin_sources(&sandbox, "hashed", &HASHED);
}

#[test]
fn no_call_fails_on_a_connection_that_it_closed_after_a_stream() {
    let (server, sandbox) = (start(), Sandbox::new());
    sandbox.write("p.jsonl", r#"{"prompt": "Hi"}"#);
    let load = "--prompts p.jsonl --reuse cached --max-tokens 1 --concurrency 4 --calls 300";
    let summary = sandbox.summary_of(&format!("run --url {} {load} {ONCE}", server.url));
    assert_eq!(summary["warm"]["completed"], 300, "{}", summary["warm"]["errors"]);
}

#[test]
fn fresh_defeats_the_prompt_cache() {
    assert_only_cached_hits_the_cache(fresh_and_cached(&start(), ""));
}

#[test]
fn a_retry_that_attaches_in_mid_stream_gets_the_whole_answer_from_one_execution() {
    let (server, sandbox) = (start(), Sandbox::new());
    let sampling = "store_text = true\nsampling = { max_tokens = 200, ignore_eos = true }";
    sandbox.workload(&server.url, &format!("{sampling}\nphase = [{{ burst = 1 }}]"));
    sandbox.expect(0, "run w.toml --cold 0 --warm 1 --out alone");
    let alone = sandbox.lines("alone/calls.jsonl").remove(0);
    // The timeout is 40% of the answer's measured time, so it scales with the machine's speed. A third
    // would put a retry at the very end of the stream.
    let timeout_ms = number(&alone["figures"]["e2e_us"]) as u64 / 2500;
    let layer = format!("retry = [{{ attempts = 20, timeout = '{timeout_ms}ms' }}]");
    sandbox.write("p.toml", format!("{layer}\ngateway = {{ coalesce = true, cancel = '10s' }}"));
    let summary = sandbox.summary_of(&format!("run w.toml --policy p.toml {ONCE}"));

    let (call, executions) =
        (sandbox.lines("run/calls.jsonl").remove(0), sandbox.lines("run/executions.jsonl"));
    let (retry, answer) =
        (call["attempts"].as_array().unwrap().last().unwrap(), &call["last_execution"]);
    let streaming = number(&answer["first_token_us"])..number(&answer["ended_us"]);
    assert!(
        retry["attached"] == true && streaming.contains(&number(&retry["sent_us"])),
        "{call:#}"
    );
    assert_eq!(
        (executions.len(), &call["outcome"], &answer["output_tokens"]),
        (1, &json!("completed"), &json!(200))
    );
    assert_eq!(answer["answer_sha256"], executions[0]["answer_sha256"]);
    assert_eq!(answer["answer"], alone["last_execution"]["answer"]);
    assert_eq!(summary["warm"]["wasted"]["executions"], 0);
}

#[test]
fn a_model_that_it_does_not_serve_is_refused_although_it_would_answer() {
    let server = start();
    let ran = Sandbox::new().expect(5, &format!("run --url {} --model other", server.url));
    ran.complains(&["does not serve `other`", "it serves smol"]);
}

#[test]
fn a_surge_with_retries_runs_cold_from_a_restart_and_leaves_no_server() {
    let (_turn, sandbox) = (take_turn(), Sandbox::new());
    let settings = "deadline = '5s'\ncalibration = '2s'\nrepeats.warm = 1\nphase = [\n\
        { name = 'before', load = '50%', calls = 3 },\n\
        { name = 'surge', burst = 16, duration = '4s' },\n]";
    started_by_the_run(&sandbox, Q8, "", settings);
    sandbox.write("p.toml", "retry = [{ attempts = 2, timeout = '1s', backoff.base = '2s' }]");
    let summary = sandbox.summary_of("run w.toml --policy p.toml --out run");

    assert_eq!(
        (&summary["complete"], &summary["cold_start"]["method"]),
        (&json!(true), &json!("restart"))
    );
    assert!(number(&summary["cold_start"]["load_ms"]) > 0.0);
    assert_eq!([&summary["cold"]["calls"], &summary["warm"]["calls"]], [19, 19]);
    assert!(number(&summary["phases"]["surge"]["attempts"]) > 16.0);
    assert_eq!([warning(&summary, "pin_unchecked"), warning(&summary, "not_drained")], ["", ""]);
    let pids = sandbox.read("pids");
    assert!(pids.lines().count() >= 2 && !pids.lines().any(is_alive));
}

#[test]
fn another_quantisation_template_or_temperature_exits_4_and_names_the_field() {
    let (_turn, sandbox) = (take_turn(), Sandbox::new());
    let serve = |model, flags| {
        started_by_the_run(&sandbox, model, flags, "pin = 'pin.toml'\nphase = [{ burst = 1 }]")
    };
    let drifted = |flags: &str| {
        let complaint = sandbox.expect(4, &format!("run w.toml {flags}")).stderr;
        let fields = complaint.lines().filter_map(|line| line.strip_prefix("  "));
        fields.filter(|line| !line.contains(' ')).collect::<Vec<_>>().join(" ")
    };
    serve(Q8, "");
    sandbox.expect(0, "pin w.toml");
    assert_eq!(drifted("--temperature 0.7"), "sampling.temperature");
    serve("gguf/smol-q4_K_M.gguf", "");
    assert_eq!(drifted(""), "model.weights model.quantisation model.size_bytes");
    sandbox.write("t.jinja", "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}");
    serve(Q8, "--chat-template-file t.jinja");
    assert_eq!(drifted(""), "template.text template.rendered");

    assert!(!sandbox.path("reports").exists() && !sandbox.read("pids").lines().any(is_alive));
    serve(Q8, "");
    sandbox.expect(0, &format!("run w.toml {ONCE}"));
}

/// This test fails if a probe changes, or the way a pin field is derived. Either change would make
/// every stored pin drift.
#[test]
#[cfg(target_arch = "x86_64")]
fn a_pin_of_format_1_still_holds() {
    let (server, sandbox) = (start(), Sandbox::new());
    let workload = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/format-1/workload.toml");
    sandbox.expect(0, &format!("run '{workload}' --url {} {ONCE}", server.url));
}

#[test]
fn its_death_under_the_load_is_reported_with_the_cause() {
    let (_turn, sandbox) = (take_turn(), Sandbox::new());
    started_by_the_run(&sandbox, Q8, "", "phase = [{ concurrency = 4, calls = 20 }]");
    let running = sandbox.spawn(&format!("run w.toml {ONCE}"));
    running.wait_until("a call has ended", || !sandbox.read("run/calls.jsonl").is_empty());
    let server = Pid::from_raw(sandbox.read("pids").trim().parse().unwrap()).unwrap();
    kill_process(server, Signal::KILL).unwrap();
    running.expect(0).prints(&["The server died under the load", "SIGKILL"]);
    assert_eq!(sandbox.report("run")["ended"], "server_died");
}

#[test]
fn the_gate_fails_a_gross_regression_and_a_candidate_that_is_fast_because_it_is_broken() {
    let (_turn, sandbox) = (take_turn(), Sandbox::new());
    let settings = "repeats = { cold = 0, warm = 3 }\nphase = [{ concurrency = 1, calls = 10 }]\n\
        gate.limits = ['e2e.p50 < +25%', 'quality > -20pt', 'failed < 1%']";
    started_by_the_run(&sandbox, Q8, "\"$@\"", settings);
    let capitals = shipped("prompts/capitals.jsonl");
    sandbox.write("base.toml", format!("extend = 'w.toml'\nprompts.file = {capitals}"));
    sandbox.write("broken.toml", "extend = 'base.toml'\nsampling.max_tokens = 1");
    // This template slows the server by putting about 350 tokens before every prompt.
    let rules = "Be brief and polite. ".repeat(70);
    let turn = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n";
    let turns = format!("{{% for m in messages %}}{turn}{{% endfor %}}<|im_start|>assistant\n");
    sandbox.write("t.jinja", format!("<|im_start|>system\n{rules}<|im_end|>\n{turns}"));
    let slowed = "server.command = ['sh', 'serve.sh', '--chat-template-file', 't.jinja']";
    sandbox.write("slow.toml", format!("extend = 'base.toml'\n{slowed}"));
    sandbox.expect(0, "run base.toml broken.toml slow.toml --out r");

    let results = |arm: &str| {
        let gate =
            sandbox.expect(1, &format!("gate r/{arm} --baseline r/base --format json")).json();
        println!("{}", sandbox.expect(1, &format!("gate r/{arm} --baseline r/base")).stdout);
        [0, 1].map(|limit| gate["limits"][limit]["result"].clone())
    };
    assert_eq!(results("slow")[0], "fail");
    let [latency, quality] = results("broken");
    assert!(latency != "fail" && quality == "fail");
    sandbox.expect(0, "compare r/base r/broken").prints(&["answers that passed went from"]);
}

#[test]
fn a_router_is_pinned_by_its_model_and_cold_is_an_unload() {
    let sandbox = Sandbox::new();
    sandbox.shell(&format!("mkdir models; ln -s '{}' models/smol.gguf", installed(Q8)));
    let server = Real::start(|port| {
        let mut command = Command::new(installed("llamacpp/bin/llama-server"));
        command.args(["--models-dir", "models", "--port", &port.to_string()]);
        command.args("-t 2 -np 2 -c 4096 --metrics --no-models-autoload".split(' '));
        command.current_dir(sandbox.path(".")).env("LLAMA_CACHE", "none");
        command
    });
    let load = "--burst 2 --max-tokens 2 --warm 1 --out run";
    let summary = sandbox.summary_of(&format!("run --url {} {load}", server.url));
    assert_eq!([&summary["cold"]["completed"], &summary["warm"]["completed"]], [2, 2]);
    assert_eq!(summary["cold_start"]["method"], "unload");
    assert!(number(&summary["cold_start"]["load_ms"]) > 0.0);
    assert!(summary["warm"]["peak_server_queue"].is_number());
    let runtime = sandbox.json("run/run.json")["pin"]["runtime"].take();
    assert_eq!([&runtime["context_length"]["value"], &runtime["slots"]["value"]], [2048, 2]);
    assert_pin_sources(&sandbox, "hashed", &HASHED);
}

#[test]
fn the_probe_finds_that_this_build_keeps_abandoned_work() {
    let found = probe(&start(), "");
    let expected = ["with_first_token", "kept", "stopped_at_next_write"];
    assert_eq!(
        ["headers", "abandoned_queued", "abandoned_running"].map(|key| &found[key]),
        expected
    );
}
