//! The replies here follow the servers' source, and are not captured from running ones.

use serde_json::{Value, json};

use super::{PINNED, pinned};
use crate::harness::{Mock, ONCE, Sandbox, Setup};

fn answering(routes: Value, metrics: &'static str) -> Mock {
    Setup::routes(move |request, reply| {
        match request.path() {
            "/metrics" => reply.whole("200 OK", metrics),
            route if !routes[route].is_null() => reply.json(routes[route].clone()),
            _ => return false,
        }
        true
    })
    .answering()
}

fn sglang() -> Mock {
    let routes = json!({
        "/v1/models": { "data": [{ "id": "tiny", "owned_by": "sglang", "max_model_len": 8192 }] },
        "/server_info": {
            "version": "1.0.1", "dtype": "bfloat16", "quantization": null, "dp_size": 2, "page_size": 1,
            "chunked_prefill_size": 4096, "max_total_num_tokens": 50_000, "api_key": "hunter22",
            "internal_states": [{ "effective_max_running_requests_per_dp": 3 }],
        },
        "/tokenize": { "tokens": [1, 2] },
        "/detokenize": { "text": "<user>Hi" },
        "/flush_cache": "Cache flushed.",
    });
    answering(
        routes,
        "sglang:num_queue_reqs{dp_rank=\"0\"} 2\nsglang:num_queue_reqs{dp_rank=\"1\"} 3\nsglang:token_usage 0.25\n",
    )
}

#[test]
fn sglang_is_pinned_scraped_and_flushed() {
    let (server, sandbox) = (sglang(), Sandbox::new());
    let summary =
        sandbox.summary_of(&format!("run -u {} --burst 1 --warm 1 --out run", server.url));
    let fields = ["server", "build", "slots", "kv_tokens", "context_length"]
        .map(|name| pinned(&sandbox, &format!("runtime.{name}")));
    assert_eq!(json!(fields), json!(["sglang", "1.0.1", 6, 100_000, 8192]));
    assert_eq!(
        [&summary["warm"]["peak_server_queue"], &summary["warm"]["peak_kv_use_pct"]],
        [5.0, 25.0]
    );
    assert_eq!(summary["cold_start"]["method"], "cache_emptied");
    assert!(
        server.attempts()[0].body["top_k"] == -1
            && !sandbox.everything_in("run").contains("hunter22")
    );
}

#[test]
fn sglang_stays_a_plain_server_for_a_pin_that_took_it_for_one() {
    let (server, sandbox) = (sglang(), Sandbox::new());
    sandbox.workload(&server.url, PINNED);
    sandbox.expect(0, "pin w.toml --kind openai");
    sandbox.expect(0, &format!("run w.toml {ONCE}"));
    assert_eq!(pinned(&sandbox, "runtime.server"), "openai");
}

#[test]
fn tgi_and_lm_studio_tell_what_the_standard_api_does_not() {
    let tgi = json!({
        "/v1/models": { "data": [{ "id": "tiny", "owned_by": "tiny" }] },
        "/info": { "router": "text-generation-router", "max_total_tokens": 4096 },
    });
    let lm_studio = json!({
        "/v1/models": { "data": [{ "id": "tiny", "owned_by": "organization_owner" }] },
        "/api/v0/models": { "data": [{ "id": "tiny", "state": "loaded", "quantization": "Q4_K_M", "loaded_context_length": 4096 }] },
    });
    for (routes, metrics, queue, quantisation) in [
        (tgi, "tgi_queue_size 7\n", json!(7.0), Value::Null),
        (lm_studio, "", Value::Null, json!("Q4_K_M")),
    ] {
        let (server, sandbox) = (answering(routes, metrics), Sandbox::new());
        let summary = sandbox.summary_of(&format!("run -u {} --burst 1 {ONCE}", server.url));
        let found =
            ["runtime.context_length", "model.quantisation"].map(|field| pinned(&sandbox, field));
        assert_eq!(
            (found, &summary["warm"]["peak_server_queue"]),
            ([json!(4096), quantisation], &queue)
        );
    }
}
