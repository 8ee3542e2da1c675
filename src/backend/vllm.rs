//! vLLM's OpenAI server.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Backend, MetricNames, Metrics, NOT_RESTARTED, Server, chat_fields, standard_dialect};
use crate::api::merge;
use crate::config::Sampling;
use crate::pin::{Field, Found, Pin, Source, pick, probes};
use crate::record::ColdMethod;

const DEV_MODE: &str = "VLLM_SERVER_DEV_MODE=1";
const CACHE_INFO: &str = "vllm:cache_config_info{";
const SERVER_INFO: &str = "/server_info?config_format=json";

pub const BACKEND: Backend = Backend {
    owned_by: Some("vllm"),
    banner: None,
    server_header: None,
    guarded_route: None,
    is_same_model: |wanted, listed| wanted == listed,
    dialect: standard_dialect(sampling_fields, Some(|body, id| body["cache_salt"] = id.into())),
    ignored_sampling: |_| Vec::new(),
    closes_connections: false,
    health_tells_of_death: true,
    metrics: Metrics::Named(MetricNames {
        waiting: "vllm:num_requests_waiting",
        running: "vllm:num_requests_running",
        kv_use: &["vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"],
        stages: Some([
            "vllm:request_queue_time_seconds",
            "vllm:request_prefill_time_seconds",
            "vllm:request_decode_time_seconds",
        ]),
    }),
    scrape_gap: Duration::from_secs(1),
    describe: |server, workload| Box::pin(describe(server, &workload.sampling)),
    make_cold: |server| {
        Box::pin(async move {
            empty_prompt_cache(server, "")
                .await
                .map(|()| ColdMethod::CacheEmptied)
                .map_err(|why| format!("{why}; {NOT_RESTARTED}"))
        })
    },
    // Without this parameter vLLM declines while any request runs. With it, they are computed again.
    lose_cache: |server, _| Box::pin(empty_prompt_cache(server, "reset_running_requests=true")),
};

pub(super) fn sampling_fields(sampling: &Sampling) -> Value {
    let own = json!({
        // Older releases refuse 0 as "off"; all take -1.
        "top_k": if sampling.top_k == 0 { json!(-1) } else { json!(sampling.top_k) },
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        "ignore_eos": sampling.ignore_eos,
    });
    chat_fields(sampling, own)
}

async fn describe(server: &Server, sampling: &Sampling) -> Found {
    let endpoint = &server.endpoint;
    let (listing, adapter) = match server.listing["parent"].as_str() {
        Some(parent) => (base_listing(server, parent).await, server.listing["root"].as_str()),
        None => (Ok(server.listing.clone()), None),
    };
    let ask = async |route, mut body: Value| {
        body["model"] = server.model.as_str().into();
        endpoint.post_json(route, &body).await
    };
    let needing = |flag: &str, reply: Result<Value, String>| {
        reply.map_err(|why| format!("{why}; it needs {flag}"))
    };
    let info = needing(DEV_MODE, endpoint.get_json(SERVER_INFO).await);
    let config = pick(&info, "/vllm_config");
    let tokenizer =
        needing("--enable-tokenizer-info-endpoint", endpoint.get_json("/tokenizer_info").await);
    let tokens =
        ask("/tokenize", json!({ "prompt": probes::TEXT, "add_special_tokens": false })).await;
    let rendered = probes::rendered(async |prompt| {
        let mut chat = json!({ "messages": prompt.messages });
        let options = sampling.extra.get("chat_template_kwargs");
        merge(&mut chat, json!({ "chat_template_kwargs": options }));
        let tokens = pick(&ask("/tokenize", chat).await, "/tokens")?;
        pick(&ask("/detokenize", json!({ "tokens": tokens })).await, "/prompt")
    });
    let quantisation = match pick(&config, "/model_config/quantization") {
        Ok(_) => "/model_config/quantization",
        Err(_) => "/model_config/dtype",
    };

    let mut found = Found::at(pick(&listing, "/root"));
    found.adapter = adapter.map(str::to_owned);
    let revision = config.as_ref().ok().map(|config| &config["model_config"]["revision"]);
    found.revision = revision.map(|revision| revision.as_str().unwrap_or("main").to_owned());
    let pin = &mut found.pin;
    pin.set("model.quantisation", Field::reported(&config, quantisation));
    pin.set("tokenizer.fingerprint", Field::hashed(pick(&tokens, "/tokens")));
    pin.set("template.text", Field::hashed(pick(&tokenizer, "/chat_template")));
    pin.set("template.rendered", rendered.await);
    pin.set("runtime.build", Field::reported(&endpoint.get_json("/version").await, "/version"));
    pin.set("runtime.context_length", Field::reported(&listing, "/max_model_len"));
    pin.set("runtime.slots", slots(&config));
    let metrics = endpoint.get("/metrics").await.map(|reply| reply.body).unwrap_or_default();
    set_sizes(pin, &config.unwrap_or_default(), &String::from_utf8_lossy(&metrics));
    found
}

/// Pins the batch of each engine, and the KV cache of all of them together.
fn set_sizes(pin: &mut Pin, config: &Value, metrics: &str) {
    let caches: Vec<_> = metrics.lines().filter_map(|line| line.strip_prefix(CACHE_INFO)).collect();
    let label = |name: &str| {
        let mut labels =
            caches.first()?.split([',', '}']).filter_map(|label| label.split_once('='));
        labels.find(|&(key, _)| key == name)?.1.trim_matches('"').parse::<u64>().ok()
    };
    let engines = engines(config).or(Some(caches.len() as u64)).filter(|&engines| engines > 0);
    // The count of blocks is summed over the engines already. Only newer releases give the tokens.
    let in_tokens = label("kv_cache_size_tokens").zip(engines);
    let kv = in_tokens.or(label("num_gpu_blocks").zip(label("block_size")));
    let scheduler = &config["scheduler_config"];
    let batch = scheduler["max_num_scheduled_tokens"].as_u64();
    let sizes = [
        ("runtime.engines", engines),
        ("runtime.batch_tokens", batch.or(scheduler["max_num_batched_tokens"].as_u64())),
        ("runtime.kv_tokens", kv.map(|(each, times)| each.saturating_mul(times))),
        ("runtime.block_tokens", label("block_size")),
    ];
    sizes.into_iter().for_each(|(name, size)| pin.set_if_told(name, Source::Reported, size));
}

/// Returns the entry of the model that a LoRA adapter is applied to.
async fn base_listing(server: &Server, parent: &str) -> Result<Value, String> {
    let list = server.endpoint.get_json("/v1/models").await?;
    let mut entries = list["data"].as_array().into_iter().flatten();
    let base = entries.find(|entry| entry["id"] == parent || entry["root"] == parent);
    Ok(base.cloned().unwrap_or_else(|| json!({ "root": parent })))
}

/// Returns the slots of all engines behind this address. vLLM's limits hold for each engine.
fn slots(config: &Result<Value, String>) -> Field {
    let stated = Field::reported(config, "/scheduler_config/max_num_seqs");
    let (Ok(config), Some(most)) = (config, stated.value().and_then(Value::as_u64)) else {
        return stated;
    };
    let active = config["scheduler_config"]["max_num_active_seqs"].as_u64().unwrap_or(most);
    let slots = active.min(most).saturating_mul(engines(config).unwrap_or(1).max(1));
    Field::known(Source::Reported, slots).revising(&stated)
}

/// Behind an outside load balancer, an address leads only to the engines of its own node.
fn engines(config: &Value) -> Option<u64> {
    let parallel = &config["parallel_config"];
    if parallel["data_parallel_external_lb"] == true {
        Some(1)
    } else if parallel["data_parallel_hybrid_lb"] == true {
        parallel["data_parallel_size_local"].as_u64()
    } else {
        parallel["data_parallel_size"].as_u64()
    }
}

async fn empty_prompt_cache(server: &Server, parameter: &str) -> Result<(), String> {
    let reset = async |external: &str| {
        let query: Vec<_> =
            [external, parameter].into_iter().filter(|one| !one.is_empty()).collect();
        let route = format!("/reset_prefix_cache?{}", query.join("&"));
        let reply = server.endpoint.post_json(route.trim_end_matches('?'), &json!({})).await;
        let reply = reply.map_err(|_| format!("emptying it needs {DEV_MODE}"));
        reply.map(|reply| reply["success"] == true)
    };
    let has_no_connector = async || {
        let config = pick(&server.endpoint.get_json(SERVER_INFO).await, "/vllm_config");
        config.is_ok_and(|config| config["kv_transfer_config"]["kv_connector"].is_null())
    };
    // vLLM declines while any request still holds blocks, as ours may for a moment after they end.
    for _ in 0..10 {
        // `reset_external` also empties offloaded caches. Some releases call it a failure if there
        // are none.
        if reset("reset_external=true").await? || (has_no_connector().await && reset("").await?) {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    Err("the server would not empty it, as other requests ran or its KV connector declined"
        .to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(config: Value, metrics: &str) -> [Option<u64>; 4] {
        let mut pin = Pin::default();
        set_sizes(&mut pin, &config, metrics);
        ["engines", "batch_tokens", "kv_tokens", "block_tokens"]
            .map(|name| pin.count(&format!("runtime.{name}")))
    }

    #[test]
    fn the_kv_cache_of_every_engine_is_counted_once() {
        let captured = include_str!("../../tests/wire/vllm/metrics-idle.http");
        let config = json!({ "scheduler_config": { "max_num_batched_tokens": 256 } });
        assert_eq!(sizes(config, captured), [1, 256, 46_592, 128].map(Some));
        let two =
            |labels: &str| format!("{CACHE_INFO}block_size=\"16\",{labels}}} 1.0\n").repeat(2);
        for labels in ["num_gpu_blocks=\"200\"", "kv_cache_size_tokens=\"1600\""] {
            assert_eq!(sizes(Value::Null, &two(labels)), [Some(2), None, Some(3200), Some(16)]);
        }
        assert_eq!(sizes(Value::Null, "404 Not Found"), [None; 4]);
    }
}
