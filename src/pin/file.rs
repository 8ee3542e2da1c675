//! Pins as TOML files, and as JSON in a run folder.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Value, json};

use super::{Field, Pin, SECTIONS, Source, declarable};
use crate::error::Result;
use crate::files;
use crate::input::{FORMAT, Item, Node, Origin, Table};

const PREAMBLE: &str = "\
# Written by `stormgauge pin`. A run stops before any load if the server or the sampling differs.
# To let a field vary, delete its line.
";

impl Pin {
    pub fn load(path: &Path) -> Result<Self> {
        let node = Node::load(path)?;
        let pin = Self::read(&node)?;
        if pin.fields().all(|(_, field)| field.value().is_none()) {
            return Err(node
                .error("this pin holds no values")
                .help("write it with `stormgauge pin`"));
        }
        Ok(pin)
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let mut text = format!("{PREAMBLE}format = {FORMAT}\n");
        for (section, keys) in SECTIONS {
            text.push_str(&format!("\n[{section}]\n"));
            for key in keys {
                let Some(field) = self.get(&format!("{section}.{key}")) else { continue };
                let parts = json!(field);
                let parts = parts.as_object().into_iter().flatten();
                // One line each: these JSON scalars are TOML too, but for a raw DEL.
                let parts: Vec<_> =
                    parts.map(|(name, value)| format!("{name} = {value}")).collect();
                text.push_str(&format!(
                    "{key} = {{ {} }}\n",
                    parts.join(", ").replace('\x7f', "\\u007f")
                ));
            }
        }
        files::replace(path, &text)
    }

    fn read(node: &Node) -> Result<Self> {
        let top = Table::versioned(node, &SECTIONS.map(|(section, _)| section).join(" "))?;
        Ok(Self(read_sections(&top, read_field)?))
    }
}

/// The workload's `[declared]` table: a pin's names with bare values.
pub fn read_declared(node: &Node) -> Result<BTreeMap<String, Value>> {
    let sections: Vec<_> = declarable().map(|(section, _)| section).collect();
    read_sections(&Table::new(node, &sections)?, read_value)
}

fn read_sections<T>(top: &Table, read: fn(&Node) -> Result<T>) -> Result<BTreeMap<String, T>> {
    let mut fields = BTreeMap::new();
    for (section, keys) in SECTIONS {
        let Some(node) = top.node(section) else { continue };
        Table::new(node, keys)?;
        for entry in node.entries()? {
            fields.insert(format!("{section}.{}", entry.key), read(entry)?);
        }
    }
    Ok(fields)
}

fn read_value(node: &Node) -> Result<Value> {
    match &node.item {
        Item::Scalar(value) => Ok(value.clone()),
        _ => Err(node.must_be("text or a number")),
    }
}

fn read_field(node: &Node) -> Result<Field> {
    let table = Table::new(node, &["value", "source", "why"])?;
    let sources = [Source::Hashed, Source::Reported, Source::Declared, Source::Unknown];
    match table.require("source", r#"source = "declared""#)?.choice(&sources)? {
        Source::Unknown => Ok(Field::unknown(table.get("why", Node::text)?.unwrap_or_default())),
        source => Ok(Field::known(source, read_value(table.require("value", "its value")?)?)),
    }
}

impl Serialize for Pin {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut nested = json!({});
        for (name, field) in self.fields() {
            let (section, key) = name.split_once('.').unwrap_or_default();
            nested[section][key] = json!(field);
        }
        nested.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Pin {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let node = Node::from_json("", &Value::deserialize(deserializer)?, &Origin::flag("pin"));
        Self::read(&node).map_err(|error| serde::de::Error::custom(error.message))
    }
}
