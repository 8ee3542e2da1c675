//! The `[prompts]` table: where prompts come from, and whether the cache may hit.

use std::path::PathBuf;

use serde::Serialize;
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::input::{Node, Origin, Table, as_percent};

/// Of all synthetic prompts together, which are held in memory.
const MOST_WORDS: u64 = 100_000_000;

pub struct PromptSettings {
    /// `None` where every class has its own.
    pub source: Option<Source>,
    pub reuse: Reuse,
    /// Whether a system message that all prompts share may stay cached under `fresh`.
    pub shared_prefix: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reuse {
    Fresh,
    Cached,
}

#[derive(Clone)]
pub enum Source {
    Builtin,
    File(PathBuf, Origin),
    Synthetic(Synthetic),
}

#[derive(Clone, Copy, Serialize)]
pub struct Synthetic {
    /// The mean, the shared ones included.
    pub words: u64,
    pub shared_words: u64,
    /// The rest varies evenly by up to this percentage.
    #[serde(serialize_with = "as_percent")]
    pub spread: f64,
    pub count: u64,
}

impl PromptSettings {
    pub fn read(node: &Node) -> Result<Self> {
        let table = Table::new(node, &[&Source::KEYS[..], &["reuse", "shared_prefix"]].concat())?;
        Ok(Self {
            source: Source::read(&table)?,
            reuse: table
                .get("reuse", |node| node.choice(&[Reuse::Fresh, Reuse::Cached]))?
                .unwrap_or(Reuse::Fresh),
            shared_prefix: table.switch("shared_prefix", true)?,
        })
    }

    pub fn resolved(&self) -> Value {
        let mut settings = self.source.as_ref().map_or(json!({}), Source::resolved);
        settings["reuse"] = json!(self.reuse);
        settings["shared_prefix"] = self.shared_prefix.into();
        settings
    }
}

impl Source {
    pub const KEYS: [&str; 3] = ["file", "synthetic", "builtin"];

    pub fn read(table: &Table) -> Result<Option<Self>> {
        let builtin = table.switch("builtin", false)?.then_some(Self::Builtin);
        Ok(match table.one_of(&["file", "synthetic"])? {
            Some(node) if node.key == "file" => Some(Self::File(node.path()?, node.origin.clone())),
            Some(node) => Some(Self::Synthetic(Synthetic::read(node)?)),
            None => builtin,
        })
    }

    pub fn missing(node: &Node) -> Error {
        node.error("no prompts are named")
            .help(r#"add prompts.file = "prompts.jsonl", or prompts.builtin = true"#)
    }

    pub fn file(&self) -> Option<&PathBuf> {
        if let Self::File(path, _) = self { Some(path) } else { None }
    }

    pub fn resolved(&self) -> Value {
        match self {
            Self::Builtin => json!({ "builtin": true }),
            Self::File(path, _) => json!({ "file": path.to_string_lossy() }),
            Self::Synthetic(synthetic) => json!({ "synthetic": synthetic }),
        }
    }
}

impl Synthetic {
    fn read(node: &Node) -> Result<Self> {
        let table = Table::new(node, &["words", "shared_words", "spread", "count"])?;
        let words = table.require("words", "words = 200")?.whole(1..=1_000_000)?;
        Ok(Self {
            words,
            shared_words: table.get("shared_words", |node| node.whole(0..=words - 1))?.unwrap_or(0),
            spread: table.get("spread", |node| node.percent(0.0..=100.0))?.unwrap_or(0.0),
            count: table
                .get("count", |node| node.whole(2..=(MOST_WORDS / words).min(1_000_000)))?
                .unwrap_or(100),
        })
    }
}
