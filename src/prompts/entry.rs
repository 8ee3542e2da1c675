//! An entry is what is kept of each prompt. A plan needs so little that millions fit in memory.

use std::num::NonZeroU32;
use std::sync::Arc;

use super::SyntheticText;
use crate::quality::Expect;
use crate::terms::Prompt;

/// An entry stands for a prompt, a later turn of a conversation, or a row of a trace.
#[derive(Default)]
pub struct Entry {
    /// For a later turn, the estimate covers only what the turn adds.
    pub estimated_tokens: u64,
    /// The expectation is no part of the load, so no hash of the load includes it.
    pub expect: Option<Arc<Expect>>,
    pub(super) max_tokens: Option<NonZeroU32>,
    pub(super) next_turn: Option<NonZeroU32>,
    pub(super) content: Option<Box<Content>>,
}

pub struct Content {
    pub text: Text,
    pub sha256: String,
    pub least_tokens: u64,
    /// This is true if the prompt replays a recorded call that was retried.
    pub marked: bool,
    /// This is the model that the prompt's record names, if the workload obeys that.
    pub model: Option<String>,
}

pub enum Text {
    Written(Prompt),
    /// This text is written as it is sent, once it is known how the server counts tokens.
    MadeUp(SyntheticText),
}

impl Entry {
    #[cfg(test)]
    pub fn of_size(estimated_tokens: u64) -> Self {
        Self { estimated_tokens, ..Self::default() }
    }

    /// Estimates the tokens of a turn that carries `carried_tokens` from earlier turns.
    pub fn tokens_after(&self, carried_tokens: u64) -> u64 {
        self.estimated_tokens.saturating_add(carried_tokens)
    }

    /// Returns the prompt's own limit, or `None` if its class's limit applies.
    pub fn max_tokens(&self) -> Option<u64> {
        self.max_tokens.map(|tokens| tokens.get().into())
    }

    /// Returns the next turn's index among all prompts.
    pub fn next_turn(&self) -> Option<usize> {
        self.next_turn.map(|place| place.get() as usize)
    }

    pub fn content(&self) -> &Content {
        self.content.as_deref().expect("a set that was only surveyed is never sent")
    }

    /// Says whether the prompt's text is written to a count of tokens.
    pub fn is_made_up(&self) -> bool {
        matches!(self.content().text, Text::MadeUp(_))
    }

    /// Returns the ids of the leading blocks that this row shares with other rows of its trace.
    pub fn blocks(&self) -> &[u64] {
        match &self.content().text {
            Text::MadeUp(synthetic_text) => &synthetic_text.blocks.ids,
            Text::Written(_) => &[],
        }
    }

    /// Yields the id and the tokens of each block that lies whole within `prompt_tokens`.
    pub fn whole_blocks(&self, prompt_tokens: u64) -> impl Iterator<Item = (u64, u64)> {
        let tokens = match &self.content().text {
            Text::MadeUp(synthetic_text) => synthetic_text.blocks.tokens,
            Text::Written(_) => 0,
        };
        let whole = prompt_tokens.checked_div(tokens).unwrap_or(0);
        self.blocks().iter().take(whole as usize).map(move |&id| (id, tokens))
    }
}
