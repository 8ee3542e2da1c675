use std::process::Command;

use super::*;
use crate::harness::{ONCE, warning};

const MODEL: &str = "--model smol:q8_0";

pub fn start() -> Real {
    start_with(&[])
}

pub fn start_with(variables: &[(&str, &str)]) -> Real {
    Real::start(|port| {
        let mut command = Command::new(installed("ollama/bin/ollama"));
        command.arg("serve").env("OLLAMA_HOST", format!("127.0.0.1:{port}"));
        command.env("OLLAMA_MODELS", installed("gguf/store")).env("HOME", installed("gguf"));
        command
            .env("OLLAMA_NO_CLOUD", "1")
            .env("OLLAMA_NUM_PARALLEL", "1")
            .envs(variables.iter().copied());
        command
    })
}

#[test]
fn queue_wait_is_the_known_wait_and_cold_is_an_unload() {
    let (sandbox, summary) = assert_queue_wait_is_the_known_wait(&start(), 1, MODEL);
    assert_eq!(summary["cold_start"]["method"], "unload");
    let executions = sandbox.lines("run/executions.jsonl");
    let warm = executions.iter().filter(|execution| execution["state"] == "warm");
    let warm_load_us = warm.map(|one| number(&one["server_load_us"])).reduce(f64::min).unwrap();
    assert!(number(&summary["cold_start"]["load_ms"]) * 1e3 > warm_load_us);
    assert_pin_sources(&sandbox, "hashed", &HASHED);
}

/// Ollama does not report cached tokens, so a cache hit is detected by its much shorter prefill.
#[test]
fn fresh_defeats_the_prompt_cache() {
    let prefill =
        fresh_and_cached(&start(), MODEL).map(|stats| number(&stats["prefill_ms"]["p50"]));
    assert!(prefill[0] > 3.0 * prefill[1], "{prefill:?}");
}

#[test]
fn a_prompt_that_it_cuts_silently_is_called_out() {
    let (server, sandbox) = (start(), Sandbox::new());
    long_prompt(&sandbox);
    sandbox.workload(&server.url, "sampling.extra.options.num_ctx = 64\nphase = [{ burst = 1 }]");
    let summary =
        sandbox.summary_of(&format!("run w.toml {MODEL} --prompts p.jsonl --max-tokens 2 {ONCE}"));
    assert!(warning(&summary, "prompt_truncated").contains("num_ctx"), "{summary:#}");
}

#[test]
fn init_pins_the_model_and_another_quantisation_is_drift() {
    let (server, sandbox) = (start(), Sandbox::new());
    sandbox.expect(2, &format!("init {}", server.url)).complains(&["smol:q8_0", "smol:q4_K_M"]);
    sandbox
        .expect(5, &format!("init {} --model nope", server.url))
        .complains(&["'nope' not found"]);
    sandbox.expect(0, &format!("init {} {MODEL}", server.url));
    let ran = sandbox.expect(4, "run workloads/chat.toml --model smol:q4_K_M");
    ran.complains(&["model.weights", "model.quantisation pinned Q8_0 found Q4_K_M"]);
}

#[test]
fn its_tokenizer_has_the_fingerprint_that_llamacpp_gives_the_same_file() {
    let fingerprint = |server: Real, model: &str| {
        let sandbox = Sandbox::new();
        sandbox
            .expect(0, &format!("run -u {} {model} --burst 1 --max-tokens 1 {ONCE}", server.url));
        sandbox.json("run/run.json")["pin"]["tokenizer"]["fingerprint"]["value"].take()
    };
    let of_llamacpp = fingerprint(llamacpp::start(), "");
    assert!(of_llamacpp.is_string());
    assert_eq!(fingerprint(start(), MODEL), of_llamacpp);
}
