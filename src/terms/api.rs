//! The APIs that a request can use. `api/` has a file for each.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Api {
    Chat,
    Completions,
    Embeddings,
    Rerank,
    Responses,
    Messages,
    /// A route whose API is not known. It has no route of its own, so `ALL` leaves it out.
    Other,
}

impl Api {
    pub const ALL: [Self; 6] = [
        Self::Chat,
        Self::Completions,
        Self::Embeddings,
        Self::Rerank,
        Self::Responses,
        Self::Messages,
    ];

    pub fn generates_tokens(self) -> bool {
        !matches!(self, Self::Embeddings | Self::Rerank)
    }

    /// Tells whether a request can carry tools and images.
    pub fn takes_dialogues(self) -> bool {
        matches!(self, Self::Chat | Self::Responses | Self::Messages)
    }

    /// Returns the name that `endpoint` takes.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}
