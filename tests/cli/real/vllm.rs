//! Tests against real vLLM. They are opt-in, because its only CPU build comes from a third party.

use std::process::Command;

use super::apis::{assert_counts_are_the_servers, assert_only_cached_hits_the_cache_much};
use super::*;
use crate::harness::ONCE;

const FLAGS: &str = "--served-model-name smol --host 127.0.0.1 --enforce-eager --max-num-seqs 2";
const ON_A_CPU: [(&str, &str); 8] = [
    ("VLLM_CPU_KVCACHE_SPACE", "1"),
    ("VLLM_CPU_OMP_THREADS_BIND", "nobind"),
    ("OMP_NUM_THREADS", "2"),
    ("VLLM_HOST_IP", "127.0.0.1"),
    ("GLOO_SOCKET_IFNAME", "lo"),
    ("HF_HUB_OFFLINE", "1"),
    ("VLLM_NO_USAGE_STATS", "1"),
    ("DO_NOT_TRACK", "1"),
];

fn start(flags: &str, dev_mode: bool) -> Real {
    serve("safetensors", &format!("--max-model-len 2048 --dtype bfloat16 {flags}"), dev_mode)
}

fn serve(model: &str, flags: &str, dev_mode: bool) -> Real {
    Real::start(|port| {
        let mut command = Command::new(installed("vllm/bin/vllm"));
        command.args(["serve", &installed(model), "--port", &port.to_string()]);
        command.args(FLAGS.split_whitespace().chain(flags.split_whitespace())).envs(ON_A_CPU);
        command.env("PATH", format!("{}:{}", installed("vllm/bin"), env::var("PATH").unwrap()));
        command.env("VLLM_SERVER_DEV_MODE", if dev_mode { "1" } else { "0" });
        command
    })
}

/// vLLM takes over a minute to start, so all the checks for one configuration share a test.
#[test]
#[ignore = "ci/test --vllm"]
fn with_per_request_timings_queue_wait_is_the_known_wait() {
    let flags = "--enable-per-request-metrics --enable-prompt-tokens-details --enable-tokenizer-info-endpoint";
    let server = start(flags, true);
    let (sandbox, summary) = assert_queue_wait_is_the_known_wait(&server, 2, "--ignore-eos");
    assert_eq!(summary["cold_start"]["method"], "cache_emptied");
    assert_eq!(summary["warm"]["peak_server_queue"], 4.0);
    assert!(number(&summary["warm"]["peak_kv_use_pct"]) > 0.0);
    assert_pin_sources(&sandbox, "hashed", &HASHED);
    assert_pin_sources(
        &sandbox,
        "reported",
        &["runtime.build", "runtime.slots", "model.quantisation"],
    );
    assert_pin_sources(&sandbox, "reported", &["runtime.kv_tokens", "runtime.batch_tokens"]);
    let found = probe(&server, "");
    let handling = ["headers", "abandoned_queued", "abandoned_running"].map(|key| &found[key]);
    assert_eq!(handling, ["on_arrival", "dropped", "stopped"]);
    assert_only_cached_hits_the_cache(fresh_and_cached(&server, ""));
    for api in ["responses", "messages"] {
        assert_counts_are_the_servers(&server, "smol", api);
        assert_only_cached_hits_the_cache_much(fresh_and_cached(
            &server,
            &format!("--endpoint {api}"),
        ));
    }
}

#[test]
#[ignore = "ci/test --vllm"]
fn without_them_the_report_gives_labelled_means_and_names_the_flag() {
    let (server, sandbox) = (start("--max-num-queued-reqs 6", false), Sandbox::new());
    let run = format!("run --url {} --max-tokens 16 --ignore-eos", server.url);
    let ran = sandbox.expect(0, &format!("{run} --burst 4 {ONCE}"));
    ran.prints(&["Means from vLLM's /metrics", "--enable-per-request-metrics"]);
    let warm = sandbox.json("run/summary.json")["warm"].take();
    let means = &warm["server_means"];
    assert_eq!((&warm["queue_wait_ms"], &means["requests"]), (&Value::Null, &json!(4.0)));
    let parts: f64 =
        ["queue_wait_ms", "prefill_ms", "decode_ms"].map(|name| number(&means[name])).iter().sum();
    println!("{}\nmeans add up to {parts:.0} ms of {} ms", ran.stdout, warm["e2e_ms"]["mean"]);
    assert!((0.7..=1.0).contains(&(parts / number(&warm["e2e_ms"]["mean"]))));

    sandbox.expect(0, &format!("{run} --burst 16 --warm 1 --out burst"));
    let summary = sandbox.report("burst");
    assert_eq!([&summary["warm"]["completed"], &summary["warm"]["outcomes"]["refused"]], [6, 10]);
    assert_eq!(summary["cold_start"]["method"], "cache_bypassed");
}

#[test]
#[ignore = "ci/test --vllm"]
fn it_embeds_and_reranks_with_our_counts_and_ranks_the_right_document_first() {
    let answer = |model, api| {
        let server = serve(model, "--dtype float32", false);
        let fresh = format!("run -u {} --endpoint {api} --batch 3 --burst 2 {ONCE}", server.url);
        assert_eq!(Sandbox::new().summary_of(&fresh)["warm"]["completed"], 2);
        assert_counts_are_the_servers(&server, "smol", api)
    };
    assert_eq!(answer("embedder", "embeddings"), "3 vectors of 384 dimensions");
    assert!(answer("reranker", "rerank").starts_with("1, "));
}

#[test]
#[ignore = "ci/test --vllm"]
fn a_vision_model_reads_a_made_up_image_in_every_api() {
    let flags = r#"--max-model-len 2048 --dtype bfloat16 --limit-mm-per-prompt {"image":1} --mm-processor-kwargs {"do_image_splitting":false}"#;
    let (server, sandbox) = (serve("vision", flags, false), Sandbox::new());
    sandbox.write("p.txt", "What is in this picture?");
    for api in ["chat", "responses", "messages"] {
        let [without, with] =
            [("plain", ""), ("image", "prompts.images.width = 256")].map(|(name, images)| {
                sandbox.workload(&server.url, &format!("{images}\nphase = [{{ burst = 1 }}]"));
                let flags = format!("--endpoint {api} --prompts p.txt --osl 8 --cold 0 --warm 1");
                sandbox.expect(0, &format!("run w.toml {flags} --out {api}-{name}"));
                number(&sandbox.report(&format!("{api}-{name}"))["warm"]["prompt_tokens"])
            });
        println!("{api}: {without} prompt tokens without the image, and {with} with it");
        // SmolVLM turns an image into 64 tokens.
        assert!(with >= without + 64.0);
    }
}
