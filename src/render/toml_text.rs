//! Settings as a TOML file that a person would write.

use serde_json::Value;

/// A line for each key that has a value. Tables are inline.
pub fn lines(settings: &Value) -> String {
    let line = |(key, value): (&String, &Value)| Some(format!("{key} = {}\n", of(value)?));
    settings.as_object().into_iter().flatten().filter_map(line).collect()
}

/// The settings that are not at their defaults.
pub fn changed(settings: &Value, defaults: &Value) -> Value {
    let all = settings.as_object().into_iter().flatten();
    all.filter(|&(key, value)| *value != defaults[key])
        .map(|(key, value)| (key, value.clone()))
        .collect()
}

fn of(value: &Value) -> Option<toml::Value> {
    Some(match value {
        Value::Null => return None,
        Value::Bool(switch) => (*switch).into(),
        Value::Number(number) => match number.as_i64() {
            Some(whole) => whole.into(),
            None => number.as_f64()?.into(),
        },
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => toml::Value::Array(items.iter().filter_map(of).collect()),
        Value::Object(fields) => toml::Value::Table(
            fields.iter().filter_map(|(key, value)| Some((key.clone(), of(value)?))).collect(),
        ),
    })
}
