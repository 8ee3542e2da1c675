//! The work that a simulated server did in one repeat.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Prompt tokens that were computed. No real server counts these in full.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Work {
    pub prompt_tokens: u64,
    /// For requests whose client hung up.
    pub aborted_prompt_tokens: u64,
}

impl Work {
    pub fn add(&mut self, other: Self) {
        self.prompt_tokens = self.prompt_tokens.saturating_add(other.prompt_tokens);
        self.aborted_prompt_tokens =
            self.aborted_prompt_tokens.saturating_add(other.aborted_prompt_tokens);
    }
}
