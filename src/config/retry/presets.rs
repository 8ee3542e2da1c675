//! The defaults of real clients and proxies. Each is a list of layers, outermost first.

use serde::Serialize;
use serde_json::json;

use super::{RetryRule, layers};
use crate::error::Result;
use crate::input::{Node, Origin};

macro_rules! presets {
    ($($variant:ident = $name:literal),*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
        pub enum Preset {
            $(#[serde(rename = $name)] $variant),*
        }

        impl Preset {
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name),*
                }
            }

            pub fn text(self) -> &'static str {
                match self {
                    $(Self::$variant => {
                        include_str!(concat!("../../../workloads/presets/", $name, ".toml"))
                    })*
                }
            }
        }
    };
}

presets![
    PythonSdk = "openai-python",
    NodeSdk = "openai-node",
    LangChain = "langchain",
    LlamaIndex = "llamaindex",
    LiteLlm = "litellm",
    VercelAi = "vercel-ai",
    Anthropic = "anthropic-python",
    PythonOllama = "ollama-python",
    Tenacity = "tenacity",
    Celery = "celery",
    Nginx = "nginx",
    Envoy = "envoy",
    HaProxy = "haproxy"
];

impl Preset {
    /// Returns the preset's layers with nothing changed, outermost first.
    pub fn layers(self) -> Vec<RetryRule> {
        let list =
            Node::from_json("retry", &json!([{ "preset": self }]), &Origin::flag("a preset"));
        let placed = layers("client").read(&list).expect("the presets are valid");
        placed.into_iter().map(|(rule, _)| rule).collect()
    }

    /// Finds the preset that has a layer of this name. A policy that was written out names no
    /// presets, so this is how its layers are recognised.
    pub(super) fn with_layer(name: &str) -> Option<Self> {
        let name = if name == "llamaindex-sdk" { "llamaindex" } else { name };
        Self::ALL.into_iter().find(|preset| preset.name().eq_ignore_ascii_case(name))
    }
}

/// Returns the layers that one `[[retry]]` stands for. Its other keys replace those of the
/// preset's innermost layer, except `controlled`, which applies to every layer.
pub fn expand(layer: &Node) -> Result<Vec<Node>> {
    let Some(preset) = layer.find("preset") else { return Ok(vec![layer.clone()]) };
    let preset = preset.choice(&Preset::ALL)?;
    let file = Node::from_toml(preset.text(), preset.name().as_ref())?.to_json();
    let mut layers = Node::from_json("retry", &file["retry"], &layer.origin).items()?.to_vec();
    let innermost = layers.len() - 1;
    for entry in layer.entries()? {
        let first = if entry.key == "controlled" || entry.key == "preset" { 0 } else { innermost };
        layers[first..].iter_mut().for_each(|layer| layer.put(&[], entry.clone()));
    }
    Ok(layers)
}
