//! llama.cpp's router mode, in which each model has a process that is started and stopped on demand.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{Server, compatible};
use crate::http::Reply;
use crate::record::ColdMethod;

const POLL: Duration = Duration::from_millis(20);
const UNLOAD_PATIENCE: Duration = Duration::from_secs(30);

/// Takes the reply to a `/props` that names no model.
pub fn says_router(props: &Reply) -> bool {
    serde_json::from_slice::<Value>(&props.body).is_ok_and(|props| props["role"] == "router")
}

impl Server {
    /// Has a router or llama-swap load the model, which needs no inference, and returns how long that
    /// took. Any other server is left alone.
    pub async fn load_model(&self, patience: Duration) -> Result<Option<Duration>, String> {
        if !self.is_router {
            return compatible::load_model(self, patience).await;
        }
        let started = Instant::now();
        if state(self).await? == "unloaded" {
            // If this fails, the request for `/props` loads the model or says why it cannot.
            let _ = self.endpoint.post_json("/models/load", &named(self)).await;
        }
        wait_while(self, &["loading"], patience).await?;
        let props = self.endpoint.get_within(&self.route_for_model("/props"), patience).await;
        self.endpoint.json("/props", props).map(|_| Some(started.elapsed()))
    }
}

pub async fn unload(server: &Server) -> Result<ColdMethod, String> {
    if state(server).await? != "unloaded" {
        server.endpoint.post_json("/models/unload", &named(server)).await?;
    }
    // The router answers first and stops the process afterwards.
    wait_while(server, &["loaded", "loading", "sleeping"], UNLOAD_PATIENCE).await?;
    Ok(ColdMethod::Unload)
}

/// Returns the model's present entry in `/v1/models`, which tells more once the model is loaded.
pub async fn listing(server: &Server) -> Result<Value, String> {
    let list = server.endpoint.get_json("/v1/models").await?;
    let mut entries = list["data"].as_array().into_iter().flatten();
    Ok(entries.find(|entry| entry["id"] == server.listing["id"]).cloned().unwrap_or_default())
}

fn named(server: &Server) -> Value {
    json!({ "model": server.listing["id"].as_str().unwrap_or(&server.model) })
}

async fn state(server: &Server) -> Result<String, String> {
    Ok(listing(server).await?["status"]["value"].as_str().unwrap_or_default().to_owned())
}

async fn wait_while(server: &Server, states: &[&str], patience: Duration) -> Result<(), String> {
    let started = Instant::now();
    loop {
        let state = state(server).await?;
        if !states.contains(&state.as_str()) {
            return Ok(());
        }
        if started.elapsed() > patience {
            let waited = crate::units::time(patience);
            return Err(format!("the router's model was still {state} after {waited}"));
        }
        tokio::time::sleep(POLL).await;
    }
}
