//! Tests every API, several models and replicas on real servers.

use std::process::Command;

use super::*;
use crate::harness::ONCE;

const QUESTION: &str =
    "Natalia sold 48 clips in April, and half as many in May. How many did she sell in all?";
const DOCUMENTS: [&str; 3] =
    ["Paris lies on the Seine.", "Half of 48 clips is 24, so she sold 72 clips.", "It rained."];
const MINILM: &str = "gguf/minilm-f16.gguf";

/// Runs one call of each kind that the API has, and holds its token counts to those that the server
/// gives curl for the same prompt. Returns the call's answer.
pub fn assert_counts_are_the_servers(server: &Real, model: &str, api: &str) -> String {
    let (sandbox, messages) = (Sandbox::new(), json!([{ "role": "user", "content": QUESTION }]));
    let (record, mut body) = match api {
        "responses" => (
            json!({ "prompt": QUESTION }),
            json!({ "input": messages, "max_output_tokens": 12, "temperature": 0 }),
        ),
        "messages" => (
            json!({ "prompt": QUESTION }),
            json!({ "messages": messages, "max_tokens": 12, "temperature": 0 }),
        ),
        "embeddings" => (json!({ "input": DOCUMENTS }), json!({ "input": DOCUMENTS })),
        _ => [(); 2].map(|()| json!({ "query": QUESTION, "documents": DOCUMENTS })).into(),
    };
    body["model"] = model.into();
    sandbox.write("p.jsonl", record.to_string());
    sandbox.write("body.json", body.to_string());
    let curl = format!(
        "curl -s --noproxy '*' -H content-type:application/json -d @body.json {}/v1/{api}",
        server.url
    );
    let usage = serde_json::from_str::<Value>(&sandbox.shell(&curl)).unwrap()["usage"].take();
    let prompt: u64 = ["prompt_tokens", "input_tokens", "cache_read_input_tokens"]
        .iter()
        .filter_map(|name| usage[name].as_u64())
        .sum();
    assert!(prompt > 0, "{usage}");

    sandbox.workload(&server.url, "store_text = true\nphase = [{ burst = 1 }]");
    let mut answer = String::new();
    for (out, flag) in [("streamed", ""), ("whole", "--no-stream")] {
        let flags =
            format!("-m {model} --endpoint {api} --prompts p.jsonl --reuse cached --osl 12 {flag}");
        sandbox.expect(0, &format!("run w.toml {flags} --cold 0 --warm 1 --out {out}"));
        let (warm, call) = (
            sandbox.report(out)["warm"].take(),
            sandbox.lines(&format!("{out}/calls.jsonl")).remove(0),
        );
        println!(
            "{api}, {out}: {} in and {} out, for the server's {usage}",
            warm["prompt_tokens"], warm["output_tokens"]
        );
        assert_eq!(
            [&warm["completed"], &warm["prompt_tokens"], &warm["output_tokens"]],
            [&json!(1), &json!(prompt), &usage["output_tokens"]],
            "{call:#}"
        );
        assert_eq!(warm["ttft_ms"].is_object(), flag.is_empty() && usage["output_tokens"].is_u64());
        answer = call["last_execution"]["answer"].as_str().unwrap().to_owned();
    }
    answer
}

fn llama_server(flags: &[&str]) -> Real {
    Real::start(|port| {
        let mut command = Command::new(installed("llamacpp/bin/llama-server"));
        command.args(["--port", &port.to_string(), "-t", "2"]).args(flags);
        command
    })
}

/// Has two models take turns, and holds the count of swaps to the order of the answers.
fn assert_swaps_are_counted(server: &Real, models: [&str; 2]) {
    let sandbox = Sandbox::new();
    let classes = [0, 1]
        .map(|own| format!("{{ name = 'c{own}', model = '{}', share = '50%' }}", models[own]))
        .join(",");
    sandbox.workload(
        &server.url,
        &format!("class = [{classes}]\nphase = [{{ concurrency = 1, calls = 10 }}]"),
    );
    let ran = sandbox.expect(0, "run w.toml --osl 16 --cold 1 --warm 1 --out run");
    let (summary, calls) = (sandbox.report("run"), sandbox.lines("run/calls.jsonl"));
    let changes = calls
        .windows(2)
        .filter(|pair| pair[1]["state"] == "warm" && pair[0]["model"] != pair[1]["model"]);
    let waits_s: Vec<_> =
        changes.map(|pair| number(&pair[1]["figures"]["queue_wait_us"]) / 1e6).collect();
    let (swaps, waited_s) = (&summary["swaps"], waits_s.iter().sum::<f64>());
    println!(
        "{}\n{swaps}; the {} calls after a change waited {waited_s:.2} s",
        ran.stdout,
        waits_s.len()
    );
    assert_eq!(summary["warm"]["completed"], 10);
    assert!(waits_s.len() >= 3 && swaps["count"] == waits_s.len() && swaps["unfinished"] == 0);
    assert!(
        number(&swaps["loading_s"]) > 0.0
            && number(&swaps["loading_s"]) < waited_s + 0.05 * waits_s.len() as f64
    );
}

#[test]
fn llamacpp_counts_as_we_do_in_every_api() {
    let server = llamacpp::start();
    for api in ["responses", "messages"] {
        assert_counts_are_the_servers(&server, "smol", api);
    }
    let sandbox = Sandbox::new();
    sandbox
        .expect(5, &format!("run -u {} --endpoint embeddings", server.url))
        .complains(&["does not offer `embeddings`", "--embeddings"]);
    for api in ["responses", "messages"] {
        assert_only_cached_hits_the_cache_much(fresh_and_cached(
            &server,
            &format!("--endpoint {api}"),
        ));
    }
    drop(server);
    let server = llama_server(&["-m", &installed(MINILM), "--alias", "minilm", "--embeddings"]);
    assert_eq!(
        assert_counts_are_the_servers(&server, "minilm", "embeddings"),
        "3 vectors of 384 dimensions"
    );
    drop(server);
    // This model has no head for ranking, so its scores mean nothing, but the server's work is real.
    let server = llama_server(&["-m", &installed(MINILM), "--alias", "minilm", "--rerank"]);
    assert_counts_are_the_servers(&server, "minilm", "rerank");
}

/// A tag keeps the prompt out of the cache, but not the template's own opening.
/// vLLM on a CPU caches only whole blocks of 128 tokens, so even a repeated prompt hits in part.
#[track_caller]
pub fn assert_only_cached_hits_the_cache_much(both: [Value; 2]) {
    let [fresh, cached] =
        both.map(|stats| number(&stats["cached_tokens"]) / number(&stats["prompt_tokens"]));
    assert!(fresh < 0.25 && cached > 0.5, "{fresh} and {cached}");
}

#[test]
fn ollama_embeds_beside_chat_and_counts_as_we_do_in_every_api() {
    let (server, sandbox) = (ollama::start(), Sandbox::new());
    for api in ["responses", "messages"] {
        assert_counts_are_the_servers(&server, "smol:q8_0", api);
    }
    assert_eq!(
        assert_counts_are_the_servers(&server, "minilm:f16", "embeddings"),
        "3 vectors of 384 dimensions"
    );
    sandbox
        .expect(5, &format!("run -u {} -m minilm:f16 --endpoint rerank --batch 2", server.url))
        .complains(&["does not offer `rerank`"]);

    let search = "{ name = 'search', share = '50%', endpoint = 'embeddings', model = 'minilm:f16', batch = 4 }";
    let classes = format!("class = [{{ name = 'chat', share = '50%' }}, {search}]");
    sandbox.workload(
        &server.url,
        &format!(
            "server.model = 'smol:q8_0'\n{classes}\nphase = [{{ concurrency = 2, calls = 12 }}]"
        ),
    );
    let ran = sandbox.expect(0, "run w.toml --osl 16 --warm 1 --out run");
    println!("{}", ran.stdout);
    let summary = sandbox.report("run");
    assert_eq!(
        [
            &summary["models"]["minilm:f16"]["completed"],
            &summary["models"]["smol:q8_0"]["completed"],
            &summary["swaps"]["count"]
        ],
        [&summary["classes"]["search"]["calls"], &summary["classes"]["chat"]["calls"], &json!(0)]
    );
    assert_eq!(summary["cold_start"]["method"], "unload");
    assert_eq!(
        sandbox.json("run/run.json")["pin"]["also"]["minilm:f16"]["model"]["weights"]["source"],
        "hashed"
    );
}

#[test]
fn two_models_that_evict_each_other_on_ollama_have_their_swaps_counted() {
    assert_swaps_are_counted(
        &ollama::start_with(&[("OLLAMA_MAX_LOADED_MODELS", "1")]),
        ["smol:q8_0", "smol:q4_K_M"],
    );
}

#[test]
fn two_models_that_evict_each_other_on_llamacpps_router_have_their_swaps_counted() {
    let server =
        llama_server(&["--models-dir", &installed("gguf"), "--models-max", "1", "-c", "2048"]);
    assert_swaps_are_counted(&server, ["smol-q8_0", "smol-q4_K_M"]);
}

#[test]
fn one_of_two_llamacpp_replicas_is_killed_and_the_other_takes_its_calls() {
    let (_turn, sandbox) = (take_turn(), Sandbox::new());
    let [first, second] = [free_port(), free_port()].map(|port| format!("http://127.0.0.1:{port}"));
    let command = [
        &installed("llamacpp/bin/llama-server"),
        "-m",
        &installed("gguf/smol-q8_0.gguf"),
        "--port",
        "{port}",
        "-t",
        "1",
        "-c",
        "2048",
        "--metrics",
    ];
    let fault = "fault = [{ kind = 'restart', replica = 1, at = '6s', duration = '4s' }]";
    let load = "deadline = '1m'\nphase = [{ rate = 1, arrivals = 'even', duration = '24s' }]";
    sandbox.workload(
        &first,
        &format!("server.replicas = ['{second}']\nserver.command = {command:?}\n{fault}\n{load}"),
    );
    let ran = sandbox.expect(0, &format!("run w.toml --isl 60 --osl 8 --policy backoff {ONCE}"));
    println!("{}", ran.stdout);
    let (summary, mut calls) = (sandbox.report("run"), sandbox.lines("run/calls.jsonl"));
    calls.sort_by_key(|call| call["call"].as_u64());
    let on_second = |calls: &[Value]| calls.iter().filter(|call| call["replica"] == 1).count();
    assert_eq!(
        [&summary["warm"]["completed"], &summary["complete"], &summary["faults"][0]["method"]],
        [&json!(24), &json!(true), &json!("process")]
    );
    assert!(
        on_second(&calls[..6]) > 0 && on_second(&calls[7..10]) == 0 && on_second(&calls[12..]) > 0
    );
}
