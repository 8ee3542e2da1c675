//! Servers that count as plain OpenAI ones, and the few routes of their own that are used.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{MetricNames, Server};
use crate::http::{Endpoint, SIDE_TIMEOUT};
use crate::pin::{Field, Pin};
use crate::record::ColdMethod;

pub const LM_STUDIO_MODELS: &str = "/api/v0/models";
pub const TGI_METRICS: MetricNames = MetricNames {
    waiting: "tgi_queue_size",
    running: "tgi_batch_current_size",
    kv_use: &[],
    stages: None,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Product {
    LlamaSwap,
    LmStudio,
    Tgi,
}

impl Product {
    pub async fn recognise(endpoint: &Endpoint, listed: &[Value]) -> Option<Self> {
        let first = listed.first()?;
        match first["owned_by"].as_str()? {
            "llama-swap" => Some(Self::LlamaSwap),
            "organization_owner" => {
                endpoint.get_json(LM_STUDIO_MODELS).await.ok().map(|_| Self::LmStudio)
            }
            // TGI names the model as its own owner.
            owner if first["id"] == owner => {
                let info = endpoint.get_json("/info").await.ok()?;
                (info["router"] == "text-generation-router").then_some(Self::Tgi)
            }
            _ => None,
        }
    }

    pub fn loads_on_demand(self) -> bool {
        self != Self::Tgi
    }
}

/// Fills in the fields of the pin that the standard API left unknown.
pub async fn describe(server: &Server, pin: &mut Pin) {
    let endpoint = &server.endpoint;
    let (source, fields): (_, &[_]) = match server.product {
        None => return,
        Some(Product::Tgi) => {
            (endpoint.get_json("/info").await, &[("runtime.context_length", "/max_total_tokens")])
        }
        Some(Product::LmStudio) => {
            let own = |list: Value| {
                let entry =
                    list["data"].as_array()?.iter().find(|one| one["id"] == server.listing["id"]);
                entry.cloned()
            };
            (
                endpoint.get_json(LM_STUDIO_MODELS).await.map(|list| own(list).unwrap_or_default()),
                &[
                    ("model.quantisation", "/quantization"),
                    ("model.architecture", "/arch"),
                    ("runtime.context_length", "/loaded_context_length"),
                ],
            )
        }
        // These are the settings of the llama.cpp behind it, if that is what runs the model.
        Some(Product::LlamaSwap) => (
            endpoint.get_json(&upstream_route(server, "/props")).await,
            &[
                ("runtime.context_length", "/default_generation_settings/n_ctx"),
                ("runtime.slots", "/total_slots"),
            ],
        ),
    };
    for &(name, pointer) in fields {
        if pin.value(name).is_none() {
            pin.set(name, Field::reported(&source, pointer));
        }
    }
}

pub async fn make_cold(server: &Server) -> Result<ColdMethod, String> {
    if server.product != Some(Product::LlamaSwap) {
        return Ok(ColdMethod::CacheBypassed);
    }
    let route = format!("/api/models/unload/{}", listed_name(server));
    let reply = server.endpoint.post(&route, &json!({}), SIDE_TIMEOUT).await;
    match reply.map_err(|failure| failure.words)? {
        reply if reply.status == 200 => Ok(ColdMethod::Unload),
        reply => Err(format!(
            "llama-swap did not unload the model: {}",
            server.endpoint.complaint(&reply)
        )),
    }
}

/// Has llama-swap start the model's server, which any request for that server does.
pub async fn load_model(server: &Server, patience: Duration) -> Result<Option<Duration>, String> {
    if server.product != Some(Product::LlamaSwap) {
        return Ok(None);
    }
    let started = Instant::now();
    let reply = server.endpoint.get_within(&upstream_route(server, "/health"), patience).await;
    reply.map(|_| Some(started.elapsed())).map_err(|failure| failure.words)
}

fn upstream_route(server: &Server, route: &str) -> String {
    format!("/upstream/{}{route}", listed_name(server))
}

fn listed_name(server: &Server) -> &str {
    server.listing["id"].as_str().unwrap_or(&server.model)
}
