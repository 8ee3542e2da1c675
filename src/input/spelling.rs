//! Writes values as files spell them, so that what is stored can be read again.

use std::time::Duration;

use serde::{Serialize, Serializer};
use serde_json::Value;

pub fn written(duration: Duration) -> String {
    if duration.as_secs() > 0 && duration.subsec_nanos() > 0 {
        // A float would write 1.14 s as 1.1400000000000001, which cannot be read again.
        let exact = format!("{}.{:09}", duration.as_secs(), duration.subsec_nanos());
        return format!("{}s", exact.trim_end_matches('0'));
    }
    humantime::format_duration(duration).to_string()
}

/// Writes whole days as days, where humantime would use months of 30.44 days.
pub fn written_age(age: Duration) -> String {
    let days = age.as_secs() / 86_400;
    if age == Duration::from_secs(days * 86_400) { format!("{days}d") } else { written(age) }
}

pub fn as_written<T, S>(duration: &T, serializer: S) -> Result<S::Ok, S::Error>
where
    T: Copy + Into<Option<Duration>>,
    S: Serializer,
{
    (*duration).into().map(written).serialize(serializer)
}

pub fn or_never<S: Serializer>(limit: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
    limit.map_or("never".to_owned(), written).serialize(serializer)
}

pub fn as_percent<T, S>(percent: &T, serializer: S) -> Result<S::Ok, S::Error>
where
    T: Copy + Into<Option<f64>>,
    S: Serializer,
{
    (*percent).into().map(|percent| format!("{percent}%")).serialize(serializer)
}

/// Rounds to the millisecond, and keeps a time above zero so that it can be read again.
pub fn scale_time(duration: Duration, scale: f64) -> Duration {
    let ms = (duration.as_secs_f64() * scale * 1e3).round() as u64;
    Duration::from_millis(ms.max((!duration.is_zero()).into()))
}

/// Scales every time in a resolved policy or layer.
pub fn scale_times(value: Value, scale: f64) -> Value {
    match value {
        Value::String(text) => match humantime::parse_duration(&text) {
            Ok(duration) if scale != 1.0 => written(scale_time(duration, scale)).into(),
            _ => text.into(),
        },
        Value::Array(items) => items.into_iter().map(|item| scale_times(item, scale)).collect(),
        Value::Object(fields) => {
            let field = |(key, value): (String, Value)| match key.as_str() {
                // A network is no quicker in a short test, so a connection keeps its time.
                "name" | "owner" | "reason" | "connect_timeout" => (key, value),
                _ => (key, scale_times(value, scale)),
            };
            fields.into_iter().map(field).collect()
        }
        other => other,
    }
}
