//! Ollama's native API. Its OpenAI routes drop timings, sampling values and errors.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{Backend, Metrics, Server, shared_sampling};
use crate::api::Dialect;
use crate::config::{Sampling, Workload};
use crate::http::Endpoint;
use crate::pin::{Field, Found, Source, pick, probes};
use crate::record::ColdMethod;
use crate::terms::{Api, Prompt};

const CHAT: &str = "/api/chat";
const GENERATE: &str = "/api/generate";
const UNLOAD_PATIENCE: Duration = Duration::from_secs(30);
const BANNER: &str = "Ollama is running";
/// Ollama's scheduler gives these families one slot, whatever `OLLAMA_NUM_PARALLEL` says. No route
/// reports the slots.
const SINGLE_SLOT_FAMILIES: [&str; 11] = [
    "lfm2",
    "lfm2moe",
    "mllama",
    "nemotron_h",
    "nemotron_h_moe",
    "nemotron_h_omni",
    "qwen35",
    "qwen35moe",
    "qwen3next",
    "qwen3vl",
    "qwen3vlmoe",
];

pub async fn is_at(endpoint: &Endpoint) -> bool {
    endpoint.get("/").await.is_ok_and(|reply| reply.body.starts_with(BANNER.as_bytes()))
}

pub fn is_same_model(wanted: &str, listed: &str) -> bool {
    listed.eq_ignore_ascii_case(wanted) || listed.eq_ignore_ascii_case(&format!("{wanted}:latest"))
}

pub const BACKEND: Backend = Backend {
    owned_by: None,
    banner: Some(BANNER),
    server_header: None,
    guarded_route: None,
    is_same_model,
    dialect: Dialect {
        sampling_fields,
        set_max_tokens: |body, tokens| body["options"]["num_predict"] = tokens.into(),
        cache_switch: None,
        native_route: |api| match api {
            Api::Chat => Some(CHAT),
            Api::Completions => Some(GENERATE),
            Api::Embeddings => Some("/api/embed"),
            _ => None,
        },
        make_native: |api, body| match api {
            Api::Chat => {
                body["messages"].as_array_mut().into_iter().flatten().for_each(make_native)
            }
            Api::Completions => body["raw"] = true.into(),
            _ => {}
        },
    },
    ignored_sampling: ignored,
    closes_connections: false,
    health_tells_of_death: false,
    metrics: Metrics::Absent,
    scrape_gap: Duration::from_secs(1),
    describe: |server, workload| Box::pin(describe(server, workload)),
    make_cold: |server| Box::pin(unload(server)),
    lose_cache: |_, _| {
        Box::pin(async { Err("Ollama empties it only by unloading the model".to_owned()) })
    },
};

fn sampling_fields(sampling: &Sampling) -> Value {
    let own = json!({
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "repeat_penalty": sampling.repetition_penalty,
        "num_predict": sampling.max_tokens,
    });
    json!({ "options": shared_sampling(sampling, own) })
}

fn ignored(sampling: &Sampling) -> Vec<String> {
    let eos = "Ollama has no `ignore_eos`, so answers can be shorter than `max_tokens`";
    let penalty = "some Ollama releases ignore `repetition_penalty` for the models that run on \
                   Ollama's own engine, such as qwen3, gemma3 and gpt-oss";
    let notes = [(sampling.ignore_eos, eos), (sampling.repetition_penalty != 1.0, penalty)];
    notes.into_iter().filter(|&(applies, _)| applies).map(|(_, words)| words.into()).collect()
}

/// Converts a message to Ollama's shape: plain text with the images beside it, and tool arguments
/// as objects.
fn make_native(message: &mut Value) {
    if let Some(parts) = message["content"].as_array() {
        let urls = parts.iter().filter_map(|part| part["image_url"]["url"].as_str());
        let images: Vec<Value> = urls
            .map(|url| url.split_once(";base64,").map_or(url, |(_, data)| data).into())
            .collect();
        message["content"] = Prompt::text_of(message).into();
        if !images.is_empty() {
            message["images"] = images.into();
        }
    }
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
        if let Some(Ok(object)) = arguments.as_str().map(serde_json::from_str) {
            *arguments = object;
        }
    }
}

async fn describe(server: &Server, workload: &Workload) -> Found {
    let endpoint = &server.endpoint;
    let show =
        endpoint.post_json("/api/show", &json!({ "model": server.model, "verbose": true })).await;
    // Rendering loads the model. Sending the load's own options keeps Ollama from reloading it
    // later.
    let requests = server.probes(Api::Chat, &workload.sampling);
    let rendered = probes::rendered(async |prompt| {
        let mut body = requests.body(prompt);
        body["_debug_render_only"] = true.into();
        let reply = endpoint.post(CHAT, &body, workload.server.startup_timeout).await;
        pick(&endpoint.json(CHAT, reply), "/_debug_info/rendered_template")
    })
    .await;
    let loaded =
        loaded_entry(server).await.and_then(|entry| entry.ok_or("the model is not loaded".into()));
    let blob = pick(&show, "/modelfile").and_then(|modelfile| weights_path(&modelfile));
    let blob_digest = blob.as_ref().ok().and_then(|path| path.as_str()?.rsplit_once("sha256-"));

    let mut found = Found::at(blob.clone());
    let pin = &mut found.pin;
    if let Some((_, digest)) = blob_digest {
        pin.set("model.weights", Field::known(Source::Reported, format!("sha256:{digest}")));
    }
    pin.set("model.quantisation", Field::reported(&show, "/details/quantization_level"));
    pin.set("model.architecture", Field::reported(&show, "/details/family"));
    let mut fingerprint = Field::hashed(pick(&show, "/model_info").and_then(vocabulary));
    if let Some(tokens) = probe_tokens(server, &workload.sampling).await {
        fingerprint = Field::hashed(Ok(tokens)).revising(&fingerprint);
    }
    pin.set("tokenizer.fingerprint", fingerprint);
    pin.set("template.text", Field::hashed(pick(&show, "/template")));
    pin.set("template.rendered", rendered);
    pin.set("runtime.build", Field::reported(&endpoint.get_json("/api/version").await, "/version"));
    // Before 0.30, Ollama kept no prompts but those in its slots.
    let minor = |build: String| build.strip_prefix("0.")?.split('.').next()?.parse::<u64>().ok();
    let is_older = pin.text("runtime.build").and_then(minor).is_some_and(|minor| minor < 30);
    pin.set_if_told("runtime.prompt_cache_mib", Source::Reported, is_older.then_some(0));
    pin.set("runtime.context_length", Field::reported(&loaded, "/context_length"));
    let family = pick(&show, "/details/family");
    let defaults = show.map(|show| sorted_lines(&show["parameters"]));
    pin.set("sampling.server_defaults", Field::hashed(defaults));
    let parallel = workload.server.env.get("OLLAMA_NUM_PARALLEL");
    if let Some(Ok(slots)) = parallel.map(|text| text.parse::<u64>()) {
        pin.set("runtime.slots", Field::known(Source::Declared, slots));
    }
    if family.is_ok_and(|family| SINGLE_SLOT_FAMILIES.iter().any(|&name| family == name)) {
        let asked = pin.value("runtime.slots").or(workload.declared.get("runtime.slots"));
        let asked = Field::new(Source::Declared, asked.cloned().ok_or_else(String::new));
        pin.set("runtime.slots", Field::known(Source::Reported, 1).revising(&asked));
    }
    found
}

/// Returns the tokens of the probe text, as other servers' `/tokenize` gives them. Ollama has no
/// such route, but an answer's `context` holds the tokens of the prompt and the answer together. So
/// the text is sent with two different endings, and its tokens are what the two contexts share.
async fn probe_tokens(server: &Server, sampling: &Sampling) -> Option<Value> {
    let options = server.probes(Api::Chat, sampling).body(&Prompt::from_user(""))["options"].take();
    let context = async |ending: &str| {
        let request = json!({
            "model": server.model,
            "template": "{{ .Prompt }}",
            "prompt": format!("{}{ending}", probes::TEXT),
            "stream": false,
            "options": options,
        });
        server.endpoint.post_json(GENERATE, &request).await.ok()?["context"].as_array().cloned()
    };
    let (one, other) = (context("\nA").await?, context(" B").await?);
    let shared = one.iter().zip(&other).position(|(a, b)| a != b).filter(|&count| count > 0)?;
    Some(one[..shared].into())
}

fn weights_path(modelfile: &Value) -> Result<Value, String> {
    let mut lines = modelfile.as_str().unwrap_or_default().lines();
    let path = lines.find_map(|line| line.strip_prefix("FROM "));
    path.map(|path| path.trim().into()).ok_or("the Modelfile names no weights".to_owned())
}

/// Keeps only the tokenizer's fields, which hold the whole vocabulary.
fn vocabulary(mut model_info: Value) -> Result<Value, String> {
    let fields = model_info
        .as_object_mut()
        .filter(|info| info.get("tokenizer.ggml.tokens").is_some_and(Value::is_array));
    fields
        .ok_or("/api/show has no vocabulary")?
        .retain(|name, _| name.starts_with("tokenizer.ggml."));
    Ok(model_info)
}

/// Ollama lists a Modelfile's parameters in a different order each time.
fn sorted_lines(text: &Value) -> Value {
    let mut lines: Vec<&str> = text.as_str().unwrap_or_default().lines().collect();
    lines.sort_unstable();
    lines.into()
}

async fn loaded_entry(server: &Server) -> Result<Option<Value>, String> {
    let running = server.endpoint.get_json("/api/ps").await?;
    let mut models = running["models"].as_array().into_iter().flatten();
    let is_ours =
        |entry: &&Value| is_same_model(&server.model, entry["name"].as_str().unwrap_or_default());
    Ok(models.find(is_ours).cloned())
}

async fn unload(server: &Server) -> Result<ColdMethod, String> {
    let request = json!({ "model": server.model, "keep_alive": 0 });
    server.endpoint.post_json(GENERATE, &request).await?;
    // Ollama answers first and unloads afterwards.
    let asked = Instant::now();
    while loaded_entry(server).await?.is_some() {
        if asked.elapsed() > UNLOAD_PATIENCE {
            return Err("Ollama kept the model loaded; is another client using it?".to_owned());
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(ColdMethod::Unload)
}
