//! The routes by which clients and dashboards find out what a server is.

use serde_json::{Value, json};

use super::MODEL;
use crate::sim::ServerProfile;
use crate::terms::{SIMULATED_BUILD, ServerKind};

pub enum SideReply {
    Json(Value),
    Text(&'static str),
    Metrics,
    /// The prompt cache is to be emptied, and then this is the reply.
    EmptiedCache(Value),
}

/// Returns `None` if this kind of server has no such route.
pub fn side_route(profile: &ServerProfile, is_post: bool, path: &str) -> Option<SideReply> {
    use ServerKind::{LlamaCpp, Ollama, Vllm};
    let context = profile.kv_tokens.div_ceil(profile.engines);
    let details = json!({ "format": "gguf", "family": MODEL, "parameter_size": "", "quantization_level": "" });
    let ollama_entry = json!({ "name": MODEL, "model": MODEL, "size": 0, "details": details, "context_length": context });
    Some(SideReply::Json(match (profile.kind, is_post, path) {
        (kind, false, "/v1/models" | "/models") => {
            let owner = if kind == Ollama { json!("library") } else { json!(kind) };
            let entry = json!({ "id": MODEL, "object": "model", "created": 0, "owned_by": owner, "max_model_len": context });
            json!({ "object": "list", "data": [entry] })
        }
        (kind, false, "/metrics") if kind.simulated().has_metrics => {
            return Some(SideReply::Metrics);
        }
        (Vllm, false, "/health") => return Some(SideReply::Text("")),
        (Vllm, false, "/version") | (Ollama, false, "/api/version") => {
            json!({ "version": SIMULATED_BUILD })
        }
        (Vllm, false, "/server_info") => json!({ "vllm_config": {
            "scheduler_config": {
                "max_num_seqs": profile.slots.div_ceil(profile.engines),
                "max_num_batched_tokens": profile.batch_tokens,
            },
            "parallel_config": { "data_parallel_size": profile.engines },
        } }),
        (Vllm, true, "/reset_prefix_cache") => {
            return Some(SideReply::EmptiedCache(json!({ "success": true })));
        }
        (LlamaCpp, false, "/health") => json!({ "status": "ok" }),
        (LlamaCpp, false, "/props") => json!({
            "build_info": SIMULATED_BUILD,
            "total_slots": profile.slots,
            "default_generation_settings": { "n_ctx": context },
        }),
        (LlamaCpp, true, _) if path.starts_with("/slots/") => {
            return Some(SideReply::EmptiedCache(json!({})));
        }
        (Ollama, false, "/") => return Some(SideReply::Text("Ollama is running")),
        (Ollama, false, "/api/tags" | "/api/ps") => json!({ "models": [ollama_entry] }),
        (Ollama, true, "/api/show") => {
            json!({ "details": details, "model_info": {}, "capabilities": ["completion"] })
        }
        _ => return None,
    }))
}
