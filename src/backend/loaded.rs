//! Asks a server that loads models on demand which ones it holds now.

use serde_json::Value;

use super::Server;
use super::compatible::{LM_STUDIO_MODELS, Product};

pub struct LoadedModel {
    /// This is the name as the server lists it.
    pub name: String,
    /// This is false while the model loads, and also if the server does not say.
    pub is_ready: bool,
}

impl Server {
    /// Returns the models that are loaded or loading.
    pub async fn loaded_models(&self) -> Result<Vec<LoadedModel>, String> {
        let (route, list, name, state) = match self.product {
            Some(Product::LlamaSwap) => ("/running", "running", "model", "/state"),
            Some(Product::LmStudio) => (LM_STUDIO_MODELS, "data", "id", "/state"),
            _ if self.is_router => ("/v1/models", "data", "id", "/status/value"),
            _ if self.kind.loads_on_demand() => ("/api/ps", "models", "name", "/state"),
            _ => {
                return Err(format!(
                    "{} does not say which models it has loaded",
                    self.kind.title()
                ));
            }
        };
        let reply = self.endpoint.get_json(route).await?;
        let loaded = |entry: &Value| {
            let state = entry.pointer(state).and_then(Value::as_str);
            let is_ready = matches!(state, Some("ready" | "loaded"));
            let is_held = is_ready || matches!(state, None | Some("starting" | "loading"));
            Some(LoadedModel {
                name: entry[name].as_str().filter(|_| is_held)?.to_owned(),
                is_ready,
            })
        };
        let entries = reply[list].as_array().ok_or(format!("{route} has no list of models"))?;
        Ok(entries.iter().filter_map(loaded).collect())
    }

    pub fn is_listed_as(&self, name: &str) -> bool {
        self.listing["id"] == name || (self.kind.backend().is_same_model)(&self.model, name)
    }
}
