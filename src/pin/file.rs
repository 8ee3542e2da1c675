//! Pins as TOML files, and as JSON in a run folder.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Value, json};

use super::field::Revised;
use super::{Field, Pin, SECTIONS, Source};
use crate::error::Result;
use crate::input::shape::*;
use crate::input::{FORMAT, Item, Key, Node, Origin, settings, table_schema};
use crate::{files, secrets};

/// This table holds the pins of further models and replicas.
const ALSO: &str = "also";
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
        text += &self.sections("");
        for (label, other) in &self.1 {
            text += &other.sections(&format!("{ALSO}.{}.", json!(label)));
        }
        // JSON scalars are valid TOML too, except that TOML refuses a raw DEL.
        files::replace(path, &text.replace('\x7f', "\\u007f"))
    }

    fn sections(&self, prefix: &str) -> String {
        let mut text = String::new();
        for (section, keys) in SECTIONS {
            text.push_str(&format!("\n[{prefix}{section}]\n"));
            for key in keys {
                let Some(field) = self.get(&format!("{section}.{key}")) else { continue };
                let parts = json!(field);
                let parts = parts.as_object().into_iter().flatten();
                let parts: Vec<_> =
                    parts.map(|(name, value)| format!("{name} = {value}")).collect();
                text.push_str(&format!("{key} = {{ {} }}\n", parts.join(", ")));
            }
        }
        text
    }

    fn read(node: &Node) -> Result<Self> {
        let sections = SECTIONS.map(|(section, _)| section);
        node.refuse_unknown_keys(&[&sections[..], &["format", ALSO]].concat())?;
        let mut fields = read_sections(node, read_field)?;
        // An older pin may hold a credential here, which is now masked and is no drift.
        if let Some(Field::Known { value: Value::String(extra), .. }) =
            fields.get_mut("sampling.extra")
        {
            *extra = secrets::masked_json(extra);
        }
        let mut others = BTreeMap::new();
        for other in node.find(ALSO).map_or(Ok(&[][..]), Node::entries)? {
            other.refuse_unknown_keys(&sections)?;
            others.insert(
                other.key.clone(),
                Self(read_sections(other, read_field)?, BTreeMap::new()),
            );
        }
        Ok(Self(fields, others))
    }
}

/// The shape of a workload's `[declared]` table, which gives a pin's fields as bare values.
pub fn declared() -> Shape<BTreeMap<String, Value>> {
    let key = |name, schema| Key { name, meaning: "As in a pin", schema, example: None };
    let field = |&name| key(name, scalar().schema);
    let declarable = SECTIONS.into_iter().filter(|&(section, _)| section != "sampling");
    let (sections, keys): (Vec<_>, Vec<_>) = declarable
        .map(|(name, fields)| (name, key(name, table_schema(fields.iter().map(field).collect()))))
        .unzip();
    Shape::new(table_schema(keys), move |node| {
        node.refuse_unknown_keys(&sections)?;
        read_sections(node, |entry| scalar().read(entry))
    })
}

fn read_sections<T>(top: &Node, read: fn(&Node) -> Result<T>) -> Result<BTreeMap<String, T>> {
    let mut fields = BTreeMap::new();
    for (section, keys) in SECTIONS {
        let Some(node) = top.find(section) else { continue };
        node.refuse_unknown_keys(keys)?;
        for entry in node.entries()? {
            fields.insert(format!("{section}.{}", entry.key), read(entry)?);
        }
    }
    Ok(fields)
}

fn scalar() -> Shape<Value> {
    Shape::new(json!({ "type": ["string", "number", "boolean"] }), |node| match &node.item {
        Item::Scalar(value) => Ok(value.clone()),
        _ => Err(node.must_be("text or a number")),
    })
}

settings! {
    struct FieldKeys, fn read(node) {
        /// The pinned value, which counts unless the source is unknown
        pub value: Option<Result<Value>> = scalar().deferred();
        /// How the value is known
        pub source: Source =
            choice(&[Source::Hashed, Source::Reported, Source::Declared, Source::Unknown]),
            required r#"source = "declared""#;
        /// Why the value is unknown, which counts only if it is
        pub why: Result<String> = text().deferred(), default Ok(String::new());
        /// The method by which the value was taken, if not the first
        pub method: Option<u64> = whole(2..=2);
        /// The value by the first method, which older pins hold
        pub method_1_value: Option<Value> = scalar();
    }
}

fn read_field(node: &Node) -> Result<Field> {
    let FieldKeys { value, source, why, method, method_1_value } = FieldKeys::read(node)?;
    let field = match source {
        Source::Unknown => Field::unknown(why?),
        _ => Field::known(source, value.ok_or_else(|| node.missing("value", "its value"))??),
    };
    Ok(field.with_revision(method.map(|method| Revised { method, method_1_value })))
}

impl Serialize for Pin {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut nested = json!({});
        for (label, other) in &self.1 {
            nested[ALSO][label] = json!(other);
        }
        for (name, field) in self.own_fields() {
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
