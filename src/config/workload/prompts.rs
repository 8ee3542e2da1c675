//! The `[prompts]` table: where prompts come from, and whether the cache may hit.

use std::path::PathBuf;

use serde::Serialize;
use serde_json::{Value, json};

use super::Synthetic;
use crate::config::shipped::Shipped;
use crate::error::{Error, Result};
use crate::input::shape::*;
use crate::input::{Node, Origin, settings};
use crate::terms::Api;

settings! {
    #[derive(Clone)]
    pub struct PromptSettings, fn read(node) {
        /// A file of prompts, or the name of a built-in set
        let file = path().then(|path, node| {
            let is_shipped = Shipped::Prompts.in_place_of(&path, &node.text()?).is_some();
            Ok((if is_shipped { node.text()?.into() } else { path }, node.origin.clone()))
        });
        /// Prompts of random words
        let synthetic = Synthetic::shape();
        /// The shipped support requests
        let builtin = switch(), default false;
        /// The field or column of the file that holds them
        let column = text();
        /// Whether the prompt cache may hit; default fresh
        pub reuse: Reuse = choice(&[Reuse::Fresh, Reuse::Cached]), default Reuse::Fresh;
        /// Whether a system message that all prompts share stays cacheable
        pub shared_prefix: bool = switch(), default true;
        /// Default chat
        pub endpoint: Api = choice(&Api::ALL), default Api::Chat;
        /// For embeddings, the prompts in one call; for rerank, the prompts that are its documents
        pub batch: Option<u64> = batch();
        /// Made-up images to add to each prompt
        pub images: Option<Images> = Shape::new(Images::schema(), Images::read);
        /// The fields of a record to obey, beside its prompt
        pub own_fields: Vec<OwnField> = list(choice(&OwnField::ALL)), default Vec::new();
        /// A tokenizer.json to size made-up prompts by; default: the server's counts
        pub tokenizer: Option<PathBuf> = path();
    }
    derived {
        /// The source is `None` where every class has its own, or a trace gives the prompts.
        pub source: Option<PromptSource> = file
            .map(|(path, origin)| PromptSource::File { path, column, origin })
            .or(synthetic.map(PromptSource::Synthetic))
            .or(builtin.then_some(PromptSource::Builtin));
    }
    check_keys Self::refuse_conflicts;
}

settings! {
    #[derive(Clone, Copy, Serialize)]
    pub struct Images, fn read(node) {
        /// In pixels
        pub width: u64 = whole(1..=4096), required "width = 512";
        /// In pixels; default: the width
        pub height: u64 = whole(1..=4096), default width;
        /// In each prompt; default 1
        pub count: u64 = whole(1..=16), default 1;
    }
}

/// These are obeyed only on request, because the first release ignored them, and a stored workload
/// must go on sending the same calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum OwnField {
    Model,
    MaxTokens,
    Images,
}

impl OwnField {
    const ALL: [Self; 3] = [Self::Model, Self::MaxTokens, Self::Images];
}

pub(super) fn batch() -> Shape<u64> {
    whole(1..=2048)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reuse {
    Fresh,
    Cached,
}

#[derive(Clone)]
pub enum PromptSource {
    Builtin,
    File {
        path: PathBuf,
        column: Option<String>,
        origin: Origin,
    },
    Synthetic(Synthetic),
    /// The rows of the phases' traces, for a workload that names no prompts.
    Traces,
}

impl PromptSettings {
    fn refuse_conflicts(node: &Node) -> Result<()> {
        if node.find("column").is_some() {
            node.require("file", "the `file` that `column` is in")?;
        }
        node.at_most_one_of(&["file", "synthetic"])
    }

    pub fn resolved(&self) -> Value {
        let mut settings =
            self.source.as_ref().and_then(PromptSource::resolved).unwrap_or(json!({}));
        settings["reuse"] = json!(self.reuse);
        settings["shared_prefix"] = self.shared_prefix.into();
        settings["endpoint"] = json!(self.endpoint);
        settings["batch"] = json!(self.batch);
        settings["images"] = json!(self.images);
        settings["own_fields"] = json!(Some(&self.own_fields).filter(|fields| !fields.is_empty()));
        settings["tokenizer"] = json!(self.tokenizer.as_ref().map(|path| path.to_string_lossy()));
        settings
    }
}

impl PromptSource {
    /// The keys of `[prompts]` that a class may set too. All but the last name a source.
    pub const KEYS: [&str; 4] = ["file", "synthetic", "builtin", "column"];

    /// The shape of a class's `prompts`, which must name a source.
    pub fn shape() -> Shape<Self> {
        let mut schema = PromptSettings::schema();
        if let Value::Object(keys) = &mut schema["properties"] {
            keys.retain(|key, _| Self::KEYS.contains(&key.as_str()));
        }
        Shape::new(schema, |node| {
            node.refuse_unknown_keys(&Self::KEYS)?;
            PromptSettings::read(node)?.source.ok_or_else(|| Self::missing(node))
        })
    }

    pub fn missing(node: &Node) -> Error {
        node.error("no prompts are named")
            .help(r#"add prompts.file = "prompts.jsonl", or prompts.builtin = true"#)
    }

    pub fn file(&self) -> Option<&PathBuf> {
        if let Self::File { path, .. } = self { Some(path) } else { None }
    }

    pub fn sets_output_lengths(&self) -> bool {
        matches!(self, Self::Synthetic(Synthetic::Tokens(shape)) if shape.output_tokens.is_some())
    }

    pub fn resolved(&self) -> Option<Value> {
        Some(match self {
            Self::Builtin => json!({ "builtin": true }),
            Self::File { path, column, .. } => {
                json!({ "file": path.to_string_lossy(), "column": column })
            }
            Self::Synthetic(synthetic) => json!({ "synthetic": synthetic }),
            Self::Traces => return None,
        })
    }
}
