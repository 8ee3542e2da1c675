//! Tells the core what it must know of each call's prompt.

use super::Entry;
use crate::config::Class;
use crate::schedule::Arrival;
use crate::terms::Dice;

/// The first block is often a system prompt that all rows share.
const OPENING_BLOCKS: usize = 2;

/// The calls of a repeat are made from these classes and prompts.
#[derive(Clone)]
pub struct Traffic<'a> {
    pub classes: &'a [Class],
    pub prompts: &'a [Entry],
    /// Each prompt has a key that equal requests share. The list is empty if each call is made
    /// unique.
    pub contents: Vec<u64>,
}

impl Traffic<'_> {
    /// Estimates the prompt's tokens, and gives the most that the answer may have.
    pub fn tokens(&self, arrival: Arrival) -> (u64, u64) {
        let prompt = &self.prompts[arrival.prompt];
        let max_tokens = prompt.max_tokens().unwrap_or(self.classes[arrival.class].max_tokens);
        (prompt.tokens_after(arrival.carried_tokens), max_tokens)
    }

    /// Returns a key that calls share if they open alike: the turns of a conversation, the rows of a
    /// trace with the same first blocks, or the calls of one prompt.
    pub fn prefix(&self, arrival: Arrival) -> u64 {
        let prompt = &self.prompts[arrival.prompt];
        match arrival.turn.and(arrival.task) {
            Some(task) => Dice::derive(task, 1),
            None if arrival.is_replayed && !prompt.blocks().is_empty() => {
                prompt.blocks().iter().take(OPENING_BLOCKS).copied().fold(0, Dice::derive)
            }
            None => Dice::derive(arrival.prompt as u64, 0),
        }
    }

    /// A later turn has no key, because it holds answers that no other call shares.
    pub fn content(&self, arrival: Arrival) -> Option<u64> {
        self.contents.get(arrival.prompt).copied().filter(|_| arrival.turn <= Some(1))
    }
}
