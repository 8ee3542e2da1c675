//! A workload: which server, which prompts, and how much load. One that exists is valid.

mod phase;
mod sampling;
mod server;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

pub use phase::{Arrivals, Length, Load, Phase};
pub use sampling::Sampling;
pub use server::{Kind, ServerSettings};

use crate::error::Result;
use crate::input::{FORMAT, Node, Origin, Table};
use crate::pin;

const MOST_REPEATS: u64 = 100;

pub struct Workload {
    pub seed: u64,
    pub deadline: Option<Duration>,
    pub drain: Duration,
    /// How long the final measurement of capacity should take.
    pub calibration: Duration,
    pub store_text: bool,
    pub pin: Option<PathBuf>,
    /// Pin fields that the user vouches for, by their dotted names.
    pub declared: BTreeMap<String, Value>,
    pub server: ServerSettings,
    pub sampling: Sampling,
    pub prompts: PromptSettings,
    pub repeats: Repeats,
    pub phases: Vec<Phase>,
    limits: Vec<String>,
    source: Node,
}

pub struct PromptSettings {
    /// `None` is the built-in set.
    pub file: Option<PathBuf>,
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

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Repeats {
    pub cold: u64,
    pub warm: u64,
}

impl Workload {
    pub fn read(source: Node) -> Result<Self> {
        let top = Table::versioned(
            &source,
            &[
                "seed",
                "deadline",
                "drain",
                "calibration",
                "store_text",
                "pin",
                "declared",
                "server",
                "sampling",
                "prompts",
                "repeats",
                "phase",
                "gate",
            ],
        )?;
        let section =
            |key| top.node(key).cloned().unwrap_or_else(|| Node::empty_table(key, &source.origin));
        let repeats = section("repeats");
        let repeats = Table::new(&repeats, &["cold", "warm"])?;
        Ok(Self {
            seed: top.get("seed", |node| node.whole(0..=u64::MAX))?.unwrap_or(0),
            deadline: top.get("deadline", Node::duration)?,
            drain: top.get("drain", Node::duration)?.unwrap_or(Duration::from_secs(600)),
            calibration: top.get("calibration", Node::duration)?.unwrap_or(Duration::from_secs(20)),
            store_text: top.get("store_text", Node::switch)?.unwrap_or(false),
            pin: top.get("pin", Node::path)?,
            declared: pin::read_declared(&section("declared"))?,
            server: ServerSettings::read(top.require("server", "[server] with its url")?)?,
            sampling: Sampling::read(&section("sampling"))?,
            prompts: PromptSettings::read(top.require("prompts", "[prompts] with its file")?)?,
            repeats: Repeats {
                cold: repeats.get("cold", |node| node.whole(0..=MOST_REPEATS))?.unwrap_or(1),
                warm: repeats.get("warm", |node| node.whole(1..=MOST_REPEATS))?.unwrap_or(3),
            },
            phases: phase::read_all(top.require("phase", "a [[phase]] with its load and length")?)?,
            limits: Table::new(&section("gate"), &["limits"])?
                .get("limits", |node| node.list(Node::text))?
                .unwrap_or_default(),
            source,
        })
    }

    /// Where a setting such as `server.model` was given, or else the table that it belongs in.
    pub fn origin(&self, path: &str) -> &Origin {
        let table = || self.source.find(path.split_once('.')?.0);
        &self.source.find(path).or_else(table).unwrap_or(&self.source).origin
    }

    pub fn needs_capacity(&self) -> bool {
        self.phases.iter().any(|phase| matches!(phase.load, Load::Share(_)))
    }

    /// Takes over all that decides the arrivals, and says whether that changed anything.
    pub fn adopt_schedule(&mut self, other: &Self) -> bool {
        let differs =
            (self.seed, self.repeats, &self.phases) != (other.seed, other.repeats, &other.phases);
        (self.seed, self.repeats, self.phases) = (other.seed, other.repeats, other.phases.clone());
        differs
    }

    /// Every setting with defaults filled in and secrets masked, in a shape that `read` takes.
    pub fn resolved(&self) -> Value {
        let mut declared = json!({});
        for (name, value) in &self.declared {
            let (section, field) = name.split_once('.').unwrap_or_default();
            declared[section][field] = value.clone();
        }
        json!({
            "format": FORMAT,
            "seed": self.seed,
            "deadline": self.deadline.map(written),
            "drain": written(self.drain),
            "calibration": written(self.calibration),
            "store_text": self.store_text,
            "pin": self.pin.as_ref().map(|path| path.to_string_lossy()),
            "declared": declared,
            "server": self.server.resolved(),
            "sampling": self.sampling,
            "prompts": {
                "file": self.prompts.file.as_ref().map(|path| path.to_string_lossy()),
                "builtin": self.prompts.file.is_none(),
                "reuse": self.prompts.reuse,
                "shared_prefix": self.prompts.shared_prefix,
            },
            "repeats": self.repeats,
            "phase": self.phases.iter().map(Phase::resolved).collect::<Vec<_>>(),
            "gate": { "limits": self.limits },
        })
    }
}

impl PromptSettings {
    fn read(node: &Node) -> Result<Self> {
        let table = Table::new(node, &["file", "builtin", "reuse", "shared_prefix"])?;
        if !table.get("builtin", Node::switch)?.unwrap_or(false) {
            table.require("file", r#"file = "prompts.jsonl", or builtin = true"#)?;
        }
        Ok(Self {
            file: table.get("file", Node::path)?,
            reuse: table
                .get("reuse", |node| node.choice(&[Reuse::Fresh, Reuse::Cached]))?
                .unwrap_or(Reuse::Fresh),
            shared_prefix: table.get("shared_prefix", Node::switch)?.unwrap_or(true),
        })
    }
}

/// A duration as files spell it.
pub fn written(duration: Duration) -> String {
    if duration.as_secs() > 0 && duration.subsec_nanos() > 0 {
        return format!("{}s", duration.as_secs_f64());
    }
    humantime::format_duration(duration).to_string()
}
