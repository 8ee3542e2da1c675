//! The model servers that stormgauge can tell apart, and what reports and plans must know of each.
//!
//! How to talk to a server is in its file in `backend/`.

use serde::{Deserialize, Serialize};

/// vLLM reports a request's prefill time only with this flag.
pub const PER_REQUEST_FLAG: &str = "--enable-per-request-metrics";
/// `serve` gives this as its version, so that a run against it is labelled as simulated.
pub const SIMULATED_BUILD: &str = "0.0.0-simulated";
/// No server has a model of this name.
pub const NO_SUCH_MODEL: &str = "stormgauge-no-such-model";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ServerKind {
    Vllm,
    LlamaCpp,
    Ollama,
    Sglang,
    /// The server is any other that offers OpenAI's API.
    #[default]
    OpenAi,
}

impl ServerKind {
    pub const ALL: [Self; 5] =
        [Self::Vllm, Self::LlamaCpp, Self::Ollama, Self::Sglang, Self::OpenAi];

    pub fn title(self) -> &'static str {
        match self {
            Self::Vllm => "vLLM",
            Self::LlamaCpp => "llama.cpp",
            Self::Ollama => "Ollama",
            Self::Sglang => "SGLang",
            Self::OpenAi => "an OpenAI-compatible server",
        }
    }

    /// Tells whether nothing is known of the server beyond the standard API.
    pub fn is_generic(self) -> bool {
        self == Self::OpenAi
    }

    /// Tells whether the server holds several models, and loads each when it is first asked for.
    pub fn loads_on_demand(self) -> bool {
        match self {
            Self::Ollama => true,
            Self::Vllm | Self::LlamaCpp | Self::Sglang | Self::OpenAi => false,
        }
    }

    /// Tells whether the server drops the oldest messages of a chat that is too long, with no error.
    pub fn shortens_chats(self) -> bool {
        match self {
            Self::Ollama => true,
            Self::Vllm | Self::LlamaCpp | Self::Sglang | Self::OpenAi => false,
        }
    }

    /// Tells whether the server has a route that turns text into tokens.
    pub fn has_tokenize_route(self) -> bool {
        match self {
            Self::Vllm | Self::LlamaCpp | Self::Sglang => true,
            Self::Ollama | Self::OpenAi => false,
        }
    }

    /// Tells whether the first release took this server for a plain OpenAI one, and pinned it so.
    pub fn was_generic(self) -> bool {
        self == Self::Sglang
    }

    /// Returns the flags without which the server reports no prefill time and no cached tokens.
    pub fn reporting_flags(self) -> [Option<&'static str>; 2] {
        match self {
            Self::Vllm => [Some(PER_REQUEST_FLAG), Some("--enable-prompt-tokens-details")],
            Self::Sglang => [None, Some("--enable-cache-report")],
            Self::LlamaCpp | Self::Ollama | Self::OpenAi => [None; 2],
        }
    }
}
