//! A table with a fixed set of keys, where any other key is an error.

use super::{FORMAT, Node};
use crate::error::{Error, Result};

pub struct Table<'a> {
    node: &'a Node,
    entries: &'a [Node],
}

impl<'a> Table<'a> {
    pub fn new(node: &'a Node, keys: &[&str]) -> Result<Self> {
        let entries = node.entries()?;
        match entries.iter().find(|entry| !keys.contains(&entry.key.as_str())) {
            Some(stranger) => Err(unknown_key(node, stranger, keys)),
            None => Ok(Self { node, entries }),
        }
    }

    /// `keys` has spaces between them.
    pub fn of(node: &'a Node, keys: &str) -> Result<Self> {
        Self::new(node, &keys.split_whitespace().collect::<Vec<_>>())
    }

    /// The top of a file. Its `format` comes first, as a newer format explains unknown keys.
    pub fn versioned(node: &'a Node, keys: &str) -> Result<Self> {
        Self::require_known_format(node)?;
        Self::of(node, &format!("{keys} format"))
    }

    pub fn require_known_format(node: &Node) -> Result<()> {
        if let Some(format) = node.find("format") {
            let version = format.whole(1..=u64::from(u32::MAX))?;
            if version > FORMAT {
                return Err(format
                    .error(format!("this is format {version}, and this release reads {FORMAT}"))
                    .help("upgrade stormgauge"));
            }
        }
        Ok(())
    }

    pub fn node(&self, key: &str) -> Option<&'a Node> {
        self.entries.iter().find(|entry| entry.key == key)
    }

    pub fn get<T>(&self, key: &str, read: impl FnOnce(&Node) -> Result<T>) -> Result<Option<T>> {
        self.node(key).map(read).transpose()
    }

    pub fn switch(&self, key: &str, default: bool) -> Result<bool> {
        Ok(self.get(key, Node::switch)?.unwrap_or(default))
    }

    pub fn require(&self, key: &str, example: &str) -> Result<&'a Node> {
        self.node(key).ok_or_else(|| {
            self.node.error(format!("`{key}` is missing")).help(format!("add {example}"))
        })
    }

    /// The one of `keys` that is set, if any; two of them contradict each other.
    pub fn one_of(&self, keys: &[&str]) -> Result<Option<&'a Node>> {
        let mut set = self.entries.iter().filter(|entry| keys.contains(&entry.key.as_str()));
        match (set.next(), set.next()) {
            (Some(first), Some(second)) => Err(second
                .error(format!("`{}` and `{}` cannot both be set", first.key, second.key))
                .help("keep one of them")),
            (first, _) => Ok(first),
        }
    }
}

/// The name that was likely meant.
pub fn nearest<'a>(written: &str, names: &[&'a str]) -> Option<&'a str> {
    let written = written.to_lowercase();
    let likeness = |name: &str| strsim::jaro_winkler(&written, name);
    let nearest = names.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    nearest.filter(|name| likeness(name) > 0.85 || strsim::osa_distance(&written, name) == 1)
}

fn unknown_key(table: &Node, stranger: &Node, keys: &[&str]) -> Error {
    let help = match nearest(&stranger.key, keys) {
        Some(key) => format!("did you mean `{key}`?"),
        None => format!("the keys here are {}", keys.join(", ")),
    };
    let within = if table.key.is_empty() { String::new() } else { format!(" in [{}]", table.key) };
    stranger.error(format!("unknown key `{}`{within}", stranger.key)).help(help)
}
