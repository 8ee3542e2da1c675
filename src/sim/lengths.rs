//! How long prompts and answers are on a server whose tokenizer and model are not at hand.

use serde::Serialize;

use crate::error::Result;
use crate::input::{Node, Table, as_percent};

/// From our estimate of a written prompt's length to the server's count.
#[derive(Clone, Copy, Serialize)]
pub struct PromptTokens {
    pub scale: f64,
    /// Mostly the chat template.
    pub plus: f64,
}

/// The answers that end before `max_tokens`.
#[derive(Clone, Serialize)]
pub struct ShortAnswers {
    #[serde(serialize_with = "as_percent")]
    pub share: f64,
    /// Each is as likely as the others.
    pub tokens: Vec<u64>,
}

impl PromptTokens {
    pub(super) fn read(node: &Node) -> Result<Self> {
        let table = Table::of(node, "scale plus")?;
        Ok(Self {
            scale: table.get("scale", |node| node.number(0.01..=100.0))?.unwrap_or(1.0),
            plus: table.get("plus", |node| node.number(-1e6..=1e6))?.unwrap_or(0.0),
        })
    }

    /// It is rounded by `chance`, from 0 to 1, so that short prompts keep their mean.
    pub fn of_prompt(self, estimate: u64, chance: f64) -> u64 {
        (estimate as f64 * self.scale + self.plus + chance).max(1.0) as u64
    }

    pub fn of_part(self, estimate: u64) -> u64 {
        (estimate as f64 * self.scale).ceil() as u64
    }
}

impl ShortAnswers {
    pub(super) fn read(node: &Node) -> Result<Self> {
        let table = Table::of(node, "share tokens")?;
        let tokens = table.require("tokens", "tokens = [20, 50, 120]")?;
        if tokens.items()?.is_empty() {
            return Err(tokens.must_be("a list of one length or more"));
        }
        Ok(Self {
            share: table.require("share", r#"share = "60%""#)?.percent(0.0..=100.0)?,
            tokens: tokens.list(|node| node.whole(1..=1_000_000_000))?,
        })
    }

    /// `None` for an answer that runs on. `chance` is uniform between 0 and 1.
    pub fn draw(&self, chance: f64) -> Option<u64> {
        self.tokens.get((chance * 100.0 / self.share * self.tokens.len() as f64) as usize).copied()
    }
}
