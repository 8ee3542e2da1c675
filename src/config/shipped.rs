//! The files that are built into the binary, and that can be named wherever a file can.

use std::path::Path;

use super::retry::Preset;
use crate::error::Result;
use crate::input::{Node, Origin};

/// The place of each value from a built-in file starts with this.
const PLACE: &str = "the built-in ";

macro_rules! files {
    ($folder:literal, $extension:literal, $($name:literal),*) => {
        vec![$(($name, include_str!(concat!("../../workloads/", $folder, $name, $extension)))),*]
    };
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Shipped {
    /// A load, for `run`, `check` and `find`
    Workload,
    /// Retry layers and a gateway, for --policy
    Policy,
    /// The retries and timeouts of a real client or proxy, for --client and --policy
    Client,
    /// A set of prompts, for --prompts
    Prompts,
    /// A simulated server, for --simulate
    Server,
}

impl Shipped {
    /// Returns each name with its text, as it stands in the repository.
    fn files(self) -> Vec<(&'static str, &'static str)> {
        match self {
            Self::Workload => files![
                "",
                ".toml",
                "storm",
                "storm-gate",
                "storm-mild",
                "storm-full",
                "calm",
                "chat",
                "latency-gate",
                "restart-drill",
                "slow-spell-drill",
                "replica-drill",
                "swap-storm",
                "chat-and-batch",
                "herd",
                "assistants",
                "agent-burst",
                "agent-burst-capped"
            ],
            Self::Policy => files![
                "policies/",
                ".toml",
                "no-retry",
                "immediate",
                "backoff",
                "stacked",
                "one-owner",
                "openai-sdk",
                "headroom",
                "no-headroom",
                "herd",
                "storm-no-retry",
                "storm-retry",
                "storm-cancel",
                "storm-budget",
                "storm-coalesce",
                "storm-coalesce-cancel",
                "storm-admission",
                "swap-impatient",
                "swap-patient"
            ],
            Self::Client => Preset::ALL.map(|preset| (preset.name(), preset.text())).into(),
            Self::Prompts => files!["prompts/", ".jsonl", "support", "capitals"],
            Self::Server => files!["servers/", ".toml", "one-model-ollama"],
        }
    }

    pub fn names(self) -> Vec<&'static str> {
        self.files().into_iter().map(|(name, _)| name).collect()
    }

    /// Returns a text that works in any folder, because it calls other built-in files by name.
    pub fn text(self, name: &str) -> Option<String> {
        let (_, text) = self.files().into_iter().find(|&(own, _)| own == name)?;
        let mut text = text.to_owned();
        if matches!(self, Self::Workload) {
            for name in Self::Workload.names() {
                text = text.replace(&format!("\"{name}.toml\""), &format!("\"{name}\""));
            }
            for name in Self::Prompts.names() {
                text = text.replace(&format!("\"prompts/{name}.jsonl\""), &format!("\"{name}\""));
            }
        }
        Some(text)
    }

    /// Returns the built-in text called `name`, unless there is a file at `path`. The user's own
    /// file comes first, so that a later release's new name cannot take its place.
    pub fn in_place_of(self, path: &Path, name: &str) -> Option<String> {
        self.text(name).filter(|_| !path.exists() || path.is_dir())
    }

    /// Does what `in_place_of` does, for a file of settings.
    pub fn settings_in_place_of(self, path: &Path, name: &str) -> Option<Result<Node>> {
        let text = self.in_place_of(path, name)?;
        Some(Node::from_toml(&text, format!("{PLACE}{name}").as_ref()))
    }

    /// Tells whether a value comes from a built-in file, and so not from the user.
    pub fn is_origin(origin: &Origin) -> bool {
        origin.place.starts_with(PLACE)
    }
}
