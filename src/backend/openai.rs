//! Any OpenAI-compatible server: only what the standard API offers.

use std::time::Duration;

use serde_json::Value;

use super::{
    Backend, Metrics, Server, chat_fields, compatible, ollama, refused_fields, standard_dialect,
};
use crate::config::{Sampling, Workload};
use crate::http::SIDE_TIMEOUT;
use crate::pin::{Field, Found, Source, probes};

use crate::terms::{Api, Prompt};

pub const BACKEND: Backend = Backend {
    owned_by: None,
    banner: None,
    server_header: None,
    guarded_route: None,
    // Ollama may stand behind a proxy, where it cannot be recognised.
    is_same_model: ollama::is_same_model,
    dialect: standard_dialect(sampling_fields, None),
    ignored_sampling: ignored,
    closes_connections: false,
    health_tells_of_death: false,
    metrics: Metrics::Unknown,
    scrape_gap: Duration::from_secs(1),
    describe: |server, workload| Box::pin(describe(server, workload)),
    make_cold: |server| Box::pin(compatible::make_cold(server)),
    lose_cache: |_, _| {
        Box::pin(async { Err("the standard API has no route that empties it".to_owned()) })
    },
};

fn sampling_fields(sampling: &Sampling) -> Value {
    chat_fields(sampling, extensions(sampling).collect())
}

/// Returns the non-standard sampling values that the user changed. The others are left out, because
/// a strict server refuses fields that it does not know.
fn extensions(sampling: &Sampling) -> impl Iterator<Item = (&'static str, Value)> {
    [
        (sampling.top_k != 0).then(|| ("top_k", sampling.top_k.into())),
        (sampling.min_p != 0.0).then(|| ("min_p", sampling.min_p.into())),
        (sampling.repetition_penalty != 1.0)
            .then(|| ("repetition_penalty", sampling.repetition_penalty.into())),
        sampling.ignore_eos.then(|| ("ignore_eos", true.into())),
    ]
    .into_iter()
    .flatten()
}

fn ignored(sampling: &Sampling) -> Vec<String> {
    extensions(sampling)
        .filter(|(name, _)| !sampling.omits(name))
        .map(|(name, _)| format!("`{name}` is not in the OpenAI API, so this server may ignore it"))
        .collect()
}

/// The standard API has no route to tokenise or render a prompt, so the pin holds the token counts
/// of two probes.
async fn describe(server: &Server, workload: &Workload) -> Found {
    // The first release pinned a workload of plain completions by chat too.
    let api =
        Some(workload.prompts.endpoint).filter(|&api| api != Api::Completions).unwrap_or(Api::Chat);
    let ask = async |prompt: &Prompt, omitted: &[&str]| {
        let requests = server.probes(api, &workload.sampling.without(omitted));
        server.endpoint.post(requests.route, &requests.body(prompt), SIDE_TIMEOUT).await
    };
    let read = |reply| server.endpoint.json(api.protocol().routes[0], reply);
    let [first, _] = probes::conversations();
    let (mut short, mut refused) = (ask(&first, &[]).await, Vec::new());
    // A server that lacks chat answers 404, and may be strict on the workload's own route.
    if short.as_ref().is_ok_and(|reply| matches!(reply.status, 400 | 404 | 422)) {
        refused = refused_fields::find(server, workload).await;
    }
    if !refused.is_empty() {
        short = ask(&first, &refused).await;
    }
    let short = read(short);
    let varied = match &short {
        Ok(_) => read(ask(&Prompt::from_user(probes::TEXT), &refused).await),
        Err(why) => Err(why.clone()),
    };
    let count = |reply: &Result<Value, String>| {
        let counted = reply
            .as_ref()
            .ok()
            .filter(|_| api != Api::Chat)
            .and_then(|reply| api.prompt_tokens_in(reply));
        let field = counted.map_or_else(
            || Field::reported(reply, "/usage/prompt_tokens"),
            |n| Field::known(Source::Reported, n),
        );
        field.map(|n| format!("{n} tokens").into())
    };

    let mut found = Found::default();
    if !refused.is_empty() {
        found.pin.set("sampling.omit", Field::known(Source::Reported, refused));
    }
    found.pin.set("template.rendered", count(&short));
    found.pin.set("tokenizer.fingerprint", count(&varied));
    found.pin.set("runtime.build", Field::reported(&short, "/system_fingerprint"));
    let listing = Ok(server.listing.clone());
    found.pin.set("runtime.context_length", Field::reported(&listing, "/max_model_len"));
    compatible::describe(server, &mut found.pin).await;
    found
}
