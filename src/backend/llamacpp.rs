//! llama.cpp's `llama-server`.

use std::time::Duration;

use futures_util::future::try_join_all;
use serde_json::{Value, json};

use super::{Backend, MetricNames, Metrics, Server, chat_fields, router, standard_dialect};
use crate::config::{Sampling, Workload};
use crate::pin::{Field, Found, Pin, Source, pick, probes};
use crate::record::ColdMethod;
use crate::terms::Api;

/// The server's defaults that change the output, and that stormgauge's requests never override.
const SERVER_DEFAULTS: [&str; 10] = [
    "samplers",
    "typical_p",
    "top_n_sigma",
    "dynatemp_range",
    "xtc_probability",
    "dry_multiplier",
    "mirostat",
    "repeat_last_n",
    "reasoning_format",
    "speculative.types",
];

/// llama.cpp runs at most this many requests at once.
const MOST_SLOTS: u64 = 256;

pub const BACKEND: Backend = Backend {
    owned_by: Some("llamacpp"),
    banner: None,
    server_header: Some("llama.cpp"),
    guarded_route: Some("/props"),
    is_same_model: |wanted, listed| wanted == listed,
    dialect: standard_dialect(sampling_fields, Some(|body, _| body["cache_prompt"] = false.into())),
    ignored_sampling: |_| Vec::new(),
    // llama.cpp closes the connection after a stream although it says Keep-Alive, so a call that
    // reused one would fail. An idle connection would also hold one of its HTTP threads.
    closes_connections: true,
    health_tells_of_death: false,
    metrics: Metrics::Named(MetricNames {
        waiting: "llamacpp:requests_deferred",
        running: "llamacpp:requests_processing",
        kv_use: &["llamacpp:kv_cache_usage_ratio"],
        stages: None,
    }),
    // llama.cpp looks for closed connections only after a whole second without a result of any
    // kind, so a faster scrape would change what it does with abandoned calls.
    scrape_gap: Duration::from_millis(1250),
    describe: |server, workload| Box::pin(describe(server, workload)),
    make_cold: |server| Box::pin(make_cold(server)),
    lose_cache: |server, pin| Box::pin(erase_slots(server, pin)),
};

fn sampling_fields(sampling: &Sampling) -> Value {
    let own = json!({
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "repeat_penalty": sampling.repetition_penalty,
        "ignore_eos": sampling.ignore_eos,
    });
    chat_fields(sampling, own)
}

async fn make_cold(server: &Server) -> Result<ColdMethod, String> {
    // Erasing llama.cpp's slots is not enough, because its cache in RAM gives the prompts back.
    if server.is_router { router::unload(server).await } else { Ok(ColdMethod::CacheBypassed) }
}

/// A slot that is at work is erased when its request ends.
async fn erase_slots(server: &Server, pin: &Pin) -> Result<(), String> {
    if pin.value("runtime.prompt_cache_mib") != Some(&json!(0)) {
        return Err("llama-server must be started with --cache-ram 0, or its cache in RAM gives the prompts \
            back; if it was, say so with declared.runtime.prompt_cache_mib = 0".to_owned());
    }
    let erase = async |slot| {
        let (route, body) =
            (format!("/slots/{slot}?action=erase"), json!({ "model": server.model }));
        server.endpoint.post_json(&route, &body).await
    };
    let slots = pin.count("runtime.slots").ok_or("it does not say how many slots it has")?;
    try_join_all((0..slots.min(MOST_SLOTS)).map(erase)).await.map(drop)
}

async fn describe(server: &Server, workload: &Workload) -> Found {
    let endpoint = &server.endpoint;
    let props = match server.load_model(workload.server.startup_timeout).await {
        Ok(_) => endpoint.json("/props", endpoint.get(&server.route_for_model("/props")).await),
        Err(why) => Err(why),
    };
    let listing =
        if server.is_router { router::listing(server).await } else { Ok(server.listing.clone()) };
    let text = json!({ "model": server.model, "content": probes::TEXT });
    let tokens = endpoint.post_json("/tokenize", &text).await;
    let requests = server.probes(Api::Chat, &workload.sampling);
    let rendered = probes::rendered(async |prompt| {
        pick(&endpoint.post_json("/apply-template", &requests.body(prompt)).await, "/prompt")
    });
    let defaults = pick(&props, "/default_generation_settings/params")
        .map(|params| SERVER_DEFAULTS.iter().map(|&name| (name, params[name].clone())).collect());

    let mut found = Found::at(pick(&props, "/model_path"));
    let pin = &mut found.pin;
    pin.set("model.size_bytes", Field::reported(&listing, "/meta/size"));
    pin.set("tokenizer.fingerprint", Field::hashed(pick(&tokens, "/tokens")));
    pin.set("template.text", Field::hashed(pick(&props, "/chat_template")));
    pin.set("template.rendered", rendered.await);
    pin.set("runtime.build", Field::reported(&props, "/build_info"));
    let mut context_length = Field::reported(&props, "/default_generation_settings/n_ctx");
    // A router says 0 if no model is named, and the first release pinned that.
    let placeholder = Field::known(Source::Reported, 0);
    if context_length.agrees_with(&placeholder) {
        context_length = Field::unknown(Field::NOT_REPORTED).revising(&placeholder);
    } else if server.is_router {
        context_length = context_length.revising(&placeholder);
    }
    pin.set("runtime.context_length", context_length);
    pin.set("runtime.slots", Field::reported(&props, "/total_slots"));
    pin.set("sampling.server_defaults", Field::hashed(defaults));
    // No route tells these, so they are known only from the command that starts the server.
    let flags = [
        ("runtime.batch_tokens", ["--batch-size", "-b"]),
        ("runtime.prompt_cache_mib", ["--cache-ram", "-cram"]),
    ];
    for (name, spellings) in flags {
        let given = workload.server.command.windows(2).rfind(|pair| spellings.contains(&&*pair[0]));
        pin.set_if_told(name, Source::Declared, given.and_then(|pair| pair[1].parse().ok()));
    }
    found
}
