//! SGLang's OpenAI server.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Backend, MetricNames, Metrics, NOT_RESTARTED, Server, standard_dialect, vllm};
use crate::config::Sampling;
use crate::http::SIDE_TIMEOUT;
use crate::pin::{Field, Found, Source, pick, probes};
use crate::record::ColdMethod;

pub const BACKEND: Backend = Backend {
    owned_by: Some("sglang"),
    banner: None,
    server_header: None,
    guarded_route: None,
    is_same_model: |wanted, listed| wanted == listed,
    // It takes vLLM's names for the sampling values, and for the salt of the cache.
    dialect: standard_dialect(
        vllm::sampling_fields,
        Some(|body, id| body["cache_salt"] = id.into()),
    ),
    ignored_sampling: |_| Vec::new(),
    closes_connections: false,
    // Its `/health` runs the model, and so answers 503 when the server is only very busy.
    health_tells_of_death: false,
    metrics: Metrics::Named(MetricNames {
        waiting: "sglang:num_queue_reqs",
        running: "sglang:num_running_reqs",
        kv_use: &["sglang:token_usage"],
        stages: None,
    }),
    scrape_gap: Duration::from_secs(1),
    describe: |server, workload| Box::pin(describe(server, &workload.sampling)),
    make_cold: |server| Box::pin(flush_cache(server)),
    lose_cache: |_, _| {
        Box::pin(async { Err("SGLang empties it only while no request runs".to_owned()) })
    },
};

async fn describe(server: &Server, sampling: &Sampling) -> Found {
    let endpoint = &server.endpoint;
    let info = match endpoint.get_json("/server_info").await {
        // Older releases have only this name.
        Err(_) => endpoint.get_json("/get_server_info").await,
        info => info,
    };
    let tokenize = async |mut body: Value| {
        body["model"] = server.model.as_str().into();
        pick(&endpoint.post_json("/tokenize", &body).await, "/tokens")
    };
    let tokens = tokenize(json!({ "prompt": probes::TEXT, "add_special_tokens": false })).await;
    let rendered = probes::rendered(async |prompt| {
        let options = sampling.extra.get("chat_template_kwargs");
        let tokens =
            tokenize(json!({ "messages": prompt.messages, "chat_template_kwargs": options }))
                .await?;
        let request = json!({ "tokens": tokens, "skip_special_tokens": false });
        pick(&endpoint.post_json("/detokenize", &request).await, "/text")
    });
    let quantisation =
        if pick(&info, "/quantization").is_ok() { "/quantization" } else { "/dtype" };

    let mut found = Found::at(pick(&info, "/model_path"));
    found.revision =
        info.as_ref().ok().map(|info| info["revision"].as_str().unwrap_or("main").to_owned());
    let pin = &mut found.pin;
    pin.set("model.quantisation", Field::reported(&info, quantisation));
    pin.set("tokenizer.fingerprint", Field::hashed(tokens));
    pin.set("template.rendered", rendered.await);
    pin.set("runtime.build", Field::reported(&info, "/version"));
    pin.set(
        "runtime.context_length",
        Field::reported(&Ok(server.listing.clone()), "/max_model_len"),
    );

    // The limits hold for each data-parallel engine.
    let size = |pointer| pick(&info, pointer).ok()?.as_u64().filter(|&size| size > 0);
    let of_all = |pointer| Some(size(pointer)?.saturating_mul(size("/dp_size").unwrap_or(1)));
    let slots = of_all("/internal_states/0/effective_max_running_requests_per_dp");
    pin.set(
        "runtime.slots",
        Field::new(Source::Reported, slots.ok_or(Field::NOT_REPORTED.to_owned())),
    );
    let sizes = [
        ("runtime.engines", size("/dp_size")),
        ("runtime.batch_tokens", size("/chunked_prefill_size")),
        ("runtime.kv_tokens", of_all("/max_total_num_tokens")),
        ("runtime.block_tokens", size("/page_size")),
    ];
    sizes.into_iter().for_each(|(name, size)| pin.set_if_told(name, Source::Reported, size));
    found
}

async fn flush_cache(server: &Server) -> Result<ColdMethod, String> {
    // It declines while any request runs, and waits this many seconds for that to end.
    let reply = server.endpoint.post("/flush_cache?timeout=5", &json!({}), SIDE_TIMEOUT).await;
    let why = match reply {
        Ok(reply) if reply.status == 200 => return Ok(ColdMethod::CacheEmptied),
        Ok(reply) => server.endpoint.complaint(&reply),
        Err(failure) => failure.words,
    };
    Err(format!("SGLang did not empty its cache ({why}); {NOT_RESTARTED}"))
}
