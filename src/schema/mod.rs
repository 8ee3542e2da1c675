//! JSON Schemas, for editors and scripts. They know each key's shape; `check` also knows which
//! keys go together.

mod policy;
#[cfg(test)]
mod tests;
mod workload;

use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use crate::analysis::Summary;
use crate::input::FORMAT;

/// A key, the shape of its value, and what it means.
type Key = (&'static str, Value, &'static str);

pub fn workload() -> Value {
    file("stormgauge workload", workload::keys())
}

pub fn policy() -> Value {
    file("stormgauge policy", policy::keys())
}

/// It allows further fields, as later releases may add them.
pub fn summary() -> Value {
    let generator = SchemaSettings::draft2020_12().for_serialize().into_generator();
    generator.into_root_schema_for::<Summary>().to_value()
}

fn file(title: &str, mut keys: Vec<Key>) -> Value {
    keys.push(("format", whole(1, FORMAT), "The version of the file's format"));
    let head = json!({ "$schema": "https://json-schema.org/draft/2020-12/schema", "title": title });
    let parts = [head, table(&[], keys)];
    parts
        .iter()
        .flat_map(Value::as_object)
        .flatten()
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}

fn table(required: &[&str], keys: impl IntoIterator<Item = Key>) -> Value {
    let described = |(key, mut shape, meaning): Key| {
        shape["description"] = meaning.into();
        (key.to_owned(), shape)
    };
    let properties: Map<_, _> = keys.into_iter().map(described).collect();
    json!({ "type": "object", "required": required, "additionalProperties": false, "properties": properties })
}

fn map_of(values: Value) -> Value {
    json!({ "type": "object", "additionalProperties": values })
}

fn list(items: Value) -> Value {
    json!({ "type": "array", "items": items })
}

fn either(shapes: impl IntoIterator<Item = Value>) -> Value {
    json!({ "anyOf": shapes.into_iter().collect::<Vec<_>>() })
}

fn choice(names: &str) -> Value {
    json!({ "enum": names.split(' ').collect::<Vec<_>>() })
}

fn text() -> Value {
    json!({ "type": "string", "minLength": 1 })
}

fn texts() -> Value {
    either([text(), list(text())])
}

fn switch() -> Value {
    json!({ "type": "boolean" })
}

fn whole(least: u64, most: u64) -> Value {
    json!({ "type": "integer", "minimum": least, "maximum": most })
}

fn at_least(least: u64) -> Value {
    json!({ "type": "integer", "minimum": least })
}

fn number(least: f64, most: f64) -> Value {
    json!({ "type": "number", "minimum": least, "maximum": most })
}

fn time() -> Value {
    json!({ "type": "string", "pattern": r"^\s*(0|([0-9]+(\.[0-9]+)?\s*[a-zA-Zµ]+\s*)+)$" })
}

fn percent() -> Value {
    json!({ "type": "string", "pattern": r"^\s*[0-9.eE+-]+\s*%\s*$" })
}
