//! `extend`: a workload that is another one, but for the keys that it gives.

use std::path::Path;

use super::PromptSource;
use crate::config::shipped::Shipped;
use crate::error::{Error, Result};
use crate::files;
use crate::input::{Item, Node};

const MOST_ANCESTORS: usize = 8;

/// Every value keeps the file that it came from, for its paths and for messages.
pub fn load_tree(path: &Path) -> Result<Node> {
    // The message does not repeat the path, as an address can hold a password.
    if path.to_string_lossy().contains("://") {
        return Err(Error::input("an address stands where a workload file belongs")
            .help("put --url before it"));
    }
    extended(load(path, &path.to_string_lossy())?, 0)
}

/// Reads the file at `path`, or else the built-in workload called `name`.
fn load(path: &Path, name: &str) -> Result<Node> {
    Shipped::Workload.settings_in_place_of(path, name).unwrap_or_else(|| {
        Node::load(path).map_err(|error| match Shipped::Workload.text(&files::stem(path)) {
            Some(_) if !path.exists() => error.help(format!(
                "check the path, or use the built-in workload by its name alone: {}",
                files::stem(path)
            )),
            _ if !path.exists() && path.extension().is_none() => error.help(format!(
                "give a file, or a built-in workload: {}",
                Shipped::Workload.names().join(", ")
            )),
            _ => error,
        })
    })
}

fn extended(mut tree: Node, ancestors: usize) -> Result<Node> {
    let Some(link) = tree.take("extend") else { return Ok(tree) };
    if ancestors == MOST_ANCESTORS {
        return Err(link
            .error(format!(
                "the workloads extend each other in a circle, or over {MOST_ANCESTORS} deep"
            ))
            .help("remove one `extend`"));
    }
    let base = load(&link.path()?, &link.text()?).map_err(|error| error.at(&link.origin))?;
    base.require_known_format()?;
    let mut base = extended(base, ancestors + 1)?;
    if PromptSource::KEYS[..3].iter().any(|key| tree.find(&format!("prompts.{key}")).is_some()) {
        PromptSource::KEYS.iter().for_each(|key| drop(base.take(&format!("prompts.{key}"))));
    }
    Ok(laid_over(base, tree))
}

/// Tables merge key by key. Anything else, a list of phases too, is replaced whole.
fn laid_over(mut base: Node, own: Node) -> Node {
    match (&base.item, own.item) {
        (Item::Table(_), Item::Table(entries)) => {
            for entry in entries {
                let inherited = base.take_entry(&entry.key);
                base.put(&[], inherited.into_iter().fold(entry, |own, base| laid_over(base, own)));
            }
            Node { item: base.item, ..own }
        }
        (_, item) => Node { item, ..own },
    }
}
